/* An NCCL net plugin that is loaded and started, with one form for the calls in which its versions differ. */
#ifndef TUTTI_NET_BINDING_H
#define TUTTI_NET_BINDING_H

#include "net/plugin_abi.h"
#include "net/state.h"

struct binding {
    const struct abi_plugin *calls;
    int version, devices;
    void *context;
    struct abi_config config;
};

struct binding_device {
    const char *name, *pci_path;
    int memories, megabits;
    bool force_flush;
    uint64_t max_bytes;
};

/* The first plugin of NCCL_NET_PLUGIN that starts, has a device, and is named `wanted` unless that is NULL. */
bool binding_open(struct binding *binding, const char *wanted, uint64_t id, char absence[ABSENCE_BYTES]);
void binding_close(struct binding *binding);

/* These return the plugin's own result. */
int binding_device(const struct binding *binding, int index, struct binding_device *device);
int binding_listen(const struct binding *binding, int device, void *handle, void **listener);
int binding_connect(struct binding *binding, int device, void *handle, void **comm);
int binding_send(const struct binding *binding, void *comm, void *data, size_t bytes, void *pin, void **request);
int binding_receive(const struct binding *binding, void *comm, void *data, size_t bytes, void *pin, void **request);

#endif
