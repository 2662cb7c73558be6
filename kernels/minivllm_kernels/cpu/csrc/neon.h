/* The primitives of NEON, which every 64-bit Arm has: 32 registers of 4 floats. */
#define LANES 4
#define MATMUL_ROWS 8
#define INT8_ROWS 8
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 4
#define SCALAR_LOAD_PARTIAL
#define DOT_OFFSET(dtype) (dtype == INT8 ? 128 : 0)
#include "vector.h"

INLINE vec splat(float value) { return (vec)vdupq_n_f32(value); }
INLINE vec fmadd(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vec vec_max(vec value, vec best) { return blend(value > best, value, best); }
INLINE int any_lane(ivec mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE uvec load_u16(const void *from) { return (uvec)vmovl_u16(vld1_u16(from)); }
INLINE vec load_float16(const void *from) { return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE hvec to_float16(vec value) { return (hvec)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)value)); }

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) { return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices); }

INLINE ivec load_i8(const void *from) {
    uint32_t word;
    __builtin_memcpy(&word, from, 4);
    return (ivec)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word))));
}

/* Lets the assembler take an extension's instructions. With GCC, `.arch` holds for the rest of the file,
 * and would take away what -mcpu gave, such as SVE. These two features imply Armv8.2. */
#if !defined(__clang__) && (defined(__ARM_FEATURE_DOTPROD) || defined(__ARM_FEATURE_SVE))
#define ALLOW(extension) ".arch_extension " extension "\n"
#else
#define ALLOW(extension) ".arch armv8.2-a+" extension "\n"
#endif

/* Arm multiplies signed bytes, so 8-bit weights lose DOT_OFFSET. */
INLINE int8x16_t to_signed(int dtype, uvec qweight) {
    return (int8x16_t)(dtype == INT8 ? qweight ^ 0x80808080u : qweight);
}

INLINE ivec dot_int8(int dtype, ivec acc, uvec qweight, ivec inputs) {
#ifdef HAS_DOTPROD
    __asm__(ALLOW("dotprod") "sdot %0.4s, %1.16b, %2.16b"
            : "+w"(acc) : "w"(to_signed(dtype, qweight)), "w"(inputs));
    return acc;
#else
    int8x16_t a = to_signed(dtype, qweight);
    int8x16_t b = (int8x16_t)inputs;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (ivec)vpadalq_s16((int32x4_t)acc, pairs);
#endif
}
