/* What the files of the core share. One lock guards it all, and all but the first function here need it held. */
#ifndef TUTTI_TESTS_STANDIN_CORE_H
#define TUTTI_TESTS_STANDIN_CORE_H

#include <pthread.h>
#include <stdalign.h>

#include "standin/standin.h"

/* Zeroed. It aborts if there is none. */
void *grab(size_t bytes);

extern pthread_mutex_t core_lock;

static inline void core_unlock(const int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&core_lock);
}

/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(core_unlock), unused)) const int locked = pthread_mutex_lock(&core_lock)

/* Counts a request, for standin_refuse(). */
bool is_refused(void);

struct list {
    void **items;
    size_t count;
};

void list_add(struct list *list, void *item);
bool list_has(const struct list *list, const void *item);
void list_clear(struct list *list);

/* ---- memory.c ---- */

/* Lets this thread, and those that it starts, touch GPUs' memory. */
void become_gpu(void);

bool is_addressable(int ordinal, const void *address, size_t bytes);
bool is_pageable(const void *address);

/* Where a copy engine finds those bytes, or NULL if it cannot. */
char *engine_view(int ordinal, const void *address, size_t bytes, bool *damages);

/* ---- tasks.c ---- */

struct job {
    /* The last two are only in graphs. */
    enum {
        JOB_NONE,
        JOB_COPY,
        JOB_FILL,
        JOB_FUNCTION,
        JOB_KERNEL,
        JOB_WRITE_WORD,
        JOB_AWAIT_WORD,
        JOB_WAIT,
        JOB_RECORD
    } kind;
    struct standin_context *context;
    char *to;
    const char *from;
    size_t bytes;
    int value;     /* of a fill; or, of a copy, whether it is damaged */
    uint64_t word; /* that is written at `to`, or awaited there */
    struct standin_event *event;
    const struct standin_kernel *kernel;
    int blocks, threads;
    alignas(64) char arguments[4096];
    void (*function)(long value);
};

/* A job that runs when those before it have. */
struct task {
    struct job job;
    int holders, waiting;
    bool done;
    struct list followers;
    struct standin_graph *graph; /* is held until then */
    struct task *next_ready;
};

/* The caller holds it, and starts it after telling it what to follow. Either task may be NULL. */
struct task *task_create(const struct job *job);
void task_follow(struct task *task, struct task *earlier);
void task_start(struct task *task);
void task_keep(struct task **place, struct task *task);

/* These drop the lock for a time. */
void task_await(struct task *task);
void context_await(const struct standin_context *context);

/* ---- kernels.c ---- */

size_t kernel_argument_bytes(const struct standin_kernel *kernel);

/* Without the lock. False if the kernel would touch what its GPU cannot address. */
bool kernel_run(const struct job *job);

/* ---- streams.c and graphs.c ---- */

struct standin_stream {
    struct standin_stream *next;
    struct standin_context *context;
    unsigned long long id;
    bool blocking, destroyed;
    struct task *last;
    struct standin_graph *graph; /* that it is being captured into */
    struct list ends;
};

struct standin_event {
    struct standin_event *next;
    struct standin_context *context;
    struct task *task;
    uint64_t capture; /* the id of the one that it was last recorded in, or 0 */
    struct list ends;
};

int resolve(struct standin_stream **stream);
void stream_append(struct standin_stream *stream, struct task *task);

/* For a call that is unsafe beside a capture. It breaks those that the thread's mode makes it answer for. */
int check_captures(void);
int break_capture(struct standin_graph *graph, int result);
int capture_job(struct standin_stream *stream, const struct job *job);
int capture_record(struct standin_event *event, struct standin_stream *stream);
int capture_wait(struct standin_stream *stream, struct standin_event *event, bool external);
void graph_drop(struct standin_graph *graph);

#endif
