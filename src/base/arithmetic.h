/* Arithmetic on sizes, for the host and the devices. The command shares it, as trace_format.h needs it. */
#ifndef TUTTI_BASE_ARITHMETIC_H
#define TUTTI_BASE_ARITHMETIC_H

#include <stdint.h>

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)

/* Processes have 47 bits of addresses, so no buffer is larger. */
#define MAX_BUFFER_BYTES (UINT64_C(1) << 47)

/* A function in a header that both the host and the devices compile. */
#ifdef __HIP__
#define SHARED_FUNCTION static __attribute__((host, device, always_inline)) inline
#elif defined(__CUDACC__)
#define SHARED_FUNCTION static __host__ __device__ __forceinline__
#else
#define SHARED_FUNCTION static inline
#endif

SHARED_FUNCTION uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

SHARED_FUNCTION uint64_t greatest(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* How many of `bytes` from `offset` on lie before `end`. */
SHARED_FUNCTION uint32_t up_to(uint64_t end, uint64_t offset, uint32_t bytes)
{
    int64_t left = (int64_t)(end - offset);
    return left >= bytes ? bytes : left > 0 ? (uint32_t)left : 0;
}

SHARED_FUNCTION uint64_t divide_up(uint64_t value, uint64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

SHARED_FUNCTION uint64_t round_up(uint64_t value, uint64_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

#endif
