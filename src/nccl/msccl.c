/* RCCL's calls for MSCCL algorithms. A handle is a place in a list of plans, and is not given out again. */
#include <pthread.h>
#include <stdlib.h>

#include "front.h"

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static tutti_plan **plans;
static int plan_count;

static ncclResult_t refuse_handle(const char *call, mscclAlgoHandle_t handle)
{
    return front_fail(TUTTI_ERROR_ARGUMENT, "%s: %d is no handle of a loaded algorithm", call, handle);
}

ncclResult_t mscclLoadAlgo(const char *path, mscclAlgoHandle_t *handle, int rank)
{
    if (!path || !handle)
        return front_null(__func__, path ? "handle" : "path");
    tutti_plan *plan = NULL;
    tutti_plan_info info = TUTTI_PLAN_INFO_INIT;
    ncclResult_t result = front_result(tutti_plan_load(path, &plan));
    if (result != ncclSuccess)
        return result;
    tutti_plan_query(plan, &info);
    pthread_rwlock_wrlock(&lock);
    tutti_plan **longer = reallocarray(plans, (size_t)plan_count + 1, sizeof *plans);
    plans = longer ? longer : plans;
    if (!longer)
        result = front_fail(TUTTI_ERROR_SYSTEM, "%s: out of memory", __func__);
    else if (info.declined)
        result = front_fail(TUTTI_ERROR_UNSUPPORTED, "%s is declined: %s", info.name, info.declined);
    else if (rank < 0 || rank >= info.ranks)
        result = front_fail(TUTTI_ERROR_ARGUMENT, "%s: rank is %d, but %s is for %d ranks", __func__, rank, info.name,
                            info.ranks);
    else
        plans[ *handle = plan_count++] = plan;
    pthread_rwlock_unlock(&lock);
    if (result != ncclSuccess)
        tutti_plan_destroy(plan);
    return result;
}
FRONT_TWIN(mscclLoadAlgo);

ncclResult_t mscclRunAlgo(const void *send, const size_t send_counts[], const size_t send_offsets[], void *recv,
                          const size_t recv_counts[], const size_t recv_offsets[], size_t count, ncclDataType_t type,
                          int root, int peer, ncclRedOp_t op, mscclAlgoHandle_t handle, ncclComm_t comm,
                          hipStream_t stream)
{
    (void)send_counts, (void)send_offsets, (void)recv_counts, (void)recv_offsets, (void)peer;
    ncclResult_t result;
    pthread_rwlock_rdlock(&lock);
    if (handle < 0 || handle >= plan_count || !plans[handle])
        result = refuse_handle(__func__, handle);
    else
        result = front_result(tutti_plan_run(front_comm(comm), plans[handle], send, recv, count, front_type(comm, type),
                                             (tutti_op)op, root, stream));
    pthread_rwlock_unlock(&lock);
    return result;
}
FRONT_TWIN(mscclRunAlgo);

ncclResult_t mscclUnloadAlgo(mscclAlgoHandle_t handle)
{
    pthread_rwlock_wrlock(&lock);
    tutti_plan *plan = handle >= 0 && handle < plan_count ? plans[handle] : NULL;
    if (plan)
        plans[handle] = NULL;
    pthread_rwlock_unlock(&lock);
    tutti_plan_destroy(plan);
    return plan ? ncclSuccess : refuse_handle(__func__, handle);
}
FRONT_TWIN(mscclUnloadAlgo);
