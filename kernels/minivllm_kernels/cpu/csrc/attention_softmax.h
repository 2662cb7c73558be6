/* The softmax of one partition, and how the results of partitions are merged. */
#pragma once
#include "attention_paged.h"

#define LOG2_E 1.44269504f

/* A row's attention over some partitions, before the division by `sum`. A sum of 0 means none yet. */
struct partial {
    float max, sum;
    _Alignas(64) float out[];
};

INLINE int64_t partial_floats(int64_t head_size) { return sizeof(struct partial) / 4 + round_up(head_size, 32); }

INLINE struct partial *partial_at(float *partials, int64_t row, int64_t head_size) {
    return (struct partial *)(partials + row * partial_floats(head_size));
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

/* 2^x for x <= 0, in half the multiplications of vec_exp, since attention's products need those units.
 * The polynomial is a minimax fit on -1/2 to 1/2, with a relative error of 1e-7. NaN stays NaN. */
INLINE vec vec_exp2(vec x) {
    const float magic = ROUND_MAGIC + 127;
    const float terms[] = {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
    vec shifted = x + magic;
    vec fraction = x - (shifted - magic);
    vec series = splat(0.00132647273f);
    UNROLL for (int i = 0; i < 5; i++) series = fmadd(series, fraction, splat(terms[i]));
    return (vec)((ivec)(series * (vec)((uvec)shifted << 23)) & ~(x < -100.0f)); /* Subnormals are slow. */
}

/* Replaces scores by their weights, padded with zeros to a whole vector, and returns their sum. */
INLINE float exponentiate(float *row, int64_t count, float largest, float scale) {
    vec sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec weights = vec_exp2((load(row + i) - largest) * (scale * LOG2_E));
        store(row + i, weights);
        sum += weights;
    }
    return reduce_sum(sum);
}

/* Turns a row's scores into weights. The row sees positions `first` to `end` - 1, which may be none. */
static void softmax(const struct context *context, int64_t first, int64_t end, float scale, float *row,
                    struct partial *partial) {
    int64_t dtype = cache_dtype(context->cache);
    partial->sum = 0;
    if (first < end) {
        if (is_quantized(dtype)) apply_scales(context, KEY_SCALES, row);
        for (int64_t i = 0; i < first; i++) row[i] = NEG_INF; /* The window's mask. */
        int64_t last = round_up(end, LANES) - LANES;
        store(row + last, blend(lane_numbers() < (int32_t)(end - last), load(row + last), splat(NEG_INF)));
        partial->max = row_max(row, last + LANES);
        partial->sum = exponentiate(row, end, partial->max, scale);
    }
    /* The causal mask: positions that only later rows see get no weight. */
    for (int64_t i = first < end ? round_up(end, LANES) : 0; i < context->length; i += LANES) store(row + i, splat(0));
    if (is_quantized(dtype)) apply_scales(context, VALUE_SCALES, row);
    if (dtype == BFLOAT16_PAIRS) round_to_pairs(row, row, context->length);
}

/* Brings both to their common maximum and adds them, as in FlashAttention's online softmax. */
static void merge(struct partial *into, const struct partial *next, int64_t head_size, float scale) {
    if (next->sum == 0) return;
    if (into->sum == 0) {
        *into = *next;
        for (int64_t i = 0; i < head_size; i += LANES) store(into->out + i, load(next->out + i));
        return;
    }
    float common = next->max > into->max ? next->max : into->max;
    vec factors = vec_exp2((vec){into->max - common, next->max - common} * (scale * LOG2_E));
    into->max = common;
    into->sum = factors[0] * into->sum + factors[1] * next->sum;
    for (int64_t i = 0; i < head_size; i += LANES)
        store(into->out + i, fmadd(splat(factors[1]), load(next->out + i), factors[0] * load(into->out + i)));
}

/* A sink is a score with no value. The cap keeps the sum finite, and the output is then all but zero. */
INLINE void add_sink(struct partial *partial, float sink, float scale) {
    if (partial->sum != 0) partial->sum += vec_exp(-vec_max(splat(-80), splat(partial->max * scale - sink)))[0];
}

/* A padding sequence has seen nothing, and gets zeros. */
INLINE void finish(const struct partial *partial, int64_t head_size, float *out) {
    for (int64_t i = 0; i < head_size; i += LANES)
        store_n(out + i, partial->sum == 0 ? splat(0) : load(partial->out + i) / partial->sum, head_size - i);
}
