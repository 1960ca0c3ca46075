/* Puts over TCP. A link's socket carries the notices, each followed by its data if that is small. Whatever is queued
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
#include "net/crew.h"
#include "net/porter.h"
#include "sock/tcp.h"

/* Reading from this many sockets costs less than asking which of them to read. */
enum { AHEAD_BYTES = 16 * 1024 + 256, MAX_PARTS = 64, FEW_LINKS = 2 };

/* About what one thread copies through a socket. */
#define THREAD_MEGABITS 20000

struct stream {
    struct lane *lanes[MAX_LANES];
    struct piece *filling; /* the piece whose data comes next on the socket */
    size_t begin, end;     /* of what was read ahead */
    bool drained;          /* the socket has ended; the lanes may hold more */
    char ahead[AHEAD_BYTES];
};

static struct lane *find_lane(struct link *link, int number)
{
    struct lane **lane = &((struct stream *)link->state)->lanes[number - 1];
    if (*lane)
        return *lane;
    if (!(*lane = lane_open(link->net->state, link->outgoing)))
        link_fail_system(link, "cannot start a thread for a further connection", errno);
    else if (link->outgoing)
        porter_dial(link, number);
    return *lane;
}

static void add_lane(struct link *link, int number, int socket)
{
    struct lane *lane = find_lane(link, number);
    if (!lane || !lane_attach(lane, socket))
        tcp_close(socket);
}

/* The socket is through with this piece. */
static void pass_on(struct link *link, struct piece *piece)
{
    struct lane *lane = piece->notice.lane ? find_lane(link, piece->notice.lane) : NULL;
    if (lane)
        lane_add(lane, piece);
    else if (!piece->notice.lane)
        piece_finish(piece);
}

static uint64_t data_on_socket(const struct piece *piece)
{
    return piece->notice.lane ? 0 : piece->notice.bytes;
}

static int gather(struct piece *piece, struct iovec parts[MAX_PARTS])
{
    int count = 0;
    for (; piece && count + 2 <= MAX_PARTS; piece = piece->next) {
        const size_t told = least(piece->moved, sizeof piece->notice), sent = piece->moved - told;
        if (told < sizeof piece->notice)
            parts[count++] = (struct iovec){(char *)&piece->notice + told, sizeof piece->notice - told};
        if (sent < data_on_socket(piece))
            parts[count++] = (struct iovec){piece->data + sent, data_on_socket(piece) - sent};
    }
    return count;
}

static bool send_some(struct link *link)
{
    if (!link->unsent)
        return false;
    struct iovec parts[MAX_PARTS];
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = gather(link->unsent, parts)};
    ssize_t sent = sendmsg(link->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0)
        return errno != EAGAIN && link_fail_connection(link, errno);
    while (sent && link->unsent) {
        struct piece *piece = link->unsent;
        const uint64_t left = sizeof piece->notice + data_on_socket(piece) - piece->moved, part = least(left, sent);
        piece->moved += part;
        sent -= part;
        if (part == left) {
            link->unsent = piece->next;
            pass_on(link, piece);
        }
    }
    return true;
}

static void note_filled(struct link *link, struct stream *stream, size_t bytes)
{
    struct piece *piece = stream->filling;
    piece->moved += bytes;
    if (piece->moved == data_on_socket(piece)) {
        stream->filling = NULL;
        pass_on(link, piece);
    }
}

static void unpack(struct link *link, struct stream *stream)
{
    struct notice notice;
    while (!link->over && !stream->filling && stream->end - stream->begin >= sizeof notice) {
        memcpy(&notice, stream->ahead + stream->begin, sizeof notice);
        stream->begin += sizeof notice;
        if (!(stream->filling = link_expect(link, &notice)))
            return;
        const size_t part = least(data_on_socket(stream->filling), stream->end - stream->begin);
        if (part)
            memcpy(stream->filling->data, stream->ahead + stream->begin, part);
        stream->begin += part;
        note_filled(link, stream, part);
    }
    stream->end -= stream->begin;
    memmove(stream->ahead, stream->ahead + stream->begin, stream->end);
    stream->begin = 0;
}

static bool receive_some(struct link *link, struct stream *stream)
{
    if (stream->drained || (!link->readable && link->net->looks_always))
        return false;
    struct piece *piece = stream->filling;
    const size_t wanted = piece ? piece->notice.bytes - piece->moved : 0;
    struct iovec parts[] = {{piece ? piece->data + piece->moved : NULL, wanted},
                            {stream->ahead + stream->end, AHEAD_BYTES - stream->end}};
    const ssize_t got =
        recvmsg(link->socket, &(struct msghdr){.msg_iov = parts + !piece, .msg_iovlen = 2 - !piece}, MSG_DONTWAIT);
    link->readable = got == (ssize_t)(wanted + parts[1].iov_len);
    if (got < 0)
        return errno != EAGAIN && link_fail_connection(link, errno);
    if (got == 0) {
        stream->drained = true;
        return true;
    }
    if (piece)
        note_filled(link, stream, least(got, wanted));
    stream->end += got - least(got, wanted);
    unpack(link, stream);
    return true;
}

/* The lane that the oldest piece waits for, or NULL. */
static const struct lane *lane_of_first(const struct link *link)
{
    const int lane = link->first && link->first != link->unsent ? link->first->notice.lane : 0;
    return lane ? ((const struct stream *)link->state)->lanes[lane - 1] : NULL;
}

static bool advance(struct link *link)
{
    struct stream *stream = link->state;
    bool moved = link->outgoing ? send_some(link) : receive_some(link, stream);
    moved |= link_settle(link);
    const bool ended = link->outgoing ? link->hung_up : stream->drained;
    const struct lane *lane = lane_of_first(link);
    if (ended)
        link_watch(link, 0);
    if (lane && lane_error(lane))
        link_fail_connection(link, lane_error(lane) == LANE_CLOSED ? 0 : lane_error(lane));
    else if (ended && !(lane && lane_is_attached(lane)))
        link_end(link, stream->end > 0);
    return moved;
}

static bool poll_tcp(struct net *net)
{
    net->looks_always = net->incoming > FEW_LINKS;
    return false;
}

static void stop(struct link *link)
{
    struct stream *stream = link->state;
    for (int i = 0; i < MAX_LANES; i++)
        lane_close(stream->lanes[i]);
}

static uint64_t rest(struct net *net)
{
    crew_rest(net->state);
    for (struct link *link = net->links; link; link = link->next) {
        const struct lane *lane = lane_of_first(link);
        if ((link->first && piece_is_finished(link->first)) || (lane && lane_error(lane)))
            return 0;
        if (link->outgoing && link->events)
            link_watch(link, link->unsent ? EPOLLIN | EPOLLOUT : EPOLLIN);
    }
    return UINT64_MAX;
}

/* The caller and the proxy keep a core each. With fewer than two threads each way, handing a piece over costs more than
 * it gains. */
static int default_threads(const struct net *net)
{
    cpu_set_t cores;
    const int share = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) / net->options.slots : 0;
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

static tutti_status open_tcp(struct net *net, const char *wanted, char absence[ABSENCE_BYTES])
{
    if (wanted && strcasecmp(wanted, "Socket") != 0) {
        snprintf(absence, ABSENCE_BYTES, "TCP goes by the name Socket");
        return TUTTI_ERROR_UNSUPPORTED;
    }
    int threads = (int)setting_integer(SETTING_SOCKET_THREADS);
    threads = threads < 0 ? default_threads(net) : threads;
    net->lanes = (int)least(threads * setting_integer(SETTING_SOCKETS_PER_THREAD), MAX_LANES);
    net->lane_from = 256 * KIB;
    net->least_piece = 128 * KIB;
    net->most_piece = 4 * MIB;
    snprintf(net->network, sizeof net->network, "Socket");
    net->traits.kind = NET_TCP;
    net->traits.megabits = least(interface_speed() / net->options.slots, THREAD_MEGABITS * greatest(threads, 1));
    snprintf(net->traits.name, sizeof net->traits.name, "TCP");
    /* A peer may use lanes although we do not. */
    net->state = crew_open((int)greatest(threads, 1), net->poller);
    return net->state ? TUTTI_OK : fail_system("cannot set up TCP");
}

static void close_tcp(struct net *net)
{
    crew_close(net->state);
}

const struct transport tcp_transport = {
    .open = open_tcp,
    .close = close_tcp,
    .poll = poll_tcp,
    .link_bytes = sizeof(struct stream),
    .advance = advance,
    .stop = stop,
    .add_lane = add_lane,
    .rest = rest,
};
