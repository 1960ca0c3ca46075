/* Memory, streams and graphs as a user's program has them, without the library: on CUDA, on HIP, or on the CPU, where
 * work is done when a call returns. The command and the tests share it. */
#ifndef TUTTI_CLI_SHIM_H
#define TUTTI_CLI_SHIM_H

#include <stdbool.h>

#include "tutti.h"

enum { SHIM_VIEW_BYTES = 4 << 20 };

struct shim_identity {
    int ordinal;
    char uuid[16], bus[32], name[96];
};

/* A device and a stream on it. With the ordinal TUTTI_CURRENT_DEVICE, a call works in the thread's own context; with
 * any other, it first selects the device. */
struct shim {
    tutti_backend backend;
    struct shim_identity identity;
    void *stream, *graph; /* the caller may replace both */
    void *context, *own_stream, *staging;
};

/* The program defines it. It gets every error. */
_Noreturn void shim_fail(const char *message);

/* Loads a GPU vendor's driver and counts its GPUs. Returns NULL, or why there is none. */
const char *shim_load(tutti_backend backend, int *count);

/* Of a GPU whose driver is loaded. The first makes no context, and the second selects the primary one. */
struct shim_identity shim_identify(tutti_backend backend, int ordinal);
struct shim shim_attach(tutti_backend backend, int ordinal);

/* All of those, with a stream of its own and room for views. */
struct shim shim_open(tutti_backend backend, int ordinal);
void shim_close(struct shim *shim);

/* Makes it this thread's current device, for libraries that ask. */
void shim_select(const struct shim *shim);

/* Ordinary memory, which no library knows; NULL if there is no room. */
void *shim_alloc(const struct shim *shim, size_t bytes);
void shim_free(const struct shim *shim, void *memory);

/* GPU only. */
void *shim_alloc_pinned(const struct shim *shim, size_t bytes);
void shim_free_pinned(const struct shim *shim, void *memory);
void shim_memory_info(const struct shim *shim, size_t *available, size_t *total);

/* The new stream does not synchronise with the default one. */
void *shim_create_stream(const struct shim *shim);
void shim_destroy_stream(const struct shim *shim, void *stream);
void shim_wait(const struct shim *shim);
bool shim_is_idle(const struct shim *shim);

/* In stream order. Either side of a copy may be host memory. */
void shim_copy(const struct shim *shim, void *to, const void *from, size_t bytes);
void shim_fill(const struct shim *shim, void *to, unsigned char byte, size_t bytes);

/* At most SHIM_VIEW_BYTES, readable by the host until the next view. */
const void *shim_view(const struct shim *shim, const void *memory, size_t bytes);

/* Acts on `graph`; GPU only. A thread ends all its captures before it instantiates any. An unsafe call on any thread
 * breaks a global capture, and only one on its own thread breaks the other kind. */
enum graph_action { GRAPH_BEGIN, GRAPH_BEGIN_GLOBAL, GRAPH_END, GRAPH_INSTANTIATE, GRAPH_LAUNCH, GRAPH_DESTROY };
void shim_graph(struct shim *shim, enum graph_action action);

#endif
