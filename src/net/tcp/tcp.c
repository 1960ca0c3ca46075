/* Puts over TCP. A link's socket carries the headers, each followed by its data if that is small. Whatever is queued
 * goes in one system call, straight from the regions, and all but the first few KiB come straight into them.
 *
 * One core cannot copy as fast as a network carries, so socket threads move large pieces over a link's further
 * connections, its streams. Half of them send and half receive, and each starts when it is first needed. */
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/settings.h"
#include "base/thread.h"
#include "net/connector.h"
#include "net/resume.h"
#include "sock/sock.h"

/* Reading from this many sockets costs less than asking which of them to read. */
enum { AHEAD_BYTES = 16 * 1024 + 256, MAX_PARTS = 64, FEW_LINKS = 2 };

/* A connection is given up when so many retransmissions or probes in a row have had no answer, which takes 3 s or more.
 * The next may find another of the peer's addresses. */
enum { MOST_UNANSWERED = 4, KEEPALIVE_SECONDS = 10 };
#define CHECK_EVERY (500 * MILLISECOND)

/* About what one thread copies through a socket. */
#define THREAD_MEGABITS 20000

struct socket_link {
    struct tcp_stream *streams[MAX_STREAMS];
    struct net_piece *filling; /* the piece whose data comes next on the socket */
    size_t begin, end;         /* of what was read ahead */
    bool keeps_alive;
    char ahead[AHEAD_BYTES];
};

/* Pieces come in runs, with gaps while a kernel reduces, and a thread that sleeps through those is late for each. */
#define LINGER (500 * MICROSECOND)

enum { STREAM_CLOSED = -1 }; /* its connection ended in order */

/* Its pieces are moved in order, once it has a socket. */
struct tcp_stream {
    struct tcp_stream *next;
    struct socket_thread *thread;
    bool outgoing;
    int socket;
    struct net_piece *first, *last;
    /* 0, the errno that stopped it, or STREAM_CLOSED. It is stored before `endpoint_sleeps` is read, as a piece is
     * finished. */
    atomic_int error;
};

struct socket_thread {
    struct socket_threads *pool;
    pthread_t id;
    bool started;
    int poller, wakeup;
    pthread_mutex_t lock; /* for what follows, and for the streams' sockets and queues */
    pthread_cond_t released;
    struct tcp_stream *streams;
    struct tcp_stream *held; /* the one that it is moving, without the lock */
    bool asleep, has_work, stopping;
};

struct socket_threads {
    int per_direction, wakeup;
    unsigned turns[2];
    atomic_bool endpoint_sleeps;
    struct socket_thread threads[];
};

/* Eventfds and streams are edge-triggered, so an eventfd is never read, and a stream with nothing to do wakes nobody
 * twice. */
static bool add_to_poller(int poller, int fd, uint32_t events)
{
    return epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){events | EPOLLET, {.ptr = NULL}}) == 0;
}

/* ---- A socket thread ---- */

/* Returns whether anything moved. It is entered and left with the lock. */
static bool serve(struct socket_thread *thread, struct tcp_stream *stream)
{
    struct net_piece *piece = stream->first;
    if (!piece || stream->socket < 0 || atomic_load(&stream->error))
        return false;
    thread->held = stream;
    pthread_mutex_unlock(&thread->lock);
    char *data = piece->data + piece->moved;
    const size_t left = piece->header.bytes - piece->moved;
    const ssize_t moved = stream->outgoing ? send(stream->socket, data, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                           : recv(stream->socket, data, left, MSG_DONTWAIT);
    const int error = moved > 0 ? 0 : moved == 0 ? STREAM_CLOSED : errno;
    pthread_mutex_lock(&thread->lock);
    thread->held = NULL;
    pthread_cond_signal(&thread->released);
    if (error == EAGAIN)
        return false;
    if (error) {
        atomic_store(&stream->error, error);
    } else if ((size_t)moved < left) {
        piece->moved += moved;
        return true;
    } else {
        stream->first = piece->next_in_stream;
        piece_finish(piece);
    }
    /* Pairs with prepare_sleep(): either that thread sees this piece, or we see that it sleeps. */
    if (atomic_exchange(&thread->pool->endpoint_sleeps, false))
        eventfd_write(thread->pool->wakeup, 1);
    return true;
}

static void *work(void *argument)
{
    struct socket_thread *thread = argument;
    uint64_t last_moved = 0;
    pthread_mutex_lock(&thread->lock);
    while (!thread->stopping) {
        bool moved = false;
        thread->asleep = thread->has_work = false;
        for (struct tcp_stream *stream = thread->streams; stream; stream = stream->next)
            moved |= serve(thread, stream);
        if (moved)
            last_moved = clock_now();
        const bool sleeps = thread->asleep = !moved && !thread->has_work && clock_now() - last_moved > LINGER;
        pthread_mutex_unlock(&thread->lock);
        struct epoll_event events[MAX_STREAMS];
        if (sleeps)
            epoll_wait(thread->poller, events, MAX_STREAMS, -1);
        else if (!moved)
            sched_yield();
        pthread_mutex_lock(&thread->lock);
    }
    pthread_mutex_unlock(&thread->lock);
    return NULL;
}

/* ---- Streams, on the endpoint's thread ---- */

static void unlock_and_wake(struct socket_thread *thread)
{
    const bool wakes = thread->asleep;
    thread->asleep = false;
    thread->has_work = true;
    pthread_mutex_unlock(&thread->lock);
    if (wakes)
        eventfd_write(thread->wakeup, 1);
}

static bool start(struct socket_thread *thread)
{
    thread->poller = epoll_create1(EPOLL_CLOEXEC);
    thread->wakeup = thread->poller < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    thread->started = thread->wakeup >= 0 && add_to_poller(thread->poller, thread->wakeup, EPOLLIN) &&
                      thread_start(&thread->id, "tutti-socket", work, thread) == TUTTI_OK;
    const int error = errno;
    if (!thread->started && thread->poller >= 0)
        close(thread->poller);
    if (!thread->started && thread->wakeup >= 0)
        close(thread->wakeup);
    errno = error;
    return thread->started;
}

/* NULL, with errno, if memory, descriptors or threads ran out. */
static struct tcp_stream *open_stream(struct socket_threads *pool, bool outgoing)
{
    struct socket_thread *thread =
        &pool->threads[outgoing * pool->per_direction + pool->turns[outgoing]++ % pool->per_direction];
    struct tcp_stream *stream = thread->started || start(thread) ? calloc(1, sizeof *stream) : NULL;
    if (!stream)
        return NULL;
    pthread_mutex_lock(&thread->lock);
    *stream = (struct tcp_stream){.next = thread->streams, .thread = thread, .outgoing = outgoing, .socket = -1};
    thread->streams = stream;
    pthread_mutex_unlock(&thread->lock);
    return stream;
}

static void add_to_stream(struct tcp_stream *stream, struct net_piece *piece)
{
    piece->moved = 0;
    pthread_mutex_lock(&stream->thread->lock);
    *(stream->first ? &stream->last->next_in_stream : &stream->first) = piece;
    stream->last = piece;
    unlock_and_wake(stream->thread);
}

/* Afterwards none of its pieces is touched. */
static void close_stream(struct tcp_stream *stream)
{
    struct socket_thread *thread = stream->thread;
    pthread_mutex_lock(&thread->lock);
    atomic_store(&stream->error, ECANCELED);
    while (thread->held == stream)
        pthread_cond_wait(&thread->released, &thread->lock);
    struct tcp_stream **place = &thread->streams;
    while (*place != stream)
        place = &(*place)->next;
    *place = stream->next;
    pthread_mutex_unlock(&thread->lock);
    sock_close(stream->socket);
    free(stream);
}

static struct tcp_stream *find_stream(struct net_link *link, int number)
{
    struct tcp_stream **stream = &((struct socket_link *)link->state)->streams[number - 1];
    if (*stream)
        return *stream;
    if (!(*stream = open_stream(link->transport->state, link->outgoing)))
        link_fail_system(link, "cannot start a thread for a further connection", errno);
    else if (link->outgoing)
        connector_dial(link, number);
    return *stream;
}

static void add_stream(struct net_link *link, int number, int socket)
{
    struct tcp_stream *stream = find_stream(link, number);
    if (!stream || stream->socket >= 0) {
        if (stream) {
            resume_reset_on_close(socket);
            link_lose_connection(link, ECONNRESET); /* the sender has given up the first */
        }
        sock_close(socket);
        return;
    }
    if (!add_to_poller(stream->thread->poller, socket, stream->outgoing ? EPOLLOUT : EPOLLIN))
        atomic_store(&stream->error, errno);
    pthread_mutex_lock(&stream->thread->lock);
    stream->socket = socket;
    unlock_and_wake(stream->thread);
}

/* ---- A link ---- */

/* The socket is through with this piece. */
static void pass_on(struct net_link *link, struct net_piece *piece)
{
    struct tcp_stream *stream = piece->header.stream ? find_stream(link, piece->header.stream) : NULL;
    if (stream)
        add_to_stream(stream, piece);
    else if (!piece->header.stream)
        piece_finish(piece);
}

static uint64_t data_on_socket(const struct net_piece *piece)
{
    return piece->header.stream ? 0 : piece->header.bytes;
}

static int gather(struct net_piece *piece, struct iovec parts[MAX_PARTS])
{
    int count = 0;
    for (; piece && count + 2 <= MAX_PARTS; piece = piece->next) {
        const size_t told = least(piece->moved, sizeof piece->header), sent = piece->moved - told;
        if (told < sizeof piece->header)
            parts[count++] = (struct iovec){(char *)&piece->header + told, sizeof piece->header - told};
        if (sent < data_on_socket(piece))
            parts[count++] = (struct iovec){piece->data + sent, data_on_socket(piece) - sent};
    }
    return count;
}

static bool send_some(struct net_link *link)
{
    if (!link->unsent)
        return false;
    struct iovec parts[MAX_PARTS];
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = gather(link->unsent, parts)};
    ssize_t sent = sendmsg(link->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0)
        return errno != EAGAIN && link_lose_connection(link, errno);
    link_wake_after(link, CHECK_EVERY);
    while (sent && link->unsent) {
        struct net_piece *piece = link->unsent;
        const uint64_t left = sizeof piece->header + data_on_socket(piece) - piece->moved, part = least(left, sent);
        piece->moved += part;
        sent -= part;
        if (part == left) {
            link->unsent = piece->next;
            pass_on(link, piece);
        }
    }
    return true;
}

static void note_filled(struct net_link *link, struct socket_link *tcp, size_t bytes)
{
    struct net_piece *piece = tcp->filling;
    piece->moved += bytes;
    if (piece->moved == data_on_socket(piece)) {
        tcp->filling = NULL;
        pass_on(link, piece);
    }
}

static void unpack(struct net_link *link, struct socket_link *tcp)
{
    struct piece_header header;
    while (!link->over && !tcp->filling && tcp->end - tcp->begin >= sizeof header) {
        memcpy(&header, tcp->ahead + tcp->begin, sizeof header);
        tcp->begin += sizeof header;
        if (!(tcp->filling = link_expect(link, &header)))
            return;
        const size_t part = least(data_on_socket(tcp->filling), tcp->end - tcp->begin);
        if (part)
            memcpy(tcp->filling->data, tcp->ahead + tcp->begin, part);
        tcp->begin += part;
        note_filled(link, tcp, part);
    }
    tcp->end -= tcp->begin;
    memmove(tcp->ahead, tcp->ahead + tcp->begin, tcp->end);
    tcp->begin = 0;
}

static bool receive_some(struct net_link *link, struct socket_link *tcp)
{
    if (!link->readable && link->transport->incoming > FEW_LINKS)
        return false;
    struct net_piece *piece = tcp->filling;
    const size_t wanted = piece ? piece->header.bytes - piece->moved : 0;
    struct iovec parts[] = {{piece ? piece->data + piece->moved : NULL, wanted},
                            {tcp->ahead + tcp->end, AHEAD_BYTES - tcp->end}};
    const ssize_t got =
        recvmsg(link->socket, &(struct msghdr){.msg_iov = parts + !piece, .msg_iovlen = 2 - !piece}, MSG_DONTWAIT);
    link->readable = got == (ssize_t)(wanted + parts[1].iov_len);
    if (got < 0)
        return errno != EAGAIN && link_lose_connection(link, errno);
    if (got == 0) {
        link_end(link, tcp->end > 0);
        return true;
    }
    if (piece)
        note_filled(link, tcp, least(got, wanted));
    tcp->end += got - least(got, wanted);
    unpack(link, tcp);
    return true;
}

/* The stream that the oldest piece waits for, or NULL. */
static const struct tcp_stream *stream_of_first(const struct net_link *link)
{
    const int stream = link->first && link->first != link->unsent ? link->first->header.stream : 0;
    return stream ? ((const struct socket_link *)link->state)->streams[stream - 1] : NULL;
}

/* Returns whether the kernel still holds data for it. */
static bool check_socket(struct net_link *link, int socket)
{
    struct tcp_info info = {0};
    int unacknowledged = 0;
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    if (info.tcpi_state == TCP_CLOSE)
        link_lose_connection(link, ECONNRESET);
    else if (greatest(info.tcpi_retransmits, info.tcpi_probes) >= MOST_UNANSWERED)
        link_lose_connection(link, ETIMEDOUT);
    return ioctl(socket, SIOCOUTQ, &unacknowledged) == 0 && unacknowledged;
}

/* A sender with nothing to transmit learns only from a keepalive that the receiver has lost the connection. */
static void check_sockets(struct net_link *link, struct socket_link *tcp)
{
    if (!tcp->keeps_alive) {
        setsockopt(link->socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
        setsockopt(link->socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_SECONDS}, sizeof(int));
        setsockopt(link->socket, IPPROTO_TCP, TCP_KEEPINTVL, &(int){2}, sizeof(int));
    }
    tcp->keeps_alive = true;
    link->is_due = false;
    bool sends = check_socket(link, link->socket) || link->first;
    for (int i = 0; i < MAX_STREAMS; i++)
        if (tcp->streams[i] && tcp->streams[i]->socket >= 0)
            sends |= check_socket(link, tcp->streams[i]->socket);
    if (sends)
        link_wake_after(link, CHECK_EVERY);
}

static bool advance_sender(struct net_link *link, struct socket_link *tcp)
{
    bool moved = !link->hung_up && send_some(link);
    if (!moved || link->readable)
        link_take_acks(link);
    moved |= link_retire_pieces(link);
    if (link->broken)
        return moved;
    if (!link->unsent && !link->hung_up)
        link_watch(link, EPOLLIN);
    /* The thread of a stream may have yet to finish a piece that is acknowledged. */
    const bool lags = link->first && link->first->number < link->acked;
    if (link->hung_up && !lags)
        link_end(link, false);
    else if (link->is_due)
        check_sockets(link, tcp);
    return moved;
}

static bool advance(struct net_link *link)
{
    bool moved = link->outgoing ? advance_sender(link, link->state) : receive_some(link, link->state);
    moved |= link_retire_pieces(link);
    const struct tcp_stream *stream = stream_of_first(link);
    const int error = stream ? atomic_load(&stream->error) : 0;
    if (error)
        link_lose_connection(link, error == STREAM_CLOSED ? 0 : error);
    return moved;
}

static bool is_busy(const struct net_link *link)
{
    return link->first || link->readable || (!link->outgoing && link->transport->incoming <= FEW_LINKS);
}

static void stop(struct net_link *link)
{
    struct socket_link *tcp = link->state;
    for (int i = 0; i < MAX_STREAMS; i++) {
        if (tcp->streams[i] && !link->over)
            resume_reset_on_close(tcp->streams[i]->socket);
        if (tcp->streams[i])
            close_stream(tcp->streams[i]);
    }
}

static void begin_close(struct net_link *link)
{
    if (link->outgoing)
        link_request_ack(link);
}

static uint64_t prepare_sleep(struct transport *transport)
{
    atomic_store(&((struct socket_threads *)transport->state)->endpoint_sleeps, true);
    for (struct net_link *link = transport->busy; link; link = link->next_busy) {
        const struct tcp_stream *stream = stream_of_first(link);
        if (link->over || link->broken || (stream && atomic_load(&stream->error)) ||
            (link->first && piece_is_finished(link->first) && !link_awaits_ack(link)))
            return 0;
        if (link->outgoing && link->started && link->unsent)
            link_watch(link, EPOLLIN | EPOLLOUT);
    }
    return UINT64_MAX;
}

/* ---- The endpoint ---- */

/* The caller and the proxy keep a core each. With fewer than two threads each way, handing a piece over costs more than
 * it gains. */
static int default_threads(const struct transport *transport)
{
    cpu_set_t cores;
    const int share =
        sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) / transport->options->slots : 0;
    const int threads = (share - 2) / 2;
    return threads < 2 ? 0 : (int)least(threads, 4);
}

/* Megabits a second of the interface with the host's best address, or 0 if it does not say. */
static uint64_t interface_speed(void)
{
    struct endpoint best;
    if (endpoint_of_host(&best) != TUTTI_OK)
        return 0;
    union address address;
    endpoint_address(&best, 0, &address);
    char path[64], name[IF_NAMESIZE], speed[16] = "";
    snprintf(path, sizeof path, "/sys/class/net/%s/speed", address_interface(&address, name));
    FILE *file = fopen(path, "re");
    const long megabits = file && fgets(speed, sizeof speed, file) ? strtol(speed, NULL, 10) : 0;
    if (file)
        fclose(file);
    return megabits > 0 ? megabits : 0;
}

static tutti_status open_tcp(struct transport *transport, const char *wanted)
{
    if (wanted && strcasecmp(wanted, "Socket") != 0)
        return transport_decline(transport, "TCP goes by the name Socket");
    int threads = (int)setting_integer(SETTING_SOCKET_THREADS);
    threads = threads < 0 ? default_threads(transport) : threads;
    const int streams = (int)least(threads * setting_integer(SETTING_SOCKETS_PER_THREAD), MAX_STREAMS);
    transport->striping =
        (struct striping){streams, .from = 256 * KIB, .least_piece = 128 * KIB, .most_piece = 4 * MIB};
    transport->polls_above = FEW_LINKS;
    transport->traits = (struct net_traits){NET_TCP, .name = "TCP", .network = "Socket"};
    transport->traits.megabits =
        least(interface_speed() / transport->options->slots, THREAD_MEGABITS * greatest(threads, 1));
    threads = (int)greatest(threads, 1); /* a peer may use streams although we do not */
    struct socket_threads *pool = transport->state = calloc(1, sizeof *pool + 2 * threads * sizeof *pool->threads);
    if (!pool)
        return fail_system("cannot set up TCP");
    pool->per_direction = threads;
    for (int i = 0; i < 2 * threads; i++)
        pool->threads[i] =
            (struct socket_thread){pool, .lock = PTHREAD_MUTEX_INITIALIZER, .released = PTHREAD_COND_INITIALIZER};
    pool->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return pool->wakeup >= 0 && add_to_poller(transport->poller, pool->wakeup, EPOLLIN)
               ? TUTTI_OK
               : fail_system("cannot set up TCP");
}

static void close_tcp(struct transport *transport)
{
    struct socket_threads *pool = transport->state;
    for (struct socket_thread *thread = pool->threads; thread < pool->threads + 2 * pool->per_direction; thread++) {
        if (!thread->started)
            continue;
        pthread_mutex_lock(&thread->lock);
        thread->stopping = true;
        unlock_and_wake(thread);
        pthread_join(thread->id, NULL);
        close(thread->poller);
        close(thread->wakeup);
    }
    if (pool->wakeup >= 0)
        close(pool->wakeup);
    free(pool);
}

const struct transport_ops tcp_transport = {
    .open = open_tcp,
    .close = close_tcp,
    .begin_close = begin_close,
    .retains = true,
    .link_bytes = sizeof(struct socket_link),
    .advance = advance,
    .is_busy = is_busy,
    .stop = stop,
    .add_stream = add_stream,
    .prepare_sleep = prepare_sleep,
};
