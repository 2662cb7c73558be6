/* Attention's two products, reading the blocks of kv_cache.h in place. A decode step uses these, since it
 * reads each key and value once.
 *
 *   compute_scores   Q K^T;  loop order: positions > features > rows;
 *   sum_values       P V;    loop order: features > positions > rows.
 */
#pragma once
#include "kv_cache.h"

#define PARTITION_SIZE 256
#define SCORE_STRIDE (PARTITION_SIZE + 16) /* A row has room for a last vector that starts at its end. */

/* The positions of one partition of one KV head that some rows see. Blocks behind a sliding window are
 * not read. `origin` is a multiple of PANEL, so that a position keeps its lane as the window moves. */
struct context {
    const struct kv_cache *cache;
    const int32_t *block_table;
    int64_t head, seq_len;
    int64_t origin;
    int64_t first, length; /* The visible positions are first to length - 1, counted from `origin`. */
};

/* A position, as an index into the block table and an offset in that block. */
struct cursor {
    int64_t block, offset;
};

INLINE struct cursor first_visible(const struct context *context) {
    int64_t position = context->origin + context->first;
    int64_t size = context->cache->block_size;
    return position ? (struct cursor){position / size, position % size} : (struct cursor){0, 0};
}

INLINE const char *keys_at(const struct context *context, struct cursor cursor) {
    const struct kv_cache *cache = context->cache;
    const char *keys = block_keys(cache, context->block_table[cursor.block], context->head);
    return keys + cursor.offset * key_itemsize(cache_dtype(cache));
}

/* Returns the keys at the cursor and sets `position`. Then advances by a vector, or to the next block.
 * Past the context's end, any valid keys will do: their scores go into the padding after the row. */
INLINE const char *next_keys(const struct context *context, struct cursor *cursor, int64_t *position) {
    const struct kv_cache *cache = context->cache;
    int64_t absolute = cursor->block * cache->block_size + cursor->offset;
    *position = min(absolute - context->origin, context->length);
    if (absolute >= context->seq_len) return keys_at(context, first_visible(context));
    const char *keys = keys_at(context, *cursor);
    cursor->offset += LANES;
    if (cursor->offset >= cache->block_size) *cursor = (struct cursor){cursor->block + 1, 0};
    return keys;
}

INLINE vec attention_fma(int dtype, vec a, vec b, vec acc) {
    return dtype == BFLOAT16_PAIRS ? dot_bf16(a, b, acc) : fmadd(a, b, acc);
}

/* Lanes past a block's end hold garbage, which the next block's scores overwrite, since stores go in
 * order of position. The loop also fetches these positions' values and the next keys from memory. */
INLINE void compute_scores(int rows, int dtype, const struct context *context, const float *queries,
                           int64_t query_stride, float *scores) {
    const struct kv_cache *cache = context->cache;
    int64_t feature_bytes = cache->block_size * key_itemsize(dtype);
    int64_t values_offset = keys_bytes(cache);
    int64_t steps = dtype == BFLOAT16_PAIRS ? cache->head_size / 2 : cache->head_size;
    struct cursor cursor = first_visible(context);
    const char *keys[ATTENTION_VECTORS], *keys_ahead[ATTENTION_VECTORS];
    int64_t positions[ATTENTION_VECTORS], positions_ahead[ATTENTION_VECTORS];
    UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) keys_ahead[v] = next_keys(context, &cursor, &positions_ahead[v]);

    while (positions_ahead[0] < context->length) {
        vec acc[ATTENTION_ROWS][ATTENTION_VECTORS];
        UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
            keys[v] = keys_ahead[v];
            positions[v] = positions_ahead[v];
            keys_ahead[v] = next_keys(context, &cursor, &positions_ahead[v]);
            UNROLL for (int r = 0; r < rows; r++) acc[r][v] = splat(0);
        }
        for (int64_t d = 0; d < steps; d++) {
            vec key[ATTENTION_VECTORS];
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
                key[v] = load_as(keys[v] + d * feature_bytes, dtype == BFLOAT16_PAIRS ? FLOAT32 : dtype);
                __builtin_prefetch(keys_ahead[v] + d * feature_bytes, 0, 2);
                __builtin_prefetch(keys[v] + values_offset + d * feature_bytes, 0, 2);
            }
            UNROLL for (int r = 0; r < rows; r++) {
                vec query = splat(queries[r * query_stride + d]);
                UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                    acc[r][v] = attention_fma(dtype, query, key[v], acc[r][v]);
            }
        }
        UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
            UNROLL for (int r = 0; r < rows; r++) store(scores + r * SCORE_STRIDE + positions[v], acc[r][v]);
    }
}

/* Walks a head's values one position at a time. */
struct value_cursor {
    const int32_t *next_block;
    int64_t feature_offset, left_in_block, stride;
    const char *next;
};

INLINE const char *next_values(const struct context *context, struct value_cursor *cursor) {
    if (__builtin_expect(cursor->left_in_block == 0, 0)) {
        const struct kv_cache *cache = context->cache;
        cursor->next = block_keys(cache, *cursor->next_block++, context->head) + keys_bytes(cache)
                     + cursor->feature_offset;
        cursor->left_in_block = cache->block_size;
        cursor->stride = cache->head_size * dtype_size(cache->dtype);
    }
    const char *values = cursor->next;
    cursor->next += cursor->stride;
    cursor->left_in_block--;
    return values;
}

/* A cursor at the first visible position. */
INLINE struct value_cursor open_values(const struct context *context, int64_t feature_offset) {
    struct cursor start = first_visible(context);
    struct value_cursor cursor = {context->block_table + start.block, feature_offset};
    next_values(context, &cursor); /* Opens the first block, and leaves the cursor at offset 1. */
    cursor.next += (start.offset - 1) * cursor.stride;
    cursor.left_in_block -= start.offset - 1;
    return cursor;
}

/* Computes `vectors` vectors of each row's output, from `first_feature` on. */
INLINE void sum_values(int rows, int dtype, int vectors, const struct context *context, int64_t first_feature,
                       const float *weights, float *out, int64_t out_stride) {
    int64_t itemsize = dtype_size(dtype);
    vec acc[ATTENTION_ROWS][ATTENTION_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) acc[r][v] = splat(0);

    /* When `paired` is 1, a step takes an even position and the odd one after it, which may lie in
     * the next block. Zeros stand in for a position that is not visible. */
    static const char zeros[ATTENTION_VECTORS * sizeof(hvec)];
    int paired = dtype == BFLOAT16_PAIRS;
    struct value_cursor cursor = open_values(context, first_feature * itemsize);
    int64_t step = context->first >> paired;
    int64_t left = context->length - (step << paired);
    for (int skip_even = paired & context->first; left > 0; step++, left -= 1 + paired, skip_even = 0) {
        const char *values = skip_even ? zeros : next_values(context, &cursor);
        const char *odd_values = paired && left > 1 ? next_values(context, &cursor) : zeros;
        vec value[ATTENTION_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            int64_t offset = v * LANES * itemsize;
            value[v] = paired ? zip_bf16(values + offset, odd_values + offset) : load_as(values + offset, dtype);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            vec weight = splat(weights[r * SCORE_STRIDE + step]);
            UNROLL for (int v = 0; v < vectors; v++) acc[r][v] = attention_fma(dtype, weight, value[v], acc[r][v]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) store(out + r * out_stride + first_feature + v * LANES, acc[r][v]);
}

static void paged_scores(const struct context *context, int64_t rows, const float *queries, int64_t stride,
                         float *scores) {
    int64_t dtype = cache_dtype(context->cache);
    WITH_CACHE_DTYPE(dtype, WITH_ROWS(rows, ATTENTION_ROWS,
        compute_scores(ROWS, DTYPE, context, queries, stride, scores)))
}

static void paged_values(const struct context *context, int64_t rows, const float *weights, float *out,
                         int64_t stride) {
    int64_t dtype = cache_dtype(context->cache), head_size = context->cache->head_size;
    int64_t feature = 0, tile_features = ATTENTION_VECTORS * LANES;
    for (; feature + tile_features <= head_size; feature += tile_features)
        WITH_CACHE_DTYPE(dtype, WITH_ROWS(rows, ATTENTION_ROWS,
            sum_values(ROWS, DTYPE, ATTENTION_VECTORS, context, feature, weights, out, stride)))
    for (; feature < head_size; feature += LANES)
        WITH_CACHE_DTYPE(dtype, WITH_ROWS(rows, ATTENTION_ROWS,
            sum_values(ROWS, DTYPE, 1, context, feature, weights, out, stride)))
}
