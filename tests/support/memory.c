/* The kinds of memory that users pass. The shim has the two that the command needs too. */
#include <stdint.h>
#include <stdlib.h>

#include "device/hip/runtime.h"
#include "shim.h"
#include "support/backend.h"
#include "support/ranks.h"

#if HAVE_CUDA
#include "device/cuda/driver.h"

#define CHECK_CUDA(call) check_cuda(__LINE__, #call, (call))

static void check_cuda(int line, const char *call, CUresult result)
{
    if (result != CUDA_SUCCESS)
        rank_fail("%s:%d: %s gave %s", __FILE__, line, call, cuda_driver_error(result));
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
    if (kind == MEMORY_MANAGED) {
        CHECK_CUDA(cu.MemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL));
    } else if (kind == MEMORY_POOL) {
        CHECK_CUDA(cu.MemAllocAsync(&address, bytes, CU_STREAM_PER_THREAD));
        CHECK_CUDA(cu.StreamSynchronize(CU_STREAM_PER_THREAD));
    } else {
        address = vmm_alloc(bytes);
    }
    return (void *)(uintptr_t)address;
}

static void vmm_free(CUdeviceptr address, size_t bytes)
{
    bytes = vmm_describe(bytes, &(CUmemAllocationProp){0});
    CHECK_CUDA(cu.MemUnmap(address, bytes));
    CHECK_CUDA(cu.MemAddressFree(address, bytes));
}
#endif

static struct shim current_gpu(void)
{
    return (struct shim){backend_is_hip() ? TUTTI_BACKEND_HIP : TUTTI_BACKEND_CUDA,
                         .identity.ordinal = TUTTI_CURRENT_DEVICE};
}

const char *memory_kind_name(enum memory_kind kind)
{
    static const char *const names[MEMORY_KIND_COUNT] = {"device", "pinned", "managed", "pool", "vmm"};
    return names[kind];
}

/* ROCm 5.7 has pools and virtual memory only as a beta, so there those kinds are plain memory. */
void *memory_alloc(enum memory_kind kind, size_t bytes)
{
    const struct shim gpu = current_gpu();
    void *memory = NULL;
    if (!backend_is_gpu())
        memory = malloc(bytes);
    else if (kind == MEMORY_PINNED)
        memory = shim_alloc_pinned(&gpu, bytes);
    else if (kind == MEMORY_MANAGED && backend_is_hip())
        CHECK_EQUAL(hip.MallocManaged(&memory, bytes, HIP_MANAGED_GLOBAL), HIP_OK);
#if HAVE_CUDA
    else if (kind != MEMORY_DEVICE && !backend_is_hip())
        memory = cuda_alloc(kind, bytes);
#endif
    else
        memory = shim_alloc(&gpu, bytes);
    CHECK(memory);
    return memory;
}

void memory_free(enum memory_kind kind, void *memory, size_t bytes)
{
    (void)bytes;
    const struct shim gpu = current_gpu();
    if (!backend_is_gpu())
        free(memory);
    else if (kind == MEMORY_PINNED)
        shim_free_pinned(&gpu, memory);
#if HAVE_CUDA
    else if (kind == MEMORY_VMM && !backend_is_hip())
        vmm_free((uintptr_t)memory, bytes);
#endif
    else
        shim_free(&gpu, memory);
}
