/* Mixture of experts: `route` runs before the grouped matmuls, and `combine` after them.
 * Both take one token to a task. route_job in jobs.h describes the tables that pass between them. */
#pragma once

/* Softmax and top-k. The first of equal logits wins, and NaN loses. `logits` is overwritten. */
static void top_k_task(const void *arguments, int64_t row, void *scratch) {
    const struct route_job *job = arguments;
    float *logits = job->logits + row * job->num_experts;
    float *exps = scratch;
    float *weights = job->weights + row * job->top_k;
    float sum = row_exp(logits, job->num_experts, row_max(logits, job->num_experts), 1, exps);
    float top_sum = 0;
    for (int64_t k = 0; k < job->top_k; k++) {
        int64_t best = 0;
        for (int64_t expert = 1; expert < job->num_experts; expert++)
            if (logits[expert] > logits[best]) best = expert;
        logits[best] = NEG_INF;
        top_sum += weights[k] = exps[best];
        job->sorted_rows[row * job->top_k + k] = best - job->first_local; /* `route` turns this into a row. */
    }
    for (int64_t k = 0; k < job->top_k; k++) weights[k] /= job->renormalise ? top_sum : sum;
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
