/* AMD's HIP runtime, opened at run time, so that the build needs no ROCm. What stands here holds from ROCm 5.7 to 7.
 * It depends on nothing else of Tutti, so the command and the tests use it too. */
#ifndef TUTTI_DEVICE_HIP_RUNTIME_H
#define TUTTI_DEVICE_HIP_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

/* X(ours, AMD's name, value) */
#define HIP_CONSTANTS(X)                                                     \
    X(HIP_OK, hipSuccess, 0)                                                 \
    X(HIP_ERROR_NOT_READY, hipErrorNotReady, 600)                            \
    X(HIP_ERROR_PEER_ALREADY_ENABLED, hipErrorPeerAccessAlreadyEnabled, 704) \
    X(HIP_DEVICE_MAJOR, hipDeviceAttributeComputeCapabilityMajor, 23)        \
    X(HIP_DEVICE_MINOR, hipDeviceAttributeComputeCapabilityMinor, 61)        \
    X(HIP_DEVICE_PROCESSORS, hipDeviceAttributeMultiprocessorCount, 63)      \
    X(HIP_DEVICE_LARGE_BAR, hipDeviceAttributeIsLargeBar, 10011)             \
    X(HIP_POINTER_BUFFER_ID, HIP_POINTER_ATTRIBUTE_BUFFER_ID, 7)             \
    X(HIP_MALLOC_CACHED, hipDeviceMallocDefault, 0)                          \
    X(HIP_MALLOC_UNCACHED, hipDeviceMallocUncached, 3)                       \
    X(HIP_MANAGED_GLOBAL, hipMemAttachGlobal, 1)                             \
    X(HIP_REGISTER_MAPPED, hipHostRegisterMapped, 2)                         \
    X(HIP_COPY_ANY_WAY, hipMemcpyDefault, 4)                                 \
    X(HIP_STREAM_NON_BLOCKING, hipStreamNonBlocking, 1)                      \
    X(HIP_EVENT_UNTIMED, hipEventDisableTiming, 2)                           \
    X(HIP_CAPTURE_GLOBAL, hipStreamCaptureModeGlobal, 0)                     \
    X(HIP_CAPTURE_THREAD_LOCAL, hipStreamCaptureModeThreadLocal, 1)          \
    X(HIP_CAPTURE_RELAXED, hipStreamCaptureModeRelaxed, 2)                   \
    X(HIP_ADD_DEPENDENCIES, hipStreamAddCaptureDependencies, 0)              \
    X(HIP_SET_DEPENDENCIES, hipStreamSetCaptureDependencies, 1)

#define HIP_CONSTANT(ours, theirs, value) ours = (value),
enum { HIP_CONSTANTS(HIP_CONSTANT) };

/* A version is major * 10000000 + minor * 100000 + patch. */
enum { HIP_MAJOR_UNIT = 10000000, HIP_MINOR_UNIT = 100000, HIP_OLDEST = 5 * HIP_MAJOR_UNIT + 7 * HIP_MINOR_UNIT };

/* hipIpcMemLazyEnablePeerAccess, the one flag that opening a handle accepts. ROCm 6 changed its value. */
static inline unsigned hip_ipc_flag(int version)
{
    return version >= 6 * HIP_MAJOR_UNIT;
}

struct hip_ipc_handle {
    char bytes[64];
};

struct hip_uuid {
    char bytes[16];
};

/* Some GPUs have no UUID, and the partitions of one may share it. This mixes in the PCI address. */
static inline void hip_tell_apart(struct hip_uuid *uuid, const char *address)
{
    for (size_t i = 0; i < sizeof uuid->bytes && address[i]; i++)
        uuid->bytes[i] = (char)(uuid->bytes[i] ^ address[i]);
}

/* X(name, parameters): hip<name>, which returns an error code. Handles are plain pointers here, and enums are ints. */
// clang-format off
#define HIP_FUNCTIONS(X) \
    X(Init, (unsigned flags)) \
    X(RuntimeGetVersion, (int *version)) \
    X(GetLastError, (void)) \
    X(GetDeviceCount, (int *count)) \
    X(GetDevice, (int *device)) \
    X(SetDevice, (int device)) \
    X(DeviceGetName, (char *name, int room, int device)) \
    X(DeviceGetUuid, (struct hip_uuid *uuid, int device)) \
    X(DeviceGetPCIBusId, (char *address, int room, int device)) \
    X(DeviceGetAttribute, (int *value, int attribute, int device)) \
    X(DeviceGetStreamPriorityRange, (int *least, int *greatest)) \
    X(DeviceCanAccessPeer, (int *can, int device, int peer)) \
    X(DeviceEnablePeerAccess, (int peer, unsigned flags)) \
    X(ModuleLoadData, (void **module, const void *image)) \
    X(ModuleGetFunction, (void **function, void *module, const char *name)) \
    X(ExtModuleLaunchKernel, (void *function, uint32_t all_x, uint32_t all_y, uint32_t all_z, uint32_t block_x, \
                              uint32_t block_y, uint32_t block_z, size_t shared_bytes, void *stream, \
                              void **arguments, void **extra, void *start, void *stop, uint32_t flags)) \
    X(ModuleLaunchKernel, (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
                           unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, \
                           void **arguments, void **extra)) \
    X(MemGetInfo, (size_t *available, size_t *total)) \
    X(ExtMallocWithFlags, (void **memory, size_t bytes, unsigned flags)) \
    X(MallocManaged, (void **memory, size_t bytes, unsigned flags)) \
    X(Free, (void *memory)) \
    X(HostMalloc, (void **memory, size_t bytes, unsigned flags)) \
    X(HostFree, (void *memory)) \
    X(HostRegister, (void *host, size_t bytes, unsigned flags)) \
    X(HostUnregister, (void *host)) \
    X(HostGetDevicePointer, (void **on_device, void *host, unsigned flags)) \
    X(MemGetAddressRange, (void **base, size_t *bytes, void *address)) \
    X(PointerGetAttribute, (void *value, int attribute, void *address)) \
    X(IpcGetMemHandle, (struct hip_ipc_handle *handle, void *memory)) \
    X(IpcOpenMemHandle, (void **memory, struct hip_ipc_handle handle, unsigned flags)) \
    X(IpcCloseMemHandle, (void *memory)) \
    X(MemcpyAsync, (void *to, const void *from, size_t bytes, int way, void *stream)) \
    X(MemsetAsync, (void *to, int value, size_t bytes, void *stream)) \
    X(StreamCreateWithFlags, (void **stream, unsigned flags)) \
    X(StreamCreateWithPriority, (void **stream, unsigned flags, int priority)) \
    X(StreamDestroy, (void *stream)) \
    X(StreamQuery, (void *stream)) \
    X(StreamSynchronize, (void *stream)) \
    X(StreamWaitEvent, (void *stream, void *event, unsigned flags)) \
    X(StreamBeginCapture, (void *stream, int mode)) \
    X(StreamEndCapture, (void *stream, void **graph)) \
    X(StreamGetCaptureInfo_v2, (void *stream, int *status, unsigned long long *id, void **graph, \
                                void *const **ends, size_t *count)) \
    X(StreamUpdateCaptureDependencies, (void *stream, void **nodes, size_t count, unsigned flags)) \
    X(ThreadExchangeStreamCaptureMode, (int *mode)) \
    X(EventCreateWithFlags, (void **event, unsigned flags)) \
    X(EventRecord, (void *event, void *stream)) \
    X(EventQuery, (void *event)) \
    X(GraphInstantiateWithFlags, (void **executable, void *graph, unsigned long long flags)) \
    X(GraphLaunch, (void *executable, void *stream)) \
    X(GraphExecDestroy, (void *executable)) \
    X(GraphDestroy, (void *graph)) \
    X(GraphAddEventWaitNode, (void **node, void *graph, void *const *after, size_t count, void *event)) \
    X(GraphAddEventRecordNode, (void **node, void *graph, void *const *after, size_t count, void *event)) \
    X(GraphAddDependencies, (void *graph, void *const *from, void *const *to, size_t count)) \
    X(GraphRemoveDependencies, (void *graph, void *const *from, void *const *to, size_t count))
// clang-format on

/* Before ROCm 6.2, hipExtModuleLaunchKernel has only this name of C++'s. */
#define HIP_MANGLED_LAUNCH \
    "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j"

#define HIP_FIELD(name, parameters) int(*name) parameters; // NOLINT(bugprone-macro-parentheses)
struct hip_runtime {
    HIP_FUNCTIONS(HIP_FIELD)
    const char *(*GetErrorName)(int error);
    /* hsa_amd_portable_export_dmabuf(), of the layer below HIP. It may be NULL. */
    int (*export_dma_buf)(const void *memory, size_t bytes, int *fd, uint64_t *offset);
    int version;
};

/* Filled by hip_runtime_open(): hip.Free(...) is hipFree(...). */
extern struct hip_runtime hip;

/* Loads and initialises the runtime, once. Returns NULL, or why there is no usable one. */
const char *hip_runtime_open(void);

#endif
