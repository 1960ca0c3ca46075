/* What a rank knows of the others: who has failed, who has departed, and who does not answer. It owns the table that
 * session->ranks shows.
 *
 * Across hosts, whoever learns something tells all its neighbours, so it takes a logarithmic number of hops and needs
 * no particular rank. Its neighbours are the ranks 1, 2, 4, ... places after it, or the next that still answers.
 *
 * A closed port makes a rank depart, so that calls fail fast. But only its goodbye, a watch or a rank of its own host
 * proves that, and each of those also tells whether it may have carried on elsewhere. */
#ifndef TUTTI_BOOTSTRAP_MEMBERSHIP_H
#define TUTTI_BOOTSTRAP_MEMBERSHIP_H

#include "bootstrap/links.h"
#include "bootstrap/local_peers.h"
#include "bootstrap/watches.h"

struct membership;

/* NULL if there is no memory. */
struct membership *membership_create(struct session *session, struct local_peers *local, struct tcp_links *links,
                                     struct watches *watches);
void membership_destroy(struct membership *membership);

/* ---- About this rank. These drop the lock for a while. ---- */

/* As bootstrap_announce_failure(). */
void membership_announce_failure(struct membership *membership, tutti_status status, const char *cause);

/* It has shrunk to another communicator, or may do so without a rank that is alive. */
void membership_announce_shrink(struct membership *membership);

/* The message with which a rank leaves. */
struct sock_message membership_goodbye(int rank, const char *how, bool may_continue);

/* ---- On the progress thread ---- */

/* Takes note of a MESSAGE_GONE, _SHRUNK, _FAILED or _HEALTH. It may drop the lock for an event. */
void membership_receive(struct membership *membership, const struct sock_message *message);

/* Tells a new neighbour all that is known. */
void membership_replay(const struct membership *membership, struct tcp_link *link);

/* As links_handler.refused, and as an exit_handler. */
void membership_note_refusal(struct membership *membership, int rank);
void membership_note_exit(struct membership *membership, int rank, bool may_continue);

/* Some message has come over a link. */
void membership_note_heard(struct membership *membership, int sender);

/* The first is for before the thread starts, and the second for after each turn: it finds deaths and silence, and drops
 * the lock for the `gone` events. */
void membership_start(struct membership *membership);
void membership_serve(struct membership *membership, bool is_tick);

#endif
