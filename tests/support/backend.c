#include "support/backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/backend_ops.h"
#include "support/ranks.h"

static const struct backend_ops *gpu; /* NULL on the CPU */

static void probe(const void *ops)
{
    const char *problem = ((const struct backend_ops *)ops)->probe();
    snprintf(rank_shared(), RANKS_SHARED_BYTES, "%s", problem ? problem : "");
}

/* Returns NULL, or why there is none. */
static const char *find_gpu(const char *name)
{
    const struct backend_ops *ops = strcmp(name, "hip") == 0 ? &backend_hip : NULL;
#if HAVE_CUDA
    ops = ops ? ops : &backend_cuda;
#endif
    if (!ops)
        return "this build has no CUDA";
    const char *problem = ranks_try(&(struct ranks){.body = probe, .count = 1, .argument = ops});
    if (problem) {
        fprintf(stderr, "Looking for a GPU failed: %s", problem);
        exit(EXIT_FAILURE);
    }
    problem = rank_shared();
    if (problem[0])
        return problem;
    gpu = ops;
    return NULL;
}

void backend_choose(void)
{
    const char *wanted = getenv("TUTTI_DEVICE"), *problem;
    if (!wanted || !wanted[0]) {
        setenv("TUTTI_DEVICE", !find_gpu("cuda") ? "cuda" : !find_gpu("hip") ? "hip" : "cpu", 1);
    } else if (strcmp(wanted, "cpu") == 0) {
        return;
    } else if (strcmp(wanted, "cuda") != 0 && strcmp(wanted, "hip") != 0) {
        fprintf(stderr, "TUTTI_DEVICE is \"%s\", but the tests know only cpu, cuda and hip\n", wanted);
        exit(EXIT_FAILURE);
    } else if ((problem = find_gpu(wanted))) {
        printf("Skipped the GPU tests: %s\n", problem);
        exit(EXIT_SKIPPED);
    }
}

bool backend_is_hip(void)
{
    return gpu == &backend_hip;
}

bool backend_is_gpu(void)
{
    return gpu != NULL;
}

int backend_enter(int rank)
{
    return gpu ? gpu->enter(rank) : 0;
}

size_t backend_free_bytes(void)
{
    if (gpu)
        return gpu->free_bytes();
    FILE *file = fopen("/proc/meminfo", "re");
    CHECK(file);
    char line[256];
    size_t bytes = 0;
    while (!bytes && fgets(line, sizeof line, file))
        if (strncmp(line, "MemAvailable:", 13) == 0)
            bytes = strtoull(line + 13, NULL, 10) * 1024;
    fclose(file);

    /* A container's limit does not show in meminfo. */
    file = fopen("/sys/fs/cgroup/memory.max", "re");
    if (file) {
        size_t limit = fgets(line, sizeof line, file) ? strtoull(line, NULL, 10) : 0;
        bytes = limit && limit < bytes ? limit : bytes;
        fclose(file);
    }
    return bytes;
}

const char *memory_kind_name(enum memory_kind kind)
{
    static const char *const names[MEMORY_KIND_COUNT] = {"device", "pinned", "managed", "pool", "vmm"};
    return names[kind];
}

void *memory_alloc(enum memory_kind kind, size_t bytes)
{
    void *memory = gpu ? gpu->alloc(kind, bytes) : malloc(bytes);
    CHECK(memory);
    return memory;
}

void memory_free(enum memory_kind kind, void *memory, size_t bytes)
{
    if (gpu)
        gpu->release(kind, memory, bytes);
    else
        free(memory);
}

void *stream_create(void)
{
    return gpu ? gpu->stream_create() : NULL;
}

void stream_destroy(void *stream)
{
    if (gpu)
        gpu->stream_destroy(stream);
}

void stream_wait(void *stream)
{
    if (gpu)
        gpu->stream_wait(stream);
}

bool stream_is_idle(void *stream)
{
    return !gpu || gpu->stream_is_idle(stream);
}

void stream_copy(void *stream, void *to, const void *from, size_t bytes)
{
    if (bytes && gpu)
        gpu->copy(stream, to, from, bytes);
    else if (bytes)
        memcpy(to, from, bytes);
}

void stream_fill(void *stream, void *to, unsigned char byte, size_t bytes)
{
    if (bytes && gpu)
        gpu->fill(stream, to, byte, bytes);
    else if (bytes)
        memset(to, byte, bytes);
}

void graph_begin(void *stream)
{
    CHECK(gpu);
    gpu->graph_begin(stream);
}

void *graph_end(void *stream)
{
    return gpu->graph_end(stream);
}

void graph_launch(void *graph, void *stream)
{
    gpu->graph_launch(graph, stream);
}

void graph_destroy(void *graph)
{
    gpu->graph_destroy(graph);
}
