/* An NCCL net plugin that is loaded and started, with one form for the calls in which its versions differ. The caller
 * owns the struct. The library stays loaded. */
#ifndef TUTTI_NET_PLUGIN_LOADER_H
#define TUTTI_NET_PLUGIN_LOADER_H

#include "net/plugin/abi.h"
#include "net/transport.h"

struct net_plugin {
    const struct abi_plugin *calls;
    int version, devices;
    void *context;
    struct abi_config config;
};

struct net_plugin_device {
    const char *name, *pci_path;
    int memories, megabits;
    bool force_flush;
    uint64_t max_bytes;
};

/* The first plugin of NCCL_NET_PLUGIN that starts, has a device, and is named `wanted` unless that is NULL. */
bool plugin_open(struct net_plugin *plugin, const char *wanted, uint64_t id, char reason[REASON_BYTES]);
void plugin_close(struct net_plugin *plugin);

/* These return the plugin's own result. */
int plugin_get_device(const struct net_plugin *plugin, int index, struct net_plugin_device *device);
int plugin_listen(const struct net_plugin *plugin, int device, void *handle, void **listener);
int plugin_connect(struct net_plugin *plugin, int device, void *handle, void **comm);
int plugin_send(const struct net_plugin *plugin, void *comm, void *data, size_t bytes, void *pin, void **request);
int plugin_receive(const struct net_plugin *plugin, void *comm, void *data, size_t bytes, void *pin, void **request);

#endif
