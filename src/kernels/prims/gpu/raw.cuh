/* The raw half of kernels/prims/moves.h for GPUs. Each thread has up to eight loads of 16 bytes in flight before it
 * stores.
 */
#ifndef TUTTI_KERNELS_PRIMS_GPU_RAW_CUH
#define TUTTI_KERNELS_PRIMS_GPU_RAW_CUH

#include "kernels/prims/gpu/access.cuh"
#include "kernels/prims/gpu/accumulator.cuh"
#include "kernels/prims/moves.h"

enum { VECTOR = 16, STEP = WARP * VECTOR, COPY_UNROLL = 8, COPY_CHUNK = STEP * COPY_UNROLL, CROOKED_UNROLL = 4 };

/* The 16 bytes that begin `shift` bytes into `a` and go on in `b`. */
DEVICE Pair funnel(Pair a, Pair b, uint32_t shift)
{
    uint64_t first = shift < 8 ? a.low : a.high, second = shift < 8 ? a.high : b.low,
             third = shift < 8 ? b.low : b.high;
    uint32_t bits = shift % 8 * 8;
    return {first >> bits | second << 1 << (63 - bits), second >> bits | third << 1 << (63 - bits)};
}

/* A warp copies up to CROOKED_UNROLL steps of any alignment. Its stores are aligned, and each is cut from two aligned
 * loads. The ends, where those loads would leave the buffer, go a byte to a thread. */
template <Caching stores>
DEVICE void copy_crooked(const char *from, char *to, uint32_t bytes, uint32_t lane)
{
    uint32_t head = -(uint32_t)(uintptr_t)to % VECTOR, shift = ((uint32_t)(uintptr_t)from + head) % VECTOR;
    head = min(head + (head < shift ? VECTOR : 0), bytes);
    uint32_t tail = head + max((int)(bytes - head + shift) / VECTOR - 1, 0) * VECTOR;
    char first = lane < head ? from[lane] : 0, last = tail + lane < bytes ? from[tail + lane] : 0;
    Pair a[CROOKED_UNROLL] = {}, b[CROOKED_UNROLL] = {};
#pragma unroll
    for (uint32_t i = 0, at = head + lane * VECTOR; i < CROOKED_UNROLL; i++, at += STEP) {
        if (at < tail) {
            a[i] = load_pair<KEPT>(from + at - shift);
            b[i] = load_pair<KEPT>(from + at - shift + VECTOR);
        }
    }
    await_loads();
#pragma unroll
    for (uint32_t i = 0, at = head + lane * VECTOR; i < CROOKED_UNROLL; i++, at += STEP)
        if (at < tail)
            store_pair<stores>(to + at, funnel(a[i], b[i], shift));
    if (lane < head)
        to[lane] = first;
    if (tail + lane < bytes)
        to[tail + lane] = last;
}

template <Caching loads, Caching stores>
DEVICE void copy_chunk(const char *from, char *to, uint32_t bytes, uint32_t lane)
{
    if (RARELY(!is_whole(from, (uint32_t)(uintptr_t)to | bytes, VECTOR))) {
#pragma unroll 1
        for (uint32_t at = 0; at < bytes; at += CROOKED_UNROLL * STEP)
            copy_crooked<stores>(from + at, to + at, min(bytes - at, CROOKED_UNROLL * STEP), lane);
        return;
    }
    const int left = (int)(bytes - lane * VECTOR);
    Pair data[COPY_UNROLL] = {};
#pragma unroll
    for (int i = 0; i < COPY_UNROLL; i++)
        if (i * STEP < left)
            data[i] = load_pair<loads>(from + lane * VECTOR + i * STEP);
    await_loads();
#pragma unroll
    for (int i = 0; i < COPY_UNROLL; i++)
        if (i * STEP < left)
            store_pair<stores>(to + lane * VECTOR + i * STEP, data[i]);
}

template <Caching loads, Caching stores>
DEVICE_COLD void copy_spans(uint32_t thread, const struct span *spans, int count, uint32_t longest)
{
    const struct peers all = {0, (uint8_t)count, 0, inverse_of(count)};
    FOR_EACH_CHUNK (thread / WARP, TEAM_THREADS / WARP, chunk, all, longest, COPY_CHUNK) {
        const struct span &span = spans[chunk.span];
        if (chunk.at < span.bytes)
            copy_chunk<loads, stores>(span.from + chunk.at, span.to + chunk.at, min(span.bytes - chunk.at, COPY_CHUNK),
                                      thread % WARP);
    }
}

DEVICE void copy_to_boxes(const struct team *team, const struct span *spans, int count, uint32_t longest)
{
    if (count)
        copy_spans<STREAMING, KEPT>(team->thread, spans, count, longest);
}

DEVICE void copy_from_boxes(const struct team *team, const struct span *spans, int count, uint32_t longest)
{
    if (count)
        copy_spans<KEPT, STREAMING>(team->thread, spans, count, longest);
}

DEVICE void drain_raw(const struct team *team, const struct route *, uint32_t longest)
{
    copy_from_boxes(team, team->table->drains, team->table->drain_count, longest);
}

/* From the last warp down: the first have the most else to do. */
DEVICE_COLD void copy_range(uint32_t thread, uint32_t threads, const char *from, char *to, uint32_t bytes)
{
#pragma unroll 1
    for (uint32_t at = (threads - 1 - thread) / WARP * COPY_CHUNK; at < bytes; at += threads / WARP * COPY_CHUNK)
        copy_chunk<STREAMING, STREAMING>(from + at, to + at, min(bytes - at, COPY_CHUNK), thread % WARP);
}

DEVICE void copy_across(const struct team *team, struct span span)
{
    copy_range(team->thread, team->threads, span.from, span.to, span.bytes);
}

/* A sum of exactly SOURCES aligned sources, as far as it comes in whole chunks. Returns how far that is. */
template <class Type, int SOURCES>
DEVICE uint32_t sum_chunks(const struct table *table, const struct folding &folding, uint32_t thread)
{
    constexpr int UNROLL = SOURCES <= 2 ? 4 : 8 / SOURCES;
    constexpr uint32_t CHUNK = STEP * UNROLL;
    const uint32_t end = folding.bytes / CHUNK * CHUNK;
#pragma unroll 1
    for (uint32_t at = thread / WARP * CHUNK + thread % WARP * VECTOR; at < end; at += TEAM_THREADS / WARP * CHUNK) {
        uint64_t words[UNROLL][SOURCES][2];
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
            const char *from = table->sources[i] + at;
#pragma unroll
            for (int u = 0; u < UNROLL; u++) {
                Pair pair = load_pair<STREAMING>(from + u * STEP);
                words[u][i][0] = pair.low;
                words[u][i][1] = pair.high;
            }
        }
        await_loads();
        uint64_t results[UNROLL][2];
#pragma unroll
        for (int u = 0; u < UNROLL; u++)
            Accumulator<Type, 2>::sum(words[u], folding.op == TUTTI_AVG, folding.type, results[u]);
#pragma unroll 1
        for (int i = 0; i < table->target_count; i++) {
            char *to = table->targets[i] + at;
#pragma unroll
            for (int u = 0; u < UNROLL; u++)
                store_pair<KEPT>(to + u * STEP, {results[u][0], results[u][1]});
        }
        if (!folding.out)
            continue;
#pragma unroll
        for (int u = 0; u < UNROLL; u++)
            store_pair<STREAMING>(folding.out + at + u * STEP, {results[u][0], results[u][1]});
    }
    return end;
}

/* Any fold of the bytes from `begin` to `end`, with a vector from each of SOURCES sources in flight. */
template <class Type, int SOURCES, bool LOOSE>
DEVICE void fold_vectors(const struct table *table, const struct folding &folding, uint32_t thread, uint32_t begin,
                         uint32_t end)
{
#pragma unroll 1
    for (uint32_t at = begin + thread * VECTOR; at < end; at += TEAM_THREADS * VECTOR) {
        Accumulator<Type, 2> accumulator(folding.type, folding.op);
#pragma unroll 1
        for (int first = 0; first < folding.sources; first += SOURCES) {
            uint64_t words[SOURCES][2] = {};
#pragma unroll
            for (int i = 0; i < SOURCES; i++) {
                if (first + i >= folding.sources)
                    continue;
                const char *from = table->sources[first + i] + at;
                Pair pair = LOOSE ? load_loose_pair(from, (int)(end - at)) : load_pair<STREAMING>(from);
                words[i][0] = pair.low;
                words[i][1] = pair.high;
            }
            accumulator.take(words, folding.sources - first, table->scales + first);
        }
        uint64_t result[2];
        accumulator.finish(folding.sources, result);
        const Pair pair = {result[0], result[1]};
#pragma unroll 1
        for (int i = 0; i < table->target_count; i++)
            LOOSE ? store_loose_pair(table->targets[i] + at, pair, (int)(end - at))
                  : store_pair<KEPT>(table->targets[i] + at, pair);
        if (folding.out)
            LOOSE ? store_loose_pair(folding.out + at, pair, (int)(end - at))
                  : store_pair<STREAMING>(folding.out + at, pair);
    }
}

/* Sums of the usual numbers of sources have loops of their own. The widths keep everything within 64 registers. */
template <class Type>
DEVICE void fold_raw_of(const struct table *table, const struct folding &folding, bool aligned, uint32_t thread)
{
    constexpr bool BULKY = Type::LANES == 8;
    uint32_t done = 0;
    if (!BULKY && aligned && (folding.op == TUTTI_SUM || folding.op == TUTTI_AVG || folding.op == OP_COPY)) {
        if (folding.sources == 8)
            done = sum_chunks<Type, 8>(table, folding, thread);
        else if (folding.sources == 4)
            done = sum_chunks<Type, 4>(table, folding, thread);
        else if (folding.sources == 2)
            done = sum_chunks<Type, 2>(table, folding, thread);
        else if (folding.op == OP_COPY && is_same<Type, Words>)
            done = sum_chunks<Type, 1>(table, folding, thread);
    }
    if (done == folding.bytes)
        return;
    uint32_t whole = aligned ? folding.bytes / VECTOR * VECTOR : 0;
    fold_vectors<Type, BULKY ? 4 : 8, false>(table, folding, thread, done, whole);
    fold_vectors<Type, BULKY ? 2 : 4, true>(table, folding, thread, whole, folding.bytes);
}

GENERIC void fold_raw(const struct team *team, ARITHMETIC arithmetic, const struct route *, bool aligned)
{
    if (team->table->folding.bytes)
        fold_raw_of<decltype(arithmetic)>(team->table, team->table->folding, aligned, team->thread);
}

DEVICE void fill(char *memory, uint8_t value, uint64_t bytes, int thread, int threads)
{
    uint64_t head = least(-(uintptr_t)memory % VECTOR, bytes), tail = head + (bytes - head) / VECTOR * VECTOR;
    uint64_t word = value * UINT64_C(0x0101010101010101);
#pragma unroll 1
    for (uint64_t at = head + (uint64_t)thread * VECTOR; at < tail; at += (uint64_t)threads * VECTOR)
        store_pair<KEPT>(memory + at, {word, word});
    if ((uint64_t)thread < head)
        memory[thread] = (char)value;
    if (tail + thread < bytes)
        memory[tail + thread] = (char)value;
}

#endif
