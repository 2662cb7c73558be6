/* The int8 kernels for Arm with the dot-product extension. */
#ifdef __aarch64__
#include <arm_neon.h>

#include "neon.h"

INLINE ivec dot_int8(int dtype, ivec acc, uvec qweight, ivec inputs) {
    __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
            : "+w"(acc) : "w"(to_signed(dtype, qweight)), "w"(inputs));
    return acc;
}

#include "matmul_int8.h"
const struct isa dot_neon = {"neon_dot", LANES, {INT8_KERNELS}};
#endif
