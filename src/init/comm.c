/* A communicator's handle: who uses it, what it says of itself, and its end. */
#include "init/comm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "algo/algorithm.h"
#include "base/sized_struct.h"
#include "base/thread.h"
#include "health/health.h"
#include "init/create.h"
#include "init/log_lines.h"
#include "init/nvls_setup.h"
#include "mem/windows.h"
#include "proxy/remote_port.h"

#define ABORT_WAIT (800 * MILLISECOND)

/* A call that races with an abort may look at the handle just after it. */
enum { RETIRED_HANDLES = 256 };

/* Only a child's first thread changes it, before there is another. */
static unsigned forks;

static void count_fork(void)
{
    forks++;
}

static struct global_lock retired_lock = GLOBAL_LOCK_INIT(count_fork);
static tutti_comm *retired[RETIRED_HANDLES];
static unsigned retired_count;

tutti_status comm_allocate(tutti_comm **comm)
{
    *comm = calloc(1, sizeof **comm);
    if (!*comm)
        return fail_system("cannot allocate a communicator");
    (*comm)->process = getpid();
    global_lock_take(&retired_lock); /* forks are counted once it has been taken */
    (*comm)->generation = forks;
    global_lock_drop(&retired_lock);
    (*comm)->creator = pthread_self();
    pthread_mutex_init(&(*comm)->lock, NULL);
    return TUTTI_OK;
}

bool is_inherited(unsigned generation)
{
    return generation != forks;
}

tutti_status refuse_inherited(const char *call)
{
    return fail(TUTTI_ERROR_USAGE, "%s: this rank is the parent process's: a forked child cannot use its communicator",
                call);
}

/* This pairs with close_comm() and await_users(): either it sees `closed`, or they see the user. */
bool comm_hold(tutti_comm *comm)
{
    if (is_inherited(comm->generation))
        return false;
    atomic_fetch_add(&comm->users, 1);
    if (!atomic_load(&comm->closed))
        return true;
    comm_leave(comm);
    return false;
}

void comm_leave(tutti_comm *comm)
{
    atomic_fetch_sub(&comm->users, 1);
}

static tutti_status refuse_hold(const tutti_comm *comm, const char *call)
{
    if (is_inherited(comm->generation))
        return refuse_inherited(call);
    return fail(TUTTI_ERROR_ABORTED, "%s: the communicator was destroyed or aborted", call);
}

tutti_status comm_enter(tutti_comm *comm, const char *call)
{
    if (!comm)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: comm is NULL", call);
    if (!comm_hold(comm))
        return refuse_hold(comm, call);
    if (atomic_load(&comm->made))
        return TUTTI_OK;
    tutti_status status = health_status(comm->health);
    if (health_is_ready(comm->health))
        return TUTTI_OK;
    if (status == TUTTI_IN_PROGRESS)
        status = fail(TUTTI_ERROR_ARGUMENT, "%s: comm is still being made; end the group, or poll its status", call);
    comm_leave(comm);
    return status;
}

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
    const tutti_comm_info own = {
        .backend = comm->device->backend->kind,
        .device = comm->device->ordinal,
        .nonblocking = comm->options.nonblocking,
        .max_blocks = comm->context.max_blocks,
        .ranks_on_device = comm->paths.placement.ranks_on_device,
        .prefers_fnuz = comm->device->prefers_fnuz,
        .memory = comm->heaps.of[comm->paths.placement.member].bytes + sizeof(struct state) +
                  comm->resources.device_bytes + (comm->remote_port ? remote_port_view(comm->remote_port)->bytes : 0) +
                  (comm->machine.has_switch ? MULTICAST_WINDOW_BYTES : 0),
        .launches = atomic_load_explicit(&comm->launches, memory_order_relaxed),
        .flags = comm->options.flags,
    };
    struct_fill(info, &own);
    comm_leave(comm);
    return TUTTI_OK;
}

/* ---- Waiting ---- */

/* A nap is a small part of the time since `start`. */
static void rest(uint64_t start)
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
    uint64_t start = clock_now();
    while (comm_is_asynchronous(comm) &&
           (status = comm->device->backend->streams->poll(comm->queue)) == TUTTI_IN_PROGRESS)
        rest(start);
    return status;
}

static void await_users(tutti_comm *comm)
{
    for (uint64_t start = clock_now(); atomic_load(&comm->users);)
        rest(start);
}

tutti_status tutti_comm_synchronize(tutti_comm *comm)
{
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return status;
    status = await_work(comm);
    if (status != TUTTI_OK)
        health_fail(comm->health, status, tutti_last_error());
    health_poll(comm->health);
    status = health_status(comm->health);
    comm_leave(comm);
    return status;
}

/* ---- The end ---- */

void comm_release(tutti_comm *comm, const char *how)
{
    const struct backend *backend = comm->device->backend;
    health_poll(comm->health);
    windows_stop(comm->windows);
    health_unlist(comm->health);
    bootstrap_leave(comm->bootstrap, how);
    windows_destroy(comm->windows);
    remote_port_close(comm->remote_port);
    nvls_stop(comm);
    window_free(&comm->heaps);
    paths_free(&comm->paths);
    algorithms_close(&comm->resources);
    health_close(comm->health);
    if (comm->queue)
        backend->close_queue(comm->queue);
    selector_destroy(comm->selector);
    free(comm->ops);
    free((char *)comm->options.name);

    global_lock_take(&retired_lock);
    tutti_comm **slot = &retired[retired_count++ % RETIRED_HANDLES];
    if (*slot)
        health_free((*slot)->health);
    free(*slot);
    *slot = comm;
    global_lock_drop(&retired_lock);
}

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
    comm->device->backend->copy(comm->device, comm->context.state->progress, failed, sizeof failed);
    health_interrupt(comm->health);
    await_work(comm);
}

static void tear_down(tutti_comm *comm, bool aborted)
{
    await_users(comm);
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
    health_poll(comm->health);
    init_jobs_stop(comm);
    pthread_t thread;
    if (thread_start(&thread, "tutti-abort", tear_down_aborted, comm) != TUTTI_OK) {
        tear_down(comm, true);
        return TUTTI_OK;
    }
    for (uint64_t start = clock_now(); clock_now() - start < ABORT_WAIT; rest(start))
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
        return refuse_hold(comm, __func__);
    stop(comm, "revoked");
    comm_leave(comm);
    return TUTTI_OK;
}
