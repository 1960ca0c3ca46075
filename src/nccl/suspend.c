/* Suspending, and the statistics of memory. */
#include "front.h"

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    if (flags & ~NCCL_SUSPEND_MEM)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: flags is %d; the only flag is NCCL_SUSPEND_MEM", __func__, flags);
    if (!comm)
        return front_null(__func__, "comm");
    return flags ? front_result(tutti_comm_suspend(front_comm(comm))) : ncclSuccess;
}
FRONT_TWIN(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm)
{
    return front_result(tutti_comm_resume(front_comm(comm)));
}
FRONT_TWIN(ncclCommResume);

/* As in NCCL, suspending changes only the flag. */
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t statistic, uint64_t *value)
{
    if (!value)
        return front_null(__func__, "value");
    if ((unsigned)statistic > ncclStatGpuMemTotal)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: %d is no ncclCommMemStat_t", __func__, (int)statistic);
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    const tutti_status status = tutti_comm_query(front_comm(comm), &info);
    const uint64_t total = info.memory + (info.suspended ? info.suspendable : 0);
    const uint64_t values[] = {[ncclStatGpuMemSuspend] = info.suspendable,
                               [ncclStatGpuMemSuspended] = (uint64_t)info.suspended,
                               [ncclStatGpuMemPersist] = total - info.suspendable,
                               [ncclStatGpuMemTotal] = total};
    if (status == TUTTI_OK)
        *value = values[statistic];
    return front_result(status);
}
FRONT_TWIN(ncclCommMemStats);
