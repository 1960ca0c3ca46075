/* A request passes three steps. The worker takes it from the FIFO, and starts its copies or queues it as a send. The
 * sender, with the network's lock held, posts it and sees it done. The worker then retires it. In a port that does not
 * copy, the sender's thread is the worker too. */
#include "proxy/port.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "device/engine.h"
#include "proxy/staging.h"

enum { FIFO_DEPTH = 1024 };

#define NEVER UINT64_MAX

/* In pinned memory. */
struct port_fifo {
    tutti_request slots[FIFO_DEPTH];
    uint64_t done;
};

/* A request, from when it is taken until it is retired. */
struct port_entry {
    struct port_put put;
    uint32_t route;
    uint64_t done_at;     /* the count of copies, or else of sends, at which it is done */
    uint64_t net_done_at; /* the sender's: the same in the network's count of puts to the peer */
    uint64_t began;       /* for the trace */
};

struct port {
    struct port_options options;
    struct pinned fifo;
    struct proxy_client worker;
    struct proxy_sender sender;
    struct staging *staging; /* NULL unless the network uses a copy of the window */

    /* The worker's. */
    uint64_t taken, retired; /* tickets */
    struct engine *engine;
    uint64_t copies, copied; /* given to the engine, and finished */
    struct pinned values;    /* what it copies for the signal of each entry */

    /* From the worker to the sender. */
    atomic_uint_fast64_t sends_queued, sends_done;
    uint64_t sends_posted; /* the sender's */
    atomic_int held_up;    /* a route or -1; it orders nothing */

    /* For the cause, and for the worker's use of the trace and the network. Never held across a call of the driver. */
    pthread_mutex_t lock;
    atomic_bool stopped;
    atomic_int failure;
    char cause[STATUS_TEXT_BYTES];

    struct port_entry entries[FIFO_DEPTH]; /* by ticket */
    struct port_entry *sends[FIFO_DEPTH];  /* a send keeps its entry until it is done, so there is room */
};

static struct port_fifo *fifo_of(const struct port *port)
{
    return (struct port_fifo *)port->fifo.host;
}

/* ---- Failure ---- */

static bool has_failed(struct port *port)
{
    return atomic_load(&port->failure) != TUTTI_OK;
}

/* Records the first failure. The store pairs with the load in port_failure(), whose caller then reads the cause. */
static bool succeeded(struct port *port, tutti_status status)
{
    if (status == TUTTI_OK)
        return true;
    pthread_mutex_lock(&port->lock);
    if (!has_failed(port)) {
        snprintf(port->cause, sizeof port->cause, "rank %d could not serve %.40s: %.900s", port->options.rank,
                 port->options.serves, tutti_last_error());
        atomic_store(&port->failure, status);
    }
    pthread_mutex_unlock(&port->lock);
    return false;
}

tutti_status port_failure(struct port *port, const char **cause)
{
    *cause = port->cause;
    return atomic_load(&port->failure);
}

/* ---- The worker ---- */

/* With true, the trace and the network stay until the caller unlocks. The load pairs with port_stop(). */
static bool lock_unless_stopped(struct port *port)
{
    pthread_mutex_lock(&port->lock);
    if (!atomic_load(&port->stopped))
        return true;
    pthread_mutex_unlock(&port->lock);
    return false;
}

/* A back end without an engine copies before it returns. */
static bool copy(struct port *port, void *to, const void *from, size_t bytes)
{
    struct device *device = port->options.device;
    port->copies += port->engine != NULL;
    return succeeded(port, port->engine ? device->backend->engine->copy(port->engine, to, from, bytes)
                                        : device->backend->copy(device, to, from, bytes));
}

/* The signal pairs with the load in tutti_port_wait(). On a GPU it is a copy too, and so follows the data. */
static uint64_t start_copies(struct port *port, const struct port_put *put)
{
    uint64_t *value = (uint64_t *)port->values.host + port->taken % FIFO_DEPTH;
    *value = put->net.value;
    if (put->net.bytes && !copy(port, put->mapped.to, put->mapped.from, put->net.bytes))
        return NEVER;
    if (put->net.signals && !port->options.device->backend->streams)
        __atomic_store_n(put->mapped.signal, *value, __ATOMIC_RELEASE);
    else if (put->net.signals && !copy(port, put->mapped.signal, value, sizeof *value))
        return NEVER;
    return port->copies;
}

static uint64_t queue_send(struct port *port, struct port_entry *entry)
{
    const struct net_put *put = &entry->put.net;
    if (port->staging && put->bytes && !succeeded(port, staging_fetch(port->staging, put->from.offset, put->bytes)))
        return NEVER;
    const uint64_t queued = atomic_load_explicit(&port->sends_queued, memory_order_relaxed);
    port->sends[queued % FIFO_DEPTH] = entry;
    atomic_store(&port->sends_queued, queued + 1); /* pairs with has_sends(), as proxy_wake() asks */
    if (port->options.copies && lock_unless_stopped(port)) {
        proxy_net_wake(port->options.net);
        pthread_mutex_unlock(&port->lock);
    }
    return queued + 1;
}

static void start(struct port *port, const tutti_request *request, struct port_entry *entry)
{
    entry->route = (uint32_t)request->head >> 8;
    entry->put = port->options.decode(port->options.user, entry->route, request->head & 0xff, request->words);
    entry->began = trace_start(port->options.trace);
    if (has_failed(port) || atomic_load(&port->stopped))
        entry->done_at = NEVER;
    else
        entry->done_at = entry->put.mapped.to ? start_copies(port, &entry->put) : queue_send(port, entry);
}

/* The load pairs with the store in tutti_queue_post(). */
static bool take_requests(struct port *port)
{
    for (const uint64_t first = port->taken;; port->taken++) {
        const tutti_request *request = &fifo_of(port)->slots[port->taken % FIFO_DEPTH];
        if (__atomic_load_n(&request->head, __ATOMIC_ACQUIRE) >> 32 != (uint32_t)(port->taken + 1))
            return port->taken != first;
        start(port, request, &port->entries[port->taken % FIFO_DEPTH]);
    }
}

/* The load pairs with the store in complete_sends(), and the store with the load in tutti_queue_has_done(). */
static bool retire_requests(struct port *port)
{
    const uint64_t first = port->retired;
    for (; port->retired != port->taken; port->retired++) {
        const struct port_entry *entry = &port->entries[port->retired % FIFO_DEPTH];
        const struct port_put *put = &entry->put;
        if ((put->mapped.to ? port->copied : atomic_load(&port->sends_done)) < entry->done_at)
            break;
        if (port->options.trace && !put->detached && lock_unless_stopped(port)) {
            trace_span(port->options.trace, put->mapped.to ? TRACE_PROXY_COPY : TRACE_PROXY_SEND, entry->began,
                       put->peer, put->net.bytes);
            pthread_mutex_unlock(&port->lock);
        }
    }
    if (port->retired != first)
        __atomic_store_n(&fifo_of(port)->done, port->retired, __ATOMIC_RELEASE);
    return port->retired != first;
}

bool port_is_receiving(struct port *port)
{
    return staging_has_arrivals(port->staging);
}

static bool has_deliveries(struct port *port)
{
    return port_is_receiving(port) && !has_failed(port);
}

static bool serve_worker(void *user)
{
    struct port *port = user;
    if (atomic_load(&port->stopped))
        return false;
    bool moved = take_requests(port);
    if (port->copied != port->copies && !has_failed(port))
        moved |= succeeded(port, port->options.device->backend->engine->poll(port->engine, &port->copied));
    if (has_deliveries(port))
        moved |= succeeded(port, staging_deliver(port->staging));
    return retire_requests(port) || moved;
}

static bool may_post(struct port *port)
{
    return !port->options.may_post || port->options.may_post(port->options.user);
}

static struct proxy_sleep prepare_worker_sleep(void *user)
{
    struct port *port = user;
    const bool serves = !atomic_load(&port->stopped);
    return (struct proxy_sleep){serves && may_post(port), -1, serves && has_deliveries(port) ? 0 : NEVER};
}

/* ---- The sender ---- */

/* The load pairs with the store in queue_send(). */
static bool has_sends(struct port *port)
{
    return port->sends_posted != atomic_load(&port->sends_queued);
}

static bool gives_up(const struct port *port, const struct net *net, int peer)
{
    return port->options.gives_up && port->options.gives_up(port->options.user, net, peer);
}

/* After a failure nothing more is sent: a signal would vouch for data that was lost. */
static uint64_t post(struct port *port, struct net *net, int peer, const struct net_put *put)
{
    if (has_failed(port) || gives_up(port, net, peer) || !succeeded(port, net_put(net, peer, put)))
        return NEVER;
    return net_queued(net, peer);
}

static bool post_sends(void *user, struct net *net)
{
    struct port *port = user;
    bool moved = !port->options.copies && take_requests(port);
    for (; has_sends(port); moved = true) {
        struct port_entry *entry = port->sends[port->sends_posted++ % FIFO_DEPTH];
        entry->net_done_at = post(port, net, entry->put.peer, &entry->put.net);
    }
    return moved;
}

/* The store of the count pairs with the load in retire_requests(). */
static bool complete_sends(void *user, const struct net *net)
{
    struct port *port = user;
    const uint64_t first = atomic_load_explicit(&port->sends_done, memory_order_relaxed);
    if (first == port->sends_posted)
        return false;
    uint64_t done = first;
    int held_up = -1;
    for (; done != port->sends_posted; done++) {
        struct port_entry *entry = port->sends[done % FIFO_DEPTH];
        if (entry->put.detached || net_done(net, entry->put.peer) >= entry->net_done_at)
            continue;
        if (!gives_up(port, net, entry->put.peer)) {
            held_up = (int)entry->route;
            break;
        }
        entry->put.detached = true; /* so the trace does not show it as sent */
    }
    atomic_store_explicit(&port->held_up, held_up, memory_order_relaxed);
    atomic_store_explicit(&port->sends_done, done, memory_order_release);
    return port->options.copies ? done != first : retire_requests(port);
}

static struct proxy_sleep prepare_sender_sleep(void *user)
{
    return (struct proxy_sleep){may_post(user), -1, has_sends(user) ? 0 : NEVER};
}

int port_held_up_by(struct port *port)
{
    return atomic_load_explicit(&port->held_up, memory_order_relaxed);
}

void port_signal(struct port *port, int peer, struct net_place word, uint64_t value)
{
    post(port, proxy_net_lock(port->options.net), peer,
         &(struct net_put){.signals = true, .signal = word, .value = value});
    proxy_net_unlock(port->options.net);
    proxy_net_progress(port->options.net);
}

/* ---- Opening and closing ---- */

tutti_status port_open(const struct port_options *options, struct port **opened, tutti_queue *queue)
{
    struct device *device = options->device;
    struct port *port = *opened = calloc(1, sizeof *port);
    if (!port)
        return fail_system("rank %d cannot allocate a port", options->rank);
    pthread_mutex_init(&port->lock, NULL);
    port->options = *options;
    port->taken = port->retired = options->first_ticket;
    atomic_init(&port->held_up, -1);
    port->worker = (struct proxy_client){port, device->backend->streams != NULL, serve_worker,
                                         .prepare_sleep = prepare_worker_sleep};
    port->sender = (struct proxy_sender){port, post_sends, complete_sends, .prepare_sleep = prepare_sender_sleep};
    tutti_status status = pinned_create(device, sizeof(struct port_fifo), &port->fifo, NULL);
    if (status == TUTTI_OK && options->copies)
        status = pinned_create(device, FIFO_DEPTH * sizeof(uint64_t), &port->values, NULL);
    if (status == TUTTI_OK && options->copies && device->backend->engine)
        status = device->backend->engine->open(device, &port->engine);
    if (status != TUTTI_OK)
        return status;
    fifo_of(port)->done = options->first_ticket;
    struct port_fifo *on_device = (struct port_fifo *)port->fifo.on_device;
    *queue = (tutti_queue){on_device->slots, &on_device->done, options->tickets, FIFO_DEPTH - 1};
    return TUTTI_OK;
}

tutti_status port_stage(struct port *port, struct mapping window, struct net_region *copy)
{
    const tutti_status status = staging_open(port->options.device, window, &port->worker, &port->staging);
    if (status == TUTTI_OK)
        *copy = staging_region(port->staging);
    return status;
}

tutti_status port_start(struct port *port)
{
    const tutti_status status = port->options.copies ? proxy_attach(port->options.device, &port->worker) : TUTTI_OK;
    if (status == TUTTI_OK && port->options.net)
        proxy_net_add_sender(port->options.net, &port->sender);
    return status;
}

void port_stop(struct port *port)
{
    if (!port || !lock_unless_stopped(port))
        return;
    atomic_store(&port->stopped, true);
    pthread_mutex_unlock(&port->lock);
    if (port->options.net)
        proxy_net_remove_sender(port->options.net, &port->sender);
}

void port_close(struct port *port)
{
    if (!port)
        return;
    struct device *device = port->options.device;
    port_stop(port);
    proxy_detach(&port->worker);
    staging_close(port->staging);
    if (port->engine)
        device->backend->engine->close(port->engine);
    pinned_free(device, port->fifo);
    pinned_free(device, port->values);
    pthread_mutex_destroy(&port->lock);
    free(port);
}

size_t port_bytes(const struct port *port)
{
    return port->fifo.bytes;
}
