/* Launching on an AMD GPU, and the primitives of gpu_queue.h. */
#include <stdio.h>

#include "device/hip/device.h"

#define enter hip_enter
#define leave hip_leave
#include "device/gpu_queue.h"

enum { WAVE = 64 };

static tutti_status alloc_state(void **state, size_t bytes)
{
    return HIP_CALL(ExtMallocWithFlags, state, bytes, HIP_MALLOC_CACHED);
}

static void free_state(void *state)
{
    hip_result(hip.Free(state));
}

/* ---- Streams and events ---- */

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

static tutti_status record_event(void *event, void *stream)
{
    return HIP_CALL(EventRecord, event, stream);
}

/* hip_launch() has bound the event to the kernel. hipEventRecord() would tie it to the stream too: if the user later
 * captured that stream, waiting for the event would fail, and querying it would break the capture. */
static tutti_status record_launches(void *event, void *stream)
{
    (void)event, (void)stream;
    return TUTTI_OK;
}

static tutti_status await_event(void *stream, void *event)
{
    return HIP_CALL(StreamWaitEvent, stream, event, 0);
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

static tutti_status widen_frontier(void *stream, void *node)
{
    return HIP_CALL(StreamUpdateCaptureDependencies, stream, &node, 1, HIP_ADD_DEPENDENCIES);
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

static tutti_status add_record(void *graph, void *after, void *event, void **node)
{
    return HIP_CALL(GraphAddEventRecordNode, node, graph, &after, 1, event);
}

static tutti_status move_node(void *graph, void *node, void *was_after, void *now_after)
{
    tutti_status status = HIP_CALL(GraphRemoveDependencies, graph, &was_after, &node, 1);
    return HIP_TRY(status, GraphAddDependencies, graph, &now_after, &node, 1);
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

const struct stream_functions hip_streams = {capture_of,   begin_counted, end_counted,
                                             link_streams, side_stream,   poll_queue};

/* ---- Kernels ---- */

/* The runtime tells only the family, as in gfx94, and refuses code for another member of it. */
static tutti_status load_module(struct hip_device *gpu, const struct module *codes, void **module)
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
                gpu->device.ordinal, gpu->device.model, family, gpu->device.runtime, refusal);
}

static tutti_status load(struct hip_device *gpu, const struct image *image)
{
    void *module = NULL, **kernels = calloc((size_t)image->count, sizeof *kernels);
    if (!kernels)
        return fail_system("cannot load the kernels");
    tutti_status status = TUTTI_OK;
    for (int i = 0; i < image->count && status == TUTTI_OK; i++) {
        if (begins_module(image, i))
            status = load_module(gpu, image->entries[i].module, &module);
        HIP_TRY(status, ModuleGetFunction, &kernels[i], module, image->entries[i].name);
    }
    if (status == TUTTI_OK)
        gpu->kernels = kernels;
    else
        free(kernels);
    return status;
}

tutti_status hip_open_queue(struct device *device, const struct image *image, size_t state_bytes, size_t status_bytes,
                            struct queue **queue)
{
    struct hip_device *gpu = hip_device_of(device);
    struct device_scope scope = hip_enter(device, true);
    pthread_mutex_lock(&gpu->lock);
    tutti_status status = gpu->kernels ? TUTTI_OK : load(gpu, image);
    if (status == TUTTI_OK)
        status = take_queue(device, &gpu->queues, state_bytes, status_bytes, queue);
    pthread_mutex_unlock(&gpu->lock);
    return hip_leave(scope, status);
}

void hip_close_queue(struct queue *queue)
{
    let_go(queue);
}

/* The kernels count on whole waves. Where a schedule asks for less, it works with any number of threads. */
tutti_status hip_launch(struct queue *queue, void *stream, int kernel, struct grid grid, const void *arguments)
{
    const struct gpu_queue *own = gpu_queue_of(queue);
    void *function = hip_device_of(queue->device)->kernels[kernel], *parameters[] = {(void *)arguments};
    const uint32_t blocks = (uint32_t)grid.blocks, threads = (uint32_t)round_up((uint64_t)grid.threads, WAVE);
    struct device_scope scope = hip_enter(queue->device, false);
    return hip_leave(
        scope, !begun || own->open
                   ? HIP_CALL(ModuleLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, NULL)
                   : HIP_CALL(ExtModuleLaunchKernel, function, blocks * threads, 1, 1, threads, 1, 1, 0, stream,
                              parameters, NULL, NULL, own->latest, 0));
}
