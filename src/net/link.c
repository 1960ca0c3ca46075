#include "net/link.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/error.h"
#include "sock/sock.h"

#define DRAIN_TIME (500 * MILLISECOND)
#define DRAIN_PASSES 20

struct peer_links {
    struct peer_progress progress;
    struct net_link *links[2]; /* by `outgoing` */
    bool ended[2];
    int send_error; /* the errno with which the outgoing link ended, or 0 */
};

struct link_set {
    struct link_set_options options;
    struct net_link *links;
    struct net_piece *spare;
    int failures, incoming;
    struct peer_links peers[];
};

/* ---- The set ---- */

struct link_set *link_set_create(const struct link_set_options *options)
{
    struct link_set *set = calloc(1, sizeof *set + options->net->ranks * sizeof *set->peers);
    if (set)
        set->options = *options;
    return set;
}

void link_set_destroy(struct link_set *set)
{
    if (!set)
        return;
    for (struct net_piece *next; set->spare; set->spare = next) {
        next = set->spare->next;
        free(set->spare);
    }
    for (int peer = 0; peer < set->options.net->ranks; peer++)
        free(set->peers[peer].progress.failure);
    free(set);
}

struct net_link *link_set_first(const struct link_set *set)
{
    return set->links;
}

struct net_link *link_set_find(const struct link_set *set, int peer, bool outgoing)
{
    return set->peers[peer].links[outgoing];
}

int link_set_incoming(const struct link_set *set)
{
    return set->incoming;
}

int link_set_failures(const struct link_set *set)
{
    return set->failures;
}

const struct peer_progress *link_set_progress(const struct link_set *set, int peer)
{
    return &set->peers[peer].progress;
}

/* ---- A link's life ---- */

struct net_link *link_create(struct link_set *set, int peer, bool outgoing)
{
    struct peer_links *other = &set->peers[peer];
    if (other->links[outgoing] || other->ended[outgoing])
        return NULL;
    struct net_link *link = calloc(1, sizeof *link + set->options.state_bytes);
    if (!link)
        return NULL;
    *link = (struct net_link){set->links, set->options.transport, link + 1, peer, outgoing, .socket = -1, .set = set};
    set->incoming += !outgoing;
    return set->links = other->links[outgoing] = link;
}

void link_attach(struct net_link *link, int socket)
{
    link->socket = socket;
    link->readable = true;
    link->attached = clock_now();
    link_watch(link, EPOLLIN);
}

void link_watch(struct net_link *link, uint32_t events)
{
    if (events == link->events)
        return;
    struct epoll_event event = {events | EPOLLRDHUP, {.ptr = link}};
    const int change = !events ? EPOLL_CTL_DEL : link->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(link->set->options.poller, change, link->socket, &event) == 0)
        link->events = events;
    else
        link_fail_system(link, "cannot watch the connection", errno);
}

static void drop_first(struct net_link *link)
{
    struct net_piece *piece = link->first;
    link->first = piece->next;
    piece->next = link->set->spare;
    link->set->spare = piece;
}

void link_destroy(struct net_link *link)
{
    struct link_set *set = link->set;
    link_watch(link, 0);
    sock_close(link->socket);
    while (link->first)
        drop_first(link);
    struct net_link **place = &set->links;
    while (*place != link)
        place = &(*place)->next;
    *place = link->next;
    set->incoming -= !link->outgoing;
    set->peers[link->peer].links[link->outgoing] = NULL;
    set->peers[link->peer].ended[link->outgoing] = true;
    free(link);
}

/* ---- Faults ---- */

/* Only a peer's first failure counts. */
static void record_failure(struct link_set *set, int peer, bool ran_out, const char *text)
{
    struct peer_progress *progress = &set->peers[peer].progress;
    if (progress->failed)
        return;
    progress->failed = true;
    progress->ran_out = ran_out;
    progress->failure = strdup(text);
    set->failures++;
}

static void fail_peer(struct link_set *set, int peer, bool outgoing, bool ran_out, const char *cause)
{
    char text[2 * STATUS_TEXT_BYTES];
    snprintf(text, sizeof text, "rank %d cannot %s rank %d over %s: %s", set->options.net->rank,
             outgoing ? "send to" : "receive from", peer, set->options.name, cause);
    record_failure(set, peer, ran_out, text);
}

void link_set_fail_accept(struct link_set *set)
{
    char text[STATUS_TEXT_BYTES];
    const int rank = set->options.net->rank;
    snprintf(text, sizeof text, "rank %d cannot accept a connection: %m%s", rank,
             errno == EMFILE ? " (raise ulimit -n)" : "");
    record_failure(set, rank, true, text);
}

bool link_fail(struct net_link *link, const char *format, ...)
{
    char cause[STATUS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (!link->over)
        fail_peer(link->set, link->peer, link->outgoing, false, cause);
    link->over = true;
    return false;
}

bool link_fail_system(struct net_link *link, const char *what, int error)
{
    struct peer_progress *peer = &link->set->peers[link->peer].progress;
    const bool descriptors = error == EMFILE || error == ENFILE;
    const bool is_first = !link->over && !peer->failed;
    if (descriptors)
        link_fail(link, "%s: rank %d has run out of file descriptors (see ulimit -n)", what,
                  link->set->options.net->rank);
    else
        link_fail(link, "%s: %s", what, strerror(error));
    if (is_first)
        peer->ran_out = descriptors || error == ENOMEM || error == EAGAIN || error == ENOBUFS || error == ENOSPC;
    return false;
}

static const char *describe_end(int error)
{
    if (error == ECONNRESET || error == EPIPE)
        return "the connection was reset";
    return error ? strerror(error) : "the connection was closed";
}

bool link_fail_connection(struct net_link *link, int error)
{
    return link_fail(link, "%s%s", describe_end(error), link->first || !error ? " in the middle of a transfer" : "");
}

void link_end(struct net_link *link, bool cut_short)
{
    if (!link->error && link->socket >= 0)
        getsockopt(link->socket, SOL_SOCKET, SO_ERROR, &link->error, &(socklen_t){sizeof link->error});
    if (link->outgoing)
        link->set->peers[link->peer].send_error = link->error;
    link_retire_pieces(link);
    if (link->first || cut_short)
        link_fail_connection(link, link->error);
    link->over = true;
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
    if (waited > link->set->options.net->timeout)
        link_fail(link, "it answers over TCP, but its adapter has not connected after %.3g s", (double)waited / SECOND);
    return link->over;
}

/* ---- Pieces ---- */

/* NULL if memory ran out, which fails the link. */
static struct net_piece *append_piece(struct net_link *link)
{
    struct link_set *set = link->set;
    struct net_piece *piece = set->spare ? set->spare : calloc(1, sizeof *piece);
    if (!piece) {
        link_fail_system(link, "cannot queue a put", ENOMEM);
        return NULL;
    }
    set->spare = piece->next;
    memset(piece, 0, sizeof *piece);
    *(link->first ? &link->last->next : &link->first) = piece;
    link->last = piece;
    if (link->outgoing && !link->unsent)
        link->unsent = piece;
    return piece;
}

static void cut(struct net_link *link, const struct net_put *put, struct region *source,
                const struct striping *striping)
{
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
        at += bytes;
    } while (at < put->bytes);
    link->last->ends_put = true;
    link->last->header.signals = put->signals;
    link->last->header.signal.region = put->signal.region;
    link->last->header.signal.offset = put->signal.offset;
    link->last->header.value = put->value;
}

void link_set_put(struct link_set *set, int peer, const struct net_put *put, struct region *source,
                  const struct striping *striping)
{
    struct peer_links *other = &set->peers[peer];
    struct net_link *link = other->links[true];
    other->progress.queued++;
    if (link && !link->over)
        cut(link, put, source, striping);
    else if (link || other->ended[true])
        fail_peer(set, peer, true, false, describe_end(other->send_error));
    else
        fail_peer(set, peer, true, true, "out of memory");
}

bool link_uses(const struct net_link *link, const struct region *region)
{
    const struct net_piece *piece = link->first;
    while (piece && piece->region != region && piece->signal_region != region)
        piece = piece->next;
    return piece;
}

struct region *link_region(const struct net_link *link, uint32_t number)
{
    return region_find(*link->set->options.regions, number);
}

bool link_check_place(struct net_link *link, struct net_place place, uint64_t bytes, struct region_extent extent)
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

bool link_check_signal(struct net_link *link, struct net_place place, struct region_extent extent)
{
    return link_check_place(link, place, sizeof(uint64_t), extent) &&
           ((!extent.of_device && (extent.address + place.offset) % sizeof(uint64_t) == 0) ||
            link_fail(link,
                      "the signal at offset %" PRIu64 " of region %" PRIu32 " is not an aligned word of host memory",
                      place.offset, place.region));
}

struct net_piece *link_expect(struct net_link *link, const struct piece_header *header)
{
    struct region *region = header->bytes ? link_region(link, header->to.region) : NULL;
    struct region *signal_region = header->signals ? link_region(link, header->signal.region) : NULL;
    if (header->stream > MAX_STREAMS || (header->stream && !header->bytes)) {
        link_fail(link, "it sent a garbled message");
        return NULL;
    }
    if ((header->bytes && !link_check_place(link, header->to, header->bytes, region_extent(region))) ||
        (header->signals && !link_check_signal(link, header->signal, region_extent(signal_region))))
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

bool link_retire_pieces(struct net_link *link)
{
    bool moved = false;
    while (link->first && piece_is_finished(link->first)) {
        if (link->outgoing)
            link->set->peers[link->peer].progress.done += link->first->ends_put;
        else if (!deliver(link, link->first))
            break;
        drop_first(link);
        moved = true;
    }
    return moved;
}

/* ---- Short messages ---- */

bool link_send_control(struct net_link *link, const void *message, size_t bytes)
{
    const ssize_t sent = send(link->socket, message, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN)
        return link_fail_connection(link, errno);
    return sent == (ssize_t)bytes || link_fail(link, "it does not read its connection");
}

bool link_receive_control(struct net_link *link, void *message, size_t bytes)
{
    if (!link->readable)
        return false;
    const ssize_t waiting = recv(link->socket, message, bytes, MSG_DONTWAIT | MSG_PEEK);
    if (waiting < 0 && errno != EAGAIN)
        link->error = errno;
    link->readable = waiting == (ssize_t)bytes && recv(link->socket, message, bytes, MSG_DONTWAIT) == (ssize_t)bytes;
    return link->readable;
}
