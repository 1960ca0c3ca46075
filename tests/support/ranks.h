/* Runs a test's ranks as real processes, or as threads of such processes, under a deadline. The process that runs
 * cmocka only forks and watches: it must start no thread and never touch CUDA. Inside a rank, use CHECK, never cmocka's
 * asserts. Nothing here knows of communicators. */
#ifndef TUTTI_TESTS_RANKS_H
#define TUTTI_TESTS_RANKS_H

#include <stdbool.h>
#include <stddef.h>

#define RANKS_MAX 264
#define RANKS_SHARED_BYTES 4096

#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))

struct ranks {
    void (*body)(const void *argument); /* what each rank runs */
    int count;
    const void *argument;
    int per_process; /* ranks in each process, as threads; 0 means 1 */
    int seconds;     /* the deadline; 0 for a generous default */
    /* Use processes that are kept for later runs, which saves starting CUDA again. They were forked earlier, so
     * `argument` must point to constant data, and the body must leave its process as it found it. */
    bool reuse;
    /* Called on another thread of each process when a failed run is about to be killed, to stop what spins on a GPU. */
    void (*stop)(void);
};

/* ---- In the process that runs cmocka ---- */

/* Fails the current test if a rank fails a check, crashes, or misses the deadline. */
void ranks_run(const struct ranks *ranks);

/* The same outside cmocka: NULL, or what went wrong. */
const char *ranks_try(const struct ranks *ranks);

/* Ends the processes that `reuse` kept. False if one of them failed at exit, as it does when it leaked under ASan. */
bool ranks_finish(void);

/* ---- In a rank ---- */

int rank_self(void);
int rank_count(void);

/* These two involve every rank of the run. */
void rank_barrier(void);
void rank_broadcast(void *data, size_t bytes, int root);

/* RANKS_SHARED_BYTES that all ranks see, zero at the start. The parent can read them after the run. */
void *rank_shared(void);

/* Says what this rank is doing, for the report of any failure, crash or hang. */
PRINTF_LIKE void rank_case(const char *format, ...);

/* Fails the test, but carries on, so that one run shows several faults. */
PRINTF_LIKE void rank_error(const char *format, ...);

/* Fails the test, and ends every rank. */
PRINTF_LIKE _Noreturn void rank_fail(const char *format, ...);

/* Ends this process without clean-up, by that signal or with 0 by _exit(0). It is no failure. */
_Noreturn void rank_die(int signal);

void rank_sleep(double seconds);
double rank_clock(void);

#define CHECK(condition) ((condition) ? (void)0 : rank_fail("%s:%d: false: %s", __FILE__, __LINE__, #condition))
#define CHECK_EQUAL(got, expected) check_equal(__FILE__, __LINE__, #got, (long long)(got), (long long)(expected))
#define CHECK_CONTAINS(text, part) check_contains(__FILE__, __LINE__, (text), (part))

void check_equal(const char *file, int line, const char *what, long long got, long long expected);
void check_contains(const char *file, int line, const char *text, const char *part);

#endif
