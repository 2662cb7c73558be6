/* A float matmul of one row, with the same sums as matmul_float.h.
 *
 * One row waits only for memory, and one stream of loads gets about three quarters of a core's
 * bandwidth. So a task here takes several panels side by side, each from a stream of its own.
 */
#pragma once
#include "matmul_float.h"

INLINE int suits_matvec(const struct matmul_job *job, int threads) {
    return job->rows == 1 && !job->expert_starts && num_panels(&job->matrix) >= MATVEC_PANELS * threads;
}

INLINE void matvec_panels(int dtype, const struct matvec_plan *plan, int64_t task) {
    const struct matrix *matrix = &plan->job->matrix;
    int64_t steps = num_steps(matrix);
    int64_t panels[MATVEC_PANELS];
    const char *weights[MATVEC_PANELS];
    vec acc[MATVEC_PANELS][2];
    UNROLL for (int p = 0; p < MATVEC_PANELS; p++) {
        /* The panels are far apart, so that the next task continues each one's stream of memory. */
        panels[p] = task + p * plan->num_tasks;
        weights[p] = matrix->weight + (panels[p] < num_panels(matrix) ? panels[p] : task) * steps * step_bytes(dtype);
        acc[p][0] = acc[p][1] = splat(0);
    }
    for (int64_t k = 0; k < steps; k++) {
        vec input = splat(plan->x[k]);
        UNROLL for (int p = 0; p < MATVEC_PANELS; p++) {
            const char *step = weights[p] + k * step_bytes(dtype);
            vec low, high;
            load_step(step, dtype, &low, &high);
            UNROLL for (int line = 0; line < step_bytes(dtype); line += 64)
                __builtin_prefetch(step + MATVEC_PREFETCH_BYTES + line, 0, 2);
            acc[p][0] = matmul_fma(dtype, input, low, acc[p][0]);
            acc[p][1] = matmul_fma(dtype, input, high, acc[p][1]);
        }
    }
    UNROLL for (int p = 0; p < MATVEC_PANELS; p++)
        if (panels[p] < num_panels(matrix)) epilogue(plan->job, 0, panels[p], acc[p][0], acc[p][1]);
}

static void matvec_task(const void *arguments, int64_t task, void *scratch) {
    const struct matvec_plan *plan = arguments;
    WITH_DTYPE(plan->job->matrix.dtype, matvec_panels(DTYPE, plan, task))
}

static int matvec(const struct matmul_job *job, int threads) {
    const struct matrix *matrix = &job->matrix;
    struct matvec_plan plan = {job, job->x, ceil_div(num_panels(matrix), MATVEC_PANELS)};
    if (in_pairs(matrix->dtype)) {
        float *rounded = caller_scratch(4 * padded_stride(num_steps(matrix)));
        if (!rounded) return -1;
        round_row(matrix, job->x, rounded);
        plan.x = rounded;
    }
    return pool_run(matvec_task, &plan, plan.num_tasks, 0, threads);
}
