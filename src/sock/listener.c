#include "sock/listener.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/settings.h"

/* The port that the kernel picks for the first address may be taken at another. */
enum { KERNEL_PORT_TRIES = 64 };

/* A caller that is merely slow loses nothing by these limits: it connects again. */
struct listener_limits {
    int most_pending;
    uint64_t prove_within, prove_within_if_full;
};
static const struct listener_limits local_limits = {16, SECOND, 0};
static const struct listener_limits tcp_limits = {LISTENER_MAX_POLLS - 1, 5 * SECOND, 500 * MILLISECOND};

struct pending_connection {
    int fd;
    uint64_t since;
    /* Over TCP. */
    bool answered;
    size_t got;
    struct handshake handshake;
};

struct listener {
    bool is_local;
    struct listener_limits limits;
    int socket_count, sockets[ENDPOINT_MAX_ADDRESSES];
    int epoll; /* stands for the sockets if there are several; or -1 */
    struct local_address address;
    /* Over TCP. */
    struct endpoint endpoint;
    struct secret secret, challenges;
    uint64_t answers;

    int pending_count;
    struct pending_connection pending[]; /* oldest first */
};

static struct listener *create(bool is_local)
{
    const struct listener_limits limits = is_local ? local_limits : tcp_limits;
    struct listener *listener = malloc(sizeof *listener + (size_t)limits.most_pending * sizeof *listener->pending);
    if (listener)
        *listener = (struct listener){is_local, limits, .epoll = -1};
    return listener;
}

static bool is_full(const struct listener *listener)
{
    return listener->pending_count == listener->limits.most_pending;
}

static void add_pending(struct listener *listener, int fd)
{
    listener->pending[listener->pending_count++] = (struct pending_connection){.fd = fd, .since = clock_now()};
}

static bool is_overdue(const struct listener *listener, const struct pending_connection *pending)
{
    return clock_now() - pending->since >=
           (is_full(listener) ? listener->limits.prove_within_if_full : listener->limits.prove_within);
}

/* Hands the connection over, or closes it if `connection` is NULL. */
static void remove_pending(struct listener *listener, int index, int *connection)
{
    struct pending_connection *pending = &listener->pending[index];
    if (connection)
        *connection = pending->fd;
    else
        (listener->is_local ? local_close : sock_close)(pending->fd);
    memmove(pending, pending + 1, (size_t)(--listener->pending_count - index) * sizeof *pending);
}

static void close_sockets(struct listener *listener)
{
    while (listener->pending_count)
        remove_pending(listener, listener->pending_count - 1, NULL);
    while (listener->socket_count)
        sock_close(listener->sockets[--listener->socket_count]);
    sock_close(listener->epoll);
    listener->epoll = -1;
}

int listener_polls(const struct listener *listener, struct pollfd polls[LISTENER_MAX_POLLS])
{
    const int fd = listener->epoll >= 0 ? listener->epoll : listener->sockets[0];
    polls[0] = (struct pollfd){.fd = fd, .events = is_full(listener) ? 0 : POLLIN};
    for (int i = 0; i < listener->pending_count; i++)
        polls[1 + i] = (struct pollfd){.fd = listener->pending[i].fd, .events = POLLIN};
    return 1 + listener->pending_count;
}

void listener_close(struct listener *listener)
{
    if (!listener)
        return;
    /* A child that was spawned without fork() has a copy until its exec. */
    if (listener->is_local)
        listener_shut(listener);
    close_sockets(listener);
    free(listener);
}

/* ---- Local ---- */

enum sock_result listener_open_local(const struct local_address *address, struct listener **listener)
{
    struct listener *made = create(true);
    const enum sock_result result = made ? local_listen(address, &made->sockets[0]) : SOCK_ERROR;
    if (result != SOCK_OK) {
        free(made);
        return result;
    }
    made->socket_count = 1;
    made->address = *address;
    *listener = made;
    return SOCK_OK;
}

static enum sock_result read_pending(struct listener *listener, struct local_message *message, int *connection)
{
    for (int i = 0; i < listener->pending_count;) {
        const struct pending_connection *pending = &listener->pending[i];
        const bool last_chance = is_overdue(listener, pending);
        /* The sender's later sends fail, and what it has sent can still be read. */
        if (last_chance)
            shutdown(pending->fd, SHUT_RD);
        const enum sock_result result = local_receive(pending->fd, &listener->address, message);
        /* The message is still there, and later ones must not pass it. */
        if (result == SOCK_ERROR && !last_chance)
            return SOCK_ERROR;
        if (result == SOCK_AGAIN && !last_chance) {
            i++;
            continue;
        }
        remove_pending(listener, i, result == SOCK_OK ? connection : NULL);
        if (result == SOCK_OK)
            return SOCK_OK;
    }
    return SOCK_AGAIN;
}

/* A sender finishes one message before it connects for the next. So once a connection is accepted, the sender's earlier
 * ones are all readable, and reading the oldest first keeps its messages in order. */
enum sock_result listener_receive(struct listener *listener, struct local_message *message, int *connection)
{
    enum sock_result received;
    while ((received = read_pending(listener, message, connection)) == SOCK_AGAIN) {
        int fd = -1;
        const enum sock_result result = local_accept(listener->sockets[0], &fd);
        if (result == SOCK_OK)
            add_pending(listener, fd);
        else if (result != SOCK_STRANGER)
            return result == SOCK_ERROR ? SOCK_ERROR : SOCK_AGAIN;
    }
    return received;
}

void listener_shut(struct listener *listener)
{
    shutdown(listener->sockets[0], SHUT_RD);
}

/* ---- TCP: ports ---- */

static bool read_port_range(long *first, long *last)
{
    const char *text = setting_text(SETTING_PORT_RANGE);
    if (!text)
        return true;
    char *end = NULL;
    *first = *last = strtol(text, &end, 10);
    if (*end == '-' || *end == ':')
        *last = strtol(end + 1, &end, 10);
    return !*end && *first >= 1 && *first <= *last && *last <= UINT16_MAX;
}

/* Returns the socket, or -1 with errno set. Port 0 is filled in. */
static int bind_address(struct endpoint *endpoint, int index, bool listens)
{
    union address address;
    socklen_t length = endpoint_address(endpoint, index, &address);
    int fd = sock_open(address.any.sa_family, SOCK_STREAM);
    if (fd < 0)
        return -1;
    /* SO_REUSEADDR gets past the port's old connections. One that does not listen holds the port only without it. */
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(fd, &address.any, length) != 0 || getsockname(fd, &address.any, &length) != 0 ||
        (listens ? listen(fd, SOMAXCONN) : setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){0}, sizeof(int))) != 0) {
        sock_close(fd);
        return -1;
    }
    endpoint->port = ntohs(address.any.sa_family == AF_INET6 ? address.v6.sin6_port : address.v4.sin_port);
    return fd;
}

static bool open_epoll(struct listener *listener)
{
    bool done = (listener->epoll = sock_epoll()) >= 0;
    for (int i = 0; done && i < listener->socket_count; i++)
        done = epoll_ctl(listener->epoll, EPOLL_CTL_ADD, listener->sockets[i],
                         &(struct epoll_event){.events = EPOLLIN}) == 0;
    return done;
}

/* Binds a socket for each address, all on one port, in place of those that the listener had. False, with errno set. */
static bool bind_port(struct listener *listener, uint16_t port, bool listens)
{
    close_sockets(listener);
    struct endpoint wanted = listener->endpoint, bound = {0};
    wanted.port = port;
    union address address;
    bool done = true;
    errno = EADDRNOTAVAIL;
    for (int i = 0; done && endpoint_address(&wanted, i, &address); i++) {
        int fd = bind_address(&wanted, i, listens);
        if (fd >= 0) {
            listener->sockets[listener->socket_count++] = fd;
            endpoint_add(&bound, &address);
        }
        done = fd >= 0 || errno == EADDRNOTAVAIL || errno == EAFNOSUPPORT;
    }
    if (!done || !bound.count || (listens && bound.count > 1 && !open_epoll(listener))) {
        close_sockets(listener);
        return false;
    }
    bound.port = wanted.port;
    listener->endpoint = bound;
    return true;
}

static tutti_status start_listening(struct listener *listener, struct endpoint *endpoint)
{
    long first = endpoint->port, last = endpoint->port;
    if (!endpoint->port && !read_port_range(&first, &last))
        return fail(TUTTI_ERROR_USAGE, "TUTTI_PORT_RANGE=%.100s: it must be like 40000-40999, within 1 to 65535",
                    setting_text(SETTING_PORT_RANGE));
    /* Ranks that start together begin at different ports. */
    uint64_t count = (uint64_t)(last - first + 1), start = secret_hash(listener->challenges, "port", 4) % count;
    bool done = false;
    for (uint64_t i = 0; i < (first ? count : KERNEL_PORT_TRIES) && !done && (i == 0 || errno == EADDRINUSE); i++)
        done = bind_port(listener, (uint16_t)((uint64_t)first + (start + i) % count), true);
    if (!done && first && !endpoint->port)
        return fail_system("cannot listen on any port of TUTTI_PORT_RANGE=%ld-%ld", first, last);
    if (!done)
        return first ? fail_system("cannot listen on TCP port %ld", first) : fail_system("cannot listen on a TCP port");
    *endpoint = listener->endpoint;
    return TUTTI_OK;
}

tutti_status listener_open_tcp_at(struct secret secret, struct endpoint *endpoint, struct listener **listener)
{
    struct listener *made = create(false);
    if (!made)
        return fail_system("cannot allocate a TCP listener");
    made->secret = secret;
    made->endpoint = *endpoint;
    tutti_status status = secret_create(&made->challenges);
    if (status == TUTTI_OK)
        status = start_listening(made, endpoint);
    if (status == TUTTI_OK)
        *listener = made;
    else
        listener_close(made);
    return status;
}

tutti_status listener_open_tcp(struct secret secret, struct endpoint *endpoint, struct listener **listener)
{
    tutti_status status = endpoint_of_host(endpoint);
    return status == TUTTI_OK ? listener_open_tcp_at(secret, endpoint, listener) : status;
}

void listener_pause(struct listener *listener)
{
    /* If the port is lost here, listener_resume() says so. */
    (void)bind_port(listener, listener->endpoint.port, false);
}

tutti_status listener_resume(struct listener *listener)
{
    struct endpoint same = listener->endpoint;
    return start_listening(listener, &same);
}

/* ---- TCP: the handshake ---- */

static enum sock_result answer_hello(struct listener *listener, struct pending_connection *pending)
{
    struct handshake *handshake = &pending->handshake;
    enum sock_result result = handshake_read(pending->fd, &handshake->hello, sizeof handshake->hello, &pending->got);
    if (result != SOCK_OK)
        return result;
    if (memcmp(handshake->hello.magic, HANDSHAKE_MAGIC, sizeof handshake->hello.magic) != 0)
        return SOCK_CLOSED;
    listener->answers++;
    handshake->answer.version = WIRE_VERSION;
    handshake->answer.challenge = secret_derive(listener->challenges, &listener->answers, sizeof listener->answers);
    handshake->answer.proof =
        handshake_proof(handshake, handshake_key(listener->secret, handshake->hello.ticket), ROLE_LISTENER);
    pending->answered = true;
    pending->since = clock_now();
    return handshake_write(pending->fd, &handshake->answer, sizeof handshake->answer) ? SOCK_AGAIN : SOCK_CLOSED;
}

static enum sock_result check_proof(const struct listener *listener, struct pending_connection *pending)
{
    struct handshake *handshake = &pending->handshake;
    enum sock_result result = handshake_read(pending->fd, &handshake->proof, sizeof handshake->proof, &pending->got);
    if (result != SOCK_OK)
        return result;
    const struct secret key = handshake_key(listener->secret, handshake->hello.ticket);
    if (!secret_equals(handshake->proof, handshake_proof(handshake, key, ROLE_CALLER)))
        return SOCK_CLOSED;
    if (handshake->hello.version != WIRE_VERSION)
        return SOCK_STRANGER;
    return handshake_write(pending->fd, "", 1) ? SOCK_OK : SOCK_CLOSED;
}

static enum sock_result advance_pending(struct listener *listener, struct accepted *caller)
{
    for (int i = 0; i < listener->pending_count;) {
        struct pending_connection *pending = &listener->pending[i];
        const enum sock_result result =
            pending->answered ? check_proof(listener, pending) : answer_hello(listener, pending);
        if (result == SOCK_AGAIN && !is_overdue(listener, pending)) {
            i++;
            continue;
        }
        const struct handshake_hello *hello = &pending->handshake.hello;
        *caller = (struct accepted){-1, hello->sender, hello->ticket, .version = hello->version};
        memcpy(caller->note, hello->note, sizeof caller->note);
        remove_pending(listener, i, result == SOCK_OK ? &caller->connection : NULL);
        if (result == SOCK_OK || result == SOCK_STRANGER)
            return result;
    }
    return SOCK_AGAIN;
}

enum sock_result listener_accept(struct listener *listener, struct accepted *caller)
{
    int shortage = 0;
    for (int i = 0; i < listener->socket_count && !is_full(listener) && !shortage;) {
        const int fd = sock_accept(listener->sockets[i]), error = errno;
        if (fd >= 0)
            add_pending(listener, fd);
        else if ((error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) &&
                 sock_has_caller(listener->sockets[i]))
            shortage = error;
        else /* accept() also reports the errors of connections that have ended already */
            i++;
    }
    const enum sock_result result = advance_pending(listener, caller);
    errno = shortage;
    return result == SOCK_AGAIN && shortage ? SOCK_ERROR : result;
}
