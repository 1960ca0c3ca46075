/* What NCCL and RCCL mean differently. */
#include <stdlib.h>

#include "front.h"

/* RCCL's 8-bit floats are the FNUZ encodings, except on GPUs whose instructions have the others. A query that fails
 * leaves its error to the call itself. */
static bool means_fnuz(ncclComm_t comm)
{
#ifdef FRONT_RCCL
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    return comm && tutti_comm_query(front_comm(comm), &info) == TUTTI_OK &&
           (info.prefers_fnuz || info.backend == TUTTI_BACKEND_CPU);
#else
    (void)comm;
    return false;
#endif
}

tutti_type front_rare_type(ncclComm_t comm, ncclDataType_t type)
{
    if (type == ncclFloat8e4m3)
        return means_fnuz(comm) ? TUTTI_FLOAT8_E4M3_FNUZ : TUTTI_FLOAT8_E4M3;
    if (type == ncclFloat8e5m2)
        return means_fnuz(comm) ? TUTTI_FLOAT8_E5M2_FNUZ : TUTTI_FLOAT8_E5M2;
    /* No other number is a type of theirs, so it must not pass for one of Tutti's. */
    if (!tutti_type_size((tutti_type)type))
        return (tutti_type)type;
    front_fail(TUTTI_ERROR_ARGUMENT, "type is %d, which is no ncclDataType_t", (int)type);
    return (tutti_type)-1;
}

/* With both vendors' GPUs, Tutti's default is NVIDIA's. But a program that calls RCCL has its buffers on AMD's. */
tutti_backend front_backend(void)
{
#ifdef FRONT_RCCL
    tutti_backend usual;
    int gpus = 0;
    if (!getenv("TUTTI_DEVICE") && tutti_default_backend(&usual) == TUTTI_OK && usual == TUTTI_BACKEND_CUDA &&
        tutti_device_count(TUTTI_BACKEND_HIP, &gpus) == TUTTI_OK && gpus)
        return TUTTI_BACKEND_HIP;
#endif
    return TUTTI_BACKEND_DEFAULT;
}
