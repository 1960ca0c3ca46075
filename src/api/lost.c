/* Who is lost: what survivors ask before they shrink. A rank that is silent for a moment is not lost; one that has let
 * a call time out is. */
#include "health/health.h"
#include "init/comm.h"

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
    status = bootstrap_list_lost(comm->bootstrap, health_saw_timeout(comm->health), ranks, count);
    comm_leave(comm);
    return status;
}

tutti_status tutti_comm_agree_lost(tutti_comm *comm, int *ranks, int *count)
{
    tutti_status status = enter(__func__, comm, ranks, count);
    if (status != TUTTI_OK)
        return status;
    struct deadline deadline = deadline_after((uint64_t)(comm->options.timeout * SECOND), &comm->closed);
    status = bootstrap_agree_lost(comm->bootstrap, health_saw_timeout(comm->health), ranks, count, deadline);
    comm_leave(comm);
    return status;
}
