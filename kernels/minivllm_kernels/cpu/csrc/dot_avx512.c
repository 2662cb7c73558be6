/* The integer kernels for AVX-512 with VNNI. */
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#endif

#define HAS_VNNI
#include "avx512.h"

INLINE ivec dot_int16(ivec acc, ivec weights, ivec inputs) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(acc) : "v"(weights), "v"(inputs));
    return acc;
}

#include "matmul_blocks.h"
#include "matmul_int16.h"
const struct isa ext_avx512_vnni = {"avx512_vnni", LANES, {INT8_KERNELS, [INT16_MATMUL] = int16_matmul}};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
