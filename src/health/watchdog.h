/* Across domains a kernel sees only its neighbours, so the ranks' bootstrap threads find what it cannot: which ranks
 * made different calls, which rank is absent, and which call can never end because a rank is gone.
 *
 * A rank whose collective is slow broadcasts its signature, and does so again every second. Those that are in the same
 * collective compare it with theirs. Those that have yet to begin it say so. All who say the same use one key, so a
 * comparison costs as much as one broadcast, however many wait. It does nothing in a communicator of one domain. */
#ifndef TUTTI_HEALTH_WATCHDOG_H
#define TUTTI_HEALTH_WATCHDOG_H

#include "health/fault.h"

struct watchdog;

/* NULL if there is no memory. The caller frees it with free(). */
struct watchdog *watchdog_create(const struct rank_info *info);

/* On the bootstrap's thread. The first two return whether they found a fault, whose text lasts until the next call. */
bool watchdog_tick(struct watchdog *watchdog, bool has_failed, struct fault_record *fault);
bool watchdog_note_broadcast(struct watchdog *watchdog, const void *bytes, struct fault_record *fault);
void watchdog_note_departure(struct watchdog *watchdog, int rank);

/* From any thread: this rank has failed, and takes no part in its present collective or any later one. */
void watchdog_give_up(const struct watchdog *watchdog);

/* From any thread: who holds up a wait for `awaited` in that call. In a collective, that rank may itself be waiting. */
int watchdog_blame(const struct watchdog *watchdog, int collective, uint64_t sequence, int awaited);

#endif
