#include "plan/switched.h"

#include <stdlib.h>
#include <string.h>

#include "plan/order.h"

/* Rank r sums slice r in the switch, or stores it through the switch, or both. */
void switched_generate(tutti_collective collective, int rank, int size, int root, struct switched *program)
{
    const bool sums = collective == TUTTI_ALL_REDUCE || collective == TUTTI_REDUCE_SCATTER;
    const bool broadcasts = collective == TUTTI_BROADCAST, scatters = collective == TUTTI_REDUCE_SCATTER;
    const uint16_t own = broadcasts ? 0 : rank, chunks = broadcasts ? 1 : size;
    program->parts = collective == TUTTI_ALL_REDUCE ? size : 1;
    program->chunks = chunks;
    program->levels = 3;
    program->input = sums ? 0 : own;
    program->inputs = sums ? chunks : 1;
    program->output = scatters ? own : 0;
    program->outputs = scatters ? 1 : chunks;
    program->step_count = !broadcasts || rank == root;
    program->steps[0] = (struct switched_step){.count = 1, .level = 1, .sources = 1, .targets = 1};
    program->terms[0] = (struct switched_term){own, sums ? IN_SWITCH : rank};
    program->terms[1] = (struct switched_term){own, scatters ? rank : IN_SWITCH};
}

/* ---- Plans ---- */

/* The latest levels at which a chunk is written and used at all. */
struct uses {
    uint8_t written, used;
};

struct compiler {
    const struct plan *plan;
    uint32_t inputs, outputs, scratch, chunks; /* `scratch` is where that begins */
    struct uses *uses;                         /* for each rank's row */
    uint32_t last_level;
};

/* In place, the smaller of the user's buffers is this rank's slice of the larger. */
static uint16_t start_of(const struct compiler *c, enum plan_place place, int rank)
{
    if (place > PLACE_OUTPUT)
        return c->scratch + (place == PLACE_PACKETS ? c->plan->scratch : 0);
    if (!c->plan->in_place)
        return place == PLACE_OUTPUT ? c->inputs : 0;
    return (place == PLACE_INPUT ? c->inputs < c->outputs : c->outputs < c->inputs) ? rank * c->plan->chunks : 0;
}

/* Lists the operands that hold data. Gives -1 for what a program cannot do. */
static int list_terms(const struct compiler *c, const struct plan_operand *operands, uint32_t count,
                      struct switched_term terms[MAX_TERMS])
{
    int listed = 0;
    for (const struct plan_operand *operand = operands; operand < operands + count; operand++) {
        if (operand->place == PLACE_CHANNEL || listed == MAX_TERMS)
            return -1;
        if (operand->place <= PLACE_PACKETS)
            terms[listed++] =
                (struct switched_term){start_of(c, operand->place, operand->rank) + operand->index, operand->rank};
    }
    return listed;
}

/* Whether the terms are one chunk of every rank. A store may leave out the chunk that it copies. */
static bool spans_all(const struct compiler *c, const struct switched_term *terms, int count,
                      const struct switched_term *copied)
{
    bool seen[MAX_RANKS] = {false};
    if (copied && copied->chunk == terms->chunk)
        seen[copied->rank] = true;
    for (int i = 0; i < count; i++) {
        if (terms[i].chunk != terms->chunk)
            return false;
        seen[terms[i].rank] = true;
    }
    return !memchr(seen, false, c->plan->ranks);
}

/* Finds the first level at which the step can run; and then, given that level, notes its uses. */
static uint32_t visit(struct compiler *c, const struct switched_step *step, const struct switched_term *terms)
{
    uint32_t level = 1;
    for (int i = 0; i < step->sources + step->targets; i++) {
        const bool all = terms[i].rank == IN_SWITCH, writes = i >= step->sources;
        for (int rank = all ? 0 : terms[i].rank; rank < (all ? c->plan->ranks : terms[i].rank + 1); rank++) {
            struct uses *first = &c->uses[rank * c->chunks + terms[i].chunk];
            for (struct uses *uses = first; uses < first + step->count; uses++) {
                level = greatest(level, (writes ? uses->used : uses->written) + 1);
                uses->used = greatest(uses->used, step->level);
                uses->written = greatest(uses->written, writes ? step->level : 0);
            }
        }
    }
    return level;
}

static bool add_step(struct compiler *c, const struct plan_step *given, struct switched *program)
{
    struct switched_term terms[2 * MAX_TERMS] = {{0}};
    const struct plan_operand *operands = &c->plan->operands[given->first];
    int sources = list_terms(c, operands, given->sources, terms);
    if (sources <= 0)
        return sources == 0;
    if (sources > 1 && spans_all(c, terms, sources, NULL)) {
        terms->rank = IN_SWITCH;
        sources = 1;
    }
    int targets = list_terms(c, operands + given->sources, given->targets, terms + sources);
    if (targets > 0 &&
        spans_all(c, terms + sources, targets, sources == 1 && terms->rank != IN_SWITCH ? terms : NULL)) {
        terms[sources].rank = IN_SWITCH;
        targets = 1;
    }
    struct switched_step *step = &program->steps[program->step_count];
    const uint32_t first = program->step_count ? step[-1].first + step[-1].sources + step[-1].targets : 0;
    if (targets < 0 || program->step_count == SWITCHED_STEPS || first + sources + targets > SWITCHED_TERMS)
        return false;
    *step = (struct switched_step){first, given->count, 0, sources, targets, 0};
    memcpy(&program->terms[first], terms, (sources + targets) * sizeof *terms);
    program->step_count++;
    step->level = visit(c, step, terms);
    visit(c, step, terms);
    c->last_level = greatest(c->last_level, step->level);
    return c->last_level + 2 <= SWITCHED_LEVELS;
}

static bool add_steps(struct compiler *c, const struct order *order, struct switched *programs)
{
    const struct plan *plan = c->plan;
    for (const uint32_t *next = order->sequence; next < order->sequence + plan->step_count; next++)
        if (!add_step(c, &plan->steps[*next], &programs[plan->blocks[order->block_of[*next]].rank]))
            return false;
    for (int rank = 0; rank < plan->ranks; rank++) {
        struct switched *program = &programs[rank];
        program->parts = plan->chunks;
        program->chunks = c->chunks;
        program->levels = c->last_level + 2;
        program->input = start_of(c, PLACE_INPUT, rank);
        program->inputs = c->inputs;
        program->output = start_of(c, PLACE_OUTPUT, rank);
        program->outputs = c->outputs;
    }
    return true;
}

tutti_status switched_compile(const struct plan *plan, struct switched **programs)
{
    struct compiler c = {plan, .inputs = plan_buffer_chunks(plan, PLACE_INPUT),
                         .outputs = plan_buffer_chunks(plan, PLACE_OUTPUT)};
    c.scratch = plan->in_place ? greatest(c.inputs, c.outputs) : c.inputs + c.outputs;
    c.chunks = c.scratch + 2 * plan->scratch;
    *programs = NULL;
    if (c.chunks > SWITCHED_CHUNKS)
        return TUTTI_OK;
    struct order order = {0};
    struct switched *made = calloc(plan->ranks, sizeof *made);
    c.uses = calloc((size_t)plan->ranks * c.chunks, sizeof *c.uses);
    tutti_status status = made && c.uses ? order_build(plan, &order) : fail_system("cannot compile %s", plan->name);
    if (status == TUTTI_OK && add_steps(&c, &order, made))
        *programs = made;
    else
        free(made);
    order_free(&order);
    free(c.uses);
    return status;
}
