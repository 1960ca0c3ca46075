/* Time, and the limits that every wait on the host obeys. */
#ifndef TUTTI_BASE_CLOCK_H
#define TUTTI_BASE_CLOCK_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)

/* A wait this long gets a warning that names who is awaited. */
#define LATE_AFTER (60 * SECOND)

/* Nanoseconds, for time limits. It stands still while the process is suspended, so that a job which is stopped and
 * resumed blames nobody for the pause. It may also do so while no thread reads it. */
uint64_t clock_now(void);

/* CLOCK_MONOTONIC, for time stamps that other processes read. */
uint64_t clock_monotonic(void);

void clock_sleep(uint64_t nanoseconds);

/* A duration, and the moment that far from now for a timed wait on a condition. */
struct timespec clock_timespec(uint64_t nanoseconds);
struct timespec clock_in(uint64_t nanoseconds);

struct deadline {
    uint64_t start, end;
    const atomic_bool *abort; /* may be NULL; once set, from any thread, the wait ends within 50 ms */
};

struct deadline deadline_after(uint64_t nanoseconds, const atomic_bool *abort);
bool deadline_aborted(struct deadline deadline);
bool deadline_passed(struct deadline deadline);

/* Seconds since the start, for messages. */
double deadline_waited(struct deadline deadline);

/* The nanoseconds that a wait may block before it looks at the deadline again. */
uint64_t deadline_slice(struct deadline deadline);

#endif
