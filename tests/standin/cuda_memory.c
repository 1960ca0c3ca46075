/* The stand-in for CUDA: memory. */
#include <string.h>

#include "standin/cuda_front.h"

#define ALLOCATION(handle) ((struct standin_allocation *)(uintptr_t)(handle))
#define MEMORY_BYTES (UINT64_C(64) << 30)

static CUresult MemGetInfo(size_t *available, size_t *total)
{
    if (!standin_current)
        return CUDA_ERROR_INVALID_CONTEXT;
    *total = MEMORY_BYTES;
    *available = MEMORY_BYTES - standin_bytes_in_use(standin_current->ordinal);
    return CUDA_SUCCESS;
}

static CUresult MemAlloc(CUdeviceptr *address, size_t bytes)
{
    return standin_allocate(STANDIN_DEVICE, bytes, (void **)address);
}

static CUresult MemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream)
{
    (void)stream;
    return MemAlloc(address, bytes);
}

static CUresult MemHostAlloc(void **address, size_t bytes, unsigned flags)
{
    (void)flags;
    return standin_allocate(STANDIN_HOST, bytes, address);
}

static CUresult MemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags)
{
    return MemHostAlloc((void **)address, bytes, flags);
}

static CUresult MemFree(CUdeviceptr address)
{
    struct standin_range range = {0};
    standin_find((void *)address, &range);
    return standin_free(range.kind == STANDIN_HOST ? STANDIN_HOST : STANDIN_DEVICE, (void *)address);
}

static CUresult MemFreeHost(void *address)
{
    return standin_free(STANDIN_HOST, address);
}

static CUresult MemHostRegister(void *address, size_t bytes, unsigned flags)
{
    (void)flags;
    return standin_register(address, bytes);
}

static CUresult MemHostUnregister(void *address)
{
    return standin_free(STANDIN_REGISTERED, address);
}

static CUresult MemHostGetDevicePointer(CUdeviceptr *on_device, void *address, unsigned flags)
{
    struct standin_range range;
    *on_device = (CUdeviceptr)address;
    return flags ? CUDA_ERROR_INVALID_VALUE : standin_find(address, &range);
}

static CUresult MemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    struct standin_range range;
    if (!standin_current || standin_find((void *)address, &range))
        return standin_current ? CUDA_ERROR_NOT_FOUND : CUDA_ERROR_INVALID_CONTEXT;
    *base = (CUdeviceptr)range.address;
    *bytes = range.bytes;
    return CUDA_SUCCESS;
}

static CUresult PointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    struct standin_range range;
    if (attribute != CU_POINTER_ATTRIBUTE_BUFFER_ID || standin_find((void *)address, &range))
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(value, &range.id, sizeof range.id);
    return CUDA_SUCCESS;
}

static CUresult MemGetAllocationGranularity(size_t *grain, const CUmemAllocationProp *kind,
                                            CUmemAllocationGranularity_flags option)
{
    (void)option;
    *grain = STANDIN_GRAIN;
    return check(kind->location.id);
}

static CUresult MemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *kind,
                          unsigned long long flags)
{
    if (flags || kind->type != CU_MEM_ALLOCATION_TYPE_PINNED || kind->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    return standin_create(kind->location.id, bytes, kind->requestedHandleTypes, (struct standin_allocation **)handle);
}

static CUresult MemRelease(CUmemGenericAllocationHandle handle)
{
    standin_release(ALLOCATION(handle));
    return CUDA_SUCCESS;
}

static CUresult MemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    struct standin_range range;
    if (standin_find(address, &range) || !range.allocation)
        return CUDA_ERROR_INVALID_VALUE;
    standin_retain(range.allocation);
    *handle = (uintptr_t)range.allocation;
    return CUDA_SUCCESS;
}

static CUresult MemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr wish,
                                  unsigned long long flags)
{
    (void)alignment, (void)wish;
    return flags ? CUDA_ERROR_INVALID_VALUE : standin_allocate(STANDIN_RESERVED, bytes, (void **)address);
}

static CUresult MemAddressFree(CUdeviceptr address, size_t bytes)
{
    (void)bytes;
    return standin_free(STANDIN_RESERVED, (void *)address);
}

static CUresult MemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                       unsigned long long flags)
{
    return offset || flags ? CUDA_ERROR_NOT_SUPPORTED : standin_map((void *)address, bytes, ALLOCATION(handle));
}

static CUresult MemUnmap(CUdeviceptr address, size_t bytes)
{
    return standin_unmap((void *)address, bytes);
}

static CUresult MemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access, size_t count)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < count && !result; i++)
        result = standin_grant((void *)address, bytes, access[i].location.id);
    return result;
}

static CUresult MemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle,
                                           CUmemAllocationHandleType type, unsigned long long flags)
{
    return flags ? CUDA_ERROR_INVALID_VALUE : standin_export(ALLOCATION(handle), type, shared);
}

static CUresult MemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                             CUmemAllocationHandleType type)
{
    const int fd = (int)(intptr_t)shared;
    return standin_import(type, type == CU_MEM_HANDLE_TYPE_FABRIC ? shared : &fd, (struct standin_allocation **)handle);
}

const struct entry memory_entries[] = {ENTRY(MemGetInfo, 3020),
                                       ENTRY(MemAlloc, 3020),
                                       ENTRY(MemFree, 3020),
                                       ENTRY(MemAllocAsync, 11020),
                                       ENTRY(MemAllocManaged, 6000),
                                       ENTRY(MemHostAlloc, 2020),
                                       ENTRY(MemHostRegister, 6050),
                                       ENTRY(MemHostUnregister, 4000),
                                       ENTRY(MemHostGetDevicePointer, 3020),
                                       ENTRY(MemFreeHost, 2000),
                                       ENTRY(MemGetAddressRange, 3020),
                                       ENTRY(MemGetAllocationGranularity, 10020),
                                       ENTRY(MemCreate, 10020),
                                       ENTRY(MemRelease, 10020),
                                       ENTRY(MemAddressReserve, 10020),
                                       ENTRY(MemAddressFree, 10020),
                                       ENTRY(MemMap, 10020),
                                       ENTRY(MemUnmap, 10020),
                                       ENTRY(MemSetAccess, 10020),
                                       ENTRY(MemRetainAllocationHandle, 11000),
                                       ENTRY(MemExportToShareableHandle, 10020),
                                       ENTRY(MemImportFromShareableHandle, 10020),
                                       ENTRY(PointerGetAttribute, 4000),
                                       {0}};
