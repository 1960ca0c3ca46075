#include "init/net_setup.h"

#include <stdio.h>
#include <stdlib.h>

#include "abi/counters.h"
#include "base/log.h"
#include "base/settings.h"
#include "bootstrap/gather.h"
#include "health/tracing.h"
#include "init/log_lines.h"
#include "init/net_probe.h"
#include "net/plugin/loader.h"
#include "proxy/remote_port.h"

struct net_setup_info {
    struct net_peer_info net;
    uint64_t megabits;
    struct adapter_name adapter;
    uint8_t gpu_direct, may_take_tcp, may_cross_rails;
};

/* One try at a network. The same on all ranks, but for the signals. */
struct net_attempt {
    uint32_t number;
    bool only_host_memory, only_tcp, only_rails;
    bool gpu_direct, may_take_tcp; /* of any rank, and of all */
    _Atomic uint64_t *signals;
};

/* Rails that are separate networks stay so, and finding that out takes seconds. */
static atomic_bool rails_are_separate;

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

static tutti_status open_port(tutti_comm *comm, const struct net_attempt *attempt, struct net_setup_info *info)
{
    struct remote *remote = &comm->resources.remote;
    const struct remote_layout *layout = &remote->layout;
    const struct remote_port_options options = {
        .net = {.rank = comm->rank,
                .ranks = comm->size,
                .secret = secret_derive(secret_derive_text(bootstrap_secret(comm->bootstrap), "network"),
                                        &attempt->number, sizeof attempt->number),
                .device = comm->device,
                .slot = comm->paths.slot,
                .slots = comm->paths.slots,
                .timeout = comm_timeout(comm),
                .only_tcp = attempt->only_tcp,
                .only_host_memory = attempt->only_host_memory,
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
    snprintf(info->adapter.text, sizeof info->adapter.text, "%.63s", traits->name);
    info->gpu_direct = view->gpu_direct;
    info->may_take_tcp = traits->kind != NET_TCP && !setting_text(SETTING_NET);
    info->may_cross_rails = setting_integer(SETTING_CROSS_NIC) && !atomic_load(&rails_are_separate);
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

static tutti_status probe(tutti_comm *comm, struct net_attempt *attempt, const struct net_setup_info *infos,
                          struct deadline deadline, struct net_verdict *verdict)
{
    struct adapter_name *adapters = calloc(comm->size, sizeof *adapters);
    if (!adapters)
        return fail_system("cannot allocate a table of %d ranks", comm->size);
    attempt->gpu_direct = false;
    attempt->may_take_tcp = true;
    for (int rank = 0; rank < comm->size; rank++) {
        adapters[rank] = infos[rank].adapter;
        attempt->gpu_direct |= infos[rank].gpu_direct;
        attempt->may_take_tcp &= infos[rank].may_take_tcp;
        attempt->only_rails |= !infos[rank].may_cross_rails;
    }
    const tutti_status status =
        net_probe_run(comm, adapters, attempt->signals, !attempt->only_rails, deadline, verdict);
    free(adapters);
    return status;
}

static tutti_status try_network(tutti_comm *comm, struct net_attempt *attempt, struct deadline deadline,
                                struct net_verdict *verdict)
{
    struct net_setup_info own = {0};
    tutti_status status = open_port(comm, attempt, &own);
    if (status == TUTTI_OK)
        status = net_probe_prepare(comm, &attempt->signals);
    if (status != TUTTI_OK)
        return status;
    struct net_setup_info *infos = gather_all(comm->bootstrap, comm->size, &own, sizeof own, deadline, &status);
    if (!infos)
        return status;
    status = add_peers(comm, infos);
    pthread_t proxy;
    if (status == TUTTI_OK && (status = remote_port_start(comm->remote_port, &proxy)) == TUTTI_OK) {
        paths_set_affinity(&comm->paths, proxy);
        status = probe(comm, attempt, infos, deadline, verdict);
    }
    free(infos);
    return status;
}

/* Collective. Changes the attempt to the next, or fails with the cause if there is none. */
static tutti_status fall_back(tutti_comm *comm, struct net_attempt *attempt, const struct net_verdict *verdict,
                              struct deadline deadline)
{
    const char *consequence = NULL;
    if (verdict->outcome == NET_FAILS_ACROSS_RAILS) {
        attempt->only_rails = true;
        atomic_store(&rails_are_separate, true);
        consequence = "The network does not carry data across rails, so a call that crosses them will fail";
    } else if (attempt->gpu_direct) {
        attempt->only_host_memory = true;
        consequence = "The network fails with GPUDirect, so Tutti tries it through host memory";
    } else if (attempt->may_take_tcp) {
        attempt->only_tcp = true;
        consequence = "The network fails, so Tutti falls back to TCP, which is slower";
    } else {
        return bootstrap_agree(
            comm->bootstrap,
            verdict->cause[0] ? fail(TUTTI_ERROR_SYSTEM, "the network fails: %s", verdict->cause) : TUTTI_OK, deadline);
    }
    if (verdict->cause[0])
        log_alert("%s: %s", consequence, verdict->cause);
    attempt->number++;
    return TUTTI_OK;
}

struct net_plugin *net_setup_hold_plugin(tutti_comm *comm)
{
    if (bootstrap_host_count(comm->bootstrap) == 1)
        return NULL;
    const struct device_scope scope = device_select(comm->device);
    struct net_plugin *plugin = plugin_start_early(secret_derive_text(bootstrap_secret(comm->bootstrap), "topology"));
    device_unselect(comm->device, scope);
    return plugin;
}

void net_setup_release_plugin(tutti_comm *comm, struct net_plugin *plugin)
{
    if (!plugin)
        return;
    const struct device_scope scope = device_select(comm->device);
    plugin_release(plugin);
    device_unselect(comm->device, scope);
}

tutti_status net_setup_open(tutti_comm *comm, struct deadline deadline)
{
    const struct domain unconnected = comm->machine.domain;
    plan_barrier(&comm->paths.placement, &comm->resources.domain_barrier);
    for (struct net_attempt attempt = {0};; comm->machine.domain = unconnected) {
        struct net_verdict verdict = {.outcome = NET_FAILS};
        tutti_status status = try_network(comm, &attempt, deadline, &verdict);
        const bool works = status == TUTTI_OK && verdict.outcome == NET_WORKS;
        if (status == TUTTI_OK && !works)
            status = fall_back(comm, &attempt, &verdict, deadline);
        if (attempt.signals)
            remote_port_deregister(comm->remote_port, REMOTE_PORT_PROBE);
        if (status == TUTTI_OK && !works) {
            remote_port_close(comm->remote_port);
            comm->remote_port = NULL;
        }
        free((void *)attempt.signals);
        attempt.signals = NULL;
        if (status != TUTTI_OK || works)
            return status;
    }
}
