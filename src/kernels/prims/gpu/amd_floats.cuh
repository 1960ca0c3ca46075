/* Floating-point operations for gpu/accumulator.cuh on AMD GPUs. The build forbids fusing them. The hardware passes a
 * NaN's payload on, so narrowing replaces it. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_AMD_FLOATS_CUH
#define TUTTI_KERNELS_PRIMS_GPU_AMD_FLOATS_CUH

DEVICE auto sum_of(auto a, auto b)
{
    return a + b;
}

DEVICE auto product_of(auto a, auto b)
{
    return a * b;
}

DEVICE auto quotient_of(auto a, auto b)
{
    return a / b;
}

/* The instructions put -0 below +0, but ignore only a quiet NaN. */
DEVICE auto lesser_of(auto a, auto b)
{
    return __builtin_elementwise_min(__builtin_elementwise_canonicalize(a), __builtin_elementwise_canonicalize(b));
}

DEVICE auto greater_of(auto a, auto b)
{
    return __builtin_elementwise_max(__builtin_elementwise_canonicalize(a), __builtin_elementwise_canonicalize(b));
}

DEVICE float root_of(float x)
{
    return __builtin_sqrtf(x);
}

DEVICE float of_other_lane(float x, int distance)
{
    return float_of(__builtin_amdgcn_ds_bpermute((int)(threadIdx.x % WARP ^ distance) * 4, (int)bits_of(x)));
}

DEVICE uint32_t narrow_float32(float x)
{
    return x != x ? FLOAT_NAN : bits_of(x);
}

DEVICE float2 widen_float16s(uint32_t bits)
{
    return {(float)__builtin_bit_cast(_Float16, (uint16_t)bits),
            (float)__builtin_bit_cast(_Float16, (uint16_t)(bits >> 16))};
}

DEVICE uint32_t narrow_float16(float x)
{
    return x != x ? FLOAT_NAN >> 16 : __builtin_bit_cast(uint16_t, (_Float16)x);
}

DEVICE uint32_t narrow_float16s(float2 x)
{
    return narrow_float16(x.y) << 16 | narrow_float16(x.x);
}

DEVICE uint32_t narrow_bfloat16s(float2 x)
{
    return bfloat16_narrow(x.y) << 16 | bfloat16_narrow(x.x);
}

#endif
