/* The constants and types of bootstrap.h, which the modules behind it use too. */
#ifndef TUTTI_BOOTSTRAP_TYPES_H
#define TUTTI_BOOTSTRAP_TYPES_H

#include <stdint.h>

#include "tutti.h"

enum {
    BOOTSTRAP_ANY_RANK = -1,
    BOOTSTRAP_MAX_BYTES = 4096,
    BOOTSTRAP_TAGS = 8,
    BOOTSTRAP_MOST_RANKS = 1 << 20, /* bounds what a size from the wire can make us allocate */
    BOOTSTRAP_NOTICE_BYTES = 48,
    BOOTSTRAP_STOPPED_BYTES = 192
};

/* Called on the bootstrap's thread, from the join's success until bootstrap_leave(). They must not block. */
struct bootstrap_events {
    void *user;
    /* The rank exited, was killed or left. `how` completes "rank 2 ...". At most once for a rank, within 1 s. */
    void (*gone)(void *user, int rank, const char *how);
    /* The rank called bootstrap_announce_failure(). It comes before that rank's `gone`. */
    void (*failed)(void *user, int rank, tutti_status status, const char *cause);
    /* A message with this tag is ready for bootstrap_receive(). */
    void (*message)(void *user, int tag);
    /* About every 100 ms. */
    void (*tick)(void *user);
    /* Some rank, perhaps this one, called bootstrap_spread(). */
    void (*heard)(void *user, uint64_t key, const void *notice);
};

/* How a rank went. A later one is the likelier cause of the others' going. */
enum bootstrap_departure {
    BOOTSTRAP_PRESENT,
    BOOTSTRAP_LEFT,        /* it said goodbye */
    BOOTSTRAP_PORT_CLOSED, /* it has left or died, or a firewall rejects it */
    BOOTSTRAP_DIED,
};

enum bootstrap_health { BOOTSTRAP_RUNNING, BOOTSTRAP_STOPPED, BOOTSTRAP_UNREACHABLE };

#endif
