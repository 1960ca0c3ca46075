#include "net/connector.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "net/resume.h"
#include "sock/dial.h"
#include "sock/listener.h"

#define STEP_EVERY (100 * MILLISECOND)
#define STARVED_AFTER SECOND

/* Between the tries of a dial. */
#define SHORTEST_PAUSE (10 * MILLISECOND)
#define LONGEST_PAUSE SECOND

struct pending_dial {
    struct pending_dial *next;
    struct net_link *link;
    int stream;
    uint64_t since, not_before;
    struct tcp_dial *dial; /* NULL between tries */
};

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
    link->is_refused = false;
    if (stream)
        link->transport->ops->add_stream(link, stream, socket);
    else
        resume_attach(link, socket);
}

/* ---- Accepting ---- */

/* A stream's note is the epoch of the connection that it belongs to. */
static void admit(struct transport *transport, const struct accepted *caller)
{
    const bool is_rank = caller->sender >= 0 && caller->sender < transport->options->ranks;
    struct net_link *link = is_rank ? transport->peers[caller->sender].links[false] : NULL;
    uint64_t epoch;
    memcpy(&epoch, caller->note, sizeof epoch);
    if (is_rank && !link && !caller->ticket)
        link = link_create(transport, caller->sender, false);
    const bool is_known = link && !link->over && caller->ticket <= (transport->ops->add_stream ? MAX_STREAMS : 0);
    if (is_known && (!caller->ticket || (epoch == link->epoch && link->started))) {
        hand_over(link, (int)caller->ticket, caller->connection);
        return;
    }
    if (is_known)
        sock_reset_on_close(caller->connection);
    sock_close(caller->connection);
}

/* With errno. The caller's rank is unknown, so the failure is under our own. */
static void fail_accept(struct transport *transport)
{
    char text[STATUS_TEXT_BYTES];
    const int rank = transport->options->rank;
    snprintf(text, sizeof text, "rank %d cannot accept a connection: %m%s", rank,
             errno == EMFILE ? " (raise ulimit -n)" : "");
    link_record_failure(transport, rank, TUTTI_ERROR_SYSTEM, text);
}

/* Returns whether it needs another step soon. */
static bool accept_all(struct transport *transport)
{
    struct connector *connector = &transport->connector;
    struct accepted caller;
    enum sock_result result;
    while ((result = listener_accept(connector->listener, &caller)) == SOCK_OK || result == SOCK_STRANGER) {
        if (result == SOCK_OK)
            admit(transport, &caller);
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

/* ---- Dialling ---- */

void connector_dial(struct net_link *link, int stream)
{
    struct connector *connector = &link->transport->connector;
    struct pending_dial *pending = malloc(sizeof *pending);
    if (!pending) {
        link_fail(link, "out of memory");
        return;
    }
    const uint64_t now = clock_now(), pause = stream ? 0 : least(link->fruitless * MILLISECOND, STEP_EVERY);
    *pending = (struct pending_dial){connector->dials, link, stream, now, .not_before = now + pause};
    connector->dials = pending;
    connector->due = 0;
}

static void end_dial(struct pending_dial **place)
{
    struct pending_dial *pending = *place;
    *place = pending->next;
    tcp_dial_end(pending->dial);
    free(pending);
}

void connector_cancel(struct net_link *link)
{
    for (struct pending_dial **place = &link->transport->connector.dials; *place;) {
        if ((*place)->link == link)
            end_dial(place);
        else
            place = &(*place)->next;
    }
}

static bool start_dial(const struct transport *transport, struct pending_dial *pending)
{
    const struct net_link *link = pending->link;
    const struct secret key = handshake_key(listener_secret(transport, link->peer), pending->stream);
    pending->dial =
        tcp_dial_start(&transport->peers[link->peer].address, key, pending->stream, transport->options->rank);
    if (pending->dial)
        tcp_dial_note(pending->dial, &link->epoch, sizeof link->epoch);
    return pending->dial;
}

static bool fail_dial(const struct pending_dial *pending, enum sock_result result, uint64_t waited)
{
    char tried[TCP_TRIED_BYTES];
    tcp_dial_tried(pending->dial, tried);
    if (result == SOCK_AGAIN)
        return link_fail(pending->link, "no connection after %.3g s; tried %s", (double)waited / SECOND, tried);
    return link_fail(pending->link, "%s; tried %s",
                     result == SOCK_ERROR ? "no address of it can be reached (NCCL_SOCKET_IFNAME picks them)"
                                          : "it does not listen",
                     tried);
}

/* Returns whether it goes on. */
static bool step_dial(struct transport *transport, struct pending_dial *pending)
{
    if (clock_now() < pending->not_before)
        return true;
    if (!pending->dial && !start_dial(transport, pending))
        return link_fail(pending->link, "out of memory");
    int socket = -1;
    const enum sock_result result = tcp_dial_step(pending->dial, &socket);
    if (result == SOCK_OK) {
        hand_over(pending->link, pending->stream, socket);
        return false;
    }
    const uint64_t now = clock_now(), waited = now - pending->since;
    const bool has_time = waited < transport->options->timeout;
    if (result == SOCK_AGAIN && has_time) {
        struct pollfd polls[TCP_DIAL_MAX_POLLS];
        arm(transport, polls, tcp_dial_polls(pending->dial, polls));
        return true;
    }
    const int error = tcp_dial_error(pending->dial);
    if (error == EMFILE || error == ENFILE)
        return link_fail_system(pending->link, "cannot make a socket", error);
    struct net_link *link = pending->link;
    link->is_refused = error == ECONNREFUSED;
    if (!link->attached || !has_time || transport->peers[link->peer].is_gone)
        return fail_dial(pending, result, waited);
    tcp_dial_end(pending->dial);
    pending->dial = NULL;
    pending->not_before = now + least(greatest(waited, SHORTEST_PAUSE), LONGEST_PAUSE);
    return true;
}

void connector_step(struct transport *transport)
{
    uint64_t due = UINT64_MAX;
    for (struct pending_dial **place = &transport->connector.dials; *place;) {
        if (!step_dial(transport, *place)) {
            end_dial(place);
            continue;
        }
        due = least(due, (*place)->dial ? clock_now() + STEP_EVERY : (*place)->not_before);
        place = &(*place)->next;
    }
    transport->connector.due = accept_all(transport) ? least(due, clock_now() + STEP_EVERY) : due;
}

tutti_status connector_open(struct transport *transport, struct endpoint *address)
{
    return listener_open_tcp(listener_secret(transport, transport->options->rank), address,
                             &transport->connector.listener);
}
