#include <fcntl.h>
#include <stdlib.h>

#include "device/cuda/device.h"
#include "device/multicast_object.h"

struct multicast {
    struct device *device;
    size_t bytes, grain;
    CUmemGenericAllocationHandle handle;
    struct mapping mapping;
    bool held, bound;
};

static const char *obstacle(struct device *device)
{
    int supported = 0;
    cu.DeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, cuda_device_of(device)->handle);
    if (!cu.MulticastCreate)
        return "its driver has no multicast, which needs one for CUDA 12.1 or later";
    return supported ? NULL : "its GPU has no multicast, which needs Hopper or later and an NVSwitch";
}

/* Imports the object that `shared` stands for, or with `creates` makes one and exports it there. */
static tutti_status open_object(struct device *device, int devices, size_t bytes, bool on_fabric, bool creates,
                                void *shared, struct multicast **made)
{
    struct multicast *object = *made = calloc(1, sizeof *object);
    if (!object)
        return fail_system("cannot allocate a multicast object");
    *object = (struct multicast){.device = device, .bytes = bytes, .grain = 1};
    const CUmemAllocationHandleType type =
        on_fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    const CUmulticastObjectProp kind = {.numDevices = (unsigned)devices, .size = bytes, .handleTypes = type};
    struct device_scope scope = cuda_enter(device, true);
    tutti_status status = CUDA_CALL(MulticastGetGranularity, &object->grain, &kind, CU_MULTICAST_GRANULARITY_MINIMUM);
    if (status == TUTTI_OK && bytes % object->grain)
        status = fail(TUTTI_ERROR_UNSUPPORTED, "multicast takes multiples of %zu bytes, which %zu is not",
                      object->grain, bytes);
    if (creates)
        CUDA_TRY(status, MulticastCreate, &object->handle, &kind);
    else
        CUDA_TRY(status, MemImportFromShareableHandle, &object->handle, shared, type);
    object->held = status == TUTTI_OK;
    if (creates && CUDA_TRY(status, MemExportToShareableHandle, shared, object->handle, type, 0) == TUTTI_OK &&
        !on_fabric)
        fcntl(*(int *)shared, F_SETFD, FD_CLOEXEC);
    return cuda_leave(scope, CUDA_TRY(status, MulticastAddDevice, object->handle, cuda_device_of(device)->handle));
}

static tutti_status create(struct device *device, int devices, size_t bytes, struct multicast_name *name,
                           struct multicast **object)
{
    void *shared = name->on_fabric ? (void *)&name->handle : &name->fd;
    return open_object(device, devices, bytes, name->on_fabric, true, shared, object);
}

static tutti_status import(struct device *device, int devices, size_t bytes, const struct multicast_name *name,
                           struct multicast **object)
{
    void *shared = name->on_fabric ? (void *)&name->handle : (void *)(intptr_t)name->fd;
    return open_object(device, devices, bytes, name->on_fabric, false, shared, object);
}

static tutti_status bind_memory(struct multicast *object, char *memory, char **address)
{
    struct device_scope scope = cuda_enter(object->device, true);
    tutti_status status = CUDA_CALL(MulticastBindAddr, object->handle, 0, (CUdeviceptr)memory, object->bytes, 0);
    object->bound = status == TUTTI_OK;
    if (object->bound)
        status = cuda_map(object->device, object->handle, object->bytes, object->grain, &object->mapping);
    if (status == TUTTI_OK)
        *address = object->mapping.address;
    return cuda_leave(scope, status);
}

static void vacate(struct multicast *object)
{
    struct device_scope scope = cuda_enter(object->device, true);
    if (object->mapping.address)
        cuda_vacate(object->device, object->mapping);
    if (object->bound)
        cu.MulticastUnbind(object->handle, cuda_device_of(object->device)->handle, 0, object->bytes);
    if (object->held)
        cu.MemRelease(object->handle);
    object->bound = object->held = false;
    cuda_leave(scope, TUTTI_OK);
}

static tutti_status move(struct multicast *from, struct multicast *vacant)
{
    vacant->handle = from->handle;
    vacant->bound = vacant->held = true;
    from->bound = from->held = false;
    vacate(from);
    struct device_scope scope = cuda_enter(vacant->device, true);
    return cuda_leave(scope, cuda_map_at(vacant->device, vacant->handle, vacant->mapping));
}

static void close_object(struct multicast *object)
{
    vacate(object);
    if (object->mapping.address)
        cuda_unmap(object->device, object->mapping);
    free(object);
}

const struct multicast_functions cuda_multicast = {obstacle, create, import, bind_memory, vacate, move, close_object};
