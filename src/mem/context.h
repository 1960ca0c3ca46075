/* All that this folder knows of a communicator. Init fills it in, and owns what it points to. */
#ifndef TUTTI_MEM_CONTEXT_H
#define TUTTI_MEM_CONTEXT_H

#include "bootstrap/bootstrap.h"
#include "device/device.h"
#include "topo/placement.h"

/* The tags of this folder's bootstrap messages. */
enum { TAG_WINDOW, TAG_REGISTRAR };

enum multicast_mode { MULTICAST_OFF, MULTICAST_ON, MULTICAST_EMULATED };

struct mem_context {
    struct device *device;
    struct queue *queue; /* with the kernels' state and the status page */
    struct bootstrap *bootstrap;
    const struct placement *placement;
    struct remote_port *remote_port; /* NULL in one domain */
    struct trace *trace;             /* may be NULL */
    enum multicast_mode multicast;
    const char *multicast_refusal; /* why it failed init's probe, or NULL */
    uint64_t timeout, late_after;  /* in nanoseconds, for users' kernels */
    const atomic_bool *abort;      /* as in struct deadline */
    unsigned generation;           /* of the process, which a fork changes */

    void *owner; /* for the callbacks, which any thread may call */
    const unsigned char *(*device_uuid)(void *owner, int rank);
    void (*move_near_device)(void *owner); /* sets the calling thread's affinity; may be NULL */
    bool (*has_failed)(void *owner);
    void (*on_failure)(void *owner, tutti_status status, const char *cause);
};

#endif
