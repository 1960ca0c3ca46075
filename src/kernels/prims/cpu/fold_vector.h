/* Vectors of VECTOR_BYTES, and what can be said of them in GCC's vector extensions alone. */
#ifndef TUTTI_KERNELS_PRIMS_CPU_FOLD_VECTOR_H
#define TUTTI_KERNELS_PRIMS_CPU_FOLD_VECTOR_H

#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

/* `vector` is any bits. A cast to one of the others keeps the bits, and chooses the lanes for one operation. */
typedef uint32_t vector __attribute__((vector_size(VECTOR_BYTES)));
typedef vector unaligned_vector __attribute__((aligned(1), may_alias));
typedef int8_t i8s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t u8s __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t i16s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t u16s __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t i32s __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t i64s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t u64s __attribute__((vector_size(VECTOR_BYTES)));
typedef float f32s __attribute__((vector_size(VECTOR_BYTES)));
typedef double f64s __attribute__((vector_size(VECTOR_BYTES)));

#define F32_SIGN 0x80000000U
#define F32_EXPONENT 0x7f800000U
#define F32_NAN 0x7fffffffU

INLINE vector splat(uint32_t bits)
{
    return (vector){0} + bits;
}

INLINE vector splat_float(float value)
{
    return (vector)((f32s){0} + value);
}

INLINE vector choose(vector mask, vector yes, vector no)
{
    return (yes & mask) | (no & ~mask);
}

/* For magnitudes of floats, which are ordered like their bits. */
INLINE vector below(vector a, vector b)
{
    return (vector)((i32s)a < (i32s)b);
}

/* The nearest float32, ties to even, that a narrower format can hold, but no greater in magnitude than `largest`. A
 * NaN stays as it is. */
INLINE vector round_to_format(vector value, int mantissa_bits, float least_normal, float largest)
{
    vector magnitude = value & ~F32_SIGN;
    vector clamped = choose(below(magnitude, splat_float(largest)), magnitude, splat_float(largest));
    vector binade =
        choose(below(clamped, splat_float(least_normal)), splat_float(least_normal), clamped & F32_EXPONENT);
    /* Adding a number whose last place is the format's last place makes the processor do the rounding. */
    f32s shifter = (f32s)(binade + ((23U - mantissa_bits) << 23));
    vector rounded = (vector)((f32s)clamped + shifter - shifter);
    return choose(below(splat(F32_EXPONENT), magnitude), value, rounded | (value & F32_SIGN));
}

#endif
