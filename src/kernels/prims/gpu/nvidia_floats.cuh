/* Floating-point operations for gpu/accumulator.cuh on NVIDIA GPUs. None is ever fused with another. The hardware's
 * NaNs are already those of tutti.h. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_NVIDIA_FLOATS_CUH
#define TUTTI_KERNELS_PRIMS_GPU_NVIDIA_FLOATS_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#define FOR_BOTH_FLOATS(name, of_floats, of_doubles) \
    DEVICE float name(float a, float b)              \
    {                                                \
        return of_floats(a, b);                      \
    }                                                \
    DEVICE double name(double a, double b)           \
    {                                                \
        return of_doubles(a, b);                     \
    }
FOR_BOTH_FLOATS(sum_of, __fadd_rn, __dadd_rn)
FOR_BOTH_FLOATS(product_of, __fmul_rn, __dmul_rn)
FOR_BOTH_FLOATS(quotient_of, __fdiv_rn, __ddiv_rn)
FOR_BOTH_FLOATS(lesser_of, fminf, fmin)
FOR_BOTH_FLOATS(greater_of, fmaxf, fmax)

DEVICE float root_of(float x)
{
    return __fsqrt_rn(x);
}

DEVICE float of_other_lane(float x, int distance)
{
    return __shfl_xor_sync(UINT32_MAX, x, distance);
}

DEVICE uint32_t narrow_float32(float x)
{
    return __float_as_uint(x);
}

DEVICE float2 widen_float16s(uint32_t bits)
{
    return __half22float2(__half2_raw{(uint16_t)bits, (uint16_t)(bits >> 16)});
}

DEVICE uint32_t narrow_float16s(float2 x)
{
    __half2_raw raw = __float22half2_rn(x);
    return (uint32_t)raw.y << 16 | raw.x; // NOLINT(clang-analyzer-core.*): CUDA's assembly sets both
}

DEVICE uint32_t narrow_bfloat16s(float2 x)
{
    __nv_bfloat162_raw raw = __float22bfloat162_rn(x);
    return (uint32_t)raw.y << 16 | raw.x; // NOLINT(clang-analyzer-core.*): CUDA's assembly sets both
}

/* Older GPUs have no such instructions. CUDA's emulation of them makes E4M3's kernels seven times as long. */
#if __CUDA_ARCH__ >= 890
#define CONVERTS_FLOAT8

template <int FRACTION_BITS>
DEVICE float2 widen_float8s(uint16_t bits)
{
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(bits, FRACTION_BITS == 3 ? __NV_E4M3 : __NV_E5M2));
}

template <int FRACTION_BITS>
DEVICE uint32_t narrow_float8s(float2 x)
{
    return __nv_cvt_float2_to_fp8x2(x, __NV_SATFINITE, FRACTION_BITS == 3 ? __NV_E4M3 : __NV_E5M2);
}
#endif

#endif
