/* What is in a tutti_id: a secret, and the rendezvous address, where the ranks of different hosts meet. */
#ifndef TUTTI_BOOTSTRAP_ID_H
#define TUTTI_BOOTSTRAP_ID_H

#include "bootstrap/process.h"
#include "sock/endpoint.h"
#include "sock/secret.h"

/* Who runs the rendezvous server. */
enum server_kind {
    SERVER_NONE,    /* nobody: all ranks are on one host */
    SERVER_CREATOR, /* the server thread of the process that made the id */
    SERVER_PARENT,  /* the bootstrap of the parent, on the child's rank 0 */
    SERVER_FIXED,   /* the server thread of rank 0, which starts it when it joins */
};

struct id_info {
    struct secret key; /* the communicator's secret and the server's key; for a fixed one, its listener's secret */
    uint64_t ticket;   /* with no server: names a launched job whose ranks each read the key file; or 0 */
    uint64_t machine;  /* where it was made, as id_machine() has it; 0 for anywhere */
    struct process_id creator;
    struct endpoint endpoint;
    uint32_t server;      /* an enum server_kind */
    uint16_t on_loopback; /* a fixed server listens only there */
    uint16_t keeps_port;  /* its port, which the user did not pick, stays reserved between inits */
};

/* Of the creator of an id that has a machine and no server. */
#define COULD_NOT_LISTEN                                                                                   \
    "could not listen for other hosts: check its NCCL_SOCKET_IFNAME and TUTTI_PORT_RANGE, or run it with " \
    "NCCL_DEBUG=WARN to see why"

/* The running kernel and its network namespace, which abstract sockets do not cross, hashed. */
uint64_t id_machine(void);

void id_write(const struct id_info *info, tutti_id *id);

/* Refuses, in the name of `rank`, bytes that are no id, and an id that cannot serve on this host. */
tutti_status id_read(const tutti_id *id, int rank, struct id_info *info);

/* The same without a report: false if it is NULL or damaged. */
bool id_peek(const tutti_id *id, struct id_info *info);

struct secret id_secret(const struct id_info *info);

#endif
