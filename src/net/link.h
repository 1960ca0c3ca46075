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
    uint16_t wants_ack; /* the sender waits for the count of delivered pieces */
    uint16_t closes;    /* no piece: the link ends here */
};

struct net_piece {
    struct net_piece *next;
    struct piece_header header;
    char *data;                            /* its source or its destination, whichever is here */
    struct region *region, *signal_region; /* those that are here, or NULL */
    uint64_t number;
    bool ends_put;
    bool is_copy;         /* it owns `data` */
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

/* A sender's cache, which keys.c keeps. */
struct remote_keys {
    struct remote_key entries[REMOTE_KEYS];
    uint64_t learned;
    bool asking;
};

/* What a transport sees of a link. */
struct net_link {
    struct net_link *next, *next_busy;
    struct transport *transport;
    void *state; /* the transport's */
    int peer;
    bool outgoing;
    int socket;     /* -1 while there is none */
    uint64_t epoch; /* counts the connections that the receiver has taken */
    bool readable, hung_up;
    bool over;   /* it has failed or ended, and net_progress() will close it */
    bool broken; /* net_progress() will drop its connection, and a sender will then make another */
    bool is_due; /* the time of link_wake_after() has come; the transport clears it */
    struct net_piece *first;
    struct net_piece *unsent; /* the first piece that the transport has yet to take */
    uint64_t numbered;        /* the number of the next piece */
    unsigned failed_adapters; /* the transport's, a bit for each; it outlasts `state` */

    /* Transports do not use the rest. */
    struct net_piece *last;
    struct net_piece *retained, *last_retained; /* copies of pieces that are done, and may yet be lost */
    uint64_t resumed_at;                        /* the count of delivered pieces in the last greeting */
    uint64_t acked;                             /* how many pieces the receiver is known to have delivered */
    uint64_t unacked_bytes;                     /* queued since the last piece that wants an acknowledgement */
    bool is_busy;                               /* it is in the endpoint's list of those */
    bool awaits_greeting;
    bool is_refused;          /* its latest dial was */
    bool started;             /* the transport may advance it */
    int fruitless;            /* connections in a row that delivered nothing */
    char cause[REASON_BYTES]; /* why the last connection broke, until there is another; or "" */
    uint32_t events;          /* what the socket is watched for */
    int error;                /* the errno with which the socket ended; or 0 */
    uint64_t attached;        /* when the socket was connected */
    uint64_t due;             /* of link_wake_after(), or 0 */
    uint64_t quiet_since;     /* after a hang-up: when, and for how many passes, nothing has moved */
    int quiet_passes;
    unsigned turn;
    struct remote_keys keys;
};

/* A link is made only once. NULL if there is or has been one, or if memory ran out. */
struct net_link *link_create(struct transport *transport, int peer, bool outgoing);

/* Stops the transport's use of it first. */
void link_destroy(struct net_link *link);

/* Passes advance it from now on, until the transport no longer finds it busy. */
void link_wake(struct net_link *link);

/* The same later. Nothing changes if a time is set already. */
void link_wake_after(struct net_link *link, uint64_t nanoseconds);

/* The link goes on without its socket. */
void link_close_socket(struct net_link *link);

/* ---- Faults ---- */

/* Asks for another connection. The text goes into a warning, once there is one. Returns false. */
__attribute__((cold, format(printf, 2, 3))) bool link_break(struct net_link *link, const char *format, ...);

/* For a connection that has ended with that errno, which breaks the link; or with 0 in order, which fails it. */
bool link_lose_connection(struct net_link *link, int error);

/* Only a peer's first failure counts. */
void link_record_failure(struct transport *transport, int peer, tutti_status status, const char *text);

/* The text follows words such as "rank 1 cannot send to rank 2 over TCP: ". Returns false. */
__attribute__((cold, format(printf, 2, 3))) bool link_fail(struct net_link *link, const char *format, ...);

/* The same for a call of this process's own that failed with that errno. */
bool link_fail_system(struct net_link *link, const char *what, int error);

/* The other end has closed. That is a failure only if pieces are under way, or more are put. */
void link_end(struct net_link *link, bool cut_short);

/* For a transport whose data goes another way than the socket, and so may come after a hang-up. Returns whether it has
 * been quiet for long enough to end the link. */
bool link_has_drained(struct net_link *link, bool moved);

/* For a transport that is still connecting: fails the link if the timeout has passed. */
bool link_is_overdue(struct net_link *link);

/* With 0 events, the socket is no longer watched. */
void link_watch(struct net_link *link, uint32_t events);

/* ---- Pieces ---- */

/* Counts the put, and queues its pieces on the link to the peer. Without a link, that peer fails. */
void link_queue_put(struct transport *transport, int peer, const struct net_put *put, struct region *source);

/* Takes the first piece off a list, and keeps it for later use. */
void piece_drop_first(struct transport *transport, struct net_piece **list);

/* Queues an empty piece that wants an acknowledgement, unless all have one. */
void link_request_ack(struct net_link *link);

/* At the sender: reads the acknowledgements that have come. */
void link_take_acks(struct net_link *link);

/* Whether the oldest piece is finished, and needs only its acknowledgement. */
bool link_awaits_ack(const struct net_link *link);

/* False if a piece that is under way lies in the region, or signals there. */
bool link_leave_region(struct net_link *link, const struct region *region);

/* NULL is allowed. */
struct remote_key link_describe_region(const struct region *region);

/* These fail the link unless the header's data, or its signal, fits the region. */
bool link_check_data(struct net_link *link, const struct piece_header *header, struct remote_key region);
bool link_check_signal(struct net_link *link, const struct piece_header *header, struct remote_key region);

/* Checks a header from the wire, and queues its piece. NULL if that failed the link. */
struct net_piece *link_expect(struct net_link *link, const struct piece_header *header);

/* Takes finished pieces off the front: counts those that were sent, and stores the signals of those that came. */
bool link_retire_pieces(struct net_link *link);

static inline uint64_t link_count_retired(const struct net_link *link)
{
    return link->first ? link->first->number : link->numbered;
}

/* Short messages of a known size over the socket, one request at a time, so that there is always room. Both give
 * false while the link has no connection, and break it if that has a fault. */
bool link_send_control(struct net_link *link, const void *message, size_t bytes);
bool link_receive_control(struct net_link *link, void *message, size_t bytes);

/* The same while the greeting is awaited. */
bool link_receive_whole(struct net_link *link, void *message, size_t bytes);

static inline bool range_fits(uint64_t offset, uint64_t bytes, uint64_t room)
{
    return offset <= room && bytes <= room - offset;
}

#endif
