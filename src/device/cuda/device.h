/* What the files of the CUDA back end share. */
#ifndef TUTTI_DEVICE_CUDA_DEVICE_H
#define TUTTI_DEVICE_CUDA_DEVICE_H

#include <pthread.h>

#include "base/error.h"
#include "device/cuda/driver.h"
#include "device/gpu.h"

enum { CUDA_MAX_KERNELS = 160 };

/* One for each context. After cudaDeviceReset() the context has another id, and the old record lies unused. */
struct cuda_device {
    struct device device;
    CUdevice handle;
    CUcontext context;
    unsigned long long context_id;
    int architecture;     /* as in 90 */
    CUstream copy_stream; /* for copy() and fill() */

    pthread_mutex_t lock; /* for the rest */
    CUmodule module;
    CUfunction kernels[CUDA_MAX_KERNELS];
    bool launches_early;
    struct gpu_queue *queues;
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
#define CUDA_TRY(status, name, ...) \
    ((status) = (status) != TUTTI_OK ? (status) : cuda_check(cu.name(__VA_ARGS__), "cu" #name))

static inline tutti_status cuda_check(CUresult result, const char *call)
{
    return result == CUDA_SUCCESS ? TUTTI_OK
                                  : fail(TUTTI_ERROR_DEVICE, "%s failed: %s", call, cuda_driver_error(result));
}

/* The rows of cuda_backend that memory.c and queue.c fill. */
tutti_status cuda_create(struct device *device, enum memory_use use, size_t bytes, struct mapping *mapping);
bool cuda_identify(struct device *device, const void *address, struct allocation *allocation);
bool cuda_export(struct device *device, struct mapping whole, int *fd);
tutti_status cuda_import(struct device *device, int fd, size_t bytes, struct mapping *mapping);
void cuda_unmap(struct device *device, struct mapping mapping);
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

tutti_status cuda_open_queue(struct device *device, const struct image *image, size_t state_bytes, size_t status_bytes,
                             struct queue **queue);
void cuda_close_queue(struct queue *queue);
tutti_status cuda_launch(struct queue *queue, void *stream, int kernel, struct grid grid, const void *arguments);
extern const struct stream_functions cuda_streams;

#endif
