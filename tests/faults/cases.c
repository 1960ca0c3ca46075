/* Moments that random trials meet too seldom. */
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "faults/faults.h"
#include "health/history.h"
#include "init/comm.h"

/* A test that needed the timeout would miss its deadline. */
enum { DEADLINE = 60, TIMEOUT = 2 * DEADLINE };

static struct player joined_player(void)
{
    struct player player = player_open(TIMEOUT);
    CHECK_EQUAL(player_join(&player), TUTTI_OK);
    return player;
}

static void run(void (*body)(const void *), int count)
{
    ranks_run(&(struct ranks){body, count, .seconds = DEADLINE});
}

static void shrink_beside_a_death(const void *unused)
{
    (void)unused;
    struct player player = joined_player();
    if (player.rank == 2)
        rank_die(SIGKILL);
    tutti_comm *child = NULL;
    if (player.rank != 0) {
        CHECK_EQUAL(tutti_comm_shrink(player.comm, &(int){0}, 1, NULL, &child), TUTTI_ERROR_PEER);
        CHECK_CONTAINS(tutti_last_error(), "rank 2 of the parent exited or was killed");
    }
    tutti_comm_destroy(player.comm);
}

void a_member_dies_before_it_joins_a_child(void **state)
{
    (void)state;
    run(shrink_beside_a_death, 4);
}

static void leave_the_parent_at_once(const void *unused)
{
    (void)unused;
    struct player player = joined_player();
    for (int generation = 0; generation < (run_in_full ? 300 : 5); generation++) {
        tutti_comm *parent = player.comm;
        CHECK_EQUAL(tutti_comm_split(parent, 0, 0, NULL, &player.comm), TUTTI_OK);
        tutti_comm_destroy(parent);
    }
    CHECK_EQUAL(player_step(&player, (enum step)TUTTI_ALL_REDUCE, 100), TUTTI_OK);
    tutti_comm_destroy(player.comm);
}

void a_member_may_leave_once_it_has_made_a_child(void **state)
{
    (void)state;
    run(leave_the_parent_at_once, 3);
}

static void join_without_a_device(const void *hosts)
{
    play_hosts(hosts);
    struct player player = player_open(TIMEOUT);
    player.options.backend = TUTTI_BACKEND_DEFAULT;
    setenv("TUTTI_DEVICE", player.rank == 1 ? "abacus" : "cpu", 1);
    /* The others come only after it has given up. */
    if (player.rank != 1)
        rank_barrier();
    CHECK_EQUAL(player_join(&player), player.rank == 1 ? TUTTI_ERROR_USAGE : TUTTI_ERROR_PEER);
    CHECK_CONTAINS(tutti_last_error(), "abacus");
    CHECK_EQUAL(strncmp(tutti_last_error(), "rank 1 failed: ", 15) == 0, player.rank != 1);
    if (player.rank == 1)
        rank_barrier();
    rank_barrier();
}

void all_hear_of_a_rank_that_has_no_device(void **state)
{
    ranks_run(&(struct ranks){join_without_a_device, 3, *state, .seconds = DEADLINE});
}

static void *abort_communicator(void *comm)
{
    tutti_comm_abort(comm);
    return NULL;
}

/* Rank 1 never splits, so only the abort can end rank 0's call. */
static void split_beside_an_abort(const void *unused)
{
    (void)unused;
    uint64_t seed = first_seed;
    struct player player = player_open(TIMEOUT);
    for (int round = 0; round < (run_in_full ? 300 : 5); round++) {
        CHECK_EQUAL(player_join(&player), TUTTI_OK);
        if (player.rank == 0) {
            pthread_t thread;
            CHECK_EQUAL(pthread_create(&thread, NULL, abort_communicator, player.comm), 0);
            for (double until = rank_clock() + (double)draw(&seed, 100) * 1e-6; rank_clock() < until;)
                continue;
            tutti_comm *child = NULL;
            CHECK_EQUAL(tutti_comm_split(player.comm, 0, 0, NULL, &child), TUTTI_ERROR_ABORTED);
            pthread_join(thread, NULL);
        }
        rank_barrier();
        if (player.rank != 0)
            tutti_comm_destroy(player.comm);
    }
}

void an_abort_stops_a_split_that_is_just_beginning(void **state)
{
    (void)state;
    run(split_beside_an_abort, 2);
}

static void *wait_in_a_barrier(void *comm)
{
    CHECK_EQUAL(tutti_barrier(comm, NULL), TUTTI_ERROR_ABORTED);
    return NULL;
}

static void *destroy_communicator(void *comm)
{
    tutti_comm_destroy(comm);
    return NULL;
}

/* Rank 1 never calls, so only the abort can end rank 0's work, and with it the destroy. */
static void abort_beside_a_destroy(const void *unused)
{
    (void)unused;
    struct player player = joined_player();
    if (player.rank == 0) {
        pthread_t caller, destroyer;
        CHECK_EQUAL(pthread_create(&caller, NULL, wait_in_a_barrier, player.comm), 0);
        while (!history_in_call(player.comm->history))
            rank_sleep(0.001);
        CHECK_EQUAL(pthread_create(&destroyer, NULL, destroy_communicator, player.comm), 0);
        while (tutti_comm_status(player.comm) == TUTTI_OK)
            rank_sleep(0.001);
        CHECK_EQUAL(tutti_comm_abort(player.comm), TUTTI_OK);
        pthread_join(caller, NULL);
        pthread_join(destroyer, NULL);
    }
    rank_barrier();
    CHECK_EQUAL(tutti_comm_abort(player.comm), TUTTI_OK);
}

void an_abort_ends_a_destroy_that_waits(void **state)
{
    (void)state;
    run(abort_beside_a_destroy, 2);
}

/* A rank that gives up cannot know whether a peer's kernel is still writing to its buffer. */
static void deregister_before_and_after_a_failure(const void *unused)
{
    (void)unused;
    struct player player = joined_player();
    void *memory = NULL;
    CHECK_EQUAL(tutti_alloc(TUTTI_BACKEND_CPU, 0, 4096, &memory), TUTTI_OK);
    const int before = usage_now().shared_mappings;
    for (int failed = 0; failed < 2; failed++) {
        tutti_region *region = NULL;
        rank_barrier();
        if (player.rank == 0)
            CHECK_EQUAL(tutti_register(player.comm, memory, 4096, &region), TUTTI_OK);
        while (player.rank == 1 && usage_now().shared_mappings != before + 1)
            rank_sleep(0.001);
        rank_barrier();
        if (player.rank == 0 && failed)
            tutti_comm_revoke(player.comm);
        CHECK_EQUAL(tutti_deregister(player.comm, region), TUTTI_OK);
        while (!failed && usage_now().shared_mappings != before)
            rank_sleep(0.001);
    }
    rank_barrier();
    rank_sleep(0.1);
    CHECK_EQUAL(usage_now().shared_mappings, before + (player.rank == 1));
    tutti_comm_destroy(player.comm);
    tutti_free(memory);
}

void peers_keep_the_regions_of_a_rank_that_failed(void **state)
{
    (void)state;
    run(deregister_before_and_after_a_failure, 2);
}

/* On the CPU, a group's second communicator needs a thread. Rank 0's is refused, and rank 1 must hear of it. */
static void end_a_group_without_a_thread(const void *unused)
{
    (void)unused;
    struct player player = joined_player();
    tutti_comm *child = NULL;
    CHECK_EQUAL(tutti_comm_split(player.comm, 0, 0, NULL, &child), TUTTI_OK);
    /* The estimate sizes the group's lists. */
    for (int estimates = 1; estimates >= 0; estimates--) {
        tutti_group_start();
        tutti_barrier(player.comm, NULL);
        tutti_barrier(child, NULL);
        if (estimates)
            CHECK_EQUAL(tutti_group_estimate(&(double){0}), TUTTI_OK);
    }
    if (player.rank == 0)
        refuse_start(1, LONG_MAX);
    CHECK_EQUAL(tutti_group_end(), player.rank == 0 ? TUTTI_ERROR_SYSTEM : TUTTI_ERROR_PEER);
    refuse_stop();
    CHECK_CONTAINS(tutti_last_error(), "cannot make a worker thread");
    rank_barrier();
    tutti_comm_destroy(child);
    tutti_comm_destroy(player.comm);
}

void a_group_that_gets_no_thread_fails_its_communicators(void **state)
{
    (void)state;
    run(end_a_group_without_a_thread, 2);
}

static void query_with_a_longer_struct(const void *unused)
{
    (void)unused;
    struct player player = joined_player();
    struct {
        tutti_comm_info info;
        uint64_t later_field;
    } newer = {{.size = sizeof newer}, 7};
    CHECK_EQUAL(tutti_comm_query(player.comm, &newer.info), TUTTI_OK);
    CHECK_EQUAL(newer.info.size, sizeof newer.info);
    CHECK_EQUAL(newer.later_field, 7);
    tutti_comm_destroy(player.comm);
}

void a_newer_caller_learns_how_much_was_filled(void **state)
{
    (void)state;
    run(query_with_a_longer_struct, 1);
}
