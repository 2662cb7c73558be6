/* AVX-512: 32 registers of 16 floats. */
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

#define LANES 16
#define MATMUL_ROWS 8
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 4
#include "vector.h"

INLINE vec splat(float value) { return _mm512_set1_ps(value); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE uvec load_halves(const void *from) { return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE hvec to_float16(vec value) { return (hvec)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }

#include "kernels.h"
const struct isa isa_avx512 = {"avx512", LANES, ALL_KERNELS};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
