#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "bench/gpu.h"
#include "cli.h"
#include "device/cuda/driver.h"

static void require(const struct device *device, CUresult result, const char *action)
{
    if (result != CUDA_SUCCESS)
        cli_die(EXIT_FAILURE, "GPU %d failed to %s: %s", device->identity.ordinal, action, cuda_driver_error(result));
}

static CUdevice handle_of(const struct device *device)
{
    CUdevice handle;
    require(device, cu.DeviceGet(&handle, device->identity.ordinal), "open");
    return handle;
}

static void select_gpu(const struct device *device)
{
    require(device, cu.CtxSetCurrent(device->context), "become current");
}

static void open_gpu(struct device *device)
{
    const char *problem = cuda_driver_open();
    if (problem)
        cli_die(EXIT_FAILURE, "%s", problem);
    struct device_identity *identity = &device->identity;
    CUdevice handle = handle_of(device);
    CUuuid uuid;
    require(device, cu.DeviceGetUuid(&uuid, handle), "give its UUID");
    memcpy(identity->uuid, uuid.bytes, sizeof identity->uuid);
    require(device, cu.DeviceGetName(identity->name, sizeof identity->name, handle), "give its name");
    require(device, cu.DeviceGetPCIBusId(identity->bus, sizeof identity->bus, handle), "give its bus address");

    CUcontext context;
    require(device, cu.DevicePrimaryCtxRetain(&context, handle), "make a context");
    device->context = context;
    select_gpu(device);
    CUstream stream;
    require(device, cu.StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "make a stream");
    device->stream = stream;
    require(device, cu.MemHostAlloc(&device->staging, DEVICE_VIEW_BYTES, 0), "pin host memory");
}

/* The context stays until the process ends, because the libraries' exit handlers may use it. */
static void close_gpu(const struct device *device)
{
    require(device, cu.MemFreeHost(device->staging), "free host memory");
    require(device, cu.StreamDestroy(device->own_stream), "destroy a stream");
}

static const char *alloc(size_t bytes, void **memory)
{
    CUdeviceptr address = 0;
    CUresult result = cu.MemAlloc(&address, bytes);
    *memory = (void *)(uintptr_t)address;
    return result == CUDA_SUCCESS ? NULL : cuda_driver_error(result);
}

static void release(const struct device *device, void *memory)
{
    require(device, cu.MemFree((uintptr_t)memory), "free a buffer");
}

static void copy(const struct device *device, void *to, const void *from, size_t bytes)
{
    require(device, cu.MemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, device->stream), "copy");
}

static void set(const struct device *device, void *to, unsigned char byte, size_t bytes)
{
    require(device, cu.MemsetD8Async((uintptr_t)to, byte, bytes, device->stream), "fill a buffer");
}

static void finish(const struct device *device)
{
    require(device, cu.StreamSynchronize(device->stream), "copy to the host");
}

static bool is_idle(const struct device *device)
{
    CUresult result = cu.StreamQuery(device->stream);
    if (result != CUDA_ERROR_NOT_READY)
        require(device, result, "run its work");
    return result == CUDA_SUCCESS;
}

static void act_on_graph(struct device *device, enum graph_action action)
{
    CUgraph graph = device->graph;
    CUgraphExec executable = device->executable;
    switch (action) {
    case GRAPH_BEGIN:
        /* Not global: other threads allocate and instantiate meanwhile. */
        require(device, cu.StreamBeginCapture(device->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "begin a capture");
        break;
    case GRAPH_END:
        require(device, cu.StreamEndCapture(device->stream, &graph), "end a capture");
        break;
    case GRAPH_INSTANTIATE:
        require(device, cu.GraphInstantiateWithFlags(&executable, graph, 0), "instantiate a graph");
        break;
    case GRAPH_LAUNCH:
        require(device, cu.GraphLaunch(executable, device->stream), "launch a graph");
        break;
    case GRAPH_DESTROY:
        require(device, cu.GraphExecDestroy(executable), "destroy a graph");
        require(device, cu.GraphDestroy(graph), "destroy a graph");
        break;
    }
    device->graph = graph;
    device->executable = executable;
}

static size_t memory_used(const struct device *device)
{
    size_t available, total;
    require(device, cu.MemGetInfo(&available, &total), "give its free memory");
    return total - available;
}

const struct gpu_functions gpu_cuda = {open_gpu, select_gpu, close_gpu, alloc,        release,    copy,
                                       set,      finish,     is_idle,   act_on_graph, memory_used};
