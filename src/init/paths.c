#include "init/paths.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/settings.h"
#include "init/peer_info.h"

static uint32_t open_paths(const tutti_comm *comm)
{
    const bool shared_memory = !setting_integer(SETTING_SHM_DISABLE);
    if (!comm_is_asynchronous(comm))
        return shared_memory << PATH_DIRECT;
    const bool peers = !setting_integer(SETTING_P2P_DISABLE) && !comm->device->isolated;
    const bool fabric = peers && comm->device->backend->create_on_fabric && setting_integer(SETTING_MNNVL_ENABLE);
    return fabric << PATH_FABRIC | peers << PATH_DIRECT | shared_memory << PATH_HOST;
}

static struct peer_info write_peer_info(const tutti_comm *comm)
{
    const struct device *device = comm->device;
    struct peer_info card = {.host = bootstrap_host(comm->bootstrap, comm->rank),
                             .process = comm->process,
                             .creator = (uint64_t)comm->creator,
                             .bus = device->bus,
                             .ordinal = device->ordinal,
                             .processors = device->processors,
                             .channels = device->channels,
                             .asks_for_survey = setting_text(SETTING_TOPO_FILE) ||
                                                setting_text(SETTING_TOPO_DUMP_FILE) || setting_text(SETTING_P2P_LEVEL),
                             .insists_on_fabric =
                                 device->backend->create_on_fabric && setting_integer(SETTING_MNNVL_ENABLE) == 1,
                             .open_paths = open_paths(comm)};
    memcpy(card.uuid, device->uuid, sizeof card.uuid);
    return card;
}

static tutti_status allocate(struct paths *paths, int size)
{
    paths->placement.cluster.firsts = calloc(size + 1, sizeof(int));
    paths->placement.members = calloc(size, sizeof *paths->placement.members);
    paths->placement.ring = calloc(size, sizeof *paths->placement.ring);
    paths->domains = calloc(size, sizeof *paths->domains);
    paths->placement.places = calloc(size, sizeof *paths->placement.places);
    paths->infos = calloc(size, sizeof *paths->infos);
    paths->surveys = calloc(size, sizeof *paths->surveys);
    return paths->surveys && paths->placement.cluster.firsts && paths->placement.members && paths->placement.ring &&
                   paths->domains && paths->placement.places && paths->infos
               ? TUTTI_OK
               : fail_system("cannot allocate the table of %d ranks' places", size);
}

void paths_free(struct paths *paths)
{
    free((int *)paths->placement.cluster.firsts);
    free(paths->placement.members);
    free(paths->placement.ring);
    free(paths->domains);
    free(paths->placement.places);
    free(paths->infos);
    free(paths->surveys);
}

/* In the order of the buses, so that neighbours under one switch take different adapters. */
static void find_slot(tutti_comm *comm)
{
    struct paths *paths = &comm->paths;
    const struct peer_info *own = &paths->infos[comm->rank];
    for (const struct peer_info *card = paths->infos; card < paths->infos + comm->size; card++) {
        paths->slots += card->host == own->host;
        paths->slot += card->host == own->host && (card->bus < own->bus || (card->bus == own->bus && card < own));
    }
}

tutti_status paths_propose(tutti_comm *comm, struct deadline deadline)
{
    const struct peer_info mine = write_peer_info(comm);
    tutti_status status = allocate(&comm->paths, comm->size);
    status = status == TUTTI_OK ? bootstrap_all_gather(comm->bootstrap, &mine, sizeof mine, comm->paths.infos, deadline)
                                : bootstrap_agree(comm->bootstrap, status, deadline);
    if (status == TUTTI_OK)
        status = paths_check_sharing(comm);
    if (status == TUTTI_OK)
        status = paths_survey(comm, deadline);
    if (status != TUTTI_OK)
        return status;
    find_slot(comm);
    paths_divide(comm);
    return TUTTI_OK;
}

/* ---- Dividing ---- */

static bool could_join(const struct paths *paths, int leader, int rank)
{
    const struct peer_info *a = &paths->infos[leader], *b = &paths->infos[rank];
    if ((a->open_paths | b->open_paths) >> PATH_FABRIC & 1)
        return (a->open_paths & b->open_paths) >> PATH_FABRIC & 1 &&
               paths->surveys[leader].clique == paths->surveys[rank].clique;
    return a->host == b->host;
}

/* Lists the leader's domain, of ranks that have none yet, and gives the best path that is open to them all. Too many
 * for one are cut into equal parts. */
static int gather(const struct paths *paths, int size, int leader, int *members, enum path *path)
{
    uint32_t open = paths->infos[leader].open_paths;
    int count = 1;
    members[0] = leader;
    for (int rank = leader + 1; rank < size; rank++) {
        if (paths->placement.places[rank].domain < 0 && open & paths->infos[rank].open_paths &&
            could_join(paths, leader, rank)) {
            members[count++] = rank;
            open &= paths->infos[rank].open_paths;
        }
    }
    *path = count > 1 ? (enum path)__builtin_ctz(open) : PATH_DIRECT;
    return (int)divide_up(count, divide_up(count, MAX_RANKS));
}

/* Ranks may see their host differently, so the worst that any has seen counts. */
static struct domain_path describe(const tutti_comm *comm, const int *members, int count, enum path path)
{
    const struct paths *paths = &comm->paths;
    struct domain_path domain = {.path = path};
    bool one_device = true;
    for (const int *rank = members; rank < members + count; rank++) {
        const struct survey *survey = &paths->surveys[*rank];
        one_device &= share_a_device(&paths->infos[*members], &paths->infos[*rank]);
        domain.link = (enum link_kind)greatest(domain.link, survey->link);
        domain.uneven |= survey->uneven;
        if (survey->port_rate > 0 && (domain.port_rate == 0 || survey->port_rate < domain.port_rate))
            domain.port_rate = survey->port_rate;
    }
    if (!comm_is_asynchronous(comm))
        return (struct domain_path){.path = path, .link = LINK_HOST_MEMORY};
    if (path == PATH_HOST)
        return (struct domain_path){.path = path, .link = LINK_PINNED};
    if (one_device || path == PATH_FABRIC)
        return (struct domain_path){.path = path, .link = one_device ? LINK_SHARED_GPU : LINK_NVLINK};
    domain.link = domain.link ? domain.link : assumed_link(comm->device);
    return domain;
}

static int compare_seats(const void *left, const void *right, void *context)
{
    const struct paths *paths = context;
    const int a = *(const int *)left, b = *(const int *)right;
    const int hosts = paths->infos[a].host - paths->infos[b].host,
              seats = paths->surveys[a].seat - paths->surveys[b].seat;
    return hosts ? hosts : seats ? seats : a - b;
}

static void log_ring(const struct paths *paths)
{
    const struct domain_path *domain = &paths->domains[paths->placement.domain];
    char ranks[MAX_RANKS * sizeof " 2147483647"], *end = ranks;
    for (int i = 0; i < paths->placement.member_count; i++)
        end += sprintf(end, " %d", paths->placement.ring[paths->placement.cluster.firsts[paths->placement.domain] + i]);
    log_info(LOG_GRAPH, "Domain %d of %d is to go over %s, %s, with the ring%s", paths->placement.domain,
             paths->placement.cluster.domains, link_name(domain->link), domain->uneven ? "not uniform" : "uniform",
             ranks);
}

void paths_divide(tutti_comm *comm)
{
    struct paths *paths = &comm->paths;
    int *firsts = (int *)paths->placement.cluster.firsts, domains = 0;
    for (int rank = 0; rank < comm->size; rank++)
        paths->placement.places[rank] = (struct rank_place){-1, -1, paths->infos[rank].ordinal};
    for (int leader = 0; leader < comm->size; leader++) {
        if (paths->placement.places[leader].domain >= 0)
            continue;
        int *members = paths->placement.members + firsts[domains];
        enum path path;
        const int count = gather(paths, comm->size, leader, members, &path);
        for (int i = 0; i < count; i++) {
            paths->placement.places[members[i]].domain = domains;
            paths->placement.places[members[i]].member = i;
        }
        memcpy(paths->placement.ring + firsts[domains], members, count * sizeof *members);
        qsort_r(paths->placement.ring + firsts[domains], count, sizeof *members, compare_seats, paths);
        paths->domains[domains] = describe(comm, members, count, path);
        firsts[domains + 1] = firsts[domains] + count;
        domains++;
    }
    paths->placement.cluster.domains = domains;
    paths->placement.domain = paths->placement.places[comm->rank].domain;
    paths->placement.member = paths->placement.places[comm->rank].member;
    paths->placement.member_count = firsts[paths->placement.domain + 1] - firsts[paths->placement.domain];
    paths->placement.neighbours = paths->placement.members + firsts[paths->placement.domain];
    paths->placement.path = paths->domains[paths->placement.domain].path;
    paths->placement.rank = comm->rank;
    paths->placement.size = comm->size;
    if (paths->placement.member == 0 && log_wanted(LOG_GRAPH))
        log_ring(paths);
}

void paths_give_up(struct paths *paths, int rank)
{
    paths->infos[rank].open_paths &= ~(1U << paths->domains[paths->placement.places[rank].domain].path);
}

struct domain paths_shape(const struct paths *paths, int domain, struct domain_limits limits)
{
    limits.link = paths->domains[domain].link;
    limits.size = paths->placement.cluster.firsts[domain + 1] - paths->placement.cluster.firsts[domain];
    limits.processors = paths->processors;
    struct domain shape = domain_shape(limits);
    shape.uneven = paths->domains[domain].uneven;
    shape.port_rate = paths->domains[domain].port_rate;
    shape.adapter_rate = paths->adapter_rate;
    return shape;
}
