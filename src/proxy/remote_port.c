#include "proxy/remote_port.h"

#include <stdio.h>
#include <stdlib.h>

#include "abi/transfer.h"
#include "base/error.h"
#include "base/log.h"

/* While a kernel assists, the proxy looks in this often. */
#define ASSISTED_SLEEP (10 * MILLISECOND)

struct remote_port {
    struct device *device;
    int ranks;
    struct port_sender own;
    struct proxy_client client;
    struct pinned words, slots;
    struct mapping device_slots;

    /* Their stores pair with the loads in may_post(), as proxy_wake() asks. */
    atomic_uint_fast64_t expected;
    atomic_bool captured, finished;

    struct remote_port_view view;

    atomic_bool assisted;    /* since the proxy last slept. A hint, which orders nothing */
    atomic_int sender_count; /* changes under the lock; its stores pair with prepare_sleep(), as proxy_wake() asks */

    pthread_mutex_t lock; /* for the rest */
    struct net *net;
    struct port_sender *senders;
    uint32_t slots_region;
    uint64_t moves;
};

/* ---- What the port asks ---- */

static struct port_put decode(void *user, uint32_t route, uint32_t verbs, const uint64_t words[3])
{
    const uint32_t slots = ((const struct remote_port *)user)->slots_region;
    const struct transfer transfer = transfer_unpack(words);
    return (struct port_put){.peer = (int)route,
                             .detached = verbs == VERB_CREDIT,
                             .net = {.from = {slots, transfer.from},
                                     .to = {slots, transfer.to},
                                     .bytes = transfer.bytes,
                                     .signals = true,
                                     .signal = {REMOTE_PORT_WORDS, transfer.word},
                                     .value = transfer.value}};
}

/* A launch counts itself as ended once its requests are done. A stale count only makes the proxy poll for longer. */
static bool may_post(void *user)
{
    struct remote_port *remote = user;
    const uint64_t ended = __atomic_load_n(&remote->view.words_on_host->status.ended, __ATOMIC_RELAXED);
    return (atomic_load(&remote->captured) || ended < atomic_load(&remote->expected)) &&
           !atomic_load(&remote->finished);
}

static bool gives_up(void *user, const struct net *net, int peer)
{
    (void)user;
    return net_has_given_up(net, peer) || net_failure(net, peer);
}

/* ---- Serving the endpoint ---- */

/* With the lock held. All that is ready is queued first, so that the network can send it in one go. */
static bool serve(struct remote_port *remote)
{
    bool moved = false;
    for (struct port_sender *sender = remote->senders; sender; sender = sender->next)
        moved |= port_post(sender->port, remote->net);
    moved |= net_progress(remote->net);
    for (struct port_sender *sender = remote->senders; sender; sender = sender->next)
        moved |= port_complete(sender->port, remote->net);
    remote->moves += moved;
    return moved;
}

static bool try_to_serve(struct remote_port *remote)
{
    if (pthread_mutex_trylock(&remote->lock) != 0)
        return false;
    const bool moved = serve(remote);
    pthread_mutex_unlock(&remote->lock);
    return moved;
}

bool remote_port_assist(void *user)
{
    struct remote_port *remote = user;
    atomic_store_explicit(&remote->assisted, true, memory_order_relaxed);
    return try_to_serve(remote);
}

/* Another port's requests go on after the kernel that assists has ended. */
static bool stands_aside(struct remote_port *remote)
{
    return atomic_load_explicit(&remote->assisted, memory_order_relaxed) && atomic_load(&remote->sender_count) <= 1;
}

static bool serve_on_proxy(void *user)
{
    return !stands_aside(user) && try_to_serve(user);
}

static struct proxy_sleep prepare_sleep(void *user)
{
    struct remote_port *remote = user;
    if (atomic_exchange(&remote->assisted, false) && atomic_load(&remote->sender_count) <= 1)
        return (struct proxy_sleep){false, -1, ASSISTED_SLEEP};
    struct net *net = remote_port_lock_net(remote);
    struct proxy_sleep all = {false, net_descriptor(net), net_prepare_sleep(net)};
    for (struct port_sender *sender = remote->senders; sender; sender = sender->next) {
        const struct proxy_sleep sleep = port_prepare_sleep(sender->port);
        all.polls |= sleep.polls;
        all.nanoseconds = least(all.nanoseconds, sleep.nanoseconds);
    }
    remote_port_unlock_net(remote);
    return all;
}

/* What this has begun may need the proxy sooner than it planned. */
uint64_t remote_port_progress(struct remote_port *remote)
{
    const struct device_scope scope = device_select(remote->device);
    remote_port_lock_net(remote);
    const bool moved = serve(remote);
    const uint64_t moves = remote->moves;
    remote_port_unlock_net(remote);
    device_unselect(remote->device, scope);
    if (moved)
        proxy_wake(&remote->client);
    return moves;
}

/* ---- Sharing the endpoint ---- */

struct net *remote_port_lock_net(struct remote_port *remote)
{
    pthread_mutex_lock(&remote->lock);
    return remote->net;
}

void remote_port_unlock_net(struct remote_port *remote)
{
    pthread_mutex_unlock(&remote->lock);
}

void remote_port_add_sender(struct remote_port *remote, struct port_sender *sender)
{
    remote_port_lock_net(remote);
    sender->next = remote->senders;
    remote->senders = sender;
    atomic_fetch_add(&remote->sender_count, 1);
    remote_port_unlock_net(remote);
    proxy_wake(&remote->client);
}

void remote_port_remove_sender(struct remote_port *remote, struct port_sender *sender)
{
    remote_port_lock_net(remote);
    for (struct port_sender **place = &remote->senders; *place; place = &(*place)->next) {
        if (*place == sender) {
            *place = sender->next;
            atomic_fetch_sub(&remote->sender_count, 1);
            break;
        }
    }
    remote_port_unlock_net(remote);
}

tutti_status remote_port_register(struct remote_port *remote, uint32_t number, struct net_region wanted)
{
    struct region *region = NULL;
    const struct device_scope scope = device_select(remote->device);
    tutti_status status = net_pin(remote->net, wanted, &region);
    if (status == TUTTI_OK) {
        status = net_publish(remote_port_lock_net(remote), number, region);
        remote_port_unlock_net(remote);
    }
    device_unselect(remote->device, scope);
    return status;
}

void remote_port_deregister(struct remote_port *remote, uint32_t number)
{
    const struct device_scope scope = device_select(remote->device);
    net_deregister(remote_port_lock_net(remote), number);
    remote_port_unlock_net(remote);
    device_unselect(remote->device, scope);
}

/* ---- Opening and closing ---- */

/* An adapter that can address the GPU may still refuse this memory. */
static bool place_slots_on_gpu(struct remote_port *remote, size_t bytes)
{
    const struct backend *backend = remote->device->backend;
    if (!net_traits(remote->net)->gpu_direct)
        return false;
    struct mapping slots = {0};
    if (backend->create(remote->device, MEMORY_FOR_HEAP, bytes, &slots) == TUTTI_OK &&
        remote_port_register(remote, REMOTE_PORT_SLOTS,
                             (struct net_region){slots.address, slots.bytes, .memory = NET_DEVICE}) == TUTTI_OK) {
        remote->device_slots = slots;
        return true;
    }
    log_info(LOG_INIT | LOG_NET, "GPUDirect RDMA is off, so data passes through host memory: %s", tutti_last_error());
    if (slots.address)
        backend->unmap(remote->device, slots);
    return false;
}

static tutti_status place_on_host(struct remote_port *remote, uint32_t region, size_t bytes, struct pinned *memory)
{
    const tutti_status status = pinned_create(remote->device, bytes, memory, NULL);
    if (status != TUTTI_OK)
        return status;
    return remote_port_register(remote, region, (struct net_region){memory->host, memory->bytes, .memory = NET_HOST});
}

static tutti_status open_port(struct remote_port *remote, const struct remote_port_options *options)
{
    const struct port_options port = {.device = remote->device,
                                      .trace = options->trace,
                                      .rank = options->net.rank,
                                      .serves = "a transfer to another domain",
                                      .tickets = options->tickets,
                                      .first_ticket = options->first_ticket,
                                      .user = remote,
                                      .decode = decode,
                                      .may_post = may_post,
                                      .gives_up = gives_up};
    return port_open(&port, &remote->own.port, &remote->view.queue);
}

tutti_status remote_port_open(const struct remote_port_options *options, struct remote_port **opened,
                              struct net_peer_info *info)
{
    struct remote_port *remote = *opened = calloc(1, sizeof *remote);
    if (!remote)
        return fail_system("rank %d cannot allocate a port", options->net.rank);
    remote->device = options->net.device;
    remote->ranks = options->net.ranks;
    remote->slots_region = REMOTE_PORT_SLOTS;
    remote->client = (struct proxy_client){remote, .progress = serve_on_proxy, .prepare_sleep = prepare_sleep};
    pthread_mutex_init(&remote->lock, NULL);
    const size_t slot_bytes = remote_bytes(options->layout);
    const struct device_scope scope = device_select(remote->device);
    tutti_status status = net_open(&options->net, &remote->net, info);
    device_unselect(remote->device, scope);
    if (status == TUTTI_OK)
        status = open_port(remote, options);
    if (status == TUTTI_OK)
        status = place_on_host(remote, REMOTE_PORT_WORDS, remote_word_bytes(options->layout), &remote->words);
    if (status == TUTTI_OK && !place_slots_on_gpu(remote, slot_bytes))
        status = place_on_host(remote, REMOTE_PORT_SLOTS, slot_bytes, &remote->slots);
    if (status != TUTTI_OK)
        return status;
    struct remote_port_view *view = &remote->view;
    view->sender = &remote->client;
    view->gpu_direct = remote->device_slots.address;
    view->slots_on_device = remote->device->backend->kind == TUTTI_BACKEND_CPU
                                ? (struct mapping){remote->slots.host, remote->slots.bytes}
                                : remote->device_slots;
    view->words = (struct remote_words *)remote->words.on_device;
    view->slots = view->gpu_direct ? remote->device_slots.address : remote->slots.on_device;
    view->slots_on_host = remote->slots.host;
    view->words_on_host = (struct remote_words *)remote->words.host;
    view->bytes = port_bytes(remote->own.port) + remote->words.bytes + remote->slots.bytes + remote->device_slots.bytes;
    return TUTTI_OK;
}

tutti_status remote_port_start(struct remote_port *remote, pthread_t *proxy)
{
    const tutti_status status = proxy_attach(remote->device, &remote->client);
    if (status == TUTTI_OK) {
        *proxy = proxy_thread(&remote->client);
        remote_port_add_sender(remote, &remote->own);
    }
    return status;
}

void remote_port_close(struct remote_port *remote)
{
    if (!remote)
        return;
    proxy_detach(&remote->client);
    port_close(remote->own.port);
    const struct device_scope scope = device_select(remote->device);
    net_close(remote->net);
    device_unselect(remote->device, scope);
    pinned_free(remote->device, remote->words);
    pinned_free(remote->device, remote->slots);
    if (remote->device_slots.address)
        remote->device->backend->unmap(remote->device, remote->device_slots);
    pthread_mutex_destroy(&remote->lock);
    free(remote);
}

const struct remote_port_view *remote_port_view(const struct remote_port *remote)
{
    return &remote->view;
}

void remote_port_withdraw_slots(struct remote_port *remote)
{
    remote_port_deregister(remote, remote->slots_region);
}

/* A region's number serves once, so these count down from the last. */
tutti_status remote_port_publish_slots(struct remote_port *remote, uint32_t turn)
{
    const struct net_region on_gpu = {remote->device_slots.address, remote->device_slots.bytes, .memory = NET_DEVICE};
    const struct net_region on_host = {remote->slots.host, remote->slots.bytes, .memory = NET_HOST};
    remote_port_lock_net(remote);
    remote->slots_region = UINT32_MAX - turn;
    remote_port_unlock_net(remote);
    return remote_port_register(remote, UINT32_MAX - turn, on_gpu.address ? on_gpu : on_host);
}

/* ---- Launches ---- */

void remote_port_expect(struct remote_port *remote, uint64_t launches, bool captured)
{
    if (captured)
        atomic_store(&remote->captured, true);
    atomic_store(&remote->expected, launches);
    proxy_wake(&remote->client);
}

void remote_port_expect_nothing(struct remote_port *remote)
{
    atomic_store(&remote->finished, true);
}

/* ---- For the watchdog ---- */

void remote_port_signal(struct remote_port *remote, int peer, size_t word, uint64_t value)
{
    port_signal(remote->own.port, remote_port_lock_net(remote), peer, (struct net_place){REMOTE_PORT_WORDS, word},
                value);
    remote_port_unlock_net(remote);
    remote_port_progress(remote);
}

void remote_port_give_up(struct remote_port *remote, int peer)
{
    net_give_up(remote_port_lock_net(remote), peer);
    remote_port_unlock_net(remote);
}

tutti_status remote_port_failure(struct remote_port *remote, char *cause, size_t bytes)
{
    const char *text = NULL;
    tutti_status status = port_failure(remote->own.port, &text);
    const struct net *net = remote_port_lock_net(remote);
    for (int peer = 0; status == TUTTI_OK && net_failures(net) && peer < remote->ranks; peer++)
        if (!net_has_given_up(net, peer) && (text = net_failure(net, peer)))
            status = net_failure_status(net, peer);
    if (status != TUTTI_OK)
        snprintf(cause, bytes, "%s", text);
    remote_port_unlock_net(remote);
    return status;
}
