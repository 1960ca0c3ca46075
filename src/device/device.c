/* The choice of a back end, and the memory that users ask of one. */
#include "device/device.h"

#include <stdlib.h>
#include <strings.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/thread.h"
#include "device/hip/runtime.h"

#if HAVE_CUDA
#include "device/cuda/driver.h"
#endif

/* NULL for one that the build lacks. */
static const struct backend *backend_of(tutti_backend kind)
{
#if HAVE_CUDA
    if (kind == TUTTI_BACKEND_CUDA)
        return &cuda_backend;
#endif
    return kind == TUTTI_BACKEND_CPU ? &cpu_backend : kind == TUTTI_BACKEND_HIP ? &hip_backend : NULL;
}

static int count_devices(tutti_backend kind)
{
    return backend_of(kind) ? backend_of(kind)->count() : 0;
}

static const char *why_no_gpu(tutti_backend kind)
{
    if (kind == TUTTI_BACKEND_HIP)
        return hip_runtime_open() ? hip_runtime_open() : "the runtime sees no GPU";
#if HAVE_CUDA
    return cuda_driver_open() ? cuda_driver_open() : "the driver sees no GPU";
#else
    return "Tutti was built without nvcc";
#endif
}

/* A program may be using the GPUs of a driver that is too old for us, and the CPU would crash on its buffers. */
static bool has_cuda(void)
{
#if HAVE_CUDA
    return count_devices(TUTTI_BACKEND_CUDA) || cuda_driver_is_too_old();
#else
    return false;
#endif
}

tutti_status tutti_default_backend(tutti_backend *backend)
{
    if (!backend)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_default_backend: backend is NULL");
    const char *name = setting_text(SETTING_DEVICE);
    if (!name)
        *backend = has_cuda()                         ? TUTTI_BACKEND_CUDA
                   : count_devices(TUTTI_BACKEND_HIP) ? TUTTI_BACKEND_HIP
                                                      : TUTTI_BACKEND_CPU;
    else if (strcasecmp(name, "cpu") == 0)
        *backend = TUTTI_BACKEND_CPU;
    else if (strcasecmp(name, "cuda") == 0)
        *backend = TUTTI_BACKEND_CUDA;
    else if (strcasecmp(name, "hip") == 0)
        *backend = TUTTI_BACKEND_HIP;
    else
        return fail(TUTTI_ERROR_USAGE, "TUTTI_DEVICE=%.200s is unknown; the accepted values are cpu, cuda and hip",
                    name);
    return TUTTI_OK;
}

static tutti_status resolve(tutti_backend *backend)
{
    if ((unsigned)*backend > TUTTI_BACKEND_HIP)
        return fail(TUTTI_ERROR_ARGUMENT, "backend is %d, which is no tutti_backend", (int)*backend);
    return *backend == TUTTI_BACKEND_DEFAULT ? tutti_default_backend(backend) : TUTTI_OK;
}

tutti_status tutti_device_count(tutti_backend backend, int *count)
{
    if (!count)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_device_count: count is NULL");
    tutti_status status = resolve(&backend);
    if (status == TUTTI_OK)
        *count = count_devices(backend);
    return status;
}

tutti_status device_open(tutti_backend backend, int ordinal, int fallback, struct device **device)
{
    tutti_status status = resolve(&backend);
    if (status != TUTTI_OK)
        return status;
    int count = count_devices(backend);
    if (count == 0)
        return fail(TUTTI_ERROR_UNSUPPORTED, "the %s back end cannot run: %s",
                    backend == TUTTI_BACKEND_HIP ? "hip" : "cuda", why_no_gpu(backend));
    if (ordinal < TUTTI_CURRENT_DEVICE || ordinal >= count)
        return fail(TUTTI_ERROR_ARGUMENT, "device is %d, but the process has %d of this back end", ordinal, count);
    return backend_of(backend)->open(ordinal, fallback % count, device);
}

/* ---- Users' memory ---- */

struct user_allocation {
    struct user_allocation *next;
    struct device *device;
    struct mapping mapping;
};

static struct global_lock lock = GLOBAL_LOCK_INIT(NULL);
static struct user_allocation *allocations;

tutti_status tutti_alloc(tutti_backend backend, int ordinal, size_t bytes, void **memory)
{
    if (!memory)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_alloc: memory is NULL");
    *memory = NULL;
    if (bytes > MAX_BUFFER_BYTES)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_alloc: bytes is %zu, which is more than any machine addresses", bytes);
    struct user_allocation made = {0};
    tutti_status status = device_open(backend, ordinal, 0, &made.device);
    if (status != TUTTI_OK || bytes == 0)
        return status;
    struct user_allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return fail_system("tutti_alloc");
    status = made.device->backend->create(made.device, MEMORY_FOR_USER, bytes, &made.mapping);
    if (status != TUTTI_OK) {
        free(allocation);
        return status;
    }
    made.device->backend->open_to_peers(made.device, made.mapping);
    log_info(LOG_ALLOC, "Allocated %zu bytes at %p", made.mapping.bytes, (void *)made.mapping.address);
    global_lock_take(&lock);
    made.next = allocations;
    *allocation = made;
    allocations = allocation;
    global_lock_drop(&lock);
    *memory = made.mapping.address;
    return TUTTI_OK;
}

tutti_status tutti_free(void *memory)
{
    if (!memory)
        return TUTTI_OK;
    global_lock_take(&lock);
    struct user_allocation **link = &allocations;
    while (*link && (*link)->mapping.address != memory)
        link = &(*link)->next;
    struct user_allocation *allocation = *link;
    if (allocation)
        *link = allocation->next;
    global_lock_drop(&lock);
    if (!allocation)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_free: memory %p is not from tutti_alloc(), or was freed", memory);
    allocation->device->backend->unmap(allocation->device, allocation->mapping);
    free(allocation);
    return TUTTI_OK;
}
