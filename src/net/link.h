/* A link carries puts one way between two ranks. Whatever the transport, it begins as a TCP connection that proves the
 * secret: verbs and plugins exchange their own addresses over that. A put is cut into pieces, and a header tells the
 * receiver of each. Large pieces are spread over the link's parallel streams, and the headers keep the order.
 *
 * An endpoint owns its links and their pieces. A transport moves the pieces, and marks them as finished. */
#ifndef TUTTI_NET_LINK_H
#define TUTTI_NET_LINK_H

#include "base/arithmetic.h"
#include "base/clock.h"
#include "net/transport.h"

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

/* A region of the receiver's, as it crosses the wire. */
struct remote_key {
    uint64_t address, bytes;
    uint32_t exists, of_device, region, unused;
    uint32_t keys[MAX_ADAPTERS];
};

enum { REMOTE_KEYS = 32 };

/* A sender's cache. It asks over the link's socket, the first time that it needs a region. */
struct remote_keys {
    struct remote_key entries[REMOTE_KEYS];
    uint64_t learned;
    bool asking;
};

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
    struct net_piece *last;
    uint32_t events;      /* what the socket is watched for */
    int error;            /* the errno with which the socket ended, once it has been read; or 0 */
    uint64_t attached;    /* when the socket was connected */
    uint64_t quiet_since; /* after a hang-up: when, and for how many passes, nothing has moved */
    int quiet_passes;
    unsigned turn;
    struct remote_keys keys;
};

/* Stops the transport's use of it first. */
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

/* Counts the put, and queues its pieces on the link to the peer. The first put makes the link. */
void link_queue_put(struct transport *transport, int peer, const struct net_put *put, struct region *source);

/* Whether a queued piece lies in the region, or signals there. */
bool link_uses(const struct net_link *link, const struct region *region);

/* Checks a header from the wire, and queues its piece. NULL if that failed the link. */
struct net_piece *link_expect(struct net_link *link, const struct piece_header *header);

/* Takes finished pieces off the front: counts those that were sent, and stores the signals of those that came. */
bool link_retire_pieces(struct net_link *link);

/* Short messages of a known size over the socket, one request at a time, so that there is always room. */
bool link_send_control(struct net_link *link, const void *message, size_t bytes);
bool link_receive_control(struct net_link *link, void *message, size_t bytes);

/* At the sender: checks the piece's places, since an adapter would write the data before the receiver could. `*to` is
 * the region of its data, or NULL, and lasts until the next call. False if an answer is awaited, or if the link has
 * failed. */
bool link_find_keys(struct net_link *link, const struct net_piece *piece, const struct remote_key **to);

/* At the receiver. Returns whether there was a request. */
bool link_answer_keys(struct net_link *link);

static inline bool range_fits(uint64_t offset, uint64_t bytes, uint64_t room)
{
    return offset <= room && bytes <= room - offset;
}

/* ---- The connector makes the links' TCP connections: it accepts at the endpoint's listener, and dials peers ---- */

tutti_status connector_open(struct transport *transport, struct endpoint *address);

/* Stream 0 is the link's own socket. A failure fails the link. */
void connector_dial(struct net_link *link, int stream);

/* Call connector_step() when one of its entries is ready, and when it is due in any case. */
void connector_step(struct transport *transport);

#endif
