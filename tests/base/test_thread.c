#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "capture.h"

#include "base/clock.h"
#include "base/thread.h"

static void *read_mask(void *mask)
{
    pthread_sigmask(SIG_SETMASK, NULL, mask);
    return NULL;
}

static void a_thread_blocks_signals_and_its_starter_does_not(void)
{
    sigset_t theirs;
    sigset_t mine;
    sigemptyset(&mine);
    pthread_sigmask(SIG_SETMASK, &mine, NULL);
    pthread_t thread;
    CHECK_EQUAL(thread_start(&thread, "a-name-of-more-than-15-bytes", read_mask, &theirs), TUTTI_OK);
    pthread_join(thread, NULL);
    read_mask(&mine);
    const int signals[] = {SIGINT, SIGTERM, SIGCHLD, SIGALRM, SIGPIPE, SIGUSR1};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        CHECK(sigismember(&theirs, signals[i]) && !sigismember(&mine, signals[i]));
}

static bool told_of_fork;

static void note_fork(void)
{
    told_of_fork = true;
}

static struct global_lock lock = GLOBAL_LOCK_INIT(note_fork);
static atomic_bool held;

static void *hold_lock(void *unused)
{
    global_lock_take(&lock);
    held = true;
    clock_sleep(100 * MILLISECOND);
    global_lock_drop(&lock);
    return unused;
}

static void a_child_never_finds_a_global_lock_held(void)
{
    pthread_t thread;
    CHECK_EQUAL(thread_start(&thread, "holder", hold_lock, NULL), TUTTI_OK);
    pthread_detach(thread);
    while (!held)
        clock_sleep(MILLISECOND);
    pid_t child = fork();
    if (child == 0)
        _exit(pthread_mutex_trylock(&lock.mutex) == 0 && told_of_fork ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    CHECK_EQUAL(status, 0);
    CHECK(!told_of_fork);
}

static struct global_lock slow_lock = GLOBAL_LOCK_RESET_ON_FORK(note_fork);

/* The holder is the thread that forks, so a fork that waited for the lock would never end. */
static void a_fork_does_not_wait_for_a_lock_that_it_resets(void)
{
    global_lock_take(&slow_lock);
    pid_t child = fork();
    if (child == 0)
        _exit(pthread_mutex_trylock(&slow_lock.mutex) == 0 && told_of_fork ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    CHECK_EQUAL(status, 0);
    CHECK_EQUAL(pthread_mutex_trylock(&slow_lock.mutex), EBUSY);
    global_lock_drop(&slow_lock);
}

static void ignore(int signal)
{
    (void)signal;
}

static void a_signal_does_not_shorten_a_sleep(void)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    CHECK_EQUAL(pthread_sigmask(SIG_UNBLOCK, &alarm, NULL), 0);
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGALRM};
    event._sigev_un._tid = (pid_t)syscall(SYS_gettid);
    CHECK_EQUAL(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
    struct timespec period = clock_timespec(2 * MILLISECOND);
    timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL);
    double start = rank_clock();
    clock_sleep(50 * MILLISECOND);
    CHECK(rank_clock() - start >= 0.05);
    timer_delete(timer);
}

static void a_deadline_saturates(void)
{
    atomic_bool abort = false;
    struct deadline never = deadline_after(UINT64_MAX, &abort);
    CHECK(!deadline_passed(never) && !deadline_aborted(never) && deadline_slice(never) <= 50 * MILLISECOND);
    abort = true;
    CHECK(deadline_aborted(never));
    struct deadline now = deadline_after(0, NULL);
    CHECK(deadline_passed(now) && !deadline_aborted(now) && deadline_slice(now) == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(a_thread_blocks_signals_and_its_starter_does_not),
        ISOLATED_TEST(a_child_never_finds_a_global_lock_held),
        ISOLATED_TEST(a_fork_does_not_wait_for_a_lock_that_it_resets),
        ISOLATED_TEST(a_signal_does_not_shorten_a_sleep),
        ISOLATED_TEST(a_deadline_saturates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
