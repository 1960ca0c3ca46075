#include "net/net.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "net/transport.h"

/* How often a busy endpoint spends a system call on its sockets' events. */
#define POLL_SOCKETS_EVERY (100 * MICROSECOND)

/* How long peers get for an orderly end. Passes are counted, so that time in which we did not run is not. */
#define CLOSING_PASSES 250
#define CLOSING_NAP (200 * MICROSECOND)

struct net {
    struct net_options options;
    const struct transport_ops *ops; /* NULL until one has opened */
    struct transport transport;
    int poller; /* an epoll set, whose entries point to a link, to the connector or to nothing */
    struct link_set *links;
    struct connector *connector;
    struct region *regions;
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
    const char *wanted = setting_text(SETTING_NET);
    char reasons[STATUS_TEXT_BYTES] = "";
    for (size_t i = 0; i < sizeof transports / sizeof *transports; i++) {
        char reason[REASON_BYTES] = "";
        net->transport = (struct transport){&net->options, .poller = net->poller};
        const tutti_status status = transports[i]->open(&net->transport, wanted, reason);
        if (status == TUTTI_OK)
            net->ops = transports[i];
        if (status != TUTTI_ERROR_UNSUPPORTED)
            return status;
        log_info(LOG_NET, "NET: %s", reason);
        snprintf(reasons + strlen(reasons), sizeof reasons - strlen(reasons), "%s%s", i ? "; " : "", reason);
    }
    return fail(TUTTI_ERROR_USAGE, "rank %d has no network for NCCL_NET=%.64s: %s", net->options.rank, wanted, reasons);
}

static tutti_status set_up(struct net *net, struct endpoint_info *info)
{
    net->poller = epoll_create1(EPOLL_CLOEXEC);
    if (net->poller < 0)
        return fail_system("cannot set up the network");
    tutti_status status = choose_transport(net);
    if (status != TUTTI_OK)
        return status;
    net->links = net->transport.links = link_set_create(&(struct link_set_options){
        &net->options, net->transport.traits.name, &net->transport, net->ops->link_bytes, &net->regions, net->poller});
    if (!net->links)
        return fail_system("cannot set up the network");
    status =
        connector_open(&net->options, net->links, net->poller, net->ops->add_stream, &info->address, &net->connector);
    net->transport.connector = net->connector;
    return status;
}

tutti_status net_open(const struct net_options *options, struct net **opened, struct net_peer_info *info)
{
    struct net *net = calloc(1, sizeof *net);
    if (!net)
        return fail_system("cannot set up the network");
    net->options = *options;
    net->options.slots = (int)greatest(options->slots, 1);
    struct endpoint_info own = {0};
    const tutti_status status = set_up(net, &own);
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

static void close_link(struct net *net, struct net_link *link)
{
    connector_cancel(net->connector, link);
    net->ops->stop(link);
    link_destroy(link);
}

static void close_links(struct net *net)
{
    if (net->ops->begin_close) {
        for (struct net_link *link = link_set_first(net->links); link; link = link->next)
            net->ops->begin_close(link);
        for (int pass = 0; link_set_first(net->links) && pass < CLOSING_PASSES; pass++)
            if (!net_progress(net))
                clock_sleep(CLOSING_NAP);
    }
    while (link_set_first(net->links))
        close_link(net, link_set_first(net->links));
}

void net_close(struct net *net)
{
    if (!net)
        return;
    if (net->links)
        close_links(net);
    while (net->regions)
        net_deregister(net, net->regions->number);
    connector_close(net->connector);
    if (net->ops)
        net->ops->close(&net->transport);
    link_set_destroy(net->links);
    if (net->poller >= 0)
        close(net->poller);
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
    connector_add_peer(net->connector, peer, &theirs.address);
    return TUTTI_OK;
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
    const tutti_status status = net->ops->pin ? net->ops->pin(&net->transport, region) : TUTTI_OK;
    if (status == TUTTI_OK)
        *pinned = region;
    else
        free(region);
    return status;
}

static void release(struct net *net, struct region *region)
{
    if (net->ops->unpin)
        net->ops->unpin(&net->transport, region);
    free(region);
}

tutti_status net_publish(struct net *net, uint32_t number, struct region *pinned)
{
    if (region_find(net->regions, number)) {
        release(net, pinned);
        return fail(TUTTI_ERROR_INTERNAL, "region %" PRIu32 " of the network is taken", number);
    }
    /* The first regions are the busiest, so they stay in front. */
    struct region **end = &net->regions;
    while (*end)
        end = &(*end)->next;
    pinned->number = number;
    *end = pinned;
    return TUTTI_OK;
}

void net_deregister(struct net *net, uint32_t number)
{
    struct region **place = &net->regions;
    while (*place && (*place)->number != number)
        place = &(*place)->next;
    struct region *region = *place;
    if (!region)
        return;
    for (struct net_link *link = link_set_first(net->links), *next; link; link = next) {
        next = link->next;
        link_retire_pieces(link);
        if (link_uses(link, region)) {
            link_fail(link, "region %" PRIu32 " was deregistered in the middle of a put", number);
            close_link(net, link);
        }
    }
    *place = region->next;
    release(net, region);
}

/* ---- Puts ---- */

tutti_status net_put(struct net *net, int peer, const struct net_put *put)
{
    if (peer < 0 || peer >= net->options.ranks || !connector_knows(net->connector, peer))
        return fail(TUTTI_ERROR_ARGUMENT, "rank %d has no way over the network to rank %d", net->options.rank, peer);
    struct region *source = put->bytes ? region_find(net->regions, put->from.region) : NULL;
    if (put->bytes && (!source || !range_fits(put->from.offset, put->bytes, source->bytes)))
        return fail(TUTTI_ERROR_ARGUMENT,
                    "rank %d puts %" PRIu64 " bytes from offset %" PRIu64 " of its region %" PRIu32 ", which has %zu",
                    net->options.rank, put->bytes, put->from.offset, put->from.region, source ? source->bytes : 0);
    struct net_link *new_link = link_create(net->links, peer, true);
    if (new_link)
        connector_dial(net->connector, new_link, 0);
    link_set_put(net->links, peer, put, source, &net->transport.striping);
    net->active = true;
    return TUTTI_OK;
}

uint64_t net_queued(const struct net *net, int peer)
{
    return link_set_progress(net->links, peer)->queued;
}

uint64_t net_done(const struct net *net, int peer)
{
    return link_set_progress(net->links, peer)->done;
}

/* Under TCP, a link's streams may hold data after its socket has ended. */
bool net_is_receiving_from(const struct net *net, int peer)
{
    const struct net_link *link = link_set_find(net->links, peer, false);
    return link && (!link->hung_up || net->transport.traits.kind == NET_TCP);
}

/* ---- Progress ---- */

static void poll_sockets(struct net *net)
{
    struct epoll_event events[64];
    const int count = epoll_wait(net->poller, events, sizeof events / sizeof *events, 0);
    const uint64_t now = clock_now();
    bool for_connector = now >= connector_due(net->connector);
    for (int i = 0; i < count; i++) {
        struct net_link *link = events[i].data.ptr;
        if (events[i].data.ptr == net->connector) {
            for_connector = true;
        } else if (link) {
            link->readable |= !!(events[i].events & ~EPOLLOUT);
            link->hung_up |= !!(events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR));
        }
    }
    net->next_poll = for_connector || net->transport.polls_sockets ? 0 : now + POLL_SOCKETS_EVERY;
    if (for_connector)
        connector_step(net->connector);
}

bool net_progress(struct net *net)
{
    if (clock_now() >= least(net->next_poll, connector_due(net->connector)))
        poll_sockets(net);
    if (net->ops->poll)
        net->ops->poll(&net->transport);
    bool moved = false;
    for (struct net_link *link = link_set_first(net->links), *next; link; link = next) {
        next = link->next;
        if (link->socket >= 0 && !link->over)
            moved |= net->ops->advance(link);
        if (link->over) {
            close_link(net, link);
            moved = true;
        }
    }
    net->active = moved;
    return moved;
}

uint64_t net_prepare_sleep(struct net *net)
{
    if (net->active)
        return 0;
    const uint64_t now = clock_now(), due = connector_due(net->connector);
    net->next_poll = 0;
    return least(net->ops->prepare_sleep(&net->transport), due == UINT64_MAX ? due : due - least(due, now));
}

int net_descriptor(const struct net *net)
{
    return net->poller;
}

int net_failures(const struct net *net)
{
    return link_set_failures(net->links);
}

const char *net_failure(const struct net *net, int peer)
{
    const struct peer_progress *other = link_set_progress(net->links, peer);
    return other->failure ? other->failure : other->failed ? "the network failed, and memory ran out" : NULL;
}

tutti_status net_failure_status(const struct net *net, int peer)
{
    return link_set_progress(net->links, peer)->ran_out ? TUTTI_ERROR_SYSTEM : TUTTI_ERROR_PEER;
}
