/* Every kernel. Each isa_*.c file compiles them once, over its own primitives for vector.h. */
#include "thread_pool.h"

#include "matvec.h"
#include "matmul_fp8.h"
#include "embed.h"
#include "kv_cache.h"
#include "matmul_blocks.h"
#include "rowwise.h"
#include "rope.h"
#include "recurrent.h"
#include "attention.h"
#include "experts.h"
#include "lora.h"
#include "probes.h"
#include "sampling.h"

/* `for_pairs` multiplies bfloat16 pairs: float_microkernel, or a matrix unit's. */
static int matmul_with(const struct matmul_job *job, const struct microkernel *for_pairs, int threads) {
    const struct matrix *matrix = &job->matrix;
    if (fp8_in_pairs(matrix)) return fp8_matmul(job, for_pairs, threads);
    if (has_blocks(matrix)) return dequant_block_matmul(job, threads);
    if (matrix->group_size) return dequant_matmul(job, threads);
    const struct microkernel *microkernel = in_pairs(matrix->dtype) ? for_pairs : &float_microkernel;
    if (microkernel == &float_microkernel && suits_matvec(job, threads)) return matvec(job, threads);
    return float_matmul(job, microkernel, threads);
}

#ifndef PAIRS_MICROKERNEL
#define PAIRS_MICROKERNEL float_microkernel
#endif

static int matmul(const void *job, int threads) { return matmul_with(job, &PAIRS_MICROKERNEL, threads); }
static int attention(const void *job, int threads) { return attention_with(job, &PAIRS_MICROKERNEL, threads); }

/* An instruction set's arguments are any kernels that only it has. */
#define ALL_KERNELS(...)                                                              \
    {                                                                                 \
        [EMBED] = embed, [MATMUL] = matmul, [ADD_NORM] = add_norm, [GATHER] = gather, \
        [ROPE_CACHE] = rope_cache, [ATTENTION] = attention,                           \
        [ROUTE] = route, [COMBINE] = combine, [LORA] = lora,                          \
        [MULTIPLY] = multiply, [SCALE] = scale_rows,                                  \
        [CAUSAL_CONV] = causal_conv, [GATED_DELTA_RULE] = gated_delta_rule,           \
        [LOG_SOFTMAX] = log_softmax, [SAMPLE] = sample,                               \
        [PROBE_BANDWIDTH] = probe_bandwidth, [PROBE_FLOPS] = probe_flops,             \
        INT8_KERNELS, __VA_ARGS__                                                     \
    }
