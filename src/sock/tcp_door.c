#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/settings.h"
#include "sock/opening.h"

enum { MAX_GUESTS = TCP_DOOR_MAX_POLLS - 1 };

/* The port that the kernel picks for the first address may be taken at another. */
enum { KERNEL_PORT_TRIES = 64 };

/* A caller that is merely slow loses nothing by these limits: it connects again. */
#define PROVE_WITHIN (5 * SECOND)
#define PROVE_WITHIN_IF_FULL (500 * MILLISECOND)

struct guest {
    int connection;
    bool answered;
    size_t got;
    uint64_t since;
    struct opening opening;
};

struct tcp_door {
    struct secret secret, challenges;
    uint64_t answers;
    struct endpoint endpoint;
    int listener_count, listeners[ENDPOINT_MAX_ADDRESSES];
    int epoll; /* stands for the listeners if there are several; or -1 */
    int guest_count;
    struct guest guests[MAX_GUESTS];
};

/* ---- Opening ---- */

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
    int fd = tcp_socket(address.any.sa_family);
    if (fd < 0)
        return -1;
    /* SO_REUSEADDR gets past the port's old connections. A socket that does not listen holds the port only without it.
     */
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(fd, &address.any, length) != 0 || getsockname(fd, &address.any, &length) != 0 ||
        (listens ? listen(fd, SOMAXCONN) : setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){0}, sizeof(int))) != 0) {
        tcp_close(fd);
        return -1;
    }
    endpoint->port = ntohs(address.any.sa_family == AF_INET6 ? address.v6.sin6_port : address.v4.sin_port);
    return fd;
}

static void close_sockets(struct tcp_door *door)
{
    while (door->guest_count)
        tcp_close(door->guests[--door->guest_count].connection);
    while (door->listener_count)
        tcp_close(door->listeners[--door->listener_count]);
    tcp_close(door->epoll);
    door->epoll = -1;
}

static bool watch_listeners(struct tcp_door *door)
{
    bool done = (door->epoll = tcp_epoll()) >= 0;
    for (int i = 0; done && i < door->listener_count; i++)
        done = epoll_ctl(door->epoll, EPOLL_CTL_ADD, door->listeners[i], &(struct epoll_event){.events = EPOLLIN}) == 0;
    return done;
}

/* Binds a socket for each address, all on one port, in place of those that the door had. False, with errno set. */
static bool bind_port(struct tcp_door *door, uint16_t port, bool listens)
{
    close_sockets(door);
    struct endpoint wanted = door->endpoint, bound = {0};
    wanted.port = port;
    union address address;
    bool done = true;
    errno = EADDRNOTAVAIL;
    for (int i = 0; done && endpoint_address(&wanted, i, &address); i++) {
        int fd = bind_address(&wanted, i, listens);
        if (fd >= 0) {
            door->listeners[door->listener_count++] = fd;
            endpoint_add(&bound, &address);
        }
        done = fd >= 0 || errno == EADDRNOTAVAIL || errno == EAFNOSUPPORT;
    }
    if (!done || !bound.count || (listens && bound.count > 1 && !watch_listeners(door))) {
        close_sockets(door);
        return false;
    }
    bound.port = wanted.port;
    door->endpoint = bound;
    return true;
}

static tutti_status start_listening(struct tcp_door *door, struct endpoint *endpoint)
{
    long first = endpoint->port, last = endpoint->port;
    if (!endpoint->port && !read_port_range(&first, &last))
        return fail(TUTTI_ERROR_USAGE, "TUTTI_PORT_RANGE=%.100s: it must be like 40000-40999, within 1 to 65535",
                    setting_text(SETTING_PORT_RANGE));
    /* Ranks that start together begin at different ports. */
    uint64_t count = (uint64_t)(last - first + 1), start = secret_hash(door->challenges, "port", 4) % count;
    bool done = false;
    for (uint64_t i = 0; i < (first ? count : KERNEL_PORT_TRIES) && !done && (i == 0 || errno == EADDRINUSE); i++)
        done = bind_port(door, (uint16_t)((uint64_t)first + (start + i) % count), true);
    if (!done && first && !endpoint->port)
        return fail_system("cannot listen on any port of TUTTI_PORT_RANGE=%ld-%ld", first, last);
    if (!done)
        return first ? fail_system("cannot listen on TCP port %ld", first) : fail_system("cannot listen on a TCP port");
    *endpoint = door->endpoint;
    return TUTTI_OK;
}

tutti_status tcp_door_open_at(struct secret secret, struct endpoint *endpoint, struct tcp_door **door)
{
    struct tcp_door *made = malloc(sizeof *made);
    if (!made)
        return fail_system("cannot allocate %zu bytes for a TCP listener", sizeof *made);
    made->secret = secret;
    made->answers = 0;
    made->endpoint = *endpoint;
    made->listener_count = 0;
    made->epoll = -1;
    made->guest_count = 0;
    tutti_status status = secret_create(&made->challenges);
    if (status == TUTTI_OK)
        status = start_listening(made, endpoint);
    if (status == TUTTI_OK)
        *door = made;
    else
        tcp_door_close(made);
    return status;
}

tutti_status tcp_door_open(struct secret secret, struct endpoint *endpoint, struct tcp_door **door)
{
    tutti_status status = endpoint_of_host(endpoint);
    return status == TUTTI_OK ? tcp_door_open_at(secret, endpoint, door) : status;
}

void tcp_door_pause(struct tcp_door *door)
{
    /* If the port is lost here, tcp_door_resume() says so. */
    (void)bind_port(door, door->endpoint.port, false);
}

tutti_status tcp_door_resume(struct tcp_door *door)
{
    struct endpoint same = door->endpoint;
    return start_listening(door, &same);
}

void tcp_door_close(struct tcp_door *door)
{
    if (!door)
        return;
    close_sockets(door);
    free(door);
}

/* ---- Guests ---- */

static enum sock_result answer_hello(struct tcp_door *door, struct guest *guest)
{
    struct opening *opening = &guest->opening;
    enum sock_result result = opening_read(guest->connection, &opening->hello, sizeof opening->hello, &guest->got);
    if (result != SOCK_OK)
        return result;
    if (memcmp(opening->hello.magic, OPENING_MAGIC, sizeof opening->hello.magic) != 0)
        return SOCK_CLOSED;
    door->answers++;
    opening->answer.version = WIRE_VERSION;
    opening->answer.challenge = secret_derive(door->challenges, &door->answers, sizeof door->answers);
    opening->answer.proof = opening_proof(opening, tcp_key(door->secret, opening->hello.ticket), "door");
    guest->answered = true;
    return opening_write(guest->connection, &opening->answer, sizeof opening->answer) ? SOCK_AGAIN : SOCK_CLOSED;
}

static enum sock_result check_proof(const struct tcp_door *door, struct guest *guest)
{
    struct opening *opening = &guest->opening;
    enum sock_result result = opening_read(guest->connection, &opening->proof, sizeof opening->proof, &guest->got);
    if (result != SOCK_OK)
        return result;
    if (!secret_equals(opening->proof, opening_proof(opening, tcp_key(door->secret, opening->hello.ticket), "caller")))
        return SOCK_CLOSED;
    if (opening->hello.version != WIRE_VERSION)
        return SOCK_STRANGER;
    return opening_write(guest->connection, "", 1) ? SOCK_OK : SOCK_CLOSED;
}

static enum sock_result hear_guests(struct tcp_door *door, struct tcp_caller *caller)
{
    uint64_t now = clock_now();
    for (int i = 0; i < door->guest_count;) {
        struct guest *guest = &door->guests[i];
        bool had_answer = guest->answered;
        enum sock_result result = had_answer ? check_proof(door, guest) : answer_hello(door, guest);
        if (guest->answered != had_answer)
            guest->since = now;
        if (result == SOCK_AGAIN &&
            now - guest->since < (door->guest_count == MAX_GUESTS ? PROVE_WITHIN_IF_FULL : PROVE_WITHIN)) {
            i++;
            continue;
        }
        const struct hello *hello = &guest->opening.hello;
        *caller = (struct tcp_caller){result == SOCK_OK ? guest->connection : -1, hello->sender, hello->ticket,
                                      .version = hello->version};
        memcpy(caller->note, hello->note, sizeof caller->note);
        if (result != SOCK_OK)
            tcp_close(guest->connection);
        memmove(guest, guest + 1, (size_t)(--door->guest_count - i) * sizeof *guest);
        if (result == SOCK_OK || result == SOCK_STRANGER)
            return result;
    }
    return SOCK_AGAIN;
}

enum sock_result tcp_door_next(struct tcp_door *door, struct tcp_caller *caller)
{
    int shortage = 0;
    for (int i = 0; i < door->listener_count && door->guest_count < MAX_GUESTS && !shortage;) {
        const int connection = tcp_accept(door->listeners[i]), error = errno;
        if (connection >= 0)
            door->guests[door->guest_count++] = (struct guest){.connection = connection, .since = clock_now()};
        else if ((error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) &&
                 sock_has_caller(door->listeners[i]))
            shortage = error;
        else /* accept() also reports the errors of connections that have ended already */
            i++;
    }
    enum sock_result result = hear_guests(door, caller);
    errno = shortage;
    return result == SOCK_AGAIN && shortage ? SOCK_ERROR : result;
}

int tcp_door_polls(const struct tcp_door *door, struct pollfd polls[TCP_DOOR_MAX_POLLS])
{
    int listener = door->epoll >= 0 ? door->epoll : door->listeners[0];
    polls[0] = (struct pollfd){.fd = listener, .events = door->guest_count < MAX_GUESTS ? POLLIN : 0};
    for (int i = 0; i < door->guest_count; i++)
        polls[1 + i] = (struct pollfd){.fd = door->guests[i].connection, .events = POLLIN};
    return 1 + door->guest_count;
}
