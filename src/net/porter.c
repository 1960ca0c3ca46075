#include "net/porter.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "sock/dial.h"
#include "sock/listener.h"

#define STEP_EVERY (100 * MILLISECOND)
#define STARVED_AFTER SECOND

struct call {
    struct call *next;
    struct link *link;
    int lane;
    uint64_t since;
    struct tcp_dial *dial;
};

struct porter {
    struct tcp_door *door;
    struct call *calls;
    uint64_t due;
    uint64_t starved_since; /* or 0 */
};

static struct secret door_secret(const struct net *net, int rank)
{
    return secret_derive(secret_derive_text(net->options.secret, "data"), &rank, sizeof rank);
}

/* Each entry fires once, so none need be taken out when an opening moves on or gives up. */
static void arm(struct net *net, const struct pollfd *polls, int count)
{
    for (int i = 0; i < count; i++) {
        struct epoll_event event = {polls[i].events | EPOLLONESHOT, {.ptr = net->porter}};
        if (epoll_ctl(net->poller, EPOLL_CTL_MOD, polls[i].fd, &event) != 0)
            epoll_ctl(net->poller, EPOLL_CTL_ADD, polls[i].fd, &event);
    }
}

static void hand_over(struct link *link, int lane, int socket)
{
    epoll_ctl(link->net->poller, EPOLL_CTL_DEL, socket, NULL);
    if (lane)
        link->net->transport->add_lane(link, lane, socket);
    else
        link_attach(link, socket);
    link->net->stirred = true;
}

/* ---- The door ---- */

static struct link *link_for(struct net *net, const struct tcp_caller *caller)
{
    if (caller->sender < 0 || caller->sender >= net->options.ranks)
        return NULL;
    struct peer *peer = &net->peers[caller->sender];
    if (caller->ticket)
        return caller->ticket <= MAX_LANES && net->transport->add_lane ? peer->in : NULL;
    return peer->in || peer->ended[false] ? NULL : link_create(net, caller->sender, false);
}

/* The caller is unknown, so the failure stands under this rank's own number. */
static void fail_to_accept(struct net *net)
{
    struct peer *self = &net->peers[net->options.rank];
    if (self->failed)
        return;
    self->failed = self->ran_out = true;
    net->failures++;
    if (asprintf(&self->failure, "rank %d cannot accept a connection: %m%s", net->options.rank,
                 errno == EMFILE ? " (raise ulimit -n)" : "") < 0)
        self->failure = NULL;
}

/* Returns whether it needs another step soon. */
static bool answer_door(struct net *net)
{
    struct porter *porter = net->porter;
    struct tcp_caller caller;
    enum sock_result result;
    while ((result = tcp_door_next(porter->door, &caller)) == SOCK_OK || result == SOCK_STRANGER) {
        struct link *link = result == SOCK_OK ? link_for(net, &caller) : NULL;
        if (link)
            hand_over(link, (int)caller.ticket, caller.connection);
        else
            tcp_close(caller.connection);
    }
    if (result != SOCK_ERROR)
        porter->starved_since = 0;
    else if (!porter->starved_since)
        porter->starved_since = clock_now();
    else if (clock_now() - porter->starved_since >= STARVED_AFTER)
        fail_to_accept(net);
    struct pollfd polls[TCP_DOOR_MAX_POLLS];
    const int count = tcp_door_polls(porter->door, polls), starved = result == SOCK_ERROR;
    arm(net, polls + starved, count - starved);
    return count > 1 || starved;
}

/* ---- Calls ---- */

void porter_dial(struct link *link, int lane)
{
    struct net *net = link->net;
    struct call *call = malloc(sizeof *call);
    struct tcp_dial *dial = tcp_dial_start(&net->peers[link->peer].address, tcp_key(door_secret(net, link->peer), lane),
                                           lane, net->options.rank);
    if (!call || !dial) {
        free(call);
        tcp_dial_end(dial);
        link_fail(link, "out of memory");
        return;
    }
    *call = (struct call){net->porter->calls, link, lane, clock_now(), dial};
    net->porter->calls = call;
    net->porter->due = net->next_look = 0;
}

/* Returns whether it goes on. */
static bool step_call(struct net *net, struct call *call)
{
    int socket = -1;
    const enum sock_result result = tcp_dial_step(call->dial, &socket);
    if (result == SOCK_OK) {
        hand_over(call->link, call->lane, socket);
        return false;
    }
    const uint64_t waited = clock_now() - call->since;
    if (result == SOCK_AGAIN && waited < net->options.patience) {
        struct pollfd polls[TCP_DIAL_MAX_POLLS];
        arm(net, polls, tcp_dial_polls(call->dial, polls));
        return true;
    }
    const int error = tcp_dial_error(call->dial);
    if (error == EMFILE || error == ENFILE)
        return link_fail_system(call->link, "cannot make a socket", error);
    char tried[TCP_TRIED_BYTES];
    tcp_dial_tried(call->dial, tried);
    if (result == SOCK_AGAIN)
        return link_fail(call->link, "no connection after %.3g s; tried %s", (double)waited / SECOND, tried);
    return link_fail(call->link, "%s; tried %s",
                     result == SOCK_ERROR ? "no address of it can be reached (NCCL_SOCKET_IFNAME picks them)"
                                          : "it does not listen",
                     tried);
}

static void end_call(struct call **place)
{
    struct call *call = *place;
    *place = call->next;
    tcp_dial_end(call->dial);
    free(call);
}

void porter_forget(struct link *link)
{
    for (struct call **place = &link->net->porter->calls; *place;) {
        if ((*place)->link == link)
            end_call(place);
        else
            place = &(*place)->next;
    }
}

/* ---- Both ---- */

uint64_t porter_due(const struct net *net)
{
    return net->porter->due;
}

void porter_step(struct net *net)
{
    struct porter *porter = net->porter;
    for (struct call **place = &porter->calls; *place;) {
        if (step_call(net, *place))
            place = &(*place)->next;
        else
            end_call(place);
    }
    porter->due = answer_door(net) || porter->calls ? clock_now() + STEP_EVERY : UINT64_MAX;
}

tutti_status porter_open(struct net *net, struct endpoint *address)
{
    if (!(net->porter = calloc(1, sizeof *net->porter)))
        return fail_system("cannot set up the network");
    return tcp_door_open(door_secret(net, net->options.rank), address, &net->porter->door);
}

void porter_close(struct net *net)
{
    if (net->porter)
        tcp_door_close(net->porter->door);
    free(net->porter);
}
