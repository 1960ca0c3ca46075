#include "api/enqueue.h"

#include <stdlib.h>
#include <string.h>

#include "algo/norm.h"
#include "device/cpu/thread_pool.h"
#include "health/history.h"
#include "health/tracing.h"
#include "init/log_lines.h"
#include "mem/regions.h"
#include "proxy/remote_port.h"

static void build_next(struct batch *batch, struct kernel_launch *launch)
{
    struct task *next = batch->tasks + batch->done;
    launch->remark = NULL;
    if (next->is_summed) {
        norm_build(&batch->comm->resources, &next->call, launch);
        batch->done++;
        return;
    }
    const int built = next->choice.algorithm->build(&batch->comm->resources, next, batch->count - batch->done, launch);
    next->is_summed = built && call_has_norm(&next->call) && !next->choice.rows;
    batch->done += built - next->is_summed;
    if (log_wanted(LOG_TUNING))
        for (int i = 0; i < built; i++)
            log_choice(&next[i], launch);
}

/* The peers count on every launch, so one that cannot be made fails the communicator. */
static void note(struct batch *batch, tutti_status status)
{
    if (status == TUTTI_OK || batch->status != TUTTI_OK)
        return;
    batch->status = status;
    health_fail(batch->comm->health, status, tutti_last_error());
}

/* Makes the batch's next launch. False if there is none. */
static bool launch_next(struct batch *batch)
{
    tutti_comm *comm = batch->comm;
    struct kernel_launch launch;
    if (batch->status != TUTTI_OK || batch->done == batch->count)
        return false;
    build_next(batch, &launch);
    if (launch.grid.blocks) {
        uint64_t launches = atomic_load_explicit(&comm->launches, memory_order_relaxed);
        atomic_store_explicit(&comm->launches, launches + 1, memory_order_relaxed);
        if (comm->remote_port && comm_is_asynchronous(comm))
            remote_port_expect(comm->remote_port, launches + 1, batch->capture);
        note(batch,
             comm->device->backend->launch(comm->queue, batch->stream, launch.kernel, launch.grid, &launch.arguments));
    }
    return true;
}

/* ---- With streams ---- */

static const struct stream_functions *streams_of(const struct batch *batch)
{
    return batch->comm->device->backend->streams;
}

/* Whether task i is the first of the batch's on its stream. */
static bool opens_stream(const struct batch *batch, int i)
{
    for (int earlier = i - 1; earlier >= 0; earlier--)
        if (batch->tasks[earlier].call.stream == batch->tasks[i].call.stream)
            return false;
    return true;
}

static tutti_status find_capture(struct batch *batch)
{
    tutti_status status =
        streams_of(batch)->capture_of(batch->comm->queue, batch->tasks[0].call.stream, &batch->capture);
    for (int i = 1; i < batch->count && status == TUTTI_OK; i++) {
        uint64_t capture = batch->capture;
        if (opens_stream(batch, i))
            status = streams_of(batch)->capture_of(batch->comm->queue, batch->tasks[i].call.stream, &capture);
        if (status == TUTTI_OK && capture != batch->capture)
            status =
                fail(TUTTI_ERROR_USAGE, "in a group, a communicator's streams must all be in one capture, or in none");
    }
    return status;
}

/* On one stream, two batches would run in turn, and each might be waiting for the other. So the later takes another. */
static void choose_stream(struct batch *batches, int index)
{
    struct batch *batch = &batches[index];
    batch->stream = batch->tasks[0].call.stream;
    for (const struct batch *earlier = batches; earlier < batch; earlier++) {
        if (earlier->comm->device == batch->comm->device && earlier->stream == batch->stream) {
            note(batch, streams_of(batch)->side_stream(batch->comm->queue, &batch->stream));
            return;
        }
    }
}

static void link_streams(struct batch *batch, bool before)
{
    for (int i = 0; i < batch->count && batch->status == TUTTI_OK; i++) {
        void *other = batch->tasks[i].call.stream;
        if (other != batch->stream && opens_stream(batch, i))
            note(batch, streams_of(batch)->link(batch->comm->queue, before ? other : batch->stream,
                                                before ? batch->stream : other));
    }
}

static void record_events(struct batch *batch)
{
    struct device *device = batch->comm->device;
    for (const struct task *task = batch->tasks; task < batch->tasks + batch->count; task++)
        if (task->launch_event && device->backend->record)
            note(batch, device->backend->record(device, task->launch_event, batch->stream));
}

/* Streams may share a queue in the hardware, where what waits holds up all that follows. So every batch's first kernel
 * goes in before any batch's second, and whatever waits for a kernel goes in last. */
static void enqueue(struct batch *batches, int count)
{
    struct batch *end = batches + count;
    for (struct batch *batch = batches; batch < end; batch++) {
        if (!streams_of(batch))
            continue;
        choose_stream(batches, (int)(batch - batches));
        link_streams(batch, true);
        note(batch, streams_of(batch)->begin(batch->comm->queue, batch->stream, batch->capture, batch->comm->mixing));
        record_events(batch);
    }
    for (bool more = true; more;) {
        more = false;
        for (struct batch *batch = batches; batch < end; batch++)
            more |= streams_of(batch) && launch_next(batch);
    }
    for (struct batch *batch = batches; batch < end; batch++)
        if (streams_of(batch))
            note(batch, streams_of(batch)->end(batch->comm->queue, batch->stream));
    for (struct batch *batch = batches; batch < end; batch++)
        if (streams_of(batch))
            link_streams(batch, false);
}

/* ---- Without streams: on the CPU ---- */

static void run_to_end(const void *batches, int index, int count)
{
    (void)count;
    struct batch *batch = (struct batch *)batches + index;
    if (streams_of(batch))
        return;
    while (launch_next(batch))
        continue;
    batch->status = health_status(batch->comm->health);
}

static void remember(const struct batch *batch, uint64_t order)
{
    const tutti_comm *comm = batch->comm;
    const struct batch_place place = {order, comm->queue->stream_id};
    history_begin(comm->history, batch->capture != 0);
    for (const struct task *task = batch->tasks; task < batch->tasks + batch->count; task++)
        history_add(comm->history, call_signature(&task->call), task->call.root, place);
    history_end(comm->history, atomic_load_explicit(&comm->launches, memory_order_relaxed));
    if (!streams_of(batch))
        history_set_in_call(batch->comm->history, true);
}

static void begin_trace(const struct batch *batch)
{
    tracing_begin(batch->comm->tracing, call_signature(&batch->tasks->call), batch->count);
    for (const struct task *task = batch->tasks; task < batch->tasks + batch->count; task++)
        tracing_note_call(batch->comm->tracing, call_signature(&task->call), task->call.root, batch->capture != 0);
}

static const struct task *next_own(const struct batch *batch, const struct task *from, tutti_collective collective)
{
    for (; from < batch->tasks + batch->count; from++)
        if (from->call.collective == collective && from->call.root == batch->comm->rank)
            return from;
    return NULL;
}

/* A rank's sends to itself must pair up with its receives. */
static tutti_status check_own_messages(const struct batch *batch)
{
    for (const struct task *send = batch->tasks + batch->collectives, *recv = send;; send++, recv++) {
        send = next_own(batch, send, TUTTI_SEND);
        recv = next_own(batch, recv, TUTTI_RECV);
        if (!send && !recv)
            return TUTTI_OK;
        if (!send || !recv)
            return fail(TUTTI_ERROR_USAGE, "rank %d %s itself, with no %s in the same group", batch->comm->rank,
                        send ? "sends to" : "receives from", send ? "receive" : "send");
        const struct call *sent = &send->call, *received = &recv->call;
        if (sent->bytes != received->bytes || (sent->type != received->type && !sent->untyped))
            return fail(TUTTI_ERROR_USAGE, "rank %d sends itself %zu of %s, but receives %zu of %s", sent->root,
                        sent->count, tutti_type_name(sent->type), received->count, tutti_type_name(received->type));
    }
}

/* Its refusals leave the communicator usable. */
static tutti_status check_batch(const struct batch *batch)
{
    if (batch->comm->suspension.is_on)
        return comm_refuse_suspended(batch->comm);
    return batch->count > batch->collectives ? check_own_messages(batch) : TUTTI_OK;
}

static tutti_status prepare(struct batch *batch)
{
    const tutti_status status = check_batch(batch);
    if (status != TUTTI_OK)
        return status;
    for (int i = 0; i < batch->count && i <= batch->collectives && batch->status == TUTTI_OK; i++) {
        struct task *task = &batch->tasks[i];
        if (task->choice.algorithm->prepare)
            note(batch, task->choice.algorithm->prepare(&batch->comm->resources, task, batch->count - i));
    }
    return batch->status;
}

/* The batch still runs, so that its outputs are poisoned as in any failure. */
static void check_destinations(const struct batch *batch)
{
    for (const struct task *task = batch->tasks + batch->collectives; task < batch->tasks + batch->count; task++)
        if (task->call.collective == TUTTI_SEND)
            health_check_destination(batch->comm->health, task->call.root, call_signature(&task->call));
}

static tutti_status run_here(struct batch *batches, int count)
{
    tutti_status status = TUTTI_OK;
    int with_streams = 0;
    for (struct batch *batch = batches; batch < batches + count && status == TUTTI_OK; batch++) {
        if (streams_of(batch))
            status = find_capture(batch);
        if (status == TUTTI_OK)
            status = prepare(batch);
        with_streams += streams_of(batch) != NULL;
    }
    if (status != TUTTI_OK)
        return status;
    for (struct batch *batch = batches; batch < batches + count; batch++) {
        check_destinations(batch);
        regions_begin_use(batch->comm->resources.regions);
        if (batch->comm->tracing)
            begin_trace(batch);
    }
    if (with_streams)
        enqueue(batches, count);
    const uint64_t order = history_next_order();
    for (struct batch *batch = batches; batch < batches + count; batch++)
        remember(batch, order);
    if (with_streams < count)
        status = thread_pool_run(run_to_end, batches, count);
    for (struct batch *batch = batches; batch < batches + count && status != TUTTI_OK; batch++)
        if (!streams_of(batch))
            note(batch, status);
    for (struct batch *batch = batches; batch < batches + count; batch++) {
        regions_end_use(batch->comm->resources.regions, batch->capture != 0);
        if (!streams_of(batch))
            history_set_in_call(batch->comm->history, false);
        if (batch->comm->tracing)
            tracing_end(batch->comm->tracing, batch->status != TUTTI_OK);
        if (status == TUTTI_OK && batch->status != TUTTI_OK)
            status = health_status(batch->comm->health);
    }
    return status;
}

/* ---- On TUTTI_CPU_STREAM ---- */

tutti_status call_copy_shares(struct call *call, size_t ranks)
{
    size_t *copy = malloc(4 * ranks * sizeof *copy);
    if (!copy)
        return fail_system("cannot copy the counts of an all_to_all_v");
    const size_t **arrays[] = {&call->sent.counts, &call->sent.offsets, &call->received.counts,
                               &call->received.offsets};
    for (int i = 0; i < 4; i++)
        *arrays[i] = memcpy(copy + i * ranks, *arrays[i], ranks * sizeof *copy);
    return TUTTI_OK;
}

tutti_status enqueue_on_cpu(tutti_comm *comm, struct cpu_job *job)
{
    struct cpu_stream *stream = comm->cpu_stream;
    const tutti_status status = stream ? TUTTI_OK : cpu_stream_create(&stream);
    if (status == TUTTI_OK) {
        comm->cpu_stream = stream;
        cpu_stream_push(stream, job);
    }
    return status;
}

/* A batch that owns its tasks. The communicator outlives it, because destroying that drains the stream. */
struct deferred {
    struct cpu_job job;
    struct batch batch;
    struct task tasks[];
};

static void free_deferred(struct deferred *deferred)
{
    for (int i = 0; i < deferred->batch.count; i++)
        free((void *)deferred->tasks[i].call.sent.counts);
    free(deferred);
}

static bool run_deferred(struct cpu_job *job)
{
    struct deferred *deferred = (struct deferred *)job;
    const tutti_status status = run_here(&deferred->batch, 1);
    note(&deferred->batch, status);
    free_deferred(deferred);
    return status == TUTTI_OK;
}

static tutti_status defer(const struct batch *batch)
{
    tutti_comm *comm = batch->comm;
    tutti_status status = TUTTI_OK;
    struct deferred *deferred = malloc(sizeof *deferred + batch->count * sizeof *batch->tasks);
    if (!deferred)
        return fail_system("cannot enqueue %d calls", batch->count);
    deferred->job.run = run_deferred;
    deferred->batch = (struct batch){.comm = comm, .tasks = deferred->tasks, .collectives = batch->collectives};
    for (int i = 0; i < batch->count && status == TUTTI_OK; i++) {
        deferred->tasks[i] = batch->tasks[i];
        if (batch->tasks[i].call.sent.counts)
            status = call_copy_shares(&deferred->tasks[i].call, comm->size);
        deferred->batch.count += status == TUTTI_OK;
    }
    if (status != TUTTI_OK || (status = enqueue_on_cpu(comm, &deferred->job)) != TUTTI_OK)
        free_deferred(deferred);
    return status;
}

static bool all_on_cpu_stream(const struct batch *batches, int count)
{
    for (const struct batch *batch = batches; batch < batches + count; batch++)
        for (int i = 0; i < batch->count; i++)
            if (batch->tasks[i].call.stream != TUTTI_CPU_STREAM)
                return false;
    return true;
}

void batches_await_cpu(const struct batch *batches, int count)
{
    for (int i = 0; i < count; i++)
        cpu_stream_drain(batches[i].comm->cpu_stream);
}

/* ---- Either way ---- */

tutti_status batches_run(struct batch *batches, int count)
{
    if (!all_on_cpu_stream(batches, count)) {
        batches_await_cpu(batches, count);
        return run_here(batches, count);
    }
    tutti_status status = TUTTI_OK;
    for (int i = 0; i < count && status == TUTTI_OK; i++)
        status = check_batch(&batches[i]);
    for (int i = 0; i < count && status == TUTTI_OK; i++)
        note(&batches[i], status = defer(&batches[i]));
    return status;
}

tutti_status batches_estimate(struct batch *batches, int count, double *microseconds)
{
    tutti_status status = TUTTI_OK;
    batches_await_cpu(batches, count);
    *microseconds = 0;
    for (struct batch *batch = batches; batch < batches + count && status == TUTTI_OK; batch++) {
        double total = 0;
        status = prepare(batch);
        for (struct kernel_launch launch; status == TUTTI_OK && batch->done < batch->count;
             total += launch.microseconds)
            build_next(batch, &launch);
        *microseconds = total > *microseconds ? total : *microseconds;
    }
    return status;
}
