/* The windows that one-sided calls put into, and the counts of their signals. Registering is collective, so every rank
 * maps those of its domain, and knows the others by their number on the network. The table owns all but the registered
 * memory. */
#ifndef TUTTI_MEM_TARGETS_H
#define TUTTI_MEM_TARGETS_H

#include <pthread.h>

#include "mem/regions.h"
#include "mem/window.h"
#include "proxy/remote_port.h"

/* Regions of the network. Those of the windows follow. */
enum { REGION_SIGNALS = REMOTE_PORT_ONE_SIDED_REGION, REGION_BOUNCE, FIRST_TARGET_REGION };

enum { TARGET_BOUNCE_BYTES = 2 << 20 };

/* Read-only outside targets.c, like the next. */
struct tutti_window {
    struct tutti_window *next;
    struct window window;
    tutti_region *region; /* NULL where collectives on it are staged */
    uint32_t net_region;
    bool is_retired;      /* deregistered, but perhaps still named by a put in a stream */
    struct port *staging; /* copies what arrives to a GPU that the adapters cannot address; or NULL */
    uint64_t bytes[];     /* of each rank's */
};

/* It starts with only the first two and the lock. */
struct targets {
    const struct mem_context *context;
    struct regions *regions;
    pthread_mutex_t lock; /* for changes to the list, and for threads other than the caller's */
    struct tutti_window *windows;
    uint32_t made;

    /* From the first window on. */
    struct window signals; /* in host memory: each part has a count of the signals from each rank */
    struct pinned bounce;  /* across domains, for a source that the network cannot address */
};

/* Collective. `*window` is NULL on every rank if the memory of any cannot be shared. */
tutti_status targets_register(struct targets *targets, struct mapping memory, struct deadline deadline,
                              tutti_window **window);

bool targets_has(const struct targets *targets, const tutti_window *window);

/* The first leaves the mappings to the second, which is for when no put of this rank's is on its way; so is the third,
 * which allows a table of zeros. */
void targets_retire(struct targets *targets, tutti_window *window);
void targets_sweep(struct targets *targets);
void targets_close(struct targets *targets);

/* False unless the network can send those bytes from where they are. */
bool targets_find_source(struct targets *targets, const void *from, size_t bytes, struct net_place *place);

/* TUTTI_IN_PROGRESS while data that has come over the network is yet to reach a GPU's window. Any thread. */
tutti_status targets_check_delivery(struct targets *targets);

/* The count of the signals from `sender`, in the memory of a member of this domain. */
static inline uint64_t *targets_count(const struct targets *targets, int member, int sender)
{
    return (uint64_t *)targets->signals.of[member].on_host + sender;
}

#endif
