/* A stream on the CPU: a thread that runs jobs one after another, in the order in which they came. Any thread may call,
 * except during the destroy. */
#ifndef TUTTI_DEVICE_CPU_STREAM_H
#define TUTTI_DEVICE_CPU_STREAM_H

#include <stdbool.h>

#include "tutti.h"

struct cpu_stream;

struct cpu_job {
    struct cpu_job *next;
    bool (*run)(struct cpu_job *job); /* frees the job, and says whether it succeeded */
};

tutti_status cpu_stream_create(struct cpu_stream **created);
void cpu_stream_push(struct cpu_stream *stream, struct cpu_job *job);

/* The rest take NULL for a stream that has had no job. */

/* How many jobs it has been given. */
uint64_t cpu_stream_mark(struct cpu_stream *stream);

enum cpu_outcome { CPU_SUCCEEDED, CPU_FAILED, CPU_PENDING };
#define CPU_NO_LIMIT UINT64_MAX

/* Waits for the first `mark` jobs. With CPU_NO_LIMIT the caller runs those that the thread has not begun. */
enum cpu_outcome cpu_stream_await(struct cpu_stream *stream, uint64_t mark, uint64_t nanoseconds);

static inline void cpu_stream_drain(struct cpu_stream *stream)
{
    if (stream)
        cpu_stream_await(stream, cpu_stream_mark(stream), CPU_NO_LIMIT);
}

/* Drains it first. */
void cpu_stream_destroy(struct cpu_stream *stream);

#endif
