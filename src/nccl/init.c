/* The ways to make a communicator from an id. */
#include <string.h>

#include "front.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(tutti_id), "an id is passed on as it is");

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    if (!id)
        return front_null(__func__, "id");
    return front_result(tutti_id_create((tutti_id *)id));
}
FRONT_TWIN(ncclGetUniqueId);

static ncclResult_t init_rank(const char *call, ncclComm_t *comm, int nranks, const ncclUniqueId *id, int rank,
                              const ncclConfig_t *config)
{
    if (!comm)
        return front_null(call, "comm");
    *comm = NULL;
    tutti_options options;
    ncclResult_t result = front_options(call, config, &options);
    if (result != ncclSuccess)
        return result;
    options.backend = front_backend();
    /* PyTorch makes no id for a communicator of one rank, and passes whatever the variable holds. */
    const tutti_id *shared_id = nranks == 1 ? NULL : (const tutti_id *)id;
    return front_result(tutti_comm_create(shared_id, rank, nranks, &options, (tutti_comm **)comm));
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank)
{
    return init_rank(__func__, comm, nranks, &id, rank, NULL);
}
FRONT_TWIN(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank, ncclConfig_t *config)
{
    return init_rank(__func__, comm, nranks, &id, rank, config);
}
FRONT_TWIN(ncclCommInitRankConfig);

/* All ranks have all the ids, so they can meet at the first. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int count, ncclUniqueId *ids,
                                      ncclConfig_t *config)
{
    if (!ids)
        return front_null(__func__, "ids");
    if (count < 1 || count > nranks)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: %d ids for %d ranks; give at least one, and at most one a rank",
                          __func__, count, nranks);
    return init_rank(__func__, comm, nranks, &ids[0], rank, config);
}
FRONT_TWIN(ncclCommInitRankScalable);

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id)
{
    return front_result(tutti_comm_grow_id(front_comm(comm), (tutti_id *)id));
}
FRONT_TWIN(ncclCommGetUniqueId);

ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *grown,
                          ncclConfig_t *config)
{
    if (!grown)
        return front_null(__func__, "the new communicator's place");
    *grown = NULL;
    if (!comm)
        return id ? init_rank(__func__, grown, nranks, id, rank, config) : front_null(__func__, "a newcomer's id");
    if (rank != -1)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: rank is %d, but a member passes -1", __func__, rank);
    tutti_options options;
    const ncclResult_t result = front_options(__func__, config, &options);
    if (result != ncclSuccess)
        return result;
    /* Unlike a split, NCCL's grow blocks as its own config says. */
    options.flags &= ~(uint64_t)TUTTI_BLOCK_AS_PARENT;
    return front_result(tutti_comm_grow(front_comm(comm), (const tutti_id *)id, nranks, config ? &options : NULL,
                                        (tutti_comm **)grown));
}
FRONT_TWIN(ncclCommGrow);

static tutti_status create_all(ncclComm_t *comms, int count, const int *devices)
{
    tutti_options options;
    tutti_id id;
    front_options(__func__, NULL, &options);
    options.backend = front_backend();
    tutti_status status = options.backend == TUTTI_BACKEND_DEFAULT ? tutti_default_backend(&options.backend) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = tutti_id_create(&id);
    if (status == TUTTI_OK)
        status = tutti_group_start();
    if (status != TUTTI_OK)
        return status;
    for (int rank = 0; rank < count && (status == TUTTI_OK || status == TUTTI_IN_PROGRESS); rank++) {
        if (options.backend != TUTTI_BACKEND_CPU)
            options.device = devices ? devices[rank] : rank;
        status = tutti_comm_create(&id, rank, count, &options, (tutti_comm **)&comms[rank]);
    }
    tutti_status ended = tutti_group_end();
    return status == TUTTI_OK || status == TUTTI_IN_PROGRESS ? ended : status;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int count, const int *devices)
{
    if (!comms)
        return front_null(__func__, "comms");
    if (count < 0)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: the count of devices is %d", __func__, count);
    for (int rank = 0; devices && rank < count; rank++)
        if (devices[rank] < 0)
            return front_fail(TUTTI_ERROR_ARGUMENT, "%s: the device of rank %d is %d", __func__, rank, devices[rank]);
    if (count == 0)
        return ncclSuccess;

    memset((void *)comms, 0, (size_t)count * sizeof(ncclComm_t));
    tutti_status status = create_all(comms, count, devices);
    /* Callers such as llama.cpp carry on without us after a failure, and free nothing. */
    for (int rank = 0; rank < count && status != TUTTI_OK && status != TUTTI_IN_PROGRESS; rank++) {
        (void)tutti_comm_abort(front_comm(comms[rank]));
        comms[rank] = NULL;
    }
    return front_result(status);
}
FRONT_TWIN(ncclCommInitAll);
