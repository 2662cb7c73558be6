/* Matmul of 16-bit integers, of which AVX2 and VNNI multiply twice as many as floats.
 *
 * Each row of the input and of the weights is scaled to a length of at most 2^15.5. No dot product is
 * larger than the product of the lengths, so a sum is exact in int32. Rounding costs about what float16 does.
 *
 * A panel is a step of scales, and then a step for each pair of inputs. A row is its pairs, and then its scale.
 * The instruction set defines dot_int16(acc, weights, inputs), which adds two products to each lane.
 */
#pragma once
#include "matmul.h"

#define INT16_LENGTH 46000.0f /* As in repack.py. It leaves room for rounding up. */

static void int16_row(const struct matrix *matrix, const float *from, float *to) {
    int64_t count = matrix->inputs;
    vec squares = splat(0), amax = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_n(from + i, count - i, 0);
        squares = fmadd(value, value, squares);
        amax = vec_max(vec_abs(value), amax);
    }
    float for_largest = quant_scale(reduce_max(amax), 32767);
    float for_length = __builtin_sqrtf(reduce_sum(squares)) / INT16_LENGTH;
    float scale = for_largest > for_length ? for_largest : for_length; /* A NaN reaches the outputs. */
    float inverse = 1 / scale;
    for (int64_t i = 0; i < count; i += LANES) {
        hvec rounded = __builtin_convertvector((uvec)(load_n(from + i, count - i, 0) * inverse + ROUND_MAGIC), hvec);
        __builtin_memcpy(to + i / 2, &rounded, sizeof rounded);
    }
    to[ceil_div(count, 2)] = scale;
}

INLINE void int16_tile(int rows, struct tile tile) {
    ivec dots[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = (ivec){0};
    const char *step = tile.panel + 2 * sizeof(vec);
    NO_UNROLL for (int64_t k = 0; k < tile.num_steps; k++, step += 2 * sizeof(vec)) {
        ivec low = (ivec)load(step), high = (ivec)load(step + sizeof(vec));
        UNROLL for (int r = 0; r < rows; r++) {
            ivec pair = (ivec)splat(tile.x[r * tile.x_stride + k]);
            dots[r][0] = dot_int16(dots[r][0], low, pair);
            dots[r][1] = dot_int16(dots[r][1], high, pair);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < 2; half++) {
            vec scales = load(tile.panel + half * sizeof(vec)) * tile.x[r * tile.x_stride + tile.num_steps];
            store(tile.out + r * tile.out_stride + half * LANES, __builtin_convertvector(dots[r][half], vec) * scales);
        }
}

static void run_int16_tile(int64_t rows, const struct tile *tile) {
    WITH_ROWS(rows, MATMUL_ROWS, int16_tile(ROWS, *tile))
}

static int int16_matmul(const void *arguments, int threads) {
    static const struct microkernel microkernel = {run_int16_tile, MATMUL_ROWS};
    const struct matmul_job *job = arguments;
    int64_t steps = ceil_div(job->matrix.inputs, 2);
    return run_matmul((struct matmul_plan){
        .job = job, .microkernel = &microkernel, .num_steps = steps, .panel_bytes = (1 + steps) * 2 * sizeof(vec),
        .prepare_row = int16_row, .x_stride = steps + LANES,
    }, threads);
}
