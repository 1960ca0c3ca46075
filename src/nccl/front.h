/* What the files of the drop-ins share. They are compiled twice: for libnccl.so.2, and with FRONT_RCCL for
 * librccl.so.1. Handles, types and operators are those of tutti.h under other names, so calls only pass through. */
#ifndef TUTTI_NCCL_FRONT_H
#define TUTTI_NCCL_FRONT_H

#include <stdbool.h>

#include "tutti.h"

#pragma GCC visibility push(default)
#ifdef FRONT_RCCL
#include "rccl.h"
#else
#include "nccl.h"
#endif
#include "nccl_newer.h"
#pragma GCC visibility pop

/* Exports `name` as another name of `function`, which this file defines. */
#define FRONT_ALIAS(name, function) \
    extern __typeof__(function) name __attribute__((alias(#function), visibility("default")))

/* Exports the profiling twin of `function`. */
#define FRONT_TWIN(function) FRONT_ALIAS(p##function, function)

static inline tutti_comm *front_comm(ncclComm_t comm)
{
    return (tutti_comm *)comm;
}

/* Results above 7 are never returned: clients index tables with them. */
static inline ncclResult_t front_result(tutti_status status)
{
    if (status <= TUTTI_IN_PROGRESS)
        return (ncclResult_t)status;
    return status == TUTTI_ERROR_TIMEOUT ? ncclRemoteError : ncclInvalidUsage;
}

/* Logs a fault that the front found, and fails this thread's open group. Returns `status` as a result. */
__attribute__((cold, format(printf, 2, 3))) ncclResult_t front_fail(tutti_status status, const char *format, ...);

/* front_fail() for an argument that must not be NULL. */
__attribute__((cold)) ncclResult_t front_null(const char *call, const char *argument);

/* For the types from ncclFloat8e4m3 on, where the numbers part. */
tutti_type front_rare_type(ncclComm_t comm, ncclDataType_t type);

static inline tutti_type front_type(ncclComm_t comm, ncclDataType_t type)
{
    return (unsigned)type < ncclFloat8e4m3 ? (tutti_type)type : front_rare_type(comm, type);
}

/* Tutti's bitwise operators have numbers that NCCL refuses. */
static inline tutti_op front_op(ncclRedOp_t op)
{
    if ((tutti_op)op < TUTTI_AND || (tutti_op)op > TUTTI_XOR)
        return (tutti_op)op;
    front_fail(TUTTI_ERROR_ARGUMENT, "op is %d, which is no ncclRedOp_t", (int)op);
    return -1;
}

/* The back end for memory and communicators that the front makes. */
tutti_backend front_backend(void);

/* Checks a config's bounds, and gives them as Tutti has them. */
ncclResult_t front_blocks(const char *call, int min_ctas, int max_ctas, int *min_blocks, int *max_blocks);

/* Fills `options` from a config of any of NCCL's releases, or with the defaults for NULL. */
ncclResult_t front_options(const char *call, const ncclConfig_t *config, tutti_options *options);

#endif
