/* Log-softmax and sampling of [rows][vocab_size] logits, one row to a task.
 *
 * Sampling sorts nothing. A token's weight is e^((logit - max) / temperature), so the likeliest has
 * weight 1. Top-k, top-p and min-p each come down to a threshold on the weights, and the token is
 * drawn from those that reach the highest of the three.
 */
#pragma once

#define NO_TOKEN (-1)
#define MIN_WEIGHT 0x1p-126f
#define CHUNK (4 * LANES) /* Four sums at once hide the latency of an addition. */

static void log_softmax_task(const void *arguments, int64_t row, void *scratch) {
    const struct logits_job *job = arguments;
    int64_t count = job->vocab_size;
    const float *logits = job->logits + row * count;
    float max = row_max(logits, count);
    float *out = (float *)job->out + row * count;
    float log_sum = __builtin_logf(row_exp(logits, count, max, 1, scratch));
    for (int64_t i = 0; i < count; i++) out[i] = logits[i] - max - log_sum;
}

/* The sum of the weights that reach `threshold`, or with `by_count` their number. `len` is whole chunks. */
INLINE float mass_above(const float *weights, int64_t len, float threshold, int by_count) {
    vec sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (int64_t i = 0; i < len; i += CHUNK)
        UNROLL for (int v = 0; v < 4; v++) {
            vec weight = load(weights + i + v * LANES);
            sums[v] += blend(weight >= threshold, by_count ? splat(1) : weight, splat(0));
        }
    return reduce_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

/* The highest threshold, from the given one up to 1, whose mass_above still reaches `target`.
 * Positive floats are ordered as their bits are, so the bisection ends on an exact weight. */
INLINE float raise_threshold(const float *weights, int64_t len, float threshold, float target, int by_count) {
    union { float value; uint32_t bits; } low = {threshold}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = (low.bits + high.bits + 1) / 2;
        if (mass_above(weights, len, middle.value, by_count) >= target) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

/* The first token whose logit is `max`, or NO_TOKEN if any logit is NaN. */
INLINE int32_t argmax(const float *logits, int64_t count, float max) {
    int32_t token = NO_TOKEN;
    for (int64_t i = 0; i < count; i += LANES) {
        if (!any_lane(~(load_n(logits + i, count - i, NEG_INF) < max))) continue;
        for (int64_t j = i; j < min(count, i + LANES); j++) {
            if (logits[j] != logits[j]) return NO_TOKEN;
            if (logits[j] == max && token == NO_TOKEN) token = j;
        }
    }
    return token;
}

/* Moves the weights that reach `threshold` to the front, and writes their tokens to `ids`.
 * Returns the new length, padded with zeros to a whole chunk. */
INLINE int64_t compact(float *weights, int32_t *ids, int64_t len, float threshold) {
    int64_t kept = 0;
    for (int64_t i = 0; i < len; i += LANES)
        if (any_lane(load(weights + i) >= threshold))
            for (int64_t j = i; j < i + LANES; j++) {
                float weight = weights[kept] = weights[j];
                ids[kept] = j;
                kept += weight >= threshold; /* No branch: the next weight overwrites a rejected one. */
            }
    for (; kept % CHUNK; kept++) weights[kept] = 0;
    return kept;
}

/* The index at which the running sum of the weights that reach `threshold` passes `point`: first
 * the chunk, and then the weight. If rounding puts `point` past the end, the last weight takes it. */
INLINE int64_t inverse_cdf(const float *weights, int64_t len, float threshold, double point) {
    int64_t chunk = 0;
    double point_in_chunk = point;
    for (int64_t i = 0; i < len && point >= 0; i += CHUNK) {
        float mass = mass_above(weights + i, CHUNK, threshold, 0);
        if (mass > 0) {
            chunk = i;
            point_in_chunk = point;
            point -= mass;
        }
    }
    int64_t index = chunk;
    for (int64_t i = chunk; i < chunk + CHUNK && point_in_chunk >= 0; i++)
        if (weights[i] >= threshold) {
            index = i;
            point_in_chunk -= weights[i];
        }
    return index;
}

/* `weights` is scratch memory, with room for a float and an int32 for each token. */
static int32_t sample_row(const float *logits, int64_t count, const struct sampling *params, float *weights) {
    float max = row_max(logits, count);
    int32_t greedy = __builtin_isfinite(max) ? argmax(logits, count, max) : NO_TOKEN;
    if (greedy == NO_TOKEN || params->temperature == 0) return greedy;

    int64_t len = round_up(count, CHUNK);
    float sum = row_exp(logits, count, max, 1 / params->temperature, weights);
    float threshold = MIN_WEIGHT;
    for (int64_t i = count; i < len; i++) weights[i] = 0;
    int32_t *ids = NULL;
    if (params->top_k > 0 || params->top_p < 1) {
        /* A few passes find a threshold that is low enough. The bisection then reads only what reaches it. */
        int by_count = params->top_k > 0;
        float target = by_count ? params->top_k : params->top_p * sum;
        threshold = 0x1p-6f;
        while (threshold > MIN_WEIGHT && mass_above(weights, len, threshold, by_count) < target)
            threshold = threshold > 0x1p-24f ? threshold * 0x1p-3f : MIN_WEIGHT;
        ids = (int32_t *)weights + len;
        len = compact(weights, ids, len, threshold);
        threshold = raise_threshold(weights, len, threshold, target, by_count);
        if (by_count && params->top_p < 1) /* Top-p applies to what top-k has left. */
            threshold = raise_threshold(weights, len, threshold,
                                        params->top_p * mass_above(weights, len, threshold, 0), 0);
    }
    if (params->min_p > threshold) threshold = params->min_p;
    double point = (double)params->uniform * mass_above(weights, len, threshold, 0);
    int64_t index = inverse_cdf(weights, len, threshold, point);
    return ids ? ids[index] : index;
}

static void sample_task(const void *arguments, int64_t row, void *scratch) {
    const struct logits_job *job = arguments;
    const float *logits = job->logits + row * job->vocab_size;
    ((int32_t *)job->out)[row] = sample_row(logits, job->vocab_size, job->sampling + row, scratch);
}

INLINE int run_rows(task_fn *task, const struct logits_job *job, int threads) {
    return pool_run(task, job, job->rows, 8 * round_up(job->vocab_size, CHUNK), threads);
}

static int log_softmax(const void *job, int threads) { return run_rows(log_softmax_task, job, threads); }
static int sample(const void *job, int threads) { return run_rows(sample_task, job, threads); }
