/* A carrier is the host's end of a set of port channels (tutti_device.h). The proxy's copy thread takes the kernels'
 * requests from its ring, and hands each to the copy engine if the peer is mapped, or else to the network thread. */
#ifndef TUTTI_PROXY_CARRIER_H
#define TUTTI_PROXY_CARRIER_H

#include "proxy/dock.h"
#include "tutti_device/layout.h"

struct carrier;

/* The regions of the dock's endpoint that one set takes. */
enum { CARRIER_REGIONS = 2 };

struct carrier_options {
    struct device *device;
    struct trace *trace; /* may be NULL */
    struct dock *dock;   /* NULL if all ranks are mapped */
    uint32_t first_region;
    int rank, size, count;
    struct mapping data; /* this rank's copy, as its kernels address it */
    char *data_on_host;  /* and as threads do, or NULL */
    uint64_t *tickets;   /* as in ring_queue() */
};

/* Reads `routes`, which has an entry for each rank, and aims the `ports` of those that are not mapped. `*opened` is to
 * be closed in any case. */
tutti_status carrier_open(const struct carrier_options *options, tutti_route *routes, struct carrier **opened,
                          tutti_queue *queue);

/* Afterwards no request is served, and the dock and the trace are not used. Kernels may still be running. It
 * does not wait for the driver. */
void carrier_stop(struct carrier *carrier);

/* They may not be any more. For both, NULL is allowed. */
void carrier_close(struct carrier *carrier);

/* The route of the oldest request, if that is waiting for the network; or -1. Any thread. */
int carrier_held_up_by(struct carrier *carrier);

/* Whether data has come over the network that kernels cannot see yet. Any thread; NULL is allowed. */
bool carrier_is_receiving(struct carrier *carrier);

/* TUTTI_OK, or why a request was lost. Any thread. */
tutti_status carrier_failure(struct carrier *carrier, const char **cause);

#endif
