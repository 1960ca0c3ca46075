/* Runs a program of plan/switched.h. Team t works with team t of every peer, on its own pieces of the chunks.
 *
 * In round i a team does level l of its piece i - l, for all levels, and then the teams meet. So a team has a row for
 * each level, and a piece keeps its row until it has been copied out.
 *
 * Calls share these rows. That is safe because a piece's first and last levels touch only this rank's: a peer's next
 * call reaches them only after a meeting in that call, and its previous call had left them by the last meeting. */
#ifndef TUTTI_KERNELS_PLAN_SWITCHED_H
#define TUTTI_KERNELS_PLAN_SWITCHED_H

#include "abi/switched_arguments.h"
#include "kernels/mesh/staged.h"
#include "tutti_device/copy.h"

/* What a warp takes at a time. */
enum { TILE_UNROLL = 4, TILE_STRIDE = WARP * 16, TILE_BYTES = 4096 };

struct slab {
    uint64_t offset; /* of the piece in each chunk */
    uint32_t bytes;  /* 0 if there is no such piece */
    uint32_t row;    /* in the symmetric memory */
};

DEVICE struct slab nth_slab(const struct team *team, const struct switched_arguments *arguments, uint32_t n)
{
    const uint32_t levels = arguments->program.levels;
    struct slab slab = {((uint64_t)n * team->count + team->index) * arguments->piece, 0,
                        (team->index * levels + n % levels) * arguments->program.chunks * arguments->piece};
    slab.bytes = n < arguments->pieces ? up_to(arguments->chunk, slab.offset, arguments->piece) : 0;
    return slab;
}

/* Deals the tiles of `count` chunks out to the team's warps. */
#define FOR_EACH_TILE(team, nth, at, count, slab)                                                   \
    ROLLED for (uint32_t tile = (team)->warp, nth = 0, at = 0;                                      \
                (count) && (nth = tile % (count), at = tile / (count) * TILE_BYTES) < (slab).bytes; \
                tile += (team)->warps)

DEVICE void copy_buffer(const struct team *team, const struct switched_arguments *arguments, struct slab slab, bool out)
{
    const struct switched *program = &arguments->program;
    const uint32_t first = out ? program->output : program->input, count = out ? program->outputs : program->inputs;
    FOR_EACH_TILE (team, nth, at, count, slab) {
        const uint64_t in_slice = nth % program->parts * arguments->chunk + slab.offset + at;
        const uint32_t bytes = up_to(arguments->slice, in_slice, (uint32_t)least(slab.bytes - at, TILE_BYTES));
        char *row = arguments->rows + slab.row + (first + nth) * arguments->piece + at;
        char *user = (char *)((uintptr_t)(out ? arguments->recv : arguments->send) +
                              nth / program->parts * arguments->slice + in_slice);
        if (!out || !arguments->poison.spares_own || (int)(nth / program->parts) != team->rank)
            tutti_copy(out ? user : row, out ? row : user, bytes, team->lane, WARP);
    }
}

DEVICE uint32_t offset_of(const struct switched_arguments *arguments, struct switched_term term, uint32_t at)
{
    return term.chunk * arguments->piece + at;
}

DEVICE char *place_of(const struct switched_arguments *arguments, struct switched_term term, uint32_t at)
{
    return arguments->multicast.routes[term.rank].data + offset_of(arguments, term, at);
}

/* A sum that a plan does outside the switch. Few do, so this is short rather than fast. */
DEVICE uint64_t sum_terms(const struct switched_arguments *arguments, const struct switched_term *terms, int count,
                          uint32_t at)
{
    const tutti_switch_type type = (tutti_switch_type)arguments->type;
    uint64_t result = 0;
    ROLLED for (int shift = 0; shift < 64; shift += tutti_switch_bits_(type))
    {
        tutti_value_ sum = {0};
        ROLLED for (int i = 0; i < count; i++)
        {
            const uint64_t word = tutti_load_relaxed((const uint64_t *)place_of(arguments, terms[i], at));
            sum = tutti_accumulate_(sum, i == 0, word >> shift, type);
        }
        result |= tutti_narrow_(sum, type) << shift;
    }
    return result;
}

/* Any step, a vector at a time. Rows are padded, so it may move more than the user's bytes. */
DEVICE void move_vector(const struct switched_arguments *arguments, struct switched_step step, uint32_t at)
{
    const struct switched_term *terms = &arguments->program.terms[step.first];
    tutti_pair pair;
    if (terms->rank == IN_SWITCH) {
        pair = tutti_multicast_sum(arguments->multicast, offset_of(arguments, *terms, at),
                                   (tutti_switch_type)arguments->type);
    } else if (step.sources == 1) {
        pair = tutti_load_pair(place_of(arguments, *terms, at));
    } else {
        pair.low = sum_terms(arguments, terms, step.sources, at);
        pair.high = sum_terms(arguments, terms, step.sources, at + 8);
    }
    ROLLED for (int i = step.sources; i < step.sources + step.targets; i++)
    {
        if (terms[i].rank == IN_SWITCH)
            tutti_multicast_store(arguments->multicast, offset_of(arguments, terms[i], at), pair);
        else
            tutti_store_pair(place_of(arguments, terms[i], at), pair);
    }
}

DEVICE void sum_vectors(tutti_multicast multicast, uint32_t from, tutti_switch_type type, tutti_pair pairs[TILE_UNROLL])
{
    for (int i = 0; i < TILE_UNROLL; i++)
        pairs[i] = tutti_multicast_sum(multicast, from + i * TILE_STRIDE, type);
}

/* The usual step has one source and one target. A load through the switch takes microseconds, so each thread keeps
 * several in flight, and for the usual types no branch comes between them. */
DEVICE void switch_vectors(const struct switched_arguments *arguments, struct switched_step step, uint32_t at,
                           tutti_switch_type type)
{
    const struct switched_term source = arguments->program.terms[step.first];
    const struct switched_term target = arguments->program.terms[step.first + 1];
    const uint32_t from = offset_of(arguments, source, at), to = offset_of(arguments, target, at);
    tutti_pair pairs[TILE_UNROLL];
    const bool loads_from_switch = TUTTI_HAS_MULTIMEM && source.rank == IN_SWITCH && arguments->multicast.address;
    if (loads_from_switch && type == TUTTI_SWITCH_FLOAT32) {
        sum_vectors(arguments->multicast, from, TUTTI_SWITCH_FLOAT32, pairs);
    } else if (loads_from_switch && type == TUTTI_SWITCH_FLOAT16) {
        sum_vectors(arguments->multicast, from, TUTTI_SWITCH_FLOAT16, pairs);
    } else if (loads_from_switch && type == TUTTI_SWITCH_BFLOAT16) {
        sum_vectors(arguments->multicast, from, TUTTI_SWITCH_BFLOAT16, pairs);
    } else if (source.rank == IN_SWITCH) {
        sum_vectors(arguments->multicast, from, type, pairs);
    } else {
        const char *address = place_of(arguments, source, at);
        for (int i = 0; i < TILE_UNROLL; i++)
            pairs[i] = tutti_load_pair(address + i * TILE_STRIDE);
    }
    char *address = target.rank == IN_SWITCH ? NULL : place_of(arguments, target, at);
    for (int i = 0; i < TILE_UNROLL; i++) {
        if (target.rank == IN_SWITCH)
            tutti_multicast_store(arguments->multicast, to + i * TILE_STRIDE, pairs[i]);
        else
            tutti_store_pair(address + i * TILE_STRIDE, pairs[i]);
    }
}

DEVICE void run_switched_step(const struct team *team, const struct switched_arguments *arguments,
                              struct switched_step step, struct slab slab)
{
    FOR_EACH_TILE (team, nth, tile_at, step.count, slab) {
        const uint32_t start = slab.row + nth * arguments->piece;
        const uint32_t end = start + (uint32_t)least(slab.bytes, tile_at + TILE_BYTES);
        uint32_t at = start + tile_at + team->lane * 16;
        ROLLED for (; step.sources + step.targets == 2 && at + (TILE_UNROLL - 1) * TILE_STRIDE < end;
                    at += TILE_UNROLL * TILE_STRIDE)
            switch_vectors(arguments, step, at, (tutti_switch_type)arguments->type);
        ROLLED for (; at < end; at += TILE_STRIDE) move_vector(arguments, step, at);
    }
}

/* Steps of one level are independent, so each starts on another warp. */
DEVICE void run_round(const struct team *team, const struct switched_arguments *arguments, uint32_t round)
{
    const struct switched *program = &arguments->program;
    struct team turned = *team;
    ROLLED for (int i = 0; i < program->step_count; i++)
    {
        const struct switched_step step = program->steps[i];
        turned.warp = (team->warp + i) % team->warps;
        run_switched_step(&turned, arguments, step, nth_slab(team, arguments, round - step.level));
    }
    ROLLED for (int out = 0; out < 2; out++)
        copy_buffer(team, arguments, nth_slab(team, arguments, round - (out ? program->levels - 1 : 0)), out);
}

DEVICE uint32_t switched_rounds(const struct switched_arguments *arguments)
{
    return arguments->pieces + arguments->program.levels - 1;
}

DEVICE bool meet(const struct team *team, struct call call, uint64_t round)
{
    struct staged_work staged;
    staged.work.signature = *call.signature;
    const struct course course = {&staged, NULL, false, false, false};
    return pass_barrier(team, &course, round);
}

/* A trial is the second round alone. */
DEVICE bool switch_in_rounds(const struct team *team, const struct switched_arguments *arguments, struct call call)
{
    const bool trial = arguments->trial;
    for (uint32_t round = trial; round < (trial ? 2 : switched_rounds(arguments)); round++) {
        const struct team fresh = refreshed(team);
        if (is_herald(&fresh))
            tutti_multicast_fence();
        if (team_any(team, !trial && round && !meet(&fresh, call, team->round + round)))
            return false;
        run_round(&fresh, arguments, round);
        team_sync(team);
    }
    return true;
}

GENERIC void run_switched(struct team *team, ARITHMETIC arithmetic, const struct switched_arguments *arguments)
{
    (void)arithmetic;
    bool ok = arguments->trial || begin_launch(team);
    const struct call call = call_of(team, &arguments->signature, team->sequence);
    if (ok && !arguments->trial) {
        announce_plainly(team, call, team->index == 0);
        trace_call(team, call);
    }
    ok = ok && switch_in_rounds(team, arguments, call);
    if (arguments->trial)
        return;
    ok = ok && check_signatures(team, call);
    if (end_launch(team, ok, 1, switched_rounds(arguments)))
        poison_output(team, arguments->poison, arguments->recv, team->rank, arguments->slice);
    trace_end(team, ok);
}

#endif
