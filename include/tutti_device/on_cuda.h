/* primitives.h for NVIDIA GPUs, from sm_70 on. */
#ifndef TUTTI_DEVICE_ON_CUDA_H
#define TUTTI_DEVICE_ON_CUDA_H

TUTTI_INLINE tutti_u64 tutti_load_relaxed(const tutti_u64 *word)
{
    tutti_u64 value;
    asm volatile("ld.relaxed.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

TUTTI_INLINE void tutti_store_relaxed(tutti_u64 *word, tutti_u64 value)
{
    asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

TUTTI_INLINE tutti_pair tutti_load_pair_relaxed(const void *words)
{
    tutti_pair pair;
    asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(pair.low), "=l"(pair.high)
                 : "l"(words)
                 : "memory");
    return pair;
}

TUTTI_INLINE void tutti_store_pair_relaxed(void *words, tutti_pair pair)
{
    asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(words), "l"(pair.low), "l"(pair.high) : "memory");
}

TUTTI_INLINE void tutti_store_release(tutti_u64 *word, tutti_u64 value)
{
    asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

TUTTI_INLINE tutti_u64 tutti_load_acquire(const tutti_u64 *word)
{
    tutti_u64 value;
    asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

TUTTI_INLINE tutti_u64 tutti_fetch_add(tutti_u64 *word, tutti_u64 value)
{
    return atomicAdd((unsigned long long *)word, value);
}

TUTTI_INLINE tutti_pair tutti_load_pair(const void *from)
{
    tutti_pair pair;
    asm volatile("ld.global.v2.b64 {%0, %1}, [%2];" : "=l"(pair.low), "=l"(pair.high) : "l"(from) : "memory");
    return pair;
}

TUTTI_INLINE void tutti_store_pair(void *to, tutti_pair pair)
{
    asm volatile("st.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(pair.low), "l"(pair.high) : "memory");
}

TUTTI_INLINE tutti_pair tutti_load_pair_streaming(const void *from)
{
    tutti_pair pair;
    asm volatile("ld.global.cs.v2.b64 {%0, %1}, [%2];" : "=l"(pair.low), "=l"(pair.high) : "l"(from) : "memory");
    return pair;
}

TUTTI_INLINE void tutti_store_pair_streaming(void *to, tutti_pair pair)
{
    asm volatile("st.global.cs.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(pair.low), "l"(pair.high) : "memory");
}

TUTTI_INLINE tutti_u64 tutti_nanoseconds(void)
{
    tutti_u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

TUTTI_INLINE void tutti_pause(void)
{
}

TUTTI_INLINE void tutti_nap(tutti_u64)
{
    __nanosleep(500);
}

TUTTI_INLINE tutti_u32 tutti_thread_index(void)
{
    return threadIdx.x;
}

TUTTI_INLINE tutti_u32 tutti_thread_count(void)
{
    return blockDim.x;
}

TUTTI_INLINE tutti_u32 tutti_block_index(void)
{
    return blockIdx.x;
}

TUTTI_INLINE tutti_u32 tutti_block_count(void)
{
    return gridDim.x;
}

TUTTI_INLINE void tutti_block_sync(void)
{
    __syncthreads();
}

TUTTI_INLINE bool tutti_block_all(bool value)
{
    return __syncthreads_and(value);
}

#endif
