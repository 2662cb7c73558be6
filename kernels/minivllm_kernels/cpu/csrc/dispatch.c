#include "dispatch.h"

#include <string.h>
#include <time.h>

struct isa extend(const struct isa *base, const struct isa *extension) {
    struct isa extended = *extension;
    for (int i = 0; i < NUM_KERNELS; i++)
        if (!extended.kernels[i]) extended.kernels[i] = base->kernels[i];
    return extended;
}

union job {
    struct embed_job embed;
    struct matmul_job matmul;
    struct norm_job norm;
    struct rope_job rope;
    struct attention_job attention;
    struct logits_job logits;
    struct gather_job gather;
    struct probe_job probe;
    struct route_job route;
    struct combine_job combine;
    struct lora_job lora;
    struct multiply_job multiply;
    struct scale_job scale;
    struct conv_job conv;
    struct delta_job delta;
    struct check_job check;
};

static const size_t job_bytes[NUM_KERNELS] = {
    [EMBED] = sizeof(struct embed_job),
    [MATMUL] = sizeof(struct matmul_job),
    [ADD_NORM] = sizeof(struct norm_job),
    [ROPE_CACHE] = sizeof(struct rope_job),
    [ATTENTION] = sizeof(struct attention_job),
    [LOG_SOFTMAX] = sizeof(struct logits_job),
    [SAMPLE] = sizeof(struct logits_job),
    [GATHER] = sizeof(struct gather_job),
    [INT8_MATMUL] = sizeof(struct matmul_job),
    [BLOCK_MATMUL] = sizeof(struct matmul_job),
    [INT16_MATMUL] = sizeof(struct matmul_job),
    [ROUTE] = sizeof(struct route_job),
    [COMBINE] = sizeof(struct combine_job),
    [LORA] = sizeof(struct lora_job),
    [MULTIPLY] = sizeof(struct multiply_job),
    [SCALE] = sizeof(struct scale_job),
    [CAUSAL_CONV] = sizeof(struct conv_job),
    [GATED_DELTA_RULE] = sizeof(struct delta_job),
    [PROBE_BANDWIDTH] = sizeof(struct probe_job),
    [PROBE_FLOPS] = sizeof(struct probe_job),
    [PROBE_INT8_OPS] = sizeof(struct probe_job),
    [CHECK_AMX] = sizeof(struct check_job),
};

int64_t count_jobs(const char *program, size_t bytes) {
    int64_t num_jobs = 0, kernel;
    for (size_t offset = 0; offset < bytes; num_jobs++) {
        if (bytes - offset < sizeof kernel) return -1;
        memcpy(&kernel, program + offset, sizeof kernel);
        if (kernel < 0 || kernel >= NUM_KERNELS) return -1;
        offset += sizeof kernel + job_bytes[kernel];
        if (offset > bytes) return -1;
    }
    return num_jobs;
}

static double now(void) {
    struct timespec time;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int run_program(const struct isa *isa, int threads, const char *program, int64_t num_jobs, struct timing *timings) {
    double launched = timings ? now() : 0;
    for (int64_t i = 0, kernel; i < num_jobs; i++) {
        union job job;
        memcpy(&kernel, program, sizeof kernel);
        memcpy(&job, program + sizeof kernel, job_bytes[kernel]);
        program += sizeof kernel + job_bytes[kernel];
        if (isa->kernels[kernel](&job, threads)) return -1;
        if (timings) timings[i] = (struct timing){kernel, launched, i ? timings[i - 1].end : launched, now()};
    }
    return 0;
}
