#include "proxy/proxy_net.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"

/* While a kernel assists, the proxy looks in this often. */
#define ASSISTED_SLEEP (10 * MILLISECOND)

struct proxy_net {
    struct device *device;
    struct proxy_client client;
    atomic_bool assisted;    /* since the proxy last slept. A hint, which orders nothing */
    atomic_int sender_count; /* changes under the lock; its stores pair with prepare_sleep(), as proxy_wake() asks */

    pthread_mutex_t lock; /* for the rest */
    struct net *net;
    struct proxy_sender *senders;
    uint64_t moves;
};

/* ---- Serving it ---- */

/* With the lock held. All that is ready is queued first, so that the network can send it in one go. */
static bool serve(struct proxy_net *shared)
{
    bool moved = false;
    for (struct proxy_sender *sender = shared->senders; sender; sender = sender->next)
        moved |= sender->post(sender->user, shared->net);
    moved |= net_progress(shared->net);
    for (struct proxy_sender *sender = shared->senders; sender; sender = sender->next)
        moved |= sender->complete(sender->user, shared->net);
    shared->moves += moved;
    return moved;
}

static bool try_to_serve(struct proxy_net *shared)
{
    if (pthread_mutex_trylock(&shared->lock) != 0)
        return false;
    const bool moved = serve(shared);
    pthread_mutex_unlock(&shared->lock);
    return moved;
}

bool proxy_net_assist(struct proxy_net *shared)
{
    atomic_store_explicit(&shared->assisted, true, memory_order_relaxed);
    return try_to_serve(shared);
}

/* Another port's requests go on after the kernel that assists has ended. */
static bool stands_aside(struct proxy_net *shared)
{
    return atomic_load_explicit(&shared->assisted, memory_order_relaxed) && atomic_load(&shared->sender_count) <= 1;
}

static bool serve_on_proxy(void *user)
{
    return !stands_aside(user) && try_to_serve(user);
}

static struct proxy_sleep prepare_sleep(void *user)
{
    struct proxy_net *shared = user;
    if (atomic_exchange(&shared->assisted, false) && atomic_load(&shared->sender_count) <= 1)
        return (struct proxy_sleep){false, -1, ASSISTED_SLEEP};
    struct net *net = proxy_net_lock(shared);
    struct proxy_sleep all = {false, net_descriptor(net), net_prepare_sleep(net)};
    for (struct proxy_sender *sender = shared->senders; sender; sender = sender->next) {
        const struct proxy_sleep sleep = sender->prepare_sleep(sender->user);
        all.polls |= sleep.polls;
        all.nanoseconds = least(all.nanoseconds, sleep.nanoseconds);
    }
    proxy_net_unlock(shared);
    return all;
}

/* What this has begun may need the proxy sooner than it planned. */
uint64_t proxy_net_progress(struct proxy_net *shared)
{
    proxy_net_lock(shared);
    const bool moved = serve(shared);
    const uint64_t moves = shared->moves;
    proxy_net_unlock(shared);
    if (moved)
        proxy_net_wake(shared);
    return moves;
}

void proxy_net_wake(struct proxy_net *shared)
{
    proxy_wake(&shared->client);
}

/* ---- Opening and closing ---- */

tutti_status proxy_net_open(const struct net_options *options, struct proxy_net **opened, struct net_peer_info *info)
{
    struct proxy_net *shared = *opened = calloc(1, sizeof *shared);
    if (!shared)
        return fail_system("rank %d cannot allocate its network endpoint", options->rank);
    pthread_mutex_init(&shared->lock, NULL);
    shared->device = options->device;
    shared->client = (struct proxy_client){shared, .progress = serve_on_proxy, .prepare_sleep = prepare_sleep};
    return net_open(options, &shared->net, info);
}

tutti_status proxy_net_start(struct proxy_net *shared, pthread_t *thread)
{
    const tutti_status status = proxy_attach(shared->device, &shared->client);
    if (status == TUTTI_OK)
        *thread = proxy_thread(&shared->client);
    return status;
}

void proxy_net_close(struct proxy_net *shared)
{
    if (!shared)
        return;
    proxy_detach(&shared->client);
    net_close(shared->net);
    pthread_mutex_destroy(&shared->lock);
    free(shared);
}

/* ---- Sharing it ---- */

struct net *proxy_net_lock(struct proxy_net *shared)
{
    pthread_mutex_lock(&shared->lock);
    return shared->net;
}

void proxy_net_unlock(struct proxy_net *shared)
{
    pthread_mutex_unlock(&shared->lock);
}

void proxy_net_add_sender(struct proxy_net *shared, struct proxy_sender *sender)
{
    proxy_net_lock(shared);
    sender->next = shared->senders;
    shared->senders = sender;
    atomic_fetch_add(&shared->sender_count, 1);
    proxy_net_unlock(shared);
    proxy_net_wake(shared);
}

void proxy_net_remove_sender(struct proxy_net *shared, struct proxy_sender *sender)
{
    proxy_net_lock(shared);
    for (struct proxy_sender **place = &shared->senders; *place; place = &(*place)->next) {
        if (*place == sender) {
            *place = sender->next;
            atomic_fetch_sub(&shared->sender_count, 1);
            break;
        }
    }
    proxy_net_unlock(shared);
}

tutti_status proxy_net_register(struct proxy_net *shared, uint32_t number, struct net_region wanted)
{
    struct region *region = NULL;
    tutti_status status = net_pin(shared->net, wanted, &region);
    if (status == TUTTI_OK) {
        status = net_publish(proxy_net_lock(shared), number, region);
        proxy_net_unlock(shared);
    }
    return status;
}

void proxy_net_deregister(struct proxy_net *shared, uint32_t number)
{
    net_deregister(proxy_net_lock(shared), number);
    proxy_net_unlock(shared);
}
