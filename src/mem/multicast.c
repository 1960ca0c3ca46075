#include "mem/multicast.h"

#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "device/multicast_object.h"

static tutti_status refuse(const char *reason)
{
    return status_repeat(TUTTI_ERROR_UNSUPPORTED, reason);
}

/* Also gives every rank the handle of rank 0. */
static tutti_status agree(const struct mem_context *context, tutti_status status, struct fabric_handle *handle,
                          struct deadline deadline)
{
    struct {
        char refusal[256];
        struct fabric_handle handle;
    } mine = {.handle = *handle}, all[MAX_RANKS];
    snprintf(mine.refusal, sizeof mine.refusal, "%s", status == TUTTI_OK ? "" : tutti_last_error());
    if ((status = bootstrap_all_gather(context->bootstrap, &mine, sizeof mine, all, deadline)) != TUTTI_OK)
        return status;
    *handle = all[0].handle;
    for (int rank = 0; rank < context->placement->size; rank++) {
        char reason[STATUS_TEXT_BYTES];
        snprintf(reason, sizeof reason, "on rank %d, %.255s", rank, all[rank].refusal);
        if (all[rank].refusal[0])
            return refuse(reason);
    }
    return TUTTI_OK;
}

tutti_status multicast_agree(const struct mem_context *context, tutti_status mine, struct deadline deadline)
{
    return agree(context, mine, &(struct fabric_handle){{0}}, deadline);
}

static const char *own_obstacle(const struct mem_context *context)
{
    const struct backend *backend = context->device->backend;
    const char *obstacle = backend->multicast ? backend->multicast->obstacle(context->device)
                           : backend->streams ? "its GPU has no multicast"
                                              : "the CPU has no multicast";
    return obstacle ? obstacle
           : context->placement->ranks_on_device > 1
               ? "its GPU is shared with another rank, and multicast takes each once"
           : context->placement->path == PATH_HOST ? "data goes through host memory, which has no multicast"
           : context->multicast == MULTICAST_OFF   ? "multicast is used only with NCCL_NVLS_ENABLE=1"
                                                   : NULL;
}

tutti_status multicast_check(const struct mem_context *context, struct deadline deadline)
{
    if (context->placement->cluster.domains > 1)
        return refuse("multicast needs all ranks in one domain");
    if (context->multicast == MULTICAST_EMULATED)
        return TUTTI_OK;
    const char *obstacle = own_obstacle(context);
    if (context->placement->size == 1 && !obstacle)
        return refuse("multicast needs at least 2 ranks");
    return multicast_agree(context, obstacle ? refuse(obstacle) : TUTTI_OK, deadline);
}

static tutti_status broadcast_descriptor(const struct mem_context *context, int *fd, struct deadline deadline)
{
    char nothing = 0;
    int root = 0;
    if (context->placement->rank != root)
        return bootstrap_receive(context->bootstrap, &root, TAG_WINDOW, &nothing, 1, fd, deadline);
    tutti_status status = TUTTI_OK;
    for (int peer = 1; peer < context->placement->size && status == TUTTI_OK; peer++)
        status = bootstrap_send(context->bootstrap, peer, TAG_WINDOW, &nothing, 1, *fd, deadline);
    return status;
}

/* The driver's binding blocks for ever while a device is missing. So nobody binds before all have said that they have
 * added theirs, and that wait, like every other here, ends if a rank is gone. */
tutti_status multicast_bind(const struct mem_context *context, struct window *window, struct deadline deadline)
{
    if (context->multicast == MULTICAST_EMULATED || window->multicast)
        return TUTTI_OK;
    const struct window_part own = window->of[window->member];
    const int rank = context->placement->rank, size = context->placement->size;
    for (int member = 0; member < size; member++)
        if (window->of[member].bytes != own.bytes || window->of[member].offset != own.offset)
            return refuse("multicast needs the buffer at one offset in allocations of one size on all ranks");

    const struct multicast_functions *multicast = window->device->backend->multicast;
    struct multicast_name name = {.on_fabric = context->placement->path == PATH_FABRIC, .fd = -1};
    struct multicast *object = NULL;
    char *address = NULL;
    tutti_status mine = rank ? TUTTI_OK : multicast->create(window->device, size, own.bytes, &name, &object);
    tutti_status status = agree(context, mine, &name.handle, deadline);
    if (status == TUTTI_OK && !name.on_fabric)
        status = broadcast_descriptor(context, &name.fd, deadline);
    if (status == TUTTI_OK && rank)
        mine = multicast->import(window->device, size, own.bytes, &name, &object);
    if (status == TUTTI_OK)
        status = multicast_agree(context, mine, deadline);
    if (status == TUTTI_OK)
        status = multicast_agree(context, multicast->bind(object, own.address, &address), deadline);

    if (name.fd >= 0)
        close(name.fd);
    if (status == TUTTI_OK) {
        window->multicast = object;
        window->multicast_address = address + own.offset;
    } else if (object) {
        multicast->close(object);
    }
    return status;
}

tutti_status multicast_rebind(const struct mem_context *context, struct window *window, struct deadline deadline)
{
    if (!window->multicast)
        return TUTTI_OK;
    const struct multicast_functions *multicast = window->device->backend->multicast;
    struct window fresh = *window;
    fresh.multicast = NULL;
    tutti_status status = multicast_bind(context, &fresh, deadline);
    if (status != TUTTI_OK)
        return status;
    status = multicast->move(fresh.multicast, window->multicast);
    multicast->close(fresh.multicast);
    return bootstrap_agree(context->bootstrap, status, deadline);
}
