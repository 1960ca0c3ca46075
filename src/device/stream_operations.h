/* Work in a user's stream that takes no kernel, and can be captured. A word is in pinned host memory, as the device
 * addresses it. */
#ifndef TUTTI_DEVICE_STREAM_OPERATIONS_H
#define TUTTI_DEVICE_STREAM_OPERATIONS_H

#include "device/device.h"

struct stream_operations {
    tutti_status (*copy)(struct device *device, void *stream, void *to, const void *from, size_t bytes);
    /* Whoever sees the value also sees what the stream did before. */
    tutti_status (*write)(struct device *device, void *stream, uint64_t *word, uint64_t value);
    /* Holds the stream up until the word has that value. */
    tutti_status (*await)(struct device *device, void *stream, uint64_t *word, uint64_t value);
};

extern const struct stream_operations cuda_stream_operations;

#endif
