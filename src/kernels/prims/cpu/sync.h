/* kernels/prims/sync.h for the CPU, where a team is one thread. */
#ifndef TUTTI_KERNELS_PRIMS_CPU_SYNC_H
#define TUTTI_KERNELS_PRIMS_CPU_SYNC_H

#include "base/clock.h"
#include "kernels/prims/team.h"
#include "tutti_device/primitives.h"

enum { LINE_BYTES = 64, PREFETCH_LINES = 7 };

/* Stores reach the cache in order, so each waits for the line of the one before. This asks for a line at once. */
DEVICE void claim_line(const void *address)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw (%0)" : : "r"(address)); /* the builtin only reads, short of -mprfchw */
#else
    __builtin_prefetch(address, 1);
#endif
}

DEVICE void claim_lines(const char *memory, uint32_t from, uint32_t to)
{
    for (uint32_t at = from; at < to; at += LINE_BYTES)
        claim_line(memory + at);
}

DEVICE void prefetch_polls(const void *words, uint32_t stride, int count, int awaited)
{
    for (int i = awaited + 1; i < awaited + count && i <= awaited + PREFETCH_LINES; i++)
        __builtin_prefetch((const char *)words + (size_t)(i < count ? i : i - count) * stride);
}

DEVICE void store_release(uint64_t *word, uint64_t value)
{
    claim_line(word);
    tutti_store_release(word, value);
}

DEVICE uint64_t load_acquire(const uint64_t *word)
{
    return tutti_load_acquire(word);
}

DEVICE void post(uint64_t *word, uint64_t value)
{
    store_release(word, value);
}

DEVICE uint64_t peek(const uint64_t *word)
{
    return load_acquire(word);
}

DEVICE void post_signature(struct signature *slot, struct signature signature)
{
    post(&slot->count, signature.count);
    post(&slot->what, signature.what);
}

DEVICE void await_loads(void)
{
}

DEVICE struct signature peek_signature(const struct signature *signature)
{
    uint64_t what = peek(&signature->what);
    return (struct signature){what, peek(&signature->count)};
}

DEVICE uint64_t exchange(uint64_t *word, uint64_t value)
{
    return __atomic_exchange_n(word, value, __ATOMIC_ACQ_REL);
}

DEVICE void warp_sync(void)
{
}

DEVICE bool warp_all(bool value)
{
    return value;
}

DEVICE void team_sync(const struct team *team)
{
    (void)team;
}

DEVICE bool team_any(const struct team *team, bool value)
{
    (void)team;
    return value;
}

DEVICE bool block_any(bool value)
{
    return value;
}

DEVICE uint64_t nanoseconds(void)
{
    return tutti_nanoseconds();
}

enum { WAIT_CLOCK_STEP = 0 };

DEVICE uint64_t wait_clock(const struct state *state)
{
    (void)state;
    return clock_now();
}

DEVICE void fence(void)
{
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

/* Spins, yields, then sleeps. */
DEVICE bool pause_between_polls(const struct state *state, uint32_t *spins, uint64_t since)
{
    if (*spins < state->spins) {
        ++*spins;
        tutti_pause();
        return false;
    }
    int64_t waited = since ? (int64_t)(wait_clock(state) - since) : 0;
    tutti_nap(waited > 0 ? (uint64_t)waited : 0);
    return true;
}

#endif
