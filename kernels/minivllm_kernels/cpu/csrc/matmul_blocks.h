/* Weights in the layout of ggml.h, times inputs that are quantised to int8 with a scale for each group.
 *
 * A group's products are summed exactly, as integers, and then scaled:
 *   sum += dot(codes - centre, inputs) * scale * input scale + offset * sum of the inputs.
 * The dot product starts from -centre times the inputs' sum, so the codes can stay unsigned.
 *
 * One row waits for memory, so it unpacks the weights in registers. For more, a task unpacks its
 * panel once. Both do the same sums. Loop order in a tile: groups > words > rows.
 */
#pragma once
#include "ggml.h"
#include "matmul_int8.h"

/* x86 without VNNI has a short dot product: it adds two products to each 16-bit half of a lane.
 * Codes of under 8 bits stay there for a whole group. Their sums may wrap on the way, but once centred
 * they end in range: 16 products of 16 by 127, or in Q6_K 8 of 32 by 127. With 8-bit codes even two
 * products could saturate, so the inputs' scale then also keeps the sum of each pair within 128. */
#ifndef HAS_SHORT_DOT
#define HAS_SHORT_DOT 0
INLINE ivec dot_short(ivec acc, uvec codes, ivec inputs) { return dot_int8(INT4, acc, codes, inputs); }
INLINE ivec add_halves(ivec acc) { return acc; }
#endif

/* Keeps gcc from reordering integer sums, and then spilling them. */
INLINE ivec in_order(ivec sums) {
#if HAS_SHORT_DOT
    __asm__("" : "+v"(sums));
#endif
    return sums;
}

/* A row of quantised inputs is a run of these. */
struct input_group {
    float scale, sum;
    int32_t start, words[];
};

/* An unpacked panel is a run of these. */
struct weight_group {
    vec scales[2], offsets[2];
    uvec words[][2];
};

INLINE int input_floats(struct block_type type) { return sizeof(struct input_group) / 4 + group_words(type); }
INLINE int weight_steps(struct block_type type) { return 2 + group_words(type); }
INLINE int centre(struct block_type type) { return type.zero ? type.zero : 1 << (type.bits - 1); }

INLINE int64_t row_floats(const struct matrix *matrix) {
    return matrix->inputs / matrix->group_size * input_floats(block_type(matrix->dtype));
}

INLINE void quantize_groups(int group_size, const struct matrix *matrix, const float *from, float *to) {
    struct block_type type = block_type(matrix->dtype);
    int32_t factor = (type.bits == 8 && !HAS_SHORT_DOT ? DOT_OFFSET(INT8) : 0) - centre(type);
    for (const float *end = from + matrix->inputs; from < end; from += group_size, to += input_floats(type)) {
        struct input_group *group = (struct input_group *)to;
        vec amax = splat(1e-30f), sums = splat(0);
        UNROLL for (int i = 0; i < group_size; i += LANES) {
            vec values = load(from + i);
            amax = vec_max(vec_abs(values), amax);
            if (HAS_SHORT_DOT && type.bits == 8) amax = vec_max(vec_abs(values + shuffle(values, lane_ids() ^ 1)), amax);
        }
        UNROLL for (int stride = 1; stride < LANES; stride *= 2)
            amax = vec_max(shuffle(amax, lane_ids() ^ stride), amax);
        vec inverse = 127 / amax;
        UNROLL for (int i = 0; i < group_size; i += LANES) {
            vec rounded = load(from + i) * inverse + ROUND_MAGIC;
            bvec bytes = low_bytes((uvec)rounded);
            __builtin_memcpy((char *)group->words + i, &bytes, LANES);
            sums += rounded - ROUND_MAGIC;
        }
        /* Lane 0 gets the sum of the first two bytes of every word, and lane 2 that of the last two. */
        UNROLL for (int stride = 1; stride < LANES; stride *= 2)
            if (stride != 2) sums += shuffle(sums, lane_ids() ^ stride);
        float sum = sums[0] + sums[2];
        group->scale = amax[0] * (1.0f / 127) + 0 * sum; /* The sum carries any NaN into the outputs. */
        group->sum = sum * group->scale;
        /* ROUND_MAGIC turns the sums into integers. A cast of NaN would be undefined. */
        uvec starts = ((uvec)(sums + ROUND_MAGIC) - (uvec)splat(ROUND_MAGIC)) * (uint32_t)factor;
        group->start = HAS_SHORT_DOT && type.bits < 8 ? (starts[0] & 0xffff) | starts[2] << 16 : starts[0] + starts[2];
    }
}

static void quantize_row_in_groups(const struct matrix *matrix, const float *from, float *to) {
    vec permuted[matrix->perm ? matrix->inputs / LANES : 1];
    if (matrix->perm) {
        for (int64_t k = 0; k < matrix->inputs; k += LANES) permuted[k / LANES] = load_inputs(matrix, from, k, LANES);
        from = (const float *)permuted;
    }
    if (matrix->group_size == 16) quantize_groups(16, matrix, from, to);
    else quantize_groups(32, matrix, from, to);
}

INLINE ivec dot_word(struct block_type type, ivec dots, uvec codes, int32_t inputs) {
    ivec all = (ivec){0} + inputs;
    if (type.bits < 8) return in_order(dot_short(dots, codes, all));
    return HAS_SHORT_DOT ? in_order(dots + add_halves(dot_short((ivec){0}, codes, all))) : dot_int8(INT8, dots, codes, all);
}

INLINE vec add_group(struct block_type type, vec acc, ivec dots, vec scale, vec offset, const struct input_group *x) {
    acc = fmadd(__builtin_convertvector(type.bits == 8 ? dots : add_halves(dots), vec), scale * x->scale, acc);
    return type.has_offset ? fmadd(offset, splat(x->sum), acc) : acc;
}

/* The offset that goes with centred codes. */
INLINE vec centred_offset(int dtype, const char *block, int group, int half, vec scale) {
    struct block_type type = block_type(dtype);
    return type.has_offset ? fmadd(scale, splat(centre(type)), group_factor(dtype, block, group, half, 1)) : splat(0);
}

/* With 16 lanes, one group of a panel is most of matvec.h's distance. */
#define BLOCK_PREFETCH_BYTES (MATVEC_PREFETCH_BYTES * (LANES == 16 ? 3 : 1))

/* As in matvec.h, a task takes several panels side by side. Here it may be for any of a few rows. */
INLINE void block_matvec_panels(int dtype, const struct matvec_plan *plan, int64_t row, int64_t first_panel) {
    const struct matmul_job *job = plan->job;
    struct block_type type = block_type(dtype);
    int64_t panels = num_panels(&job->matrix), panel_bytes = block_panel_bytes(&job->matrix), expert = 0;
    while (job->expert_starts && job->expert_starts[expert + 1] <= row) expert++;
    const char *first = job->matrix.weight + (expert * panels + first_panel) * panel_bytes;
    const float *inputs = plan->x + row * row_floats(&job->matrix);
    int64_t count = ceil_div(panels - first_panel, plan->num_tasks);
    vec acc[MATVEC_PANELS][2] = {0};
    for (const char *end = first + panel_bytes; first < end; first += block_bytes(type))
        NO_UNROLL for (int group = 0; group < groups_in_block(type); group++, inputs += input_floats(type))
            NO_UNROLL for (int p = 0; p < count; p++) {
                const struct input_group *x = (const struct input_group *)inputs;
                const char *block = first + p * plan->num_tasks * panel_bytes;
                int64_t share = block_bytes(type) / groups_in_block(type);
                UNROLL for (int line = 0; line < share; line += 64)
                    __builtin_prefetch(block + group * share + BLOCK_PREFETCH_BYTES + line, 0, 2);
                UNROLL for (int half = 0; half < 2; half++) {
                    ivec dots = (ivec){0} + x->start;
                    UNROLL for (int word = 0; word < group_words(type); word++)
                        dots = dot_word(type, dots, group_word(dtype, block, group, half, word), x->words[word]);
                    vec scale = group_factor(dtype, block, group, half, 0);
                    vec offset = centred_offset(dtype, block, group, half, scale);
                    acc[p][half] = add_group(type, acc[p][half], dots, scale, offset, x);
                }
            }
    for (int p = 0; p < count; p++) epilogue(job, row, expert, first_panel + p * plan->num_tasks, acc[p][0], acc[p][1]);
}

static void block_matvec_task(const void *arguments, int64_t task, void *scratch) {
    const struct matvec_plan *plan = arguments;
    WITH_BLOCK_TYPE(plan->job->matrix.dtype,
        block_matvec_panels(DTYPE, plan, task / plan->num_tasks, task % plan->num_tasks))
}

static int block_matvec(const struct matmul_job *job, int threads) {
    const struct matrix *matrix = &job->matrix;
    int64_t rows = job->expert_starts ? job->expert_starts[matrix->num_experts] : job->rows;
    float *x = caller_scratch(4 * job->rows * row_floats(matrix));
    if (!x) return -1;
    for (int64_t row = 0; row < rows; row++)
        quantize_row_in_groups(matrix, job->x + row * matrix->inputs, x + row * row_floats(matrix));
    int64_t panels = num_panels(matrix);
    struct matvec_plan plan = {job, x, max(ceil_div(panels, MATVEC_PANELS), min(panels, threads))};
    return pool_run(block_matvec_task, &plan, rows * plan.num_tasks, 0, threads);
}

INLINE void unpack_blocks(int dtype, int64_t inputs, const char *block, vec *to) {
    struct block_type type = block_type(dtype);
    for (int64_t k = 0; k < inputs; k += type.size, block += block_bytes(type))
        NO_UNROLL for (int group = 0; group < groups_in_block(type); group++, to += 2 * weight_steps(type))
            UNROLL for (int half = 0; half < 2; half++) {
                struct weight_group *weights = (struct weight_group *)to;
                vec scale = weights->scales[half] = group_factor(dtype, block, group, half, 0);
                if (type.has_offset) weights->offsets[half] = centred_offset(dtype, block, group, half, scale);
                UNROLL for (int word = 0; word < group_words(type); word++)
                    weights->words[word][half] = group_word(dtype, block, group, half, word);
            }
}

static void unpack_panel(const struct matrix *matrix, const char *from, vec *to) {
    WITH_BLOCK_TYPE(matrix->dtype, unpack_blocks(DTYPE, matrix->inputs, from, to))
}

INLINE void unpacked_tile(int rows, int dtype, struct tile tile) {
    struct block_type type = block_type(dtype);
    vec acc[INT8_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
    for (int64_t step = 0; step < tile.num_steps; step += weight_steps(type), tile.x += input_floats(type)) {
        const struct weight_group *weights = (const struct weight_group *)(tile.panel + step * QSTEP_BYTES);
        const struct input_group *x[INT8_ROWS];
        ivec dots[INT8_ROWS][2];
        prefetch_steps(&tile, weight_steps(type));
        UNROLL for (int r = 0; r < rows; r++) {
            x[r] = (const struct input_group *)(tile.x + r * tile.x_stride);
            dots[r][0] = dots[r][1] = (ivec){0} + x[r]->start;
        }
        UNROLL for (int word = 0; word < group_words(type); word++)
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int half = 0; half < 2; half++)
                    dots[r][half] = dot_word(type, dots[r][half], weights->words[word][half], x[r]->words[word]);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int half = 0; half < 2; half++)
                acc[r][half] = add_group(type, acc[r][half], dots[r][half], weights->scales[half], weights->offsets[half], x[r]);
    }
    store_tile(rows, &tile, acc);
}

/* Once unpacked, the types are of only four kinds. */
static void run_unpacked_tile(int64_t rows, const struct tile *tile) {
    WITH_ROWS(rows, INT8_ROWS,
        if (tile->dtype == Q8_0) unpacked_tile(ROWS, Q8_0, *tile);
        else if (tile->dtype == Q6_K) unpacked_tile(ROWS, Q6_K, *tile);
        else if (block_type(tile->dtype).has_offset) unpacked_tile(ROWS, Q4_1, *tile);
        else unpacked_tile(ROWS, Q4_0, *tile))
}

static int block_matmul(const void *arguments, int threads) {
    static const struct microkernel microkernel = {run_unpacked_tile, INT8_ROWS};
    const struct matmul_job *job = arguments;
    const struct matrix *matrix = &job->matrix;
    /* With so few rows, most experts have one or none. */
    if (job->rows <= max(1, matrix->num_experts / 4)) return block_matvec(job, threads);
    return run_matmul((struct matmul_plan){
        .job = job, .microkernel = &microkernel, .dtype = matrix->dtype, .panel_bytes = block_panel_bytes(matrix),
        .num_steps = matrix->inputs / matrix->group_size * weight_steps(block_type(matrix->dtype)),
        .prepare_row = quantize_row_in_groups, .x_stride = row_floats(matrix), .prepare_panel = unpack_panel,
    }, threads);
}

#define INT8_KERNELS [INT8_MATMUL] = int8_matmul, [BLOCK_MATMUL] = block_matmul, [PROBE_INT8_OPS] = probe_int8_ops
