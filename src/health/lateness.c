#include "health/lateness.h"

#include <stdlib.h>

#include "base/log.h"
#include "health/call_text.h"

/* A wait that goes on reports at every tick. */
#define REPORTS_WITHIN SECOND

/* These atomics, and those on the status page, order nothing. */
struct lateness {
    const struct rank_info *info;
    _Atomic uint64_t seen, warned; /* when a long wait was last reported, and last warned of; or 0 */
    uint64_t silent_since;         /* the tick's: since when some peer has been, during such a wait; or 0 */
};

struct lateness *lateness_create(const struct rank_info *info)
{
    struct lateness *lateness = calloc(1, sizeof *lateness);
    if (lateness)
        lateness->info = info;
    return lateness;
}

static uint64_t timeout_of(const struct rank_info *info)
{
    return (uint64_t)(info->options->timeout * SECOND);
}

uint64_t lateness_threshold(const struct rank_info *info)
{
    return info->options->flags & TUTTI_AWAIT_LATE_PEERS ? least(LATE_AFTER, timeout_of(info) / 2) : LATE_AFTER;
}

/* Call once for each report. */
static bool is_warning_due(struct lateness *lateness)
{
    const uint64_t now = clock_now();
    const bool is_new = now > atomic_exchange(&lateness->seen, now) + REPORTS_WITHIN;
    if (!is_new && now < atomic_load(&lateness->warned) + least(10 * LATE_AFTER, timeout_of(lateness->info)))
        return false;
    atomic_store(&lateness->warned, now);
    return true;
}

void lateness_check_kernels(struct lateness *lateness, const struct watchdog *watchdog)
{
    const struct rank_info *info = lateness->info;
    const uint64_t late = __atomic_exchange_n(&info->status_page->late, 0, __ATOMIC_RELAXED);
    if (!late || !is_warning_due(lateness))
        return;
    const uint64_t waited = __atomic_load_n(&info->status_page->wait.nanoseconds, __ATOMIC_RELAXED);
    const int collective = (int)(late >> 16 & 0xff);
    char hint[BOOTSTRAP_STOPPED_BYTES];
    log_alert("rank %d has waited over %.0f s for rank %d in %s%s", info->rank,
              (double)greatest(waited, lateness_threshold(info)) / SECOND,
              watchdog_blame(watchdog, collective, late >> 24, (int)(late & 0xffff) - 1),
              call_text_collective(collective), fault_late_hint(info, hint));
}

void lateness_note_channel(struct lateness *lateness, int peer, int channel)
{
    if (is_warning_due(lateness))
        log_alert("a kernel of rank %d has waited over %.0f s for rank %d on channel %d", lateness->info->rank,
                  (double)lateness_threshold(lateness->info) / SECOND, peer, channel);
}

static bool has_silent_peer(const struct rank_info *info)
{
    for (int rank = 0; rank < info->size; rank++)
        if (bootstrap_health(info->bootstrap, rank) != BOOTSTRAP_RUNNING)
            return true;
    return false;
}

/* A peer that is stopped or unreachable gets the whole timeout, even if the wait for it has been long already. */
void lateness_tick(struct lateness *lateness)
{
    const struct rank_info *info = lateness->info;
    const uint64_t now = clock_now(), seen = atomic_load(&lateness->seen);
    __atomic_store_n(&info->status_page->clock, now, __ATOMIC_RELAXED);
    if (!(info->options->flags & TUTTI_AWAIT_LATE_PEERS))
        return;
    if (!seen || now > seen + REPORTS_WITHIN || !has_silent_peer(info))
        lateness->silent_since = 0;
    else if (!lateness->silent_since)
        lateness->silent_since = now;
    const bool expired =
        lateness->silent_since && now - lateness->silent_since >= timeout_of(info) - lateness_threshold(info);
    __atomic_store_n(&info->status_page->awaits_late, !expired, __ATOMIC_RELAXED);
}
