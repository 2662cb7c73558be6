/* Products with weights of 16 or 32 bits, and rows of any matrix as embeddings. */
#pragma once
#include "widened.h"

/* Then a step of the sum takes two inputs, and `x` is rounded to bfloat16 first. */
INLINE int in_pairs(int64_t dtype) { return MULTIPLIES_PAIRS && dtype == BFLOAT16; }
INLINE int64_t step_count(const struct matrix *matrix) { return ceil_div(matrix->inputs, 1 + in_pairs(matrix->dtype)); }
INLINE int64_t step_bytes(int64_t dtype) { return PANEL * size_of(dtype) * (1 + in_pairs(dtype)); }

/* bfloat16 halves are interleaved, so one load widens with a shift and a mask. */
INLINE void load_panel_row(const char *from, int64_t dtype, vec *low, vec *high) {
    if (in_pairs(dtype)) {
        *low = load(from);
        *high = load(from + sizeof(vec));
    } else if (dtype == BFLOAT16) {
        uvec pairs = (uvec)load(from);
        *low = (vec)(pairs << 16);
        *high = (vec)(pairs & 0xffff0000u);
    } else {
        *low = load_as(from, dtype);
        *high = load_as(from + LANES * size_of(dtype), dtype);
    }
}

INLINE vec add_step(int dtype, vec input, vec weights, vec sum) {
    return in_pairs(dtype) ? multiply_pairs(input, weights, sum) : multiply_add(input, weights, sum);
}

INLINE void plain_tile(int rows, int dtype, struct tile tile, vec sums[][2]) {
    vec acc[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0; k < tile.steps; k++, tile.panel += step_bytes(dtype)) {
        vec low, high;
        load_panel_row(tile.panel, dtype, &low, &high);
        fetch_ahead(&tile, step_bytes(dtype));
        UNROLL for (int r = 0; r < rows; r++) {
            vec input = splat(tile.x[r * tile.stride + k]);
            acc[r][0] = add_step(dtype, input, low, acc[r][0]);
            acc[r][1] = add_step(dtype, input, high, acc[r][1]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = acc[r][0], sums[r][1] = acc[r][1];
}

static void multiply_plain(int64_t rows, struct tile tile, vec sums[][2]) {
    WITH_DTYPE(tile.matrix->dtype, WITH_ROWS(rows, MATMUL_ROWS, plain_tile(ROWS, DTYPE, tile, sums)))
}

/* `to` may be `from`, and gets zeros up to a whole half vector. */
INLINE void round_to_pairs(const float *from, float *to, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        hvec pairs = to_pairs(load_some(from + i, count - i, 0));
        __builtin_memcpy(to + i / 2, &pairs, sizeof pairs);
    }
}

static void pair_row(const struct matrix *matrix, const float *from, float *to) { round_to_pairs(from, to, matrix->inputs); }

static int matmul(const void *arguments, int threads) {
    const struct matmul_job *job = arguments;
    const struct matrix *matrix = &job->matrix;
    if (matrix->group) return widened_matmul(job, threads);
    return run_product((struct product){job, multiply_plain, MATMUL_ROWS, step_count(matrix), step_bytes(matrix->dtype),
                                        in_pairs(matrix->dtype) ? pair_row : 0, step_count(matrix)}, threads);
}

INLINE void emit_embedding(const struct embed_job *job, int64_t row, int64_t column, vec value) {
    int64_t width = job->table.inputs;
    store_or_add(job->out + row * width + column, value * (float)job->scale, width - column, job->accumulate);
}

/* Reads the packed matrix, so a tied embedding and output head are stored once. */
static void embed_task(const void *arguments, int64_t row, void *scratch) {
    const struct embed_job *job = arguments;
    const struct matrix *table = &job->table;
    if (table->group) {
        const float *weights = scratch;
        widen_row(table, job->ids[row], scratch);
        for (int64_t first = 0; first < table->inputs; first += LANES)
            emit_embedding(job, row, first, load_some(weights + first, table->inputs - first, 0));
        return;
    }
    int64_t id = job->ids[row], dtype = table->dtype, item = size_of(dtype), lane = id % PANEL;
    const char *panel = table->weight + id / PANEL * step_count(table) * step_bytes(dtype);
    if (dtype == BFLOAT16) lane = in_pairs(dtype) ? 2 * lane : lane % LANES * 2 + lane / LANES;
    for (int64_t first = 0; first < table->inputs; first += LANES) {
        char gathered[sizeof(vec)] = {0};
        int64_t count = least(LANES, table->inputs - first);
        for (int64_t i = 0, k = first; i < count; i++, k++) {
            int64_t at = in_pairs(dtype) ? k / 2 * 2 * PANEL + lane + k % 2 : k * PANEL + lane;
            if (item == 2) __builtin_memcpy(gathered + 2 * i, panel + 2 * at, 2);
            else __builtin_memcpy(gathered + 4 * i, panel + 4 * at, 4);
        }
        emit_embedding(job, row, first, load_as(gathered, dtype));
    }
}

static int embed(const void *arguments, int threads) {
    const struct embed_job *job = arguments;
    return pool_run(embed_task, job, job->rows, job->table.width * sizeof(float), threads);
}
