/* Part of tutti_device.h: memcpy() by several threads, between memories of any kind and alignment. */
#ifndef TUTTI_DEVICE_COPY_H
#define TUTTI_DEVICE_COPY_H

#include "primitives.h"

typedef struct __attribute__((may_alias)) tutti_word_ {
    tutti_u64 bits;
} tutti_word_;

#if defined(__CUDACC__) || defined(__HIP__)

struct __attribute__((aligned(16), may_alias)) tutti_wide_ {
    tutti_u32 x, y, z, w;
};

struct __attribute__((may_alias)) tutti_half_word_ {
    tutti_u32 x;
};

/* The ends go a byte to a thread. Between them, each thread has four loads in flight. */
template <class Unit>
TUTTI_INLINE void tutti_copy_units_(char *to, const char *from, tutti_u64 bytes, tutti_u32 thread, tutti_u32 threads)
{
    const tutti_u64 skew = -(tutti_u64)to % sizeof(Unit), head = skew < bytes ? skew : bytes;
    const tutti_u64 units = (bytes - head) / sizeof(Unit), step = threads;
    const Unit *source = (const Unit *)(from + head);
    Unit *target = (Unit *)(to + head);
    tutti_u64 i = thread;
#pragma unroll 1
    for (; i + 3 * step < units; i += 4 * step) {
        const Unit a = source[i], b = source[i + step], c = source[i + 2 * step], d = source[i + 3 * step];
        target[i] = a;
        target[i + step] = b;
        target[i + 2 * step] = c;
        target[i + 3 * step] = d;
    }
#pragma unroll 1
    for (; i < units; i += step)
        target[i] = source[i];
#pragma unroll 1
    for (tutti_u64 end = thread; end < bytes - units * sizeof(Unit); end += step) {
        const tutti_u64 at = end < head ? end : end + units * sizeof(Unit);
        to[at] = from[at];
    }
}

TUTTI_INLINE void tutti_copy(void *to, const void *from, tutti_u64 bytes, tutti_u32 thread, tutti_u32 threads)
{
    const tutti_u64 distance = (tutti_u64)to - (tutti_u64)from;
    if (distance % 16 == 0)
        tutti_copy_units_<tutti_wide_>((char *)to, (const char *)from, bytes, thread, threads);
    else if (distance % 4 == 0)
        tutti_copy_units_<tutti_half_word_>((char *)to, (const char *)from, bytes, thread, threads);
    else
        tutti_copy_units_<char>((char *)to, (const char *)from, bytes, thread, threads);
}

#else

TUTTI_INLINE void tutti_copy(void *to, const void *from, tutti_u64 bytes, tutti_u32 thread, tutti_u32 threads)
{
    const tutti_u64 share = (bytes / threads | 63) + 1, at = thread * share;
    if (at < bytes)
        __builtin_memcpy((char *)to + at, (const char *)from + at, share < bytes - at ? share : bytes - at);
}

#endif

#endif
