/* Part of tutti_device.h: summing and storing 16 bytes in every rank's copy of a buffer. NVSwitch does that with one
 * instruction. Where it is emulated, or the code is not for sm_90 and CUDA 12.2 or later, a loop over the copies does.
 */
#ifndef TUTTI_DEVICE_MULTICAST_H
#define TUTTI_DEVICE_MULTICAST_H

#include "layout.h"

/* Integers may be signed or not. 16-bit floats accumulate in float32 and round once. */
typedef enum tutti_switch_type {
    TUTTI_SWITCH_INT32 = 2,
    TUTTI_SWITCH_INT64 = 4,
    TUTTI_SWITCH_FLOAT16 = 6,
    TUTTI_SWITCH_FLOAT32 = 7,
    TUTTI_SWITCH_FLOAT64 = 8,
    TUTTI_SWITCH_BFLOAT16 = 9,
} tutti_switch_type;

typedef struct tutti_multicast {
    char *address; /* or NULL */
    const tutti_route *routes;
    int size;
} tutti_multicast;

/* ---- Emulated, in little code ---- */

#if defined(__CUDACC__) || defined(__HIP__)
#define TUTTI_ROLLED_ _Pragma("unroll 1")
#else
#define TUTTI_ROLLED_
#endif

typedef union tutti_value_ {
    tutti_u64 bits;
    tutti_u32 half_bits;
    float single;
    double twice;
} tutti_value_;

/* An element's bits as its accumulator, and back: rounded to nearest even, with one form of NaN. */
TUTTI_INLINE tutti_value_ tutti_widen_(tutti_u64 bits, tutti_switch_type type)
{
    tutti_value_ value = {type == TUTTI_SWITCH_BFLOAT16 ? bits << 16 : bits};
    if (type != TUTTI_SWITCH_FLOAT16)
        return value;
    const tutti_u32 size = (tutti_u32)bits & 0x7fff;
    if (size < 0x400)
        value.single = (float)size / (1 << 24);
    else
        value.half_bits = (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
    value.half_bits |= ((tutti_u32)bits & 0x8000) << 16;
    return value;
}

TUTTI_INLINE tutti_u64 tutti_narrow_(tutti_value_ value, tutti_switch_type type)
{
    if (type <= TUTTI_SWITCH_INT64)
        return type == TUTTI_SWITCH_INT64 ? value.bits : value.half_bits;
    if (type == TUTTI_SWITCH_FLOAT64)
        return value.bits << 1 > 0x7ffUL << 53 ? ~0UL >> 1 : value.bits;
    const tutti_u32 sign = value.half_bits >> 16 & 0x8000, size = value.half_bits & 0x7fffffff;
    if (size > 0x7f800000)
        return type == TUTTI_SWITCH_FLOAT32 ? 0x7fffffff : 0x7fff;
    if (type == TUTTI_SWITCH_FLOAT32)
        return value.half_bits;
    if (type == TUTTI_SWITCH_BFLOAT16)
        return sign | (size + 0x7fff + (size >> 16 & 1)) >> 16;
    if (size >= 0x38800000)
        return sign | (size >= 0x477ff000 ? 0x7c00 : (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13);
    value.half_bits = size;
    value.single += 0.5F; /* whose last place is float16's smallest */
    return sign | (value.half_bits - 0x3f000000);
}

TUTTI_INLINE int tutti_switch_bits_(tutti_switch_type type)
{
    return type == TUTTI_SWITCH_FLOAT16 || type == TUTTI_SWITCH_BFLOAT16 ? 16
           : type == TUTTI_SWITCH_INT64 || type == TUTTI_SWITCH_FLOAT64  ? 64
                                                                         : 32;
}

/* Adds the element in the low bits. The first is copied, or else -0 would become +0. */
TUTTI_INLINE tutti_value_ tutti_accumulate_(tutti_value_ sum, bool first, tutti_u64 bits, tutti_switch_type type)
{
    const tutti_value_ value = tutti_widen_(bits, type);
    if (first || type <= TUTTI_SWITCH_INT64)
        sum.bits += value.bits;
    else if (type == TUTTI_SWITCH_FLOAT64)
        sum.twice += value.twice;
    else
        sum.single += value.single;
    return sum;
}

TUTTI_INLINE tutti_pair tutti_sum_copies_(tutti_multicast multicast, tutti_u64 offset, tutti_switch_type type)
{
    tutti_pair result = {0, 0};
    TUTTI_ROLLED_ for (int bit = 0; bit < 128; bit += tutti_switch_bits_(type))
    {
        tutti_value_ sum = {0};
        TUTTI_ROLLED_ for (int rank = 0; rank < multicast.size; rank++)
        {
            const tutti_u64 *words = (const tutti_u64 *)(multicast.routes[rank].data + offset);
            sum = tutti_accumulate_(sum, rank == 0, tutti_load_relaxed(words + bit / 64) >> bit % 64, type);
        }
        const tutti_u64 element = tutti_narrow_(sum, type) << bit % 64;
        result.low |= bit < 64 ? element : 0;
        result.high |= bit < 64 ? 0 : element;
    }
    return result;
}

/* ---- In the switch ---- */

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
#define TUTTI_HAS_MULTIMEM 1

#define TUTTI_SUM_VECTOR_(form, kind)                                                           \
    asm volatile("{ .reg ." kind " x, y, z, w; multimem.ld_reduce.relaxed.sys.global.add." form \
                 " {x, y, z, w}, [%2]; mov.b64 %0, {x, y}; mov.b64 %1, {z, w}; }"               \
                 : "=l"(sum.low), "=l"(sum.high)                                                \
                 : "l"(address)                                                                 \
                 : "memory")

/* Integers and float64 have no vector form. */
TUTTI_INLINE tutti_u64 tutti_multimem_sum_word_(const char *address, tutti_switch_type type)
{
    tutti_u64 sum;
    if (type == TUTTI_SWITCH_INT32)
        asm volatile("{ .reg .u32 x, y; multimem.ld_reduce.relaxed.sys.global.add.u32 x, [%1];"
                     "multimem.ld_reduce.relaxed.sys.global.add.u32 y, [%1+4]; mov.b64 %0, {x, y}; }"
                     : "=l"(sum)
                     : "l"(address)
                     : "memory");
    else if (type == TUTTI_SWITCH_INT64)
        asm volatile("multimem.ld_reduce.relaxed.sys.global.add.u64 %0, [%1];" : "=l"(sum) : "l"(address) : "memory");
    else
        asm volatile("{ .reg .f64 x; multimem.ld_reduce.relaxed.sys.global.add.f64 x, [%1]; mov.b64 %0, x; }"
                     : "=l"(sum)
                     : "l"(address)
                     : "memory");
    return sum;
}

TUTTI_INLINE tutti_pair tutti_multimem_sum_(const char *address, tutti_switch_type type)
{
    tutti_pair sum;
    if (type == TUTTI_SWITCH_FLOAT32)
        TUTTI_SUM_VECTOR_("v4.f32", "f32");
    else if (type == TUTTI_SWITCH_FLOAT16)
        TUTTI_SUM_VECTOR_("acc::f32.v4.f16x2", "b32");
    else if (type == TUTTI_SWITCH_BFLOAT16)
        TUTTI_SUM_VECTOR_("acc::f32.v4.bf16x2", "b32");
    else
        sum = {tutti_multimem_sum_word_(address, type), tutti_multimem_sum_word_(address + 8, type)};
    return sum;
}

/* Only floats have a vector form, and a store leaves their bits alone. */
TUTTI_INLINE void tutti_multimem_store_(char *address, tutti_pair pair)
{
    asm volatile("{ .reg .f32 x, y, z, w; mov.b64 {x, y}, %1; mov.b64 {z, w}, %2;"
                 "multimem.st.relaxed.sys.global.v4.f32 [%0], {x, y, z, w}; }" ::"l"(address),
                 "l"(pair.low), "l"(pair.high)
                 : "memory");
}

#undef TUTTI_SUM_VECTOR_
#else
#define TUTTI_HAS_MULTIMEM 0
#endif

/* ---- Either. Both are relaxed, and `offset` is a multiple of 16. ---- */

TUTTI_INLINE tutti_pair tutti_multicast_sum(tutti_multicast multicast, tutti_u64 offset, tutti_switch_type type)
{
#if TUTTI_HAS_MULTIMEM
    if (multicast.address)
        return tutti_multimem_sum_(multicast.address + offset, type);
#endif
    return tutti_sum_copies_(multicast, offset, type);
}

TUTTI_INLINE void tutti_multicast_store(tutti_multicast multicast, tutti_u64 offset, tutti_pair pair)
{
#if TUTTI_HAS_MULTIMEM
    if (multicast.address)
        return tutti_multimem_store_(multicast.address + offset, pair);
#endif
    TUTTI_ROLLED_ for (int rank = 0; rank < multicast.size; rank++)
        tutti_store_pair_relaxed(multicast.routes[rank].data + offset, pair);
}

/* A copy has two addresses, its own and the switch's. Between accesses through one and through the other, some thread
 * on the chain of barriers and signals must call this. */
TUTTI_INLINE void tutti_multicast_fence(void)
{
#if TUTTI_HAS_MULTIMEM
    asm volatile("fence.proxy.alias;" ::: "memory");
#endif
}

#endif
