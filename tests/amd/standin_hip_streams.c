/* The stand-in for HIP: streams, events, launches and graphs. */
#include <stdatomic.h>
#include <stdlib.h>

#include "abi/plan.h"
#include "amd/standin_hip.h"

#define NODES(nodes) ((struct standin_node *const *)(nodes))

/* ---- Streams ---- */

int hipDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 1;
    *greatest = -1;
    return STANDIN_OK;
}

int hipStreamCreateWithFlags(void **stream, unsigned flags)
{
    HIP_RETURN(standin_create_stream(!(flags & HIP_STREAM_NON_BLOCKING), (struct standin_stream **)stream));
}

int hipStreamCreateWithPriority(void **stream, unsigned flags, int priority)
{
    (void)priority;
    return hipStreamCreateWithFlags(stream, flags);
}

int hipStreamDestroy(void *stream)
{
    HIP_RETURN(standin_destroy_stream(stream));
}

int hipStreamQuery(void *stream)
{
    HIP_RETURN(standin_await_stream(stream, true));
}

int hipStreamSynchronize(void *stream)
{
    HIP_RETURN(standin_await_stream(stream, false));
}

int hipMemcpyAsync(void *to, const void *from, size_t bytes, int way, void *stream)
{
    HIP_RETURN(way == HIP_COPY_ANY_WAY ? standin_copy(stream, to, from, bytes) : STANDIN_NOT_SUPPORTED);
}

int hipMemsetAsync(void *to, int value, size_t bytes, void *stream)
{
    HIP_RETURN(standin_fill(stream, to, value, bytes));
}

/* ---- Events ---- */

struct event {
    struct standin_event *core;
    void *_Atomic stream; /* of the last hipEventRecord(), unless that was captured */
};

static bool is_capturing(void *stream)
{
    struct standin_capture capture;
    return stream && standin_look_at_capture(stream, &capture) == STANDIN_OK && capture.status == STANDIN_CAPTURING;
}

int hipEventCreateWithFlags(void **event, unsigned flags)
{
    (void)flags;
    struct event *made = *event = calloc(1, sizeof *made);
    HIP_RETURN(made ? standin_create_event(&made->core) : STANDIN_OUT_OF_MEMORY);
}

int hipEventRecord(void *event, void *stream)
{
    struct event *own = event;
    own->stream = is_capturing(stream) ? NULL : stream;
    HIP_RETURN(standin_record(own->core, stream));
}

/* These two refuse an event whose stream is being captured, although it was recorded before that began. */
int hipEventQuery(void *event)
{
    struct event *own = event;
    HIP_RETURN(is_capturing(own->stream) ? STANDIN_CAPTURED_EVENT : standin_await_event(own->core, true));
}

int hipStreamWaitEvent(void *stream, void *event, unsigned flags)
{
    struct event *own = event;
    HIP_RETURN(flags                       ? STANDIN_INVALID_VALUE
               : is_capturing(own->stream) ? STANDIN_STREAM_CAPTURE_ISOLATION
                                           : standin_wait(stream, own->core, false));
}

/* ---- Launches ---- */

/* On AMD's GPUs, our kernels would go wrong with part of a wave, or with a heap that the cache may hold. */
int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                          void **extra)
{
    const struct function *own = function;
    if (grid_y * grid_z * block_y * block_z != 1 || shared_bytes || extra || block_x % 64 ||
        (own->has_context && is_cached(((const struct context *)arguments[0])->heap)))
        return noted(STANDIN_NOT_SUPPORTED);
    HIP_RETURN(standin_launch(stream, own->kernel, own->context, (int)grid_x, (int)block_x, arguments[0]));
}

/* Its grid is counted in threads. */
int hipExtModuleLaunchKernel(void *function, uint32_t all_x, uint32_t all_y, uint32_t all_z, uint32_t block_x,
                             uint32_t block_y, uint32_t block_z, size_t shared_bytes, void *stream, void **arguments,
                             void **extra, void *start, void *stop, uint32_t flags)
{
    if (all_x % block_x || start || flags || is_capturing(stream))
        return noted(STANDIN_NOT_SUPPORTED);
    const int result = hipModuleLaunchKernel(function, all_x / block_x, all_y, all_z, block_x, block_y, block_z,
                                             shared_bytes, stream, arguments, extra);
    return result || !stop ? result : noted(standin_record(((struct event *)stop)->core, stream));
}

/* ---- Graphs. An executable one is its graph. ---- */

int hipThreadExchangeStreamCaptureMode(int *mode)
{
    const int old = (int)standin_capture_mode;
    standin_capture_mode = (enum standin_capture_mode)mode[0];
    *mode = old;
    return STANDIN_OK;
}

int hipStreamBeginCapture(void *stream, int mode)
{
    HIP_RETURN(standin_begin_capture(stream, (enum standin_capture_mode)mode));
}

int hipStreamEndCapture(void *stream, void **graph)
{
    HIP_RETURN(standin_end_capture(stream, (struct standin_graph **)graph));
}

int hipStreamGetCaptureInfo_v2(void *stream, int *status, unsigned long long *id, void **graph, void *const **ends,
                               size_t *count)
{
    arrive();
    struct standin_capture capture = {0};
    const int result = standin_look_at_capture(stream, &capture);
    *status = (int)capture.status;
    if (capture.status != STANDIN_CAPTURING)
        return noted(result);
    if (id)
        *id = capture.id;
    if (graph)
        *graph = capture.graph;
    if (ends)
        *ends = (void *const *)capture.ends;
    if (count)
        *count = capture.count;
    return noted(result);
}

int hipStreamUpdateCaptureDependencies(void *stream, void **nodes, size_t count, unsigned flags)
{
    HIP_RETURN(standin_add_ends(stream, NODES(nodes), count, flags == HIP_SET_DEPENDENCIES));
}

int hipGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags)
{
    (void)flags;
    standin_hold_graph(*executable = graph);
    return STANDIN_OK;
}

int hipGraphLaunch(void *executable, void *stream)
{
    HIP_RETURN(standin_launch_graph(executable, stream));
}

int hipGraphDestroy(void *graph)
{
    standin_drop_graph(graph);
    return STANDIN_OK;
}

int hipGraphExecDestroy(void *executable)
{
    return hipGraphDestroy(executable);
}

int hipGraphAddEventWaitNode(void **node, void *graph, void *const *after, size_t count, void *event)
{
    HIP_RETURN(standin_add_event_node(graph, NODES(after), count, ((struct event *)event)->core, false,
                                      (struct standin_node **)node));
}

int hipGraphAddEventRecordNode(void **node, void *graph, void *const *after, size_t count, void *event)
{
    HIP_RETURN(standin_add_event_node(graph, NODES(after), count, ((struct event *)event)->core, true,
                                      (struct standin_node **)node));
}

int hipGraphAddDependencies(void *graph, void *const *from, void *const *to, size_t count)
{
    HIP_RETURN(graph && count == 1 ? standin_add_edge(*from, *to) : STANDIN_NOT_SUPPORTED);
}

int hipGraphRemoveDependencies(void *graph, void *const *from, void *const *to, size_t count)
{
    HIP_RETURN(graph && count == 1 ? standin_remove_edge(*from, *to) : STANDIN_NOT_SUPPORTED);
}
