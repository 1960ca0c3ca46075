/* One thread of the benchmark and the ranks that it drives. The process owns the workers and the ranks' devices; a
 * worker owns its ranks' buffers. */
#ifndef TUTTI_CLI_BENCH_WORKER_H
#define TUTTI_CLI_BENCH_WORKER_H

#include <pthread.h>

#include "bench/library.h"
#include "bench/pattern.h"
#include "bench/report.h"
#include "bench/team.h"

enum { SEND, RECV, BUFFERS };

/* A rank's standing with one library. Both libraries use the same buffers, unless those are registered. */
struct seat {
    void *comm;
    char *buffers[BUFFERS];
    void *registrations[BUFFERS];
    int op; /* what the library calls the current operator */
    bool was_wrong;
};

struct rank {
    int number;     /* in its group's communicators */
    int job_number; /* among the ranks of all groups, as the report and messages give it */
    struct device device;
    struct seat seats[MAX_LIBRARIES];
    struct pattern *pattern;
    size_t memory_before[MEMORY_STAGES + 1]; /* for -M: what was in use before each stage, and after the last */
};

/* The same for all workers of a process, and constant while they run. */
struct setup {
    const struct options *options;
    const struct library *libraries[MAX_LIBRARIES];
    int library_count;
    int process_count;
    struct group group; /* of this process */
    int rank_count;     /* of that group */
    int fewest_ranks;   /* of any group */
};

struct worker {
    const struct setup *setup;
    struct team team;
    struct rank *ranks;    /* options->ranks_per_thread */
    int first_core;        /* or -1 to stay unpinned */
    struct report *report; /* NULL except for the worker of rank 0 */
    uint64_t serial;       /* of the latest checked call */
    pthread_t thread;
};

/* Collective over `team`: makes every library's communicators for these ranks, and reports how long that took. */
void worker_connect(const struct worker *worker, const struct team *team, struct rank *ranks, int count);

/* Runs the whole benchmark, and destroys the communicators. It fits pthread_create(). */
void *worker_run(void *argument);

#endif
