/* Times one problem in every library, as nccl-tests does, and checks its results. */
#ifndef TUTTI_CLI_BENCH_MEASURE_H
#define TUTTI_CLI_BENCH_MEASURE_H

#include "bench/state.h"

/* Collective over the workers, which all get the same results: one for each library. */
void measure(struct worker *worker, const struct problem *problem, struct result *results);

/* Waits for the worker's streams. If the library fails or time runs out, it aborts the work and ends the process. */
void measure_wait(const struct worker *worker, int which);

#endif
