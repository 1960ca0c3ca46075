/* The primitives that gpu/sync.cuh leaves to each vendor, for NVIDIA. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_NVIDIA_CUH
#define TUTTI_KERNELS_PRIMS_GPU_NVIDIA_CUH

DEVICE Pair peek_pair_if(bool wanted, const void *words)
{
    Pair pair;
    asm volatile("{ .reg .pred p; .reg .b64 x, y; setp.ne.u32 p, %3, 0; mov.b64 x, 0; mov.b64 y, 0;"
                 "@p ld.relaxed.sys.global.v2.b64 {x, y}, [%2]; mov.b64 %0, x; mov.b64 %1, y; }"
                 : "=l"(pair.low), "=l"(pair.high)
                 : "l"(words), "r"((uint32_t)wanted)
                 : "memory");
    return pair;
}

#define IF_WANTED(operand, instruction) "{ .reg .pred p; setp.ne.u32 p, " operand ", 0; @p " instruction "; }"

DEVICE void refresh_pair_if(uint32_t wanted, const void *words, Pair &pair)
{
    asm volatile(IF_WANTED("%3", "ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2]")
                 : "+l"(pair.low), "+l"(pair.high)
                 : "l"(words), "r"(wanted)
                 : "memory");
}

DEVICE void post_pair_if(uint32_t wanted, void *words, Pair pair)
{
    asm volatile(IF_WANTED("%3", "st.relaxed.sys.global.v2.b64 [%0], {%1, %2}")::"l"(words), "l"(pair.low),
                 "l"(pair.high), "r"(wanted)
                 : "memory");
}

DEVICE uint64_t load_word_if(uint32_t wanted, const char *from)
{
    uint64_t word = 0;
    asm volatile(IF_WANTED("%2", "ld.global.b64 %0, [%1]") : "+l"(word) : "l"(from), "r"(wanted));
    return word;
}

DEVICE uint32_t load_half_if(uint32_t wanted, const char *from)
{
    uint32_t half = 0;
    asm volatile(IF_WANTED("%2", "ld.global.b32 %0, [%1]") : "+r"(half) : "l"(from), "r"(wanted));
    return half;
}

DEVICE void store_word_if(uint32_t wanted, char *to, uint64_t word)
{
    asm volatile(IF_WANTED("%2", "st.global.b64 [%0], %1")::"l"(to), "l"(word), "r"(wanted));
}

DEVICE void store_half_if(uint32_t wanted, char *to, uint32_t half)
{
    asm volatile(IF_WANTED("%2", "st.global.b32 [%0], %1")::"l"(to), "r"(half), "r"(wanted));
}

DEVICE uint64_t load_word(const char *from)
{
    uint64_t word;
    asm volatile("ld.global.b64 %0, [%1];" : "=l"(word) : "l"(from));
    return word;
}

DEVICE uint32_t load_half(const char *from)
{
    uint32_t half;
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(half) : "l"(from));
    return half;
}

DEVICE void store_half(char *to, uint32_t half)
{
    asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(half));
}

DEVICE uint32_t load_half_streaming(const char *from)
{
    uint32_t half;
    asm volatile("ld.global.cs.b32 %0, [%1];" : "=r"(half) : "l"(from));
    return half;
}

DEVICE void store_half_streaming(char *to, uint32_t half)
{
    asm volatile("st.global.cs.b32 [%0], %1;" ::"l"(to), "r"(half));
}

DEVICE void store_word(char *to, uint64_t word)
{
    asm volatile("st.global.b64 [%0], %1;" ::"l"(to), "l"(word));
}

DEVICE void end_thread(void)
{
    asm volatile("exit;");
    __builtin_unreachable();
}

DEVICE void await_loads(void)
{
}

DEVICE void assume_global(const void *address)
{
    __builtin_assume(__isGlobal(address));
}

DEVICE uint64_t exchange(uint64_t *word, uint64_t value)
{
    return atomicExch((unsigned long long *)word, value);
}

DEVICE void fence(void)
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

DEVICE void warp_sync(void)
{
    __syncwarp();
}

DEVICE bool warp_all(bool value)
{
    return __all_sync(UINT32_MAX, value);
}

DEVICE void prepare_team_barriers(void)
{
}

/* A warp's threads arrive separately after waits of their own, so they gather first. */
DEVICE void team_sync(const struct team *team)
{
    warp_sync();
    asm volatile("bar.sync %0, %1;" ::"r"(team->barrier), "r"(team->threads) : "memory");
}

DEVICE bool team_any(const struct team *team, bool value)
{
    uint32_t any;
    warp_sync();
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"((uint32_t)value), "r"(team->barrier), "r"(team->threads)
                 : "memory");
    return any;
}

DEVICE bool block_any(bool value)
{
    return __syncthreads_or(value);
}

DEVICE void await_previous_kernel(void)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif
