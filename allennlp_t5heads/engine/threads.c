/* A pool of plain threads, since a second OpenMP runtime beside torch's can hang.
 *
 * Each thread takes tasks from a range of its own, so that it reads weights in one sweep, and then
 * from the others'. The caller waits for tasks and never for threads, so one that is asleep or has
 * no core holds nobody up. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "engine.h"

enum { MOST_THREADS = 256, SPINS_BEFORE_YIELD = 64, SPINS_BEFORE_SLEEP = 1500 };

typedef struct {
    _Alignas(64) atomic_llong left;
    int64_t end;
} Range;

static struct {
    pthread_mutex_t in_use, sleeping;
    pthread_cond_t woken;
    pthread_t workers[MOST_THREADS];
    int64_t size, started; /* threads with the caller's: those wanted, and those that began */
    Task *task;
    const void *job;
    atomic_int sleepers, stopping;
    _Alignas(64) atomic_llong unfinished;
    Range ranges[MOST_THREADS];
} pool = {.in_use = PTHREAD_MUTEX_INITIALIZER,
          .sleeping = PTHREAD_MUTEX_INITIALIZER,
          .woken = PTHREAD_COND_INITIALIZER};

static void spin(int spins) {
    if (spins >= SPINS_BEFORE_YIELD)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

/* Whoever has claimed a task may read `task` and `job`: they stay until it has finished. */
static int take_tasks(int64_t thread) {
    long long done = 0;
    for (int64_t turn = 0; turn < pool.size; turn++) {
        Range *range = &pool.ranges[(thread + turn) % pool.size];
        for (long long left; range->left > 0 && (left = range->left--) > 0; done++)
            pool.task(pool.job, range->end - left);
    }
    if (done)
        pool.unfinished -= done;
    return done > 0;
}

static void *work(void *thread) {
    for (int spins = 0; !pool.stopping; spins++) {
        if (take_tasks((intptr_t)thread)) {
            spins = 0;
        } else if (spins < SPINS_BEFORE_SLEEP) {
            spin(spins);
        } else {
            pthread_mutex_lock(&pool.sleeping);
            pool.sleepers = 1;
            if (!pool.stopping)
                pthread_cond_wait(&pool.woken, &pool.sleeping);
            pthread_mutex_unlock(&pool.sleeping);
            spins = 0;
        }
    }
    return NULL;
}

static void wake_workers(void) {
    pthread_mutex_lock(&pool.sleeping);
    pool.sleepers = 0;
    pthread_cond_broadcast(&pool.woken);
    pthread_mutex_unlock(&pool.sleeping);
}

static void resize(int64_t size) {
    pool.stopping = 1;
    wake_workers();
    for (; pool.started > 1; pool.started--)
        pthread_join(pool.workers[pool.started - 1], NULL);
    pool.stopping = 0;
    pool.size = size;
    /* Signals are for Python's threads. If a thread cannot start, the others take its range. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool.started = 1; pool.started < size; pool.started++)
        if (pthread_create(&pool.workers[pool.started], NULL, work, (void *)(intptr_t)pool.started))
            break;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A forked process has none of the threads. */
static void forget_threads(void) {
    pthread_mutex_init(&pool.in_use, NULL);
    pthread_mutex_init(&pool.sleeping, NULL);
    pthread_cond_init(&pool.woken, NULL);
    pool.size = pool.started = 0;
    for (int thread = 0; thread < MOST_THREADS; thread++)
        pool.ranges[thread].left = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_threads);
}

/* Calls that want several threads take turns at the pool. */
void begin_call(int64_t threads) {
    if (threads < 2)
        return;
    pthread_mutex_lock(&pool.in_use);
    if (pool.size != smaller(threads, MOST_THREADS))
        resize(smaller(threads, MOST_THREADS));
}

void end_call(int64_t threads) {
    if (threads >= 2)
        pthread_mutex_unlock(&pool.in_use);
}

void for_each(int64_t threads, int64_t count, Task *task, const void *job) {
    if (threads < 2 || count < 2) {
        for (int64_t number = 0; number < count; number++)
            task(job, number);
        return;
    }
    pool.task = task;
    pool.job = job;
    pool.unfinished = count;
    for (int64_t thread = 0; thread < pool.size; thread++) {
        Range *range = &pool.ranges[thread];
        range->end = count * (thread + 1) / pool.size;
        range->left = range->end - count * thread / pool.size;
    }
    if (pool.sleepers)
        wake_workers();
    take_tasks(0);
    for (int spins = 0; pool.unfinished; spins += spins < SPINS_BEFORE_YIELD)
        spin(spins);
}
