#include <stdlib.h>
#include <string.h>

#include "bench/gpu.h"
#include "cli.h"
#include "device/hip/runtime.h"

static void require(const struct device *device, int error, const char *action)
{
    if (error)
        cli_die(EXIT_FAILURE, "GPU %d failed to %s: %s", device->identity.ordinal, action, hip.GetErrorName(error));
}

static void select_gpu(const struct device *device)
{
    require(device, hip.SetDevice(device->identity.ordinal), "become current");
}

static void open_gpu(struct device *device)
{
    const char *problem = hip_runtime_open();
    if (problem)
        cli_die(EXIT_FAILURE, "%s", problem);
    struct device_identity *identity = &device->identity;
    struct hip_uuid uuid;
    select_gpu(device);
    require(device, hip.DeviceGetUuid(&uuid, identity->ordinal), "give its UUID");
    require(device, hip.DeviceGetName(identity->name, sizeof identity->name, identity->ordinal), "give its name");
    require(device, hip.DeviceGetPCIBusId(identity->bus, sizeof identity->bus, identity->ordinal),
            "give its bus address");
    hip_tell_apart(&uuid, identity->bus);
    memcpy(identity->uuid, uuid.bytes, sizeof identity->uuid);
    require(device, hip.StreamCreateWithFlags(&device->stream, HIP_STREAM_NON_BLOCKING), "make a stream");
    require(device, hip.HostMalloc(&device->staging, DEVICE_VIEW_BYTES, 0), "pin host memory");
}

static void close_gpu(const struct device *device)
{
    require(device, hip.HostFree(device->staging), "free host memory");
    require(device, hip.StreamDestroy(device->own_stream), "destroy a stream");
}

static const char *alloc(size_t bytes, void **memory)
{
    int error = hip.ExtMallocWithFlags(memory, bytes, HIP_MALLOC_CACHED);
    return error ? hip.GetErrorName(error) : NULL;
}

static void release(const struct device *device, void *memory)
{
    require(device, hip.Free(memory), "free a buffer");
}

static void copy(const struct device *device, void *to, const void *from, size_t bytes)
{
    require(device, hip.MemcpyAsync(to, from, bytes, HIP_COPY_ANY_WAY, device->stream), "copy");
}

static void set(const struct device *device, void *to, unsigned char byte, size_t bytes)
{
    require(device, hip.MemsetAsync(to, byte, bytes, device->stream), "fill a buffer");
}

static void finish(const struct device *device)
{
    require(device, hip.StreamSynchronize(device->stream), "copy to the host");
}

static bool is_idle(const struct device *device)
{
    int error = hip.StreamQuery(device->stream);
    if (error != HIP_ERROR_NOT_READY)
        require(device, error, "run its work");
    return !error;
}

static void act_on_graph(struct device *device, enum graph_action action)
{
    switch (action) {
    case GRAPH_BEGIN:
        require(device, hip.StreamBeginCapture(device->stream, HIP_CAPTURE_THREAD_LOCAL), "begin a capture");
        break;
    case GRAPH_END:
        require(device, hip.StreamEndCapture(device->stream, &device->graph), "end a capture");
        break;
    case GRAPH_INSTANTIATE:
        require(device, hip.GraphInstantiateWithFlags(&device->executable, device->graph, 0), "instantiate a graph");
        break;
    case GRAPH_LAUNCH:
        require(device, hip.GraphLaunch(device->executable, device->stream), "launch a graph");
        break;
    case GRAPH_DESTROY:
        require(device, hip.GraphExecDestroy(device->executable), "destroy a graph");
        require(device, hip.GraphDestroy(device->graph), "destroy a graph");
        break;
    }
}

static size_t memory_used(const struct device *device)
{
    size_t available, total;
    require(device, hip.MemGetInfo(&available, &total), "give its free memory");
    return total - available;
}

const struct gpu_functions gpu_hip = {open_gpu, select_gpu, close_gpu, alloc,        release,    copy,
                                      set,      finish,     is_idle,   act_on_graph, memory_used};
