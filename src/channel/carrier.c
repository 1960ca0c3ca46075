#include "channel/carrier.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "channel/proxy.h"
#include "channel/ring.h"
#include "device/engine.h"

enum { QUEUE_DEPTH = 1024, REGION_DATA = 0, REGION_ARRIVALS = 1 };

struct carrier {
    struct carrier_options options;
    tutti_route *routes;
    struct ring ring;
    struct proxy_client client;
    struct pinned arrivals; /* counters for each rank and channel, which the network writes */
    int registered;         /* of its regions */

    /* The proxy's. */
    uint64_t *signals; /* sent on each channel */
    struct engine *engine;
    uint64_t copies, copied; /* given to the engine, and finished */
    struct pinned values;    /* what it copies for the signal in each slot of the ring */
    uint64_t dock_moves;
    uint64_t began[QUEUE_DEPTH]; /* for the trace */

    atomic_int held_up; /* a route plus 1 */
    atomic_int failure;
    char cause[STATUS_TEXT_BYTES];
};

static bool note(struct carrier *carrier, tutti_status status)
{
    if (status != TUTTI_OK && atomic_load(&carrier->failure) == TUTTI_OK) {
        snprintf(carrier->cause, sizeof carrier->cause, "rank %d could not serve a port channel: %.900s",
                 carrier->options.rank, tutti_last_error());
        atomic_store(&carrier->failure, status);
    }
    return status == TUTTI_OK;
}

tutti_status carrier_failure(struct carrier *carrier, const char **cause)
{
    *cause = carrier->cause;
    return atomic_load(&carrier->failure);
}

int carrier_held_up_by(struct carrier *carrier)
{
    return atomic_load(&carrier->held_up) - 1;
}

/* ---- Serving ---- */

/* A back end without an engine copies before it returns. */
static tutti_status copy(struct carrier *carrier, void *to, const void *from, size_t bytes)
{
    struct device *device = carrier->options.device;
    carrier->copies += carrier->engine != NULL;
    return carrier->engine ? device->backend->engine->copy(carrier->engine, to, from, bytes)
                           : device->backend->copy(device, to, from, bytes);
}

/* The signal pairs with the load in tutti_port_wait(). On a GPU it is a copy too, and so follows the data. */
static uint64_t start_copies(struct carrier *carrier, int peer, int index, struct net_put put)
{
    const tutti_route *route = &carrier->routes[peer];
    uint64_t *signal = &route->theirs[2 * carrier->options.count + index].arrived;
    uint64_t *value = (uint64_t *)carrier->values.host + carrier->ring.started % QUEUE_DEPTH;
    *value = put.value;
    const char *from = carrier->options.data.address + put.from.offset;
    if (put.bytes && !note(carrier, copy(carrier, route->data + put.to.offset, from, put.bytes)))
        return UINT64_MAX;
    if (put.signals && !carrier->options.device->backend->streams)
        __atomic_store_n(signal, put.value, __ATOMIC_RELEASE);
    else if (put.signals && !note(carrier, copy(carrier, signal, value, sizeof *value)))
        return UINT64_MAX;
    return carrier->copies;
}

static uint64_t start_sending(struct carrier *carrier, int peer, struct net_put put)
{
    struct net *net = dock_lock(carrier->options.dock);
    const uint64_t receipt = note(carrier, net_put(net, peer, &put)) ? net_queued(net, peer) : UINT64_MAX;
    dock_unlock(carrier->options.dock);
    return receipt;
}

/* After a failure nothing more is sent: a signal would vouch for data that was lost. */
static uint64_t start(void *user, const tutti_request *request)
{
    struct carrier *carrier = user;
    const struct carrier_options *options = &carrier->options;
    const uint32_t route = request_route(request), data = options->first_region + REGION_DATA;
    const int peer = (int)route / options->count, index = (int)route % options->count;
    const bool signals = request_verbs(request) & TUTTI_REQUEST_SIGNAL;
    const uint64_t counter = (uint64_t)(options->rank * options->count + index) * sizeof(tutti_counters);
    const struct net_put put = {.from = {data, request->words[1]},
                                .to = {data, request->words[0]},
                                .bytes = request->words[2],
                                .signals = signals,
                                .signal = {options->first_region + REGION_ARRIVALS, counter},
                                .value = carrier->signals[route] += signals};
    if (atomic_load(&carrier->failure) != TUTTI_OK)
        return UINT64_MAX;
    if (options->trace)
        carrier->began[carrier->ring.started % QUEUE_DEPTH] = trace_start(options->trace);
    return carrier->routes[peer].data ? start_copies(carrier, peer, index, put) : start_sending(carrier, peer, put);
}

static bool is_done(void *user, const tutti_request *request, uint64_t receipt)
{
    struct carrier *carrier = user;
    const int peer = (int)request_route(request) / carrier->options.count;
    uint64_t done = carrier->copied;
    if (!carrier->routes[peer].data) {
        done = net_done(dock_lock(carrier->options.dock), peer);
        dock_unlock(carrier->options.dock);
        atomic_store(&carrier->held_up, done < receipt ? (int)request_route(request) + 1 : 0);
    }
    if (done >= receipt)
        trace_span(carrier->options.trace, carrier->routes[peer].data ? TRACE_PROXY_COPY : TRACE_PROXY_SEND,
                   carrier->began[carrier->ring.done % QUEUE_DEPTH], peer, request->words[2]);
    return done >= receipt;
}

static bool serve(void *user)
{
    struct carrier *carrier = user;
    bool moved = ring_start(&carrier->ring, start, carrier);
    if (carrier->copied != carrier->copies && atomic_load(&carrier->failure) == TUTTI_OK)
        moved |= note(carrier, carrier->options.device->backend->engine->poll(carrier->engine, &carrier->copied));
    if (carrier->options.dock) {
        const uint64_t moves = dock_drive(carrier->options.dock);
        moved |= moves != carrier->dock_moves;
        carrier->dock_moves = moves;
    }
    return ring_retire(&carrier->ring, is_done, carrier) || moved;
}

/* ---- Life ---- */

static tutti_status open_to_network(struct carrier *carrier, tutti_route *routes)
{
    const struct carrier_options *options = &carrier->options;
    const size_t bytes = (size_t)options->size * options->count * sizeof(tutti_counters);
    tutti_status status = pinned_create(options->device, bytes, &carrier->arrivals, NULL);
    if (status != TUTTI_OK)
        return status;
    for (int peer = 0; peer < options->size; peer++)
        if (!routes[peer].data)
            routes[peer].ports = (tutti_counters *)carrier->arrivals.on_device + peer * options->count;
    struct net *net = dock_lock(options->dock);
    status = net_register(net, options->first_region + REGION_DATA,
                          options->data_on_host ? options->data_on_host : options->data.address, options->data.bytes,
                          options->data_on_host ? NET_HOST : NET_DEVICE);
    carrier->registered = status == TUTTI_OK;
    if (status == TUTTI_OK)
        status = net_register(net, options->first_region + REGION_ARRIVALS, carrier->arrivals.host,
                              carrier->arrivals.bytes, NET_HOST);
    carrier->registered += status == TUTTI_OK;
    dock_unlock(options->dock);
    return status;
}

tutti_status carrier_open(const struct carrier_options *options, tutti_route *routes, struct carrier **opened,
                          tutti_queue *queue)
{
    struct device *device = options->device;
    struct carrier *carrier = *opened = calloc(1, sizeof *carrier);
    if (carrier) {
        carrier->options = *options;
        carrier->routes = calloc(options->size, sizeof *routes);
        carrier->signals = calloc((size_t)options->size * options->count, sizeof *carrier->signals);
    }
    if (!carrier || !carrier->routes || !carrier->signals)
        return fail_system("rank %d cannot allocate its port channels", options->rank);
    memcpy(carrier->routes, routes, options->size * sizeof *routes);
    tutti_status status = ring_open(&carrier->ring, device, QUEUE_DEPTH, 0);
    if (status == TUTTI_OK)
        status = pinned_create(device, QUEUE_DEPTH * sizeof(uint64_t), &carrier->values, NULL);
    if (status == TUTTI_OK && device->backend->engine)
        status = device->backend->engine->open(device, &carrier->engine);
    if (status == TUTTI_OK && options->dock)
        status = open_to_network(carrier, routes);
    if (status != TUTTI_OK)
        return status;
    *queue = ring_queue(&carrier->ring, options->tickets);
    carrier->client = (struct proxy_client){.user = carrier, .progress = serve};
    return proxy_join(device, &carrier->client);
}

void carrier_stop(struct carrier *carrier)
{
    if (!carrier)
        return;
    proxy_leave(&carrier->client);
    carrier->client = (struct proxy_client){0};
    while (carrier->registered) {
        net_deregister(dock_lock(carrier->options.dock), carrier->options.first_region + --carrier->registered);
        dock_unlock(carrier->options.dock);
    }
}

void carrier_close(struct carrier *carrier)
{
    if (!carrier)
        return;
    struct device *device = carrier->options.device;
    carrier_stop(carrier);
    if (carrier->engine)
        device->backend->engine->close(carrier->engine);
    ring_close(&carrier->ring, device);
    pinned_free(device, carrier->values);
    pinned_free(device, carrier->arrivals);
    free(carrier->routes);
    free(carrier->signals);
    free(carrier);
}
