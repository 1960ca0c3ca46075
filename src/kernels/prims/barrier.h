/* A barrier between a team and the same team of each peer in the domain. */
#ifndef TUTTI_KERNELS_PRIMS_BARRIER_H
#define TUTTI_KERNELS_PRIMS_BARRIER_H

#include "kernels/prims/call.h"

/* After a team_sync(), and before a team_any() of the result. Each store pairs with the peer's load. With `fences`,
 * the team's earlier reads also come before those that its last threads make next. */
DEVICE bool pass_barrier(const struct team *team, const struct signature *signature, char *const *heaps, uint64_t round,
                         bool fences)
{
    FOR_EACH_BY_LAST (team, peer, team->size) {
        if (peer != team->rank) {
            uint64_t *word = &header(peer_heap(team, heaps, peer))->rounds[team->index][team->rank].value;
            if (fences) {
                fence();
                post(word, round);
            } else {
                store_release(word, round);
            }
        }
    }
    FOR_EACH_BY_LAST (team, peer, team->size) {
        const struct counter *rounds = header(team->context->heap)->rounds[team->index];
        prefetch_polls(rounds, sizeof *rounds, team->size, peer);
        for (struct wait wait = {0, 0}; peer != team->rank && !has_reached(load_acquire(&rounds[peer].value), round);)
            if (!keep_waiting(call_of(team, signature, team->sequence), &wait, peer))
                return false;
    }
    return true;
}

#endif
