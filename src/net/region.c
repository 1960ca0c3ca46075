/* The memory that puts read and write. */
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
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
    return (struct extent){(uintptr_t)region->address, region->bytes, true, region->on_device || region->staged};
}

bool region_export(const struct net *net, const struct region *region, struct dma_buf *buffer)
{
    struct device *device = net->options.device;
    const size_t page = sysconf(_SC_PAGESIZE), before = (uintptr_t)region->address % page;
    buffer->pages = (struct mapping){region->address - before, round_up(before + region->bytes, page)};
    return region->on_device && device->backend->export_dma_buf && setting_integer(SETTING_DMABUF_ENABLE) &&
           device->backend->export_dma_buf(device, buffer->pages, &buffer->fd, &buffer->offset);
}

static tutti_status pin(struct net *net, struct region *region)
{
    return net->transport->pin ? net->transport->pin(net, region) : TUTTI_OK;
}

static tutti_status stage(struct net *net, struct region *region)
{
    char *copy = mmap(NULL, region->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (copy == MAP_FAILED)
        return fail_system("cannot get %zu bytes of host memory to stage a buffer for the network", region->bytes);
    region->staged = region->address;
    region->address = copy;
    region->on_device = false;
    return pin(net, region);
}

static void release(struct region *region)
{
    if (region->staged)
        munmap(region->address, region->bytes);
    free(region);
}

tutti_status net_register(struct net *net, uint32_t number, void *address, size_t bytes, enum net_memory memory)
{
    if (!address || !bytes || region_find(net, number) || (memory == NET_DEVICE && !net->options.device))
        return fail(TUTTI_ERROR_INTERNAL, "region %" PRIu32 " of the network is empty, is taken, or has no device",
                    number);
    struct region *region = calloc(1, sizeof *region);
    if (!region)
        return fail_system("cannot register memory for the network");
    *region = (struct region){.number = number, .bytes = bytes, .address = address, .on_device = memory == NET_DEVICE};

    /* An adapter that addresses the device may still refuse one buffer, as when the device's window is full. */
    tutti_status status = region->on_device && !net->traits.gpu_direct ? TUTTI_ERROR_SYSTEM : pin(net, region);
    if (status != TUTTI_OK && region->on_device)
        status = stage(net, region);
    if (status != TUTTI_OK) {
        release(region);
        return status;
    }
    /* The first regions are the busiest, so they stay in front. */
    struct region **end = &net->regions;
    while (*end)
        end = &(*end)->next;
    *end = region;
    return TUTTI_OK;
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
    if (net->transport->unpin)
        net->transport->unpin(net, region);
    *place = region->next;
    release(region);
}
