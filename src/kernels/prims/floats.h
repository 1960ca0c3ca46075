/* Conversions between float32 and narrower floats, in plain arithmetic, for GPUs that have no instruction for them.
 * They round as tutti.h says. The host compiles them too, so that tests can try every value. */
#ifndef TUTTI_KERNELS_PRIMS_FLOATS_H
#define TUTTI_KERNELS_PRIMS_FLOATS_H

#include <stdbool.h>

#include "base/arithmetic.h"

#define FLOAT_SIGN 0x80000000U
#define FLOAT_INFINITY 0x7f800000U
#define FLOAT_NAN 0x7fffffffU

union float_bits {
    uint32_t bits;
    float value;
};

SHARED_FUNCTION float float_of(uint32_t bits)
{
    const union float_bits both = {bits};
    return both.value;
}

SHARED_FUNCTION uint32_t bits_of(float value)
{
    union float_bits both;
    both.value = value;
    return both.bits;
}

SHARED_FUNCTION uint32_t bfloat16_narrow(float value)
{
    const uint32_t bits = bits_of(value);
    return value != value ? FLOAT_NAN >> 16 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* An FNUZ format has no infinity and no -0, whose place its one NaN takes. Its bias is one more. */
struct float8_format {
    uint32_t fraction_bits;
    bool fnuz;
};

SHARED_FUNCTION uint32_t float8_bias(struct float8_format format)
{
    return (1U << (6 - format.fraction_bits)) - !format.fnuz;
}

SHARED_FUNCTION uint32_t float8_largest(struct float8_format format)
{
    return format.fnuz ? 0x7f : format.fraction_bits == 3 ? 0x7e : 0x7b;
}

/* Of the low byte. Put in a float32's place, it differs from its value by a power of two, even if it is subnormal. */
SHARED_FUNCTION float float8_widen(struct float8_format format, uint32_t byte)
{
    const uint32_t magnitude = byte & 0x7f, sign = byte << 24 & FLOAT_SIGN;
    const float finite =
        float_of(sign | magnitude << (23 - format.fraction_bits)) * float_of((254 - float8_bias(format)) << 23);
    if (format.fnuz)
        return (byte & 0xff) == 0x80 ? float_of(FLOAT_NAN) : finite;
    const bool infinite = format.fraction_bits == 2 && magnitude == 0x7c;
    return magnitude <= float8_largest(format) ? finite : float_of(infinite ? sign | FLOAT_INFINITY : FLOAT_NAN);
}

SHARED_FUNCTION uint32_t float8_narrow(struct float8_format format, float value)
{
    const uint32_t dropped = 23 - format.fraction_bits, rebias = (127 - float8_bias(format)) << 23;
    const uint32_t largest = (float8_largest(format) << dropped) + rebias, least_normal = rebias + (1U << 23);
    const uint32_t magnitude = bits_of(value) & ~FLOAT_SIGN, clamped = magnitude < largest ? magnitude : largest;
    /* Adding a number whose last place is the format's makes the processor round, and count those places. */
    const uint32_t binade = clamped < least_normal ? least_normal : clamped & FLOAT_INFINITY;
    const uint32_t shifter = binade + (dropped << 23);
    const uint32_t byte =
        bits_of(float_of(clamped) + float_of(shifter)) - shifter + ((binade - least_normal) >> dropped);
    if (magnitude > FLOAT_INFINITY)
        return format.fnuz ? 0x80 : 0x7f;
    return format.fnuz && !byte ? 0 : byte | (bits_of(value) & FLOAT_SIGN) >> 24;
}

#endif
