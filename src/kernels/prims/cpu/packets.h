/* The packets of kernels/prims/moves_interface.h, for the CPU. A packet's flag shares a cache line with the start of
 * its payload.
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
DEVICE void claim_packet(char *packet, uint32_t bytes)
{
    claim_lines(packet, LINE_BYTES, PAYLOAD_OFFSET + bytes);
}

/* Pairs with the writer's store_release() of the flag. */
DEVICE bool await_packet(struct call_ref call, const char *packet, uint32_t bytes, uint32_t flag, int peer)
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
    claim_packet(chunk.to, chunk.bytes);
    memcpy(chunk.to + PAYLOAD_OFFSET + beside_flag, chunk.from + beside_flag, chunk.bytes - beside_flag);
    memcpy(chunk.to + PAYLOAD_OFFSET, chunk.from, beside_flag);
    store_release((uint64_t *)chunk.to, flag);
}

DEVICE bool unpack(const struct team *team, struct call_ref call, struct span chunk, uint32_t flag)
{
    (void)team;
    if (!chunk.bytes)
        return true;
    if (!await_packet(call, chunk.from, chunk.bytes, flag, chunk.peer))
        return false;
    memcpy(chunk.to, chunk.from + PAYLOAD_OFFSET, chunk.bytes);
    return true;
}

/* ---- A packet at a time ---- */

enum { PAYLOAD = CPU_PACKET_PAYLOAD };

typedef struct {
    const char *data; /* NULL for none */
    uint32_t bytes;   /* of one that is to be sent */
} Payload;

typedef struct {
    Payload payload;
    uint64_t flag;
} Packet;

#define load_payload_if(wanted, grain, from, bytes) ((Payload){(wanted) ? (from) : NULL, bytes})
#define store_payload_if(wanted, grain, team, to, payload, bytes) \
    ((wanted) ? (void)memcpy(to, (payload).data, bytes) : (void)0)

DEVICE Packet packet_of(Payload payload, uint32_t flag)
{
    return (Packet){payload, flag};
}

DEVICE void post_packet_if(uint32_t wanted, char *to, Packet packet)
{
    if (wanted)
        pack(NULL, (struct span){packet.payload.data, to, packet.payload.bytes, 0}, packet.flag);
}

/* Pairs with the store in pack(). */
DEVICE void poll_packet_if(uint32_t wanted, const char *from, Packet *packet)
{
    if (wanted)
        *packet = (Packet){{from + PAYLOAD_OFFSET, 0}, load_acquire((const uint64_t *)from)};
}

DEVICE bool has_flag(Packet packet, uint32_t flag)
{
    return packet.flag == flag;
}

DEVICE Payload payload_of(Packet packet)
{
    return packet.payload;
}

#define FOLDER(name, arithmetic, type, op) struct folding name = {0, 0 * (arithmetic), NULL, type, op, false}
#define WITH_TYPE(arithmetic, type, expression) (expression)

DEVICE void fold_payloads(const struct team *team, struct folding *folder, const Payload *payloads, int first,
                          int count)
{
    (void)first;
    for (int i = 0; i < count && i < GROUP; i++)
        if (payloads[i].data) /* an unrolled copy has only one */
            team->table->sources[folder->sources++] = payloads[i].data;
}

/* The sources' lines are asked for at once, and not as the fold comes to them. */
DEVICE Payload folded_payload(const struct team *team, struct folding *folder, int bytes)
{
    struct table *table = team->table;
    if (folder->op == OP_COPY)
        return (Payload){table->sources[0], bytes};
    for (int i = 0; i < folder->sources; i++)
        for (int at = LINE_BYTES - PAYLOAD_OFFSET; at < bytes; at += LINE_BYTES)
            __builtin_prefetch(table->sources[i] + at);
    folder->bytes = bytes;
    folder->out = table->folded;
    fold_bytes(team, *folder, table->sources, table->targets, 0);
    return (Payload){table->folded, bytes};
}

GENERIC void sum_payloads(const struct team *team, ARITHMETIC arithmetic, int type, bool averages, Payload *payloads,
                          int bytes)
{
    FOLDER(folder, arithmetic, type, averages ? TUTTI_AVG : TUTTI_SUM);
    fold_payloads(team, &folder, payloads, 0, team->size);
    const Payload sum = bytes ? folded_payload(team, &folder, bytes) : (Payload){NULL, 0};
    FOR_EACH_IN_GROUP (team, i)
        payloads[i] = sum;
}

#endif
