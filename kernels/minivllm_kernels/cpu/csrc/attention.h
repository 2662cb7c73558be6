/* Paged attention, reading the blocks of kv_cache.h in place.
 *
 * A row is one query head of one token. A task is one KV head by a query block of up to QUERY_BLOCK
 * tokens. Its rows go through in tiles of ATTENTION_ROWS, which share each load of keys and values:
 *   1. compute_scores     Q K^T;  loop order: positions > features > rows;
 *   2. a softmax of each whole row;
 *   3. sum_values         P V;    loop order: features > positions > rows.
 *
 * A score is summed over features, and an output over positions, both from first to last. Unlike
 * FlashAttention's, the softmax is not online, so no rounding depends on where blocks or chunks end.
 */
#pragma once

#define QUERY_BLOCK 16

/* The positions of one KV head of one sequence that a tile sees. Blocks behind a sliding window are
 * not read. `origin` is a multiple of LANES, so that a position keeps its lane as the window moves. */
struct context {
    const struct kv_cache *cache;
    const int32_t *block_table;
    int64_t head;
    int64_t first, length; /* The visible positions are first to length - 1, counted from `origin`. */
    int64_t origin;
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

/* Returns the keys at the cursor and sets `position`. Then advances by a vector, or to the next block. */
INLINE const char *next_keys(const struct context *context, struct cursor *cursor, int64_t *position) {
    const struct kv_cache *cache = context->cache;
    *position = cursor->block * cache->block_size + cursor->offset - context->origin;
    if (*position >= context->length) {
        /* Past the end, any valid keys will do: their scores go into the padding after the row. */
        *position = context->length;
        return block_keys(cache, context->block_table[first_visible(context).block], context->head);
    }
    const char *keys = block_keys(cache, context->block_table[cursor->block], context->head);
    keys += cursor->offset * key_itemsize(cache_dtype(cache));
    cursor->offset += LANES;
    if (cursor->offset >= cache->block_size) *cursor = (struct cursor){cursor->block + 1, 0};
    return keys;
}

INLINE vec attention_fma(int dtype, vec a, vec b, vec acc) {
    return dtype == BFLOAT16_PAIRS ? dot_bf16(a, b, acc) : fmadd(a, b, acc);
}

/* `queries` is [feature or pair][ATTENTION_ROWS], and `scores` is [rows][stride]. Lanes past a block's
 * end hold garbage, which the next block's scores overwrite, since stores go in order of position.
 * With `prefetch`, the loop also fetches these positions' values and the next keys from memory. */
INLINE void compute_scores(int rows, int dtype, int prefetch, const struct context *context,
                           const float *queries, float *scores, int64_t stride) {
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
                if (!prefetch) continue;
                __builtin_prefetch(keys_ahead[v] + d * feature_bytes, 0, 2);
                __builtin_prefetch(keys[v] + values_offset + d * feature_bytes, 0, 2);
            }
            UNROLL for (int r = 0; r < rows; r++) {
                vec query = splat(queries[d * ATTENTION_ROWS + r]);
                UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                    acc[r][v] = attention_fma(dtype, query, key[v], acc[r][v]);
            }
        }
        UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
            UNROLL for (int r = 0; r < rows; r++) store(scores + r * stride + positions[v], acc[r][v]);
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

/* Computes `vectors` vectors of each row's output, from `first_feature` on. `weights` is
 * [rows][stride], and `sums` holds each row's softmax denominator. */
INLINE void sum_values(int rows, int dtype, int vectors, const struct context *context, int64_t first_feature,
                       const float *weights, int64_t stride, float *const *outs, const float *sums) {
    const struct kv_cache *cache = context->cache;
    int64_t head_size = cache->head_size, itemsize = dtype_size(dtype);
    vec acc[ATTENTION_ROWS][ATTENTION_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) acc[r][v] = splat(0);

    /* When `paired` is 1, a step takes an even position and the odd one after it, which may lie in
     * the next block. Zeros stand in for a position that is not visible. */
    static const char zeros[ATTENTION_VECTORS * sizeof(hvec)];
    int paired = dtype == BFLOAT16_PAIRS;
    struct cursor start = first_visible(context);
    struct value_cursor cursor = {context->block_table + start.block, first_feature * itemsize};
    next_values(context, &cursor); /* Opens the first block, and leaves the cursor at offset 1. */
    cursor.next += (start.offset - 1) * cursor.stride;
    cursor.left_in_block -= start.offset - 1;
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
            vec weight = splat(weights[r * stride + step]);
            UNROLL for (int v = 0; v < vectors; v++) acc[r][v] = attention_fma(dtype, weight, value[v], acc[r][v]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            int64_t feature = first_feature + v * LANES;
            store_n(outs[r] + feature, acc[r][v] / sums[r], head_size - feature);
        }
}

enum { KEY_SCALES, VALUE_SCALES };

/* With an 8-bit cache, a key's scale multiplies its score, and a value's its softmax weight. */
static void apply_scales(const struct context *context, int which, float *row) {
    const struct kv_cache *cache = context->cache;
    struct cursor cursor = first_visible(context);
    for (int64_t pos = context->first; pos < context->length; cursor = (struct cursor){cursor.block + 1, 0}) {
        const float *scales = block_scales(cache, context->block_table[cursor.block], 2 * context->head + which)
                            + cursor.offset;
        int64_t count = min(context->length - pos, cache->block_size - cursor.offset);
        for (int64_t i = 0; i < count; i += LANES)
            store_n(row + pos + i, load_n(row + pos + i, count - i, 0) * load_n(scales + i, count - i, 0), count - i);
        pos += count;
    }
}

/* A row of scores is padded with room for a last vector that starts at its end. */
INLINE int64_t score_stride(int64_t length) { return round_up(length, LANES) + LANES; }

/* Row r sees the `window` positions before lengths[r]. The context spans what all the rows see. */
static void attend_tile(const struct context *context, int64_t rows, int prefetch, const float *queries,
                        const int64_t *lengths, int64_t window, float scale, float *scores, float *const *outs) {
    int64_t dtype = cache_dtype(context->cache), head_size = context->cache->head_size;
    int64_t stride = score_stride(context->length);
    WITH_CACHE_DTYPE(dtype,
        if (!prefetch && rows == ATTENTION_ROWS)
            compute_scores(ATTENTION_ROWS, DTYPE, 0, context, queries, scores, stride);
        else WITH_ROWS(rows, ATTENTION_ROWS, compute_scores(ROWS, DTYPE, 1, context, queries, scores, stride)))

    float sums[ATTENTION_ROWS];
    for (int r = 0; r < rows; r++) {
        float *row = scores + r * stride;
        if (is_quantized(dtype)) apply_scales(context, KEY_SCALES, row);
        for (int64_t i = 0; i < lengths[r] - window; i++) row[i] = NEG_INF; /* The window's mask. */
        sums[r] = row_exp(row, lengths[r], row_max(row, lengths[r]), scale, row);
        /* The causal mask: positions that only later rows see get no weight. */
        for (int64_t i = round_up(lengths[r], LANES); i < context->length; i += LANES) store(row + i, splat(0));
        if (is_quantized(dtype)) apply_scales(context, VALUE_SCALES, row);
        if (dtype == BFLOAT16_PAIRS) round_to_pairs(row, row, context->length);
    }

    int64_t feature = 0, tile_features = ATTENTION_VECTORS * LANES;
    for (; feature + tile_features <= head_size; feature += tile_features)
        WITH_CACHE_DTYPE(dtype, WITH_ROWS(rows, ATTENTION_ROWS,
            sum_values(ROWS, DTYPE, ATTENTION_VECTORS, context, feature, scores, stride, outs, sums)))
    for (; feature < head_size; feature += LANES)
        WITH_CACHE_DTYPE(dtype, WITH_ROWS(rows, ATTENTION_ROWS,
            sum_values(ROWS, DTYPE, 1, context, feature, scores, stride, outs, sums)))
}

/* Numbers the query blocks without a table: each sequence gets enough, and at most one empty one. */
INLINE int64_t first_query_block(const struct attention_job *job, int64_t seq) {
    return job->query_starts[seq] / QUERY_BLOCK + seq;
}

static void attention_task(const void *arguments, int64_t task, void *scratch) {
    const struct attention_job *job = arguments;
    const struct kv_cache *cache = &job->cache;
    int64_t num_query_blocks = first_query_block(job, job->num_seqs);
    int64_t query_block = task % num_query_blocks;
    int64_t seq = 0;
    for (int64_t high = job->num_seqs; high - seq > 1;) { /* A binary search for the block's sequence. */
        int64_t middle = (seq + high) / 2;
        if (first_query_block(job, middle) <= query_block) seq = middle;
        else high = middle;
    }
    int64_t start = job->query_starts[seq], end = job->query_starts[seq + 1];
    int64_t first_token = start + (query_block - first_query_block(job, seq)) * QUERY_BLOCK;
    int64_t head_size = cache->head_size;
    int64_t group = cache->query_heads / cache->kv_heads;
    int64_t num_rows = min(QUERY_BLOCK, end - first_token) * group;
    struct context context = {cache, job->block_ids + job->table_starts[seq], .head = task / num_query_blocks};
    float *queries = scratch;
    float *scores = queries + round_up(head_size * ATTENTION_ROWS, LANES);
    int paired = cache_dtype(cache) == BFLOAT16_PAIRS;

    for (int64_t row = 0; row < num_rows; row += ATTENTION_ROWS) {
        int64_t rows = min(ATTENTION_ROWS, num_rows - row);
        int64_t lengths[ATTENTION_ROWS];
        float *outs[ATTENTION_ROWS];
        for (int r = 0; r < rows; r++) { /* Transposes the tile's queries, and finds what each sees. */
            int64_t token = first_token + (row + r) / group;
            int64_t offset = (token * cache->query_heads + context.head * group + (row + r) % group) * head_size;
            const float *query = job->queries + offset;
            if (paired) { /* `scores` is free until the tile runs. */
                round_to_pairs(query, scores, head_size);
                query = scores;
            }
            for (int64_t d = 0; d < head_size >> paired; d++)
                __builtin_memcpy(queries + d * ATTENTION_ROWS + r, query + d, 4);
            outs[r] = job->out + offset;
            int64_t length = job->context_lens[seq] - (end - 1 - token);
            int64_t window_start = length - min(length, job->window);
            if (r == 0) {
                context.first = window_start % LANES;
                context.origin = window_start - context.first;
            }
            context.length = lengths[r] = length - context.origin;
        }
        int prefetch = first_token == start && row == 0; /* Later tiles find the blocks in the CPU's cache. */
        if (context.length > 0)
            attend_tile(&context, rows, prefetch, queries, lengths, job->window, (float)job->scale, scores, outs);
        else /* A padding sequence. */
            for (int r = 0; r < rows; r++) __builtin_memset(outs[r], 0, head_size * 4);
    }
}

static int attention(const void *arguments, int threads) {
    const struct attention_job *job = arguments;
    int64_t max_len = 0;
    for (int64_t i = 0; i < job->num_seqs; i++)
        if (job->context_lens[i] > max_len) max_len = job->context_lens[i];
    /* Scratch holds one tile's queries and scores. */
    size_t scratch_bytes = 4 * (ATTENTION_ROWS * (2 * job->cache.head_size
        + score_stride(min(max_len, job->window + ATTENTION_ROWS + LANES))) + LANES);
    int64_t num_tasks = first_query_block(job, job->num_seqs) * job->cache.kv_heads;
    return pool_run(attention_task, job, num_tasks, scratch_bytes, threads);
}
