/* Kernels that treat each token alone: residual add + norm, RoPE + cache write, and gather.
 * Activations are [rows][width] float32. A task is a few rows, taken one by one. */
#pragma once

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

/* RMSNorm, or LayerNorm if the norm has a bias. `out` may be `x`. */
static void normalise(const struct norm *norm, const float *x, float *out, int64_t width) {
    float mean = 0;
    if (norm->bias) {
        vec sum = splat(0);
        for (int64_t i = 0; i < width; i += LANES) sum += load_n(x + i, width - i, 0);
        mean = reduce_sum(sum) / width;
    }
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec centred = load_n(x + i, width - i, mean) - mean;
        squares = fmadd(centred, centred, squares);
    }
    float scale = 1 / __builtin_sqrtf(reduce_sum(squares) / width + (float)norm->eps);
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

/* NeoX style: feature i turns with feature i + half. */
INLINE void apply_rope(float *restrict head, const float *restrict cos_sin, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        float cos = cos_sin[i], sin = cos_sin[half + i];
        head[i] = low * cos - high * sin;
        head[half + i] = high * cos + low * sin;
    }
}

static void rope_cache_row(const void *arguments, int64_t row) {
    const struct rope_job *job = arguments;
    const struct kv_cache *cache = &job->cache;
    int64_t size = cache->head_size, query_heads = cache->query_heads, kv_heads = cache->kv_heads;
    float *qkv = job->qkv + row * (query_heads + 2 * kv_heads) * size;
    for (int64_t head = 0; head < query_heads + kv_heads; head++) {
        const struct norm *norm = head < query_heads ? &job->query_norm : &job->key_norm;
        if (norm->weight) normalise(norm, qkv + head * size, qkv + head * size, size);
        if (job->rope) apply_rope(qkv + head * size, job->rope + job->positions[row] * size, size / 2);
    }
    __builtin_memcpy(job->queries + row * query_heads * size, qkv, query_heads * size * 4);

    if (job->slots[row] < 0) return; /* A padding token has no slot. */
    for (int64_t head = 0; head < kv_heads; head++) {
        const float *key = qkv + (query_heads + head) * size;
        write_kv(cache, job->slots[row], head, key, key + kv_heads * size);
    }
}

static int rope_cache(const void *job, int threads) {
    return run_rowwise(rope_cache_row, job, ((const struct rope_job *)job)->rows, threads);
}

static void gather_row(const void *arguments, int64_t row) {
    const struct gather_job *job = arguments;
    __builtin_memcpy(job->out + row * job->width, job->x + job->indices[row] * job->width, 4 * job->width);
}

static int gather(const void *job, int threads) {
    return run_rowwise(gather_row, job, ((const struct gather_job *)job)->rows, threads);
}
