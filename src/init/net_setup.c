#include "init/net_setup.h"

#include <stdlib.h>

#include "abi/counters.h"
#include "bootstrap/gather.h"
#include "health/tracing.h"
#include "init/log_lines.h"
#include "proxy/remote_port.h"

struct net_setup_info {
    struct net_peer_info net;
    uint64_t megabits;
};

/* What orders a kernel's read of a staging slot before the network's write two calls later may run through other
 * processes alone, where ThreadSanitizer cannot follow. */
static void excuse_receive_slots(const struct remote *remote)
{
#ifdef __SANITIZE_THREAD__
    void AnnotateBenignRaceSized(const char *file, int line, const void *memory, size_t bytes, const char *name);
    AnnotateBenignRaceSized(__FILE__, __LINE__, remote->slots, remote_send_slots(&remote->layout), "receive slots");
#else
    (void)remote;
#endif
}

static void start_counters(struct remote_words *words, const struct remote_layout *layout)
{
    words->status.begun = words->status.finished = FIRST_SEQUENCE;
    for (size_t i = 0; FIRST_COUNTER_BYTE && i < (size_t)layout->ranks << layout->lane_shift; i++) {
        struct remote_lane *lane = remote_lane_at(words, layout, 0, 0) + i;
        lane->credits = lane->sent = lane->received = UINT64_MAX;
    }
}

static tutti_status open_port(tutti_comm *comm, struct net_setup_info *info)
{
    struct remote *remote = &comm->resources.remote;
    const struct remote_layout *layout = &remote->layout;
    const struct remote_port_options options = {
        .net = {.rank = comm->rank,
                .ranks = comm->size,
                .secret = secret_derive_text(bootstrap_secret(comm->bootstrap), "network"),
                .device = comm->device,
                .slot = comm->paths.slot,
                .slots = comm->paths.slots,
                .timeout = comm_timeout(comm),
                .nearness = paths_nearness,
                .context = &comm->paths},
        .layout = layout,
        .first_ticket = FIRST_TICKET,
        .tickets = comm->resources.context.state->tickets,
        .trace = tracing_file(comm->tracing),
    };
    const tutti_status status = remote_port_open(&options, &comm->remote_port, &info->net);
    if (status != TUTTI_OK)
        return status;
    const struct remote_port_view *view = remote_port_view(comm->remote_port);
    start_counters(view->words_on_host, layout);
    remote->words = view->words;
    remote->slots = view->slots;
    remote->queue = view->queue;
    excuse_receive_slots(remote);
    const struct net_traits *traits = net_traits(remote_port_lock_net(comm->remote_port));
    info->megabits = traits->megabits;
    log_network(traits);
    remote_port_unlock_net(comm->remote_port);
    return TUTTI_OK;
}

/* Every rank must model the same network, so the slowest adapters count. net_add_peer() makes sure of one kind. */
static tutti_status add_peers(tutti_comm *comm, const struct net_setup_info *infos)
{
    struct domain *domain = &comm->machine.domain;
    struct net *net = remote_port_lock_net(comm->remote_port);
    tutti_status status = TUTTI_OK;
    uint64_t megabits = UINT64_MAX;
    for (int rank = 0; rank < comm->size && status == TUTTI_OK; rank++) {
        megabits = least(megabits, infos[rank].megabits);
        if (placement_member(&comm->paths.placement, rank) < 0)
            status = net_add_peer(net, rank, &infos[rank].net);
    }
    const struct net_traits *traits = net_traits(net);
    domain->network = traits->kind == NET_TCP ? NETWORK_TCP : NETWORK_RDMA;
    if (megabits && (traits->kind == NET_TCP || domain->adapter_rate <= 0))
        domain->adapter_rate = (double)megabits / 8;
    remote_port_unlock_net(comm->remote_port);
    return status;
}

static void plan_barrier(const struct placement *placement, struct domain_barrier *barrier)
{
    const int domains = placement->cluster.domains, *firsts = placement->cluster.firsts;
    for (int reach = 1; reach < domains; reach *= 2, barrier->stages++) {
        barrier->to[barrier->stages] = placement->members[firsts[(placement->domain + reach) % domains]];
        barrier->from[barrier->stages] = placement->members[firsts[(placement->domain + domains - reach) % domains]];
    }
}

tutti_status net_setup_open(tutti_comm *comm, struct deadline deadline)
{
    struct net_setup_info own = {0};
    tutti_status status = open_port(comm, &own);
    if (status != TUTTI_OK)
        return status;
    struct net_setup_info *infos = gather_all(comm->bootstrap, comm->size, &own, sizeof own, deadline, &status);
    if (status == TUTTI_OK)
        status = add_peers(comm, infos);
    free(infos);
    pthread_t proxy;
    if (status == TUTTI_OK && (status = remote_port_start(comm->remote_port, &proxy)) == TUTTI_OK)
        paths_set_affinity(&comm->paths, proxy);
    plan_barrier(&comm->paths.placement, &comm->resources.domain_barrier);
    return status;
}
