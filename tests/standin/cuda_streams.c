/* The stand-in for CUDA: streams, events and graphs. */
#include <stdlib.h>

#include "standin/cuda_front.h"

#define EVENT(event) ((struct standin_event *)(event))
#define GRAPH(graph) ((struct standin_graph *)(graph))
#define NODES(nodes) ((struct standin_node *const *)(nodes))

/* ---- Streams and events ---- */

static CUresult MemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    return standin_copy(STREAM(stream), (void *)to, (void *)from, bytes);
}

static CUresult MemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream)
{
    return standin_fill(STREAM(stream), (void *)to, value, bytes);
}

static CUresult StreamWriteValue64(CUstream stream, CUdeviceptr word, cuuint64_t value, unsigned flags)
{
    return flags ? CUDA_ERROR_NOT_SUPPORTED : standin_use_word(STREAM(stream), (void *)word, value, false);
}

static CUresult StreamWaitValue64(CUstream stream, CUdeviceptr word, cuuint64_t value, unsigned flags)
{
    return flags == CU_STREAM_WAIT_VALUE_EQ ? standin_use_word(STREAM(stream), (void *)word, value, true)
                                            : CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult StreamCreate(CUstream *stream, unsigned flags)
{
    return standin_create_stream(!(flags & CU_STREAM_NON_BLOCKING), (struct standin_stream **)stream);
}

static CUresult StreamDestroy(CUstream stream)
{
    return standin_destroy_stream(STREAM(stream));
}

static CUresult StreamQuery(CUstream stream)
{
    return standin_await_stream(STREAM(stream), true);
}

static CUresult StreamSynchronize(CUstream stream)
{
    return standin_await_stream(STREAM(stream), false);
}

static CUresult StreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    return standin_wait(STREAM(stream), EVENT(event), flags & CU_EVENT_WAIT_EXTERNAL);
}

static CUresult StreamGetId(CUstream stream, unsigned long long *id)
{
    return standin_identify_stream(STREAM(stream), id);
}

static CUresult EventCreate(CUevent *event, unsigned flags)
{
    (void)flags;
    return standin_create_event((struct standin_event **)event);
}

static CUresult EventRecord(CUevent event, CUstream stream)
{
    return standin_record(EVENT(event), STREAM(stream));
}

static CUresult EventQuery(CUevent event)
{
    return standin_await_event(EVENT(event), true);
}

/* ---- Graphs. An executable one is its graph. ---- */

static CUresult StreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    return standin_begin_capture(STREAM(stream), (enum standin_capture_mode)mode);
}

static CUresult StreamEndCapture(CUstream stream, CUgraph *graph)
{
    return standin_end_capture(STREAM(stream), (struct standin_graph **)graph);
}

static CUresult describe_capture(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                 const CUgraphNode **ends, const CUgraphEdgeData **edges, size_t *count)
{
    struct standin_capture capture;
    CUresult result = standin_look_at_capture(STREAM(stream), &capture);
    *status = (CUstreamCaptureStatus)capture.status;
    if (id)
        *id = capture.id;
    if (graph)
        *graph = (CUgraph)capture.graph;
    if (ends)
        *ends = (const CUgraphNode *)capture.ends;
    if (edges)
        *edges = NULL;
    if (count)
        *count = capture.count;
    return result;
}

/* Under a driver whose edges can carry data, it acts as if they did. */
static CUresult StreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                     const CUgraphNode **ends, size_t *count)
{
    enum { LOSSY_QUERY = 402 };
    return ends && standin.driver >= 12030 ? (CUresult)LOSSY_QUERY
                                           : describe_capture(stream, status, id, graph, ends, NULL, count);
}

static CUresult StreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *nodes, size_t count, unsigned flags)
{
    return standin_add_ends(STREAM(stream), NODES(nodes), count, flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

static CUresult ThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    const enum standin_capture_mode old = standin_capture_mode;
    standin_capture_mode = (enum standin_capture_mode)mode[0];
    *mode = (CUstreamCaptureMode)old;
    return CUDA_SUCCESS;
}

static CUresult GraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags)
{
    (void)flags;
    standin_hold_graph(GRAPH(graph));
    *executable = (CUgraphExec)graph;
    return CUDA_SUCCESS;
}

static CUresult GraphLaunch(CUgraphExec executable, CUstream stream)
{
    return standin_launch_graph(GRAPH(executable), STREAM(stream));
}

static CUresult GraphDestroy(CUgraph graph)
{
    standin_drop_graph(GRAPH(graph));
    return CUDA_SUCCESS;
}

static CUresult GraphExecDestroy(CUgraphExec executable)
{
    return GraphDestroy((CUgraph)executable);
}

static CUresult GraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                                        CUevent event)
{
    return standin_add_event_node(GRAPH(graph), NODES(after), count, EVENT(event), true, (struct standin_node **)node);
}

static CUresult GraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count)
{
    return !graph || count != 1 ? CUDA_ERROR_NOT_SUPPORTED : standin_add_edge(*NODES(from), *NODES(to));
}

static CUresult GraphRemoveDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count)
{
    return !graph || count != 1 ? CUDA_ERROR_NOT_SUPPORTED : standin_remove_edge(*NODES(from), *NODES(to));
}

const struct entry stream_entries[] = {
    ENTRY(MemcpyAsync, 4000),
    ENTRY(MemsetD8Async, 3020),
    ENTRY(StreamCreate, 2000),
    ENTRY(StreamDestroy, 4000),
    ENTRY(StreamQuery, 2000),
    ENTRY(StreamSynchronize, 2000),
    ENTRY(StreamWaitEvent, 3020),
    ENTRY(StreamWaitValue64, 11070),
    ENTRY(StreamWriteValue64, 11070),
    ENTRY(StreamGetId, 12000),
    ENTRY(StreamBeginCapture, 10010),
    ENTRY(StreamEndCapture, 10000),
    ENTRY(StreamGetCaptureInfo, 11030),
    {"cuStreamGetCaptureInfo", 12030, _Generic(&describe_capture, PFN_cuStreamGetCaptureInfo_v12030: describe_capture)},
    ENTRY(StreamUpdateCaptureDependencies, 11030),
    ENTRY(ThreadExchangeStreamCaptureMode, 10010),
    ENTRY(EventCreate, 2000),
    ENTRY(EventRecord, 2000),
    ENTRY(EventQuery, 2000),
    ENTRY(GraphInstantiateWithFlags, 11040),
    ENTRY(GraphLaunch, 10000),
    ENTRY(GraphExecDestroy, 10000),
    ENTRY(GraphDestroy, 10000),
    ENTRY(GraphAddEventRecordNode, 11010),
    ENTRY(GraphAddDependencies, 10000),
    ENTRY(GraphRemoveDependencies, 10000),
    {0}};
