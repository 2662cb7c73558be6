/* Every kernel. Each isa_*.c file compiles them once, over its own primitives for vector.h. */
#include "thread_pool.h"

#include "matmul_float.h"
#include "embed.h"
#include "kv_cache.h"
#include "matmul_int8.h"
#include "rowwise.h"
#include "attention.h"
#include "experts.h"
#include "probes.h"
#include "sampling.h"

#define ALL_KERNELS                                                                   \
    {                                                                                 \
        [EMBED] = embed, [MATMUL] = matmul, [ADD_NORM] = add_norm, [GATHER] = gather, \
        [ROPE_CACHE] = rope_cache, [ATTENTION] = attention,                           \
        [ROUTE] = route, [COMBINE] = combine,                                         \
        [LOG_SOFTMAX] = log_softmax, [SAMPLE] = sample,                               \
        [PROBE_BANDWIDTH] = probe_bandwidth, [PROBE_FLOPS] = probe_flops,             \
        INT8_KERNELS,                                                                 \
    }
