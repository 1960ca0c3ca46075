/* bench_idle_pass [NAME=value...]: the thread's CPU time for a pass of an endpoint that has idle links to and from 2
 * peers, and then 512. The arguments are settings, which pick the transport. */
#include <stdio.h>
#include <sys/resource.h>
#include <time.h>

#include "rig.h"

enum { PASSES = 200000, ROUNDS = 5 };

static double thread_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return 1e9 * (double)now.tv_sec + (double)now.tv_nsec;
}

static double time_idle_pass(int peers)
{
    rig_open(1 + peers, 8);
    for (int peer = 1; peer <= peers; peer++) {
        rig_put(0, peer, 0, 0, 8, 1);
        rig_put(peer, 0, 0, 0, 8, 1);
        while (!nodes[0].words[peer] || !nodes[peer].words[0] || !net_done(nodes[0].net, peer)) {
            net_progress(nodes[0].net);
            net_progress(nodes[peer].net);
        }
    }
    double best = 1e18;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = thread_nanoseconds();
        for (int pass = 0; pass < PASSES; pass++)
            net_progress(nodes[0].net);
        const double each = (thread_nanoseconds() - start) / PASSES;
        best = each < best ? each : best;
    }
    rig_check_no_failure();
    printf("%s, %d peers: %.0f ns\n", net_traits(nodes[0].net)->name, peers, best);
    rig_close();
    return best;
}

static void compare(const void *unused)
{
    (void)unused;
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
          setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0);
    rig_options.slots = 4; /* so that each takes one adapter */
    const double few = time_idle_pass(2);
    printf("%.2f times\n", time_idle_pass(RIG_MAX_NODES - 1) / few);
    fflush(stdout);
}

int main(int count, char **arguments)
{
    (void)count;
    rig_arguments(arguments);
    const char *failure = ranks_try(&(struct ranks){compare, 1, .seconds = 600});
    if (failure)
        fprintf(stderr, "%s\n", failure);
    return failure != NULL;
}
