/* What each back end gives backend.c. */
#ifndef TUTTI_TESTS_BACKEND_OPS_H
#define TUTTI_TESTS_BACKEND_OPS_H

#include "support/backend.h"

struct backend_ops {
    const char *(*probe)(void); /* NULL, or why there is no device */
    int (*enter)(int rank);
    size_t (*free_bytes)(void);
    void *(*alloc)(enum memory_kind kind, size_t bytes);
    void (*release)(enum memory_kind kind, void *memory, size_t bytes);
    void *(*stream_create)(void);
    void (*stream_destroy)(void *stream);
    void (*stream_wait)(void *stream);
    bool (*stream_is_idle)(void *stream);
    void (*copy)(void *stream, void *to, const void *from, size_t bytes);
    void (*fill)(void *stream, void *to, unsigned char byte, size_t bytes);
    void (*graph_begin)(void *stream);
    void *(*graph_end)(void *stream);
    void (*graph_launch)(void *graph, void *stream);
    void (*graph_destroy)(void *graph);
};

extern const struct backend_ops backend_cuda, backend_hip;

#endif
