/* All kernels for 64-bit Arm. */
#ifdef __aarch64__
#include <arm_neon.h>

#include "neon.h"

INLINE ivec dot_int8(int dtype, ivec acc, uvec qweight, ivec inputs) {
    int8x16_t a = to_signed(dtype, qweight);
    int8x16_t b = (int8x16_t)inputs;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (ivec)vpadalq_s16((int32x4_t)acc, pairs);
}

#include "kernels.h"
const struct isa isa_neon = {"neon", LANES, ALL_KERNELS};
#endif
