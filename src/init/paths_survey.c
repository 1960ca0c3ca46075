/* What a communicator takes from the topology: cliques, links, rings, adapters and cores. */
#include <sched.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/settings.h"
#include "init/paths.h"
#include "topo/topo.h"

/* The topology's rates are in GB/s, and the cost model's in bytes per microsecond. */
#define PER_MICROSECOND 1e3

/* The farthest path that a setting allows, or -1 for none. */
static int read_level(enum setting setting, int usual)
{
    static const struct {
        const char *name, *number;
        int link;
    } levels[] = {{"LOC", "0", -1},
                  {"PIX", "1", TUTTI_TOPO_PCIE_SWITCH},
                  {"PXB", "2", TUTTI_TOPO_PCIE_TREE},
                  {"PHB", "3", TUTTI_TOPO_HOST_BRIDGE},
                  {"SYS", "4", TUTTI_TOPO_NETWORK},
                  {"SYS", "5", TUTTI_TOPO_NETWORK},
                  {"NVL", "NVB", TUTTI_TOPO_XGMI}};
    const char *text = setting_text(setting);
    for (size_t i = 0; text && i < sizeof levels / sizeof *levels; i++)
        if (strcasecmp(text, levels[i].name) == 0 || strcasecmp(text, levels[i].number) == 0)
            return levels[i].link;
    if (text)
        setting_complain(setting);
    return usual;
}

/* Of a node's "UUID.7", or 0 for none. */
static uint64_t hash_clique(const char *text)
{
    const char *dot = strrchr(text, '.');
    if (!dot)
        return 0;
    const int64_t forced = setting_integer(SETTING_CLIQUE_ID);
    uint64_t hash = forced >= 0 ? (uint64_t)forced : strtoull(dot + 1, NULL, 10);
    for (hash <<= 8; text < dot; text++)
        hash = (hash ^ (unsigned char)*text) * UINT64_C(0x100000001b3);
    return hash;
}

/* The host's GPUs that have a rank, in the driver's order. Gives 0 if the topology lacks one of them. */
static int list_gpus(const struct paths *paths, int *gpus)
{
    const tutti_topo *topo = paths->topo;
    for (const struct peer_info *info = paths->infos; info < paths->infos + paths->placement.size; info++) {
        if (info->host != paths->infos[paths->placement.rank].host)
            continue;
        const int gpu = topo_find_gpu(topo, info->bus);
        if (gpu < 0)
            return 0;
        gpus[topo->nodes[gpu].number] = true;
    }
    int count = 0;
    for (int number = 0; number < topo->gpu_count; number++)
        if (gpus[number])
            gpus[count++] = topo->gpus[number];
    return count;
}

/* GPUs with one nearest adapter share it. */
static double adapter_share(const struct paths *paths, const int *gpus, int count)
{
    const tutti_topo_node *nodes = paths->topo->nodes;
    const int adapter = nodes[paths->gpu].adapter;
    int users = 0;
    for (int i = 0; i < count; i++)
        users += nodes[gpus[i]].adapter == adapter;
    return adapter < 0 ? 0 : topo_adapter_rate(&nodes[adapter]) * PER_MICROSECOND / (double)greatest(users, 1);
}

struct domain_path paths_of_topology(const tutti_topo *topo, const tutti_topo_domain *domain)
{
    const tutti_topo_link link = domain->link;
    /* The rate of one ring says little of a full mesh of xGMI, where a rank has a link to each peer. */
    return (struct domain_path){PATH_DIRECT,
                                link <= TUTTI_TOPO_NVLINK ? LINK_NVLINK
                                : link == TUTTI_TOPO_XGMI ? LINK_XGMI
                                                          : LINK_PCIE,
                                !domain->uniform,
                                domain->uniform && link == TUTTI_TOPO_XGMI ? 0 : domain->ring_rate * PER_MICROSECOND,
                                topo_part_size(topo, domain)};
}

/* The partitions of one GPU are one node. */
static bool has_known_links(const tutti_topo_domain *domain)
{
    return domain->gpu_count > 1 && !domain->assumed;
}

static bool is_too_far(const tutti_topo_domain *domain)
{
    return (int)(has_known_links(domain) ? domain->link : TUTTI_TOPO_SELF) >
           read_level(SETTING_P2P_LEVEL, TUTTI_TOPO_NETWORK);
}

tutti_status paths_predict(const struct device *device, int size, struct domain_path *path)
{
    *path = (struct domain_path){.path = PATH_DIRECT,
                                 .link = device->backend->streams ? LINK_SHARED_GPU : LINK_HOST_MEMORY};
    if (!device->backend->streams || size == 1)
        return TUTTI_OK;
    tutti_topo_domain domain = {0};
    const int count = (int)least(least(size, MAX_RANKS), device->backend->count());
    const tutti_topo *topo = NULL;
    tutti_status status = count > 1 ? topo_of_machine(false, &topo) : TUTTI_OK;
    int gpus[MAX_RANKS];
    if (topo && topo->gpu_count >= count &&
        !topo_describe(topo, memcpy(gpus, topo->gpus, count * sizeof *gpus), count, &domain))
        return fail_system("cannot search for a ring");
    if (setting_integer(SETTING_P2P_DISABLE) || device->isolated || is_too_far(&domain))
        *path = (struct domain_path){.path = PATH_HOST, .link = LINK_PINNED};
    else if (has_known_links(&domain))
        *path = paths_of_topology(topo, &domain);
    else if (count > 1)
        path->link = assumed_link(device);
    return status;
}

static tutti_status read_links(const struct paths *paths, struct survey *survey, tutti_topo_domain *domain)
{
    int *gpus = calloc(paths->topo->gpu_count, sizeof *gpus);
    const int count = gpus ? list_gpus(paths, gpus) : 0;
    if (!gpus || (count && !topo_describe(paths->topo, gpus, count, domain))) {
        free(gpus);
        return fail_system("rank %d cannot search for a ring", paths->placement.rank);
    }
    while (survey->ring_place < count && gpus[survey->ring_place] != paths->gpu)
        survey->ring_place++;
    survey->adapter_rate = adapter_share(paths, gpus, count);
    if (has_known_links(domain)) {
        const struct domain_path path = paths_of_topology(paths->topo, domain);
        survey->link = path.link;
        survey->uneven = path.uneven;
        survey->port_rate = path.port_rate;
        survey->part = path.part;
    }
    free(gpus);
    return TUTTI_OK;
}

static tutti_status survey_host(struct paths *paths, struct survey *survey)
{
    tutti_status status =
        topo_of_machine(paths->placement.rank == setting_integer(SETTING_TOPO_DUMP_RANK), &paths->topo);
    if (status != TUTTI_OK || !paths->device->backend->streams)
        return status;
    tutti_topo_domain domain = {0};
    paths->gpu = topo_find_gpu(paths->topo, paths->device->bus);
    if (paths->gpu >= 0) {
        const tutti_topo_node *gpu = &paths->topo->nodes[paths->gpu];
        log_info(LOG_GRAPH, "GPU %s is near cores [%s] and adapter [%s], in clique [%s]", gpu->bus_id, gpu->cores,
                 gpu->adapter < 0 ? "" : paths->topo->nodes[gpu->adapter].name, gpu->clique);
        survey->clique = hash_clique(gpu->clique);
        status = read_links(paths, survey, &domain);
    }
    if (is_too_far(&domain))
        survey->closed_paths = 1 << PATH_DIRECT | 1 << PATH_FABRIC;
    return status;
}

/* Discovery takes longer than all the rest of an init. */
static bool can_matter(const struct paths *paths)
{
    const struct peer_info *infos = paths->infos;
    for (const struct peer_info *info = infos; info < infos + paths->placement.size; info++)
        if (info->asks_for_survey || info->insists_on_fabric ||
            (paths->device->backend->streams && (info->host != infos->host || !share_a_device(info, infos))))
            return true;
    return false;
}

static bool clique_spans_hosts(const struct paths *paths, int rank)
{
    for (int other = 0; other < paths->placement.size && paths->surveys[rank].clique; other++)
        if (paths->surveys[other].clique == paths->surveys[rank].clique &&
            paths->infos[other].open_paths >> PATH_FABRIC & 1 && paths->infos[other].host != paths->infos[rank].host)
            return true;
    return false;
}

tutti_status paths_survey(struct paths *paths, struct bootstrap *bootstrap, struct deadline deadline)
{
    tutti_status status = TUTTI_OK;
    paths->gpu = -1;
    if (can_matter(paths)) {
        struct survey mine = {0};
        status = survey_host(paths, &mine);
        status = status == TUTTI_OK ? bootstrap_all_gather(bootstrap, &mine, sizeof mine, paths->surveys, deadline)
                                    : bootstrap_agree(bootstrap, status, deadline);
    }
    for (int rank = 0; rank < paths->placement.size && status == TUTTI_OK; rank++)
        paths->infos[rank].open_paths &= ~paths->surveys[rank].closed_paths;
    for (int rank = 0; rank < paths->placement.size && status == TUTTI_OK; rank++) {
        const struct survey *survey = &paths->surveys[rank];
        struct peer_info *info = &paths->infos[rank];
        if (!info->insists_on_fabric && !clique_spans_hosts(paths, rank))
            info->open_paths &= ~(1U << PATH_FABRIC);
        if (survey->adapter_rate > 0 && (paths->adapter_rate == 0 || survey->adapter_rate < paths->adapter_rate))
            paths->adapter_rate = survey->adapter_rate;
    }
    return status;
}

static bool has_known_place(const tutti_topo *topo, int node)
{
    return node >= 0 && !topo->nodes[node].hidden;
}

/* A job that loses GPUDirect only runs slower, so nobody would ask why. */
static void warn_of_unknown_distance(const struct paths *paths, const char *adapter)
{
    /* Orders nothing: it only picks one thread to speak. */
    static atomic_bool warned;
    if (paths->device->rdma && !setting_text(SETTING_GDR_LEVEL) && !atomic_exchange(&warned, true))
        log_alert("GPUDirect RDMA is off between GPU %d and %.64s, as their places in the PCI tree are unknown: mount "
                  "/sys in the container, or set NCCL_TOPO_FILE or NCCL_NET_GDR_LEVEL",
                  paths->device->ordinal, adapter);
}

struct net_nearness paths_nearness(void *context, const char *adapter, const char *pci_path)
{
    const struct paths *paths = context;
    const int node = paths->gpu < 0 ? -1 : topo_find_adapter(paths->topo, adapter, pci_path);
    /* One with no place on the bus, as in a virtual machine, is as far as can be within a host. */
    const int link = node < 0 ? TUTTI_TOPO_CROSS_NUMA : (int)topo_path(paths->topo, paths->gpu, node).link;
    const int usual =
        node >= 0 && topo_is_on_c2c(paths->topo, paths->gpu) ? TUTTI_TOPO_HOST_BRIDGE : TUTTI_TOPO_PCIE_TREE;
    const bool is_on_a_bus = node < 0 ? *pci_path : *paths->topo->nodes[node].bus_id;
    if (link > usual && is_on_a_bus &&
        !(has_known_place(paths->topo, paths->gpu) && has_known_place(paths->topo, node)))
        warn_of_unknown_distance(paths, adapter);
    return (struct net_nearness){
        .distance = node >= 0 && topo_is_for_management(paths->topo, node) ? TUTTI_TOPO_NETWORK + link : link,
        .gpu_direct = paths->device->rdma && link <= read_level(SETTING_GDR_LEVEL, usual),
        .needs_flush = node < 0 || (topo_is_on_c2c(paths->topo, paths->gpu) && link <= TUTTI_TOPO_PCIE_TREE),
    };
}

void paths_set_affinity(const struct paths *paths, pthread_t thread)
{
    cpu_set_t near, allowed;
    CPU_ZERO(&near);
    char *at = paths->gpu < 0 ? "" : (char *)paths->topo->nodes[paths->gpu].cores;
    for (; *at; at += *at == ',') {
        const long first = strtol(at, &at, 10), last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long core = first; core <= last && core < CPU_SETSIZE; core++)
            CPU_SET(core, &near);
    }
    if (!setting_integer(SETTING_IGNORE_AFFINITY) && sched_getaffinity(getpid(), sizeof allowed, &allowed) == 0)
        CPU_AND(&near, &near, &allowed);
    if (CPU_COUNT(&near))
        pthread_setaffinity_np(thread, sizeof near, &near);
}
