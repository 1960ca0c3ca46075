/* The harness's own line between processes or threads: a communicator on the CPU back end, apart from those that are
 * measured. All functions are collective, and die on failure. */
#ifndef TUTTI_CLI_BENCH_TEAM_H
#define TUTTI_CLI_BENCH_TEAM_H

#include <stddef.h>

#include "tutti.h"

struct team {
    tutti_comm *comm;
    int member, size;
};

/* The processes that the launcher started, or this one alone. */
struct team team_of_processes(int timeout);

/* Fills `teams` with one member for each of this process's threads. Each is left on its own. */
void team_of_threads(const struct team *processes, int threads, int timeout, struct team *teams);

void team_leave(struct team *team);

void team_barrier(const struct team *team);

/* A barrier that all members leave at nearly the same time. */
void team_line_up(const struct team *team);

/* Member 0's bytes go to all. */
void team_broadcast(const struct team *team, void *data, size_t bytes);

/* Everyone's bytes, in order, for free(). */
void *team_gather(const struct team *team, const void *mine, size_t bytes);

struct spread {
    double first, least, greatest, sum;
};
struct spread team_spread(const struct team *team, double mine);

#endif
