/* The messages of a bootstrap's callers: tagged ones between two ranks, those of the all-gather, and notices, which any
 * rank brings to all. It owns those that nobody has read yet, and says how every wait for one ends and is reported. */
#ifndef TUTTI_BOOTSTRAP_MESSAGES_H
#define TUTTI_BOOTSTRAP_MESSAGES_H

#include "bootstrap/links.h"
#include "bootstrap/local_peers.h"

struct message_store;

struct stored_message {
    struct stored_message *next;
    int sender;
    bool has_fd;          /* one was sent */
    struct shared_fd *fd; /* NULL unless it could be kept */
    struct sock_message head;
    unsigned char body[];
};

/* NULL if there is no memory. */
struct message_store *messages_create(struct session *session, struct local_peers *local, struct tcp_links *links);
void messages_destroy(struct message_store *messages);

/* As bootstrap_send(), bootstrap_post() and bootstrap_receive(), with arguments that have been checked. */
tutti_status messages_send(struct message_store *messages, int peer, int tag, const void *data, size_t bytes, int fd,
                           struct deadline deadline);
bool messages_post(struct message_store *messages, int peer, int tag, const void *data, size_t bytes,
                   struct deadline deadline);
tutti_status messages_receive(struct message_store *messages, int *peer, int tag, void *data, size_t bytes, int *fd,
                              struct deadline deadline);

/* Stores a MESSAGE_TAGGED, _GATHER or _AGREE, and takes over `fd`, which may be -1. It drops the lock for the event. */
void messages_deliver(struct message_store *messages, int sender, const struct sock_message *head, int fd,
                      bool fd_lost);

/* The oldest of the all-gather's messages up to that round, for free(); or NULL. */
struct stored_message *messages_take_round(struct message_store *messages, uint64_t round);

/* The first is as bootstrap_spread(), and the last tells a new neighbour the latest. The first two drop the lock. */
void messages_spread(struct message_store *messages, uint64_t key, const void *notice);
void messages_receive_notice(struct message_store *messages, const struct sock_message *message);
void messages_replay_notices(const struct message_store *messages, struct tcp_link *link);

/* Sleeps until something changes, for a slice of the deadline at most. Fails once the deadline has ended, and warns
 * once of a long wait, naming the `ranks` (any rank, for an empty list). */
tutti_status messages_wait(struct message_store *messages, const struct rank_list *ranks, struct deadline deadline,
                           bool *warned);

/* These report that a send has failed, and that a peer which is needed is gone. The first may sleep. */
tutti_status messages_report_unsent(struct session *session, int peer, enum sock_result result,
                                    struct deadline deadline);
tutti_status messages_report_gone(const struct session *session, int peer);

#endif
