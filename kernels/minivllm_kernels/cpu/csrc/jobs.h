/* The arguments of each kernel. jobs.py packs them, and has checked every shape, type and pointer.
 *
 * All kernels are batch invariant: the order in which an output is summed depends only on its own
 * position. Batch, chunk, block size and thread count decide which thread computes it, never how.
 */
#pragma once
#include <stdint.h>

/* Whether the compiler knows these instructions. */
#if defined(__x86_64__) && (__GNUC__ >= 10 || __clang_major__ >= 14)
#define HAS_AVX512_BF16
#endif
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define HAS_AVX_VNNI
#endif
#if defined(HAS_AVX_VNNI) && defined(__linux__)
#define HAS_AMX
#endif
#if defined(__aarch64__) && defined(__linux__) && (__GNUC__ >= 10 || __clang_major__ >= 14)
#define HAS_ARM_MMLA
#endif

/* BFLOAT16_PAIRS is a bfloat16 KV cache that is read two values at a time. Only C uses it. */
enum dtype {
    FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8, INT4, BFLOAT16_PAIRS,
    Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, MXFP4, /* ggml.h has these. */
    INT16
};
enum activation { IDENTITY, SILU, GELU_TANH, RELU, SIGMOID, SWIGLU_OAI, GELU };

/* A weight matrix as repack.py lays it out. matmul.h describes the layout. */
struct matrix {
    const char *weight;
    const float *bias;
    int64_t inputs, outputs, dtype, gated;
    int64_t num_experts; /* This many matrices lie end to end. */
    int64_t group_size;  /* Columns that share a scale. 0 unless the matrix is quantised. */
    int64_t width;       /* Quantised columns, padding included. */
    int64_t rotated;     /* Inputs must go through hadamard.h first. Only for int8_matmul. */
    const int32_t *perm; /* [width] the input that each column takes, or NULL if they are in order. */
};

/* One layer's pool of blocks. kv_cache.h describes the layout of a block. */
struct kv_cache {
    char *blocks;
    int64_t block_bytes, scales_bytes, block_size, query_heads, kv_heads, head_size, dtype;
    int64_t is_latent; /* A key is also its value. */
};

/* A recurrent layer's pages, and each sequence's tables. See StateCache and Batch in operands.py. */
struct states {
    float *pages;
    int64_t page_stride, page_floats, first_page;
    const int32_t *query_starts, *context_lens, *table_starts, *slots, *block_ids;
    int64_t num_seqs;
};

/* A view of [rows][heads][size], in which only a head's features are contiguous. */
struct strided {
    float *data;
    int64_t row_stride, head_stride;
};

struct norm {
    const float *weight, *bias; /* RMSNorm has no bias. */
    double eps;
};

struct embed_job {
    struct matrix table;
    const int32_t *ids; /* [rows] */
    float *out;         /* [rows][inputs] */
    int64_t rows, accumulate;
    double scale;
};

struct matmul_job {
    struct matrix matrix;
    /* A fused matrix of mixed types takes a job for each part. One fills the columns of `out` from
     * `first_column` on. With `is_up`, it gates its results with those that `out` holds. */
    int64_t out_width, first_column, is_up;
    const float *x;               /* [rows][inputs] */
    float *out;                   /* [rows][out_width] */
    const int32_t *expert_starts; /* [num_experts + 1] offsets into the rows, or NULL for one matrix. */
    int64_t rows, activation, accumulate;
};

struct norm_job {
    struct norm norm;
    float *hidden;       /* [rows][width] */
    const float *update; /* Added to `hidden` first, unless NULL. */
    float *out;          /* NULL if only the sum is wanted. */
    int64_t rows, width;
};

struct rope_job {
    struct kv_cache cache;
    struct strided queries, keys, values; /* The keys and the values may be NULL. */
    struct norm query_norm, key_norm, value_norm;
    const float *rope;         /* [position][rope_width]: the cosines, then the sines. May be NULL. */
    const float *query_scales; /* [position], or NULL. */
    const int32_t *positions, *slots;
    float *out; /* The queries: [rows][query_heads][head_size] */
    int64_t rows, query_norm_width, key_norm_width, rope_width, interleaved;
};

struct attention_job {
    struct kv_cache cache;
    const float *queries; /* [tokens][query_heads][head_size], as is `out`. */
    const int32_t *query_starts, *context_lens, *table_starts, *block_ids; /* See Batch in operands.py. */
    const float *sinks; /* [query_heads], or NULL. */
    float *out;
    int64_t num_seqs, window; /* A token sees itself and window - 1 tokens before it. */
    int64_t causal;           /* If not, it sees its whole sequence. */
    double scale;
};

struct gather_job {
    const float *x;
    const int32_t *indices; /* [rows] the row of `x` that each row of `out` copies. */
    float *out;
    int64_t rows, width;
};

/* Each token chooses top_k experts. Sorted by expert, the choices are the rows of a grouped matmul. */
struct route_job {
    float *logits;          /* [rows][num_experts] */
    float *weights;         /* [rows][top_k] */
    int32_t *sorted_rows;   /* [rows][top_k] each choice's row, or -1 if its expert is not local. */
    int32_t *sorted_tokens; /* [rows * top_k] each sorted row's token. */
    int32_t *expert_starts; /* [num_local + 1] */
    const float *choice_bias, *scales; /* [num_experts], or NULL. See Router in operands.py. */
    int64_t rows, num_experts, top_k, renormalise, first_local, num_local, num_groups, top_groups;
};

struct combine_job {
    const float *expert_out; /* [rows * top_k][width] */
    const float *weights;    /* `weights` and `sorted_rows` come from route_job. */
    const int32_t *sorted_rows;
    float *out;
    int64_t rows, top_k, width;
};

/* One adapter's pair of matrices, for some neighbouring outputs of a fused matrix. */
struct lora_module {
    const char *a, *b; /* [rank][inputs] and [outputs][rank], packed as lora.h says. */
    int64_t adapter, rank, first_output, outputs;
};

struct lora_job {
    const struct lora_module *modules; /* An adapter's are neighbours. */
    const float *x;                    /* [rows][inputs] */
    const float *adapters;             /* [rows] the number of each row's adapter. */
    float *out;                        /* [rows][out_width] */
    int64_t num_modules, rows, inputs, out_width, dtype;
};

struct multiply_job {
    struct strided x, gates;
    float *out;
    int64_t rows, heads, size, one_gate_per_head, activation;
};

struct scale_job {
    float *x;
    int64_t rows, width;
    double factor, soft_cap; /* A cap of 0 is none. */
};

struct conv_job {
    struct states states;
    struct strided x;
    const float *weight, *bias; /* [taps][channels], and [channels] or NULL. */
    float *out;
    int64_t taps, channels, activation;
};

struct delta_job {
    struct states states;
    float *qkv, *gates;          /* Both are overwritten. */
    const float *rates, *biases; /* [value_heads] */
    float *out;
    int64_t key_heads, value_heads, key_size, value_size, state_offset;
};

struct sampling {
    float temperature, top_k, top_p, min_p, uniform;
};

struct logits_job {
    const float *logits;             /* [rows][vocab_size] */
    const struct sampling *sampling; /* [rows], for sample only. */
    void *out;                       /* Log-probabilities, or an int32 token for each row. */
    int64_t rows, vocab_size;
};

#define PROBE_ACCUMULATORS 12 /* Enough to fill the pipelines, and few enough to stay in registers. */

struct probe_job {
    const float *data; /* For probe_bandwidth only. */
    float *sums;       /* [tasks] Storing a result keeps the compiler from removing the work. */
    int64_t tasks, steps;
};

enum check_result { CHECK_PASSED, CHECK_NO_PERMISSION, CHECK_WRONG_PRODUCT };

struct check_job {
    int32_t *results; /* [threads] */
};

/* Returns 0, or -1 if threads or scratch memory could not be allocated. */
typedef int kernel_fn(const void *job, int threads);

enum kernel {
    EMBED, MATMUL, ADD_NORM, ROPE_CACHE, ATTENTION, LOG_SOFTMAX, SAMPLE, GATHER, INT8_MATMUL,
    ROUTE, COMBINE, MULTIPLY, SCALE, CAUSAL_CONV, GATED_DELTA_RULE,
    PROBE_BANDWIDTH, PROBE_FLOPS, PROBE_INT8_OPS, CHECK_AMX, BLOCK_MATMUL, LORA, INT16_MATMUL,
    NUM_KERNELS
};

/* The kernels as compiled for one instruction set. */
struct isa {
    const char *name;
    int lanes;
    kernel_fn *kernels[NUM_KERNELS];
};

extern const struct isa isa_portable, isa_neon, isa_neon_bf16, isa_avx2, isa_avx512, isa_avx512_bf16;
/* An extension has only some kernels, and takes the others from its base set. */
extern const struct isa ext_neon_dot, ext_neon_i8mm, ext_avx2_vnni, ext_avx512_vnni, ext_amx_int8, ext_amx_bf16;
