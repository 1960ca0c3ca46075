#include "support/ranks.h"

#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <cmocka.h>

enum { DEFAULT_SECONDS = 180, ERRORS_SHOWN = 12, RANKS_SHOWN = 9, LINE_BYTES = 1024 };

/* What the parent shares with its workers. Atomics are sequentially consistent; the semaphores order the rest. */
struct shared_state {
    struct ranks run; /* no body: exit */
    sem_t start[RANKS_MAX];
    sem_t wakeup;
    pthread_barrier_t barrier;
    atomic_int busy_workers;
    atomic_bool stopping;
    atomic_int error_count;
    char errors[ERRORS_SHOWN][2 * LINE_BYTES];
    struct {
        atomic_bool finished;
        atomic_bool dying;
        char doing[LINE_BYTES / 2];
    } rank[RANKS_MAX];
    _Alignas(64) char message[RANKS_SHARED_BYTES];
};

struct pool {
    struct shared_state *state;
    pid_t workers[RANKS_MAX]; /* 0 for none */
};

static struct pool kept, fresh;
static void *shared;
static char report[(ERRORS_SHOWN * 2 + RANKS_SHOWN + 8) * LINE_BYTES];

/* cmocka's handlers would jump back into the test runner, so workers get the earlier ones back. */
static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS};
static struct sigaction crash_actions[sizeof crash_signals / sizeof *crash_signals];

static struct shared_state *state; /* in a worker */
static sem_t rank_ended;
static _Thread_local int self;

/* A kept worker exits long after the test that raced. */
__attribute__((visibility("default"))) const char *__tsan_default_options(void);
const char *__tsan_default_options(void)
{
    return "halt_on_error=1 atexit_sleep_ms=0";
}

static void *map_shared(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    return memory;
}

__attribute__((constructor)) static void prepare(void)
{
    for (size_t i = 0; i < sizeof crash_signals / sizeof *crash_signals; i++)
        sigaction(crash_signals[i], NULL, &crash_actions[i]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    shared = map_shared(RANKS_SHARED_BYTES);
}

static bool wait_briefly(sem_t *semaphore)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += 50000000;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    return sem_timedwait(semaphore, &until) == 0;
}

/* ---- In a rank ---- */

int rank_self(void)
{
    return self;
}

int rank_count(void)
{
    return state->run.count;
}

void *rank_shared(void)
{
    return shared;
}

double rank_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void rank_sleep(double seconds)
{
    usleep((useconds_t)(seconds * 1e6));
}

void rank_barrier(void)
{
    pthread_barrier_wait(&state->barrier);
}

void rank_broadcast(void *data, size_t bytes, int root)
{
    CHECK(bytes <= sizeof state->message);
    if (self == root)
        memcpy(state->message, data, bytes);
    rank_barrier();
    if (self != root)
        memcpy(data, state->message, bytes);
    rank_barrier();
}

void rank_case(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(state->rank[self].doing, sizeof state->rank[self].doing, format, arguments);
    va_end(arguments);
}

static void note_error(const char *format, va_list arguments)
{
    int slot = atomic_fetch_add(&state->error_count, 1);
    if (slot >= ERRORS_SHOWN)
        return;
    char text[LINE_BYTES], doing[sizeof state->rank[0].doing];
    vsnprintf(text, sizeof text, format, arguments);
    memcpy(doing, state->rank[self].doing, sizeof doing);
    snprintf(state->errors[slot], sizeof state->errors[slot], "rank %d of %d: %s%s%s", self, rank_count(), text,
             doing[0] ? "\n    in: " : "", doing);
}

void rank_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    note_error(format, arguments);
    va_end(arguments);
}

void rank_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    note_error(format, arguments);
    va_end(arguments);
    atomic_store(&state->stopping, true);
    sem_post(&state->wakeup);
    for (;;)
        pause();
}

void rank_die(int signal)
{
    atomic_store(&state->rank[self].dying, true);
    if (signal)
        raise(signal);
    _exit(0);
}

void check_equal(const char *file, int line, const char *what, long long got, long long expected)
{
    if (got != expected)
        rank_fail("%s:%d: %s is %lld, not %lld", file, line, what, got, expected);
}

void check_contains(const char *file, int line, const char *text, const char *part)
{
    if (!text || !strstr(text, part))
        rank_error("%s:%d: \"%s\" is missing from \"%s\"", file, line, part, text ? text : "(null)");
}

/* ---- In a worker ---- */

static void *play_rank(void *rank)
{
    self = *(const int *)rank;
    state->run.body(state->run.argument);
    atomic_store(&state->rank[self].finished, true);
    sem_post(&rank_ended);
    return NULL;
}

static void play_ranks(int worker)
{
    int first = worker * state->run.per_process, count = 0, ranks[RANKS_MAX];
    pthread_t threads[RANKS_MAX];
    for (; count < state->run.per_process && first + count < state->run.count; count++) {
        ranks[count] = first + count;
        CHECK_EQUAL(pthread_create(&threads[count], NULL, play_rank, &ranks[count]), 0);
    }
    for (int ended = 0; ended < count;) {
        ended += wait_briefly(&rank_ended);
        if (atomic_load(&state->stopping)) {
            if (state->run.stop)
                state->run.stop();
            for (;;)
                pause();
        }
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

static _Noreturn void work(struct shared_state *pool_state, int worker)
{
    state = pool_state;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t i = 0; i < sizeof crash_signals / sizeof *crash_signals; i++)
        sigaction(crash_signals[i], &crash_actions[i], NULL);
    /* Streams that share a hardware queue wait for each other, and ranks must not. */
    if (state->run.per_process > 1)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    sem_init(&rank_ended, 0, 0);
    for (;;) {
        if (sem_wait(&state->start[worker]))
            continue;
        if (!state->run.body)
            exit(0);
        play_ranks(worker);
        atomic_fetch_sub(&state->busy_workers, 1);
        sem_post(&state->wakeup);
    }
}

/* ---- In the parent ---- */

PRINTF_LIKE static void report_add(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t used = strlen(report);
    vsnprintf(report + used, sizeof report - used, format, arguments);
    va_end(arguments);
}

static void report_end(int rank, int status)
{
    if (WIFSIGNALED(status))
        report_add("the process of rank %d ended by a signal: %s\n", rank, strsignal(WTERMSIG(status)));
    else
        report_add("the process of rank %d exited with status %d\n", rank, WEXITSTATUS(status));
}

static void report_errors(const struct shared_state *b)
{
    int count = atomic_load(&b->error_count);
    for (int i = 0; i < count && i < ERRORS_SHOWN; i++)
        report_add("%s\n", b->errors[i]);
    if (count > ERRORS_SHOWN)
        report_add("and %d more errors\n", count - ERRORS_SHOWN);
}

static void report_unfinished(const struct shared_state *b)
{
    for (int rank = 0, shown = 0; rank < b->run.count && shown < RANKS_SHOWN; rank++) {
        if (!atomic_load(&b->rank[rank].finished) && !atomic_load(&b->rank[rank].dying)) {
            report_add("rank %d had not finished: %s\n", rank, b->rank[rank].doing);
            shown++;
        }
    }
}

static void pool_start(struct pool *pool, const struct ranks *ranks)
{
    if (!pool->state) {
        pool->state = map_shared(sizeof *pool->state);
        sem_init(&pool->state->wakeup, 1, 0);
        for (int i = 0; i < RANKS_MAX; i++)
            sem_init(&pool->state->start[i], 1, 0);
    }
    struct shared_state *b = pool->state;
    b->run = *ranks;
    b->run.per_process = ranks->per_process ? ranks->per_process : 1;
    int workers = (b->run.count + b->run.per_process - 1) / b->run.per_process;
    atomic_store(&b->busy_workers, workers);
    atomic_store(&b->error_count, 0);
    memset(b->rank, 0, sizeof b->rank);
    memset(shared, 0, RANKS_SHARED_BYTES);

    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&b->barrier, &attributes, (unsigned)ranks->count);
    pthread_barrierattr_destroy(&attributes);

    fflush(NULL);
    for (int i = 0; i < workers; i++) {
        if (!pool->workers[i] && (pool->workers[i] = fork()) == 0)
            work(b, i);
        if (pool->workers[i] < 0)
            abort();
        sem_post(&b->start[i]);
    }
}

/* False if a worker ended that was not meant to. */
static bool pool_reap(struct pool *pool)
{
    bool fine = true;
    for (int i = 0, status; i < RANKS_MAX; i++) {
        if (!pool->workers[i] || waitpid(pool->workers[i], &status, WNOHANG) <= 0)
            continue;
        pool->workers[i] = 0;
        int first = i * pool->state->run.per_process;
        bool meant = false;
        for (int rank = first; rank < first + pool->state->run.per_process && rank < RANKS_MAX; rank++)
            meant |= atomic_load(&pool->state->rank[rank].dying);
        if (meant)
            atomic_fetch_sub(&pool->state->busy_workers, 1);
        else
            report_end(first, status);
        fine &= meant;
    }
    return fine;
}

/* True if every rank came to its end. */
static bool pool_watch(struct pool *pool)
{
    int seconds = pool->state->run.seconds ? pool->state->run.seconds : DEFAULT_SECONDS;
    double deadline = rank_clock() + seconds;
    while (atomic_load(&pool->state->busy_workers) > 0) {
        wait_briefly(&pool->state->wakeup);
        if (!pool_reap(pool) || atomic_load(&pool->state->stopping))
            return false;
        if (rank_clock() > deadline) {
            report_add("the deadline of %d s passed\n", seconds);
            return false;
        }
    }
    return true;
}

static void pool_dismiss(struct pool *pool, bool by_force)
{
    struct ranks *run = &pool->state->run;
    if (!by_force)
        run->body = NULL;
    for (int i = 0; i < RANKS_MAX; i++) {
        if (pool->workers[i] && by_force)
            kill(pool->workers[i], SIGKILL);
        else if (pool->workers[i])
            sem_post(&pool->state->start[i]);
    }
    double deadline = rank_clock() + DEFAULT_SECONDS;
    for (int i = 0, status = 0; i < RANKS_MAX; i++) {
        while (pool->workers[i] && waitpid(pool->workers[i], &status, WNOHANG) == 0) {
            if (rank_clock() > deadline)
                kill(pool->workers[i], SIGKILL);
            rank_sleep(0.001);
        }
        if (pool->workers[i] && status && !by_force)
            report_end(i * run->per_process, status);
    }
    munmap(pool->state, sizeof *pool->state);
    *pool = (struct pool){0};
}

const char *ranks_try(const struct ranks *ranks)
{
    if (ranks->count < 1 || ranks->count > RANKS_MAX)
        return "the number of ranks is out of range";
    struct pool *pool = ranks->reuse && ranks->per_process <= 1 ? &kept : &fresh;
    report[0] = 0;
    pool_start(pool, ranks);
    bool ended = pool_watch(pool);
    if (!ended) {
        report_unfinished(pool->state);
        /* The pause lets the peers say what they saw, and kernels end: under MPS, killing one harms other clients. */
        atomic_store(&pool->state->stopping, true);
        rank_sleep(0.3);
    }
    report_errors(pool->state);
    if (!ended || pool == &fresh)
        pool_dismiss(pool, !ended);
    return report[0] ? report : NULL;
}

void ranks_run(const struct ranks *ranks)
{
    const char *problem = ranks_try(ranks);
    if (problem) {
        fputs(problem, stderr);
        fail();
    }
}

bool ranks_finish(void)
{
    report[0] = 0;
    if (kept.state)
        pool_dismiss(&kept, false);
    fputs(report, stderr);
    return !report[0];
}
