#include "net/plugin/gpu_region.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"

/* Passes are counted, so that time in which we did not run is not. */
#define CONNECTING_PASSES 10000
#define CONNECTING_NAP (200 * MICROSECOND)

struct plugin_loopback {
    char handle[ABI_HANDLE_BYTES];
    void *listener, *sender, *receiver, *registration;
    bool registered;
};

struct gpu_region {
    struct net_plugin *plugin;
    struct mapping memory;
    struct dma_buf buffer;
    bool exported;
    struct plugin_loopback loopbacks[MAX_ADAPTERS];
};

int gpu_region_register(const struct gpu_region *region, void *comm, void **handle)
{
    const struct abi_plugin *calls = region->plugin->calls;
    const struct dma_buf *buffer = &region->buffer;
    if (region->exported && calls->pin_dma_buf(comm, buffer->pages.address, buffer->pages.bytes, ABI_GPU,
                                               buffer->offset, buffer->fd, handle) == 0)
        return 0;
    return calls->pin(comm, region->memory.address, region->memory.bytes, ABI_GPU, handle);
}

static bool connect_loopback(struct net_plugin *plugin, int device, struct plugin_loopback *loopback)
{
    int result = plugin_listen(plugin, device, loopback->handle, &loopback->listener);
    for (int pass = 0; result == 0 && pass < CONNECTING_PASSES; pass++) {
        void *offload = NULL;
        if (!loopback->sender)
            result = plugin_connect(plugin, device, loopback->handle, &loopback->sender);
        if (result == 0 && !loopback->receiver)
            result = plugin->calls->accept(loopback->listener, &loopback->receiver, &offload);
        if (result == 0 && loopback->sender && loopback->receiver)
            return true;
        clock_sleep(CONNECTING_NAP);
    }
    return false;
}

tutti_status gpu_region_open(const struct transport *transport, struct net_plugin *plugin, const int *devices,
                             int memories, const struct region *region, struct gpu_region **opened)
{
    struct gpu_region *made = malloc(sizeof *made);
    if (!made)
        return fail_system("cannot register memory for the network");
    *made = (struct gpu_region){.plugin = plugin, .memory = {region->address, region->bytes}};
    made->exported = memories & ABI_DMA_BUF && plugin->calls->pin_dma_buf &&
                     region_export(transport->options->device, region, &made->buffer);
    for (int i = 0; i < transport->striping.streams; i++) {
        struct plugin_loopback *loopback = &made->loopbacks[i];
        if (!connect_loopback(plugin, devices[i], loopback)) {
            log_info(LOG_NET, "NET/Plugin: device %d does not connect to itself, so GPUDirect is untried", devices[i]);
            break;
        }
        const int result = gpu_region_register(made, loopback->receiver, &loopback->registration);
        loopback->registered = result == 0;
        if (result != 0) {
            gpu_region_close(made);
            return fail(TUTTI_ERROR_SYSTEM, "%s cannot register %zu bytes of the GPU's memory (error %d)",
                        transport->traits.name, region->bytes, result);
        }
    }
    *opened = made;
    return TUTTI_OK;
}

void gpu_region_close(struct gpu_region *region)
{
    if (!region)
        return;
    const struct abi_plugin *calls = region->plugin->calls;
    for (const struct plugin_loopback *each = region->loopbacks; each < region->loopbacks + MAX_ADAPTERS; each++) {
        if (each->registered)
            calls->unpin(each->receiver, each->registration);
        if (each->sender)
            calls->close_send(each->sender);
        if (each->receiver)
            calls->close_receive(each->receiver);
        if (each->listener)
            calls->close_listener(each->listener);
    }
    if (region->exported)
        close(region->buffer.fd);
    free(region);
}
