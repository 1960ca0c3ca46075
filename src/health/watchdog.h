/* Watches slow calls. It warns of long waits, and tells the kernels when the timeout applies.
 *
 * Across domains a kernel sees only its neighbours, so the ranks' bootstrap threads find what it cannot: which ranks
 * made different calls, which rank is absent, and which call can never end because a rank is gone.
 *
 * A rank whose collective is slow broadcasts its signature, and does so again every second. Those that are in the same
 * collective compare it with theirs. Those that have yet to begin it say so. All who say the same use one key, so a
 * comparison costs as much as one broadcast, however many wait. One domain needs none of that. */
#ifndef TUTTI_HEALTH_WATCHDOG_H
#define TUTTI_HEALTH_WATCHDOG_H

#include "health/fault.h"

struct watchdog;

/* NULL if there is no memory. The caller frees it with free(). */
struct watchdog *watchdog_create(const struct rank_info *info);

/* On the bootstrap's thread. The first two return whether they found a fault, whose text lasts until the next call. */
bool watchdog_tick(struct watchdog *watchdog, struct fault_record *fault);
bool watchdog_note_broadcast(struct watchdog *watchdog, const void *bytes, struct fault_record *fault);
void watchdog_note_departure(struct watchdog *watchdog, int rank);

/* From any thread: this rank has failed, and takes no part in its present collective or any later one. */
void watchdog_give_up(const struct watchdog *watchdog);

/* From any thread: who holds up a wait for `awaited` in that call. In a collective, that rank may itself be waiting. */
int watchdog_blame(const struct watchdog *watchdog, int collective, uint64_t sequence, int awaited);

/* The nanoseconds after which a kernel reports its wait. */
uint64_t watchdog_late_after(const struct rank_info *info);

/* Tells the kernels the time, and whether to wait beyond the timeout. Before the bootstrap starts, and at its ticks. */
void watchdog_set_clock(struct watchdog *watchdog);

/* These warn at the first report of a long wait, and now and then while it lasts. The first takes our kernels' report
 * from the status page; the second is for that of a user's kernel, from any thread. */
void watchdog_warn_if_late(struct watchdog *watchdog);
void watchdog_note_late_channel(struct watchdog *watchdog, int peer, int channel);

#endif
