/* A GPU's copy engine: copies that run in order, beside its kernels, while the caller goes on. One thread uses an
 * engine at a time. */
#ifndef TUTTI_DEVICE_ENGINE_H
#define TUTTI_DEVICE_ENGINE_H

#include "device/device.h"

struct engine;

struct engine_functions {
    tutti_status (*open)(struct device *device, struct engine **engine);
    /* Waits for its copies. */
    void (*close)(struct engine *engine);
    /* Host memory must be pinned, and stay as it is until the copy has finished. */
    tutti_status (*copy)(struct engine *engine, void *to, const void *from, size_t bytes);
    /* How many copies are known to have finished. Polling brings that up to all of them. */
    tutti_status (*poll)(struct engine *engine, uint64_t *finished);
};

extern const struct engine_functions cuda_engine;

#endif
