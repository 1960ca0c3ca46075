/* RCCL's calls for MSCCL algorithms. A handle is a place in a list of plans, and is not given out again. */
#include <stdlib.h>

#include "base/global_lock.h"
#include "front.h"

/* A run may wait for a rank whose thread is yet to load, so it counts as a user and does not hold the lock. */
struct msccl_entry {
    tutti_plan *plan;
    int users;
    bool loaded; /* which counts as one */
};

static struct global_lock lock = GLOBAL_LOCK_INIT(NULL);
static struct msccl_entry *entries;
static int entry_count;

/* NULL unless it is loaded. One who unloads it takes over that use. */
static tutti_plan *take(mscclAlgoHandle_t handle, bool unloads)
{
    global_lock_take(&lock);
    tutti_plan *plan = handle >= 0 && handle < entry_count && entries[handle].loaded ? entries[handle].plan : NULL;
    if (plan) {
        entries[handle].users += !unloads;
        entries[handle].loaded = !unloads;
    }
    global_lock_drop(&lock);
    return plan;
}

static void release(mscclAlgoHandle_t handle)
{
    global_lock_take(&lock);
    tutti_plan *unused = --entries[handle].users ? NULL : entries[handle].plan;
    global_lock_drop(&lock);
    tutti_plan_destroy(unused);
}

static bool add_entry(tutti_plan *plan, mscclAlgoHandle_t *handle)
{
    global_lock_take(&lock);
    struct msccl_entry *longer = reallocarray(entries, (size_t)entry_count + 1, sizeof *entries);
    if (longer) {
        entries = longer;
        *handle = entry_count++;
        entries[*handle] = (struct msccl_entry){plan, 1, true};
    }
    global_lock_drop(&lock);
    return longer;
}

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
    if (info.declined)
        result = front_fail(TUTTI_ERROR_UNSUPPORTED, "%s is declined: %s", info.name, info.declined);
    else if (rank < 0 || rank >= info.ranks)
        result = front_fail(TUTTI_ERROR_ARGUMENT, "%s: rank is %d, but %s is for %d ranks", __func__, rank, info.name,
                            info.ranks);
    else if (!add_entry(plan, handle))
        result = front_fail(TUTTI_ERROR_SYSTEM, "%s: out of memory", __func__);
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
    const tutti_plan *plan = take(handle, false);
    if (!plan)
        return refuse_handle(__func__, handle);
    const tutti_status status =
        tutti_plan_run(front_comm(comm), plan, send, recv, count, front_type(comm, type), front_op(op), root, stream);
    release(handle);
    return front_result(status);
}
FRONT_TWIN(mscclRunAlgo);

ncclResult_t mscclUnloadAlgo(mscclAlgoHandle_t handle)
{
    if (!take(handle, true))
        return refuse_handle(__func__, handle);
    release(handle);
    return ncclSuccess;
}
FRONT_TWIN(mscclUnloadAlgo);
