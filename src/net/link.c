#include "net/link.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "sock/dial.h"
#include "sock/listener.h"

#define DRAIN_TIME (500 * MILLISECOND)
#define DRAIN_PASSES 20
#define STEP_EVERY (100 * MILLISECOND)
#define STARVED_AFTER SECOND

struct pending_dial {
    struct pending_dial *next;
    struct net_link *link;
    int stream;
    uint64_t since;
    struct tcp_dial *dial;
};

/* ---- A link's life ---- */

/* A link is made only once. NULL if there is or has been one, or if memory ran out. */
static struct net_link *create_link(struct transport *transport, int peer, bool outgoing)
{
    struct net_peer *other = &transport->peers[peer];
    if (other->links[outgoing] || other->ended[outgoing])
        return NULL;
    struct net_link *link = calloc(1, sizeof *link + transport->ops->link_bytes);
    if (!link)
        return NULL;
    *link = (struct net_link){transport->links, transport, link + 1, peer, outgoing, .socket = -1};
    transport->incoming += !outgoing;
    return transport->links = other->links[outgoing] = link;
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

static void drop_first(struct net_link *link)
{
    struct net_piece *piece = link->first;
    link->first = piece->next;
    piece->next = link->transport->spare;
    link->transport->spare = piece;
}

static void end_dial(struct pending_dial **place)
{
    struct pending_dial *pending = *place;
    *place = pending->next;
    tcp_dial_end(pending->dial);
    free(pending);
}

void link_destroy(struct net_link *link)
{
    struct transport *transport = link->transport;
    for (struct pending_dial **dial = &transport->connector.dials; *dial;) {
        if ((*dial)->link == link)
            end_dial(dial);
        else
            dial = &(*dial)->next;
    }
    transport->ops->stop(link);
    link_watch(link, 0);
    sock_close(link->socket);
    while (link->first)
        drop_first(link);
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

/* Only a peer's first failure counts. */
static void record_failure(struct transport *transport, int peer, tutti_status status, const char *text)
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
    record_failure(transport, peer, status, text);
}

bool link_fail(struct net_link *link, const char *format, ...)
{
    char cause[STATUS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (!link->over)
        fail_peer(link->transport, link->peer, link->outgoing, TUTTI_ERROR_PEER, cause);
    link->over = true;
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

bool link_fail_connection(struct net_link *link, int error)
{
    return link_fail(link, "%s%s", describe_end(error), link->first || !error ? " in the middle of a transfer" : "");
}

void link_end(struct net_link *link, bool cut_short)
{
    if (!link->error && link->socket >= 0)
        getsockopt(link->socket, SOL_SOCKET, SO_ERROR, &link->error, &(socklen_t){sizeof link->error});
    if (link->outgoing)
        link->transport->peers[link->peer].send_error = link->error;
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
    if (link->outgoing && !link->unsent)
        link->unsent = piece;
    return piece;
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
    if (create_link(transport, peer, true))
        connector_dial(other->links[true], 0);
    struct net_link *link = other->links[true];
    other->queued++;
    if (link && !link->over)
        cut(link, put, source);
    else if (link || other->ended[true])
        fail_peer(transport, peer, true, TUTTI_ERROR_PEER, describe_end(other->send_error));
    else
        fail_peer(transport, peer, true, TUTTI_ERROR_SYSTEM, "out of memory");
}

bool link_uses(const struct net_link *link, const struct region *region)
{
    const struct net_piece *piece = link->first;
    while (piece && piece->region != region && piece->signal_region != region)
        piece = piece->next;
    return piece;
}

/* NULL is allowed. */
static struct remote_key describe_region(const struct region *region)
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

static bool check_signal(struct net_link *link, struct net_place place, struct remote_key key)
{
    return check_place(link, place, sizeof(uint64_t), key) &&
           ((!key.of_device && (key.address + place.offset) % sizeof(uint64_t) == 0) ||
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
    if ((header->bytes && !check_place(link, header->to, header->bytes, describe_region(region))) ||
        (header->signals && !check_signal(link, header->signal, describe_region(signal_region))))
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
            link->transport->peers[link->peer].done += link->first->ends_put;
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

/* ---- Remote keys ---- */

static const struct remote_key *find_key(struct net_link *link, uint32_t region)
{
    struct remote_keys *keys = &link->keys;
    for (uint64_t i = 0; i < least(keys->learned, REMOTE_KEYS); i++)
        if (keys->entries[i].region == region)
            return &keys->entries[i];
    if (!keys->asking)
        keys->asking = link_send_control(link, &region, sizeof region);
    return NULL;
}

bool link_find_keys(struct net_link *link, const struct net_piece *piece, const struct remote_key **to)
{
    const struct piece_header *header = &piece->header;
    struct remote_key answer; /* half of one must not reach the cache */
    if (link->keys.asking && link_receive_control(link, &answer, sizeof answer)) {
        link->keys.entries[link->keys.learned++ % REMOTE_KEYS] = answer;
        link->keys.asking = false;
    }
    const struct remote_key *signal = *to = NULL;
    return (!header->bytes ||
            ((*to = find_key(link, header->to.region)) && check_place(link, header->to, header->bytes, **to))) &&
           (!header->signals ||
            ((signal = find_key(link, header->signal.region)) && check_signal(link, header->signal, *signal)));
}

bool link_answer_keys(struct net_link *link)
{
    uint32_t number;
    if (!link_receive_control(link, &number, sizeof number))
        return false;
    const struct region *region = region_find(link->transport, number);
    struct remote_key answer = describe_region(region);
    answer.region = number;
    if (region)
        memcpy(answer.keys, region->keys, sizeof answer.keys);
    return link_send_control(link, &answer, sizeof answer);
}

/* ---- The connector ---- */

static struct secret listener_secret(const struct transport *transport, int rank)
{
    return secret_derive(secret_derive_text(transport->options->secret, "data"), &rank, sizeof rank);
}

/* Each entry fires once, so none need be taken out when a handshake moves on or gives up. */
static void arm(struct transport *transport, const struct pollfd *polls, int count)
{
    for (int i = 0; i < count; i++) {
        struct epoll_event event = {polls[i].events | EPOLLONESHOT, {.ptr = &transport->connector}};
        if (epoll_ctl(transport->poller, EPOLL_CTL_MOD, polls[i].fd, &event) != 0)
            epoll_ctl(transport->poller, EPOLL_CTL_ADD, polls[i].fd, &event);
    }
}

/* The connection has proved the secret. */
static void hand_over(struct net_link *link, int stream, int socket)
{
    epoll_ctl(link->transport->poller, EPOLL_CTL_DEL, socket, NULL);
    if (stream) {
        link->transport->ops->add_stream(link, stream, socket);
        return;
    }
    link->socket = socket;
    link->readable = true;
    link->attached = clock_now();
    link_watch(link, EPOLLIN);
}

static struct net_link *link_for(struct transport *transport, const struct accepted *caller)
{
    if (caller->sender < 0 || caller->sender >= transport->options->ranks)
        return NULL;
    if (!caller->ticket)
        return create_link(transport, caller->sender, false);
    return caller->ticket <= MAX_STREAMS && transport->ops->add_stream ? transport->peers[caller->sender].links[false]
                                                                       : NULL;
}

/* With errno. The caller's rank is unknown, so the failure is under our own. */
static void fail_accept(struct transport *transport)
{
    char text[STATUS_TEXT_BYTES];
    const int rank = transport->options->rank;
    snprintf(text, sizeof text, "rank %d cannot accept a connection: %m%s", rank,
             errno == EMFILE ? " (raise ulimit -n)" : "");
    record_failure(transport, rank, TUTTI_ERROR_SYSTEM, text);
}

/* Returns whether it needs another step soon. */
static bool accept_all(struct transport *transport)
{
    struct connector *connector = &transport->connector;
    struct accepted caller;
    enum sock_result result;
    while ((result = listener_accept(connector->listener, &caller)) == SOCK_OK || result == SOCK_STRANGER) {
        struct net_link *link = result == SOCK_OK ? link_for(transport, &caller) : NULL;
        if (link)
            hand_over(link, (int)caller.ticket, caller.connection);
        else
            sock_close(caller.connection);
    }
    if (result != SOCK_ERROR)
        connector->starved_since = 0;
    else if (!connector->starved_since)
        connector->starved_since = clock_now();
    else if (clock_now() - connector->starved_since >= STARVED_AFTER)
        fail_accept(transport);
    struct pollfd polls[LISTENER_MAX_POLLS];
    const int count = listener_polls(connector->listener, polls), starved = result == SOCK_ERROR;
    arm(transport, polls + starved, count - starved);
    return count > 1 || starved;
}

void connector_dial(struct net_link *link, int stream)
{
    struct transport *transport = link->transport;
    struct pending_dial *pending = malloc(sizeof *pending);
    struct tcp_dial *dial =
        tcp_dial_start(&transport->peers[link->peer].address,
                       handshake_key(listener_secret(transport, link->peer), stream), stream, transport->options->rank);
    if (!pending || !dial) {
        free(pending);
        tcp_dial_end(dial);
        link_fail(link, "out of memory");
        return;
    }
    *pending = (struct pending_dial){transport->connector.dials, link, stream, clock_now(), dial};
    transport->connector.dials = pending;
    transport->connector.due = 0;
}

/* Returns whether it goes on. */
static bool step_dial(struct transport *transport, struct pending_dial *pending)
{
    int socket = -1;
    const enum sock_result result = tcp_dial_step(pending->dial, &socket);
    if (result == SOCK_OK) {
        hand_over(pending->link, pending->stream, socket);
        return false;
    }
    const uint64_t waited = clock_now() - pending->since;
    if (result == SOCK_AGAIN && waited < transport->options->timeout) {
        struct pollfd polls[TCP_DIAL_MAX_POLLS];
        arm(transport, polls, tcp_dial_polls(pending->dial, polls));
        return true;
    }
    const int error = tcp_dial_error(pending->dial);
    if (error == EMFILE || error == ENFILE)
        return link_fail_system(pending->link, "cannot make a socket", error);
    char tried[TCP_TRIED_BYTES];
    tcp_dial_tried(pending->dial, tried);
    if (result == SOCK_AGAIN)
        return link_fail(pending->link, "no connection after %.3g s; tried %s", (double)waited / SECOND, tried);
    return link_fail(pending->link, "%s; tried %s",
                     result == SOCK_ERROR ? "no address of it can be reached (NCCL_SOCKET_IFNAME picks them)"
                                          : "it does not listen",
                     tried);
}

void connector_step(struct transport *transport)
{
    for (struct pending_dial **place = &transport->connector.dials; *place;) {
        if (step_dial(transport, *place))
            place = &(*place)->next;
        else
            end_dial(place);
    }
    transport->connector.due =
        accept_all(transport) || transport->connector.dials ? clock_now() + STEP_EVERY : UINT64_MAX;
}

tutti_status connector_open(struct transport *transport, struct endpoint *address)
{
    return listener_open_tcp(listener_secret(transport, transport->options->rank), address,
                             &transport->connector.listener);
}
