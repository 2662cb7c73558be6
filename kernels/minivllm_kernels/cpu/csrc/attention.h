/* Paged attention, reading blocks in place. A row is one query head of one token; the rows that
 * share a KV head go through in tiles of ATTENTION_ROWS by ATTENTION_VECTORS vectors.
 *
 * A score is summed over features, and an output over positions, both from first to last. The
 * softmax takes whole rows rather than running block by block, so no rounding depends on where
 * blocks or chunks end. Under a window, a position keeps its lane, and earlier blocks are not read.
 */
#pragma once

#define ATTENTION_TASK_TOKENS 16

/* One KV head of one sequence. */
struct context {
    const struct cache *cache;
    const int32_t *table;
    int64_t head, first, length; /* Positions count from `origin`. Those before `first` are unseen. */
    int64_t origin;
};

/* A place in a context, which moves on a vector at a time without crossing a block's end. */
struct cursor {
    int64_t block, offset;
};

INLINE struct cursor first_place(const struct context *context) {
    int64_t position = context->origin + context->first, size = context->cache->block_size;
    return position ? (struct cursor){position / size, position % size} : (struct cursor){0, 0};
}

INLINE const char *next_keys(const struct context *context, struct cursor *at, int64_t *position) {
    const struct cache *cache = context->cache;
    *position = at->block * cache->block_size + at->offset - context->origin;
    if (*position >= context->length) {
        /* Past the end: score any valid keys, into the slack after the row. */
        *position = context->length;
        return keys_of(cache, context->table[first_place(context).block], context->head);
    }
    const char *keys = keys_of(cache, context->table[at->block], context->head);
    keys += at->offset * key_item(cache_type(cache));
    at->offset += LANES;
    if (at->offset >= cache->block_size) *at = (struct cursor){at->block + 1, 0};
    return keys;
}

INLINE vec add_term(int dtype, vec a, vec b, vec sum) {
    return dtype == BFLOAT16_PAIRS ? multiply_pairs(a, b, sum) : multiply_add(a, b, sum);
}

/* `queries` is [feature or pair][ATTENTION_ROWS]. Lanes past a block's end hold junk; stores go in order
 * of position, so the next block's scores replace it. When `cold`, the blocks come from memory,
 * and the loop fetches their values and the keys that follow. */
INLINE void score(int rows, int dtype, int cold, const struct context *context,
                  const float *queries, float *scores, int64_t stride) {
    const struct cache *cache = context->cache;
    int64_t feature_bytes = cache->block_size * key_item(dtype), to_values = keys_bytes(cache);
    int64_t steps = dtype == BFLOAT16_PAIRS ? cache->head_size / 2 : cache->head_size;
    struct cursor at = first_place(context);
    const char *keys[ATTENTION_VECTORS], *following[ATTENTION_VECTORS];
    int64_t positions[ATTENTION_VECTORS], upcoming[ATTENTION_VECTORS];
    UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) following[v] = next_keys(context, &at, &upcoming[v]);

    while (upcoming[0] < context->length) {
        vec acc[ATTENTION_ROWS][ATTENTION_VECTORS];
        UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
            keys[v] = following[v], positions[v] = upcoming[v];
            following[v] = next_keys(context, &at, &upcoming[v]);
            UNROLL for (int r = 0; r < rows; r++) acc[r][v] = splat(0);
        }
        for (int64_t d = 0; d < steps; d++) {
            vec key[ATTENTION_VECTORS];
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
                key[v] = load_as(keys[v] + d * feature_bytes, dtype == BFLOAT16_PAIRS ? FLOAT32 : dtype);
                if (!cold) continue;
                __builtin_prefetch(following[v] + d * feature_bytes, 0, 2);
                __builtin_prefetch(keys[v] + to_values + d * feature_bytes, 0, 2);
            }
            UNROLL for (int r = 0; r < rows; r++) {
                vec query = splat(queries[d * ATTENTION_ROWS + r]);
                UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                    acc[r][v] = add_term(dtype, query, key[v], acc[r][v]);
            }
        }
        UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
            UNROLL for (int r = 0; r < rows; r++) store(scores + r * stride + positions[v], acc[r][v]);
    }
}

struct value_cursor {
    const int32_t *block; /* The next one to open. */
    int64_t skip, left, stride;
    const char *next;
};

INLINE const char *next_values(const struct context *context, struct value_cursor *at) {
    if (__builtin_expect(at->left == 0, 0)) {
        const struct cache *cache = context->cache;
        at->next = keys_of(cache, *at->block++, context->head) + keys_bytes(cache) + at->skip;
        at->left = cache->block_size, at->stride = cache->head_size * size_of(cache->dtype);
    }
    const char *values = at->next;
    at->next += at->stride, at->left--;
    return values;
}

/* Weighted sums of `vectors` vectors of each value, from feature `first` on. */
INLINE void mix(int rows, int dtype, int vectors, const struct context *context, int64_t first,
                const float *weights, int64_t stride, float *const *outs, const float *totals) {
    const struct cache *cache = context->cache;
    int64_t size = cache->head_size, item = size_of(dtype);
    vec acc[ATTENTION_ROWS][ATTENTION_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) acc[r][v] = splat(0);

    /* Pairs go by position, so one may span two blocks. A value with no partner pairs with zeros. */
    static const char zeros[ATTENTION_VECTORS * sizeof(hvec)];
    int paired = dtype == BFLOAT16_PAIRS;
    struct cursor start = first_place(context);
    struct value_cursor at = {context->table + start.block, first * item};
    next_values(context, &at);
    at.next += (start.offset - 1) * at.stride, at.left -= start.offset - 1;
    int64_t step = context->first >> paired, left = context->length - (step << paired);
    for (int unseen = paired & context->first; left > 0; step++, left -= 1 + paired, unseen = 0) {
        const char *values = unseen ? zeros : next_values(context, &at);
        const char *partner = paired && left > 1 ? next_values(context, &at) : zeros;
        vec value[ATTENTION_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            int64_t offset = v * LANES * item;
            value[v] = paired ? zip_pairs(values + offset, partner + offset) : load_as(values + offset, dtype);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            vec weight = splat(weights[r * stride + step]);
            UNROLL for (int v = 0; v < vectors; v++) acc[r][v] = add_term(dtype, weight, value[v], acc[r][v]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            int64_t feature = first + v * LANES;
            store_some(outs[r] + feature, acc[r][v] / totals[r], size - feature);
        }
}

/* An 8-bit key's scale goes on its score, and a value's on its weight. */
static void apply_scales(const struct context *context, int of_values, float *row) {
    const struct cache *cache = context->cache;
    struct cursor at = first_place(context);
    for (int64_t done = context->first; done < context->length; at = (struct cursor){at.block + 1, 0}) {
        const float *scales = scales_of(cache, context->table[at.block], 2 * context->head + of_values) + at.offset;
        int64_t count = least(context->length - done, cache->block_size - at.offset);
        for (int64_t i = 0; i < count; i += LANES)
            store_some(row + done + i, load_some(row + done + i, count - i, 0) * load_some(scales + i, count - i, 0), count - i);
        done += count;
    }
}

/* Room for a row of scores, and for a last vector that starts at its end. */
INLINE int64_t score_stride(int64_t length) { return round_up(length, LANES) + LANES; }

/* `lengths` says where each row's view ends. The context starts with the first row's, and ends with the last's. */
static void attend_tile(const struct context *context, int64_t rows, int cold, const float *queries,
                        const int64_t *lengths, int64_t window, float scale, float *scores, float *const *outs) {
    int64_t dtype = cache_type(context->cache), size = context->cache->head_size;
    int64_t stride = score_stride(context->length);
    WITH_CACHE_TYPE(dtype,
        if (!cold && rows == ATTENTION_ROWS) score(ATTENTION_ROWS, DTYPE, 0, context, queries, scores, stride);
        else WITH_ROWS(rows, ATTENTION_ROWS, score(ROWS, DTYPE, 1, context, queries, scores, stride)))

    float totals[ATTENTION_ROWS];
    for (int r = 0; r < rows; r++) {
        float *row = scores + r * stride;
        if (is_scaled(dtype)) apply_scales(context, 0, row);
        for (int64_t i = 0; i < lengths[r] - window; i++) row[i] = -__builtin_inff();
        totals[r] = exponentiate(row, lengths[r], largest(row, lengths[r]), scale, row);
        for (int64_t i = round_up(lengths[r], LANES); i < context->length; i += LANES) store(row + i, splat(0));
        if (is_scaled(dtype)) apply_scales(context, 1, row);
        if (dtype == BFLOAT16_PAIRS) round_to_pairs(row, row, context->length);
    }

    int64_t first = 0, wide = ATTENTION_VECTORS * LANES;
    for (; first + wide <= size; first += wide)
        WITH_CACHE_TYPE(dtype, WITH_ROWS(rows, ATTENTION_ROWS,
            mix(ROWS, DTYPE, ATTENTION_VECTORS, context, first, scores, stride, outs, totals)))
    for (; first < size; first += LANES)
        WITH_CACHE_TYPE(dtype, WITH_ROWS(rows, ATTENTION_ROWS,
            mix(ROWS, DTYPE, 1, context, first, scores, stride, outs, totals)))
}

/* Numbers the runs of tokens without a table: each sequence gets enough, and at most one spare. */
INLINE int64_t first_run(const struct attention_job *job, int64_t sequence) {
    return job->query_starts[sequence] / ATTENTION_TASK_TOKENS + sequence;
}

static void attention_task(const void *arguments, int64_t task, void *scratch) {
    const struct attention_job *job = arguments;
    const struct cache *cache = &job->cache;
    int64_t runs = first_run(job, job->sequences), run = task % runs, sequence = 0;
    for (int64_t past = job->sequences; past - sequence > 1;) {
        int64_t middle = (sequence + past) / 2;
        if (first_run(job, middle) <= run) sequence = middle;
        else past = middle;
    }
    int64_t start = job->query_starts[sequence], end = job->query_starts[sequence + 1];
    int64_t first_token = start + (run - first_run(job, sequence)) * ATTENTION_TASK_TOKENS;
    int64_t size = cache->head_size, group = cache->query_heads / cache->kv_heads;
    int64_t count = least(ATTENTION_TASK_TOKENS, end - first_token) * group;
    struct context context = {cache, job->block_ids + job->table_starts[sequence], task / runs};
    float *queries = scratch, *scores = queries + round_up(size * ATTENTION_ROWS, LANES);
    int paired = cache_type(cache) == BFLOAT16_PAIRS;

    for (int64_t done = 0; done < count; done += ATTENTION_ROWS) {
        int64_t rows = least(ATTENTION_ROWS, count - done), lengths[ATTENTION_ROWS];
        float *outs[ATTENTION_ROWS];
        for (int r = 0; r < rows; r++) {
            int64_t token = first_token + (done + r) / group;
            int64_t at = (token * cache->query_heads + context.head * group + (done + r) % group) * size;
            const float *query = job->queries + at;
            if (paired) round_to_pairs(query, scores, size), query = scores;
            for (int64_t d = 0; d < size >> paired; d++) __builtin_memcpy(queries + d * ATTENTION_ROWS + r, query + d, 4);
            outs[r] = job->out + at;
            int64_t length = job->context_lens[sequence] - (end - 1 - token), unseen = length - least(length, job->window);
            if (r == 0) context.first = unseen % LANES, context.origin = unseen - context.first;
            context.length = lengths[r] = length - context.origin;
        }
        int cold = first_token == start && done == 0;
        if (context.length > 0)
            attend_tile(&context, rows, cold, queries, lengths, job->window, (float)job->scale, scores, outs);
        else
            for (int r = 0; r < rows; r++) __builtin_memset(outs[r], 0, size * 4);
    }
}

static int attention(const void *arguments, int threads) {
    const struct attention_job *job = arguments;
    int64_t longest = 0;
    for (int64_t i = 0; i < job->sequences; i++)
        if (job->context_lens[i] > longest) longest = job->context_lens[i];
    size_t scratch = 4 * (ATTENTION_ROWS * (2 * job->cache.head_size + score_stride(least(longest, job->window + ATTENTION_ROWS + LANES))) + LANES);
    int64_t tasks = first_run(job, job->sequences) * job->cache.kv_heads;
    return pool_run(attention_task, job, tasks, scratch, threads);
}
