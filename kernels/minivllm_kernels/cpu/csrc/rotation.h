/* Multiplies by a Hadamard matrix, which spreads one large value over its whole block.
 * It only adds and subtracts, so doing it twice gives each value times ROTATED_BLOCK. */
#pragma once
#include "vector.h"

#define ROTATED_BLOCK 64 /* As in quantised.py. */

INLINE void rotate_block(vec block[ROTATED_BLOCK / LANES]) {
    static const int32_t counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    ivec lane = (ivec)load(counting);
    UNROLL for (int apart = 1; apart < LANES; apart *= 2)
        UNROLL for (int v = 0; v < ROTATED_BLOCK / LANES; v++) {
            vec signs = choose((lane & apart) != 0, splat(-1), splat(1));
            block[v] = multiply_add(block[v], signs, shuffle(block[v], lane ^ apart));
        }
    UNROLL for (int apart = 1; apart < ROTATED_BLOCK / LANES; apart *= 2)
        UNROLL for (int v = 0; v < ROTATED_BLOCK / LANES; v++)
            if (!(v & apart)) {
                vec first = block[v], second = block[v + apart];
                block[v] = first + second, block[v + apart] = first - second;
            }
}

INLINE void rotate_blocks(vec *values, int64_t count) {
    for (int64_t k = 0; k < count; k += ROTATED_BLOCK) rotate_block(values + k / LANES);
}
