/* HIP's devices. */
#include "device/hip/device.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct device_scope hip_enter(struct device *device, bool relaxed)
{
    struct device_scope scope = {.capture_mode = HIP_CAPTURE_RELAXED, .relaxed = relaxed};
    hip.GetDevice(&scope.previous_device);
    scope.moved = scope.previous_device != device->ordinal;
    if (scope.moved)
        hip.SetDevice(device->ordinal);
    if (relaxed)
        hip.ThreadExchangeStreamCaptureMode(&scope.capture_mode);
    return scope;
}

tutti_status hip_leave(struct device_scope scope, tutti_status status)
{
    if (scope.relaxed)
        hip.ThreadExchangeStreamCaptureMode(&scope.capture_mode);
    if (scope.moved)
        hip.SetDevice(scope.previous_device);
    return status;
}

static void run_selected(struct device *device, void (*run)(void *argument), void *argument)
{
    struct device_scope scope = hip_enter(device, true);
    run(argument);
    hip_leave(scope, TUTTI_OK);
}

static int count(void)
{
    int count = 0;
    return !hip_runtime_open() && HIP_WORKS(GetDeviceCount, &count) ? count : 0;
}

static tutti_status identify_gpu(int ordinal, unsigned char uuid[16], uint64_t *bus)
{
    char address[16] = {0}; /* as in "0000:c1:00.0" */
    struct hip_uuid theirs = {0};
    tutti_status status = HIP_CALL(DeviceGetPCIBusId, address, sizeof address, ordinal);
    HIP_TRY(status, DeviceGetUuid, &theirs, ordinal);
    hip_tell_apart(&theirs, address);
    memcpy(uuid, theirs.bytes, sizeof theirs.bytes);
    *bus = 0;
    for (const char *digit = address; *digit; digit++)
        if (isxdigit((unsigned char)*digit))
            *bus = *bus << 4 | strtoul((char[]){*digit, '\0'}, NULL, 16);
    return status;
}

static bool reaches(struct device *device, const unsigned char uuid[16])
{
    int can = 1;
    for (int ordinal = 0, gpus = count(); ordinal < gpus; ordinal++) {
        unsigned char theirs[16];
        uint64_t bus;
        if (ordinal != device->ordinal && identify_gpu(ordinal, theirs, &bus) == TUTTI_OK &&
            memcmp(theirs, uuid, sizeof theirs) == 0)
            hip_result(hip.DeviceCanAccessPeer(&can, device->ordinal, ordinal));
    }
    return can;
}

static tutti_status describe(struct device *device)
{
    struct hip_device *gpu = hip_device_of(device);
    int large_bar = 0, least = 0, greatest = 0;
    struct device_scope scope = hip_enter(device, true);
    tutti_status status = identify_gpu(device->ordinal, device->uuid, &device->bus);
    HIP_TRY(status, DeviceGetName, device->model, sizeof device->model, device->ordinal);
    HIP_TRY(status, DeviceGetAttribute, &gpu->major, HIP_DEVICE_MAJOR, device->ordinal);
    HIP_TRY(status, DeviceGetAttribute, &gpu->minor, HIP_DEVICE_MINOR, device->ordinal);
    HIP_TRY(status, DeviceGetAttribute, &device->processors, HIP_DEVICE_PROCESSORS, device->ordinal);
    HIP_TRY(status, DeviceGetAttribute, &large_bar, HIP_DEVICE_LARGE_BAR, device->ordinal);
    /* Streams of one priority share a few queues in hardware, where a kernel that waits would hold up our copies. */
    HIP_TRY(status, DeviceGetStreamPriorityRange, &least, &greatest);
    HIP_TRY(status, StreamCreateWithPriority, &gpu->copy_stream, HIP_STREAM_NON_BLOCKING, greatest);

    const char *channels = getenv("GPU_MAX_HW_QUEUES");
    device->channels = channels ? (int)strtol(channels, NULL, 10) : 4;
    device->rdma = large_bar;
    device->prefers_fnuz = gpu->major == 9 && gpu->minor < 5;
    snprintf(device->runtime, sizeof device->runtime, "hip%d.%d", hip.version / HIP_MAJOR_UNIT,
             hip.version % HIP_MAJOR_UNIT / HIP_MINOR_UNIT);
    pthread_mutex_init(&gpu->lock, NULL);
    return hip_leave(scope, status);
}

/* In HIP every thread has a device, which is 0 until it chooses. So a thread on 0 counts as one that has not. */
static tutti_status open_device(int ordinal, int fallback, struct device **device)
{
    int current = 0;
    tutti_status status = HIP_CALL(GetDevice, &current);
    if (status != TUTTI_OK)
        return status;
    ordinal = ordinal != TUTTI_CURRENT_DEVICE ? ordinal : current ? current : fallback;
    const struct hip_device chosen = {.device = {.backend = &hip_backend, .ordinal = ordinal}};
    return gpu_find_or_add(&chosen.device, sizeof chosen, (uint64_t)ordinal, describe, device);
}

const struct backend hip_backend = {
    .kind = TUTTI_BACKEND_HIP,
    .count = count,
    .open = open_device,
    .run_selected = run_selected,
    .create = hip_create,
    .identify = hip_identify,
    .export = hip_export,
    .import = hip_import,
    .unmap = hip_unmap,
    .open_to_peers = hip_open_to_peers,
    .reaches = reaches,
    .pin = hip_pin,
    .unpin = hip_unpin,
    .export_dma_buf = hip_export_dma_buf,
    .copy = hip_copy,
    .fill = hip_fill,
    .open_queue = hip_open_queue,
    .close_queue = hip_close_queue,
    .launch = hip_launch,
    .streams = &hip_streams,
};
