/* Weight-only quantisation: weights in the layout of qweight.h are dequantised in registers, and
 * multiplied by float32 inputs.
 *
 * Loop order in a tile: groups > words > the weights of a word > rows.
 */
#pragma once
#include "qweight.h"
#include "hadamard.h"

INLINE void dequant_tile(int rows, int dtype, struct tile tile, vec out[][2]) {
    vec acc[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0, width = tile.matrix->width; k < width;) {
        uvec low = (uvec)load(tile.panel), high = (uvec)load(tile.panel + sizeof(vec));
        vec scales[2] = {header_scale(low), header_scale(high)};
        vec zeros[2] = {header_zero(low), header_zero(high)};
        tile.panel += QSTEP_BYTES;
        prefetch_step(&tile, QSTEP_BYTES);
        for (int64_t end = min(k + tile.matrix->group_size, width); k < end; tile.panel += QSTEP_BYTES) {
            low = (uvec)load(tile.panel);
            high = (uvec)load(tile.panel + sizeof(vec));
            prefetch_step(&tile, QSTEP_BYTES);
            _Pragma("GCC unroll 2") for (int i = 0; i < pack_factor(dtype); i++, k++) {
                vec weight_low = dequantize(dtype, low, i, scales[0], zeros[0]);
                vec weight_high = dequantize(dtype, high, i, scales[1], zeros[1]);
                UNROLL for (int r = 0; r < rows; r++) {
                    vec input = splat(tile.x[r * tile.x_stride + k]);
                    acc[r][0] = fmadd(input, weight_low, acc[r][0]);
                    acc[r][1] = fmadd(input, weight_high, acc[r][1]);
                }
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) out[r][0] = acc[r][0], out[r][1] = acc[r][1];
}

static void dequant_microkernel(int64_t rows, struct tile tile, vec out[][2]) {
    int64_t dtype = tile.matrix->dtype;
    WITH_ROWS(rows, MATMUL_ROWS,
        if (dtype == FLOAT8) dequant_tile(ROWS, FLOAT8, tile, out);
        else if (dtype == INT8) dequant_tile(ROWS, INT8, tile, out);
        else dequant_tile(ROWS, INT4, tile, out))
}

static void permute_row(const struct matrix *matrix, const float *from, float *to) {
    for (int64_t k = 0; k < matrix->width; k += LANES) store(to + k, load_inputs(matrix, from, k, matrix->width - k));
}

static int dequant_matmul(const void *arguments, int threads) {
    const struct matmul_job *job = arguments;
    const struct matrix *matrix = &job->matrix;
    int in_order = !matrix->perm && matrix->width == matrix->inputs;
    return run_matmul((struct matmul_plan){
        .job = job, .microkernel = dequant_microkernel, .max_tile_rows = MATMUL_ROWS,
        .num_steps = num_qsteps(matrix), .step_bytes = QSTEP_BYTES,
        .prepare_row = in_order ? NULL : permute_row, .x_stride = matrix->width,
    }, threads);
}

/* Writes one output's weights in the order of the inputs. `out` is aligned, and holds `width` floats. */
static void dequantize_row(const struct matrix *matrix, int64_t row, float *out) {
    const char *step = matrix->weight + row / PANEL * num_qsteps(matrix) * QSTEP_BYTES
                     + row % PANEL / LANES * sizeof(vec);
    uvec header = {0}, words = {0};
    for (int64_t k = 0, i = 0, left_in_group = 0; k < matrix->width; k++, left_in_group--) {
        if (left_in_group == 0) {
            header = (uvec)load(step);
            step += QSTEP_BYTES;
            left_in_group = matrix->group_size;
        }
        if (i == 0) {
            words = (uvec)load(step);
            step += QSTEP_BYTES;
        }
        float weight = dequantize(matrix->dtype, words, i, header_scale(header), header_zero(header))[row % LANES];
        int64_t input = matrix->perm ? matrix->perm[k] : k;
        if (input < matrix->inputs) out[input] = weight;
        i = (i + 1) & (pack_factor(matrix->dtype) - 1);
    }
    if (matrix->rotated) hadamard_rotate((vec *)out, matrix->width);
}
