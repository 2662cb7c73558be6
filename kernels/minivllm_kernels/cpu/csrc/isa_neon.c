/* NEON, which every 64-bit Arm has: 32 registers of 4 floats. */
#ifdef __aarch64__
#include <arm_neon.h>

#define LANES 4
#define MATMUL_ROWS 8
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 4
#define PLAIN_LOAD_PART
#include "vector.h"

INLINE vec splat(float value) { return (vec)vdupq_n_f32(value); }
INLINE vec multiply_add(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vec maximum(vec next, vec best) { return choose(next > best, next, best); }
INLINE int any_lane(ivec mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE uvec load_halves(const void *from) { return (uvec)vmovl_u16(vld1_u16(from)); }
INLINE vec load_float16(const void *from) { return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE hvec to_float16(vec value) { return (hvec)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)value)); }

#include "kernels.h"
const struct isa isa_neon = {"neon", LANES, ALL_KERNELS};
#endif
