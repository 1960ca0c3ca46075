/* CUDA's devices and their contexts. */
#include "device/cuda/device.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "device/engine.h"
#include "device/multicast_object.h"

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

static void run_selected(struct device *device, void (*run)(void *argument), void *argument)
{
    struct device_scope scope = cuda_enter(device, true);
    run(argument);
    cuda_leave(scope, TUTTI_OK);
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
    pthread_mutex_init(&gpu->lock, NULL);

    tutti_status status = TUTTI_OK;
    struct device_scope scope = cuda_enter(device, true);
    CUDA_TRY(status, DeviceGetName, device->model, sizeof device->model, gpu->handle);
    CUDA_TRY(status, DeviceGetUuid, (CUuuid *)device->uuid, gpu->handle);
    CUDA_TRY(status, StreamCreate, &gpu->copy_stream, CU_STREAM_NON_BLOCKING);
    return cuda_leave(scope, status);
}

/* The thread's context if it is on that device, or else the primary one. We never release that: it would take the
 * memory of a program that only holds it through us. */
static tutti_status choose_context(int ordinal, int fallback, struct cuda_device *gpu)
{
    CUdevice current = 0;
    bool has_current = cu.CtxGetDevice(&current) == CUDA_SUCCESS;
    gpu->device.ordinal = ordinal != TUTTI_CURRENT_DEVICE ? ordinal : has_current ? current : fallback;
    tutti_status status = TUTTI_OK;
    CUDA_TRY(status, DeviceGet, &gpu->handle, gpu->device.ordinal);
    CUDA_TRY(status, CtxGetCurrent, &gpu->context);
    /* A primary context that was reset stays current, but has no id until it is retained again. */
    if (!has_current || current != gpu->handle || cu.CtxGetId(gpu->context, &gpu->context_id) != CUDA_SUCCESS) {
        CUDA_TRY(status, DevicePrimaryCtxRetain, &gpu->context, gpu->handle);
        CUDA_TRY(status, CtxGetId, gpu->context, &gpu->context_id);
    }
    return status;
}

static tutti_status open_device(int ordinal, int fallback, struct device **device)
{
    struct cuda_device chosen = {.device.backend = &cuda_backend};
    tutti_status status = choose_context(ordinal, fallback, &chosen);
    return status == TUTTI_OK ? gpu_find_or_add(&chosen.device, sizeof chosen, chosen.context_id, describe, device)
                              : status;
}

const struct backend cuda_backend = {
    .kind = TUTTI_BACKEND_CUDA,
    .count = count,
    .open = open_device,
    .run_selected = run_selected,
    .create = cuda_create,
    .identify = cuda_identify,
    .export = cuda_export,
    .import = cuda_import,
    .unmap = cuda_unmap,
    .open_to_peers = cuda_open_to_peers,
    .reaches = cuda_reaches,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .export_dma_buf = cuda_export_dma_buf,
    .create_on_fabric = cuda_create_on_fabric,
    .import_from_fabric = cuda_import_from_fabric,
    .copy = cuda_copy,
    .fill = cuda_fill,
    .open_queue = cuda_open_queue,
    .close_queue = cuda_close_queue,
    .launch = cuda_launch,
    .streams = &cuda_streams,
    .engine = &cuda_engine,
    .multicast = &cuda_multicast,
};
