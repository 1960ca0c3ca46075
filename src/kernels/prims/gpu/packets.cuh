/* The packet half of kernels/prims/moves_interface.h for GPUs. A packet is two 64-bit words, each with 4 bytes of data
 * and the flag: that a word is never torn is all that it relies on. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_PACKETS_CUH
#define TUTTI_KERNELS_PRIMS_GPU_PACKETS_CUH

#include "kernels/prims/gpu/access.cuh"
#include "kernels/prims/gpu/accumulator.cuh"
#include "kernels/prims/moves_interface.h"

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

using Payload = uint64_t;
using Packet = Pair;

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

DEVICE Payload load_payload_if(uint32_t wanted, int grain, const char *from, int bytes)
{
    if (grain == 4)
        return load_half_if(wanted, from) | (uint64_t)load_half_if(bytes > 4 ? wanted : 0, from + 4) << 32;
    return grain == PAYLOAD ? load_word_if(wanted, from) : wanted ? load_loose(from, bytes) : 0;
}

DEVICE void store_payload_if(uint32_t wanted, int grain, const struct team *team, char *to, Payload payload, int bytes)
{
    store_output(team, wanted, grain, KEPT, to, {payload, 0}, min(bytes, PAYLOAD));
    if (grain == 4)
        store_output(team, bytes > 4 ? wanted : 0, grain, KEPT, to + 4, {payload >> 32, 0}, 4);
}

DEVICE void claim_packet(char *, uint32_t)
{
}

DEVICE void post_packet_if(uint32_t wanted, char *to, Packet packet)
{
    post_pair_if(wanted, to, packet);
}

DEVICE void poll_packet_if(uint32_t wanted, const char *from, Packet *packet)
{
    refresh_pair_if(wanted, from, *packet);
}

/* Polls the packets whose bits are set in `wanted`, all at once, until each has come. */
template <int COUNT>
DEVICE bool await_packets(struct call_ref call, const char *first, uint32_t step, uint32_t wanted, int peer,
                          uint32_t flag, uint64_t (&payloads)[COUNT])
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
            payloads[i] = payload_of(packets[i]);
        }
        if (all)
            return true;
        if (!RARELY(pause_between_polls(nullptr, &spins, 0)))
            continue;
#pragma unroll 1
        for (int i = 0; i < COUNT; i++)
            for (struct wait wait = {0, 0}; wanted >> i & 1 && !has_flag(peek_pair(first + i * step), flag);)
                if (!keep_waiting(call, &wait, peer))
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

DEVICE bool unpack(const struct team *team, struct call_ref call, struct span chunk, uint32_t flag)
{
    const int left = (int)chunk.bytes - team->lane * PAYLOAD;
    if (left <= 0)
        return true;
    const uint32_t wanted = (2U << (uint32_t)(left - 1) / PACKET_STEP) - 1;
    uint64_t payloads[PACKET_UNROLL];
    if (!await_packets(call, chunk.from + packed_size(team->lane * PAYLOAD), packed_size(PACKET_STEP), wanted,
                       chunk.peer, flag, payloads))
        return false;
    char *to = chunk.to + team->lane * PAYLOAD;
    if (RARELY(!is_whole(chunk.to, chunk.bytes, PAYLOAD))) {
#pragma unroll
        for (int i = 0; i < PACKET_UNROLL; i++)
            store_payload_if(i * PACKET_STEP < left, 1, team, to + i * PACKET_STEP, payloads[i],
                             left - i * PACKET_STEP);
        return true;
    }
#pragma unroll
    for (int i = 0; i < PACKET_UNROLL; i++)
        store_payload_if(i * PACKET_STEP < left, PAYLOAD, team, to + i * PACKET_STEP, payloads[i], PAYLOAD);
    return true;
}

/* ---- Folds ---- */

#define FOLDER(name, arithmetic, type, op) Accumulator<decltype(arithmetic), 1> name(type, op)
#define WITH_TYPE(arithmetic, type, expression) with_type(arithmetic, type, [&](auto arithmetic) { return expression; })

template <class Type>
DEVICE void fold_payloads(const struct team *team, Accumulator<Type, 1> *folder, const Payload *payloads, int first,
                          int count)
{
    uint64_t words[GROUP][1];
    UNROLLED for (int i = 0; i < GROUP; i++) words[i][0] = payloads[i];
    folder->take(words, count, team->table->scales + first);
}

template <class Type>
DEVICE Payload folded_payload(const struct team *team, Accumulator<Type, 1> *folder, int)
{
    uint64_t result[1];
    folder->finish(team->size, result);
    return result[0];
}

/* Registers past the last rank get the sum's identity, so that no jump depends on the size. */
template <class Type, int WORDS>
DEVICE void sum_registers(const struct team *team, int type, bool averages, uint64_t (*words)[2])
{
    Accumulator<Type, WORDS> sum(type, TUTTI_SUM);
    uint64_t result[WORDS], sources[GROUP][WORDS] = {};
    sum.finish(0, result);
    FOR_EACH_IN_GROUP (team, i)
        for (int word = 0; word < WORDS; word++)
            sources[i][word] = i <= team->width / 2 || i < team->size ? words[i][word] : result[word];
    sum.take(sources, team->width, nullptr);
    if (RARELY(averages))
        sum.divide(team->size);
    sum.finish(team->size, result);
    FOR_EACH_IN_GROUP (team, i)
        for (int word = 0; word < WORDS; word++)
            words[i][word] = result[word];
}

GENERIC void sum_words(const struct team *team, ARITHMETIC, int type, bool averages, uint64_t (*words)[2], int count)
{
    if constexpr (!is_same<ARITHMETIC, AnyType>)
        count == 2 ? sum_registers<ARITHMETIC, 2>(team, type, averages, words)
                   : sum_registers<ARITHMETIC, 1>(team, type, averages, words);
}

GENERIC void sum_payloads(const struct team *team, ARITHMETIC arithmetic, int type, bool averages, Payload *payloads,
                          int)
{
    uint64_t words[GROUP][2] = {};
    FOR_EACH_IN_GROUP (team, i)
        words[i][0] = payloads[i];
    sum_words(team, arithmetic, type, averages, words, 1);
    FOR_EACH_IN_GROUP (team, i)
        payloads[i] = words[i][0];
}

#endif
