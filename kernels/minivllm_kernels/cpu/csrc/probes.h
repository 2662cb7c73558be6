/* Loops that find the machine's limits: one only reads memory, and one only multiplies. */
#pragma once

#define PROBE_STREAMS 4 /* Places read at once, which keeps more loads in flight. */

INLINE float total_of(const vec *chains) {
    vec total = splat(0);
    UNROLL for (int c = 0; c < PROBE_CHAINS; c++) total += chains[c];
    return sum_lanes(total);
}

static void stream_task(const void *arguments, int64_t task, void *scratch) {
    const struct probe_job *job = arguments;
    const int64_t run = PROBE_CHAINS / PROBE_STREAMS, apart = job->steps * run * LANES;
    const float *data = job->data + task * PROBE_STREAMS * apart;
    vec chains[PROBE_CHAINS] = {0};
    for (int64_t step = 0; step < job->steps; step++, data += run * LANES)
        UNROLL for (int c = 0; c < PROBE_CHAINS; c++)
            chains[c] += load(data + c / run * apart + c % run * LANES);
    job->sums[task] = total_of(chains);
}

static void multiply_task(const void *arguments, int64_t task, void *scratch) {
    const struct probe_job *job = arguments;
    vec chains[PROBE_CHAINS], factor = splat(1.0f / 3 / job->steps);
    UNROLL for (int c = 0; c < PROBE_CHAINS; c++) chains[c] = splat(c + task);
    for (int64_t done = 0; done < job->steps; done++)
        UNROLL for (int c = 0; c < PROBE_CHAINS; c++) chains[c] = add_step(BFLOAT16, factor, factor, chains[c]);
    job->sums[task] = total_of(chains);
}

static int stream(const void *job, int threads) {
    return pool_run(stream_task, job, ((const struct probe_job *)job)->tasks, 0, threads);
}

static int multiply(const void *job, int threads) {
    return pool_run(multiply_task, job, ((const struct probe_job *)job)->tasks, 0, threads);
}
