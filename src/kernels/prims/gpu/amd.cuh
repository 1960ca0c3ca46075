/* The primitives that gpu/sync.cuh leaves to each vendor, for AMD's Instinct GPUs, whose warps are waves of 64. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_AMD_CUH
#define TUTTI_KERNELS_PRIMS_GPU_AMD_CUH

#define GLOBAL __attribute__((address_space(1), may_alias))

DEVICE Pair peek_pair_if(bool wanted, const void *words)
{
    return wanted ? peek_pair(words) : Pair{0, 0};
}

DEVICE uint64_t load_word(const char *from)
{
    return *(const GLOBAL uint64_t *)from;
}

DEVICE uint32_t load_half(const char *from)
{
    return *(const GLOBAL uint32_t *)from;
}

DEVICE void store_word(char *to, uint64_t word)
{
    *(GLOBAL uint64_t *)to = word;
}

DEVICE void store_half(char *to, uint32_t half)
{
    *(GLOBAL uint32_t *)to = half;
}

DEVICE uint32_t load_half_streaming(const char *from)
{
    return __builtin_nontemporal_load((const GLOBAL uint32_t *)from);
}

DEVICE void store_half_streaming(char *to, uint32_t half)
{
    __builtin_nontemporal_store(half, (GLOBAL uint32_t *)to);
}

DEVICE void refresh_pair_if(uint32_t wanted, const void *words, Pair &pair)
{
    if (wanted)
        pair = peek_pair(words);
}

DEVICE void post_pair_if(uint32_t wanted, void *words, Pair pair)
{
    if (wanted)
        post_pair(words, pair);
}

DEVICE uint64_t load_word_if(uint32_t wanted, const char *from)
{
    return wanted ? load_word(from) : 0;
}

DEVICE uint32_t load_half_if(uint32_t wanted, const char *from)
{
    return wanted ? load_half(from) : 0;
}

DEVICE void store_word_if(uint32_t wanted, char *to, uint64_t word)
{
    if (wanted)
        store_word(to, word);
}

DEVICE void store_half_if(uint32_t wanted, char *to, uint32_t half)
{
    if (wanted)
        store_half(to, half);
}

DEVICE void end_thread(void)
{
}

DEVICE void await_loads(void)
{
    __builtin_amdgcn_s_waitcnt(0x0f70); /* vmcnt(0) */
}

DEVICE void assume_global(const void *address)
{
    __builtin_assume(!__builtin_amdgcn_is_shared(address) & !__builtin_amdgcn_is_private(address));
}

DEVICE void fence(void)
{
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "");
    __builtin_amdgcn_s_waitcnt(0);
}

DEVICE uint64_t exchange(uint64_t *word, uint64_t value)
{
    return __hip_atomic_exchange((GLOBAL uint64_t *)word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE void await_previous_kernel(void)
{
}

/* ---- A wave ---- */

DEVICE void warp_sync(void)
{
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}

DEVICE bool warp_any(bool value)
{
    return __builtin_amdgcn_ballot_w64(value) != 0;
}

DEVICE bool warp_all(bool value)
{
    return !warp_any(!value);
}

/* ---- Barriers. The hardware has one, for the whole block, so a team's waves count their arrivals instead. ---- */

enum { TEAM_WAVES = TEAM_THREADS / WARP };

DEVICE uint64_t *arrivals_of(int team)
{
    __shared__ uint64_t arrivals[MAX_BLOCK_TEAMS];
    return &arrivals[team];
}

DEVICE void prepare_team_barriers(void)
{
    if (threadIdx.x < MAX_BLOCK_TEAMS)
        *arrivals_of((int)threadIdx.x) = 0;
    tutti_block_sync();
}

/* A release covers only its own wave's stores, so each wave waits for its own here, as in tutti_block_sync(). No wave
 * can arrive twice before all have once, so the count that it finds tells which barrier this is. */
DEVICE void sync_waves(uint64_t *arrivals)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_waitcnt(0);
    __builtin_amdgcn_wave_barrier();
    if (threadIdx.x % WARP == 0) {
        const uint64_t last =
            __hip_atomic_fetch_add(arrivals, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP) | (TEAM_WAVES - 1);
        while (__hip_atomic_load(arrivals, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP) <= last)
            __builtin_amdgcn_s_sleep(1);
    }
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void team_sync(const struct team *team)
{
    team->barrier ? sync_waves(arrivals_of(team->barrier - 1)) : tutti_block_sync();
}

/* Each wave has a place for its vote. The second barrier keeps it there until all have read it. */
DEVICE bool poll_waves(uint32_t first, uint32_t count, bool value, auto sync)
{
    __shared__ bool votes[MAX_BLOCK_TEAMS * TEAM_WAVES];
    const uint32_t lane = threadIdx.x % WARP;
    votes[threadIdx.x / WARP] = warp_any(value);
    sync();
    const bool any = warp_any(lane < count && votes[first + lane]);
    sync();
    return any;
}

DEVICE bool team_any(const struct team *team, bool value)
{
    return poll_waves(threadIdx.x / WARP - team->warp, team->warps, value, [&] { team_sync(team); });
}

DEVICE bool block_any(bool value)
{
    return poll_waves(0, blockDim.x / WARP, value, [] { tutti_block_sync(); });
}

#endif
