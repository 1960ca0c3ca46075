#include "device/cpu/thread_pool.h"

#include <semaphore.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/thread.h"

struct pool_thread {
    struct pool_thread *next;
    sem_t start, done;
    void (*task)(const void *argument, int index, int count);
    const void *argument;
    int index, count;
};

static struct pool_thread *idle;

static void forget_workers(void)
{
    idle = NULL;
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_workers);

/* Calls tend to follow each other closely, and waking a thread takes longer than a small one. */
static void await(sem_t *semaphore)
{
    for (int tries = 0; tries < 100; tries++) {
        if (sem_trywait(semaphore) == 0)
            return;
        sched_yield();
    }
    while (sem_wait(semaphore) != 0)
        continue;
}

static void *serve(void *argument)
{
    for (struct pool_thread *worker = argument;; sem_post(&worker->done)) {
        await(&worker->start);
        worker->task(worker->argument, worker->index, worker->count);
    }
    return NULL;
}

static tutti_status acquire(struct pool_thread **taken)
{
    global_lock_take(&lock);
    struct pool_thread *worker = idle;
    idle = worker ? worker->next : NULL;
    global_lock_drop(&lock);
    if (!worker) {
        worker = malloc(sizeof *worker);
        if (!worker)
            return fail_system("cannot make a worker thread");
        sem_init(&worker->start, 0, 0);
        sem_init(&worker->done, 0, 0);
        pthread_t thread;
        tutti_status status = thread_start(&thread, "tutti-worker", serve, worker);
        if (status != TUTTI_OK) {
            free(worker);
            return status;
        }
        pthread_detach(thread);
    }
    worker->next = *taken;
    *taken = worker;
    return TUTTI_OK;
}

static void release(struct pool_thread *taken)
{
    while (taken) {
        struct pool_thread *worker = taken;
        taken = worker->next;
        global_lock_take(&lock);
        worker->next = idle;
        idle = worker;
        global_lock_drop(&lock);
    }
}

tutti_status thread_pool_run(void (*task)(const void *argument, int index, int count), const void *argument, int count)
{
    struct pool_thread *taken = NULL;
    tutti_status status = TUTTI_OK;
    for (int i = 1; i < count && status == TUTTI_OK; i++)
        status = acquire(&taken);
    if (status == TUTTI_OK) {
        int index = count;
        for (struct pool_thread *worker = taken; worker; worker = worker->next) {
            worker->task = task;
            worker->argument = argument;
            worker->index = --index;
            worker->count = count;
            sem_post(&worker->start);
        }
        task(argument, 0, count);
        for (struct pool_thread *worker = taken; worker; worker = worker->next)
            await(&worker->done);
    }
    release(taken);
    return status;
}
