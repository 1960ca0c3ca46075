/* What the files of the HIP back end share. */
#ifndef TUTTI_DEVICE_HIP_DEVICE_H
#define TUTTI_DEVICE_HIP_DEVICE_H

#include "device/gpu.h"
#include "device/hip/runtime.h"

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

/* The rows of hip_backend that memory.c fills. */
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

#endif
