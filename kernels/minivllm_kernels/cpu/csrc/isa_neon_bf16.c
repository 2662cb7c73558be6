/* All kernels for Arm with the BF16 and I8MM matrix instructions, as in Neoverse V1 and N2. */
#include "jobs.h"
#ifdef HAS_ARM_MMLA
#include <arm_neon.h>

#define HAS_BF16_DOT 1
#define HAS_DOTPROD
#include "neon.h"

INLINE vec dot_bf16(vec a, vec b, vec c) {
    __asm__(ALLOW("bf16") "bfdot %0.4s, %1.8h, %2.8h" : "+w"(c) : "w"(a), "w"(b));
    return c;
}

INLINE hvec to_bf16_pairs(vec value) {
    hvec pairs;
    __asm__(ALLOW("bf16") "bfcvtn %0.4h, %1.4s" : "=w"(pairs) : "w"(value));
    return pairs;
}

INLINE vec zip_bf16(const void *even, const void *odd) { return (vec)(load_u16(even) | load_u16(odd) << 16); }

#include "matmul_mmla.h"
#include "kernels.h"
const struct isa isa_neon_bf16 = {"neon_bf16", LANES, ALL_KERNELS()};
const struct isa ext_neon_i8mm = {"neon_i8mm", LANES, {INT8_KERNELS}};
#endif
