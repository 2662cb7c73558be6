/* The layout of a KV block, and how a token is written into one.
 *
 *   scales   [head][key or value][block_size] float32, only if the entries have 8 bits;
 *   then, for each head:
 *   keys     [head_size][block_size], so that a vector holds one feature of neighbouring tokens;
 *   values   [block_size][head_size].
 *
 * As BFLOAT16_PAIRS, a lane holds two features, and keys are [head_size / 2][block_size][2].
 * A latent cache has only the values and their scales, which serve as the keys too.
 */
#pragma once
#include "matmul_float.h"

INLINE int64_t cache_dtype(const struct kv_cache *cache) {
    return in_pairs(cache->dtype) && cache->head_size % 2 == 0 ? BFLOAT16_PAIRS : cache->dtype;
}

INLINE int is_quantized(int64_t dtype) { return dtype_size(dtype) == 1; }

/* Bytes that one token takes in each row of a block's keys. */
INLINE int64_t key_itemsize(int64_t dtype) { return dtype == BFLOAT16_PAIRS ? 4 : dtype_size(dtype); }

/* Bytes of one head's keys in a block, and so the distance from them to its values. */
INLINE int64_t keys_bytes(const struct kv_cache *cache) {
    return cache->is_latent ? 0 : cache->block_size * cache->head_size * dtype_size(cache->dtype);
}

INLINE char *block_keys(const struct kv_cache *cache, int64_t block, int64_t head) {
    return cache->blocks + block * cache->block_bytes + cache->scales_bytes + 2 * head * keys_bytes(cache);
}

/* `plane` is 2 * head for a head's keys, and 2 * head + 1 for its values. */
INLINE float *block_scales(const struct kv_cache *cache, int64_t block, int64_t plane) {
    return (float *)(cache->blocks + block * cache->block_bytes) + (cache->is_latent ? 0 : plane) * cache->block_size;
}

/* Rounds `count` values to `dtype`, and writes them as items that lie `stride` items apart. */
INLINE void scatter(char *to, int64_t itemsize, int64_t stride, const float *values, int64_t count, int64_t dtype) {
    for (int64_t i = 0; i < count; i += LANES) {
        union { vec f32; hvec f16; char bytes[sizeof(vec)]; } chunk = {load_n(values + i, count - i, 0)};
        if (dtype != FLOAT32) chunk.f16 = dtype == FLOAT16 ? to_float16(chunk.f32) : to_bfloat16(chunk.f32);
        int64_t bytes = min(LANES, count - i) * dtype_size(dtype);
        if (stride == 1 && bytes == sizeof(hvec)) {
            __builtin_memcpy(to, chunk.bytes, sizeof(hvec));
            to += bytes;
        } else if (itemsize == 2) {
            for (int64_t b = 0; b < bytes; b += 2, to += 2 * stride) __builtin_memcpy(to, chunk.bytes + b, 2);
        } else {
            for (int64_t b = 0; b < bytes; b += 4, to += 4 * stride) __builtin_memcpy(to, chunk.bytes + b, 4);
        }
    }
}

/* `scatter` for int8 and fp8. Returns the scale, which is NaN if a value was not finite. */
static float scatter_quantized(char *to, int64_t stride, const float *values, int64_t count, int64_t dtype) {
    vec amax = splat(0), zero_or_nan = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_n(values + i, count - i, 0);
        amax = vec_max(vec_abs(value), amax);
        zero_or_nan += value * 0;
    }
    float scale = quant_scale(reduce_max(amax), dtype == INT8 ? 127 : 448);
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_n(values + i, count - i, 0) / scale;
        uvec bytes = dtype == INT8 ? (uvec)(value + ROUND_MAGIC) : to_float8(value);
        for (int lane = 0; lane < min(LANES, count - i); lane++, to += stride) *to = bytes[lane];
    }
    return scale + reduce_sum(zero_or_nan);
}

INLINE void write_kv(const struct kv_cache *cache, int64_t slot, int64_t head, const float *key, const float *value) {
    int64_t block = slot / cache->block_size, offset = slot % cache->block_size;
    int64_t size = cache->head_size;
    int64_t value_item = dtype_size(cache->dtype), key_item = key_itemsize(cache_dtype(cache));
    char *keys = block_keys(cache, block, head);
    char *values = keys + keys_bytes(cache) + offset * value_item * size;
    if (is_quantized(cache->dtype))
        block_scales(cache, block, 2 * head + 1)[offset] = scatter_quantized(values, 1, value, size, cache->dtype);
    else scatter(values, value_item, 1, value, size, cache->dtype);
    if (cache->is_latent) return;
    if (is_quantized(cache->dtype))
        block_scales(cache, block, 2 * head)[offset] =
            scatter_quantized(keys + offset, cache->block_size, key, size, cache->dtype);
    else scatter(keys + offset * key_item, key_item, cache->block_size, key, size, cache->dtype);
}
