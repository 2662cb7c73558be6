/* Every kernel, compiled once by each isa_*.c file over its own vector layer. */
#include "pool.h"

#include "cache.h"
#include "integer.h"
#include "rowwise.h"

#include "attention.h"
#include "experts.h"
#include "probes.h"
#include "sampling.h"

#define ALL_KERNELS                                                               \
    {                                                                             \
        [EMBED] = embed, [MATMUL] = matmul, [ADD_NORM] = add_norm,                \
        [ROPE_CACHE] = rope_cache, [ATTENTION] = attention,                       \
        [LOG_SOFTMAX] = log_softmax, [SAMPLE] = sample,                           \
        [STREAM] = stream, [MULTIPLY] = multiply, [GATHER] = gather,              \
        [ROUTE] = route, [COMBINE] = combine, INTEGER_KERNELS,                    \
    }
