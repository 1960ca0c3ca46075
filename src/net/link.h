/* A link carries puts one way between two ranks. Whatever the transport, it begins as a TCP connection that proves the
 * secret: verbs and plugins exchange their own addresses over that. A put is cut into pieces, and a header tells the
 * receiver of each. Large pieces are spread over the link's parallel streams, and the headers keep the order.
 *
 * An endpoint's link set owns its links and their pieces. A transport moves the pieces, and marks them as finished. */
#ifndef TUTTI_NET_LINK_H
#define TUTTI_NET_LINK_H

#include "base/arithmetic.h"
#include "base/clock.h"
#include "net/region.h"

enum { MAX_STREAMS = 16 };

struct link_set;
struct transport;

/* As it crosses the wire. */
struct piece_header {
    struct net_place to, signal;
    uint64_t bytes, value;
    uint16_t stream; /* from 1; with 0, the data goes the way that the header does */
    uint16_t signals;
    uint16_t sequence; /* where headers go several ways */
    uint16_t closes;   /* no piece: the link ends here */
};

struct net_piece {
    struct net_piece *next;
    struct piece_header header;
    char *data;                            /* its source or its destination, whichever is here */
    struct region *region, *signal_region; /* those that are here, or NULL */
    bool ends_put;
    atomic_bool finished; /* the transport has let go of it */

    /* The transport's own. */
    struct net_piece *next_in_stream;
    uint64_t moved;
    int awaited; /* parts of it that are under way */
};

/* Pairs with piece_is_finished(), and with the flag by which a sleeping thread asks to be woken. */
static inline void piece_finish(struct net_piece *piece)
{
    atomic_store(&piece->finished, true);
}

static inline bool piece_is_finished(const struct net_piece *piece)
{
    return atomic_load(&piece->finished);
}

/* What a transport sees of a link. */
struct net_link {
    struct net_link *next;
    struct transport *transport;
    void *state; /* the transport's */
    int peer;
    bool outgoing;
    int socket; /* -1 until it is connected */
    bool readable, hung_up;
    bool over; /* it has failed or ended, and net_progress() will close it */
    struct net_piece *first;
    struct net_piece *unsent; /* the first piece that the transport has yet to take */

    /* Only link.c uses the rest. */
    struct link_set *set;
    struct net_piece *last;
    uint32_t events;      /* what the socket is watched for */
    int error;            /* the errno with which the socket ended, once it has been read; or 0 */
    uint64_t attached;    /* when the socket was connected */
    uint64_t quiet_since; /* after a hang-up: when, and for how many passes, nothing has moved */
    int quiet_passes;
    unsigned turn;
};

/* ---- An endpoint's links ---- */

struct link_set_options {
    const struct net_options *net;
    const char *name;              /* of the transport, for messages */
    struct transport *transport;   /* only handed on to the links */
    size_t state_bytes;            /* of a link's state, which starts as zeros */
    struct region *const *regions; /* the endpoint's list */
    int poller;                    /* the epoll set for the links' sockets */
};

/* It outlasts the links to and from that peer. */
struct peer_progress {
    uint64_t queued, done; /* puts to it */
    bool failed;
    bool ran_out;  /* the failure is a shortage of this process's */
    char *failure; /* NULL if there was no memory for the text */
};

/* NULL if memory ran out. */
struct link_set *link_set_create(const struct link_set_options *options);

/* Its links are destroyed first. NULL is allowed. */
void link_set_destroy(struct link_set *set);

struct net_link *link_set_first(const struct link_set *set);
struct net_link *link_set_find(const struct link_set *set, int peer, bool outgoing);
int link_set_incoming(const struct link_set *set);
int link_set_failures(const struct link_set *set);
const struct peer_progress *link_set_progress(const struct link_set *set, int peer);

/* For a connection that cannot be accepted, with errno. Its rank is unknown, so the failure is under our own. */
void link_set_fail_accept(struct link_set *set);

/* A put of at least `from` bytes is shared among the streams, in pieces between these sizes. */
struct striping {
    int streams;
    uint64_t from, least_piece, most_piece;
};

/* Counts the put, and queues its pieces on the link to the peer. Fails the peer if there is no such link. */
void link_set_put(struct link_set *set, int peer, const struct net_put *put, struct region *source,
                  const struct striping *striping);

/* ---- One link ---- */

/* A link is made only once. NULL if there is or has been one, or if memory ran out. */
struct net_link *link_create(struct link_set *set, int peer, bool outgoing);

/* The link owns the socket. */
void link_attach(struct net_link *link, int socket);

/* The transport must have let go of it. */
void link_destroy(struct net_link *link);

/* The text follows words such as "rank 1 cannot send to rank 2 over TCP: ". Returns false. */
__attribute__((cold, format(printf, 2, 3))) bool link_fail(struct net_link *link, const char *format, ...);

/* The same for a call of this process's own that failed with that errno. */
bool link_fail_system(struct net_link *link, const char *what, int error);

/* The same for a connection that has ended with that errno, or with 0 in order. Neither shows that the peer is gone. */
bool link_fail_connection(struct net_link *link, int error);

/* The other end has closed. That is a failure only if pieces are under way, or more are put. */
void link_end(struct net_link *link, bool cut_short);

/* For a transport whose data goes another way than the socket, and so may come after a hang-up. Returns whether it has
 * been quiet for long enough to end the link. */
bool link_has_drained(struct net_link *link, bool moved);

/* For a transport that is still connecting: fails the link if the timeout has passed. */
bool link_is_overdue(struct net_link *link);

/* With 0 events, the socket is no longer watched. */
void link_watch(struct net_link *link, uint32_t events);

/* Whether a queued piece lies in the region, or signals there. */
bool link_uses(const struct net_link *link, const struct region *region);

/* One of this end's, or NULL. */
struct region *link_region(const struct net_link *link, uint32_t number);

/* Both fail the link if the place is no good. */
bool link_check_place(struct net_link *link, struct net_place place, uint64_t bytes, struct region_extent extent);
bool link_check_signal(struct net_link *link, struct net_place place, struct region_extent extent);

/* Checks a header from the wire, and queues its piece. NULL if that failed the link. */
struct net_piece *link_expect(struct net_link *link, const struct piece_header *header);

/* Takes finished pieces off the front: counts those that were sent, and stores the signals of those that came. */
bool link_retire_pieces(struct net_link *link);

/* Short messages of a known size over the socket, one request at a time, so that there is always room. */
bool link_send_control(struct net_link *link, const void *message, size_t bytes);
bool link_receive_control(struct net_link *link, void *message, size_t bytes);

#endif
