/* fp8 weights in bfloat16 arithmetic. Every e4m3 value is exact in bfloat16, so a matrix with one scale
 * for each output is multiplied as pairs, and scaled afterwards.
 *
 * Layout of a panel: one step of headers, then words of two pairs each. See qweight.h.
 */
#pragma once
#include "matmul_dequant.h"

INLINE int fp8_in_pairs(const struct matrix *matrix) {
    int has_one_group = matrix->group_size >= matrix->width && !matrix->perm;
    return HAS_BF16_DOT && matrix->dtype == FLOAT8 && has_one_group;
}

INLINE vec fp8_pair(const char *from, int pair) {
    uvec words = (uvec)load(from);
    return (vec)((uvec)word_float8(words, 2 * pair) >> 16 | (uvec)word_float8(words, 2 * pair + 1));
}

INLINE void fp8_tile(int rows, struct tile tile) {
    vec acc[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0; k < tile.num_steps; k += 2) {
        tile.panel += QSTEP_BYTES;
        UNROLL for (int pair = 0; pair < 2; pair++) {
            vec low = fp8_pair(tile.panel, pair), high = fp8_pair(tile.panel + sizeof(vec), pair);
            prefetch_step(&tile, QSTEP_BYTES / 2);
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(tile.x[r * tile.x_stride + k + pair]);
                acc[r][0] = dot_bf16(input, low, acc[r][0]);
                acc[r][1] = dot_bf16(input, high, acc[r][1]);
            }
        }
    }
    store_tile(rows, &tile, acc);
}

static void run_fp8_tile(int64_t rows, const struct tile *tile) { WITH_ROWS(rows, MATMUL_ROWS, fp8_tile(ROWS, *tile)) }

static const struct microkernel fp8_microkernel = {run_fp8_tile, MATMUL_ROWS};

static void widen_fp8_panel(const struct matrix *matrix, const char *from, vec *to) {
    for (int64_t k = 0; k < matrix->inputs; k += 4, to += 4) {
        from += QSTEP_BYTES;
        UNROLL for (int pair = 0; pair < 2; pair++)
            UNROLL for (int half = 0; half < 2; half++) to[2 * pair + half] = fp8_pair(from + half * sizeof(vec), pair);
    }
}

static vec fp8_scales(const char *panel, int half) { return header_scale((uvec)load(panel + half * sizeof(vec))); }

static int fp8_matmul(const struct matmul_job *job, const struct microkernel *for_pairs, int threads) {
    const struct matrix *matrix = &job->matrix;
    int in_registers = for_pairs == &float_microkernel && !reuses_panels(job);
    int64_t steps = 2 * ceil_div(matrix->inputs, 4);
    return run_matmul((struct matmul_plan){
        .job = job, .microkernel = in_registers ? &fp8_microkernel : for_pairs, .num_steps = steps, .dtype = BFLOAT16,
        .panel_bytes = num_qsteps(matrix) * QSTEP_BYTES, .prepare_row = round_row, .x_stride = steps,
        .prepare_panel = in_registers ? NULL : widen_fp8_panel, .panel_scales = fp8_scales,
    }, threads);
}
