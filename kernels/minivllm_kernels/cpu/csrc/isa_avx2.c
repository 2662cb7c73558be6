/* All kernels for AVX2. */
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "avx2.h"

#define INT8_ROWS 4
#define DOT_OFFSET(dtype) (dtype == INT8 ? 128 : 0)
/* maddubs saturates at 16 bits. 8-bit weights stay below that once their sign is moved to the input. */
INLINE ivec dot_int8(int dtype, ivec acc, uvec qweight, ivec inputs) {
    __m256i centred = (__m256i)(qweight ^ 0x80808080u);
    __m256i pairs = dtype == INT4
        ? _mm256_maddubs_epi16((__m256i)qweight, (__m256i)inputs)
        : _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)inputs, centred));
    return (ivec)_mm256_add_epi32((__m256i)acc, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

#define HAS_SHORT_DOT 1
INLINE ivec add_halves(ivec acc) { return (ivec)_mm256_madd_epi16((__m256i)acc, _mm256_set1_epi16(1)); }
INLINE ivec dot_short(ivec acc, uvec codes, ivec inputs) {
    return (ivec)_mm256_add_epi16((__m256i)acc, _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs));
}

INLINE ivec dot_int16(ivec acc, ivec weights, ivec inputs) {
    ivec products; /* With intrinsics, gcc keeps a tile's sums on the stack. */
    __asm__("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+x"(acc), "=&x"(products) : "x"(weights), "x"(inputs));
    return acc;
}

#include "kernels.h"
#include "matmul_int16.h"
const struct isa isa_avx2 = {"avx2", LANES, ALL_KERNELS([INT16_MATMUL] = int16_matmul)};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
