/* NCCL's interface as of 2.28.9, served by Tutti. It needs no CUDA toolkit. tutti.h gives the rules for buffers, groups
 * and arithmetic; an ncclComm_t is a tutti_comm pointer, so its queries work on one too. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#ifdef TUTTI_RCCL
#define NCCL_STREAM hipStream_t
#else
#define NCCL_STREAM cudaStream_t
/* Programs count on this header for CUDA's. */
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#if defined(__cplusplus) && CUDART_VERSION >= 11080
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif
#else
typedef struct CUstream_st *cudaStream_t;
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 28
#define NCCL_PATCH 9
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22809
/* Up to 2.8, a version had four digits. */
#define NCCL_VERSION(major, minor, patch) \
    ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + (minor) * 100 + (patch))

/* ---- Results ---- */

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6, /* a peer failed, is gone, or did not arrive in time */
    ncclInProgress = 7,  /* only from a non-blocking communicator: poll ncclCommGetAsyncError() */
    ncclNumResults = 8
} ncclResult_t;

typedef struct ncclComm *ncclComm_t;
#define NCCL_COMM_NULL NULL

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);

/* The latest error or warning in the process. `comm` is ignored. */
const char *ncclGetLastError(ncclComm_t comm);

/* Reads NCCL_DEBUG and its kin again. */
void ncclResetDebugInit(void);

/* ---- Communicators ---- */

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_API_MAGIC 0xcafebeef

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Tutti acts on blocking, minCTAs, maxCTAs and commName. The rest is accepted and has no effect. */
typedef struct ncclConfig_v22800 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking;
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;
    const char *netName;
    int splitShare;
    int trafficClass;
    const char *commName;
    int collnetEnable;
    int CTAPolicy;
    int shrinkShare;
    int nvlsCTAs;
    int nChannelsPerNetPeer;
    int nvlinkCentricSched;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER \
    {sizeof(ncclConfig_t),      \
     NCCL_API_MAGIC,            \
     NCCL_VERSION_CODE,         \
     INT_MIN,                   \
     INT_MIN,                   \
     INT_MIN,                   \
     INT_MIN,                   \
     NULL,                      \
     INT_MIN,                   \
     INT_MIN,                   \
     NULL,                      \
     INT_MIN,                   \
     INT_MIN,                   \
     INT_MIN,                   \
     INT_MIN,                   \
     INT_MIN,                   \
     INT_MIN}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id);

/* Collective, on the current device. One thread makes several ranks inside a group. `config` may be NULL. */
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank, ncclConfig_t *config);

/* Every rank passes the same `count` ids. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int count, ncclUniqueId *ids,
                                      ncclConfig_t *config);

/* All ranks at once: rank i on devices[i], or with NULL on device i. A device may repeat. The CPU ignores them. */
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int count, const int *devices);

#define NCCL_SPLIT_NOCOLOR (-1)

/* Collective. With a NULL `config`, the child has its parent's. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config);

#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1 /* first stop the parent's work, as ncclCommRevoke() does */

/* Called by the ranks that stay. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *child, ncclConfig_t *config,
                            int flags);

#define NCCL_REVOKE_DEFAULT 0

/* Stops this rank's work for good. Split, shrink, destroy and abort still work. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

/* Waits for this rank's work. Optional before ncclCommDestroy(), and allowed once. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Both free the communicator: the first waits for its work, the second stops it. NULL is allowed. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* Cheap, and allowed on any thread. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);

ncclResult_t ncclCommCount(ncclComm_t comm, int *count);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);

/* ---- Memory ---- */

/* Memory on the current device that peers can map. */
ncclResult_t ncclMemAlloc(void **memory, size_t bytes);
ncclResult_t ncclMemFree(void *memory);

/* Large calls skip staging when all ranks' buffers are registered. Memory that peers cannot map gets a NULL handle. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle);

typedef struct ncclWindow_vidmem *ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

/* The same, but the first is collective, and peers can put into the window. A kernel cannot read the handle. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);

/* ---- Types and operators ---- */

typedef enum {
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12,

    ncclChar = ncclInt8,
    ncclInt = ncclInt32,
    ncclHalf = ncclFloat16,
    ncclFloat = ncclFloat32,
    ncclDouble = ncclFloat64
} ncclDataType_t;

/* Values from ncclNumOps up are made by ncclRedOpCreatePreMulSum(). */
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum {
    ncclScalarDevice = 0,       /* read when a call runs */
    ncclScalarHostImmediate = 1 /* copied at once */
} ncclScalarResidence_t;

/* The sum of each rank's values times that rank's scalar, for one communicator and type. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Collectives ----
 *
 * Where one buffer holds a share for each rank, `count` is the elements of one share. */

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, NCCL_STREAM stream);
ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, NCCL_STREAM stream);
ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, NCCL_STREAM stream);
ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                           NCCL_STREAM stream);
ncclResult_t ncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                          NCCL_STREAM stream);
ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           NCCL_STREAM stream);
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, NCCL_STREAM stream);
ncclResult_t ncclGather(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        NCCL_STREAM stream);
ncclResult_t ncclScatter(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         NCCL_STREAM stream);
ncclResult_t ncclSend(const void *buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      NCCL_STREAM stream);
ncclResult_t ncclRecv(void *buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, NCCL_STREAM stream);

/* ---- Groups ---- */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime; /* microseconds */
} ncclSimInfo_t;

#define NCCL_UNDEF_FLOAT (-1.0f)
#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

/* Ends the group, runs nothing, and predicts its time. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info);

/* ---- Profiling ----
 *
 * A profiler defines a function itself, and reaches the library's through its twin. */

extern __typeof__(ncclGetVersion) pncclGetVersion;
extern __typeof__(ncclGetErrorString) pncclGetErrorString;
extern __typeof__(ncclGetLastError) pncclGetLastError;
extern __typeof__(ncclResetDebugInit) pncclResetDebugInit;
extern __typeof__(ncclGetUniqueId) pncclGetUniqueId;
extern __typeof__(ncclCommInitRank) pncclCommInitRank;
extern __typeof__(ncclCommInitRankConfig) pncclCommInitRankConfig;
extern __typeof__(ncclCommInitRankScalable) pncclCommInitRankScalable;
extern __typeof__(ncclCommInitAll) pncclCommInitAll;
extern __typeof__(ncclCommSplit) pncclCommSplit;
extern __typeof__(ncclCommShrink) pncclCommShrink;
extern __typeof__(ncclCommRevoke) pncclCommRevoke;
extern __typeof__(ncclCommFinalize) pncclCommFinalize;
extern __typeof__(ncclCommDestroy) pncclCommDestroy;
extern __typeof__(ncclCommAbort) pncclCommAbort;
extern __typeof__(ncclCommGetAsyncError) pncclCommGetAsyncError;
extern __typeof__(ncclCommCount) pncclCommCount;
extern __typeof__(ncclCommUserRank) pncclCommUserRank;
extern __typeof__(ncclCommCuDevice) pncclCommCuDevice;
extern __typeof__(ncclMemAlloc) pncclMemAlloc;
extern __typeof__(ncclMemFree) pncclMemFree;
extern __typeof__(ncclCommRegister) pncclCommRegister;
extern __typeof__(ncclCommDeregister) pncclCommDeregister;
extern __typeof__(ncclCommWindowRegister) pncclCommWindowRegister;
extern __typeof__(ncclCommWindowDeregister) pncclCommWindowDeregister;
extern __typeof__(ncclRedOpCreatePreMulSum) pncclRedOpCreatePreMulSum;
extern __typeof__(ncclRedOpDestroy) pncclRedOpDestroy;
extern __typeof__(ncclAllReduce) pncclAllReduce;
extern __typeof__(ncclReduceScatter) pncclReduceScatter;
extern __typeof__(ncclReduce) pncclReduce;
extern __typeof__(ncclAllGather) pncclAllGather;
extern __typeof__(ncclAlltoAll) pncclAlltoAll;
extern __typeof__(ncclBroadcast) pncclBroadcast;
extern __typeof__(ncclBcast) pncclBcast;
extern __typeof__(ncclGather) pncclGather;
extern __typeof__(ncclScatter) pncclScatter;
extern __typeof__(ncclSend) pncclSend;
extern __typeof__(ncclRecv) pncclRecv;
extern __typeof__(ncclGroupStart) pncclGroupStart;
extern __typeof__(ncclGroupEnd) pncclGroupEnd;
extern __typeof__(ncclGroupSimulateEnd) pncclGroupSimulateEnd;

#ifdef __cplusplus
}
#endif

#endif
