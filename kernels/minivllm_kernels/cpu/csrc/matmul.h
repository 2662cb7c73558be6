/* Products with packed weights. A panel is two vectors of outputs; a tile is up to MATMUL_ROWS
 * rows by one panel, held in registers and summed over the inputs from first to last. */
#pragma once

#define PANEL (2 * LANES)
/* Rows in a task: they stay in the second-level cache while the panels pass by. */
#define MATMUL_TASK_ROWS (12 * MATMUL_ROWS)

INLINE int64_t panel_outputs(const struct matrix *matrix) { return matrix->gated ? LANES : PANEL; }

INLINE int64_t panel_count(const struct matrix *matrix) {
    return ceil_div(matrix->outputs, panel_outputs(matrix));
}

/* bfloat16 halves are interleaved, so one load widens with a shift and a mask. */
INLINE void load_panel_row(const char *from, int64_t dtype, vec *low, vec *high) {
    if (dtype == BFLOAT16) {
        uvec pairs = (uvec)load(from);
        *low = (vec)(pairs << 16);
        *high = (vec)(pairs & 0xffff0000u);
    } else {
        *low = load_as(from, dtype);
        *high = load_as(from + LANES * size_of(dtype), dtype);
    }
}

INLINE void multiply_tile(int rows, int dtype, const float *x, const char *panel, int64_t inputs,
                          const char *ahead, int64_t ahead_step, vec sums[][2]) {
    vec acc[MATMUL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t k = 0; k < inputs; k++, panel += PANEL * size_of(dtype), ahead += ahead_step) {
        vec low, high;
        load_panel_row(panel, dtype, &low, &high);
        __builtin_prefetch(ahead, 0, 2);
        UNROLL for (int r = 0; r < rows; r++) {
            vec input = splat(x[r * inputs + k]);
            acc[r][0] = multiply_add(input, low, acc[r][0]);
            acc[r][1] = multiply_add(input, high, acc[r][1]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = acc[r][0], sums[r][1] = acc[r][1];
}

/* Both activations are x * sigmoid(z): tanh(u) = 2 sigmoid(2u) - 1. */
INLINE vec activate(vec x, int64_t activation) {
    if (activation == IDENTITY) return x;
    vec z = activation == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    return x / (1.0f + exponential(-z));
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

static void matmul_task(const void *arguments, int64_t task, void *scratch) {
    const struct matmul_job *job = arguments;
    const struct matrix *matrix = &job->matrix;
    int64_t panels = panel_count(matrix), panel = task % panels, inputs = matrix->inputs;
    int64_t first = task / panels * MATMUL_TASK_ROWS;
    int64_t count = least(MATMUL_TASK_ROWS, job->rows - first);
    int64_t tiles = ceil_div(count, MATMUL_ROWS), row_bytes = PANEL * size_of(matrix->dtype);
    const char *weights = matrix->weight + panel * inputs * row_bytes;

    /* Each tile fetches its part of the next panel, so memory and arithmetic overlap. */
    int64_t ahead_step = ceil_div(row_bytes, tiles);
    const char *ahead = weights + (tiles > 1 ? inputs * row_bytes : 4096);
    for (int64_t tile = 0; tile < tiles; tile++, ahead += inputs * ahead_step) {
        /* Even tiles: a last one of a single row would leave the multipliers idle. */
        int64_t row = first + count * tile / tiles, rows = first + count * (tile + 1) / tiles - row;
        vec sums[MATMUL_ROWS][2];
        WITH_DTYPE(matrix->dtype, WITH_ROWS(rows, MATMUL_ROWS,
            multiply_tile(ROWS, DTYPE, job->x + row * inputs, weights, inputs, ahead, ahead_step, sums)))
        for (int r = 0; r < rows; r++) finish_row(job, row + r, panel, sums[r][0], sums[r][1]);
    }
}

static int matmul(const void *arguments, int threads) {
    const struct matmul_job *job = arguments;
    int64_t tasks = panel_count(&job->matrix) * ceil_div(job->rows, MATMUL_TASK_ROWS);
    return pool_run(matmul_task, job, tasks, 0, threads);
}

/* Reads the packed matrix, so a tied embedding and output head are stored once. */
static void embed_task(const void *arguments, int64_t row, void *scratch) {
    const struct embed_job *job = arguments;
    const struct matrix *table = &job->table;
    int64_t id = job->ids[row], row_bytes = PANEL * size_of(table->dtype);
    const char *panel = table->weight + id / PANEL * table->inputs * row_bytes;
    float *out = job->out + row * table->inputs;
    for (int64_t k = 0; k < table->inputs; k++) {
        vec halves[2];
        load_panel_row(panel + k * row_bytes, table->dtype, &halves[0], &halves[1]);
        float value = halves[id % PANEL / LANES][id % LANES];
        out[k] = job->accumulate ? out[k] + value : value;
    }
}

static int embed(const void *arguments, int threads) {
    const struct embed_job *job = arguments;
    return pool_run(embed_task, job, job->rows, 0, threads);
}
