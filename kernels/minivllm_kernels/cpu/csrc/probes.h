/* Loops that measure the machine's roofline: one only reads memory, and one only multiplies. */
#pragma once

#define PROBE_STREAMS 4 /* Reading several streams at once keeps more loads in flight. */

#ifndef PEAK_FLOPS /* matmul_mmla.h has a faster one. */
#define PEAK_FLOPS(acc, factor) matmul_fma(BFLOAT16, factor, factor, acc)
#endif

INLINE float sum_accumulators(const vec *acc) {
    vec sum = splat(0);
    UNROLL for (int a = 0; a < PROBE_ACCUMULATORS; a++) sum += acc[a];
    return reduce_sum(sum);
}

static void bandwidth_task(const void *arguments, int64_t task, void *scratch) {
    const struct probe_job *job = arguments;
    const int64_t per_stream = PROBE_ACCUMULATORS / PROBE_STREAMS; /* Vectors in each step. */
    const int64_t stream_len = job->steps * per_stream * LANES;
    const float *data = job->data + task * PROBE_STREAMS * stream_len;
    vec acc[PROBE_ACCUMULATORS] = {0};
    for (int64_t step = 0; step < job->steps; step++, data += per_stream * LANES)
        UNROLL for (int a = 0; a < PROBE_ACCUMULATORS; a++)
            acc[a] += load(data + a / per_stream * stream_len + a % per_stream * LANES);
    job->sums[task] = sum_accumulators(acc);
}

static void flops_task(const void *arguments, int64_t task, void *scratch) {
    const struct probe_job *job = arguments;
    vec acc[PROBE_ACCUMULATORS], factor = splat(1.0f / 3 / job->steps);
    UNROLL for (int a = 0; a < PROBE_ACCUMULATORS; a++) acc[a] = splat(a + task);
    for (int64_t step = 0; step < job->steps; step++)
        UNROLL for (int a = 0; a < PROBE_ACCUMULATORS; a++) acc[a] = PEAK_FLOPS(acc[a], factor);
    job->sums[task] = sum_accumulators(acc);
}

static int probe_bandwidth(const void *job, int threads) {
    return pool_run(bandwidth_task, job, ((const struct probe_job *)job)->tasks, 0, threads);
}

static int probe_flops(const void *job, int threads) {
    return pool_run(flops_task, job, ((const struct probe_job *)job)->tasks, 0, threads);
}
