/* Products with packed weights. A panel is two vectors of outputs; a tile is up to MATMUL_ROWS
 * rows by one panel, held in registers and summed over the inputs from first to last. */
#pragma once

#define PANEL (2 * LANES)
/* Rows in a task: they stay in the second-level cache while the panels pass by. */
#define MATMUL_TASK_ROWS (16 * MATMUL_ROWS)
#define ROUND_TASK_ROWS 32

/* Then a step of the sum takes two inputs, and `x` is rounded to bfloat16 first. */
INLINE int in_pairs(int64_t dtype) { return MULTIPLIES_PAIRS && dtype == BFLOAT16; }
INLINE int64_t step_count(const struct matrix *matrix) { return ceil_div(matrix->inputs, 1 + in_pairs(matrix->dtype)); }
INLINE int64_t step_bytes(int64_t dtype) { return PANEL * size_of(dtype) * (1 + in_pairs(dtype)); }

INLINE int64_t panel_outputs(const struct matrix *matrix) { return matrix->gated ? LANES : PANEL; }

INLINE int64_t panel_count(const struct matrix *matrix) {
    return ceil_div(matrix->outputs, panel_outputs(matrix));
}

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

INLINE void multiply_tile(int rows, int dtype, const float *x, int64_t stride, const char *panel,
                          int64_t steps, const char *ahead, int64_t ahead_step, vec sums[][2]) {
    vec acc[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0; k < steps; k++, panel += step_bytes(dtype), ahead += ahead_step) {
        vec low, high;
        load_panel_row(panel, dtype, &low, &high);
        __builtin_prefetch(ahead, 0, 2);
        if (step_bytes(dtype) > 64) __builtin_prefetch(ahead + 64, 0, 2);
        UNROLL for (int r = 0; r < rows; r++) {
            vec input = splat(x[r * stride + k]);
            acc[r][0] = add_step(dtype, input, low, acc[r][0]);
            acc[r][1] = add_step(dtype, input, high, acc[r][1]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = acc[r][0], sums[r][1] = acc[r][1];
}

/* Both activations are x * sigmoid(z): tanh(u) = 2 sigmoid(2u) - 1. */
INLINE vec activate(vec x, int64_t activation) {
    if (activation == IDENTITY) return x;
    vec z = activation == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    return x / (1.0f + exponential(-maximum(splat(-88), z)));
}

INLINE void emit(const struct matmul_job *job, int64_t row, int64_t column, vec value) {
    float *to = job->out + row * job->matrix.outputs + column;
    int64_t left = job->matrix.outputs - column;
    store_some(to, job->accumulate ? value + load_some(to, left, 0) : value, left);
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

/* A job, and its inputs as the tiles read them. */
struct product {
    const struct matmul_job *job;
    float *x;
    int64_t stride;
};

static void matmul_task(const void *arguments, int64_t task, void *scratch) {
    const struct product *product = arguments;
    const struct matmul_job *job = product->job;
    const struct matrix *matrix = &job->matrix;
    int64_t panels = panel_count(matrix), panel = task % panels, block = task / panels;
    int64_t first = block * MATMUL_TASK_ROWS, count = least(MATMUL_TASK_ROWS, job->rows - first);
    int64_t tiles = ceil_div(count, MATMUL_ROWS), steps = step_count(matrix), bytes = step_bytes(matrix->dtype);
    const char *weights = matrix->weight + panel * steps * bytes;

    /* Each tile fetches its part of the next panel, so memory and arithmetic overlap. */
    int64_t ahead_step = ceil_div(bytes, tiles);
    const char *ahead = weights + (tiles > 1 ? steps * bytes : 4096);
    for (int64_t tile = 0; tile < tiles; tile++, ahead += steps * ahead_step) {
        /* Even tiles: a last one of a single row would leave the multipliers idle. */
        int64_t row = first + count * tile / tiles, rows = first + count * (tile + 1) / tiles - row;
        const float *x = product->x + row * product->stride;
        vec sums[MATMUL_ROWS][2];
        WITH_DTYPE(matrix->dtype, WITH_ROWS(rows, MATMUL_ROWS,
            multiply_tile(ROWS, DTYPE, x, product->stride, weights, steps, ahead, ahead_step, sums)))
        for (int r = 0; r < rows; r++) finish_row(job, row + r, panel, sums[r][0], sums[r][1]);
    }
}

/* `to` may be `from`, and gets zeros up to a whole half vector. */
INLINE void round_to_pairs(const float *from, float *to, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        hvec pairs = to_pairs(load_some(from + i, count - i, 0));
        __builtin_memcpy(to + i / 2, &pairs, sizeof pairs);
    }
}

static void round_task(const void *arguments, int64_t task, void *scratch) {
    const struct product *product = arguments;
    int64_t inputs = product->job->matrix.inputs, end = least(product->job->rows, (task + 1) * ROUND_TASK_ROWS);
    for (int64_t row = task * ROUND_TASK_ROWS; row < end; row++)
        round_to_pairs(product->job->x + row * inputs, product->x + row * product->stride, inputs);
}

static int matmul(const void *arguments, int threads) {
    const struct matmul_job *job = arguments;
    const struct matrix *matrix = &job->matrix;
    struct product product = {job, (float *)job->x, matrix->inputs};
    if (in_pairs(matrix->dtype)) {
        /* An odd number of cache lines, or a tile's rows could all fall in one set of the cache. */
        product.stride = (ceil_div(step_count(matrix), LANES) | 1) * LANES;
        product.x = caller_scratch(4 * job->rows * product.stride);
        if (!product.x || pool_run(round_task, &product, ceil_div(job->rows, ROUND_TASK_ROWS), 0, threads)) return -1;
    }
    return pool_run(matmul_task, &product, panel_count(matrix) * ceil_div(job->rows, MATMUL_TASK_ROWS), 0, threads);
}

/* Reads the packed matrix, so a tied embedding and output head are stored once. */
static void embed_task(const void *arguments, int64_t row, void *scratch) {
    const struct embed_job *job = arguments;
    const struct matrix *table = &job->table;
    int64_t id = job->ids[row], dtype = table->dtype, item = size_of(dtype), lane = id % PANEL;
    const char *panel = table->weight + id / PANEL * step_count(table) * step_bytes(dtype);
    if (dtype == BFLOAT16) lane = in_pairs(dtype) ? 2 * lane : lane % LANES * 2 + lane / LANES;
    float *out = job->out + row * table->inputs;
    for (int64_t first = 0; first < table->inputs; first += LANES) {
        char gathered[sizeof(vec)] = {0};
        int64_t count = least(LANES, table->inputs - first);
        for (int64_t i = 0, k = first; i < count; i++, k++) {
            int64_t at = in_pairs(dtype) ? k / 2 * 2 * PANEL + lane + k % 2 : k * PANEL + lane;
            if (item == 2) __builtin_memcpy(gathered + 2 * i, panel + 2 * at, 2);
            else __builtin_memcpy(gathered + 4 * i, panel + 4 * at, 4);
        }
        vec value = load_as(gathered, dtype);
        store_some(out + first, job->accumulate ? value + load_some(out + first, count, 0) : value, count);
    }
}

static int embed(const void *arguments, int threads) {
    const struct embed_job *job = arguments;
    return pool_run(embed_task, job, job->rows, 0, threads);
}
