/* All kernels for AVX-512 BF16, whose vdpbf16ps adds two bfloat16 products to each float32 lane.
 * Every processor with AMX has it too, so those kernels are compiled here. */
#include "jobs.h"
#ifdef HAS_AVX512_BF16
#include <immintrin.h>
#include <sched.h>
#include <unistd.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,fma,f16c")
#endif

#define HAS_BF16_DOT 1
#define HAS_VNNI
#include "avx512.h"

INLINE vec dot_bf16(vec a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
INLINE hvec to_bf16_pairs(vec value) { return (hvec)_mm512_cvtneps_pbh(value); }

INLINE vec zip_bf16(const void *even, const void *odd) {
    const uvec order = (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x200000;
    return (vec)_mm512_permutex2var_epi16(_mm512_castsi256_si512(_mm256_loadu_si256(even)), (__m512i)order,
                                          _mm512_castsi256_si512(_mm256_loadu_si256(odd)));
}

#include "kernels.h"
const struct isa isa_avx512_bf16 = {"avx512_bf16", LANES, ALL_KERNELS()};

#ifdef HAS_AMX
#include "amx.h"
#include "kernels_amx.h"
#endif

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
