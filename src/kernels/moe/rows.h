/* The two ways to move a tile's rows: each token's own to its others, and the sum of its others to its own. */
#ifndef TUTTI_KERNELS_MOE_ROWS_H
#define TUTTI_KERNELS_MOE_ROWS_H

#include "kernels/moe/tile.h"

enum {
    ROW_VECTOR = 16,
    ROW_STEP = WARP * ROW_VECTOR,
    PART_GRAIN = 512,
    SCATTER_VECTORS = 4, /* that a thread loads before it stores */
    SCATTER_CHUNK = ON_GPU ? SCATTER_VECTORS * ROW_STEP : COPY_CHUNK,
};

/* This team's part of each row, cut into the chunks that a warp moves. */
struct row_part {
    uint32_t begin, end, chunk_bytes, chunks;
};

struct row_chunk {
    uint32_t token, at, bytes;
};

DEVICE struct row_part row_part_of(const struct team *team, const struct moe_arguments *arguments, uint32_t row_bytes,
                                   uint32_t chunk_bytes)
{
    const uint32_t grain = arguments->parts * PART_GRAIN, width = (row_bytes + grain - 1) / grain * PART_GRAIN;
    const uint32_t begin = team->index / arguments->strands * width, bytes = up_to(row_bytes, begin, width);
    const struct row_part part = {begin, begin + bytes, chunk_bytes, (bytes + chunk_bytes - 1) / chunk_bytes};
    return part;
}

DEVICE struct row_chunk row_chunk_of(struct row_part part, uint32_t number)
{
    const uint32_t at = part.begin + number % part.chunks * part.chunk_bytes;
    const struct row_chunk chunk = {number / part.chunks, at, up_to(part.end, at, part.chunk_bytes)};
    return chunk;
}

#define FOR_EACH_ROW_CHUNK(team, number, part, tokens) \
    ROLLED for (uint32_t number = (team)->warp; number < (tokens) * (part).chunks; number += (team)->warps)

/* ---- Scattering ---- */

/* By a warp. The chunk is loaded once, however many rows it goes to. */
DEVICE void scatter_vectors(const struct team *team, const char *own, char *const *others, int count,
                            struct row_chunk chunk)
{
    const uint32_t end = chunk.at + chunk.bytes;
    ROLLED for (uint32_t at = chunk.at + team->lane * ROW_VECTOR; at < end; at += SCATTER_VECTORS * ROW_STEP)
    {
        tutti_pair data[SCATTER_VECTORS] = {{0, 0}};
        UNROLLED for (int i = 0; i < SCATTER_VECTORS; i++) if (at + i * ROW_STEP < end) data[i] =
            tutti_load_pair_streaming(own + at + i * ROW_STEP);
        await_loads();
        ROLLED for (int other = 0; other < count; other++)
        {
            char *to = others[other];
            if (!to)
                continue;
            UNROLLED for (int i = 0; i < SCATTER_VECTORS; i++) if (at + i * ROW_STEP < end)
                tutti_store_pair(to + at + i * ROW_STEP, data[i]);
        }
    }
}

/* By the whole team, between two barriers. The other rows are ours, and so aligned if their size is. */
DEVICE void scatter_tile(const struct team *team, const struct moe_arguments *arguments, const struct tile *tile,
                         uint32_t count)
{
    const int top_k = (int)arguments->shape.top_k;
    ROLLED for (int field = 0; field < MOE_FIELDS && arguments->shape.field_bytes[field]; field++)
    {
        const uint32_t row_bytes = arguments->shape.field_bytes[field];
        const struct row_part part = row_part_of(team, arguments, row_bytes, SCATTER_CHUNK);
        FOR_EACH_ROW_CHUNK (team, number, part, count) {
            const struct row_chunk chunk = row_chunk_of(part, number);
            const char *own = tile->own[field][chunk.token];
            char *const *others = &tile->others[field][chunk.token * top_k];
            if (!own)
                continue;
            if (!RARELY(((uintptr_t)own | row_bytes) % ROW_VECTOR)) {
                scatter_vectors(team, own, others, top_k, chunk);
                continue;
            }
            ROLLED for (int other = 0; other < top_k; other++)
            {
                if (!others[other])
                    continue;
                const struct span span = {own + chunk.at, others[other] + chunk.at, chunk.bytes, 0};
                copy_to_slot(team, span);
            }
        }
    }
}

/* ---- Summing: in order, in float32, with each product rounded by itself. No terms give zeros. ---- */

#if ON_GPU

/* By a warp, with VECTORS loads from each of TERMS rows in flight for each thread. */
template <class Type, int TERMS, int VECTORS, bool LOOSE>
DEVICE void sum_chunk(const struct team *team, char *own, char *const *others, const float *factors, int terms,
                      struct row_chunk chunk)
{
    const uint32_t at = chunk.at + team->lane * ROW_VECTOR;
    const int left = (int)chunk.bytes - team->lane * ROW_VECTOR;
    float sums[2 * VECTORS][Type::LANES];
    UNROLLED for (auto &word : sums) UNROLLED for (float &sum : word) sum = terms ? -0.0F : 0.0F;
    ROLLED for (int first = 0; first < terms; first += TERMS)
    {
        Pair data[TERMS][VECTORS] = {};
        UNROLLED for (int i = 0; i < TERMS * VECTORS; i++)
        {
            const int term = i / VECTORS, offset = i % VECTORS * ROW_STEP;
            if (first + term < terms && offset < left) {
                const char *from = others[first + term] + at + offset;
                data[term][i % VECTORS] = LOOSE ? load_loose_pair(from, left - offset) : load_pair<STREAMING>(from);
            }
        }
        await_loads();
        UNROLLED for (int term = 0; term < TERMS; term++)
        {
            if (first + term >= terms)
                break;
            const float factor = factors[first + term];
            UNROLLED for (int word = 0; word < 2 * VECTORS; word++)
            {
                float x[Type::LANES];
                Type::widen(word % 2 ? data[term][word / 2].high : data[term][word / 2].low, 0, x);
                UNROLLED for (int i = 0; i < Type::LANES; i++) sums[word][i] =
                    Type::add(sums[word][i], Type::multiply(x[i], factor));
            }
        }
        if (!LOOSE && VECTORS > 1) /* it is given no more terms, and a loop would cost registers */
            break;
    }
    UNROLLED for (int i = 0; i < VECTORS; i++)
        store_output(team, i * ROW_STEP < left, LOOSE ? 1 : ROW_VECTOR, KEPT, own + at + i * ROW_STEP,
                     {Type::narrow(sums[2 * i], 0), Type::narrow(sums[2 * i + 1], 0)}, left - i * ROW_STEP);
}

template <class Type, int TERMS, int VECTORS, bool LOOSE>
DEVICE void sum_rows(const struct team *team, const struct moe_arguments *arguments, const struct tile *tile,
                     uint32_t count)
{
    const struct row_part part = row_part_of(team, arguments, arguments->shape.result_bytes, VECTORS * ROW_STEP);
    FOR_EACH_ROW_CHUNK (team, number, part, count) {
        const struct row_chunk chunk = row_chunk_of(part, number);
        const uint32_t first = chunk.token * arguments->shape.top_k;
        if (char *own = tile->own[MOE_ROW][chunk.token])
            sum_chunk<Type, TERMS, VECTORS, LOOSE>(team, own, &tile->others[MOE_ROW][first], &tile->factors[first],
                                                   tile->terms[chunk.token], chunk);
    }
}

/* By the whole team, between two barriers. */
GENERIC void sum_tile(const struct team *team, ARITHMETIC, const struct moe_arguments *arguments,
                      const struct tile *tile, uint32_t count)
{
    const struct moe_shape &shape = arguments->shape;
    if constexpr (!is_same<ARITHMETIC, Words>) {
        if (RARELY(!is_whole(arguments->output, shape.result_bytes, ROW_VECTOR)))
            sum_rows<ARITHMETIC, 2, 1, true>(team, arguments, tile, count);
        else if (shape.top_k <= 4 || (shape.ranks <= 4 && !shape.by_expert))
            sum_rows<ARITHMETIC, 4, 2, false>(team, arguments, tile, count);
        else
            sum_rows<ARITHMETIC, 8, 1, false>(team, arguments, tile, count);
    }
}

#else

/* A weighted average with a divisor of 1 is that sum. */
GENERIC void sum_tile(const struct team *team, ARITHMETIC arithmetic, const struct moe_arguments *arguments,
                      const struct tile *tile, uint32_t count)
{
    (void)arithmetic;
    const struct row_part part = row_part_of(team, arguments, arguments->shape.result_bytes, COPY_CHUNK);
    FOR_EACH_ROW_CHUNK (team, number, part, count) {
        const struct row_chunk chunk = row_chunk_of(part, number);
        const int first = (int)(chunk.token * arguments->shape.top_k), terms = tile->terms[chunk.token];
        if (!tile->own[MOE_ROW][chunk.token])
            continue;
        void *sum = tile->own[MOE_ROW][chunk.token] + chunk.at;
        const void *sources[MOE_MAX_TOP_K];
        double factors[MOE_MAX_TOP_K + 1];
        for (int i = 0; i < terms; i++) {
            sources[i] = tile->others[MOE_ROW][first + i] + chunk.at;
            factors[i] = tile->factors[first + i];
        }
        factors[terms] = 1;
        const struct fold fold = {sources, terms, &sum, 1, NULL, chunk.bytes, 1, factors};
        if (terms)
            fold_select(team->context->state->isa, arguments->shape.type, TUTTI_AVG)(&fold);
        else
            memset(sum, 0, chunk.bytes);
    }
}

#endif

#endif
