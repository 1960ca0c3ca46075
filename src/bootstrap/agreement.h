/* The survivors' agreement on who is lost. It needs no particular rank, and bears further deaths while it runs.
 *
 * Each rank tells all others its vote: the set that it holds lost. That only grows, by what the rank finds and by the
 * votes of those outside the set. A rank decides when all outside its set have cast that very set, or when one of
 * them has decided; it then casts no more. So of two ranks that decide differently, one has voted the other out: a
 * larger set would need a vote from the rank that has stopped casting.
 *
 * To keep both from carrying on, a rank casts no vote without a quorum. The ranks that it keeps must outnumber its
 * rivals: the listed ranks that may be, or may have been, in another set of survivors. Only a rank that is proved gone,
 * and to have joined no other set, is none. Of two disjoint sets, each counts all of the other as rivals, so at most
 * one has a quorum. Ranks that a decision has voted out can never have one, and count no more.
 *
 * Newcomers could outnumber the members that grew a communicator, while those carry on in the parent. So a quorum there
 * must also be one among the members alone, unless none of them is a rival. */
#ifndef TUTTI_BOOTSTRAP_AGREEMENT_H
#define TUTTI_BOOTSTRAP_AGREEMENT_H

#include "bootstrap/membership.h"
#include "bootstrap/messages.h"

struct agreement;

/* NULL if there is no memory. */
struct agreement *agreement_create(struct session *session, struct local_peers *local, struct tcp_links *links,
                                   struct message_store *messages, struct membership *membership);
void agreement_destroy(struct agreement *agreement);

/* As bootstrap_note_growth(). */
void agreement_note_growth(struct agreement *agreement, int members);

/* As bootstrap_agree_lost(), and without `waits` as bootstrap_list_lost(). */
tutti_status agreement_run(struct agreement *agreement, bool waits, bool silent_too, int *lost, int *count,
                           struct deadline deadline);

/* Takes note of a MESSAGE_VOTE; and tells a new neighbour all that are known. */
void agreement_receive(struct agreement *agreement, const struct sock_message *message);
void agreement_replay(const struct agreement *agreement, struct tcp_link *link);

/* Whether this rank has listed a peer with no proof of its departure. */
bool agreement_has_accused(const struct agreement *agreement);

#endif
