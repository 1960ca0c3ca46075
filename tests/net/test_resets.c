/* test_net_resets [--full] [PATTERN]: ranks make checked calls of every kind and suspend, while a thread of each resets
 * its connections to other hosts, those of the data and of the bootstrap. No call may fail. $TEST_SEED draws other
 * ones. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/capture.h"
#include "faults/faults.h"
#include "faults/network.h"

struct trial {
    const char *hosts, *setting, *value;
};

struct board {
    atomic_int resets, calls, reconnections;
};

static atomic_int steps; /* that this rank has begun; -1 at the end */

/* At most once for each call, so that calls get through however slow the machine is. */
static void *reset_connections(void *unused)
{
    struct board *board = rank_shared();
    uint64_t seed = first_seed * 100 + (uint64_t)rank_self();
    for (int seen = 0; steps >= 0; rank_sleep(0.0001 * (double)draw(&seed, 30))) {
        if (steps != seen)
            board->resets += network_reset(&seed, 10);
        seen = steps;
    }
    return unused;
}

static void play(const void *argument)
{
    const struct trial *trial = argument;
    struct board *board = rank_shared();
    network_enter(trial->hosts[rank_self()], false);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv(trial->setting, trial->value, 1);
    capture_start(STDERR_FILENO);
    struct player player = player_open(120);
    if (player_join(&player) != TUTTI_OK)
        rank_fail("%s", tutti_last_error());
    rank_barrier();
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, reset_connections, NULL), 0);
    uint64_t seed = first_seed;
    for (int ends = 0; !ends; board->calls += rank_self() == 0) {
        const enum step step = (enum step)draw(&seed, STEP_MESSAGES + 1);
        const size_t count = 1 + draw(&seed, draw(&seed, 2) ? 500 : MOST_ELEMENTS);
        steps++;
        if (player_step(&player, step, count) != TUTTI_OK)
            rank_fail("%s of %zu, after %d resets: %s", step_name(step), count, board->resets, tutti_last_error());
        if (steps % 8 == 1 &&
            (tutti_comm_suspend(player.comm) != TUTTI_OK || tutti_comm_resume(player.comm) != TUTTI_OK))
            rank_fail("a suspension, after %d resets: %s", board->resets, tutti_last_error());
        board->reconnections += strstr(capture_take(STDERR_FILENO), "has connected again") != NULL;
        ends = board->resets >= (run_in_full ? 1000 : 40) && board->reconnections;
        rank_broadcast(&ends, sizeof ends, 0);
    }
    steps = -1;
    pthread_join(thread, NULL);
    int lost[MOST_PLAYERS], count = -1;
    CHECK(tutti_comm_agree_lost(player.comm, lost, &count) == TUTTI_OK && count == 0);
    CHECK_EQUAL(tutti_comm_destroy(player.comm), TUTTI_OK);
}

static void run(void **state)
{
    const struct trial *trial = *state;
    network_start();
    ranks_run(&(struct ranks){play, (int)strlen(trial->hosts), trial, .seconds = 300});
    const struct board *board = rank_shared();
    printf("%d resets in %d calls\n", board->resets, board->calls);
}

#define TRIAL(name, ...)                        \
    {                                           \
        #name, run, NULL, NULL, &(struct trial) \
        {                                       \
            __VA_ARGS__                         \
        }                                       \
    }

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    const struct CMUnitTest tests[] = {
        TRIAL(over_tcp, "aabb", "NCCL_SOCKET_NTHREADS", "0"),
        TRIAL(over_streams, "abc", "NCCL_SOCKET_NTHREADS", "2"),
        TRIAL(over_a_plugin, "aab", "NCCL_NET_PLUGIN", PLUGIN_FILE),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
