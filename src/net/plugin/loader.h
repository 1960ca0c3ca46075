/* An NCCL net plugin that is loaded and started, with one form for the calls in which its versions differ.
 * The library stays loaded. */
#ifndef TUTTI_NET_PLUGIN_LOADER_H
#define TUTTI_NET_PLUGIN_LOADER_H

#include "net/link.h"
#include "net/plugin/abi.h"
#include "net/plugin/owner.h"

struct net_plugin {
    const struct abi_plugin *calls;
    struct abi_plugin widened; /* the calls of version 5, in the later layout */
    const void *symbol;
    int version, device_count;
    void *context;
    struct abi_config config;
    int devices[MAX_ADAPTERS]; /* those that the rank takes, one for each stream */
    int memories;              /* that all of them support */
    uint64_t polled_at;        /* when the latest pass began */
    struct plugin_owner *owner;
    struct parked_connection *parked; /* plugin.c keeps these */
};

/* As a transport's open() and close(), with a struct net_plugin as its state. It takes the first plugin of
 * NCCL_NET_PLUGIN that starts, has a device, and is named `wanted` unless that is NULL. */
tutti_status plugin_open(struct transport *transport, const char *wanted);
void plugin_close(struct transport *transport);

/* A plugin's init may set NCCL_TOPO_FILE, and the file may last only while the plugin is in use. This starts the one
 * that plugin_open() will take, and says nothing of failures. NULL, which may be released too, if there is none. */
struct net_plugin *plugin_start_early(struct secret secret);
void plugin_release(struct net_plugin *plugin);

/* These return the plugin's own result. */
int plugin_listen(struct net_plugin *plugin, int device, void *handle, void **listener);
int plugin_connect(struct net_plugin *plugin, int device, void *handle, void **comm);
int plugin_accept(const struct net_plugin *plugin, void *listener, void **comm);
int plugin_send(const struct net_plugin *plugin, void *comm, void *data, size_t bytes, void *pin, void **request);
int plugin_receive(const struct net_plugin *plugin, void *comm, void *data, size_t bytes, void *pin, void **request);
int plugin_register(const struct net_plugin *plugin, void *comm, const struct region *region, void **handle);

/* As a transport's pin(): prepares a GPU's region for plugin_register(). Fails if an adapter refuses the memory. */
tutti_status plugin_pin(struct transport *transport, struct region *region);
void plugin_unpin(const struct net_plugin *plugin, struct region *region);

#endif
