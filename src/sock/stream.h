/* Plain byte streams to a launcher's servers. These calls wait, until the deadline at most. On failure errno is set:
 * ETIMEDOUT at the deadline, and ECONNRESET if the other end hung up. */
#ifndef TUTTI_SOCK_STREAM_H
#define TUTTI_SOCK_STREAM_H

#include <stddef.h>

#include "base/clock.h"
#include "sock/endpoint.h"

/* Tries the addresses in order. Returns a connection for sock_close(), or -1. */
int stream_connect(const struct endpoint *endpoint, struct deadline deadline);

/* All the bytes, or false. The socket may be a blocking one, and stays as it is. */
bool stream_send(int connection, const void *data, size_t bytes, struct deadline deadline);
bool stream_receive(int connection, void *data, size_t bytes, struct deadline deadline);

#endif
