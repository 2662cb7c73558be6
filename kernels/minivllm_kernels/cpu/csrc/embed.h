/* Embedding lookup, one token to a task. It reads a matrix in the matmul's layout, so that a tied
 * embedding and output head are stored once. A token's row is one lane of every step of a panel. */
#pragma once
#include "matmul_dequant.h"

INLINE void store_embedding(const struct embed_job *job, int64_t row, int64_t column, vec value) {
    int64_t width = job->table.inputs;
    store_or_add(job->out + row * width + column, value * (float)job->scale, width - column, job->accumulate);
}

static void embed_task(const void *arguments, int64_t row, void *scratch) {
    const struct embed_job *job = arguments;
    const struct matrix *table = &job->table;
    if (table->group_size) {
        const float *weights = scratch;
        (has_blocks(table) ? dequantize_block_row : dequantize_row)(table, job->ids[row], scratch);
        for (int64_t first = 0; first < table->inputs; first += LANES)
            store_embedding(job, row, first, load_n(weights + first, table->inputs - first, 0));
        return;
    }
    int64_t id = job->ids[row];
    int64_t dtype = table->dtype, itemsize = dtype_size(dtype);
    int64_t lane = id % PANEL;
    const char *panel = table->weight + id / PANEL * num_steps(table) * step_bytes(dtype);
    if (dtype == BFLOAT16) lane = in_pairs(dtype) ? 2 * lane : lane % LANES * 2 + lane / LANES;
    for (int64_t first = 0; first < table->inputs; first += LANES) {
        char gathered[sizeof(vec)] = {0};
        int64_t count = min(LANES, table->inputs - first);
        for (int64_t i = 0, k = first; i < count; i++, k++) {
            int64_t index = in_pairs(dtype) ? k / 2 * 2 * PANEL + lane + k % 2 : k * PANEL + lane;
            if (itemsize == 2) __builtin_memcpy(gathered + 2 * i, panel + 2 * index, 2);
            else __builtin_memcpy(gathered + 4 * i, panel + 4 * index, 4);
        }
        store_embedding(job, row, first, load_as(gathered, dtype));
    }
}

static int embed(const void *arguments, int threads) {
    const struct embed_job *job = arguments;
    int64_t floats = job->table.width * (has_blocks(&job->table) ? PANEL : 1);
    return pool_run(embed_task, job, job->rows, floats * sizeof(float), threads);
}
