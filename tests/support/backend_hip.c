#include "device/hip/runtime.h"
#include "support/backend_ops.h"
#include "support/ranks.h"

#define CHECK_HIP(call) check_hip(__LINE__, #call, (call))

static void check_hip(int line, const char *call, int error)
{
    if (error)
        rank_fail("%s:%d: %s gave %s", __FILE__, line, call, hip.GetErrorName(error));
}

static const char *probe(void)
{
    const char *problem = hip_runtime_open();
    int count = 0;
    return problem ? problem : hip.GetDeviceCount(&count) || !count ? "there is no GPU" : NULL;
}

static int enter(int rank)
{
    const char *problem = probe();
    if (problem)
        rank_fail("%s", problem);
    int count;
    CHECK_HIP(hip.GetDeviceCount(&count));
    CHECK_HIP(hip.SetDevice(rank % count));
    return rank % count;
}

static size_t free_bytes(void)
{
    size_t available, total;
    CHECK_HIP(hip.MemGetInfo(&available, &total));
    return available;
}

/* ROCm 5.7 has pools and virtual memory only as a beta, so those kinds are plain memory here. */
static void *alloc(enum memory_kind kind, size_t bytes)
{
    void *memory = NULL;
    CHECK_HIP(kind == MEMORY_PINNED    ? hip.HostMalloc(&memory, bytes, 0)
              : kind == MEMORY_MANAGED ? hip.MallocManaged(&memory, bytes, HIP_MANAGED_GLOBAL)
                                       : hip.ExtMallocWithFlags(&memory, bytes, HIP_MALLOC_CACHED));
    return memory;
}

static void release(enum memory_kind kind, void *memory, size_t bytes)
{
    (void)bytes;
    CHECK_HIP(kind == MEMORY_PINNED ? hip.HostFree(memory) : hip.Free(memory));
}

static void *create_stream(void)
{
    void *stream;
    CHECK_HIP(hip.StreamCreateWithFlags(&stream, HIP_STREAM_NON_BLOCKING));
    return stream;
}

static void destroy_stream(void *stream)
{
    CHECK_HIP(hip.StreamDestroy(stream));
}

static void await_stream(void *stream)
{
    CHECK_HIP(hip.StreamSynchronize(stream));
}

static bool is_idle(void *stream)
{
    int query = hip.StreamQuery(stream);
    if (query != HIP_ERROR_NOT_READY)
        CHECK_HIP(query);
    return query == HIP_OK;
}

static void copy(void *stream, void *to, const void *from, size_t bytes)
{
    CHECK_HIP(hip.MemcpyAsync(to, from, bytes, HIP_COPY_ANY_WAY, stream));
}

static void fill(void *stream, void *to, unsigned char byte, size_t bytes)
{
    CHECK_HIP(hip.MemsetAsync(to, byte, bytes, stream));
}

/* The strictest mode, in which an unsafe call on any thread breaks the capture. */
static void begin_graph(void *stream)
{
    CHECK_HIP(hip.StreamBeginCapture(stream, HIP_CAPTURE_GLOBAL));
}

static void *end_graph(void *stream)
{
    void *graph, *executable;
    CHECK_HIP(hip.StreamEndCapture(stream, &graph));
    CHECK_HIP(hip.GraphInstantiateWithFlags(&executable, graph, 0));
    CHECK_HIP(hip.GraphDestroy(graph));
    return executable;
}

static void launch_graph(void *graph, void *stream)
{
    CHECK_HIP(hip.GraphLaunch(graph, stream));
}

static void destroy_graph(void *graph)
{
    CHECK_HIP(hip.GraphExecDestroy(graph));
}

const struct backend_ops backend_hip = {
    .probe = probe,
    .enter = enter,
    .free_bytes = free_bytes,
    .alloc = alloc,
    .release = release,
    .stream_create = create_stream,
    .stream_destroy = destroy_stream,
    .stream_wait = await_stream,
    .stream_is_idle = is_idle,
    .copy = copy,
    .fill = fill,
    .graph_begin = begin_graph,
    .graph_end = end_graph,
    .graph_launch = launch_graph,
    .graph_destroy = destroy_graph,
};
