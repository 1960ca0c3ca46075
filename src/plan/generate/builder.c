#include "plan/generate/builder.h"

/* Whether the step copies between a user's buffer and a peer in the domain, in that direction. */
static bool is_local_copy(const struct builder *b, const struct plan_step *step, enum plan_place buffer)
{
    const struct plan_operand *operands = &b->plan->operands[step->first];
    const struct plan_operand channel = operands[buffer == PLACE_INPUT];
    return step->sources == 1 && (buffer == PLACE_INPUT || step->targets == 1) &&
           operands[buffer != PLACE_INPUT].place == buffer && channel.place == PLACE_CHANNEL &&
           channel.index < b->plan->outline.local_channels * b->blocks;
}

static bool share_a_channel(const struct plan *plan, const struct plan_step *a, const struct plan_step *b)
{
    for (uint32_t i = 0; i < a->sources + a->targets; i++) {
        for (uint32_t k = 0; k < b->sources + b->targets; k++) {
            const struct plan_operand x = plan->operands[a->first + i], y = plan->operands[b->first + k];
            if (x.place == PLACE_CHANNEL && y.place == PLACE_CHANNEL && x.index == y.index &&
                (i < a->sources) == (k < b->sources))
                return true;
        }
    }
    return false;
}

/* A step that hands the input to a peer waits only for an old credit, and one that collects a result gives only a
 * credit. So neither holds up a peer by joining the step before it or after it. */
void join_steps(const struct builder *b)
{
    struct plan *plan = b->plan;
    if (plan->overflowed || !plan->blocks[plan->block_count - 1].count)
        return;
    struct plan_step *first = &plan->steps[plan->blocks[plan->block_count - 1].first];
    for (struct plan_step *step = first + 1; step < plan->steps + plan->step_count; step++) {
        bool joins = (is_local_copy(b, step, PLACE_INPUT) || is_local_copy(b, step - 1, PLACE_OUTPUT)) &&
                     step - first < MAX_JOINED_STEPS &&
                     step->first + step->sources + step->targets - first->first <= MAX_TERMS;
        for (const struct plan_step *earlier = first; joins && earlier < step; earlier++)
            joins = !share_a_channel(plan, earlier, step);
        if (joins)
            step[-1].flags |= STEP_DEFERS;
        else
            first = step;
    }
}
