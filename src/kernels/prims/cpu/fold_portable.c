/* The kernels for any processor: SSE2 on x86-64, and NEON on Arm. */
#define VECTOR_BYTES 16
#include "kernels/prims/cpu/fold_vector.h"

#ifdef __aarch64__
#include <arm_neon.h>

INLINE vector widen_halves(vector halves, int part)
{
    float16x8_t all = (float16x8_t)halves;
    return (vector)(part ? vcvt_high_f32_f16(all) : vcvt_f32_f16(vget_low_f16(all)));
}

INLINE vector narrow_halves(vector first, vector second)
{
    return (vector)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)first), (float32x4_t)second);
}
#else
#define HALF_REBIAS ((127U - 15) << 23)

/* A half's subnormals count in units of 2^-24, and so does the last place of 0.5f. */
INLINE vector widen_halves(vector halves, int part)
{
    vector half = part ? halves >> 16 : halves & 0xffff;
    vector magnitude = half & 0x7fff;
    vector subnormal = (vector)((f32s)(magnitude | splat_float(0.5F)) - 0.5F);
    vector finite = choose(below(magnitude, splat(0x400)), subnormal, (magnitude << 13) + HALF_REBIAS);
    return finite | (below(splat(0x7bff), magnitude) & F32_EXPONENT) | (half ^ magnitude) << 16;
}

/* Not inlined: it is long, and most of the file would be copies of it. */
static __attribute__((noinline)) vector narrow_half(vector value)
{
    /* 65536 is encoded as infinity. */
    vector magnitude = round_to_format(value, 10, 0x1p-14F, 65536) & ~F32_SIGN;
    vector subnormal = (vector)((f32s)magnitude + 0.5F) - splat_float(0.5F);
    vector half = choose(below(magnitude, splat_float(0x1p-14F)), subnormal, (magnitude - HALF_REBIAS) >> 13);
    return ((half | below(splat(F32_EXPONENT), magnitude)) & 0x7fff) | (value & F32_SIGN) >> 16;
}

INLINE vector narrow_halves(vector first, vector second)
{
    return narrow_half(first) | narrow_half(second) << 16;
}
#endif

INLINE vector join_words(vector low, vector high)
{
    return choose(splat(0xffff), low, high);
}

INLINE bool may_hold_nan(const vector floats[4])
{
    (void)floats;
    return true;
}

#define FOLD_TABLE fold_portable_table
#include "kernels/prims/cpu/fold_kernels.h"
