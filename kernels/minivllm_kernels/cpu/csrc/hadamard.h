/* `hadamard_rotate` of quantised.py, in place. For each block of 64 values: flip fixed signs, apply
 * the fast Walsh-Hadamard transform, and flip the signs again. */
#pragma once
#include "vector.h"

#define HADAMARD_SIZE 64
#define HADAMARD_VECTORS (HADAMARD_SIZE / LANES)

INLINE ivec lane_ids(void) {
    static const int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(ids);
}

/* Value i changes sign if (i / 8) & (i % 8) has an odd number of set bits. */
INLINE void flip_signs(vec block[HADAMARD_VECTORS]) {
    UNROLL for (int v = 0; v < HADAMARD_VECTORS; v++) {
        uvec i = (uvec)(lane_ids() + v * LANES);
        uvec bits = i & (i >> 3);
        block[v] = (vec)((uvec)block[v] ^ ((bits ^ (bits >> 1) ^ (bits >> 2)) << 31));
    }
}

/* Butterflies between the lanes of each vector, and then between vectors. */
INLINE void hadamard(vec block[HADAMARD_VECTORS]) {
    UNROLL for (int stride = 1; stride < LANES; stride *= 2)
        UNROLL for (int v = 0; v < HADAMARD_VECTORS; v++) {
            vec signs = blend((lane_ids() & stride) != 0, splat(-1), splat(1));
            block[v] = fmadd(block[v], signs, shuffle(block[v], lane_ids() ^ stride));
        }
    UNROLL for (int stride = 1; stride < HADAMARD_VECTORS; stride *= 2)
        UNROLL for (int v = 0; v < HADAMARD_VECTORS; v++)
            if (!(v & stride)) {
                vec a = block[v], b = block[v + stride];
                block[v] = a + b;
                block[v + stride] = a - b;
            }
}

INLINE void hadamard_rotate(vec *values, int64_t count) {
    for (vec *block = values; block < values + count / LANES; block += HADAMARD_VECTORS) {
        flip_signs(block);
        hadamard(block);
        flip_signs(block);
    }
}
