/* Kernels that treat each token alone: residual + norm, RoPE + cache write, and picking rows. */
#pragma once

#define ROWWISE_TASK_ROWS 16

/* `out` may be `x`. */
static void normalise(const struct norm *norm, const float *x, float *out, int64_t width) {
    float mean = 0;
    if (norm->bias) {
        vec total = splat(0);
        for (int64_t i = 0; i < width; i += LANES) total += load_some(x + i, width - i, 0);
        mean = sum_lanes(total) / width;
    }
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec centred = load_some(x + i, width - i, mean) - mean;
        squares = multiply_add(centred, centred, squares);
    }
    float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + (float)norm->eps);
    for (int64_t i = 0; i < width; i++) out[i] = (x[i] - mean) * scale * norm->weight[i];
    if (norm->bias)
        for (int64_t i = 0; i < width; i++) out[i] += norm->bias[i];
}

static void add_norm_task(const void *arguments, int64_t task, void *scratch) {
    const struct norm_job *job = arguments;
    int64_t width = job->width, end = least(job->rows, (task + 1) * ROWWISE_TASK_ROWS);
    for (int64_t row = task * ROWWISE_TASK_ROWS; row < end; row++) {
        float *hidden = job->hidden + row * width;
        if (job->update)
            for (int64_t i = 0; i < width; i++) hidden[i] += job->update[row * width + i];
        if (job->out) normalise(&job->norm, hidden, job->out + row * width, width);
    }
}

static int add_norm(const void *arguments, int threads) {
    const struct norm_job *job = arguments;
    return pool_run(add_norm_task, job, ceil_div(job->rows, ROWWISE_TASK_ROWS), 0, threads);
}

INLINE void rotate(float *restrict head, const float *restrict angles, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float low = head[i], high = head[half + i], cos = angles[i], sin = angles[half + i];
        head[i] = low * cos - high * sin;
        head[half + i] = high * cos + low * sin;
    }
}

static void rope_cache_row(const struct rope_job *job, int64_t row) {
    const struct cache *cache = &job->cache;
    int64_t size = cache->head_size, query_heads = cache->query_heads, kv_heads = cache->kv_heads;
    float *qkv = job->qkv + row * (query_heads + 2 * kv_heads) * size;
    for (int64_t head = 0; head < query_heads + kv_heads; head++) {
        const struct norm *norm = head < query_heads ? &job->query_norm : &job->key_norm;
        if (norm->weight) normalise(norm, qkv + head * size, qkv + head * size, size);
        if (job->rope) rotate(qkv + head * size, job->rope + job->positions[row] * size, size / 2);
    }
    __builtin_memcpy(job->queries + row * query_heads * size, qkv, query_heads * size * 4);

    if (job->slots[row] < 0) return;
    for (int64_t head = 0; head < kv_heads; head++) {
        const float *key = qkv + (query_heads + head) * size;
        write_entry(cache, job->slots[row], head, key, key + kv_heads * size);
    }
}

static void rope_cache_task(const void *arguments, int64_t task, void *scratch) {
    const struct rope_job *job = arguments;
    int64_t end = least(job->rows, (task + 1) * ROWWISE_TASK_ROWS);
    for (int64_t row = task * ROWWISE_TASK_ROWS; row < end; row++) rope_cache_row(job, row);
}

static int rope_cache(const void *arguments, int threads) {
    const struct rope_job *job = arguments;
    return pool_run(rope_cache_task, job, ceil_div(job->rows, ROWWISE_TASK_ROWS), 0, threads);
}

static int gather(const void *arguments, int threads) {
    const struct gather_job *job = arguments;
    for (int64_t row = 0; row < job->rows; row++)
        __builtin_memcpy(job->out + row * job->width, job->x + job->picks[row] * job->width, 4 * job->width);
    return 0;
}
