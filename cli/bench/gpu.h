/* What each GPU vendor gives device.c. All but the first work on the thread's current device, and all die on failure.
 */
#ifndef TUTTI_CLI_BENCH_GPU_H
#define TUTTI_CLI_BENCH_GPU_H

#include "bench/device.h"

struct gpu_functions {
    void (*open)(struct device *device); /* fills in the identity, the stream and the staging */
    void (*select)(const struct device *device);
    void (*close)(const struct device *device);
    const char *(*alloc)(size_t bytes, void **memory); /* NULL, or the error's name */
    void (*free)(const struct device *device, void *memory);
    void (*copy)(const struct device *device, void *to, const void *from, size_t bytes);
    void (*set)(const struct device *device, void *to, unsigned char byte, size_t bytes);
    void (*finish)(const struct device *device);
    bool (*is_idle)(const struct device *device);
    void (*graph)(struct device *device, enum graph_action action);
    size_t (*memory_used)(const struct device *device);
};

extern const struct gpu_functions gpu_cuda, gpu_hip;

#endif
