#include "api/enqueue.h"

#include "device/cpu/thread_pool.h"
#include "health/health.h"
#include "health/history.h"
#include "health/tracing.h"
#include "mem/regions.h"
#include "proxy/dock.h"

static bool next_launch(struct job *job, struct kernel_launch *launch)
{
    if (job->done < job->collectives) {
        const struct request *next = job->requests + job->done;
        job->done += next->collective == TUTTI_ALL_TO_ALL_V ? flows_build_all_to_all(next, &job->place, launch)
                                                            : work_build(next, job->collectives - job->done, launch);
        return true;
    }
    return flows_build(&job->flows, launch);
}

/* The peers count on every launch, so one that cannot be made fails the communicator. */
static void note(struct job *job, tutti_status status)
{
    if (status == TUTTI_OK || job->status != TUTTI_OK)
        return;
    job->status = status;
    health_fail(job->comm->health, status, tutti_last_error());
}

/* Makes the job's next launch. False if there is none. */
static bool step(struct job *job)
{
    tutti_comm *comm = job->comm;
    struct kernel_launch launch;
    if (job->status != TUTTI_OK || !next_launch(job, &launch))
        return false;
    if (launch.grid.blocks) {
        uint64_t launches = atomic_load_explicit(&comm->launches, memory_order_relaxed);
        atomic_store_explicit(&comm->launches, launches + 1, memory_order_relaxed);
        if (comm->dock && comm_is_asynchronous(comm))
            dock_expect(comm->dock, launches + 1, job->capture);
        note(job, comm->device->backend->launch(comm->queue, job->stream, launch.kernel, launch.grid, &launch.staged));
    }
    return true;
}

/* ---- With streams ---- */

static const struct stream_functions *streams_of(const struct job *job)
{
    return job->comm->device->backend->streams;
}

/* Whether request i is the first of the job's on its stream. */
static bool opens_stream(const struct job *job, int i)
{
    for (int earlier = i - 1; earlier >= 0; earlier--)
        if (job->requests[earlier].stream == job->requests[i].stream)
            return false;
    return true;
}

static tutti_status find_capture(struct job *job)
{
    tutti_status status = streams_of(job)->capture_of(job->comm->queue, job->requests[0].stream, &job->capture);
    for (int i = 1; i < job->count && status == TUTTI_OK; i++) {
        uint64_t capture = job->capture;
        if (opens_stream(job, i))
            status = streams_of(job)->capture_of(job->comm->queue, job->requests[i].stream, &capture);
        if (status == TUTTI_OK && capture != job->capture)
            status =
                fail(TUTTI_ERROR_USAGE, "in a group, a communicator's streams must all be in one capture, or in none");
    }
    return status;
}

/* On one stream, two jobs would run in turn, and each might be waiting for the other. So the later one steps aside. */
static void choose_stream(struct job *jobs, int index)
{
    struct job *job = &jobs[index];
    job->stream = job->requests[0].stream;
    for (const struct job *earlier = jobs; earlier < job; earlier++) {
        if (earlier->comm->device == job->comm->device && earlier->stream == job->stream) {
            note(job, streams_of(job)->side_stream(job->comm->queue, &job->stream));
            return;
        }
    }
}

static void link_streams(struct job *job, bool before)
{
    for (int i = 0; i < job->count && job->status == TUTTI_OK; i++) {
        void *other = job->requests[i].stream;
        if (other != job->stream && opens_stream(job, i))
            note(job,
                 streams_of(job)->link(job->comm->queue, before ? other : job->stream, before ? job->stream : other));
    }
}

/* Streams may share a queue in the hardware, where what waits holds up all that follows. So every job's first kernel
 * goes in before any job's second, and whatever waits for a kernel goes in last. */
static void enqueue(struct job *jobs, int count)
{
    struct job *end = jobs + count;
    for (struct job *job = jobs; job < end; job++) {
        if (!streams_of(job))
            continue;
        choose_stream(jobs, (int)(job - jobs));
        link_streams(job, true);
        note(job, streams_of(job)->begin(job->comm->queue, job->stream, job->capture, job->comm->mixing));
    }
    for (bool more = true; more;) {
        more = false;
        for (struct job *job = jobs; job < end; job++)
            more |= streams_of(job) && step(job);
    }
    for (struct job *job = jobs; job < end; job++)
        if (streams_of(job))
            note(job, streams_of(job)->end(job->comm->queue, job->stream));
    for (struct job *job = jobs; job < end; job++)
        if (streams_of(job))
            link_streams(job, false);
}

/* ---- Without ---- */

static void run_to_end(const void *jobs, int index, int count)
{
    (void)count;
    struct job *job = (struct job *)jobs + index;
    if (streams_of(job))
        return;
    while (step(job))
        continue;
    job->status = health_status(job->comm->health);
}

static void remember(const struct job *job)
{
    for (const struct request *request = job->requests; request < job->requests + job->count; request++)
        history_add(job->comm->history, request_signature(request), request->root, job->capture != 0);
    if (!streams_of(job))
        history_set_in_call(job->comm->history, true);
}

static void begin_trace(const struct job *job)
{
    tracing_begin(job->comm->tracing, request_signature(job->requests), job->count);
    for (const struct request *request = job->requests; request < job->requests + job->count; request++)
        tracing_note_call(job->comm->tracing, request_signature(request), request->root, job->capture != 0);
}

static tutti_status prepare_messages(struct job *job)
{
    job->flows =
        (struct flows){job->requests + job->collectives, job->count - job->collectives, .in_graph = job->capture != 0};
    return flows_prepare(&job->flows);
}

/* The job still runs, so that its outputs are poisoned as in any failure. */
static void check_destinations(const struct job *job)
{
    for (const struct request *send = job->requests + job->collectives; send < job->requests + job->count; send++)
        if (send->collective == TUTTI_SEND)
            health_check_destination(job->comm->health, send->root, request_signature(send));
}

static tutti_status run(struct job *jobs, int count)
{
    tutti_status status = TUTTI_OK;
    int with_streams = 0;
    for (struct job *job = jobs; job < jobs + count && status == TUTTI_OK; job++) {
        if (streams_of(job))
            status = find_capture(job);
        if (status == TUTTI_OK)
            status = prepare_messages(job);
        with_streams += streams_of(job) != NULL;
    }
    if (status != TUTTI_OK)
        return status;
    for (struct job *job = jobs; job < jobs + count; job++) {
        check_destinations(job);
        regions_begin_use(job->comm->regions);
        if (job->comm->tracing)
            begin_trace(job);
    }
    if (with_streams)
        enqueue(jobs, count);
    for (struct job *job = jobs; job < jobs + count; job++)
        remember(job);
    if (with_streams < count)
        status = thread_pool_run(run_to_end, jobs, count);
    for (struct job *job = jobs; job < jobs + count && status != TUTTI_OK; job++)
        if (!streams_of(job))
            note(job, status);
    for (struct job *job = jobs; job < jobs + count; job++) {
        regions_end_use(job->comm->regions, job->capture != 0);
        if (!streams_of(job))
            history_set_in_call(job->comm->history, false);
        if (job->comm->tracing)
            tracing_end(job->comm->tracing, job->status != TUTTI_OK);
        if (status == TUTTI_OK && job->status != TUTTI_OK)
            status = health_status(job->comm->health);
    }
    return status;
}

tutti_status jobs_run(struct job *jobs, int count)
{
    const tutti_status status = run(jobs, count);
    for (struct job *job = jobs; job < jobs + count; job++)
        flows_finish(&job->flows);
    return status;
}

tutti_status jobs_estimate(struct job *jobs, int count, double *microseconds)
{
    tutti_status status = TUTTI_OK;
    *microseconds = 0;
    for (struct job *job = jobs; job < jobs + count && status == TUTTI_OK; job++) {
        double total = 0;
        status = prepare_messages(job);
        for (struct kernel_launch launch; status == TUTTI_OK && next_launch(job, &launch);)
            total += launch.microseconds;
        flows_finish(&job->flows);
        *microseconds = total > *microseconds ? total : *microseconds;
    }
    return status;
}
