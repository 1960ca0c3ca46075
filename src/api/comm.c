/* The calls of tutti.h that query a communicator, wait for it, suspend it and end it. */
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "api/group.h"
#include "base/sized_struct.h"
#include "base/thread.h"
#include "device/cpu/stream.h"
#include "init/log_lines.h"
#include "init/suspend.h"

#define ABORT_WAIT (800 * MILLISECOND)

/* ---- Queries ---- */

int tutti_comm_rank(const tutti_comm *comm)
{
    return comm && atomic_load(&comm->placed) ? comm->rank : -1;
}

int tutti_comm_size(const tutti_comm *comm)
{
    return comm && atomic_load(&comm->placed) ? comm->size : -1;
}

tutti_status tutti_comm_status(tutti_comm *comm)
{
    if (!comm)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_comm_status: comm is NULL");
    if (is_inherited(comm->generation))
        return refuse_inherited(__func__);
    if (!comm_hold(comm))
        return status_repeat(TUTTI_ERROR_ABORTED, "the communicator was destroyed or aborted");
    health_poll(comm->health);
    /* Clients poll the parent to learn that its child is ready, even a parent that has failed. */
    tutti_status status = atomic_load(&comm->children_in_progress) ? TUTTI_IN_PROGRESS : health_status(comm->health);
    comm_leave(comm);
    return status;
}

tutti_status tutti_comm_query(tutti_comm *comm, tutti_comm_info *info)
{
    tutti_status status = struct_check(__func__, "info", info);
    if (status != TUTTI_OK || (status = comm_enter(comm, __func__)) != TUTTI_OK)
        return status;
    const struct footprint footprint = suspend_measure(comm);
    const tutti_comm_info own = {
        .backend = comm->device->backend->kind,
        .device = comm->device->ordinal,
        .nonblocking = comm->options.nonblocking,
        .max_blocks = comm->resources.context.max_blocks,
        .ranks_on_device = comm->paths.placement.ranks_on_device,
        .prefers_fnuz = comm->device->prefers_fnuz,
        .memory = footprint.fixed + (comm->suspension.is_on ? 0 : footprint.suspendable),
        .launches = atomic_load_explicit(&comm->launches, memory_order_relaxed),
        .flags = comm->options.flags,
        .suspendable = footprint.suspendable,
        .suspended = comm->suspension.is_on,
    };
    struct_fill(info, &own);
    comm_leave(comm);
    return TUTTI_OK;
}

/* What survivors ask before they shrink. A rank that is silent for a moment is not lost; one that has let a call time
 * out is. */
static tutti_status list_lost(const char *call, tutti_comm *comm, bool agree, int *ranks, int *count)
{
    if (!ranks || !count)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", call, ranks ? "count" : "ranks");
    *count = 0;
    tutti_status status = comm_enter(comm, call);
    if (status != TUTTI_OK)
        return status;
    const bool silent_too = health_saw_timeout(comm->health);
    const struct deadline deadline = deadline_after(comm_timeout(comm), &comm->closed);
    status = agree ? bootstrap_agree_lost(comm->bootstrap, silent_too, ranks, count, deadline)
                   : bootstrap_list_lost(comm->bootstrap, silent_too, ranks, count);
    comm_leave(comm);
    return status;
}

tutti_status tutti_comm_lost(tutti_comm *comm, int *ranks, int *count)
{
    return list_lost(__func__, comm, false, ranks, count);
}

tutti_status tutti_comm_agree_lost(tutti_comm *comm, int *ranks, int *count)
{
    return list_lost(__func__, comm, true, ranks, count);
}

/* ---- Waiting ---- */

/* Each sleep is a small part of the time since `start`. */
static void back_off(uint64_t start)
{
    uint64_t waited = clock_now() - start;
    if (waited < MILLISECOND)
        sched_yield();
    else
        clock_sleep(least(waited / 16, 2 * MILLISECOND));
}

/* Kernels obey the timeout and the abort word themselves. */
static tutti_status await_work(tutti_comm *comm)
{
    tutti_status status = TUTTI_OK;
    cpu_stream_drain(comm->cpu_stream);
    uint64_t start = clock_now();
    while (comm_is_asynchronous(comm) &&
           (status = comm->device->backend->streams->poll(comm->queue)) == TUTTI_IN_PROGRESS)
        back_off(start);
    return status;
}

static tutti_status synchronize(tutti_comm *comm)
{
    const tutti_status status = await_work(comm);
    if (status != TUTTI_OK)
        health_fail(comm->health, status, tutti_last_error());
    health_poll(comm->health);
    return health_status(comm->health);
}

tutti_status tutti_comm_synchronize(tutti_comm *comm)
{
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return status;
    status = synchronize(comm);
    comm_leave(comm);
    return status;
}

tutti_status tutti_comm_mark(tutti_comm *comm, uint64_t *mark)
{
    if (!mark)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: mark is NULL", __func__);
    const tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return status;
    *mark = cpu_stream_mark(comm->cpu_stream);
    comm_leave(comm);
    return TUTTI_OK;
}

tutti_status tutti_comm_await(tutti_comm *comm, uint64_t mark, double seconds)
{
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return status;
    if (mark > cpu_stream_mark(comm->cpu_stream)) {
        status =
            fail(TUTTI_ERROR_ARGUMENT, "%s: mark is %" PRIu64 ", which is not this communicator's", __func__, mark);
    } else {
        const uint64_t limit = seconds >= 0 && seconds < INT32_MAX ? (uint64_t)(seconds * SECOND) : CPU_NO_LIMIT;
        const enum cpu_outcome outcome = cpu_stream_await(comm->cpu_stream, mark, limit);
        status = outcome == CPU_PENDING  ? TUTTI_IN_PROGRESS
                 : outcome == CPU_FAILED ? health_status(comm->health)
                                         : TUTTI_OK;
    }
    comm_leave(comm);
    return status;
}

/* ---- Suspending ---- */

static tutti_status suspend(tutti_comm *comm, const struct step *step)
{
    if (comm->suspension.is_on)
        return fail(TUTTI_ERROR_USAGE, "%s: the communicator is suspended already", step->call);
    return suspend_begin(comm, synchronize(comm));
}

static tutti_status resume(tutti_comm *comm, const struct step *step)
{
    if (!comm->suspension.is_on)
        return fail(TUTTI_ERROR_USAGE, "%s: the communicator is not suspended", step->call);
    return suspend_end(comm, synchronize(comm));
}

tutti_status tutti_comm_suspend(tutti_comm *comm)
{
    return group_run_step(&(struct step){comm, __func__, .run = suspend});
}

tutti_status tutti_comm_resume(tutti_comm *comm)
{
    return group_run_step(&(struct step){comm, __func__, .run = resume});
}

/* ---- The end ---- */

/* A graph may be replayed after we are gone. Its kernels then find that the state is not theirs, and leave the heaps
 * alone. */
static void drain(tutti_comm *comm)
{
    if (!atomic_load(&comm->made) || !comm_is_asynchronous(comm) || await_work(comm) != TUTTI_OK)
        return;
    health_poll(comm->health);
    struct progress failed[MAX_BLOCKS];
    for (int block = 0; block < MAX_BLOCKS; block++)
        failed[block] = (struct progress){.owner = NO_OWNER, .launches = UINT64_MAX / 2};
    comm->device->backend->copy(comm->device, comm->resources.context.state->progress, failed, sizeof failed);
    health_interrupt(comm->health);
    await_work(comm);
}

static void tear_down(tutti_comm *comm, bool aborted)
{
    for (uint64_t start = clock_now(); atomic_load(&comm->users);)
        back_off(start);
    cpu_stream_destroy(atomic_exchange(&comm->cpu_stream, NULL));
    drain(comm);
    log_destroy_complete(comm, aborted);
    comm_release(comm, aborted ? "aborted its communicator" : "destroyed its communicator");
}

/* False if there is nothing to do. A forked child must not touch what is its parent's. */
static bool close_comm(tutti_comm *comm)
{
    return comm && comm->process == getpid() && !atomic_exchange(&comm->closed, true);
}

tutti_status tutti_comm_destroy(tutti_comm *comm)
{
    if (close_comm(comm)) {
        atomic_store(&comm->stop_init, true);
        tear_down(comm, false);
    }
    return TUTTI_OK;
}

/* `verb` is as in "revoked". */
static void stop(tutti_comm *comm, const char *verb)
{
    char cause[64];
    if (tutti_comm_rank(comm) >= 0)
        snprintf(cause, sizeof cause, "rank %d %s its communicator", comm->rank, verb);
    else
        snprintf(cause, sizeof cause, "the communicator was %s", verb);
    health_poll(comm->health); /* an earlier fault stays the first cause */
    health_fail(comm->health, TUTTI_ERROR_ABORTED, cause);
    atomic_store(&comm->stop_init, true);
    health_poll(comm->health); /* stops users' kernels */
}

static void *tear_down_aborted(void *comm)
{
    tear_down(comm, true);
    return NULL;
}

/* Freeing may wait for a kernel of another communicator, which may be stuck too. So a thread does it. */
tutti_status tutti_comm_abort(tutti_comm *comm)
{
    if (!close_comm(comm)) {
        /* Another thread's destroy may be waiting for work that will never end. */
        if (comm && comm->process == getpid())
            health_interrupt(comm->health);
        return TUTTI_OK;
    }
    stop(comm, "aborted");
    init_jobs_stop(comm);
    pthread_t thread;
    if (thread_start(&thread, "tutti-abort", tear_down_aborted, comm) != TUTTI_OK) {
        tear_down(comm, true);
        return TUTTI_OK;
    }
    for (uint64_t start = clock_now(); clock_now() - start < ABORT_WAIT; back_off(start))
        if (pthread_tryjoin_np(thread, NULL) == 0)
            return TUTTI_OK;
    pthread_detach(thread);
    return TUTTI_OK;
}

tutti_status tutti_comm_revoke(tutti_comm *comm)
{
    if (!comm)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_comm_revoke: comm is NULL");
    if (!comm_hold(comm))
        return comm_refuse(comm, __func__);
    stop(comm, "revoked");
    comm_leave(comm);
    return TUTTI_OK;
}
