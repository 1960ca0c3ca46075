/* What the parts of an endpoint share.
 *
 * A link carries puts one way between two ranks. Whatever the transport, it begins as a TCP connection that proves the
 * secret: verbs and plugins trade their own addresses over that. A put is cut into pieces, and a notice tells the
 * receiver of each. Large pieces are spread over the link's lanes, and the notices keep the order. */
#ifndef TUTTI_NET_STATE_H
#define TUTTI_NET_STATE_H

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "net/net.h"
#include "sock/endpoint.h"

enum { MAX_LANES = 16, MAX_ADAPTERS = 4, ABSENCE_BYTES = 320 };

struct region {
    struct region *next;
    uint32_t number;
    size_t bytes;
    char *address;
    bool on_device;
    bool strictly_ordered; /* PCIe's relaxed ordering is not for it */
    bool (*handler)(void *user, struct net_arrival arrival);
    void *user;
    void *pins[MAX_ADAPTERS];
    uint32_t keys[MAX_ADAPTERS]; /* by which peers write here */
};

/* As it crosses the wire. */
struct notice {
    struct net_place to, signal;
    uint64_t bytes, value;
    uint16_t lane; /* from 1; with 0, the data goes the way that the notice does */
    uint16_t signals;
    uint16_t sequence; /* where notices go several ways */
    uint16_t farewell; /* no piece: the link ends here */
};

/* What the sender of a put must know of a region, to check it. */
struct extent {
    uint64_t address, bytes;
    uint32_t exists, of_device;
};

struct piece {
    struct piece *next;
    struct notice notice;
    char *data;                            /* its source or its destination, whichever is here */
    struct region *region, *signal_region; /* those that are here, or NULL */
    bool ends_put;
    atomic_bool finished; /* the transport has let go of it */

    /* The transport's own. */
    struct piece *next_in_lane;
    uint64_t moved;
    int awaited; /* parts of it that are under way */
};

/* Pairs with piece_is_finished(), and with the flag by which a resting thread asks to be woken. */
static inline void piece_finish(struct piece *piece)
{
    atomic_store(&piece->finished, true);
}

static inline bool piece_is_finished(const struct piece *piece)
{
    return atomic_load(&piece->finished);
}

struct link {
    struct link *next;
    struct net *net;
    int peer;
    bool outgoing;
    int socket;      /* -1 until it is connected */
    uint32_t events; /* what it is watched for */
    bool readable, hung_up;
    int error;            /* the errno with which the socket ended, once it has been read; or 0 */
    uint64_t attached;    /* when the socket was connected */
    uint64_t quiet_since; /* after a hang-up: when, and for how many passes, nothing has moved */
    int quiet_passes;
    bool over; /* it has failed or ended, and net_progress() will stop it */
    unsigned turn;
    struct piece *first, *last;
    struct piece *unsent; /* the first piece that the transport has yet to take */
    void *state;          /* the transport's */
};

struct peer {
    struct endpoint address;
    bool met, failed;
    bool ended[2];  /* by `outgoing`: a link is made only once */
    bool ran_out;   /* the failure is a shortage of this process's */
    int send_error; /* the errno with which the outgoing link ended, or 0 */
    struct link *out, *in;
    uint64_t queued, done;
    char *failure;
};

/* A transport words the fault of a link with link_fail(). */
struct transport {
    /* Fills in the names, the traits and the shape of pieces. `wanted` is the value of NCCL_NET, or NULL. Gives
     * TUTTI_ERROR_UNSUPPORTED, and the reason in `absence`, if it is not there to be had. */
    tutti_status (*open)(struct net *net, const char *wanted, char absence[ABSENCE_BYTES]);
    void (*close)(struct net *net);
    /* These four may be NULL. */
    tutti_status (*pin)(struct net *net, struct region *region); /* beside the thread that uses the endpoint */
    void (*unpin)(struct net *net, struct region *region);
    bool (*poll)(struct net *net);       /* before the links advance; returns whether anything moved */
    void (*take_leave)(struct net *net); /* before the links are stopped for good */

    size_t link_bytes; /* of a link's state, which starts as zeros */
    /* For a link whose socket is connected. Returns whether anything moved. */
    bool (*advance)(struct link *link);
    void (*stop)(struct link *link);
    /* Takes over a further connection of the link; may be NULL. */
    void (*add_lane)(struct link *link, int lane, int socket);
    /* As net_rest(), after a pass in which nothing moved. */
    uint64_t (*rest)(struct net *net);
};

extern const struct transport tcp_transport, verbs_transport, plugin_transport;

struct net {
    struct net_options options;
    struct net_traits traits;
    char network[64]; /* as NCCL_NET names it */
    const struct transport *transport;
    void *state; /* the transport's */

    /* A put of at least `lane_from` bytes is shared among the lanes, in pieces between these sizes. */
    int lanes;
    uint64_t lane_from, least_piece, most_piece;

    bool flushes; /* what an adapter writes to the device needs a flush */

    struct peer *peers;
    struct link *links;
    struct region *regions;
    struct piece *spare;
    struct porter *porter;
    int poller; /* an epoll set, whose entries point to a link, to the porter or to nothing */
    int failures, incoming;
    bool stirred;      /* something was queued or moved, and no idle pass has followed */
    bool looks_always; /* the transport needs to know which sockets are readable */
    uint64_t next_look;
};

/* Takes the news from the epoll set. */
void net_look(struct net *net);

/* ---- link.c ---- */

/* NULL if memory ran out. */
struct link *link_create(struct net *net, int peer, bool outgoing);
void link_attach(struct link *link, int socket);
void link_destroy(struct link *link);

/* The text follows words such as "rank 1 cannot send to rank 2 over TCP: ". Returns false. */
__attribute__((cold, format(printf, 2, 3))) bool link_fail(struct link *link, const char *format, ...);

/* The same for a call of this process's own that failed with that errno. */
bool link_fail_system(struct link *link, const char *what, int error);

/* The same for a connection that has ended with that errno, or with 0 in order. Neither shows that the peer is gone. */
bool link_fail_connection(struct link *link, int error);

/* For a put to a peer to which there is no link, and can be none. */
void peer_refuse_put(struct net *net, int peer);

/* The other end has closed. That is a failure only if pieces are under way, or more are put. */
void link_end(struct link *link, bool cut_short);

/* For a transport whose data goes another way than the socket, and so may come after a hang-up. Returns whether it has
 * been quiet for long enough to end the link. */
bool link_fades(struct link *link, bool moved);

/* For a transport that is still connecting: fails the link if the patience has run out. */
bool link_is_overdue(struct link *link);

void link_watch(struct link *link, uint32_t events);

/* Adds a blank piece to the queue; NULL if memory ran out. */
struct piece *link_append(struct link *link);

/* Both fail the link if the place is no good. */
bool link_check_place(struct link *link, struct net_place place, uint64_t bytes, struct extent extent);
bool link_check_signal(struct link *link, struct net_place place, struct extent extent);

/* Checks a notice from the wire, and queues its piece. NULL if that failed the link. */
struct piece *link_expect(struct link *link, const struct notice *notice);

/* Takes finished pieces off the front: counts those that were sent, and stores the signals of those that came. */
bool link_settle(struct link *link);

/* Short messages of a known size over the socket, one question at a time, so that there is always room. */
bool link_say(struct link *link, const void *message, size_t bytes);
bool link_hear(struct link *link, void *message, size_t bytes);

/* ---- region.c ---- */

struct region *region_find(const struct net *net, uint32_t number);

/* NULL is allowed. */
struct extent region_extent(const struct region *region);

struct dma_buf {
    struct mapping pages; /* those around the region */
    int fd;               /* the caller closes it */
    uint64_t offset;      /* of the pages in it */
};

/* Calls the driver. False for host memory, and where the driver or NCCL_DMABUF_ENABLE allows none. */
bool region_export(const struct net *net, const struct region *region, struct dma_buf *buffer);

static inline bool range_fits(uint64_t offset, uint64_t bytes, uint64_t room)
{
    return offset <= room && bytes <= room - offset;
}

#endif
