/* One thread of the benchmark. */
#ifndef TUTTI_CLI_BENCH_WORKER_H
#define TUTTI_CLI_BENCH_WORKER_H

#include "bench/state.h"

/* Collective over `harness`: makes every library's communicators for these ranks, and reports how long that took. */
void worker_connect(const struct worker *worker, const struct harness *harness, struct rank *ranks, int count);

/* Runs the whole benchmark, and destroys the communicators. It fits pthread_create(). */
void *worker_run(void *argument);

#endif
