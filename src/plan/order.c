/* Steps form a graph. Messages, packets and named steps give edges that no run can change, so one run that ends shows
 * that all do. Whether one step precedes another is a search back from the later one, which seldom goes far. */
#include "plan/order.h"

#include <stdio.h>
#include <stdlib.h>

enum { SEARCH_BUDGET = 1 << 28 };

enum edge_kind {
    EDGE_DATA,    /* a message or a packet */
    EDGE_SIGNAL,  /* ordering by other means */
    EDGE_RELAXED, /* the same, for no data */
    EDGE_ROOM,    /* a full channel, or a signal in doubt: it holds a step up, but proves nothing */
};

struct edge {
    uint32_t from, next;
    enum edge_kind kind;
};

/* Of a step. Lists end in NONE. */
struct vertex {
    uint32_t edges;
    uint32_t time;    /* its place in the sequence, or NONE */
    uint32_t waiters; /* blocks */
    uint32_t fence;   /* the first step from which a signal covers it */
};

/* One use of a channel or a semaphore. Sorted, those of one lie together: first the targets, then the sources. */
struct link_end {
    uint64_t key;
    uint32_t step, operand;
    uint32_t edge; /* of a wait that has ended */
    bool is_source;
    uint32_t ahead; /* of a semaphore's signals or waits, so many of the first precede it in every run */
};

struct semaphore {
    struct link_end *signals, *waits; /* rewritten in the order in which they run */
    uint32_t signalled, taken;
    uint32_t waiters;
    bool is_shared; /* several blocks signal it, or several wait */
};

/* The edge at which the latest search for a goal ended. A run of steps in one block mostly relies on one wait, which
 * each would otherwise have to walk back to. */
struct proof {
    uint32_t step, edge; /* the first is where the search began, plus 1; or 0 */
    bool data;
};

/* Of a block. */
struct block_state {
    uint32_t step, edge, source; /* how far it has come */
    uint32_t next;               /* in a list of blocks */
    uint32_t search, reached;    /* that search has looked at its steps below this one */
    struct proof proof;          /* that one of its steps precedes another block's */
};

struct rank_order {
    uint32_t first_block, blocks;
    struct proof start, end; /* that a step follows its start, and that one precedes its end */
};

static const struct plan_block *block_at(const struct order *order, uint32_t step)
{
    return &order->plan->blocks[order->block_of[step]];
}

struct step_name order_name(const struct order *order, uint32_t step)
{
    struct step_name name;
    snprintf(name.text, sizeof name.text, STEP_FORMAT, block_at(order, step)->rank, block_at(order, step)->id,
             order->plan->steps[step].number);
    return name;
}

tutti_status order_fail(const struct order *order, uint32_t step, const char *format, ...)
{
    char cause[STATUS_TEXT_BYTES / 2];
    FORMAT_ARGUMENTS(cause, format);
    char remark[64] = "";
    if (order->plan->fineness > 1)
        snprintf(remark, sizeof remark, " (each of the file's chunks counts as %u here)", order->plan->fineness);
    return plan_fail(order->plan, order->plan->steps[step].line, "%s: %s%s", order_name(order, step).text, cause,
                     remark);
}

static uint32_t add_edge(struct order *order, uint32_t from, uint32_t to, enum edge_kind kind)
{
    order->edges[order->edge_count] = (struct edge){from, order->vertices[to].edges, kind};
    return order->vertices[to].edges = order->edge_count++;
}

/* ---- The edges that are fixed ---- */

static int compare_ends(const void *left, const void *right)
{
    const struct link_end *a = left, *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    if (a->is_source != b->is_source)
        return a->is_source - b->is_source;
    return (a->step != b->step ? a->step < b->step : a->operand < b->operand) ? -1 : 1;
}

static tutti_status pair_messages(struct order *order, const struct link_end *sends, const struct link_end *receives,
                                  const struct link_end *end)
{
    const struct plan *plan = order->plan;
    const uint32_t sent = receives - sends, received = end - receives;
    for (const struct link_end *each = sends; each < end; each++) {
        const struct plan_operand *operand = &plan->operands[each->operand];
        const struct link_end *first = each->is_source ? receives : sends;
        const uint32_t n = each - first;
        if (order->block_of[each->step] != order->block_of[first->step])
            return order_fail(order, each->step, "it shares channel %u with %s, so their messages have no order",
                              operand->index, order_name(order, first->step).text);
        if (n >= least(sent, received))
            return order_fail(order, each->step,
                              each->is_source
                                  ? "deadlock: it waits for a message that rank %d never sends on channel %u"
                                  : "it sends a message that rank %d never receives on channel %u",
                              operand->rank, operand->index);
        if (!each->is_source && n >= plan->slots)
            add_edge(order, receives[n - plan->slots].step, each->step, EDGE_ROOM);
        if (!each->is_source)
            continue;
        if (plan->steps[each->step].count != plan->steps[sends[n].step].count)
            return order_fail(order, each->step, "it receives %u chunks, but %s sends %u",
                              plan->steps[each->step].count, order_name(order, sends[n].step).text,
                              plan->steps[sends[n].step].count);
        order->partner[each->operand] = sends[n].operand;
        add_edge(order, sends[n].step, each->step, EDGE_DATA);
    }
    return TUTTI_OK;
}

/* A signal that is left over would let the next call's wait pass. Those within a rank may count free room. */
static tutti_status add_semaphore(struct order *order, struct link_end *signals, struct link_end *waits,
                                  const struct link_end *end)
{
    if (waits - signals > end - waits) {
        const struct link_end *spare = &signals[end - waits];
        const int peer = order->plan->operands[spare->operand].rank;
        if (peer != block_at(order, spare->step)->rank)
            return order_fail(order, spare->step, "it sends a signal that rank %d never waits for", peer);
    }
    for (const struct link_end *each = signals; each < end; each++)
        order->partner[each->operand] = order->semaphore_count;
    order->semaphores[order->semaphore_count++] = (struct semaphore){signals, waits, 0, 0, NONE, false};
    return TUTTI_OK;
}

static tutti_status pair_ends(struct order *order)
{
    qsort(order->ends, order->end_count, sizeof *order->ends, compare_ends);
    tutti_status status = TUTTI_OK;
    for (struct link_end *first = order->ends, *end, *last = first + order->end_count;
         first < last && status == TUTTI_OK; first = end) {
        struct link_end *sources = first;
        for (end = first; end < last && end->key == first->key; end++)
            sources += !end->is_source;
        status = order->plan->operands[first->operand].place == PLACE_CHANNEL
                     ? pair_messages(order, first, sources, end)
                     : add_semaphore(order, first, sources, end);
    }
    return status;
}

/* `writers` has an entry for each packet of each rank: its step, plus 1. */
static tutti_status link_packets(struct order *order, uint32_t step, struct plan_operand operand, bool reads,
                                 uint32_t *writers)
{
    writers += (size_t)operand.rank * order->plan->scratch + operand.index;
    for (uint32_t i = 0; i < order->plan->steps[step].count; i++) {
        if (!reads && writers[i])
            return order_fail(order, step, "race: it writes packets[%u] of rank %d, and so does %s", operand.index + i,
                              operand.rank, order_name(order, writers[i] - 1).text);
        if (reads && !writers[i])
            return order_fail(order, step, "deadlock: it waits for packets[%u] of rank %d, which no step writes",
                              operand.index + i, operand.rank);
        if (!reads)
            writers[i] = step + 1;
        else if (i == 0 || writers[i] != writers[i - 1])
            add_edge(order, writers[i] - 1, step, EDGE_DATA);
    }
    return TUTTI_OK;
}

static tutti_status link_operand(struct order *order, uint32_t step, uint32_t at, bool is_source, uint32_t *writers)
{
    const struct plan_operand operand = order->plan->operands[at];
    const uint64_t rank = block_at(order, step)->rank, peer = operand.rank;
    if (operand.place == PLACE_PACKETS)
        return link_packets(order, step, operand, is_source, writers);
    if (operand.place == PLACE_STEP) {
        const struct plan_block *other = plan_find_block(order->plan, (int)rank, operand.rank);
        if (!other || operand.index >= other->count)
            return order_fail(order, step, "deadlock: it waits for step %u of block %d, which does not exist",
                              operand.index, operand.rank);
        add_edge(order, other->first + operand.index, step, EDGE_SIGNAL);
    } else if (operand.place == PLACE_CHANNEL || operand.place == PLACE_SIGNAL) {
        uint64_t pair = is_source ? peer << 12 | rank : rank << 12 | peer;
        order->ends[order->end_count++] =
            (struct link_end){(uint64_t)operand.place << 56 | pair << 32 | operand.index, step, at, NONE, is_source, 0};
    }
    return TUTTI_OK;
}

static tutti_status link_steps(struct order *order, uint32_t *writers)
{
    const struct plan *plan = order->plan;
    tutti_status status = TUTTI_OK;
    for (int sources = 0; sources < 2; sources++) {
        for (uint32_t i = 0; i < plan->step_count; i++) {
            const struct plan_step *step = &plan->steps[i];
            const uint32_t first = step->first + (sources ? 0 : step->sources);
            for (uint32_t k = 0; k < (sources ? step->sources : step->targets) && status == TUTTI_OK; k++)
                status = link_operand(order, i, first + k, sources, writers);
        }
    }
    return status == TUTTI_OK ? pair_ends(order) : status;
}

/* ---- One run ---- */

static void wake(struct order *order, uint32_t *waiters, uint32_t *ready)
{
    while (*waiters != NONE) {
        uint32_t block = *waiters;
        *waiters = order->states[block].next;
        order->states[block].next = *ready;
        *ready = block;
    }
}

static enum edge_kind signal_kind(const struct order *order, uint32_t from, uint32_t to)
{
    return (order->plan->steps[from].flags | order->plan->steps[to].flags) & STEP_RELAXED ? EDGE_RELAXED : EDGE_SIGNAL;
}

/* The list that the block must wait in, or NULL if its step can run. */
static uint32_t *blocked_on(struct order *order, struct block_state *state)
{
    const struct plan *plan = order->plan;
    const struct plan_step *step = &plan->steps[state->step];
    for (; state->edge != NONE; state->edge = order->edges[state->edge].next)
        if (order->vertices[order->edges[state->edge].from].time == NONE)
            return &order->vertices[order->edges[state->edge].from].waiters;
    for (; state->source < step->sources; state->source++) {
        if (plan->operands[step->first + state->source].place != PLACE_SIGNAL)
            continue;
        struct semaphore *semaphore = &order->semaphores[order->partner[step->first + state->source]];
        if (semaphore->taken == semaphore->signalled)
            return &semaphore->waiters;
        const uint32_t from = semaphore->signals[semaphore->taken].step;
        semaphore->waits[semaphore->taken].step = state->step;
        semaphore->waits[semaphore->taken++].edge =
            add_edge(order, from, state->step, signal_kind(order, from, state->step));
    }
    return NULL;
}

static void go_to(struct order *order, struct block_state *state, uint32_t step)
{
    state->step = step;
    state->edge = step < order->plan->step_count ? order->vertices[step].edges : NONE;
    state->source = 0;
}

static uint32_t run(struct order *order)
{
    const struct plan *plan = order->plan;
    uint32_t ready = 0, time = 0;
    for (uint32_t block = 0; block < plan->block_count; block++) {
        go_to(order, &order->states[block], plan->blocks[block].first);
        order->states[block].next = block + 1 < plan->block_count ? block + 1 : NONE;
    }
    while (ready != NONE) {
        const uint32_t block = ready, end = plan->blocks[block].first + plan->blocks[block].count;
        struct block_state *state = &order->states[block];
        ready = state->next;
        uint32_t *waiters = NULL;
        for (; state->step < end && !(waiters = blocked_on(order, state)); go_to(order, state, state->step + 1)) {
            const struct plan_step *step = &plan->steps[state->step];
            order->sequence[time] = state->step;
            order->vertices[state->step].time = time++;
            wake(order, &order->vertices[state->step].waiters, &ready);
            for (uint32_t k = step->first + step->sources; k < step->first + step->sources + step->targets; k++) {
                if (plan->operands[k].place != PLACE_SIGNAL)
                    continue;
                struct semaphore *semaphore = &order->semaphores[order->partner[k]];
                semaphore->signals[semaphore->signalled++].step = state->step;
                wake(order, &semaphore->waiters, &ready);
            }
        }
        if (waiters) {
            state->next = *waiters;
            *waiters = block;
        }
    }
    return time;
}

/* Follows the waits until they come around, or reach a signal: the blocks before that are only held up. */
static tutti_status report_deadlock(struct order *order)
{
    const struct plan *plan = order->plan;
    uint32_t block = 0;
    while (order->states[block].step == plan->blocks[block].first + plan->blocks[block].count)
        block++;
    struct block_state *state = &order->states[block];
    for (; state->edge != NONE && !state->search;
         state = &order->states[order->block_of[order->edges[state->edge].from]])
        state->search = 1;
    if (state->edge == NONE)
        return order_fail(order, state->step, "deadlock: it waits for a signal from rank %d that never comes",
                          plan->operands[plan->steps[state->step].first + state->source].rank);
    const struct edge *edge = &order->edges[state->edge];
    return order_fail(order, state->step, "deadlock: %s for %s, which in turn waits for it",
                      edge->kind == EDGE_ROOM ? "its channel is full, so it waits" : "it waits",
                      order_name(order, edge->from).text);
}

/* ---- Searches ---- */

/* A step, or with NONE any step of a rank. */
struct goal {
    uint32_t step;
    int rank;
    bool data;
    bool any_wait; /* whatever holds a step up counts */
};

static bool reaches(const struct order *order, struct goal goal, struct edge edge)
{
    if (goal.step == NONE)
        return block_at(order, edge.from)->rank == goal.rank;
    return order->block_of[edge.from] == order->block_of[goal.step] &&
           edge.from >= (edge.kind == EDGE_DATA || goal.any_wait ? goal.step : order->vertices[goal.step].fence);
}

/* From the first `count` steps of the queue. With `loose`, the first is not yet ordered with its block's waits. */
static bool search(struct order *order, uint32_t count, struct goal goal, bool loose, struct proof *proof)
{
    const uint32_t earliest = goal.step == NONE ? 0 : order->vertices[goal.step].time;
    order->search++;
    for (uint32_t next = 0; next < count && !order->exhausted; next++, loose = false) {
        const uint32_t top = order->queue[next];
        struct block_state *state = &order->states[order->block_of[top]];
        const uint32_t bottom = state->search == order->search ? state->reached : block_at(order, top)->first;
        state->search = order->search;
        state->reached = greatest(bottom, top + 1);
        for (int64_t step = top; step >= bottom && order->vertices[step].time >= earliest; step--, order->visits++) {
            loose &= !(order->plan->steps[step].flags & STEP_SYNCS);
            for (uint32_t at = order->vertices[step].edges; at != NONE; at = order->edges[at].next, order->visits++) {
                const struct edge edge = order->edges[at];
                if (!goal.any_wait && (edge.kind == EDGE_ROOM || (edge.kind == EDGE_RELAXED && goal.data) ||
                                       (edge.kind != EDGE_DATA && loose)))
                    continue;
                if (reaches(order, goal, edge)) {
                    *proof = (struct proof){order->queue[0] + 1, at, goal.data};
                    return true;
                }
                order->queue[count++] = edge.from;
            }
        }
        order->exhausted = ++order->visits > SEARCH_BUDGET;
    }
    return false;
}

static bool is_loose(const struct order *order, uint32_t step)
{
    return order->plan->steps[step].flags & STEP_LOOSE;
}

/* What precedes a step precedes the later ones of its block, unless they are loose and it is not. */
static bool search_from(struct order *order, uint32_t step, struct goal goal, struct proof *proof)
{
    const uint32_t earlier = proof->step - 1;
    if (earlier <= step && order->block_of[earlier] == order->block_of[step] && proof->data >= goal.data &&
        is_loose(order, earlier) >= is_loose(order, step) && reaches(order, goal, order->edges[proof->edge]))
        return true;
    order->queue[0] = step;
    return search(order, 1, goal, is_loose(order, step), proof);
}

bool order_precedes(struct order *order, uint32_t a, uint32_t b, bool data)
{
    if (order->block_of[a] != order->block_of[b])
        return search_from(order, b, (struct goal){a, .data = data}, &order->states[order->block_of[a]].proof);
    return order->plan->multicast && a != b ? order->vertices[a].fence <= b : a <= b;
}

static bool depends_on(struct order *order, uint32_t b, uint32_t a)
{
    return order->block_of[a] == order->block_of[b]
               ? a <= b
               : search_from(order, b, (struct goal){a, .any_wait = true}, &(struct proof){0});
}

bool order_follows_start(struct order *order, uint32_t step, int rank)
{
    return search_from(order, step, (struct goal){NONE, .rank = rank}, &order->ranks[rank].start);
}

bool order_precedes_end(struct order *order, uint32_t step, int rank)
{
    struct rank_order *own = &order->ranks[rank];
    const struct goal goal = {.step = step};
    if (own->end.step && reaches(order, goal, order->edges[own->end.edge]))
        return true;
    const struct plan_block *blocks = order->plan->blocks + own->first_block;
    uint32_t count = 0;
    for (const struct plan_block *block = blocks; block < blocks + own->blocks; block++)
        if (block->count)
            order->queue[count++] = block->first + block->count - 1;
    order->visits += own->blocks;
    return search(order, count, goal, false, &own->end);
}

uint32_t order_next_cause(const struct order *order, uint32_t step, uint32_t *cursor)
{
    do
        *cursor = *cursor == NONE ? order->vertices[step].edges : order->edges[*cursor].next;
    while (*cursor != NONE && order->edges[*cursor].kind == EDGE_ROOM);
    return *cursor == NONE ? NONE : order->edges[*cursor].from;
}

/* ---- Semaphores that several blocks use: another run may pair their signals and waits otherwise ---- */

static bool is_shared(const struct order *order, const struct link_end *ends, uint32_t count)
{
    for (uint32_t i = 1; i < count; i++)
        if (order->block_of[ends[i].step] != order->block_of[ends->step])
            return true;
    return false;
}

/* Takes back what the run's pairing seemed to prove. */
static void discard_pairing(struct order *order, struct semaphore *semaphore)
{
    semaphore->is_shared = is_shared(order, semaphore->signals, semaphore->signalled) ||
                           is_shared(order, semaphore->waits, semaphore->taken);
    for (uint32_t i = 0; semaphore->is_shared && i < semaphore->taken; i++)
        order->edges[semaphore->waits[i].edge].kind = EDGE_ROOM;
}

static void count_ahead(struct order *order, struct link_end *ends, uint32_t count)
{
    for (uint32_t i = 1; i < count && !order->exhausted; i++) {
        uint32_t ahead = order_precedes(order, ends[i - 1].step, ends[i].step, false) ? ends[i - 1].ahead : 0;
        for (; ahead < i && order_precedes(order, ends[ahead].step, ends[i].step, false); order->visits++)
            ahead++;
        ends[i].ahead = ahead;
    }
}

/* A wait that overtakes another takes its signal. Then its own must come without that one's help. */
static tutti_status check_overtaking(struct order *order, const struct semaphore *semaphore)
{
    const struct link_end *signals = semaphore->signals, *waits = semaphore->waits;
    for (uint32_t i = 1; i < semaphore->taken; i++)
        for (uint32_t k = waits[i].ahead; k < i && !order->exhausted; k++, order->visits++)
            if (depends_on(order, signals[i].step, waits[k].step))
                return order_fail(order, waits[i].step,
                                  "deadlock: it may take the signal that %s needs, and the next comes only after that",
                                  order_name(order, waits[k].step).text);
    return TUTTI_OK;
}

/* A wait with n others ahead of it ends after n + 1 signals. Those are known only as far as no later signal can
 * overtake them. */
static void prove_pairing(struct order *order, const struct semaphore *semaphore)
{
    struct link_end *signals = semaphore->signals;
    for (uint32_t i = semaphore->signalled - 1; i > 0; i--)
        signals[i - 1].ahead = least(signals[i - 1].ahead, signals[i].ahead);
    for (uint32_t linked = 0, i = 0; i < semaphore->taken; i++) {
        const struct link_end *wait = &semaphore->waits[i];
        const uint32_t last = wait->ahead;
        if (last + 1 < semaphore->signalled && signals[last + 1].ahead <= last)
            continue;
        for (uint32_t k = last == i ? linked : last; k <= last; k++)
            add_edge(order, signals[k].step, wait->step, signal_kind(order, signals[k].step, wait->step));
        linked = last == i ? i + 1 : linked;
    }
}

static tutti_status check_semaphores(struct order *order)
{
    struct semaphore *const end = order->semaphores + order->semaphore_count;
    for (struct semaphore *semaphore = order->semaphores; semaphore < end; semaphore++)
        discard_pairing(order, semaphore);
    tutti_status status = TUTTI_OK;
    for (struct semaphore *semaphore = order->semaphores; semaphore < end && status == TUTTI_OK; semaphore++) {
        if (!semaphore->is_shared)
            continue;
        count_ahead(order, semaphore->signals, semaphore->signalled);
        count_ahead(order, semaphore->waits, semaphore->taken);
        status = check_overtaking(order, semaphore);
        prove_pairing(order, semaphore);
    }
    return status;
}

/* ---- The whole ---- */

static void note_blocks(struct order *order)
{
    const struct plan *plan = order->plan;
    for (uint32_t block = 0; block < plan->block_count; block++) {
        struct rank_order *rank = &order->ranks[plan->blocks[block].rank];
        rank->first_block = block - rank->blocks++;
        uint32_t sync = NONE;
        for (uint32_t step = plan->blocks[block].first + plan->blocks[block].count;
             step-- > plan->blocks[block].first;) {
            sync = plan->steps[step].flags & STEP_SYNCS ? step : sync;
            order->block_of[step] = block;
            order->vertices[step] =
                (struct vertex){NONE, NONE, NONE, plan->steps[step].flags & STEP_LOOSE ? sync : step};
        }
    }
}

tutti_status order_build(const struct plan *plan, struct order *order)
{
    size_t edges = 2 * (size_t)plan->operand_count + 1;
    for (const struct plan_step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        for (uint32_t k = 0; k < step->sources; k++)
            edges += plan->operands[step->first + k].place == PLACE_PACKETS ? step->count : 0;
    *order = (struct order){
        .plan = plan,
        .sequence = calloc(plan->step_count, sizeof(uint32_t)),
        .partner = calloc(plan->operand_count + 1, sizeof(uint32_t)),
        .block_of = calloc(plan->step_count, sizeof(uint32_t)),
        .vertices = calloc(plan->step_count, sizeof(struct vertex)),
        .edges = calloc(edges, sizeof(struct edge)),
        .ends = calloc(plan->operand_count + 1, sizeof(struct link_end)),
        .semaphores = calloc(plan->operand_count + 1, sizeof(struct semaphore)),
        .states = calloc(plan->block_count, sizeof(struct block_state)),
        .ranks = calloc(plan->ranks, sizeof(struct rank_order)),
        .queue = calloc(edges + plan->block_count, sizeof(uint32_t)),
    };
    uint32_t *writers = calloc((size_t)plan->ranks * plan->scratch + 1, sizeof *writers);
    if (!order->sequence || !order->partner || !order->block_of || !order->vertices || !order->edges || !order->ends ||
        !order->semaphores || !order->states || !order->ranks || !order->queue || !writers) {
        free(writers);
        return fail_system("cannot allocate the memory to check %s", plan->name);
    }
    note_blocks(order);
    tutti_status status = link_steps(order, writers);
    free(writers);
    if (status == TUTTI_OK && run(order) < plan->step_count)
        status = report_deadlock(order);
    return status == TUTTI_OK ? check_semaphores(order) : status;
}

void order_free(struct order *order)
{
    void *const arrays[] = {order->sequence, order->partner,    order->block_of, order->vertices, order->edges,
                            order->ends,     order->semaphores, order->states,   order->ranks,    order->queue};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        free(arrays[i]);
}
