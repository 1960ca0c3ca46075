/* The built-in multicast plans. They need one domain with a switch, so they are not in the table of plan/generate.h. */
#ifndef TUTTI_PLAN_GENERATE_NVLS_H
#define TUTTI_PLAN_GENERATE_NVLS_H

#include "plan/plan.h"

bool nvls_serves(tutti_collective collective);

/* It lacks the traffic. */
struct outline nvls_outline(tutti_collective collective, int ranks);

/* Builds the parts of the ranks from `first` up to `end`. The caller clears the plan in any case. */
tutti_status nvls_generate(tutti_collective collective, int ranks, int root, int first, int end, struct plan *plan);

/* Bytes that hold any one rank's programs, for all collectives and roots. */
uint64_t nvls_room(int ranks);

#endif
