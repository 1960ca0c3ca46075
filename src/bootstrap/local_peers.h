/* Messages to the ranks of this host. Each travels over a connection of its own to the peer's local listener, so
 * an idle rank holds one socket. */
#ifndef TUTTI_BOOTSTRAP_LOCAL_PEERS_H
#define TUTTI_BOOTSTRAP_LOCAL_PEERS_H

#include "bootstrap/session.h"
#include "sock/poll_set.h"

struct local_peers;

/* Called on the progress thread, without the lock. It takes over the message's descriptor. */
typedef void local_handler(void *user, const struct local_message *message);

/* For free(); NULL if there is no memory. */
struct local_peers *local_peers_create(struct session *session, local_handler *handler, void *user);

/* Tries until the message is sent, the peer is gone (SOCK_CLOSED) or the deadline ends (SOCK_AGAIN), and reports
 * nothing. `fd` may be -1. It drops the lock for a while, as do the next two. */
enum sock_result local_peers_send(struct local_peers *local, int peer, struct sock_message head, const void *body,
                                  int fd, struct deadline deadline);

/* Sends to all of them without waiting; local_peers_retry() tries once more for those that had no room. This is for
 * MESSAGE_FAILED and MESSAGE_SHRUNK, and only the first of each counts. The body must last. */
void local_peers_announce(struct local_peers *local, struct sock_message head, const void *body);
void local_peers_retry(struct local_peers *local);

/* errno, if messages could not be received for some time; or 0. */
int local_peers_shortage(const struct local_peers *local);

/* ---- On the progress thread ---- */

/* Around its wait, without the lock. The first returns how much of `sleep` is allowed. */
uint64_t local_peers_polls(struct local_peers *local, struct poll_set *polls, uint64_t sleep);
void local_peers_serve(struct local_peers *local, const struct poll_set *polls, uint64_t until);

/* Receives all that has arrived. It drops the lock for a while, as does the next. */
void local_peers_drain(struct local_peers *local);

/* Whether a rank of this host is seen to have ended, unless that is proved already. Ask once in each tick. */
bool local_peers_has_ended(struct local_peers *local, int peer, uint64_t tick);

#endif
