/* What stands behind a tutti_plan: a plan that has passed the checker. It never changes. */
#ifndef TUTTI_PLAN_HANDLE_H
#define TUTTI_PLAN_HANDLE_H

#include "plan/check.h"

struct tutti_plan {
    struct plan plan;
    struct flow_graph graph;
    uint64_t hash;
    const char *declined; /* why it cannot run, or NULL */
};

/* Checks a plan. On success the handle takes over all that it holds, and leaves it zeros. */
tutti_status plan_adopt(struct plan *plan, tutti_plan **handle);

/* NULL is allowed. */
void plan_destroy(tutti_plan *plan);

#endif
