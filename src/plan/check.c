#include "plan/check.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plan/order.h"

/* A chunk of a buffer. Steps are kept plus 1 here, so that 0 is none. */
struct cell {
    uint32_t value, writer;
    uint32_t readers; /* since it was written */
};

struct cell_read {
    uint32_t step, offset, next;
};

/* In chunks: what the steps read and write, and the most of each kind of record that this can take. */
struct demand {
    uint64_t work, copies, sums, addends, reads, sent;
};

struct checker {
    struct plan *plan;
    struct order *order;
    bool in_place;
    uint64_t inputs, outputs, row; /* chunks of one rank: in these two buffers, and in all four */
    struct flow_graph graph;
    struct cell *cells;
    struct cell_read *readers;
    uint64_t *sets;
    uint32_t *payloads, *payloads_at; /* the values in messages, and where those of each sending operand begin */
    uint32_t *proven;                 /* for each step, the latest that it is known to precede */
    uint32_t *numbers;                /* of the values that a step has read */
    uint32_t source_count, reader_count, set_count, payload_count, set_words;
};

/* ---- Bounds ---- */

#define FAIL_AT(plan, block, step, format, ...) \
    plan_fail(plan, (step)->line, STEP_FORMAT ": " format, (block)->rank, (block)->id, (step)->number, __VA_ARGS__)

static tutti_status check_step(const struct plan *plan, const struct plan_block *block, const struct plan_step *step,
                               struct demand *demand)
{
    uint32_t moved[2] = {0, 0};
    for (uint32_t k = 0; k < step->sources + step->targets; k++) {
        const struct plan_operand operand = plan->operands[step->first + k];
        const char *name = place_name(operand.place);
        if (operand.place == PLACE_STEP && k >= step->sources)
            return FAIL_AT(plan, block, step, "a %s cannot be a target", name);
        if (operand.place != PLACE_STEP && (operand.rank < 0 || operand.rank >= plan->ranks))
            return FAIL_AT(plan, block, step, "it names rank %d, but the ranks are 0 to %d", operand.rank,
                           plan->ranks - 1);
        if (operand.place == PLACE_CHANNEL && operand.rank == block->rank)
            return FAIL_AT(plan, block, step, "its %s leads to its own rank", name);
        if (!place_holds_data(operand.place))
            continue;
        moved[k >= step->sources]++;
        const bool is_source = k < step->sources, is_channel = operand.place == PLACE_CHANNEL;
        demand->work += step->count;
        demand->copies += (is_channel ? is_source : operand.rank != block->rank) ? step->count : 0;
        demand->reads += is_source && !is_channel ? step->count : 0;
        demand->sent += !is_source && is_channel ? step->count : 0;
        const uint64_t chunks = plan_buffer_chunks(plan, operand.place), end = (uint64_t)operand.index + step->count;
        if (operand.place != PLACE_CHANNEL && end > chunks)
            return FAIL_AT(plan, block, step, "out of bounds: it %s %s[%" PRIu64 "], but there are %" PRIu64 " chunks",
                           k < step->sources ? "reads" : "writes", name, end - 1, chunks);
    }
    if (!moved[0] != !moved[1])
        return FAIL_AT(plan, block, step, "it has no %s for its data", moved[0] ? "target" : "source");
    if (moved[0] && !step->count)
        return FAIL_AT(plan, block, step, "it moves %u chunks", step->count);
    if (moved[0] > 1) {
        demand->sums += step->count;
        demand->addends += (uint64_t)moved[0] * step->count;
    }
    return TUTTI_OK;
}

static tutti_status check_bounds(const struct plan *plan, uint64_t row, struct demand *demand)
{
    if (plan->ranks > PLAN_MAX_RANKS || row * plan->ranks > PLAN_MAX_CHUNKS)
        return plan_fail(plan, 0, "it is past the limit of %d ranks, or of %d chunks in all their buffers",
                         PLAN_MAX_RANKS, PLAN_MAX_CHUNKS);
    tutti_status status = TUTTI_OK;
    for (const struct plan_block *block = plan->blocks; block < plan->blocks + plan->block_count; block++)
        for (uint32_t i = 0; i < block->count && status == TUTTI_OK; i++)
            status = check_step(plan, block, &plan->steps[block->first + i], demand);
    if (status == TUTTI_OK && demand->work > PLAN_MAX_WORK)
        return plan_fail(plan, 0, "its steps read and write %" PRIu64 " chunks, past the limit of %d", demand->work,
                         PLAN_MAX_WORK);
    const uint64_t chunks = greatest(greatest(row * plan->ranks, demand->work), plan->operand_count);
    const uint64_t most = greatest(PLAN_FEW_CHUNKS, PLAN_CHUNKS_PER_BYTE * plan->file_bytes);
    if (status == TUTTI_OK && plan->file_bytes && chunks > most)
        return plan_fail(plan, 0,
                         "its buffers or its steps name %" PRIu64 " chunks or signals, past the limit of %" PRIu64
                         " for a file of its size: use fewer and larger chunks",
                         chunks, most);
    return status;
}

/* ---- Values ---- */

static uint32_t add_value(struct checker *c, struct flow_value value)
{
    c->graph.values[c->graph.count] = value;
    return c->graph.count++;
}

/* A plan that can run sends a value to few enough ranks for this search to find any earlier copy. */
static uint32_t copy_on_rank(struct checker *c, uint32_t number, int rank)
{
    struct flow_value *values = c->graph.values, copy = values[number];
    if (copy.rank == rank)
        return number;
    for (uint32_t each = copy.copies, tries = 0; each && tries < MAX_RANKS; each = values[each].next, tries++)
        if (values[each].rank == rank)
            return each;
    copy =
        (struct flow_value){rank, copy.chunk, c->source_count, 1, copy.lowest, copy.members, copy.set, 0, copy.copies};
    c->graph.sources[c->source_count++] = number;
    return values[number].copies = add_value(c, copy);
}

static bool holds_rank(const struct checker *c, const struct flow_value *value, int rank)
{
    return value->members == 1 ? value->lowest == rank
                               : c->sets[(size_t)value->set * c->set_words + rank / 64] >> rank % 64 & 1;
}

static tutti_status reduce(struct checker *c, uint32_t step, uint32_t count, uint32_t *result)
{
    const struct flow_value *values = c->graph.values;
    const bool defined = c->plan->collective != NO_COLLECTIVE;
    if (defined && !collective_reduces(c->plan->collective))
        return order_fail(c->order, step, "it reduces, which %s never does",
                          tutti_collective_name(c->plan->collective));
    struct flow_value sum = {values[c->numbers[0]].rank, values[c->numbers[0]].chunk, c->source_count, count, INT32_MAX,
                             .set = c->set_count++};
    uint64_t *set = &c->sets[(size_t)sum.set * c->set_words];
    for (uint32_t i = 0; i < count; i++) {
        const struct flow_value *value = &values[c->numbers[i]];
        if (defined && value->chunk != sum.chunk)
            return order_fail(c->order, step, "wrong result: it reduces input[%u] of rank %d with input[%u] of rank %d",
                              sum.chunk, sum.lowest, value->chunk, value->lowest);
        for (uint32_t word = 0; defined && word < c->set_words; word++) {
            uint64_t bits = value->members > 1 ? c->sets[(size_t)value->set * c->set_words + word]
                                               : (uint64_t)(value->lowest / 64 == (int)word) << value->lowest % 64;
            if (set[word] & bits)
                return order_fail(c->order, step, "wrong result: it takes in input[%u] of rank %d twice", sum.chunk,
                                  (int)word * 64 + __builtin_ctzll(set[word] & bits));
            set[word] |= bits;
        }
        sum.lowest = (int)least(sum.lowest, value->lowest);
        sum.members += defined ? value->members : 0;
        c->graph.sources[c->source_count++] = c->numbers[i];
    }
    *result = add_value(c, sum);
    return TUTTI_OK;
}

/* ---- Memory ---- */

static struct cell *cell_at(const struct checker *c, enum plan_place place, int rank, uint64_t index)
{
    return &c->cells[rank * c->row + plan_buffer_start(c->plan, place, rank, c->in_place) + index];
}

static tutti_status require_order(struct checker *c, uint32_t earlier, const char *did, uint32_t step, bool reads,
                                  struct plan_operand at)
{
    const uint32_t proof = 2 * (step + 1) + reads;
    if (c->proven[earlier] == proof || order_precedes(c->order, earlier, step, reads)) {
        c->proven[earlier] = proof;
        return TUTTI_OK;
    }
    return order_fail(c->order, step, "race: it %s %s[%u] of rank %d, which %s %s, and nothing orders the two%s",
                      reads ? "reads" : "writes", place_name(at.place), at.index, at.rank,
                      order_name(c->order, earlier).text, did, c->in_place ? " (in place)" : "");
}

static tutti_status refuse_overlap(const struct checker *c, uint32_t step, struct plan_operand at)
{
    return order_fail(c->order, step, "race: its ranges overlap at %s[%u]", place_name(at.place), at.index);
}

static tutti_status read_cell(struct checker *c, uint32_t step, uint32_t offset, struct plan_operand at,
                              uint32_t *value)
{
    struct cell *cell = cell_at(c, at.place, at.rank, at.index);
    if (!cell->value)
        return order_fail(c->order, step, "it reads %s[%u] of rank %d, which no step is sure to have written by then",
                          place_name(at.place), at.index, at.rank);
    if (cell->writer == step + 1)
        return refuse_overlap(c, step, at);
    *value = cell->value;
    c->readers[++c->reader_count] = (struct cell_read){step, offset, cell->readers};
    cell->readers = c->reader_count;
    return cell->writer ? require_order(c, cell->writer - 1, "writes", step, true, at) : TUTTI_OK;
}

static tutti_status write_cell(struct checker *c, uint32_t step, uint32_t offset, struct plan_operand at,
                               uint32_t value)
{
    struct cell *cell = cell_at(c, at.place, at.rank, at.index);
    if (at.place == PLACE_INPUT && (!c->in_place || c->plan->direct) && c->plan->collective != NO_COLLECTIVE)
        return order_fail(c->order, step, "it overwrites input[%u] of rank %d in a call that is not in place", at.index,
                          at.rank);
    if (cell->writer == step + 1 && cell->value != value)
        return refuse_overlap(c, step, at);
    tutti_status status = cell->writer ? require_order(c, cell->writer - 1, "writes", step, false, at) : TUTTI_OK;
    for (uint32_t each = cell->readers; each && status == TUTTI_OK; each = c->readers[each].next) {
        const struct cell_read *reader = &c->readers[each];
        status = reader->step == step && reader->offset != offset
                     ? refuse_overlap(c, step, at)
                     : require_order(c, reader->step, "reads", step, false, at);
    }
    *cell = (struct cell){value, step + 1, 0};
    return status;
}

/* A rank's user may touch its buffers before its call and after it, and its other calls its multicast window. */
static tutti_status check_peer_access(struct checker *c, uint32_t step, struct plan_operand at)
{
    bool early = !order_follows_start(c->order, step, at.rank);
    if (early || !order_precedes_end(c->order, step, at.rank))
        return order_fail(c->order, step, "race: it may touch %s[%u] of rank %d %s", place_name(at.place), at.index,
                          at.rank,
                          early ? "before that rank has begun the call" : "after that rank has ended the call");
    return TUTTI_OK;
}

/* ---- Steps ---- */

/* What the executor takes on trust. */
static tutti_status check_marks(const struct checker *c, uint32_t number, const struct flow_value *result,
                                uint32_t sources)
{
    const struct plan_step *step = &c->plan->steps[number];
    if (!c->plan->direct)
        return TUTTI_OK;
    const bool completes = sources > 1 && result->members == c->plan->ranks;
    bool right = result->chunk % c->plan->chunks == step->part && completes == !!(step->flags & STEP_COMPLETES);
    for (uint32_t i = 0; sources > 1 && i < sources; i++) {
        const uint32_t marked = c->plan->operands[step->first + i].ranks, held = c->graph.values[c->numbers[i]].members;
        right &= step->ranks ? marked >= held : marked == held;
    }
    if (!right)
        return order_fail(c->order, number, "it is marked as another part or stage of the result than it holds");
    return TUTTI_OK;
}

static tutti_status move_chunk(struct checker *c, uint32_t number, uint32_t offset)
{
    const struct plan_step *step = &c->plan->steps[number];
    const int rank = c->plan->blocks[c->order->block_of[number]].rank;
    tutti_status status = TUTTI_OK;
    uint32_t count = 0, result = 0;
    for (uint32_t k = step->first; k < step->first + step->sources && status == TUTTI_OK; k++) {
        struct plan_operand at = c->plan->operands[k];
        if (!place_holds_data(at.place))
            continue;
        at.index += offset;
        if (at.place == PLACE_CHANNEL)
            result = c->payloads[c->payloads_at[c->order->partner[k]] + offset];
        else
            status = read_cell(c, number, offset, at, &result);
        if (status == TUTTI_OK)
            result = c->numbers[count++] = copy_on_rank(c, result, rank);
    }
    if (status == TUTTI_OK && count > 1)
        status = reduce(c, number, count, &result);
    if (status == TUTTI_OK)
        status = check_marks(c, number, &c->graph.values[result], count);
    for (uint32_t i = 0, k = step->first + step->sources; i < step->targets && status == TUTTI_OK; i++, k++) {
        struct plan_operand at = c->plan->operands[k];
        at.index += offset;
        if (at.place == PLACE_CHANNEL)
            c->payloads[c->payloads_at[k] + offset] = result;
        else if (place_holds_data(at.place))
            status = write_cell(c, number, offset, at, copy_on_rank(c, result, at.rank));
    }
    return status;
}

static tutti_status run_step(struct checker *c, uint32_t number)
{
    const struct plan_step *step = &c->plan->steps[number];
    const int rank = c->plan->blocks[c->order->block_of[number]].rank;
    tutti_status status = TUTTI_OK;
    bool moves = false;
    for (uint32_t k = step->first; k < step->first + step->sources + step->targets && status == TUTTI_OK; k++) {
        const struct plan_operand at = c->plan->operands[k];
        moves |= place_holds_data(at.place);
        if (at.place <= (c->plan->multicast ? PLACE_SCRATCH : PLACE_OUTPUT) && at.rank != rank)
            status = check_peer_access(c, number, at);
        if (at.place == PLACE_CHANNEL && k >= step->first + step->sources) {
            c->payloads_at[k] = c->payload_count;
            c->payload_count += step->count;
        }
    }
    for (uint32_t offset = 0; moves && offset < step->count && status == TUTTI_OK; offset++)
        status = move_chunk(c, number, offset);
    return status;
}

/* ---- Results ---- */

enum { ALL_RANKS = -1 };

struct wanted {
    uint32_t chunk;
    int rank;
};

static bool has_output(const struct plan *plan, int rank, int root)
{
    return rank == root || (plan->collective != TUTTI_REDUCE && plan->collective != TUTTI_GATHER);
}

static struct wanted wanted_at(const struct plan *plan, int rank, uint32_t index, int root)
{
    const int collective = plan->collective;
    return (struct wanted){index % plan->chunks + (input_is_sliced(collective) ? rank * plan->chunks : 0),
                           collective_reduces(collective) ? ALL_RANKS
                           : output_is_sliced(collective) ? (int)(index / plan->chunks)
                                                          : root};
}

static bool is_right(const struct checker *c, int rank, uint32_t index, int root)
{
    const uint32_t number = cell_at(c, PLACE_OUTPUT, rank, index)->value;
    const struct flow_value *value = &c->graph.values[number];
    const struct wanted wanted = wanted_at(c->plan, rank, index, root);
    return number && value->chunk == wanted.chunk &&
           (wanted.rank == ALL_RANKS ? value->members == c->plan->ranks : value->lowest == wanted.rank);
}

/* Files do not say which rank is their root. */
static int find_root(const struct checker *c)
{
    for (int root = 0; root < c->plan->ranks; root++) {
        const int witness = has_output(c->plan, 0, -1) ? (root + 1) % c->plan->ranks : root;
        if (is_right(c, witness, 0, root) && is_right(c, witness, c->outputs - 1, root))
            return root;
    }
    return 0;
}

static tutti_status refuse_result(const struct checker *c, int rank, uint32_t index)
{
    const struct cell *cell = cell_at(c, PLACE_OUTPUT, rank, index);
    const struct flow_value *value = &c->graph.values[cell->value];
    const struct wanted wanted = wanted_at(c->plan, rank, index, c->plan->root);
    if (!cell->writer)
        return plan_fail(c->plan, 0, "rank %d: wrong result: no step writes output[%u]", rank, index);
    int missing = wanted.rank == ALL_RANKS ? 0 : wanted.rank;
    while (wanted.rank == ALL_RANKS && value->chunk == wanted.chunk && holds_rank(c, value, missing))
        missing++;
    return order_fail(
        c->order, cell->writer - 1,
        "wrong result: it leaves output[%u] of rank %d without input[%u] of rank %d; that holds input[%u] "
        "of rank %d%s",
        index, rank, wanted.chunk, missing, value->chunk, value->lowest, value->members > 1 ? " and others" : "");
}

static tutti_status check_results(struct checker *c)
{
    struct plan *plan = c->plan;
    if (plan->collective == NO_COLLECTIVE)
        return fail(
            TUTTI_ERROR_UNSUPPORTED,
            "%.400s: it has no deadlock or race, but its collective, \"%s\", has no definition to prove it against",
            plan->path ? plan->path : plan->name, plan->unknown);
    if (plan->root == UNKNOWN_ROOT)
        plan->root = collective_has_root(plan->collective) ? find_root(c) : 0;
    for (int rank = 0; rank < plan->ranks; rank++) {
        for (uint32_t index = 0; index < c->outputs && has_output(plan, rank, plan->root); index++) {
            if (!is_right(c, rank, index, plan->root))
                return refuse_result(c, rank, index);
            c->graph.outputs[rank * c->outputs + index] = cell_at(c, PLACE_OUTPUT, rank, index)->value;
        }
    }
    return TUTTI_OK;
}

/* ---- The whole ---- */

static tutti_status execute(struct checker *c)
{
    c->graph.count = 1;
    for (int rank = 0; rank < c->plan->ranks; rank++)
        for (uint32_t chunk = 0; chunk < c->inputs; chunk++)
            cell_at(c, PLACE_INPUT, rank, chunk)->value =
                add_value(c, (struct flow_value){rank, chunk, .lowest = rank, .members = 1});
    tutti_status status = TUTTI_OK;
    for (uint32_t time = 0; time < c->plan->step_count && status == TUTTI_OK; time++)
        status = run_step(c, c->order->sequence[time]);
    if (c->order->exhausted)
        return plan_fail(c->plan, 0, "its steps are ordered in too roundabout a way to prove within the limit");
    return status == TUTTI_OK ? check_results(c) : status;
}

static tutti_status check_placement(struct checker c, struct demand demand, struct flow_graph *graph)
{
    const struct plan *plan = c.plan;
    c.set_words = divide_up(plan->ranks, 64);
    c.graph.values = calloc(1 + plan->ranks * c.inputs + demand.copies + demand.sums, sizeof *c.graph.values);
    c.graph.sources = calloc(demand.copies + demand.addends + 1, sizeof *c.graph.sources);
    c.graph.outputs = calloc(plan->ranks * c.outputs, sizeof *c.graph.outputs);
    c.cells = calloc(plan->ranks * c.row, sizeof *c.cells);
    c.readers = calloc(demand.reads + 1, sizeof *c.readers);
    c.sets = calloc((demand.sums + 1) * c.set_words, sizeof *c.sets);
    c.payloads = calloc(demand.sent + 1, sizeof *c.payloads);
    c.payloads_at = calloc(plan->operand_count + 1, sizeof *c.payloads_at);
    c.proven = calloc(plan->step_count, sizeof *c.proven);
    c.numbers = calloc(plan->operand_count + 1, sizeof *c.numbers);
    tutti_status status = c.graph.values && c.graph.sources && c.graph.outputs && c.cells && c.readers && c.sets &&
                                  c.payloads && c.payloads_at && c.proven && c.numbers
                              ? execute(&c)
                              : fail_system("cannot allocate the memory to check %s", plan->name);
    void *const arrays[] = {c.cells, c.readers, c.sets, c.payloads, c.payloads_at, c.proven, c.numbers};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        free(arrays[i]);
    if (status == TUTTI_OK && graph)
        *graph = c.graph;
    else
        flow_graph_free(&c.graph);
    return status;
}

/* Steps that signal together can deadlock only if they would as one step. */
static tutti_status check_joined_steps(const struct plan *plan)
{
    struct plan joined = {.ranks = plan->ranks, .slots = plan->slots};
    memcpy(joined.name, plan->name, sizeof joined.name);
    for (const struct plan_block *block = plan->blocks; block < plan->blocks + plan->block_count; block++) {
        plan_add_block(&joined, block->rank, block->id);
        const struct plan_step *first = &plan->steps[block->first], *end = first + block->count;
        for (const struct plan_step *last = first; last < end; last++) {
            if (last->flags & STEP_DEFERS)
                continue;
            plan_add_step(&joined, (struct plan_step){.count = last->count});
            for (int is_source = 1; is_source >= 0; is_source--) {
                for (const struct plan_step *step = first; step <= last; step++) {
                    const struct plan_operand *operand = &plan->operands[step->first + (is_source ? 0 : step->sources)];
                    for (uint32_t k = is_source ? step->sources : step->targets; k--; operand++)
                        plan_add_operand(&joined, is_source, operand->place, operand->rank, operand->index);
                }
            }
            first = last + 1;
        }
    }
    struct order order = {0};
    tutti_status status = plan_finish(&joined);
    if (status == TUTTI_OK)
        status = order_build(&joined, &order);
    order_free(&order);
    plan_clear(&joined);
    return status;
}

static tutti_status check_plan(struct plan *plan, struct flow_graph *graph)
{
    struct order order = {0};
    struct checker c = {plan, &order, .inputs = plan_buffer_chunks(plan, PLACE_INPUT),
                        .outputs = plan_buffer_chunks(plan, PLACE_OUTPUT)};
    c.row = plan_chunks_per_rank(plan, false);
    struct demand demand = {0};
    tutti_status status = check_bounds(plan, c.row, &demand);
    if (status == TUTTI_OK && !plan->in_place && !plan->out_of_place)
        status = plan_fail(plan, 0, "it serves neither calls in place nor others");
    if (status == TUTTI_OK)
        status = order_build(plan, &order);
    if (status == TUTTI_OK && plan->out_of_place)
        status = check_placement(c, demand, plan->in_place ? NULL : graph);
    c.in_place = true;
    if (status == TUTTI_OK && plan->in_place)
        status = check_placement(c, demand, graph);
    order_free(&order);
    return status == TUTTI_OK && plan->direct && plan->outline.local_channels ? check_joined_steps(plan) : status;
}

/* A barrier becomes a signal to each peer and a wait for each, and EVERY_RANK an operand for each rank. */
static void expand_step(const struct plan *plan, int own, const struct plan_step *step, struct plan *expanded)
{
    const struct plan_operand *operands = &plan->operands[step->first];
    if (step->sources && operands->place == PLACE_SIGNAL) {
        for (int waits = 0; waits < 2; waits++) {
            plan_add_step(expanded, (struct plan_step){.flags = STEP_SYNCS});
            for (int peer = 1; peer < plan->ranks; peer++)
                plan_add_operand(expanded, waits, PLACE_SIGNAL, (own + peer) % plan->ranks, 0);
        }
        return;
    }
    plan_add_step(expanded, (struct plan_step){.count = step->count, .flags = STEP_LOOSE});
    for (uint32_t k = 0; k < step->sources + step->targets; k++) {
        const bool all = operands[k].rank == EVERY_RANK;
        for (int i = 0; i < (all ? plan->ranks : 1); i++)
            plan_add_operand(expanded, k < step->sources, operands[k].place, all ? i : operands[k].rank,
                             operands[k].index);
    }
}

tutti_status plan_check(struct plan *plan, struct flow_graph *graph)
{
    if (!plan->multicast)
        return check_plan(plan, graph);
    struct plan expanded;
    plan_start_direct(&expanded, plan->name, plan->collective, plan->ranks, plan->root, plan->outline);
    expanded.direct = false;
    expanded.multicast = true;
    for (const struct plan_block *block = plan->blocks; block < plan->blocks + plan->block_count; block++) {
        plan_add_block(&expanded, block->rank, block->id);
        for (uint32_t i = 0; i < block->count; i++)
            expand_step(plan, block->rank, &plan->steps[block->first + i], &expanded);
    }
    tutti_status status = plan_finish(&expanded);
    if (status == TUTTI_OK)
        status = check_plan(&expanded, graph);
    plan_clear(&expanded);
    return status;
}

/* ---- The order of additions ---- */

static const struct flow_value *origin_of(const struct flow_graph *graph, uint32_t number)
{
    while (graph->values[number].sources == 1)
        number = graph->sources[graph->values[number].first];
    return &graph->values[number];
}

/* `twins` has, for each value of `a`, one of `b` that is known to be added alike. */
static bool add_alike(const struct flow_graph *a, uint32_t left, const struct flow_graph *b, uint32_t right,
                      const struct flow_value **twins)
{
    const struct flow_value *x = origin_of(a, left), *y = origin_of(b, right);
    bool alike = x->sources == y->sources && x->lowest == y->lowest;
    for (uint32_t i = 0; alike && twins[x - a->values] != y && i < x->sources; i++)
        alike = add_alike(a, a->sources[x->first + i], b, b->sources[y->first + i], twins);
    twins[x - a->values] = y;
    return alike;
}

tutti_status plan_check_order(const struct plan *plan, const struct flow_graph *graph, const struct flow_graph *model)
{
    const uint64_t chunks = plan_buffer_chunks(plan, PLACE_OUTPUT);
    const uint32_t *result = model->outputs;
    while (!*result)
        result++;
    const struct flow_value **twins = calloc(graph->count, sizeof *twins);
    if (!twins)
        return fail_system("cannot allocate the memory to check %s", plan->name);
    uint64_t i = 0;
    while (i < plan->ranks * chunks &&
           (!graph->outputs[i] || add_alike(graph, graph->outputs[i], model, *result, twins)))
        i++;
    free(twins);
    if (i < plan->ranks * chunks)
        return plan_fail(plan, 0, "rank %d: output[%u] is added in another order", (int)(i / chunks),
                         (uint32_t)(i % chunks));
    return TUTTI_OK;
}

void flow_graph_free(struct flow_graph *graph)
{
    free(graph->values);
    free(graph->sources);
    free(graph->outputs);
    *graph = (struct flow_graph){0};
}
