#include "sock/local.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

union one_descriptor {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
};

struct local_address local_address(struct secret secret, int number)
{
    struct secret own = secret_derive(secret, &number, sizeof number);
    return (struct local_address){secret_derive_text(own, "name"), secret_derive_text(own, "proof")};
}

static socklen_t unix_name(const struct local_address *address, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "tutti-%016" PRIx64 "%016" PRIx64,
                          address->name.words[0], address->name.words[1]);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static enum sock_result result_of_errno(void)
{
    switch (errno) {
    case EAGAIN:
    case EINTR:
    case EADDRINUSE:
    case ETOOMANYREFS: /* the user's descriptors in flight, which fall as the receivers read */
        return SOCK_AGAIN;
    case ECONNREFUSED:
    case ECONNRESET:
    case ENOTCONN:
    case EPIPE:
        return SOCK_CLOSED;
    default:
        return SOCK_ERROR;
    }
}

/* Hands the socket over after SOCK_OK, and otherwise closes it. */
static enum sock_result settle(enum sock_result result, int fd, int *out)
{
    if (result == SOCK_OK)
        *out = fd;
    else
        local_close(fd);
    return result;
}

static enum sock_result check_user(int connection)
{
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0)
        return SOCK_ERROR;
    return peer.uid == geteuid() ? SOCK_OK : SOCK_STRANGER;
}

int local_peer_process(int connection)
{
    struct ucred peer = {0};
    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.pid;
}

enum sock_result local_listen(const struct local_address *address, int *listener)
{
    struct sockaddr_un name;
    socklen_t length = unix_name(address, &name);
    *listener = sock_open(AF_UNIX, SOCK_SEQPACKET);
    if (*listener >= 0 && bind(*listener, (struct sockaddr *)&name, length) == 0 && listen(*listener, 4096) == 0)
        return SOCK_OK;
    sock_close(*listener);
    return result_of_errno();
}

enum sock_result local_accept(int listener, int *connection)
{
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0 && errno == EMFILE && !sock_has_caller(listener))
        return SOCK_AGAIN;
    return settle(fd >= 0 ? check_user(fd) : result_of_errno(), fd, connection);
}

enum sock_result local_connect(const struct local_address *address, int *connection)
{
    struct sockaddr_un name;
    socklen_t length = unix_name(address, &name);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool done = fd >= 0 && connect(fd, (struct sockaddr *)&name, length) == 0;
    return settle(done ? check_user(fd) : result_of_errno(), fd, connection);
}

enum sock_result local_send(int connection, const struct local_address *address, const struct local_parts *parts)
{
    struct local_envelope envelope = {address->proof, WIRE_VERSION, parts->sender};
    struct iovec pieces[] = {{&envelope, sizeof envelope},
                             {(void *)&parts->session, sizeof parts->session},
                             {(void *)&parts->head, sizeof parts->head},
                             {(void *)parts->body, parts->head.bytes}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 4};
    union one_descriptor extra = {.room = {0}};
    if (parts->fd >= 0) {
        extra.header.cmsg_len = CMSG_LEN(sizeof(int));
        extra.header.cmsg_level = SOL_SOCKET;
        extra.header.cmsg_type = SCM_RIGHTS;
        memcpy(extra.room + CMSG_LEN(0), &parts->fd, sizeof(int));
        message.msg_control = &extra;
        message.msg_controllen = sizeof extra;
    }
    return sendmsg(connection, &message, MSG_NOSIGNAL) >= 0 ? SOCK_OK : result_of_errno();
}

static bool is_valid(const struct local_message *message, size_t bytes, bool is_cut, struct secret proof)
{
    const size_t before_body = offsetof(struct local_message, body);
    if (bytes < sizeof message->envelope || !secret_equals(message->envelope.proof, proof))
        return false;
    return message->envelope.version != WIRE_VERSION ||
           (!is_cut && bytes >= before_body && message->head.bytes == bytes - before_body);
}

enum sock_result local_receive(int connection, const struct local_address *address, struct local_message *message)
{
    struct iovec all = {message, offsetof(struct local_message, body) + sizeof message->body};
    union one_descriptor extra = {.room = {0}};
    /* Without the padding, where the kernel would put a second descriptor. */
    struct msghdr header = {
        .msg_iov = &all, .msg_iovlen = 1, .msg_control = &extra, .msg_controllen = CMSG_LEN(sizeof(int))};
    ssize_t bytes = recvmsg(connection, &header, MSG_CMSG_CLOEXEC);
    /* The end may be reported once ahead of what was sent: if the sender closed with something unread, or if it sent
     * and closed between Linux's look at the queue and its look at the connection. */
    if (bytes == 0 || (bytes < 0 && errno == ECONNRESET)) {
        header.msg_controllen = CMSG_LEN(sizeof(int));
        bytes = recvmsg(connection, &header, MSG_CMSG_CLOEXEC);
    }
    if (bytes < 0)
        return result_of_errno();
    int fd = -1;
    if (header.msg_controllen >= CMSG_LEN(sizeof(int)) && extra.header.cmsg_type == SCM_RIGHTS)
        memcpy(&fd, extra.room + CMSG_LEN(0), sizeof fd);
    if (!is_valid(message, (size_t)bytes, header.msg_flags & MSG_TRUNC, address->proof)) {
        if (fd >= 0)
            close(fd);
        return bytes ? SOCK_STRANGER : SOCK_CLOSED;
    }
    message->fd = fd;
    message->fd_lost = fd < 0 && header.msg_flags & MSG_CTRUNC;
    return SOCK_OK;
}

enum sock_result local_post(const struct local_address *address, const struct local_parts *parts)
{
    int connection = -1;
    enum sock_result result = local_connect(address, &connection);
    if (result != SOCK_OK)
        return result;
    result = local_send(connection, address, parts);
    local_close(connection);
    /* The listener is there, and has only stopped waiting for this connection. */
    return result == SOCK_CLOSED ? SOCK_AGAIN : result;
}

void local_close(int connection)
{
    int error = errno;
    if (connection >= 0) {
        shutdown(connection, SHUT_RDWR);
        close(connection);
    }
    errno = error;
}
