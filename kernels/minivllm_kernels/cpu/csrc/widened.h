/* Quantised weights, widened in registers and multiplied in float32. */
#pragma once
#include "codes.h"
#include "rotation.h"

INLINE void widened_tile(int rows, int dtype, struct tile tile, vec sums[][2]) {
    vec acc[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0, width = tile.matrix->width; k < width;) {
        uvec low = (uvec)load(tile.panel), high = (uvec)load(tile.panel + sizeof(vec));
        vec scales[2] = {scale_of(low), scale_of(high)}, zeros[2] = {zero_of(low), zero_of(high)};
        tile.panel += WORD_STEP, fetch_ahead(&tile, WORD_STEP);
        for (int64_t end = least(k + tile.matrix->group, width); k < end; tile.panel += WORD_STEP) {
            low = (uvec)load(tile.panel), high = (uvec)load(tile.panel + sizeof(vec));
            fetch_ahead(&tile, WORD_STEP);
            _Pragma("GCC unroll 2") for (int place = 0; place < codes_in_word(dtype); place++, k++) {
                vec first = widen(dtype, low, place, scales[0], zeros[0]);
                vec second = widen(dtype, high, place, scales[1], zeros[1]);
                UNROLL for (int r = 0; r < rows; r++) {
                    vec input = splat(tile.x[r * tile.stride + k]);
                    acc[r][0] = multiply_add(input, first, acc[r][0]);
                    acc[r][1] = multiply_add(input, second, acc[r][1]);
                }
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = acc[r][0], sums[r][1] = acc[r][1];
}

static void multiply_widened(int64_t rows, struct tile tile, vec sums[][2]) {
    int64_t dtype = tile.matrix->dtype;
    WITH_ROWS(rows, MATMUL_ROWS,
        if (dtype == FLOAT8) widened_tile(ROWS, FLOAT8, tile, sums);
        else if (dtype == INT8) widened_tile(ROWS, INT8, tile, sums);
        else widened_tile(ROWS, INT4, tile, sums))
}

static void reorder_row(const struct matrix *matrix, const float *from, float *to) {
    for (int64_t k = 0; k < matrix->width; k += LANES) store(to + k, load_inputs(matrix, from, k, matrix->width - k));
}

static int widened_matmul(const void *arguments, int threads) {
    const struct matmul_job *job = arguments;
    const struct matrix *matrix = &job->matrix;
    int in_place = !matrix->order && matrix->width == matrix->inputs;
    return run_product((struct product){job, multiply_widened, MATMUL_ROWS, word_steps(matrix), WORD_STEP,
                                        in_place ? 0 : reorder_row, matrix->width}, threads);
}

/* `out` has room for `width` floats, and is aligned as a vector. */
static void widen_row(const struct matrix *matrix, int64_t row, float *out) {
    const char *step = matrix->weight + row / PANEL * word_steps(matrix) * WORD_STEP + row % PANEL / LANES * sizeof(vec);
    uvec header = {0}, words = {0};
    for (int64_t k = 0, place = 0, left = 0; k < matrix->width; k++, left--) {
        if (left == 0) header = (uvec)load(step), step += WORD_STEP, left = matrix->group;
        if (place == 0) words = (uvec)load(step), step += WORD_STEP;
        float weight = widen(matrix->dtype, words, place, scale_of(header), zero_of(header))[row % LANES];
        int64_t input = matrix->order ? matrix->order[k] : k;
        if (input < matrix->inputs) out[input] = weight;
        place = (place + 1) & (codes_in_word(matrix->dtype) - 1);
    }
    if (matrix->rotated) rotate_blocks((vec *)out, matrix->width);
}
