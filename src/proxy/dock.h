/* The port through which the library's own kernels reach other domains, for plans and p2p. Its requests are transfers
 * (abi/transfer.h) between two windows: the staging slots, and the words of abi/remote.h. It owns those windows, and
 * the communicator's network endpoint, which the ports of users' channels borrow.
 *
 * Once it is started, any thread may call. */
#ifndef TUTTI_PROXY_DOCK_H
#define TUTTI_PROXY_DOCK_H

#include "abi/remote.h"
#include "base/trace.h"
#include "proxy/proxy_net.h"

struct dock;

/* Regions of the endpoint from this number on are for others to register. */
enum { DOCK_FIRST_FREE_REGION = 16 };

struct dock_options {
    struct net_options net;
    const struct remote_layout *layout;
    uint64_t first_ticket, *tickets; /* as in struct port_options */
    struct trace *trace;             /* may be NULL */
};

struct dock_view {
    tutti_queue queue;
    struct remote_words *words; /* as kernels address them. They start as zeros */
    char *slots;
    struct remote_words *words_on_host;
    size_t bytes;    /* of all its memory */
    bool gpu_direct; /* the slots are in the GPU's memory */
};

/* `*opened` is to be closed in any case. Add the peers to its endpoint, and then start it. */
tutti_status dock_open(const struct dock_options *options, struct dock **opened, struct net_peer_info *info);
tutti_status dock_start(struct dock *remote, pthread_t *proxy);

/* No kernel may be running, and the ports that borrow its endpoint are stopped first. NULL is allowed. */
void dock_close(struct dock *remote);

const struct dock_view *dock_view(const struct dock *remote);

/* Before a GPU's launch: the proxy polls until so many have ended, or for good if this one goes into a graph. */
void dock_expect(struct dock *remote, uint64_t launches, bool captured);

/* No more launches will post anything. */
void dock_expect_nothing(struct dock *remote);

/* Sets the peer's word at that offset, after the transfers that the proxy has taken up. */
void dock_signal(struct dock *remote, int peer, size_t word, uint64_t value);

/* The peer is gone: transfers to it count as done from now on. So do those over a link that has failed. */
void dock_write_off(struct dock *remote, int peer);

/* The first peer that is not given up on, but to which a transfer was lost; or -1. It is this rank if the port failed.
 */
int dock_failure(struct dock *remote, char *cause, size_t bytes);

/* As net_failure_status(), for that peer. */
tutti_status dock_failure_status(struct dock *remote, int peer);

/* ---- Its endpoint, and the functions of proxy_net.h on that ---- */

struct proxy_net *dock_net(const struct dock *remote);
struct net *dock_lock(struct dock *remote);
void dock_unlock(struct dock *remote);
uint64_t dock_drive(struct dock *remote);
bool dock_assist(void *remote);

#endif
