#include "dispatch.h"

#include <string.h>
#include <time.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

static const struct isa *extend(struct isa *made, const struct isa *base, const struct isa *dot) {
    *made = *dot;
    for (int i = 0; i < KERNEL_COUNT; i++)
        if (!made->kernels[i]) made->kernels[i] = base->kernels[i];
    return made;
}

int find_usable(const struct isa *usable[MAX_ISAS]) {
    static struct isa made[MAX_ISAS];
    int count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        if (__builtin_cpu_supports("avx512vnni")) usable[count++] = extend(&made[0], &isa_avx512, &dot_avx512);
#ifdef HAS_AVX512_BF16
        /* It doubles AMD's rate. Intel has half as many units for it as for float32. */
        if (count && __builtin_cpu_supports("avx512bf16")) {
            usable[count++] = usable[0];
            usable[__builtin_cpu_is("amd") ? 0 : 1] = &isa_avx512_bf16;
        }
#endif
        usable[count++] = &isa_avx512;
    }
    /* Every processor with these two has F16C, which not every compiler can ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef HAS_AVX_VNNI
        unsigned features, other;
        if (__get_cpuid_count(7, 1, &features, &other, &other, &other) && features & 1 << 4)
            usable[count++] = extend(&made[1], &isa_avx2, &dot_avx2);
#endif
        usable[count++] = &isa_avx2;
    }
#endif
#ifdef __aarch64__
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable[count++] = extend(&made[0], &isa_neon, &dot_neon);
#elif defined(__APPLE__)
    usable[count++] = extend(&made[0], &isa_neon, &dot_neon);
#endif
    usable[count++] = &isa_neon;
#endif
    usable[count++] = &isa_portable;
    return count;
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
};

static const size_t job_bytes[KERNEL_COUNT] = {
    [EMBED] = sizeof(struct embed_job),         [MATMUL] = sizeof(struct matmul_job),
    [ADD_NORM] = sizeof(struct norm_job),       [ROPE_CACHE] = sizeof(struct rope_job),
    [ATTENTION] = sizeof(struct attention_job), [LOG_SOFTMAX] = sizeof(struct logits_job),
    [SAMPLE] = sizeof(struct logits_job),       [STREAM] = sizeof(struct probe_job),
    [MULTIPLY] = sizeof(struct probe_job),      [GATHER] = sizeof(struct gather_job),
    [DOT] = sizeof(struct probe_job),           [INTEGER_MATMUL] = sizeof(struct matmul_job),
    [ROUTE] = sizeof(struct route_job),         [COMBINE] = sizeof(struct combine_job),
};

int64_t count_jobs(const char *program, size_t bytes) {
    int64_t jobs = 0, kernel;
    for (size_t at = 0; at < bytes; jobs++) {
        if (bytes - at < sizeof kernel) return -1;
        memcpy(&kernel, program + at, sizeof kernel);
        if (kernel < 0 || kernel >= KERNEL_COUNT) return -1;
        at += sizeof kernel + job_bytes[kernel];
        if (at > bytes) return -1;
    }
    return jobs;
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

int run_program(const struct isa *isa, int threads, const char *program, int64_t jobs, struct timing *timings) {
    double launched = timings ? now() : 0;
    for (int64_t i = 0, kernel; i < jobs; i++) {
        union job job;
        memcpy(&kernel, program, sizeof kernel);
        memcpy(&job, program + sizeof kernel, job_bytes[kernel]);
        program += sizeof kernel + job_bytes[kernel];
        if (isa->kernels[kernel](&job, threads)) return -1;
        if (timings) timings[i] = (struct timing){kernel, launched, i ? timings[i - 1].end : launched, now()};
    }
    return 0;
}
