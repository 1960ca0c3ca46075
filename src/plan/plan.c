#include "plan/plan.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/word_list.h"

/* An array's capacity is the power of two at or above its count, and at least this. */
enum { FIRST_CAPACITY = 64 };

static void *with_room(struct plan *plan, void *array, uint32_t count, size_t each, uint32_t limit)
{
    plan->overflowed |= count >= limit;
    if (plan->overflowed || (count && (count < FIRST_CAPACITY || (count & (count - 1)))))
        return array;
    void *larger = reallocarray(array, count ? 2 * (size_t)count : FIRST_CAPACITY, each);
    plan->overflowed = !larger;
    return larger ? larger : array;
}

void plan_start_direct(struct plan *plan, const char *name, int collective, int ranks, int root, struct outline outline)
{
    *plan = (struct plan){.collective = collective,
                          .ranks = ranks,
                          .root = collective_has_root(collective) ? root : 0,
                          .chunks = outline.chunks,
                          .scratch = outline.scratch,
                          .slots = CHANNEL_SLOTS,
                          .in_place = true,
                          .out_of_place = true,
                          .direct = true,
                          .max_bytes = UINT64_MAX,
                          .outline = outline};
    snprintf(plan->name, sizeof plan->name, "%s", name);
}

void plan_add_block(struct plan *plan, int rank, int id)
{
    plan->blocks = with_room(plan, plan->blocks, plan->block_count, sizeof *plan->blocks, PLAN_MAX_STEPS);
    if (!plan->overflowed)
        plan->blocks[plan->block_count++] = (struct plan_block){rank, id, plan->step_count, 0};
}

void plan_add_step(struct plan *plan, struct plan_step step)
{
    plan->steps = with_room(plan, plan->steps, plan->step_count, sizeof step, PLAN_MAX_STEPS);
    if (plan->overflowed)
        return;
    struct plan_block *block = &plan->blocks[plan->block_count - 1];
    step.first = plan->operand_count;
    step.number = step.line ? step.number : block->count;
    plan->steps[plan->step_count++] = step;
    block->count++;
}

void plan_add_operand(struct plan *plan, bool is_source, enum plan_place place, int rank, uint32_t index)
{
    plan->operands = with_room(plan, plan->operands, plan->operand_count, sizeof *plan->operands, PLAN_MAX_OPERANDS);
    if (plan->overflowed)
        return;
    struct plan_step *step = &plan->steps[plan->step_count - 1];
    plan->operands[plan->operand_count++] = (struct plan_operand){place, rank, index, is_source};
    ++*(is_source ? &step->sources : &step->targets);
}

void plan_add_copy(struct plan *plan, uint32_t count, enum plan_place from, uint32_t source, enum plan_place to,
                   uint32_t target)
{
    if (!count || plan->overflowed)
        return;
    const int rank = plan->blocks[plan->block_count - 1].rank;
    plan_add_step(plan, (struct plan_step){.count = count});
    plan_from(plan, from, rank, source);
    plan_to(plan, to, rank, target);
}

void plan_add_barrier(struct plan *plan)
{
    plan_add_step(plan, (struct plan_step){0});
    plan_from(plan, PLACE_SIGNAL, EVERY_RANK, 0);
}

void plan_holding(struct plan *plan, uint32_t ranks)
{
    if (!plan->overflowed)
        plan->operands[plan->operand_count - 1].ranks = ranks;
}

static int compare_blocks(const void *left, const void *right)
{
    const struct plan_block *a = left, *b = right;
    return a->rank != b->rank ? a->rank - b->rank : (a->id > b->id) - (a->id < b->id);
}

tutti_status plan_finish(struct plan *plan)
{
    if (plan->overflowed)
        return plan_fail(plan, 0, "it is past the limit of %d steps and %d operands, or memory ran out", PLAN_MAX_STEPS,
                         PLAN_MAX_OPERANDS);
    if (!plan->step_count)
        return plan_fail(plan, 0, "it has no steps");
    qsort(plan->blocks, plan->block_count, sizeof *plan->blocks, compare_blocks);
    for (const struct plan_block *block = plan->blocks + 1; block < plan->blocks + plan->block_count; block++)
        if (compare_blocks(block - 1, block) == 0)
            return plan_fail(plan, block->count ? plan->steps[block->first].line : 0,
                             "rank %d has two blocks with the id %d", block->rank, block->id);
    return TUTTI_OK;
}

void plan_clear(struct plan *plan)
{
    free(plan->path);
    free(plan->blocks);
    free(plan->steps);
    free(plan->operands);
    *plan = (struct plan){0};
}

const struct plan_block *plan_find_block(const struct plan *plan, int rank, int id)
{
    const struct plan_block key = {.rank = rank, .id = id};
    return bsearch(&key, plan->blocks, plan->block_count, sizeof key, compare_blocks);
}

uint64_t plan_buffer_chunks(const struct plan *plan, enum plan_place place)
{
    if (place != PLACE_INPUT && place != PLACE_OUTPUT)
        return plan->scratch;
    bool sliced = (place == PLACE_INPUT ? input_is_sliced : output_is_sliced)(plan->collective);
    return (uint64_t)plan->chunks * (sliced ? plan->ranks : 1);
}

uint64_t plan_chunks_per_rank(const struct plan *plan, bool in_place)
{
    return plan_buffer_start(plan, PLACE_PACKETS, 0, in_place) + plan->scratch;
}

uint64_t plan_buffer_start(const struct plan *plan, enum plan_place place, int rank, bool in_place)
{
    const uint64_t inputs = plan_buffer_chunks(plan, PLACE_INPUT), outputs = plan_buffer_chunks(plan, PLACE_OUTPUT);
    if (place > PLACE_OUTPUT)
        return (in_place ? greatest(inputs, outputs) : inputs + outputs) + (place == PLACE_PACKETS ? plan->scratch : 0);
    if (!in_place)
        return place == PLACE_OUTPUT ? inputs : 0;
    return (place == PLACE_INPUT ? inputs < outputs : outputs < inputs) ? (uint64_t)rank * plan->chunks : 0;
}

void plan_measure(const struct plan *plan, int first, int end, struct outline *outline)
{
    uint32_t sent = 0, received = 0, remote_sent = 0, remote_received = 0, stored = 0;
    for (const struct plan_block *block = plan->blocks; block < plan->blocks + plan->block_count; block++) {
        if (block > plan->blocks && block->rank != block[-1].rank)
            sent = received = remote_sent = remote_received = stored = 0;
        uint32_t signals = 0;
        for (uint32_t i = block->first; i < block->first + block->count; i++) {
            const struct plan_step *step = &plan->steps[i];
            signals += !(step->flags & STEP_DEFERS);
            for (uint32_t k = 0; k < step->sources + step->targets; k++) {
                const struct plan_operand operand = plan->operands[step->first + k];
                const bool remote = operand.rank < first || operand.rank >= end;
                if (k >= step->sources)
                    *(operand.place != PLACE_CHANNEL ? &stored : remote ? &remote_sent : &sent) += step->count;
                else if (operand.place == PLACE_CHANNEL)
                    *(remote ? &remote_received : &received) += step->count;
            }
        }
        outline->steps = greatest(outline->steps, block->count);
        outline->signals = greatest(outline->signals, signals);
        outline->sent = greatest(outline->sent, greatest(sent, received));
        outline->remote_sent = greatest(outline->remote_sent, greatest(remote_sent, remote_received));
        outline->stored = greatest(outline->stored, stored);
    }
}

uint64_t hash_mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15) + 1;
    return hash ^ hash >> 29;
}

uint64_t plan_hash(const struct plan *plan)
{
    const uint64_t header[] = {plan->collective, plan->ranks,     plan->root,     plan->chunks,
                               plan->packets,    plan->min_bytes, plan->max_bytes};
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof header / sizeof *header; i++)
        hash = hash_mix(hash, header[i]);
    for (const struct plan_block *block = plan->blocks; block < plan->blocks + plan->block_count; block++)
        hash = hash_mix(hash_mix(hash, block->rank), (uint64_t)block->first << 32 | block->count);
    for (const struct plan_step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        hash = hash_mix(hash_mix(hash, step->count), (uint64_t)step->sources << 32 | step->targets);
    for (uint32_t i = 0; i < plan->operand_count; i++) {
        const struct plan_operand each = plan->operands[i];
        hash = hash_mix(hash_mix(hash, each.place), (uint64_t)each.rank << 32 | each.index);
    }
    return hash;
}

int collective_named(const char *name)
{
    for (int collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++)
        if (span_is_among(span_of(name), tutti_collective_name(collective)))
            return collective;
    return NO_COLLECTIVE;
}

void plan_name_collective(struct plan *plan, const char *name)
{
    if ((plan->collective = collective_named(name)) == NO_COLLECTIVE)
        snprintf(plan->unknown, sizeof plan->unknown, "%s", name);
}

const char *place_name(enum plan_place place)
{
    static const char *const names[PLACE_COUNT] = {"input",   "output", "scratch", "channel",
                                                   "packets", "signal", "step"};
    return names[place];
}

tutti_status plan_fail(const struct plan *plan, uint32_t line, const char *format, ...)
{
    char cause[STATUS_TEXT_BYTES / 2], at[16] = "";
    FORMAT_ARGUMENTS(cause, format);
    if (line || plan->line)
        snprintf(at, sizeof at, ":%u", line ? line : plan->line);
    return fail(TUTTI_ERROR_USAGE, "%.400s%s: %s", plan->path ? plan->path : plan->name, at, cause);
}
