#include "bench/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/gpu.h"
#include "cli.h"

/* NULL for the CPU. */
static const struct gpu_functions *vendor_of(const struct device *device)
{
#if HAVE_CUDA
    if (device->backend == TUTTI_BACKEND_CUDA)
        return &gpu_cuda;
#endif
    return device->backend == TUTTI_BACKEND_HIP ? &gpu_hip : NULL;
}

/* The same, with the device made current. */
static const struct gpu_functions *enter(const struct device *device)
{
    const struct gpu_functions *gpu = vendor_of(device);
    if (gpu)
        gpu->select(device);
    return gpu;
}

void device_open(struct device *device, tutti_backend backend, int ordinal)
{
    *device = (struct device){.backend = backend, .identity = {.ordinal = ordinal, .name = "CPU"}};
    if (vendor_of(device))
        vendor_of(device)->open(device);
    else if (backend != TUTTI_BACKEND_CPU)
        cli_die(EXIT_FAILURE, "this command was built without CUDA: set TUTTI_DEVICE=cpu");
    device->own_stream = device->stream;
}

void device_close(struct device *device)
{
    const struct gpu_functions *gpu = enter(device);
    if (gpu)
        gpu->close(device);
    *device = (struct device){0};
}

void device_use_null_stream(struct device *device)
{
    device->stream = NULL;
}

static size_t resident_bytes(void)
{
    char text[128];
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file || !fgets(text, sizeof text, file))
        cli_die(EXIT_FAILURE, "-M (--memory) cannot read /proc/self/statm: %m");
    fclose(file);
    return strtoul(text + strcspn(text, " "), NULL, 10) * (size_t)getpagesize();
}

size_t device_memory_used(const struct device *device)
{
    const struct gpu_functions *gpu = enter(device);
    return gpu ? gpu->memory_used(device) : resident_bytes();
}

void device_select(const struct device *device)
{
    enter(device);
}

void *device_alloc(const struct device *device, size_t bytes)
{
    const struct gpu_functions *gpu = enter(device);
    void *memory = NULL;
    const char *error = gpu ? gpu->alloc(bytes, &memory) : NULL;
    if (error)
        cli_die(EXIT_FAILURE, "GPU %d has no room for a buffer of %zu bytes (%s): lower -e", device->identity.ordinal,
                bytes, error);
    if (!gpu && posix_memalign(&memory, (size_t)getpagesize(), bytes) != 0)
        cli_die(EXIT_FAILURE, "there is no room for a buffer of %zu bytes: lower -e", bytes);
    return memory;
}

void device_free(const struct device *device, void *memory)
{
    const struct gpu_functions *gpu = enter(device);
    gpu ? gpu->free(device, memory) : free(memory);
}

void device_copy(const struct device *device, void *to, const void *from, size_t bytes)
{
    const struct gpu_functions *gpu = enter(device);
    if (bytes)
        gpu ? gpu->copy(device, to, from, bytes) : (void)memcpy(to, from, bytes);
}

void device_set(const struct device *device, void *to, unsigned char byte, size_t bytes)
{
    const struct gpu_functions *gpu = enter(device);
    if (bytes)
        gpu ? gpu->set(device, to, byte, bytes) : (void)memset(to, byte, bytes);
}

const void *device_view(const struct device *device, const void *memory, size_t bytes)
{
    if (!vendor_of(device))
        return memory;
    device_copy(device, device->staging, memory, bytes);
    vendor_of(device)->finish(device);
    return device->staging;
}

bool device_is_idle(const struct device *device)
{
    const struct gpu_functions *gpu = enter(device);
    return !gpu || gpu->is_idle(device);
}

void device_graph(struct device *device, enum graph_action action)
{
    const struct gpu_functions *gpu = enter(device);
    if (gpu)
        gpu->graph(device, action);
}
