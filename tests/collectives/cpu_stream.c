/* TUTTI_CPU_STREAM. A rank that is alone in a call would never leave it, so these hang unless calls are enqueued. */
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

#define CPU_TEST(function) TEST(function), .only = TUTTI_BACKEND_CPU, .memory = 16 * MIB

const struct test cpu_stream_tests[] = {
    {CPU_TEST(enqueued_calls_run_in_order_while_the_caller_goes_on), .ranks = {3}, .hosts = "abb"},
    {CPU_TEST(a_failure_belongs_to_the_marks_from_its_call_on), .ranks = {2}},
    {CPU_TEST(destroying_waits_for_what_was_enqueued), .ranks = {2}},
    {0},
};
