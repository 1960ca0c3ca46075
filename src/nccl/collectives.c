/* Collectives, their operators and groups. */
#include "front.h"

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, NCCL_STREAM stream)
{
    return front_result(
        tutti_all_reduce(front_comm(comm), send, recv, count, front_type(comm, type), front_op(op), stream));
}
FRONT_TWIN(ncclAllReduce);

ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, NCCL_STREAM stream)
{
    return front_result(
        tutti_reduce_scatter(front_comm(comm), send, recv, count, front_type(comm, type), front_op(op), stream));
}
FRONT_TWIN(ncclReduceScatter);

ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, NCCL_STREAM stream)
{
    return front_result(
        tutti_reduce(front_comm(comm), send, recv, count, front_type(comm, type), front_op(op), root, stream));
}
FRONT_TWIN(ncclReduce);

ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                           NCCL_STREAM stream)
{
    return front_result(tutti_all_gather(front_comm(comm), send, recv, count, front_type(comm, type), stream));
}
FRONT_TWIN(ncclAllGather);

ncclResult_t ncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                          NCCL_STREAM stream)
{
    return front_result(tutti_all_to_all(front_comm(comm), send, recv, count, front_type(comm, type), stream));
}
FRONT_TWIN(ncclAlltoAll);

ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           NCCL_STREAM stream)
{
    return front_result(tutti_broadcast(front_comm(comm), send, recv, count, front_type(comm, type), root, stream));
}
FRONT_TWIN(ncclBroadcast);

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, NCCL_STREAM stream)
{
    return front_result(tutti_broadcast(front_comm(comm), buffer, buffer, count, front_type(comm, type), root, stream));
}
FRONT_TWIN(ncclBcast);

ncclResult_t ncclGather(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        NCCL_STREAM stream)
{
    return front_result(tutti_gather(front_comm(comm), send, recv, count, front_type(comm, type), root, stream));
}
FRONT_TWIN(ncclGather);

ncclResult_t ncclScatter(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         NCCL_STREAM stream)
{
    return front_result(tutti_scatter(front_comm(comm), send, recv, count, front_type(comm, type), root, stream));
}
FRONT_TWIN(ncclScatter);

ncclResult_t ncclSend(const void *buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      NCCL_STREAM stream)
{
    return front_result(tutti_send(front_comm(comm), buffer, count, front_type(comm, type), peer, stream));
}
FRONT_TWIN(ncclSend);

ncclResult_t ncclRecv(void *buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, NCCL_STREAM stream)
{
    return front_result(tutti_recv(front_comm(comm), buffer, count, front_type(comm, type), peer, stream));
}
FRONT_TWIN(ncclRecv);

#ifdef FRONT_RCCL
FRONT_ALIAS(ncclAllToAll, ncclAlltoAll);
FRONT_ALIAS(pncclAllToAll, ncclAlltoAll);

ncclResult_t ncclAllToAllv(const void *send, const size_t send_counts[], const size_t send_offsets[], void *recv,
                           const size_t recv_counts[], const size_t recv_offsets[], ncclDataType_t type,
                           ncclComm_t comm, hipStream_t stream)
{
    return front_result(tutti_all_to_all_v(front_comm(comm), send, send_counts, send_offsets, recv, recv_counts,
                                           recv_offsets, front_type(comm, type), stream));
}
FRONT_TWIN(ncclAllToAllv);
FRONT_ALIAS(ncclAlltoAllv, ncclAllToAllv);
FRONT_ALIAS(pncclAlltoAllv, ncclAllToAllv);
#endif

/* ---- Operators ---- */

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    if (!op)
        return front_null(__func__, "op");
    /* PyTorch ignores our result and uses *op regardless, which must then fail rather than be a plain sum. */
    *op = ncclMaxRedOp;
    if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate)
        return front_fail(TUTTI_ERROR_ARGUMENT,
                          "%s: residence is %d; it must be ncclScalarDevice or ncclScalarHostImmediate", __func__,
                          (int)residence);
    tutti_scale_source source = residence == ncclScalarDevice ? TUTTI_SCALE_ON_DEVICE : TUTTI_SCALE_NOW;
    tutti_op made;
    tutti_status status = tutti_op_create_scaled_sum(front_comm(comm), scalar, front_type(comm, type), source, &made);
    if (status == TUTTI_OK)
        *op = (ncclRedOp_t)made;
    return front_result(status);
}
FRONT_TWIN(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    return front_result(tutti_op_destroy(front_comm(comm), (tutti_op)op));
}
FRONT_TWIN(ncclRedOpDestroy);

/* ---- Groups ---- */

ncclResult_t ncclGroupStart(void)
{
    return front_result(tutti_group_start());
}
FRONT_TWIN(ncclGroupStart);

ncclResult_t ncclGroupEnd(void)
{
    return front_result(tutti_group_end());
}
FRONT_TWIN(ncclGroupEnd);

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    const ncclSimInfo_t fresh = NCCL_SIM_INFO_INITIALIZER;
    ncclResult_t refusal = ncclSuccess;
    if (!info || info->size < sizeof fresh || info->magic != fresh.magic)
        refusal = front_fail(TUTTI_ERROR_ARGUMENT, "%s: info was not started from NCCL_SIM_INFO_INITIALIZER", __func__);

    /* The group ends in either case: left open, it would swallow this thread's later calls. */
    double microseconds = NCCL_UNDEF_FLOAT;
    tutti_status status = tutti_group_estimate(&microseconds);
    if (!info || refusal != ncclSuccess)
        return refusal;
    if (status == TUTTI_OK)
        info->estimatedTime = (float)microseconds;
    return front_result(status);
}
FRONT_TWIN(ncclGroupSimulateEnd);
