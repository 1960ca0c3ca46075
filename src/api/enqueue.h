/* Launches calls, in order with their streams. A batch is what one communicator has to do for one call or one group. It
 * borrows its tasks. */
#ifndef TUTTI_API_ENQUEUE_H
#define TUTTI_API_ENQUEUE_H

#include "algo/algorithm.h"
#include "device/cpu/stream.h"
#include "init/comm.h"

struct batch {
    tutti_comm *comm; /* the caller is one of its users */
    struct task *tasks;
    int collectives, count; /* the collectives come first, and the rest are sends and receives */

    /* The rest starts as zeros. */
    int turn; /* it runs after the batches with a lower one */
    int done;
    tutti_status status;
    void *stream;
    uint64_t capture;
};

/* Runs the batches side by side, or enqueues them. After a fault in the use of streams or messages, none has run. */
tutti_status batches_run(struct batch *batches, int count);

/* Predicts that. */
tutti_status batches_estimate(struct batch *batches, int count, double *microseconds);

static inline tutti_status check_stream(const tutti_comm *comm, const char *call, const void *stream)
{
    if (stream == TUTTI_CPU_STREAM && comm_is_asynchronous(comm))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: stream is TUTTI_CPU_STREAM, but the communicator is on GPU %d", call,
                    comm->device->ordinal);
    return TUTTI_OK;
}

/* Puts the job on the communicator's TUTTI_CPU_STREAM. After a failure it is still the caller's. */
tutti_status enqueue_on_cpu(tutti_comm *comm, struct cpu_job *job);

/* Waits for what their communicators have on TUTTI_CPU_STREAM. */
void batches_await_cpu(const struct batch *batches, int count);

/* Lets an all_to_all_v outlive its caller's arrays. One block holds all four, and the caller frees it by the first. */
tutti_status call_copy_shares(struct call *call, size_t ranks);

#endif
