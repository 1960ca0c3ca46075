/* What a communicator keeps for `tutti status`. */
#ifndef TUTTI_HEALTH_HISTORY_H
#define TUTTI_HEALTH_HISTORY_H

#include <stdatomic.h>

#include "health/status_format.h"

/* Its latest calls. The calling thread writes, and another may read at any time. */
struct history {
    struct past_call {
        _Atomic uint64_t what, count; /* as in a signature */
        _Atomic uint64_t number;      /* a collective's, from 1; or a message's peer */
    } calls[RECORD_CALLS];
    _Atomic uint64_t call_count;
    uint64_t collectives;
    atomic_bool in_call;   /* on the CPU */
    atomic_bool has_graph; /* so the kernels may have run calls that the host never saw */
};

/* inquiry.c's own. */
struct inquiries {
    struct tutti_comm *next;
    uint64_t listing, id_hash;
    atomic_int holders, letters, log;
};

#endif
