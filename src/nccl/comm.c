/* A communicator's life after init: children, queries and the ways to end. */
#include <search.h>

#include "base/global_lock.h"
#include "front.h"

/* NCCL has two states that tutti.h lacks, and only calls near a communicator's end ask about them. They are kept in
 * sets, so that a handle needs no wrapper that an abort could free under another thread's call. */
enum ending { FINALIZED, REVOKED, ENDING_COUNT };

static void *marked[ENDING_COUNT]; /* trees of search.h */
static struct global_lock marks_lock = GLOBAL_LOCK_INIT(NULL);

static int compare_handles(const void *a, const void *b)
{
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static bool is_marked(ncclComm_t comm, enum ending ending)
{
    global_lock_take(&marks_lock);
    const bool found = tfind(comm, &marked[ending], compare_handles);
    global_lock_drop(&marks_lock);
    return found;
}

static ncclResult_t add_mark(const char *call, ncclComm_t comm, enum ending ending)
{
    global_lock_take(&marks_lock);
    const bool added = tsearch(comm, &marked[ending], compare_handles);
    global_lock_drop(&marks_lock);
    return added ? ncclSuccess : front_fail(TUTTI_ERROR_SYSTEM, "%s: out of memory", call);
}

static void remove_marks(ncclComm_t comm)
{
    global_lock_take(&marks_lock);
    for (enum ending ending = 0; ending < ENDING_COUNT; ending++)
        tdelete(comm, &marked[ending], compare_handles);
    global_lock_drop(&marks_lock);
}

static ncclResult_t check_ready(const char *call, ncclComm_t comm)
{
    if (!comm)
        return front_null(call, "comm");
    if (tutti_comm_status(front_comm(comm)) == TUTTI_IN_PROGRESS)
        return front_fail(TUTTI_ERROR_ARGUMENT,
                          "%s: the communicator is not ready; poll ncclCommGetAsyncError until it is", call);
    return ncclSuccess;
}

static ncclResult_t stop_work(const char *call, ncclComm_t comm)
{
    ncclResult_t result = add_mark(call, comm, REVOKED);
    return result == ncclSuccess ? front_result(tutti_comm_revoke(front_comm(comm))) : result;
}

/* ---- Children ---- */

static ncclResult_t prepare_child(const char *call, ncclComm_t comm, ncclComm_t *child, const ncclConfig_t *config,
                                  tutti_options *options)
{
    if (!child)
        return front_null(call, "child");
    *child = NULL;
    return comm ? front_options(call, config, options) : front_null(call, "comm");
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config)
{
    tutti_options options;
    ncclResult_t result = prepare_child(__func__, comm, child, config, &options);
    if (result != ncclSuccess)
        return result;
    return front_result(tutti_comm_split(front_comm(comm), color, key, config ? &options : NULL, (tutti_comm **)child));
}
FRONT_TWIN(ncclCommSplit);

/* A bad list must not cost the parent its work, so this comes before the revoke. */
static ncclResult_t check_excluded(const char *call, const tutti_comm *comm, const int *excluded, int count)
{
    if (!excluded || count < 1)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: the list of ranks to exclude is empty", call);
    for (int i = 0; i < count; i++)
        if (excluded[i] < 0 || excluded[i] >= tutti_comm_size(comm) || excluded[i] == tutti_comm_rank(comm))
            return front_fail(TUTTI_ERROR_ARGUMENT, "%s: rank %d of %d cannot exclude rank %d; name only its peers",
                              call, tutti_comm_rank(comm), tutti_comm_size(comm), excluded[i]);
    return ncclSuccess;
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *child, ncclConfig_t *config,
                            int flags)
{
    tutti_options options;
    ncclResult_t result = prepare_child(__func__, comm, child, config, &options);
    if (result == ncclSuccess)
        result = check_excluded(__func__, front_comm(comm), excluded, count);
    if (result == ncclSuccess && (flags & NCCL_SHRINK_ABORT))
        result = stop_work(__func__, comm);
    if (result != ncclSuccess)
        return result;
    return front_result(
        tutti_comm_shrink(front_comm(comm), excluded, count, config ? &options : NULL, (tutti_comm **)child));
}
FRONT_TWIN(ncclCommShrink);

/* ---- Endings ---- */

static ncclResult_t check_open(const char *call, ncclComm_t comm)
{
    if (is_marked(comm, FINALIZED) || is_marked(comm, REVOKED))
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: the communicator was already finalized or revoked", call);
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    ncclResult_t result = check_ready(__func__, comm);
    if (result == ncclSuccess)
        result = check_open(__func__, comm);
    if (result == ncclSuccess)
        result = add_mark(__func__, comm, FINALIZED);
    return result == ncclSuccess ? front_result(tutti_comm_synchronize(front_comm(comm))) : result;
}
FRONT_TWIN(ncclCommFinalize);

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    if (!comm)
        return ncclSuccess;
    if (flags != NCCL_REVOKE_DEFAULT)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: flags is %d; it must be NCCL_REVOKE_DEFAULT", __func__, flags);
    ncclResult_t result = check_open(__func__, comm);
    return result == ncclSuccess ? stop_work(__func__, comm) : result;
}
FRONT_TWIN(ncclCommRevoke);

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    remove_marks(comm);
    return front_result(tutti_comm_destroy(front_comm(comm)));
}
FRONT_TWIN(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    remove_marks(comm);
    return comm ? front_result(tutti_comm_abort(front_comm(comm))) : ncclSuccess;
}
FRONT_TWIN(ncclCommAbort);

/* ---- Queries ---- */

/* Clients wait for a revoked communicator to report success before they shrink or destroy it. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    if (!comm || !state)
        return front_null(__func__, comm ? "state" : "comm");
    tutti_status status = tutti_comm_status(front_comm(comm));
    if (status != TUTTI_OK && status != TUTTI_IN_PROGRESS && is_marked(comm, REVOKED))
        status = TUTTI_OK;
    *state = front_result(status);
    return ncclSuccess;
}
FRONT_TWIN(ncclCommGetAsyncError);

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    if (!count)
        return front_null(__func__, "count");
    ncclResult_t result = check_ready(__func__, comm);
    if (result == ncclSuccess)
        *count = tutti_comm_size(front_comm(comm));
    return result;
}
FRONT_TWIN(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    if (!rank)
        return front_null(__func__, "rank");
    ncclResult_t result = check_ready(__func__, comm);
    if (result == ncclSuccess)
        *rank = tutti_comm_rank(front_comm(comm));
    return result;
}
FRONT_TWIN(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    if (!device)
        return front_null(__func__, "device");
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    ncclResult_t result = check_ready(__func__, comm);
    if (result == ncclSuccess)
        result = front_result(tutti_comm_query(front_comm(comm), &info));
    if (result == ncclSuccess)
        *device = info.device;
    return result;
}
FRONT_TWIN(ncclCommCuDevice);
