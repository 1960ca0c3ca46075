#include "health/history.h"

#include <stdlib.h>

struct history *history_create(void)
{
    return calloc(1, sizeof(struct history));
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
