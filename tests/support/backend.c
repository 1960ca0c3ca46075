#include "support/backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"
#include "support/ranks.h"

static tutti_backend backend = TUTTI_BACKEND_CPU;

/* Tests choose their threads' contexts themselves. */
#define ON(on_stream) (&(struct shim){backend, .identity.ordinal = TUTTI_CURRENT_DEVICE, .stream = (on_stream)})

void shim_fail(const char *message)
{
    rank_fail("%s", message);
}

static void probe(const void *kind)
{
    const char *problem = shim_load(*(const tutti_backend *)kind, &(int){0});
    snprintf(rank_shared(), RANKS_SHARED_BYTES, "%s", problem ? problem : "");
}

/* Returns NULL, or why there is none. */
static const char *find_gpu(const char *name)
{
    const tutti_backend kind = strcmp(name, "hip") == 0 ? TUTTI_BACKEND_HIP : TUTTI_BACKEND_CUDA;
    const char *problem = ranks_try(&(struct ranks){.body = probe, .count = 1, .argument = &kind});
    if (problem) {
        fprintf(stderr, "Looking for a GPU failed: %s", problem);
        exit(EXIT_FAILURE);
    }
    problem = rank_shared();
    if (problem[0])
        return problem;
    backend = kind;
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
    return backend == TUTTI_BACKEND_HIP;
}

bool backend_is_gpu(void)
{
    return backend != TUTTI_BACKEND_CPU;
}

int backend_enter(int rank)
{
    if (!backend_is_gpu())
        return 0;
    int count = 0;
    const char *problem = shim_load(backend, &count);
    if (problem)
        shim_fail(problem);
    return shim_attach(backend, rank % count).identity.ordinal;
}

size_t backend_free_bytes(void)
{
    size_t bytes = 0;
    if (backend_is_gpu()) {
        shim_memory_info(ON(NULL), &bytes, &(size_t){0});
        return bytes;
    }
    FILE *file = fopen("/proc/meminfo", "re");
    CHECK(file);
    char line[256];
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

void *stream_create(void)
{
    return shim_create_stream(ON(NULL));
}

void stream_destroy(void *stream)
{
    shim_destroy_stream(ON(NULL), stream);
}

void stream_wait(void *stream)
{
    shim_wait(ON(stream));
}

bool stream_is_idle(void *stream)
{
    return shim_is_idle(ON(stream));
}

void stream_copy(void *stream, void *to, const void *from, size_t bytes)
{
    shim_copy(ON(stream), to, from, bytes);
}

void stream_fill(void *stream, void *to, unsigned char byte, size_t bytes)
{
    shim_fill(ON(stream), to, byte, bytes);
}

static void *act_on_graph(void *graph, void *stream, enum graph_action action)
{
    CHECK(backend_is_gpu());
    struct shim *shim = ON(stream);
    shim->graph = graph;
    shim_graph(shim, action);
    return shim->graph;
}

void graph_begin(void *stream)
{
    act_on_graph(NULL, stream, GRAPH_BEGIN_GLOBAL);
}

void *graph_end(void *stream)
{
    return act_on_graph(act_on_graph(NULL, stream, GRAPH_END), stream, GRAPH_INSTANTIATE);
}

void graph_launch(void *graph, void *stream)
{
    act_on_graph(graph, stream, GRAPH_LAUNCH);
}

void graph_destroy(void *graph)
{
    act_on_graph(graph, NULL, GRAPH_DESTROY);
}
