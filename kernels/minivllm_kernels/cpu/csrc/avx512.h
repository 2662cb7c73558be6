/* The primitives of AVX-512: 32 registers of 16 floats. */
#define LANES 16
#define MATMUL_ROWS 8
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 4
#include "vector.h"

INLINE vec splat(float value) { return _mm512_set1_ps(value); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec maximum(vec next, vec best) { return _mm512_max_ps(next, best); }
INLINE int any_lane(ivec mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
INLINE uvec load_halves(const void *from) { return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE hvec to_float16(vec value) { return (hvec)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }

INLINE vec load_part(const float *from, int64_t count, float fill) {
    return _mm512_mask_loadu_ps(splat(fill), count > 0 ? (1u << count) - 1 : 0, from);
}
