#include "base/clock.h"

#include <time.h>

#include "base/arithmetic.h"

/* A waiting thread reads the clock at least ten times a second. If no thread has for SUSPENDED_AFTER, the process was
 * suspended or idle, and the gap counts as RESOLUTION. */
#define SUSPENDED_AFTER (500 * MILLISECOND)
#define RESOLUTION (10 * MILLISECOND)

static _Atomic uint64_t skipped; /* clock_monotonic() minus clock_now() */
static _Atomic uint64_t latest;  /* within RESOLUTION of the greatest value that clock_now() has given */

uint64_t clock_monotonic(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

/* The reads come in this order so that a thread which is held up between them cannot set the clock back. */
uint64_t clock_now(void)
{
    for (;;) {
        uint64_t behind = atomic_load(&skipped);
        const uint64_t monotonic = clock_monotonic();
        uint64_t before = atomic_load(&latest);
        const int64_t gap = (int64_t)(monotonic - behind - before);
        if (gap <= (int64_t)RESOLUTION)
            return gap < 0 ? before : before + (uint64_t)gap;
        if (before && gap > (int64_t)SUSPENDED_AFTER)
            atomic_compare_exchange_strong(&skipped, &behind, behind + (uint64_t)gap - RESOLUTION);
        else if (atomic_compare_exchange_strong(&latest, &before, before + (uint64_t)gap))
            return before + (uint64_t)gap;
    }
}

struct timespec clock_timespec(uint64_t nanoseconds)
{
    return (struct timespec){.tv_sec = (time_t)(nanoseconds / SECOND), .tv_nsec = (long)(nanoseconds % SECOND)};
}

struct timespec clock_in(uint64_t nanoseconds)
{
    return clock_timespec(clock_monotonic() + nanoseconds);
}

void clock_sleep(uint64_t nanoseconds)
{
    for (uint64_t start = clock_now(), slept = 0; slept < nanoseconds; slept = clock_now() - start) {
        const struct timespec nap = clock_timespec(least(nanoseconds - slept, SUSPENDED_AFTER / 5));
        nanosleep(&nap, NULL);
    }
}

struct deadline deadline_after(uint64_t nanoseconds, const atomic_bool *abort)
{
    uint64_t now = clock_now();
    return (struct deadline){now, nanoseconds > UINT64_MAX - now ? UINT64_MAX : now + nanoseconds, abort};
}

bool deadline_aborted(struct deadline deadline)
{
    /* Pairs with the store of whoever aborts, so that the cause which it wrote first is visible. */
    return deadline.abort && atomic_load_explicit(deadline.abort, memory_order_acquire);
}

bool deadline_passed(struct deadline deadline)
{
    return clock_now() >= deadline.end;
}

double deadline_waited(struct deadline deadline)
{
    return (double)(clock_now() - deadline.start) / (double)SECOND;
}

uint64_t deadline_slice(struct deadline deadline)
{
    const uint64_t now = clock_now();
    return deadline.end > now ? least(deadline.end - now, 20 * MILLISECOND) : 0;
}
