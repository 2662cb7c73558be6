/* From logits to log-probabilities and tokens, one row to a task, with no sorting. */
#pragma once

#define NO_TOKEN (-1)
#define SMALLEST 0x1p-126f
#define SAMPLING_STEP (4 * LANES) /* Four sums at once hide the latency of an addition. */

static void log_softmax_task(const void *arguments, int64_t row, void *scratch) {
    const struct logits_job *job = arguments;
    int64_t count = job->vocabulary;
    const float *logits = job->logits + row * count;
    float peak = largest(logits, count), *out = (float *)job->out + row * count;
    float log_total = __builtin_logf(exponentiate(logits, count, peak, 1, scratch));
    for (int64_t i = 0; i < count; i++) out[i] = logits[i] - peak - log_total;
}

/* The sum of the weights that reach `floor`, or their number. */
INLINE float measure(const float *weights, int64_t padded, float floor, int counting) {
    vec totals[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (int64_t i = 0; i < padded; i += SAMPLING_STEP)
        UNROLL for (int v = 0; v < 4; v++) {
            vec weight = load(weights + i + v * LANES);
            totals[v] += choose(weight >= floor, counting ? splat(1) : weight, splat(0));
        }
    return sum_lanes(totals[0] + totals[1] + totals[2] + totals[3]);
}

/* The highest floor, from `floor` to 1, whose measure still reaches `target`.
 * Positive floats are ordered as their bits are, so bisection ends on an exact weight. */
INLINE float raise_floor(const float *weights, int64_t padded, float floor, float target, int counting) {
    union { float value; uint32_t bits; } low = {floor}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = (low.bits + high.bits + 1) / 2;
        if (measure(weights, padded, middle.value, counting) >= target) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

/* The first token whose logit is `peak`, or NO_TOKEN if any is NaN. */
INLINE int32_t find_peak(const float *logits, int64_t count, float peak) {
    int32_t token = NO_TOKEN;
    for (int64_t i = 0; i < count; i += LANES) {
        if (!any_lane(~(load_some(logits + i, count - i, -__builtin_inff()) < peak))) continue;
        for (int64_t j = i; j < least(count, i + LANES); j++) {
            if (logits[j] != logits[j]) return NO_TOKEN;
            if (logits[j] == peak && token == NO_TOKEN) token = j;
        }
    }
    return token;
}

/* Moves the weights that reach `floor` to the front, and their tokens to `ids`. Returns how many
 * there now are, with zeros up to a whole step. */
INLINE int64_t keep_from(float *weights, int32_t *ids, int64_t padded, float floor) {
    int64_t kept = 0;
    for (int64_t i = 0; i < padded; i += LANES)
        if (any_lane(load(weights + i) >= floor))
            for (int64_t j = i; j < i + LANES; j++) {
                float weight = weights[kept] = weights[j];
                ids[kept] = j;
                kept += weight >= floor;
            }
    for (; kept % SAMPLING_STEP; kept++) weights[kept] = 0;
    return kept;
}

/* Where `left` falls among the weights that reach `floor`. The last one takes any left over. */
INLINE int64_t locate(const float *weights, int64_t padded, float floor, double left) {
    int64_t start = 0;
    double within = left;
    for (int64_t i = 0; i < padded && left >= 0; i += SAMPLING_STEP) {
        float part = measure(weights + i, SAMPLING_STEP, floor, 0);
        if (part > 0) start = i, within = left, left -= part;
    }
    int64_t place = start;
    for (int64_t i = start; i < start + SAMPLING_STEP && within >= 0; i++)
        if (weights[i] >= floor) within -= weights[place = i];
    return place;
}

static int32_t draw_token(const float *logits, int64_t count, const struct draw *draw, float *weights) {
    float peak = largest(logits, count);
    int32_t likeliest = __builtin_isfinite(peak) ? find_peak(logits, count, peak) : NO_TOKEN;
    if (likeliest == NO_TOKEN || draw->temperature == 0) return likeliest;

    /* The likeliest token has weight 1, which makes min_p a floor as it stands. */
    int64_t padded = round_up(count, SAMPLING_STEP);
    float total = exponentiate(logits, count, peak, 1 / draw->temperature, weights), floor = SMALLEST;
    for (int64_t i = count; i < padded; i++) weights[i] = 0;
    int32_t *ids = NULL;
    if (draw->top_k > 0 || draw->top_p < 1) {
        /* A few passes find a floor that is low enough. Bisection then reads only what reaches it. */
        int counting = draw->top_k > 0;
        float target = counting ? draw->top_k : draw->top_p * total;
        for (floor = 0x1p-6f; floor > SMALLEST && measure(weights, padded, floor, counting) < target;)
            floor = floor > 0x1p-24f ? floor * 0x1p-3f : SMALLEST;
        ids = (int32_t *)weights + padded;
        padded = keep_from(weights, ids, padded, floor);
        floor = raise_floor(weights, padded, floor, target, counting);
        if (counting && draw->top_p < 1)
            floor = raise_floor(weights, padded, floor, draw->top_p * measure(weights, padded, floor, 0), 0);
    }
    if (draw->min_p > floor) floor = draw->min_p;
    int64_t place = locate(weights, padded, floor, (double)draw->uniform * measure(weights, padded, floor, 0));
    return ids ? ids[place] : place;
}

static void sample_task(const void *arguments, int64_t row, void *scratch) {
    const struct logits_job *job = arguments;
    const float *logits = job->logits + row * job->vocabulary;
    ((int32_t *)job->out)[row] = draw_token(logits, job->vocabulary, job->draws + row, scratch);
}

INLINE int run_rows(task_fn *task, const struct logits_job *job, int threads) {
    return pool_run(task, job, job->rows, 8 * round_up(job->vocabulary, SAMPLING_STEP), threads);
}

static int log_softmax(const void *job, int threads) { return run_rows(log_softmax_task, job, threads); }
static int sample(const void *job, int threads) { return run_rows(sample_task, job, threads); }
