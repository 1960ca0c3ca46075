/* Registered buffers, of tutti.h. */
#include "api/group.h"
#include "init/comm.h"
#include "mem/windows.h"

tutti_status tutti_register(tutti_comm *comm, void *memory, size_t bytes, tutti_region **region)
{
    if (!region || (!memory && bytes))
        return group_note(fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", __func__, region ? "memory" : "region"));
    *region = NULL;
    const tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    *region = regions_register(windows_regions(comm->windows), (struct mapping){memory, bytes});
    comm_leave(comm);
    return TUTTI_OK;
}

tutti_status tutti_deregister(tutti_comm *comm, tutti_region *region)
{
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    if (region && !regions_deregister(windows_regions(comm->windows), region))
        status =
            fail(TUTTI_ERROR_ARGUMENT, "%s: region %p is not one of this communicator's", __func__, (void *)region);
    comm_leave(comm);
    return group_note(status);
}
