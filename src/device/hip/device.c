/* HIP's devices, and launching on them. */
#include "device/hip/device.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define enter hip_enter
#define leave hip_leave
#define GPU_CALL HIP_CALL
#define GPU_ADD_DEPENDENCIES HIP_ADD_DEPENDENCIES
#include "device/gpu_backend.h"

/* Its key is its ordinal. */
struct hip_device {
    struct gpu common;
    int major, minor; /* 9 and 4 for gfx942 */
};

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
    struct hip_device *gpu = (struct hip_device *)device;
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
    HIP_TRY(status, StreamCreateWithPriority, &gpu->common.copy_stream, HIP_STREAM_NON_BLOCKING, greatest);

    const char *channels = getenv("GPU_MAX_HW_QUEUES");
    device->channels = channels ? (int)strtol(channels, NULL, 10) : 4;
    device->rdma = large_bar;
    device->prefers_fnuz = gpu->major == 9 && gpu->minor < 5;
    snprintf(device->runtime, sizeof device->runtime, "hip%d.%d", hip.version / HIP_MAJOR_UNIT,
             hip.version % HIP_MAJOR_UNIT / HIP_MINOR_UNIT);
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
    const struct hip_device chosen = {
        .common = {{.backend = &hip_backend, .ordinal = ordinal}, .key = (uint64_t)ordinal}};
    return gpu_find_or_add(&chosen.common, sizeof chosen, describe, device);
}

/* ---- Queues, streams and events ---- */

static tutti_status alloc_state(void **state, size_t bytes)
{
    return HIP_CALL(ExtMallocWithFlags, state, bytes, HIP_MALLOC_CACHED);
}

static void free_state(void *state)
{
    hip_result(hip.Free(state));
}

static tutti_status create_stream(void **stream)
{
    return HIP_CALL(StreamCreateWithFlags, stream, HIP_STREAM_NON_BLOCKING);
}

/* Streams have ids only from ROCm 7.1 on. But waiting for an event of the same stream enqueues nothing. */
static tutti_status identify_stream(void *stream, unsigned long long *id)
{
    (void)stream;
    *id = 0;
    return TUTTI_OK;
}

static tutti_status create_event(void **event)
{
    return HIP_CALL(EventCreateWithFlags, event, HIP_EVENT_UNTIMED);
}

/* launch() has bound the event to the kernel. hipEventRecord() would tie it to the stream too: if the user later
 * captured that stream, waiting for the event would fail, and querying it would break the capture. */
static tutti_status record_launches(void *event, void *stream)
{
    (void)event, (void)stream;
    return TUTTI_OK;
}

static tutti_status query_event(void *event)
{
    int error = hip_result(hip.EventQuery(event));
    return error == HIP_ERROR_NOT_READY ? TUTTI_IN_PROGRESS : hip_check(error, "hipEventQuery");
}

/* ---- Graphs ---- */

static tutti_status find_capture(void *stream, enum capturing *capturing, uint64_t *id)
{
    int state = NOT_CAPTURING;
    unsigned long long number = 0;
    tutti_status status = HIP_CALL(StreamGetCaptureInfo_v2, stream, &state, &number, NULL, NULL, NULL);
    *capturing = (enum capturing)state;
    *id = number;
    return status;
}

static tutti_status find_frontier(void *stream, struct frontier *frontier)
{
    int state;
    return HIP_CALL(StreamGetCaptureInfo_v2, stream, &state, NULL, &frontier->graph, &frontier->ends, &frontier->count);
}

/* Older runtimes cannot capture a wait for an event from outside, so the node is added by hand. */
static tutti_status capture_wait(void *stream, void *event)
{
    struct frontier frontier = {0};
    void *node = NULL;
    tutti_status status = find_frontier(stream, &frontier);
    HIP_TRY(status, GraphAddEventWaitNode, &node, frontier.graph, frontier.ends, frontier.count, event);
    return HIP_TRY(status, StreamUpdateCaptureDependencies, stream, &node, 1, HIP_SET_DEPENDENCIES);
}

/* The queues that this thread has begun and not ended. Its launches at other times take no part in any order. */
static _Thread_local int begun;

static tutti_status begin_counted(struct queue *queue, void *stream, uint64_t capture, bool mixing)
{
    begun++;
    return begin(queue, stream, capture, mixing);
}

static tutti_status end_counted(struct queue *queue, void *stream)
{
    begun--;
    return end(queue, stream);
}

static const struct stream_functions streams = {capture_of,   begin_counted, end_counted,
                                                link_streams, side_stream,   poll_queue};

/* ---- Kernels ---- */

/* The runtime tells only the family, as in gfx94, and refuses code for another member of it. */
static tutti_status load_module(const struct hip_device *gpu, const struct module *codes, void **module)
{
    char family[32], refusal[96] = "";
    snprintf(family, sizeof family, "gfx%d%x", gpu->major, (unsigned)gpu->minor);
    for (const struct hip_code *code = codes->hip; code->target; code++) {
        if (strncmp(code->target, family, strlen(family)) != 0)
            continue;
        int error = hip_result(hip.ModuleLoadData(module, code->object));
        if (!error)
            return TUTTI_OK;
        snprintf(refusal, sizeof refusal, ": it refused those for %s with %s", code->target, hip.GetErrorName(error));
    }
    return fail(TUTTI_ERROR_UNSUPPORTED,
                "this build has no kernels for GPU %d (%s, of the family %s) under %s%s; Tutti runs on gfx90a, gfx942 "
                "and gfx950, if it is made with clang and that name in HIP_ARCHS",
                gpu->common.device.ordinal, gpu->common.device.model, family, gpu->common.device.runtime, refusal);
}

static tutti_status load_kernel(struct device *device, const struct image *image, int entry, void **module,
                                void **kernel)
{
    tutti_status status = TUTTI_OK;
    if (begins_module(image, entry))
        status = load_module((struct hip_device *)device, image->entries[entry].module, module);
    return HIP_TRY(status, ModuleGetFunction, kernel, *module, image->entries[entry].name);
}

/* The kernels count on whole waves. Where a schedule asks for less, it works with any number of threads. */
static tutti_status launch(struct queue *queue, void *stream, int kernel, struct grid grid, const void *arguments)
{
    enum { WAVE = 64 };
    const struct gpu_queue *own = gpu_queue_of(queue);
    void *function = gpu_of(queue->device)->kernels[kernel], *parameters[] = {(void *)arguments};
    const uint32_t blocks = (uint32_t)grid.blocks, threads = (uint32_t)round_up((uint64_t)grid.threads, WAVE);
    struct device_scope scope = hip_enter(queue->device, false);
    return hip_leave(
        scope, !begun || own->open
                   ? HIP_CALL(ModuleLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, NULL)
                   : HIP_CALL(ExtModuleLaunchKernel, function, blocks * threads, 1, 1, threads, 1, 1, 0, stream,
                              parameters, NULL, NULL, own->latest, 0));
}

const struct backend hip_backend = {
    .kind = TUTTI_BACKEND_HIP,
    .count = count,
    .open = open_device,
    .select = hip_enter,
    .unselect = hip_leave,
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
    .open_queue = open_queue,
    .close_queue = close_queue,
    .launch = launch,
    .record = record_event,
    .streams = &streams,
};
