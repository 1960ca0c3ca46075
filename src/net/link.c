/* A link's life, and its queue of pieces. */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "net/porter.h"
#include "sock/tcp.h"

#define FADE_TIME (500 * MILLISECOND)
#define FADE_PASSES 20

struct link *link_create(struct net *net, int peer, bool outgoing)
{
    struct link *link = calloc(1, sizeof *link + net->transport->link_bytes);
    if (!link)
        return NULL;
    *link = (struct link){
        .next = net->links, .net = net, .peer = peer, .outgoing = outgoing, .socket = -1, .state = link + 1};
    net->links = link;
    net->incoming += !outgoing;
    *(outgoing ? &net->peers[peer].out : &net->peers[peer].in) = link;
    return link;
}

void link_attach(struct link *link, int socket)
{
    link->socket = socket;
    link->readable = true;
    link->attached = clock_now();
    link_watch(link, EPOLLIN);
}

void link_watch(struct link *link, uint32_t events)
{
    if (events == link->events)
        return;
    struct epoll_event event = {events | EPOLLRDHUP, {.ptr = link}};
    const int change = !events ? EPOLL_CTL_DEL : link->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(link->net->poller, change, link->socket, &event) == 0)
        link->events = events;
    else
        link_fail_system(link, "cannot watch the connection", errno);
}

static void drop_first(struct link *link)
{
    struct piece *piece = link->first;
    link->first = piece->next;
    piece->next = link->net->spare;
    link->net->spare = piece;
}

void link_destroy(struct link *link)
{
    struct net *net = link->net;
    struct peer *peer = &net->peers[link->peer];
    porter_forget(link);
    net->transport->stop(link);
    link_watch(link, 0);
    tcp_close(link->socket);
    while (link->first)
        drop_first(link);
    struct link **place = &net->links;
    while (*place != link)
        place = &(*place)->next;
    *place = link->next;
    net->incoming -= !link->outgoing;
    *(link->outgoing ? &peer->out : &peer->in) = NULL;
    peer->ended[link->outgoing] = true;
    free(link);
}

/* ---- Faults ---- */

static void peer_fail(struct net *net, int peer, bool outgoing, const char *cause)
{
    struct peer *failed = &net->peers[peer];
    if (failed->failed)
        return;
    failed->failed = true;
    net->failures++;
    if (asprintf(&failed->failure, "rank %d cannot %s rank %d over %s: %s", net->options.rank,
                 outgoing ? "send to" : "receive from", peer, net->traits.name, cause) < 0)
        failed->failure = NULL;
}

bool link_fail(struct link *link, const char *format, ...)
{
    char cause[STATUS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (!link->over)
        peer_fail(link->net, link->peer, link->outgoing, cause);
    link->over = true;
    return false;
}

bool link_fail_system(struct link *link, const char *what, int error)
{
    struct peer *peer = &link->net->peers[link->peer];
    const bool descriptors = error == EMFILE || error == ENFILE;
    if (!link->over && !peer->failed)
        peer->ran_out = descriptors || error == ENOMEM || error == EAGAIN || error == ENOBUFS || error == ENOSPC;
    if (descriptors)
        return link_fail(link, "%s: rank %d has run out of file descriptors (see ulimit -n)", what,
                         link->net->options.rank);
    return link_fail(link, "%s: %s", what, strerror(error));
}

static const char *word_end(int error)
{
    if (error == ECONNRESET || error == EPIPE)
        return "the connection was reset";
    return error ? strerror(error) : "the connection was closed";
}

bool link_fail_connection(struct link *link, int error)
{
    return link_fail(link, "%s%s", word_end(error), link->first || !error ? " in the middle of a transfer" : "");
}

void peer_refuse_put(struct net *net, int peer)
{
    struct peer *other = &net->peers[peer];
    const bool has_ended = other->out || other->ended[true];
    if (!other->failed)
        other->ran_out = !has_ended;
    peer_fail(net, peer, true, has_ended ? word_end(other->send_error) : "out of memory");
}

void link_end(struct link *link, bool cut_short)
{
    if (!link->error && link->socket >= 0)
        getsockopt(link->socket, SOL_SOCKET, SO_ERROR, &link->error, &(socklen_t){sizeof link->error});
    if (link->outgoing)
        link->net->peers[link->peer].send_error = link->error;
    link_settle(link);
    if (link->first || cut_short)
        link_fail_connection(link, link->error);
    link->over = true;
}

bool link_fades(struct link *link, bool moved)
{
    if (!link->hung_up)
        return false;
    link_watch(link, 0);
    link->quiet_passes = moved ? 0 : (int)least(link->quiet_passes + 1, FADE_PASSES);
    if (link->quiet_passes <= 1)
        link->quiet_since = clock_now();
    return link->quiet_passes == FADE_PASSES && clock_now() - link->quiet_since > FADE_TIME;
}

bool link_is_overdue(struct link *link)
{
    const uint64_t waited = clock_now() - link->attached;
    if (waited > link->net->options.patience)
        link_fail(link, "it answers over TCP, but its adapter has not connected after %.3g s", (double)waited / SECOND);
    return link->over;
}

/* ---- Pieces ---- */

struct piece *link_append(struct link *link)
{
    struct net *net = link->net;
    struct piece *piece = net->spare ? net->spare : calloc(1, sizeof *piece);
    if (!piece)
        return NULL;
    net->spare = piece->next;
    memset(piece, 0, sizeof *piece);
    *(link->first ? &link->last->next : &link->first) = piece;
    link->last = piece;
    if (link->outgoing && !link->unsent)
        link->unsent = piece;
    return piece;
}

bool link_check_place(struct link *link, struct net_place place, uint64_t bytes, struct extent extent)
{
    if (!extent.exists)
        return link_fail(link, "a put names region %" PRIu32 ", which the receiver has not registered", place.region);
    if (!range_fits(place.offset, bytes, extent.bytes))
        return link_fail(link,
                         "a put of %" PRIu64 " bytes at offset %" PRIu64 " does not fit the %" PRIu64
                         " bytes of region %" PRIu32,
                         bytes, place.offset, extent.bytes, place.region);
    return true;
}

bool link_check_signal(struct link *link, struct net_place place, struct extent extent)
{
    return link_check_place(link, place, sizeof(uint64_t), extent) &&
           ((!extent.of_device && (extent.address + place.offset) % sizeof(uint64_t) == 0) ||
            link_fail(link,
                      "the signal at offset %" PRIu64 " of region %" PRIu32 " is not an aligned word of host memory",
                      place.offset, place.region));
}

struct piece *link_expect(struct link *link, const struct notice *notice)
{
    struct region *region = notice->bytes ? region_find(link->net, notice->to.region) : NULL;
    struct region *signal_region = notice->signals ? region_find(link->net, notice->signal.region) : NULL;
    if (notice->lane > MAX_LANES || (notice->lane && !notice->bytes)) {
        link_fail(link, "it sent a garbled message");
        return NULL;
    }
    if ((notice->bytes && !link_check_place(link, notice->to, notice->bytes, region_extent(region))) ||
        (notice->signals && !link_check_signal(link, notice->signal, region_extent(signal_region))))
        return NULL;
    struct piece *piece = link_append(link);
    if (!piece) {
        link_fail_system(link, "cannot queue a put", ENOMEM);
        return NULL;
    }
    piece->notice = *notice;
    piece->region = region;
    piece->signal_region = signal_region;
    piece->data = region ? region->address + notice->to.offset : NULL;
    return piece;
}

static bool land(struct link *link, const struct piece *piece)
{
    const struct notice *notice = &piece->notice;
    const struct region *data = piece->region && piece->region->handler ? piece->region : NULL;
    const struct region *words = piece->signal_region, *handled = data ? data : words;
    const struct net_arrival arrival = {.offset = data ? notice->to.offset : 0,
                                        .bytes = data ? notice->bytes : 0,
                                        .signal =
                                            words ? (_Atomic uint64_t *)(words->address + notice->signal.offset) : NULL,
                                        .value = notice->value};
    if (handled && handled->handler)
        return handled->handler(handled->user, arrival) || link_fail_system(link, "cannot queue a put", ENOMEM);
    net_store_signal(arrival);
    return true;
}

bool link_settle(struct link *link)
{
    bool moved = false;
    while (link->first && piece_is_finished(link->first)) {
        if (link->outgoing)
            link->net->peers[link->peer].done += link->first->ends_put;
        else if (!land(link, link->first))
            break;
        drop_first(link);
        moved = true;
    }
    return moved;
}

/* ---- Short messages ---- */

bool link_say(struct link *link, const void *message, size_t bytes)
{
    const ssize_t sent = send(link->socket, message, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN)
        return link_fail_connection(link, errno);
    return sent == (ssize_t)bytes || link_fail(link, "it does not read its connection");
}

bool link_hear(struct link *link, void *message, size_t bytes)
{
    if (!link->readable)
        return false;
    const ssize_t waiting = recv(link->socket, message, bytes, MSG_DONTWAIT | MSG_PEEK);
    if (waiting < 0 && errno != EAGAIN)
        link->error = errno;
    link->readable = waiting == (ssize_t)bytes && recv(link->socket, message, bytes, MSG_DONTWAIT) == (ssize_t)bytes;
    return link->readable;
}
