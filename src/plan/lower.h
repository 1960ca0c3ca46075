/* From any checked plan to a direct one. */
#ifndef TUTTI_PLAN_LOWER_H
#define TUTTI_PLAN_LOWER_H

#include "plan/check.h"

/* Builds a direct plan of at most `most_blocks` blocks that sends the same chunks between the same ranks, and reduces
 * them on the same ranks, as the checked plan whose graph this is. It works in place and out of place, and is
 * checked in its turn. The caller clears `direct` in any case. */
tutti_status plan_lower(const struct plan *plan, const struct flow_graph *graph, uint32_t most_blocks,
                        struct plan *direct);

/* Why plan_lower() would decline the plan on any communicator, or NULL. */
const char *plan_obstacle(const struct plan *plan, const struct flow_graph *graph);

#endif
