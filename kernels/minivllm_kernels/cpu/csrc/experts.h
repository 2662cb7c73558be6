/* Before and after a mixture's grouped products: who goes to which expert, and the weighted sum. */
#pragma once

/* Of equal logits the first wins, and NaN loses. A chosen one is struck out in `logits`. */
static void choose_task(const void *arguments, int64_t row, void *scratch) {
    const struct route_job *job = arguments;
    float *logits = job->logits + row * job->experts, *shares = scratch, *weights = job->weights + row * job->chosen;
    float all = exponentiate(logits, job->experts, largest(logits, job->experts), 1, shares), kept = 0;
    for (int64_t pick = 0; pick < job->chosen; pick++) {
        int64_t best = 0;
        for (int64_t expert = 1; expert < job->experts; expert++)
            if (logits[expert] > logits[best]) best = expert;
        logits[best] = -__builtin_inff();
        kept += weights[pick] = shares[best];
        job->places[row * job->chosen + pick] = best - job->first;
    }
    for (int64_t pick = 0; pick < job->chosen; pick++) weights[pick] /= job->normalise ? kept : all;
}

/* A counting sort of the choices by expert. Those of experts that are held elsewhere get no place. */
static int route(const void *arguments, int threads) {
    const struct route_job *job = arguments;
    if (pool_run(choose_task, job, job->rows, 4 * round_up(job->experts, LANES), job->rows > 64 ? threads : 1)) return -1;
    int64_t choices = job->rows * job->chosen;
    int32_t *places = job->places, *starts = job->starts;
    __builtin_memset(starts, 0, 4 * (job->held + 1));
    __builtin_memset(job->sources, 0, 4 * choices);
    for (int64_t i = 0; i < choices; i++)
        if (places[i] < 0 || places[i] >= job->held) places[i] = -1;
        else starts[places[i]]++;
    for (int64_t expert = 1; expert <= job->held; expert++) starts[expert] += starts[expert - 1];
    for (int64_t i = choices - 1; i >= 0; i--)
        if (places[i] >= 0) job->sources[places[i] = --starts[places[i]]] = i / job->chosen;
    return 0;
}

/* A token's experts are summed from the likeliest on, wherever their rows lie. */
static void combine_task(const void *arguments, int64_t row, void *scratch) {
    const struct combine_job *job = arguments;
    float *restrict out = job->out + row * job->width;
    __builtin_memset(out, 0, 4 * job->width);
    for (int64_t i = row * job->chosen; i < (row + 1) * job->chosen; i++) {
        if (job->places[i] < 0) continue;
        const float *part = job->parts + job->places[i] * job->width, weight = job->weights[i];
        for (int64_t k = 0; k < job->width; k++) out[k] += weight * part[k];
    }
}

static int combine(const void *job, int threads) {
    return pool_run(combine_task, job, ((const struct combine_job *)job)->rows, 0, threads);
}
