/* Memory, copies, streams and graphs on the back end under test, so that one test serves the CPU and the GPU. On the
 * CPU a stream is NULL and its work is done at once. All but the first two functions run in a rank, and fail it on any
 * error.
 *
 * Allocating and freeing can wait for every kernel of the process. Ranks that are threads must therefore do both only
 * between barriers, while no call is in flight. */
#ifndef TUTTI_TESTS_BACKEND_H
#define TUTTI_TESTS_BACKEND_H

#include <stdbool.h>
#include <stddef.h>

#define EXIT_SKIPPED 77

/* Call first in main(). Takes $TUTTI_DEVICE, or sets it to a GPU if there is one. If it asks for a GPU and there is
 * none, says so and exits with EXIT_SKIPPED. This process stays clear of CUDA. */
void backend_choose(void);
bool backend_is_gpu(void);
bool backend_is_hip(void);

/* Makes the primary context of GPU `rank` modulo their number current on this thread. Returns that ordinal; 0 on the
 * CPU. */
int backend_enter(int rank);

/* What the device has free. */
size_t backend_free_bytes(void);

/* On the CPU all kinds are malloc(). */
enum memory_kind { MEMORY_DEVICE, MEMORY_PINNED, MEMORY_MANAGED, MEMORY_POOL, MEMORY_VMM, MEMORY_KIND_COUNT };

const char *memory_kind_name(enum memory_kind kind);
void *memory_alloc(enum memory_kind kind, size_t bytes);
void memory_free(enum memory_kind kind, void *memory, size_t bytes);

/* It does not synchronise with the legacy stream. */
void *stream_create(void);
void stream_destroy(void *stream);
void stream_wait(void *stream);
bool stream_is_idle(void *stream);

/* Enqueued. The host's side of a copy should be MEMORY_PINNED, or the call may block. */
void stream_copy(void *stream, void *to, const void *from, size_t bytes);
void stream_fill(void *stream, void *to, unsigned char byte, size_t bytes);

/* GPU only. graph_end() gives an executable graph of what was enqueued on the stream since graph_begin(). */
void graph_begin(void *stream);
void *graph_end(void *stream);
void graph_launch(void *graph, void *stream);
void graph_destroy(void *graph);

#endif
