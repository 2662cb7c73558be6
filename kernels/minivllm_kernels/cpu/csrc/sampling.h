/* From logits to log-probabilities and tokens, one row to a task, with no sorting. */
#pragma once

#define NO_TOKEN (-1)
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

static int32_t draw_token(const float *logits, int64_t count, const struct draw *draw, float *weights) {
    int broken = 0;
    for (int64_t i = 0; i < count; i++) broken |= logits[i] != logits[i];
    float peak = largest(logits, count);
    if (broken || !__builtin_isfinite(peak)) return NO_TOKEN;
    int32_t token = 0;
    if (draw->temperature == 0) {
        while (logits[token] != peak) token++;
        return token;
    }

    /* The likeliest token has weight 1, which makes min_p a floor as it stands. */
    int64_t padded = round_up(count, SAMPLING_STEP);
    exponentiate(logits, count, peak, 1 / draw->temperature, weights);
    for (int64_t i = count; i < padded; i++) weights[i] = 0;
    float floor = 0x1p-126f;
    if (draw->top_k > 0) floor = raise_floor(weights, padded, floor, draw->top_k, 1);
    if (draw->top_p < 1)
        floor = raise_floor(weights, padded, floor, draw->top_p * measure(weights, padded, floor, 0), 0);
    if (draw->min_p > floor) floor = draw->min_p;

    /* If rounding leaves some over at the end, the last token that was kept takes it. */
    double left = (double)draw->uniform * measure(weights, padded, floor, 0);
    for (int32_t i = 0; i < count && left >= 0; i++)
        if (weights[i] >= floor) left -= weights[token = i];
    return token;
}

static void sample_task(const void *arguments, int64_t row, void *scratch) {
    const struct logits_job *job = arguments;
    const float *logits = job->logits + row * job->vocabulary;
    ((int32_t *)job->out)[row] = draw_token(logits, job->vocabulary, job->draws + row, scratch);
}

INLINE int run_rows(task_fn *task, const struct logits_job *job, int threads) {
    return pool_run(task, job, job->rows, 4 * round_up(job->vocabulary, SAMPLING_STEP), threads);
}

static int log_softmax(const void *job, int threads) { return run_rows(log_softmax_task, job, threads); }
static int sample(const void *job, int threads) { return run_rows(sample_task, job, threads); }
