#include "proxy/dock.h"

#include <stdio.h>
#include <stdlib.h>

#include "abi/transfer.h"
#include "base/error.h"
#include "base/log.h"
#include "proxy/fifo.h"
#include "proxy/proxy.h"

enum { QUEUE_DEPTH = 1024, REGION_WORDS = 0, REGION_BOXES = 1 };

/* While a kernel assists, the proxy looks in this often. */
#define ASSISTED_REST (10 * MILLISECOND)

struct dock {
    struct device *device;
    struct trace *trace;
    int ranks;
    struct pinned words, boxes;
    struct mapping device_boxes;
    struct dock_view view;
    struct proxy_client client;
    atomic_uint_fast64_t expected;
    atomic_bool captured, finished, assisted;

    pthread_mutex_t lock; /* for the rest */
    struct net *net;
    struct ring ring;
    uint64_t moves;
    bool *written_off;
    int refused; /* a peer for which the network would not take a put, or -1 */
    char refusal[256];
    uint64_t began[QUEUE_DEPTH]; /* for the trace */
};

/* ---- Serving the queue, with the lock held ---- */

/* Returns the count of puts to the peer at which this one is done. */
static uint64_t put(struct dock *dock, int peer, struct transfer transfer)
{
    const struct net_put put = {{REGION_BOXES, transfer.from},
                                {REGION_BOXES, transfer.to},
                                transfer.bytes,
                                true,
                                {REGION_WORDS, transfer.word},
                                transfer.value};
    if (dock->written_off[peer] || net_failure(dock->net, peer))
        return 0;
    if (net_put(dock->net, peer, &put) == TUTTI_OK)
        return net_queued(dock->net, peer);
    dock->refused = peer;
    snprintf(dock->refusal, sizeof dock->refusal, "%s", tutti_last_error());
    return 0;
}

static uint64_t start_transfer(void *user, const tutti_request *request)
{
    struct dock *dock = user;
    if (dock->trace)
        dock->began[dock->ring.started % QUEUE_DEPTH] = trace_start(dock->trace);
    return put(dock, (int)request_route(request), transfer_unpack(request->words));
}

static bool is_done(void *user, const tutti_request *request, uint64_t receipt)
{
    struct dock *dock = user;
    const int peer = (int)request_route(request);
    if (request_verbs(request) == VERB_CREDIT || dock->written_off[peer])
        return true;
    if (net_done(dock->net, peer) < receipt)
        return net_failure(dock->net, peer);
    trace_span(dock->trace, TRACE_PROXY_SEND, dock->began[dock->ring.done % QUEUE_DEPTH], peer,
               transfer_unpack(request->words).bytes);
    return true;
}

/* All that is ready is queued first, so that the network can send it in one go. */
static bool serve(struct dock *dock)
{
    bool moved = ring_start(&dock->ring, start_transfer, dock);
    moved |= net_progress(dock->net);
    moved |= ring_retire(&dock->ring, is_done, dock);
    dock->moves += moved;
    return moved;
}

static bool try_to_serve(void *user)
{
    struct dock *dock = user;
    if (pthread_mutex_trylock(&dock->lock) != 0)
        return false;
    const bool moved = serve(dock);
    pthread_mutex_unlock(&dock->lock);
    return moved;
}

bool dock_assist(void *dock)
{
    atomic_store_explicit(&((struct dock *)dock)->assisted, true, memory_order_relaxed);
    return try_to_serve(dock);
}

static bool serve_on_proxy(void *user)
{
    struct dock *dock = user;
    return !atomic_load_explicit(&dock->assisted, memory_order_relaxed) && try_to_serve(dock);
}

static struct proxy_rest rest(void *user)
{
    struct dock *dock = user;
    if (atomic_exchange(&dock->assisted, false))
        return (struct proxy_rest){false, -1, ASSISTED_REST};
    const uint64_t ended = __atomic_load_n((uint64_t *)dock->words.host, __ATOMIC_RELAXED);
    const bool polls =
        (atomic_load(&dock->captured) || ended < atomic_load(&dock->expected)) && !atomic_load(&dock->finished);
    pthread_mutex_lock(&dock->lock);
    const struct proxy_rest rest = {polls, net_descriptor(dock->net), net_prepare_sleep(dock->net)};
    pthread_mutex_unlock(&dock->lock);
    return rest;
}

/* ---- Life ---- */

/* An adapter that can address the GPU may still refuse this memory. */
static bool place_boxes_on_gpu(struct dock *dock, size_t bytes)
{
    const struct backend *backend = dock->device->backend;
    if (!net_traits(dock->net)->gpu_direct)
        return false;
    struct mapping boxes = {0};
    if (backend->create(dock->device, MEMORY_FOR_HEAP, bytes, &boxes) == TUTTI_OK &&
        net_register(dock->net, REGION_BOXES, boxes.address, boxes.bytes, NET_DEVICE) == TUTTI_OK) {
        dock->device_boxes = boxes;
        return true;
    }
    log_info(LOG_INIT | LOG_NET, "GPUDirect RDMA is off, so data passes through host memory: %s", tutti_last_error());
    if (boxes.address)
        backend->unmap(dock->device, boxes);
    return false;
}

static tutti_status place_on_host(struct dock *dock, uint32_t region, size_t bytes, struct pinned *memory)
{
    const tutti_status status = pinned_create(dock->device, bytes, memory, NULL);
    return status == TUTTI_OK ? net_register(dock->net, region, memory->host, memory->bytes, NET_HOST) : status;
}

tutti_status dock_open(const struct dock_options *options, struct dock **opened, struct net_peer_info *card)
{
    struct dock *dock = *opened = calloc(1, sizeof *dock);
    if (!dock)
        return fail_system("rank %d cannot allocate its dock", options->net.rank);
    pthread_mutex_init(&dock->lock, NULL);
    dock->device = options->net.device;
    dock->trace = options->trace;
    dock->ranks = options->net.ranks;
    dock->refused = -1;
    dock->written_off = calloc(dock->ranks, sizeof *dock->written_off);
    tutti_status status = dock->written_off ? net_open(&options->net, &dock->net, card)
                                            : fail_system("rank %d cannot allocate its dock", options->net.rank);
    if (status == TUTTI_OK)
        status = ring_open(&dock->ring, dock->device, QUEUE_DEPTH, options->first_ticket);
    if (status == TUTTI_OK)
        status = place_on_host(dock, REGION_WORDS, options->word_bytes, &dock->words);
    if (status == TUTTI_OK && !place_boxes_on_gpu(dock, options->box_bytes))
        status = place_on_host(dock, REGION_BOXES, options->box_bytes, &dock->boxes);
    if (status != TUTTI_OK)
        return status;
    const bool direct = dock->device_boxes.address;
    dock->view = (struct dock_view){
        .queue = ring_queue(&dock->ring, options->tickets),
        .words = dock->words.on_device,
        .boxes = direct ? dock->device_boxes.address : dock->boxes.on_device,
        .words_on_host = dock->words.host,
        .bytes = dock->ring.memory.bytes + dock->words.bytes + dock->boxes.bytes + dock->device_boxes.bytes,
        .gpu_direct = direct,
    };
    return TUTTI_OK;
}

tutti_status dock_start(struct dock *dock, pthread_t *proxy)
{
    dock->client = (struct proxy_client){.user = dock, .progress = serve_on_proxy, .rest = rest};
    const tutti_status status = proxy_join(dock->device, &dock->client);
    if (status == TUTTI_OK)
        *proxy = proxy_thread(&dock->client);
    return status;
}

void dock_close(struct dock *dock)
{
    if (!dock)
        return;
    proxy_leave(&dock->client);
    net_close(dock->net);
    ring_close(&dock->ring, dock->device);
    pinned_free(dock->device, dock->words);
    pinned_free(dock->device, dock->boxes);
    if (dock->device_boxes.address)
        dock->device->backend->unmap(dock->device, dock->device_boxes);
    pthread_mutex_destroy(&dock->lock);
    free(dock->written_off);
    free(dock);
}

/* ---- For other threads ---- */

const struct dock_view *dock_view(const struct dock *dock)
{
    return &dock->view;
}

struct net *dock_lock(struct dock *dock)
{
    pthread_mutex_lock(&dock->lock);
    return dock->net;
}

void dock_unlock(struct dock *dock)
{
    pthread_mutex_unlock(&dock->lock);
}

tutti_status dock_register(struct dock *dock, uint32_t number, struct net_region wanted)
{
    struct region *region = NULL;
    tutti_status status = net_pin(dock->net, wanted, &region);
    if (status == TUTTI_OK) {
        status = net_publish(dock_lock(dock), number, region);
        dock_unlock(dock);
    }
    return status;
}

void dock_expect(struct dock *dock, uint64_t launches, bool captured)
{
    if (captured)
        atomic_store(&dock->captured, true);
    atomic_store(&dock->expected, launches);
    proxy_wake(&dock->client);
}

void dock_expect_nothing(struct dock *dock)
{
    atomic_store(&dock->finished, true);
}

/* What this has begun may need the proxy sooner than it planned. */
uint64_t dock_drive(struct dock *dock)
{
    pthread_mutex_lock(&dock->lock);
    const bool moved = serve(dock);
    const uint64_t moves = dock->moves;
    pthread_mutex_unlock(&dock->lock);
    if (moved)
        proxy_wake(&dock->client);
    return moves;
}

void dock_signal(struct dock *dock, int peer, size_t word, uint64_t value)
{
    pthread_mutex_lock(&dock->lock);
    put(dock, peer, (struct transfer){.word = word, .value = value});
    pthread_mutex_unlock(&dock->lock);
    dock_drive(dock);
}

void dock_write_off(struct dock *dock, int peer)
{
    pthread_mutex_lock(&dock->lock);
    dock->written_off[peer] = true;
    pthread_mutex_unlock(&dock->lock);
}

int dock_failure(struct dock *dock, char *cause, size_t bytes)
{
    pthread_mutex_lock(&dock->lock);
    int lost = dock->refused;
    for (int peer = 0; lost < 0 && net_failures(dock->net) && peer < dock->ranks; peer++)
        if (!dock->written_off[peer] && net_failure(dock->net, peer))
            lost = peer;
    if (lost >= 0)
        snprintf(cause, bytes, "%s", dock->refused >= 0 ? dock->refusal : net_failure(dock->net, lost));
    pthread_mutex_unlock(&dock->lock);
    return lost;
}

tutti_status dock_failure_status(struct dock *dock, int peer)
{
    const tutti_status status = net_failure_status(dock_lock(dock), peer);
    dock_unlock(dock);
    return status;
}
