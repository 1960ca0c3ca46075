/* A port does put, signal and flush on windows for kernels, which post requests to its FIFO (tutti_device/queue.h). Its
 * owner says what a request means. The port starts each in the order of the tickets, as a copy if the peer's window is
 * mapped and otherwise over the network, and publishes how many are done. A flush is a wait for that count.
 *
 * The port owns its FIFO. The windows, and their registration with the network, are its owner's. Once it is open,
 * any thread may call. */
#ifndef TUTTI_PROXY_PORT_H
#define TUTTI_PROXY_PORT_H

#include "base/trace.h"
#include "net/net.h"
#include "proxy/proxy.h"
#include "tutti_device/queue.h"

struct port;

/* What a request asks for. */
struct port_put {
    int peer;
    bool detached;      /* it counts as done once it is started, so a flush does not wait for it */
    struct net_put net; /* of a mapped peer, only its bytes, `signals` and the value count */
    struct {
        char *to; /* NULL unless the peer is mapped */
        const char *from;
        uint64_t *signal;
    } mapped;
};

struct port_options {
    struct device *device;
    struct trace *trace;         /* may be NULL */
    struct proxy_client *sender; /* that calls port_post(), if the port copies. NULL if all peers are mapped */
    int rank;
    const char *serves; /* for "rank 1 could not serve ..." */
    uint64_t *tickets;  /* two words in the device's memory, which both hold the first ticket */
    /* The first 1024 tickets must not pass a multiple of 2^32, where an empty slot would look like a request. */
    uint64_t first_ticket;
    /* It may have mapped peers, or stage. On a GPU that calls the driver, so the proxy's copy thread takes its
     * requests. Otherwise the network thread does it all, and so a collective may depend on it. */
    bool copies;

    /* The owner's functions, called on the threads that serve the port. The last two may be NULL. */
    void *user;
    struct port_put (*decode)(void *user, uint32_t route, uint32_t verbs, const uint64_t words[3]);
    bool (*may_post)(void *user); /* whether kernels may, so that the proxy must poll; always, if NULL */
    /* With the network's lock held: whether puts to that peer are to count as done, although they are lost. */
    bool (*gives_up)(void *user, const struct net *net, int peer);
};

/* `*opened` is to be closed in any case. */
tutti_status port_open(const struct port_options *options, struct port **opened, tutti_queue *queue);

/* Before any request, for a GPU's window that the adapters cannot address. `*copy` is to be registered in its place,
 * and the region of its signals with the same handler. */
tutti_status port_stage(struct port *port, struct mapping window, struct net_region *copy);

/* Afterwards no request is started, and the sender and the trace are not used. Kernels may still be running. It does
 * not wait for the driver. */
void port_stop(struct port *port);

/* No kernel may be running, and a staged window is deregistered first. For both, NULL is allowed. */
void port_close(struct port *port);

/* Of the FIFO. */
size_t port_bytes(const struct port *port);

/* The route (its destination, as decode() takes it) of the oldest request that waits for the network, or -1. */
int port_held_up_by(struct port *port);

/* Whether data has come over the network that kernels cannot see yet. NULL is allowed. */
bool port_is_receiving(struct port *port);

/* TUTTI_OK, or why the port could not start a request. Neither that one nor any later one is ever done. */
tutti_status port_failure(struct port *port, const char **cause);

/* ---- For the sender, with the network's lock held. These never call the GPU's driver. ---- */

/* The first queues the port's puts, and the second follows once the network has moved. True if anything moved. */
bool port_post(struct port *port, struct net *net);
bool port_complete(struct port *port, const struct net *net);

struct proxy_sleep port_prepare_sleep(struct port *port);

/* From the host: sets a word of a peer, after the puts that the port has sent to it. */
void port_signal(struct port *port, struct net *net, int peer, struct net_place word, uint64_t value);

#endif
