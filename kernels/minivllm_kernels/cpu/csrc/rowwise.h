/* Kernels that treat each token alone: residual add + norm, gates, scaling and gather.
 * Activations are [rows][width] float32. A task is a few rows, taken one by one. */
#pragma once
#include "matmul.h"

typedef void row_fn(const void *job, int64_t row);

struct rowwise_plan {
    row_fn *run;
    const void *job;
    int64_t rows, task_rows;
};

static void rowwise_task(const void *arguments, int64_t task, void *scratch) {
    const struct rowwise_plan *plan = arguments;
    int64_t end = min(plan->rows, (task + 1) * plan->task_rows);
    for (int64_t row = task * plan->task_rows; row < end; row++) plan->run(plan->job, row);
}

static int run_rowwise(row_fn *run, const void *job, int64_t rows, int threads) {
    struct rowwise_plan plan = {run, job, rows, rows_per_task(rows, threads)};
    return pool_run(rowwise_task, &plan, ceil_div(rows, plan.task_rows), 0, threads);
}

INLINE float *strided_at(const struct strided *view, int64_t row, int64_t head) {
    return view->data + row * view->row_stride + head * view->head_stride;
}

INLINE float sum_of_squares(const float *x, int64_t width, float mean) {
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec centred = load_n(x + i, width - i, mean) - mean;
        squares = fmadd(centred, centred, squares);
    }
    return reduce_sum(squares);
}

/* RMSNorm, or LayerNorm if the norm has a bias. `out` may be `x`. */
static void normalise(const struct norm *norm, const float *x, float *out, int64_t width) {
    float mean = 0;
    if (norm->bias) {
        vec sum = splat(0);
        for (int64_t i = 0; i < width; i += LANES) sum += load_n(x + i, width - i, 0);
        mean = reduce_sum(sum) / width;
    }
    float scale = 1 / __builtin_sqrtf(sum_of_squares(x, width, mean) / width + (float)norm->eps);
    for (int64_t i = 0; i < width; i++) out[i] = (x[i] - mean) * scale * norm->weight[i];
    if (norm->bias)
        for (int64_t i = 0; i < width; i++) out[i] += norm->bias[i];
}

static void add_norm_row(const void *arguments, int64_t row) {
    const struct norm_job *job = arguments;
    int64_t width = job->width;
    float *hidden = job->hidden + row * width;
    if (job->update)
        for (int64_t i = 0; i < width; i++) hidden[i] += job->update[row * width + i];
    if (job->out) normalise(&job->norm, hidden, job->out + row * width, width);
}

static int add_norm(const void *job, int threads) {
    return run_rowwise(add_norm_row, job, ((const struct norm_job *)job)->rows, threads);
}

static void multiply_row(const void *arguments, int64_t row) {
    const struct multiply_job *job = arguments;
    int64_t size = job->size;
    for (int64_t head = 0; head < job->heads; head++) {
        const float *x = strided_at(&job->x, row, head), *gates = strided_at(&job->gates, row, head);
        float *out = job->out + (row * job->heads + head) * size;
        for (int64_t i = 0; i < size; i += LANES) {
            vec gate = job->one_gate_per_head ? splat(*gates) : load_n(gates + i, size - i, 0);
            store_n(out + i, load_n(x + i, size - i, 0) * activate(gate, job->activation), size - i);
        }
    }
}

static int multiply(const void *job, int threads) {
    return run_rowwise(multiply_row, job, ((const struct multiply_job *)job)->rows, threads);
}

static void scale_row(const void *arguments, int64_t row) {
    const struct scale_job *job = arguments;
    float *x = job->x + row * job->width;
    float factor = job->factor, cap = job->soft_cap;
    for (int64_t i = 0; i < job->width; i += LANES) {
        vec value = load_n(x + i, job->width - i, 0) * factor;
        if (cap) value = cap * (2 * sigmoid(value * (2 / cap)) - 1);
        store_n(x + i, value, job->width - i);
    }
}

static int scale_rows(const void *job, int threads) {
    return run_rowwise(scale_row, job, ((const struct scale_job *)job)->rows, threads);
}

static void gather_row(const void *arguments, int64_t row) {
    const struct gather_job *job = arguments;
    __builtin_memcpy(job->out + row * job->width, job->x + job->indices[row] * job->width, 4 * job->width);
}

static int gather(const void *job, int threads) {
    return run_rowwise(gather_row, job, ((const struct gather_job *)job)->rows, threads);
}
