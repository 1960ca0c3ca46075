/* primitives.h for AMD's Instinct GPUs. It needs only clang, and no header of ROCm's. */
#ifndef TUTTI_DEVICE_ON_HIP_H
#define TUTTI_DEVICE_ON_HIP_H

#define TUTTI_GLOBAL_ __attribute__((address_space(1)))
typedef tutti_u64 tutti_vector_ __attribute__((ext_vector_type(2), may_alias));

TUTTI_INLINE tutti_u64 tutti_load_relaxed(const tutti_u64 *word)
{
    return __hip_atomic_load((const TUTTI_GLOBAL_ tutti_u64 *)word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

TUTTI_INLINE void tutti_store_relaxed(tutti_u64 *word, tutti_u64 value)
{
    __hip_atomic_store((TUTTI_GLOBAL_ tutti_u64 *)word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

TUTTI_INLINE tutti_pair tutti_load_pair_relaxed(const void *words)
{
    return {tutti_load_relaxed((const tutti_u64 *)words), tutti_load_relaxed((const tutti_u64 *)words + 1)};
}

TUTTI_INLINE void tutti_store_pair_relaxed(void *words, tutti_pair pair)
{
    tutti_store_relaxed((tutti_u64 *)words, pair.low);
    tutti_store_relaxed((tutti_u64 *)words + 1, pair.high);
}

/* The store must wait for the fence's write-back of the cache. Where no load or store is pending, clang drops that wait
 * unless it is spelled out. */
TUTTI_INLINE void tutti_store_release(tutti_u64 *word, tutti_u64 value)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    __builtin_amdgcn_s_waitcnt(0);
    tutti_store_relaxed(word, value);
}

TUTTI_INLINE tutti_u64 tutti_load_acquire(const tutti_u64 *word)
{
    return __hip_atomic_load((const TUTTI_GLOBAL_ tutti_u64 *)word, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

TUTTI_INLINE tutti_u64 tutti_fetch_add(tutti_u64 *word, tutti_u64 value)
{
    return __hip_atomic_fetch_add((TUTTI_GLOBAL_ tutti_u64 *)word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

TUTTI_INLINE tutti_pair tutti_load_pair(const void *from)
{
    const tutti_vector_ vector = *(const TUTTI_GLOBAL_ tutti_vector_ *)from;
    return {vector.x, vector.y};
}

TUTTI_INLINE void tutti_store_pair(void *to, tutti_pair pair)
{
    *(TUTTI_GLOBAL_ tutti_vector_ *)to = tutti_vector_{pair.low, pair.high};
}

TUTTI_INLINE tutti_pair tutti_load_pair_streaming(const void *from)
{
    const tutti_vector_ vector = __builtin_nontemporal_load((const TUTTI_GLOBAL_ tutti_vector_ *)from);
    return {vector.x, vector.y};
}

TUTTI_INLINE void tutti_store_pair_streaming(void *to, tutti_pair pair)
{
    __builtin_nontemporal_store(tutti_vector_{pair.low, pair.high}, (TUTTI_GLOBAL_ tutti_vector_ *)to);
}

/* The counter runs at 25 MHz on MI100 and MI200, and at 100 MHz from MI300 on. */
TUTTI_INLINE tutti_u64 tutti_nanoseconds(void)
{
#if defined(__gfx908__) || defined(__gfx90a__)
    return __builtin_amdgcn_s_memrealtime() * 40;
#else
    return __builtin_amdgcn_s_memrealtime() * 10;
#endif
}

TUTTI_INLINE void tutti_pause(void)
{
}

TUTTI_INLINE void tutti_nap(tutti_u64)
{
    __builtin_amdgcn_s_sleep(15); /* of 64 cycles each */
}

TUTTI_INLINE tutti_u32 tutti_thread_index(void)
{
    return __builtin_amdgcn_workitem_id_x();
}

TUTTI_INLINE tutti_u32 tutti_thread_count(void)
{
    return __builtin_amdgcn_workgroup_size_x();
}

TUTTI_INLINE tutti_u32 tutti_block_index(void)
{
    return __builtin_amdgcn_workgroup_id_x();
}

TUTTI_INLINE tutti_u32 tutti_block_count(void)
{
    return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
}

/* A release waits only for its own wave's stores. So that it covers the block, each wave waits for its own here. */
TUTTI_INLINE void tutti_block_sync(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_waitcnt(0);
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

TUTTI_INLINE bool tutti_block_all(bool value)
{
    static __attribute__((shared)) int all;
    __hip_atomic_store(&all, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
    tutti_block_sync();
    if (!value)
        __hip_atomic_store(&all, 0, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
    tutti_block_sync();
    value = all;
    tutti_block_sync();
    return value;
}

#endif
