/* The integer products again, for AVX2 with AVX-VNNI. */
#include "jobs.h"
#ifdef HAS_AVX_VNNI
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,avxvnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,avxvnni,fma,f16c")
#endif

#include "avx2.h"

#define INTEGER_ROWS 6
#define DOT_OFFSET(dtype) 0
INLINE ivec dot(int dtype, ivec sums, uvec codes, ivec inputs) {
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)inputs);
}

#include "integer.h"
const struct isa dot_avx2 = {"avx2_vnni", LANES, {INTEGER_KERNELS}};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
