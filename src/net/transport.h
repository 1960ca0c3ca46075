/* What an endpoint (net.c) and a transport (tcp/, verbs/ or plugin/) know of each other. The endpoint owns struct
 * transport, and the transport its `state`. */
#ifndef TUTTI_NET_TRANSPORT_H
#define TUTTI_NET_TRANSPORT_H

#include "base/error.h"
#include "net/connector.h"
#include "net/link.h"

enum { REASON_BYTES = 320 };

struct transport {
    /* The endpoint's. The last two are there once open() has succeeded. */
    const struct net_options *options;
    int poller; /* an epoll set. An entry with a NULL pointer only wakes the endpoint's thread */
    struct link_set *links;
    struct connector *connector;

    /* The transport fills in the rest. */
    struct net_traits traits;
    struct striping striping;
    bool flushes;       /* what an adapter writes to the device needs a flush */
    bool polls_sockets; /* it needs to know in every pass which sockets are readable */
    void *state;
};

/* A transport reports the fault of a link with link_fail(). */
struct transport_ops {
    /* `wanted` is the value of NCCL_NET, or NULL. Gives TUTTI_ERROR_UNSUPPORTED, and the reason, if the transport is
     * not to be had. */
    tutti_status (*open)(struct transport *transport, const char *wanted, char reason[REASON_BYTES]);
    void (*close)(struct transport *transport);
    /* These four may be NULL. */
    tutti_status (*pin)(struct transport *transport, struct region *region); /* beside the endpoint's thread */
    void (*unpin)(struct transport *transport, struct region *region);
    void (*poll)(struct transport *transport);  /* before the links advance */
    void (*begin_close)(struct net_link *link); /* asks for an orderly end, which the endpoint then awaits briefly */

    size_t link_bytes; /* of a link's state, which starts as zeros */
    /* For a link whose socket is connected. Returns whether anything moved. */
    bool (*advance)(struct net_link *link);
    void (*stop)(struct net_link *link);
    connector_add_stream *add_stream; /* may be NULL */
    /* As net_prepare_sleep(), after a pass in which nothing moved. */
    uint64_t (*prepare_sleep)(struct transport *transport);
};

extern const struct transport_ops tcp_transport, verbs_transport, plugin_transport;

#endif
