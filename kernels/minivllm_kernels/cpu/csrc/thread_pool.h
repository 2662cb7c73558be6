/* The one thread pool of the process. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MAX_THREADS 256
#define TASKS_PER_THREAD 4 /* With this many, a slow thread holds the others up only briefly. */

/* For work that is the same in every row. Fewer than 4 rows are not worth another thread. */
static inline int64_t rows_per_task(int64_t rows, int threads) {
    int64_t share = rows / (TASKS_PER_THREAD * threads);
    return share < 4 ? 4 : (share > 16 ? 16 : share);
}

/* `scratch` is aligned to 64 bytes, and is private to the thread that runs the task. */
typedef void task_fn(const void *job, int64_t task, void *scratch);

/* Runs tasks 0 to count - 1 and returns 0, or -1 if threads or memory could not be allocated.
 * A thread mostly takes neighbouring tasks in order, so a task may prefetch for the next. */
int pool_run(task_fn *run, const void *job, int64_t count, size_t scratch_bytes, int threads);

/* The `count` of the latest pool_run. It shows how many threads a kernel can keep busy. */
int64_t pool_last_count(void);

/* The scratch memory that all threads have used, and keep. */
size_t pool_scratch_bytes(void);

/* Memory that a kernel shares with its tasks, valid until this thread's next call. NULL on failure. */
void *caller_scratch(size_t bytes);
