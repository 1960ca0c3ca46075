/* Long waits of kernels: when to warn of them, and when the timeout applies. */
#ifndef TUTTI_HEALTH_LATENESS_H
#define TUTTI_HEALTH_LATENESS_H

#include <stdatomic.h>
#include <stdbool.h>

#include "tutti.h"

/* It starts as zeros. */
struct lateness {
    _Atomic uint64_t seen, warned; /* when a long wait was last reported, and last warned of */
    uint64_t silent_since;         /* the control thread's: since when some peer has been, during such a wait; or 0 */
};

/* The nanoseconds after which a kernel reports its wait. */
uint64_t lateness_threshold(const tutti_comm *comm);

/* Call for each report. True if a warning is due: at the first, and now and then while the wait lasts. */
bool lateness_note(tutti_comm *comm);

/* Tells the kernels the time, and whether to wait beyond the timeout. Before the control starts, and at its ticks. */
void lateness_tick(tutti_comm *comm);

#endif
