/* A communicator's network endpoint (net/net.h), shared by its ports and kept moving by the proxy's network thread. It
 * owns the endpoint, and the lock that lets one thread use it at a time. Once it is started, any thread may call. */
#ifndef TUTTI_PROXY_PROXY_NET_H
#define TUTTI_PROXY_PROXY_NET_H

#include "net/net.h"
#include "proxy/proxy.h"

struct proxy_net;

/* One that puts through the endpoint. Its functions are called with the lock held, and never call the GPU's driver. The
 * first two return whether anything moved. */
struct proxy_sender {
    void *user;
    bool (*post)(void *user, struct net *net);           /* queues its puts */
    bool (*complete)(void *user, const struct net *net); /* after the network has moved them */
    struct proxy_sleep (*prepare_sleep)(void *user);     /* with no descriptor */
    struct proxy_sender *next;                           /* the endpoint's */
};

/* `*opened` is to be closed in any case. Add the peers with net_add_peer(), and then start it. */
tutti_status proxy_net_open(const struct net_options *options, struct proxy_net **opened, struct net_peer_info *info);
tutti_status proxy_net_start(struct proxy_net *shared, pthread_t *thread);

/* Its senders are removed first. NULL is allowed. */
void proxy_net_close(struct proxy_net *shared);

/* The sender stays the caller's, and must not move. One that was not added may be removed. */
void proxy_net_add_sender(struct proxy_net *shared, struct proxy_sender *sender);
void proxy_net_remove_sender(struct proxy_net *shared, struct proxy_sender *sender);

/* The endpoint is the caller's until it unlocks, and it must not call the GPU's driver meanwhile. If it has queued
 * puts, it calls proxy_net_progress() next. */
struct net *proxy_net_lock(struct proxy_net *shared);
void proxy_net_unlock(struct proxy_net *shared);

/* Register and deregister a region, without the lock held. The proxy goes on while the first calls the driver. */
tutti_status proxy_net_register(struct proxy_net *shared, uint32_t number, struct net_region wanted);
void proxy_net_deregister(struct proxy_net *shared, uint32_t number);

/* As proxy_wake(), for a change in what a sender's `prepare_sleep` says. */
void proxy_net_wake(struct proxy_net *shared);

/* Moves what can move now. Returns a count that rises whenever anything does, on any thread. */
uint64_t proxy_net_progress(struct proxy_net *shared);

/* A CPU's kernel serves the endpoint itself with this, which spares it two changes of thread on every hop. The proxy
 * then keeps out of the way, unless there are other senders. Returns whether anything moved. */
bool proxy_net_assist(struct proxy_net *shared);

#endif
