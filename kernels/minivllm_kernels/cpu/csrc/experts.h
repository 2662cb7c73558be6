/* Mixture of experts: `route` runs before the grouped matmuls, and `combine` after them.
 * Both take one token to a task. route_job in jobs.h describes the tables that pass between them. */
#pragma once

/* The first of equal values wins, and NaN loses. The winner is struck out, and its value returned. */
INLINE float take_largest(float *values, int64_t count, int64_t *index) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (values[i] > values[best]) best = i;
    float value = values[best];
    values[best] = NEG_INF;
    *index = best;
    return value;
}

/* Writes the sigmoids to `scores`, and turns the logits into what the choice goes by. */
static void sigmoid_scores(const struct route_job *job, float *logits, float *scores) {
    int64_t count = job->num_experts, size = count / job->num_groups, index;
    for (int64_t i = 0; i < count; i += LANES) store(scores + i, sigmoid(load_n(logits + i, count - i, 0)));
    for (int64_t i = 0; i < count; i++) logits[i] = scores[i] + job->choice_bias[i];
    float group_scores[job->num_groups];
    for (int64_t group = 0; group < job->num_groups; group++) {
        float largest = take_largest(logits + group * size, size, &index);
        group_scores[group] = largest + take_largest(logits + group * size, size, &index);
    }
    for (int64_t i = 0; i < count; i++) logits[i] = NEG_INF;
    for (int64_t k = 0; k < job->top_groups; k++) {
        take_largest(group_scores, job->num_groups, &index);
        for (int64_t i = index * size; i < (index + 1) * size; i++) logits[i] = scores[i] + job->choice_bias[i];
    }
}

/* Scores and top-k. `logits` is overwritten. */
static void top_k_task(const void *arguments, int64_t row, void *scratch) {
    const struct route_job *job = arguments;
    float *logits = job->logits + row * job->num_experts;
    float *scores = scratch;
    float *weights = job->weights + row * job->top_k;
    int32_t *choices = job->sorted_rows + row * job->top_k;
    float sum = 1, top_sum = 0;
    if (job->choice_bias) sigmoid_scores(job, logits, scores);
    else sum = row_exp(logits, job->num_experts, row_max(logits, job->num_experts), 1, scores);
    for (int64_t k = 0, best; k < job->top_k; k++) {
        take_largest(logits, job->num_experts, &best);
        top_sum += weights[k] = scores[best];
        choices[k] = best;
    }
    for (int64_t k = 0; k < job->top_k; k++) {
        weights[k] /= job->renormalise ? (top_sum < 1e-20f ? 1e-20f : top_sum) : sum;
        if (job->scales) weights[k] *= job->scales[choices[k]];
        choices[k] -= job->first_local; /* `route` turns this into a row. */
    }
}

/* Chooses each token's experts, and then sorts the choices by expert with a counting sort. */
static int route(const void *arguments, int threads) {
    const struct route_job *job = arguments;
    if (pool_run(top_k_task, job, job->rows, 4 * round_up(job->num_experts, LANES), job->rows > 64 ? threads : 1))
        return -1;
    int64_t num_choices = job->rows * job->top_k;
    int32_t *choices = job->sorted_rows, *starts = job->expert_starts;
    __builtin_memset(starts, 0, 4 * (job->num_local + 1));
    __builtin_memset(job->sorted_tokens, 0, 4 * num_choices);
    for (int64_t i = 0; i < num_choices; i++)
        if (choices[i] < 0 || choices[i] >= job->num_local) choices[i] = -1;
        else starts[choices[i]]++;
    /* Each entry becomes the end of its expert's rows, and is then counted down to their start. */
    for (int64_t expert = 1; expert <= job->num_local; expert++) starts[expert] += starts[expert - 1];
    for (int64_t i = num_choices - 1; i >= 0; i--)
        if (choices[i] >= 0) job->sorted_tokens[choices[i] = --starts[choices[i]]] = i / job->top_k;
    return 0;
}

/* Sums a token's experts in the order of their weights, wherever the sort put their rows. */
static void combine_task(const void *arguments, int64_t row, void *scratch) {
    const struct combine_job *job = arguments;
    float *restrict out = job->out + row * job->width;
    __builtin_memset(out, 0, 4 * job->width);
    for (int64_t i = row * job->top_k; i < (row + 1) * job->top_k; i++) {
        if (job->sorted_rows[i] < 0) continue;
        const float *expert_out = job->expert_out + job->sorted_rows[i] * job->width;
        const float weight = job->weights[i];
        for (int64_t k = 0; k < job->width; k++) out[k] += weight * expert_out[k];
    }
}

static int combine(const void *job, int threads) {
    return pool_run(combine_task, job, ((const struct combine_job *)job)->rows, 0, threads);
}
