/* Who is lost: what survivors ask before they shrink. */
#include "health/fault.h"

/* A rank that is silent for a moment is not lost. One that has let a call time out is. */
static bool counts_the_silent(tutti_comm *comm)
{
    fault_check(comm);
    bool timed_out = atomic_load(&comm->status) == TUTTI_ERROR_TIMEOUT;
    pthread_mutex_lock(&comm->lock);
    for (int rank = 0; rank < comm->size; rank++)
        timed_out |= comm->departures[rank].failure == TUTTI_ERROR_TIMEOUT;
    pthread_mutex_unlock(&comm->lock);
    return timed_out;
}

static tutti_status enter(const char *call, tutti_comm *comm, const int *ranks, int *count)
{
    if (!ranks || !count)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", call, ranks ? "count" : "ranks");
    *count = 0;
    return comm_enter(comm, call);
}

tutti_status tutti_comm_lost(tutti_comm *comm, int *ranks, int *count)
{
    tutti_status status = enter(__func__, comm, ranks, count);
    if (status != TUTTI_OK)
        return status;
    status = bootstrap_list_lost(comm->bootstrap, counts_the_silent(comm), ranks, count);
    comm_leave(comm);
    return status;
}

tutti_status tutti_comm_agree_lost(tutti_comm *comm, int *ranks, int *count)
{
    tutti_status status = enter(__func__, comm, ranks, count);
    if (status != TUTTI_OK)
        return status;
    struct deadline deadline = deadline_after((uint64_t)(comm->options.timeout * SECOND), &comm->closed);
    status = bootstrap_agree_lost(comm->bootstrap, counts_the_silent(comm), ranks, count, deadline);
    comm_leave(comm);
    return status;
}
