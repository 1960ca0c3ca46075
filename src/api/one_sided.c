/* Windows and one-sided calls: each checks its arguments, and then runs or joins the thread's group. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "api/enqueue.h"
#include "api/group.h"
#include "device/stream_operations.h"
#include "health/signals.h"

/* ---- Windows ---- */

static bool has_work_pending(tutti_comm *comm)
{
    const struct stream_functions *streams = comm->device->backend->streams;
    struct cpu_stream *stream = comm->cpu_stream;
    return streams ? streams->poll(comm->queue) == TUTTI_IN_PROGRESS
                   : cpu_stream_await(stream, cpu_stream_mark(stream), 0) == CPU_PENDING;
}

/* A watchdog deregisters before it revokes, so this must not wait for work that is stuck. What a put may still name is
 * left to a later call here, or to the communicator's end. */
static void sweep(tutti_comm *comm)
{
    if (!atomic_load(&comm->has_put) || !has_work_pending(comm))
        targets_sweep(&comm->targets);
}

/* Setting up could wait for a stream that waits for a signal, so that too is done here, and not in the first call. */
static tutti_status register_window(tutti_comm *comm, const struct step *step)
{
    const struct deadline deadline = deadline_after(comm_timeout(comm), &comm->stop_init);
    sweep(comm);
    tutti_status status = health_status(comm->health);
    if (status == TUTTI_OK && !comm->signals &&
        (status = signals_open(&comm->targets, comm->health, &comm->signals)) != TUTTI_OK) {
        signals_close(comm->signals);
        comm->signals = NULL;
    }
    status = status == TUTTI_OK
                 ? targets_register(&comm->targets, (struct mapping){step->memory, step->bytes}, deadline, step->made)
                 : bootstrap_agree(comm->bootstrap, status, deadline);
    if (status == TUTTI_ERROR_TIMEOUT) /* the ranks are out of step */
        health_fail(comm->health, status, tutti_last_error());
    return status;
}

tutti_status tutti_window_register(tutti_comm *comm, void *memory, size_t bytes, tutti_window **window)
{
    if (!window || (!memory && bytes))
        return group_note(fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", __func__, window ? "memory" : "window"));
    *window = NULL;
    return group_run_step(
        &(struct step){comm, __func__, register_window, .memory = memory, .bytes = bytes, .made = window});
}

static tutti_status refuse_window(const char *call, const tutti_window *window)
{
    return fail(TUTTI_ERROR_ARGUMENT, "%s: window %p is not one of this communicator's%s", call, (const void *)window,
                window ? "" : "; memory that cannot be shared makes none");
}

tutti_status tutti_window_deregister(tutti_comm *comm, tutti_window *window)
{
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    if (window && !targets_has(&comm->targets, window)) {
        status = refuse_window(__func__, window);
    } else if (window) {
        targets_retire(&comm->targets, window);
        sweep(comm);
    }
    comm_leave(comm);
    return group_note(status);
}

/* ---- Checks ---- */

static tutti_status check_put(const tutti_comm *comm, const struct step *step)
{
    if (!targets_has(&comm->targets, step->window))
        return refuse_window(step->call, step->window);
    if (step->bytes && !step->memory)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: from is NULL", step->call);
    const uint64_t room = step->window->bytes[step->peer];
    if (step->offset > room || step->bytes > room - step->offset)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %zu bytes at offset %zu go past the %" PRIu64 " of rank %d's window",
                    step->call, step->bytes, step->offset, room, step->peer);
    return TUTTI_OK;
}

static tutti_status check(tutti_comm *comm, const struct step *step)
{
    if (step->peer < 0 || step->peer >= comm->size)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: peer is %d, but the ranks are 0 to %d", step->call, step->peer,
                    comm->size - 1);
    if (step->count < 0)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: count is %d", step->call, step->count);
    if (comm_is_asynchronous(comm) && !comm->device->backend->operations)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s: Tutti has no one-sided calls on AMD's GPUs", step->call);
    tutti_status status = step->puts ? check_put(comm, step) : TUTTI_OK;
    if (status != TUTTI_OK || (status = check_stream(comm, step->call, step->stream)) != TUTTI_OK)
        return status;
    if (!comm->targets.signals.member_count)
        return fail(TUTTI_ERROR_USAGE, "%s: the communicator has had no window, with which its signals are set up",
                    step->call);
    return comm->suspension.is_on ? comm_refuse_suspended(comm) : health_status(comm->health);
}

/* ---- Enqueueing ---- */

static tutti_status copy(tutti_comm *comm, void *stream, void *to, const void *from, size_t bytes)
{
    const struct stream_operations *operations = comm->device->backend->operations;
    if (bytes && !operations)
        memmove(to, from, bytes);
    return bytes && operations ? operations->copy(comm->device, stream, to, from, bytes) : TUTTI_OK;
}

/* A request ends when the network has finished with its source, so the bounce buffer is then free for the next piece.
 */
static tutti_status put_remotely(tutti_comm *comm, const struct step *step, bool captured)
{
    struct signal_request request = {REQUEST_PUT | REQUEST_SIGNAL, step->peer,
                                     .to = {step->window->net_region, step->offset}, .bytes = step->bytes};
    if (targets_find_source(&comm->targets, step->memory, step->bytes, &request.from))
        return signals_submit(comm->signals, request, step->stream, captured);
    tutti_status status = TUTTI_OK;
    request.from = (struct net_place){REGION_BOUNCE, 0};
    for (size_t done = 0; done < step->bytes && status == TUTTI_OK; done += request.bytes) {
        request.bytes = least(step->bytes - done, TARGET_BOUNCE_BYTES);
        request.to.offset = step->offset + done;
        request.verbs = REQUEST_PUT | (done + request.bytes == step->bytes ? REQUEST_SIGNAL : 0);
        status =
            copy(comm, step->stream, comm->targets.bounce.on_device, (const char *)step->memory + done, request.bytes);
        if (status == TUTTI_OK)
            status = signals_submit(comm->signals, request, step->stream, captured);
    }
    return status;
}

static tutti_status issue(tutti_comm *comm, const struct step *step, bool captured)
{
    char *mapped = step->puts ? window_data(&step->window->window, step->peer) : NULL;
    if (step->bytes && !mapped)
        return put_remotely(comm, step, captured);
    const struct signal_request request = {step->turn == STEP_LAST ? REQUEST_WAIT : REQUEST_SIGNAL, step->peer,
                                           .count = (uint32_t)step->count};
    const tutti_status status =
        mapped ? copy(comm, step->stream, mapped + step->offset, step->memory, step->bytes) : TUTTI_OK;
    return status == TUTTI_OK ? signals_submit(comm->signals, request, step->stream, captured) : status;
}

static tutti_status enqueue_on_gpu(tutti_comm *comm, const struct step *step)
{
    const struct stream_functions *streams = comm->device->backend->streams;
    uint64_t capture = 0;
    tutti_status status = streams->capture_of(comm->queue, step->stream, &capture);
    if (status != TUTTI_OK)
        return status;
    status = streams->begin(comm->queue, step->stream, capture, comm->mixing);
    if (status == TUTTI_OK)
        status = issue(comm, step, capture != 0);
    const tutti_status ended = streams->end(comm->queue, step->stream);
    /* The peer counts on the signal. */
    if ((status = status != TUTTI_OK ? status : ended) != TUTTI_OK)
        health_fail(comm->health, status, tutti_last_error());
    return status;
}

struct deferred_step {
    struct cpu_job job;
    struct step step;
};

static bool run_deferred(struct cpu_job *job)
{
    const struct step *step = &((struct deferred_step *)job)->step;
    const bool succeeded = health_status(step->comm->health) == TUTTI_OK && issue(step->comm, step, false) == TUTTI_OK;
    free(job);
    return succeeded;
}

static tutti_status defer(tutti_comm *comm, const struct step *step)
{
    struct deferred_step *deferred = malloc(sizeof *deferred);
    if (deferred)
        *deferred = (struct deferred_step){{.run = run_deferred}, *step};
    const tutti_status status =
        deferred ? enqueue_on_cpu(comm, &deferred->job) : fail_system("cannot enqueue %s", step->call);
    if (status != TUTTI_OK) {
        free(deferred);
        health_fail(comm->health, status, tutti_last_error());
    }
    return status;
}

static tutti_status run(tutti_comm *comm, const struct step *step)
{
    tutti_status status = check(comm, step);
    if (status != TUTTI_OK)
        return status;
    if (step->puts)
        atomic_store(&comm->has_put, true);
    if (comm_is_asynchronous(comm))
        return enqueue_on_gpu(comm, step);
    if (step->stream == TUTTI_CPU_STREAM)
        return defer(comm, step);
    return (status = tutti_comm_synchronize(comm)) == TUTTI_OK ? issue(comm, step, false) : status;
}

/* In a group, a bad argument must fail the end before anything runs. */
static tutti_status submit(const struct step *step)
{
    tutti_status status = TUTTI_OK;
    if (group_is_open() && (status = comm_enter(step->comm, step->call)) == TUTTI_OK) {
        status = check(step->comm, step);
        comm_leave(step->comm);
    }
    return status == TUTTI_OK ? group_run_step(step) : group_note(status);
}

tutti_status tutti_put(tutti_comm *comm, const void *from, size_t bytes, int peer, tutti_window *window, size_t offset,
                       void *stream)
{
    return submit(&(struct step){comm, __func__, run, STEP_FIRST, .puts = true, .memory = (void *)from, .bytes = bytes,
                                 .peer = peer, .window = window, .offset = offset, .stream = stream});
}

tutti_status tutti_signal(tutti_comm *comm, int peer, void *stream)
{
    return submit(&(struct step){comm, __func__, run, STEP_FIRST, .peer = peer, .stream = stream});
}

tutti_status tutti_wait(tutti_comm *comm, int peer, int count, void *stream)
{
    return submit(&(struct step){comm, __func__, run, STEP_LAST, .peer = peer, .count = count, .stream = stream});
}
