#include "device/cpu/stream.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"

struct cpu_stream {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t has_job, has_finished;
    struct cpu_job *first, **end;
    uint64_t pushed, finished;
    uint64_t succeeded; /* the jobs before the first failure */
    bool busy, closing;
};

/* With the lock held, which it drops for the job. False if there is none to begin. */
static bool run_next(struct cpu_stream *stream)
{
    struct cpu_job *job = stream->first;
    if (!job || stream->busy)
        return false;
    stream->first = job->next;
    if (!stream->first)
        stream->end = &stream->first;
    stream->busy = true;
    pthread_mutex_unlock(&stream->lock);
    const bool succeeded = job->run(job);
    pthread_mutex_lock(&stream->lock);
    stream->busy = false;
    stream->succeeded += succeeded && stream->succeeded == stream->finished;
    stream->finished++;
    pthread_cond_broadcast(&stream->has_finished);
    if (stream->first)
        pthread_cond_signal(&stream->has_job);
    return true;
}

static void *serve(void *argument)
{
    struct cpu_stream *stream = argument;
    pthread_mutex_lock(&stream->lock);
    while (!stream->closing)
        if (!run_next(stream))
            pthread_cond_wait(&stream->has_job, &stream->lock);
    pthread_mutex_unlock(&stream->lock);
    return NULL;
}

static void release(struct cpu_stream *stream)
{
    pthread_cond_destroy(&stream->has_finished);
    pthread_cond_destroy(&stream->has_job);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}

tutti_status cpu_stream_create(struct cpu_stream **created)
{
    struct cpu_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return fail_system("cannot allocate a stream");
    stream->end = &stream->first;
    pthread_mutex_init(&stream->lock, NULL);
    thread_init_condition(&stream->has_job);
    thread_init_condition(&stream->has_finished);
    const tutti_status status = thread_start(&stream->thread, "tutti-stream", serve, stream);
    if (status == TUTTI_OK)
        *created = stream;
    else
        release(stream);
    return status;
}

void cpu_stream_push(struct cpu_stream *stream, struct cpu_job *job)
{
    job->next = NULL;
    pthread_mutex_lock(&stream->lock);
    *stream->end = job;
    stream->end = &job->next;
    stream->pushed++;
    pthread_mutex_unlock(&stream->lock);
    pthread_cond_signal(&stream->has_job);
}

uint64_t cpu_stream_mark(struct cpu_stream *stream)
{
    if (!stream)
        return 0;
    pthread_mutex_lock(&stream->lock);
    const uint64_t mark = stream->pushed;
    pthread_mutex_unlock(&stream->lock);
    return mark;
}

enum cpu_outcome cpu_stream_await(struct cpu_stream *stream, uint64_t mark, uint64_t nanoseconds)
{
    if (!stream)
        return CPU_SUCCEEDED;
    pthread_mutex_lock(&stream->lock);
    if (nanoseconds == CPU_NO_LIMIT) {
        /* Waking the thread, and being woken by it, takes longer than a small call. */
        while (stream->finished < mark)
            if (!run_next(stream))
                pthread_cond_wait(&stream->has_finished, &stream->lock);
    } else if (nanoseconds) {
        const struct timespec until = clock_in(nanoseconds);
        while (stream->finished < mark && pthread_cond_timedwait(&stream->has_finished, &stream->lock, &until) == 0)
            continue;
    }
    const enum cpu_outcome outcome = stream->finished < mark    ? CPU_PENDING
                                     : stream->succeeded < mark ? CPU_FAILED
                                                                : CPU_SUCCEEDED;
    pthread_mutex_unlock(&stream->lock);
    return outcome;
}

void cpu_stream_destroy(struct cpu_stream *stream)
{
    if (!stream)
        return;
    cpu_stream_drain(stream);
    pthread_mutex_lock(&stream->lock);
    stream->closing = true;
    pthread_cond_signal(&stream->has_job);
    pthread_mutex_unlock(&stream->lock);
    pthread_join(stream->thread, NULL);
    release(stream);
}
