/* The raw half of kernels/prims/moves_interface.h for GPUs. Each thread has up to eight loads of 16 bytes in flight
 * before it stores.
 */
#ifndef TUTTI_KERNELS_PRIMS_GPU_RAW_CUH
#define TUTTI_KERNELS_PRIMS_GPU_RAW_CUH

#include "kernels/prims/gpu/access.cuh"
#include "kernels/prims/gpu/accumulator.cuh"
#include "kernels/prims/moves_interface.h"

enum { VECTOR = 16, STEP = WARP * VECTOR, COPY_UNROLL = 8, COPY_CHUNK = STEP * COPY_UNROLL, UNALIGNED_UNROLL = 4 };

/* The 16 bytes that begin `shift` bytes into `a` and go on in `b`. */
DEVICE Pair funnel(Pair a, Pair b, uint32_t shift)
{
    uint64_t first = shift < 8 ? a.low : a.high, second = shift < 8 ? a.high : b.low,
             third = shift < 8 ? b.low : b.high;
    uint32_t bits = shift % 8 * 8;
    return {first >> bits | second << 1 << (63 - bits), second >> bits | third << 1 << (63 - bits)};
}

template <bool OUTPUT>
DEVICE void store_vector(const struct team *team, bool wanted, char *to, Pair data)
{
    if (OUTPUT)
        store_output(team, wanted, VECTOR, STREAMING, to, data, VECTOR);
    else if (wanted)
        store_pair<KEPT>(to, data);
}

template <bool OUTPUT>
DEVICE void store_byte(const struct team *team, bool wanted, char *to, char byte)
{
    if (OUTPUT)
        store_output(team, wanted, 1, KEPT, to, {(uint8_t)byte, 0}, 1);
    else if (wanted)
        *to = byte;
}

/* A warp copies up to UNALIGNED_UNROLL steps of any alignment. Its stores are aligned, and each is cut from two aligned
 * loads. The ends, where those loads would leave the buffer, go a byte to a thread. */
template <bool OUTPUT>
DEVICE void copy_unaligned(const struct team *team, const char *from, char *to, uint32_t bytes)
{
    const uint32_t lane = team->lane;
    uint32_t head = -(uint32_t)(uintptr_t)to % VECTOR, shift = ((uint32_t)(uintptr_t)from + head) % VECTOR;
    head = min(head + (head < shift ? VECTOR : 0), bytes);
    uint32_t tail = head + max((int)(bytes - head + shift) / VECTOR - 1, 0) * VECTOR;
    char first = lane < head ? from[lane] : 0, last = tail + lane < bytes ? from[tail + lane] : 0;
    Pair a[UNALIGNED_UNROLL] = {}, b[UNALIGNED_UNROLL] = {};
#pragma unroll
    for (uint32_t i = 0, at = head + lane * VECTOR; i < UNALIGNED_UNROLL; i++, at += STEP) {
        if (at < tail) {
            a[i] = load_pair<KEPT>(from + at - shift);
            b[i] = load_pair<KEPT>(from + at - shift + VECTOR);
        }
    }
    await_loads();
#pragma unroll
    for (uint32_t i = 0, at = head + lane * VECTOR; i < UNALIGNED_UNROLL; i++, at += STEP)
        store_vector<OUTPUT>(team, at < tail, to + at, funnel(a[i], b[i], shift));
    store_byte<OUTPUT>(team, lane < head, to + lane, first);
    store_byte<OUTPUT>(team, tail + lane < bytes, to + tail + lane, last);
}

template <bool OUTPUT>
DEVICE void copy_chunk(const struct team *team, const char *from, char *to, uint32_t bytes)
{
    const uint32_t lane = team->lane;
    if (RARELY(!is_whole(from, (uint32_t)(uintptr_t)to | bytes, VECTOR))) {
#pragma unroll 1
        for (uint32_t at = 0; at < bytes; at += UNALIGNED_UNROLL * STEP)
            copy_unaligned<OUTPUT>(team, from + at, to + at, min(bytes - at, UNALIGNED_UNROLL * STEP));
        return;
    }
    const int left = (int)(bytes - lane * VECTOR);
    Pair data[COPY_UNROLL] = {};
#pragma unroll
    for (int i = 0; i < COPY_UNROLL; i++)
        if (i * STEP < left)
            data[i] = load_pair<OUTPUT ? KEPT : STREAMING>(from + lane * VECTOR + i * STEP);
    await_loads();
#pragma unroll
    for (int i = 0; i < COPY_UNROLL; i++)
        store_vector<OUTPUT>(team, i * STEP < left, to + lane * VECTOR + i * STEP, data[i]);
}

DEVICE void copy_to_slot(const struct team *team, struct span chunk)
{
    copy_chunk<false>(team, chunk.from, chunk.to, chunk.bytes);
}

DEVICE void copy_to_output(const struct team *team, struct span chunk, int)
{
    copy_chunk<true>(team, chunk.from, chunk.to, chunk.bytes);
}

/* A sum of exactly SOURCES aligned sources, as far as it comes in whole chunks. Returns how far that is. */
template <class Type, int SOURCES>
DEVICE uint32_t sum_chunks(const struct team *team, const struct folding &folding)
{
    const struct table *table = team->table;
    const uint32_t thread = team->thread;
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
            store_output(team, true, VECTOR, folding.keeps ? KEPT : STREAMING, folding.out + at + u * STEP,
                         {results[u][0], results[u][1]}, VECTOR);
    }
    return end;
}

/* Any fold of the bytes from `begin` to `end`, with a vector from each of SOURCES sources in flight. */
template <class Type, int SOURCES, bool LOOSE>
DEVICE void fold_vectors(const struct team *team, const struct folding &folding, uint32_t begin, uint32_t end)
{
    const struct table *table = team->table;
#pragma unroll 1
    for (uint32_t at = begin + team->thread * VECTOR; at < end; at += TEAM_THREADS * VECTOR) {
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
        store_output(team, folding.out != nullptr, LOOSE ? 1 : VECTOR, folding.keeps ? KEPT : STREAMING,
                     (char *)((uintptr_t)folding.out + at), pair, (int)(end - at));
    }
}

/* Sums of the usual numbers of sources have loops of their own. The widths keep everything within 64 registers. */
GENERIC void fold_raw(const struct team *team, ARITHMETIC, bool aligned, int)
{
    using Type = ARITHMETIC;
    const struct folding &folding = team->table->folding;
    constexpr bool BULKY = Type::LANES == 8;
    uint32_t done = 0;
    if (!BULKY && aligned && (folding.op == TUTTI_SUM || folding.op == TUTTI_AVG || folding.op == OP_COPY)) {
        if (folding.sources == 8)
            done = sum_chunks<Type, 8>(team, folding);
        else if (folding.sources == 4)
            done = sum_chunks<Type, 4>(team, folding);
        else if (folding.sources == 2)
            done = sum_chunks<Type, 2>(team, folding);
        else if (folding.op == OP_COPY && is_same<Type, Words>)
            done = sum_chunks<Type, 1>(team, folding);
    }
    if (done == folding.bytes)
        return;
    uint32_t whole = aligned ? folding.bytes / VECTOR * VECTOR : 0;
    fold_vectors<Type, BULKY ? 4 : 8, false>(team, folding, done, whole);
    fold_vectors<Type, BULKY ? 2 : 4, true>(team, folding, whole, folding.bytes);
}

DEVICE void store_vector_output(const struct team *team, uint32_t wanted, bool keeps, char *to, Pair data)
{
    store_output(team, wanted, VECTOR, keeps ? KEPT : STREAMING, to, data, VECTOR);
}

DEVICE void store_half_output(const struct team *team, char *to, uint32_t half)
{
    store_output(team, true, 4, STREAMING, to, {half, 0}, 4);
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
