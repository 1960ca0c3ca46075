/* The sets of ranks in a stage (abi/mesh.h).
 *
 * The mesh's kernels come in two kinds, from the same source. An *unrolled* one is compiled for a `width` of 2, 4 or 8
 * ranks, and for sums and copies. It keeps a register for each rank, which takes a tenth of the instructions. A
 * *looped* one has no width, and serves any call. Both speak the same protocols, so each rank may choose for itself. */
#ifndef TUTTI_KERNELS_MESH_RANKS_H
#define TUTTI_KERNELS_MESH_RANKS_H

#include "kernels/prims/open_call.h"

DEVICE uint32_t has(uint32_t mask, int i)
{
    return mask & 1U << i;
}

/* Masks for a group of ranks, in which `i` counts from the first. */
DEVICE uint32_t bit_at(int i)
{
    return (uint32_t)i < GROUP ? 1U << i : 0;
}

DEVICE uint32_t bits_below(int i)
{
    return (1U << (i < 0 ? 0 : i < GROUP ? i : GROUP)) - 1;
}

DEVICE uint32_t mask_of(const struct team *team, const struct work *work, uint32_t set, int first)
{
    if (team->width)
        return set;
    const uint32_t own = bit_at(team->rank - first), root = bit_at(work->root - first) & ~own;
    return (set & OWN ? own : 0) | (set & ROOT ? root : 0) |
           (set & OTHERS ? bits_below(team->size - first) & ~own & ~root : 0);
}

/* The next two are for looped kernels. */
DEVICE int count_of(const struct team *team, const struct work *work, uint32_t set)
{
    return count_in(set, team->rank, team->size, work->root);
}

/* Each rank starts with its successor, so that they do not all write to one peer at once. */
DEVICE int nth_of(const struct team *team, const struct work *work, uint32_t set, int n)
{
    const bool has_root = work->root != NOBODY && work->root != team->rank;
    if (!(set & OTHERS))
        return set & ROOT && has_root && n == 0 ? work->root : team->rank;
    int rank = team->rank + 1 + n;
    rank += has_root && !(set & ROOT) && rank >= work->root + (work->root < team->rank ? team->size : 0);
    return rank < team->size ? rank : rank - team->size;
}

DEVICE void poison_work(const struct team *team, const struct work *work)
{
    poison_output(team, work->poison, work->recv, team->rank, work->slice);
}

DEVICE enum trace_kind step_of_stage(struct stage stage)
{
    return stage.fold == FOLD_ALL ? TRACE_FOLD : stage.awaits && !stage.sends ? TRACE_DRAIN : TRACE_PUSH;
}

#endif
