/* Recurrent layers: a causal convolution, and the gated delta rule.
 *
 * A task takes a slice of one sequence's state. It copies that out of the pool, goes through the tokens in
 * order, and copies it back wherever a token has a slot. A prompt and a decode step run the same loop, and
 * states are stored in float32, so the bits cannot depend on where a chunk ends.
 */
#pragma once
#include "rowwise.h"

#define CONV_CHANNELS 256         /* Of one task. */
#define STATE_VECTORS 4           /* Enough independent sums to hide the latency of a multiply-add. */
#define STATE_COLUMNS (STATE_VECTORS * LANES)
#define L2_NORM_EPS 1e-6f

enum direction { FROM_POOL, TO_POOL };

/* Copies floats `offset` onwards of the state whose block table starts at `table_start`. */
static void copy_state(const struct states *states, int64_t table_start, int64_t offset, float *copy, int64_t count,
                       enum direction direction) {
    const int32_t *block = states->block_ids + table_start + states->first_page + offset / states->page_floats;
    for (int64_t start = offset % states->page_floats, run; count; start = 0, copy += run, count -= run) {
        float *page = states->pages + *block++ * states->page_stride + start;
        run = min(count, states->page_floats - start);
        __builtin_memcpy(direction == TO_POOL ? page : copy, direction == TO_POOL ? copy : page, 4 * run);
    }
}

/* A new sequence starts from zeros, and so does padding. */
static void load_state(const struct states *states, int64_t seq, int64_t offset, float *copy, int64_t count) {
    int64_t num_tokens = states->query_starts[seq + 1] - states->query_starts[seq];
    if (states->context_lens[seq] <= num_tokens) __builtin_memset(copy, 0, 4 * count);
    else copy_state(states, states->table_starts[seq], offset, copy, count, FROM_POOL);
}

INLINE void save_state(const struct states *states, int64_t token, int64_t offset, float *copy, int64_t count) {
    if (states->slots[token] >= 0) copy_state(states, states->slots[token], offset, copy, count, TO_POOL);
}

/* The state is the last taps - 1 inputs: [input][channel]. */
static void conv_task(const void *arguments, int64_t task, void *scratch) {
    const struct conv_job *job = arguments;
    const struct states *states = &job->states;
    int64_t channels = job->channels, taps = job->taps, tasks_per_seq = ceil_div(channels, CONV_CHANNELS);
    int64_t seq = task / tasks_per_seq, first = task % tasks_per_seq * CONV_CHANNELS;
    int64_t count = min(CONV_CHANNELS, channels - first);
    float *inputs[taps]; /* The oldest comes first. */
    for (int64_t tap = 1; tap < taps; tap++) {
        inputs[tap] = (float *)scratch + tap * CONV_CHANNELS;
        load_state(states, seq, (tap - 1) * channels + first, inputs[tap], count);
    }
    for (int64_t token = states->query_starts[seq]; token < states->query_starts[seq + 1]; token++) {
        for (int64_t tap = 1; tap < taps; tap++) inputs[tap - 1] = inputs[tap];
        inputs[taps - 1] = strided_at(&job->x, token, 0) + first;
        for (int64_t i = 0; i < count; i += LANES) {
            vec sum = job->bias ? load_n(job->bias + first + i, count - i, 0) : splat(0);
            for (int64_t tap = 0; tap < taps; tap++) {
                vec weight = load_n(job->weight + tap * channels + first + i, count - i, 0);
                sum = fmadd(weight, load_n(inputs[tap] + i, count - i, 0), sum);
            }
            store_n(job->out + token * channels + first + i, activate(sum, job->activation), count - i);
        }
        for (int64_t tap = 1; tap < taps; tap++) save_state(states, token, (tap - 1) * channels + first, inputs[tap], count);
    }
}

static int causal_conv(const void *arguments, int threads) {
    const struct conv_job *job = arguments;
    int64_t tasks = job->states.num_seqs * ceil_div(job->channels, CONV_CHANNELS);
    return pool_run(conv_task, job, tasks, 4 * job->taps * CONV_CHANNELS, threads);
}

INLINE int64_t qkv_width(const struct delta_job *job) {
    return 2 * job->key_heads * job->key_size + job->value_heads * job->value_size;
}

/* In place: queries and keys get length one, and the gates become each head's beta and decay. */
static void prepare_delta_row(const void *arguments, int64_t row) {
    const struct delta_job *job = arguments;
    int64_t size = job->key_size;
    for (int64_t head = 0; head < 2 * job->key_heads; head++) {
        float *x = job->qkv + row * qkv_width(job) + head * size;
        float squares = sum_of_squares(x, size, 0) + L2_NORM_EPS;
        float scale = 1 / __builtin_sqrtf(head < job->key_heads ? squares * size : squares);
        for (int64_t i = 0; i < size; i++) x[i] *= scale;
    }
    float *betas = job->gates + row * 2 * job->value_heads, *decays = betas + job->value_heads;
    for (int64_t head = 0; head < job->value_heads; head++) {
        float step = decays[head] + job->biases[head];
        float softplus = step > 20 ? step : __builtin_log1pf(__builtin_expf(step));
        betas[head] = sigmoid(splat(betas[head]))[0];
        decays[head] = vec_exp(splat(-job->rates[head] * softplus))[0];
    }
}

/* One token's update of some columns of a head's state, which is [key_size][columns]. */
INLINE void delta_step(const struct delta_job *job, int64_t token, int64_t head, int64_t first_column, int64_t columns,
                       float *state) {
    int64_t size = job->key_size, column = head * job->value_size + first_column;
    const float *row = job->qkv + token * qkv_width(job);
    const float *query = row + head / (job->value_heads / job->key_heads) * size;
    const float *key = query + job->key_heads * size;
    const float *value = row + 2 * job->key_heads * size + column;
    const float *gates = job->gates + token * 2 * job->value_heads + head;
    vec beta = splat(gates[0]), decay = splat(gates[job->value_heads]);
    vec recalled[STATE_VECTORS] = {0}, delta[STATE_VECTORS] = {0}, out[STATE_VECTORS] = {0};

#define EACH_VECTOR UNROLL for (int64_t v = 0, left = columns; v < STATE_VECTORS; v++, left -= LANES) if (left > 0)
    for (int64_t k = 0; k < size; k++)
        EACH_VECTOR recalled[v] = fmadd(splat(key[k]), load_n(state + k * columns + v * LANES, left, 0), recalled[v]);
    EACH_VECTOR delta[v] = beta * (load_n(value + v * LANES, left, 0) - decay * recalled[v]);
    for (int64_t k = 0; k < size; k++) {
        vec key_k = splat(key[k]), query_k = splat(query[k]);
        EACH_VECTOR {
            float *entries = state + k * columns + v * LANES;
            vec updated = fmadd(decay, load_n(entries, left, 0), key_k * delta[v]);
            store_n(entries, updated, left);
            out[v] = fmadd(query_k, updated, out[v]);
        }
    }
    EACH_VECTOR store_n(job->out + token * job->value_heads * job->value_size + column + v * LANES, out[v], left);
#undef EACH_VECTOR
}

/* A state's columns never mix, so a task takes as many as stay in the L1 cache. The pool holds them together. */
static void delta_task(const void *arguments, int64_t task, void *scratch) {
    const struct delta_job *job = arguments;
    const struct states *states = &job->states;
    int64_t tasks_per_head = ceil_div(job->value_size, STATE_COLUMNS);
    int64_t seq = task / tasks_per_head / job->value_heads, head = task / tasks_per_head % job->value_heads;
    int64_t first = task % tasks_per_head * STATE_COLUMNS, columns = min(STATE_COLUMNS, job->value_size - first);
    int64_t offset = job->state_offset + (head * job->value_size + first) * job->key_size;
    load_state(states, seq, offset, scratch, columns * job->key_size);
    for (int64_t token = states->query_starts[seq]; token < states->query_starts[seq + 1]; token++) {
        if (columns == STATE_COLUMNS) delta_step(job, token, head, first, STATE_COLUMNS, scratch);
        else delta_step(job, token, head, first, columns, scratch);
        save_state(states, token, offset, scratch, columns * job->key_size);
    }
}

static int gated_delta_rule(const void *arguments, int threads) {
    const struct delta_job *job = arguments;
    const struct states *states = &job->states;
    if (run_rowwise(prepare_delta_row, job, states->query_starts[states->num_seqs], threads)) return -1;
    int64_t tasks = states->num_seqs * job->value_heads * ceil_div(job->value_size, STATE_COLUMNS);
    return pool_run(delta_task, job, tasks, 4 * STATE_COLUMNS * job->key_size, threads);
}
