#include "init/log_lines.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "algo/algorithm.h"
#include "algo/plan_set.h"
#include "base/settings.h"
#include "proxy/remote_port.h"
#include "sock/endpoint.h"

/* ---- The network ---- */

enum { INTERFACE_TEXT_BYTES = IF_NAMESIZE + INET6_ADDRSTRLEN + sizeof ":<0>" };

/* As in "eth0:10.0.0.1<0>". The brackets hold a port, which an interface does not have. */
static const char *interface_text(const struct endpoint *host, int index, char text[INTERFACE_TEXT_BYTES])
{
    union address address;
    char name[IF_NAMESIZE], ip[INET6_ADDRSTRLEN] = "";
    endpoint_address(host, index, &address);
    const bool wide = address.any.sa_family == AF_INET6;
    inet_ntop(address.any.sa_family, wide ? (const void *)&address.v6.sin6_addr : (const void *)&address.v4.sin_addr,
              ip, sizeof ip);
    snprintf(text, INTERFACE_TEXT_BYTES, "%s:%s<0>", address_interface(&address, name), ip);
    return text;
}

/* Ranks of one host meet on Unix sockets, and use no interface. */
static void log_bootstrap(const tutti_comm *comm)
{
    struct endpoint host;
    char text[INTERFACE_TEXT_BYTES];
    if (log_wanted(LOG_BOOTSTRAP) && bootstrap_host_count(comm->bootstrap) > 1 && endpoint_of_host(&host) == TUTTI_OK)
        log_info(LOG_BOOTSTRAP, "Bootstrap: Using %s", interface_text(&host, 0, text));
}

static void log_interfaces(const struct endpoint *host)
{
    /* Unless it was told otherwise, a rank takes TCP only when verbs has no port for it. */
    if (!setting_text(SETTING_NET) && !setting_integer(SETTING_IB_DISABLE))
        log_info(LOG_INIT | LOG_NET, "NET/IB : No device found.");
    char list[STATUS_TEXT_BYTES] = "", text[INTERFACE_TEXT_BYTES];
    for (int i = 0; i < host->count; i++)
        snprintf(list + strlen(list), sizeof list - strlen(list), " [%d]%s", i, interface_text(host, i, text));
    log_info(LOG_INIT | LOG_NET, "NET/Socket : Using%s", list);
}

static void log_ports(const struct net_traits *traits, const struct endpoint *host)
{
    char list[STATUS_TEXT_BYTES] = "", text[INTERFACE_TEXT_BYTES];
    for (int i = 0; i < traits->port_count; i++)
        snprintf(list + strlen(list), sizeof list - strlen(list), " [%d]%s/%s", i, traits->ports[i],
                 traits->roce ? "RoCE" : "IB");
    log_info(LOG_INIT | LOG_NET, "NET/IB : Using%s %s; OOB %s", list, traits->relaxed_ordering ? "[RO]" : "",
             interface_text(host, 0, text));
}

void log_network(const struct net_traits *traits)
{
    struct endpoint host;
    if (!log_wanted(LOG_INIT | LOG_NET) || endpoint_of_host(&host) != TUTTI_OK)
        return;
    if (traits->kind == NET_TCP)
        log_interfaces(&host);
    else if (traits->kind == NET_VERBS)
        log_ports(traits, &host);
    log_info(LOG_INIT, "Using network %s", traits->network);
}

/* ---- The transport to each peer ---- */

static void log_peer_in_domain(const tutti_comm *comm, int peer)
{
    const enum path path = comm->paths.placement.path;
    const int own = comm->device->ordinal, theirs = comm->paths.placement.places[peer].ordinal;
    const char *mapping = path == PATH_FABRIC                                ? "MNNVL"
                          : comm->device->backend->kind == TUTTI_BACKEND_HIP ? "IPC"
                                                                             : "CUMEM";
    if (path == PATH_HOST || !comm_is_asynchronous(comm))
        log_info(LOG_INIT | LOG_SHM, "Channel 00 : %d[%d] -> %d[%d] via SHM/direct/direct", comm->rank, own, peer,
                 theirs);
    else
        log_info(LOG_INIT | LOG_P2P, "Channel 00/0 : %d[%d] -> %d[%d] via P2P/%s", comm->rank, own, peer, theirs,
                 mapping);
}

/* Every rank of another domain is reached alike, and a line for each would grow with the square of the job. So these
 * are for one rail from each domain to the next, where the first ranks of a smaller domain serve several. */
static void log_peers_on_rail(const tutti_comm *comm, const struct net_traits *traits, int domain,
                              const char *direction)
{
    const struct placement *placement = &comm->paths.placement;
    const int *firsts = placement->cluster.firsts, next = (domain + 1) % placement->cluster.domains;
    for (int rail = 0; rail < firsts[domain + 1] - firsts[domain]; rail++) {
        const int from = placement->ring[firsts[domain] + rail];
        const int to = placement->ring[firsts[next] + rail % (firsts[next + 1] - firsts[next])];
        if (from == comm->rank || to == comm->rank)
            log_info(LOG_INIT | LOG_NET, "Channel 00/0 : %d[%d] -> %d[%d] [%s] via NET/%s/%d%s", from,
                     placement->places[from].ordinal, to, placement->places[to].ordinal, direction, traits->network,
                     traits->adapter, remote_port_view(comm->remote_port)->gpu_direct ? "/GDRDMA" : "");
    }
}

static void log_transports(const tutti_comm *comm)
{
    const struct placement *placement = &comm->paths.placement;
    for (const int *peer = placement->neighbours; peer < placement->neighbours + placement->member_count; peer++)
        if (*peer != comm->rank)
            log_peer_in_domain(comm, *peer);
    if (comm->remote_port) {
        const struct net_traits traits = *net_traits(remote_port_lock_net(comm->remote_port));
        remote_port_unlock_net(comm->remote_port);
        log_peers_on_rail(comm, &traits,
                          (placement->domain + placement->cluster.domains - 1) % placement->cluster.domains, "receive");
        log_peers_on_rail(comm, &traits, placement->domain, "send");
    } else if (comm->size > 1) {
        /* A domain's pairs are connected by now. Between domains, the first call that needs a connection makes it. */
        log_info(LOG_INIT, "Connected all rings");
        log_info(LOG_INIT, "Connected all trees");
    }
}

/* ---- Init and destroy ---- */

/* NCCL's channel is a block. */
static void log_channels(const tutti_comm *comm)
{
    const struct domain *domain = &comm->machine.domain;
    const int blocks = domain->max_blocks, nvls_blocks = comm->machine.has_switch ? blocks : 0;
    if (comm->machine.has_switch)
        log_info(LOG_INIT | LOG_NVLS, "NVLS multicast support is available on dev %d (NVLS_NCHANNELS %d)%s",
                 comm->device->ordinal, nvls_blocks, comm->nvls.multicast_address ? "" : ", emulated");
    else if (comm->nvls_refusal)
        log_info(LOG_INIT | LOG_NVLS, "NVLS multicast support is not available on dev %d (NVLS_NCHANNELS 0): %s",
                 comm->device->ordinal, comm->nvls_refusal);
    const uint64_t lanes = greatest(domain->layout.lanes, 1U << domain->remote.lane_shift);
    log_info(LOG_INIT,
             "%d coll channels, 0 collnet channels, %d nvls channels, %d p2p channels, %d p2p channels per peer",
             blocks, nvls_blocks, blocks, (int)least(lanes, blocks));
    log_info(LOG_INIT | LOG_TUNING, "Mesh over %s: %d to %d blocks of %d teams, a heap of %zu MiB",
             link_name(domain->link), domain->min_blocks, blocks, domain->block_teams,
             comm->heaps.of[comm->paths.placement.member].bytes >> 20);
}

static const char *init_call(const tutti_comm *comm)
{
    return strcmp(comm->made_by, "tutti_comm_split") == 0    ? "ncclCommSplit"
           : strcmp(comm->made_by, "tutti_comm_shrink") == 0 ? "ncclCommShrink"
           : strcmp(comm->made_by, "tutti_comm_grow") == 0   ? "ncclCommGrow"
                                                             : "ncclCommInitRank";
}

static void log_init(const tutti_comm *comm, const char *milestone)
{
    log_set_device(comm->device->ordinal);
    log_info(LOG_INIT,
             "%s comm %p rank %d nranks %d cudaDev %d nvmlDev %d busId %" PRIx64 " commId 0x%" PRIx64 " - Init %s",
             init_call(comm), (const void *)comm, comm->rank, comm->size, comm->device->ordinal, comm->device->ordinal,
             comm->device->bus, bootstrap_hash(comm->bootstrap), milestone);
}

void log_init_start(const tutti_comm *comm)
{
    log_init(comm, "START");
    log_bootstrap(comm);
}

void log_init_complete(const tutti_comm *comm, const double seconds[INIT_PHASES])
{
    const struct placement *placement = &comm->paths.placement;
    /* NCCL's nodes are domains too: a multi-node NVLink clique counts as one. */
    log_info(LOG_INIT, "comm %p rank %d nRanks %d nNodes %d localRanks %d localRank %d MNNVL %d", (const void *)comm,
             comm->rank, comm->size, placement->cluster.domains, placement->member_count, placement->member,
             placement->path == PATH_FABRIC);
    log_transports(comm);
    log_channels(comm);
    log_init(comm, "COMPLETE");
    double total = 0;
    for (int phase = 0; phase < INIT_PHASES; phase++)
        total += seconds[phase];
    log_info(LOG_INIT | LOG_PROFILE,
             "Init timings - %s: rank %d nranks %d total %.2f (kernels %.2f, alloc %.2f, bootstrap %.2f, "
             "allgathers %.2f, topo %.2f, graphs %.2f, connections %.2f, rest %.2f)",
             init_call(comm), comm->rank, comm->size, total, seconds[INIT_KERNELS], seconds[INIT_ALLOC],
             seconds[INIT_BOOTSTRAP], seconds[INIT_ALLGATHERS], seconds[INIT_TOPO], seconds[INIT_GRAPHS],
             seconds[INIT_CONNECTIONS], seconds[INIT_REST]);
}

void log_destroy_complete(const tutti_comm *comm, bool aborted)
{
    log_set_device(comm->device->ordinal);
    log_info(LOG_INIT | LOG_DESTROY, "comm %p rank %d nranks %d cudaDev %d busId %" PRIx64 " - %s COMPLETE",
             (const void *)comm, comm->rank, comm->size, comm->device->ordinal, comm->device->bus,
             aborted ? "Abort" : "Destroy");
}

/* ---- Calls ---- */

/* As in NCCL, the size is that of the call's count, which for an all-gather is one rank's part. */
void log_choice(const struct task *task, const struct kernel_launch *launch)
{
    const struct choice *choice = &task->choice;
    const char *own_name = choice->algorithm->log_name;
    if (call_is_messages(&task->call))
        return;
    /* Parsers take one word, spelt as RING is. The full name follows NCCL's fields. */
    char word[32], more[STATUS_TEXT_BYTES] = "";
    snprintf(word, sizeof word, "%s", own_name ? own_name : id_family(choice->id));
    for (char *letter = word; *letter; letter++)
        *letter = (char)(*letter == '-' ? '_' : toupper((unsigned char)*letter));
    if (!own_name)
        snprintf(more, sizeof more, " time %.1f by %s%s%s", choice->microseconds, choice_name(choice),
                 launch->remark ? launch->remark : "",
                 choice->passed_over ? ", as the forced choice cannot serve it" : "");
    else if (choice->loaded)
        snprintf(more, sizeof more, " by the plan %s", choice->loaded->direct.name);
    log_write_info("%s: %" PRIu64 " Bytes -> Algo %s proto %s channel{Lo..Hi}={0..%d}%s",
                   collective_log_name(task->call.collective), task->call.bytes, word,
                   own_name || id_is_staged(choice->id) ? "SIMPLE" : "LL",
                   (own_name ? launch->grid.blocks : choice->blocks) - 1, more);
}
