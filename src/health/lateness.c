#include "health/lateness.h"

#include "init/comm.h"

/* A wait that goes on reports at every tick. */
#define REPORTS_WITHIN SECOND

static uint64_t timeout_of(const tutti_comm *comm)
{
    return (uint64_t)(comm->options.timeout * SECOND);
}

uint64_t lateness_threshold(const tutti_comm *comm)
{
    return comm->options.flags & TUTTI_AWAIT_LATE_PEERS ? least(LATE_AFTER, timeout_of(comm) / 2) : LATE_AFTER;
}

bool lateness_note(tutti_comm *comm)
{
    struct lateness *lateness = &comm->lateness;
    const uint64_t now = clock_now();
    const bool is_new = now > atomic_exchange(&lateness->seen, now) + REPORTS_WITHIN;
    if (!is_new && now < atomic_load(&lateness->warned) + least(10 * LATE_AFTER, timeout_of(comm)))
        return false;
    atomic_store(&lateness->warned, now);
    return true;
}

static bool has_silent_peer(const tutti_comm *comm)
{
    for (int rank = 0; rank < comm->size; rank++)
        if (bootstrap_health(comm->bootstrap, rank) != BOOTSTRAP_RUNNING)
            return true;
    return false;
}

/* A peer that is stopped or unreachable gets the whole timeout, even if the wait for it has been long already. */
void lateness_tick(tutti_comm *comm)
{
    struct lateness *lateness = &comm->lateness;
    const uint64_t now = clock_now();
    __atomic_store_n(&comm->watch->clock, now, __ATOMIC_RELAXED);
    if (!(comm->options.flags & TUTTI_AWAIT_LATE_PEERS))
        return;
    if (now > atomic_load(&lateness->seen) + REPORTS_WITHIN || !has_silent_peer(comm))
        lateness->silent_since = 0;
    else if (!lateness->silent_since)
        lateness->silent_since = now;
    const bool expired =
        lateness->silent_since && now - lateness->silent_since >= timeout_of(comm) - lateness_threshold(comm);
    __atomic_store_n(&comm->watch->awaits_late, !expired, __ATOMIC_RELAXED);
}
