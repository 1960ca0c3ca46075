#include "sock/sock.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/thread.h"

/* By descriptor. */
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

int sock_open(int family, int type)
{
    global_lock_take(&lock);
    return adopt(socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

int sock_accept(int listener)
{
    global_lock_take(&lock);
    return adopt(accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

int sock_epoll(void)
{
    global_lock_take(&lock);
    return adopt(epoll_create1(EPOLL_CLOEXEC));
}

void sock_close(int fd)
{
    if (fd < 0)
        return;
    int error = errno;
    global_lock_take(&lock);
    if ((size_t)fd < room && ours[fd]) {
        ours[fd] = false;
        close(fd);
    }
    global_lock_drop(&lock);
    errno = error;
}

void sock_keep_alive(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){120}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){120}, sizeof(int));
}

void sock_reset_on_close(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
}

bool sock_has_caller(int listener)
{
    int error = errno;
    bool has_caller = poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) != 0;
    errno = error;
    return has_caller;
}
