/* Shareable memory, registration and windows. */
#include "front.h"

ncclResult_t ncclMemAlloc(void **memory, size_t bytes)
{
    if (!memory)
        return front_null(__func__, "memory");
    *memory = NULL;
    return bytes ? front_result(tutti_alloc(front_backend(), TUTTI_CURRENT_DEVICE, bytes, memory)) : ncclSuccess;
}
FRONT_TWIN(ncclMemAlloc);

ncclResult_t ncclMemFree(void *memory)
{
    return front_result(tutti_free(memory));
}
FRONT_TWIN(ncclMemFree);

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle)
{
    if (!handle)
        return front_null(__func__, "handle");
    *handle = NULL;
    return front_result(tutti_register(front_comm(comm), buffer, bytes, (tutti_region **)handle));
}
FRONT_TWIN(ncclCommRegister);

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    return front_result(tutti_deregister(front_comm(comm), handle));
}
FRONT_TWIN(ncclCommDeregister);

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags)
{
    (void)flags;
    if (!window)
        return front_null(__func__, "window");
    return front_result(tutti_window_register(front_comm(comm), buffer, bytes, (tutti_window **)window));
}
FRONT_TWIN(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window)
{
    return front_result(tutti_window_deregister(front_comm(comm), (tutti_window *)window));
}
FRONT_TWIN(ncclCommWindowDeregister);
