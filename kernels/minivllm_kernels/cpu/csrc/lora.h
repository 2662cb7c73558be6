/* LoRA: out += B (A x), where each row has the A and B of its own adapter. A task takes one tile of an
 * adapter's rows through A and then B, so the threads meet once for all the adapters of a fused matrix.
 *
 * B is packed as matmul_float.h reads it. Its panels are wider than a common rank, so A is
 * [rank / LANES][inputs][LANES], and a step is a pair of inputs.
 */
#pragma once
#include "matmul_float.h"

#define LORA_PREFETCH_BYTES 6144

struct lora_task {
    const struct lora_module *module;
    const int32_t *rows;
    int64_t count;
};

struct lora_plan {
    const struct lora_job *job;
    struct lora_task *tasks;
};

INLINE void shrink_tile(int rows, int dtype, struct tile tile) {
    vec acc[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0; k < tile.num_steps; k++, tile.panel += step_bytes(dtype)) {
        vec even, odd;
        load_step(tile.panel, dtype, &even, &odd);
        prefetch_step(&tile, step_bytes(dtype));
        UNROLL for (int r = 0; r < rows; r++) {
            const float *pair = tile.x + r * tile.x_stride + 2 * k;
            acc[r][0] = fmadd(splat(pair[0]), even, acc[r][0]);
            acc[r][1] = fmadd(splat(pair[1]), odd, acc[r][1]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) store(tile.out + r * tile.out_stride, acc[r][0] + acc[r][1]);
}

static void run_shrink_tile(int64_t rows, const struct tile *tile) {
    WITH_ROWS(rows, MATMUL_ROWS,
        if (tile->dtype == FLOAT32) shrink_tile(ROWS, FLOAT32, *tile);
        else shrink_tile(ROWS, FLOAT16, *tile))
}

/* Runs one panel, and leaves the tile at the next. */
INLINE void lora_panel(void (*run)(int64_t, const struct tile *), int64_t rows, struct tile *tile) {
    tile->prefetch = tile->panel + LORA_PREFETCH_BYTES;
    run(rows, tile);
    tile->panel += tile->num_steps * step_bytes(tile->dtype);
}

static void lora_task(const void *arguments, int64_t index, void *scratch) {
    const struct lora_plan *plan = arguments;
    const struct lora_job *job = plan->job;
    const struct lora_task task = plan->tasks[index];
    const struct lora_module *module = task.module;
    int64_t x_stride = padded_stride(job->inputs), rank_stride = round_up(module->rank, PANEL);
    float *x = scratch, *shrunk = x + MATMUL_ROWS * x_stride;
    for (int64_t r = 0; r < task.count; r++) {
        __builtin_memcpy(x + r * x_stride, job->x + task.rows[r] * job->inputs, 4 * job->inputs);
        if (job->inputs % 2) x[r * x_stride + job->inputs] = 0;
    }

    struct tile tile = {
        .x = x, .x_stride = x_stride, .num_steps = ceil_div(job->inputs, 2), .dtype = job->dtype, .panel = module->a,
        .prefetch_stride = step_bytes(job->dtype), .out = shrunk, .out_stride = rank_stride,
    };
    for (; tile.out < shrunk + module->rank; tile.out += LANES) lora_panel(run_shrink_tile, task.count, &tile);

    _Alignas(64) vec sums[MATMUL_ROWS][2];
    tile = (struct tile){
        .x = shrunk, .x_stride = rank_stride, .num_steps = module->rank, .dtype = job->dtype, .panel = module->b,
        .prefetch_stride = step_bytes(job->dtype), .out = (float *)sums, .out_stride = PANEL,
    };
    for (int64_t column = 0; column < module->outputs; column += PANEL) {
        lora_panel(run_float_tile, task.count, &tile);
        for (int64_t r = 0; r < task.count; r++) {
            float *out = job->out + task.rows[r] * job->out_width + module->first_output + column;
            store_or_add(out, sums[r][0], module->outputs - column, 1);
            store_or_add(out + LANES, sums[r][1], module->outputs - column - LANES, 1);
        }
    }
}

static int lora(const void *arguments, int threads) {
    const struct lora_job *job = arguments;
    int64_t max_tasks = job->num_modules * ceil_div(job->rows, MATMUL_ROWS);
    struct lora_plan plan = {job, caller_scratch(max_tasks * sizeof(struct lora_task) + 4 * job->rows)};
    if (!plan.tasks) return -1;
    int32_t *rows = (int32_t *)(plan.tasks + max_tasks); /* Those of one adapter, and then the next's. */
    int64_t num_tasks = 0, count = 0, max_rank = 0;
    for (const struct lora_module *module = job->modules; module < job->modules + job->num_modules; module++) {
        if (module == job->modules || module->adapter != module[-1].adapter) {
            rows += count;
            count = 0;
            for (int64_t row = 0; row < job->rows; row++)
                if (job->adapters[row] == module->adapter) rows[count++] = row;
        }
        int64_t num_tiles = ceil_div(count, MATMUL_ROWS);
        for (int64_t t = 0; t < num_tiles; t++) {
            int64_t first = count * t / num_tiles, end = count * (t + 1) / num_tiles;
            plan.tasks[num_tasks++] = (struct lora_task){module, rows + first, end - first};
        }
        max_rank = max(max_rank, module->rank);
    }
    size_t scratch_bytes = 4 * MATMUL_ROWS * (padded_stride(job->inputs) + round_up(max_rank, PANEL));
    return num_tasks ? pool_run(lora_task, &plan, num_tasks, scratch_bytes, threads) : 0;
}
