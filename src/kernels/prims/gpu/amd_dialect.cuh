/* The few of CUDA's names that the kernels use, for clang on AMD GPUs. ROCm's headers would supply them, but this way
 * the build needs no ROCm. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_AMD_DIALECT_CUH
#define TUTTI_KERNELS_PRIMS_GPU_AMD_DIALECT_CUH

#include <stdint.h>

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ __attribute__((always_inline)) inline
#define __launch_bounds__(threads, blocks) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
#define __double_as_longlong(value) __builtin_bit_cast(int64_t, value)
// NOLINTEND(bugprone-reserved-identifier)

struct dimension {
    uint32_t x;
};

/* From version 5 of the code object on, these follow a kernel's own arguments. */
struct hidden_arguments {
    uint32_t blocks[3];
    uint16_t threads[3];
};

#define HIDDEN_ARGUMENTS \
    ((const __attribute__((address_space(4))) hidden_arguments *)__builtin_amdgcn_implicitarg_ptr())
#define threadIdx (dimension{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (dimension{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (dimension{HIDDEN_ARGUMENTS->threads[0]})
#define gridDim (dimension{HIDDEN_ARGUMENTS->blocks[0]})

template <class A, class B>
static __device__ __forceinline__ auto min(A a, B b)
{
    using Both = decltype(+a + +b);
    return (Both)a < (Both)b ? (Both)a : (Both)b;
}

template <class A, class B>
static __device__ __forceinline__ auto max(A a, B b)
{
    using Both = decltype(+a + +b);
    return (Both)a > (Both)b ? (Both)a : (Both)b;
}

struct float2 {
    float x, y;
};

#endif
