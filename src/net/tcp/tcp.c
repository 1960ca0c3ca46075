/* Puts over TCP. A link's socket carries the headers, each followed by its data if that is small. Whatever is queued
 * goes in one system call, straight from the regions, and all but the first few KiB come straight into them.
 * Large pieces go over the link's streams. */
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/settings.h"
#include "net/connector.h"
#include "net/tcp/streams.h"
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

/* ---- Streams ---- */

static struct tcp_stream *find_stream(struct net_link *link, int number)
{
    struct tcp_stream **stream = &((struct socket_link *)link->state)->streams[number - 1];
    if (*stream)
        return *stream;
    if (!(*stream = tcp_stream_open(link->transport, link->outgoing)))
        link_fail_system(link, "cannot start a thread for a further connection", errno);
    else if (link->outgoing)
        connector_dial(link, number);
    return *stream;
}

static void add_stream(struct net_link *link, int number, int socket)
{
    struct tcp_stream *stream = find_stream(link, number);
    if (stream && stream->socket < 0) {
        tcp_stream_attach(stream, socket);
        return;
    }
    if (stream) {
        sock_reset_on_close(socket);
        link_lose_connection(link, ECONNRESET); /* the sender has given up the first */
    }
    sock_close(socket);
}

/* ---- A link ---- */

/* The socket is through with this piece. */
static void pass_on(struct net_link *link, struct net_piece *piece)
{
    struct tcp_stream *stream = piece->header.stream ? find_stream(link, piece->header.stream) : NULL;
    if (stream)
        tcp_stream_add(stream, piece);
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
        if (tcp->streams[i] && tcp->streams[i]->socket >= 0 && !link->over)
            sock_reset_on_close(tcp->streams[i]->socket);
        if (tcp->streams[i])
            tcp_stream_close(tcp->streams[i]);
    }
}

static void begin_close(struct net_link *link)
{
    if (link->outgoing)
        link_request_ack(link);
}

static uint64_t prepare_sleep(struct transport *transport)
{
    atomic_store(&((struct tcp_streams *)transport->state)->endpoint_sleeps, true);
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
    struct tcp_streams *state = transport->state = calloc(1, sizeof *state);
    if (!state)
        return fail_system("cannot set up TCP");
    state->threads = (int)greatest(threads, 1); /* a peer may use streams although we do not */
    return TUTTI_OK;
}

static void close_tcp(struct transport *transport)
{
    tcp_streams_leave(transport->state);
    free(transport->state);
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
