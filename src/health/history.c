#include "health/history.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "health/call_text.h"

/* Only `call_count` orders anything. A reader that the writer laps may mix two calls, which only a report shows. */
struct history {
    struct {
        _Atomic uint64_t what, count, number;
    } calls[HISTORY_CALLS];
    _Atomic uint64_t call_count;
    uint64_t collectives;
    atomic_bool in_call, has_graph;
};

struct history *history_create(void)
{
    return calloc(1, sizeof(struct history));
}

void history_add(struct history *history, struct signature signature, int peer, bool in_graph)
{
    const uint64_t count = atomic_load_explicit(&history->call_count, memory_order_relaxed), at = count % HISTORY_CALLS;
    const uint64_t number =
        is_p2p(signature_field(signature, FIELD_COLLECTIVE)) ? (uint64_t)peer : ++history->collectives;
    atomic_store_explicit(&history->calls[at].what, signature.what, memory_order_relaxed);
    atomic_store_explicit(&history->calls[at].count, signature.count, memory_order_relaxed);
    atomic_store_explicit(&history->calls[at].number, number, memory_order_relaxed);
    atomic_store_explicit(&history->call_count, count + 1, memory_order_release); /* pairs with history_list() */
    if (in_graph)
        atomic_store_explicit(&history->has_graph, true, memory_order_relaxed);
}

void history_set_in_call(struct history *history, bool in_call)
{
    atomic_store_explicit(&history->in_call, in_call, memory_order_relaxed);
}

bool history_in_call(const struct history *history)
{
    return atomic_load(&history->in_call);
}

bool history_has_graph(const struct history *history)
{
    return atomic_load(&history->has_graph);
}

int history_list(const struct history *history, struct past_call calls[HISTORY_CALLS])
{
    const uint64_t count = atomic_load(&history->call_count), listed = least(count, HISTORY_CALLS);
    for (uint64_t i = 0; i < listed; i++) {
        const uint64_t at = (count - 1 - i) % HISTORY_CALLS;
        calls[i] = (struct past_call){{history->calls[at].what, history->calls[at].count}, history->calls[at].number};
    }
    return (int)listed;
}
