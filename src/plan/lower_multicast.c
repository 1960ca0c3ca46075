/* Each step gets the first level after those of the steps that it conflicts with, and a barrier follows each level.
 * Level 0 copies the input into the window, and what follows the last barrier copies the output out. */
#include "plan/lower_multicast.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "plan/order.h"

enum { MAX_WINDOW_CHUNKS = 1024, MAX_LEVELS = 64 };

/* The latest levels at which a chunk is written, and touched at all. */
struct chunk_levels {
    uint8_t written, touched;
};

/* A step's operands that hold data, as chunks of the window. */
struct window_step {
    uint32_t count;
    int sources, targets;
    struct plan_operand operands[MAX_TERMS];
};

/* Returns how many there now are. Operands that are one chunk of every rank become one. A store may leave out the chunk
 * that it copies. */
static int merge_ranks(const struct plan *plan, struct plan_operand *operands, int count,
                       const struct plan_operand *copied)
{
    bool seen[EVERY_RANK + 1] = {false};
    if (count && copied && copied->index == operands->index)
        seen[copied->rank] = true;
    for (int i = 0; i < count; i++) {
        if (operands[i].index != operands->index)
            return count;
        seen[operands[i].rank] = true;
    }
    if (!count || memchr(seen, false, plan->ranks))
        return count;
    operands->rank = EVERY_RANK;
    return 1;
}

/* False for a step that a multicast plan cannot have. */
static bool translate(const struct plan *plan, const struct plan_step *given, struct window_step *step)
{
    step->count = given->count;
    step->sources = step->targets = 0;
    for (uint32_t k = 0; k < given->sources + given->targets; k++) {
        const struct plan_operand operand = plan->operands[given->first + k];
        if (operand.place == PLACE_CHANNEL || step->sources + step->targets == MAX_TERMS)
            return false;
        if (place_holds_data(operand.place)) {
            const uint32_t chunk = plan_buffer_start(plan, operand.place, operand.rank, plan->in_place) + operand.index;
            step->operands[step->sources + step->targets] =
                (struct plan_operand){PLACE_SCRATCH, operand.rank, .index = chunk};
            ++*(k < given->sources ? &step->sources : &step->targets);
        }
        if (k + 1 == given->sources)
            step->sources = merge_ranks(plan, step->operands, step->sources, NULL);
    }
    step->targets =
        merge_ranks(plan, step->operands + step->sources, step->targets, step->sources == 1 ? step->operands : NULL);
    return true;
}

/* Returns the first level at which the step can run, and notes its accesses at `level`. */
static uint32_t note_accesses(const struct plan *lowered, const struct window_step *step, uint32_t level,
                              struct chunk_levels *chunks)
{
    uint32_t first_level = 1;
    for (int i = 0; i < step->sources + step->targets; i++) {
        const struct plan_operand operand = step->operands[i];
        const bool all = operand.rank == EVERY_RANK, writes = i >= step->sources;
        for (int n = 0; n < (all ? lowered->ranks : 1); n++) {
            struct chunk_levels *first = &chunks[(all ? n : operand.rank) * lowered->scratch + operand.index];
            for (struct chunk_levels *chunk = first; chunk < first + step->count; chunk++) {
                first_level = greatest(first_level, (writes ? chunk->touched : chunk->written) + 1);
                chunk->touched = greatest(chunk->touched, level);
                chunk->written = greatest(chunk->written, writes ? level : 0);
            }
        }
    }
    return first_level;
}

/* Steps that move no data keep level 0. The outline's depth becomes the number of levels. */
static tutti_status assign_levels(const struct plan *plan, struct chunk_levels *chunks, uint8_t *levels,
                                  struct plan *lowered)
{
    struct order order = {0};
    tutti_status status = order_build(plan, &order);
    for (uint32_t time = 0; status == TUTTI_OK && time < plan->step_count; time++) {
        const uint32_t number = order.sequence[time];
        struct window_step step;
        if (!translate(plan, &plan->steps[number], &step)) {
            status = fail(TUTTI_ERROR_UNSUPPORTED,
                          "one of its steps has a channel, or more than %d sources and targets", MAX_TERMS);
        } else if (step.sources) {
            levels[number] = note_accesses(lowered, &step, 0, chunks);
            note_accesses(lowered, &step, levels[number], chunks);
            lowered->outline.depth = greatest(lowered->outline.depth, levels[number] + 1);
            if (levels[number] > MAX_LEVELS)
                status = fail(TUTTI_ERROR_UNSUPPORTED, "more than %d of its steps depend on each other", MAX_LEVELS);
        }
    }
    order_free(&order);
    return status;
}

static void add_level(const struct plan *plan, int rank, const uint8_t *levels, uint32_t level, struct plan *lowered)
{
    for (const struct plan_block *block = plan->blocks; block < plan->blocks + plan->block_count; block++) {
        for (uint32_t i = block->first; block->rank == rank && i < block->first + block->count; i++) {
            struct window_step step;
            if (levels[i] != level || !translate(plan, &plan->steps[i], &step))
                continue;
            plan_add_step(lowered, (struct plan_step){.count = step.count});
            for (int k = 0; k < step.sources + step.targets; k++)
                plan_add_operand(lowered, k < step.sources, PLACE_SCRATCH, step.operands[k].rank,
                                 step.operands[k].index);
        }
    }
}

/* An output that is the rank's own input comes straight from there, so that in place no failure can damage it. */
static void add_rank(const struct plan *plan, const struct flow_graph *graph, int rank, const uint8_t *levels,
                     struct plan *lowered)
{
    const bool has_input =
        rank == plan->root || (plan->collective != TUTTI_BROADCAST && plan->collective != TUTTI_SCATTER);
    const uint32_t input = plan_buffer_start(plan, PLACE_INPUT, rank, plan->in_place);
    const uint32_t output = plan_buffer_start(plan, PLACE_OUTPUT, rank, plan->in_place);
    const uint64_t outputs = plan_buffer_chunks(plan, PLACE_OUTPUT);
    plan_add_block(lowered, rank, 0);
    for (uint32_t chunk = 0; has_input && chunk < plan_buffer_chunks(plan, PLACE_INPUT); chunk++)
        plan_add_copy(lowered, 1, PLACE_INPUT, chunk, PLACE_SCRATCH, input + chunk);
    plan_add_barrier(lowered);
    for (uint32_t level = 1; level < lowered->outline.depth; level++) {
        add_level(plan, rank, levels, level, lowered);
        plan_add_barrier(lowered);
    }
    for (uint32_t chunk = 0; chunk < outputs; chunk++) {
        const struct flow_value *value = &graph->values[graph->outputs[rank * outputs + chunk]];
        if (value->members == 1 && value->lowest == rank)
            plan_add_copy(lowered, 1, PLACE_INPUT, value->chunk, PLACE_OUTPUT, chunk);
        else if (value->members)
            plan_add_copy(lowered, 1, PLACE_SCRATCH, output + chunk, PLACE_OUTPUT, chunk);
    }
}

tutti_status plan_lower_multicast(const struct plan *plan, const struct flow_graph *graph, struct plan *lowered)
{
    assert(plan->ranks <= MAX_RANKS);
    const uint32_t scratch = plan_chunks_per_rank(plan, plan->in_place);
    plan_start_direct(
        lowered, plan->name, plan->collective, plan->ranks, plan->root,
        (struct outline){.blocks = 1, .chunks = plan->chunks, .scratch = scratch, .channels = 1, .depth = 1});
    lowered->multicast = true;
    if (scratch > MAX_WINDOW_CHUNKS)
        return fail(TUTTI_ERROR_UNSUPPORTED, "its buffers have more than %d chunks", MAX_WINDOW_CHUNKS);
    struct chunk_levels *chunks = calloc((size_t)plan->ranks * scratch, sizeof *chunks);
    uint8_t *levels = calloc(plan->step_count, sizeof *levels);
    tutti_status status = chunks && levels ? assign_levels(plan, chunks, levels, lowered)
                                           : fail_system("cannot allocate the memory to load %s", plan->name);
    for (int rank = 0; status == TUTTI_OK && rank < plan->ranks; rank++)
        add_rank(plan, graph, rank, levels, lowered);
    free(chunks);
    free(levels);
    if (status == TUTTI_OK && (status = plan_finish(lowered)) == TUTTI_OK)
        status = plan_check(lowered, NULL);

    /* The result may be past the checker's limits, or read an input that only the root has. */
    return status == TUTTI_ERROR_USAGE ? TUTTI_ERROR_UNSUPPORTED : status;
}
