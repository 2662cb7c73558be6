/* The primitives of vector.h in plain C, for any LANES. */
#pragma once

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_max(vec value, vec best) { return blend(value > best, value, best); }

INLINE int any_lane(ivec mask) {
    int any = 0;
    UNROLL for (int i = 0; i < LANES; i++) any |= mask[i];
    return any;
}

INLINE uvec load_u16(const void *from) {
    hvec halves;
    __builtin_memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, uvec);
}

INLINE ivec load_i8(const void *from) {
    bvec bytes;
    __builtin_memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, ivec);
}

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    for (uint8_t *byte = (uint8_t *)&indices; byte < (uint8_t *)(&indices + 1); byte++) *byte = table[*byte];
    return indices;
}

#define DOT_OFFSET(dtype) 0
/* The product of two bytes fits in 16 bits, and every baseline has a 16-bit multiply. */
INLINE ivec dot_int8(int dtype, ivec acc, uvec qweight, ivec inputs) {
    typedef int16_t shorts __attribute__((vector_size(sizeof(vec))));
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
