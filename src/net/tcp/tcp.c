/* Puts over TCP. A link's socket carries the headers, each followed by its data if that is small. Whatever is queued
 * goes in one system call, straight from the regions, and all but the first few KiB come straight into them. */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/settings.h"
#include "net/tcp/socket_threads.h"
#include "net/transport.h"
#include "sock/sock.h"

/* Reading from this many sockets costs less than asking which of them to read. */
enum { AHEAD_BYTES = 16 * 1024 + 256, MAX_PARTS = 64, FEW_LINKS = 2 };

/* About what one thread copies through a socket. */
#define THREAD_MEGABITS 20000

struct socket_link {
    struct tcp_stream *streams[MAX_STREAMS];
    struct net_piece *filling; /* the piece whose data comes next on the socket */
    size_t begin, end;         /* of what was read ahead */
    bool drained;              /* the socket has ended; the streams may hold more */
    char ahead[AHEAD_BYTES];
};

static struct tcp_stream *find_stream(struct net_link *link, int number)
{
    struct tcp_stream **stream = &((struct socket_link *)link->state)->streams[number - 1];
    if (*stream)
        return *stream;
    if (!(*stream = tcp_stream_open(link->transport->state, link->outgoing)))
        link_fail_system(link, "cannot start a thread for a further connection", errno);
    else if (link->outgoing)
        connector_dial(link->transport->connector, link, number);
    return *stream;
}

static void add_stream(struct net_link *link, int number, int socket)
{
    struct tcp_stream *stream = find_stream(link, number);
    if (!stream || !tcp_stream_attach(stream, socket))
        sock_close(socket);
}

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
        return errno != EAGAIN && link_fail_connection(link, errno);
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
    if (tcp->drained || (!link->readable && link->transport->polls_sockets))
        return false;
    struct net_piece *piece = tcp->filling;
    const size_t wanted = piece ? piece->header.bytes - piece->moved : 0;
    struct iovec parts[] = {{piece ? piece->data + piece->moved : NULL, wanted},
                            {tcp->ahead + tcp->end, AHEAD_BYTES - tcp->end}};
    const ssize_t got =
        recvmsg(link->socket, &(struct msghdr){.msg_iov = parts + !piece, .msg_iovlen = 2 - !piece}, MSG_DONTWAIT);
    link->readable = got == (ssize_t)(wanted + parts[1].iov_len);
    if (got < 0)
        return errno != EAGAIN && link_fail_connection(link, errno);
    if (got == 0) {
        tcp->drained = true;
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

static bool advance(struct net_link *link)
{
    struct socket_link *tcp = link->state;
    bool moved = link->outgoing ? send_some(link) : receive_some(link, tcp);
    moved |= link_retire_pieces(link);
    const bool ended = link->outgoing ? link->hung_up : tcp->drained;
    const struct tcp_stream *stream = stream_of_first(link);
    if (ended)
        link_watch(link, 0);
    if (stream && tcp_stream_error(stream))
        link_fail_connection(link, tcp_stream_error(stream) == TCP_STREAM_CLOSED ? 0 : tcp_stream_error(stream));
    else if (ended && !(stream && tcp_stream_is_attached(stream)))
        link_end(link, tcp->end > 0);
    return moved;
}

static void poll_tcp(struct transport *transport)
{
    transport->polls_sockets = link_set_incoming(transport->links) > FEW_LINKS;
}

static void stop(struct net_link *link)
{
    struct socket_link *tcp = link->state;
    for (int i = 0; i < MAX_STREAMS; i++)
        tcp_stream_close(tcp->streams[i]);
}

static uint64_t prepare_sleep(struct transport *transport)
{
    socket_threads_prepare_sleep(transport->state);
    for (struct net_link *link = link_set_first(transport->links); link; link = link->next) {
        const struct tcp_stream *stream = stream_of_first(link);
        if ((link->first && piece_is_finished(link->first)) || (stream && tcp_stream_error(stream)))
            return 0;
        if (link->outgoing && link->socket >= 0 && !link->hung_up)
            link_watch(link, link->unsent ? EPOLLIN | EPOLLOUT : EPOLLIN);
    }
    return UINT64_MAX;
}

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

static tutti_status open_tcp(struct transport *transport, const char *wanted, char reason[REASON_BYTES])
{
    if (wanted && strcasecmp(wanted, "Socket") != 0) {
        snprintf(reason, REASON_BYTES, "TCP goes by the name Socket");
        return TUTTI_ERROR_UNSUPPORTED;
    }
    int threads = (int)setting_integer(SETTING_SOCKET_THREADS);
    threads = threads < 0 ? default_threads(transport) : threads;
    transport->striping.streams = (int)least(threads * setting_integer(SETTING_SOCKETS_PER_THREAD), MAX_STREAMS);
    transport->striping.from = 256 * KIB;
    transport->striping.least_piece = 128 * KIB;
    transport->striping.most_piece = 4 * MIB;
    snprintf(transport->traits.network, sizeof transport->traits.network, "Socket");
    transport->traits.kind = NET_TCP;
    transport->traits.megabits =
        least(interface_speed() / transport->options->slots, THREAD_MEGABITS * greatest(threads, 1));
    snprintf(transport->traits.name, sizeof transport->traits.name, "TCP");
    /* A peer may use streams although we do not. */
    transport->state = socket_threads_open((int)greatest(threads, 1), transport->poller);
    return transport->state ? TUTTI_OK : fail_system("cannot set up TCP");
}

static void close_tcp(struct transport *transport)
{
    socket_threads_close(transport->state);
}

const struct transport_ops tcp_transport = {
    .open = open_tcp,
    .close = close_tcp,
    .poll = poll_tcp,
    .link_bytes = sizeof(struct socket_link),
    .advance = advance,
    .stop = stop,
    .add_stream = add_stream,
    .prepare_sleep = prepare_sleep,
};
