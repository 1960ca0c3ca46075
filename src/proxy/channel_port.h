/* The port of a set of users' port channels (tutti_device.h). A request's route names a peer and a channel, and its
 * signal counts up that channel's counter. It owns the port, and the counters that the network writes. */
#ifndef TUTTI_PROXY_CHANNEL_PORT_H
#define TUTTI_PROXY_CHANNEL_PORT_H

#include "proxy/remote_port.h"
#include "tutti_device/layout.h"

struct channel_port;

/* The regions of the network that one set takes. */
enum { CHANNEL_PORT_REGIONS = 2 };

struct channel_port_options {
    struct device *device;
    struct trace *trace;             /* may be NULL */
    struct remote_port *remote_port; /* NULL if all ranks are mapped */
    uint32_t first_region;
    int rank, size, count;
    struct mapping data; /* this rank's copy, as its kernels address it */
    char *data_on_host;  /* and as threads do, or NULL */
    uint64_t *tickets;   /* as in struct port_options */
};

/* Reads `routes`, which has an entry for each rank, and aims the `ports` of those that are not mapped. `*opened` is to
 * be closed in any case. */
tutti_status channel_port_open(const struct channel_port_options *options, tutti_route *routes,
                               struct channel_port **opened, tutti_queue *queue);

/* As port_stop() and port_close(). NULL is allowed. */
void channel_port_stop(struct channel_port *channels);
void channel_port_close(struct channel_port *channels);

/* For the queries of port.h. NULL for NULL. */
struct port *channel_port_port(const struct channel_port *channels);

#endif
