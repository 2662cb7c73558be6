/* The int8 kernels for AVX2 with AVX-VNNI. */
#include "jobs.h"
#ifdef HAS_AVX_VNNI
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,avxvnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,avxvnni,fma,f16c")
#endif

#include "avx2.h"

#define INT8_ROWS 6
#define DOT_OFFSET(dtype) 0
INLINE ivec dot_int8(int dtype, ivec acc, uvec qweight, ivec inputs) {
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)acc, (__m256i)qweight, (__m256i)inputs);
}

#include "matmul_blocks.h"
const struct isa ext_avx2_vnni = {"avx2_vnni", LANES, {INT8_KERNELS}};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
