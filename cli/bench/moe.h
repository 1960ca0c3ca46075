/* The benchmark of MoE: a dispatch, and a weighted combine of the rows as they came. A token's choices are distinct and
 * random, and one has all the weight, so the output must equal the input. All functions die on failure. */
#ifndef TUTTI_CLI_BENCH_MOE_H
#define TUTTI_CLI_BENCH_MOE_H

#include "bench/library.h"

/* Collective. Makes the exchange and the routing for that call, whose count is whole tokens. */
struct moe_layer *moe_open(tutti_comm *comm, const struct shim *device, const struct call *call);

void moe_run(const struct call *call);

/* NULL is allowed. */
void moe_close(struct moe_layer *layer);

#endif
