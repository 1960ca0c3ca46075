/* What the back ends for GPUs share. */
#ifndef TUTTI_DEVICE_GPU_H
#define TUTTI_DEVICE_GPU_H

#include <pthread.h>

#include "base/error.h"
#include "device/device.h"

/* Each vendor's own struct begins with this. */
struct gpu {
    struct device device;
    struct gpu *next;
    uint64_t key;      /* tells it from the others of its back end */
    void *copy_stream; /* for copy() and fill() */

    pthread_mutex_t lock; /* for the rest */
    void **kernels;       /* NULL until they are loaded */
    struct gpu_queue *queues;
};

static inline struct gpu *gpu_of(struct device *device)
{
    return (struct gpu *)device;
}

/* Finds the process's device with that back end and key, or else adds a copy of the first `bytes` of `wanted`, which
 * `describe` completes. */
tutti_status gpu_find_or_add(const struct gpu *wanted, size_t bytes, tutti_status (*describe)(struct device *device),
                             struct device **device);

#endif
