/* The endpoint: choosing a transport, cutting puts into pieces, and the pass that moves them. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "net/porter.h"

/* How often a busy endpoint spends a system call on news of connections. */
#define LOOK_EVERY (100 * MICROSECOND)

struct card {
    struct endpoint address;
    char network[64];
};

_Static_assert(sizeof(struct card) <= sizeof(struct net_card), "the card must fit");

/* ---- Opening and closing ---- */

static tutti_status choose_transport(struct net *net)
{
    static const struct transport *const transports[] = {&plugin_transport, &verbs_transport, &tcp_transport};
    const char *wanted = setting_text(SETTING_NET);
    char absences[STATUS_TEXT_BYTES] = "";
    for (size_t i = 0; i < sizeof transports / sizeof *transports; i++) {
        char absence[ABSENCE_BYTES] = "";
        net->traits = (struct net_traits){0};
        const tutti_status status = transports[i]->open(net, wanted, absence);
        if (status == TUTTI_OK)
            net->transport = transports[i];
        if (status != TUTTI_ERROR_UNSUPPORTED)
            return status;
        log_info(LOG_NET, "NET: %s", absence);
        snprintf(absences + strlen(absences), sizeof absences - strlen(absences), "%s%s", i ? "; " : "", absence);
    }
    return fail(TUTTI_ERROR_USAGE, "rank %d has no network for NCCL_NET=%.64s: %s", net->options.rank, wanted,
                absences);
}

static tutti_status set_up(struct net *net, struct card *card)
{
    net->poller = epoll_create1(EPOLL_CLOEXEC);
    net->peers = calloc(net->options.ranks, sizeof *net->peers);
    if (net->poller < 0 || !net->peers)
        return fail_system("cannot set up the network");
    const tutti_status status = choose_transport(net);
    return status == TUTTI_OK ? porter_open(net, &card->address) : status;
}

tutti_status net_open(const struct net_options *options, struct net **opened, struct net_card *card)
{
    struct net *net = calloc(1, sizeof *net);
    if (!net)
        return fail_system("cannot set up the network");
    net->options = *options;
    net->options.slots = (int)greatest(options->slots, 1);
    struct card own = {0};
    const tutti_status status = set_up(net, &own);
    if (status != TUTTI_OK) {
        net_close(net);
        return status;
    }
    char where[ADDRESS_TEXT_BYTES];
    log_info(LOG_INIT | LOG_NET, "NET: rank %d uses %s, and listens at %s", options->rank, net->traits.name,
             endpoint_text(&own.address, where));
    memcpy(own.network, net->network, sizeof own.network);
    memcpy(net->traits.network, net->network, sizeof net->traits.network);
    *card = (struct net_card){0};
    memcpy(card, &own, sizeof own);
    *opened = net;
    return TUTTI_OK;
}

void net_close(struct net *net)
{
    if (!net)
        return;
    if (net->links && net->transport->take_leave)
        net->transport->take_leave(net);
    while (net->links)
        link_destroy(net->links);
    while (net->regions)
        net_deregister(net, net->regions->number);
    porter_close(net);
    if (net->transport)
        net->transport->close(net);
    for (struct piece *next; net->spare; net->spare = next) {
        next = net->spare->next;
        free(net->spare);
    }
    for (int peer = 0; net->peers && peer < net->options.ranks; peer++)
        free(net->peers[peer].failure);
    if (net->poller >= 0)
        close(net->poller);
    free(net->peers);
    free(net);
}

const struct net_traits *net_traits(const struct net *net)
{
    return &net->traits;
}

tutti_status net_meet(struct net *net, int peer, const struct net_card *card)
{
    struct card theirs;
    memcpy(&theirs, card, sizeof theirs);
    if (strncmp(theirs.network, net->network, sizeof theirs.network) != 0)
        return fail(TUTTI_ERROR_USAGE,
                    "rank %d uses the network %s, but rank %d uses %.63s; NCCL_NET makes all ranks take the same one",
                    net->options.rank, net->network, peer, theirs.network);
    net->peers[peer].address = theirs.address;
    net->peers[peer].met = true;
    return TUTTI_OK;
}

/* ---- Puts ---- */

static struct link *link_to(struct net *net, int peer)
{
    if (net->peers[peer].out)
        return net->peers[peer].out;
    struct link *link = net->peers[peer].ended[true] ? NULL : link_create(net, peer, true);
    if (link)
        porter_dial(link, 0);
    return link;
}

static void cut(struct link *link, const struct net_put *put, struct region *source)
{
    const struct net *net = link->net;
    const bool spread = net->lanes && put->bytes >= net->lane_from;
    const uint64_t share =
        spread ? greatest(round_up(divide_up(put->bytes, net->lanes), 4 * KIB), net->least_piece) : put->bytes;
    uint64_t at = 0;
    do {
        struct piece *piece = link_append(link);
        if (!piece) {
            link_fail_system(link, "cannot queue a put", ENOMEM);
            return;
        }
        const uint64_t bytes = least(least(share, net->most_piece), put->bytes - at);
        piece->region = source;
        piece->data = source ? source->address + put->from.offset + at : NULL;
        piece->notice.to.region = put->to.region;
        piece->notice.to.offset = put->to.offset + at;
        piece->notice.bytes = bytes;
        piece->notice.lane = spread ? 1 + link->turn++ % net->lanes : 0;
        at += bytes;
    } while (at < put->bytes);
    link->last->ends_put = true;
    link->last->notice.signals = put->signals;
    link->last->notice.signal.region = put->signal.region;
    link->last->notice.signal.offset = put->signal.offset;
    link->last->notice.value = put->value;
}

tutti_status net_put(struct net *net, int peer, const struct net_put *put)
{
    if (peer < 0 || peer >= net->options.ranks || !net->peers[peer].met)
        return fail(TUTTI_ERROR_ARGUMENT, "rank %d has no way over the network to rank %d", net->options.rank, peer);
    struct region *source = put->bytes ? region_find(net, put->from.region) : NULL;
    if (put->bytes && (!source || !range_fits(put->from.offset, put->bytes, source->bytes)))
        return fail(TUTTI_ERROR_ARGUMENT,
                    "rank %d puts %" PRIu64 " bytes from offset %" PRIu64 " of its region %" PRIu32 ", which has %zu",
                    net->options.rank, put->bytes, put->from.offset, put->from.region, source ? source->bytes : 0);
    net->peers[peer].queued++;
    net->stirred = true;
    struct link *link = link_to(net, peer);
    if (link && !link->over)
        cut(link, put, source);
    else
        peer_refuse_put(net, peer);
    return TUTTI_OK;
}

uint64_t net_queued(const struct net *net, int peer)
{
    return net->peers[peer].queued;
}

uint64_t net_done(const struct net *net, int peer)
{
    return net->peers[peer].done;
}

/* Under TCP, a link's lanes may hold data after its socket has ended. */
bool net_hears(const struct net *net, int peer)
{
    const struct link *link = net->peers[peer].in;
    return link && (!link->hung_up || net->traits.kind == NET_TCP);
}

/* ---- Progress ---- */

void net_look(struct net *net)
{
    struct epoll_event events[64];
    const int count = epoll_wait(net->poller, events, sizeof events / sizeof *events, 0);
    const uint64_t now = clock_now();
    bool for_porter = now >= porter_due(net);
    for (int i = 0; i < count; i++) {
        struct link *link = events[i].data.ptr;
        if (events[i].data.ptr == net->porter) {
            for_porter = true;
        } else if (link) {
            link->readable |= !!(events[i].events & ~EPOLLOUT);
            link->hung_up |= !!(events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR));
        }
    }
    net->next_look = for_porter || net->looks_always ? 0 : now + LOOK_EVERY;
    if (for_porter)
        porter_step(net);
}

bool net_progress(struct net *net)
{
    if (clock_now() >= net->next_look)
        net_look(net);
    bool moved = net->transport->poll && net->transport->poll(net);
    for (struct link *link = net->links, *next; link; link = next) {
        next = link->next;
        if (link->socket >= 0 && !link->over)
            moved |= net->transport->advance(link);
        if (link->over) {
            link_destroy(link);
            moved = true;
        }
    }
    net->stirred = moved;
    return moved;
}

uint64_t net_rest(struct net *net)
{
    if (net->stirred)
        return 0;
    const uint64_t now = clock_now(), due = porter_due(net);
    net->next_look = 0;
    return least(net->transport->rest(net), due == UINT64_MAX ? due : due - least(due, now));
}

int net_descriptor(const struct net *net)
{
    return net->poller;
}

int net_failures(const struct net *net)
{
    return net->failures;
}

const char *net_failure(const struct net *net, int peer)
{
    const struct peer *other = &net->peers[peer];
    return other->failure ? other->failure : other->failed ? "the network failed, and memory ran out" : NULL;
}

tutti_status net_failure_status(const struct net *net, int peer)
{
    return net->peers[peer].ran_out ? TUTTI_ERROR_SYSTEM : TUTTI_ERROR_PEER;
}
