/* A request passes three steps. The worker takes it from the FIFO, and starts its copies or queues it as a send. The
 * sender, with the network's lock held, posts it and sees it done. The worker then retires it. In a port that does not
 * copy, the sender's thread is the worker too. */
#include "proxy/port.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "device/engine.h"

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

/* A copy in host memory of a GPU's window that the adapters cannot address. The network reads and writes the copy, and
 * the worker moves data between it and the GPU. */
struct staging {
    struct mapping window;
    char *host; /* NULL if the network uses the window itself */
    atomic_size_t undelivered;

    pthread_mutex_t lock; /* for the rest; never held across a call of the driver */
    struct net_arrival *arrivals;
    size_t count, capacity;
};

struct port {
    struct port_options options;
    struct pinned fifo;
    struct proxy_client worker;
    struct staging staging;

    /* The worker's. */
    uint64_t taken, retired; /* tickets */
    struct engine *engine;
    uint64_t copies, copied; /* given to the engine, and finished */
    struct pinned values;    /* what it copies for the signal of each entry */

    /* From the worker to the sender. */
    atomic_uint_fast64_t sends_queued, sends_done;
    uint64_t sends_posted; /* the sender's */
    atomic_int held_up;    /* a route or -1; it orders nothing */

    /* For the cause, and for the worker's use of the trace and the sender. Never held across a call of the driver. */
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

/* ---- Staging ---- */

/* With the lock held. An arrival that continues the last one shares its copy. */
static bool append(struct staging *staging, struct net_arrival arrival)
{
    if (staging->count) {
        struct net_arrival *last = &staging->arrivals[staging->count - 1];
        if (!last->signal && last->offset + last->bytes == arrival.offset) {
            *last = (struct net_arrival){last->offset, last->bytes + arrival.bytes, arrival.signal, arrival.value};
            return true;
        }
    }
    if (staging->count == staging->capacity) {
        struct net_arrival *grown = reallocarray(staging->arrivals, 2 * staging->capacity + 16, sizeof *grown);
        if (!grown)
            return false;
        staging->arrivals = grown;
        staging->capacity = 2 * staging->capacity + 16;
    }
    staging->arrivals[staging->count++] = arrival;
    atomic_fetch_add(&staging->undelivered, 1); /* pairs with port_is_receiving(), as proxy_wake() asks */
    return true;
}

static bool note_arrival(void *user, struct net_arrival arrival)
{
    struct port *port = user;
    struct staging *staging = &port->staging;
    pthread_mutex_lock(&staging->lock);
    const bool noted = append(staging, arrival);
    pthread_mutex_unlock(&staging->lock);
    proxy_wake(&port->worker);
    return noted;
}

tutti_status port_stage(struct port *port, struct mapping window, struct net_region *copy)
{
    char *host = mmap(NULL, window.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (host == MAP_FAILED)
        return fail_system("cannot get %zu bytes of host memory to stage a buffer for the network", window.bytes);
    port->staging.window = window;
    port->staging.host = host;
    *copy = (struct net_region){host, window.bytes, NET_HOST, note_arrival, port};
    return TUTTI_OK;
}

bool port_is_receiving(struct port *port)
{
    return port && atomic_load(&port->staging.undelivered);
}

static bool copy_now(struct port *port, void *to, const void *from, size_t bytes)
{
    struct device *device = port->options.device;
    return !bytes || succeeded(port, device->backend->copy(device, to, from, bytes));
}

/* Copies the arrivals to the GPU, and stores their signals. */
static bool deliver(struct port *port)
{
    struct staging *staging = &port->staging;
    pthread_mutex_lock(&staging->lock);
    struct net_arrival *arrivals = staging->arrivals;
    const size_t count = staging->count;
    staging->arrivals = NULL;
    staging->count = staging->capacity = 0;
    pthread_mutex_unlock(&staging->lock);

    for (size_t i = 0; i < count; i++) {
        const struct net_arrival arrival = arrivals[i];
        if (!copy_now(port, staging->window.address + arrival.offset, staging->host + arrival.offset, arrival.bytes))
            break;
        net_store_signal(arrival);
    }
    free(arrivals);
    /* Pairs with port_is_receiving(): a thread that finds none sees their signals. */
    atomic_fetch_sub(&staging->undelivered, count);
    return !has_failed(port);
}

/* ---- The worker ---- */

/* With true, the trace and the sender stay until the caller unlocks. The load pairs with port_stop(). */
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
    if (!port->engine)
        return copy_now(port, to, from, bytes);
    port->copies++;
    return succeeded(port, port->options.device->backend->engine->copy(port->engine, to, from, bytes));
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
    const struct staging *staging = &port->staging;
    if (staging->host && put->bytes &&
        !copy_now(port, staging->host + put->from.offset, staging->window.address + put->from.offset, put->bytes))
        return NEVER;
    const uint64_t queued = atomic_load_explicit(&port->sends_queued, memory_order_relaxed);
    port->sends[queued % FIFO_DEPTH] = entry;
    atomic_store(&port->sends_queued, queued + 1); /* pairs with has_sends(), as proxy_wake() asks */
    if (port->options.copies && lock_unless_stopped(port)) {
        proxy_wake(port->options.sender);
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

/* The load pairs with the store in port_complete(), and the store with the load in tutti_queue_has_done(). */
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
        moved |= deliver(port);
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

bool port_post(struct port *port, struct net *net)
{
    bool moved = !port->options.copies && take_requests(port);
    for (; has_sends(port); moved = true) {
        struct port_entry *entry = port->sends[port->sends_posted++ % FIFO_DEPTH];
        entry->net_done_at = post(port, net, entry->put.peer, &entry->put.net);
    }
    return moved;
}

/* The store of the count pairs with the load in retire_requests(). */
bool port_complete(struct port *port, const struct net *net)
{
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

struct proxy_sleep port_prepare_sleep(struct port *port)
{
    return (struct proxy_sleep){may_post(port), -1, has_sends(port) ? 0 : NEVER};
}

int port_held_up_by(struct port *port)
{
    return atomic_load_explicit(&port->held_up, memory_order_relaxed);
}

void port_signal(struct port *port, struct net *net, int peer, struct net_place word, uint64_t value)
{
    post(port, net, peer, &(struct net_put){.signals = true, .signal = word, .value = value});
}

/* ---- Opening and closing ---- */

tutti_status port_open(const struct port_options *options, struct port **opened, tutti_queue *queue)
{
    struct device *device = options->device;
    struct port *port = *opened = calloc(1, sizeof *port);
    if (!port)
        return fail_system("rank %d cannot allocate a port", options->rank);
    pthread_mutex_init(&port->lock, NULL);
    pthread_mutex_init(&port->staging.lock, NULL);
    port->options = *options;
    port->taken = port->retired = options->first_ticket;
    atomic_init(&port->held_up, -1);
    port->worker = (struct proxy_client){port, device->backend->streams != NULL, serve_worker,
                                         .prepare_sleep = prepare_worker_sleep};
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
    return options->copies ? proxy_attach(device, &port->worker) : TUTTI_OK;
}

void port_stop(struct port *port)
{
    if (!port || !lock_unless_stopped(port))
        return;
    atomic_store(&port->stopped, true);
    pthread_mutex_unlock(&port->lock);
}

void port_close(struct port *port)
{
    if (!port)
        return;
    struct device *device = port->options.device;
    port_stop(port);
    proxy_detach(&port->worker);
    if (port->staging.host)
        munmap(port->staging.host, port->staging.window.bytes);
    free(port->staging.arrivals);
    if (port->engine)
        device->backend->engine->close(port->engine);
    pinned_free(device, port->fifo);
    pinned_free(device, port->values);
    pthread_mutex_destroy(&port->staging.lock);
    pthread_mutex_destroy(&port->lock);
    free(port);
}

size_t port_bytes(const struct port *port)
{
    return port->fifo.bytes;
}
