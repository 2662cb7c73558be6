/* Where a block keeps its keys, values and scales, and how a token's are written. */
#pragma once
#include "matmul.h"

INLINE int64_t cache_type(const struct cache *cache) {
    return in_pairs(cache->dtype) && cache->head_size % 2 == 0 ? BFLOAT16_PAIRS : cache->dtype;
}

INLINE int is_scaled(int64_t dtype) { return size_of(dtype) == 1; }

/* Bytes that one token has in each row of a block's keys. */
INLINE int64_t key_item(int64_t type) { return type == BFLOAT16_PAIRS ? 4 : size_of(type); }

/* Bytes of one head's keys in a block, and so the distance from them to its values. */
INLINE int64_t keys_bytes(const struct cache *cache) {
    return cache->block_size * cache->head_size * size_of(cache->dtype);
}

INLINE char *keys_of(const struct cache *cache, int64_t block, int64_t head) {
    return cache->blocks + block * cache->block_bytes + cache->scales_bytes + 2 * head * keys_bytes(cache);
}

/* A plane is twice a head, plus one for its values. */
INLINE float *scales_of(const struct cache *cache, int64_t block, int64_t plane) {
    return (float *)(cache->blocks + block * cache->block_bytes) + plane * cache->block_size;
}

/* Rounds `count` values to `dtype`, and writes them in items that lie `stride` items apart. */
INLINE void scatter(char *to, int64_t item, int64_t stride, const float *values, int64_t count, int64_t dtype) {
    for (int64_t i = 0; i < count; i += LANES) {
        union { vec wide; hvec narrow; char bytes[sizeof(vec)]; } part = {load_some(values + i, count - i, 0)};
        if (dtype != FLOAT32) part.narrow = dtype == FLOAT16 ? to_float16(part.wide) : to_bfloat16(part.wide);
        int64_t bytes = least(LANES, count - i) * size_of(dtype);
        if (stride == 1 && bytes == sizeof(hvec)) __builtin_memcpy(to, part.bytes, sizeof(hvec)), to += bytes;
        else if (item == 2) for (int64_t at = 0; at < bytes; at += 2, to += 2 * stride) __builtin_memcpy(to, part.bytes + at, 2);
        else for (int64_t at = 0; at < bytes; at += 4, to += 4 * stride) __builtin_memcpy(to, part.bytes + at, 4);
    }
}

/* The same for 8 bits. Returns the scale, which is NaN if a value was not finite. */
static float scatter_scaled(char *to, int64_t stride, const float *values, int64_t count, int64_t dtype) {
    vec peak = splat(0), taint = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_some(values + i, count - i, 0);
        peak = maximum(magnitude(value), peak), taint += value * 0;
    }
    float scale = scale_for(largest_lane(peak), dtype == INT8 ? 127 : 448);
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_some(values + i, count - i, 0) / scale;
        uvec codes = dtype == INT8 ? (uvec)(value + TO_INTEGER) : to_float8(value);
        for (int lane = 0; lane < least(LANES, count - i); lane++, to += stride) *to = codes[lane];
    }
    return scale + sum_lanes(taint);
}

INLINE void write_entry(const struct cache *cache, int64_t slot, int64_t head, const float *key, const float *value) {
    int64_t block = slot / cache->block_size, offset = slot % cache->block_size, size = cache->head_size;
    int64_t item = size_of(cache->dtype), paired = key_item(cache_type(cache));
    char *keys = keys_of(cache, block, head), *values = keys + keys_bytes(cache) + offset * item * size;
    if (is_scaled(cache->dtype)) {
        scales_of(cache, block, 2 * head)[offset] = scatter_scaled(keys + offset, cache->block_size, key, size, cache->dtype);
        scales_of(cache, block, 2 * head + 1)[offset] = scatter_scaled(values, 1, value, size, cache->dtype);
    } else {
        scatter(keys + offset * paired, paired, cache->block_size, key, size, cache->dtype);
        scatter(values, item, 1, value, size, cache->dtype);
    }
}
