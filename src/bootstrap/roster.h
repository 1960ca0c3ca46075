/* Who is in a communicator, as the rendezvous tells every rank. */
#ifndef TUTTI_BOOTSTRAP_ROSTER_H
#define TUTTI_BOOTSTRAP_ROSTER_H

#include <stddef.h>

#include "bootstrap/process.h"
#include "sock/endpoint.h"

enum { HOST_NAME_BYTES = 32 };

struct roster_entry {
    struct process_id process;
    struct endpoint endpoint; /* of its TCP listener; with no address if it has none */
    char host_name[HOST_NAME_BYTES];
    uint32_t host;
    uint32_t machine; /* of id_machine(): played hosts share it */
};

struct roster {
    uint64_t session; /* random: tells this communicator's messages from those of an earlier one with the same id */
    uint32_t host_count, unused;
    struct roster_entry entries[];
};

static inline size_t roster_bytes(int size)
{
    return sizeof(struct roster) + (size_t)size * sizeof(struct roster_entry);
}

#endif
