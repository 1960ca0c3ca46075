#include "proxy/channel_port.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/log.h"

enum { REGION_DATA, REGION_ARRIVALS };

struct channel_port {
    struct channel_port_options options;
    struct port_sender sender;
    tutti_route *routes;
    struct pinned arrivals; /* counters for each rank and channel, which the network writes */
    uint32_t registered;    /* of its regions */
    uint64_t signals[];     /* sent on each route */
};

static struct port_put decode(void *user, uint32_t route, uint32_t verbs, const uint64_t words[3])
{
    struct channel_port *channels = user;
    const struct channel_port_options *options = &channels->options;
    const int peer = (int)route / options->count, index = (int)route % options->count;
    const uint64_t to = words[0], from = words[1];
    const uint64_t counter =
        (uint64_t)(options->rank * options->count + index) * sizeof(tutti_counters) + offsetof(tutti_counters, arrived);
    const bool signals = verbs & TUTTI_REQUEST_SIGNAL;
    struct port_put put = {.peer = peer,
                           .net = {.from = {options->first_region + REGION_DATA, from},
                                   .to = {options->first_region + REGION_DATA, to},
                                   .bytes = words[2],
                                   .signals = signals,
                                   .signal = {options->first_region + REGION_ARRIVALS, counter},
                                   .value = channels->signals[route] += signals}};
    const tutti_route *theirs = &channels->routes[peer];
    if (theirs->data) {
        put.mapped.to = theirs->data + to;
        put.mapped.from = options->data.address + from;
        put.mapped.signal = &theirs->theirs[2 * options->count + index].arrived;
    }
    return put;
}

/* ---- Opening and closing ---- */

/* The regions take their numbers in turn. */
static tutti_status add_region(struct channel_port *channels, struct net_region region)
{
    const tutti_status status = remote_port_register(channels->options.remote_port,
                                                     channels->options.first_region + channels->registered, region);
    channels->registered += status == TUTTI_OK;
    return status;
}

/* `*region` is what the network uses: the buffer, or a staged copy. */
static tutti_status register_data(struct channel_port *channels, struct net_region *region)
{
    const struct channel_port_options *options = &channels->options;
    const struct mapping data = options->data;
    char *on_host = options->device->backend->streams ? options->data_on_host : data.address;
    *region =
        (struct net_region){on_host ? on_host : data.address, data.bytes, .memory = on_host ? NET_HOST : NET_DEVICE};
    if (on_host)
        return add_region(channels, *region);
    if (remote_port_view(options->remote_port)->gpu_direct) {
        if (add_region(channels, *region) == TUTTI_OK)
            return TUTTI_OK;
        log_info(LOG_NET, "Port channels pass through host memory: %s", tutti_last_error());
    }
    const tutti_status status = port_stage(channels->sender.port, data, region);
    return status == TUTTI_OK ? add_region(channels, *region) : status;
}

/* Peers put nothing before every rank has opened its channels. */
static tutti_status open_to_network(struct channel_port *channels, tutti_route *routes)
{
    const struct channel_port_options *options = &channels->options;
    const struct pinned *arrivals = &channels->arrivals;
    const size_t bytes = (size_t)options->size * options->count * sizeof(tutti_counters);
    struct net_region data;
    tutti_status status = pinned_create(options->device, bytes, &channels->arrivals, NULL);
    if (status == TUTTI_OK)
        status = register_data(channels, &data);
    if (status == TUTTI_OK)
        status = add_region(channels,
                            (struct net_region){arrivals->host, arrivals->bytes, NET_HOST, data.handler, data.user});
    for (int peer = 0; status == TUTTI_OK && peer < options->size; peer++)
        if (!routes[peer].data)
            routes[peer].ports = (tutti_counters *)arrivals->on_device + peer * options->count;
    if (status == TUTTI_OK)
        remote_port_add_sender(options->remote_port, &channels->sender);
    return status;
}

tutti_status channel_port_open(const struct channel_port_options *options, tutti_route *routes,
                               struct channel_port **opened, tutti_queue *queue)
{
    const size_t route_count = (size_t)options->size * options->count;
    struct channel_port *channels = *opened = calloc(1, sizeof *channels + route_count * sizeof *channels->signals);
    if (channels) {
        channels->options = *options;
        channels->routes = calloc(options->size, sizeof *routes);
    }
    if (!channels || !channels->routes)
        return fail_system("rank %d cannot allocate its port channels", options->rank);
    memcpy(channels->routes, routes, options->size * sizeof *routes);
    const struct port_options port = {.device = options->device,
                                      .trace = options->trace,
                                      .sender =
                                          options->remote_port ? remote_port_view(options->remote_port)->sender : NULL,
                                      .rank = options->rank,
                                      .serves = "a port channel",
                                      .tickets = options->tickets,
                                      .copies = true,
                                      .user = channels,
                                      .decode = decode};
    const tutti_status status = port_open(&port, &channels->sender.port, queue);
    return status == TUTTI_OK && options->remote_port ? open_to_network(channels, routes) : status;
}

void channel_port_stop(struct channel_port *channels)
{
    if (!channels)
        return;
    port_stop(channels->sender.port);
    struct remote_port *remote = channels->options.remote_port;
    if (remote)
        remote_port_remove_sender(remote, &channels->sender);
    while (channels->registered)
        remote_port_deregister(remote, channels->options.first_region + --channels->registered);
    channels->options.remote_port = NULL; /* it may be closed before this is */
}

void channel_port_close(struct channel_port *channels)
{
    if (!channels)
        return;
    channel_port_stop(channels);
    port_close(channels->sender.port);
    pinned_free(channels->options.device, channels->arrivals);
    free(channels->routes);
    free(channels);
}

struct port *channel_port_port(const struct channel_port *channels)
{
    return channels ? channels->sender.port : NULL;
}
