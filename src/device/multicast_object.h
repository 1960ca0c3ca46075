/* A multicast object: an address in NVSwitch that stands for one piece of memory on each of several GPUs. */
#ifndef TUTTI_DEVICE_MULTICAST_OBJECT_H
#define TUTTI_DEVICE_MULTICAST_OBJECT_H

#include "device/device.h"

struct multicast;

/* Names one to the other processes. */
struct multicast_name {
    bool on_fabric;
    struct fabric_handle handle; /* if so */
    int fd;                      /* otherwise; the caller closes it */
};

struct multicast_functions {
    /* Why the device has no multicast, or NULL. */
    const char *(*obstacle)(struct device *device);
    /* Both add this device to it. The first fills in `name`, of which it reads `on_fabric`. `bytes` is the size of a
     * whole mapping from create(). Whatever they put in `*object` is to be closed, even after a failure. */
    tutti_status (*create)(struct device *device, int devices, size_t bytes, struct multicast_name *name,
                           struct multicast **object);
    tutti_status (*import)(struct device *device, int devices, size_t bytes, const struct multicast_name *name,
                           struct multicast **object);
    /* It blocks, with no way out, until all devices have been added: call it only when that is known. */
    tutti_status (*bind)(struct multicast *object, char *memory, char **address);
    /* The first gives up all but its address, where the second puts what `from`, which is bound, stands for. */
    void (*vacate)(struct multicast *object);
    tutti_status (*move)(struct multicast *from, struct multicast *vacant);
    /* Like vacate(), it comes before the memory is unmapped. */
    void (*close)(struct multicast *object);
};

extern const struct multicast_functions cuda_multicast;

#endif
