#include "proxy/carrier.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/log.h"
#include "device/engine.h"
#include "proxy/fifo.h"
#include "proxy/proxy.h"
#include "proxy/staging.h"

enum { QUEUE_DEPTH = 1024, REGION_DATA = 0, REGION_ARRIVALS = 1 };

/* A request for the network. */
struct send {
    uint32_t route;
    struct net_put put;
    uint64_t receipt; /* the count of puts to the peer at which it is done */
};

struct carrier {
    struct carrier_options options;
    tutti_route *routes;
    struct ring ring;
    struct proxy_client copier, sender;
    struct pinned arrivals;  /* counters for each rank and channel, which the network writes */
    struct staging *staging; /* NULL unless the network uses a copy of the buffer */
    int registered;          /* of its regions */

    /* The copier's. */
    uint64_t *signals; /* sent on each channel */
    struct engine *engine;
    uint64_t copies, copied;     /* given to the engine, and finished */
    struct pinned values;        /* what it copies for the signal in each slot of the ring */
    uint64_t began[QUEUE_DEPTH]; /* for the trace */

    /* From the copier to the sender. A send keeps its request's slot in the ring until it is done, so there is room. */
    struct send sends[QUEUE_DEPTH];
    atomic_uint_fast64_t sends_queued, sends_done;

    /* The sender's. */
    uint64_t sends_posted, dock_moves;

    /* For the cause, and for the copier's use of the trace and the sender. Never held across a call of the driver. */
    pthread_mutex_t lock;
    atomic_bool stopped;
    atomic_int held_up; /* a route plus 1 */
    atomic_int failure;
    char cause[STATUS_TEXT_BYTES];
};

static bool has_failed(struct carrier *carrier)
{
    return atomic_load(&carrier->failure) != TUTTI_OK;
}

/* The store pairs with the load in carrier_failure(), whose caller then reads the cause. */
static bool note(struct carrier *carrier, tutti_status status)
{
    if (status == TUTTI_OK)
        return true;
    pthread_mutex_lock(&carrier->lock);
    if (!has_failed(carrier)) {
        snprintf(carrier->cause, sizeof carrier->cause, "rank %d could not serve a port channel: %.900s",
                 carrier->options.rank, tutti_last_error());
        atomic_store(&carrier->failure, status);
    }
    pthread_mutex_unlock(&carrier->lock);
    return false;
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

bool carrier_is_receiving(struct carrier *carrier)
{
    return carrier && staging_has_arrivals(carrier->staging);
}

/* ---- The sender, on the proxy's network thread ---- */

/* The load pairs with the store in queue_send(). */
static bool has_sends(struct carrier *carrier)
{
    return carrier->sends_posted != atomic_load(&carrier->sends_queued);
}

static int peer_of(const struct carrier *carrier, uint32_t route)
{
    return (int)route / carrier->options.count;
}

/* After a failure nothing more is sent: a signal would vouch for data that was lost. */
static void post_sends(struct carrier *carrier)
{
    struct net *net = dock_lock(carrier->options.dock);
    while (has_sends(carrier)) {
        struct send *send = &carrier->sends[carrier->sends_posted++ % QUEUE_DEPTH];
        const int peer = peer_of(carrier, send->route);
        const bool queued = !has_failed(carrier) && note(carrier, net_put(net, peer, &send->put));
        send->receipt = queued ? net_queued(net, peer) : UINT64_MAX;
    }
    dock_unlock(carrier->options.dock);
}

/* The store of the count pairs with the load in is_done(). */
static void retire_sends(struct carrier *carrier)
{
    uint64_t done = atomic_load_explicit(&carrier->sends_done, memory_order_relaxed);
    if (done == carrier->sends_posted)
        return;
    const struct net *net = dock_lock(carrier->options.dock);
    int held_up = 0;
    while (done != carrier->sends_posted && !held_up) {
        const struct send *send = &carrier->sends[done % QUEUE_DEPTH];
        if (net_done(net, peer_of(carrier, send->route)) >= send->receipt)
            done++;
        else
            held_up = (int)send->route + 1;
    }
    dock_unlock(carrier->options.dock);
    atomic_store(&carrier->held_up, held_up);
    atomic_store(&carrier->sends_done, done);
}

static bool serve_sender(void *user)
{
    struct carrier *carrier = user;
    const bool posts = has_sends(carrier);
    if (posts)
        post_sends(carrier);
    const uint64_t moves_before = carrier->dock_moves;
    carrier->dock_moves = dock_drive(carrier->options.dock);
    retire_sends(carrier);
    return posts || carrier->dock_moves != moves_before;
}

static struct proxy_rest rest_sender(void *user)
{
    return (struct proxy_rest){true, -1, has_sends(user) ? 0 : UINT64_MAX};
}

/* ---- The copier, on the proxy's copy thread ---- */

/* With true, the communicator's parts stay until the caller unlocks. The load pairs with carrier_stop(). */
static bool lock_unless_stopped(struct carrier *carrier)
{
    pthread_mutex_lock(&carrier->lock);
    if (!atomic_load(&carrier->stopped))
        return true;
    pthread_mutex_unlock(&carrier->lock);
    return false;
}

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

/* Returns the count of sends at which this one is done. */
static uint64_t queue_send(struct carrier *carrier, uint32_t route, struct net_put put)
{
    if (carrier->staging && put.bytes && !note(carrier, staging_fetch(carrier->staging, put.from.offset, put.bytes)))
        return UINT64_MAX;
    const uint64_t queued = atomic_load_explicit(&carrier->sends_queued, memory_order_relaxed);
    carrier->sends[queued % QUEUE_DEPTH] = (struct send){.route = route, .put = put};
    atomic_store(&carrier->sends_queued, queued + 1); /* pairs with has_sends(), as proxy_wake() asks */
    if (lock_unless_stopped(carrier)) {
        proxy_wake(&carrier->sender);
        pthread_mutex_unlock(&carrier->lock);
    }
    return queued + 1;
}

static uint64_t start(void *user, const tutti_request *request)
{
    struct carrier *carrier = user;
    const struct carrier_options *options = &carrier->options;
    const uint32_t route = request_route(request), data = options->first_region + REGION_DATA;
    const int peer = peer_of(carrier, route), index = (int)route % options->count;
    const bool signals = request_verbs(request) & TUTTI_REQUEST_SIGNAL;
    const uint64_t counter = (uint64_t)(options->rank * options->count + index) * sizeof(tutti_counters);
    const struct net_put put = {.from = {data, request->words[1]},
                                .to = {data, request->words[0]},
                                .bytes = request->words[2],
                                .signals = signals,
                                .signal = {options->first_region + REGION_ARRIVALS, counter},
                                .value = carrier->signals[route] += signals};
    if (has_failed(carrier) || atomic_load(&carrier->stopped))
        return UINT64_MAX;
    if (options->trace && lock_unless_stopped(carrier)) {
        carrier->began[carrier->ring.started % QUEUE_DEPTH] = trace_start(options->trace);
        pthread_mutex_unlock(&carrier->lock);
    }
    return carrier->routes[peer].data ? start_copies(carrier, peer, index, put) : queue_send(carrier, route, put);
}

static bool is_done(void *user, const tutti_request *request, uint64_t receipt)
{
    struct carrier *carrier = user;
    const int peer = peer_of(carrier, request_route(request));
    const bool is_mapped = carrier->routes[peer].data;
    if ((is_mapped ? carrier->copied : atomic_load(&carrier->sends_done)) < receipt)
        return false;
    if (carrier->options.trace && lock_unless_stopped(carrier)) {
        trace_span(carrier->options.trace, is_mapped ? TRACE_PROXY_COPY : TRACE_PROXY_SEND,
                   carrier->began[carrier->ring.done % QUEUE_DEPTH], peer, request->words[2]);
        pthread_mutex_unlock(&carrier->lock);
    }
    return true;
}

static bool has_deliveries(struct carrier *carrier)
{
    return staging_has_arrivals(carrier->staging) && !has_failed(carrier);
}

static bool serve_copier(void *user)
{
    struct carrier *carrier = user;
    if (atomic_load(&carrier->stopped))
        return false;
    bool moved = ring_start(&carrier->ring, start, carrier);
    if (carrier->copied != carrier->copies && !has_failed(carrier))
        moved |= note(carrier, carrier->options.device->backend->engine->poll(carrier->engine, &carrier->copied));
    if (has_deliveries(carrier))
        moved |= note(carrier, staging_deliver(carrier->staging));
    return ring_retire(&carrier->ring, is_done, carrier) || moved;
}

static struct proxy_rest rest_copier(void *user)
{
    struct carrier *carrier = user;
    const bool serves = !atomic_load(&carrier->stopped);
    return (struct proxy_rest){serves, -1, serves && has_deliveries(carrier) ? 0 : UINT64_MAX};
}

/* ---- Life ---- */

static tutti_status register_data(struct carrier *carrier)
{
    const struct carrier_options *options = &carrier->options;
    const uint32_t number = options->first_region + REGION_DATA;
    const struct mapping data = options->data;
    char *on_host = options->device->backend->streams ? options->data_on_host : data.address;
    if (on_host)
        return dock_register(options->dock, number, (struct net_region){on_host, data.bytes, .memory = NET_HOST});
    if (dock_view(options->dock)->gpu_direct) {
        const struct net_region direct = {data.address, data.bytes, .memory = NET_DEVICE};
        if (dock_register(options->dock, number, direct) == TUTTI_OK)
            return TUTTI_OK;
        log_info(LOG_NET, "Port channels pass through host memory: %s", tutti_last_error());
    }
    const tutti_status status = staging_open(options->device, data, &carrier->copier, &carrier->staging);
    return status == TUTTI_OK ? dock_register(options->dock, number, staging_region(carrier->staging)) : status;
}

/* Peers put nothing before every rank has opened its channels. */
static tutti_status open_to_network(struct carrier *carrier, tutti_route *routes)
{
    const struct carrier_options *options = &carrier->options;
    const size_t bytes = (size_t)options->size * options->count * sizeof(tutti_counters);
    tutti_status status = pinned_create(options->device, bytes, &carrier->arrivals, NULL);
    if (status != TUTTI_OK || (status = register_data(carrier)) != TUTTI_OK)
        return status;
    carrier->registered++;
    struct net_region counters =
        carrier->staging ? staging_region(carrier->staging) : (struct net_region){.memory = NET_HOST};
    counters.address = carrier->arrivals.host;
    counters.bytes = carrier->arrivals.bytes;
    if ((status = dock_register(options->dock, options->first_region + REGION_ARRIVALS, counters)) != TUTTI_OK)
        return status;
    carrier->registered++;
    for (int peer = 0; peer < options->size; peer++)
        if (!routes[peer].data)
            routes[peer].ports = (tutti_counters *)carrier->arrivals.on_device + peer * options->count;
    return TUTTI_OK;
}

tutti_status carrier_open(const struct carrier_options *options, tutti_route *routes, struct carrier **opened,
                          tutti_queue *queue)
{
    struct device *device = options->device;
    struct carrier *carrier = *opened = calloc(1, sizeof *carrier);
    if (carrier) {
        carrier->options = *options;
        pthread_mutex_init(&carrier->lock, NULL);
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
    carrier->copier = (struct proxy_client){.user = carrier,
                                            .calls_driver = device->backend->streams != NULL,
                                            .progress = serve_copier,
                                            .rest = rest_copier};
    carrier->sender = (struct proxy_client){.user = carrier, .progress = serve_sender, .rest = rest_sender};
    status = proxy_join(device, &carrier->copier);
    return status == TUTTI_OK && options->dock ? proxy_join(device, &carrier->sender) : status;
}

void carrier_stop(struct carrier *carrier)
{
    if (!carrier)
        return;
    pthread_mutex_lock(&carrier->lock);
    atomic_store(&carrier->stopped, true);
    pthread_mutex_unlock(&carrier->lock);
    proxy_leave(&carrier->sender);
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
    proxy_leave(&carrier->copier);
    staging_close(carrier->staging);
    if (carrier->engine)
        device->backend->engine->close(carrier->engine);
    ring_close(&carrier->ring, device);
    pinned_free(device, carrier->values);
    pinned_free(device, carrier->arrivals);
    pthread_mutex_destroy(&carrier->lock);
    free(carrier->routes);
    free(carrier->signals);
    free(carrier);
}
