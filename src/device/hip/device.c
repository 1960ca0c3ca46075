/* HIP's devices. */
#include "device/hip/device.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"

static struct hip_device *devices;

/* The fork may have copied a device's own lock held. */
static void forget_devices(void)
{
    devices = NULL;
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_devices);

struct visit hip_enter(struct device *device, bool relaxed)
{
    struct visit visit = {.mode = HIP_CAPTURE_RELAXED, .relaxed = relaxed};
    hip.GetDevice(&visit.home);
    visit.moved = visit.home != device->ordinal;
    if (visit.moved)
        hip.SetDevice(device->ordinal);
    if (relaxed)
        hip.ThreadExchangeStreamCaptureMode(&visit.mode);
    return visit;
}

tutti_status hip_leave(struct visit visit, tutti_status status)
{
    if (visit.relaxed)
        hip.ThreadExchangeStreamCaptureMode(&visit.mode);
    if (visit.moved)
        hip.SetDevice(visit.home);
    return status;
}

static void run_selected(struct device *device, void (*run)(void *argument), void *argument)
{
    struct visit visit = hip_enter(device, true);
    run(argument);
    hip_leave(visit, TUTTI_OK);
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

static tutti_status describe(struct hip_device *gpu)
{
    struct device *device = &gpu->device;
    int large_bar = 0, least = 0, greatest = 0;
    struct visit visit = hip_enter(device, true);
    tutti_status status = identify_gpu(device->ordinal, device->uuid, &device->bus);
    HIP_TRY(status, DeviceGetName, device->model, sizeof device->model, device->ordinal);
    HIP_TRY(status, DeviceGetAttribute, &gpu->major, HIP_DEVICE_MAJOR, device->ordinal);
    HIP_TRY(status, DeviceGetAttribute, &gpu->minor, HIP_DEVICE_MINOR, device->ordinal);
    HIP_TRY(status, DeviceGetAttribute, &device->processors, HIP_DEVICE_PROCESSORS, device->ordinal);
    HIP_TRY(status, DeviceGetAttribute, &large_bar, HIP_DEVICE_LARGE_BAR, device->ordinal);
    /* Streams of one priority share a few queues in hardware, where a kernel that waits would hold up the errands. */
    HIP_TRY(status, DeviceGetStreamPriorityRange, &least, &greatest);
    HIP_TRY(status, StreamCreateWithPriority, &gpu->errands, HIP_STREAM_NON_BLOCKING, greatest);

    const char *channels = getenv("GPU_MAX_HW_QUEUES");
    device->channels = channels ? (int)strtol(channels, NULL, 10) : 4;
    device->rdma = large_bar;
    device->prefers_fnuz = gpu->major == 9 && gpu->minor < 5;
    snprintf(device->runtime, sizeof device->runtime, "hip%d.%d", hip.version / HIP_MAJOR_UNIT,
             hip.version % HIP_MAJOR_UNIT / HIP_MINOR_UNIT);
    pthread_mutex_init(&gpu->lock, NULL);
    return hip_leave(visit, status);
}

static tutti_status add_device(int ordinal)
{
    struct hip_device *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return fail_system("cannot open GPU %d", ordinal);
    *gpu = (struct hip_device){.device = {.backend = &hip_backend, .ordinal = ordinal}, .next = devices};
    tutti_status status = describe(gpu);
    if (status == TUTTI_OK)
        devices = gpu;
    else
        free(gpu);
    return status;
}

/* In HIP every thread has a device, which is 0 until it chooses. So a thread on 0 counts as one that has not. */
static tutti_status open_device(int ordinal, int fallback, struct device **device)
{
    int current = 0;
    tutti_status status = HIP_CALL(GetDevice, &current);
    if (status != TUTTI_OK)
        return status;
    ordinal = ordinal != TUTTI_CURRENT_DEVICE ? ordinal : current ? current : fallback;
    global_lock_take(&lock);
    struct hip_device *gpu = devices;
    while (gpu && gpu->device.ordinal != ordinal)
        gpu = gpu->next;
    if (!gpu && (status = add_device(ordinal)) == TUTTI_OK)
        gpu = devices;
    global_lock_drop(&lock);
    if (gpu)
        *device = &gpu->device;
    return status;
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
