/* All kernels for any processor. The compiler maps vectors of 4 floats onto its baseline instructions. */
#define LANES 4
#define MATMUL_ROWS 4
#define ATTENTION_ROWS 4
#define ATTENTION_VECTORS 2
#define SCALAR_LOAD_PARTIAL
#include "vector.h"

INLINE vec splat(float value) { return (vec){value, value, value, value}; }
INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_max(vec value, vec best) { return blend(value > best, value, best); }
INLINE int any_lane(ivec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE uvec load_u16(const void *from) {
    hvec halves;
    __builtin_memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, uvec);
}

INLINE ivec load_i8(const void *from) {
    const int8_t *bytes = from;
    return (ivec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

#define INT8_ROWS 4
#define DOT_OFFSET(dtype) 0
/* The product of two bytes fits in 16 bits, and every baseline has a 16-bit multiply. */
INLINE ivec dot_int8(int dtype, ivec acc, uvec qweight, ivec inputs) {
    typedef int16_t shorts __attribute__((vector_size(16)));
    UNROLL for (int shift = 0; shift <= 8; shift += 8) {
        shorts factors = (shorts)((uvec)inputs << (8 - shift)) >> 8;
        ivec products = (ivec)((shorts)((qweight >> shift) & 0x00ff00ff) * factors);
        acc = (ivec)((uvec)acc + (uvec)((products >> 16) + ((ivec)((uvec)products << 16) >> 16)));
    }
    return acc;
}

/* The exponents' biases differ by 112. A subnormal half is its mantissa times 2^-24. */
INLINE vec load_float16(const void *from) {
    ivec halves = (ivec)load_u16(from);
    ivec magnitude = halves & 0x7fff;
    ivec normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
    vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24f;
    return (vec)((uvec)blend(magnitude < 0x400, subnormal, (vec)normal) | ((uvec)halves >> 15 << 31));
}

/* Rounds to nearest, ties to even. Adding 0.5 leaves a small value's count of 2^-24 in the
 * low bits, which is its subnormal form. */
INLINE hvec to_float16(vec value) {
    uvec bits = (uvec)value & 0x7fffffff;
    vec magnitude = (vec)bits;
    vec half = (vec)((bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13);
    half = blend(magnitude < 0x1p-14f, (vec)((uvec)(magnitude + 0.5f) & 0x7ff), half);
    half = blend(magnitude >= 65520.0f, (vec)((uvec){0} + 0x7c00), half);
    half = blend(magnitude != magnitude, (vec)((uvec){0} + 0x7e00), half);
    return __builtin_convertvector((uvec)half | ((uvec)value >> 31 << 15), hvec);
}

#include "kernels.h"
const struct isa isa_portable = {"portable", LANES, ALL_KERNELS};
