/* The benchmark's workers, which are threads, and their ranks. The process owns the workers and the ranks' devices; a
 * worker owns its ranks' buffers. */
#ifndef TUTTI_CLI_BENCH_STATE_H
#define TUTTI_CLI_BENCH_STATE_H

#include <pthread.h>

#include "bench/harness.h"
#include "bench/library.h"
#include "bench/pattern.h"
#include "bench/report.h"

enum { SEND, RECV, BUFFERS };

/* What a rank has in one library. Both libraries use the same buffers, unless those are registered. */
struct in_library {
    tutti_comm *comm;
    char *buffers[BUFFERS];
    tutti_region *registrations[BUFFERS];
    int op; /* what the library calls the current operator */
    bool was_wrong;
};

struct rank {
    int number;     /* in its group's communicators */
    int job_number; /* among the ranks of all groups, as the report and messages give it */
    struct shim device;
    struct in_library in[MAX_LIBRARIES];
    struct pattern *pattern;
    size_t memory_before[MEMORY_STAGES + 1]; /* for -M: what was in use before each stage, and after the last */
};

/* The same for all workers of a process, and constant while they run. */
extern struct setup {
    int library_count;
    int process_count;
    struct group group; /* of this process */
    int rank_count;     /* of that group */
    int fewest_ranks;   /* of any group */
} setup;

struct worker {
    struct harness harness;
    struct rank *ranks; /* options.ranks_per_thread */
    int first_core;     /* or -1 to stay unpinned */
    bool reports;       /* only the worker of rank 0 does */
    uint64_t serial;    /* of the latest checked call */
    pthread_t thread;
};

#endif
