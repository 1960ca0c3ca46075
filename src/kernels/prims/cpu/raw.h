/* The raw bytes of kernels/prims/moves_interface.h, for the CPU. A core's speed is set by the cache lines that it
 * misses, of which it can wait for only a dozen or so at once. */
#ifndef TUTTI_KERNELS_PRIMS_CPU_RAW_H
#define TUTTI_KERNELS_PRIMS_CPU_RAW_H

#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "kernels/prims/cpu/fold.h"
#include "kernels/prims/moves_interface.h"

/* Lines that will be written are claimed this many bytes ahead. */
enum { LEAD = 1024 };

/* A thread is a team, and takes a span in one go. */
enum { COPY_CHUNK = 1 << 30 };

DEVICE void copy_to_slot(const struct team *team, struct span chunk)
{
    (void)team;
    memcpy(chunk.to, chunk.from, chunk.bytes);
}

/* Writes a whole line without reading it first. */
DEVICE void stream_line(char *to, const char *from)
{
#ifdef __x86_64__
    for (size_t at = 0; at < LINE_BYTES; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
#else
    memcpy(to, from, LINE_BYTES);
#endif
}

/* `takes`: the slot's lines are claimed and not only read, since this core writes them next. */
DEVICE void drain_lines(struct span span, bool takes, bool streams)
{
    if (takes)
        claim_lines(span.from, 0, least(LEAD, span.bytes));
    if (!streams)
        claim_lines(span.to, 0, least(LEAD, span.bytes));
    uint32_t at = least(-(uintptr_t)span.to % LINE_BYTES, span.bytes);
    memcpy(span.to, span.from, at);
    for (; at + LINE_BYTES <= span.bytes; at += LINE_BYTES) {
        const uint32_t ahead = least(at + LEAD, span.bytes - 1);
        if (takes)
            claim_line(span.from + ahead);
        if (streams) {
            stream_line(span.to + at, span.from + at);
        } else {
            claim_line(span.to + ahead);
            memcpy(span.to + at, span.from + at, LINE_BYTES);
        }
    }
    memcpy(span.to + at, span.from + at, span.bytes - at);
}

DEVICE void copy_to_output(const struct team *team, struct span chunk, int hints)
{
    if (!hints)
        copy_to_slot(team, chunk);
    else
        drain_lines(chunk, hints & HINT_REUSES, hints & HINT_STREAMS);
#ifdef __x86_64__
    if (hints & HINT_STREAMS)
        _mm_sfence();
#endif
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
                        team->table->scales,          folding.bytes,   folding.sources,        NULL};
    fold_select(team->context->state->isa, folding.type, folding.op)(&fold);
}

/* Uses up the table's addresses. */
DEVICE void fold_claiming(const struct team *team)
{
    struct table *table = team->table;
    struct folding part = table->folding;
    int count = table->target_count;
    if (part.out)
        table->targets[count++] = part.out;
    part.out = NULL;
    for (uint32_t left = part.bytes, claimed = 0; left; left -= part.bytes, claimed = LEAD) {
        part.bytes = least(left, LEAD);
        for (int i = 0; i < count; i++)
            claim_lines(table->targets[i], claimed, least(left, 2 * (uint64_t)LEAD));
        fold_bytes(team, part, table->sources, table->targets, count);
        for (int i = 0; i < part.sources; i++)
            table->sources[i] += part.bytes;
        for (int i = 0; i < count; i++)
            table->targets[i] += part.bytes;
    }
}

GENERIC void fold_raw(const struct team *team, ARITHMETIC arithmetic, bool aligned, int hints)
{
    (void)arithmetic;
    (void)aligned;
    struct table *table = team->table;
    if (hints & HINT_REUSES)
        fold_claiming(team);
    else
        fold_bytes(team, table->folding, table->sources, table->targets, table->target_count);
}

/* ---- For the unrolled kernels, which the CPU runs only in place of a GPU ---- */

DEVICE uint32_t load_half_streaming(const char *from)
{
    uint32_t half;
    memcpy(&half, from, sizeof half);
    return half;
}

DEVICE void store_half(char *to, uint32_t half)
{
    memcpy(to, &half, sizeof half);
}

#define store_half_output(team, to, half) store_half(to, half)
#define store_vector_output(team, wanted, keeps, to, data) ((wanted) ? tutti_store_pair(to, data) : (void)0)

GENERIC void sum_words(const struct team *team, ARITHMETIC arithmetic, int type, bool averages, uint64_t (*words)[2],
                       int count)
{
    (void)arithmetic;
    const char *sources[GROUP];
    char *targets[GROUP];
    for (int i = 0; i < GROUP; i++)
        sources[i] = targets[i] = (char *)(words + (i < team->width ? i : 0));
    const struct folding folding = {count * sizeof **words,           team->size, NULL, type,
                                    averages ? TUTTI_AVG : TUTTI_SUM, false};
    fold_bytes(team, folding, sources, targets, team->width);
}

DEVICE void fill(char *memory, uint8_t value, uint64_t bytes, int thread, int threads)
{
    (void)thread;
    (void)threads;
    if (bytes)
        memset(memory, value, bytes);
}

#endif
