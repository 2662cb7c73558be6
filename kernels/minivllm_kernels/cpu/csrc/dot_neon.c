/* The integer products again, for an Arm that has dot-product instructions. */
#ifdef __aarch64__
#include <arm_neon.h>

#include "neon.h"

INLINE ivec dot(int dtype, ivec sums, uvec codes, ivec inputs) {
    __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(signed_codes(dtype, codes)), "w"(inputs));
    return sums;
}

#include "integer.h"
const struct isa dot_neon = {"neon_dot", LANES, {INTEGER_KERNELS}};
#endif
