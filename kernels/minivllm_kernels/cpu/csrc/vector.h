/* The SIMD layer that every kernel is written over.
 *
 * An instruction set defines these, includes this file, and then implements the primitives below:
 *   LANES                               floats in a vector;
 *   MATMUL_ROWS                         rows of a matmul tile;
 *   ATTENTION_ROWS, ATTENTION_VECTORS   the shape of an attention tile.
 * Tiles are as large as the registers allow.
 */
#pragma once
#include "jobs.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef int8_t bvec __attribute__((vector_size(LANES)));

/* The primitives. The compiler fuses nothing by itself (-ffp-contract=off), so that every
 * specialisation of a loop rounds alike. */
INLINE vec splat(float value);
INLINE vec fmadd(vec a, vec b, vec c);   /* a * b + c */
INLINE vec vec_max(vec value, vec best); /* `best` where `value` is NaN */
INLINE int any_lane(ivec mask);
INLINE vec load_partial(const float *from, int64_t count, float fill); /* count < LANES */
INLINE uvec load_u16(const void *from);
INLINE ivec load_i8(const void *from);
INLINE vec load_float16(const void *from);
INLINE hvec to_float16(vec value);
INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices); /* For each of a lane's four bytes. */

/* With HAS_BF16_DOT, a lane can hold a pair of bfloat16. dot_bf16 adds both products of a pair to
 * `c`, and zip_bf16 makes pairs out of two arrays. */
#ifndef HAS_BF16_DOT
#define HAS_BF16_DOT 0
INLINE vec dot_bf16(vec a, vec b, vec c) { __builtin_unreachable(); }
INLINE hvec to_bf16_pairs(vec value) { __builtin_unreachable(); }
INLINE vec zip_bf16(const void *even, const void *odd) { __builtin_unreachable(); }
#endif

#ifdef SCALAR_LOAD_PARTIAL
INLINE vec load_partial(const float *from, int64_t count, float fill) {
    vec value = splat(fill);
    for (int i = 0; i < count; i++) value[i] = from[i];
    return value;
}
#endif

#define NEG_INF (-__builtin_inff())

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
INLINE int64_t dtype_size(int64_t dtype) { return dtype == FLOAT32 ? 4 : (dtype == INT8 || dtype == FLOAT8 ? 1 : 2); }

INLINE vec load(const void *from) {
    vec value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, vec value) { __builtin_memcpy(to, &value, sizeof value); }

/* Loads min(count, LANES) floats. The other lanes hold `fill`. */
INLINE vec load_n(const float *from, int64_t count, float fill) {
    return count >= LANES ? load(from) : load_partial(from, count, fill);
}

INLINE void store_n(float *to, vec value, int64_t count) {
    if (count >= LANES) store(to, value);
    else for (int i = 0; i < count; i++) to[i] = value[i];
}

INLINE void store_or_add(float *to, vec value, int64_t count, int64_t add) {
    store_n(to, add ? value + load_n(to, count, 0) : value, count);
}

/* Decodes e4m3 from sign-extended bytes. Its exponent's bias is 120 less than that of float32. */
INLINE vec from_float8(ivec bytes) { return (vec)(((uvec)bytes << 20) & 0x87f00000u) * 0x1p120f; }

INLINE vec load_as(const void *from, int64_t dtype) {
    if (dtype == INT8) return __builtin_convertvector(load_i8(from), vec);
    if (dtype == FLOAT8) return from_float8(load_i8(from));
    if (dtype == BFLOAT16) return (vec)(load_u16(from) << 16);
    return dtype == FLOAT16 ? load_float16(from) : load(from);
}

INLINE vec blend(ivec mask, vec if_set, vec if_clear) {
    return (vec)((mask & (ivec)if_set) | (~mask & (ivec)if_clear));
}

INLINE ivec lane_numbers(void) {
    ivec numbers;
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

INLINE vec shuffle(vec value, ivec indices) {
#ifdef __clang__
    vec shuffled;
    UNROLL for (int i = 0; i < LANES; i++) shuffled[i] = value[indices[i]];
    return shuffled;
#else
    return __builtin_shuffle(value, indices);
#endif
}

/* Narrows in two conversions, because for a single one gcc moves the lanes one by one. */
INLINE bvec low_bytes(uvec words) { return __builtin_convertvector(__builtin_convertvector(words, hvec), bvec); }

/* Rounds to nearest, ties to even. */
INLINE hvec to_bfloat16(vec value) {
    uvec bits = (uvec)blend(value == value, value, splat(__builtin_nanf("")));
    return __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, hvec);
}

/* Adding this to a float rounds it to the nearest integer, and leaves that in the lowest bits. */
#define ROUND_MAGIC 0x1.8p23f

INLINE vec vec_abs(vec value) { return (vec)((uvec)value & 0x7fffffff); }

/* The scale that maps `amax` to `qmax`. It is never zero. */
INLINE float quant_scale(float amax, float qmax) { return (amax > 1e-30f ? amax : 1e-30f) / qmax; }

/* Encodes values up to 448 as e4m3. Adding 2^14 leaves a small value's count of 2^-9 in the lowest
 * bits, which is its subnormal form. */
INLINE uvec to_float8(vec value) {
    uvec bits = (uvec)vec_abs(value);
    uvec normal = (bits - (120 << 23) + 0x7ffff + ((bits >> 20) & 1)) >> 20;
    uvec magnitude = (uvec)blend((vec)bits < 0x1p-6f, (vec)((uvec)((vec)bits + 0x1p14f) & 15), (vec)normal);
    return magnitude | ((uvec)value >> 31 << 7);
}

typedef float vec4 __attribute__((vector_size(16)));

/* The two reductions fold a vector in halves, which is faster than a chain of LANES steps. */
INLINE float reduce_sum(vec value) {
    union { vec whole; vec4 quads[LANES / 4]; } split = {value};
    UNROLL for (int half = LANES / 8; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) split.quads[i] += split.quads[i + half];
    vec4 last = split.quads[0];
    return (last[0] + last[2]) + (last[1] + last[3]);
}

INLINE float reduce_max(vec value) {
    float lanes[LANES];
    store(lanes, value);
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) lanes[i] = lanes[i + half] > lanes[i] ? lanes[i + half] : lanes[i];
    return lanes[0];
}

/* The largest of `count` values, ignoring NaN. */
INLINE float row_max(const float *values, int64_t count) {
    vec max0 = splat(NEG_INF), max1 = max0;
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        max0 = vec_max(load(values + i), max0);
        max1 = vec_max(load(values + i + LANES), max1);
    }
    for (; i < count; i += LANES) max0 = vec_max(load_n(values + i, count - i, NEG_INF), max0);
    return reduce_max(vec_max(max1, max0));
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and a Taylor series for e^r. Good to a few ulps up to 88.
 * Gives 0 below -80, which keeps slow subnormal numbers out of later sums. NaN stays NaN. */
INLINE vec vec_exp(vec x) {
    const float magic = ROUND_MAGIC + 127; /* The lowest bits of `shifted` are the biased exponent of 2^n. */
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    vec shifted = fmadd(x, splat(1.44269504f), splat(magic));
    vec n = shifted - magic;
    vec r = fmadd(n, splat(-ln2_low), fmadd(n, splat(-ln2_high), x));
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec series = splat(1.0f / 720);
    UNROLL for (int i = 0; i < 6; i++) series = fmadd(series, r, splat(terms[i]));
    return (vec)((ivec)(series * (vec)((uvec)shifted << 23)) & ~(x < -80.0f));
}

/* A softmax before its division: writes e^((x - max) * scale), and returns the sum.
 * `out` is padded with zeros to a whole vector. */
INLINE float row_exp(const float *x, int64_t count, float max, float scale, float *out) {
    vec sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec weight = vec_exp((load_n(x + i, count - i, NEG_INF) - max) * scale);
        store(out + i, weight);
        sum += weight;
    }
    return reduce_sum(sum);
}

/* In place of C++ templates: a WITH_ macro runs its statement with a run-time value turned into
 * the constant DTYPE or ROWS, so that the loops of an inlined tile unroll into registers. */
#define WITH_DTYPE(value, ...)                                        \
    switch (value) {                                                  \
    case FLOAT32: { enum { DTYPE = FLOAT32 }; __VA_ARGS__; break; }   \
    case BFLOAT16: { enum { DTYPE = BFLOAT16 }; __VA_ARGS__; break; } \
    default: { enum { DTYPE = FLOAT16 }; __VA_ARGS__; break; }        \
    }
#define WITH_CACHE_DTYPE(value, ...)                                                               \
    if (HAS_BF16_DOT && value == BFLOAT16_PAIRS) { enum { DTYPE = BFLOAT16_PAIRS }; __VA_ARGS__; } \
    else if (value == INT8) { enum { DTYPE = INT8 }; __VA_ARGS__; }                                \
    else if (value == FLOAT8) { enum { DTYPE = FLOAT8 }; __VA_ARGS__; }                            \
    else WITH_DTYPE(value, __VA_ARGS__)
#define ROWS_CASE(n, max_rows, ...) \
    case n: if (n <= max_rows) { enum { ROWS = n <= max_rows ? n : 1 }; __VA_ARGS__; } break;
#define WITH_ROWS(value, max_rows, ...)                                         \
    switch (value) {                                                            \
        ROWS_CASE(1, max_rows, __VA_ARGS__) ROWS_CASE(2, max_rows, __VA_ARGS__) \
        ROWS_CASE(3, max_rows, __VA_ARGS__) ROWS_CASE(4, max_rows, __VA_ARGS__) \
        ROWS_CASE(5, max_rows, __VA_ARGS__) ROWS_CASE(6, max_rows, __VA_ARGS__) \
        ROWS_CASE(7, max_rows, __VA_ARGS__) ROWS_CASE(8, max_rows, __VA_ARGS__) \
    }
