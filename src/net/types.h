/* The arguments of net.h's functions, which the modules below it use too. */
#ifndef TUTTI_NET_TYPES_H
#define TUTTI_NET_TYPES_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "device/device.h"
#include "sock/secret.h"

/* How an adapter lies to the rank's device. */
struct net_nearness {
    int distance;     /* less is nearer */
    bool gpu_direct;  /* near enough to address the GPU's memory */
    bool needs_flush; /* a signal in host memory may overtake its writes there, as when only the signal crosses C2C */
};

struct net_options {
    int rank, ranks;
    struct secret secret;  /* the same on all ranks of the communicator, and on no other */
    struct device *device; /* whose memory NET_DEVICE means */
    int slot, slots;  /* this rank's index among those of its host, and their number: they share out the adapters */
    uint64_t timeout; /* nanoseconds in which a peer must answer a connection */
    bool only_tcp, only_host_memory; /* for when the others have failed */
    /* Called only inside net_open(), with a name such as "mlx5_0" and a path in /sys, which may be "". Without it, all
     * adapters are equally near and none addresses the GPU. */
    struct net_nearness (*nearness)(void *context, const char *adapter, const char *pci_path);
    void *context;
};

enum net_kind { NET_TCP, NET_VERBS, NET_PLUGIN };

struct net_traits {
    enum net_kind kind;
    char name[128];        /* the transport and its adapters, for the log */
    bool gpu_direct;       /* the adapters address NET_DEVICE memory themselves */
    uint64_t megabits;     /* a second, that this rank can expect of its adapters together; 0 if unknown */
    uint64_t spread_bytes; /* a put of so many goes over each of those adapters */

    /* For the log. */
    char network[64];   /* as NCCL_NET names it */
    int adapter;        /* the rank's first, as an index of `ports` or of a plugin's devices */
    char ports[32][72]; /* of verbs: all that the host's ranks share out, as in "mlx5_0:1" */
    int port_count;
    bool roce, relaxed_ordering;
};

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

#endif
