/* Long waits of kernels: warns of them, and tells the kernels when the timeout applies. */
#ifndef TUTTI_HEALTH_LATENESS_H
#define TUTTI_HEALTH_LATENESS_H

#include "health/watchdog.h"

struct lateness;

/* NULL if there is no memory. The caller frees it with free(). */
struct lateness *lateness_create(const struct rank_info *info);

/* The nanoseconds after which a kernel reports its wait. */
uint64_t lateness_threshold(const struct rank_info *info);

/* Tells the kernels the time, and whether to wait beyond the timeout. Before the bootstrap starts, and at its ticks. */
void lateness_tick(struct lateness *lateness);

/* These warn at the first report of a long wait, and now and then while it lasts. The first takes our kernels' report
 * from the status page; the second is for that of a user's kernel, from any thread. */
void lateness_check_kernels(struct lateness *lateness, const struct watchdog *watchdog);
void lateness_note_channel(struct lateness *lateness, int peer, int channel);

#endif
