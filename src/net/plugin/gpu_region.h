/* A region of GPU memory under a net plugin, which registers memory for each connection, and so only once the proxy
 * makes one. By then it is too late to call the driver, or to fall back to host memory. So the region is exported in
 * advance, and is registered on a loopback connection of each adapter. That shows whether the plugin takes it, and
 * keeps it in the plugin's registration cache. */
#ifndef TUTTI_NET_PLUGIN_GPU_REGION_H
#define TUTTI_NET_PLUGIN_GPU_REGION_H

#include "net/plugin/loader.h"

struct gpu_region;

/* `devices` are the plugin's, one for each of the endpoint's streams, and `memories` is what all of them support. Fails
 * if one refuses the memory. */
tutti_status gpu_region_open(const struct transport *transport, struct net_plugin *plugin, const int *devices,
                             int memories, const struct region *region, struct gpu_region **opened);

/* NULL is allowed. */
void gpu_region_close(struct gpu_region *region);

/* Returns the plugin's own result. */
int gpu_region_register(const struct gpu_region *region, void *comm, void **handle);

#endif
