/* The primitives of AVX-512: 32 registers of 16 floats. */
#define LANES 16
#define MATMUL_ROWS 8
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 4
#include "vector.h"

INLINE vec splat(float value) { return _mm512_set1_ps(value); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec value, vec best) { return _mm512_max_ps(value, best); }
INLINE int any_lane(ivec mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
INLINE uvec load_u16(const void *from) { return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE ivec load_i8(const void *from) { return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE hvec to_float16(vec value) { return (hvec)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }

INLINE vec load_partial(const float *from, int64_t count, float fill) {
    return _mm512_mask_loadu_ps(splat(fill), count > 0 ? (1u << count) - 1 : 0, from);
}

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    return (uvec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

#ifndef HAS_VNNI
#define HAS_SHORT_DOT 1
INLINE ivec add_halves(ivec acc) { return (ivec)_mm512_madd_epi16((__m512i)acc, _mm512_set1_epi16(1)); }
INLINE ivec dot_short(ivec acc, uvec codes, ivec inputs) {
    return (ivec)_mm512_add_epi16((__m512i)acc, _mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs));
}
#endif

#define INT8_ROWS 8
#define DOT_OFFSET(dtype) 0
INLINE ivec dot_int8(int dtype, ivec acc, uvec qweight, ivec inputs) {
#ifdef HAS_VNNI
    /* With the intrinsic, gcc copies each accumulator before and after the instruction. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(qweight), "v"(inputs));
    return acc;
#else
    /* maddubs saturates at 16 bits, so an 8-bit weight goes in one nibble at a time. */
    for (int shift = 0; shift < (dtype == INT8 ? 8 : 4); shift += 4) {
        __m512i pairs = _mm512_maddubs_epi16((__m512i)((qweight >> shift) & 0x0f0f0f0f), (__m512i)inputs);
        acc = (ivec)_mm512_add_epi32((__m512i)acc, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1 << shift)));
    }
    return acc;
#endif
}
