/* All-reduce with RMSNorm. In a domain, a team takes whole rows through the mesh, and normalises each while its sums
 * are still in the cache. After any other algorithm, a launch of its own does. */
#ifndef TUTTI_KERNELS_NORM_NORM_H
#define TUTTI_KERNELS_NORM_NORM_H

#include "kernels/mesh/packets.h"
#include "kernels/mesh/staged.h"
#include "kernels/norm/row.h"

GENERIC void run_norm(struct team *team, ARITHMETIC arithmetic, const struct norm_arguments *arguments)
{
    const struct norm *norm = &arguments->norm;
    const bool ok = begin_launch(team);
    ROLLED for (uint64_t token = team->index; ok && token < norm->tokens; token += team->count)
    {
        if (norm->aligned)
            normalize_row(team, arithmetic, norm, token, MOST_HELD);
        else
            normalize_row(team, arithmetic, norm, token, LOOSE);
    }
    if (end_launch(team, ok, 0, 0))
        poison_norm(team, norm);
}

DEVICE bool begin_with_norm(struct team *team, const struct work *work)
{
    if (!begin_launch(team))
        return false;
    const struct call_ref call = call_of(team, &work->signature, team->sequence);
    trace_call(team, call);
    send_plain_header(team, call, team->index == 0);
    return true;
}

DEVICE void end_with_norm(const struct team *team, const struct work *work, const struct norm *norm, bool ok,
                          uint32_t rounds)
{
    ok = ok && check_signatures(team, call_of(team, &work->signature, team->sequence));
    trace_end(team, ok);
    if (end_launch(team, ok, 1, rounds))
        poison_norm(team, norm);
}

/* Each team takes its rows in order, so the earliest that is unfinished anywhere is under way everywhere. */
GENERIC void run_norm_packets(struct team *team, ARITHMETIC arithmetic, const struct norm_packets_arguments *arguments)
{
    const struct work *work = &arguments->mesh.work;
    const struct norm *norm = &arguments->norm;
    bool ok = begin_with_norm(team, work);
    ROLLED for (uint32_t token = team->index; ok && token < (uint32_t)norm->tokens; token += team->count)
    {
        const struct column column = {work,
                                      arguments->mesh.heaps,
                                      call_of(team, &work->signature, team->sequence),
                                      team->width ? PAYLOAD : 1,
                                      0,
                                      0,
                                      token * norm->row_bytes,
                                      token * arguments->packed_slice};
        ok = !team_any(team, !(team->width ? move_columns(team, arithmetic, column, 0, 1)
                                           : move_stages(team, arithmetic, column, 0)));
        if (ok)
            normalize_row(team, arithmetic, norm, opaque(token), team->width ? FEW_HELD : LOOSE);
    }
    end_with_norm(team, work, norm, ok, 0);
}

GENERIC void run_norm_staged(struct team *team, ARITHMETIC arithmetic, const struct norm_staged_arguments *arguments)
{
    BLOCK_SHARED struct progress found;
    const struct staged_work *staged = &arguments->mesh.staged;
    const struct norm *norm = &arguments->norm;
    const struct mode mode = {staged, arguments->mesh.heaps, false};
    enum outcome outcome = begin_with_norm(team, &staged->work) ? GOES_ON : GAVE_UP;
    remember(team, &found);
    if (team->width)
        stagger_teams(team, staged->stagger);
    for (uint32_t round = 0; outcome == GOES_ON; round++) {
        outcome = run_round(team, arithmetic, mode, &found, round);
        const uint32_t piece = piece_in_round(staged->rounds, round, staged->rounds.hops);
        if (outcome == GAVE_UP || piece >= staged->rounds.pieces)
            continue;
        const struct team fresh = refreshed(team);
        const uint64_t first = ((uint64_t)piece * fresh.count + fresh.index) * arguments->rows;
        team_sync(&fresh);
        ROLLED for (uint32_t row = 0; row < up_to(norm->tokens, first, arguments->rows); row++)
            normalize_row(&fresh, arithmetic, norm, first + row, team->width ? MOST_HELD : LOOSE);
    }
    const struct team last = recalled(team, &found);
    end_with_norm(&last, &staged->work, norm, outcome == ENDED, rounds_taken(staged));
}

#endif
