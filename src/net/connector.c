#include "net/connector.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "sock/dial.h"
#include "sock/listener.h"

#define STEP_EVERY (100 * MILLISECOND)
#define STARVED_AFTER SECOND

struct pending_dial {
    struct pending_dial *next;
    struct net_link *link;
    int stream;
    uint64_t since;
    struct tcp_dial *dial;
};

struct peer_address {
    struct endpoint address;
    bool known;
};

struct connector {
    const struct net_options *options;
    struct link_set *links;
    int poller;
    connector_add_stream *add_stream;
    struct listener *listener;
    struct pending_dial *dials;
    uint64_t due;
    uint64_t starved_since; /* since when accepting has failed, or 0 */
    struct peer_address peers[];
};

static struct secret listener_secret(const struct connector *connector, int rank)
{
    return secret_derive(secret_derive_text(connector->options->secret, "data"), &rank, sizeof rank);
}

/* Each entry fires once, so none need be taken out when a handshake moves on or gives up. */
static void arm(struct connector *connector, const struct pollfd *polls, int count)
{
    for (int i = 0; i < count; i++) {
        struct epoll_event event = {polls[i].events | EPOLLONESHOT, {.ptr = connector}};
        if (epoll_ctl(connector->poller, EPOLL_CTL_MOD, polls[i].fd, &event) != 0)
            epoll_ctl(connector->poller, EPOLL_CTL_ADD, polls[i].fd, &event);
    }
}

static void hand_over(struct connector *connector, struct net_link *link, int stream, int socket)
{
    epoll_ctl(connector->poller, EPOLL_CTL_DEL, socket, NULL);
    if (stream)
        connector->add_stream(link, stream, socket);
    else
        link_attach(link, socket);
}

/* ---- Accepting ---- */

static struct net_link *link_for(struct connector *connector, const struct accepted *caller)
{
    if (caller->sender < 0 || caller->sender >= connector->options->ranks)
        return NULL;
    if (!caller->ticket)
        return link_create(connector->links, caller->sender, false);
    return caller->ticket <= MAX_STREAMS && connector->add_stream
               ? link_set_find(connector->links, caller->sender, false)
               : NULL;
}

/* Returns whether it needs another step soon. */
static bool accept_all(struct connector *connector)
{
    struct accepted caller;
    enum sock_result result;
    while ((result = listener_accept(connector->listener, &caller)) == SOCK_OK || result == SOCK_STRANGER) {
        struct net_link *link = result == SOCK_OK ? link_for(connector, &caller) : NULL;
        if (link)
            hand_over(connector, link, (int)caller.ticket, caller.connection);
        else
            sock_close(caller.connection);
    }
    if (result != SOCK_ERROR)
        connector->starved_since = 0;
    else if (!connector->starved_since)
        connector->starved_since = clock_now();
    else if (clock_now() - connector->starved_since >= STARVED_AFTER)
        link_set_fail_accept(connector->links);
    struct pollfd polls[LISTENER_MAX_POLLS];
    const int count = listener_polls(connector->listener, polls), starved = result == SOCK_ERROR;
    arm(connector, polls + starved, count - starved);
    return count > 1 || starved;
}

/* ---- Dialling ---- */

void connector_dial(struct connector *connector, struct net_link *link, int stream)
{
    struct pending_dial *pending = malloc(sizeof *pending);
    struct tcp_dial *dial =
        tcp_dial_start(&connector->peers[link->peer].address,
                       handshake_key(listener_secret(connector, link->peer), stream), stream, connector->options->rank);
    if (!pending || !dial) {
        free(pending);
        tcp_dial_end(dial);
        link_fail(link, "out of memory");
        return;
    }
    *pending = (struct pending_dial){connector->dials, link, stream, clock_now(), dial};
    connector->dials = pending;
    connector->due = 0;
}

/* Returns whether it goes on. */
static bool step_dial(struct connector *connector, struct pending_dial *pending)
{
    int socket = -1;
    const enum sock_result result = tcp_dial_step(pending->dial, &socket);
    if (result == SOCK_OK) {
        hand_over(connector, pending->link, pending->stream, socket);
        return false;
    }
    const uint64_t waited = clock_now() - pending->since;
    if (result == SOCK_AGAIN && waited < connector->options->timeout) {
        struct pollfd polls[TCP_DIAL_MAX_POLLS];
        arm(connector, polls, tcp_dial_polls(pending->dial, polls));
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

static void end_dial(struct pending_dial **place)
{
    struct pending_dial *pending = *place;
    *place = pending->next;
    tcp_dial_end(pending->dial);
    free(pending);
}

void connector_cancel(struct connector *connector, const struct net_link *link)
{
    for (struct pending_dial **place = &connector->dials; *place;) {
        if ((*place)->link == link)
            end_dial(place);
        else
            place = &(*place)->next;
    }
}

/* ---- Both ---- */

uint64_t connector_due(const struct connector *connector)
{
    return connector->due;
}

void connector_step(struct connector *connector)
{
    for (struct pending_dial **place = &connector->dials; *place;) {
        if (step_dial(connector, *place))
            place = &(*place)->next;
        else
            end_dial(place);
    }
    connector->due = accept_all(connector) || connector->dials ? clock_now() + STEP_EVERY : UINT64_MAX;
}

tutti_status connector_open(const struct net_options *options, struct link_set *links, int poller,
                            connector_add_stream *add_stream, struct endpoint *address, struct connector **opened)
{
    struct connector *connector = *opened = calloc(1, sizeof *connector + options->ranks * sizeof *connector->peers);
    if (!connector)
        return fail_system("cannot set up the network");
    *connector = (struct connector){options, links, poller, .add_stream = add_stream};
    return listener_open_tcp(listener_secret(connector, options->rank), address, &connector->listener);
}

void connector_close(struct connector *connector)
{
    if (connector)
        listener_close(connector->listener);
    free(connector);
}

void connector_add_peer(struct connector *connector, int peer, const struct endpoint *address)
{
    connector->peers[peer] = (struct peer_address){*address, true};
}

bool connector_knows(const struct connector *connector, int peer)
{
    return connector->peers[peer].known;
}
