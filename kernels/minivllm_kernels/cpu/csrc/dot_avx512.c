/* The int8 kernels for AVX-512 with VNNI. */
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#endif

#define HAS_VNNI
#include "avx512.h"
#include "matmul_blocks.h"
const struct isa ext_avx512_vnni = {"avx512_vnni", LANES, {INT8_KERNELS}};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
