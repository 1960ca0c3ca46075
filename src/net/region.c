/* The memory that puts read and write. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/settings.h"
#include "net/state.h"

struct region *region_find(const struct net *net, uint32_t number)
{
    struct region *region = net->regions;
    while (region && region->number != number)
        region = region->next;
    return region;
}

struct extent region_extent(const struct region *region)
{
    if (!region)
        return (struct extent){0};
    return (struct extent){(uintptr_t)region->address, region->bytes, true, region->on_device};
}

bool region_export(const struct net *net, const struct region *region, struct dma_buf *buffer)
{
    struct device *device = net->options.device;
    const size_t page = sysconf(_SC_PAGESIZE), before = (uintptr_t)region->address % page;
    buffer->pages = (struct mapping){region->address - before, round_up(before + region->bytes, page)};
    return region->on_device && device->backend->export_dma_buf && setting_integer(SETTING_DMABUF_ENABLE) &&
           device->backend->export_dma_buf(device, buffer->pages, &buffer->fd, &buffer->offset);
}

tutti_status net_pin(struct net *net, struct net_region wanted, struct region **pinned)
{
    if (!wanted.address || !wanted.bytes)
        return fail(TUTTI_ERROR_INTERNAL, "a region of the network is empty");
    if (wanted.memory == NET_DEVICE && !net->traits.gpu_direct)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s cannot register the GPU's memory", net->traits.name);
    struct region *region = malloc(sizeof *region);
    if (!region)
        return fail_system("cannot register memory for the network");
    *region = (struct region){.bytes = wanted.bytes,
                              .address = wanted.address,
                              .on_device = wanted.memory == NET_DEVICE,
                              .handler = wanted.handler,
                              .user = wanted.user};
    const tutti_status status = net->transport->pin ? net->transport->pin(net, region) : TUTTI_OK;
    if (status == TUTTI_OK)
        *pinned = region;
    else
        free(region);
    return status;
}

static void release(struct net *net, struct region *region)
{
    if (net->transport->unpin)
        net->transport->unpin(net, region);
    free(region);
}

tutti_status net_publish(struct net *net, uint32_t number, struct region *pinned)
{
    if (region_find(net, number)) {
        release(net, pinned);
        return fail(TUTTI_ERROR_INTERNAL, "region %" PRIu32 " of the network is taken", number);
    }
    /* The first regions are the busiest, so they stay in front. */
    struct region **end = &net->regions;
    while (*end)
        end = &(*end)->next;
    pinned->number = number;
    *end = pinned;
    return TUTTI_OK;
}

tutti_status net_register(struct net *net, uint32_t number, void *address, size_t bytes, enum net_memory memory)
{
    struct region *region = NULL;
    const tutti_status status = net_pin(net, (struct net_region){address, bytes, .memory = memory}, &region);
    return status == TUTTI_OK ? net_publish(net, number, region) : status;
}

static bool link_uses(const struct link *link, const struct region *region)
{
    const struct piece *piece = link->first;
    while (piece && piece->region != region && piece->signal_region != region)
        piece = piece->next;
    return piece;
}

void net_deregister(struct net *net, uint32_t number)
{
    struct region **place = &net->regions;
    while (*place && (*place)->number != number)
        place = &(*place)->next;
    struct region *region = *place;
    if (!region)
        return;
    for (struct link *link = net->links, *next; link; link = next) {
        next = link->next;
        link_settle(link);
        if (link_uses(link, region)) {
            link_fail(link, "region %" PRIu32 " was deregistered in the middle of a put", number);
            link_destroy(link);
        }
    }
    *place = region->next;
    release(net, region);
}
