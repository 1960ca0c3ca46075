/* The epilogue of an all-reduce: a team adds the residual to a row of sums, and normalises it.
 *
 * Each warp's worth of vectors gives one partial sum of squares, and those are added in a fixed order. So a row's
 * result depends neither on the team's size nor on the row's address, and every kernel gives the same bits. */
#ifndef TUTTI_KERNELS_NORM_ROW_H
#define TUTTI_KERNELS_NORM_ROW_H

#include "abi/norm.h"
#include "kernels/norm/values.h"
#include "kernels/prims/call.h"

/* The vectors of an aligned row that a thread holds at once. Four make 16 KiB in a team of 256. Other rows take one. */
enum { LOOSE = 1, FEW_HELD = 2, MOST_HELD = 4 };

enum { MOST_PARTIALS = MAX_HIDDEN * sizeof(float) / VECTOR_BYTES / WARP };

#define E4M3_LARGEST 448.0F
#define LEAST_TOKEN_SCALE (1 / (E4M3_LARGEST * 512))

/* The part of a row that a team holds at once. */
struct lap {
    const struct norm *norm;
    uint64_t token;
    uint32_t first; /* byte of the row */
    int held;       /* a constant */
};

#define FOR_EACH_HELD(lap, i) UNROLLED for (int i = 0; i < MOST_HELD; i++) if (i < (lap).held)

DEVICE uint32_t lap_bytes(const struct team *team, struct lap lap)
{
    return lap.held * team->threads * VECTOR_BYTES;
}

DEVICE uint32_t held_at(const struct team *team, struct lap lap, int i)
{
    return lap.first + (i * team->threads + team->thread) * VECTOR_BYTES;
}

DEVICE char *row_in(struct lap lap, char *buffer)
{
    return buffer + lap.token * lap.norm->row_bytes;
}

/* Past the row's end it gives zeros. */
DEVICE void load_held(const struct team *team, struct lap lap, const char *row, tutti_pair *held)
{
    FOR_EACH_HELD (lap, i) {
        const uint32_t at = held_at(team, lap, i);
        const int left = (int)(lap.norm->row_bytes - at);
        held[i].low = held[i].high = 0;
        if (left > 0)
            held[i] = lap.held != LOOSE ? tutti_load_pair(row + at) : load_loose_pair(row + at, left);
    }
}

DEVICE void store_held(const struct team *team, struct lap lap, char *row, int i, tutti_pair vector)
{
    const uint32_t at = held_at(team, lap, i);
    const int left = (int)(lap.norm->row_bytes - at);
    if (left > 0)
        lap.held != LOOSE ? tutti_store_pair(row + at, vector) : store_loose_pair(row + at, vector, left);
}

/* ---- Reductions over a row: sums, or with `greatest`, a constant, maxima of what is not negative ---- */

DEVICE float over_warp(float value, bool greatest)
{
    UNROLLED for (int distance = WARP / 2; distance; distance /= 2)
    {
        const float other = of_other_lane(value, distance);
        value = greatest ? greater_of(value, other) : sum_of(value, other);
    }
    return value;
}

DEVICE float over_team(const struct team *team, const float *partials, uint32_t count, bool greatest)
{
    float value = 0;
    team_sync(team);
    ROLLED for (uint32_t i = team->lane; i < count; i += WARP)
    {
        // NOLINTNEXTLINE(clang-analyzer-core.*): the callers have written `count` of them
        value = greatest ? greater_of(value, partials[i]) : sum_of(value, partials[i]);
    }
    team_sync(team);
    return over_warp(value, greatest);
}

/* ---- The three passes. Each begins with the lap that the one before has left in `held`. ---- */

GENERIC void add_residual(const struct team *team, ARITHMETIC arithmetic, int type, struct lap lap, tutti_pair *held,
                          float *partials)
{
    const struct norm *norm = lap.norm;
    tutti_pair residuals[MOST_HELD] = {{0, 0}};
    load_held(team, lap, row_in(lap, norm->x), held);
    if (norm->residual)
        load_held(team, lap, row_in(lap, norm->residual), residuals);
    FOR_EACH_HELD (lap, i) {
        const uint32_t partial = held_at(team, lap, i) / (WARP * VECTOR_BYTES);
        if (partial * (WARP * VECTOR_BYTES) >= norm->row_bytes)
            break;
        if (norm->residual) {
            const struct values sums = widen_vector(arithmetic, type, held[i]),
                                residual = widen_vector(arithmetic, type, residuals[i]);
            held[i] = narrow_vector(arithmetic, type, EACH_VALUE(sum_of, sums, residual));
            store_held(team, lap, row_in(lap, norm->residual), i, held[i]);
        }
        const struct values values = widen_vector(arithmetic, type, held[i]);
        const float sum = over_warp(sum_of_values(arithmetic, type, EACH_VALUE(product_of, values, values)), false);
        if (team->lane == 0)
            partials[partial] = sum;
    }
}

GENERIC void apply_weight(const struct team *team, ARITHMETIC arithmetic, int type, struct lap lap, tutti_pair *held,
                          const tutti_pair *weights, float factor, float *largest)
{
    const struct norm *norm = lap.norm;
    FOR_EACH_HELD (lap, i) {
        if (held_at(team, lap, i) >= norm->row_bytes)
            break;
        const struct values values = widen_vector(arithmetic, type, held[i]),
                            weight = widen_vector(arithmetic, type, weights[i]);
        const struct values scaled = EACH_VALUE(product_of, values, all_values(factor));
        const struct values biased = EACH_VALUE(sum_of, weight, all_values(norm->weight_bias));
        held[i] = narrow_vector(arithmetic, type, EACH_VALUE(product_of, scaled, biased));
        store_held(team, lap, row_in(lap, norm->x), i, held[i]);
        if (RARELY(norm->token_scales))
            *largest =
                greater_of(*largest, largest_of_values(arithmetic, type, widen_vector(arithmetic, type, held[i])));
    }
}

/* It reads the rounded results back, a vector at a time: division takes many registers. */
GENERIC void quantize(const struct team *team, ARITHMETIC arithmetic, int type, struct lap lap, float scale)
{
    const struct norm *norm = lap.norm;
    const uint32_t count = values_in(arithmetic, type);
    ROLLED for (uint32_t vector = team->thread; vector * count < norm->hidden; vector += team->threads)
    {
        const uint32_t at = vector * VECTOR_BYTES;
        struct values values =
            widen_vector(arithmetic, type, load_loose_pair(row_in(lap, norm->x) + at, (int)(norm->row_bytes - at)));
        values = EACH_VALUE(quotient_of, values, all_values(scale));
        store_loose(norm->quantized + lap.token * norm->hidden + vector * count,
                    narrow_to_e4m3(arithmetic, type, values), (int)least(norm->hidden - vector * count, count));
    }
}

/* The second pass goes backwards, from the lap that the first has left in the registers. */
GENERIC void normalize_as(const struct team *team, ARITHMETIC arithmetic, int type, struct lap lap, float *partials)
{
    const struct norm *norm = lap.norm;
    tutti_pair held[MOST_HELD], weights[MOST_HELD];
    ROLLED for (;; lap.first += lap_bytes(team, lap))
    {
        add_residual(team, arithmetic, type, lap, held, partials);
        if (lap.first + lap_bytes(team, lap) >= norm->row_bytes)
            break;
    }
    load_held(team, lap, norm->weight, weights);
    const float squares = over_team(team, partials, (norm->row_bytes - 1) / (WARP * VECTOR_BYTES) + 1, false);
    const float factor = quotient_of(1.0F, root_of(sum_of(quotient_of(squares, (float)norm->hidden), norm->eps)));
    float largest = 0;
    ROLLED for (;;)
    {
        apply_weight(team, arithmetic, type, lap, held, weights, factor, &largest);
        if (!lap.first)
            break;
        lap.first -= lap_bytes(team, lap);
        load_held(team, lap, row_in(lap, norm->residual ? norm->residual : norm->x), held);
        load_held(team, lap, norm->weight, weights);
    }
    if (!RARELY(norm->quantized))
        return;
    if (norm->token_scales) {
        largest = over_warp(largest, true);
        if (team->lane == 0)
            partials[team->warp] = largest;
        largest = over_team(team, partials, team->warps, true);
    }
    const float scale =
        norm->token_scales ? greater_of(LEAST_TOKEN_SCALE, quotient_of(largest, E4M3_LARGEST)) : *norm->scale;
    if (norm->token_scales && team->thread == 0)
        norm->token_scales[lap.token] = scale;
    quantize(team, arithmetic, type, lap, scale);
}

/* By the whole team, after a team_sync() that follows the stores of the row's sums. `held` is a constant. */
#if ON_GPU
GENERIC void normalize_row(const struct team *team, ARITHMETIC arithmetic, const struct norm *norm, uint64_t token,
                           int held)
{
    BLOCK_SHARED float partials[MAX_BLOCK_TEAMS][MOST_PARTIALS];
    const int place = team->form & FORM_TEAMS ? team->block_thread / TEAM_THREADS : 0;
    normalize_as(team, arithmetic, 0, {norm, token, 0, held}, partials[place]);
}
#else
#define normalize_row(team, arithmetic, norm, token, held) ((void)(arithmetic), normalize_on_cpu(*(norm), token))

DEVICE void normalize_by_type(struct lap lap)
{
    const struct team alone = {.threads = 1, .warps = 1};
    float partials[MOST_PARTIALS];
    if (lap.norm->type == TUTTI_BFLOAT16)
        normalize_as(&alone, 0, TUTTI_BFLOAT16, lap, partials);
    else if (lap.norm->type == TUTTI_FLOAT16)
        normalize_as(&alone, 0, TUTTI_FLOAT16, lap, partials);
    else
        normalize_as(&alone, 0, TUTTI_FLOAT32, lap, partials);
}

/* One copy serves every kernel. A CPU's vectors need no alignment. */
static __attribute__((noinline, unused)) void normalize_on_cpu(struct norm norm, uint64_t token)
{
    if (norm.row_bytes % VECTOR_BYTES)
        normalize_by_type((struct lap){&norm, token, 0, LOOSE});
    else
        normalize_by_type((struct lap){&norm, token, 0, FEW_HELD});
}
#endif

/* By the block that end_launch() has chosen. */
DEVICE void poison_norm(const struct team *team, const struct norm *norm)
{
    ROLLED for (int i = 0; i < 4; i++)
    {
        char *output = i == 0   ? norm->x
                       : i == 1 ? norm->residual
                       : i == 2 ? norm->quantized
                                : (char *)norm->token_scales;
        const uint32_t row_bytes = i < 2 ? norm->row_bytes : i == 2 ? norm->hidden : (uint32_t)sizeof(float);
        if (output)
            fill(output, POISON, norm->tokens * row_bytes, team->block_thread, team->block_threads);
    }
}

#endif
