#include <fcntl.h>
#include <stdlib.h>

#include "device/cuda/device.h"
#include "device/multicast_object.h"

struct multicast {
    struct device *device;
    size_t bytes, grain;
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    bool held, bound, mapped;
};

static const char *obstacle(struct device *device)
{
    int supported = 0;
    cu.DeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, cuda_device_of(device)->handle);
    if (!cu.MulticastCreate)
        return "its driver has no multicast, which needs one for CUDA 12.1 or later";
    return supported ? NULL : "its GPU has no multicast, which needs Hopper or later and an NVSwitch";
}

static CUmulticastObjectProp describe(int devices, size_t bytes, const struct multicast_name *name)
{
    return (CUmulticastObjectProp){.numDevices = (unsigned)devices,
                                   .size = bytes,
                                   .handleTypes = name->on_fabric ? CU_MEM_HANDLE_TYPE_FABRIC
                                                                  : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
}

static tutti_status prepare(struct device *device, const CUmulticastObjectProp *kind, struct multicast **made)
{
    struct multicast *object = *made = calloc(1, sizeof *object);
    if (!object)
        return fail_system("cannot allocate a multicast object");
    *object = (struct multicast){.device = device, .bytes = kind->size, .grain = 1};
    tutti_status status = TUTTI_OK;
    CUDA_TRY(status, MulticastGetGranularity, &object->grain, kind, CU_MULTICAST_GRANULARITY_MINIMUM);
    if (status == TUTTI_OK && object->bytes % object->grain)
        return fail(TUTTI_ERROR_UNSUPPORTED, "multicast takes multiples of %zu bytes, which %zu is not", object->grain,
                    object->bytes);
    return status;
}

static tutti_status create(struct device *device, int devices, size_t bytes, struct multicast_name *name,
                           struct multicast **object)
{
    const CUmulticastObjectProp kind = describe(devices, bytes, name);
    struct device_scope scope = cuda_enter(device, true);
    tutti_status status = prepare(device, &kind, object);
    if (CUDA_TRY(status, MulticastCreate, &(*object)->handle, &kind) != TUTTI_OK)
        return cuda_leave(scope, status);
    (*object)->held = true;
    void *shared = name->on_fabric ? (void *)&name->handle : &name->fd;
    CUDA_TRY(status, MemExportToShareableHandle, shared, (*object)->handle, kind.handleTypes, 0);
    if (status == TUTTI_OK && !name->on_fabric)
        fcntl(name->fd, F_SETFD, FD_CLOEXEC);
    return cuda_leave(scope, CUDA_TRY(status, MulticastAddDevice, (*object)->handle, cuda_device_of(device)->handle));
}

static tutti_status import(struct device *device, int devices, size_t bytes, const struct multicast_name *name,
                           struct multicast **object)
{
    const CUmulticastObjectProp kind = describe(devices, bytes, name);
    void *shared = name->on_fabric ? (void *)&name->handle : (void *)(intptr_t)name->fd;
    struct device_scope scope = cuda_enter(device, true);
    tutti_status status = prepare(device, &kind, object);
    if (CUDA_TRY(status, MemImportFromShareableHandle, &(*object)->handle, shared, kind.handleTypes) != TUTTI_OK)
        return cuda_leave(scope, status);
    (*object)->held = true;
    return cuda_leave(scope, CUDA_TRY(status, MulticastAddDevice, (*object)->handle, cuda_device_of(device)->handle));
}

static tutti_status bind_memory(struct multicast *object, char *memory, char **address)
{
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, cuda_device_of(object->device)->handle},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    struct device_scope scope = cuda_enter(object->device, true);
    tutti_status status = TUTTI_OK;
    CUDA_TRY(status, MulticastBindAddr, object->handle, 0, (CUdeviceptr)memory, object->bytes, 0);
    object->bound = status == TUTTI_OK;
    CUDA_TRY(status, MemAddressReserve, &object->address, object->bytes, object->grain, 0, 0);
    CUDA_TRY(status, MemMap, object->address, object->bytes, 0, object->handle, 0);
    object->mapped = status == TUTTI_OK;
    if (CUDA_TRY(status, MemSetAccess, object->address, object->bytes, &access, 1) == TUTTI_OK)
        *address = (char *)object->address;
    return cuda_leave(scope, status);
}

static void close_object(struct multicast *object)
{
    struct device_scope scope = cuda_enter(object->device, true);
    if (object->mapped)
        cu.MemUnmap(object->address, object->bytes);
    if (object->address)
        cu.MemAddressFree(object->address, object->bytes);
    if (object->bound)
        cu.MulticastUnbind(object->handle, cuda_device_of(object->device)->handle, 0, object->bytes);
    if (object->held)
        cu.MemRelease(object->handle);
    cuda_leave(scope, TUTTI_OK);
    free(object);
}

const struct multicast_functions cuda_multicast = {obstacle, create, import, bind_memory, close_object};
