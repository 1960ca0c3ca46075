#include "init/paths.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/settings.h"
#include "bootstrap/gather.h"

static uint32_t open_paths(const struct paths *paths)
{
    const bool shared_memory = !setting_integer(SETTING_SHM_DISABLE);
    if (!paths->device->backend->streams)
        return shared_memory << PATH_DIRECT;
    const bool peers = !setting_integer(SETTING_P2P_DISABLE) && !paths->device->isolated;
    const bool fabric = peers && paths->device->backend->create_on_fabric && setting_integer(SETTING_MNNVL_ENABLE);
    return fabric << PATH_FABRIC | peers << PATH_DIRECT | shared_memory << PATH_HOST;
}

static struct peer_info own_info(const struct paths *paths, const struct bootstrap *bootstrap, pthread_t creator)
{
    const struct device *device = paths->device;
    struct peer_info info = {.host = bootstrap_host(bootstrap, paths->placement.rank),
                             .process = getpid(),
                             .creator = (uint64_t)creator,
                             .bus = device->bus,
                             .ordinal = device->ordinal,
                             .processors = device->processors,
                             .channels = device->channels,
                             .asks_for_survey = setting_text(SETTING_TOPO_FILE) ||
                                                setting_text(SETTING_TOPO_DUMP_FILE) || setting_text(SETTING_P2P_LEVEL),
                             .insists_on_fabric =
                                 device->backend->create_on_fabric && setting_integer(SETTING_MNNVL_ENABLE) == 1,
                             .open_paths = open_paths(paths)};
    memcpy(info.uuid, device->uuid, sizeof info.uuid);
    return info;
}

static tutti_status allocate(struct paths *paths, int size)
{
    struct placement *placement = &paths->placement;
    placement->cluster.firsts = calloc(size + 1, sizeof(int));
    placement->members = calloc(size, sizeof *placement->members);
    placement->ring = calloc(size, sizeof *placement->ring);
    placement->places = calloc(size, sizeof *placement->places);
    paths->domains = calloc(size, sizeof *paths->domains);
    paths->surveys = calloc(size, sizeof *paths->surveys);
    if (placement->cluster.firsts && placement->members && placement->ring && placement->places && paths->domains &&
        paths->surveys)
        return TUTTI_OK;
    return fail_system("cannot allocate the table of %d ranks' places", size);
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

static void warn_of_time_slices(const struct paths *paths, const struct peer_info *infos)
{
    static atomic_bool warned;
    for (int rank = 0; rank < paths->placement.rank && paths->device->time_sliced; rank++)
        if (share_a_device(&infos[rank], &infos[paths->placement.rank]) && infos[rank].process != getpid() &&
            !atomic_exchange(&warned, true))
            log_alert("rank %d and rank %d share a GPU without CUDA MPS, so they take turns and every call lasts "
                      "milliseconds; `tutti run` starts MPS",
                      rank, paths->placement.rank);
}

/* A kernel that waits holds up all that follows it in its channel. One thread's group puts every rank's kernel in
 * before any waits; several threads cannot. */
static tutti_status count_sharers(const struct peer_info *infos, int size, int rank, int *sharers)
{
    int siblings = 0, other_threads = 0;
    for (const struct peer_info *info = infos; info < infos + size; info++) {
        bool shares = share_a_device(info, &infos[rank]), is_sibling = shares && info->process == infos[rank].process;
        *sharers += shares;
        siblings += is_sibling;
        other_threads += is_sibling && info->creator != infos[rank].creator;
    }
    if (*sharers > infos[rank].processors)
        return fail(TUTTI_ERROR_USAGE,
                    "rank %d shares its GPU with %d others, but only %d blocks can be resident there at once", rank,
                    *sharers - 1, infos[rank].processors);
    if (other_threads && siblings > infos[rank].channels)
        return fail(TUTTI_ERROR_USAGE,
                    "rank %d is one of %d threads that share a GPU, but their process has only %d channels to it, so "
                    "their kernels could not all run at once; start it with CUDA_DEVICE_MAX_CONNECTIONS=32, or on "
                    "AMD's GPUs GPU_MAX_HW_QUEUES",
                    rank, siblings, infos[rank].channels);
    return TUTTI_OK;
}

/* Counts the ranks on each GPU. Their kernels wait for each other, so all must be able to run at once. */
static tutti_status check_sharing(struct paths *paths)
{
    paths->processors = INT32_MAX;
    for (int rank = 0; rank < paths->placement.size; rank++) {
        int sharers = !paths->device->backend->streams;
        tutti_status status = sharers ? TUTTI_OK : count_sharers(paths->infos, paths->placement.size, rank, &sharers);
        if (status != TUTTI_OK)
            return status;
        paths->processors = (int)least(paths->processors, paths->infos[rank].processors / greatest(sharers, 1));
        if (rank == paths->placement.rank)
            paths->placement.ranks_on_device = sharers;
    }
    warn_of_time_slices(paths, paths->infos);
    return TUTTI_OK;
}

/* In the order of the buses, so that neighbours under one switch take different adapters. */
static void find_slot(struct paths *paths)
{
    const struct peer_info *own = &paths->infos[paths->placement.rank];
    for (const struct peer_info *info = paths->infos; info < paths->infos + paths->placement.size; info++) {
        paths->slots += info->host == own->host;
        paths->slot += info->host == own->host && (info->bus < own->bus || (info->bus == own->bus && info < own));
    }
}

tutti_status paths_propose(struct paths *paths, struct bootstrap *bootstrap, pthread_t creator,
                           struct deadline deadline)
{
    const struct peer_info mine = own_info(paths, bootstrap, creator);
    tutti_status status = allocate(paths, paths->placement.size);
    paths->infos = gather_all(bootstrap, paths->placement.size, &mine, sizeof mine, deadline, &status);
    if (status != TUTTI_OK || (status = check_sharing(paths)) != TUTTI_OK ||
        (status = paths_survey(paths, bootstrap, deadline)) != TUTTI_OK)
        return status;
    find_slot(paths);
    paths_divide(paths);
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
static struct domain_path describe(const struct paths *paths, const int *members, int count, enum path path)
{
    struct domain_path domain = {.path = path};
    bool one_device = true;
    for (const int *rank = members; rank < members + count; rank++) {
        const struct survey *survey = &paths->surveys[*rank];
        one_device &= share_a_device(&paths->infos[*members], &paths->infos[*rank]);
        domain.link = (enum link_kind)greatest(domain.link, survey->link);
        domain.uneven |= survey->uneven;
        domain.part = (int)greatest(domain.part, survey->part);
        if (survey->port_rate > 0 && (domain.port_rate == 0 || survey->port_rate < domain.port_rate))
            domain.port_rate = survey->port_rate;
    }
    if (!paths->device->backend->streams)
        return (struct domain_path){.path = path, .link = LINK_HOST_MEMORY};
    if (path == PATH_HOST)
        return (struct domain_path){.path = path, .link = LINK_PINNED};
    if (one_device || path == PATH_FABRIC)
        return (struct domain_path){.path = path, .link = one_device ? LINK_SHARED_GPU : LINK_NVLINK};
    domain.link = domain.link ? domain.link : assumed_link(paths->device);
    return domain;
}

static int compare_ring_places(const void *left, const void *right, void *context)
{
    const struct paths *paths = context;
    const int a = *(const int *)left, b = *(const int *)right;
    const int hosts = paths->infos[a].host - paths->infos[b].host;
    const int places = paths->surveys[a].ring_place - paths->surveys[b].ring_place;
    return hosts ? hosts : places ? places : a - b;
}

static void log_ring(const struct paths *paths)
{
    const struct placement *placement = &paths->placement;
    const struct domain_path *domain = &paths->domains[placement->domain];
    char ranks[MAX_RANKS * sizeof " 2147483647"], *end = ranks;
    for (int i = 0; i < placement->member_count; i++)
        end += sprintf(end, " %d", placement->ring[placement->cluster.firsts[placement->domain] + i]);
    log_info(LOG_GRAPH, "Domain %d of %d is to go over %s, %s, with the ring%s", placement->domain,
             placement->cluster.domains, link_name(domain->link), domain->uneven ? "not uniform" : "uniform", ranks);
}

void paths_divide(struct paths *paths)
{
    struct placement *placement = &paths->placement;
    int *firsts = (int *)placement->cluster.firsts, domains = 0;
    for (int rank = 0; rank < placement->size; rank++)
        placement->places[rank].domain = -1;
    for (int leader = 0; leader < placement->size; leader++) {
        if (placement->places[leader].domain >= 0)
            continue;
        int *members = placement->members + firsts[domains];
        enum path path;
        const int count = gather(paths, placement->size, leader, members, &path);
        for (int i = 0; i < count; i++)
            placement->places[members[i]] = (struct rank_place){domains, i, paths->infos[members[i]].ordinal};
        memcpy(placement->ring + firsts[domains], members, count * sizeof *members);
        qsort_r(placement->ring + firsts[domains], count, sizeof *members, compare_ring_places, paths);
        paths->domains[domains] = describe(paths, members, count, path);
        firsts[domains + 1] = firsts[domains] + count;
        domains++;
    }
    placement->cluster.domains = domains;
    placement->domain = placement->places[placement->rank].domain;
    placement->member = placement->places[placement->rank].member;
    placement->member_count = firsts[placement->domain + 1] - firsts[placement->domain];
    placement->neighbours = placement->members + firsts[placement->domain];
    placement->path = paths->domains[placement->domain].path;
    if (placement->member == 0 && log_wanted(LOG_GRAPH))
        log_ring(paths);
}

void paths_give_up(struct paths *paths, int rank)
{
    paths->infos[rank].open_paths &= ~(1U << paths->domains[paths->placement.places[rank].domain].path);
}

struct domain paths_shape(const struct paths *paths, int domain, struct domain_limits limits)
{
    limits.link = paths->domains[domain].link;
    limits.size = domain_size(paths->placement.cluster, domain);
    limits.processors = paths->processors;
    struct domain shape = domain_shape(limits);
    shape.uneven = paths->domains[domain].uneven;
    shape.part = cluster_part(paths->placement.cluster, paths->domains[domain].part);
    shape.port_rate = paths->domains[domain].port_rate;
    shape.adapter_rate = paths->adapter_rate;
    return shape;
}
