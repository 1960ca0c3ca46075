/* What the parties to a rendezvous say to each other.
 *
 * On each host, for each user, whichever rank comes first takes the id's local address and is the host leader
 * (leader.h). The others connect to it and say who they are (join.h), so no rank waits for a listener to appear. A
 * leader that gets all the ranks needs nobody else; until then it reports them to the rendezvous server (server.h),
 * which knows who is missing on all hosts. The leader gives up the address, and then tells its ranks the roster, or the
 * same error. */
#ifndef TUTTI_BOOTSTRAP_RENDEZVOUS_H
#define TUTTI_BOOTSTRAP_RENDEZVOUS_H

#include "base/clock.h"
#include "base/error.h"
#include "bootstrap/id.h"
#include "bootstrap/text.h"
#include "sock/local.h"

/* So many dials in a row that do not reach a host fail the init. */
enum { MOST_DIALS = 4 };

enum { HOST_NAME_BYTES = 32 };

struct roster_entry {
    struct process_id process; /* with pid 0 until the rank has joined */
    struct endpoint endpoint;  /* of its TCP listener; with no address if it has none */
    char host_name[HOST_NAME_BYTES];
    uint32_t host;
    uint32_t machine; /* of id_machine(): played hosts share it */
};

/* Who is in a communicator, as the rendezvous tells every rank. */
struct roster {
    uint64_t session; /* random: tells this communicator's messages from those of an earlier one with the same id */
    uint32_t host_count, unused;
    struct roster_entry entries[];
};

static inline size_t roster_bytes(int size)
{
    return sizeof(struct roster) + (size_t)size * sizeof(struct roster_entry);
}

/* One that no rank has joined yet, for free(); or NULL with errno set. */
struct roster *roster_create(int size);

/* "rank 1 and rank 4", for those that have not joined. Returns `text`. */
const char *roster_absent(const struct roster *roster, int size, char text[RANK_LIST_BYTES]);

/* What more than one party may find. */
#define ABORTED_IN_INIT "rank %d was aborted during init"
#define DIED_IN_INIT "rank %d exited or was killed during init"
#define GARBLED_IN_INIT "rank %d sent a garbled message during init"
#define OTHER_WIRE_VERSION "rank %d has wire version %u, but rank %d has %d: use one release of Tutti on all ranks"
#define OTHER_SIZE "rank %d joined with size %d, but rank %d with size %d"
#define JOINED_TWICE "rank %d joined twice: give each rank its own number, and each live communicator its own id"

/* Up is from a follower to its leader, or from a leader to the server. */
enum rendezvous_kind {
    RENDEZVOUS_HELLO,   /* to the leader; body: struct join_hello */
    RENDEZVOUS_WELCOME, /* from the leader; body: its struct process_id */
    RENDEZVOUS_TIMEOUT, /* to the leader: the deadline has passed; value: the milliseconds waited */
    RENDEZVOUS_ARRIVAL, /* to the server; number: the rank; body: struct arrival */
    RENDEZVOUS_CREATOR, /* from the server; number: the rank in whose process it is */
    RENDEZVOUS_ASK,     /* up: who is missing? */
    RENDEZVOUS_MISSING, /* down; body: text */
    RENDEZVOUS_ERROR,  /* number: a status; value, to the server: whether later ranks should hear it; body: the cause */
    RENDEZVOUS_ROSTER, /* down; body: struct roster, or from a leader a file with it if it is too long */
};

struct join_hello {
    struct roster_entry entry;
    int32_t size;
    uint32_t status; /* a failure, if the rank cannot join */
    uint64_t host;   /* NCCL_HOSTID, hashed */
    char cause[STATUS_TEXT_BYTES];
};

struct arrival {
    struct roster_entry entry;
    int32_t size;
    uint16_t is_creator, is_duplicate;
};

/* A rank that is joining. */
struct joiner {
    struct id_info info;
    struct secret secret;
    int rank, size;
    struct deadline deadline;
    /* join() fills in these. */
    struct local_address address; /* of the host leader */
    struct join_hello hello;
};

/* Between a leader and a follower. `fd` may be -1. The second is for a message of text, which may be "". */
enum sock_result rendezvous_send(const struct joiner *joiner, int connection, struct sock_message head,
                                 const void *body, int fd);
void rendezvous_send_text(const struct joiner *joiner, int connection, enum rendezvous_kind kind, tutti_status status,
                          const char *text);

/* NCCL_HOSTID, hashed; or 0. */
uint64_t rendezvous_host(struct secret secret);

/* Where the ranks of this host meet; and an address that follows from a launched job's name alone. */
struct local_address rendezvous_local_address(const struct id_info *info);
struct local_address rendezvous_job_address(const struct id_info *info);

/* The secret of a rank's TCP listener. */
struct secret rendezvous_listener_secret(struct secret secret, int rank);

#endif
