#include "device/gpu.h"

#include <stdlib.h>
#include <string.h>

#include "base/global_lock.h"

static struct gpu *gpus;

/* The fork may have copied a device's own lock held. */
static void forget_gpus(void)
{
    gpus = NULL;
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_gpus);

static tutti_status add(const struct gpu *wanted, size_t bytes, tutti_status (*describe)(struct device *device))
{
    struct gpu *gpu = malloc(bytes);
    if (!gpu)
        return fail_system("cannot open GPU %d", wanted->device.ordinal);
    memcpy(gpu, wanted, bytes);
    gpu->next = gpus;
    pthread_mutex_init(&gpu->lock, NULL);
    const tutti_status status = describe(&gpu->device);
    if (status == TUTTI_OK)
        gpus = gpu;
    else
        free(gpu);
    return status;
}

tutti_status gpu_find_or_add(const struct gpu *wanted, size_t bytes, tutti_status (*describe)(struct device *device),
                             struct device **device)
{
    global_lock_take(&lock);
    struct gpu *gpu = gpus;
    while (gpu && (gpu->key != wanted->key || gpu->device.backend != wanted->device.backend))
        gpu = gpu->next;
    const tutti_status status = gpu ? TUTTI_OK : add(wanted, bytes, describe);
    if (status == TUTTI_OK)
        *device = &(gpu ? gpu : gpus)->device;
    global_lock_drop(&lock);
    return status;
}
