/* Weight-only quantisation: weights in the layout of qweight.h or ggml.h, times float32 inputs.
 *
 * For a few rows, weights are dequantised in registers. For many, a task dequantises its panel once,
 * and the float microkernel does the same sums. ggml's types always take the second way.
 *
 * Loop order in a tile: groups > words > the weights of a word > rows.
 */
#pragma once
#include "matmul_float.h"
#include "ggml.h"
#include "hadamard.h"

#define WITH_QUANTIZED_DTYPE(value, ...)                            \
    if (value == FLOAT8) { enum { DTYPE = FLOAT8 }; __VA_ARGS__; }  \
    else if (value == INT8) { enum { DTYPE = INT8 }; __VA_ARGS__; } \
    else { enum { DTYPE = INT4 }; __VA_ARGS__; }

INLINE int reuses_panels(const struct matmul_job *job) { return job->rows > 2 * MATMUL_ROWS * job->matrix.num_experts; }

INLINE void dequant_tile(int rows, int dtype, struct tile tile) {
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
    store_tile(rows, &tile, acc);
}

static void run_dequant_tile(int64_t rows, const struct tile *tile) {
    WITH_ROWS(rows, MATMUL_ROWS, WITH_QUANTIZED_DTYPE(tile->dtype, dequant_tile(ROWS, DTYPE, *tile)))
}

static const struct microkernel dequant_microkernel = {run_dequant_tile, MATMUL_ROWS};

INLINE void dequantize_steps(int dtype, const struct matrix *matrix, const vec *from, vec *to) {
    for (int64_t k = 0, width = matrix->width; k < width;) {
        uvec headers[2] = {(uvec)load(from), (uvec)load(from + 1)};
        from += 2;
        for (int64_t end = min(k + matrix->group_size, width); k < end; k += pack_factor(dtype), from += 2)
            UNROLL for (int half = 0; half < 2; half++) {
                uvec words = (uvec)load(from + half);
                vec scale = header_scale(headers[half]), zero = header_zero(headers[half]);
                UNROLL for (int i = 0; i < pack_factor(dtype); i++)
                    to[2 * (k + i) + half] = dequantize(dtype, words, i, scale, zero);
            }
    }
}

static void dequantize_panel(const struct matrix *matrix, const char *from, vec *to) {
    WITH_QUANTIZED_DTYPE(matrix->dtype, dequantize_steps(DTYPE, matrix, (const vec *)from, to))
}

static void permute_row(const struct matrix *matrix, const float *from, float *to) {
    for (int64_t k = 0; k < matrix->width; k += LANES) store(to + k, load_inputs(matrix, from, k, matrix->width - k));
}

static int dequant_matmul(const struct matmul_job *job, int threads) {
    const struct matrix *matrix = &job->matrix;
    int in_order = !matrix->perm && matrix->width == matrix->inputs;
    struct matmul_plan plan = {
        .job = job, .microkernel = &dequant_microkernel, .num_steps = num_qsteps(matrix), .dtype = matrix->dtype,
        .panel_bytes = num_qsteps(matrix) * QSTEP_BYTES,
        .prepare_row = in_order ? NULL : permute_row, .x_stride = matrix->width,
    };
    if (reuses_panels(job)) {
        plan.prepare_panel = dequantize_panel;
        plan.microkernel = &float_microkernel;
        plan.num_steps = matrix->width;
        plan.dtype = FLOAT32;
    }
    return run_matmul(plan, threads);
}

static void dequantize_block_panel(const struct matrix *matrix, const char *from, vec *to) {
    WITH_BLOCK_TYPE(matrix->dtype, dequantize_blocks(DTYPE, matrix->inputs, from, to))
}

static int dequant_block_matmul(const struct matmul_job *job, int threads) {
    return run_matmul((struct matmul_plan){
        .job = job, .microkernel = &float_microkernel, .num_steps = job->matrix.inputs, .dtype = FLOAT32,
        .panel_bytes = block_panel_bytes(&job->matrix), .prepare_panel = dequantize_block_panel,
        .prepare_row = job->matrix.perm ? permute_row : NULL, .x_stride = job->matrix.inputs,
    }, threads);
}

/* As dequantize_row, but `out` must hold a whole panel. */
static void dequantize_block_row(const struct matrix *matrix, int64_t row, float *out) {
    dequantize_block_panel(matrix, matrix->weight + row / PANEL * block_panel_bytes(matrix), (vec *)out);
    for (int64_t k = 0; k < matrix->inputs; k++) out[k] = out[k * PANEL + row % PANEL];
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
