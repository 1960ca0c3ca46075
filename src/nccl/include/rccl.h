/* RCCL's interface, served by Tutti: nccl.h on HIP's streams, and a few more calls. It needs no ROCm. */
#ifndef RCCL_H_
#define RCCL_H_

#if defined(NCCL_H_) && !defined(TUTTI_RCCL)
#error "include rccl.h before nccl.h: the two differ in their type of stream"
#endif

/* Programs count on this header for HIP's, which compile only once a platform is chosen. */
#if (defined(__HIP__) || defined(__HIP_PLATFORM_AMD__)) && __has_include(<hip/hip_runtime.h>)
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
typedef struct ihipStream_t *hipStream_t;
#endif

#define TUTTI_RCCL 1
#include "nccl.h"

#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1

/* As in RCCL, these are the FNUZ encodings on gfx90a and gfx942, and OCP's on gfx950. On the CPU they are FNUZ. */
#define ncclFp8E4M3 ncclFloat8e4m3
#define ncclFp8E5M2 ncclFloat8e5m2

#ifdef __cplusplus
extern "C" {
#endif

/* RCCL's spelling of ncclAlltoAll(). */
ncclResult_t ncclAllToAll(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                          hipStream_t stream);

/* Counts and offsets are host arrays with an entry for each rank, in elements. RCCL has used both spellings. */
ncclResult_t ncclAllToAllv(const void *send, const size_t send_counts[], const size_t send_offsets[], void *recv,
                           const size_t recv_counts[], const size_t recv_offsets[], ncclDataType_t type,
                           ncclComm_t comm, hipStream_t stream);
extern __typeof__(ncclAllToAllv) ncclAlltoAllv;

/* Loads and proves an MSCCL algorithm, an MSCCL++ execution plan, or a plan in Tutti's own form. */
typedef int mscclAlgoHandle_t;
ncclResult_t mscclLoadAlgo(const char *path, mscclAlgoHandle_t *handle, int rank);

/* One call of the algorithm's collective. No collective that can be loaded uses the four arrays or `peer`. */
ncclResult_t mscclRunAlgo(const void *send, const size_t send_counts[], const size_t send_offsets[], void *recv,
                          const size_t recv_counts[], const size_t recv_offsets[], size_t count, ncclDataType_t type,
                          int root, int peer, ncclRedOp_t op, mscclAlgoHandle_t handle, ncclComm_t comm,
                          hipStream_t stream);

/* Calls already made with it are unaffected. */
ncclResult_t mscclUnloadAlgo(mscclAlgoHandle_t handle);

extern __typeof__(mscclLoadAlgo) pmscclLoadAlgo;
extern __typeof__(mscclRunAlgo) pmscclRunAlgo;
extern __typeof__(mscclUnloadAlgo) pmscclUnloadAlgo;
extern __typeof__(ncclAllToAll) pncclAllToAll;
extern __typeof__(ncclAllToAllv) pncclAllToAllv;
extern __typeof__(ncclAlltoAllv) pncclAlltoAllv;

#ifdef __cplusplus
}
#endif

#endif
