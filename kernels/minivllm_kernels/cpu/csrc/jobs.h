/* The arguments of each kernel. Python has checked every shape, type and pointer.
 *
 * The rule of all kernels: the order in which one output is summed depends only on its own
 * position. Batch, chunk, block size and thread count decide who computes it, never how.
 */
#pragma once
#include <stdint.h>

#if defined(__x86_64__) && (__GNUC__ >= 10 || __clang_major__ >= 14)
#define HAS_AVX512_BF16
#endif
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define HAS_AVX_VNNI
#endif

enum dtype { FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8, INT4, BFLOAT16_PAIRS /* A way to read a cache. Python never names it. */ };
enum activation { IDENTITY, SILU, GELU_TANH, RELU };

/* [panel][input][2 * LANES outputs], as packing.py lays it out. Where the instruction set
 * multiplies pairs, bfloat16 is [panel][pair of inputs][2 * LANES outputs][2].
 * codes.h has the layout of quantised weights. */
struct matrix {
    const char *weight;
    const float *bias;
    int64_t inputs, outputs, dtype, gated;
    int64_t experts; /* This many matrices lie end to end. */
    int64_t group, width; /* Columns that share a scale, and in all. Both are 0 unless it is quantised. */
    int64_t rotated; /* Its inputs must pass through rotation.h. Only the integer product takes it. */
    const int32_t *order; /* The input that each column takes, or NULL if they are in order. */
};

/* A block holds, for each head, keys as [size][block_size], then values as [block_size][size].
 * Keys are transposed so that a vector holds one feature of neighbouring tokens. Where pairs are
 * multiplied, it holds two: keys are [size / 2][block_size][2]. A block of 8-bit entries starts
 * with their scales, as [head][key or value][block_size]. */
struct cache {
    char *blocks;
    int64_t block_bytes, scales_bytes, block_size, query_heads, kv_heads, head_size, dtype;
};

struct norm {
    const float *weight, *bias;
    double eps;
};

struct embed_job {
    struct matrix table;
    const int32_t *ids;
    float *out;
    int64_t rows, accumulate;
    double scale;
};

struct matmul_job {
    struct matrix matrix;
    const float *x;
    float *out;
    const int32_t *starts; /* Each expert's first row, and the last one's end. NULL for one matrix. */
    int64_t rows, activation, accumulate;
};

struct norm_job {
    struct norm norm;
    float *hidden;
    const float *update;
    float *out; /* NULL if only the sum is wanted. */
    int64_t rows, width;
};

struct rope_job {
    struct cache cache;
    struct norm query_norm, key_norm;
    float *qkv;
    const float *rope;
    const int32_t *positions, *slots;
    float *queries;
    int64_t rows;
};

struct attention_job {
    struct cache cache;
    const float *queries;
    const int32_t *query_starts, *context_lens, *table_starts, *block_ids;
    float *out;
    int64_t sequences, window; /* A token sees itself and window - 1 before it. */
    double scale;
};

struct gather_job {
    const float *x;
    const int32_t *picks;
    float *out;
    int64_t rows, width;
};

/* A choice is one of a token's `chosen` experts. Sorted by expert, choices are the products' rows. */
struct route_job {
    float *logits, *weights;
    int32_t *places, *sources, *starts; /* Each choice's row, each row's token, and as in matmul_job. */
    int64_t rows, experts, chosen, normalise, first, held;
};

struct combine_job {
    const float *parts, *weights;
    const int32_t *places;
    float *out;
    int64_t rows, chosen, width;
};

struct draw {
    float temperature, top_k, top_p, min_p, uniform;
};

struct logits_job {
    const float *logits;
    const struct draw *draws; /* Only for sample. */
    void *out;
    int64_t rows, vocabulary;
};

#define PROBE_CHAINS 12 /* Independent sums: enough to fill the pipelines, and fit the registers. */

struct probe_job {
    const float *data; /* Only for stream. */
    float *sums;       /* One for each task, so that its work cannot be optimised away. */
    int64_t tasks, steps;
};

/* Returns 0, or -1 when scratch memory could not be had. */
typedef int kernel_fn(const void *job, int threads);

enum kernel {
    EMBED, MATMUL, ADD_NORM, ROPE_CACHE, ATTENTION, LOG_SOFTMAX, SAMPLE, GATHER, INTEGER_MATMUL,
    ROUTE, COMBINE, STREAM, MULTIPLY, DOT, KERNEL_COUNT
};

/* The kernels as compiled for one instruction set. */
struct isa {
    const char *name;
    int lanes;
    kernel_fn *kernels[KERNEL_COUNT];
};

extern const struct isa isa_portable, isa_neon, isa_avx2, isa_avx512, isa_avx512_bf16;
/* These have only the integer kernels, and take the others from the set that they extend. */
extern const struct isa dot_neon, dot_avx2, dot_avx512;
