/* The connections to other ranks in a communicator that spans hosts; on one host the set stays empty. A link brings
 * messages once and in order, however often its TCP connection breaks. It lasts until both ends have retired it, or its
 * peer is gone. A rank has one to each of its neighbours, which carries gossip, and for a while one to each rank that
 * it has written to. The set owns the links. */
#ifndef TUTTI_BOOTSTRAP_LINKS_H
#define TUTTI_BOOTSTRAP_LINKS_H

#include "bootstrap/session.h"
#include "sock/poll_set.h"

struct tcp_links;
struct tcp_link;

/* The ticket of a link's connections. */
enum { TICKET_LINK = 0 };

/* Called with the lock. */
struct links_handler {
    void *user;
    /* For each message, until the goodbye. It may drop the lock for a while. */
    void (*received)(void *user, int sender, const struct sock_message *message);
    /* The peer's port is closed, another's now, or behind a firewall that rejects callers. */
    void (*refused)(void *user, int peer);
    /* A caller with another ticket. It takes over the connection. */
    void (*admit)(void *user, const struct accepted *caller);
    /* A new neighbour, to be told with link_put() all that is known. */
    void (*subscribed)(void *user, struct tcp_link *link);
};

/* NULL if there is no memory. */
struct tcp_links *links_create(struct session *session, struct links_handler handler);

/* Across hosts, before any link is opened. False, with errno set. */
bool links_start(struct tcp_links *links);
void links_destroy(struct tcp_links *links);

/* ---- Sending. What is urgent leaves at links_flush(), and the rest at the next tick. ---- */

void links_flush(struct tcp_links *links);

/* Sends at once; but SOCK_AGAIN while the link has no connection or no room. SOCK_ERROR: there is no memory. */
enum sock_result links_try_send(struct tcp_links *links, int peer, bool may_open, struct sock_message head,
                                const void *body);

/* Sends at once, or queues without limit. False if there is no memory. */
bool links_send(struct tcp_links *links, int peer, struct sock_message head, const void *body);

/* Urgent, with no body, and only if there is a link to that rank. */
void links_signal(struct tcp_links *links, int peer, struct sock_message head);

/* Urgent. */
void link_put(struct tcp_link *link, struct sock_message head, const void *body);

/* To every neighbour. */
void links_gossip(struct tcp_links *links, struct sock_message head, const void *body, bool urgent);

/* Makes that rank a neighbour, and this rank one of its. */
void links_subscribe(struct tcp_links *links, int peer);

/* This rank's MESSAGE_FAILED, or its MESSAGE_GONE as a goodbye; each once at most. It is sent at once over every link,
 * and first over each later one, so the body must last. After the goodbye, serve the links until they are done. */
void links_announce(struct tcp_links *links, struct sock_message head, const void *body);
bool links_are_done(const struct tcp_links *links);

/* ---- Their state ---- */

/* Whether messages may yet come from that rank. */
bool links_are_open(const struct tcp_links *links, int peer);

/* Whether there is a link to that rank; and, only if so, whether the kernel of its host answers there. */
bool links_exist(const struct tcp_links *links, int peer);
bool links_host_answers(const struct tcp_links *links, int peer);

/* errno, if links have lacked descriptors for some time; or 0. */
int links_shortage(const struct tcp_links *links);

/* Lists the peers that have never been connected. Fails if one cannot be reached, or has not been by the deadline. */
tutti_status links_check_connected(const struct tcp_links *links, struct deadline deadline, struct rank_list *awaited);

/* ---- On the progress thread, around its wait, without the lock, and only across hosts ---- */

void links_polls(struct tcp_links *links, struct poll_set *polls);
void links_serve(struct tcp_links *links, const struct poll_set *polls, bool is_tick);

#endif
