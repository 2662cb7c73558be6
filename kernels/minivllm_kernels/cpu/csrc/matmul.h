/* The driver of every matmul: out = activation(x W^T + bias). matmul_float.h, matmul_dequant.h and
 * matmul_int8.h each give it a microkernel.
 *
 * Layout: W is [expert][panel][step][PANEL outputs]. A panel is two vectors of outputs, `low` and
 * `high`; in a gated matrix they are matching outputs of gate and up. A step is what the microkernel
 * loads at once: one input, a pair of bfloat16 inputs, or a word of qweight.h.
 *
 * Loop order: row blocks > panels > tiles > steps. A task is one row block by one panel. A tile is a
 * few of its rows, accumulated in registers over all the steps, from first to last.
 */
#pragma once
#include "thread_pool.h"

#define PANEL (2 * LANES)
#define ROW_BLOCK (16 * MATMUL_ROWS) /* A row block stays in the L2 cache while the panels pass by. */
#define PREPARE_TASK_ROWS 32

INLINE int64_t num_panels(const struct matrix *matrix) {
    return ceil_div(matrix->outputs, matrix->gated ? LANES : PANEL);
}

/* SiLU and GELU are both x * sigmoid(z), since tanh(u) = 2 sigmoid(2u) - 1. */
INLINE vec activate(vec x, int64_t activation) {
    if (activation == IDENTITY) return x;
    if (activation == RELU) return vec_max(splat(0), x);
    vec z = activation == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    return x / (1.0f + vec_exp(-vec_max(splat(-88), z)));
}

INLINE void store_output(const struct matmul_job *job, int64_t row, int64_t column, vec value) {
    int64_t width = job->matrix.outputs;
    store_or_add(job->out + row * width + column, value, width - column, job->accumulate);
}

/* Adds the bias, activates and stores one row of a tile. */
INLINE void epilogue(const struct matmul_job *job, int64_t row, int64_t panel, vec low, vec high) {
    const struct matrix *matrix = &job->matrix;
    if (matrix->bias) {
        low += load(matrix->bias + panel * PANEL);
        high += load(matrix->bias + panel * PANEL + LANES);
    }
    if (matrix->gated) {
        store_output(job, row, panel * LANES, activate(low, job->activation) * high);
    } else {
        store_output(job, row, panel * PANEL, activate(low, job->activation));
        store_output(job, row, panel * PANEL + LANES, activate(high, job->activation));
    }
}

/* What a microkernel reads. */
struct tile {
    const struct matrix *matrix;
    const float *x; /* The tile's first row. */
    int64_t x_stride, num_steps;
    const char *panel;    /* The next step of the weights. */
    const char *prefetch; /* Weights that a later tile will read. */
    int64_t prefetch_stride;
};

/* A microkernel calls this once for each step. */
INLINE void prefetch_step(struct tile *tile, int64_t step_bytes) {
    __builtin_prefetch(tile->prefetch, 0, 2);
    if (step_bytes > 64) __builtin_prefetch(tile->prefetch + 64, 0, 2);
    tile->prefetch += tile->prefetch_stride;
}

/* Neighbouring rows that all go through one expert's matrix. */
struct row_block {
    int64_t first, count, expert;
};

struct matmul_plan {
    const struct matmul_job *job;
    void (*microkernel)(int64_t rows, struct tile tile, vec out[][2]);
    int64_t max_tile_rows, num_steps, step_bytes;
    /* Unless NULL, this first converts each row of the input into `x_stride` floats. */
    void (*prepare_row)(const struct matrix *matrix, const float *from, float *to);
    int64_t x_stride;
    /* run_matmul sets the rest. */
    float *x;
    struct row_block *blocks;
    int64_t rows;
};

static void prepare_task(const void *arguments, int64_t task, void *scratch) {
    const struct matmul_plan *plan = arguments;
    const struct matmul_job *job = plan->job;
    for (int64_t row = task * PREPARE_TASK_ROWS; row < min(plan->rows, (task + 1) * PREPARE_TASK_ROWS); row++)
        plan->prepare_row(&job->matrix, job->x + row * job->matrix.inputs, plan->x + row * plan->x_stride);
}

static void matmul_task(const void *arguments, int64_t task, void *scratch) {
    const struct matmul_plan *plan = arguments;
    const struct matmul_job *job = plan->job;
    int64_t panels = num_panels(&job->matrix);
    int64_t panel = task % panels;
    struct row_block block = plan->blocks[task / panels];
    int64_t first = block.first, count = block.count;
    int64_t num_tiles = ceil_div(count, plan->max_tile_rows);
    int64_t panel_bytes = plan->num_steps * plan->step_bytes;
    struct tile tile = {.matrix = &job->matrix, .x_stride = plan->x_stride, .num_steps = plan->num_steps};
    tile.panel = job->matrix.weight + (block.expert * panels + panel) * panel_bytes;

    /* Each tile prefetches its share of the next panel, so that memory and arithmetic overlap.
     * A lone tile prefetches a page ahead of itself. */
    tile.prefetch_stride = ceil_div(plan->step_bytes, num_tiles);
    tile.prefetch = tile.panel + (num_tiles > 1 ? panel_bytes : 4096);
    for (int64_t t = 0; t < num_tiles; t++) {
        /* Rows are split evenly, because a last tile of one row would leave the multipliers idle. */
        int64_t row = first + count * t / num_tiles;
        int64_t rows = first + count * (t + 1) / num_tiles - row;
        vec result[MATMUL_ROWS][2];
        tile.x = plan->x + row * plan->x_stride;
        for (int r = 0; r < rows; r++) { /* Output rows are far apart, and would each miss the cache. */
            const float *out = job->out + (row + r) * job->matrix.outputs + panel * (job->matrix.gated ? LANES : PANEL);
            __builtin_prefetch(out, 1);
            if (LANES == 16 && !job->matrix.gated) __builtin_prefetch(out + LANES, 1);
        }
        plan->microkernel(rows, tile, result);
        for (int r = 0; r < rows; r++) epilogue(job, row + r, panel, result[r][0], result[r][1]);
        tile.prefetch += tile.num_steps * tile.prefetch_stride;
    }
}

static int run_matmul(struct matmul_plan plan, int threads) {
    const struct matmul_job *job = plan.job;
    int64_t num_experts = job->matrix.num_experts;
    int64_t num_blocks = 0;
    plan.rows = job->expert_starts ? job->expert_starts[num_experts] : job->rows;
    /* A prepared row takes an odd number of cache lines, or a tile's rows could all fall in one set. */
    plan.x_stride = plan.prepare_row ? (ceil_div(plan.x_stride, 16) | 1) * 16 : job->matrix.inputs;
    size_t x_bytes = plan.prepare_row ? 4 * plan.rows * plan.x_stride : 0;
    char *scratch = caller_scratch(x_bytes + (plan.rows / ROW_BLOCK + num_experts) * sizeof(struct row_block));
    if (!scratch) return -1;
    plan.x = plan.prepare_row ? (float *)scratch : (float *)job->x;
    plan.blocks = (struct row_block *)(scratch + x_bytes);
    for (int64_t expert = 0, row = 0; expert < num_experts; expert++) {
        int64_t end = job->expert_starts ? job->expert_starts[expert + 1] : job->rows;
        while (row < end) {
            plan.blocks[num_blocks] = (struct row_block){row, min(ROW_BLOCK, end - row), expert};
            row += plan.blocks[num_blocks++].count;
        }
    }
    if (plan.prepare_row && pool_run(prepare_task, &plan, ceil_div(plan.rows, PREPARE_TASK_ROWS), 0, threads))
        return -1;
    return pool_run(matmul_task, &plan, num_panels(&job->matrix) * num_blocks, 0, threads);
}
