/* The CUDA driver, opened at run time. It depends on nothing else of Tutti, so the command and the tests use it too. */
#ifndef TUTTI_DEVICE_CUDA_DRIVER_H
#define TUTTI_DEVICE_CUDA_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdbool.h>

#include "device/cuda/newer.h"

enum { CUDA_OLDEST_DRIVER = 12000 };

/* X(name, version): cu<name>, with the prototype that it got in that CUDA version, which later drivers still serve. One
 * that is newer than CUDA_OLDEST_DRIVER is NULL under a driver that lacks it. */
#define CUDA_DRIVER_FUNCTIONS(X)              \
    X(Init, 2000)                             \
    X(DriverGetVersion, 2020)                 \
    X(GetErrorName, 6000)                     \
    X(DeviceGet, 2000)                        \
    X(DeviceGetCount, 2000)                   \
    X(DeviceGetName, 2000)                    \
    X(DeviceGetUuid, 11040)                   \
    X(DeviceGetAttribute, 2000)               \
    X(DeviceGetPCIBusId, 4010)                \
    X(DeviceCanAccessPeer, 4000)              \
    X(DevicePrimaryCtxRetain, 7000)           \
    X(CtxGetCurrent, 4000)                    \
    X(CtxSetCurrent, 4000)                    \
    X(CtxCreate, 3020)                        \
    X(CtxGetId, 12000)                        \
    X(CtxGetDevice, 2000)                     \
    X(ModuleLoadData, 2000)                   \
    X(ModuleGetFunction, 2000)                \
    X(FuncGetAttribute, 2020)                 \
    X(LaunchKernelEx, 11060)                  \
    X(MemGetInfo, 3020)                       \
    X(MemAlloc, 3020)                         \
    X(MemFree, 3020)                          \
    X(MemAllocAsync, 11020)                   \
    X(MemAllocManaged, 6000)                  \
    X(MemHostAlloc, 2020)                     \
    X(MemHostRegister, 6050)                  \
    X(MemHostUnregister, 4000)                \
    X(MemHostGetDevicePointer, 3020)          \
    X(MemFreeHost, 2000)                      \
    X(MemGetAddressRange, 3020)               \
    X(MemGetAllocationGranularity, 10020)     \
    X(MemCreate, 10020)                       \
    X(MemRelease, 10020)                      \
    X(MemAddressReserve, 10020)               \
    X(MemAddressFree, 10020)                  \
    X(MemMap, 10020)                          \
    X(MemUnmap, 10020)                        \
    X(MemSetAccess, 10020)                    \
    X(MemRetainAllocationHandle, 11000)       \
    X(MemExportToShareableHandle, 10020)      \
    X(MemImportFromShareableHandle, 10020)    \
    X(MemGetHandleForAddressRange, 11070)     \
    X(MulticastGetGranularity, 12010)         \
    X(MulticastCreate, 12010)                 \
    X(MulticastAddDevice, 12010)              \
    X(MulticastBindAddr, 12010)               \
    X(MulticastUnbind, 12010)                 \
    X(PointerGetAttribute, 4000)              \
    X(MemcpyAsync, 4000)                      \
    X(MemsetD8Async, 3020)                    \
    X(StreamCreate, 2000)                     \
    X(StreamDestroy, 4000)                    \
    X(StreamQuery, 2000)                      \
    X(StreamSynchronize, 2000)                \
    X(StreamWaitEvent, 3020)                  \
    X(StreamWaitValue64, 11070)               \
    X(StreamWriteValue64, 11070)              \
    X(StreamGetId, 12000)                     \
    X(StreamBeginCapture, 10010)              \
    X(StreamEndCapture, 10000)                \
    X(StreamGetCaptureInfo, 11030)            \
    X(StreamUpdateCaptureDependencies, 11030) \
    X(ThreadExchangeStreamCaptureMode, 10010) \
    X(EventCreate, 2000)                      \
    X(EventDestroy, 4000)                     \
    X(EventRecord, 2000)                      \
    X(EventQuery, 2000)                       \
    X(GraphInstantiateWithFlags, 11040)       \
    X(GraphLaunch, 10000)                     \
    X(GraphExecDestroy, 10000)                \
    X(GraphDestroy, 10000)                    \
    X(GraphAddEventRecordNode, 11010)         \
    X(GraphAddDependencies, 10000)            \
    X(GraphRemoveDependencies, 10000)

#define CUDA_DRIVER_FIELD(name, version) PFN_cu##name##_v##version name;
struct cuda_driver {
    CUDA_DRIVER_FUNCTIONS(CUDA_DRIVER_FIELD)
    PFN_cuStreamGetCaptureInfo_v12030 StreamGetCaptureInfoWithEdges; /* may be NULL */
    int version;                                                     /* as in 12020 */
    CUresult started;                                                /* what cuInit() gave, if it was found */
};

/* Filled by cuda_driver_open(): cu.MemAlloc(...) is cuMemAlloc(...). */
extern struct cuda_driver cu;

/* Loads and initialises the driver, once. Returns NULL, or why there is no usable one. */
const char *cuda_driver_open(void);

/* Whether the reason is only its age: it has GPUs, which the program may well be using. */
bool cuda_driver_is_too_old(void);

/* As in "CUDA_ERROR_OUT_OF_MEMORY". */
const char *cuda_driver_error(CUresult result);

#endif
