/* The packet half of kernels/prims/moves.h for GPUs. A packet is two 64-bit words, each with 4 bytes of data and the
 * flag: that a word is never torn is all that it relies on. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_PACKETS_CUH
#define TUTTI_KERNELS_PRIMS_GPU_PACKETS_CUH

#include "kernels/prims/gpu/access.cuh"
#include "kernels/prims/gpu/accumulator.cuh"
#include "kernels/prims/moves.h"

enum {
    PAYLOAD = GPU_PACKET_PAYLOAD,
    PACKET_STEP = WARP * PAYLOAD,
    PACKET_UNROLL = 4,
    PACKET_CHUNK = PACKET_STEP * PACKET_UNROLL
};

DEVICE uint32_t packed_size(uint32_t payload)
{
    return payload * (GPU_PACKET_BYTES / PAYLOAD);
}

DEVICE Pair packet_of(uint64_t payload, uint32_t flag)
{
    return tutti_packet(payload, flag);
}

DEVICE uint64_t payload_of(Pair packet)
{
    return tutti_packet_payload(packet);
}

DEVICE bool has_flag(Pair packet, uint32_t flag)
{
    return tutti_packet_has_flag(packet, flag);
}

/* Polls the packets whose bits are set in `wanted`, all at once, until each has come. Packet i is from rank `peer` + i
 * * `peer_step`. A slow wait is for the first that is missing, so that it is known whom we wait for. */
template <int COUNT>
DEVICE bool await_packets(struct call call, const char *first, uint32_t step, uint32_t wanted, int peer, int peer_step,
                          uint32_t flag, uint64_t (&payloads)[COUNT][1])
{
    for (uint32_t spins = 0;;) {
        Pair packets[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            packets[i] = peek_pair_if(wanted >> i & 1, first + i * step);
        bool all = true;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            all &= !(wanted >> i & 1) | has_flag(packets[i], flag);
            payloads[i][0] = payload_of(packets[i]);
        }
        if (all)
            return true;
        if (!RARELY(pause_between_polls(nullptr, &spins, 0)))
            continue;
#pragma unroll 1
        for (int i = 0; i < COUNT; i++)
            for (struct wait wait = {0, 0}; wanted >> i & 1 && !has_flag(peek_pair(first + i * step), flag);)
                if (!keep_waiting(call, &wait, peer + i * peer_step))
                    return false;
    }
}

DEVICE_COLD void pack_loosely(const char *from, char *to, int bytes, uint32_t flag)
{
    uint64_t payloads[PACKET_UNROLL] = {};
#pragma unroll
    for (int i = 0; i < PACKET_UNROLL; i++)
        if (i * PACKET_STEP < bytes)
            payloads[i] = load_loose(from + i * PACKET_STEP, bytes - i * PACKET_STEP);
#pragma unroll
    for (int i = 0; i < PACKET_UNROLL; i++)
        if (i * PACKET_STEP < bytes)
            post_pair(to + packed_size(i * PACKET_STEP), packet_of(payloads[i], flag));
}

DEVICE void pack(const struct team *team, struct span chunk, uint32_t flag)
{
    const char *from = chunk.from + team->lane * PAYLOAD;
    char *to = chunk.to + packed_size(team->lane * PAYLOAD);
    const int left = (int)chunk.bytes - team->lane * PAYLOAD;
    if (RARELY(!is_whole(chunk.from, chunk.bytes, PAYLOAD))) {
        pack_loosely(from, to, left, flag);
        return;
    }
    uint64_t payloads[PACKET_UNROLL] = {};
#pragma unroll
    for (int i = 0; i < PACKET_UNROLL; i++)
        if (i * PACKET_STEP < left)
            payloads[i] = load_word(from + i * PACKET_STEP);
    await_loads();
#pragma unroll
    for (int i = 0; i < PACKET_UNROLL; i++)
        if (i * PACKET_STEP < left)
            post_pair(to + packed_size(i * PACKET_STEP), packet_of(payloads[i], flag));
}

DEVICE bool unpack(const struct team *team, struct call call, struct span chunk, uint32_t flag)
{
    const int left = (int)chunk.bytes - team->lane * PAYLOAD;
    if (left <= 0)
        return true;
    const uint32_t wanted = (2U << (uint32_t)(left - 1) / PACKET_STEP) - 1;
    uint64_t payloads[PACKET_UNROLL][1];
    if (!await_packets(call, chunk.from + packed_size(team->lane * PAYLOAD), packed_size(PACKET_STEP), wanted,
                       chunk.peer, 0, flag, payloads))
        return false;
    char *to = chunk.to + team->lane * PAYLOAD;
    if (RARELY(!is_whole(chunk.to, chunk.bytes, PAYLOAD))) {
#pragma unroll
        for (int i = 0; i < PACKET_UNROLL; i++)
            if (i * PACKET_STEP < left)
                store_loose(to + i * PACKET_STEP, payloads[i][0], left - i * PACKET_STEP);
        return true;
    }
#pragma unroll
    for (int i = 0; i < PACKET_UNROLL; i++)
        if (i * PACKET_STEP < left)
            store_word(to + i * PACKET_STEP, payloads[i][0]);
    return true;
}

/* Polls WIDTH sources at a time. */
template <class Type, int WIDTH>
DEVICE bool fold_packet(struct call call, const struct folding &folding, const struct packet_paths &paths,
                        const char *rows, uint64_t own, const uint64_t *scales, uint32_t flag, uint64_t (&result)[1])
{
    Accumulator<Type, 1> accumulator(folding.type, folding.op);
    int first = 0;
#pragma unroll 1
    do {
        const uint32_t present = (1U << min(folding.sources - first, WIDTH)) - 1;
        const uint32_t mine = (unsigned)(folding.own - first) < WIDTH ? 1U << (folding.own - first) : 0;
        uint64_t words[WIDTH][1];
        if (!await_packets(call, rows + first * paths.row, paths.row, present & ~mine, paths.first_source + first, 1,
                           flag, words))
            return false;
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            words[i][0] = mine >> i & 1 ? own : words[i][0];
        accumulator.take(words, folding.sources - first, scales + first);
    } while (WIDTH == 8 && RARELY((first += WIDTH) < folding.sources));
    accumulator.finish(folding.sources, result);
    return true;
}

template <int WIDTH, class ARITHMETIC>
DEVICE bool fold_words(const struct team *team, ARITHMETIC arithmetic, struct call call, struct folding folding,
                       struct packet_paths paths, uint32_t flag, bool whole)
{
    const bool has_own = (unsigned)folding.own < (unsigned)folding.sources;
#pragma unroll 1
    for (uint32_t at = team->thread * PAYLOAD; at < folding.bytes; at += team->threads * PAYLOAD) {
        uint64_t own = 0, result[1];
        if (has_own)
            own = RARELY(!whole) ? load_loose(paths.own + at, (int)(folding.bytes - at)) : load_word(paths.own + at);
        if (!with_type(arithmetic, folding.type, [&](auto type) {
                return fold_packet<decltype(type), WIDTH>(call, folding, paths, paths.rows + packed_size(at), own,
                                                          team->table->scales, flag, result);
            }))
            return false;
#pragma unroll 1
        for (int i = 0; i < paths.relays.count; i++)
            post_pair(heap_of(team->context, nth_peer(paths.relays, i, team->size)) +
                          (paths.relay_offset + packed_size(at)),
                      packet_of(result[0], flag));
        if (folding.out && RARELY(!whole))
            store_loose(folding.out + at, result[0], (int)(folding.bytes - at));
        else if (folding.out)
            store_word(folding.out + at, result[0]);
    }
    return true;
}

/* The loop is bound by its instructions, so plain sums and copies get short forms of it. */
GENERIC bool fold_packets(const struct team *team, ARITHMETIC arithmetic, struct call call, struct folding folding,
                          struct packet_paths paths, uint32_t flag)
{
    const bool whole = is_whole(paths.own, folding.bytes | (uint32_t)(uintptr_t)folding.out, PAYLOAD);
    if (is_same<decltype(arithmetic), AnyType> || !whole || (folding.op != TUTTI_SUM && folding.op != OP_COPY) ||
        folding.sources > 4)
        return fold_words<8>(team, arithmetic, call, folding, paths, flag, whole);
    folding.op = TUTTI_SUM;
    return folding.sources > 2 ? fold_words<4>(team, arithmetic, call, folding, paths, flag, true)
                               : fold_words<2>(team, arithmetic, call, folding, paths, flag, true);
}

#endif
