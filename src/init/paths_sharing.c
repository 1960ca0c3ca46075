/* Ranks that share a GPU. Their kernels wait for each other, so all must be able to run at once. */
#include "base/log.h"
#include "init/peer_info.h"

static void warn_of_time_slices(const tutti_comm *comm, const struct peer_info *infos)
{
    static atomic_bool warned;
    for (int rank = 0; rank < comm->rank && comm->device->time_sliced; rank++)
        if (share_a_device(&infos[rank], &infos[comm->rank]) && infos[rank].process != comm->process &&
            !atomic_exchange(&warned, true))
            log_alert("rank %d and rank %d share a GPU without CUDA MPS, so they take turns and every call lasts "
                      "milliseconds; `tutti run` starts MPS",
                      rank, comm->rank);
}

/* A kernel that waits holds up all that follows it in its channel. One thread's group puts every rank's kernel in
 * before any waits; several threads cannot. */
static tutti_status count_sharers(const struct peer_info *infos, int size, int rank, int *sharers)
{
    int siblings = 0, strangers = 0;
    for (const struct peer_info *card = infos; card < infos + size; card++) {
        bool shares = share_a_device(card, &infos[rank]), is_sibling = shares && card->process == infos[rank].process;
        *sharers += shares;
        siblings += is_sibling;
        strangers += is_sibling && card->creator != infos[rank].creator;
    }
    if (*sharers > infos[rank].processors)
        return fail(TUTTI_ERROR_USAGE,
                    "rank %d shares its GPU with %d others, but only %d blocks can be resident there at once", rank,
                    *sharers - 1, infos[rank].processors);
    if (strangers && siblings > infos[rank].channels)
        return fail(TUTTI_ERROR_USAGE,
                    "rank %d is one of %d threads that share a GPU, but their process has only %d channels to it, so "
                    "their kernels could not all run at once; start it with CUDA_DEVICE_MAX_CONNECTIONS=32, or on "
                    "AMD's GPUs GPU_MAX_HW_QUEUES",
                    rank, siblings, infos[rank].channels);
    return TUTTI_OK;
}

tutti_status paths_check_sharing(tutti_comm *comm)
{
    struct paths *paths = &comm->paths;
    paths->processors = INT32_MAX;
    for (int rank = 0; rank < comm->size; rank++) {
        int sharers = !comm_is_asynchronous(comm);
        tutti_status status = sharers ? TUTTI_OK : count_sharers(paths->infos, comm->size, rank, &sharers);
        if (status != TUTTI_OK)
            return status;
        paths->processors = (int)least(paths->processors, paths->infos[rank].processors / greatest(sharers, 1));
        if (rank == comm->rank)
            paths->placement.ranks_on_device = sharers;
    }
    warn_of_time_slices(comm, paths->infos);
    return TUTTI_OK;
}
