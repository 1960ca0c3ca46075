#include "net/transport.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/settings.h"

struct net_adapter adapter_describe(const struct transport *transport, int id, const char *name, const char *pci_path,
                                    uint64_t megabits)
{
    struct net_adapter adapter = {.id = id, .megabits = megabits};
    snprintf(adapter.name, sizeof adapter.name, "%s", name);
    if (transport->options->nearness)
        adapter.nearness = transport->options->nearness(transport->options->context, name, pci_path);
    return adapter;
}

/* Of those that are as near, a slower one is likely to serve the management network. */
static int nearer(const void *left, const void *right)
{
    const struct net_adapter *a = left, *b = right;
    if (a->nearness.distance != b->nearness.distance)
        return a->nearness.distance < b->nearness.distance ? -1 : 1;
    return a->megabits == b->megabits ? a->id - b->id : a->megabits > b->megabits ? -1 : 1;
}

/* The nearest after the rank's own that is as fast, and that serves the GPU in the same way. */
static int find_standby(const struct transport *transport, const struct net_adapter *adapters, int count, int nearest)
{
    for (int i = 1; i < count; i++) {
        const struct net_adapter *other = &adapters[i < nearest ? (transport->options->slot + i) % nearest : i];
        const bool serves_gpu = other->nearness.gpu_direct && (transport->flushes || !other->nearness.needs_flush);
        if (other->megabits == adapters[0].megabits && (serves_gpu || !transport->traits.gpu_direct))
            return other->id;
    }
    return -1;
}

/* Neighbouring slots have the same nearest adapters, so they take turns among them. Equal slots of hosts that are alike
 * get the same adapters, which keeps their traffic on one rail. */
int adapters_choose(struct transport *transport, struct net_adapter *adapters, int count)
{
    for (int i = 0; i < count; i++)
        adapters[i].index = i;
    qsort(adapters, count, sizeof *adapters, nearer);
    int nearest = 1;
    while (nearest < count && adapters[nearest].nearness.distance == adapters[0].nearness.distance &&
           adapters[nearest].megabits == adapters[0].megabits)
        nearest++;
    const int share = (int)least(least(greatest(count / transport->options->slots, 1), nearest), MAX_ADAPTERS);
    struct net_adapter chosen[MAX_ADAPTERS];
    for (int i = 0; i < share; i++)
        chosen[i] = adapters[(transport->options->slot * share + i) % nearest];

    struct net_traits *traits = &transport->traits;
    const struct device *device = transport->options->device;
    traits->gpu_direct = device && device->rdma && !transport->options->only_host_memory;
    traits->megabits = 0;
    traits->adapter = chosen[0].index;
    transport->flushes = (device && !device->rdma_orders) || setting_integer(SETTING_NET_FORCE_FLUSH);
    char names[sizeof traits->name] = "";
    for (int i = 0; i < share; i++) {
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%.24s", i ? "+" : "", chosen[i].name);
        traits->gpu_direct &= chosen[i].nearness.gpu_direct;
        traits->megabits += chosen[i].megabits;
        transport->flushes |= chosen[i].nearness.needs_flush;
    }
    snprintf(traits->name, sizeof traits->name, "%.26s %.100s", traits->network, names);
    transport->standby = share == 1 ? find_standby(transport, adapters, count, nearest) : -1;
    memcpy(adapters, chosen, share * sizeof *chosen);
    return share;
}

bool region_export(struct device *device, const struct region *region, struct dma_buf *buffer)
{
    const size_t page = sysconf(_SC_PAGESIZE), before = (uintptr_t)region->address % page;
    buffer->pages = (struct mapping){region->address - before, round_up(before + region->bytes, page)};
    return region->on_device && device->backend->export_dma_buf && setting_integer(SETTING_DMABUF_ENABLE) &&
           device->backend->export_dma_buf(device, buffer->pages, &buffer->fd, &buffer->offset);
}
