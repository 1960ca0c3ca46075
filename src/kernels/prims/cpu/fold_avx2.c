/* The kernels for AVX2 with F16C. */
#include <immintrin.h>

#define VECTOR_BYTES 32
#include "kernels/prims/cpu/fold_vector.h"

INLINE vector widen_halves(vector halves, int part)
{
    __m256i all = (__m256i)halves;
    return (vector)_mm256_cvtph_ps(part ? _mm256_extracti128_si256(all, 1) : _mm256_castsi256_si128(all));
}

INLINE vector narrow_halves(vector first, vector second)
{
    return (vector)_mm256_set_m128i(_mm256_cvtps_ph((__m256)second, _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph((__m256)first, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vector join_words(vector low, vector high)
{
    return (vector)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa);
}

INLINE bool may_hold_nan(const vector floats[4])
{
    return _mm256_movemask_ps(_mm256_or_ps(_mm256_cmp_ps((__m256)floats[0], (__m256)floats[1], _CMP_UNORD_Q),
                                           _mm256_cmp_ps((__m256)floats[2], (__m256)floats[3], _CMP_UNORD_Q)));
}

#define FOLD_TABLE fold_avx2_table
#include "kernels/prims/cpu/fold_kernels.h"
