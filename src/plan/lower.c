/* A file's blocks may be more than can be resident, and may touch peers' buffers, which are not mapped. So we keep only
 * its flow of data. Each value becomes a step on its rank, or is merged into the one reduction that uses it. Values
 * that depend on each other share a block, in the order of their depth; as each message has a channel to itself, no
 * rank waits for anything but an earlier step. */
#include "plan/lower.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#define NO_OUTPUT UINT32_MAX

struct value_state {
    uint32_t reductions; /* live reductions that use it */
    uint32_t copies;     /* its live copies */
    uint32_t output;     /* the chunk that it ends in */
    uint32_t component;  /* towards the value that stands for those that must share a block */
    uint32_t block, level, hops;
    uint32_t channel; /* of a copy */
    uint32_t scratch;
    bool live;
};

struct lowering {
    const struct plan *plan;
    const struct flow_graph *graph;
    struct value_state *nodes;
    uint32_t *steps, step_count; /* the values that get a step */
    const char *obstacle;
};

static uint32_t source_of(const struct lowering *l, uint32_t value, uint32_t i)
{
    return l->graph->sources[l->graph->values[value].first + i];
}

static bool is_merged(const struct value_state *node)
{
    return node->reductions == 1 && !node->copies && node->output == NO_OUTPUT;
}

static uint32_t component_of(struct value_state *nodes, uint32_t value)
{
    while (nodes[value].component != value)
        value = nodes[value].component = nodes[nodes[value].component].component;
    return value;
}

static void join(struct value_state *nodes, uint32_t a, uint32_t b)
{
    a = component_of(nodes, a);
    b = component_of(nodes, b);
    nodes[greatest(a, b)].component = least(a, b);
}

/* In place, an output lands on an input, which the same block must have read. */
static void mark_outputs(struct lowering *l)
{
    const struct plan *plan = l->plan;
    const int64_t inputs = plan_buffer_chunks(plan, PLACE_INPUT), outputs = plan_buffer_chunks(plan, PLACE_OUTPUT);
    for (uint32_t value = 0; value < l->graph->count; value++)
        l->nodes[value] = (struct value_state){.output = NO_OUTPUT, .component = value};
    for (int64_t rank = 0; rank < plan->ranks; rank++) {
        const int64_t shift = (int64_t)plan_buffer_start(plan, PLACE_OUTPUT, (int)rank, true) -
                              (int64_t)plan_buffer_start(plan, PLACE_INPUT, (int)rank, true);
        for (int64_t chunk = 0; chunk < outputs; chunk++) {
            const uint32_t value = l->graph->outputs[rank * outputs + chunk];
            if (!value)
                continue;
            l->nodes[value].live = true;
            l->nodes[value].output = chunk;
            if (chunk + shift >= 0 && chunk + shift < inputs)
                join(l->nodes, value, 1 + rank * inputs + chunk + shift);
        }
    }
}

static void mark_live(struct lowering *l)
{
    const struct flow_value *values = l->graph->values;
    struct value_state *nodes = l->nodes;
    for (uint32_t value = l->graph->count; value-- > 1;) {
        for (uint32_t i = 0; nodes[value].live && i < values[value].sources; i++) {
            struct value_state *source = &nodes[source_of(l, value, i)];
            source->live = true;
            ++*(values[value].sources > 1 ? &source->reductions : &source->copies);
            join(nodes, value, source_of(l, value, i));
        }
    }
    for (uint32_t value = 1; value < l->graph->count; value++) {
        struct value_state *node = &nodes[value];
        for (uint32_t i = 0; i < values[value].sources; i++) {
            const struct value_state *source = &nodes[source_of(l, value, i)];
            node->level = greatest(node->level, source->level + !is_merged(source));
            node->hops = greatest(node->hops, source->hops + (values[value].sources == 1));
        }
        if (node->live && !is_merged(node))
            l->steps[l->step_count++] = value;
    }
}

/* Returns how many blocks got a component. */
static uint32_t assign_blocks(struct lowering *l, uint32_t blocks)
{
    uint32_t components = 0;
    for (uint32_t value = 1; value < l->graph->count; value++)
        l->nodes[value].block = UINT32_MAX;
    for (uint32_t value = 1; value < l->graph->count; value++) {
        struct value_state *head = &l->nodes[component_of(l->nodes, value)];
        if (l->nodes[value].live && head->block == UINT32_MAX)
            head->block = components++ % blocks;
        l->nodes[value].block = head->block;
    }
    return greatest(least(components, blocks), 1);
}

/* Gives each copy the first channel that is free at both ends. Returns how many a block needs, or 0 for too many.
 * `used` has a bit for each channel of each block, rank and direction. */
static uint32_t assign_channels(struct lowering *l, uint32_t blocks, uint64_t *used)
{
    const size_t most = MAX_CHANNELS / blocks, words = divide_up(most, 64);
    uint32_t channels = 1;
    memset(used, 0, 2 * words * blocks * l->plan->ranks * sizeof *used);
    for (uint32_t value = 1; value < l->graph->count; value++) {
        struct value_state *node = &l->nodes[value];
        if (!node->live || l->graph->values[value].sources != 1)
            continue;
        uint64_t *in = used + 2 * words * (l->graph->values[value].rank * blocks + node->block);
        uint64_t *out =
            used + 2 * words * (l->graph->values[source_of(l, value, 0)].rank * blocks + node->block) + words;
        size_t word = 0;
        while (word < words && (in[word] | out[word]) == UINT64_MAX)
            word++;
        node->channel = 64 * word + (word < words ? __builtin_ctzll(~(in[word] | out[word])) : 0);
        if (node->channel >= most)
            return 0;
        in[word] |= UINT64_C(1) << node->channel % 64;
        out[word] |= UINT64_C(1) << node->channel % 64;
        channels = greatest(channels, node->channel + 1);
    }
    return channels;
}

static int compare_steps(const void *left, const void *right, void *lowering)
{
    const struct lowering *l = lowering;
    const uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    if (l->graph->values[a].rank != l->graph->values[b].rank)
        return l->graph->values[a].rank - l->graph->values[b].rank;
    if (l->nodes[a].block != l->nodes[b].block)
        return (int)l->nodes[a].block - (int)l->nodes[b].block;
    return l->nodes[a].level != l->nodes[b].level ? (int)l->nodes[a].level - (int)l->nodes[b].level : (int)a - (int)b;
}

struct ranked_source {
    int lowest; /* of its ranks */
    struct plan_operand operand;
};

/* Ranks that reduce the same values do so in the same order, and get the same bits. */
static int compare_sources(const void *left, const void *right)
{
    return ((const struct ranked_source *)left)->lowest - ((const struct ranked_source *)right)->lowest;
}

/* Returns the end of the list. */
static struct ranked_source *list_sources(const struct lowering *l, const struct plan *direct, uint32_t number,
                                          bool own_step, struct ranked_source *end)
{
    const struct flow_value *value = &l->graph->values[number];
    const struct value_state *node = &l->nodes[number];
    const uint32_t blocks = direct->outline.blocks;
    struct plan_operand operand = {PLACE_INPUT, value->rank, value->chunk, value->members};
    if (!own_step && !is_merged(node)) {
        operand.place = PLACE_SCRATCH;
        operand.index = node->scratch * blocks + node->block;
    } else if (value->sources == 1) {
        operand.place = PLACE_CHANNEL;
        operand.rank = l->graph->values[source_of(l, number, 0)].rank;
        operand.index = node->channel * blocks + node->block;
    } else if (value->sources > 1) {
        for (uint32_t i = 0; i < value->sources; i++)
            end = list_sources(l, direct, source_of(l, number, i), false, end);
        return end;
    }
    *end = (struct ranked_source){value->lowest, operand};
    return end + 1;
}

static void add_step(struct lowering *l, struct plan *direct, uint32_t number, uint32_t *scratch)
{
    const struct flow_value *values = l->graph->values, *value = &values[number];
    struct value_state *node = &l->nodes[number];
    const bool completes = value->sources > 1 && value->members == direct->ranks;
    plan_add_step(
        direct,
        (struct plan_step){.count = 1, .part = value->chunk % direct->chunks, .flags = completes ? STEP_COMPLETES : 0});
    struct ranked_source sources[PLAN_MAX_RANKS];
    const struct ranked_source *end = list_sources(l, direct, number, true, sources);
    qsort(sources, end - sources, sizeof *sources, compare_sources);
    for (const struct ranked_source *source = sources; source < end; source++) {
        plan_from(direct, source->operand.place, source->operand.rank, source->operand.index);
        plan_holding(direct, source->operand.ranks);
    }

    const uint32_t blocks = direct->outline.blocks;
    for (uint32_t copy = value->copies; copy; copy = values[copy].next)
        if (l->nodes[copy].live)
            plan_to(direct, PLACE_CHANNEL, values[copy].rank, l->nodes[copy].channel * blocks + node->block);
    if (node->output != NO_OUTPUT)
        plan_to(direct, PLACE_OUTPUT, value->rank, node->output);
    if (node->reductions) {
        node->scratch = (*scratch)++;
        plan_to(direct, PLACE_SCRATCH, value->rank, node->scratch * blocks + node->block);
    }
    direct->outline.scratch = greatest(direct->outline.scratch, *scratch);
    direct->outline.hops = greatest(direct->outline.hops, node->hops);
}

/* Checks the direct plan, and compares the ranks' results by a hash of how each was reduced. */
static tutti_status verify(struct plan *direct)
{
    struct flow_graph graph;
    tutti_status status = plan_check(direct, &graph);
    if (status != TUTTI_OK)
        return status;
    uint64_t *shapes = calloc(graph.count, sizeof *shapes);
    for (uint32_t number = 1; shapes && number < graph.count; number++) {
        const struct flow_value *value = &graph.values[number];
        shapes[number] = value->sources == 1 ? shapes[graph.sources[value->first]] : hash_mix(0, value->lowest);
        for (uint32_t i = 0; value->sources > 1 && i < value->sources; i++)
            shapes[number] = hash_mix(shapes[number], shapes[graph.sources[value->first + i]]);
    }
    for (uint32_t i = 0; shapes && direct->collective == TUTTI_ALL_REDUCE && i < direct->ranks * direct->chunks; i++)
        direct->ranks_differ |= shapes[graph.outputs[i]] != shapes[graph.outputs[i % direct->chunks]];
    status = shapes ? TUTTI_OK : fail_system("cannot allocate the memory to load %s", direct->name);
    free(shapes);
    flow_graph_free(&graph);
    return status;
}

static_assert(MAX_CHANNELS == 4096 && MAX_TERMS == 148, "the obstacles name them");

static tutti_status build(struct lowering *l, uint32_t most_blocks, uint64_t *used, struct plan *direct)
{
    struct outline *outline = &direct->outline;
    mark_outputs(l);
    mark_live(l);
    for (uint32_t blocks = most_blocks; !outline->channels; blocks = outline->blocks / 2) {
        if (!blocks) {
            l->obstacle = "a rank sends or receives more than 4096 chunks";
            return TUTTI_OK;
        }
        outline->blocks = assign_blocks(l, blocks);
        outline->channels = assign_channels(l, outline->blocks, used);
    }
    qsort_r(l->steps, l->step_count, sizeof *l->steps, compare_steps, l);
    const uint32_t *next = l->steps, *end = next + l->step_count;
    for (int rank = 0; rank < direct->ranks; rank++) {
        for (uint32_t block = 0; block < outline->blocks; block++) {
            plan_add_block(direct, rank, (int)block);
            for (uint32_t scratch = 0;
                 next < end && l->graph->values[*next].rank == rank && l->nodes[*next].block == block; next++)
                add_step(l, direct, *next, &scratch);
        }
    }
    direct->scratch = outline->scratch * outline->blocks;
    tutti_status status = plan_finish(direct);
    for (uint32_t i = 0; status == TUTTI_OK && i < direct->step_count; i++)
        if (direct->steps[i].sources + direct->steps[i].targets > MAX_TERMS)
            l->obstacle = "one of its steps has more than 148 sources and targets";
    return status;
}

static tutti_status lower(const struct plan *plan, const struct flow_graph *graph, uint32_t most_blocks,
                          struct plan *direct, const char **obstacle)
{
    plan_start_direct(direct, plan->name, plan->collective, plan->ranks, plan->root,
                      (struct outline){.chunks = plan->chunks, .depth = 1, .width = 1, .spreads = true});
    direct->packets = plan->packets;
    direct->min_bytes = plan->min_bytes;
    direct->max_bytes = plan->max_bytes;
    struct lowering l = {plan, graph, calloc(graph->count, sizeof *l.nodes), calloc(graph->count, sizeof *l.steps),
                         0,    NULL};
    uint64_t *used = calloc(2 * (MAX_CHANNELS / 64 + (size_t)most_blocks) * plan->ranks, sizeof *used);
    tutti_status status = l.nodes && l.steps && used ? build(&l, most_blocks, used, direct)
                                                     : fail_system("cannot allocate the memory to load %s", plan->name);
    free(l.nodes);
    free(l.steps);
    free(used);
    *obstacle = l.obstacle;
    return status;
}

tutti_status plan_lower(const struct plan *plan, const struct flow_graph *graph, uint32_t most_blocks,
                        struct plan *direct)
{
    const char *obstacle;
    const tutti_status status = lower(plan, graph, most_blocks, direct, &obstacle);
    if (status != TUTTI_OK)
        return status;
    if (obstacle)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s is declined: %s", plan->name, obstacle);
    plan_measure(direct, 0, direct->ranks, &direct->outline);
    return verify(direct);
}

/* A communicator falls back to fewer blocks, and in the end to one. */
const char *plan_obstacle(const struct plan *plan, const struct flow_graph *graph)
{
    struct plan direct;
    const char *obstacle;
    lower(plan, graph, 1, &direct, &obstacle);
    plan_clear(&direct);
    return obstacle;
}
