/* kernels/prims/sync.h for GPUs. On AMD's, a warp's threads run in lockstep: all of them must reach a barrier together,
 * and none may wait for what another does later. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_SYNC_CUH
#define TUTTI_KERNELS_PRIMS_GPU_SYNC_CUH

#include "kernels/prims/team.h"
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

DEVICE void post_pair(void *words, Pair pair)
{
    tutti_store_pair_relaxed(words, pair);
}

DEVICE void post_signature(struct signature *slot, struct signature signature)
{
    post_pair(slot, {signature.what, signature.count});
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

DEVICE void prefetch_polls(const void *, uint32_t, int, int)
{
}

DEVICE uint64_t nanoseconds(void)
{
    return tutti_nanoseconds();
}

/* A GPU runs on while its process is suspended, so it goes by the host's clock. */
enum { WAIT_CLOCK_STEP = 100 * 1000 * 1000 };

DEVICE uint64_t wait_clock(const struct state *state)
{
    return peek(&state->status_page->clock);
}

/* A poll takes some 0.3 us, and a look at the host's memory much more. A slow wait also leaves the memory system to
 * whatever else is running. */
DEVICE bool pause_between_polls(const struct state *, uint32_t *spins, uint64_t since)
{
    if (since)
        tutti_nap(0);
    return ++*spins % 2048 == 0;
}

/* ---- What each vendor supplies, beside the barriers, fence() and exchange() ---- */

/* Yields anything if the pair is not wanted. */
DEVICE Pair peek_pair_if(bool wanted, const void *words);

/* These do nothing, or yield 0, if they are not wanted. Unlike an `if`, they cost no jump. */
DEVICE void refresh_pair_if(uint32_t wanted, const void *words, Pair &pair);
DEVICE void post_pair_if(uint32_t wanted, void *words, Pair pair);
DEVICE uint64_t load_word_if(uint32_t wanted, const char *from);
DEVICE uint32_t load_half_if(uint32_t wanted, const char *from);
DEVICE void store_word_if(uint32_t wanted, char *to, uint64_t word);
DEVICE void store_half_if(uint32_t wanted, char *to, uint32_t half);

/* Plain, and aligned. */
DEVICE uint64_t load_word(const char *from);
DEVICE uint32_t load_half(const char *from);
DEVICE void store_word(char *to, uint64_t word);
DEVICE void store_half(char *to, uint32_t half);

/* The same, for data that is used once. */
DEVICE uint32_t load_half_streaming(const char *from);
DEVICE void store_half_streaming(char *to, uint32_t half);

/* Unlike a return, it is not merged with the kernel's other ends, which may lie far away. */
DEVICE void end_thread(void);

/* After a run of loads. Without it, AMD's compiler may take them one at a time; or, if they are under conditions, make
 * each store that follows wait for the one before to cross its link. */
DEVICE void await_loads(void);

/* Tells the compiler that the address is in neither shared nor private memory. */
DEVICE void assume_global(const void *address);

/* By the whole block, before any team_sync() of a part of it. */
DEVICE void prepare_team_barriers(void);

/* A kernel may be launched before the one ahead of it in the stream has ended, and must call this first. */
DEVICE void await_previous_kernel(void);

#ifdef __HIP__
#include "kernels/prims/gpu/amd.cuh"
#else
#include "kernels/prims/gpu/nvidia.cuh"
#endif

#endif
