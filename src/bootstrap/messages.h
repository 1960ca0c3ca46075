/* Tagged messages between two ranks, by whichever way leads there; and how every wait of a bootstrap ends and is
 * reported. It owns the messages that nobody has read yet. */
#ifndef TUTTI_BOOTSTRAP_MESSAGES_H
#define TUTTI_BOOTSTRAP_MESSAGES_H

#include "bootstrap/links.h"
#include "bootstrap/local_peers.h"
#include "bootstrap/queue.h"

struct tagged_messages;

/* NULL if there is no memory. */
struct tagged_messages *messages_create(struct session *session, struct local_peers *local, struct tcp_links *links);
void messages_destroy(struct tagged_messages *messages);

/* As bootstrap_send() and bootstrap_receive(), with arguments that have been checked. */
tutti_status messages_send(struct tagged_messages *messages, int peer, int tag, const void *data, size_t bytes, int fd,
                           struct deadline deadline);
tutti_status messages_receive(struct tagged_messages *messages, int *peer, int tag, void *data, size_t bytes, int *fd,
                              struct deadline deadline);

/* Takes over a MESSAGE_TAGGED. It drops the lock for the event. */
void messages_deliver(struct tagged_messages *messages, struct stored_message *message);

/* Sleeps until something changes, for a slice of the deadline at most. Fails once the deadline has ended, and warns
 * once of a long wait, naming the `ranks` (any rank, for an empty list). */
tutti_status messages_wait(struct tagged_messages *messages, const struct rank_list *ranks, struct deadline deadline,
                           bool *warned);

/* These report that a send has failed, and that a peer which is needed is gone. The first may sleep. */
tutti_status messages_report_unsent(struct session *session, int peer, enum sock_result result,
                                    struct deadline deadline);
tutti_status messages_report_gone(const struct session *session, int peer);

#endif
