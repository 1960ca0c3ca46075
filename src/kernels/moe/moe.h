/* The kernel of every step of an MoE exchange. A block is one team, so that it needs only one fence for each peer. */
#ifndef TUTTI_KERNELS_MOE_MOE_H
#define TUTTI_KERNELS_MOE_MOE_H

#include "kernels/moe/combine.h"
#include "kernels/moe/dispatch.h"
#include "kernels/moe/group.h"

/* A GPU has a kernel that sums for each type, and one for the steps that copy. */
#if ON_GPU
#define SUMS(arguments) (!is_same<ARITHMETIC, Words>)
#else
#define SUMS(arguments) ((arguments)->step == MOE_COMBINE)
#endif

GENERIC bool run_moe_step(const struct team *team, ARITHMETIC arithmetic, const struct moe_arguments *arguments,
                          struct tile *tile)
{
    if (SUMS(arguments))
        return combine_tokens(team, arithmetic, arguments, tile);
    if (arguments->step == MOE_DISPATCH)
        return dispatch_tokens(team, arguments, tile);
    if (arguments->step == MOE_GROUP)
        group_rows(team, arguments, tile);
    else
        stage_results(team, arguments);
    return true;
}

GENERIC void run_moe(struct team *team, ARITHMETIC arithmetic, const struct moe_arguments *arguments)
{
    BLOCK_SHARED struct tile tile;
#if defined(__clang_analyzer__) && !ON_GPU /* it cannot see that the loops over a tile have the same bounds */
    void assume_written(struct tile *);
    assume_written(&tile);
#endif
    if (team->thread == 0) {
        tile.round = team->context->state->progress[team->block_index].round;
        tile.bad_choice = 0;
    }
    const bool began = begin_launch(team), has_remote = began && arguments->remote.words;
    const bool has_peers = SUMS(arguments) || arguments->step == MOE_DISPATCH;
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    if (has_remote)
        remote_begin(team, &arguments->remote, call, has_peers);
    if (began)
        trace_call(team, call);
    bool ok = began && run_moe_step(team, arithmetic, arguments, &tile);
    if (has_remote)
        ok = remote_end(team, &arguments->remote, call, ok, arguments->closes);

    const bool refuses = !SUMS(arguments) && RARELY(tile.bad_choice);
    team->round = tile.round;
    if (end_launch(team, ok && !refuses, arguments->closes, has_peers)) {
        /* Any earlier, it would end this launch's other waits, and the peers' rows would land on the poison. */
        if (refuses && team->thread == 0)
            refuse_input(team, call, FAULT_EXPERT, tile.bad_choice);
        if (has_peers && began && team->size > 1)
            withdraw(team);
        if (arguments->closes)
            poison_output(team, arguments->poison, arguments->output, 0, 0);
    }
    trace_end(team, ok && !refuses);
}

#endif
