/* What the back ends for GPUs share. */
#ifndef TUTTI_DEVICE_GPU_H
#define TUTTI_DEVICE_GPU_H

#include "device/device.h"

/* While it lasts, the thread has a device selected. In a relaxed one it may do what would otherwise break a capture. */
struct device_scope {
    void *previous_context; /* CUDA's */
    int previous_device;    /* HIP's */
    int capture_mode;
    bool moved, relaxed;
};

/* Finds the process's device with that back end and key, or else adds a copy of the first `bytes` of `wanted`, which
 * `describe` completes. */
tutti_status gpu_find_or_add(const struct device *wanted, size_t bytes, uint64_t key,
                             tutti_status (*describe)(struct device *device), struct device **device);

#endif
