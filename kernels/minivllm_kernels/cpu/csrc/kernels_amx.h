/* The kernels that AMX adds to those of kernels.h, its probes, and its check at start-up. */
#include <sched.h>

#include "matmul_amx.h"

static int amx_matmul(const void *job, int threads) { return matmul_with(job, &amx_bf16_microkernel, threads); }
static int amx_attention(const void *job, int threads) { return attention_with(job, &amx_bf16_microkernel, threads); }

/* Measures the unit's peak rate, as probes.h does for vectors. */
INLINE void amx_probe(int dtype, const struct probe_job *job, int64_t task) {
    _Alignas(64) vec memory[2 * AMX_ROWS][2];
    for (int r = 0; r < 2 * AMX_ROWS; r++) memory[r][0] = memory[r][1] = splat(1.0f / 3);
    amx_enter();
    zero_sums();
    multiply_steps(dtype, 2 * AMX_ROWS, (float *)memory, PANEL, (char *)memory);
    for (int64_t done = 4; done < job->steps * PROBE_ACCUMULATORS; done += 4) {
        AMX_DOT(dtype, TOP_LOW, X_TOP, W_LOW);
        AMX_DOT(dtype, TOP_HIGH, X_TOP, W_HIGH);
        AMX_DOT(dtype, BOTTOM_LOW, X_BOTTOM, W_LOW);
        AMX_DOT(dtype, BOTTOM_HIGH, X_BOTTOM, W_HIGH);
    }
    store_sums(2 * AMX_ROWS, (float *)memory, PANEL);
    amx_leave();
    job->sums[task] = memory[0][0][0];
}

static void amx_flops_task(const void *job, int64_t task, void *scratch) { amx_probe(BFLOAT16, job, task); }
static void amx_int8_ops_task(const void *job, int64_t task, void *scratch) { amx_probe(INT8, job, task); }

static int amx_probe_flops(const void *job, int threads) {
    return pool_run(amx_flops_task, job, ((const struct probe_job *)job)->tasks, 0, threads);
}

static int amx_probe_int8_ops(const void *job, int threads) {
    return pool_run(amx_int8_ops_task, job, ((const struct probe_job *)job)->tasks, 0, threads);
}

#define CHECK_INPUTS 128
#define CHECK_STEPS (CHECK_INPUTS / 2)

/* Whether the tile registers give a whole tile the same sums as a vector microkernel does. */
static int agrees(const struct microkernel *on_tiles, const struct microkernel *on_vectors, struct tile tile) {
    _Alignas(64) float sums[MAX_TILE_ROWS][PANEL], expected[PANEL];
    tile.out = *sums;
    tile.out_stride = PANEL;
    on_tiles->enter();
    on_tiles->run(MAX_TILE_ROWS, &tile);
    on_tiles->leave();
    tile.out = expected;
    for (int r = 0; r < MAX_TILE_ROWS; r++, tile.x += tile.x_stride) {
        on_vectors->run(1, &tile);
        for (int i = 0; i < PANEL; i++)
            if (sums[r][i] != expected[i]) return 0;
    }
    return 1;
}

/* The numbers are small and whole, so no order of summing rounds them. */
static int products_agree(void) {
    const struct matrix matrix = {
        .inputs = CHECK_INPUTS, .dtype = INT8, .group_size = CHECK_INPUTS, .width = CHECK_INPUTS,
    };
    _Alignas(64) float pairs[MAX_TILE_ROWS][CHECK_STEPS], bytes[MAX_TILE_ROWS][CHECK_STEPS];
    _Alignas(64) float panel[CHECK_STEPS * PANEL];
    for (int r = 0; r < MAX_TILE_ROWS; r++) {
        float row[CHECK_INPUTS];
        for (int k = 0; k < CHECK_INPUTS; k++) row[k] = (r * r + 3 * k + k * k * r) % 37 - 18;
        round_row(&matrix, row, pairs[r]);
        round_row(&matrix, row, panel + r * CHECK_STEPS);
        quantize_row(&matrix, row, bytes[r]);
    }
    struct tile tile = {&matrix, *pairs, CHECK_STEPS, CHECK_STEPS, BFLOAT16, (char *)panel, (char *)panel};
    if (!agrees(&amx_bf16_microkernel, &float_microkernel, tile)) return 0;
    for (int i = 0; i < PANEL; i++) panel[i] = 1; /* Headers with a scale of 1. Any bytes are weights. */
    tile.x = *bytes;
    tile.dtype = INT8;
    return agrees(&amx_int8_microkernel, &int8_microkernel, tile);
}

struct check_plan {
    const struct check_job *job;
    int threads, *num_arrived;
};

static void check_task(const void *arguments, int64_t task, void *scratch) {
    const struct check_plan *plan = arguments;
    /* No task ends before all have begun, so each thread gets exactly one. */
    __atomic_add_fetch(plan->num_arrived, 1, __ATOMIC_RELAXED);
    while (__atomic_load_n(plan->num_arrived, __ATOMIC_RELAXED) < plan->threads) sched_yield();
    plan->job->results[task] = products_agree() ? CHECK_PASSED : CHECK_WRONG_PRODUCT;
}

static int check_amx(const void *arguments, int threads) {
    const struct check_job *job = arguments;
    if (amx_request_permission()) {
        for (int i = 0; i < threads; i++) job->results[i] = CHECK_NO_PERMISSION;
        return 0;
    }
    return pool_run(check_task, &(struct check_plan){job, threads, &(int){0}}, threads, 0, threads);
}

#define AMX_INT8_KERNELS [INT8_MATMUL] = amx_int8_matmul, [PROBE_INT8_OPS] = amx_probe_int8_ops, [CHECK_AMX] = check_amx

const struct isa ext_amx_int8 = {"amx_int8", LANES, {AMX_INT8_KERNELS}};
const struct isa ext_amx_bf16 = {
    "amx_bf16", LANES,
    {AMX_INT8_KERNELS, [MATMUL] = amx_matmul, [ATTENTION] = amx_attention, [PROBE_FLOPS] = amx_probe_flops},
};
