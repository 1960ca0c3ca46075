/* A vector of 16 bytes as float32 values, which each device supplies. `type` is a constant: float16, bfloat16 or
 * float32. The last fills half of a `struct values`, and the rest counts for nothing.
 *
 *   int           values_in(arithmetic, type)
 *   struct values widen_vector(arithmetic, type, vector)
 *   tutti_pair    narrow_vector(arithmetic, type, values)
 *   uint64_t      narrow_to_e4m3(arithmetic, type, values)        a byte for each
 *   float         sum_of_values(arithmetic, type, values)         in a fixed order
 *   float         largest_of_values(arithmetic, type, values)     of their magnitudes
 *   struct values EACH_VALUE(function, a, b)                      of sum_of, product_of or quotient_of
 *   struct values all_values(value) */
#ifndef TUTTI_KERNELS_NORM_VALUES_H
#define TUTTI_KERNELS_NORM_VALUES_H

#include "kernels/prims/floats.h"
#include "kernels/prims/moves.h"

enum { VECTOR_BYTES = sizeof(tutti_pair), MOST_VALUES = VECTOR_BYTES / 2 };

#if !ON_GPU
typedef float four_floats __attribute__((vector_size(VECTOR_BYTES)));
#endif

struct values {
#if ON_GPU
    float at[MOST_VALUES];
#else
    four_floats first, second; /* of a 16-bit type, the even elements and the odd ones */
#endif
};

#if ON_GPU
#include "kernels/norm/values_gpu.cuh"
#else
#include "kernels/norm/values_cpu.h"
#endif

#endif
