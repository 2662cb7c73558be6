/* Microkernels on Arm's matrix instructions, for the same panels as the vector kernels read.
 *
 * BFMMLA and SMMLA multiply 2 rows by 2 outputs over two steps, into the lanes [row][output]. Zipping the
 * halves of two steps gives their operand [output][step], so a panel is four such operands.
 */
#pragma once
#include "matmul_float.h"
#include "qweight.h"

INLINE uvec mmla(int dtype, uvec acc, uvec x, uvec weights) {
    if (dtype == BFLOAT16) __asm__(ALLOW("bf16") "bfmmla %0.4s, %1.8h, %2.8h" : "+w"(acc) : "w"(x), "w"(weights));
    else __asm__(ALLOW("i8mm") "smmla %0.4s, %1.16b, %2.16b" : "+w"(acc) : "w"(x), "w"(weights));
    return acc;
}

/* `steps` is [step][half]. With an odd number of rows, the row after the last is read and not used. */
INLINE void multiply_two_steps(int rows, int dtype, const float *x, int64_t x_stride, uvec steps[2][2], uvec acc[][4]) {
    uvec weights[4];
    UNROLL for (int half = 0; half < 2; half++) {
        weights[2 * half] = (uvec)vzip1q_u32((uint32x4_t)steps[0][half], (uint32x4_t)steps[1][half]);
        weights[2 * half + 1] = (uvec)vzip2q_u32((uint32x4_t)steps[0][half], (uint32x4_t)steps[1][half]);
    }
    UNROLL for (int r = 0; r < rows; r += 2) {
        uvec inputs = (uvec)vcombine_u8(vld1_u8((const uint8_t *)(x + r * x_stride)),
                                        vld1_u8((const uint8_t *)(x + (r + 1) * x_stride)));
        UNROLL for (int i = 0; i < 4; i++) acc[r / 2][i] = mmla(dtype, acc[r / 2][i], inputs, weights[i]);
    }
}

INLINE uvec row_half(uvec acc[][4], int row, int half) {
    uint64x2_t first = (uint64x2_t)acc[row / 2][2 * half], second = (uint64x2_t)acc[row / 2][2 * half + 1];
    return (uvec)(row % 2 ? vzip2q_u64(first, second) : vzip1q_u64(first, second));
}

INLINE void mmla_bf16_tile(int rows, struct tile tile) {
    uvec acc[MATMUL_ROWS / 2][4] = {0};
    for (int64_t k = 0; k < tile.num_steps; k += 2) {
        uvec steps[2][2] = {0};
        UNROLL for (int i = 0; i < 2; i++, tile.panel += 2 * sizeof(vec)) {
            if (k + i == tile.num_steps) break;
            steps[i][0] = (uvec)load(tile.panel);
            steps[i][1] = (uvec)load(tile.panel + sizeof(vec));
            prefetch_step(&tile, 2 * sizeof(vec));
        }
        multiply_two_steps(rows, BFLOAT16, tile.x + k, tile.x_stride, steps, acc);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < 2; half++)
            store(tile.out + r * tile.out_stride + half * LANES, (vec)row_half(acc, r, half));
}

static void run_mmla_bf16_tile(int64_t rows, const struct tile *tile) { WITH_ROWS(rows, MATMUL_ROWS, mmla_bf16_tile(ROWS, *tile)) }

static const struct microkernel mmla_bf16_microkernel = {run_mmla_bf16_tile, MATMUL_ROWS};

/* The same exact sums as dot_block of matmul_int8.h. A word of 4-bit weights holds both steps. */
INLINE void mmla_dot_block(int rows, int dtype, struct tile *tile, int64_t first, int64_t len, ivec dots[][2]) {
    uvec acc[INT8_ROWS / 2][4] = {0};
    for (int64_t k = first; k < first + len; k += 8) {
        uvec steps[2][2];
        UNROLL for (int i = 0; i < 2; i++) {
            UNROLL for (int half = 0; half < 2; half++) {
                uvec words = (uvec)load(tile->panel + half * sizeof(vec));
                steps[i][half] = (uvec)to_signed(dtype, dtype == INT4 ? (words >> 4 * i) & 0x0f0f0f0f : words);
            }
            if (dtype == INT4 && i == 0) continue;
            tile->panel += QSTEP_BYTES;
            prefetch_step(tile, QSTEP_BYTES);
        }
        multiply_two_steps(rows, INT8, tile->x + k / 4, tile->x_stride, steps, acc);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < 2; half++) dots[r][half] = (ivec)row_half(acc, r, half);
}

#define PAIRS_MICROKERNEL mmla_bf16_microkernel
#define DOT_BLOCK_OF_ROWS mmla_dot_block
#define PEAK_FLOPS(acc, factor) (vec)mmla(BFLOAT16, (uvec)acc, (uvec)factor, (uvec)factor)
#define PEAK_INT8(acc, qweight) (ivec)mmla(INT8, (uvec)acc, qweight, qweight)
