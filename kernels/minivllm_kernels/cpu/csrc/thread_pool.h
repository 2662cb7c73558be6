/* The one thread pool of the process. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MAX_THREADS 256

/* `scratch` is aligned to 64 bytes, and is private to the thread that runs the task. */
typedef void task_fn(const void *job, int64_t task, void *scratch);

/* Runs tasks 0 to count - 1 and returns 0, or -1 if threads or memory could not be allocated.
 * A thread mostly takes neighbouring tasks in order, so a task may prefetch for the next. */
int pool_run(task_fn *run, const void *job, int64_t count, size_t scratch_bytes, int threads);

/* Memory that a kernel shares with its tasks, valid until this thread's next call. NULL on failure. */
void *caller_scratch(size_t bytes);
