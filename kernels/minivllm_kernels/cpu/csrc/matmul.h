/* The driver of every matmul: out = activation(x W^T + bias). The other matmul_*.h files give it
 * microkernels: for each type of weight, and for the matrix units of Intel (AMX) and Arm (MMLA).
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
#define MAX_TILE_ROWS 32 /* Of any microkernel. */
#define TILES_PER_BLOCK 16
#define L2_BYTES (1 << 20)

INLINE int64_t num_panels(const struct matrix *matrix) {
    return ceil_div(matrix->outputs, matrix->gated ? LANES : PANEL);
}

#define SWIGLU_ALPHA 1.702f
#define SWIGLU_LIMIT 7.0f

INLINE vec sigmoid_denominator(vec z) { return 1.0f + vec_exp(-vec_max(splat(-88), z)); }
INLINE vec sigmoid(vec z) { return 1.0f / sigmoid_denominator(z); }

/* GELU is relu(x) - |x| erfc(|x| / sqrt(2)) / 2. erfc is formula 7.1.28 of Abramowitz and Stegun, good to 3e-7. */
INLINE vec gelu(vec x) {
    const float terms[] = {0.0002765672f, 0.0001520143f, 0.0092705272f, 0.0422820123f, 0.0705230784f, 1};
    vec z = vec_abs(x) * 0.70710678f, series = splat(0.0000430638f);
    UNROLL for (int i = 0; i < 6; i++) series = fmadd(series, z, splat(terms[i]));
    UNROLL for (int i = 0; i < 4; i++) series *= series;
    return fmadd(z / series, splat(-0.70710678f), vec_max(x, splat(0)));
}

/* SiLU and GELU's tanh form are both x * sigmoid(z), since tanh(u) = 2 sigmoid(2u) - 1. */
INLINE vec activate(vec x, int64_t activation) {
    if (activation == IDENTITY) return x;
    if (activation == RELU) return vec_max(splat(0), x);
    if (activation == GELU) return gelu(x);
    if (activation == SIGMOID) return sigmoid(x);
    vec z = activation == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    return x / sigmoid_denominator(z);
}

INLINE vec gate(const struct matmul_job *job, vec gates, vec ups) {
    if (job->activation != SWIGLU_OAI) return activate(gates, job->activation) * ups;
    vec lowest = splat(-SWIGLU_LIMIT);
    gates = -vec_max(lowest, -gates);
    ups = vec_max(lowest, -vec_max(lowest, -ups));
    return gates / sigmoid_denominator(SWIGLU_ALPHA * gates) * (ups + 1);
}

INLINE float *output_at(const struct matmul_job *job, int64_t row, int64_t column) {
    return job->out + row * job->out_width + job->first_column + column;
}

INLINE void store_output(const struct matmul_job *job, int64_t row, int64_t column, vec value) {
    store_or_add(output_at(job, row, column), value, job->matrix.outputs - column, job->accumulate);
}

INLINE void activate_and_store(const struct matmul_job *job, int64_t row, int64_t column, vec value) {
    if (job->is_up) value = gate(job, load_n(output_at(job, row, column), job->matrix.outputs - column, 0), value);
    else value = activate(value, job->activation);
    store_output(job, row, column, value);
}

/* Adds the bias, activates and stores one row of a tile. */
INLINE void epilogue(const struct matmul_job *job, int64_t row, int64_t expert, int64_t panel, vec low, vec high) {
    const struct matrix *matrix = &job->matrix;
    if (matrix->bias) {
        const float *bias = matrix->bias + (expert * num_panels(matrix) + panel) * PANEL;
        low += load(bias);
        high += load(bias + LANES);
    }
    if (matrix->gated && job->activation == IDENTITY) { /* All the gates, and then all the ups. */
        float *out = output_at(job, row, panel * LANES);
        store_n(out, low, matrix->outputs - panel * LANES);
        store_n(out + matrix->outputs, high, matrix->outputs - panel * LANES);
    } else if (matrix->gated) {
        store_output(job, row, panel * LANES, gate(job, low, high));
    } else {
        activate_and_store(job, row, panel * PANEL, low);
        activate_and_store(job, row, panel * PANEL + LANES, high);
    }
}

/* What a microkernel reads and writes. */
struct tile {
    const struct matrix *matrix; /* Needed only for quantised steps. */
    const float *x;              /* The tile's first row. */
    int64_t x_stride, num_steps, dtype;
    const char *panel;    /* The next step of the weights. */
    const char *prefetch; /* Weights that a later tile will read. */
    int64_t prefetch_stride;
    float *out; /* PANEL sums for each row. */
    int64_t out_stride;
};

/* A matrix unit may read and write rows past the tile's last, up to `max_rows`. It also reads `x` up
 * to a whole number of vectors, where it needs zeros. */
struct microkernel {
    void (*run)(int64_t rows, const struct tile *tile);
    int64_t max_rows;
    void (*enter)(void), (*leave)(void); /* Unless NULL, a task calls these around its tiles. */
};

INLINE void store_tile(int rows, const struct tile *tile, vec acc[][2]) {
    UNROLL for (int r = 0; r < rows; r++) {
        store(tile->out + r * tile->out_stride, acc[r][0]);
        store(tile->out + r * tile->out_stride + LANES, acc[r][1]);
    }
}

/* A row takes an odd number of cache lines, or a tile's rows could all fall in one set. */
INLINE int64_t padded_stride(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

/* A microkernel calls this once for each step. */
INLINE void prefetch_step(struct tile *tile, int64_t step_bytes) {
    __builtin_prefetch(tile->prefetch, 0, 2);
    if (step_bytes > 64) __builtin_prefetch(tile->prefetch + 64, 0, 2);
    tile->prefetch += tile->prefetch_stride;
}

INLINE void prefetch_steps(struct tile *tile, int64_t count) {
    for (int64_t line = 0; line < count * tile->prefetch_stride; line += 64) __builtin_prefetch(tile->prefetch + line, 0, 2);
    tile->prefetch += count * tile->prefetch_stride;
}

/* One row takes a driver of its own. matvec.h says why. */
#define MATVEC_PANELS 3
#define MATVEC_PREFETCH_BYTES 1024

struct matvec_plan {
    const struct matmul_job *job;
    const float *x;
    int64_t num_tasks;
};

/* Neighbouring rows that all go through one expert's matrix. */
struct row_block {
    int64_t first, count, expert;
};

struct matmul_plan {
    const struct matmul_job *job;
    const struct microkernel *microkernel;
    int64_t num_steps, dtype; /* Of the panel that the microkernel reads. */
    int64_t panel_bytes;      /* As stored. */
    /* Unless NULL, this first converts each row of the input into `x_stride` floats. */
    void (*prepare_row)(const struct matrix *matrix, const float *from, float *to);
    int64_t x_stride;
    /* Unless NULL, each task first converts its panel into steps of two vectors. */
    void (*prepare_panel)(const struct matrix *matrix, const char *from, vec *to);
    /* Unless NULL, this gives the factors for one half of a stored panel's sums. */
    vec (*panel_scales)(const char *panel, int half);
    /* run_matmul sets the rest. */
    float *x;
    struct row_block *blocks;
    int64_t rows, prepare_rows;
};

static void prepare_task(const void *arguments, int64_t task, void *scratch) {
    const struct matmul_plan *plan = arguments;
    const struct matmul_job *job = plan->job;
    for (int64_t row = task * plan->prepare_rows; row < min(plan->rows, (task + 1) * plan->prepare_rows); row++)
        plan->prepare_row(&job->matrix, job->x + row * job->matrix.inputs, plan->x + row * plan->x_stride);
}

static void matmul_task(const void *arguments, int64_t task, void *scratch) {
    const struct matmul_plan *plan = arguments;
    const struct matmul_job *job = plan->job;
    const struct microkernel *microkernel = plan->microkernel;
    int64_t panels = num_panels(&job->matrix);
    int64_t panel = task % panels;
    struct row_block block = plan->blocks[task / panels];
    int64_t first = block.first, count = block.count;
    int64_t num_tiles = ceil_div(count, microkernel->max_rows);
    const char *stored = job->matrix.weight + (block.expert * panels + panel) * plan->panel_bytes;
    _Alignas(64) vec sums[MAX_TILE_ROWS][2];
    struct tile tile = {
        .matrix = &job->matrix, .x_stride = plan->x_stride, .num_steps = plan->num_steps, .dtype = plan->dtype,
        .panel = plan->prepare_panel ? scratch : stored, .out = (float *)sums, .out_stride = PANEL,
    };
    if (plan->prepare_panel) plan->prepare_panel(&job->matrix, stored, scratch);

    /* Each tile prefetches its share of the next panel, so that memory and arithmetic overlap.
     * A lone tile prefetches a page ahead of itself. */
    tile.prefetch_stride = ceil_div(plan->panel_bytes, plan->num_steps * num_tiles);
    tile.prefetch = stored + (num_tiles > 1 || plan->prepare_panel ? plan->panel_bytes : 4096);
    if (microkernel->enter) microkernel->enter();
    for (int64_t t = 0; t < num_tiles; t++) {
        /* Rows are split evenly, because a last tile of one row would leave the multipliers idle. */
        int64_t row = first + count * t / num_tiles;
        int64_t rows = first + count * (t + 1) / num_tiles - row;
        tile.x = plan->x + row * plan->x_stride;
        for (int r = 0; r < rows; r++) { /* Output rows are far apart, and would each miss the cache. */
            const float *out = output_at(job, row + r, panel * (job->matrix.gated ? LANES : PANEL));
            __builtin_prefetch(out, 1);
            if (LANES == 16 && !job->matrix.gated) __builtin_prefetch(out + LANES, 1);
        }
        microkernel->run(rows, &tile);
        for (int half = 0; plan->panel_scales && half < 2; half++) {
            vec scales = plan->panel_scales(stored, half);
            for (int r = 0; r < rows; r++) sums[r][half] *= scales;
        }
        for (int r = 0; r < rows; r++) epilogue(job, row + r, block.expert, panel, sums[r][0], sums[r][1]);
        tile.prefetch += tile.num_steps * tile.prefetch_stride;
    }
    if (microkernel->leave) microkernel->leave();
}

/* A row block should stay in the L2 cache while the panels pass by, and leave work for every thread. */
static int64_t row_block_size(const struct matmul_plan *plan, int threads) {
    int64_t tile_rows = plan->microkernel->max_rows;
    int64_t panels = num_panels(&plan->job->matrix);
    int64_t size = TILES_PER_BLOCK * tile_rows;
    while (size > 128 && size * plan->x_stride * 4 > L2_BYTES) size /= 2;
    while (size > tile_rows && panels * ceil_div(plan->rows, size) < TASKS_PER_THREAD * threads) size /= 2;
    return size;
}

static int run_matmul(struct matmul_plan plan, int threads) {
    const struct matmul_job *job = plan.job;
    int64_t num_experts = job->matrix.num_experts;
    plan.rows = job->expert_starts ? job->expert_starts[num_experts] : job->rows;
    plan.x_stride = plan.prepare_row ? padded_stride(plan.x_stride) : job->matrix.inputs;
    int64_t block_size = row_block_size(&plan, threads);
    size_t x_bytes = plan.prepare_row ? 4 * (plan.rows + MAX_TILE_ROWS) * plan.x_stride : 0;
    char *scratch = caller_scratch(x_bytes + (plan.rows / block_size + num_experts) * sizeof(struct row_block));
    if (!scratch) return -1;
    plan.x = plan.prepare_row ? (float *)scratch : (float *)job->x;
    plan.blocks = (struct row_block *)(scratch + x_bytes);

    int64_t num_blocks = 0;
    for (int64_t expert = 0, row = 0; expert < num_experts; expert++) {
        int64_t end = job->expert_starts ? job->expert_starts[expert + 1] : job->rows;
        while (row < end) {
            plan.blocks[num_blocks] = (struct row_block){row, min(block_size, end - row), expert};
            row += plan.blocks[num_blocks++].count;
        }
    }
    plan.prepare_rows = rows_per_task(plan.rows, threads);
    if (plan.prepare_row && pool_run(prepare_task, &plan, ceil_div(plan.rows, plan.prepare_rows), 0, threads))
        return -1;
    size_t panel_scratch = plan.prepare_panel ? plan.num_steps * 2 * sizeof(vec) : 0;
    return pool_run(matmul_task, &plan, num_panels(&job->matrix) * num_blocks, panel_scratch, threads);
}
