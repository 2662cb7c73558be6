/* The layout of a quantised matrix. A panel is a list of steps, each one 32-bit word for every output.
 *
 * A group of inputs starts with a step of headers: a float32 scale whose lowest byte is the zero
 * point. Then a word holds four codes of 8 bits, or eight of 4: its low nibbles come first.
 */
#pragma once
#include "product.h"

#define WORD_STEP (4 * PANEL)

INLINE int64_t codes_in_word(int64_t dtype) { return dtype == INT4 ? 8 : 4; }

INLINE int64_t word_steps(const struct matrix *matrix) {
    return ceil_div(matrix->width, matrix->group) + matrix->width / codes_in_word(matrix->dtype);
}

INLINE vec scale_of(uvec header) { return (vec)(header & ~255u); }
INLINE vec zero_of(uvec header) { return __builtin_convertvector((ivec)(header & 255), vec); }

/* The weights that the words hold at one place. */
INLINE vec widen(int64_t dtype, uvec words, int place, vec scale, vec zero) {
    if (dtype == FLOAT8) return from_float8((ivec)(words << (24 - 8 * place)) >> 24) * scale;
    uvec codes = dtype == INT8 ? words >> 8 * place & 255 : words >> (place % 4 * 8 + place / 4 * 4) & 15;
    return (__builtin_convertvector((ivec)codes, vec) - zero) * scale;
}

/* Inputs from `first` on, in the matrix's own order, with zeros past the last. */
INLINE vec load_inputs(const struct matrix *matrix, const float *x, int64_t first, int64_t count) {
    if (!matrix->order) return load_some(x + first, least(count, matrix->inputs - first), 0);
    vec value = splat(0);
    for (int i = 0; i < least(count, LANES); i++)
        if (matrix->order[first + i] < matrix->inputs) value[i] = x[matrix->order[first + i]];
    return value;
}
