/* test_growth [--full] [PATTERN]: a job on three played hosts loses a rank in each round, and takes in a replacement.
 * In most rounds a second rank is killed while it grows. $TEST_SEED draws other victims and times. */
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "faults/faults.h"

#include <cmocka.h>

enum { FULL_SIZE = 4, MOST_EPOCHS = 400, PATIENCE = 120 };

struct ticket {
    tutti_id id;
    int first, end; /* of the ranks that are to come */
};

struct board {
    struct ticket tickets[2];     /* by the parity of their number */
    atomic_int posted, abandoned; /* numbers of tickets. A newcomer of the second has been killed */
    atomic_int grows_ended, microseconds_to_grow;
    atomic_int step, full_step, ends;
    atomic_int processes[FULL_SIZE]; /* as of `full_step` */
    atomic_uint sets[MOST_EPOCHS];   /* that has carried on in each */
};

/* The scheduler forks ranks as it goes, which ThreadSanitizer allows only a process of one thread. So it is cmocka's
 * own, and a rank fails the test by its exit status. */
static struct board *board;

#define REQUIRE(condition) ((condition) ? (void)0 : fail_rank(#condition))

static _Noreturn void fail_rank(const char *condition)
{
    fprintf(stderr, "false in a rank: %s; its last error: %s\n", condition, tutti_last_error());
    _exit(1);
}

/* The epoch counts the communicators that the job has worked in. */
struct state {
    int step, epoch;
};

static tutti_options options_for(bool nonblocking)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.backend = TUTTI_BACKEND_CPU;
    options.timeout = PATIENCE;
    options.nonblocking = nonblocking;
    return options;
}

/* ---- The ranks, which do as examples/replace.c does ---- */

/* -1 if this rank must give up. */
static int agree(tutti_comm *comm, int lost[FULL_SIZE])
{
    int count;
    return tutti_comm_agree_lost(comm, lost, &count) == TUTTI_OK ? count : -1;
}

/* NULL likewise. */
static tutti_comm *shrink(tutti_comm *comm, int lost[FULL_SIZE], int count)
{
    const tutti_options options = options_for(false);
    tutti_comm *survivors = NULL;
    for (int before = -1; count >= 0 && count != before; count = agree(comm, lost)) {
        tutti_comm_destroy(survivors);
        tutti_comm_shrink(comm, lost, before = count, &options, &survivors);
    }
    if (count < 0)
        tutti_comm_destroy(survivors);
    tutti_comm_destroy(comm);
    return count < 0 ? NULL : survivors;
}

/* Only whoever started a newcomer can know that it died before it came. */
static bool settle(tutti_comm *comm, int ticket)
{
    tutti_status status;
    while ((status = tutti_comm_status(comm)) == TUTTI_IN_PROGRESS && board->abandoned != ticket)
        rank_sleep(0.002);
    REQUIRE(status != TUTTI_ERROR_TIMEOUT && status != TUTTI_ERROR_INTERNAL);
    return status == TUTTI_OK;
}

static tutti_comm *grow(tutti_comm *comm)
{
    const tutti_options options = options_for(true);
    const bool leads = tutti_comm_rank(comm) == tutti_comm_size(comm) - 1;
    int number = board->posted + 1, lost[FULL_SIZE];
    if (tutti_all_reduce(comm, &number, &number, 1, TUTTI_INT32, TUTTI_MIN, NULL) != TUTTI_OK)
        return comm;
    const double start = rank_clock();
    if (leads) {
        struct ticket *ticket = &board->tickets[number % 2];
        *ticket = (struct ticket){.first = tutti_comm_size(comm), .end = FULL_SIZE};
        REQUIRE(tutti_comm_grow_id(comm, &ticket->id) == TUTTI_OK);
        board->posted = number;
    }
    tutti_comm *grown = NULL;
    REQUIRE(tutti_comm_grow(comm, NULL, FULL_SIZE, &options, &grown) == TUTTI_IN_PROGRESS);
    int all_have_it = settle(grown, number);
    if (leads && all_have_it)
        board->microseconds_to_grow = (int)((rank_clock() - start) * 1e6);
    if (!all_have_it)
        tutti_comm_revoke(grown);
    const tutti_status status = tutti_all_reduce(comm, &all_have_it, &all_have_it, 1, TUTTI_INT32, TUTTI_MIN, NULL);
    const int count = agree(comm, lost);
    board->grows_ended = number;
    if (status != TUTTI_OK || count) {
        tutti_comm_destroy(grown);
        return shrink(comm, lost, count);
    }
    tutti_comm_destroy(all_have_it ? comm : grown);
    return all_have_it ? grown : comm;
}

/* A step of the job, which any set of ranks could take. True if there is to be another. */
static bool note_step(tutti_comm *comm, struct state *state, const unsigned sums[3])
{
    unsigned set = 0;
    REQUIRE((int)sums[0] == tutti_comm_size(comm));
    REQUIRE(state->epoch < MOST_EPOCHS);
    const bool is_the_only_set =
        atomic_compare_exchange_strong(&board->sets[state->epoch], &set, sums[1]) || set == sums[1];
    REQUIRE(is_the_only_set);
    board->step = ++state->step;
    if (sums[0] == FULL_SIZE) {
        board->processes[tutti_comm_rank(comm)] = getpid();
        board->full_step = state->step;
    }
    return !sums[2];
}

/* A set that has shrunk takes a step before it grows, so that one which should not be there shows. */
static void work(tutti_comm *comm)
{
    struct state state = {0}, latest;
    int lost[FULL_SIZE];
    for (bool is_new = true, goes_on = true; comm && goes_on;) {
        unsigned sums[3] = {1, (unsigned)getpid() * 0x9e3779b1U, (unsigned)board->ends};
        tutti_status status =
            is_new ? tutti_all_reduce(comm, &state, &latest, 2, TUTTI_INT32, TUTTI_MAX, NULL) : TUTTI_OK;
        if (is_new && status == TUTTI_OK)
            state = (struct state){latest.step, latest.epoch + 1};
        if (status == TUTTI_OK)
            status = tutti_all_reduce(comm, sums, sums, 3, TUTTI_UINT32, TUTTI_SUM, NULL);
        const tutti_comm *before = comm;
        if (status != TUTTI_OK)
            comm = shrink(comm, lost, agree(comm, lost));
        else if ((goes_on = note_step(comm, &state, sums)) && sums[0] < FULL_SIZE)
            comm = grow(comm);
        else
            rank_sleep(0.005);
        is_new = comm != before;
    }
    tutti_comm_destroy(comm);
}

/* Without an id, it makes the first one, as ticket 1. */
static pid_t start_rank(const tutti_id *id, int rank, int number, char host)
{
    fflush(NULL);
    const pid_t process = fork();
    assert_true(process >= 0);
    if (process)
        return process;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("NCCL_HOSTID", (char[]){host, 0}, 1);
    if (!id) {
        board->tickets[1] = (struct ticket){.first = 1, .end = FULL_SIZE};
        REQUIRE(tutti_id_create(&board->tickets[1].id) == TUTTI_OK);
        id = &board->tickets[1].id;
        board->posted = number;
    }
    const tutti_options options = options_for(true);
    tutti_comm *comm = NULL;
    REQUIRE(tutti_comm_create(id, rank, FULL_SIZE, &options, &comm) == TUTTI_IN_PROGRESS);
    if (settle(comm, number))
        work(comm);
    else
        tutti_comm_destroy(comm);
    _exit(0);
}

/* ---- The scheduler ---- */

struct scheduler {
    uint64_t seed;
    int served;     /* the number of the latest ticket */
    pid_t newcomer; /* the last for that */
    int round;
    double deadline; /* of the round */
};

/* False once no rank is left. */
static bool pause_and_reap(const struct scheduler *scheduler)
{
    rank_sleep(0.001);
    int status;
    const pid_t process = waitpid(-1, &status, WNOHANG);
    if (process > 0 ? status != 0 : rank_clock() > scheduler->deadline)
        fail_msg("TEST_SEED=%llu, round %d: %s", (unsigned long long)first_seed, scheduler->round,
                 process > 0 ? "a rank has failed" : "the job is stuck");
    return process >= 0;
}

static bool serve_ticket(struct scheduler *scheduler)
{
    const int number = board->posted;
    if (number == scheduler->served)
        return false;
    const struct ticket ticket = board->tickets[number % 2];
    for (int rank = ticket.first; rank < ticket.end; rank++)
        scheduler->newcomer = start_rank(&ticket.id, rank, number, (char)('a' + (rank + number) % 3));
    scheduler->served = number;
    return true;
}

/* Until every rank of a full job has ended a step that began after this call. */
static void await_full_job(struct scheduler *scheduler)
{
    for (int round = 0; round < 2; round++)
        for (const int step = board->step; board->full_step < step + 3; serve_ticket(scheduler))
            assert_true(pause_and_reap(scheduler));
}

static void kill_rank(pid_t process)
{
    assert_true(kill(process, SIGKILL) == 0 && waitpid(process, NULL, 0) == process);
}

/* Returns whether the second victim died before the members had settled the grow. */
static bool play_round(struct scheduler *scheduler, bool kills_twice)
{
    const int first = (int)draw(&scheduler->seed, FULL_SIZE), second = (int)draw(&scheduler->seed, FULL_SIZE);
    const double part = (double)draw(&scheduler->seed, 110) / 100;
    const pid_t member = board->processes[second];
    kill_rank(board->processes[first]);
    while (!serve_ticket(scheduler))
        assert_true(pause_and_reap(scheduler));
    bool interrupts = false;
    if (kills_twice) {
        rank_sleep(part * board->microseconds_to_grow / 1e6);
        interrupts = board->grows_ended != scheduler->served;
        kill_rank(first == second ? scheduler->newcomer : member);
        board->abandoned = first == second ? scheduler->served : 0;
    }
    await_full_job(scheduler);
    return interrupts;
}

static void a_job_replaces_its_ranks_whenever_they_die(void **state)
{
    (void)state;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(board != MAP_FAILED);
    struct scheduler scheduler = {.seed = first_seed, .deadline = rank_clock() + PATIENCE};
    int interrupted = 0;
    start_rank(NULL, 0, 1, 'a');
    await_full_job(&scheduler);
    for (; scheduler.round < (run_in_full ? 100 : 3); scheduler.round++) {
        scheduler.deadline = rank_clock() + PATIENCE;
        interrupted += play_round(&scheduler, scheduler.round % 4);
    }
    for (board->ends = true; pause_and_reap(&scheduler);)
        continue;
    printf("%d rounds, with %d deaths during a grow\n", scheduler.round, interrupted);
}

/* ---- Quorum ---- */

/* Ranks 0 and 1 take in three more, and then leave those: back for the parent, or for good. */
static void leave_the_newcomers(const void *goes_back)
{
    const tutti_options options = options_for(false);
    const int rank = rank_self();
    tutti_comm *parent = NULL, *grown = NULL;
    tutti_id id;
    play_hosts("abbca");
    CHECK(rank != 0 || tutti_id_create(&id) == TUTTI_OK);
    rank_broadcast(&id, sizeof id, 0);
    CHECK(rank > 1 || tutti_comm_create(&id, rank, 2, &options, &parent) == TUTTI_OK);
    CHECK(rank != 1 || tutti_comm_grow_id(parent, &id) == TUTTI_OK);
    rank_broadcast(&id, sizeof id, 1);
    CHECK_EQUAL(parent ? tutti_comm_grow(parent, NULL, 5, NULL, &grown)
                       : tutti_comm_create(&id, rank, 5, &options, &grown),
                TUTTI_OK);
    rank_barrier();
    int lost[5], count;
    if (parent && !goes_back) {
        tutti_comm_destroy(parent);
        parent = NULL;
    }
    if (rank < 2) {
        tutti_comm_destroy(grown);
        CHECK(!parent || (tutti_comm_agree_lost(parent, lost, &count) == TUTTI_OK && count == 0));
    } else {
        CHECK_EQUAL(tutti_barrier(grown, NULL), TUTTI_ERROR_PEER);
        CHECK_EQUAL(tutti_comm_agree_lost(grown, lost, &count), goes_back ? TUTTI_ERROR_PEER : TUTTI_OK);
        if (goes_back)
            CHECK_CONTAINS(tutti_last_error(), "no quorum");
        else
            CHECK_EQUAL(count, 2);
    }
    rank_barrier();
    tutti_comm_destroy(rank < 2 ? parent : grown);
}

static void newcomers_carry_on_only_if_the_members_cannot(void **state)
{
    (void)state;
    ranks_run(&(struct ranks){leave_the_newcomers, 5, "goes back", .seconds = PATIENCE});
    ranks_run(&(struct ranks){leave_the_newcomers, 5, NULL, .seconds = PATIENCE});
}

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(newcomers_carry_on_only_if_the_members_cannot),
        cmocka_unit_test(a_job_replaces_its_ranks_whenever_they_die),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
