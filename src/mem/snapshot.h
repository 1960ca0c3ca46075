/* A copy in host memory of chosen parts of a device's memory. The rest reads as zeros, which take no room. */
#ifndef TUTTI_MEM_SNAPSHOT_H
#define TUTTI_MEM_SNAPSHOT_H

#include "device/device.h"

/* It starts with only the first two. One of no bytes is allowed. */
struct snapshot {
    struct device *device;
    struct mapping of;
    char *copy;
};

/* Adds the bytes from `first` up to `end`. */
tutti_status snapshot_keep(struct snapshot *snapshot, size_t first, size_t end);

/* Writes all of the memory, unless nothing was kept. */
tutti_status snapshot_restore(const struct snapshot *snapshot);
void snapshot_free(struct snapshot *snapshot);

#endif
