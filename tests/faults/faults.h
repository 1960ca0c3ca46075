/* What the tests of this folder share. Those of test_faults run on the CPU, where a rank can be killed in the middle
 * of a kernel; those of test_survival on any back end. */
#ifndef TUTTI_TESTS_FAULTS_H
#define TUTTI_TESTS_FAULTS_H

#include <stdbool.h>
#include <stdint.h>

#include "support/ranks.h"
#include "tutti.h"

/* Reads --full, a pattern for the tests' names (after `-`, of those to leave out), and $TEST_SEED. */
void read_arguments(int argc, char **argv);
extern bool run_in_full;
extern uint64_t first_seed;

void a_rank_is_killed_at_any_moment(void **state);
void a_rank_is_stopped_at_any_moment(void **state);
void one_request_is_refused(void **state);
void all_requests_are_refused_from_one_on(void **state);
void init_raises_the_soft_limit_of_descriptors(void **state);
void a_lack_of_descriptors_is_no_death(void **state);
void communicators_come_and_go(void **state);
void a_member_dies_before_it_joins_a_child(void **state);
void a_member_may_leave_once_it_has_made_a_child(void **state);
void all_hear_of_a_rank_that_has_no_device(void **state);
void an_abort_stops_a_split_that_is_just_beginning(void **state);
void an_abort_ends_a_destroy_that_waits(void **state);
void peers_keep_the_regions_of_a_rank_that_failed(void **state);
void a_group_that_gets_no_thread_fails_its_communicators(void **state);
void a_forked_child_is_refused_and_harms_nothing(void **state);
void a_newer_caller_learns_how_much_was_filled(void **state);

/* ---- call.c ---- */

/* Those below STEP_MESSAGES are the values of tutti_collective. */
enum step { STEP_MESSAGES = TUTTI_SEND, STEP_REGISTER, STEP_SPLIT, STEP_SHRINK, STEP_CREATE, STEP_COUNT };

enum { MOST_PLAYERS = 4, MOST_ELEMENTS = 70001, PLAYER_IDS = 16 };

struct call {
    int rank, size;
    enum step step; /* one that is no call of its own stands for an all-reduce */
    size_t count;
    int root;
    size_t start; /* `send` holds call_input() from this place on */
    uint32_t *send, *recv;
};

uint32_t call_input(int rank, size_t place);
size_t call_output_count(const struct call *call);
tutti_status call_issue(const struct call *call, tutti_comm *comm, void *stream);

/* Fails the test unless `got`, on the host, is the call's result. */
void call_check(const struct call *call, const uint32_t *got);

const char *step_name(enum step step);

/* Below `bound`. */
uint64_t draw(uint64_t *seed, uint64_t bound);

/* Puts each rank on the played host that its letter names; with NULL, all on this one. */
void play_hosts(const char *hosts);

/* A cmocka test whose state is such letters. */
#define ACROSS(test, hosts) {#test " (hosts " hosts ")", test, NULL, NULL, hosts}

/* ---- player.c: one rank, and the steps that it can take ---- */

struct player {
    int rank, size;
    tutti_comm *comm;
    tutti_options options;
    tutti_id ids[PLAYER_IDS];
    unsigned joins, calls; /* which pick the id, and the values and the root */
};

/* Involves every rank of the run. The player has no communicator yet. */
struct player player_open(double timeout);

/* Likewise. An id keeps a failure for the ranks that have yet to hear it. */
void player_renew_ids(struct player *player);

tutti_status player_join(struct player *player);

/* `count` is at most MOST_ELEMENTS. A success with a wrong result fails the test. STEP_CREATE ends the player's
 * communicator and joins another; the other steps keep it. */
tutti_status player_step(struct player *player, enum step step, size_t count);

/* ---- usage.c: what this process holds ---- */

struct usage {
    int descriptors, threads, shared_mappings;
};

struct usage usage_now(void);

/* Fails the test unless it comes back to `before`, or below. */
void usage_check(struct usage before);

/* ---- refuse.c: allocations and system calls that fail ---- */

/* Of this process's requests from now on, on any thread, those numbered `first` to `last` fail. They count from 1. */
void refuse_start(long first, long last);

/* Returns the name of the first that failed, or NULL. */
const char *refuse_stop(void);

#endif
