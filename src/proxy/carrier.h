/* The port of a set of users' port channels (tutti_device.h). A request's route names a peer and a channel, and its
 * signal counts up that channel's counter. It owns the port, and the counters that the network writes. */
#ifndef TUTTI_PROXY_CARRIER_H
#define TUTTI_PROXY_CARRIER_H

#include "proxy/dock.h"
#include "tutti_device/layout.h"

struct carrier;

/* The regions of the network that one set takes. */
enum { CARRIER_REGIONS = 2 };

struct carrier_options {
    struct device *device;
    struct trace *trace; /* may be NULL */
    struct dock *dock;   /* NULL if all ranks are mapped */
    uint32_t first_region;
    int rank, size, count;
    struct mapping data; /* this rank's copy, as its kernels address it */
    char *data_on_host;  /* and as threads do, or NULL */
    uint64_t *tickets;   /* as in struct port_options */
};

/* Reads `routes`, which has an entry for each rank, and aims the `ports` of those that are not mapped. `*opened` is to
 * be closed in any case. */
tutti_status carrier_open(const struct carrier_options *options, tutti_route *routes, struct carrier **opened,
                          tutti_queue *queue);

/* These are the functions of port.h. For the first three, NULL is allowed. */
void carrier_stop(struct carrier *channels);
void carrier_close(struct carrier *channels);
bool carrier_is_receiving(struct carrier *channels);
int carrier_held_up_by(struct carrier *channels);
tutti_status carrier_failure(struct carrier *channels, const char **cause);

#endif
