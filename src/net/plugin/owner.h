/* The thread that makes one endpoint's connections in a plugin, and otherwise sleeps.
 *
 * aws-ofi-nccl ties a connection to the thread that called listen() or connect() for it. When one is closed with a
 * request pending, all the others of that thread fail. So no two communicators may share that thread. */
#ifndef TUTTI_NET_PLUGIN_OWNER_H
#define TUTTI_NET_PLUGIN_OWNER_H

#include "device/device.h"

struct plugin_owner;

tutti_status plugin_owner_start(struct device *device, struct plugin_owner **started);

/* NULL is allowed. */
void plugin_owner_stop(struct plugin_owner *owner);

/* From any thread: runs the function on the owner's, with the device selected. Gives its result and its errno. */
int plugin_owner_call(struct plugin_owner *owner, int (*function)(const void *argument), const void *argument);

#endif
