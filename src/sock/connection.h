/* Messages over a TCP socket, buffered both ways, so that no call blocks. The owner guards a connection; its two
 * directions may have different guards. A zeroed one with fd -1 can be written to before it has a socket. */
#ifndef TUTTI_SOCK_CONNECTION_H
#define TUTTI_SOCK_CONNECTION_H

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "sock/sock.h"

struct byte_queue {
    unsigned char *data;
    size_t start, end, room;
};

struct connection {
    int fd;
    struct byte_queue in, out;
    bool ended; /* no more messages will come */
    int error;  /* why: errno, or 0 if the other end hung up */
};

/* False, with nothing written, if there is no memory. */
bool connection_put(struct connection *connection, struct sock_message message, const void *body);

/* For a connection that is never connected, and so serves as a queue: the first copies all its messages to another, and
 * the second drops its oldest. */
bool connection_put_backlog(struct connection *connection, const struct connection *queue);
void connection_drop_first(struct connection *queue);

/* Sends what the kernel has room for. If the connection is broken, it drops the rest; reading then finds the end. */
void connection_flush(struct connection *connection);

static inline size_t connection_backlog(const struct connection *connection)
{
    return connection->out.end - connection->out.start;
}

/* The next whole message, which lasts until the next call; or NULL. One with more than `most` bytes ends the
 * connection. */
const struct sock_message *connection_next(struct connection *connection, size_t most);

struct pollfd connection_poll(const struct connection *connection);

/* Tells the other end that no more will come. A connection that is closed with something unread loses what it had yet
 * to send, so read on until the end. */
void connection_finish(struct connection *connection);

void connection_close(struct connection *connection);

#endif
