/* The primitives of ordering, which each device supplies. Words are 64 bits and aligned, and the scope is the system.
 */
#ifndef TUTTI_KERNELS_PRIMS_SYNC_H
#define TUTTI_KERNELS_PRIMS_SYNC_H

#include "kernels/prims/team.h"

/* Atomic. They order nothing on a GPU, where a kernel's end and the next one's start do that for them. A CPU has no
 * such boundary, and there they release and acquire. */
DEVICE void post(uint64_t *word, uint64_t value);
DEVICE uint64_t peek(const uint64_t *word);
DEVICE void post_signature(struct signature *slot, struct signature signature);
DEVICE struct signature peek_signature(const struct signature *signature);

/* What the thread did before store_release(), and its team before their last team_sync(), comes before what follows a
 * load_acquire() that reads the value. */
DEVICE void store_release(uint64_t *word, uint64_t value);
DEVICE uint64_t load_acquire(const uint64_t *word);

/* Both of those orders, around plain accesses. */
DEVICE void fence(void);

/* Before a wait for one peer's word among `count`: the others' are awaited next. A CPU would miss its cache for them
 * one after another. */
DEVICE void prefetch_polls(const void *words, uint32_t stride, int count, int awaited);

/* Only on this rank's state. */
DEVICE uint64_t exchange(uint64_t *word, uint64_t value);

/* Barriers. The `any` forms tell all threads whether one of them passed true. */
DEVICE void warp_sync(void);
DEVICE bool warp_all(bool value);
DEVICE void team_sync(const struct team *team);
DEVICE bool team_any(const struct team *team, bool value);
DEVICE bool block_any(bool value);

DEVICE uint64_t nanoseconds(void);

/* Nanoseconds in which the process has run, for timeouts. It lags by up to WAIT_CLOCK_STEP. */
DEVICE uint64_t wait_clock(const struct state *state);

/* Passes the time between two polls. `since` is when the wait became slow, or 0. True now and then, when it is time to
 * look for trouble. */
DEVICE bool pause_between_polls(const struct state *state, uint32_t *spins, uint64_t since);

#if ON_GPU
#include "kernels/prims/gpu/sync.cuh"
#else
#include "kernels/prims/cpu/sync.h"
#endif

#endif
