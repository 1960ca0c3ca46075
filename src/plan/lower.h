/* From a plan to what the executor runs. */
#ifndef TUTTI_PLAN_LOWER_H
#define TUTTI_PLAN_LOWER_H

#include "plan/check.h"

/* Builds a direct plan of at most `most_blocks` blocks that sends the same chunks between the same ranks, and reduces
 * them on the same ranks, as the checked plan whose graph this is. It works in place
 * and out of place, and is checked in its turn. The caller clears `direct` in any case. */
tutti_status plan_lower(const struct plan *plan, const struct flow_graph *graph, uint32_t most_blocks,
                        struct plan *direct);

/* Why plan_lower() would decline the plan on any communicator, or NULL. */
const char *plan_obstacle(const struct plan *plan, const struct flow_graph *graph);

/* One rank's part of a direct plan. The caller frees `*code`, and sets the program's offset. */
tutti_status plan_compile(const struct plan *direct, int rank, struct program *program, void **code);

/* How a plan's ranks lie in a communicator, as one of them sees it. */
struct seating {
    tutti_collective collective;
    int root;         /* the communicator's rank, or 0 */
    const int *ranks; /* the communicator's, for each of the plan's; NULL if they are the same */
    int (*member)(const void *context, int rank); /* a rank's number in this one's domain, or -1 */
    const void *context;
};

/* Gives the slices of a compiled program to their ranks. A peer in the domain gets its number there. One outside keeps
 * its rank, unless it is the root, and its channel becomes PLACE_REMOTE. With `ranks`, no step may take several slices.
 * Returns the program with its root. */
struct program plan_seat(const struct seating *seating, struct program program, void *code);

#endif
