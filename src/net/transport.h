/* The state of an endpoint that the files of net/ share, and what a transport (tcp/, verbs/ or plugin/) does for it.
 * net.c owns struct transport, and the transport its `state`. */
#ifndef TUTTI_NET_TRANSPORT_H
#define TUTTI_NET_TRANSPORT_H

#include "base/error.h"
#include "net/types.h"
#include "sock/endpoint.h"

enum { MAX_ADAPTERS = 4, MAX_STREAMS = 16, REASON_BYTES = 320 };

/* Registered memory, which puts read and write. */
struct region {
    struct region *next;
    uint32_t number;
    size_t bytes;
    char *address;
    bool on_device;
    bool strictly_ordered; /* PCIe's relaxed ordering is not for it */
    bool (*handler)(void *user, struct net_arrival arrival);
    void *user;
    void *pins[MAX_ADAPTERS];    /* the transport's registrations */
    uint32_t keys[MAX_ADAPTERS]; /* by which peers write here */
};

/* It outlasts the links to and from that peer. */
struct net_peer {
    struct net_link *links[2]; /* by `outgoing` */
    uint64_t queued, done;     /* puts to it */
    bool known, is_gone, ended[2];
    tutti_status failure; /* TUTTI_ERROR_SYSTEM for a shortage of this process's */
    char *cause;          /* NULL if there was no memory for the text */
    int send_error;       /* the errno with which the outgoing link ended, or 0 */
    struct endpoint address;
};

/* A put of at least `from` bytes is shared among the streams, in pieces between these sizes. */
struct striping {
    int streams;
    uint64_t from, least_piece, most_piece;
};

struct transport {
    const struct net_options *options;
    const struct transport_ops *ops; /* NULL until one has opened */
    int poller; /* an epoll set. An entry points to a link or to the connector; with NULL, it only ends a sleep */
    struct region *regions;

    /* Links and the connector keep these. */
    struct net_peer *peers;
    struct net_link *links;       /* the incoming ones first */
    struct net_link *busy;        /* those that the next pass advances */
    struct net_link *next_polled; /* for a transport that must poll idle links in turn */
    uint64_t due;                 /* no link asks to be woken before this */
    uint64_t reconnections;
    struct net_piece *spare;
    int failures, incoming;
    struct connector {
        struct listener *listener;
        struct pending_dial *dials;
        uint64_t due;           /* of its next step */
        uint64_t starved_since; /* since when accepting has failed, or 0 */
    } connector;

    /* The transport fills in the rest. */
    struct net_traits traits;
    struct striping striping;
    int standby;     /* the id of an adapter that could stand in for the rank's only one, or -1 */
    bool flushes;    /* what an adapter writes to the device needs a flush */
    int polls_above; /* with more incoming links, it asks in every pass which sockets are readable; 0 for never */
    void *state;
    char reason[REASON_BYTES]; /* why it is not to be had */
};

/* Gives the reason, and yields the status with which open() lets the next transport try. */
#define transport_decline(transport, ...) \
    (snprintf((transport)->reason, REASON_BYTES, __VA_ARGS__), TUTTI_ERROR_UNSUPPORTED)

/* A transport reports the fault of a link with link_fail(), or with link_break() if another connection may mend it. */
struct transport_ops {
    tutti_status (*open)(struct transport *transport, const char *wanted); /* the value of NCCL_NET, or NULL */
    void (*close)(struct transport *transport); /* also after an open() that failed, if that has set `state` */
    /* These three may be NULL. */
    tutti_status (*pin)(struct transport *transport, struct region *region); /* beside the endpoint's thread */
    void (*unpin)(struct transport *transport, struct region *region);
    void (*poll)(struct transport *transport); /* begins a pass: wakes the links for which something may have come */
    /* Asks for an orderly end, which the endpoint then awaits briefly. */
    void (*begin_close)(struct net_link *link);

    bool retains;          /* a finished piece may yet be lost, so the link keeps it until it is acknowledged */
    bool outlasts_sockets; /* a link that is broken gets only a new socket, and keeps its state */
    size_t link_bytes;     /* of a link's state, which starts as zeros */
    /* For a link that has been connected. Returns whether anything moved. */
    bool (*advance)(struct net_link *link);
    bool (*is_busy)(const struct net_link *link); /* whether the next pass must advance it, although nothing wakes it */
    void (*stop)(struct net_link *link);          /* afterwards it changes no region, here or there */
    void (*add_stream)(struct net_link *link, int stream, int socket); /* takes over the socket; may be NULL */
    /* As net_prepare_sleep(), after a pass in which nothing moved. */
    uint64_t (*prepare_sleep)(struct transport *transport);
};

extern const struct transport_ops tcp_transport, verbs_transport, plugin_transport;

static inline struct region *region_find(const struct transport *transport, uint32_t number)
{
    struct region *region = transport->regions;
    while (region && region->number != number)
        region = region->next;
    return region;
}

/* ---- For transports that have adapters ---- */

struct net_adapter {
    int id;    /* the transport's */
    int index; /* in the list that adapters_choose() was given */
    char name[72];
    uint64_t megabits;
    struct net_nearness nearness;
};

struct net_adapter adapter_describe(const struct transport *transport, int id, const char *name, const char *pci_path,
                                    uint64_t megabits);

/* Moves this rank's share of the nearest ones to the front, and returns how many that is: 1 to MAX_ADAPTERS. Fills in
 * the traits' name after `network`, their speed, and gpu_direct if nothing but the transport could stand against it. */
int adapters_choose(struct transport *transport, struct net_adapter *adapters, int count);

struct dma_buf {
    struct mapping pages; /* those around the region */
    int fd;               /* the caller closes it */
    uint64_t offset;      /* of the pages in it */
};

/* Calls the driver. False for host memory, and where the driver or NCCL_DMABUF_ENABLE allows none. */
bool region_export(struct device *device, const struct region *region, struct dma_buf *buffer);

#endif
