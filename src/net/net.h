/* Bytes between hosts: one-sided puts into numbered regions, over TCP, verbs or an NCCL net plugin.
 *
 * A rank of a communicator has one endpoint. It opens it, registers its regions, and only then hands out its card. One
 * thread uses an endpoint at a time. Nothing moves, in either direction, unless that thread calls net_progress(). No
 * call waits for a peer, and only opening, registering and closing call the GPU's driver. A connection is made by the
 * first put that needs it. */
#ifndef TUTTI_NET_NET_H
#define TUTTI_NET_NET_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "device/device.h"
#include "sock/secret.h"

struct net;

/* How an adapter lies to the rank's device. */
struct net_nearness {
    int distance;     /* less is nearer */
    bool gpu_direct;  /* near enough to address the GPU's memory */
    bool needs_flush; /* a signal in host memory may overtake its writes there, as when only the signal crosses C2C */
};

struct net_options {
    int rank, ranks;
    struct secret secret;  /* the same on all ranks of the communicator, and on no other */
    struct device *device; /* whose memory NET_DEVICE means; may be NULL */
    int slot, slots;   /* this rank's index among those of its host, and their number: they share out the adapters */
    uint64_t patience; /* nanoseconds in which a peer must answer a connection */
    /* Called only inside net_open(), with a name such as "mlx5_0" and a path in /sys, which may be "". Without it, all
     * adapters are equally near and none addresses the GPU. */
    struct net_nearness (*nearness)(void *context, const char *adapter, const char *pci_path);
    void *context;
};

/* How to reach an endpoint: plain bytes, with nothing secret in them. */
struct net_card {
    unsigned char bytes[192];
};

enum net_kind { NET_TCP, NET_VERBS, NET_PLUGIN };

struct net_traits {
    enum net_kind kind;
    char name[128];    /* the transport and its adapters, for the log */
    bool gpu_direct;   /* the adapters address NET_DEVICE memory themselves */
    uint64_t megabits; /* a second, that this rank can expect of its adapters together; 0 if unknown */

    /* For the log. */
    char network[64];   /* as NCCL_NET names it */
    int adapter;        /* the rank's first, as an index of `ports` or of a plugin's devices */
    char ports[32][72]; /* of verbs: all that the host's ranks share out, as in "mlx5_0:1" */
    int port_count;
    bool roce, relaxed_ordering;
};

/* Takes the transport that NCCL_NET names, or else the first that has an adapter: a plugin, verbs, TCP. */
tutti_status net_open(const struct net_options *options, struct net **opened, struct net_card *card);

/* Puts that are done still arrive; the others may not. Over a plugin it gives the peers about 50 ms to end their links.
 * NULL is allowed. */
void net_close(struct net *net);

const struct net_traits *net_traits(const struct net *net);

/* Copies a peer's card, at any time before the first put to it. Fails if the peer took another transport. */
tutti_status net_meet(struct net *net, int peer, const struct net_card *card);

/* ---- Regions ---- */

/* Registering NET_DEVICE memory fails unless the adapters address it. They may refuse it although the traits say
 * gpu_direct, as when the GPU's BAR is full. */
enum net_memory { NET_HOST, NET_DEVICE };

/* A put, or part of one, that is in place, and its signal or NULL. */
struct net_arrival {
    uint64_t offset, bytes;
    _Atomic uint64_t *signal;
    uint64_t value;
};

/* Pairs with the acquire of whoever waits for the signal. */
static inline void net_store_signal(struct net_arrival arrival)
{
    if (arrival.signal)
        atomic_store_explicit(arrival.signal, arrival.value, memory_order_release);
}

struct net_region {
    void *address;
    size_t bytes;
    enum net_memory memory;
    /* May be NULL. It is told, in each link's order, of what writes or signals here, and takes over storing the signal.
     * It must not wait, and returns false if memory ran out. */
    bool (*handler)(void *user, struct net_arrival arrival);
    void *user;
};

/* The owner picks the number, and peers need nothing else to put there. A number serves once in an endpoint's life. A
 * put that finds no such region, or does not fit it, writes nothing and fails the link. */
tutti_status net_register(struct net *net, uint32_t number, void *address, size_t bytes, enum net_memory memory);

/* The same in two steps. The first is slow and may call the GPU's driver, so it may run while another thread uses the
 * endpoint. The second takes over its result. */
struct region;
tutti_status net_pin(struct net *net, struct net_region wanted, struct region **pinned);
tutti_status net_publish(struct net *net, uint32_t number, struct region *pinned);

/* Afterwards the memory is not touched. A link that is in the middle of a put from or to it fails. */
void net_deregister(struct net *net, uint32_t number);

/* ---- Puts ---- */

struct net_place {
    uint32_t region;
    uint64_t offset;
};

/* The signal is an aligned 64-bit word of NET_HOST memory at the peer. It is stored, with release, once this put and
 * all earlier ones to that peer can be seen there, by its GPU too: the GPUDirect flush is done for you. Signals are
 * stored in order. The data of two puts may land in either order. */
struct net_put {
    struct net_place from, to;
    uint64_t bytes; /* any number; with 0, `from` and `to` are ignored */
    bool signals;
    struct net_place signal;
    uint64_t value;
};

/* Only queues it, without limit, so that the next net_progress() can send several at once. Fails for a bad peer or
 * source, or for lack of memory. */
tutti_status net_put(struct net *net, int peer, const struct net_put *put);

/* How many puts to the peer were queued, and how many of those, from the first on, are done: their source may be
 * changed. A flush notes the one and waits for the other to reach it. */
uint64_t net_queued(const struct net *net, int peer);
uint64_t net_done(const struct net *net, int peer);

/* Whether the peer has a link to this rank that has yet to end, so that puts which it saw done may still come. */
bool net_hears(const struct net *net, int peer);

/* ---- Progress ---- */

/* Returns whether anything moved. */
bool net_progress(struct net *net);

/* Call this before sleeping. It returns the nanoseconds, maybe 0 or UINT64_MAX, for which net_progress() is not needed
 * unless net_descriptor(), which never changes, polls as readable. */
uint64_t net_rest(struct net *net);
int net_descriptor(const struct net *net);

/* A failed link stays so, its puts are never done, and other peers are not affected. Nothing is logged, because the
 * caller knows whether the peer was still needed: one that has finished and closed fails a late put too. net_failures()
 * counts the peers that have failed, and is cheap. net_failure() gives NULL, or a sentence that names the rank and the
 * cause. */
int net_failures(const struct net *net);
const char *net_failure(const struct net *net, int peer);

/* Of a peer that has failed: TUTTI_ERROR_SYSTEM if this process ran out of something, or else TUTTI_ERROR_PEER. */
tutti_status net_failure_status(const struct net *net, int peer);

#endif
