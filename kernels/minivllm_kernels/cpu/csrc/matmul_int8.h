/* W8A8 and W4A8: integer weights in the layout of qweight.h, times inputs that are quantised to int8.
 *
 * A few inputs are far larger than the rest, so each block of up to 64 has its own scale, as in
 * llama.cpp's Q8_1. A Hadamard rotation evens the inputs out, and so allows longer, faster blocks.
 *
 * Layout of a quantised row: [width] int8, then each block's scale, then each group's sum.
 * Loop order in a tile: groups > blocks > words > rows. A block is summed exactly, in int32.
 *
 * The instruction set defines:
 *   dot_int8(dtype, acc, qweight, inputs)  adds four products of bytes to each lane;
 *   DOT_OFFSET(dtype)                      what dot_int8 subtracts from each weight first;
 *   INT8_ROWS                              the rows of a tile.
 */
#pragma once
#include "qweight.h"
#include "hadamard.h"

#ifndef DOT_BLOCK_OF_ROWS /* matmul_mmla.h has faster ones. */
#define DOT_BLOCK_OF_ROWS dot_block
#ifdef HAS_SHORT_DOT /* No kernel can beat this form, which matmul_blocks.h uses. */
#define PEAK_INT8(acc, qweight) dot_short(acc, qweight, acc)
#else
#define PEAK_INT8(acc, qweight) dot_int8(INT8, acc, qweight, acc)
#endif
#endif

#define MAX_BLOCK 64 /* MAX_BLOCK_K of quantised.py. */
#define MAX_ROTATED_BLOCK 256

/* The largest power of two that divides a group. Groups are multiples of 16, so this is whole vectors. */
INLINE int64_t min_block_len(const struct matrix *matrix) {
    return min(MAX_BLOCK, matrix->group_size & -matrix->group_size);
}

INLINE int64_t next_block_len(const struct matrix *matrix, int64_t left_in_group) {
    return matrix->rotated ? min(MAX_ROTATED_BLOCK, left_in_group) : min_block_len(matrix);
}

static void quantize_row(const struct matrix *matrix, const float *from, float *to) {
    int64_t width = matrix->width;
    float *block_scale = to + width / 4;
    float *group_sum = block_scale + width / min_block_len(matrix);
    for (int64_t k = 0; k < width; group_sum++) {
        vec sum = splat(0); /* The sum also carries any NaN into the outputs. */
        for (int64_t end = min(k + matrix->group_size, width), len; k < end; k += len, block_scale++) {
            vec values[MAX_ROTATED_BLOCK / LANES];
            vec amax = splat(0);
            len = next_block_len(matrix, end - k);
            for (int i = 0; i * LANES < len; i++) values[i] = load_inputs(matrix, from, k + i * LANES, LANES);
            if (matrix->rotated) hadamard_rotate(values, len);
            for (int i = 0; i * LANES < len; i++) amax = vec_max(vec_abs(values[i]), amax);
            float scale = *block_scale = quant_scale(reduce_max(amax), 127);
            float inverse = 1 / scale;
            for (int i = 0; i * LANES < len; i++) {
                vec rounded = values[i] * inverse + ROUND_MAGIC;
                bvec bytes = low_bytes((uvec)rounded);
                __builtin_memcpy((char *)to + k + i * LANES, &bytes, LANES);
                sum = fmadd(rounded - ROUND_MAGIC, splat(scale), sum);
            }
        }
        *group_sum = reduce_sum(sum);
    }
}

/* The integer dot products of the block of `len` inputs from `first` on. Each `x` is four of them. */
INLINE void dot_block(int rows, int dtype, struct tile *tile, int64_t first, int64_t len, ivec dots[][2]) {
    UNROLL for (int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = (ivec){0};
    for (const float *x = tile->x + first / 4, *end = x + len / 4; x < end; tile->panel += QSTEP_BYTES) {
        uvec low = (uvec)load(tile->panel), high = (uvec)load(tile->panel + sizeof(vec));
        prefetch_step(tile, QSTEP_BYTES);
        /* One pass for 8 bits. For 4 bits, the low nibbles and then the high ones. */
        UNROLL for (int shift = 0; shift < pack_factor(dtype); shift += 4, x++) {
            uint32_t mask = dtype == INT4 ? 0x0f0f0f0f : ~0u;
            UNROLL for (int r = 0; r < rows; r++) {
                int32_t inputs;
                __builtin_memcpy(&inputs, x + r * tile->x_stride, 4);
                dots[r][0] = dot_int8(dtype, dots[r][0], (low >> shift) & mask, (ivec){0} + inputs);
                dots[r][1] = dot_int8(dtype, dots[r][1], (high >> shift) & mask, (ivec){0} + inputs);
            }
        }
    }
}

/* Scales a block's integer sums, and adds them to the tile's. */
INLINE void add_block(int rows, const char *headers, const float *block_scale, int64_t x_stride,
                      ivec dots[][2], vec acc[][2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        vec weight_scale = header_scale((uvec)load(headers + half * sizeof(vec)));
        UNROLL for (int r = 0; r < rows; r++)
            acc[r][half] = fmadd(__builtin_convertvector(dots[r][half], vec),
                                 weight_scale * block_scale[r * x_stride], acc[r][half]);
    }
}

/* A zero point multiplies every input of its group alike, so it needs only their sum. */
INLINE void subtract_zeros(int rows, int dtype, const char *headers, const float *group_sum, int64_t x_stride,
                           vec acc[][2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        uvec header = (uvec)load(headers + half * sizeof(vec));
        vec correction = ((float)DOT_OFFSET(dtype) - header_zero(header)) * header_scale(header);
        UNROLL for (int r = 0; r < rows; r++)
            acc[r][half] = fmadd(correction, splat(group_sum[r * x_stride]), acc[r][half]);
    }
}

INLINE void int8_tile(int rows, int dtype, struct tile tile) {
    int64_t width = tile.matrix->width, group_size = tile.matrix->group_size;
    const float *block_scale = tile.x + width / 4;
    const float *group_sum = block_scale + width / min_block_len(tile.matrix);
    vec acc[INT8_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0; k < width; group_sum++) {
        const char *headers = tile.panel;
        tile.panel += QSTEP_BYTES;
        prefetch_step(&tile, QSTEP_BYTES);
        for (int64_t end = min(k + group_size, width), len; k < end; k += len, block_scale++) {
            ivec dots[INT8_ROWS][2];
            len = next_block_len(tile.matrix, end - k);
            if (rows > 1) DOT_BLOCK_OF_ROWS(rows, dtype, &tile, k, len, dots);
            else dot_block(rows, dtype, &tile, k, len, dots);
            add_block(rows, headers, block_scale, tile.x_stride, dots, acc);
        }
        subtract_zeros(rows, dtype, headers, group_sum, tile.x_stride, acc);
    }
    store_tile(rows, &tile, acc);
}

static void run_int8_tile(int64_t rows, const struct tile *tile) {
    WITH_ROWS(rows, INT8_ROWS,
        if (tile->dtype == INT8) int8_tile(ROWS, INT8, *tile);
        else int8_tile(ROWS, INT4, *tile))
}

static const struct microkernel int8_microkernel = {run_int8_tile, INT8_ROWS};

static int run_int8_matmul(const struct matmul_job *job, const struct microkernel *microkernel, int threads) {
    const struct matrix *matrix = &job->matrix;
    int64_t row_floats = matrix->width / 4 + 2 * matrix->width / min_block_len(matrix);
    return run_matmul((struct matmul_plan){
        .job = job, .microkernel = microkernel, .num_steps = num_qsteps(matrix), .dtype = matrix->dtype,
        .panel_bytes = num_qsteps(matrix) * QSTEP_BYTES, .prepare_row = quantize_row, .x_stride = row_floats,
    }, threads);
}

static int int8_matmul(const void *job, int threads) { return run_int8_matmul(job, &int8_microkernel, threads); }

/* Measures the peak rate of 8-bit products, as probes.h does for floats. */
static void int8_ops_task(const void *arguments, int64_t task, void *scratch) {
    const struct probe_job *job = arguments;
    ivec acc[PROBE_ACCUMULATORS], total = {0};
    UNROLL for (int a = 0; a < PROBE_ACCUMULATORS; a++) acc[a] = (ivec){0} + a;
    for (int64_t step = 0; step < job->steps; step++)
        UNROLL for (int a = 0; a < PROBE_ACCUMULATORS; a++)
            acc[a] = PEAK_INT8(acc[a], (uvec){0} + (uint32_t)task);
    UNROLL for (int a = 0; a < PROBE_ACCUMULATORS; a++) total ^= acc[a];
    job->sums[task] = total[0];
}

static int probe_int8_ops(const void *job, int threads) {
    return pool_run(int8_ops_task, job, ((const struct probe_job *)job)->tasks, 0, threads);
}
