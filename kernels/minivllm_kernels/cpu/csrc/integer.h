/* Integer weights times inputs that are rounded to 8 bits. The including file defines:
 *   dot(dtype, sums, codes, inputs)  adds four products of bytes to each lane;
 *   DOT_OFFSET(dtype)                what `dot` takes from each code first;
 *   INTEGER_ROWS                     the rows of a tile.
 *
 * A few inputs are far larger than the rest, so each run of up to 64 has a scale of its own. Those
 * of a rotated matrix are evened out first, and so bear longer runs, which are faster.
 * A rounded row is its bytes, then each run's scale, then each group's sum.
 */
#pragma once
#include "codes.h"
#include "rotation.h"

#define PLAIN_RUN 64 /* LONGEST_RUN of quantised.py. */
#define ROTATED_RUN 256

/* No run is shorter. It divides a group, which is a multiple of 16, and so of a vector. */
INLINE int64_t shortest_run(const struct matrix *matrix) { return least(PLAIN_RUN, matrix->group & -matrix->group); }

INLINE int64_t next_run(const struct matrix *matrix, int64_t left_in_group) {
    return matrix->rotated ? least(ROTATED_RUN, left_in_group) : shortest_run(matrix);
}

static void round_row(const struct matrix *matrix, const float *from, float *to) {
    int64_t width = matrix->width;
    float *scale = to + width / 4, *sum = scale + width / shortest_run(matrix);
    for (int64_t k = 0; k < width; sum++) {
        vec total = splat(0); /* It also carries any NaN into the outputs. */
        for (int64_t end = least(k + matrix->group, width), run; k < end; k += run, scale++) {
            vec values[ROTATED_RUN / LANES], peak = splat(0);
            run = next_run(matrix, end - k);
            for (int i = 0; i * LANES < run; i++) values[i] = load_inputs(matrix, from, k + i * LANES, LANES);
            if (matrix->rotated) rotate_blocks(values, run);
            for (int i = 0; i * LANES < run; i++) peak = maximum(magnitude(values[i]), peak);
            float step = *scale = scale_for(largest_lane(peak), 127), inverse = 1 / step;
            for (int i = 0; i * LANES < run; i++) {
                vec rounded = values[i] * inverse + TO_INTEGER;
                bvec bytes = low_bytes((uvec)rounded);
                __builtin_memcpy((char *)to + k + i * LANES, &bytes, LANES);
                total = multiply_add(rounded - TO_INTEGER, splat(step), total);
            }
        }
        *sum = sum_lanes(total);
    }
}

/* The sums of one run, which is exact in integers. */
INLINE void dot_run(int rows, int dtype, struct tile *tile, int64_t first, int64_t run, ivec acc[][2]) {
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = (ivec){0};
    for (const float *x = tile->x + first / 4, *stop = x + run / 4; x < stop; tile->panel += WORD_STEP) {
        uvec low = (uvec)load(tile->panel), high = (uvec)load(tile->panel + sizeof(vec));
        fetch_ahead(tile, WORD_STEP);
        UNROLL for (int shift = 0; shift < codes_in_word(dtype); shift += 4, x++) {
            uint32_t mask = dtype == INT4 ? 0x0f0f0f0f : ~0u;
            UNROLL for (int r = 0; r < rows; r++) {
                int32_t four;
                __builtin_memcpy(&four, x + r * tile->stride, 4);
                acc[r][0] = dot(dtype, acc[r][0], low >> shift & mask, (ivec){0} + four);
                acc[r][1] = dot(dtype, acc[r][1], high >> shift & mask, (ivec){0} + four);
            }
        }
    }
}

INLINE void integer_tile(int rows, int dtype, struct tile tile, vec sums[][2]) {
    int64_t width = tile.matrix->width, group = tile.matrix->group;
    const float *scale = tile.x + width / 4, *sum = scale + width / shortest_run(tile.matrix);
    vec totals[INTEGER_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) totals[r][0] = totals[r][1] = splat(0);
    for (int64_t k = 0; k < width; sum++) {
        const char *headers = tile.panel;
        tile.panel += WORD_STEP, fetch_ahead(&tile, WORD_STEP);
        for (int64_t end = least(k + group, width), run; k < end; k += run, scale++) {
            ivec acc[INTEGER_ROWS][2];
            run = next_run(tile.matrix, end - k);
            dot_run(rows, dtype, &tile, k, run, acc);
            UNROLL for (int h = 0; h < 2; h++) {
                vec unit = scale_of((uvec)load(headers + h * sizeof(vec)));
                UNROLL for (int r = 0; r < rows; r++)
                    totals[r][h] = multiply_add(__builtin_convertvector(acc[r][h], vec), unit * scale[r * tile.stride], totals[r][h]);
            }
        }
        /* A zero point multiplies every input of its group alike. */
        UNROLL for (int h = 0; h < 2; h++) {
            uvec header = (uvec)load(headers + h * sizeof(vec));
            vec shift = ((float)DOT_OFFSET(dtype) - zero_of(header)) * scale_of(header);
            UNROLL for (int r = 0; r < rows; r++) totals[r][h] = multiply_add(shift, splat(sum[r * tile.stride]), totals[r][h]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = totals[r][0], sums[r][1] = totals[r][1];
}

static void multiply_integers(int64_t rows, struct tile tile, vec sums[][2]) {
    WITH_ROWS(rows, INTEGER_ROWS,
        if (tile.matrix->dtype == INT8) integer_tile(ROWS, INT8, tile, sums);
        else integer_tile(ROWS, INT4, tile, sums))
}

static int integer_matmul(const void *arguments, int threads) {
    const struct matmul_job *job = arguments;
    const struct matrix *matrix = &job->matrix;
    int64_t floats = matrix->width / 4 + 2 * matrix->width / shortest_run(matrix);
    return run_product((struct product){job, multiply_integers, INTEGER_ROWS, word_steps(matrix), WORD_STEP,
                                        round_row, floats}, threads);
}

/* Keeps the multipliers busy, to find their limit. */
static void dot_task(const void *arguments, int64_t task, void *scratch) {
    const struct probe_job *job = arguments;
    ivec chains[PROBE_CHAINS], total = {0};
    UNROLL for (int c = 0; c < PROBE_CHAINS; c++) chains[c] = (ivec){0} + c;
    for (int64_t done = 0; done < job->steps; done++)
        UNROLL for (int c = 0; c < PROBE_CHAINS; c++) chains[c] = dot(INT8, chains[c], (uvec){0} + (uint32_t)task, chains[c]);
    UNROLL for (int c = 0; c < PROBE_CHAINS; c++) total ^= chains[c];
    job->sums[task] = total[0];
}

static int dot_probe(const void *job, int threads) {
    return pool_run(dot_task, job, ((const struct probe_job *)job)->tasks, 0, threads);
}

#define INTEGER_KERNELS [INTEGER_MATMUL] = integer_matmul, [DOT] = dot_probe
