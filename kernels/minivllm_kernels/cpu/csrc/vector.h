/* The vector layer. An isa_*.c file defines LANES, includes this, and fills in the primitives. */
#pragma once
#include "jobs.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef int8_t bvec __attribute__((vector_size(LANES)));

/* The primitives. The compiler fuses nothing by itself (-ffp-contract=off), so that every
 * specialisation of a loop rounds alike. */
INLINE vec splat(float value);
INLINE vec multiply_add(vec a, vec b, vec c);
INLINE vec maximum(vec next, vec best); /* `best` where `next` is NaN */
INLINE int any_lane(ivec mask);
INLINE vec load_part(const float *from, int64_t count, float fill); /* Fewer than LANES */
INLINE uvec load_halves(const void *from); /* 16 bits, zero-extended */
INLINE ivec load_bytes(const void *from); /* 8 bits, sign-extended */
INLINE vec load_float16(const void *from);
INLINE hvec to_float16(vec value);

#ifndef MULTIPLIES_PAIRS
#define MULTIPLIES_PAIRS 0
INLINE vec multiply_pairs(vec a, vec b, vec c) { __builtin_unreachable(); }
INLINE hvec to_pairs(vec value) { __builtin_unreachable(); }
INLINE vec zip_pairs(const void *even, const void *odd) { __builtin_unreachable(); }
#endif

#ifdef PLAIN_LOAD_PART
INLINE vec load_part(const float *from, int64_t count, float fill) {
    vec value = splat(fill);
    for (int i = 0; i < count; i++) value[i] = from[i];
    return value;
}
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
INLINE int64_t size_of(int64_t dtype) { return dtype == FLOAT32 ? 4 : dtype == INT8 || dtype == FLOAT8 ? 1 : 2; }

INLINE vec load(const void *from) {
    vec value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, vec value) { __builtin_memcpy(to, &value, sizeof value); }

/* The first `count` lanes, or all if there are more. The others read as `fill`. */
INLINE vec load_some(const float *from, int64_t count, float fill) {
    return count >= LANES ? load(from) : load_part(from, count, fill);
}

INLINE void store_some(float *to, vec value, int64_t count) {
    if (count >= LANES) store(to, value);
    else for (int i = 0; i < count; i++) to[i] = value[i];
}

INLINE void store_or_add(float *to, vec value, int64_t count, int64_t add) {
    store_some(to, add ? value + load_some(to, count, 0) : value, count);
}

/* e4m3, from sign-extended bytes. Its exponent's bias is 120 less than that of float32. */
INLINE vec from_float8(ivec bytes) { return (vec)((uvec)bytes << 20 & 0x87f00000u) * 0x1p120f; }

INLINE vec load_as(const void *from, int64_t dtype) {
    if (dtype == INT8) return __builtin_convertvector(load_bytes(from), vec);
    if (dtype == FLOAT8) return from_float8(load_bytes(from));
    if (dtype == BFLOAT16) return (vec)(load_halves(from) << 16);
    return dtype == FLOAT16 ? load_float16(from) : load(from);
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec shuffle(vec value, ivec picks) {
#ifdef __clang__
    vec picked;
    UNROLL for (int i = 0; i < LANES; i++) picked[i] = value[picks[i]];
    return picked;
#else
    return __builtin_shuffle(value, picks);
#endif
}

/* Each lane's lowest byte. In one step, gcc would move the lanes one by one. */
INLINE bvec low_bytes(uvec words) { return __builtin_convertvector(__builtin_convertvector(words, hvec), bvec); }

INLINE hvec to_bfloat16(vec value) {
    uvec bits = (uvec)choose(value == value, value, splat(__builtin_nanf("")));
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, hvec);
}

/* Adding it rounds to the nearest integer, and leaves that in the lowest bits. */
#define TO_INTEGER 0x1.8p23f

INLINE vec magnitude(vec value) { return (vec)((uvec)value & 0x7fffffff); }
INLINE float scale_for(float peak, float top) { return (peak > 1e-30f ? peak : 1e-30f) / top; }

/* For values up to 448. Adding 2^14 leaves a small value's count of 2^-9, its subnormal form. */
INLINE uvec to_float8(vec value) {
    uvec bits = (uvec)magnitude(value), normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    uvec code = (uvec)choose((vec)bits < 0x1p-6f, (vec)((uvec)((vec)bits + 0x1p14f) & 15), (vec)normal);
    return code | (uvec)value >> 31 << 7;
}

/* These two fold a vector in halves, since a chain of LANES steps would take long. */
typedef float quad __attribute__((vector_size(16)));

INLINE float sum_lanes(vec value) {
    union { vec whole; quad parts[LANES / 4]; } split = {value};
    UNROLL for (int half = LANES / 8; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) split.parts[i] += split.parts[i + half];
    quad last = split.parts[0];
    return (last[0] + last[2]) + (last[1] + last[3]);
}

INLINE float largest_lane(vec value) {
    float lanes[LANES];
    store(lanes, value);
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) lanes[i] = lanes[i + half] > lanes[i] ? lanes[i + half] : lanes[i];
    return lanes[0];
}

/* The largest of `count` values; NaN is passed over. */
INLINE float largest(const float *values, int64_t count) {
    vec best = splat(-__builtin_inff()), other = best;
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        best = maximum(load(values + i), best), other = maximum(load(values + i + LANES), other);
    for (; i < count; i += LANES) best = maximum(load_some(values + i, count - i, -__builtin_inff()), best);
    return largest_lane(maximum(other, best));
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and a Taylor series for e^r. Good to a few ulps up to 88.
 * Gives 0 below -80, which keeps slow subnormal numbers out of later sums. NaN stays NaN. */
INLINE vec exponential(vec x) {
    const float to_integer = 0x1.8p23f + 127, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    vec shifted = multiply_add(x, splat(1.44269504f), splat(to_integer));
    vec n = shifted - to_integer;
    vec r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec series = splat(1.0f / 720);
    UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(terms[i]));
    return (vec)((ivec)(series * (vec)((uvec)shifted << 23)) & ~(x < -80.0f));
}

/* Writes e^((x - peak) * scale) and returns the sum. `out` is zero up to a whole vector. */
INLINE float exponentiate(const float *x, int64_t count, float peak, float scale, float *out) {
    vec total = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec weight = exponential((load_some(x + i, count - i, -__builtin_inff()) - peak) * scale);
        store(out + i, weight);
        total += weight;
    }
    return sum_lanes(total);
}

/* These turn a run-time value into a constant, so that loops unroll into registers. */
#define WITH_DTYPE(value, ...)                                                \
    switch (value) {                                                          \
    case FLOAT32: { enum { DTYPE = FLOAT32 }; __VA_ARGS__; break; }           \
    case BFLOAT16: { enum { DTYPE = BFLOAT16 }; __VA_ARGS__; break; }         \
    default: { enum { DTYPE = FLOAT16 }; __VA_ARGS__; break; }                \
    }
#define WITH_CACHE_TYPE(value, ...)                                           \
    if (MULTIPLIES_PAIRS && value == BFLOAT16_PAIRS) { enum { DTYPE = BFLOAT16_PAIRS }; __VA_ARGS__; } \
    else if (value == INT8) { enum { DTYPE = INT8 }; __VA_ARGS__; }           \
    else if (value == FLOAT8) { enum { DTYPE = FLOAT8 }; __VA_ARGS__; }       \
    else WITH_DTYPE(value, __VA_ARGS__)
#define ROWS_CASE(n, most, ...) \
    case n: if (n <= most) { enum { ROWS = n <= most ? n : 1 }; __VA_ARGS__; } break;
#define WITH_ROWS(value, most, ...)                                           \
    switch (value) {                                                          \
        ROWS_CASE(1, most, __VA_ARGS__) ROWS_CASE(2, most, __VA_ARGS__)       \
        ROWS_CASE(3, most, __VA_ARGS__) ROWS_CASE(4, most, __VA_ARGS__)       \
        ROWS_CASE(5, most, __VA_ARGS__) ROWS_CASE(6, most, __VA_ARGS__)       \
        ROWS_CASE(7, most, __VA_ARGS__) ROWS_CASE(8, most, __VA_ARGS__)       \
    }
