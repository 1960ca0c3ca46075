/* The sockets themselves, and the proofs. */
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/thread.h"
#include "sock/opening.h"

/* By descriptor. A child's copy of a connection would hide its parent's death from the other end. */
static bool *ours;
static size_t room;

static void close_in_child(void)
{
    for (size_t fd = 0; fd < room; fd++) {
        if (ours[fd])
            close((int)fd);
        ours[fd] = false;
    }
}

static struct global_lock lock = GLOBAL_LOCK_INIT(close_in_child);

/* With the lock held, which it drops. */
static int adopt(int fd)
{
    int error = errno;
    if (fd >= 0 && (size_t)fd >= room) {
        size_t wider = 2 * (size_t)fd + 256;
        bool *grown = realloc(ours, wider);
        if (grown) {
            memset(grown + room, 0, wider - room);
            ours = grown;
            room = wider;
        } else {
            close(fd);
            fd = -1;
            error = ENOMEM;
        }
    }
    if (fd >= 0) {
        ours[fd] = true;
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    }
    global_lock_drop(&lock);
    errno = error;
    return fd;
}

int tcp_socket(int family)
{
    global_lock_take(&lock);
    return adopt(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

int tcp_accept(int listener)
{
    global_lock_take(&lock);
    return adopt(accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

int tcp_epoll(void)
{
    global_lock_take(&lock);
    return adopt(epoll_create1(EPOLL_CLOEXEC));
}

void tcp_close(int connection)
{
    if (connection < 0)
        return;
    int error = errno;
    global_lock_take(&lock);
    if ((size_t)connection < room && ours[connection]) {
        ours[connection] = false;
        close(connection);
    }
    global_lock_drop(&lock);
    errno = error;
}

struct secret tcp_key(struct secret door, uint64_t ticket)
{
    return secret_derive(secret_derive_text(door, "ticket"), &ticket, sizeof ticket);
}

struct secret opening_proof(const struct opening *opening, struct secret key, const char *role)
{
    return secret_derive(secret_derive_text(key, role), opening, offsetof(struct opening, answer.proof));
}

enum sock_result opening_read(int connection, void *data, size_t bytes, size_t *got)
{
    ssize_t count = recv(connection, (char *)data + *got, bytes - *got, 0);
    if (count <= 0)
        return count < 0 && (errno == EAGAIN || errno == EINTR) ? SOCK_AGAIN : SOCK_CLOSED;
    *got = (*got + (size_t)count) % bytes;
    return *got ? SOCK_AGAIN : SOCK_OK;
}

bool opening_write(int connection, const void *data, size_t bytes)
{
    return send(connection, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}
