/* The primitives of AVX2: 16 registers of 8 floats. */
#define LANES 8
#define MATMUL_ROWS 6
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 2
#define SCALAR_LOAD_PARTIAL
#include "vector.h"

INLINE vec splat(float value) { return _mm256_set1_ps(value); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec value, vec best) { return _mm256_max_ps(value, best); }
INLINE int any_lane(ivec mask) { return _mm256_movemask_ps((vec)mask) != 0; }
INLINE uvec load_u16(const void *from) { return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE hvec to_float16(vec value) { return (hvec)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
INLINE ivec load_i8(const void *from) { return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    return (uvec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
}
