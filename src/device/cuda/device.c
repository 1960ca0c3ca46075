/* CUDA's devices and their contexts, and launching on them. */
#include "device/cuda/device.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "device/engine.h"
#include "device/multicast_object.h"
#include "device/stream_operations.h"

#define enter cuda_enter
#define leave cuda_leave
#define GPU_CALL CUDA_CALL
#define GPU_ADD_DEPENDENCIES CU_STREAM_ADD_CAPTURE_DEPENDENCIES
#include "device/gpu_backend.h"

struct device_scope cuda_enter(struct device *device, bool relaxed)
{
    struct device_scope scope = {.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED, .relaxed = relaxed};
    cu.CtxGetCurrent((CUcontext *)&scope.previous_context);
    scope.moved = scope.previous_context != cuda_device_of(device)->context;
    if (scope.moved)
        cu.CtxSetCurrent(cuda_device_of(device)->context);
    if (relaxed)
        cu.ThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)&scope.capture_mode);
    return scope;
}

tutti_status cuda_leave(struct device_scope scope, tutti_status status)
{
    if (scope.relaxed)
        cu.ThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)&scope.capture_mode);
    if (scope.moved)
        cu.CtxSetCurrent(scope.previous_context);
    return status;
}

static int count(void)
{
    int count = 0;
    return !cuda_driver_open() && cu.DeviceGetCount(&count) == CUDA_SUCCESS ? count : 0;
}

static int attribute(const struct cuda_device *gpu, CUdevice_attribute which)
{
    int value = 0;
    cu.DeviceGetAttribute(&value, which, gpu->handle);
    return value;
}

/* Only a driver for CUDA 12.3 or later tells. A client finds the daemon by its control pipe. */
static bool is_under_mps(const struct cuda_device *gpu)
{
    int enabled = 0;
    if (cu.DeviceGetAttribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, gpu->handle) == CUDA_SUCCESS)
        return enabled;
    const char *folder = getenv("CUDA_MPS_PIPE_DIRECTORY");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/control", folder ? folder : "/tmp/nvidia-mps");
    return access(path, F_OK) == 0;
}

static tutti_status describe(struct device *device)
{
    struct cuda_device *gpu = cuda_device_of(device);
    device->isolated = !attribute(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    gpu->architecture = 10 * attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    device->processors = attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    device->time_sliced = !is_under_mps(gpu);
    device->rdma = attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    /* NCCL flushes before Hopper, whatever the driver says. */
    device->rdma_orders =
        gpu->architecture >= 90 &&
        attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    /* The driver has no query for it. It documents the default of 8; under MPS, 2 were counted. */
    const char *channels = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    device->channels = channels ? (int)strtol(channels, NULL, 10) : device->time_sliced ? 8 : 2;
    device->bus = (uint64_t)attribute(gpu, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID) << 20 |
                  attribute(gpu, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) << 12 |
                  attribute(gpu, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID) << 4;
    snprintf(device->runtime, sizeof device->runtime, "cuda%d.%d", CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);

    tutti_status status = TUTTI_OK;
    struct device_scope scope = cuda_enter(device, true);
    CUDA_TRY(status, DeviceGetName, device->model, sizeof device->model, gpu->handle);
    CUDA_TRY(status, DeviceGetUuid, (CUuuid *)device->uuid, gpu->handle);
    return cuda_leave(scope, status == TUTTI_OK ? create_stream(&gpu->common.copy_stream) : status);
}

/* It gets the thread's context if that is on the device, or else the primary one. We never release that: it would take
 * the memory of a program that only holds it through us. */
static tutti_status open_device(int ordinal, int fallback, struct device **device)
{
    CUdevice current = 0;
    const bool has_current = cu.CtxGetDevice(&current) == CUDA_SUCCESS;
    ordinal = ordinal != TUTTI_CURRENT_DEVICE ? ordinal : has_current ? current : fallback;
    struct cuda_device gpu = {.common.device = {.backend = &cuda_backend, .ordinal = ordinal}};
    unsigned long long id = 0;
    tutti_status status = CUDA_CALL(DeviceGet, &gpu.handle, ordinal);
    CUDA_TRY(status, CtxGetCurrent, &gpu.context);
    /* A primary context that was reset stays current, but has no id until it is retained again. */
    if (!has_current || current != gpu.handle || cu.CtxGetId(gpu.context, &id) != CUDA_SUCCESS) {
        CUDA_TRY(status, DevicePrimaryCtxRetain, &gpu.context, gpu.handle);
        CUDA_TRY(status, CtxGetId, gpu.context, &id);
    }
    gpu.common.key = id;
    return status == TUTTI_OK ? gpu_find_or_add(&gpu.common, sizeof gpu, describe, device) : status;
}

/* ---- Queues, streams and events ---- */

static tutti_status alloc_state(void **state, size_t bytes)
{
    return CUDA_CALL(MemAlloc, (CUdeviceptr *)state, bytes);
}

static void free_state(void *state)
{
    cu.MemFree((CUdeviceptr)state);
}

static tutti_status create_stream(void **stream)
{
    return CUDA_CALL(StreamCreate, (CUstream *)stream, CU_STREAM_NON_BLOCKING);
}

static tutti_status identify_stream(void *stream, unsigned long long *id)
{
    tutti_status status = CUDA_CALL(StreamGetId, stream, id);
    ++*id;
    return status;
}

static tutti_status create_event(void **event)
{
    return CUDA_CALL(EventCreate, (CUevent *)event, CU_EVENT_DISABLE_TIMING);
}

static tutti_status record_launches(void *event, void *stream)
{
    return CUDA_CALL(EventRecord, event, stream);
}

static tutti_status query_event(void *event)
{
    CUresult result = cu.EventQuery(event);
    return result == CUDA_ERROR_NOT_READY ? TUTTI_IN_PROGRESS : cuda_check(result, "cuEventQuery");
}

/* ---- Graphs ---- */

static tutti_status find_capture(void *stream, enum capturing *capturing, uint64_t *id)
{
    return CUDA_CALL(StreamGetCaptureInfo, stream, (CUstreamCaptureStatus *)capturing, id, NULL, NULL, NULL);
}

/* From CUDA 12.3 on, edges may carry data, and a query that leaves it out is then refused as lossy. */
static tutti_status find_frontier(void *stream, struct frontier *frontier)
{
    CUstreamCaptureStatus capturing;
    const CUgraphEdgeData *edges;
    CUgraph *graph = (CUgraph *)&frontier->graph;
    const CUgraphNode **ends = (const CUgraphNode **)&frontier->ends;
    return cuda_check(
        cu.StreamGetCaptureInfoWithEdges
            ? cu.StreamGetCaptureInfoWithEdges(stream, &capturing, NULL, graph, ends, &edges, &frontier->count)
            : cu.StreamGetCaptureInfo(stream, &capturing, NULL, graph, ends, &frontier->count),
        "cuStreamGetCaptureInfo");
}

static tutti_status capture_wait(void *stream, void *event)
{
    return CUDA_CALL(StreamWaitEvent, stream, event, CU_EVENT_WAIT_EXTERNAL);
}

static const struct stream_functions streams = {capture_of, begin, end, link_streams, side_stream, poll_queue};

/* ---- Kernels ---- */

static tutti_status refuse_gpu(const struct cuda_device *gpu, const struct image *image, CUresult result)
{
    const int driver = cu.version;
    char remedy[200];
    if (gpu->architecture < 80)
        snprintf(remedy, sizeof remedy, "Tutti needs sm_80 or later; TUTTI_DEVICE=cpu runs without a GPU");
    else if (driver / 1000 < CUDA_VERSION / 1000)
        snprintf(remedy, sizeof remedy,
                 "A driver loads no code of a later major release: build Tutti with a toolkit of CUDA %d (CUDA_HOME "
                 "names it), or install a driver for CUDA %d",
                 driver / 1000, CUDA_VERSION / 1000);
    else if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION || result == CUDA_ERROR_INVALID_IMAGE)
        snprintf(remedy, sizeof remedy, "Install a newer driver, or build with the driver's toolkit and CUDA_ARCHS=%d",
                 gpu->architecture);
    else
        snprintf(remedy, sizeof remedy, "Build with CUDA_ARCHS=%d", gpu->architecture);
    return fail(TUTTI_ERROR_UNSUPPORTED,
                "this build has no kernels for GPU %d (%s, sm_%d) under its driver for CUDA %d.%d: they were made by "
                "%s for %s (%s). %s",
                gpu->common.device.ordinal, gpu->common.device.model, gpu->architecture, driver / 1000,
                driver % 1000 / 10, gpu->common.device.runtime, image->cuda_archs, cuda_driver_error(result), remedy);
}

static tutti_status load_kernel(struct device *device, const struct image *image, int entry, void **module,
                                void **kernel)
{
    const CUresult result = begins_module(image, entry)
                                ? cu.ModuleLoadData((CUmodule *)module, image->entries[entry].module->cuda_fatbin)
                                : CUDA_SUCCESS;
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ||
        result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_INVALID_SOURCE || result == CUDA_ERROR_INVALID_PTX ||
        result == CUDA_ERROR_JIT_COMPILER_NOT_FOUND || result == CUDA_ERROR_JIT_COMPILATION_DISABLED)
        return refuse_gpu(cuda_device_of(device), image, result);
    tutti_status status = cuda_check(result, "cuModuleLoadData");
    CUDA_TRY(status, ModuleGetFunction, (CUfunction *)kernel, *module, image->entries[entry].name);
    /* Code that was compiled for an older GPU lacks the wait that an early launch needs. */
    int compiled_for = 0;
    if (entry == 0 &&
        CUDA_TRY(status, FuncGetAttribute, &compiled_for, CU_FUNC_ATTRIBUTE_PTX_VERSION, *kernel) == TUTTI_OK)
        cuda_device_of(device)->launches_early = compiled_for >= 90;
    return status;
}

/* From Hopper on, a kernel may be set up while the one before it drains. Ours begin by waiting for that one's end.
 * Graphs can express that only from CUDA 12.3 on, and NCCL too launches plainly under older drivers. */
static tutti_status launch(struct queue *queue, void *stream, int kernel, struct grid grid, const void *arguments)
{
    const struct cuda_device *gpu = cuda_device_of(queue->device);
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {grid.blocks, 1, 1,      grid.threads, 1,
                             1,           0, stream, &early,       gpu->launches_early && cu.version >= 12030};
    struct device_scope scope = cuda_enter(queue->device, false);
    return cuda_leave(scope,
                      CUDA_CALL(LaunchKernelEx, &config, gpu->common.kernels[kernel], (void **)&arguments, NULL));
}

const struct backend cuda_backend = {
    .kind = TUTTI_BACKEND_CUDA,
    .count = count,
    .open = open_device,
    .select = cuda_enter,
    .unselect = cuda_leave,
    .create = cuda_create,
    .identify = cuda_identify,
    .export = cuda_export,
    .import = cuda_import,
    .unmap = cuda_unmap,
    .vacate = cuda_vacate,
    .remap = cuda_remap,
    .open_to_peers = cuda_open_to_peers,
    .reaches = cuda_reaches,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .export_dma_buf = cuda_export_dma_buf,
    .create_on_fabric = cuda_create_on_fabric,
    .import_from_fabric = cuda_import_from_fabric,
    .copy = cuda_copy,
    .fill = cuda_fill,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .launch = launch,
    .record = record_event,
    .streams = &streams,
    .operations = &cuda_stream_operations,
    .engine = &cuda_engine,
    .multicast = &cuda_multicast,
};
