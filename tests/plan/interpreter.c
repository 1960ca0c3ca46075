#include "interpreter.h"

#include <string.h>

enum { RANKS = 8, CHUNKS = 64, BLOCKS = 64, MESSAGES = 1024, WIDTH = 8 };

struct message {
    int from, to;
    uint32_t channel, count;
    uint64_t values[WIDTH];
};

struct machine {
    const struct plan *plan;
    bool in_place;
    uint64_t buffers[RANKS][3][CHUNKS];
    uint32_t done[BLOCKS];
    struct message messages[MESSAGES];
    int message_count;
};

uint64_t draw(uint64_t *seed, uint64_t bound)
{
    *seed = *seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (*seed >> 20) % bound;
}

static uint64_t input_of(int rank, uint32_t chunk)
{
    uint64_t bits = (uint64_t)(rank * CHUNKS + chunk + 1) * UINT64_C(0xbf58476d1ce4e5b9);
    return (bits ^ bits >> 31) * UINT64_C(0x94d049bb133111eb);
}

/* NULL outside the buffer. */
static uint64_t *at(struct machine *m, int rank, enum plan_place place, uint64_t index)
{
    const uint64_t chunks = plan_buffer_chunks(m->plan, place);
    if (index >= chunks || rank < 0 || rank >= m->plan->ranks)
        return NULL;
    if (!m->in_place || place == PLACE_SCRATCH)
        return &m->buffers[rank][place][index];
    const bool smaller = chunks < plan_buffer_chunks(m->plan, place == PLACE_INPUT ? PLACE_OUTPUT : PLACE_INPUT);
    return &m->buffers[rank][0][index + (smaller ? rank * chunks : 0)];
}

/* Counts the channel's messages, and gives the oldest. */
static uint32_t look(struct machine *m, int from, int to, uint32_t channel, struct message **oldest)
{
    uint32_t count = 0;
    for (struct message *each = m->messages; each < m->messages + m->message_count; each++)
        if (each->from == from && each->to == to && each->channel == channel && !count++)
            *oldest = each;
    return count;
}

static bool is_ready(struct machine *m, int rank, const struct plan_step *step)
{
    struct message *oldest;
    for (uint32_t k = 0; k < step->sources + step->targets; k++) {
        const struct plan_operand o = m->plan->operands[step->first + k];
        if (o.place == PLACE_CHANNEL && (k < step->sources ? !look(m, o.rank, rank, o.index, &oldest)
                                                           : look(m, rank, o.rank, o.index, &oldest) == m->plan->slots))
            return false;
    }
    return true;
}

static bool run(struct machine *m, int rank, const struct plan_step *step)
{
    struct message sum = {rank, .count = step->count};
    for (uint32_t k = 0; k < step->sources + step->targets; k++) {
        const struct plan_operand o = m->plan->operands[step->first + k];
        struct message *in = NULL;
        if (o.place == PLACE_CHANNEL && k >= step->sources) {
            sum.to = o.rank;
            sum.channel = o.index;
            m->messages[m->message_count++] = sum;
            continue;
        }
        if (o.place == PLACE_CHANNEL && (!look(m, o.rank, rank, o.index, &in) || in->count != step->count))
            return false;
        for (uint32_t i = 0; i < step->count; i++) {
            uint64_t *cell = in ? &in->values[i] : at(m, o.rank, o.place, (uint64_t)o.index + i);
            if (!cell)
                return false;
            if (k < step->sources)
                sum.values[i] += *cell;
            else
                *cell = sum.values[i];
        }
        if (in)
            memmove(in, in + 1, (m->messages + --m->message_count - in) * sizeof *in);
    }
    return true;
}

static uint64_t expected(const struct plan *plan, int rank, uint32_t index)
{
    const uint32_t own = rank * plan->chunks + index % plan->chunks;
    uint64_t sum = 0;
    switch (plan->collective) {
    case TUTTI_ALL_GATHER:
    case TUTTI_GATHER:
        return input_of((int)(index / plan->chunks), index % plan->chunks);
    case TUTTI_BROADCAST:
        return input_of(plan->root, index);
    case TUTTI_SCATTER:
        return input_of(plan->root, own);
    case TUTTI_ALL_TO_ALL:
        return input_of((int)(index / plan->chunks), own);
    default:
        for (int source = 0; source < plan->ranks; source++)
            sum += input_of(source, plan->collective == TUTTI_REDUCE_SCATTER ? own : index);
        return sum;
    }
}

static bool is_right(struct machine *m)
{
    const struct plan *plan = m->plan;
    for (int rank = 0; rank < plan->ranks; rank++) {
        const bool counts =
            rank == plan->root || (plan->collective != TUTTI_REDUCE && plan->collective != TUTTI_GATHER);
        for (uint32_t i = 0; counts && at(m, rank, PLACE_OUTPUT, i); i++)
            if (*at(m, rank, PLACE_OUTPUT, i) != expected(plan, rank, i))
                return false;
    }
    return m->message_count == 0;
}

bool interpret(const struct plan *plan, bool in_place, uint64_t *seed)
{
    static struct machine m;
    memset(m.buffers, 0x5a, sizeof m.buffers);
    memset(m.done, 0, sizeof m.done);
    m.plan = plan;
    m.in_place = in_place;
    m.message_count = 0;
    for (int rank = 0; rank < plan->ranks; rank++)
        for (uint32_t i = 0; at(&m, rank, PLACE_INPUT, i); i++)
            *at(&m, rank, PLACE_INPUT, i) = input_of(rank, i);
    for (uint32_t left = plan->step_count; left; left--) {
        uint32_t ready[BLOCKS], count = 0;
        for (uint32_t i = 0; i < plan->block_count; i++)
            if (m.done[i] < plan->blocks[i].count &&
                is_ready(&m, plan->blocks[i].rank, &plan->steps[plan->blocks[i].first + m.done[i]]))
                ready[count++] = i;
        if (!count)
            return false;
        const uint32_t block = ready[draw(seed, count)];
        if (!run(&m, plan->blocks[block].rank, &plan->steps[plan->blocks[block].first + m.done[block]++]))
            return false;
    }
    return is_right(&m);
}
