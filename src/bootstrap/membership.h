/* What a rank knows of the others: who has failed, who has departed, and who does not answer. It owns the table that
 * session->ranks shows.
 *
 * Across hosts, whoever learns something tells all its neighbours, so it takes a logarithmic number of hops and needs
 * no particular rank. Its neighbours are the ranks 1, 2, 4, ... places after it, or the next that still answers.
 *
 * A rank that is paused or cut off has an outage, in which the others may carry on without it, finish and exit. So a
 * death that it finds during an outage, or just after one, is passed on as that of a rank that may have continued. */
#ifndef TUTTI_BOOTSTRAP_MEMBERSHIP_H
#define TUTTI_BOOTSTRAP_MEMBERSHIP_H

#include "bootstrap/links.h"
#include "bootstrap/local_peers.h"

struct membership;

/* NULL if there is no memory. */
struct membership *membership_create(struct session *session, struct local_peers *local, struct tcp_links *links);
void membership_destroy(struct membership *membership);

/* ---- About this rank. These drop the lock for a while. ---- */

/* As bootstrap_announce_failure(). */
void membership_announce_failure(struct membership *membership, tutti_status status, const char *cause);

/* It has shrunk to another communicator. */
void membership_announce_shrink(struct membership *membership);

/* The message with which a rank leaves. */
struct sock_message membership_goodbye(int rank, const char *how, bool may_continue);

/* ---- On the progress thread ---- */

/* Takes note of a MESSAGE_GONE, _SHRUNK, _FAILED or _HEALTH. It may drop the lock for an event. */
void membership_receive(struct membership *membership, const struct sock_message *message);

/* Tells a new neighbour all that is known. */
void membership_replay(const struct membership *membership, struct tcp_link *link);

/* As links_handler.refused. */
void membership_note_refusal(struct membership *membership, int rank, bool has_died);

/* Some message has come over a link. */
void membership_note_heard(struct membership *membership, int sender);

/* The first is for before the thread starts, and the second for after each turn: it finds deaths and silence, and drops
 * the lock for the `gone` events. `voted_out` is by rank: those ranks' silence is no sign of an outage. */
void membership_start(struct membership *membership);
void membership_serve(struct membership *membership, bool is_tick, const bool *voted_out);

#endif
