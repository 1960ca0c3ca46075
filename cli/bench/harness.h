/* How the benchmark's processes or threads talk: a communicator on the CPU back end, apart from those that are
 * measured. All functions are collective, and die on failure. */
#ifndef TUTTI_CLI_BENCH_HARNESS_H
#define TUTTI_CLI_BENCH_HARNESS_H

#include <stddef.h>

#include "tutti.h"

struct harness {
    tutti_comm *comm;
    int member, size;
};

/* The processes that the launcher started, or this one alone. */
struct harness harness_of_processes(void);

/* Fills `harnesses` with one member for each of this process's threads. Each is left on its own. */
void harness_of_threads(const struct harness *processes, int threads, struct harness *harnesses);

void harness_leave(struct harness *harness);

void harness_barrier(const struct harness *harness);

/* A barrier that all members leave at nearly the same time. */
void harness_synchronize(const struct harness *harness);

/* Member 0's bytes go to all. */
void harness_broadcast(const struct harness *harness, void *data, size_t bytes);

/* Everyone's bytes, in order, for free(). */
void *harness_gather(const struct harness *harness, const void *mine, size_t bytes);

struct spread {
    double first, least, greatest, sum;
};
struct spread harness_spread(const struct harness *harness, double mine);

#endif
