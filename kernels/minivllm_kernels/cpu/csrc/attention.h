/* Paged attention. A row is one query head of one token. A task is one KV head by a query block, which is
 * some neighbouring tokens of a sequence.
 *
 * The context is cut into partitions, as in vLLM's PagedAttention V2. For each, a tile of rows goes through
 *   1. Q K^T, in place (attention_paged.h) or on a packed copy (attention_packed.h);
 *   2. a softmax (attention_softmax.h);
 *   3. P V, as in step 1;
 *   4. a merge with the partitions before it.
 * A decode step with few sequences gives each partition a task of its own, and merges them afterwards.
 *
 * Partitions end at fixed positions, and every sum and merge goes from first to last. So no rounding
 * depends on where blocks, chunks or tasks end, nor on whether the keys were packed.
 */
#pragma once
#include "attention_packed.h"
#include "attention_softmax.h"

#define MAX_QUERY_BLOCK 64
#define MIN_QUERY_BLOCK 8
#define MIN_ROWS_TO_PACK (4 * ATTENTION_ROWS)

struct attention_task {
    int64_t seq, head, first_token, num_tokens;
    int64_t first_partition, end_partition;
    /* The tasks that split one context are neighbours, and so are their partials. */
    int64_t split, num_splits, first_partial;
    int64_t num_done; /* Counted atomically, in the first of them. */
};

struct attention_plan {
    const struct attention_job *job;
    const struct microkernel *microkernel;
    int64_t group, query_block, may_split;
    struct attention_task *tasks;
    float *partials; /* Of the split tasks. */
};

/* A task's scratch memory. */
struct workspace {
    float *queries, *scores, *tile_partials, *partials;
    int64_t query_stride, num_floats;
    struct packed_partition packed;
};

/* With no memory, this only counts the floats. */
static struct workspace lay_out(const struct attention_plan *plan, float *memory) {
    const struct kv_cache *cache = &plan->job->cache;
    int64_t size = cache->head_size, rows = plan->query_block * plan->group;
    struct workspace work = {
        .query_stride = padded_stride(size),
        .packed = {plan->microkernel, cache_dtype(cache) == BFLOAT16_PAIRS, size},
    };
    struct { float **start; int64_t floats; } parts[] = {
        {&work.queries, (rows + MAX_TILE_ROWS) * work.query_stride},
        {&work.scores, MAX_TILE_ROWS * SCORE_STRIDE},
        {&work.tile_partials, MAX_TILE_ROWS * partial_floats(size)},
        {&work.partials, rows * partial_floats(size)},
        {&work.packed.keys, PARTITION_SIZE * size},
        {&work.packed.values, PARTITION_SIZE * round_up(size, PANEL)},
    };
    for (size_t i = 0; i < sizeof parts / sizeof *parts; work.num_floats += parts[i++].floats)
        if (memory) *parts[i].start = memory + work.num_floats;
    return work;
}

/* A token sees the positions from window_start up to this. */
INLINE int64_t visible_end(const struct attention_job *job, int64_t seq, int64_t token) {
    return job->context_lens[seq] - (job->causal ? job->query_starts[seq + 1] - 1 - token : 0);
}

INLINE int64_t window_start(const struct attention_job *job, int64_t seq, int64_t token) {
    return max(0, visible_end(job, seq, token) - job->window);
}

/* Where a row lies in the job's queries and output. */
INLINE int64_t row_offset(const struct attention_plan *plan, const struct attention_task *task, int64_t row) {
    const struct kv_cache *cache = &plan->job->cache;
    int64_t token = task->first_token + row / plan->group;
    return (token * cache->query_heads + task->head * plan->group + row % plan->group) * cache->head_size;
}

static void attend_partition(const struct attention_plan *plan, const struct attention_task *task,
                             const struct workspace *work, int64_t partition) {
    const struct attention_job *job = plan->job;
    int64_t seq = task->seq, size = job->cache.head_size, num_rows = task->num_tokens * plan->group;
    int64_t last_token = task->first_token + task->num_tokens - 1;
    int64_t start = max(partition * PARTITION_SIZE, window_start(job, seq, task->first_token));
    int64_t end = min((partition + 1) * PARTITION_SIZE, visible_end(job, seq, last_token));
    int64_t origin = start - start % PANEL;
    struct context context = {
        &job->cache, job->block_ids + job->table_starts[seq], task->head, job->context_lens[seq],
        .origin = origin, .first = start - origin, .length = end - origin,
    };
    /* A matrix unit rounds differently from the vector instructions, so it takes every batch or none. */
    int packs = plan->microkernel != &float_microkernel || num_rows >= MIN_ROWS_TO_PACK || job->cache.is_latent;
    if (packs) pack_partition(&context, &work->packed);

    int64_t tile_rows = packs ? plan->microkernel->max_rows : ATTENTION_ROWS;
    for (int64_t row = 0; row < num_rows; row += tile_rows) {
        int64_t rows = min(tile_rows, num_rows - row);
        last_token = task->first_token + (row + rows - 1) / plan->group;
        context.length = min(end, visible_end(job, seq, last_token)) - origin;
        if (context.length <= context.first) continue;

        const float *queries = work->queries + row * work->query_stride;
        if (packs) packed_scores(&work->packed, context.length, rows, queries, work->query_stride, work->scores);
        else paged_scores(&context, rows, queries, work->query_stride, work->scores);

        for (int64_t r = 0; r < rows; r++) {
            int64_t token = task->first_token + (row + r) / plan->group;
            softmax(&context, max(start, window_start(job, seq, token)) - origin,
                    min(end, visible_end(job, seq, token)) - origin, job->scale,
                    work->scores + r * SCORE_STRIDE, partial_at(work->tile_partials, r, size));
        }

        float *out = partial_at(work->tile_partials, 0, size)->out;
        if (packs) packed_values(&work->packed, context.length, rows, work->scores, out, partial_floats(size));
        else paged_values(&context, rows, work->scores, out, partial_floats(size));

        for (int64_t r = 0; r < rows; r++) {
            struct partial *so_far = partial_at(work->partials, row + r, size);
            merge(so_far, partial_at(work->tile_partials, r, size), size, job->scale);
        }
    }
}

static void run_attention_task(const void *arguments, int64_t index, void *scratch) {
    const struct attention_plan *plan = arguments;
    const struct attention_job *job = plan->job;
    struct attention_task *task = &plan->tasks[index];
    int64_t size = job->cache.head_size, num_rows = task->num_tokens * plan->group;
    struct workspace work = lay_out(plan, scratch);
    if (task->num_splits > 1) work.partials = (float *)partial_at(plan->partials, task->first_partial, size);
    for (int64_t row = 0; row < num_rows; row++) {
        const float *query = job->queries + row_offset(plan, task, row);
        float *copy = work.queries + row * work.query_stride;
        if (work.packed.paired) round_to_pairs(query, copy, size);
        else __builtin_memcpy(copy, query, 4 * size);
        partial_at(work.partials, row, size)->sum = 0;
    }

    if (plan->microkernel->enter) plan->microkernel->enter();
    for (int64_t partition = task->first_partition; partition < task->end_partition; partition++)
        attend_partition(plan, task, &work, partition);
    if (plan->microkernel->leave) plan->microkernel->leave();

    if (task->num_splits > 1) { /* The last task to end merges them all. */
        struct attention_task *first = task - task->split;
        if (__atomic_add_fetch(&first->num_done, 1, __ATOMIC_ACQ_REL) < task->num_splits) return;
        work.partials = (float *)partial_at(plan->partials, first->first_partial, size);
    }
    for (int64_t row = 0; row < num_rows; row++) {
        struct partial *whole = partial_at(work.partials, row, size);
        for (int64_t split = 1; split < task->num_splits; split++)
            merge(whole, partial_at(work.partials, split * num_rows + row, size), size, job->scale);
        if (job->sinks) add_sink(whole, job->sinks[task->head * plan->group + row % plan->group], job->scale);
        finish(whole, size, job->out + row_offset(plan, task, row));
    }
}

struct task_count {
    int64_t tasks, partials;
};

static void add_query_block(const struct attention_plan *plan, struct attention_task task, struct task_count *count) {
    const struct attention_job *job = plan->job;
    int64_t last_token = task.first_token + task.num_tokens - 1;
    int64_t seq_tokens = job->query_starts[task.seq + 1] - job->query_starts[task.seq];
    int64_t first = window_start(job, task.seq, task.first_token) / PARTITION_SIZE;
    int64_t end = ceil_div(visible_end(job, task.seq, last_token), PARTITION_SIZE);
    task.num_splits = plan->may_split && seq_tokens <= MIN_QUERY_BLOCK ? max(1, end - first) : 1;
    for (; task.split < task.num_splits; task.split++, count->tasks++) {
        task.first_partition = first + task.split;
        task.end_partition = task.num_splits > 1 ? task.first_partition + 1 : end;
        task.first_partial = count->partials;
        if (task.num_splits > 1) count->partials += task.num_tokens * plan->group;
        if (plan->tasks) plan->tasks[count->tasks] = task;
    }
}

/* Fills the plan's tasks, if it has room for them. A prompt's last blocks see most, and so go first. */
static struct task_count list_tasks(const struct attention_plan *plan) {
    const struct attention_job *job = plan->job;
    struct task_count count = {0, 0};
    for (int64_t head = 0; head < job->cache.kv_heads; head++)
        for (int64_t seq = 0; seq < job->num_seqs; seq++)
            for (int64_t end = job->query_starts[seq + 1], tokens; end > job->query_starts[seq]; end -= tokens) {
                tokens = min(plan->query_block, end - job->query_starts[seq]);
                add_query_block(plan, (struct attention_task){seq, head, end - tokens, tokens}, &count);
            }
    return count;
}

/* `for_pairs` multiplies bfloat16 pairs: float_microkernel, or a matrix unit's. */
static int attention_with(const struct attention_job *job, const struct microkernel *for_pairs, int threads) {
    const struct kv_cache *cache = &job->cache;
    /* These tasks differ in size, so it takes more of them to keep the threads level. */
    int64_t enough_tasks = 4 * TASKS_PER_THREAD * threads;
    struct attention_plan plan = {
        job, cache_dtype(cache) == BFLOAT16_PAIRS ? for_pairs : &float_microkernel,
        .group = cache->query_heads / cache->kv_heads, .query_block = MAX_QUERY_BLOCK,
        .may_split = threads > 1 && job->num_seqs * cache->kv_heads < enough_tasks,
    };
    int64_t num_tokens = job->query_starts[job->num_seqs];
    while (plan.query_block > MIN_QUERY_BLOCK && num_tokens * cache->kv_heads < enough_tasks * plan.query_block)
        plan.query_block /= 2;

    struct task_count count = list_tasks(&plan);
    int64_t num_floats = count.partials * partial_floats(cache->head_size);
    plan.partials = caller_scratch(4 * num_floats + count.tasks * sizeof *plan.tasks);
    if (!plan.partials) return -1;
    plan.tasks = (struct attention_task *)(plan.partials + num_floats);
    list_tasks(&plan);
    return pool_run(run_attention_task, &plan, count.tasks, 4 * lay_out(&plan, NULL).num_floats, threads);
}
