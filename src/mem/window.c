#include "mem/window.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bootstrap/gather.h"
#include "device/multicast_object.h"

enum { IN_DEVICE, IN_HOST, ON_FABRIC };

static struct window_part pinned_part(struct pinned pinned)
{
    return (struct window_part){pinned.on_device, pinned.bytes, .on_host = pinned.host};
}

static void begin(const struct mem_context *context, size_t bytes, struct window *window)
{
    const struct placement *placement = context->placement;
    *window =
        (struct window){context->device, bytes, .member = placement->member, .member_count = placement->member_count};
    memcpy(window->ranks, placement->neighbours, placement->member_count * sizeof *window->ranks);
}

/* ---- Exporting this rank's part ---- */

/* Pinning gives a file its pages, from the NUMA node that the thread is on. */
static tutti_status pin_near_device(const struct mem_context *context, size_t bytes, struct pinned *pinned, int *fd)
{
    cpu_set_t cores;
    const bool moves = context->move_near_device && sched_getaffinity(0, sizeof cores, &cores) == 0;
    if (moves)
        context->move_near_device(context->owner);
    const tutti_status status = pinned_create(context->device, bytes, pinned, fd);
    if (moves)
        sched_setaffinity(0, sizeof cores, &cores);
    return status;
}

/* A CPU's windows are host memory on any path. */
static tutti_status allocate(const struct mem_context *context, size_t bytes, struct window_part *part,
                             struct window_handle *handle, int *fd)
{
    const struct placement *placement = context->placement;
    struct device *device = context->device;
    if (placement->path == PATH_HOST || !device->backend->streams) {
        struct pinned pinned = {0};
        const tutti_status status = pin_near_device(context, bytes, &pinned, fd);
        *part = pinned_part(pinned);
        *handle = (struct window_handle){.kind = IN_HOST, .bytes = part->bytes};
        return status;
    }
    struct mapping own = {0};
    handle->kind = placement->path == PATH_FABRIC ? ON_FABRIC : IN_DEVICE;
    const tutti_status status = handle->kind == ON_FABRIC
                                    ? device->backend->create_on_fabric(device, bytes, &own, &handle->fabric)
                                    : device->backend->create(device, MEMORY_FOR_HEAP, bytes, &own);
    *part = (struct window_part){.address = own.address, .bytes = own.bytes};
    handle->bytes = own.bytes;
    if (status == TUTTI_OK && handle->kind == IN_DEVICE && placement->member_count > 1 &&
        !device->backend->export(device, own, fd))
        return fail(TUTTI_ERROR_SYSTEM, "rank %d cannot get a descriptor for its heap (see ulimit -n)",
                    placement->rank);
    return status;
}

bool window_export(const struct mem_context *context, struct mapping memory, struct window *window,
                   struct window_handle *handle, int *fd)
{
    struct device *device = context->device;
    struct allocation allocation;
    if (context->placement->path != PATH_DIRECT || !device->backend->identify(device, memory.address, &allocation))
        return false;
    const struct mapping whole = allocation.whole;
    const size_t offset = (size_t)(memory.address - whole.address);
    if (memory.bytes > whole.bytes - offset ||
        (context->placement->member_count > 1 && !device->backend->export(device, whole, fd)))
        return false;
    begin(context, memory.bytes, window);
    window->of[window->member] = (struct window_part){whole.address, whole.bytes, .offset = offset};
    window->borrowed = true;
    window->id = allocation.id;
    *handle = (struct window_handle){.kind = IN_DEVICE, .bytes = whole.bytes, .offset = offset};
    return true;
}

/* ---- Mapping the peers' parts ---- */

tutti_status window_import(struct device *device, const struct window_handle *handle, int fd, struct window_part *part)
{
    if (handle->kind == IN_HOST) {
        struct pinned pinned = {0};
        const tutti_status status = pinned_import(device, fd, handle->bytes, &pinned);
        *part = pinned_part(pinned);
        return status;
    }
    struct mapping mapped = {0};
    const tutti_status status =
        handle->kind == ON_FABRIC ? device->backend->import_from_fabric(device, &handle->fabric, handle->bytes, &mapped)
                                  : device->backend->import(device, fd, handle->bytes, &mapped);
    *part = (struct window_part){mapped.address, mapped.bytes, .offset = handle->offset};
    return status;
}

void window_unmap(struct device *device, struct window_part part)
{
    if (part.on_host)
        pinned_free(device, (struct pinned){part.on_host, part.address, part.bytes});
    else if (part.address)
        device->backend->unmap(device, (struct mapping){part.address, part.bytes});
}

static bool is_reachable(const struct mem_context *context, int peer)
{
    const struct backend *backend = context->device->backend;
    return context->placement->path != PATH_DIRECT || !backend->reaches ||
           backend->reaches(context->device, context->device_uuid(context->owner, peer));
}

/* In each step a rank has one descriptor on its way, so that many ranks stay within the kernel's limit on those. */
static tutti_status map_peers(const struct mem_context *context, struct window *window,
                              const struct window_handle *handles, int own_fd, struct deadline deadline,
                              enum window_outcome *outcome)
{
    const int count = window->member_count;
    tutti_status status = TUTTI_OK, mapped = TUTTI_OK;
    for (int step = 1; step < count && status == TUTTI_OK; step++) {
        const int member = (window->member + count - step) % count, to = window->ranks[(window->member + step) % count];
        int from = window->ranks[member], fd = -1;
        char nothing = 0;
        if (own_fd >= 0 &&
            (status = bootstrap_send(context->bootstrap, to, TAG_WINDOW, &nothing, 1, own_fd, deadline)) == TUTTI_OK)
            status = bootstrap_receive(context->bootstrap, &from, TAG_WINDOW, &nothing, 1, &fd, deadline);
        if (status == TUTTI_OK && mapped == TUTTI_OK && *outcome == WINDOW_MAPPED) {
            if (is_reachable(context, from))
                mapped = window_import(window->device, &handles[from], fd, &window->of[member]);
            else
                *outcome = WINDOW_UNREACHABLE;
        }
        if (fd >= 0)
            close(fd);
    }
    if (status == TUTTI_OK && mapped == TUTTI_ERROR_DEVICE)
        *outcome = WINDOW_REFUSED;
    else if (status == TUTTI_OK && mapped != TUTTI_OK)
        status = bootstrap_agree(context->bootstrap, mapped, deadline);
    return status;
}

/* Collective. `status` is that of exporting this rank's part. Closes `fd`. */
static tutti_status exchange(const struct mem_context *context, struct window *window, tutti_status status,
                             const struct window_handle *own, int fd, struct deadline deadline,
                             enum window_outcome *outcome)
{
    struct window_handle *handles =
        gather_all(context->bootstrap, context->placement->size, own, sizeof *own, deadline, &status);
    for (int member = 0; handles && member < window->member_count && *outcome == WINDOW_MAPPED; member++)
        if (!handles[window->ranks[member]].bytes)
            *outcome = WINDOW_MISSING;
    if (handles && *outcome == WINDOW_MAPPED)
        status = map_peers(context, window, handles, fd, deadline, outcome);
    if (fd >= 0)
        close(fd);
    free(handles);
    return status;
}

/* ---- Whole windows ---- */

tutti_status window_try(const struct mem_context *context, size_t bytes, struct window *window,
                        struct deadline deadline, enum window_outcome *outcome)
{
    struct window_handle handle = {0};
    int fd = -1;
    begin(context, bytes, window);
    const tutti_status status = allocate(context, greatest(bytes, 1), &window->of[window->member], &handle, &fd);
    const bool refused = status == TUTTI_ERROR_DEVICE && handle.kind == ON_FABRIC;
    *outcome = refused ? WINDOW_REFUSED : WINDOW_MAPPED;
    return exchange(context, window, refused ? TUTTI_OK : status, &handle, fd, deadline, outcome);
}

static tutti_status try_borrowed(const struct mem_context *context, struct mapping memory, struct window *window,
                                 struct deadline deadline, enum window_outcome *outcome)
{
    struct window_handle handle = {0};
    int fd = -1;
    tutti_status status = TUTTI_OK;
    if (!window_export(context, memory, window, &handle, &fd))
        status = fail(TUTTI_ERROR_UNSUPPORTED, "rank %d cannot share %zu bytes at %p: %s", context->placement->rank,
                      memory.bytes, (void *)memory.address,
                      context->placement->path == PATH_DIRECT
                          ? "they must lie in one allocation that can be exported, such as one of tutti_alloc()"
                          : "users' memory cannot be mapped through host memory or multi-node NVLink");
    return exchange(context, window, status, &handle, fd, deadline, outcome);
}

tutti_status window_create(const struct mem_context *context, void *memory, size_t bytes, struct window *window,
                           struct deadline deadline)
{
    struct device *device = context->device;
    enum window_outcome outcome = WINDOW_MAPPED;
    tutti_status status = memory ? try_borrowed(context, (struct mapping){memory, bytes}, window, deadline, &outcome)
                                 : window_try(context, bytes, window, deadline, &outcome);
    if (status != TUTTI_OK)
        return status;
    if (outcome == WINDOW_REFUSED)
        status = TUTTI_ERROR_DEVICE;
    else if (!memory && device->backend->streams && bytes)
        status = device->backend->fill(device, window_local(window), 0, bytes);
    return bootstrap_agree(context->bootstrap, status, deadline);
}

char *window_data(const struct window *window, int rank)
{
    for (int member = 0; member < window->member_count; member++)
        if (window->ranks[member] == rank)
            return window->of[member].address + window->of[member].offset;
    return NULL;
}

void window_free(struct window *window)
{
    if (window->multicast)
        window->device->backend->multicast->close(window->multicast);
    for (int member = 0; member < window->member_count; member++)
        if (member != window->member || !window->borrowed)
            window_unmap(window->device, window->of[member]);
    *window = (struct window){0};
}

/* ---- Suspending ---- */

static struct mapping on_device(const struct window *window, int member)
{
    const struct window_part *part = &window->of[member];
    const bool is_elsewhere = part->on_host && window->device->backend->kind != TUTTI_BACKEND_CPU;
    return (struct mapping){part->address, is_elsewhere ? 0 : part->bytes};
}

struct mapping window_on_device(const struct window *window)
{
    return on_device(window, window->member);
}

void window_vacate(struct window *window)
{
    if (!window_on_device(window).bytes)
        return;
    const struct backend *backend = window->device->backend;
    if (window->multicast)
        backend->multicast->vacate(window->multicast);
    for (int member = 0; member < window->member_count; member++)
        if (member == window->member || backend->remap)
            backend->vacate(window->device, on_device(window, member));
}

/* A domain whose window has stayed in host memory takes part with one that it has no use for. */
tutti_status window_refill(const struct mem_context *context, struct window *window, struct deadline deadline)
{
    struct device *device = context->device;
    if (!window->member_count || !device->backend->remap)
        return TUTTI_OK;
    const size_t bytes = window_on_device(window).bytes;
    struct window fresh;
    enum window_outcome outcome;
    tutti_status status = window_try(context, bytes, &fresh, deadline, &outcome);
    if (status == TUTTI_OK) {
        status = outcome == WINDOW_REFUSED ? TUTTI_ERROR_DEVICE : TUTTI_OK;
        for (int member = 0; bytes && outcome == WINDOW_MAPPED && member < fresh.member_count && status == TUTTI_OK;
             member++)
            status = device->backend->remap(device, on_device(&fresh, member), on_device(window, member));
        status = bootstrap_agree(context->bootstrap, status, deadline);
    }
    window_free(&fresh);
    return status;
}
