/* The layout of ggml's block types, which ggml.py defines, and how one group of weights is unpacked.
 *
 * A panel is a run of blocks. Each field of a block holds all PANEL outputs side by side:
 *   scales        float16, or for MXFP4 bfloat16;
 *   offsets       float16, if the type has them;
 *   sub-scales    int8 for each group, in a K-quant;
 *   sub-offsets   likewise, if it has offsets;
 *   codes         steps of 32-bit words for each group.
 *
 * Unpacked, word i of a group holds the codes of its inputs 4i to 4i + 3, a byte each. 8-bit codes
 * are stored so. Of narrower ones, words 2j and 2j + 1 share the nibbles of step j. A last step has
 * any bits above those four, with word 0's lowest in each byte.
 */
#pragma once
#include "qweight.h"

struct block_type {
    int size, group_size, bits, zero, has_offset;
};

INLINE struct block_type block_type(int64_t dtype) {
    switch (dtype) {
    case Q8_0: return (struct block_type){32, 32, 8, 128, 0};
    case Q4_0: return (struct block_type){32, 32, 4, 8, 0};
    case Q4_1: return (struct block_type){32, 32, 4, 0, 1};
    case Q5_0: return (struct block_type){32, 32, 5, 16, 0};
    case Q5_1: return (struct block_type){32, 32, 5, 0, 1};
    case Q4_K: return (struct block_type){256, 32, 4, 0, 1};
    case Q5_K: return (struct block_type){256, 32, 5, 0, 1};
    case Q6_K: return (struct block_type){256, 16, 6, 32, 0};
    default: return (struct block_type){32, 32, 4, 12, 0}; /* MXFP4, whose codes index fp4_codes. */
    }
}

static const uint8_t fp4_codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

#define TYPE_CASE(type, ...) case type: { enum { DTYPE = type }; __VA_ARGS__; break; }
#define WITH_BLOCK_TYPE(value, ...)                                                             \
    switch (value) {                                                                            \
        TYPE_CASE(Q8_0, __VA_ARGS__) TYPE_CASE(Q4_0, __VA_ARGS__) TYPE_CASE(Q4_1, __VA_ARGS__)  \
        TYPE_CASE(Q5_0, __VA_ARGS__) TYPE_CASE(Q5_1, __VA_ARGS__) TYPE_CASE(Q4_K, __VA_ARGS__)  \
        TYPE_CASE(Q5_K, __VA_ARGS__) TYPE_CASE(Q6_K, __VA_ARGS__) TYPE_CASE(MXFP4, __VA_ARGS__) \
    }

INLINE int has_blocks(const struct matrix *matrix) { return matrix->dtype >= Q8_0; }
INLINE int group_words(struct block_type type) { return type.group_size / 4; }
INLINE int groups_in_block(struct block_type type) { return type.size / type.group_size; }

INLINE int64_t header_bytes(struct block_type type) {
    int sub_scales = groups_in_block(type) > 1 ? groups_in_block(type) : 0;
    return PANEL * (2 + sub_scales) * (1 + type.has_offset);
}

INLINE int64_t group_bytes(struct block_type type) { return PANEL * type.group_size * type.bits / 8; }
INLINE int64_t block_bytes(struct block_type type) { return header_bytes(type) + groups_in_block(type) * group_bytes(type); }

INLINE int64_t block_panel_bytes(const struct matrix *matrix) {
    struct block_type type = block_type(matrix->dtype);
    return matrix->inputs / type.size * block_bytes(type);
}

/* For one half of a panel, a group's scale, or with `is_offset` its offset. */
INLINE vec group_factor(int dtype, const char *block, int group, int half, int is_offset) {
    struct block_type type = block_type(dtype);
    vec factor = load_as(block + 2 * (is_offset * PANEL + half * LANES), dtype == MXFP4 ? BFLOAT16 : FLOAT16);
    if (groups_in_block(type) == 1) return factor;
    const char *subs = block + 2 * PANEL * (1 + type.has_offset);
    return factor * load_as(subs + (is_offset * groups_in_block(type) + group) * PANEL + half * LANES, INT8);
}

/* For one half of a panel, a word of a group's codes. */
INLINE uvec group_word(int dtype, const char *block, int group, int half, int word) {
    struct block_type type = block_type(dtype);
    const char *steps = block + header_bytes(type) + group * group_bytes(type) + half * sizeof(vec);
    if (type.bits == 8) return (uvec)load(steps + word * QSTEP_BYTES);
    uvec low = ((uvec)load(steps + word / 2 * QSTEP_BYTES) >> (word % 2 * 4)) & 0x0f0f0f0f;
    if (type.bits == 4) return dtype == MXFP4 ? look_up_bytes(fp4_codes, low) : low;
    uvec high = (uvec)load(steps + group_words(type) / 2 * QSTEP_BYTES);
    int shift = 4 - word * (type.bits - 4);
    return low | ((shift < 0 ? high >> -shift : high << shift) & (type.bits == 5 ? 0x10101010 : 0x30303030));
}

INLINE void dequantize_blocks(int dtype, int64_t inputs, const char *block, vec *to) {
    struct block_type type = block_type(dtype);
    for (int64_t k = 0; k < inputs; block += block_bytes(type))
        for (int group = 0; group < groups_in_block(type); group++, k += type.group_size)
            for (int half = 0; half < 2; half++) {
                vec scale = group_factor(dtype, block, group, half, 0);
                vec offset = type.has_offset ? group_factor(dtype, block, group, half, 1) : splat(0);
                NO_UNROLL for (int word = 0; word < group_words(type); word++) {
                    uvec codes = group_word(dtype, block, group, half, word);
                    UNROLL for (int i = 0; i < 4; i++)
                        to[2 * (k + 4 * word + i) + half] = dequantize(INT8, codes, i, scale, splat(type.zero)) + offset;
                }
            }
}
