/* Attention's two products as matmuls. A partition's keys and values are first packed into the panels of
 * matmul.h, which pays when many rows share them, and is the only layout that a matrix unit reads.
 *
 *   keys     [panel of positions][feature or pair of features][PANEL]
 *   values   [panel of features][position or pair of positions][PANEL]
 *
 * Every item has 4 bytes: a float32, or a pair of bfloat16.
 */
#pragma once
#include "attention_paged.h"

struct packed_partition {
    const struct microkernel *microkernel;
    int64_t paired, head_size;
    float *keys, *values;
};

INLINE int64_t key_panel_floats(const struct packed_partition *packed) {
    return (packed->head_size >> packed->paired) * PANEL;
}

INLINE int64_t value_panel_floats(const struct packed_partition *packed) {
    return (PARTITION_SIZE >> packed->paired) * PANEL;
}

/* Positions that are not visible keep whatever was there. The softmax overwrites their scores.
 * The loop also fetches these positions' values and the next keys from memory. */
INLINE void pack_keys(int dtype, const struct context *context, struct packed_partition packed) {
    const struct kv_cache *cache = context->cache;
    int64_t steps = packed.head_size >> packed.paired;
    int64_t feature_bytes = cache->block_size * key_itemsize(dtype);
    struct cursor cursor = first_visible(context);
    for (int64_t pos = context->first, count; pos < context->length; pos += count) {
        count = min(LANES - pos % LANES, cache->block_size - cursor.offset);
        const char *from = keys_at(context, cursor);
        float *to = packed.keys + pos / PANEL * key_panel_floats(&packed) + pos % PANEL;
        cursor.offset += count;
        if (cursor.offset == cache->block_size) cursor = (struct cursor){cursor.block + 1, 0};
        const char *values = from + keys_bytes(cache);
        const char *ahead = pos + count < context->length ? keys_at(context, cursor) : from;
        for (int64_t offset = 0; offset < steps * feature_bytes; offset += feature_bytes, to += PANEL) {
            store_n(to, load_as(from + offset, dtype == BFLOAT16_PAIRS ? FLOAT32 : dtype), count);
            __builtin_prefetch(ahead + offset, 0, 2);
            __builtin_prefetch(values + offset, 0, 2);
        }
    }
}

/* A latent is stored as values are, so this transposes it. Every head shares the work. */
INLINE void pack_latent_keys(int dtype, const struct context *context, struct packed_partition packed) {
    int64_t steps = packed.head_size >> packed.paired;
    struct value_cursor cursor = open_values(context, 0);
    for (int64_t pos = context->first; pos < context->length; pos++) {
        const char *from = next_values(context, &cursor);
        float *to = packed.keys + pos / PANEL * key_panel_floats(&packed) + pos % PANEL;
        for (int64_t step = 0; step < steps; step += LANES) {
            vec items = load_as(from + step * key_itemsize(dtype), dtype == BFLOAT16_PAIRS ? FLOAT32 : dtype);
            for (int lane = 0; lane < min(LANES, steps - step); lane++) to[(step + lane) * PANEL] = items[lane];
        }
    }
}

/* Positions that are not visible get zeros, up to a whole panel: a weight of 0 would not hide a NaN. */
INLINE void pack_values(int dtype, const struct context *context, struct packed_partition packed) {
    static const char zeros[sizeof(vec)];
    int paired = dtype == BFLOAT16_PAIRS;
    int64_t first = context->first, length = context->length;
    struct value_cursor cursor = open_values(context, 0);
    for (int64_t pos = 0; pos < round_up(length, PANEL); pos += 1 + paired) {
        const char *rows[2] = {NULL, NULL};
        UNROLL for (int i = 0; i <= paired; i++)
            if (pos + i >= first && pos + i < length) rows[i] = next_values(context, &cursor);
        float *step = packed.values + (pos >> paired) * PANEL;
        for (int64_t feature = 0; feature < packed.head_size; feature += PANEL, step += value_panel_floats(&packed))
            UNROLL for (int lane = 0; lane < PANEL; lane += LANES) {
                int exists = feature + lane < packed.head_size;
                int64_t offset = (feature + lane) * dtype_size(dtype);
                const char *even = exists && rows[0] ? rows[0] + offset : zeros;
                const char *odd = exists && rows[1] ? rows[1] + offset : zeros;
                store(step + lane, paired ? zip_bf16(even, odd) : load_as(even, dtype));
            }
    }
}

static void pack_partition(const struct context *context, const struct packed_partition *packed) {
    int64_t dtype = cache_dtype(context->cache);
    WITH_CACHE_DTYPE(dtype,
        if (context->cache->is_latent) pack_latent_keys(DTYPE, context, *packed);
        else pack_keys(DTYPE, context, *packed);
        pack_values(DTYPE, context, *packed))
}

INLINE struct tile packed_tile(const struct packed_partition *packed, const float *x, int64_t x_stride) {
    return (struct tile){
        .x = x, .x_stride = x_stride, .dtype = packed->paired ? BFLOAT16 : FLOAT32, .prefetch = (const char *)x,
    };
}

static void packed_scores(const struct packed_partition *packed, int64_t length, int64_t rows, const float *queries,
                          int64_t stride, float *scores) {
    struct tile tile = packed_tile(packed, queries, stride);
    tile.num_steps = packed->head_size >> packed->paired;
    tile.out_stride = SCORE_STRIDE;
    for (int64_t panel = 0; panel * PANEL < length; panel++) {
        tile.panel = (const char *)(packed->keys + panel * key_panel_floats(packed));
        tile.out = scores + panel * PANEL;
        packed->microkernel->run(rows, &tile);
    }
}

static void packed_values(const struct packed_partition *packed, int64_t length, int64_t rows, const float *weights,
                          float *out, int64_t stride) {
    struct tile tile = packed_tile(packed, weights, SCORE_STRIDE);
    tile.num_steps = packed->paired ? round_up(length, PANEL) / 2 : length;
    tile.out_stride = stride;
    for (int64_t panel = 0; panel * PANEL < packed->head_size; panel++) {
        tile.panel = (const char *)(packed->values + panel * value_panel_floats(packed));
        tile.out = out + panel * PANEL;
        packed->microkernel->run(rows, &tile);
    }
}
