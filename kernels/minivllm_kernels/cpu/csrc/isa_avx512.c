/* All kernels for AVX-512. */
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

#include "avx512.h"
#include "kernels.h"
const struct isa isa_avx512 = {"avx512", LANES, ALL_KERNELS()};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
