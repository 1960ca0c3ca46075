/* The mesh on raw bytes, for large calls; NCCL calls this protocol Simple. Team t works with team t of every peer, in
 * rounds. A round runs each stage that has a piece (piece_in_round()), and then the teams pass a barrier.
 *
 * A team writes to one half of the staging region and reads from the other, and they swap. So one barrier says both
 * "your slots are full" and "mine are free again". While one team waits, the block's others keep the links busy. The
 * halves go on swapping from call to call, so that the same few lines stay in the cache.
 *
 * A direct call reads its peers' registered buffers in place of slots, and writes only its own. So a rank that is
 * stopped and wakes late can damage nothing. The signatures said that the buffers are ready. A last barrier says that
 * everyone is done with them. */
#ifndef TUTTI_KERNELS_MESH_STAGED_H
#define TUTTI_KERNELS_MESH_STAGED_H

#include "kernels/mesh/sweep.h"
#include "kernels/prims/barrier.h"

/* How a call runs, once that is known. */
struct mode {
    const struct staged_work *staged;
    char *const *heaps;
    bool direct; /* a constant, for an unrolled kernel */
};

DEVICE bool is_direct(const struct team *team, struct mode mode)
{
    return team->width ? mode.direct : mode.staged->direct;
}

DEVICE bool is_aligned(const struct team *team, struct mode mode)
{
    return is_direct(team, mode) ? team->table->aligned : (bool)mode.staged->work.regular;
}

/* Where a hop, counted from 0, is written in that round. */
DEVICE uint32_t staging_slot(const struct team *team, const struct staged_work *staged, uint32_t round, int hop)
{
    const uint32_t slots = slots_in_round(staged->rounds), index = team->index * slots + (hop & (slots - 1));
    return layout_staging_half(&team->context->layout, team->round + round) + index * team->size * staged->work.row;
}

DEVICE struct sweep sweep_of(const struct team *team, struct mode mode, uint32_t round, int hop)
{
    const struct staged_work *staged = mode.staged;
    const struct stage stage = staged->work.stages[hop];
    const uint32_t piece = piece_in_round(staged->rounds, round, hop), row = staged->work.row;
    const bool in_rows = team->form & FORM_ROWS;
    const uint64_t offset = ((uint64_t)piece * team->count + team->index) * (in_rows ? staged->piece_bytes : row);
    const uint64_t end = in_rows ? least(offset + staged->piece_bytes, staged->all_bytes) : staged->work.slice;
    const struct sweep sweep = {staged,
                                mode.heaps,
                                is_direct(team, mode) && !(hop && staged->sends) ? hop : -1,
                                in_rows || (is_direct(team, mode) && hop < staged->work.hops),
                                stage,
                                offset,
                                piece < staged->rounds.pieces && stage.loads | stage.awaits
                                    ? up_to(end, offset, in_rows ? (uint32_t)staged->work.slice : row)
                                    : 0,
                                staging_slot(team, staged, round - 1, hop - 1),
                                staging_slot(team, staged, round, hop) + team->rank * row,
                                end};
    return sweep;
}

/* For a looped kernel, beside the barrier. A call has at most one fold. Without one, only the first stage sends, and
 * only that and the last store. */
DEVICE void prepare_round(const struct team *team, struct mode mode, uint32_t round)
{
    const struct work *work = &mode.staged->work;
    struct table *table = team->table;
    if (WARP == 1 || team->warp < 3) {
        const struct sweep sweep = sweep_of(team, mode, round, !work->stages[0].fold);
        prepare_fold(team, &sweep);
    }
    if (IS_WARP(team, 3)) {
        const struct sweep sweep = sweep_of(team, mode, round, 0);
        table->push_count = prepare_copies(team, &sweep, false, table->pushes);
    }
    if (IS_WARP(team, WARP == 64 ? 3 : 4)) {
        int count = 0;
        ROLLED for (int hop = work->hops; hop >= 0; hop -= hop ? hop : 1)
        {
            const struct sweep sweep = sweep_of(team, mode, round, hop);
            count += prepare_copies(team, &sweep, true, table->drains + count);
        }
        table->drain_count = count;
    }
}

DEVICE void remember(const struct team *team, struct progress *progress)
{
    progress->sequence = team->sequence;
    progress->round = team->round;
    progress->launches = team->launches;
}

/* The state is read again at each use, since a load from shared memory is cheaper than a register. */
DEVICE struct team recalled(const struct team *team, const volatile struct progress *progress)
{
    struct team fresh = refreshed(team);
    fresh.sequence = progress->sequence;
    fresh.round = progress->round;
    fresh.launches = progress->launches;
    return fresh;
}

enum outcome { GAVE_UP, ENDED, GOES_ON };

/* The later stages come first: what they read is then still in the cache. */
GENERIC enum outcome run_round(const struct team *team, ARITHMETIC arithmetic, struct mode mode,
                               const struct progress *found, uint32_t round)
{
    const struct rounds *rounds = &mode.staged->rounds;
    const struct work *work = &mode.staged->work;
    if (round || !team->width) {
        const struct team fresh = recalled(team, found);
        team_sync(&fresh);
        const bool direct = is_direct(team, mode), ends = direct && round > rounds->last;
        const bool waits = round && (rounds->hops || ends);
        if (!team->width)
            prepare_round(&fresh, mode, round);
        TRACE_STEP_IF(waits, &fresh, TRACE_WAIT, round);
        if (team_any(&fresh, waits && !pass_barrier(&fresh, &work->signature, mode.heaps, fresh.round + round, ends)))
            return GAVE_UP;
        if (ends)
            return ENDED;
    }
    if (!team->width) {
        const struct team fresh = refreshed(team);
        move_prepared(&fresh, arithmetic, work, is_aligned(&fresh, mode), round);
    }
    ROLLED for (int hop = team->width ? (int)rounds->hops : -1; hop >= 0; hop--)
    {
        const struct team fresh = recalled(team, found);
        const struct sweep sweep = sweep_of(&fresh, mode, round, hop);
        if (!sweep.bytes)
            continue;
        trace_step(&fresh, step_of_stage(sweep.stage), round);
        run_sweep(&fresh, arithmetic, &sweep, is_aligned(&fresh, mode));
    }
    return round == rounds->last && !is_direct(team, mode) ? ENDED : GOES_ON;
}

GENERIC bool move_in_rounds(const struct team *team, ARITHMETIC arithmetic, struct mode mode,
                            const struct progress *found)
{
    for (uint32_t round = 0;; round++) {
        const enum outcome outcome = run_round(team, arithmetic, mode, found, round);
        if (outcome != GOES_ON)
            return outcome == ENDED;
    }
}

/* Rows that return are still read in the last round, so the next call must begin in the other half. */
DEVICE uint32_t rounds_taken(const struct staged_work *staged)
{
    return staged->rounds.last + (!ON_GPU && staged->work.returns);
}

/* ---- Direct calls ---- */

/* Moves each mapped buffer's address on to the slice that this rank reads there. */
DEVICE void find_slices(const struct team *team, const struct work *work)
{
    uintptr_t addresses = 0;
    FOR_EACH (team, rank, team->size) {
        const char **send = &team->table->mapped[0][rank], **recv = &team->table->mapped[1][rank];
        *send = (const char *)((uintptr_t)*send + slice_number(work, team->rank) * work->send_stride);
        *recv = (const char *)((uintptr_t)*recv + slice_number(work, rank) * work->recv_stride);
        addresses |= (uintptr_t)*send | (uintptr_t)*recv;
    }
    team->table->aligned = !team_any(team, addresses % 16 != 0) && work->regular;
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

/* After the last barrier. On a peer that has withdrawn, it waits until the host has learnt why. */
DEVICE bool check_offers(const struct team *team, struct call_ref call)
{
    FOR_EACH_BY_LAST (team, peer, team->size) {
        for (struct wait wait = {0, 0}; peek(&header(team->context->heap)->withdrawn[peer].value);)
            if (!keep_waiting(call, &wait, peer))
                return false;
    }
    return true;
}

/* ---- The kernels ---- */

/* Teams that start together also wait together, and meanwhile their block moves nothing. */
DEVICE void stagger_teams(const struct team *team, uint32_t stagger)
{
    const uint32_t start = (uint32_t)nanoseconds(), delay = team->block_thread / TEAM_THREADS * stagger;
    while (team->thread == 0 && (uint32_t)nanoseconds() - start < delay)
        continue;
    team_sync(team);
}

/* `more` is the whole of the arguments if the kernel can run a direct call, and otherwise NULL. */
GENERIC void run_rounds_of(struct team *team, ARITHMETIC arithmetic, const struct staged_arguments *arguments,
                           const struct direct_arguments *more)
{
    BLOCK_SHARED struct progress found;
    const struct work *work = &arguments->staged.work;
    const bool offers = more && more->offers;
    bool ok = begin_launch(team), direct = false;
    if (team->width && !more)
        stagger_teams(team, arguments->staged.stagger);
    remember(team, &found);
    if (ok) {
        const struct call_ref call = call_of(team, &work->signature, team->sequence);
        trace_call(team, call);
        ok = open_call(team, work, call, team->index == 0, offers ? &more->send : NULL, offers ? &more->recv : NULL,
                       &direct);
    }
    /* An unrolled kernel gets a copy of the loop for each mode, in which that is a constant. A looped one reads its
     * work from shared memory, since a pointer to one of two arguments makes every load from it slow. */
    BLOCK_SHARED struct staged_work chosen;
    if (more && ok && direct)
        find_slices(team, &more->direct.work);
    if (!team->width && ok && team->thread == 0) {
        chosen.work = direct ? more->direct.work : *work;
        chosen.rounds = direct ? more->direct.rounds : arguments->staged.rounds;
        chosen.direct = direct;
        chosen.sends = direct && more->direct.sends;
    }
    if (team->width && more && ok && direct) {
        const struct mode mode = {&more->direct, arguments->heaps, true};
        ok = move_in_rounds(team, arithmetic, mode, &found);
    } else if (ok) {
        const struct mode mode = {team->width ? &arguments->staged : &chosen, arguments->heaps, false};
        ok = move_in_rounds(team, arithmetic, mode, &found);
    }

    const struct team last = recalled(team, &found);
    const struct call_ref call = call_of(&last, &work->signature, last.sequence);
    ok = ok && (direct ? check_offers(&last, call) : check_signatures(&last, call));
    trace_end(&last, ok);
    const uint32_t rounds = more && direct ? more->direct.rounds.last + 1 : rounds_taken(&arguments->staged);
    if (!end_launch(&last, ok, 1, rounds))
        return;
    if (offers && last.launches != NEVER_BEGAN)
        withdraw(&last);
    poison_work(&last, work);
}

GENERIC void run_staged(struct team *team, ARITHMETIC arithmetic, const struct staged_arguments *arguments)
{
    run_rounds_of(team, arithmetic, arguments, NULL);
}

GENERIC void run_direct(struct team *team, ARITHMETIC arithmetic, const struct direct_arguments *arguments)
{
    run_rounds_of(team, arithmetic, &arguments->staged, arguments);
}

#endif
