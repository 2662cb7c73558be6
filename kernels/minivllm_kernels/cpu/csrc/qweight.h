/* The layout of quantised weights. Each step of a panel holds one 32-bit word for every output.
 *
 * A group of inputs starts with a step of headers: a float32 scale whose lowest byte is the zero
 * point. The group's weights follow, four of 8 bits or eight of 4 bits to a word. Of eight, the
 * first four are the low nibbles of the word's bytes, and the last four are the high nibbles.
 */
#pragma once
#include "matmul.h"

#define QSTEP_BYTES (4 * PANEL)

INLINE int64_t pack_factor(int64_t dtype) { return dtype == INT4 ? 8 : 4; }

INLINE int64_t num_qsteps(const struct matrix *matrix) {
    return ceil_div(matrix->width, matrix->group_size) + matrix->width / pack_factor(matrix->dtype);
}

INLINE vec header_scale(uvec header) { return (vec)(header & ~255u); }
INLINE vec header_zero(uvec header) { return __builtin_convertvector((ivec)(header & 255), vec); }

INLINE vec word_float8(uvec words, int i) { return from_float8((ivec)(words << (24 - 8 * i)) >> 24); }

/* Dequantises weight `i` of each word. */
INLINE vec dequantize(int64_t dtype, uvec words, int i, vec scale, vec zero) {
    if (dtype == FLOAT8) return word_float8(words, i) * scale;
    uvec qweight = dtype == INT8 ? (words >> (8 * i)) & 255 : (words >> (i % 4 * 8 + i / 4 * 4)) & 15;
    return (__builtin_convertvector((ivec)qweight, vec) - zero) * scale;
}

/* Loads the inputs of the matrix's columns from `first` on. A padding column's input is zero. */
INLINE vec load_inputs(const struct matrix *matrix, const float *x, int64_t first, int64_t count) {
    if (!matrix->perm) return load_n(x + first, min(count, matrix->inputs - first), 0);
    vec value = splat(0);
    for (int i = 0; i < min(count, LANES); i++)
        if (matrix->perm[first + i] < matrix->inputs) value[i] = x[matrix->perm[first + i]];
    return value;
}
