/* Work, and the threads that do it. A task starts as soon as those that it follows have ended. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin/core.h"

static pthread_cond_t ended = PTHREAD_COND_INITIALIZER, arrived = PTHREAD_COND_INITIALIZER;
static struct task *ready;
static int idle; /* workers that no ready task counts on */

struct task *task_create(const struct job *job)
{
    struct task *task = grab(sizeof *task);
    task->job = *job;
    task->holders = 2; /* the caller, and its own running */
    task->waiting = 1;
    job->context->busy++;
    return task;
}

void task_keep(struct task **place, struct task *task)
{
    if (task)
        task->holders++;
    if (*place && --(*place)->holders == 0)
        free(*place);
    *place = task;
}

void task_follow(struct task *task, struct task *earlier)
{
    if (!earlier || earlier->done)
        return;
    list_add(&earlier->followers, task);
    task->waiting++;
}

static void finish(struct task *task)
{
    task->done = true;
    task->job.context->busy--;
    if (task->graph)
        graph_drop(task->graph);
    for (size_t i = 0; i < task->followers.count; i++)
        task_start(task->followers.items[i]);
    list_clear(&task->followers);
    task_keep(&task, NULL);
    pthread_cond_broadcast(&ended);
}

/* Zeros in a file take no memory, which lets a test have many heaps. */
static void fill(char *to, int value, size_t bytes)
{
    const size_t page = (size_t)getpagesize();
    if (value || ((uintptr_t)to | bytes) % page || madvise(to, bytes, MADV_REMOVE) != 0)
        memset(to, value, bytes);
}

static bool run(const struct job *job)
{
    if (job->kind == JOB_KERNEL)
        return kernel_run(job);
    if (job->kind == JOB_FUNCTION) {
        job->function(job->value);
    } else if (job->kind == JOB_FILL) {
        fill(job->to, job->value, job->bytes);
    } else if (job->kind == JOB_WRITE_WORD) {
        __atomic_store_n((uint64_t *)job->to, job->word, __ATOMIC_RELEASE);
    } else if (job->kind == JOB_AWAIT_WORD) {
        while (__atomic_load_n((uint64_t *)job->to, __ATOMIC_ACQUIRE) != job->word)
            usleep(100);
    } else {
        memmove(job->to, job->from, job->bytes);
        job->to[job->bytes / 2] += (char)job->value;
    }
    return true;
}

static void *serve(void *unused)
{
    become_gpu();
    pthread_mutex_lock(&core_lock);
    for (;;) {
        while (!ready)
            pthread_cond_wait(&arrived, &core_lock);
        struct task *task = ready;
        ready = task->next_ready;
        pthread_mutex_unlock(&core_lock);
        const bool ok = run(&task->job);
        pthread_mutex_lock(&core_lock);
        if (!ok)
            task->job.context->error = STANDIN_ILLEGAL_ADDRESS;
        idle++;
        finish(task);
    }
    return unused;
}

static void hire(void)
{
    sigset_t others, before;
    sigfillset(&others);
    sigdelset(&others, SIGSEGV);
    pthread_t thread;
    pthread_sigmask(SIG_SETMASK, &others, &before);
    if (pthread_create(&thread, NULL, serve, NULL) != 0)
        abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
}

void task_start(struct task *task)
{
    if (--task->waiting)
        return;
    if (task->job.kind == JOB_NONE || task->job.context->error) {
        finish(task);
        return;
    }
    task->next_ready = ready;
    ready = task;
    if (idle)
        idle--;
    else
        hire();
    pthread_cond_signal(&arrived);
}

void task_await(struct task *task)
{
    struct task *held = NULL;
    task_keep(&held, task);
    while (held && !held->done)
        pthread_cond_wait(&ended, &core_lock);
    task_keep(&held, NULL);
}

void context_await(const struct standin_context *context)
{
    while (context->busy)
        pthread_cond_wait(&ended, &core_lock);
}
