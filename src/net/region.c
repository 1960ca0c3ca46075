#include "net/region.h"

#include <unistd.h>

#include "base/arithmetic.h"
#include "base/settings.h"

struct region *region_find(struct region *list, uint32_t number)
{
    struct region *region = list;
    while (region && region->number != number)
        region = region->next;
    return region;
}

struct region_extent region_extent(const struct region *region)
{
    if (!region)
        return (struct region_extent){0};
    return (struct region_extent){(uintptr_t)region->address, region->bytes, true, region->on_device};
}

bool region_export(struct device *device, const struct region *region, struct dma_buf *buffer)
{
    const size_t page = sysconf(_SC_PAGESIZE), before = (uintptr_t)region->address % page;
    buffer->pages = (struct mapping){region->address - before, round_up(before + region->bytes, page)};
    return region->on_device && device->backend->export_dma_buf && setting_integer(SETTING_DMABUF_ENABLE) &&
           device->backend->export_dma_buf(device, buffer->pages, &buffer->fd, &buffer->offset);
}
