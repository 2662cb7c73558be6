/* Microkernels on the tile registers of amx.h, for the same panels as the vector kernels read.
 *
 * Sixteen steps of half a panel are one register, and so are 16 rows of 16 items of the input. A tile of
 * up to 32 rows by one panel keeps its sums in four more:
 *
 *                  W_LOW         W_HIGH
 *     X_TOP        TOP_LOW       TOP_HIGH
 *     X_BOTTOM     BOTTOM_LOW    BOTTOM_HIGH
 *
 * A row's sums depend on no other row, so rows past the tile's last may hold anything.
 */
#pragma once
#include "matmul_float.h"
#include "matmul_int8.h"

#define AMX_ROWS 16
#define AMX_STEPS 16
#define AMX_STEP_BYTES 128

enum { TOP_LOW, TOP_HIGH, BOTTOM_LOW, BOTTOM_HIGH, X_TOP, X_BOTTOM, W_LOW, W_HIGH };

/* The configuration belongs to the thread, where oneDNN may have changed it. So every task sets it. */
static void amx_enter(void) {
    static const struct {
        _Alignas(64) uint8_t palette;
        uint8_t start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    amx_configure(&config);
}

static void amx_leave(void) { amx_release(); }

INLINE void zero_sums(void) {
    amx_zero(TOP_LOW);
    amx_zero(TOP_HIGH);
    amx_zero(BOTTOM_LOW);
    amx_zero(BOTTOM_HIGH);
}

#define AMX_DOT(dtype, c, a, b) if (dtype == BFLOAT16) amx_dot_bf16(c, a, b); else amx_dot_int8(c, a, b)

INLINE void multiply_steps(int dtype, int64_t rows, const float *x, int64_t x_stride, const char *steps) {
    amx_load(X_TOP, x, 4 * x_stride);
    amx_load(W_LOW, steps, AMX_STEP_BYTES);
    AMX_DOT(dtype, TOP_LOW, X_TOP, W_LOW);
    amx_load(W_HIGH, steps + sizeof(vec), AMX_STEP_BYTES);
    AMX_DOT(dtype, TOP_HIGH, X_TOP, W_HIGH);
    if (rows <= AMX_ROWS) return;
    amx_load(X_BOTTOM, x + AMX_ROWS * x_stride, 4 * x_stride);
    AMX_DOT(dtype, BOTTOM_LOW, X_BOTTOM, W_LOW);
    AMX_DOT(dtype, BOTTOM_HIGH, X_BOTTOM, W_HIGH);
}

INLINE void store_sums(int64_t rows, float *out, int64_t stride) {
    amx_store(TOP_LOW, out, 4 * stride);
    amx_store(TOP_HIGH, out + LANES, 4 * stride);
    if (rows <= AMX_ROWS) return;
    amx_store(BOTTOM_LOW, out + AMX_ROWS * stride, 4 * stride);
    amx_store(BOTTOM_HIGH, out + AMX_ROWS * stride + LANES, 4 * stride);
}

/* One instruction rounds 16 steps as a group. Groups count from the first step, whatever the batch. */
static void run_amx_bf16_tile(int64_t rows, const struct tile *given) {
    struct tile tile = *given;
    zero_sums();
    int64_t k = 0;
    for (; k + AMX_STEPS <= tile.num_steps; k += AMX_STEPS) {
        prefetch_steps(&tile, AMX_STEPS);
        multiply_steps(BFLOAT16, rows, tile.x + k, tile.x_stride, tile.panel + k * AMX_STEP_BYTES);
    }
    if (k < tile.num_steps) { /* What follows the panel could be NaN, or the end of memory. */
        _Alignas(64) char last[AMX_STEPS * AMX_STEP_BYTES] = {0};
        __builtin_memcpy(last, tile.panel + k * AMX_STEP_BYTES, (tile.num_steps - k) * AMX_STEP_BYTES);
        multiply_steps(BFLOAT16, rows, tile.x + k, tile.x_stride, last);
    }
    store_sums(rows, tile.out, tile.out_stride);
}

static const struct microkernel amx_bf16_microkernel = {run_amx_bf16_tile, 2 * AMX_ROWS, amx_enter, amx_leave};

/* Returns the next 64 inputs' weights as steps of bytes. 4-bit weights are first spread into `spread`. */
INLINE const char *next_byte_steps(struct tile *tile, uvec spread[AMX_STEPS][2]) {
    const char *stored = tile->panel;
    int64_t num_steps = tile->dtype == INT4 ? AMX_STEPS / 2 : AMX_STEPS;
    tile->panel += num_steps * QSTEP_BYTES;
    prefetch_steps(tile, num_steps);
    if (tile->dtype != INT4) return stored;
    for (int step = 0; step < AMX_STEPS; step++)
        for (int half = 0; half < 2; half++) {
            uvec words = (uvec)load(stored + step / 2 * QSTEP_BYTES + half * sizeof(vec));
            spread[step][half] = (words >> (step % 2 * 4)) & 0x0f0f0f0f;
        }
    return (const char *)spread;
}

/* Integer sums are exact, so this gives the same bits as int8_tile. */
static void run_amx_int8_tile(int64_t rows, const struct tile *given) {
    struct tile tile = *given;
    int64_t width = tile.matrix->width, group_size = tile.matrix->group_size;
    const float *block_scale = tile.x + width / 4;
    const float *group_sum = block_scale + width / min_block_len(tile.matrix);
    _Alignas(64) vec acc[2 * AMX_ROWS][2] = {0};
    _Alignas(64) ivec dots[2 * AMX_ROWS][2];
    _Alignas(64) uvec spread[AMX_STEPS][2];
    for (int64_t k = 0; k < width; group_sum++) {
        const char *headers = tile.panel;
        tile.panel += QSTEP_BYTES;
        prefetch_steps(&tile, 1);
        for (int64_t end = min(k + group_size, width); k < end; block_scale++) {
            zero_sums();
            for (int64_t block_end = k + next_block_len(tile.matrix, end - k); k < block_end; k += 4 * AMX_STEPS)
                multiply_steps(INT8, rows, tile.x + k / 4, tile.x_stride, next_byte_steps(&tile, spread));
            store_sums(rows, (float *)dots, PANEL);
            add_block(rows, headers, block_scale, tile.x_stride, dots, acc);
        }
        subtract_zeros(rows, tile.dtype, headers, group_sum, tile.x_stride, acc);
    }
    store_tile(rows, &tile, acc);
}

static const struct microkernel amx_int8_microkernel = {run_amx_int8_tile, 2 * AMX_ROWS, amx_enter, amx_leave};

/* The vector kernel takes blocks of under 64 inputs, and rows so few that they wait only for memory. */
static int amx_int8_matmul(const void *arguments, int threads) {
    const struct matmul_job *job = arguments;
    int fits = min_block_len(&job->matrix) == 4 * AMX_STEPS && job->rows > INT8_ROWS;
    return run_int8_matmul(job, fits ? &amx_int8_microkernel : &int8_microkernel, threads);
}
