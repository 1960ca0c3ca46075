/* A control after init, for the files of this folder.
 *
 * On one host, each letter travels over a connection of its own to the peer's door, so an idle rank holds one socket.
 * Across hosts there are also links: lasting TCP connections. A rank has one to each of its neighbours, the ranks 1, 2,
 * 4, ... places after it, and for a while one to each rank of another host that it has written to. */
#ifndef TUTTI_BOOTSTRAP_STATE_H
#define TUTTI_BOOTSTRAP_STATE_H

#include <pthread.h>
#include <sys/types.h>

#include "base/error.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/join.h"
#include "bootstrap/mailbox.h"
#include "bootstrap/registry.h"
#include "bootstrap/wording.h"
#include "sock/line.h"

#define TICK (100 * MILLISECOND)

enum { HOW_BYTES = 96, KEYS_KEPT = 256, NOTICES_KEPT = 16, DOOMS_KEPT = 4 };

/* The ticket of a link. Any other is that of a child's gathering. */
enum { TICKET_LINK = 0 };

/* A rank's health is a count of changes times HEALTHS plus its enum bootstrap_health, so the greater is the newer. */
enum { HEALTHS = 4 };

/* In the agreement on who is lost. It only moves forward. */
enum standing { KEPT, LISTED /* in this rank's ballot */, VOTED_OUT /* by a decision */ };

struct peer {
    struct process *process; /* NULL on other hosts */
    atomic_uint_fast64_t health;
    /* Under the lock. */
    struct link *link; /* the one that our letters take, or NULL */
    bool refused;      /* its door on this host was found shut */
    unsigned owed;     /* a bit for each kind of letter that has yet to reach that door */
    int known_address; /* 1 + the index of one at which its host has been reached, or 0 */
    bool parting;      /* it is known to be gone, but its last letters may be on their way */
    bool gone;
    enum bootstrap_departure departure;
    bool may_continue; /* it may have carried on in another communicator, even if it is gone from this one */
    bool accuses;      /* some ballot of its has listed this rank */
    enum standing standing;
    struct letter *ballots[2]; /* its latest, by the agreement's parity; the round is the version */
    uint64_t last_round;       /* in which its letter was read */
    int held_by;               /* the rank that it is waiting for in */
    uint64_t held_round;       /* this round */
    uint64_t due;              /* when a parting ends at the latest; before that, when a doubt becomes one; or 0 */
    char how[HOW_BYTES];
    tutti_status failure; /* what it announced, with */
    char *cause;          /* this; or NULL */
};

/* Only the control's thread reads a link's line, steps its dial and frees it. The rest is under the lock. */
struct link {
    struct link *next;
    int peer;
    struct line line;
    uint64_t id; /* among those of the rank that opened it */
    bool is_opener;
    struct tcp_dial *dial; /* the latest, while there is no connection */
    uint64_t redial;       /* when, if that one has failed; or 0 */
    bool dials_known_address;
    int failures;
    int shortage;        /* errno, if the latest dial found no descriptor */
    bool is_established; /* it has had a connection */
    int broken_ticks;    /* since then without one */
    bool is_refused;     /* the peer's port is closed, or another's now */

    /* Frames are numbered from 0 in each direction. */
    struct line unacknowledged; /* those from `released` to `sent` */
    uint64_t released, sent;

    /* Only the thread uses these. */
    uint64_t delivered;          /* as the other end has acknowledged */
    uint64_t received, reported; /* to the other end, on this connection */
    uint64_t next_incoming;      /* the number of this connection's next frame, which may be a repeat */
    bool was_heard;
    bool met_stranger; /* another communicator's rank has the peer's port */
    bool is_closed;    /* the other end has said goodbye on it, or has freed it */

    int place, poll_count; /* among the thread's polls */
    bool gets_news;
    bool urgent; /* its backlog must not wait for the tick */
    bool polled_for_room;
    bool retiring, retired; /* we will write no more; nor will the other end */
    atomic_int idle_ticks;  /* since its last letter */
};

struct notice {
    uint64_t key;
    uint64_t body[BOOTSTRAP_NOTICE_BYTES / sizeof(uint64_t)];
};

/* A collective round that cannot end. */
struct doom {
    uint64_t round;
    tutti_status status;
    char cause[STATUS_TEXT_BYTES];
};

struct derivation {
    struct derivation *next;
    struct secret members;
    uint64_t calls;
};

struct bootstrap {
    int rank, size;
    pid_t owner; /* in a forked child, the control is a copy with no thread */
    struct secret secret;
    uint64_t session;
    struct bootstrap_events events;
    struct roster *roster;
    struct door *door;
    struct tcp_door *tcp_door; /* NULL on one host, as is all that concerns links */
    int bell;                  /* an eventfd that wakes the thread, or -1 */
    pthread_t thread;
    atomic_bool leaving;
    struct lineage *lineage;           /* or NULL; set once */
    struct bootstrap *next_in_lineage; /* under the lineage's lock */
    bool leaves_for_another;           /* only the thread that leaves uses it */

    /* Only the thread uses these. */
    struct registry registry; /* for the children of which this is rank 0 */
    struct polls polls;
    int tcp_door_polls;
    const char *goodbye; /* once links_close() has begun */
    uint64_t ticks;
    uint64_t starved_since; /* or 0 */
    int ward;               /* the rank whose health this one minds, or -1 */
    int silent_ticks;       /* since the ward was last heard */

    pthread_mutex_t lock; /* never held during an event */
    pthread_cond_t news;
    struct mailbox mail[BOOTSTRAP_TAGS], collective_mail;
    struct link *links;
    uint64_t links_opened;
    int tcp_door_error, starved_ticks; /* errno while nothing can be accepted; and for how long a caller has waited */
    uint64_t last_ran;                 /* when the thread did, by a clock that counts pauses */
    int outage_ticks;                  /* not 0: this rank may have missed news lately */
    int undecided;                     /* peers with a time that is `due` */
    uint64_t round, agreements;        /* the latter counts decisions */
    struct derivation *derivations;
    tutti_status failure; /* ours, once announced; it and the cause never change after that */
    char cause[STATUS_TEXT_BYTES];
    uint64_t keys[KEYS_KEPT], keys_heard; /* of the latest notices */
    struct notice notices[NOTICES_KEPT];  /* for new neighbours */
    struct doom dooms[DOOMS_KEPT];        /* by the round's remainder */
    int deaf_error;                       /* errno, while letters cannot be taken in */

    struct peer peers[];
};

enum frame_kind {
    FRAME_MAIL,      /* number: the tag */
    FRAME_GATHER,    /* value: the round */
    FRAME_AGREE,     /* value: the round */
    FRAME_HELD,      /* value: a round; number: the rank for which the sender waits there */
    FRAME_NEIGHBOUR, /* asks for news over this link */
    FRAME_RETIRE,    /* the last, and no news that the sender is gone */
    FRAME_PING,
    FRAME_PONG,
    /* News. Whoever learns something passes it to all its neighbours. */
    FRAME_GONE,      /* number: the rank; value: 2 * its departure + whether it may continue; body: how */
    FRAME_SUCCESSOR, /* number: a rank that has shrunk to another communicator */
    FRAME_FAILED,    /* number: the rank; value: a status; body: the cause */
    FRAME_HEALTH,    /* number: the rank; value: its health */
    FRAME_NOTICE,    /* value: the key */
    FRAME_BALLOT,    /* number: the rank; value: the version; body: the lost */
    FRAME_DOOM,      /* number: a status; value: the round; body: the cause */
    /* These concern one connection, and are neither numbered nor repeated. */
    FRAME_RESUME,     /* the first; value: the number of the next frame */
    FRAME_ACK,        /* value: how many frames the sender has received */
    FRAME_NO_LINK,    /* the sender has read the link to its end, and freed it */
    FRAME_NO_SESSION, /* the sender is a rank of another communicator */
};

static inline bool link_is_dialling(const struct link *link)
{
    return link->dial && !link->redial && !link->is_refused;
}

static inline bool is_local(const struct bootstrap *bootstrap, int rank)
{
    return bootstrap->roster->entries[rank].host == bootstrap->roster->entries[bootstrap->rank].host;
}

/* ---- control.c ---- */

/* False in a forked child, where the second refuses the call. */
bool bootstrap_is_ours(const struct bootstrap *bootstrap);
tutti_status bootstrap_check_owner(const struct bootstrap *bootstrap);

/* ---- watch.c: the thread. Only watch_owe() with the lock. ---- */

void *watch_run(void *argument);

/* Files a letter, or notes that there was no memory for it (NULL). */
void watch_file(struct bootstrap *bootstrap, struct letter *letter);

/* Takes in all that waits at the door of this host. */
void watch_drain(struct bootstrap *bootstrap);

/* Notes that each peer of this host must get a LETTER_FAILURE or a LETTER_SUCCESSOR. */
void watch_owe(struct bootstrap *bootstrap, enum letter_kind kind);

/* Tries once to bring those to each door that has yet to get them. Any thread. */
void watch_pay_debts(struct bootstrap *bootstrap);

/* ---- mail.c ---- */

/* One try at sending to a rank of this host; it words nothing. Without the lock. */
enum sock_result mail_try(struct bootstrap *bootstrap, int peer, struct letter_head head, const void *body,
                          size_t bytes, int fd);

/* Tries until the letter is sent, the peer is gone (SOCK_CLOSED) or the deadline ends (SOCK_AGAIN). */
enum sock_result mail_post(struct bootstrap *bootstrap, int peer, struct letter_head head, const void *body,
                           size_t bytes, int fd, struct deadline deadline);

/* Words what it returned. Without the lock. */
tutti_status mail_post_failed(struct bootstrap *bootstrap, int peer, enum sock_result result, struct deadline deadline);

/* With the lock: words that a peer which is needed is gone. */
tutti_status mail_peer_gone(struct bootstrap *bootstrap, int peer);

/* With the lock: sleeps until there is news, for a slice of the deadline at most. Fails once the deadline has ended,
 * and warns once of a long wait, naming the `ranks` (any rank, for an empty list). */
tutti_status mail_wait(struct bootstrap *bootstrap, const struct rank_list *ranks, struct deadline deadline,
                       bool *warned);

/* ---- links.c ---- */

/* With the lock. NULL if there is no memory. */
struct link *link_add(struct bootstrap *bootstrap, int peer, uint64_t id, bool is_opener);

/* With the lock. The link to that rank, which may have only begun to connect; NULL if there is no memory. */
struct link *link_to(struct bootstrap *bootstrap, int peer);

/* With the lock. An urgent frame is sent by links_flush(), and any other at the next tick. */
void link_put(struct bootstrap *bootstrap, struct link *link, struct frame frame, const void *body, bool urgent);
void links_flush(struct bootstrap *bootstrap);

/* With the lock. Letters to that rank wait until the link has ended, and then take a new one. */
void link_retire(struct bootstrap *bootstrap, struct link *link);

/* With the lock: whether letters may yet come from that rank. */
bool links_are_open(const struct bootstrap *bootstrap, int peer);

/* Waits until this rank can reach its neighbours. */
tutti_status links_await(struct bootstrap *bootstrap, struct deadline deadline);

/* On the thread, around its wait. */
void links_polls(struct bootstrap *bootstrap);
void links_serve(struct bootstrap *bootstrap, bool is_tick);

/* Once the thread has ended: says goodbye on every link, waits briefly for that to arrive, and frees them. */
void links_close(struct bootstrap *bootstrap, const char *how);

/* ---- reconnect.c, with the lock ---- */

/* Queues a frame, which arrives once and in order however often the connection breaks. False if there is no memory. */
bool link_send(struct link *link, struct frame frame, const void *body);

/* errno, if links have lacked descriptors for some time; or 0. */
int links_shortage(const struct bootstrap *bootstrap);

/* The rest is for the thread. This one needs no lock, and is as line_next(). */
const struct frame *link_receive(struct link *link, size_t most);

/* Frees the frames that were delivered, and with `at_once` tells the other end what has been received. */
void link_acknowledge(struct link *link, bool at_once);

/* The first closes a connection that has ended, and the second takes a step towards a new one. */
void link_detach(struct bootstrap *bootstrap, struct link *link);
void link_dial(struct bootstrap *bootstrap, struct link *link);

/* Takes over the caller's connection. */
void links_accept(struct bootstrap *bootstrap, const struct tcp_caller *caller);

/* ---- lineage.c, without the lock ---- */

/* Before the goodbye, and once the links are closed. The second may take the TCP door. */
void lineage_leave(struct bootstrap *bootstrap);
void lineage_release(struct bootstrap *bootstrap);

/* ---- news.c ---- */

/* With the lock: for every neighbour. */
void news_publish(struct bootstrap *bootstrap, struct frame frame, const void *body, bool urgent);

/* With the lock. A doubt becomes a parting unless a goodbye comes first. */
void news_doubt(struct bootstrap *bootstrap, int rank);
void news_death(struct bootstrap *bootstrap, int rank);
void news_parting(struct bootstrap *bootstrap, int rank, const char *how, enum bootstrap_departure departure,
                  bool may_continue);
void news_successor(struct bootstrap *bootstrap, int rank);
void news_doom(struct bootstrap *bootstrap, uint64_t round, tutti_status status, const char *cause);

/* The frame that tells how a rank went. */
struct frame news_gone_frame(int rank, const char *how, enum bootstrap_departure departure, bool may_continue);

/* With the lock, on the thread: notes that it runs, and so finds pauses. */
void news_note_running(struct bootstrap *bootstrap);

/* With the lock: makes this a neighbour's link, and tells it all that we know. */
void news_subscribe(struct bootstrap *bootstrap, struct link *link);

/* With the lock: links this rank to its neighbours, in place of those that are gone or silent too. */
void news_find_neighbours(struct bootstrap *bootstrap);

/* On the thread, without the lock: these bring events. */
void news_failure(struct bootstrap *bootstrap, int rank, tutti_status status, const char *cause);
void news_notice(struct bootstrap *bootstrap, uint64_t key, const void *body);
void news_hear(struct bootstrap *bootstrap, struct link *link, const struct frame *frame);
void news_settle(struct bootstrap *bootstrap);
void news_tick(struct bootstrap *bootstrap);

/* With the lock. */
void news_pass_notice(struct bootstrap *bootstrap, uint64_t key, const void *body);
bool news_has_heard(const struct bootstrap *bootstrap, uint64_t key);

/* ---- ballot.c, with the lock ---- */

void ballot_note(struct bootstrap *bootstrap, int rank, uint64_t version, const void *body, size_t bytes);

/* Whether this rank has listed a peer that is not gone; and whether it has, or some peer does not answer. */
bool ballot_has_accused(const struct bootstrap *bootstrap);
bool ballot_has_silent_peers(const struct bootstrap *bootstrap);

/* For a new neighbour. */
void ballot_repeat(struct bootstrap *bootstrap, int rank, struct link *link);

/* ---- relay.c ---- */

/* bootstrap_all_gather() across hosts, and with FRAME_AGREE bootstrap_agree(). */
tutti_status relay_gather(struct bootstrap *bootstrap, enum frame_kind kind, const void *mine, size_t bytes, void *all,
                          struct deadline deadline);

/* Takes part in a round with a failure. */
void relay_fail(struct bootstrap *bootstrap, const char *cause);

/* ---- collective.c ---- */

/* Words that a letter of a round is not what this rank sent in it. */
tutti_status collective_mismatch(const struct bootstrap *bootstrap, int sender, bool agrees, size_t bytes,
                                 bool we_agree, size_t our_bytes);

#endif
