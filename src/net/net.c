#include "net/net.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "net/connector.h"
#include "net/resume.h"
#include "sock/listener.h"

/* How often a busy endpoint spends a system call on its sockets' events. */
#define POLL_SOCKETS_EVERY (100 * MICROSECOND)

/* How long peers get for an orderly end. Passes are counted, so that time in which we did not run is not. */
#define CLOSING_PASSES 250
#define RECONNECTING_PASSES 5000
#define CLOSING_NAP (200 * MICROSECOND)

struct net {
    struct net_options options;
    struct transport transport;
    bool active; /* something was queued or moved, and no idle pass has followed */
    uint64_t next_poll;
};

/* What a struct net_peer_info holds. */
struct endpoint_info {
    struct endpoint address;
    char network[64];
};

_Static_assert(sizeof(struct endpoint_info) <= sizeof(struct net_peer_info), "the peer info must fit");

/* ---- Opening and closing ---- */

static tutti_status choose_transport(struct net *net)
{
    static const struct transport_ops *const transports[] = {&plugin_transport, &verbs_transport, &tcp_transport};
    const char *wanted = net->options.only_tcp ? "Socket" : setting_text(SETTING_NET);
    char reasons[STATUS_TEXT_BYTES] = "";
    for (size_t i = 0; i < sizeof transports / sizeof *transports; i++) {
        net->transport = (struct transport){&net->options, .poller = net->transport.poller,
                                            .peers = net->transport.peers, .due = UINT64_MAX};
        const tutti_status status = transports[i]->open(&net->transport, wanted);
        if (status == TUTTI_OK)
            net->transport.ops = transports[i];
        else if (net->transport.state)
            transports[i]->close(&net->transport);
        if (status != TUTTI_ERROR_UNSUPPORTED)
            return status;
        log_info(LOG_NET, "NET: %s", net->transport.reason);
        snprintf(reasons + strlen(reasons), sizeof reasons - strlen(reasons), "%s%s", i ? "; " : "",
                 net->transport.reason);
    }
    return fail(TUTTI_ERROR_USAGE, "rank %d has no network for NCCL_NET=%.64s: %s", net->options.rank, wanted, reasons);
}

static tutti_status set_up(struct net *net, struct endpoint *address)
{
    struct transport *transport = &net->transport;
    if ((transport->poller = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        !(transport->peers = calloc(net->options.ranks, sizeof *transport->peers)))
        return fail_system("cannot set up the network");
    const tutti_status status = choose_transport(net);
    const struct striping *striping = &transport->striping;
    transport->traits.spread_bytes =
        transport->traits.kind != NET_TCP && striping->streams > 1 ? striping->streams * striping->least_piece : 0;
    return status == TUTTI_OK ? connector_open(transport, address) : status;
}

tutti_status net_open(const struct net_options *options, struct net **opened, struct net_peer_info *info)
{
    struct net *net = calloc(1, sizeof *net);
    if (!net)
        return fail_system("cannot set up the network");
    net->options = *options;
    net->options.slots = (int)greatest(options->slots, 1);
    struct endpoint_info own = {0};
    const tutti_status status = set_up(net, &own.address);
    if (status != TUTTI_OK) {
        net_close(net);
        return status;
    }
    char where[ADDRESS_TEXT_BYTES];
    log_info(LOG_INIT | LOG_NET, "NET: rank %d uses %s, and listens at %s", options->rank, net->transport.traits.name,
             endpoint_text(&own.address, where));
    memcpy(own.network, net->transport.traits.network, sizeof own.network);
    *info = (struct net_peer_info){0};
    memcpy(info, &own, sizeof own);
    *opened = net;
    return TUTTI_OK;
}

static void destroy_link(struct net_link *link)
{
    connector_cancel(link);
    link_destroy(link);
}

/* How many passes the links are worth. One whose pieces are acknowledged ends with its socket. */
static int count_closing_passes(const struct transport *transport, uint64_t since)
{
    int passes = 0;
    for (const struct net_link *link = transport->links; link; link = link->next) {
        const bool is_hopeless = link->is_refused || transport->peers[link->peer].is_gone;
        if (transport->ops->retains &&
            (!link->outgoing || !link->epoch || link->acked == link->numbered || is_hopeless))
            continue;
        passes =
            (int)greatest(passes, link->attached > since || (link->retained && !link->started) ? RECONNECTING_PASSES
                                                                                               : CLOSING_PASSES);
    }
    return passes;
}

static void close_links(struct net *net)
{
    const uint64_t since = clock_now();
    for (struct net_link *link = net->transport.links; link; link = link->next) {
        net->transport.ops->begin_close(link);
        link_wake(link);
    }
    for (int pass = 0; pass < count_closing_passes(&net->transport, since); pass++)
        if (!net_progress(net))
            clock_sleep(CLOSING_NAP);
    while (net->transport.links)
        destroy_link(net->transport.links);
}

void net_close(struct net *net)
{
    if (!net)
        return;
    close_links(net);
    while (net->transport.regions)
        net_deregister(net, net->transport.regions->number);
    listener_close(net->transport.connector.listener);
    if (net->transport.ops)
        net->transport.ops->close(&net->transport);
    for (struct net_piece *piece; (piece = net->transport.spare); free(piece))
        net->transport.spare = piece->next;
    for (int peer = 0; net->transport.peers && peer < net->options.ranks; peer++)
        free(net->transport.peers[peer].cause);
    free(net->transport.peers);
    if (net->transport.poller >= 0)
        close(net->transport.poller);
    free(net);
}

const struct net_traits *net_traits(const struct net *net)
{
    return &net->transport.traits;
}

tutti_status net_add_peer(struct net *net, int peer, const struct net_peer_info *info)
{
    struct endpoint_info theirs;
    memcpy(&theirs, info, sizeof theirs);
    if (strncmp(theirs.network, net->transport.traits.network, sizeof theirs.network) != 0)
        return fail(TUTTI_ERROR_USAGE,
                    "rank %d uses the network %s, but rank %d uses %.63s; NCCL_NET makes all ranks take the same one",
                    net->options.rank, net->transport.traits.network, peer, theirs.network);
    net->transport.peers[peer].address = theirs.address;
    net->transport.peers[peer].known = true;
    return TUTTI_OK;
}

void net_give_up(struct net *net, int peer)
{
    net->transport.peers[peer].is_gone = true;
}

bool net_has_given_up(const struct net *net, int peer)
{
    return net->transport.peers[peer].is_gone;
}

/* ---- Regions ---- */

tutti_status net_pin(struct net *net, struct net_region wanted, struct region **pinned)
{
    if (!wanted.address || !wanted.bytes)
        return fail(TUTTI_ERROR_INTERNAL, "a region of the network is empty");
    if (wanted.memory == NET_DEVICE && !net->transport.traits.gpu_direct)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s cannot register the GPU's memory", net->transport.traits.name);
    struct region *region = malloc(sizeof *region);
    if (!region)
        return fail_system("cannot register memory for the network");
    *region = (struct region){.bytes = wanted.bytes,
                              .address = wanted.address,
                              .on_device = wanted.memory == NET_DEVICE,
                              .handler = wanted.handler,
                              .user = wanted.user};
    const tutti_status status = net->transport.ops->pin ? net->transport.ops->pin(&net->transport, region) : TUTTI_OK;
    if (status == TUTTI_OK)
        *pinned = region;
    else
        free(region);
    return status;
}

static void release(struct net *net, struct region *region)
{
    if (net->transport.ops->unpin)
        net->transport.ops->unpin(&net->transport, region);
    free(region);
}

tutti_status net_publish(struct net *net, uint32_t number, struct region *pinned)
{
    if (region_find(&net->transport, number)) {
        release(net, pinned);
        return fail(TUTTI_ERROR_INTERNAL, "region %" PRIu32 " of the network is taken", number);
    }
    /* The first regions are the busiest, so they stay in front. */
    struct region **end = &net->transport.regions;
    while (*end)
        end = &(*end)->next;
    pinned->number = number;
    *end = pinned;
    return TUTTI_OK;
}

void net_deregister(struct net *net, uint32_t number)
{
    struct region **place = &net->transport.regions;
    while (*place && (*place)->number != number)
        place = &(*place)->next;
    struct region *region = *place;
    if (!region)
        return;
    for (struct net_link *link = net->transport.links, *next; link; link = next) {
        next = link->next;
        if (!link_leave_region(link, region)) {
            link_fail(link, "region %" PRIu32 " was deregistered in the middle of a put", number);
            destroy_link(link);
            net->active = true;
        }
    }
    *place = region->next;
    release(net, region);
}

/* ---- Puts ---- */

tutti_status net_put(struct net *net, int peer, const struct net_put *put)
{
    if (peer < 0 || peer >= net->options.ranks || !net->transport.peers[peer].known)
        return fail(TUTTI_ERROR_ARGUMENT, "rank %d has no way over the network to rank %d", net->options.rank, peer);
    struct region *source = put->bytes ? region_find(&net->transport, put->from.region) : NULL;
    if (put->bytes && (!source || !range_fits(put->from.offset, put->bytes, source->bytes)))
        return fail(TUTTI_ERROR_ARGUMENT,
                    "rank %d puts %" PRIu64 " bytes from offset %" PRIu64 " of its region %" PRIu32 ", which has %zu",
                    net->options.rank, put->bytes, put->from.offset, put->from.region, source ? source->bytes : 0);
    struct net_link *made = link_create(&net->transport, peer, true);
    if (made)
        connector_dial(made, 0);
    link_queue_put(&net->transport, peer, put, source);
    net->active = true;
    return TUTTI_OK;
}

uint64_t net_queued(const struct net *net, int peer)
{
    return net->transport.peers[peer].queued;
}

uint64_t net_done(const struct net *net, int peer)
{
    return net->transport.peers[peer].done;
}

uint32_t net_balance(const struct net *net, int peer)
{
    const struct net_link *in = net->transport.peers[peer].links[false], *out = net->transport.peers[peer].links[true];
    return (uint32_t)((out ? out->numbered + (out->first != NULL) : 0) - (in ? link_count_retired(in) : 0));
}

/* Under TCP, a socket may hold data after its hang-up. */
bool net_is_receiving_from(const struct net *net, int peer)
{
    const struct net_link *link = net->transport.peers[peer].links[false];
    return link && link->socket >= 0 && (!link->hung_up || net->transport.traits.kind == NET_TCP);
}

/* ---- Progress ---- */

static void poll_sockets(struct net *net)
{
    struct epoll_event events[64];
    const int count = epoll_wait(net->transport.poller, events, sizeof events / sizeof *events, 0);
    const uint64_t now = clock_now();
    bool for_connector = now >= net->transport.connector.due;
    for (int i = 0; i < count; i++) {
        struct net_link *link = events[i].data.ptr;
        if (events[i].data.ptr == &net->transport.connector) {
            for_connector = true;
        } else if (link) {
            link->readable |= !!(events[i].events & ~EPOLLOUT);
            /* A fault shows when the socket is read. */
            link->hung_up |= (events[i].events & (EPOLLRDHUP | EPOLLERR)) == EPOLLRDHUP;
            link_wake(link);
        }
    }
    const bool every_pass = net->transport.polls_above && net->transport.incoming > net->transport.polls_above;
    net->next_poll = for_connector || every_pass ? 0 : now + POLL_SOCKETS_EVERY;
    if (for_connector)
        connector_step(&net->transport);
}

static void wake_due_links(struct transport *transport, uint64_t now)
{
    transport->due = UINT64_MAX;
    for (struct net_link *link = transport->links; link; link = link->next) {
        if (link->due > now) {
            transport->due = least(transport->due, link->due);
        } else if (link->due) {
            link->due = 0;
            link->is_due = true;
            link_wake(link);
        }
    }
}

/* For a link that has been taken off the list of busy ones. Returns whether anything moved. */
static bool advance_link(struct net_link *link)
{
    const struct transport_ops *ops = link->transport->ops;
    bool moved = link->awaits_greeting && !link->over && !link->broken && resume_take_greeting(link);
    if (link->started && !link->over && !link->broken)
        moved |= ops->advance(link);
    if (link->broken && !link->over) {
        connector_cancel(link);
        resume_detach(link);
        if (link->outgoing)
            connector_dial(link, 0);
        moved = true;
    }
    link->is_busy = false;
    if (link->over) {
        destroy_link(link);
        return true;
    }
    if (link->started && ops->is_busy(link))
        link_wake(link);
    return moved;
}

bool net_progress(struct net *net)
{
    struct transport *transport = &net->transport;
    const uint64_t now = clock_now();
    if (now >= least(net->next_poll, transport->connector.due))
        poll_sockets(net);
    if (now >= transport->due)
        wake_due_links(transport, now);
    if (transport->ops->poll)
        transport->ops->poll(transport);
    bool moved = false;
    struct net_link *link = transport->busy;
    transport->busy = NULL;
    for (struct net_link *next; link; link = next) {
        next = link->next_busy;
        moved |= advance_link(link);
    }
    net->active = moved;
    return moved;
}

uint64_t net_prepare_sleep(struct net *net)
{
    const uint64_t longest = net->active ? 0 : net->transport.ops->prepare_sleep(&net->transport);
    if (!longest) {
        net->active = true;
        return 0;
    }
    const uint64_t now = clock_now(), due = least(net->transport.connector.due, net->transport.due);
    net->next_poll = 0;
    return least(longest, due == UINT64_MAX ? due : due - least(due, now));
}

int net_busy_links(const struct net *net)
{
    int count = 0;
    for (const struct net_link *link = net->transport.busy; link; link = link->next_busy)
        count++;
    return count;
}

int net_descriptor(const struct net *net)
{
    return net->transport.poller;
}

int net_failures(const struct net *net)
{
    return net->transport.failures;
}

const char *net_failure(const struct net *net, int peer)
{
    const struct net_peer *other = &net->transport.peers[peer];
    return other->cause || other->failure == TUTTI_OK ? other->cause : "the network failed, and memory ran out";
}

tutti_status net_failure_status(const struct net *net, int peer)
{
    return net->transport.peers[peer].failure;
}
