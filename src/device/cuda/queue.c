/* Launching on an NVIDIA GPU, and the primitives of gpu_queue.h. */
#include <stdio.h>

#include "device/cuda/device.h"

#define enter cuda_enter
#define leave cuda_leave
#include "device/gpu_queue.h"

static tutti_status alloc_state(void **state, size_t bytes)
{
    return CUDA_CALL(MemAlloc, (CUdeviceptr *)state, bytes);
}

static void free_state(void *state)
{
    cu.MemFree((CUdeviceptr)state);
}

/* ---- Streams and events ---- */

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

static tutti_status record_event(void *event, void *stream)
{
    return CUDA_CALL(EventRecord, event, stream);
}

static tutti_status record_launches(void *event, void *stream)
{
    return record_event(event, stream);
}

static tutti_status await_event(void *stream, void *event)
{
    return CUDA_CALL(StreamWaitEvent, stream, event, CU_EVENT_WAIT_DEFAULT);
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

static tutti_status widen_frontier(void *stream, void *node)
{
    return CUDA_CALL(StreamUpdateCaptureDependencies, stream, &(CUgraphNode){node}, 1,
                     CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
}

static tutti_status capture_wait(void *stream, void *event)
{
    return CUDA_CALL(StreamWaitEvent, stream, event, CU_EVENT_WAIT_EXTERNAL);
}

static tutti_status add_record(void *graph, void *after, void *event, void **node)
{
    return CUDA_CALL(GraphAddEventRecordNode, (CUgraphNode *)node, graph, &(CUgraphNode){after}, 1, event);
}

static tutti_status move_node(void *graph, void *node, void *was_after, void *now_after)
{
    CUgraphNode moved = node;
    tutti_status status = CUDA_CALL(GraphRemoveDependencies, graph, &(CUgraphNode){was_after}, &moved, 1);
    return CUDA_TRY(status, GraphAddDependencies, graph, &(CUgraphNode){now_after}, &moved, 1);
}

const struct stream_functions cuda_streams = {capture_of, begin, end, link_streams, side_stream, poll_queue};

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
                gpu->device.ordinal, gpu->device.model, gpu->architecture, driver / 1000, driver % 1000 / 10,
                gpu->device.runtime, image->cuda_archs, cuda_driver_error(result), remedy);
}

static tutti_status load_module(struct cuda_device *gpu, const struct image *image, const struct module *code,
                                CUmodule *module)
{
    CUresult result = cu.ModuleLoadData(module, code->cuda_fatbin);
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ||
        result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_INVALID_SOURCE || result == CUDA_ERROR_INVALID_PTX ||
        result == CUDA_ERROR_JIT_COMPILER_NOT_FOUND || result == CUDA_ERROR_JIT_COMPILATION_DISABLED)
        return refuse_gpu(gpu, image, result);
    return cuda_check(result, "cuModuleLoadData");
}

/* Getting a function loads it, which later, beside a waiting kernel, might never end. */
static tutti_status load(struct cuda_device *gpu, const struct image *image)
{
    CUmodule module = NULL;
    tutti_status status = TUTTI_OK;
    for (int i = 0; i < image->count && status == TUTTI_OK; i++) {
        if (begins_module(image, i))
            status = load_module(gpu, image, image->entries[i].module, &module);
        CUDA_TRY(status, ModuleGetFunction, &gpu->kernels[i], module, image->entries[i].name);
    }
    /* Code that was compiled for an older GPU lacks the wait that an early launch needs. */
    int compiled_for = 0;
    if (CUDA_TRY(status, FuncGetAttribute, &compiled_for, CU_FUNC_ATTRIBUTE_PTX_VERSION, gpu->kernels[0]) == TUTTI_OK)
        gpu->module = module;
    gpu->launches_early = compiled_for >= 90;
    return status;
}

tutti_status cuda_open_queue(struct device *device, const struct image *image, size_t state_bytes, size_t status_bytes,
                             struct queue **queue)
{
    struct cuda_device *gpu = cuda_device_of(device);
    struct device_scope scope = cuda_enter(device, true);
    pthread_mutex_lock(&gpu->lock);
    tutti_status status = gpu->module ? TUTTI_OK : load(gpu, image);
    if (status == TUTTI_OK)
        status = take_queue(device, &gpu->queues, state_bytes, status_bytes, queue);
    pthread_mutex_unlock(&gpu->lock);
    return cuda_leave(scope, status);
}

void cuda_close_queue(struct queue *queue)
{
    let_go(queue);
}

/* From Hopper on, a kernel may be set up while the one before it drains. Ours begin by waiting for that one's end.
 * Graphs can express that only from CUDA 12.3 on, and NCCL too launches plainly under older drivers. */
tutti_status cuda_launch(struct queue *queue, void *stream, int kernel, struct grid grid, const void *arguments)
{
    const struct cuda_device *gpu = cuda_device_of(queue->device);
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig launch = {grid.blocks, 1, 1,      grid.threads, 1,
                             1,           0, stream, &early,       gpu->launches_early && cu.version >= 12030};
    struct device_scope scope = cuda_enter(queue->device, false);
    tutti_status status = TUTTI_OK;
    CUDA_TRY(status, LaunchKernelEx, &launch, gpu->kernels[kernel], (void **)&arguments, NULL);
    return cuda_leave(scope, status);
}
