/* Each thread starts on its own share of the tasks and then helps with the others'. The caller
 * works too, and waits only for tasks in progress: a worker that the system has not scheduled
 * holds nobody up. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

/* Long enough to bridge the Python between two steps; short enough that an idle engine sleeps. */
#define SPIN_NANOSECONDS 2000000
#define SPINS_PER_YIELD 256

struct share {
    _Alignas(128) _Atomic int64_t next;
    int64_t end;
    void *scratch;
    size_t scratch_bytes;
};

static struct share shares[MAX_THREADS];
static struct {
    task_fn *run;
    const void *job;
    int threads;
} current;

/* Odd while a job is open. A worker counts itself `inside` before it looks at the job, and the
 * caller closes the job before it waits for `inside` to drain, so no worker sees half a job. */
static _Alignas(128) _Atomic uint64_t epoch;
static _Alignas(128) _Atomic int inside;
static _Alignas(128) _Atomic int sleepers;
static int started = 1; /* Thread 0 is the caller. */
static pthread_mutex_t caller_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static pthread_key_t caller_key;

static void relax(unsigned spins) {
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
        struct share *share = &shares[(self + i) % current.threads];
        while (share->next < share->end) {
            int64_t task = share->next++;
            if (task < share->end) current.run(current.job, task, shares[self].scratch);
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
        relax(spins);
        if (spins % SPINS_PER_YIELD || nanoseconds() < deadline) continue;
        pthread_mutex_lock(&sleep_lock);
        sleepers++;
        if (!has_new_job(seen)) pthread_cond_wait(&wake, &sleep_lock);
        sleepers--;
        pthread_mutex_unlock(&sleep_lock);
        deadline = nanoseconds() + SPIN_NANOSECONDS;
    }
}

static void *worker(void *argument) {
    int self = (int)(intptr_t)argument;
    for (uint64_t seen = 0;;) {
        await_job(seen);
        inside++;
        seen = epoch;
        if (seen % 2 && self < current.threads) work(self);
        inside--;
    }
    return NULL;
}

/* A forked child has none of the workers, and may have inherited a held lock. */
static void forget_workers(void) {
    started = 1;
    epoch = 0;
    inside = 0;
    sleepers = 0;
    pthread_mutex_init(&caller_lock, NULL);
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&wake, NULL);
}

static void free_share(void *share) {
    free(((struct share *)share)->scratch);
    free(share);
}

__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&caller_key, free_share);
    pthread_atfork(NULL, NULL, forget_workers);
}

static int start_workers(int threads) {
    /* Workers inherit the mask, which leaves signals to Python's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; started < threads; started++) {
        if (pthread_create(&thread, NULL, worker, (void *)(intptr_t)started)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started < threads ? -1 : 0;
}

static int grow_scratch(struct share *share, size_t bytes) {
    if (share->scratch_bytes >= bytes) return 0;
    void *grown;
    if (posix_memalign(&grown, 64, 2 * bytes)) return -1;
    free(share->scratch);
    share->scratch = grown;
    share->scratch_bytes = 2 * bytes;
    return 0;
}

void *caller_scratch(size_t bytes) {
    struct share *own = pthread_getspecific(caller_key);
    if (!own) {
        if (posix_memalign((void **)&own, _Alignof(struct share), sizeof *own)) return NULL;
        own->scratch = NULL, own->scratch_bytes = 0;
        pthread_setspecific(caller_key, own);
    }
    return grow_scratch(own, bytes + 1) ? NULL : own->scratch;
}

static void work_together(void) {
    epoch++;
    if (sleepers) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    work(0);
    epoch++;
    for (unsigned spins = 1; inside; spins++) relax(spins);
}

int pool_run(task_fn *run, const void *job, int64_t count, size_t scratch_bytes, int threads) {
    if (threads > count) threads = (int)count;
    pthread_mutex_lock(&caller_lock);
    int status = started < threads ? start_workers(threads) : 0;
    for (int i = 0; i < threads; i++) {
        shares[i].next = count * i / threads;
        shares[i].end = count * (i + 1) / threads;
        status |= grow_scratch(&shares[i], scratch_bytes);
    }
    current.run = run;
    current.job = job;
    current.threads = threads;
    if (status == 0 && threads > 1) work_together();
    else if (status == 0) work(0);
    pthread_mutex_unlock(&caller_lock);
    return status;
}
