/* The calls that a rank has made on a communicator: how many, and the latest. The calling thread writes, and another
 * may read at any time. */
#ifndef TUTTI_HEALTH_HISTORY_H
#define TUTTI_HEALTH_HISTORY_H

#include <stdatomic.h>

#include "health/call_text.h"
#include "health/status_format.h"

/* Where a batch of calls lies on a GPU. */
struct batch_place {
    uint64_t order;  /* of history_next_order() */
    uint64_t stream; /* its id, or 0 if that is unknown */
};

/* The fields are for health/; they show so that the call path can inline the writers. Each store releases, so a reader
 * that finds `version` even, and the same afterwards, has seen whole batches. */
struct history {
    _Atomic uint64_t version, call_count, collectives;
    _Atomic uint64_t launches; /* of all whole batches */
    atomic_bool in_call, has_graph;
    uint64_t mask;
    struct past_call {
        _Atomic uint64_t what, count;
        _Atomic uint64_t number;   /* a collective's, from 1; or the peer of a send or a receive */
        _Atomic uint64_t launches; /* before its batch */
        _Atomic uint64_t order, stream;
    } *calls;
    _Atomic uint64_t (*messages)[2]; /* by peer: sends, and receives */
    int size;
};

/* One that is `asynchronous` remembers as many calls as a stream usually queues. False if memory is lacking; close it
 * in any case. */
bool history_open(struct history *history, int size, bool asynchronous);
void history_close(struct history *history);

/* ---- Writing. A batch is history_begin(), history_add() for each call, and history_end(). ---- */

/* Rises with each call on this thread. Different threads' numbers differ in their high bits, and tell no order. */
uint64_t history_next_order(void);

enum { THREAD_SHIFT = 44 };

static inline bool is_same_thread(uint64_t order, uint64_t other)
{
    return order >> THREAD_SHIFT == other >> THREAD_SHIFT;
}

static inline void history_store(_Atomic uint64_t *word, uint64_t value)
{
    atomic_store_explicit(word, value, memory_order_release);
}

static inline uint64_t history_bump(_Atomic uint64_t *word)
{
    const uint64_t value = atomic_load_explicit(word, memory_order_relaxed) + 1;
    history_store(word, value);
    return value;
}

static inline void history_begin(struct history *history, bool in_graph)
{
    history_bump(&history->version);
    if (in_graph)
        atomic_store_explicit(&history->has_graph, true, memory_order_release);
}

/* `peer` counts only for a send or a receive. */
static inline void history_add(struct history *history, struct signature signature, int peer, struct batch_place place)
{
    const int collective = signature_field(signature, FIELD_COLLECTIVE);
    struct past_call *call = &history->calls[atomic_load(&history->call_count) & history->mask];
    if (collective_is_p2p(collective))
        history_bump(&history->messages[peer][collective == TUTTI_RECV]);
    history_store(&call->what, signature.what);
    history_store(&call->count, signature.count);
    history_store(&call->number, collective_is_p2p(collective) ? (uint64_t)peer : history_bump(&history->collectives));
    history_store(&call->launches, atomic_load(&history->launches));
    history_store(&call->order, place.order);
    history_store(&call->stream, place.stream);
    history_bump(&history->call_count);
}

/* `launches` is the communicator's count of them. */
static inline void history_end(struct history *history, uint64_t launches)
{
    history_store(&history->launches, launches);
    history_bump(&history->version);
}

/* Around calls that run on the calling thread, as on the CPU. */
static inline void history_set_in_call(struct history *history, bool in_call)
{
    atomic_store_explicit(&history->in_call, in_call, memory_order_relaxed);
}

/* ---- Reading ---- */

static inline bool history_in_call(const struct history *history)
{
    return atomic_load(&history->in_call);
}

/* If so, the kernels may have run calls that the host never saw. */
static inline bool history_has_graph(const struct history *history)
{
    return atomic_load(&history->has_graph);
}

/* 0 is the latest. The writer may replace it meanwhile. */
static inline const struct past_call *history_call(const struct history *history, uint64_t back)
{
    return &history->calls[(atomic_load(&history->call_count) - 1 - back) & history->mask];
}

#define NO_LAUNCH UINT64_MAX

/* Fills in the record's `begun`, with its awaited ranks first. It leaves out the batches after the one that holds the
 * launch, which counts from 0 or is NO_LAUNCH; and all from the first that lies behind `ahead`. `*last` is where the
 * last batch that counts lies. Returns whether any call was left out. */
bool history_count_begun(const struct history *history, uint64_t launch, struct batch_place ahead,
                         struct status_record *record, struct batch_place *last);

#endif
