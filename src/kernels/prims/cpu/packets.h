/* The packets of kernels/prims/moves.h, for the CPU. A packet's flag shares a cache line with the start of its payload.
 */
#ifndef TUTTI_KERNELS_PRIMS_CPU_PACKETS_H
#define TUTTI_KERNELS_PRIMS_CPU_PACKETS_H

#include "kernels/prims/cpu/raw.h"

enum { PAYLOAD_OFFSET = CPU_PACKET_PAYLOAD < 32 ? 8 : 32, PACKET_CHUNK = CPU_PACKET_PAYLOAD };

DEVICE uint32_t packed_size(uint32_t payload)
{
    return payload / CPU_PACKET_PAYLOAD * CPU_PACKET_BYTES;
}

/* The flag's line is left for last, since the reader keeps taking it back. */
DEVICE void claim_payload(char *packet, uint32_t bytes)
{
    claim_lines(packet, LINE_BYTES, PAYLOAD_OFFSET + bytes);
}

/* Pairs with the writer's store_release() of the flag. */
DEVICE bool await_packet(struct call call, const char *packet, uint32_t bytes, uint32_t flag, int peer)
{
    struct wait wait = {0, 0};
    while (load_acquire((const uint64_t *)packet) != flag)
        if (!keep_waiting(call, &wait, peer))
            return false;
    for (uint32_t at = LINE_BYTES; at < PAYLOAD_OFFSET + bytes; at += LINE_BYTES)
        __builtin_prefetch(packet + at);
    return true;
}

DEVICE void pack(const struct team *team, struct span chunk, uint32_t flag)
{
    (void)team;
    if (!chunk.bytes)
        return;
    const uint32_t beside_flag = least(chunk.bytes, LINE_BYTES - PAYLOAD_OFFSET);
    claim_payload(chunk.to, chunk.bytes);
    memcpy(chunk.to + PAYLOAD_OFFSET + beside_flag, chunk.from + beside_flag, chunk.bytes - beside_flag);
    memcpy(chunk.to + PAYLOAD_OFFSET, chunk.from, beside_flag);
    store_release((uint64_t *)chunk.to, flag);
}

DEVICE bool unpack(const struct team *team, struct call call, struct span chunk, uint32_t flag)
{
    (void)team;
    if (!chunk.bytes)
        return true;
    if (!await_packet(call, chunk.from, chunk.bytes, flag, chunk.peer))
        return false;
    memcpy(chunk.to, chunk.from + PAYLOAD_OFFSET, chunk.bytes);
    return true;
}

GENERIC bool fold_packets(const struct team *team, ARITHMETIC arithmetic, struct call call, struct folding folding,
                          struct packet_paths paths, uint32_t flag)
{
    (void)arithmetic;
    const char **sources = team->table->sources;
    char **targets = team->table->targets;
    for (uint32_t at = 0; at < folding.bytes; at += CPU_PACKET_PAYLOAD) {
        struct folding one = folding;
        one.bytes = least(folding.bytes - at, CPU_PACKET_PAYLOAD);
        one.out = folding.out ? folding.out + at : NULL;
        for (int i = 0; i < paths.relays.count; i++) {
            targets[i] = heap_of(team->context, nth_peer(paths.relays, i, team->size)) + paths.relay_offset +
                         packed_size(at) + PAYLOAD_OFFSET;
            claim_payload(targets[i] - PAYLOAD_OFFSET, one.bytes);
        }
        for (int i = 0; i < folding.sources; i++) {
            const char *packet = paths.rows + i * paths.row + packed_size(at);
            glance(paths.rows + packed_size(at), paths.row, folding.sources, i);
            if (i != folding.own && !await_packet(call, packet, one.bytes, flag, paths.first_source + i))
                return false;
            sources[i] = i == folding.own ? paths.own + at : packet + PAYLOAD_OFFSET;
        }
        glance(signature_from(call, 0), sizeof(struct announcement), team->size, team->rank);
        fold_bytes(team, one, sources, targets, paths.relays.count);
        for (int i = 0; i < paths.relays.count; i++)
            store_release((uint64_t *)(targets[i] - PAYLOAD_OFFSET), flag);
    }
    return true;
}

#endif
