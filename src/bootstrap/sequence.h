/* Brings messages once and in order over TCP connections that may break. Each end numbers what it sends, and keeps it
 * until it is acknowledged. On a new connection both ends repeat what they have kept, and skip what they have read.
 *
 * The owner makes the connections and guards the sequence; only sequence_receive() may run outside that guard, on the
 * one thread that also attaches, detaches and acknowledges. */
#ifndef TUTTI_BOOTSTRAP_SEQUENCE_H
#define TUTTI_BOOTSTRAP_SEQUENCE_H

#include "sock/connection.h"

struct link_sequence {
    struct connection connection;
    struct connection unacknowledged; /* never connected: the messages from `released` to `sent` */
    uint64_t released, sent;
    uint64_t delivered;          /* as the other end has acknowledged */
    uint64_t received, reported; /* to the other end, on this connection */
    uint64_t next_incoming;      /* the number of this connection's next message, which may be a repeat */
};

#define SEQUENCE_INIT ((struct link_sequence){.connection.fd = -1, .unacknowledged.fd = -1})

/* Takes over the socket, in place of the one that it had. */
void sequence_attach(struct link_sequence *sequence, int fd);
void sequence_detach(struct link_sequence *sequence);
void sequence_free(struct link_sequence *sequence);

/* Queues a message. False if there is no memory. */
bool sequence_send(struct link_sequence *sequence, struct sock_message head, const void *body);

/* As connection_next(). MESSAGE_NO_LINK and MESSAGE_NO_SESSION are passed on, though they have no number. */
const struct sock_message *sequence_receive(struct link_sequence *sequence, size_t most);

/* Frees what was delivered, and with `at_once` acknowledges what was received. True if that queued a message. */
bool sequence_acknowledge(struct link_sequence *sequence, bool at_once);

#endif
