/* TUTTI_CPU_STREAM. A rank that is alone in a call would never leave it, so these hang unless calls are enqueued. */
#include <string.h>

#include "collectives/call.h"

static uint64_t enqueue(struct team *team, const struct call *calls, int count)
{
    uint64_t mark;
    for (int i = 0; i < count; i++)
        CHECK_OK(call_try(team, &calls[i], TUTTI_CPU_STREAM));
    CHECK_OK(tutti_comm_mark(team->comm, &mark));
    return mark;
}

static void enqueued_calls_run_in_order_while_the_caller_goes_on(struct team *team)
{
    struct call calls[] = {call_all_reduce(3),
                           {TUTTI_ALL_TO_ALL_V, TUTTI_FLOAT16, .count = 3001},
                           {TUTTI_REDUCE_SCATTER, TUTTI_INT32, SCALED_NOW, .count = 501},
                           call_all_reduce(100003),
                           call_send((team->rank + 1) % team->size, 70001, 1),
                           call_recv((team->rank + team->size - 1) % team->size, 70001, 1)};
    calls_prepare(team, calls, LENGTH(calls));
    uint64_t first = 0;
    for (int turn = 0; turn < team->size; turn++) {
        if (turn == team->rank) {
            first = enqueue(team, calls, 1);
            enqueue(team, calls + 1, 2);
            CHECK_OK(tutti_group_start());
            enqueue(team, calls + 3, 3);
            CHECK_OK(tutti_group_end());
            CHECK(turn == team->size - 1 || tutti_comm_await(team->comm, first, turn * 0.01) == TUTTI_IN_PROGRESS);
        }
        rank_barrier();
    }
    while (tutti_comm_await(team->comm, first, 0) == TUTTI_IN_PROGRESS)
        rank_sleep(0.001);
    call_verify(team, &calls[0]);
    /* A call that blocks comes after those that were enqueued. */
    CHECK_OK(team->rank ? tutti_barrier(team->comm, NULL) : tutti_barrier(team->comm, TUTTI_CPU_STREAM));
    if (team->rank == 0)
        CHECK_OK(tutti_comm_synchronize(team->comm));
    calls_verify(team, calls, LENGTH(calls));
    CHECK(tutti_comm_await(team->comm, first + 100, 0) == TUTTI_ERROR_ARGUMENT);
    CHECK(tutti_send(team->comm, NULL, 0, TUTTI_INT8, team->rank, TUTTI_CPU_STREAM) == TUTTI_ERROR_USAGE);
    check_usable(team);
}

static void a_failure_belongs_to_the_marks_from_its_call_on(struct team *team)
{
    struct call calls[] = {call_all_reduce(5), call_all_reduce(100003), call_all_reduce(7)};
    calls_prepare(team, calls, LENGTH(calls));
    const uint64_t good = enqueue(team, calls, 1);
    CHECK_OK(tutti_comm_await(team->comm, good, -1));
    rank_barrier();
    if (team->rank == 0) {
        const uint64_t bad = enqueue(team, calls + 1, 2);
        CHECK_OK(tutti_comm_revoke(team->comm));
        CHECK(tutti_comm_await(team->comm, bad, -1) == TUTTI_ERROR_ABORTED);
        CHECK_OK(tutti_comm_await(team->comm, good, -1));
        call_verify_poisoned(team, &calls[1]);
        call_verify_poisoned(team, &calls[2]);
    }
    call_verify(team, &calls[0]);
    rank_barrier();
}

static void destroying_waits_for_what_was_enqueued(struct team *team)
{
    struct call call = call_all_reduce(100003);
    call_prepare(team, &call);
    if (team->rank == 1)
        rank_sleep(0.02);
    enqueue(team, &call, 1);
    CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    call_verify(team, &call);
}

static void suspending_waits_for_calls_and_refuses_more(struct team *team)
{
    struct call calls[] = {call_all_reduce(100003), call_all_reduce(5)};
    calls_prepare(team, calls, LENGTH(calls));
    enqueue(team, calls, 1);
    CHECK_OK(tutti_comm_suspend(team->comm));
    call_verify(team, &calls[0]);
    CHECK_FAILS(call_try(team, &calls[1], TUTTI_CPU_STREAM), TUTTI_ERROR_USAGE, "suspended");
    CHECK_OK(tutti_comm_resume(team->comm));
    CHECK_OK(tutti_comm_await(team->comm, enqueue(team, calls + 1, 1), -1));
    call_verify(team, &calls[1]);
}

/* Rank 0's call runs once its options are gone. With another algorithm it would not match its peer's. */
static void a_call_keeps_the_options_that_it_was_made_with(struct team *team)
{
    struct call call = call_all_reduce(5);
    call.op = TUTTI_MAX;
    call_prepare(team, &call);
    tutti_call_options options = TUTTI_CALL_OPTIONS_INIT;
    options.algorithms = "ring";
    CHECK_OK(tutti_comm_set_call_options(team->comm, &options));
    if (team->rank == 0) {
        CHECK_OK(tutti_recv(team->comm, NULL, 0, TUTTI_INT8, 1, TUTTI_CPU_STREAM));
        enqueue(team, &call, 1);
        CHECK_OK(tutti_comm_set_call_options(team->comm, NULL));
    }
    rank_barrier();
    if (team->rank == 1) {
        CHECK_OK(tutti_send(team->comm, NULL, 0, TUTTI_INT8, 0, NULL));
        call_issue(team, &call);
    }
    CHECK_OK(tutti_comm_synchronize(team->comm));
    call_verify(team, &call);
}

enum { WINDOW_BYTES = 4 << 10 };

static tutti_window *open_window(struct team *team, char **memory)
{
    tutti_window *window;
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_CPU, TUTTI_CURRENT_DEVICE, WINDOW_BYTES, (void **)memory));
    memset(*memory, team->rank, WINDOW_BYTES);
    CHECK_OK(tutti_window_register(team->comm, *memory, WINDOW_BYTES, &window));
    CHECK(window);
    return window;
}

/* Rank 1 puts back what it was given, and deregisters while its put still waits in the stream. */
static void one_sided_calls_are_enqueued_too(struct team *team)
{
    char *first, *second, expected[WINDOW_BYTES];
    tutti_window *inbox = open_window(team, &first), *outbox = open_window(team, &second);
    memset(expected, 7, sizeof expected);
    if (team->rank == 1) {
        CHECK_OK(tutti_wait(team->comm, 0, 1, TUTTI_CPU_STREAM));
        CHECK_OK(tutti_put(team->comm, first, WINDOW_BYTES, 0, outbox, 0, TUTTI_CPU_STREAM));
        CHECK_OK(tutti_window_deregister(team->comm, outbox));
    }
    rank_barrier();
    if (team->rank == 0) {
        CHECK_OK(tutti_group_start());
        CHECK_OK(tutti_wait(team->comm, 1, 1, TUTTI_CPU_STREAM));
        CHECK_OK(tutti_put(team->comm, expected, WINDOW_BYTES, 1, inbox, 0, TUTTI_CPU_STREAM));
        CHECK_OK(tutti_group_end());
    }
    CHECK_OK(tutti_comm_synchronize(team->comm));
    CHECK(memcmp(team->rank ? first : second, expected, WINDOW_BYTES) == 0);

    rank_barrier();
    uint64_t mark;
    if (team->rank == 0) {
        CHECK_OK(tutti_wait(team->comm, 1, 1, TUTTI_CPU_STREAM));
        CHECK_OK(tutti_comm_mark(team->comm, &mark));
        CHECK_OK(tutti_comm_revoke(team->comm));
        CHECK(tutti_comm_await(team->comm, mark, -1) == TUTTI_ERROR_ABORTED);
    }
    rank_barrier();
    CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    CHECK_OK(tutti_free(first));
    CHECK_OK(tutti_free(second));
}

/* For as long as a proof takes, each rank waits on another communicator for a call that its peer has not begun. One of
 * those is enqueued behind a wait for a signal. The surveys meet a suspended communicator too. */
static void waits_in_a_circle_that_the_caller_ends_are_no_deadlock(struct team *team)
{
    char *memory;
    tutti_comm *other, *suspended;
    open_window(team, &memory);
    CHECK_OK(tutti_comm_split(team->comm, 0, team->rank, &team->options, &other));
    CHECK_OK(tutti_comm_split(team->comm, 0, team->rank, &team->options, &suspended));
    CHECK_OK(tutti_comm_suspend(suspended));
    if (team->rank == 1)
        CHECK_OK(tutti_wait(team->comm, 2, 1, TUTTI_CPU_STREAM));
    if (team->rank != 2)
        CHECK_OK(tutti_barrier(team->comm, TUTTI_CPU_STREAM));
    if (team->rank == 0)
        rank_sleep(1.4);
    CHECK_OK(tutti_barrier(other, NULL));
    if (team->rank == 2) {
        CHECK_OK(tutti_signal(team->comm, 1, TUTTI_CPU_STREAM));
        CHECK_OK(tutti_barrier(team->comm, TUTTI_CPU_STREAM));
    }
    CHECK_OK(tutti_comm_synchronize(team->comm));
    CHECK_OK(tutti_comm_destroy(suspended));
    CHECK_OK(tutti_comm_destroy(other));
    CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    CHECK_OK(tutti_free(memory));
}

#define CPU_TEST(function) TEST(function), .only = TUTTI_BACKEND_CPU, .memory = 16 * MIB

const struct test cpu_stream_tests[] = {
    {CPU_TEST(enqueued_calls_run_in_order_while_the_caller_goes_on), .ranks = {3}, .hosts = "abb"},
    {CPU_TEST(a_failure_belongs_to_the_marks_from_its_call_on), .ranks = {2}},
    {CPU_TEST(destroying_waits_for_what_was_enqueued), .ranks = {2}},
    {CPU_TEST(suspending_waits_for_calls_and_refuses_more), .ranks = {2}},
    {CPU_TEST(a_call_keeps_the_options_that_it_was_made_with), .ranks = {2}},
    {CPU_TEST(one_sided_calls_are_enqueued_too), .ranks = {2}, .hosts = "ab"},
    {CPU_TEST(waits_in_a_circle_that_the_caller_ends_are_no_deadlock), .ranks = {3}},
    {0},
};
