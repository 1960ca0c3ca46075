/* Large calls, in the rounds of kernels/mesh/staged.h. A thread takes 16 bytes of every slice at a time, or more with
 * fewer ranks, so that it has eight loads in flight. */
#ifndef TUTTI_KERNELS_MESH_QUICK_STAGED_CUH
#define TUTTI_KERNELS_MESH_QUICK_STAGED_CUH

#include "kernels/mesh/quick.cuh"
#include "kernels/mesh/staged.h"

/* One stage's work on one piece. */
struct sweep {
    struct stage stage;
    uint64_t offset; /* in the slices */
    uint32_t bytes;
    uint32_t in, out; /* in the heaps: rank 0's row of the box to read, and this rank's of those to write */
};

/* Where a thread stands in a sweep. */
struct column {
    const struct quick_staged_arguments *arguments;
    uint64_t offset;
    uint32_t in, out;

    __device__ __forceinline__ column(const struct quick_staged_arguments *arguments, const struct sweep &sweep,
                                      uint32_t at)
        : arguments(arguments), offset(sweep.offset + opaque(at)), in(opaque(sweep.in + at)),
          out(opaque(sweep.out + at))
    {
    }
    __device__ __forceinline__ const char *source(uint32_t loads, int rank) const
    {
        return has(loads, rank) ? arguments->from[rank] + offset
                                : arguments->quick.context.heap + (in + rank * arguments->quick.work.row);
    }
    __device__ __forceinline__ char *box(int rank) const
    {
        return arguments->quick.heaps[rank] + out;
    }
    __device__ __forceinline__ char *slice(int rank) const
    {
        return arguments->to[rank] + offset;
    }
};

/* The registers that nothing was put in hold zeros. */
template <class Type, int WIDTH, int WORDS>
DEVICE void blend(const struct quick_arguments *arguments, int how, uint64_t (&words)[WIDTH][WORDS])
{
    if (how == BLEND_SUM)
        return sum_column<Type>(&arguments->work, arguments->context.size, words, arguments->work.averages);
    for (int word = 0; word < WORDS; word++) {
        FOR_EACH_RANK (i)
            words[0][word] |= words[i][word];
        FOR_EACH_RANK (i)
            words[i][word] = words[0][word];
    }
}

/* Whole vectors, all aligned. */
template <class Type, int WIDTH>
DEVICE void sweep_vectors(const struct quick_staged_arguments *arguments, const struct sweep &sweep, uint32_t thread)
{
    constexpr uint32_t UNROLL = MAX_QUICK_RANKS / WIDTH, LAP = TEAM_THREADS * VECTOR;
    const struct stage stage = sweep.stage;
#pragma unroll 1
    for (uint32_t at = thread * VECTOR; at < sweep.bytes; at += UNROLL * LAP) {
        const struct column column(arguments, sweep, at);
        uint64_t words[UNROLL][WIDTH][2] = {};
        auto each = [&](uint32_t mask, auto address, auto visit) {
            FOR_EACH_RANK (i) {
                const auto first = address(i);
#pragma unroll
                for (uint32_t u = 0; u < UNROLL; u++)
                    if (has(mask, i) && (u == 0 || at + u * LAP < sweep.bytes))
                        visit(first + u * LAP, words[u][i]);
            }
        };
        each(
            stage.loads | stage.awaits, [&](int i) { return column.source(stage.loads, i); },
            [](const char *from, auto &word) {
                const Pair pair = load_pair<STREAMING>(from);
                word[0] = pair.low;
                word[1] = pair.high;
            });
        await_loads();
        if (stage.blend)
#pragma unroll
            for (uint32_t u = 0; u < UNROLL; u++)
                blend<Type>(&arguments->quick, stage.blend, words[u]);
        if (stage.sends)
            each(
                stage.sends, [&](int i) { return column.box(i); },
                [](char *to, auto &word) { store_pair<KEPT>(to, {word[0], word[1]}); });
        if (stage.stores)
            each(
                stage.stores, [&](int i) { return column.slice(i); },
                [](char *to, auto &word) { store_pair<STREAMING>(to, {word[0], word[1]}); });
    }
}

enum { PART = 4, APART = WARP * PART };

/* A thread's parts lie a warp apart, so that each access of the warp is contiguous. */
template <class Type, int WIDTH, int PARTS, bool BOUNDED>
DEVICE void move_parts(const struct quick_staged_arguments *arguments, const struct sweep &sweep, uint32_t at)
{
    const struct stage stage = sweep.stage;
    uint32_t parts[WIDTH][PARTS] = {};
    auto each = [&](uint32_t mask, auto address, auto visit) {
        const struct column column(arguments, sweep, opaque(at));
        FOR_EACH_RANK (i) {
            const uint64_t bytes = arguments->bytes[stage.blend ? arguments->quick.context.rank : i];
            const int left = BOUNDED ? (int)up_to(bytes, column.offset, sweep.bytes - at) : PARTS * APART;
            const auto first = address(column, i);
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                if (has(mask, i) && part * APART < left)
                    visit(first + part * APART, parts[i][part]);
        }
    };
    each(
        stage.loads | stage.awaits, [&](auto &column, int i) { return column.source(stage.loads, i); },
        [](const char *from, uint32_t &part) { part = load_half_streaming(from); });
    await_loads();
    if (stage.blend) {
#pragma unroll
        for (int part = 0; part < PARTS; part += 2) {
            uint64_t words[WIDTH][1];
            FOR_EACH_RANK (i)
                words[i][0] = (uint64_t)parts[i][part + 1] << 32 | parts[i][part];
            blend<Type>(&arguments->quick, stage.blend, words);
            FOR_EACH_RANK (i) {
                parts[i][part] = (uint32_t)words[i][0];
                parts[i][part + 1] = (uint32_t)(words[i][0] >> 32);
            }
        }
    }
    if (stage.sends)
        each(
            stage.sends, [](auto &column, int i) { return column.box(i); },
            [](char *to, uint32_t part) { store_half(to, part); });
    if (stage.stores)
        each(
            stage.stores, [](auto &column, int i) { return column.slice(i); },
            [](char *to, uint32_t part) { store_half_streaming(to, part); });
}

/* Any multiples of 4 bytes. Bounds double the instructions, so only the last bytes have them, and those go to the warps
 * that have had least to do. */
template <class Type, int WIDTH>
DEVICE void sweep_parts(const struct quick_staged_arguments *arguments, const struct sweep &sweep, uint32_t thread)
{
    constexpr uint32_t WARPS = TEAM_THREADS / WARP, PARTS = MAX_QUICK_RANKS / WIDTH * VECTOR / PART, LAST_PARTS = 2;
    constexpr uint32_t CHUNK = PARTS * APART, LAST_CHUNK = LAST_PARTS * APART;
    const uint32_t whole = up_to(arguments->shortest, sweep.offset, sweep.bytes) / CHUNK * CHUNK;
    const uint32_t warp = thread / WARP, first = thread % WARP * PART;
#pragma unroll 1
    for (uint32_t at = warp * CHUNK + first; at < whole; at += WARPS * CHUNK)
        move_parts<Type, WIDTH, PARTS, false>(arguments, sweep, at);
#pragma unroll 1
    for (uint32_t at = whole + (WARPS - 1 - warp) * LAST_CHUNK + first; at < sweep.bytes; at += WARPS * LAST_CHUNK)
        move_parts<Type, WIDTH, LAST_PARTS, true>(arguments, sweep, at);
}

template <class Type, int WIDTH, bool RAGGED>
DEVICE void run_stage(const struct team *team, const struct quick_staged_arguments *arguments, uint32_t round, int hop)
{
    const struct rounds rounds = arguments->rounds;
    const uint32_t n = piece_in_round(rounds, round, hop), row = arguments->quick.work.row;
    struct sweep sweep;
    sweep.stage = arguments->quick.work.stages[hop];
    if (n >= rounds.pieces || !(sweep.stage.loads | sweep.stage.awaits))
        return;
    sweep.offset = ((uint64_t)n * team->count + team->index) * row;
    sweep.bytes = up_to(arguments->quick.work.slice, sweep.offset, row);
    sweep.in = staging_box(team, rounds, row, round - 1, hop - 1).offset;
    sweep.out = row_of(staging_box(team, rounds, row, round, hop), team->rank);
    trace_step(team,
               sweep.stage.blend == BLEND_SUM ? TRACE_FOLD
               : hop && !sweep.stage.sends    ? TRACE_DRAIN
                                              : TRACE_PUSH,
               round);
    if (RAGGED &&
        (!arguments->quick.work.aligned || sweep.bytes % VECTOR || sweep.offset + sweep.bytes > arguments->shortest))
        sweep_parts<Type, WIDTH>(arguments, sweep, team->thread);
    else
        sweep_vectors<Type, WIDTH>(arguments, sweep, team->thread);
}

/* The team's last threads take a peer each. */
DEVICE bool meet_quickly(const struct team *team, const struct quick_arguments *arguments, uint64_t round)
{
    const int peer = team->threads - 1 - team->thread;
    if (peer >= team->size || peer == team->rank)
        return true;
    tell_round(team, arguments->heaps[peer], round);
    for (struct wait wait = {0, 0}; !has_told_round(team, peer, round);)
        if (!keep_waiting(call_of(team, &arguments->work.signature, team->sequence), &wait, peer))
            return false;
    return true;
}

/* Teams that start together also wait together, and meanwhile their block moves nothing. */
DEVICE void fall_out_of_step(const struct team *team, uint32_t stagger)
{
    const uint32_t start = (uint32_t)nanoseconds(), delay = team->block_thread / TEAM_THREADS * stagger;
    while (team->thread == 0 && (uint32_t)nanoseconds() - start < delay)
        continue;
    team_sync(team);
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

/* The later stages come first: what they read is then still in the cache. Unless the call is RAGGED, its slices are
 * whole and aligned, and leaving out the code for others frees the registers that it would take. */
template <class Type, int WIDTH, bool RAGGED>
DEVICE void run_quick_staged(struct team *team, const struct quick_staged_arguments *arguments)
{
    __shared__ struct progress found;
    const struct quick_arguments *quick = &arguments->quick;
    fall_out_of_step(team, arguments->stagger);
    bool ok = begin_launch(team);
    found.sequence = team->sequence;
    found.round = team->round;
    found.launches = team->launches;
    if (ok) {
        const struct call call = call_of(team, &quick->work.signature, team->sequence);
        trace_call(team, call);
        announce_plainly(team, call, team->index == 0);
    }
    for (uint32_t round = 0; ok; round++) {
#pragma unroll 1
        for (int hop = quick->work.hops; hop >= 0; hop--) {
            const struct team fresh = recalled(team, &found);
            run_stage<Type, WIDTH, RAGGED>(&fresh, arguments, round, hop);
        }
        if (round == arguments->rounds.last)
            break;
        const struct team fresh = recalled(team, &found);
        team_sync(&fresh);
        trace_step(&fresh, TRACE_WAIT, round + 1);
        ok = !team_any(&fresh, !meet_quickly(&fresh, quick, fresh.round + round + 1));
    }
    const struct team last = recalled(team, &found);
    ok = ok && check_signatures(&last, call_of(&last, &quick->work.signature, last.sequence));
    trace_end(&last, ok);
    if (end_launch(&last, ok, 1, arguments->rounds.last))
        poison_output(&last, quick->work.poison, quick->work.recv, last.rank, quick->work.slice);
}

#endif
