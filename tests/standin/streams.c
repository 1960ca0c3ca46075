/* Streams and events. Each stands for a task: the last that was put in it, or the one that it was recorded after. */
#include <string.h>

#include "standin/core.h"

static struct standin_stream *add_stream(bool blocking)
{
    static unsigned long long made;
    struct standin_stream *stream = grab(sizeof *stream);
    *stream = (struct standin_stream){
        .next = standin_current->streams, .context = standin_current, .id = ++made, .blocking = blocking};
    return standin_current->streams = stream;
}

int resolve(struct standin_stream **stream)
{
    if ((uintptr_t)*stream > 2)
        return (*stream)->destroyed ? STANDIN_INVALID_HANDLE : (*stream)->context->error;
    if (!standin_current)
        return STANDIN_INVALID_CONTEXT;
    struct standin_stream **implicit =
        (uintptr_t)*stream == 2 ? &standin_current->per_thread : &standin_current->legacy;
    *stream = *implicit = *implicit ? *implicit : add_stream(true);
    return standin_current->error;
}

int standin_create_stream(bool blocking, struct standin_stream **stream)
{
    LOCKED;
    if (!standin_current)
        return STANDIN_INVALID_CONTEXT;
    if (is_refused())
        return STANDIN_OUT_OF_MEMORY;
    *stream = add_stream(blocking);
    return STANDIN_OK;
}

int standin_destroy_stream(struct standin_stream *stream)
{
    LOCKED;
    if ((uintptr_t)stream <= 2 || stream->destroyed)
        return STANDIN_INVALID_HANDLE;
    stream->destroyed = true;
    return STANDIN_OK;
}

int standin_identify_stream(struct standin_stream *stream, unsigned long long *id)
{
    LOCKED;
    int result = resolve(&stream);
    if (!result && stream->graph)
        return break_capture(stream->graph, STANDIN_STREAM_CAPTURE_UNSUPPORTED);
    *id = result ? 0 : stream->id;
    return result;
}

/* The legacy stream and the blocking ones wait for each other. */
void stream_append(struct standin_stream *stream, struct task *task)
{
    const struct standin_stream *legacy = stream->context->legacy;
    for (const struct standin_stream *other = stream->context->streams; other; other = other->next)
        if (other == stream || (stream == legacy && other->blocking) || (other == legacy && stream->blocking))
            task_follow(task, other->last);
    task_keep(&stream->last, task);
    task_start(task);
    task_keep(&task, NULL);
}

static int submit(struct standin_stream *stream, struct job *job)
{
    job->context = stream->context;
    if (stream->graph)
        return capture_job(stream, job);
    stream_append(stream, task_create(job));
    return STANDIN_OK;
}

static int await(struct task *task, const struct standin_context *context, bool only_ask)
{
    int result = check_captures();
    if (!result && only_ask && task && !task->done)
        return STANDIN_NOT_READY;
    if (!result)
        task_await(task);
    return result ? result : context->error;
}

int standin_await_stream(struct standin_stream *stream, bool only_ask)
{
    LOCKED;
    int result = resolve(&stream);
    if (!result && stream->graph)
        return break_capture(stream->graph, STANDIN_STREAM_CAPTURE_UNSUPPORTED);
    return result ? result : await(stream->last, stream->context, only_ask);
}

int standin_await_context(void)
{
    LOCKED;
    if (!standin_current)
        return STANDIN_INVALID_CONTEXT;
    context_await(standin_current);
    return standin_current->error;
}

/* ---- Events ---- */

int standin_create_event(struct standin_event **event)
{
    static struct standin_event *events;
    LOCKED;
    if (!standin_current)
        return STANDIN_INVALID_CONTEXT;
    if (is_refused())
        return STANDIN_OUT_OF_MEMORY;
    *event = grab(sizeof **event);
    **event = (struct standin_event){.next = events, .context = standin_current};
    events = *event;
    return STANDIN_OK;
}

int standin_record(struct standin_event *event, struct standin_stream *stream)
{
    LOCKED;
    int result = resolve(&stream);
    if (result || event->context != stream->context)
        return result ? result : STANDIN_INVALID_HANDLE;
    if (stream->graph)
        return capture_record(event, stream);
    submit(stream, &(struct job){0});
    task_keep(&event->task, stream->last);
    event->capture = 0;
    return STANDIN_OK;
}

int standin_wait(struct standin_stream *stream, struct standin_event *event, bool external)
{
    LOCKED;
    int result = resolve(&stream);
    if (result || stream->graph || event->capture)
        return result ? result : capture_wait(stream, event, external);
    if (external)
        return STANDIN_ILLEGAL_STATE;
    struct task *task = task_create(&(struct job){.context = stream->context});
    task_follow(task, event->task);
    stream_append(stream, task);
    return STANDIN_OK;
}

int standin_await_event(struct standin_event *event, bool only_ask)
{
    LOCKED;
    return event->capture ? STANDIN_CAPTURED_EVENT : await(event->task, event->context, only_ask);
}

/* ---- Work ---- */

static pthread_cond_t unblocked = PTHREAD_COND_INITIALIZER;
static bool copies_block;
static pthread_t blocker;
static int blocked_copies;

void standin_block_copies(bool blocks)
{
    LOCKED;
    copies_block = blocks;
    blocker = pthread_self();
    pthread_cond_broadcast(&unblocked);
}

int standin_blocked_copies(void)
{
    LOCKED;
    return blocked_copies;
}

int standin_copy(struct standin_stream *stream, void *to, const void *from, size_t bytes)
{
    LOCKED;
    blocked_copies++;
    while (copies_block && !pthread_equal(blocker, pthread_self()))
        pthread_cond_wait(&unblocked, &core_lock);
    blocked_copies--;
    int result = resolve(&stream);
    if (result || !bytes)
        return result;
    bool damages;
    struct job job = {.kind = JOB_COPY, .bytes = bytes};
    job.from = engine_view(stream->context->ordinal, from, bytes, &damages);
    job.to = engine_view(stream->context->ordinal, to, bytes, &damages);
    job.value = damages;
    if (!job.from || !job.to)
        return STANDIN_INVALID_VALUE;
    result = submit(stream, &job);
    if (!stream->graph && (is_pageable(to) || is_pageable(from)))
        task_await(stream->last);
    return result;
}

int standin_fill(struct standin_stream *stream, void *to, int value, size_t bytes)
{
    LOCKED;
    int result = resolve(&stream);
    if (result || !bytes)
        return result;
    if (!is_addressable(stream->context->ordinal, to, bytes))
        return STANDIN_INVALID_VALUE;
    return submit(stream, &(struct job){.kind = JOB_FILL, .to = to, .bytes = bytes, .value = value});
}

int standin_add_work(struct standin_stream *stream, void (*function)(long value), int value)
{
    LOCKED;
    const int result = resolve(&stream);
    return result ? result : submit(stream, &(struct job){.kind = JOB_FUNCTION, .value = value, .function = function});
}

int standin_use_word(struct standin_stream *stream, void *word, uint64_t value, bool awaits)
{
    LOCKED;
    int result = resolve(&stream);
    if (result)
        return result;
    if ((uintptr_t)word % sizeof value || !is_addressable(stream->context->ordinal, word, sizeof value))
        return STANDIN_INVALID_VALUE;
    return submit(stream, &(struct job){.kind = awaits ? JOB_AWAIT_WORD : JOB_WRITE_WORD, .to = word, .word = value});
}

int standin_launch(struct standin_stream *stream, const struct standin_kernel *kernel,
                   const struct standin_context *loaded_in, int blocks, int threads, const void *arguments)
{
    LOCKED;
    int result = resolve(&stream);
    if (result)
        return result;
    if (stream->context != loaded_in || standin_current != loaded_in)
        return STANDIN_INVALID_HANDLE;
    if (blocks < 1 || threads < 1 || threads > 1024)
        return STANDIN_INVALID_VALUE;
    if (!kernel_argument_bytes(kernel))
        return STANDIN_NOT_SUPPORTED;
    struct job job = {.kind = JOB_KERNEL, .kernel = kernel, .blocks = blocks, .threads = threads};
    memcpy(job.arguments, arguments, kernel_argument_bytes(kernel));
    return submit(stream, &job);
}
