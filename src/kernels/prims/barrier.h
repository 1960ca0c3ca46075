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

/* A rank that fails with its buffers on offer says so before it changes them. The fence pairs with that in
 * a peer's last barrier: if it has read a later write, it sees the word too. */
DEVICE void withdraw(const struct team *team)
{
    if (team->block_thread == 0) {
        ROLLED for (int peer = 0; peer < team->size; peer++)
            post(&header(heap_of(team->context, peer))->withdrawn[team->rank].value, 1);
        fence();
    }
    block_any(false);
}

/* After the last barrier, or before a write. On a peer that has withdrawn, it waits until the host has learnt why. */
DEVICE bool check_offers(const struct team *team, struct call_ref call)
{
    FOR_EACH_BY_LAST (team, peer, team->size) {
        for (struct wait wait = {0, 0}; peek(&header(team->context->heap)->withdrawn[peer].value);)
            if (!keep_waiting(call, &wait, peer))
                return false;
    }
    return true;
}

#endif
