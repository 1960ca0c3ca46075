#include "shim.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device/hip/runtime.h"

/* Both vendors' results have these numbers. */
enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_READY = HIP_ERROR_NOT_READY };

/* Makes the call of the shim's vendor, if it has one, and gives the result. */
#define ON_GPU(shim, on_cuda, on_hip)                                      \
    ((shim)->backend == TUTTI_BACKEND_HIP    ? (on_hip)                    \
     : (shim)->backend == TUTTI_BACKEND_CUDA ? IF_CUDA((int)(on_cuda), -1) \
                                             : SUCCESS)

#if HAVE_CUDA
#include "device/cuda/driver.h"
#define IF_CUDA(expression, otherwise) (expression)
#else
#define IF_CUDA(expression, otherwise) (otherwise)
#endif

/* Makes the vendor's call, with the device selected, and fails unless it succeeds. */
#define CALL(shim, action, on_cuda, on_hip) (shim_select(shim), require(shim, action, ON_GPU(shim, on_cuda, on_hip)))

static void require(const struct shim *shim, const char *action, int result)
{
    if (result == SUCCESS)
        return;
    char message[256];
    snprintf(message, sizeof message, "GPU %d failed to %s: %s", shim->identity.ordinal, action,
             shim->backend == TUTTI_BACKEND_HIP ? hip.GetErrorName(result) : IF_CUDA(cuda_driver_error(result), "?"));
    shim_fail(message);
}

static bool is_cpu(const struct shim *shim)
{
    return shim->backend == TUTTI_BACKEND_CPU;
}

const char *shim_load(tutti_backend backend, int *count)
{
    const struct shim *any = &(struct shim){.backend = backend};
    const char *problem =
        backend == TUTTI_BACKEND_HIP ? hip_runtime_open() : IF_CUDA(cuda_driver_open(), "this build has no CUDA");
    if (problem)
        return problem;
    return ON_GPU(any, cu.DeviceGetCount(count), hip.GetDeviceCount(count)) || !*count ? "there is no GPU" : NULL;
}

static int handle_of(const struct shim *shim)
{
    int handle = shim->identity.ordinal;
    require(shim, "open", ON_GPU(shim, cu.DeviceGet(&handle, handle), SUCCESS));
    return handle;
}

struct shim_identity shim_identify(tutti_backend backend, int ordinal)
{
    struct shim shim = {backend, .identity.ordinal = ordinal};
    char *uuid = shim.identity.uuid, *name = shim.identity.name, *bus = shim.identity.bus;
    const int gpu = handle_of(&shim), name_bytes = sizeof shim.identity.name, bus_bytes = sizeof shim.identity.bus;
    require(&shim, "identify itself",
            ON_GPU(&shim, cu.DeviceGetUuid((CUuuid *)uuid, gpu), hip.DeviceGetUuid((struct hip_uuid *)uuid, gpu)));
    require(&shim, "give its name",
            ON_GPU(&shim, cu.DeviceGetName(name, name_bytes, gpu), hip.DeviceGetName(name, name_bytes, gpu)));
    require(&shim, "give its bus address",
            ON_GPU(&shim, cu.DeviceGetPCIBusId(bus, bus_bytes, gpu), hip.DeviceGetPCIBusId(bus, bus_bytes, gpu)));
    if (backend == TUTTI_BACKEND_HIP)
        hip_tell_apart((struct hip_uuid *)uuid, bus);
    return shim.identity;
}

/* The context stays until the process ends, because the libraries' exit handlers may use it. */
struct shim shim_attach(tutti_backend backend, int ordinal)
{
    struct shim shim = {backend, .identity.ordinal = ordinal};
    require(&shim, "make a context",
            ON_GPU(&shim, cu.DevicePrimaryCtxRetain((CUcontext *)&shim.context, handle_of(&shim)), SUCCESS));
    shim_select(&shim);
    return shim;
}

struct shim shim_open(tutti_backend backend, int ordinal)
{
    if (backend == TUTTI_BACKEND_CPU)
        return (struct shim){backend, .identity = {ordinal, .name = "CPU"}};
    const char *problem = shim_load(backend, &(int){0});
    if (problem)
        shim_fail(problem);
    struct shim shim = shim_attach(backend, ordinal);
    shim.identity = shim_identify(backend, ordinal);
    shim.stream = shim.own_stream = shim_create_stream(&shim);
    shim.staging = shim_alloc_pinned(&shim, SHIM_VIEW_BYTES);
    return shim;
}

void shim_close(struct shim *shim)
{
    shim_free_pinned(shim, shim->staging);
    shim_destroy_stream(shim, shim->own_stream);
}

void shim_select(const struct shim *shim)
{
    if (shim->identity.ordinal != TUTTI_CURRENT_DEVICE)
        require(shim, "become current",
                ON_GPU(shim, cu.CtxSetCurrent(shim->context), hip.SetDevice(shim->identity.ordinal)));
}

/* ---- Memory ---- */

void *shim_alloc(const struct shim *shim, size_t bytes)
{
    union {
        void *pointer;
        unsigned long long address;
    } memory = {NULL};
    if (is_cpu(shim))
        return posix_memalign(&memory.pointer, (size_t)getpagesize(), bytes) == 0 ? memory.pointer : NULL;
    shim_select(shim);
    const int result = ON_GPU(shim, cu.MemAlloc(&memory.address, bytes),
                              hip.ExtMallocWithFlags(&memory.pointer, bytes, HIP_MALLOC_CACHED));
    if (result == OUT_OF_MEMORY)
        return NULL;
    require(shim, "allocate a buffer", result);
    return memory.pointer;
}

void shim_free(const struct shim *shim, void *memory)
{
    CALL(shim, "free a buffer", cu.MemFree((uintptr_t)memory), hip.Free(memory));
    if (is_cpu(shim))
        free(memory);
}

void *shim_alloc_pinned(const struct shim *shim, size_t bytes)
{
    void *memory = NULL;
    CALL(shim, "pin host memory", cu.MemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
         hip.HostMalloc(&memory, bytes, 0));
    return memory;
}

void shim_free_pinned(const struct shim *shim, void *memory)
{
    CALL(shim, "free host memory", cu.MemFreeHost(memory), hip.HostFree(memory));
}

void shim_memory_info(const struct shim *shim, size_t *available, size_t *total)
{
    CALL(shim, "give its free memory", cu.MemGetInfo(available, total), hip.MemGetInfo(available, total));
}

/* ---- Streams ---- */

void *shim_create_stream(const struct shim *shim)
{
    void *stream = NULL;
    CALL(shim, "make a stream", cu.StreamCreate((CUstream *)&stream, CU_STREAM_NON_BLOCKING),
         hip.StreamCreateWithFlags(&stream, HIP_STREAM_NON_BLOCKING));
    return stream;
}

void shim_destroy_stream(const struct shim *shim, void *stream)
{
    CALL(shim, "destroy a stream", cu.StreamDestroy(stream), hip.StreamDestroy(stream));
}

void shim_wait(const struct shim *shim)
{
    CALL(shim, "finish its work", cu.StreamSynchronize(shim->stream), hip.StreamSynchronize(shim->stream));
}

bool shim_is_idle(const struct shim *shim)
{
    shim_select(shim);
    const int result = ON_GPU(shim, cu.StreamQuery(shim->stream), hip.StreamQuery(shim->stream));
    if (result != NOT_READY)
        require(shim, "run its work", result);
    return result == SUCCESS;
}

void shim_copy(const struct shim *shim, void *to, const void *from, size_t bytes)
{
    if (bytes && is_cpu(shim))
        memcpy(to, from, bytes);
    else if (bytes)
        CALL(shim, "copy", cu.MemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, shim->stream),
             hip.MemcpyAsync(to, from, bytes, HIP_COPY_ANY_WAY, shim->stream));
}

void shim_fill(const struct shim *shim, void *to, unsigned char byte, size_t bytes)
{
    if (bytes && is_cpu(shim))
        memset(to, byte, bytes);
    else if (bytes)
        CALL(shim, "fill a buffer", cu.MemsetD8Async((uintptr_t)to, byte, bytes, shim->stream),
             hip.MemsetAsync(to, byte, bytes, shim->stream));
}

const void *shim_view(const struct shim *shim, const void *memory, size_t bytes)
{
    if (is_cpu(shim))
        return memory;
    shim_copy(shim, shim->staging, memory, bytes);
    shim_wait(shim);
    return shim->staging;
}

void shim_graph(struct shim *shim, enum graph_action action)
{
    void *stream = shim->stream, *graph = shim->graph;
    /* Both vendors number the modes alike. */
    const int mode = action == GRAPH_BEGIN_GLOBAL ? HIP_CAPTURE_GLOBAL : HIP_CAPTURE_THREAD_LOCAL;
    if (action == GRAPH_BEGIN || action == GRAPH_BEGIN_GLOBAL) {
        CALL(shim, "begin a capture", cu.StreamBeginCapture(stream, mode), hip.StreamBeginCapture(stream, mode));
    } else if (action == GRAPH_END) {
        CALL(shim, "end a capture", cu.StreamEndCapture(stream, (CUgraph *)&shim->graph),
             hip.StreamEndCapture(stream, &shim->graph));
    } else if (action == GRAPH_INSTANTIATE) {
        CALL(shim, "instantiate a graph", cu.GraphInstantiateWithFlags((CUgraphExec *)&shim->graph, graph, 0),
             hip.GraphInstantiateWithFlags(&shim->graph, graph, 0));
        CALL(shim, "destroy a graph", cu.GraphDestroy(graph), hip.GraphDestroy(graph));
    } else if (action == GRAPH_LAUNCH) {
        CALL(shim, "launch a graph", cu.GraphLaunch(graph, stream), hip.GraphLaunch(graph, stream));
    } else {
        CALL(shim, "destroy a graph", cu.GraphExecDestroy(graph), hip.GraphExecDestroy(graph));
    }
}
