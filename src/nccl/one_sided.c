/* Puts, signals and waits. */
#include "front.h"

static ncclResult_t check_signal(const char *call, int index, int context, unsigned flags)
{
    if (!index && !context && !flags)
        return ncclSuccess;
    return front_fail(TUTTI_ERROR_ARGUMENT, "%s: sigIdx is %d, ctx is %d and flags is %u, but each must be 0", call,
                      index, context, flags);
}

ncclResult_t ncclPutSignal(const void *from, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
                           size_t offset, int index, int context, unsigned flags, ncclComm_t comm, NCCL_STREAM stream)
{
    const size_t width = (unsigned)type < ncclNumTypes ? tutti_type_size((tutti_type)type) : 0;
    if (!width)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: type is %d, which is no ncclDataType_t", __func__, (int)type);
    if (count > SIZE_MAX / width)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: count is %zu, which is more than any buffer holds", __func__,
                          count);
    const ncclResult_t result = check_signal(__func__, index, context, flags);
    if (result != ncclSuccess)
        return result;
    return front_result(tutti_put(front_comm(comm), from, count * width, peer, (tutti_window *)window, offset, stream));
}
FRONT_TWIN(ncclPutSignal);

ncclResult_t ncclSignal(int peer, int index, int context, unsigned flags, ncclComm_t comm, NCCL_STREAM stream)
{
    const ncclResult_t result = check_signal(__func__, index, context, flags);
    return result == ncclSuccess ? front_result(tutti_signal(front_comm(comm), peer, stream)) : result;
}
FRONT_TWIN(ncclSignal);

/* In a group, so that none is awaited if one is refused. */
ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t *signals, ncclComm_t comm, NCCL_STREAM stream)
{
    if (!signals || count < 1)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: the list of signals is empty", __func__);
    ncclResult_t result = front_result(tutti_group_start());
    for (const ncclWaitSignalDesc_t *signal = signals; signal < signals + count && result == ncclSuccess; signal++)
        if ((result = check_signal(__func__, signal->sigIdx, signal->ctx, 0)) == ncclSuccess)
            result = front_result(tutti_wait(front_comm(comm), signal->peer, signal->opCnt, stream));
    const ncclResult_t ended = front_result(tutti_group_end());
    return result == ncclSuccess ? ended : result;
}
FRONT_TWIN(ncclWaitSignal);
