/* The port through which the library's own kernels reach other domains, for plans and p2p. Its requests are transfers
 * (abi/transfer.h) between two windows: the staging slots, and the words of abi/remote.h. It owns those windows, and
 * the communicator's network endpoint, which the ports of users' channels borrow. The proxy's network thread keeps the
 * endpoint moving, and a lock lets one thread use it at a time.
 *
 * Once it is started, any thread may call. */
#ifndef TUTTI_PROXY_REMOTE_PORT_H
#define TUTTI_PROXY_REMOTE_PORT_H

#include "abi/remote.h"
#include "proxy/port.h"

struct remote_port;

/* The endpoint's regions: the port's two, one for the probe at init, and then those that others may register: port
 * channels, and then one-sided calls. */
enum {
    REMOTE_PORT_WORDS,
    REMOTE_PORT_SLOTS,
    REMOTE_PORT_PROBE,
    REMOTE_PORT_FIRST_FREE_REGION = 16,
    REMOTE_PORT_ONE_SIDED_REGION = 1 << 30
};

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
    char *slots_on_host;            /* NULL with `gpu_direct` */
    size_t bytes;                   /* of all its memory */
    struct proxy_client *sender;    /* for the options of a port that borrows the endpoint */
    bool gpu_direct;                /* the slots are in the GPU's memory */
    struct mapping slots_on_device; /* on the CPU too; no bytes if a GPU's are in host memory */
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

/* TUTTI_OK, or why the port has failed, or a transfer was lost to a peer that is not given up on. */
tutti_status remote_port_failure(struct remote_port *remote, char *cause, size_t bytes);

/* While no transfer is on its way. The first takes the slots off the network, so that their memory can be replaced, and
 * the second puts them back. All ranks give it the same `turn`, which is a higher one each time. */
void remote_port_withdraw_slots(struct remote_port *remote);
tutti_status remote_port_publish_slots(struct remote_port *remote, uint32_t turn);

/* ---- Its endpoint ---- */

/* It is the caller's until it unlocks, and it must not call the GPU's driver meanwhile. */
struct net *remote_port_lock_net(struct remote_port *remote);
void remote_port_unlock_net(struct remote_port *remote);

/* Register and deregister a region, without the lock held. The proxy goes on while the first calls the driver. */
tutti_status remote_port_register(struct remote_port *remote, uint32_t number, struct net_region wanted);
void remote_port_deregister(struct remote_port *remote, uint32_t number);

/* Moves what can move now. Returns a count that rises whenever anything does, on any thread. */
uint64_t remote_port_progress(struct remote_port *remote);

/* A CPU's kernel serves the endpoint itself with this, which spares it two changes of thread on every hop. The proxy
 * then keeps out of the way, unless there are other ports. Returns whether anything moved. */
bool remote_port_assist(void *remote);

/* A port that sends through the endpoint. */
struct port_sender {
    struct port *port;
    struct port_sender *next; /* the endpoint's */
};

/* The struct stays the caller's, and must not move. One that was not added may be removed. */
void remote_port_add_sender(struct remote_port *remote, struct port_sender *sender);
void remote_port_remove_sender(struct remote_port *remote, struct port_sender *sender);

#endif
