/* What the files of the CUDA back end share. */
#ifndef TUTTI_DEVICE_CUDA_DEVICE_H
#define TUTTI_DEVICE_CUDA_DEVICE_H

#include "device/cuda/driver.h"
#include "device/gpu.h"

/* One for each context, whose id is its key. After cudaDeviceReset() that is another, and the old one lies unused. */
struct cuda_device {
    struct gpu common;
    CUdevice handle;
    CUcontext context;
    int architecture; /* as in 90 */
    bool launches_early;
};

static inline struct cuda_device *cuda_device_of(struct device *device)
{
    return (struct cuda_device *)device;
}

struct device_scope cuda_enter(struct device *device, bool relaxed);

/* Ends the scope and passes `status` on. */
tutti_status cuda_leave(struct device_scope scope, tutti_status status);

/* Calls cu<name>, and gives the outcome. */
#define CUDA_CALL(name, ...) cuda_check(cu.name(__VA_ARGS__), "cu" #name)

/* The same unless `status` is a failure already, and leaves the outcome in it. */
#define CUDA_TRY(status, name, ...) ((status) = (status) != TUTTI_OK ? (status) : CUDA_CALL(name, __VA_ARGS__))

static inline tutti_status cuda_check(CUresult result, const char *call)
{
    return result == CUDA_SUCCESS ? TUTTI_OK
                                  : fail(TUTTI_ERROR_DEVICE, "%s failed: %s", call, cuda_driver_error(result));
}

/* Within a scope. The mapping has a reference of its own to the handle, until cuda_unmap(). `alignment` may be 0. */
tutti_status cuda_map(struct device *device, CUmemGenericAllocationHandle handle, size_t bytes, size_t alignment,
                      struct mapping *mapping);
tutti_status cuda_map_at(struct device *device, CUmemGenericAllocationHandle handle, struct mapping reserved);

/* The rows of cuda_backend that memory.c fills. */
tutti_status cuda_create(struct device *device, enum memory_use use, size_t bytes, struct mapping *mapping);
bool cuda_identify(struct device *device, const void *address, struct allocation *allocation);
bool cuda_export(struct device *device, struct mapping whole, int *fd);
tutti_status cuda_import(struct device *device, int fd, size_t bytes, struct mapping *mapping);
void cuda_unmap(struct device *device, struct mapping mapping);
void cuda_vacate(struct device *device, struct mapping mapping);
tutti_status cuda_remap(struct device *device, struct mapping from, struct mapping vacant);
void cuda_open_to_peers(struct device *device, struct mapping mapping);
bool cuda_reaches(struct device *device, const unsigned char uuid[16]);
tutti_status cuda_pin(struct device *device, char *host, size_t bytes, char **on_device);
void cuda_unpin(struct device *device, char *host);
bool cuda_export_dma_buf(struct device *device, struct mapping range, int *fd, uint64_t *offset);
tutti_status cuda_create_on_fabric(struct device *device, size_t bytes, struct mapping *mapping,
                                   struct fabric_handle *handle);
tutti_status cuda_import_from_fabric(struct device *device, const struct fabric_handle *handle, size_t bytes,
                                     struct mapping *mapping);
tutti_status cuda_copy(struct device *device, void *to, const void *from, size_t bytes);
tutti_status cuda_fill(struct device *device, void *to, uint8_t value, size_t bytes);

#endif
