/* The calls of NCCL 2.29 to 2.32 that Tutti serves. nccl.h leaves them out: a program that finds version 2.28 there may
 * declare these types itself. */
#ifndef NCCL_NEWER_H_
#define NCCL_NEWER_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Growing ---- */

/* On one member, for the next grow. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);

/* Members pass their communicator and rank -1, and need no id. Newcomers pass NULL, the id and their rank. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *grown,
                          ncclConfig_t *config);

/* ---- One-sided calls, as in tutti.h. The signal's index, the context and the flags must be 0. ---- */

/* `offset` is in bytes. */
ncclResult_t ncclPutSignal(const void *from, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
                           size_t offset, int index, int context, unsigned flags, ncclComm_t comm, NCCL_STREAM stream);
ncclResult_t ncclSignal(int peer, int index, int context, unsigned flags, ncclComm_t comm, NCCL_STREAM stream);

typedef struct {
    int opCnt; /* how many more signals */
    int peer;
    int sigIdx;
    int ctx;
} ncclWaitSignalDesc_t;

ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t *signals, ncclComm_t comm, NCCL_STREAM stream);

/* ---- Suspending ---- */

#define NCCL_SUSPEND_MEM 1

/* Collective, as tutti_comm_suspend() and tutti_comm_resume(). */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);

/* But for the flag, they are bytes, and the same whether it is suspended or not. */
typedef enum {
    ncclStatGpuMemSuspend = 0,
    ncclStatGpuMemSuspended = 1,
    ncclStatGpuMemPersist = 2,
    ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t statistic, uint64_t *value);

/* ---- A config for one call ---- */

/* All ranks pass the same one. Tutti acts on minCTAs, maxCTAs, algSelection, forceAlgSelection and the event. */
typedef struct ncclCollConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    struct ncclConfigExt *ext;
    int minCTAs;
    int maxCTAs;
    int nvlsCTAs;
    int cgaClusterSize;
    const char *algSelection; /* as in "ring,tree" or "^RING_LL"; Tutti's own names serve too */
    int forceAlgSelection;    /* 0 lets a call that none of those can serve run on the automatic choice */
    int CTAPolicy;
    uint64_t userProfilerTag;
    struct CUevent_st *launchCompletionEvent; /* recorded just before the launch */
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER \
    {sizeof(ncclCollConfig_t),      \
     NCCL_API_MAGIC,                \
     23200,                         \
     NULL,                          \
     INT_MIN,                       \
     INT_MIN,                       \
     INT_MIN,                       \
     INT_MIN,                       \
     NULL,                          \
     1,                             \
     INT_MIN,                       \
     0,                             \
     NULL}

/* With a NULL `config`, each is the plain call. */
ncclResult_t ncclAllReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, NCCL_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                     ncclComm_t comm, NCCL_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                              ncclComm_t comm, NCCL_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclAllGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 NCCL_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclAlltoAllConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                                NCCL_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclBroadcastConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, NCCL_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, NCCL_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                               ncclComm_t comm, NCCL_STREAM stream, const ncclCollConfig_t *config);

/* ---- Parameters ----
 *
 * They are Tutti's settings, as they stand at the time of each call. Handles and strings last as long as the process.
 */

typedef struct ncclParamHandle *ncclParamHandle_t;

ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *key);

/* Each reads any setting whose value is an integer that fits. */
ncclResult_t ncclParamGetI8(ncclParamHandle_t handle, int8_t *value);
ncclResult_t ncclParamGetI16(ncclParamHandle_t handle, int16_t *value);
ncclResult_t ncclParamGetI32(ncclParamHandle_t handle, int32_t *value);
ncclResult_t ncclParamGetI64(ncclParamHandle_t handle, int64_t *value);
ncclResult_t ncclParamGetU8(ncclParamHandle_t handle, uint8_t *value);
ncclResult_t ncclParamGetU16(ncclParamHandle_t handle, uint16_t *value);
ncclResult_t ncclParamGetU32(ncclParamHandle_t handle, uint32_t *value);
ncclResult_t ncclParamGetU64(ncclParamHandle_t handle, uint64_t *value);

/* These read any setting as text. */
ncclResult_t ncclParamGetStr(ncclParamHandle_t handle, const char **value);
ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *length);

/* Copies an int64_t if the value is an integer, and otherwise its text with the final zero. */
ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int room, int *bytes);

ncclResult_t ncclParamGetAllParameterKeys(const char ***keys, int *count);

/* To stdout. */
void ncclParamDumpAll(void);

#ifdef __cplusplus
}
#endif

#endif
