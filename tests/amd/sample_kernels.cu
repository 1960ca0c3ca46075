/* The kernels for one arithmetic and one width. That shows what a target does with them in a tenth of the time. */
#ifdef __HIP__ /* check_assembly.py reads a kernel of each family */
#undef TUTTI_FEW_KERNELS
#endif
#include "abi/kernels.h"

#undef EACH_ARITHMETIC
#define EACH_ARITHMETIC(K, ...) K(_bfloat16, InPairs<Bfloat16>, 0, __VA_ARGS__)
#undef EACH_SWITCH_TYPE
#define EACH_SWITCH_TYPE EACH_ARITHMETIC
#undef EACH_MOE
#define EACH_MOE(K, ...) K(_copy, Words, 0, __VA_ARGS__) EACH_ARITHMETIC(K, __VA_ARGS__)
#undef EACH_NORM_TYPE
#define EACH_NORM_TYPE EACH_ARITHMETIC
#undef EACH_UNROLLED_NORM
#define EACH_UNROLLED_NORM EACH_UNROLLED
#undef EACH_UNROLLED
#define EACH_UNROLLED(K, ...) K(_bfloat16_8, InPairs<Bfloat16>, 8, __VA_ARGS__)

#include "kernels/all.h"
#include "kernels/entry.cuh"

FOR_EACH_KERNEL_FAMILY(GPU_FAMILY)
