/* The vector layer. An isa_*.c file defines LANES, includes this, and fills in the primitives. */
#pragma once
#include "jobs.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

/* The primitives. The compiler fuses nothing by itself (-ffp-contract=off), so that every
 * specialisation of a loop rounds alike. */
INLINE vec splat(float value);
INLINE vec multiply_add(vec a, vec b, vec c);
INLINE uvec load_halves(const void *from); /* 16 bits, zero-extended */
INLINE vec load_float16(const void *from);
INLINE hvec to_float16(vec value);

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
INLINE int64_t size_of(int64_t dtype) { return dtype == FLOAT32 ? 4 : 2; }

INLINE vec load(const void *from) {
    vec value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, vec value) { __builtin_memcpy(to, &value, sizeof value); }

/* The first `count` lanes, or all if there are more. The others read as `fill`. */
INLINE vec load_some(const float *from, int64_t count, float fill) {
    if (count >= LANES) return load(from);
    vec value = splat(fill);
    for (int i = 0; i < count; i++) value[i] = from[i];
    return value;
}

INLINE void store_some(float *to, vec value, int64_t count) {
    if (count >= LANES) store(to, value);
    else for (int i = 0; i < count; i++) to[i] = value[i];
}

INLINE vec load_as(const void *from, int64_t dtype) {
    if (dtype == BFLOAT16) return (vec)(load_halves(from) << 16);
    return dtype == FLOAT16 ? load_float16(from) : load(from);
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE hvec to_bfloat16(vec value) {
    uvec bits = (uvec)choose(value == value, value, splat(__builtin_nanf("")));
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, hvec);
}

INLINE float sum_lanes(vec value) {
    float total = 0;
    UNROLL for (int i = 0; i < LANES; i++) total += value[i];
    return total;
}

/* The largest of `count` values; NaN is passed over. */
INLINE float largest(const float *values, int64_t count) {
    vec best = splat(-__builtin_inff());
    for (int64_t i = 0; i < count; i += LANES) {
        vec next = load_some(values + i, count - i, -__builtin_inff());
        best = choose(next > best, next, best);
    }
    float result = best[0];
    UNROLL for (int i = 1; i < LANES; i++) result = best[i] > result ? best[i] : result;
    return result;
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and a Taylor series for e^r. Good to about an ulp.
 * Gives 0 below -80, which keeps slow subnormal numbers out of later sums. NaN stays NaN. */
INLINE vec exponential(vec x) {
    const float to_integer = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    x = choose(x > 88.0f, splat(88.0f), x);
    vec shifted = multiply_add(x, splat(1.44269504f), splat(to_integer));
    vec n = shifted - to_integer;
    vec r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec series = splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(terms[i]));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return choose(x < -80.0f, splat(0), series * power);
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
#define ROWS_CASE(n, most, ...) \
    case n: if (n <= most) { enum { ROWS = n <= most ? n : 1 }; __VA_ARGS__; } break;
#define WITH_ROWS(value, most, ...)                                           \
    switch (value) {                                                          \
        ROWS_CASE(1, most, __VA_ARGS__) ROWS_CASE(2, most, __VA_ARGS__)       \
        ROWS_CASE(3, most, __VA_ARGS__) ROWS_CASE(4, most, __VA_ARGS__)       \
        ROWS_CASE(5, most, __VA_ARGS__) ROWS_CASE(6, most, __VA_ARGS__)       \
        ROWS_CASE(7, most, __VA_ARGS__) ROWS_CASE(8, most, __VA_ARGS__)       \
    }
