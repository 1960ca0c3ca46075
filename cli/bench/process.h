/* One process of the benchmark: it finds the others, places its ranks, and runs a worker in each thread. */
#ifndef TUTTI_CLI_BENCH_PROCESS_H
#define TUTTI_CLI_BENCH_PROCESS_H

#include "bench/options.h"

/* Returns the exit status. `arrange_mps` is for a launcher that has not seen to MPS. CUDA must not have started. */
int process_run(bool arrange_mps);

#endif
