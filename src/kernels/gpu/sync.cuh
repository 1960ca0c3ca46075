/* kernels/sync.h for NVIDIA GPUs. */
#ifndef TUTTI_KERNELS_GPU_SYNC_CUH
#define TUTTI_KERNELS_GPU_SYNC_CUH

#include "kernels/team.h"
#include "tutti_device/primitives.h"

DEVICE void post(uint64_t *word, uint64_t value)
{
    tutti_store_relaxed(word, value);
}

DEVICE uint64_t peek(const uint64_t *word)
{
    return tutti_load_relaxed(word);
}

/* Two words in one access. Only each word by itself is atomic. */
using Pair = tutti_pair;

DEVICE Pair peek_pair(const void *words)
{
    return tutti_load_pair_relaxed(words);
}

/* Yields anything otherwise. */
DEVICE Pair peek_pair_if(bool wanted, const void *words)
{
    Pair pair;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; mov.b64 %0, 0; mov.b64 %1, 0; @p ld.relaxed.sys.global.v2.b64 "
                 "{%0, %1}, [%2]; }"
                 : "=&l"(pair.low), "=&l"(pair.high)
                 : "l"(words), "r"((uint32_t)wanted)
                 : "memory");
    return pair;
}

DEVICE void post_pair(void *words, Pair pair)
{
    tutti_store_pair_relaxed(words, pair);
}

DEVICE struct signature peek_signature(const struct signature *signature)
{
    Pair pair = peek_pair(signature);
    return {pair.low, pair.high};
}

DEVICE void store_release(uint64_t *word, uint64_t value)
{
    tutti_store_release(word, value);
}

DEVICE uint64_t load_acquire(const uint64_t *word)
{
    return tutti_load_acquire(word);
}

DEVICE uint64_t exchange(uint64_t *word, uint64_t value)
{
    return atomicExch((unsigned long long *)word, value);
}

DEVICE void warp_sync(void)
{
    __syncwarp();
}

DEVICE bool warp_all(bool value)
{
    return __all_sync(UINT32_MAX, value);
}

/* These forms allow a warp's threads to arrive separately, as they do after waits of their own. */
DEVICE void team_sync(const struct team *team)
{
    asm volatile("barrier.sync %0, %1;" ::"r"(team->barrier), "r"(team->threads) : "memory");
}

DEVICE bool team_any(const struct team *team, bool value)
{
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"((uint32_t)value), "r"(team->barrier), "r"(team->threads)
                 : "memory");
    return any;
}

DEVICE bool block_any(bool value)
{
    return __syncthreads_or(value);
}

DEVICE uint64_t nanoseconds(void)
{
    return tutti_nanoseconds();
}

/* A poll takes some 0.3 us, and a look at the host's memory much more. A slow wait also leaves the memory system to
 * whatever else is running. */
DEVICE bool pause_between_polls(const struct state *, uint32_t *spins, uint64_t since)
{
    if (since)
        tutti_nap(0);
    return ++*spins % 2048 == 0;
}

/* A kernel may be launched before the one ahead of it in the stream has ended, and must call this first. */
DEVICE void await_previous_kernel(void)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif
