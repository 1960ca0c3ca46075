/* From a direct plan to one rank's program (abi/program.h), which the executor runs. */
#ifndef TUTTI_PLAN_COMPILE_H
#define TUTTI_PLAN_COMPILE_H

#include "plan/plan.h"

/* The caller frees `*code`, and sets the program's offset. */
tutti_status plan_compile(const struct plan *direct, int rank, struct program *program, void **code);

/* How a plan's ranks lie in a communicator, as one of them sees it. */
struct rank_map {
    tutti_collective collective;
    int root;         /* the communicator's rank, or 0 */
    const int *ranks; /* the communicator's, for each of the plan's; NULL if they are the same */
    int (*member)(const void *context, int rank); /* a rank's number in this one's domain, or -1 */
    const void *context;
    uint32_t local_channels; /* of the outline */
};

/* Gives the slices of a compiled program to their ranks. A peer in the domain gets its number there. One outside keeps
 * its rank, unless it is the root, and its channel becomes PLACE_REMOTE. With `ranks`, no step may take several slices.
 * Returns the program with its root. */
struct program program_map_ranks(const struct rank_map *map, struct program program, void *code);

#endif
