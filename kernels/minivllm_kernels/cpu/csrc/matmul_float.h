/* Matmul with float32, float16 or bfloat16 weights, accumulated in float32.
 *
 * Layout of a step:
 *   float32, float16        [half][lane], for one input;
 *   bfloat16                [lane][half], so that one load widens with a shift and a mask;
 *   bfloat16, HAS_BF16_DOT  [half][lane][2], for a pair of inputs, which are rounded to bfloat16 too.
 *
 * Loop order in a tile: steps > rows.
 */
#pragma once
#include "matmul.h"

INLINE int in_pairs(int64_t dtype) { return HAS_BF16_DOT && dtype == BFLOAT16; }
INLINE int64_t num_steps(const struct matrix *matrix) { return ceil_div(matrix->inputs, 1 + in_pairs(matrix->dtype)); }
INLINE int64_t step_bytes(int64_t dtype) { return PANEL * dtype_size(dtype) * (1 + in_pairs(dtype)); }

INLINE void load_step(const char *from, int64_t dtype, vec *low, vec *high) {
    if (in_pairs(dtype)) {
        *low = load(from);
        *high = load(from + sizeof(vec));
    } else if (dtype == BFLOAT16) {
        uvec halves = (uvec)load(from);
        *low = (vec)(halves << 16);
        *high = (vec)(halves & 0xffff0000u);
    } else {
        *low = load_as(from, dtype);
        *high = load_as(from + LANES * dtype_size(dtype), dtype);
    }
}

INLINE vec matmul_fma(int dtype, vec input, vec weights, vec acc) {
    return in_pairs(dtype) ? dot_bf16(input, weights, acc) : fmadd(input, weights, acc);
}

INLINE void float_tile(int rows, int dtype, struct tile tile) {
    vec acc[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0; k < tile.num_steps; k++, tile.panel += step_bytes(dtype)) {
        vec low, high;
        load_step(tile.panel, dtype, &low, &high);
        prefetch_step(&tile, step_bytes(dtype));
        UNROLL for (int r = 0; r < rows; r++) {
            vec input = splat(tile.x[r * tile.x_stride + k]);
            acc[r][0] = matmul_fma(dtype, input, low, acc[r][0]);
            acc[r][1] = matmul_fma(dtype, input, high, acc[r][1]);
        }
    }
    store_tile(rows, &tile, acc);
}

static void run_float_tile(int64_t rows, const struct tile *tile) {
    WITH_DTYPE(tile->dtype, WITH_ROWS(rows, MATMUL_ROWS, float_tile(ROWS, DTYPE, *tile)))
}

static const struct microkernel float_microkernel = {run_float_tile, MATMUL_ROWS};

/* Rounds to bfloat16, and pads with zeros to a whole vector of pairs. `to` may be `from`. */
INLINE void round_to_pairs(const float *from, float *to, int64_t count) {
    for (int64_t i = 0; i < round_up(count, 2 * LANES); i += LANES) {
        hvec pairs = to_bf16_pairs(load_n(from + i, count - i, 0));
        __builtin_memcpy(to + i / 2, &pairs, sizeof pairs);
    }
}

static void round_row(const struct matrix *matrix, const float *from, float *to) {
    round_to_pairs(from, to, matrix->inputs);
}

static int float_matmul(const struct matmul_job *job, const struct microkernel *microkernel, int threads) {
    const struct matrix *matrix = &job->matrix;
    return run_matmul((struct matmul_plan){
        .job = job, .microkernel = microkernel, .num_steps = num_steps(matrix), .dtype = matrix->dtype,
        .panel_bytes = num_steps(matrix) * step_bytes(matrix->dtype),
        .prepare_row = in_pairs(matrix->dtype) ? round_row : NULL, .x_stride = num_steps(matrix),
    }, threads);
}
