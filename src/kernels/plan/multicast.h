/* What a multicast plan needs beside its moves: barriers, and the probe that init runs before it trusts the switch.
 *
 * A chunk of the window has two addresses, its own and the switch's, and an alias fence must lie between accesses
 * through one and through the other. The checker has proven that a barrier lies between any two steps that conflict,
 * so each barrier has that fence.
 *
 * Rounds and calls share the window. That is safe because a peer touches this rank's only between the first and the
 * last barrier of a round, which the checker proves too. */
#ifndef TUTTI_KERNELS_PLAN_MULTICAST_H
#define TUTTI_KERNELS_PLAN_MULTICAST_H

#include "abi/plan.h"
#include "kernels/prims/barrier.h"

/* A constant on a GPU. */
GENERIC int switch_type_of(ARITHMETIC arithmetic, const struct plan_arguments *arguments)
{
#if ON_GPU
    return is_same<ARITHMETIC, Words>              ? TUTTI_SWITCH_INT32
           : is_same<ARITHMETIC, Longs>            ? TUTTI_SWITCH_INT64
           : is_same<ARITHMETIC, InPairs<Float16>> ? TUTTI_SWITCH_FLOAT16
           : is_same<ARITHMETIC, InPairs<Float32>> ? TUTTI_SWITCH_FLOAT32
           : is_same<ARITHMETIC, Float64>          ? TUTTI_SWITCH_FLOAT64
                                                   : TUTTI_SWITCH_BFLOAT16;
#else
    (void)arithmetic;
    return (int)arguments->switch_type;
#endif
}

/* With the same team of every peer. `number` counts the call's barriers from 0. The fence follows all of this team's
 * accesses, and precedes the release that pairs with each peer's acquire in its own barrier. */
DEVICE bool multicast_barrier(const struct team *team, const struct plan_arguments *arguments, uint32_t number)
{
    team_sync(team);
    FOR_EACH_BY_LAST (team, peer, team->size)
        tutti_multicast_fence();
    return !team_any(team, !pass_barrier(team, &arguments->signature, NULL, team->round + number + 1, false));
}

/* The middle step of an all-reduce of float32. The hosts do its barriers, so no kernel waits for a switch that fails.
 * The fence follows their writes through the ordinary addresses. */
GENERIC void run_nvls_probe(const struct team *team, ARITHMETIC arithmetic,
                            const struct nvls_probe_arguments *arguments)
{
    (void)arithmetic;
    tutti_multicast_fence();
    FOR_EACH (team, i, arguments->bytes / sizeof(tutti_pair)) {
        const uint64_t offset = arguments->offset + i * sizeof(tutti_pair);
        tutti_multicast_store(arguments->multicast, offset,
                              tutti_multicast_sum(arguments->multicast, offset, TUTTI_SWITCH_FLOAT32));
    }
}

#endif
