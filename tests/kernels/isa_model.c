/* A processor with AVX-512 BF16 and AMX, in plain C. It takes the place of detect.c and the isa_*.c files.
 * Its vectors have 16 lanes, so the kernels see the layouts that they see on the real one. */
#define LANES 16
#ifndef MATMUL_ROWS /* Small tiles compile sooner. */
#define MATMUL_ROWS 2
#define INT8_ROWS 2
#define ATTENTION_ROWS 2
#define ATTENTION_VECTORS 1
#endif
#define SCALAR_LOAD_PARTIAL
#define HAS_BF16_DOT 1
#include "amx_model.h"
#include "dispatch.h"
#include "vector.h"
#include "portable.h"

/* vdpbf16ps adds the odd product first. */
INLINE vec dot_bf16(vec a, vec b, vec c) {
    c += (vec)((uvec)a & 0xffff0000u) * (vec)((uvec)b & 0xffff0000u);
    return c + (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
}

INLINE hvec to_bf16_pairs(vec value) { return to_bfloat16(value); }
INLINE vec zip_bf16(const void *even, const void *odd) { return (vec)(load_u16(even) | load_u16(odd) << 16); }

#include "kernels.h"
#include "kernels_amx.h"

/* The last has the name of a set without bfloat16 arithmetic, and is right only for other types. */
int detect_isas(struct isa usable[MAX_ISAS]) {
    const struct isa vectors = {"avx512_bf16", LANES, ALL_KERNELS()};
    usable[0] = extend(&vectors, &ext_amx_bf16);
    usable[1] = extend(&vectors, &ext_amx_int8);
    usable[2] = vectors;
    usable[3] = extend(&vectors, &(struct isa){"avx512_vnni", LANES});
    return 4;
}
