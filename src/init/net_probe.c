#include "init/net_probe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/gather.h"
#include "proxy/remote_port.h"

/* Ranks wait for a round, and then compare notes. Rounds are counted, so that time in which a rank is stopped is not.
 * Verbs gives up on a port after about 30 s. TCP has nothing to fall back to, and so waits until the deadline. */
#define ROUND (100 * MILLISECOND)
#define NAP (100 * MICROSECOND)
enum { RAIL_ROUNDS = 450, CROSSING_ROUNDS = 50 };

#define LEAST_BYTES (4 * KIB)

enum way { ALONG_RAIL, ACROSS_RAILS, WAYS };
enum result { PASSED, PENDING, FAILED }; /* the worst counts */

struct net_probe {
    tutti_comm *comm;
    const struct adapter_name *adapters;
    const _Atomic uint64_t *signals; /* by place: the bytes that have come */
    int ways;
    uint64_t room; /* the slots are cut into the source, and then a place for each way and each rail of the sender's */
    unsigned char *buffer;
    bool checked[WAYS][MAX_RANKS];
    char causes[WAYS][STATUS_TEXT_BYTES];
    tutti_status status;
};

static int place_of(enum way way, int rail)
{
    return 1 + rail * WAYS + (int)way;
}

/* The rank on that rail of the domain, where both count around. */
static int rank_at(const struct net_probe *probe, int domain, int rail)
{
    const struct placement *placement = &probe->comm->paths.placement;
    domain = (domain + placement->cluster.domains) % placement->cluster.domains;
    return placement->ring[placement->cluster.firsts[domain] + rail % domain_size(placement->cluster, domain)];
}

/* To whom the rank on that rail of the domain sends, or -1. */
static int target_of(const struct net_probe *probe, int domain, int rail, enum way way)
{
    const int on_rail = rank_at(probe, domain + 1, rail), beside = rank_at(probe, domain + 1, rail + 1);
    if (way == ALONG_RAIL)
        return on_rail;
    return strcmp(probe->adapters[on_rail].text, probe->adapters[beside].text) != 0 ? beside : -1;
}

static int own_rail(const struct net_probe *probe)
{
    int rail = 0;
    while (rank_at(probe, probe->comm->paths.placement.domain, rail) != probe->comm->rank)
        rail++;
    return rail;
}

/* Never 0, which is what the slots hold. */
static unsigned char pattern(int rank, uint64_t offset)
{
    return (unsigned char)(((offset + (uint64_t)rank) * 2654435761U >> 11) | 1);
}

/* Copies the buffer to a place, or else from it. */
static bool copy_place(struct net_probe *probe, int place, uint64_t bytes, bool stores)
{
    const struct remote_port_view *view = remote_port_view(probe->comm->remote_port);
    struct device *device = probe->comm->device;
    void *slot = (view->gpu_direct ? view->slots : view->slots_on_host) + place * probe->room;
    void *to = stores ? slot : probe->buffer, *from = stores ? probe->buffer : slot;
    if (!view->gpu_direct)
        memcpy(to, from, bytes);
    else if (probe->status == TUTTI_OK)
        probe->status = device->backend->copy(device, to, from, bytes);
    return probe->status == TUTTI_OK;
}

static bool clear_place(struct net_probe *probe, int place, uint64_t bytes)
{
    memset(probe->buffer, 0, bytes);
    return copy_place(probe, place, bytes, true);
}

static void send_pattern(struct net_probe *probe, uint64_t bytes)
{
    tutti_comm *comm = probe->comm;
    for (uint64_t i = 0; i < bytes; i++)
        probe->buffer[i] = pattern(comm->rank, i);
    copy_place(probe, 0, bytes, true);
    struct net *net = remote_port_lock_net(comm->remote_port);
    for (int way = 0, rail = own_rail(probe); way < probe->ways && probe->status == TUTTI_OK; way++) {
        const int peer = target_of(probe, comm->paths.placement.domain, rail, way), place = place_of(way, rail);
        const struct net_put put = {{REMOTE_PORT_SLOTS, 0},
                                    {REMOTE_PORT_SLOTS, place * probe->room},
                                    bytes,
                                    true,
                                    {REMOTE_PORT_PROBE, place * sizeof(uint64_t)},
                                    bytes};
        if (peer >= 0)
            probe->status = net_put(net, peer, &put);
    }
    remote_port_unlock_net(comm->remote_port);
}

/* A shortage of this process's is no fault of the network's. */
static enum result check_link(struct net_probe *probe, enum way way, int peer)
{
    const struct net *net = remote_port_lock_net(probe->comm->remote_port);
    const char *failure = net_failure(net, peer);
    const enum result result = failure ? FAILED : net_done(net, peer) < net_queued(net, peer) ? PENDING : PASSED;
    if (failure && net_failure_status(net, peer) == TUTTI_ERROR_SYSTEM)
        probe->status = fail(TUTTI_ERROR_SYSTEM, "%s", failure);
    if (failure)
        snprintf(probe->causes[way], STATUS_TEXT_BYTES, "%s", failure);
    remote_port_unlock_net(probe->comm->remote_port);
    return result;
}

static enum result blame(struct net_probe *probe, enum way way, int sender, int receiver, enum result result)
{
    snprintf(probe->causes[way], STATUS_TEXT_BYTES, "what rank %d sent over %s to rank %d over %s %s", sender,
             probe->adapters[sender].text, receiver, probe->adapters[receiver].text,
             result == FAILED ? "was damaged" : "has not come");
    return result;
}

/* The load pairs with the network's store of the signal. */
static enum result check_arrival(struct net_probe *probe, enum way way, int rail, int sender)
{
    const int place = place_of(way, rail);
    const uint64_t bytes = least(atomic_load_explicit(&probe->signals[place], memory_order_acquire), probe->room);
    if (probe->checked[way][rail])
        return PASSED;
    if (!bytes)
        return check_link(probe, way, sender) == FAILED ? FAILED
                                                        : blame(probe, way, sender, probe->comm->rank, PENDING);
    copy_place(probe, place, bytes, false);
    for (uint64_t i = 0; i < bytes; i++)
        if (probe->buffer[i] != pattern(sender, i))
            return blame(probe, way, sender, probe->comm->rank, FAILED);
    probe->checked[way][rail] = clear_place(probe, place, bytes);
    return PASSED;
}

static enum result check_way(struct net_probe *probe, enum way way)
{
    const struct placement *placement = &probe->comm->paths.placement;
    const int earlier = (placement->domain + placement->cluster.domains - 1) % placement->cluster.domains;
    const int peer = target_of(probe, placement->domain, own_rail(probe), way);
    probe->causes[way][0] = '\0';
    enum result result = peer < 0 ? PASSED : check_link(probe, way, peer);
    if (result == PENDING)
        blame(probe, way, placement->rank, peer, PENDING);
    for (int rail = 0; rail < domain_size(placement->cluster, earlier) && result != FAILED; rail++)
        if (target_of(probe, earlier, rail, way) == placement->rank)
            result = greatest(result, check_arrival(probe, way, rail, rank_at(probe, earlier, rail)));
    return result;
}

/* Collective. `own` gets this rank's results, and `worst` those of all. */
static void run_round(struct net_probe *probe, struct deadline deadline, uint8_t own[WAYS], uint8_t worst[WAYS])
{
    tutti_comm *comm = probe->comm;
    for (const uint64_t end = clock_now() + ROUND; probe->status == TUTTI_OK; clock_sleep(NAP)) {
        remote_port_progress(comm->remote_port);
        check_link(probe, ALONG_RAIL, comm->rank); /* under which a failure to accept is found */
        for (int way = 0; way < probe->ways; way++)
            own[way] = check_way(probe, way);
        if (own[ALONG_RAIL] == FAILED || (own[ALONG_RAIL] == PASSED && own[ACROSS_RAILS] != PENDING) ||
            clock_now() >= end)
            break;
    }
    if (probe->status == TUTTI_OK && probe->causes[ALONG_RAIL][0] && !deadline_aborted(deadline) &&
        deadline_passed(deadline))
        probe->status = fail(TUTTI_ERROR_TIMEOUT, "%s", probe->causes[ALONG_RAIL]);
    uint8_t *all = gather_all(comm->bootstrap, comm->size, own, WAYS, deadline, &probe->status);
    memset(worst, PASSED, WAYS);
    for (int i = 0; all && i < comm->size * WAYS; i++)
        worst[i % WAYS] = (uint8_t)greatest(worst[i % WAYS], all[i]);
    free(all);
}

static void judge(struct net_probe *probe, bool is_patient, struct deadline deadline, struct net_verdict *verdict)
{
    uint8_t own[WAYS] = {PASSED, PASSED}, worst[WAYS];
    for (int rail_rounds = 0, crossing_rounds = 0;;) {
        run_round(probe, deadline, own, worst);
        const enum way way = worst[ALONG_RAIL] == PASSED ? ACROSS_RAILS : ALONG_RAIL;
        if (probe->status != TUTTI_OK || worst[way] == PASSED)
            return;
        if (worst[way] == PENDING &&
            (way == ALONG_RAIL ? is_patient || ++rail_rounds < RAIL_ROUNDS : ++crossing_rounds < CROSSING_ROUNDS))
            continue;
        verdict->outcome = way == ALONG_RAIL ? NET_FAILS : NET_FAILS_ACROSS_RAILS;
        if (own[way] == worst[way])
            strcpy(verdict->cause, probe->causes[way]);
        return;
    }
}

tutti_status net_probe_prepare(tutti_comm *comm, _Atomic uint64_t **signals)
{
    const size_t bytes = place_of(0, MAX_RANKS) * sizeof **signals;
    if (!(*signals = calloc(1, bytes)))
        return fail_system("cannot set up the network");
    return remote_port_register(comm->remote_port, REMOTE_PORT_PROBE,
                                (struct net_region){(void *)*signals, bytes, .memory = NET_HOST});
}

tutti_status net_probe_run(tutti_comm *comm, const struct adapter_name *adapters, const _Atomic uint64_t *signals,
                           bool crosses_rails, struct deadline deadline, struct net_verdict *verdict)
{
    const struct cluster cluster = comm->paths.placement.cluster;
    int rails = 0;
    for (int domain = 0; domain < cluster.domains; domain++)
        rails = (int)greatest(rails, domain_size(cluster, domain));
    struct net_probe probe = {comm, adapters, signals, .ways = crosses_rails ? WAYS : 1};
    probe.room = least(remote_bytes(&comm->resources.remote.layout) / place_of(0, rails), MIB);
    const struct net_traits *traits = net_traits(remote_port_lock_net(comm->remote_port));
    const uint64_t bytes = least(greatest(traits->spread_bytes, LEAST_BYTES), probe.room);
    const bool is_patient = traits->kind == NET_TCP;
    remote_port_unlock_net(comm->remote_port);

    *verdict = (struct net_verdict){.outcome = NET_WORKS};
    if (!(probe.buffer = malloc(probe.room)))
        return fail_system("cannot set up the network");
    send_pattern(&probe, bytes);
    judge(&probe, is_patient, deadline, verdict);
    if (probe.status == TUTTI_OK && verdict->outcome == NET_WORKS)
        clear_place(&probe, 0, bytes);
    free(probe.buffer);
    return probe.status;
}
