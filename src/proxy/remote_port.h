/* The port through which the library's own kernels reach other domains, for plans and p2p. Its requests are transfers
 * (abi/transfer.h) between two windows: the staging slots, and the words of abi/remote.h. It owns those windows, and
 * the communicator's network endpoint, which the ports of users' channels borrow.
 *
 * Once it is started, any thread may call. */
#ifndef TUTTI_PROXY_REMOTE_PORT_H
#define TUTTI_PROXY_REMOTE_PORT_H

#include "abi/remote.h"
#include "base/trace.h"
#include "proxy/proxy_net.h"

struct remote_port;

/* Regions of the endpoint from this number on are for others to register. */
enum { REMOTE_PORT_FIRST_FREE_REGION = 16 };

struct remote_port_options {
    struct net_options net;
    const struct remote_layout *layout;
    uint64_t first_ticket, *tickets; /* as in struct port_options */
    struct trace *trace;             /* may be NULL */
};

struct remote_port_view {
    tutti_queue queue;
    struct remote_words *words; /* as kernels address them. They start as zeros */
    char *slots;
    struct remote_words *words_on_host;
    size_t bytes;    /* of all its memory */
    bool gpu_direct; /* the slots are in the GPU's memory */
};

/* `*opened` is to be closed in any case. Add the peers to its endpoint, and then start it. */
tutti_status remote_port_open(const struct remote_port_options *options, struct remote_port **opened,
                              struct net_peer_info *info);
tutti_status remote_port_start(struct remote_port *remote, pthread_t *proxy);

/* No kernel may be running, and the ports that borrow its endpoint are stopped first. NULL is allowed. */
void remote_port_close(struct remote_port *remote);

const struct remote_port_view *remote_port_view(const struct remote_port *remote);

/* Before a GPU's launch: the proxy polls until so many have ended, or for good if this one goes into a graph. */
void remote_port_expect(struct remote_port *remote, uint64_t launches, bool captured);

/* No more launches will post anything. */
void remote_port_expect_nothing(struct remote_port *remote);

/* Sets the peer's word at that offset, after the transfers that the proxy has taken up. */
void remote_port_signal(struct remote_port *remote, int peer, size_t word, uint64_t value);

/* The peer is gone: transfers to it count as done from now on. So do those over a link that has failed. */
void remote_port_give_up(struct remote_port *remote, int peer);

/* The first peer that is not given up on, but to which a transfer was lost; or -1. It is this rank if the port failed.
 */
int remote_port_failure(struct remote_port *remote, char *cause, size_t bytes);

/* As net_failure_status(), for that peer. */
tutti_status remote_port_failure_status(struct remote_port *remote, int peer);

/* ---- Its endpoint, and the functions of proxy_net.h on that ---- */

struct proxy_net *remote_port_net(const struct remote_port *remote);
struct net *remote_port_lock_net(struct remote_port *remote);
void remote_port_unlock_net(struct remote_port *remote);
uint64_t remote_port_progress(struct remote_port *remote);
bool remote_port_assist(void *remote);

#endif
