/* kernels/moves.h for the CPU. A packet's flag shares a cache line with the start of its payload. */
#ifndef TUTTI_KERNELS_CPU_MOVES_H
#define TUTTI_KERNELS_CPU_MOVES_H

#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "kernels/cpu/fold.h"
#include "kernels/moves.h"

enum { PAYLOAD_OFFSET = CPU_PACKET_PAYLOAD < 32 ? 8 : 32, PACKET_CHUNK = CPU_PACKET_PAYLOAD };

DEVICE void copy_to_boxes(const struct team *team, const struct span *spans, int count, uint32_t longest)
{
    (void)team;
    (void)longest;
    for (int i = 0; i < count; i++)
        if (spans[i].bytes)
            memcpy(spans[i].to, spans[i].from, spans[i].bytes);
}

DEVICE void copy_from_boxes(const struct team *team, const struct span *spans, int count, uint32_t longest)
{
    copy_to_boxes(team, spans, count, longest);
}

/* Whole lines are written without being read first. */
DEVICE void stream_from_boxes(const struct team *team, const struct span *spans, int count, uint32_t longest)
{
#ifdef __x86_64__
    (void)team;
    (void)longest;
    for (const struct span *span = spans; span < spans + count; span++) {
        if (!span->bytes)
            continue;
        const size_t head = least(-(uintptr_t)span->to % LINE_BYTES, span->bytes),
                     tail = head + (span->bytes - head) / LINE_BYTES * LINE_BYTES;
        memcpy(span->to, span->from, head);
        for (size_t at = head; at < tail; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(span->to + at), _mm_loadu_si128((const __m128i *)(span->from + at)));
        memcpy(span->to + tail, span->from + tail, span->bytes - tail);
    }
    _mm_sfence();
#else
    copy_from_boxes(team, spans, count, longest);
#endif
}

DEVICE void copy_across(const struct team *team, struct span span)
{
    copy_to_boxes(team, &span, 1, span.bytes);
}

/* `targets` has room for one more. */
DEVICE void fold_bytes(const struct team *team, struct folding folding, const char *const *sources, char **targets,
                       int count)
{
    if (folding.out)
        targets[count++] = folding.out;
    if (folding.op == OP_COPY) {
        for (int i = 0; i < count; i++)
            memcpy(targets[i], sources[0], folding.bytes);
        return;
    }
    struct fold fold = {(const void *const *)sources, folding.sources, (void *const *)targets, count,
                        team->table->scales,          folding.bytes,   folding.sources};
    fold_select(team->context->state->isa, folding.type, folding.op)(&fold);
}

GENERIC void fold_raw(const struct team *team, ARITHMETIC arithmetic, bool aligned)
{
    (void)arithmetic;
    (void)aligned;
    struct table *table = team->table;
    if (table->folding.bytes)
        fold_bytes(team, table->folding, table->sources, table->targets, table->target_count);
}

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

DEVICE void fill(char *memory, uint8_t value, uint64_t bytes, int thread, int threads)
{
    (void)thread;
    (void)threads;
    if (bytes)
        memset(memory, value, bytes);
}

#endif
