#include "init/comm.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "algo/algorithm.h"
#include "base/global_lock.h"
#include "health/signals.h"
#include "mem/windows.h"
#include "proxy/remote_port.h"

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

tutti_status comm_allocate(const char *call, struct device *device, tutti_options options,
                           struct health_callbacks callbacks, tutti_comm **allocated)
{
    tutti_comm *comm = callbacks.user = malloc(sizeof *comm);
    if (!comm || (options.name && !(options.name = strdup(options.name)))) {
        free(comm);
        return fail_system("cannot allocate a communicator");
    }
    global_lock_take(&retired_lock); /* forks are counted once it has been taken */
    *comm = (tutti_comm){call, getpid(), forks, pthread_self(), device, options, .lock = PTHREAD_MUTEX_INITIALIZER};
    global_lock_drop(&retired_lock);
    const tutti_status status = health_create(device, &comm->options, call, callbacks, &comm->health);
    if (status == TUTTI_OK) {
        *allocated = comm;
    } else {
        free((char *)options.name);
        free(comm);
    }
    return status;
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

/* This pairs with the teardown in api/comm.c: either it sees `closed`, or that sees the user. */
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

tutti_status comm_refuse(const tutti_comm *comm, const char *call)
{
    if (is_inherited(comm->generation))
        return refuse_inherited(call);
    return fail(TUTTI_ERROR_ABORTED, "%s: the communicator was destroyed or aborted", call);
}

tutti_status comm_refuse_suspended(const tutti_comm *comm)
{
    return fail(TUTTI_ERROR_USAGE, "rank %d has suspended its communicator; resume it first", comm->rank);
}

tutti_status comm_enter(tutti_comm *comm, const char *call)
{
    if (!comm)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: comm is NULL", call);
    if (!comm_hold(comm))
        return comm_refuse(comm, call);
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

void comm_release(tutti_comm *comm, const char *how)
{
    health_poll(comm->health);
    signals_close(comm->signals);
    windows_stop(comm->windows);
    regions_stop(comm->resources.regions);
    targets_close(&comm->targets);
    health_unlist(comm->health);
    bootstrap_leave(comm->bootstrap, how);
    regions_destroy(comm->resources.regions);
    free(comm->windows);
    remote_port_close(comm->remote_port);
    window_free(&comm->nvls);
    free(comm->nvls_refusal);
    window_free(&comm->heaps);
    suspension_free(&comm->suspension);
    paths_free(&comm->paths);
    algorithms_close(&comm->resources);
    health_close(comm->health);
    if (comm->queue)
        comm->device->backend->close_queue(comm->queue);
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
