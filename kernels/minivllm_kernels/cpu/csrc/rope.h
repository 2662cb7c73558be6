/* All that lies between the QKV projection and attention: the heads' norms, RoPE, and the cache write. */
#pragma once
#include "kv_cache.h"
#include "rowwise.h"

/* Feature i turns with feature i + half, as in GPT-NeoX, or with its neighbour, as in GPT-J. */
INLINE void apply_rope(int interleaved, float *restrict head, const float *restrict cos_sin, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        int64_t first = interleaved ? 2 * i : i, second = interleaved ? 2 * i + 1 : half + i;
        float x1 = head[first], x2 = head[second];
        float cos = cos_sin[i], sin = cos_sin[half + i];
        head[first] = x1 * cos - x2 * sin;
        head[second] = x2 * cos + x1 * sin;
    }
}

/* Copies a token's heads to `out`, and norms and turns them there. */
static void rotate_heads(const struct rope_job *job, int64_t row, const struct strided *from, int64_t heads,
                         const struct norm *norm, int64_t norm_width, float *out) {
    int64_t size = job->cache.head_size, width = job->rope_width;
    for (int64_t head = 0; head < heads; head++) __builtin_memcpy(out + head * size, strided_at(from, row, head), 4 * size);
    int64_t normed = job->cache.is_latent ? norm_width : heads * size;
    for (int64_t i = 0; norm->weight && i < normed; i += norm_width) normalise(norm, out + i, out + i, norm_width);
    for (int64_t head = 0; job->rope && head < heads; head++) {
        float *turned = out + head * size + (job->cache.is_latent ? size - width : 0);
        const float *cos_sin = job->rope + job->positions[row] * width;
        if (job->interleaved) apply_rope(1, turned, cos_sin, width / 2);
        else apply_rope(0, turned, cos_sin, width / 2);
    }
}

static void rope_cache_row(const void *arguments, int64_t row) {
    const struct rope_job *job = arguments;
    const struct kv_cache *cache = &job->cache;
    int64_t size = cache->head_size, query_width = cache->query_heads * size;
    float *queries = job->out + row * query_width;
    rotate_heads(job, row, &job->queries, cache->query_heads, &job->query_norm, job->query_norm_width, queries);
    if (job->query_scales)
        for (int64_t i = 0; i < query_width; i++) queries[i] *= job->query_scales[job->positions[row]];

    if (!job->keys.data || job->slots[row] < 0) return; /* A padding token has no slot. */
    float keys[cache->kv_heads * size], normed[size];
    rotate_heads(job, row, &job->keys, cache->kv_heads, &job->key_norm, job->key_norm_width, keys);
    for (int64_t head = 0; head < cache->kv_heads; head++) {
        const float *value = cache->is_latent ? keys : strided_at(&job->values, row, head);
        if (job->value_norm.weight) normalise(&job->value_norm, value, normed, size);
        write_kv(cache, job->slots[row], head, keys + head * size, job->value_norm.weight ? normed : value);
    }
}

static int rope_cache(const void *job, int threads) {
    return run_rowwise(rope_cache_row, job, ((const struct rope_job *)job)->rows, threads);
}
