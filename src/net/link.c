#include "net/link.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/log.h"
#include "sock/sock.h"

#define DRAIN_TIME (500 * MILLISECOND)
#define DRAIN_PASSES 20

/* Finding the links that are due takes a walk over all, so their times are multiples of this. */
#define WAKE_TOGETHER (100 * MILLISECOND)

/* Up to this size, copying a piece costs less than waiting for its acknowledgement. */
#define MOST_COPIED (64 * KIB)

/* ---- A link's life ---- */

struct net_link *link_create(struct transport *transport, int peer, bool outgoing)
{
    struct net_peer *other = &transport->peers[peer];
    if (other->links[outgoing] || other->ended[outgoing])
        return NULL;
    struct net_link *link = calloc(1, sizeof *link + transport->ops->link_bytes);
    if (!link)
        return NULL;
    struct net_link **place = &transport->links;
    while (outgoing && *place && !(*place)->outgoing)
        place = &(*place)->next;
    *link = (struct net_link){*place, NULL, transport, link + 1, peer, outgoing, .socket = -1};
    transport->incoming += !outgoing;
    return *place = other->links[outgoing] = link;
}

void link_watch(struct net_link *link, uint32_t events)
{
    if (events == link->events)
        return;
    struct epoll_event event = {events | EPOLLRDHUP, {.ptr = link}};
    const int change = !events ? EPOLL_CTL_DEL : link->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(link->transport->poller, change, link->socket, &event) == 0)
        link->events = events;
    else
        link_fail_system(link, "cannot watch the connection", errno);
}

void link_wake(struct net_link *link)
{
    if (link->is_busy)
        return;
    link->is_busy = true;
    link->next_busy = link->transport->busy;
    link->transport->busy = link;
}

void link_wake_after(struct net_link *link, uint64_t nanoseconds)
{
    if (link->due)
        return;
    link->due = round_up(clock_now() + nanoseconds, WAKE_TOGETHER);
    link->transport->due = least(link->transport->due, link->due);
}

void piece_drop_first(struct transport *transport, struct net_piece **list)
{
    struct net_piece *piece = *list;
    *list = piece->next;
    if (piece->is_copy)
        free(piece->data);
    piece->next = transport->spare;
    transport->spare = piece;
}

void link_close_socket(struct net_link *link)
{
    link_watch(link, 0);
    sock_close(link->socket);
    link->socket = -1;
    link->readable = link->hung_up = false;
}

void link_destroy(struct net_link *link)
{
    struct transport *transport = link->transport;
    link->over = true;
    transport->ops->stop(link);
    link_close_socket(link);
    while (link->first)
        piece_drop_first(transport, &link->first);
    while (link->retained)
        piece_drop_first(transport, &link->retained);
    struct net_link **busy = &transport->busy;
    while (link->is_busy && *busy != link)
        busy = &(*busy)->next_busy;
    if (link->is_busy)
        *busy = link->next_busy;
    if (transport->next_polled == link)
        transport->next_polled = link->next;
    struct net_link **place = &transport->links;
    while (*place != link)
        place = &(*place)->next;
    *place = link->next;
    transport->incoming -= !link->outgoing;
    transport->peers[link->peer].links[link->outgoing] = NULL;
    transport->peers[link->peer].ended[link->outgoing] = true;
    free(link);
}

/* ---- Faults ---- */

void link_record_failure(struct transport *transport, int peer, tutti_status status, const char *text)
{
    if (transport->peers[peer].failure != TUTTI_OK)
        return;
    transport->peers[peer].failure = status;
    transport->peers[peer].cause = strdup(text);
    transport->failures++;
}

static void fail_peer(struct transport *transport, int peer, bool outgoing, tutti_status status, const char *cause)
{
    char text[2 * STATUS_TEXT_BYTES];
    snprintf(text, sizeof text, "rank %d cannot %s rank %d over %s: %s", transport->options->rank,
             outgoing ? "send to" : "receive from", peer, transport->traits.name, cause);
    link_record_failure(transport, peer, status, text);
}

bool link_fail(struct net_link *link, const char *format, ...)
{
    char cause[STATUS_TEXT_BYTES];
    FORMAT_ARGUMENTS(cause, format);
    if (!link->over)
        fail_peer(link->transport, link->peer, link->outgoing, TUTTI_ERROR_PEER, cause);
    link->over = true;
    link_wake(link);
    return false;
}

bool link_fail_system(struct net_link *link, const char *what, int error)
{
    struct net_peer *peer = &link->transport->peers[link->peer];
    const bool descriptors = error == EMFILE || error == ENFILE;
    const bool is_first = !link->over && peer->failure == TUTTI_OK;
    if (descriptors)
        link_fail(link, "%s: rank %d has run out of file descriptors (see ulimit -n)", what,
                  link->transport->options->rank);
    else
        link_fail(link, "%s: %s", what, strerror(error));
    if (is_first && (descriptors || error == ENOMEM || error == EAGAIN || error == ENOBUFS || error == ENOSPC))
        peer->failure = TUTTI_ERROR_SYSTEM;
    return false;
}

static const char *describe_end(int error)
{
    if (error == ECONNRESET || error == EPIPE)
        return "the connection was reset";
    return error ? strerror(error) : "the connection was closed";
}

bool link_break(struct net_link *link, const char *format, ...)
{
    if (!link->broken)
        FORMAT_ARGUMENTS(link->cause, format);
    link->broken = true;
    link_wake(link);
    return false;
}

bool link_lose_connection(struct net_link *link, int error)
{
    link->error = error;
    return error ? link_break(link, "%s", describe_end(error))
                 : link_fail(link, "%s in the middle of a transfer", describe_end(0));
}

void link_end(struct net_link *link, bool cut_short)
{
    if (link->outgoing)
        link->transport->peers[link->peer].send_error = link->error;
    link_retire_pieces(link);
    if (link->first || cut_short)
        link_lose_connection(link, 0);
    link->over = true;
    link_wake(link);
}

bool link_has_drained(struct net_link *link, bool moved)
{
    if (!link->hung_up)
        return false;
    link_watch(link, 0);
    link->quiet_passes = moved ? 0 : (int)least(link->quiet_passes + 1, DRAIN_PASSES);
    if (link->quiet_passes <= 1)
        link->quiet_since = clock_now();
    return link->quiet_passes == DRAIN_PASSES && clock_now() - link->quiet_since > DRAIN_TIME;
}

bool link_is_overdue(struct net_link *link)
{
    const uint64_t waited = clock_now() - link->attached;
    if (waited > link->transport->options->timeout)
        link_fail(link, "it answers over TCP, but its adapter has not connected after %.3g s", (double)waited / SECOND);
    return link->over;
}

/* ---- Pieces ---- */

/* NULL if memory ran out, which fails the link. */
static struct net_piece *append_piece(struct net_link *link)
{
    struct transport *transport = link->transport;
    struct net_piece *piece = transport->spare ? transport->spare : calloc(1, sizeof *piece);
    if (!piece) {
        link_fail_system(link, "cannot queue a put", ENOMEM);
        return NULL;
    }
    transport->spare = piece->next;
    memset(piece, 0, sizeof *piece);
    *(link->first ? &link->last->next : &link->first) = piece;
    link->last = piece;
    piece->number = link->numbered++;
    if (link->outgoing && !link->unsent)
        link->unsent = piece;
    link_wake(link);
    return piece;
}

/* A piece is done when it has been copied, or else acknowledged. One that would take the copies past the link's share
 * of memory waits, and so frees them all.
 *
 * Nothing else is acknowledged. So while an acknowledgement is unread, all that is done has been delivered. That
 * matters when the sender exits: a socket that is closed with something unread drops what it has yet to send. */
static bool wants_ack(struct net_link *link, const struct piece_header *header)
{
    const uint64_t share = least(greatest(32 * MIB / link->transport->options->ranks, 16 * KIB), 256 * KIB);
    link->unacked_bytes += sizeof(struct net_piece) + header->bytes;
    if (!header->stream && header->bytes <= MOST_COPIED && link->unacked_bytes <= share)
        return false;
    link->unacked_bytes = 0;
    return true;
}

void link_request_ack(struct net_link *link)
{
    struct net_piece *piece = link->acked < link->numbered ? append_piece(link) : NULL;
    if (piece)
        piece->header.wants_ack = true;
}

bool link_awaits_ack(const struct net_link *link)
{
    const struct net_piece *piece = link->first;
    return link->outgoing && piece && piece->header.wants_ack && piece->number >= link->acked &&
           piece_is_finished(piece);
}

static void cut(struct net_link *link, const struct net_put *put, struct region *source)
{
    const struct striping *striping = &link->transport->striping;
    const bool spread = striping->streams && put->bytes >= striping->from;
    const uint64_t share =
        spread ? greatest(round_up(divide_up(put->bytes, striping->streams), 4 * KIB), striping->least_piece)
               : put->bytes;
    uint64_t at = 0;
    do {
        struct net_piece *piece = append_piece(link);
        if (!piece)
            return;
        const uint64_t bytes = least(least(share, striping->most_piece), put->bytes - at);
        piece->region = source;
        piece->data = source ? source->address + put->from.offset + at : NULL;
        piece->header.to.region = put->to.region;
        piece->header.to.offset = put->to.offset + at;
        piece->header.bytes = bytes;
        piece->header.stream = spread ? 1 + link->turn++ % striping->streams : 0;
        piece->header.wants_ack = link->transport->ops->retains && wants_ack(link, &piece->header);
        at += bytes;
    } while (at < put->bytes);
    link->last->ends_put = true;
    link->last->header.signals = put->signals;
    link->last->header.signal.region = put->signal.region;
    link->last->header.signal.offset = put->signal.offset;
    link->last->header.value = put->value;
}

void link_queue_put(struct transport *transport, int peer, const struct net_put *put, struct region *source)
{
    struct net_peer *other = &transport->peers[peer];
    struct net_link *link = other->links[true];
    other->queued++;
    if (link && !link->over)
        cut(link, put, source);
    else if (link || other->ended[true])
        fail_peer(transport, peer, true, TUTTI_ERROR_PEER, describe_end(other->send_error));
    else
        fail_peer(transport, peer, true, TUTTI_ERROR_SYSTEM, "out of memory");
}

static bool copy_data(struct net_link *link, struct net_piece *piece)
{
    if (!piece->region)
        return true;
    char *copy = malloc(piece->header.bytes);
    if (!copy)
        return link_fail_system(link, "cannot queue a put", ENOMEM);
    piece->data = memcpy(copy, piece->data, piece->header.bytes);
    piece->region = NULL;
    return piece->is_copy = true;
}

bool link_leave_region(struct net_link *link, const struct region *region)
{
    link_retire_pieces(link);
    const bool copies = link->outgoing && link->transport->ops->retains;
    for (struct net_piece *piece = link->first; piece; piece = piece->next)
        if ((piece->region == region || piece->signal_region == region) &&
            !(copies && piece_is_finished(piece) && copy_data(link, piece)))
            return false;
    return true;
}

struct remote_key link_describe_region(const struct region *region)
{
    if (!region)
        return (struct remote_key){0};
    return (struct remote_key){(uintptr_t)region->address, region->bytes, .exists = true, region->on_device};
}

static bool check_place(struct net_link *link, struct net_place place, uint64_t bytes, struct remote_key key)
{
    if (!key.exists)
        return link_fail(link, "a put names region %" PRIu32 ", which the receiver has not registered", place.region);
    if (!range_fits(place.offset, bytes, key.bytes))
        return link_fail(link,
                         "a put of %" PRIu64 " bytes at offset %" PRIu64 " does not fit the %" PRIu64
                         " bytes of region %" PRIu32,
                         bytes, place.offset, key.bytes, place.region);
    return true;
}

bool link_check_data(struct net_link *link, const struct piece_header *header, struct remote_key region)
{
    return check_place(link, header->to, header->bytes, region);
}

bool link_check_signal(struct net_link *link, const struct piece_header *header, struct remote_key region)
{
    const struct net_place place = header->signal;
    return check_place(link, place, sizeof(uint64_t), region) &&
           ((!region.of_device && (region.address + place.offset) % sizeof(uint64_t) == 0) ||
            link_fail(link,
                      "the signal at offset %" PRIu64 " of region %" PRIu32 " is not an aligned word of host memory",
                      place.offset, place.region));
}

struct net_piece *link_expect(struct net_link *link, const struct piece_header *header)
{
    struct region *region = header->bytes ? region_find(link->transport, header->to.region) : NULL;
    struct region *signal_region = header->signals ? region_find(link->transport, header->signal.region) : NULL;
    if (header->stream > MAX_STREAMS || (header->stream && !header->bytes)) {
        link_fail(link, "it sent a garbled message");
        return NULL;
    }
    if ((header->bytes && !link_check_data(link, header, link_describe_region(region))) ||
        (header->signals && !link_check_signal(link, header, link_describe_region(signal_region))))
        return NULL;
    struct net_piece *piece = append_piece(link);
    if (!piece)
        return NULL;
    piece->header = *header;
    piece->region = region;
    piece->signal_region = signal_region;
    piece->data = region ? region->address + header->to.offset : NULL;
    return piece;
}

static bool deliver(struct net_link *link, const struct net_piece *piece)
{
    const struct piece_header *header = &piece->header;
    const struct region *data = piece->region && piece->region->handler ? piece->region : NULL;
    const struct region *words = piece->signal_region, *handled = data ? data : words;
    const struct net_arrival arrival = {.offset = data ? header->to.offset : 0,
                                        .bytes = data ? header->bytes : 0,
                                        .signal =
                                            words ? (_Atomic uint64_t *)(words->address + header->signal.offset) : NULL,
                                        .value = header->value};
    if (handled && handled->handler)
        return handled->handler(handled->user, arrival) || link_fail_system(link, "cannot queue a put", ENOMEM);
    net_store_signal(arrival);
    return true;
}

/* The acknowledgement goes first, since the process may exit as soon as a signal is stored. */
static bool retire_received(struct net_link *link)
{
    uint64_t finished = 0;
    bool acks = false;
    for (const struct net_piece *piece = link->first; piece && piece_is_finished(piece); piece = piece->next) {
        finished = piece->number + 1;
        acks |= piece->header.wants_ack;
    }
    if (acks)
        link_send_control(link, &finished, sizeof finished);
    while (link->first && link->first->number < finished && deliver(link, link->first))
        piece_drop_first(link->transport, &link->first);
    return finished;
}

static bool retire_sent(struct net_link *link)
{
    struct transport *transport = link->transport;
    bool moved = false;
    while (link->retained && link->retained->number < link->acked)
        piece_drop_first(transport, &link->retained);
    for (struct net_piece *piece; (piece = link->first) && piece_is_finished(piece) && !link_awaits_ack(link);
         moved = true) {
        const bool retains = transport->ops->retains && piece->number >= link->acked;
        if (retains && !copy_data(link, piece))
            break;
        transport->peers[link->peer].done += piece->ends_put;
        if (!retains) {
            piece_drop_first(transport, &link->first);
            continue;
        }
        link->first = piece->next;
        piece->next = NULL;
        piece->ends_put = false;
        *(link->retained ? &link->last_retained->next : &link->retained) = piece;
        link->last_retained = piece;
    }
    return moved;
}

bool link_retire_pieces(struct net_link *link)
{
    return link->outgoing ? retire_sent(link) : retire_received(link);
}

/* ---- Short messages ---- */

static bool can_talk(const struct net_link *link)
{
    return link->socket >= 0 && !link->broken && !link->awaits_greeting;
}

bool link_send_control(struct net_link *link, const void *message, size_t bytes)
{
    if (!can_talk(link))
        return false;
    const ssize_t sent = send(link->socket, message, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN)
        return link_lose_connection(link, errno);
    return sent == (ssize_t)bytes || link_fail(link, "it does not read its connection");
}

bool link_receive_whole(struct net_link *link, void *message, size_t bytes)
{
    if (!link->readable)
        return false;
    const ssize_t waiting = recv(link->socket, message, bytes, MSG_DONTWAIT | MSG_PEEK);
    int error = waiting < 0 && errno != EAGAIN ? errno : 0;
    link->readable = waiting == (ssize_t)bytes && recv(link->socket, message, bytes, MSG_DONTWAIT) == (ssize_t)bytes;
    if (!link->readable && waiting > 0)
        getsockopt(link->socket, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return error ? link_lose_connection(link, error) : link->readable;
}

bool link_receive_control(struct net_link *link, void *message, size_t bytes)
{
    return can_talk(link) && link_receive_whole(link, message, bytes);
}

void link_take_acks(struct net_link *link)
{
    link->readable |= link_awaits_ack(link);
    for (uint64_t count; link_receive_control(link, &count, sizeof count); link->acked = count) {
        if (count < link->acked || count > (link->unsent ? link->unsent->number : link->numbered)) {
            link_fail(link, "it sent a garbled message");
            return;
        }
    }
}
