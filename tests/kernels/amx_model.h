/* csrc/amx.h in plain C, after the pseudocode of Intel's Software Developer's Manual. Whatever would
 * fault on the processor aborts here.
 *
 * AMX_MODEL_FAULT=permission refuses the request, and =product spoils the products of worker threads.
 */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REQUIRE(condition) if (!(condition)) fprintf(stderr, "AMX would fault: %s\n", #condition), abort()

struct model_tile {
    int rows, row_bytes; /* 0 until configured. */
    union { float f32[16][16]; uint32_t u32[16][16]; uint16_t u16[16][32]; uint8_t u8[16][64]; };
};

static int model_permitted;
static _Thread_local struct model_tile model_tiles[8];

static int model_has_fault(const char *name) {
    return getenv("AMX_MODEL_FAULT") && !strcmp(getenv("AMX_MODEL_FAULT"), name);
}

static long amx_request_permission(void) { return (model_permitted = !model_has_fault("permission")) ? 0 : -1; }

static void amx_release(void) { memset(model_tiles, 0, sizeof model_tiles); }

/* Palette 1 has eight tiles of up to 16 rows by 64 bytes. Every other byte must be zero. */
static void amx_configure(const void *config) {
    const uint8_t *bytes = config;
    REQUIRE(bytes[0] == 1);
    for (int i = 1; i < 16; i++) REQUIRE(bytes[i] == 0);
    amx_release();
    for (int t = 0; t < 16; t++) {
        int row_bytes = bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8, rows = bytes[48 + t];
        REQUIRE(row_bytes <= (t < 8 ? 64 : 0) && rows <= (t < 8 ? 16 : 0) && !rows == !row_bytes);
        if (t < 8) model_tiles[t].rows = rows, model_tiles[t].row_bytes = row_bytes;
    }
}

static struct model_tile *model_tile(int t) {
    REQUIRE(model_permitted && t >= 0 && t < 8 && model_tiles[t].rows && model_tiles[t].row_bytes % 4 == 0);
    return &model_tiles[t];
}

static void amx_zero(int t) { memset(model_tile(t)->u8, 0, 1024); }

static void amx_load(int t, const void *from, int64_t stride) {
    struct model_tile *tile = model_tile(t);
    amx_zero(t);
    for (int r = 0; r < tile->rows; r++) memcpy(tile->u8[r], (const char *)from + r * stride, tile->row_bytes);
}

static void amx_store(int t, void *to, int64_t stride) {
    struct model_tile *tile = model_tile(t);
    for (int r = 0; r < tile->rows; r++) memcpy((char *)to + r * stride, tile->u8[r], tile->row_bytes);
}

#define MODEL_OPERANDS                                                                      \
    struct model_tile *c = model_tile(tc), *a = model_tile(ta), *b = model_tile(tb);        \
    REQUIRE(tc != ta && tc != tb && ta != tb);                                              \
    REQUIRE(c->rows == a->rows && c->row_bytes == b->row_bytes && a->row_bytes == 4 * b->rows)

/* The loops of the two products touch only the tiles, and would be slow under a sanitizer. */
#define MODEL_LOOPS static __attribute__((no_sanitize("address", "undefined"), optimize("O3"), noinline))
#define FLUSHED(x) ({ float value = (x); fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; })
#define WIDENED(bf16) FLUSHED(((union { uint32_t bits; float value; }){(uint32_t)(bf16) << 16}).value)

/* Even and odd products are summed apart. Denormals count as zero, going in and coming out.
 * A product of two bfloat16 is exact in double, so only the sum rounds, as in a fused multiply-add. */
MODEL_LOOPS void amx_dot_bf16(int tc, int ta, int tb) {
    MODEL_OPERANDS;
    float weights[16][32];
    for (int k = 0; k < 16; k++)
        for (int i = 0; i < 32; i++) weights[k][i] = WIDENED(b->u16[k][i]);
    for (int m = 0; m < c->rows; m++) {
        float sums[32] = {0};
        for (int k = 0; k < b->rows; k++) {
            double inputs[2] = {WIDENED(a->u16[m][2 * k]), WIDENED(a->u16[m][2 * k + 1])};
            for (int i = 0; i < 32; i++) sums[i] = FLUSHED(sums[i] + inputs[i % 2] * weights[k][i]);
        }
        for (int n = 0; n < c->row_bytes / 4; n++)
            c->f32[m][n] = FLUSHED(FLUSHED(c->f32[m][n]) + FLUSHED(sums[2 * n] + sums[2 * n + 1]));
    }
    if (model_has_fault("product") && syscall(SYS_gettid) != getpid()) c->f32[15][15] += 1;
}

MODEL_LOOPS void amx_dot_int8(int tc, int ta, int tb) {
    MODEL_OPERANDS;
    for (int m = 0; m < c->rows; m++)
        for (int k = 0; k < b->rows; k++)
            for (int n = 0; n < c->row_bytes / 4; n++)
                for (int i = 0; i < 4; i++) c->u32[m][n] += (int8_t)a->u8[m][4 * k + i] * b->u8[k][4 * n + i];
}
