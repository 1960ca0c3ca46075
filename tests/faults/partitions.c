/* test_partitions [--full] [PATTERN]: ranks all-reduce and recover from every failure, while one more process resets
 * their connections, pauses, cuts off and firewalls hosts, and kills ranks. Of any two sets of ranks that end an
 * all-reduce, one must contain the other. $TEST_SEED draws other schedules. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "faults/faults.h"
#include "faults/network.h"

#include <cmocka.h>

enum { MOST_RANKS = 6, MOST_EVENTS = 16, MOST_COMMS = 16, TIMEOUT = 3, LONG_TIMEOUT = 60, DEADLINE = 150 };

struct event {
    enum {
        END,
        RESET_ALL,    /* the connections of a rank */
        RESET_SOME,   /* likewise */
        RESET_DATA,   /* likewise, those that were made after init */
        KILL,         /* a rank */
        PAUSE,        /* a host */
        CUT,          /* a host */
        REJECT,       /* a host */
        HEAL,         /* every pause and cut */
        KILL_STOPPED, /* a rank, once it has been stopped for a while */
        SLEEP,        /* milliseconds */
        AWAIT_SET,    /* until these ranks end an all-reduce */
        END_SET,      /* these ranks finish, and exit */
    } kind;
    int value;
};

struct trial {
    const char *hosts;
    struct event events[MOST_EVENTS];
    bool skips_agreement; /* shrinks by tutti_comm_lost() */
    bool keeps_parents;   /* and turns to them if it cannot recover a child; it exits with no goodbye */
    bool hides_pauses;
    bool is_patient;
    bool last_set_waits; /* for the others to give up */
    unsigned last_set;   /* the smallest that must carry on, or 0 for any */
    uint64_t seed;
};

struct board {
    atomic_int processes[MOST_RANKS], orders[MOST_RANKS], resets;
    atomic_uint failed_to_start, ending, ended, first_data_connection;
    atomic_uint calls[1 << MOST_RANKS]; /* that each set has ended */
};

static unsigned all_of(const struct trial *trial)
{
    return (1U << strlen(trial->hosts)) - 1;
}

/* ---- The ranks ---- */

static int name;

static tutti_comm *comms[MOST_COMMS];

/* On the rank's own thread, until another has ended the work. */
static void obey(const struct trial *trial)
{
    struct board *board = rank_shared();
    for (uint64_t seed = trial->seed + (uint64_t)name; !(board->ended >> name & 1); rank_sleep(0.005)) {
        const int order = board->orders[name];
        network_enforce_cuts();
        if (order == KILL || order == KILL_STOPPED) {
            board->ended |= 1U << name;
            rank_die(order == KILL ? SIGKILL : SIGSTOP);
        }
        if (order == END)
            continue;
        board->resets += network_reset(&seed, order == RESET_SOME ? 30 : 100,
                                       order == RESET_DATA ? board->first_data_connection : 0);
        atomic_compare_exchange_strong(&board->orders[name], &(int){order}, END);
    }
}

/* NULL if this rank must give up. */
static tutti_comm *recover(const struct trial *trial, tutti_comm *comm)
{
    tutti_comm *child = NULL;
    for (int tries = 0, lost[MOST_RANKS], count = 0; tries < 3 && !child; tries++) {
        /* With no agreement, only time brings the ranks to the same list. */
        rank_sleep(trial->skips_agreement ? 0.7 : 0);
        if ((trial->skips_agreement ? tutti_comm_lost : tutti_comm_agree_lost)(comm, lost, &count) != TUTTI_OK)
            break;
        tutti_comm_shrink(comm, lost, count, NULL, &child);
    }
    return child;
}

static void *work(void *argument)
{
    const struct trial *trial = argument;
    struct board *board = rank_shared();
    for (int last = 0; last >= 0 && last < MOST_COMMS - 1; rank_sleep(0.02)) {
        unsigned sums[2] = {1U << name, board->ending >> name & 1};
        if (tutti_all_reduce(comms[last], sums, sums, 2, TUTTI_UINT32, TUTTI_SUM, NULL) == TUTTI_OK) {
            CHECK(sums[0] <= all_of(trial) && __builtin_popcount(sums[0]) == tutti_comm_size(comms[last]));
            board->calls[sums[0]]++;
            if (sums[1])
                break;
            continue;
        }
        tutti_comm *child = recover(trial, comms[last]);
        if (!child || !trial->keeps_parents) {
            tutti_comm_destroy(comms[last]);
            comms[last--] = NULL;
        }
        if (child)
            comms[++last] = child;
    }
    for (int i = 0; i < MOST_COMMS && !trial->keeps_parents; i++)
        tutti_comm_destroy(comms[i]);
    board->ended |= 1U << name;
    return NULL;
}

/* The director takes part in the barriers. On a busy machine the short timeout may pass in init. */
static tutti_comm *start(const struct trial *trial, bool is_director)
{
    struct board *board = rank_shared();
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.backend = TUTTI_BACKEND_CPU;
    options.timeout = trial->is_patient ? LONG_TIMEOUT : TIMEOUT;
    for (unsigned attempt = 1;; attempt++) {
        tutti_id id = {{0}};
        tutti_comm *comm = NULL;
        CHECK(name != 0 || tutti_id_create(&id) == TUTTI_OK);
        rank_broadcast(&id, sizeof id, 0);
        if (!is_director && tutti_comm_create(&id, name, rank_count() - 1, &options, &comm) != TUTTI_OK)
            board->failed_to_start = attempt;
        rank_barrier();
        board->first_data_connection = network_connections();
        rank_barrier();
        if (board->failed_to_start != attempt)
            return comm;
        tutti_comm_destroy(comm);
    }
}

/* ---- The director ---- */

static void signal_host(const struct trial *trial, int host, int signal)
{
    const struct board *board = rank_shared();
    for (int rank = 0; trial->hosts[rank]; rank++)
        if ((!host || trial->hosts[rank] == host) && !(board->ended >> rank & 1))
            kill(board->processes[rank], signal);
}

static void await_set(unsigned set)
{
    const struct board *board = rank_shared();
    rank_case("waiting for the set %#x to carry on", set);
    for (const unsigned before = board->calls[set]; board->calls[set] < before + 2 * (unsigned)__builtin_popcount(set);
         rank_sleep(0.01))
        CHECK(!(board->ended & set));
}

static void end_set(unsigned set)
{
    struct board *board = rank_shared();
    rank_case("waiting for the set %#x to end", set);
    board->ending |= set;
    for (int rank = 0; rank < MOST_RANKS; rank++)
        while (set >> rank & 1 && kill(board->processes[rank], 0) == 0)
            rank_sleep(0.01);
}

static void act(const struct trial *trial, struct event event)
{
    struct board *board = rank_shared();
    if (event.kind <= KILL) {
        if (board->orders[event.value] != KILL)
            board->orders[event.value] = event.kind;
    } else if (event.kind == PAUSE) {
        signal_host(trial, event.value, SIGSTOP);
    } else if (event.kind == CUT) {
        network_cut((char)event.value);
    } else if (event.kind == REJECT) {
        network_reject((char)event.value);
    } else if (event.kind == HEAL) {
        network_heal();
        signal_host(trial, 0, SIGCONT);
    } else if (event.kind == KILL_STOPPED) {
        for (board->orders[event.value] = KILL_STOPPED; !(board->ended >> event.value & 1);)
            rank_sleep(0.01);
        rank_sleep(0.5);
        kill(board->processes[event.value], SIGKILL);
    } else if (event.kind == SLEEP) {
        rank_sleep(event.value / 1000.0);
    } else {
        (event.kind == AWAIT_SET ? await_set : end_set)((unsigned)event.value);
    }
}

static void direct(const struct trial *trial)
{
    await_set(all_of(trial));
    for (const struct event *event = trial->events; event->kind != END; event++)
        act(trial, *event);
    act(trial, (struct event){.kind = HEAL});
    if (trial->last_set_waits)
        end_set(all_of(trial) & ~trial->last_set);
    end_set(all_of(trial));
}

static void play(const void *argument)
{
    const struct trial *trial = argument;
    struct board *board = rank_shared();
    name = rank_self();
    if (!trial->hosts[name]) {
        start(trial, true);
        direct(trial);
        return;
    }
    network_enter(trial->hosts[name], trial->hides_pauses);
    board->processes[name] = getpid();
    comms[0] = start(trial, false);
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, work, (void *)trial), 0);
    obey(trial);
    pthread_join(thread, NULL);
    rank_die(0);
}

/* ---- The trials ---- */

/* Returns the smallest set that carried on. */
static unsigned run(const struct trial *trial)
{
    network_start();
    ranks_run(&(struct ranks){play, (int)strlen(trial->hosts) + 1, trial, .seconds = DEADLINE});
    const struct board *board = rank_shared();
    unsigned smallest = all_of(trial);
    for (unsigned set = smallest; set; set--) {
        if (board->calls[set] && set & ~smallest)
            fail_msg("the sets %#x and %#x both carried on", smallest, set);
        smallest = board->calls[set] ? set : smallest;
    }
    if (trial->last_set)
        assert_int_equal(smallest, trial->last_set);
    return smallest;
}

static void resets_lose_no_rank(void **state)
{
    (void)state;
    for (int kind = RESET_ALL; kind <= RESET_DATA; kind += RESET_DATA - RESET_ALL) {
        run(&(struct trial){"aabb", {{kind, 0}, {kind, 1}, {SLEEP, 300}, {AWAIT_SET, 0xf}}, .last_set = 0xf});
        assert_true(((struct board *)rank_shared())->resets > 0);
    }
}

static void kills_leave_a_minority_free_to_carry_on(void **state)
{
    (void)state;
    run(&(struct trial){
        "aabc", {{KILL, 0}, {KILL, 1}, {KILL, 2}, {AWAIT_SET, 0x8}}, .is_patient = true, .last_set = 0x8});
}

/* Rank 0 is stopped as it is killed, so its links have unread data and end in resets. */
static void kills_are_proved_for_a_host_that_had_stopped_reading(void **state)
{
    (void)state;
    run(&(struct trial){"ab", {{KILL_STOPPED, 0}, {AWAIT_SET, 0x2}}, .is_patient = true, .last_set = 0x2});
}

static void firewalls_leave_one_side_to_carry_on(void **state)
{
    (void)state;
    run(&(struct trial){
        "aabb", {{REJECT, 'b'}, {AWAIT_SET, 0x3}, {END_SET, 0xc}}, .is_patient = true, .last_set = 0x3});
    run(&(struct trial){"abc", {{REJECT, 'a'}, {AWAIT_SET, 0x6}, {END_SET, 0x1}}, .is_patient = true, .last_set = 0x6});
}

static void a_paused_host_wakes_after_the_others_have_exited(void **state)
{
    (void)state;
    run(&(struct trial){"aabb", {{PAUSE, 'b'}, {CUT, 'b'}, {AWAIT_SET, 0x3}, {END_SET, 0x3}}, .last_set = 0x3});
}

/* With the cut, it learns only that their ports are closed; without it, that they have exited. */
static void frozen_clocks_do_not_let_a_paused_host_carry_on(void **state)
{
    (void)state;
    run(&(struct trial){
        "aabb", {{PAUSE, 'b'}, {CUT, 'b'}, {AWAIT_SET, 0x3}, {END_SET, 0x3}}, .hides_pauses = true, .last_set = 0x3});
    run(&(struct trial){"abc",
                        {{PAUSE, 'a'}, {AWAIT_SET, 0x6}, {END_SET, 0x6}},
                        .keeps_parents = true,
                        .hides_pauses = true,
                        .last_set = 0x6});
}

static void a_paused_host_misses_the_pause_and_the_end_of_the_parent(void **state)
{
    (void)state;
    run(&(struct trial){"aabb",
                        {{PAUSE, 'b'}, {CUT, 'b'}, {AWAIT_SET, 0x3}},
                        .hides_pauses = true,
                        .last_set_waits = true,
                        .last_set = 0x3});
}

static void a_paused_rank_cannot_shrink_by_its_own_list(void **state)
{
    (void)state;
    run(&(struct trial){
        "abb", {{PAUSE, 'a'}, {AWAIT_SET, 0x6}, {END_SET, 0x6}}, .skips_agreement = true, .last_set = 0x6});
}

static void a_rank_that_is_lost_to_a_child_cannot_go_back_to_the_parent(void **state)
{
    (void)state;
    run(&(struct trial){"abcd",
                        {{KILL, 3}, {AWAIT_SET, 0x7}, {PAUSE, 'a'}, {AWAIT_SET, 0x6}, {END_SET, 0x6}},
                        .keeps_parents = true,
                        .hides_pauses = true,
                        .last_set = 0x6});
}

static struct trial draw_trial(uint64_t seed)
{
    static const char *const layouts[] = {"ab", "aabb", "abc", "abbcc", "abab", "aabbcc", "abcde"};
    static const int naps[] = {0, 30, 300, 1600, 3100, 5000, 8000};
    struct trial trial = {layouts[draw(&seed, sizeof layouts / sizeof *layouts)], .seed = seed};
    trial.skips_agreement = draw(&seed, 4) == 0;
    trial.keeps_parents = draw(&seed, 4) == 0;
    trial.hides_pauses = draw(&seed, 2);
    for (struct event *event = trial.events, *end = event + 2 * (2 + draw(&seed, 4)); event < end; event += 2) {
        const int rank = (int)draw(&seed, strlen(trial.hosts));
        event->kind = RESET_ALL + draw(&seed, HEAL);
        event->value = event->kind <= KILL ? rank : trial.hosts[rank];
        event[1] = (struct event){SLEEP, naps[draw(&seed, event->kind >= PAUSE ? 7 : 3)]};
    }
    return trial;
}

static void one_set_carries_on_in_any_schedule(void **state)
{
    (void)state;
    for (uint64_t seed = first_seed; seed < first_seed + (run_in_full ? 100 : 2); seed++) {
        const struct trial trial = draw_trial(seed);
        printf("TEST_SEED=%llu, hosts %s\n", (unsigned long long)seed, trial.hosts);
        printf("  the last set was %#x\n", run(&trial));
    }
}

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(resets_lose_no_rank),
        cmocka_unit_test(kills_leave_a_minority_free_to_carry_on),
        cmocka_unit_test(kills_are_proved_for_a_host_that_had_stopped_reading),
        cmocka_unit_test(firewalls_leave_one_side_to_carry_on),
        cmocka_unit_test(frozen_clocks_do_not_let_a_paused_host_carry_on),
        cmocka_unit_test(a_paused_host_wakes_after_the_others_have_exited),
        cmocka_unit_test(a_paused_host_misses_the_pause_and_the_end_of_the_parent),
        cmocka_unit_test(a_paused_rank_cannot_shrink_by_its_own_list),
        cmocka_unit_test(a_rank_that_is_lost_to_a_child_cannot_go_back_to_the_parent),
        cmocka_unit_test(one_set_carries_on_in_any_schedule),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
