/* The kernels for AVX-512 F, BW, VL and DQ. The BF16 extension is of no use: it flushes subnormals to zero. */
#include <immintrin.h>

#define VECTOR_BYTES 64
#include "kernels/prims/cpu/fold_vector.h"

INLINE vector widen_halves(vector halves, int part)
{
    __m512i all = (__m512i)halves;
    return (vector)_mm512_cvtph_ps(part ? _mm512_extracti64x4_epi64(all, 1) : _mm512_castsi512_si256(all));
}

INLINE vector narrow_halves(vector first, vector second)
{
    __m256i low = _mm512_cvtps_ph((__m512)first, _MM_FROUND_TO_NEAREST_INT);
    __m256i high = _mm512_cvtps_ph((__m512)second, _MM_FROUND_TO_NEAREST_INT);
    return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE vector join_words(vector low, vector high)
{
    return choose(splat(0xffff), low, high);
}

INLINE bool may_hold_nan(const vector floats[4])
{
    return !_mm512_kortestz(_mm512_cmp_ps_mask((__m512)floats[0], (__m512)floats[1], _CMP_UNORD_Q),
                            _mm512_cmp_ps_mask((__m512)floats[2], (__m512)floats[3], _CMP_UNORD_Q));
}

#define FOLD_TABLE fold_avx512_table
#include "kernels/prims/cpu/fold_kernels.h"
