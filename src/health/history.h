/* A communicator's latest calls, for `tutti status`. The calling thread writes, and another may read at any time. */
#ifndef TUTTI_HEALTH_HISTORY_H
#define TUTTI_HEALTH_HISTORY_H

#include "abi/signature.h"

struct history;

enum { HISTORY_CALLS = 8 };

struct past_call {
    struct signature signature;
    uint64_t number; /* a collective's, from 1; or the peer of a send or a receive */
};

/* NULL if there is no memory. The caller frees it with free(). */
struct history *history_create(void);

/* `peer` counts only for a send or a receive. */
void history_add(struct history *history, struct signature signature, int peer, bool in_graph);

/* Around calls that run on the calling thread, as on the CPU. */
void history_set_in_call(struct history *history, bool in_call);
bool history_in_call(const struct history *history);

/* If so, the kernels may have run calls that the host never saw. */
bool history_has_graph(const struct history *history);

/* The latest first. Returns how many. */
int history_list(const struct history *history, struct past_call calls[HISTORY_CALLS]);

#endif
