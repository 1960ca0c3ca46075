#include <stdint.h>

#include "device/cuda/driver.h"
#include "support/backend_ops.h"
#include "support/ranks.h"

#define CHECK_CUDA(call) check_cuda(__LINE__, #call, (call))

static void check_cuda(int line, const char *call, CUresult result)
{
    if (result != CUDA_SUCCESS)
        rank_fail("%s:%d: %s gave %s", __FILE__, line, call, cuda_driver_error(result));
}

static const char *cuda_probe(void)
{
    const char *problem = cuda_driver_open();
    if (problem)
        return problem;
    int count;
    CHECK_CUDA(cu.DeviceGetCount(&count));
    return count ? NULL : "there is no GPU";
}

static int cuda_enter(int rank)
{
    const char *problem = cuda_probe();
    if (problem)
        rank_fail("%s", problem);
    int count;
    CUdevice device;
    CUcontext context;
    CHECK_CUDA(cu.DeviceGetCount(&count));
    CHECK_CUDA(cu.DeviceGet(&device, rank % count));
    CHECK_CUDA(cu.DevicePrimaryCtxRetain(&context, device));
    CHECK_CUDA(cu.CtxSetCurrent(context));
    return rank % count;
}

static size_t cuda_free_bytes(void)
{
    size_t available, total;
    CHECK_CUDA(cu.MemGetInfo(&available, &total));
    return available;
}

/* Returns `bytes` in whole pages. */
static size_t vmm_describe(size_t bytes, CUmemAllocationProp *properties)
{
    CUdevice device;
    size_t page;
    CHECK_CUDA(cu.CtxGetDevice(&device));
    *properties =
        (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
    CHECK_CUDA(cu.MemGetAllocationGranularity(&page, properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    return (bytes + page - 1) / page * page;
}

static CUdeviceptr vmm_alloc(size_t bytes)
{
    CUmemAllocationProp properties;
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    bytes = vmm_describe(bytes, &properties);
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK_CUDA(cu.MemCreate(&handle, bytes, &properties, 0));
    CHECK_CUDA(cu.MemAddressReserve(&address, bytes, 0, 0, 0));
    CHECK_CUDA(cu.MemMap(address, bytes, 0, handle, 0));
    CHECK_CUDA(cu.MemSetAccess(address, bytes, &access, 1));
    CHECK_CUDA(cu.MemRelease(handle));
    return address;
}

static void *cuda_alloc(enum memory_kind kind, size_t bytes)
{
    CUdeviceptr address = 0;
    void *pinned = NULL;
    switch (kind) {
    case MEMORY_PINNED:
        CHECK_CUDA(cu.MemHostAlloc(&pinned, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
        return pinned;
    case MEMORY_MANAGED:
        CHECK_CUDA(cu.MemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL));
        break;
    case MEMORY_POOL:
        CHECK_CUDA(cu.MemAllocAsync(&address, bytes, CU_STREAM_PER_THREAD));
        CHECK_CUDA(cu.StreamSynchronize(CU_STREAM_PER_THREAD));
        break;
    case MEMORY_VMM:
        address = vmm_alloc(bytes);
        break;
    default:
        CHECK_CUDA(cu.MemAlloc(&address, bytes));
    }
    return (void *)(uintptr_t)address;
}

static void cuda_release(enum memory_kind kind, void *memory, size_t bytes)
{
    CUdeviceptr address = (uintptr_t)memory;
    CUmemAllocationProp properties;
    switch (kind) {
    case MEMORY_PINNED:
        CHECK_CUDA(cu.MemFreeHost(memory));
        break;
    case MEMORY_VMM:
        bytes = vmm_describe(bytes, &properties);
        CHECK_CUDA(cu.MemUnmap(address, bytes));
        CHECK_CUDA(cu.MemAddressFree(address, bytes));
        break;
    default:
        CHECK_CUDA(cu.MemFree(address));
    }
}

static void *cuda_stream_create(void)
{
    CUstream stream;
    CHECK_CUDA(cu.StreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

static void cuda_stream_destroy(void *stream)
{
    CHECK_CUDA(cu.StreamDestroy(stream));
}

static void cuda_stream_wait(void *stream)
{
    CHECK_CUDA(cu.StreamSynchronize(stream));
}

static bool cuda_stream_is_idle(void *stream)
{
    CUresult query = cu.StreamQuery(stream);
    if (query != CUDA_ERROR_NOT_READY)
        CHECK_CUDA(query);
    return query == CUDA_SUCCESS;
}

static void cuda_copy(void *stream, void *to, const void *from, size_t bytes)
{
    CHECK_CUDA(cu.MemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, stream));
}

static void cuda_fill(void *stream, void *to, unsigned char byte, size_t bytes)
{
    CHECK_CUDA(cu.MemsetD8Async((uintptr_t)to, byte, bytes, stream));
}

/* The strictest mode, in which an unsafe call on any thread breaks the capture. */
static void cuda_graph_begin(void *stream)
{
    CHECK_CUDA(cu.StreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static void *cuda_graph_end(void *stream)
{
    CUgraph graph;
    CUgraphExec executable;
    CHECK_CUDA(cu.StreamEndCapture(stream, &graph));
    CHECK_CUDA(cu.GraphInstantiateWithFlags(&executable, graph, 0));
    CHECK_CUDA(cu.GraphDestroy(graph));
    return executable;
}

static void cuda_graph_launch(void *graph, void *stream)
{
    CHECK_CUDA(cu.GraphLaunch(graph, stream));
}

static void cuda_graph_destroy(void *graph)
{
    CHECK_CUDA(cu.GraphExecDestroy(graph));
}

const struct backend_ops backend_cuda = {
    .probe = cuda_probe,
    .enter = cuda_enter,
    .free_bytes = cuda_free_bytes,
    .alloc = cuda_alloc,
    .release = cuda_release,
    .stream_create = cuda_stream_create,
    .stream_destroy = cuda_stream_destroy,
    .stream_wait = cuda_stream_wait,
    .stream_is_idle = cuda_stream_is_idle,
    .copy = cuda_copy,
    .fill = cuda_fill,
    .graph_begin = cuda_graph_begin,
    .graph_end = cuda_graph_end,
    .graph_launch = cuda_graph_launch,
    .graph_destroy = cuda_graph_destroy,
};
