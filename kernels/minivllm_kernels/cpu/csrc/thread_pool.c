/* A work-stealing pool. Each thread starts on its own queue of tasks, and then takes from the
 * others'. The caller works too, and waits only for tasks in progress, so a worker that the system
 * has not scheduled delays nothing. */
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

/* A worker spins long enough to bridge the Python between two steps, and then sleeps. */
#define SPIN_NANOSECONDS 2000000
#define SPINS_PER_YIELD 256

/* One thread's range of tasks, and its scratch memory. */
struct task_queue {
    _Alignas(128) _Atomic int64_t next;
    int64_t end;
    void *scratch;
    size_t scratch_bytes;
    size_t used_bytes; /* The most that was asked for. The pages past it are never touched. */
};

static struct task_queue queues[MAX_THREADS];
static _Atomic size_t total_used_bytes;
static struct {
    task_fn *run;
    const void *job;
    int threads;
    int64_t count;
} current;

/* `epoch` is odd while a job is open. A worker joins `num_working` before it looks at the job, and
 * the caller closes the job before it waits for that count to drain, so no worker sees half a job. */
static _Alignas(128) _Atomic uint64_t epoch;
static _Alignas(128) _Atomic int num_working;
static _Alignas(128) _Atomic int num_sleeping;
static int num_started = 1; /* Thread 0 is the caller. */
static pthread_mutex_t caller_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static pthread_key_t caller_key;

static void cpu_relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void work(int self) {
    for (int i = 0; i < current.threads; i++) {
        struct task_queue *queue = &queues[(self + i) % current.threads];
        while (queue->next < queue->end) {
            int64_t task = queue->next++;
            if (task < queue->end) current.run(current.job, task, queues[self].scratch);
        }
    }
}

static int has_new_job(uint64_t seen) {
    uint64_t now = epoch;
    return now % 2 && now != seen;
}

static void await_job(uint64_t seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; !has_new_job(seen); spins++) {
        cpu_relax(spins);
        if (spins % SPINS_PER_YIELD || nanoseconds() < deadline) continue;
        pthread_mutex_lock(&sleep_lock);
        num_sleeping++;
        if (!has_new_job(seen)) pthread_cond_wait(&wake, &sleep_lock);
        num_sleeping--;
        pthread_mutex_unlock(&sleep_lock);
        deadline = nanoseconds() + SPIN_NANOSECONDS;
    }
}

static void *worker(void *argument) {
    int self = (int)(intptr_t)argument;
    for (uint64_t seen = 0;;) {
        await_job(seen);
        num_working++;
        seen = epoch;
        if (seen % 2 && self < current.threads) work(self);
        num_working--;
    }
    return NULL;
}

/* A forked child has none of the workers, and may have inherited a held lock. */
static void reset_after_fork(void) {
    num_started = 1;
    epoch = 0;
    num_working = 0;
    num_sleeping = 0;
    pthread_mutex_init(&caller_lock, NULL);
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&wake, NULL);
}

static void free_queue(void *queue) {
    total_used_bytes -= ((struct task_queue *)queue)->used_bytes;
    free(((struct task_queue *)queue)->scratch);
    free(queue);
}

__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&caller_key, free_queue);
    pthread_atfork(NULL, NULL, reset_after_fork);
}

static int start_workers(int threads) {
    /* Workers inherit the mask, which leaves signals to Python's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; num_started < threads; num_started++) {
        if (pthread_create(&thread, NULL, worker, (void *)(intptr_t)num_started)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return num_started < threads ? -1 : 0;
}

static int grow_scratch(struct task_queue *queue, size_t bytes) {
    if (queue->used_bytes < bytes) {
        total_used_bytes += bytes - queue->used_bytes;
        queue->used_bytes = bytes;
    }
    if (queue->scratch_bytes >= bytes) return 0;
    void *grown;
    if (posix_memalign(&grown, 64, 2 * bytes)) return -1;
    free(queue->scratch);
    queue->scratch = grown;
    queue->scratch_bytes = 2 * bytes;
    return 0;
}

void *caller_scratch(size_t bytes) {
    struct task_queue *queue = pthread_getspecific(caller_key);
    if (!queue) {
        if (posix_memalign((void **)&queue, _Alignof(struct task_queue), sizeof *queue)) return NULL;
        queue->scratch = NULL;
        queue->scratch_bytes = queue->used_bytes = 0;
        pthread_setspecific(caller_key, queue);
    }
    return grow_scratch(queue, bytes + 1) ? NULL : queue->scratch;
}

static void run_on_workers(void) {
    epoch++;
    if (num_sleeping) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    work(0);
    epoch++;
    for (unsigned spins = 1; num_working; spins++) cpu_relax(spins);
}

int64_t pool_last_count(void) { return current.count; }

size_t pool_scratch_bytes(void) { return total_used_bytes; }

int pool_run(task_fn *run, const void *job, int64_t count, size_t scratch_bytes, int threads) {
    if (threads > count) threads = (int)count;
    pthread_mutex_lock(&caller_lock);
    int status = num_started < threads ? start_workers(threads) : 0;
    for (int i = 0; i < threads; i++) {
        queues[i].next = count * i / threads;
        queues[i].end = count * (i + 1) / threads;
        status |= grow_scratch(&queues[i], scratch_bytes);
    }
    current.run = run;
    current.job = job;
    current.threads = threads;
    current.count = count;
    if (status == 0 && threads > 1) run_on_workers();
    else if (status == 0) work(0);
    pthread_mutex_unlock(&caller_lock);
    return status;
}
