/* What counts against the timeout, and what does not. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "collectives/call.h"

static void signal_after(int number, double seconds)
{
    timer_t timer;
    const struct itimerspec when = {.it_value = {(time_t)seconds, (long)(seconds * 1e9) % 1000000000}};
    CHECK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number},
                       &timer) == 0);
    CHECK(timer_settime(timer, 0, &when, NULL) == 0);
}

/* Rank 0 is in its call, and on a GPU its kernel runs on. */
static void a_job_that_is_suspended_as_a_whole_goes_on(struct team *team)
{
    team->options.timeout = 2;
    team_reconnect(team);
    struct call call = call_all_reduce(1000);
    call_prepare(team, &call);
    stream_wait(team->stream);
    rank_barrier();
    signal_after(SIGCONT, 3);
    if (team->rank == 0)
        signal_after(SIGSTOP, 0.2);
    else
        raise(SIGSTOP);
    if (team->rank == 1)
        rank_sleep(0.3);
    CHECK_OK(team_outcome(team, call_try(team, &call, team->stream)));
    call_verify(team, &call);
}

static void a_peer_that_is_only_late_can_be_awaited(struct team *team)
{
    unsetenv("TUTTI_TIMEOUT");
    team_reconnect(team);
    team->options.timeout = team->rank == 0 ? 1 : team->options.timeout;
    team->options.flags = TUTTI_AWAIT_LATE_PEERS;
    team_reconnect(team);
    struct call call = call_all_reduce(1000);
    call_prepare(team, &call);
    if (team->rank == 1)
        rank_sleep(2.5);
    CHECK_OK(team_outcome(team, call_try(team, &call, team->stream)));
    call_verify(team, &call);
    if (team->rank == 0) {
        CHECK_CONTAINS(tutti_last_warning(), "s for rank 1 in all_reduce");
        CHECK(strtod(strstr(tutti_last_warning(), "waited over ") + strlen("waited over "), NULL) >= 2);
    }

    pid_t late = getpid();
    rank_broadcast(&late, sizeof late, 1);
    if (team->rank == 1) {
        raise(SIGSTOP);
        return;
    }
    const tutti_status status = team_outcome(team, call_try(team, &call, team->stream));
    kill(late, SIGCONT);
    CHECK_FAILS(status, TUTTI_ERROR_TIMEOUT, "rank 1 is stopped");
}

const struct test timeouts_tests[] = {
    {TEST(a_job_that_is_suspended_as_a_whole_goes_on), .ranks = {2}, .hosts = "ab", .no_comm = true, .fresh = true},
    {TEST(a_peer_that_is_only_late_can_be_awaited), .ranks = {2}, .hosts = "ab", .no_comm = true, .fresh = true},
    {0},
};
