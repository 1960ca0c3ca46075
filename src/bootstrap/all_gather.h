/* The bootstrap's one collective: Bruck's all-gather. Before the step of span s, a rank holds the bytes of itself and
 * of the s - 1 ranks before it. It sends them to the ranks s, 2s, ... places on, as many as the radix less one, and
 * gets as much from those as many places back.
 *
 * On one host the radix is the number of ranks. So there is one step, in which each rank sees for itself who is late,
 * gone or has failed. Across hosts it is 2, and most ranks see no fault at first hand. There, whoever finds one fails
 * the round for all, and whoever is delayed tells those who will wait for it whom it is waiting for. */
#ifndef TUTTI_BOOTSTRAP_ALL_GATHER_H
#define TUTTI_BOOTSTRAP_ALL_GATHER_H

#include "bootstrap/messages.h"

struct all_gather;

/* For free(); NULL if there is no memory. */
struct all_gather *all_gather_create(struct session *session, struct local_peers *local, struct tcp_links *links,
                                     struct message_store *messages);

/* The next round: MESSAGE_GATHER, or MESSAGE_AGREE with no bytes. */
tutti_status all_gather_run(struct all_gather *gather, enum message_kind kind, const void *mine, size_t bytes,
                            void *all, struct deadline deadline);

/* Takes part in the next round with a failure, and leaves the thread's last error alone. */
void all_gather_fail(struct all_gather *gather, tutti_status status, const char *cause, struct deadline deadline);

/* Takes note of a MESSAGE_DELAYED or _ROUND_FAILED. */
void all_gather_receive(struct all_gather *gather, int sender, const struct sock_message *message);

/* Tells a new neighbour of the latest failed rounds. */
void all_gather_replay(const struct all_gather *gather, struct tcp_link *link);

#endif
