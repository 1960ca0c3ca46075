#include "device/gpu.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/global_lock.h"

static struct gpu_entry {
    struct gpu_entry *next;
    uint64_t key;
    alignas(max_align_t) char device[];
} *gpus;

/* The fork may have copied a device's own lock held. */
static void forget_gpus(void)
{
    gpus = NULL;
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_gpus);

static tutti_status add(const struct device *wanted, size_t bytes, uint64_t key,
                        tutti_status (*describe)(struct device *device))
{
    struct gpu_entry *gpu = malloc(sizeof *gpu + bytes);
    if (!gpu)
        return fail_system("cannot open GPU %d", wanted->ordinal);
    *gpu = (struct gpu_entry){gpus, key};
    const tutti_status status = describe(memcpy(gpu->device, wanted, bytes));
    if (status == TUTTI_OK)
        gpus = gpu;
    else
        free(gpu);
    return status;
}

tutti_status gpu_find_or_add(const struct device *wanted, size_t bytes, uint64_t key,
                             tutti_status (*describe)(struct device *device), struct device **device)
{
    global_lock_take(&lock);
    struct gpu_entry *gpu = gpus;
    while (gpu && (gpu->key != key || ((struct device *)gpu->device)->backend != wanted->backend))
        gpu = gpu->next;
    const tutti_status status = gpu ? TUTTI_OK : add(wanted, bytes, key, describe);
    if (status == TUTTI_OK)
        *device = (struct device *)(gpu ? gpu : gpus)->device;
    global_lock_drop(&lock);
    return status;
}
