/* Where one rank's buffers live and its work runs: a stream on a GPU, or the CPU, where work is done
 * when a call returns. Every function dies on failure. */
#ifndef TUTTI_CLI_BENCH_DEVICE_H
#define TUTTI_CLI_BENCH_DEVICE_H

#include <stdbool.h>
#include <stddef.h>

#include "tutti.h"

enum { DEVICE_VIEW_BYTES = 4 << 20 };

struct device_identity {
    int ordinal;
    char uuid[16], bus[32], name[96];
};

struct device {
    tutti_backend backend;
    struct device_identity identity;
    void *stream;
    void *own_stream, *context, *staging, *graph, *executable; /* private */
};

void device_open(struct device *device, tutti_backend backend, int ordinal);
void device_close(struct device *device);

/* From now on, work goes to the GPU's default stream. */
void device_use_null_stream(struct device *device);

/* The bytes that all processes have taken of a GPU, or the resident memory of this one. */
size_t device_memory_used(const struct device *device);

/* Makes it this thread's current device, for libraries that ask. */
void device_select(const struct device *device);

/* Ordinary memory, which no library knows. */
void *device_alloc(const struct device *device, size_t bytes);
void device_free(const struct device *device, void *memory);

/* In stream order. `from` may be host memory. */
void device_copy(const struct device *device, void *to, const void *from, size_t bytes);
void device_set(const struct device *device, void *to, unsigned char byte, size_t bytes);

/* At most DEVICE_VIEW_BYTES, readable by the host until the next view. */
const void *device_view(const struct device *device, const void *memory, size_t bytes);

bool device_is_idle(const struct device *device);

/* One graph at a time, on a GPU only. A thread ends all its captures before it instantiates any. */
enum graph_action { GRAPH_BEGIN, GRAPH_END, GRAPH_INSTANTIATE, GRAPH_LAUNCH, GRAPH_DESTROY };
void device_graph(struct device *device, enum graph_action action);

#endif
