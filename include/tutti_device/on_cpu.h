/* primitives.h for CPUs, with GCC or clang, in C or C++. */
#ifndef TUTTI_DEVICE_ON_CPU_H
#define TUTTI_DEVICE_ON_CPU_H

#include <sched.h>
#include <sys/select.h>
#include <time.h>

TUTTI_INLINE tutti_u64 tutti_load_relaxed(const tutti_u64 *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

TUTTI_INLINE void tutti_store_relaxed(tutti_u64 *word, tutti_u64 value)
{
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

TUTTI_INLINE void tutti_store_release(tutti_u64 *word, tutti_u64 value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

TUTTI_INLINE tutti_u64 tutti_load_acquire(const tutti_u64 *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

/* These two order more than they promise. On a GPU a kernel's end orders its packets with what follows, and a CPU has
 * no such boundary. */
TUTTI_INLINE tutti_pair tutti_load_pair_relaxed(const void *words)
{
    const tutti_u64 *word = (const tutti_u64 *)words;
    const tutti_pair pair = {tutti_load_acquire(word), tutti_load_acquire(word + 1)};
    return pair;
}

TUTTI_INLINE void tutti_store_pair_relaxed(void *words, tutti_pair pair)
{
    tutti_store_release((tutti_u64 *)words, pair.low);
    tutti_store_release((tutti_u64 *)words + 1, pair.high);
}

TUTTI_INLINE tutti_u64 tutti_fetch_add(tutti_u64 *word, tutti_u64 value)
{
    return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

TUTTI_INLINE tutti_pair tutti_load_pair(const void *from)
{
    tutti_pair pair;
    __builtin_memcpy(&pair, from, sizeof pair);
    return pair;
}

TUTTI_INLINE void tutti_store_pair(void *to, tutti_pair pair)
{
    __builtin_memcpy(to, &pair, sizeof pair);
}

TUTTI_INLINE tutti_pair tutti_load_pair_streaming(const void *from)
{
    return tutti_load_pair(from);
}

TUTTI_INLINE void tutti_store_pair_streaming(void *to, tutti_pair pair)
{
    tutti_store_pair(to, pair);
}

TUTTI_INLINE tutti_u64 tutti_nanoseconds(void)
{
    struct timespec now;
#ifdef CLOCK_MONOTONIC
    clock_gettime(CLOCK_MONOTONIC, &now);
#else /* strict ISO C hides it */
    timespec_get(&now, TIME_UTC);
#endif
    return (tutti_u64)now.tv_sec * 1000000000 + (tutti_u64)now.tv_nsec;
}

TUTTI_INLINE void tutti_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Yields, and after 2 ms sleeps. A nap is a small part of the time already waited, so it adds little to a wait, and the
 * writer never has to wake anyone. */
TUTTI_INLINE void tutti_nap(tutti_u64 waited)
{
    struct timeval nap = {0, waited < 128000000 ? (long)(waited / 32000) : 4000};
    if (waited < 2000000)
        sched_yield();
    else
        select(0, NULL, NULL, NULL, &nap);
}

TUTTI_INLINE tutti_u32 tutti_thread_index(void)
{
    return 0;
}

TUTTI_INLINE tutti_u32 tutti_thread_count(void)
{
    return 1;
}

TUTTI_INLINE tutti_u32 tutti_block_index(void)
{
    return 0;
}

TUTTI_INLINE tutti_u32 tutti_block_count(void)
{
    return 1;
}

TUTTI_INLINE void tutti_block_sync(void)
{
}

TUTTI_INLINE bool tutti_block_all(bool value)
{
    return value;
}

#endif
