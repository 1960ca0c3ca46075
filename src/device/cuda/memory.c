/* A GPU's memory, shared by the handles of CUDA's virtual memory management. Unlike legacy IPC, they keep it alive when
 * its owner frees it or dies. A mapping holds its own reference, so no handle outlives the function that got it. */
#include <assert.h>
#include <fcntl.h>
#include <string.h>

#include "base/arithmetic.h"
#include "device/cuda/device.h"

static const CUmemAllocationHandleType SHARED_BY = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

static CUresult grant(CUdevice gpu, struct mapping mapping)
{
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, gpu}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cu.MemSetAccess((CUdeviceptr)mapping.address, mapping.bytes, &access, 1);
}

tutti_status cuda_map_at(struct device *device, CUmemGenericAllocationHandle handle, struct mapping reserved)
{
    const tutti_status status = CUDA_CALL(MemMap, (CUdeviceptr)reserved.address, reserved.bytes, 0, handle, 0);
    const CUresult result = status == TUTTI_OK ? grant(cuda_device_of(device)->handle, reserved) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        return status;
    cu.MemUnmap((CUdeviceptr)reserved.address, reserved.bytes);
    return fail(TUTTI_ERROR_DEVICE, "GPU %d cannot address the memory: %s", device->ordinal, cuda_driver_error(result));
}

tutti_status cuda_map(struct device *device, CUmemGenericAllocationHandle handle, size_t bytes, size_t alignment,
                      struct mapping *mapping)
{
    CUdeviceptr address = 0;
    tutti_status status = CUDA_CALL(MemAddressReserve, &address, bytes, alignment, 0, 0);
    const struct mapping made = {(char *)address, bytes};
    if (status == TUTTI_OK && (status = cuda_map_at(device, handle, made)) == TUTTI_OK)
        *mapping = made;
    else if (address)
        cu.MemAddressFree(address, bytes);
    return status;
}

/* Memory for a fabric is exported before it is mapped, since either may be what the driver refuses. */
static tutti_status create(struct device *device, size_t bytes, struct mapping *mapping, struct fabric_handle *fabric)
{
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .requestedHandleTypes = fabric             ? CU_MEM_HANDLE_TYPE_FABRIC
                                                        : device->isolated ? CU_MEM_HANDLE_TYPE_NONE
                                                                           : SHARED_BY,
                                .location = {CU_MEM_LOCATION_TYPE_DEVICE, cuda_device_of(device)->handle},
                                .allocFlags.gpuDirectRDMACapable = device->rdma};
    size_t grain = 1;
    tutti_status status = TUTTI_OK;
    if (CUDA_TRY(status, MemGetAllocationGranularity, &grain, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM) != TUTTI_OK)
        return status;
    bytes = round_up(bytes, grain);
    CUmemGenericAllocationHandle handle;
    CUresult result = cu.MemCreate(&handle, bytes, &kind, 0);
    if (result != CUDA_SUCCESS)
        return fail(TUTTI_ERROR_DEVICE, "cannot allocate %zu bytes on GPU %d%s: %s", bytes, device->ordinal,
                    fabric ? " with a fabric handle" : "", cuda_driver_error(result));
    if (!fabric ||
        CUDA_TRY(status, MemExportToShareableHandle, fabric, handle, CU_MEM_HANDLE_TYPE_FABRIC, 0) == TUTTI_OK)
        status = cuda_map(device, handle, bytes, 0, mapping);
    cu.MemRelease(handle);
    return status;
}

tutti_status cuda_create(struct device *device, enum memory_use use, size_t bytes, struct mapping *mapping)
{
    (void)use;
    return cuda_create_on_fabric(device, bytes, mapping, NULL);
}

tutti_status cuda_create_on_fabric(struct device *device, size_t bytes, struct mapping *mapping,
                                   struct fabric_handle *handle)
{
    static_assert(sizeof *handle == sizeof(CUmemFabricHandle), "the driver fills one");
    struct device_scope scope = cuda_enter(device, true);
    return cuda_leave(scope, create(device, bytes, mapping, handle));
}

bool cuda_identify(struct device *device, const void *address, struct allocation *allocation)
{
    CUdeviceptr base = 0;
    unsigned long long id = 0;
    struct device_scope scope = cuda_enter(device, true);
    bool known = cu.PointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, (CUdeviceptr)address) == CUDA_SUCCESS &&
                 cu.MemGetAddressRange(&base, &allocation->whole.bytes, (CUdeviceptr)address) == CUDA_SUCCESS;
    cuda_leave(scope, TUTTI_OK);
    allocation->whole.address = (char *)base;
    allocation->id = id;
    return known;
}

bool cuda_export(struct device *device, struct mapping whole, int *fd)
{
    CUmemGenericAllocationHandle handle;
    struct device_scope scope = cuda_enter(device, true);
    bool exported = cu.MemRetainAllocationHandle(&handle, whole.address) == CUDA_SUCCESS;
    if (exported) {
        exported = cu.MemExportToShareableHandle(fd, handle, SHARED_BY, 0) == CUDA_SUCCESS;
        cu.MemRelease(handle);
    }
    cuda_leave(scope, TUTTI_OK);
    if (exported)
        fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return exported;
}

bool cuda_export_dma_buf(struct device *device, struct mapping range, int *fd, uint64_t *offset)
{
    struct device_scope scope = cuda_enter(device, true);
    bool exported = cu.MemGetHandleForAddressRange(fd, (CUdeviceptr)range.address, range.bytes,
                                                   CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) == CUDA_SUCCESS;
    cuda_leave(scope, TUTTI_OK);
    if (exported)
        fcntl(*fd, F_SETFD, FD_CLOEXEC);
    *offset = 0;
    return exported;
}

static tutti_status import(struct device *device, void *shared, CUmemAllocationHandleType type, size_t bytes,
                           struct mapping *mapping)
{
    CUmemGenericAllocationHandle handle = 0;
    struct device_scope scope = cuda_enter(device, true);
    tutti_status status = CUDA_CALL(MemImportFromShareableHandle, &handle, shared, type);
    if (status == TUTTI_OK) {
        status = cuda_map(device, handle, bytes, 0, mapping);
        cu.MemRelease(handle);
    }
    return cuda_leave(scope, status);
}

tutti_status cuda_import(struct device *device, int fd, size_t bytes, struct mapping *mapping)
{
    return import(device, (void *)(intptr_t)fd, SHARED_BY, bytes, mapping);
}

tutti_status cuda_import_from_fabric(struct device *device, const struct fabric_handle *handle, size_t bytes,
                                     struct mapping *mapping)
{
    return import(device, (void *)handle, CU_MEM_HANDLE_TYPE_FABRIC, bytes, mapping);
}

void cuda_unmap(struct device *device, struct mapping mapping)
{
    struct device_scope scope = cuda_enter(device, true);
    cu.MemUnmap((CUdeviceptr)mapping.address, mapping.bytes);
    cu.MemAddressFree((CUdeviceptr)mapping.address, mapping.bytes);
    cuda_leave(scope, TUTTI_OK);
}

void cuda_vacate(struct device *device, struct mapping mapping)
{
    struct device_scope scope = cuda_enter(device, true);
    cu.MemUnmap((CUdeviceptr)mapping.address, mapping.bytes);
    cuda_leave(scope, TUTTI_OK);
}

tutti_status cuda_remap(struct device *device, struct mapping from, struct mapping vacant)
{
    CUmemGenericAllocationHandle handle = 0;
    struct device_scope scope = cuda_enter(device, true);
    tutti_status status = CUDA_CALL(MemRetainAllocationHandle, &handle, from.address);
    if (status == TUTTI_OK) {
        status = cuda_map_at(device, handle, vacant);
        cu.MemRelease(handle);
    }
    return cuda_leave(scope, status);
}

void cuda_open_to_peers(struct device *device, struct mapping mapping)
{
    struct device_scope scope = cuda_enter(device, true);
    for (int ordinal = 0, count = cuda_backend.count(); ordinal < count; ordinal++) {
        CUdevice peer;
        int reaches = 0;
        if (ordinal != device->ordinal && cu.DeviceGet(&peer, ordinal) == CUDA_SUCCESS &&
            cu.DeviceCanAccessPeer(&reaches, peer, cuda_device_of(device)->handle) == CUDA_SUCCESS && reaches)
            grant(peer, mapping);
    }
    cuda_leave(scope, TUTTI_OK);
}

bool cuda_reaches(struct device *device, const unsigned char uuid[16])
{
    int reaches = 1;
    for (int ordinal = 0, count = cuda_backend.count(); ordinal < count; ordinal++) {
        CUdevice peer;
        CUuuid theirs;
        if (ordinal != device->ordinal && cu.DeviceGet(&peer, ordinal) == CUDA_SUCCESS &&
            cu.DeviceGetUuid(&theirs, peer) == CUDA_SUCCESS && memcmp(&theirs, uuid, sizeof theirs) == 0)
            cu.DeviceCanAccessPeer(&reaches, cuda_device_of(device)->handle, peer);
    }
    return reaches;
}

tutti_status cuda_pin(struct device *device, char *host, size_t bytes, char **on_device)
{
    CUdeviceptr address = 0;
    struct device_scope scope = cuda_enter(device, true);
    CUresult result = cu.MemHostRegister(host, bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result == CUDA_SUCCESS && (result = cu.MemHostGetDevicePointer(&address, host, 0)) != CUDA_SUCCESS)
        cu.MemHostUnregister(host);
    *on_device = (char *)address;
    return cuda_leave(scope, result == CUDA_SUCCESS
                                 ? TUTTI_OK
                                 : fail(TUTTI_ERROR_SYSTEM, "cannot pin %zu bytes of host memory for GPU %d: %s", bytes,
                                        device->ordinal, cuda_driver_error(result)));
}

void cuda_unpin(struct device *device, char *host)
{
    struct device_scope scope = cuda_enter(device, true);
    cu.MemHostUnregister(host);
    cuda_leave(scope, TUTTI_OK);
}

tutti_status cuda_copy(struct device *device, void *to, const void *from, size_t bytes)
{
    struct device_scope scope = cuda_enter(device, true);
    tutti_status status =
        CUDA_CALL(MemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, gpu_of(device)->copy_stream);
    CUDA_TRY(status, StreamSynchronize, gpu_of(device)->copy_stream);
    return cuda_leave(scope, status);
}

tutti_status cuda_fill(struct device *device, void *to, uint8_t value, size_t bytes)
{
    struct device_scope scope = cuda_enter(device, true);
    tutti_status status = CUDA_CALL(MemsetD8Async, (CUdeviceptr)to, value, bytes, gpu_of(device)->copy_stream);
    CUDA_TRY(status, StreamSynchronize, gpu_of(device)->copy_stream);
    return cuda_leave(scope, status);
}
