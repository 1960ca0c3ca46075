/* Proof that a rank of another host has exited. A reset or a refusal is none, since a firewall can send either. An
 * orderly close is, but a kernel sends one only for a socket with nothing unread, which a link cannot promise. So each
 * rank keeps up to three idle connections to other hosts, its watches, on which each end says only whether it may
 * carry on elsewhere, and that it is about to close. TCP brings those words before the close or brings no close, so
 * the proof needs no clock. The set owns the connections. */
#ifndef TUTTI_BOOTSTRAP_WATCHES_H
#define TUTTI_BOOTSTRAP_WATCHES_H

#include "bootstrap/session.h"
#include "sock/poll_set.h"

struct watches;

/* The ticket of their connections. That of a child's rendezvous is odd. */
enum { TICKET_WATCH = 2 };

/* Called with the lock, perhaps more than once for a rank. */
typedef void exit_handler(void *user, int peer, bool may_continue);

/* NULL if there is no memory. */
struct watches *watches_create(struct session *session, exit_handler *handler, void *user);
void watches_destroy(struct watches *watches);

/* Takes over the caller's connection. */
void watches_admit(struct watches *watches, const struct accepted *caller);

/* Whether each of this rank's own watches has been answered, or has failed once. */
bool watches_are_set(const struct watches *watches);

/* From its return on, whoever gets proof of this rank's exit also learns that it may have carried on elsewhere. */
void watches_announce_may_continue(struct watches *watches);

/* ---- On the progress thread, around its wait, without the lock, and only across hosts ---- */

void watches_polls(struct watches *watches, struct poll_set *polls);
void watches_serve(struct watches *watches, const struct poll_set *polls, bool is_tick);

#endif
