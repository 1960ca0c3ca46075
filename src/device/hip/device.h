/* What the files of the HIP back end share. */
#ifndef TUTTI_DEVICE_HIP_DEVICE_H
#define TUTTI_DEVICE_HIP_DEVICE_H

#include <pthread.h>

#include "base/error.h"
#include "device/gpu.h"
#include "device/hip/runtime.h"

struct hip_device {
    struct device device;
    int major, minor;  /* 9 and 4 for gfx942 */
    void *copy_stream; /* a stream for copy() and fill() */

    pthread_mutex_t lock; /* for the rest */
    void **kernels;       /* NULL until they are loaded */
    struct gpu_queue *queues;
};

static inline struct hip_device *hip_device_of(struct device *device)
{
    return (struct hip_device *)device;
}

struct device_scope hip_enter(struct device *device, bool relaxed);

/* Ends the scope and passes `status` on. */
tutti_status hip_leave(struct device_scope scope, tutti_status status);

/* Every result passes through here. The runtime keeps an error for the thread's next hipGetLastError(), where the
 * program would take it for its own. */
static inline int hip_result(int error)
{
    if (error)
        hip.GetLastError();
    return error;
}

static inline tutti_status hip_check(int error, const char *call)
{
    return hip_result(error) ? fail(TUTTI_ERROR_DEVICE, "%s failed: %s", call, hip.GetErrorName(error)) : TUTTI_OK;
}

/* Calls hip<name>, and gives the outcome. */
#define HIP_CALL(name, ...) hip_check(hip.name(__VA_ARGS__), "hip" #name)

/* The same unless `status` is a failure already, and leaves the outcome in it. */
#define HIP_TRY(status, name, ...) ((status) = (status) != TUTTI_OK ? (status) : HIP_CALL(name, __VA_ARGS__))

/* Whether it succeeded. It reports no error. */
#define HIP_WORKS(name, ...) (hip_result(hip.name(__VA_ARGS__)) == HIP_OK)

/* The rows of hip_backend that memory.c and queue.c fill. */
tutti_status hip_create(struct device *device, enum memory_use use, size_t bytes, struct mapping *mapping);
bool hip_identify(struct device *device, const void *address, struct allocation *allocation);
bool hip_export(struct device *device, struct mapping whole, int *fd);
tutti_status hip_import(struct device *device, int fd, size_t bytes, struct mapping *mapping);
void hip_unmap(struct device *device, struct mapping mapping);
void hip_open_to_peers(struct device *device, struct mapping mapping);
tutti_status hip_pin(struct device *device, char *host, size_t bytes, char **on_device);
void hip_unpin(struct device *device, char *host);
bool hip_export_dma_buf(struct device *device, struct mapping range, int *fd, uint64_t *offset);
tutti_status hip_copy(struct device *device, void *to, const void *from, size_t bytes);
tutti_status hip_fill(struct device *device, void *to, uint8_t value, size_t bytes);

tutti_status hip_open_queue(struct device *device, const struct image *image, size_t state_bytes, size_t status_bytes,
                            struct queue **queue);
void hip_close_queue(struct queue *queue);
tutti_status hip_launch(struct queue *queue, void *stream, int kernel, struct grid grid, const void *arguments);
extern const struct stream_functions hip_streams;

#endif
