/* The order of a plan's steps, for the checker: one order in which they can all run, which shows that they cannot
 * deadlock, and which steps come before which in every run. */
#ifndef TUTTI_PLAN_ORDER_H
#define TUTTI_PLAN_ORDER_H

#include "plan/plan.h"

#define NONE UINT32_MAX

struct order {
    const struct plan *plan;
    uint32_t *sequence; /* the steps, in an order in which they can run */
    uint32_t *partner;  /* for each operand that receives a message, the one that sends it */
    uint32_t *block_of; /* for each step */
    bool exhausted;     /* the searches have used up their budget, and now answer false */

    /* The rest is private. */
    struct vertex *vertices;
    struct edge *edges;
    struct link_end *ends;
    struct semaphore *semaphores;
    struct block_state *states;
    struct rank_order *ranks;
    uint32_t *queue;
    uint32_t edge_count, end_count, semaphore_count, search;
    uint64_t visits;
};

/* The operands must be in bounds. Free the order in any case. */
tutti_status order_build(const struct plan *plan, struct order *order);
void order_free(struct order *order);

/* Whether step `a` ends before `b` begins in every run. With `data`, what it wrote must be visible too. */
bool order_precedes(struct order *order, uint32_t a, uint32_t b, bool data);

/* Whether the step runs only after the rank has begun the call, and only before it has ended it. */
bool order_follows_start(struct order *order, uint32_t step, int rank);
bool order_precedes_end(struct order *order, uint32_t step, int rank);

/* Lists the steps of other blocks that a step waits for. Start `*cursor` at NONE; NONE ends the list. */
uint32_t order_next_cause(const struct order *order, uint32_t step, uint32_t *cursor);

/* Formats a fault of that step, with its line, rank, block and number. */
__attribute__((cold, format(printf, 3, 4))) tutti_status order_fail(const struct order *order, uint32_t step,
                                                                    const char *format, ...);

/* "rank 1, block 2, step 3" */
struct step_name {
    char text[64];
};
struct step_name order_name(const struct order *order, uint32_t step);

#endif
