/* The meeting of hosts. Each host's hub has one connection to the registry, its uplink, and reports there the ranks
 * that come to it. Once all have come, every hub gets the roster; or else they all get the same verdict. A registry
 * keeps any number of such gatherings apart by their tickets. One thread uses it, and it starts zeroed. */
#ifndef TUTTI_BOOTSTRAP_REGISTRY_H
#define TUTTI_BOOTSTRAP_REGISTRY_H

#include "bootstrap/roster.h"
#include "sock/polls.h"
#include "sock/tcp.h"

struct registry {
    struct delegate *delegates;
    struct gathering *gatherings;
    void (*ended)(struct registry *registry, uint64_t ticket); /* may be NULL; that init is over, well or not */
};

/* Takes over what tcp_door_next() gave, a caller of another wire version too. */
void registry_admit(struct registry *registry, const struct tcp_caller *caller);

/* While it has delegates, serve it every second at least. */
void registry_polls(struct registry *registry, struct polls *polls);
void registry_serve(struct registry *registry, const struct polls *polls);
void registry_close(struct registry *registry);

/* ---- The frames of an uplink ---- */

enum report {
    REPORT_ARRIVAL, /* number: the rank; body: struct arrival */
    REPORT_ASK,     /* who is missing? */
    REPORT_MISSING, /* from the registry: text */
    REPORT_MAKER,   /* from the registry; number: the rank in whose process it is */
    REPORT_VERDICT, /* either way; number: a status; value: whether ranks that come later should hear it; text */
    REPORT_ROSTER,  /* from the registry */
};

struct arrival {
    struct entry entry;
    int32_t size;
    uint16_t is_maker, is_twin;
};

#endif
