#include "sock/stream.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/arithmetic.h"
#include "sock/sock.h"

/* An address that drops packets gets this long, if there is another to try. */
#define CONNECT_WITHIN (5 * SECOND)

static bool await(int connection, short events, struct deadline deadline)
{
    struct pollfd wait = {.fd = connection, .events = events};
    while (poll(&wait, 1, (int)(deadline_slice(deadline) / MILLISECOND) + 1) <= 0) {
        errno = ETIMEDOUT;
        if (deadline_passed(deadline))
            return false;
    }
    return true;
}

static bool has_connected(int connection, struct deadline deadline)
{
    int error = 0;
    if (errno != EINPROGRESS || !await(connection, POLLOUT, deadline) ||
        getsockopt(connection, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) != 0)
        return false;
    errno = error;
    return !error;
}

int stream_connect(const struct endpoint *endpoint, struct deadline deadline)
{
    union address address;
    socklen_t length = 0;
    errno = EDESTADDRREQ;
    for (int i = 0; (length = endpoint_address(endpoint, i, &address)); i++) {
        int connection = sock_open(address.any.sa_family, SOCK_STREAM);
        struct deadline limit = deadline;
        if (i + 1 < endpoint->count)
            limit.end = least(deadline.end, clock_now() + CONNECT_WITHIN);
        if (connection >= 0 && (connect(connection, &address.any, length) == 0 || has_connected(connection, limit)))
            return connection;
        sock_close(connection);
    }
    return -1;
}

static bool transfer(int connection, short events, char *data, size_t bytes, struct deadline deadline)
{
    while (bytes) {
        ssize_t count = events == POLLIN ? recv(connection, data, bytes, MSG_DONTWAIT)
                                         : send(connection, data, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count == 0)
            errno = ECONNRESET;
        if (count > 0) {
            data += count;
            bytes -= (size_t)count;
        } else if ((errno != EAGAIN && errno != EINTR) || !await(connection, events, deadline)) {
            return false;
        }
    }
    return true;
}

bool stream_send(int connection, const void *data, size_t bytes, struct deadline deadline)
{
    return transfer(connection, POLLOUT, (char *)data, bytes, deadline);
}

bool stream_receive(int connection, void *data, size_t bytes, struct deadline deadline)
{
    return transfer(connection, POLLIN, data, bytes, deadline);
}
