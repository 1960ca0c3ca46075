/* A communicator's latest calls, for `tutti status`. The calling thread writes, and another may read at any time. */
#ifndef TUTTI_HEALTH_HISTORY_H
#define TUTTI_HEALTH_HISTORY_H

#include <stdatomic.h>

#include "health/call_text.h"

enum { HISTORY_CALLS = 8 };

/* The fields are for health/; they show so that the call path can inline the writers. Only `call_count` orders
 * anything. A reader that the writer laps may mix two calls, which only a report shows. */
struct history {
    struct {
        _Atomic uint64_t what, count;
        _Atomic uint64_t number; /* a collective's, from 1; or the peer of a send or a receive */
    } calls[HISTORY_CALLS];
    _Atomic uint64_t call_count;
    uint64_t collectives;
    atomic_bool in_call, has_graph;
};

/* `peer` counts only for a send or a receive. */
static inline void history_add(struct history *history, struct signature signature, int peer, bool in_graph)
{
    const uint64_t count = atomic_load_explicit(&history->call_count, memory_order_relaxed), at = count % HISTORY_CALLS;
    const uint64_t number =
        is_p2p(signature_field(signature, FIELD_COLLECTIVE)) ? (uint64_t)peer : ++history->collectives;
    atomic_store_explicit(&history->calls[at].what, signature.what, memory_order_relaxed);
    atomic_store_explicit(&history->calls[at].count, signature.count, memory_order_relaxed);
    atomic_store_explicit(&history->calls[at].number, number, memory_order_relaxed);
    atomic_store_explicit(&history->call_count, count + 1, memory_order_release); /* pairs with list_calls_made() */
    if (in_graph)
        atomic_store_explicit(&history->has_graph, true, memory_order_relaxed);
}

/* Around calls that run on the calling thread, as on the CPU. */
static inline void history_set_in_call(struct history *history, bool in_call)
{
    atomic_store_explicit(&history->in_call, in_call, memory_order_relaxed);
}

static inline bool history_in_call(const struct history *history)
{
    return atomic_load(&history->in_call);
}

/* If so, the kernels may have run calls that the host never saw. */
static inline bool history_has_graph(const struct history *history)
{
    return atomic_load(&history->has_graph);
}

#endif
