#include "proxy/remote_port.h"

#include <stdio.h>
#include <stdlib.h>

#include "abi/transfer.h"
#include "base/error.h"
#include "base/log.h"
#include "proxy/port.h"

enum { REGION_WORDS, REGION_SLOTS };

struct remote_port {
    struct device *device;
    int rank, ranks;
    struct proxy_net *net;
    struct port *port;
    struct pinned words, slots;
    struct mapping device_slots;
    struct remote_port_view view;

    /* Their stores pair with the loads in may_post(), as proxy_wake() asks. */
    atomic_uint_fast64_t expected;
    atomic_bool captured, finished;

    bool given_up[]; /* by rank, under the network's lock */
};

/* ---- What the port asks ---- */

static struct port_put decode(void *user, uint32_t route, uint32_t verbs, const uint64_t words[3])
{
    (void)user;
    const struct transfer transfer = transfer_unpack(words);
    return (struct port_put){.peer = (int)route,
                             .detached = verbs == VERB_CREDIT,
                             .net = {.from = {REGION_SLOTS, transfer.from},
                                     .to = {REGION_SLOTS, transfer.to},
                                     .bytes = transfer.bytes,
                                     .signals = true,
                                     .signal = {REGION_WORDS, transfer.word},
                                     .value = transfer.value}};
}

/* A launch counts itself as ended once its requests are done, and a stale count only makes the proxy poll for longer.
 */
static bool may_post(void *user)
{
    struct remote_port *remote = user;
    const uint64_t ended = __atomic_load_n(&remote->view.words_on_host->status.ended, __ATOMIC_RELAXED);
    return (atomic_load(&remote->captured) || ended < atomic_load(&remote->expected)) &&
           !atomic_load(&remote->finished);
}

static bool gives_up(void *user, const struct net *net, int peer)
{
    return ((const struct remote_port *)user)->given_up[peer] || net_failure(net, peer);
}

/* ---- Opening and closing ---- */

/* An adapter that can address the GPU may still refuse this memory. */
static bool place_slots_on_gpu(struct remote_port *remote, size_t bytes)
{
    const struct backend *backend = remote->device->backend;
    const bool gpu_direct = net_traits(proxy_net_lock(remote->net))->gpu_direct;
    proxy_net_unlock(remote->net);
    if (!gpu_direct)
        return false;
    struct mapping slots = {0};
    if (backend->create(remote->device, MEMORY_FOR_HEAP, bytes, &slots) == TUTTI_OK &&
        proxy_net_register(remote->net, REGION_SLOTS,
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
    return proxy_net_register(remote->net, region,
                              (struct net_region){memory->host, memory->bytes, .memory = NET_HOST});
}

static tutti_status open_port(struct remote_port *remote, const struct remote_port_options *options)
{
    const struct port_options port = {.device = remote->device,
                                      .trace = options->trace,
                                      .net = remote->net,
                                      .rank = remote->rank,
                                      .serves = "a transfer to another domain",
                                      .tickets = options->tickets,
                                      .first_ticket = options->first_ticket,
                                      .user = remote,
                                      .decode = decode,
                                      .may_post = may_post,
                                      .gives_up = gives_up};
    return port_open(&port, &remote->port, &remote->view.queue);
}

tutti_status remote_port_open(const struct remote_port_options *options, struct remote_port **opened,
                              struct net_peer_info *info)
{
    struct remote_port *remote = *opened = calloc(1, sizeof *remote + options->net.ranks * sizeof *remote->given_up);
    if (!remote)
        return fail_system("rank %d cannot allocate a port", options->net.rank);
    remote->device = options->net.device;
    remote->rank = options->net.rank;
    remote->ranks = options->net.ranks;
    const size_t slot_bytes = remote_bytes(options->layout);
    tutti_status status = proxy_net_open(&options->net, &remote->net, info);
    if (status == TUTTI_OK)
        status = open_port(remote, options);
    if (status == TUTTI_OK)
        status = place_on_host(remote, REGION_WORDS, remote_word_bytes(options->layout), &remote->words);
    if (status == TUTTI_OK && !place_slots_on_gpu(remote, slot_bytes))
        status = place_on_host(remote, REGION_SLOTS, slot_bytes, &remote->slots);
    if (status != TUTTI_OK)
        return status;
    struct remote_port_view *view = &remote->view;
    view->gpu_direct = remote->device_slots.address;
    view->words = (struct remote_words *)remote->words.on_device;
    view->slots = view->gpu_direct ? remote->device_slots.address : remote->slots.on_device;
    view->words_on_host = (struct remote_words *)remote->words.host;
    view->bytes = port_bytes(remote->port) + remote->words.bytes + remote->slots.bytes + remote->device_slots.bytes;
    return TUTTI_OK;
}

tutti_status remote_port_start(struct remote_port *remote, pthread_t *proxy)
{
    const tutti_status status = proxy_net_start(remote->net, proxy);
    return status == TUTTI_OK ? port_start(remote->port) : status;
}

void remote_port_close(struct remote_port *remote)
{
    if (!remote)
        return;
    port_close(remote->port);
    proxy_net_close(remote->net);
    pinned_free(remote->device, remote->words);
    pinned_free(remote->device, remote->slots);
    if (remote->device_slots.address)
        remote->device->backend->unmap(remote->device, remote->device_slots);
    free(remote);
}

const struct remote_port_view *remote_port_view(const struct remote_port *remote)
{
    return &remote->view;
}

/* ---- Launches ---- */

void remote_port_expect(struct remote_port *remote, uint64_t launches, bool captured)
{
    if (captured)
        atomic_store(&remote->captured, true);
    atomic_store(&remote->expected, launches);
    proxy_net_wake(remote->net);
}

void remote_port_expect_nothing(struct remote_port *remote)
{
    atomic_store(&remote->finished, true);
}

/* ---- For the watchdog ---- */

void remote_port_signal(struct remote_port *remote, int peer, size_t word, uint64_t value)
{
    port_signal(remote->port, peer, (struct net_place){REGION_WORDS, word}, value);
}

void remote_port_give_up(struct remote_port *remote, int peer)
{
    proxy_net_lock(remote->net);
    remote->given_up[peer] = true;
    proxy_net_unlock(remote->net);
}

int remote_port_failure(struct remote_port *remote, char *cause, size_t bytes)
{
    const char *text = NULL;
    int lost = port_failure(remote->port, &text) == TUTTI_OK ? -1 : remote->rank;
    const struct net *net = proxy_net_lock(remote->net);
    for (int peer = 0; lost < 0 && net_failures(net) && peer < remote->ranks; peer++)
        if (!remote->given_up[peer] && (text = net_failure(net, peer)))
            lost = peer;
    if (lost >= 0)
        snprintf(cause, bytes, "%s", text);
    proxy_net_unlock(remote->net);
    return lost;
}

tutti_status remote_port_failure_status(struct remote_port *remote, int peer)
{
    const tutti_status status = net_failure_status(proxy_net_lock(remote->net), peer);
    proxy_net_unlock(remote->net);
    return status;
}

/* ---- Its endpoint ---- */

struct proxy_net *remote_port_net(const struct remote_port *remote)
{
    return remote->net;
}

struct net *remote_port_lock_net(struct remote_port *remote)
{
    return proxy_net_lock(remote->net);
}

void remote_port_unlock_net(struct remote_port *remote)
{
    proxy_net_unlock(remote->net);
}

uint64_t remote_port_progress(struct remote_port *remote)
{
    return proxy_net_progress(remote->net);
}

bool remote_port_assist(void *remote)
{
    return proxy_net_assist(remote_port_net(remote));
}
