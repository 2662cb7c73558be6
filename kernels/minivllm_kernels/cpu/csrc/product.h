/* What all products share. A panel is two vectors of outputs; a tile is a few rows by one panel,
 * held in registers and summed over the inputs from first to last. */
#pragma once
#include "pool.h"

#define PANEL (2 * LANES)
/* Rows in a task: they stay in the second-level cache while the panels pass by. */
#define MATMUL_TASK_ROWS (16 * MATMUL_ROWS)
#define ROUND_TASK_ROWS 32

INLINE int64_t panel_count(const struct matrix *matrix) {
    return ceil_div(matrix->outputs, matrix->gated ? LANES : PANEL);
}

/* Both smooth activations are x * sigmoid(z): tanh(u) = 2 sigmoid(2u) - 1. */
INLINE vec activate(vec x, int64_t activation) {
    if (activation == IDENTITY) return x;
    if (activation == RELU) return maximum(splat(0), x);
    vec z = activation == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    return x / (1.0f + exponential(-maximum(splat(-88), z)));
}

INLINE void emit(const struct matmul_job *job, int64_t row, int64_t column, vec value) {
    int64_t width = job->matrix.outputs;
    store_or_add(job->out + row * width + column, value, width - column, job->accumulate);
}

INLINE void finish_row(const struct matmul_job *job, int64_t row, int64_t panel, vec low, vec high) {
    const struct matrix *matrix = &job->matrix;
    if (matrix->bias) {
        low += load(matrix->bias + panel * PANEL);
        high += load(matrix->bias + panel * PANEL + LANES);
    }
    if (matrix->gated) {
        emit(job, row, panel * LANES, activate(low, job->activation) * high);
    } else {
        emit(job, row, panel * PANEL, activate(low, job->activation));
        emit(job, row, panel * PANEL + LANES, activate(high, job->activation));
    }
}

/* Where a tile reads. With each step of the panel it also fetches some of what comes next. */
struct tile {
    const struct matrix *matrix;
    const float *x;
    int64_t stride, steps;
    const char *panel, *ahead;
    int64_t ahead_step;
};

INLINE void fetch_ahead(struct tile *tile, int64_t step_bytes) {
    __builtin_prefetch(tile->ahead, 0, 2);
    if (step_bytes > 64) __builtin_prefetch(tile->ahead + 64, 0, 2);
    tile->ahead += tile->ahead_step;
}

/* Rows of one task, which all take one expert's matrix. */
struct band {
    int64_t first, count, expert;
};

/* One way to multiply. If it has `prepare`, that first rewrites each row in `stride` floats. */
struct product {
    const struct matmul_job *job;
    void (*multiply)(int64_t rows, struct tile tile, vec sums[][2]);
    int64_t most_rows, steps, step_bytes;
    void (*prepare)(const struct matrix *matrix, const float *from, float *to);
    int64_t stride;
    float *x;
    struct band *bands;
    int64_t rows;
};

static void prepare_task(const void *arguments, int64_t task, void *scratch) {
    const struct product *product = arguments;
    const struct matmul_job *job = product->job;
    for (int64_t row = task * ROUND_TASK_ROWS; row < least(product->rows, (task + 1) * ROUND_TASK_ROWS); row++)
        product->prepare(&job->matrix, job->x + row * job->matrix.inputs, product->x + row * product->stride);
}

static void product_task(const void *arguments, int64_t task, void *scratch) {
    const struct product *product = arguments;
    const struct matmul_job *job = product->job;
    int64_t panels = panel_count(&job->matrix), panel = task % panels;
    struct band band = product->bands[task / panels];
    int64_t first = band.first, count = band.count;
    int64_t tiles = ceil_div(count, product->most_rows), panel_bytes = product->steps * product->step_bytes;
    struct tile tile = {&job->matrix, 0, product->stride, product->steps};
    tile.panel = job->matrix.weight + (band.expert * panels + panel) * panel_bytes;

    /* Each tile fetches its part of the next panel, so memory and arithmetic overlap. */
    tile.ahead_step = ceil_div(product->step_bytes, tiles);
    tile.ahead = tile.panel + (tiles > 1 ? panel_bytes : 4096);
    for (int64_t done = 0; done < tiles; done++, tile.ahead += tile.steps * tile.ahead_step) {
        /* Even tiles: a last one of a single row would leave the multipliers idle. */
        int64_t row = first + count * done / tiles, rows = first + count * (done + 1) / tiles - row;
        vec sums[MATMUL_ROWS][2];
        tile.x = product->x + row * product->stride;
        for (int r = 0; r < rows; r++) { /* The outputs are far apart, and would each miss the cache. */
            const float *out = job->out + (row + r) * job->matrix.outputs + panel * (job->matrix.gated ? LANES : PANEL);
            __builtin_prefetch(out, 1);
            if (LANES == 16 && !job->matrix.gated) __builtin_prefetch(out + LANES, 1);
        }
        product->multiply(rows, tile, sums);
        for (int r = 0; r < rows; r++) finish_row(job, row + r, panel, sums[r][0], sums[r][1]);
    }
}

static int run_product(struct product product, int threads) {
    const struct matmul_job *job = product.job;
    int64_t experts = job->matrix.experts, bands = 0;
    product.rows = job->starts ? job->starts[experts] : job->rows;
    /* An odd number of cache lines, or a tile's rows could all fall in one set of the cache. */
    product.stride = product.prepare ? (ceil_div(product.stride, 16) | 1) * 16 : job->matrix.inputs;
    size_t prepared = product.prepare ? 4 * product.rows * product.stride : 0;
    char *scratch = caller_scratch(prepared + (product.rows / MATMUL_TASK_ROWS + experts) * sizeof(struct band));
    if (!scratch) return -1;
    product.x = product.prepare ? (float *)scratch : (float *)job->x;
    product.bands = (struct band *)(scratch + prepared);
    for (int64_t expert = 0, row = 0; expert < experts; expert++)
        for (int64_t end = job->starts ? job->starts[expert + 1] : job->rows; row < end; row += product.bands[bands++].count)
            product.bands[bands] = (struct band){row, least(MATMUL_TASK_ROWS, end - row), expert};
    if (product.prepare && pool_run(prepare_task, &product, ceil_div(product.rows, ROUND_TASK_ROWS), 0, threads)) return -1;
    return pool_run(product_task, &product, panel_count(&job->matrix) * bands, 0, threads);
}
