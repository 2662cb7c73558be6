/* `rotate` of quantised.py: signs, a Hadamard matrix in butterflies, and the signs again. */
#pragma once
#include "vector.h"

#define ROTATED_BLOCK 64
#define BLOCK_VECTORS (ROTATED_BLOCK / LANES)

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(numbers);
}

INLINE void flip_signs(vec block[BLOCK_VECTORS]) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
        uvec place = (uvec)(lane_numbers() + v * LANES), shared = place & place >> 3;
        block[v] = (vec)((uvec)block[v] ^ (shared ^ shared >> 1 ^ shared >> 2) << 31);
    }
}

INLINE void hadamard(vec block[BLOCK_VECTORS]) {
    UNROLL for (int apart = 1; apart < LANES; apart *= 2)
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            vec signs = choose((lane_numbers() & apart) != 0, splat(-1), splat(1));
            block[v] = multiply_add(block[v], signs, shuffle(block[v], lane_numbers() ^ apart));
        }
    UNROLL for (int apart = 1; apart < BLOCK_VECTORS; apart *= 2)
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
            if (!(v & apart)) {
                vec first = block[v], second = block[v + apart];
                block[v] = first + second, block[v + apart] = first - second;
            }
}

INLINE void rotate_blocks(vec *values, int64_t count) {
    for (vec *block = values; block < values + count / LANES; block += BLOCK_VECTORS)
        flip_signs(block), hadamard(block), flip_signs(block);
}
