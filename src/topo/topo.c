/* Looks things up in a topology. */
#include "topo/topo.h"

#include <string.h>

#include "base/error.h"
#include "topo/tree.h"

const tutti_topo_node *tutti_topo_get_node(const tutti_topo *topo, int node)
{
    return topo && node >= 0 && node < topo->node_count ? &topo->nodes[node] : NULL;
}

const tutti_topo_domain *tutti_topo_get_domain(const tutti_topo *topo, int domain)
{
    return topo && domain >= 0 && domain < topo->domain_count ? &topo->domains[domain] : NULL;
}

/* A driver gives no function number, and the partitions of an AMD GPU differ only in that. */
int topo_find_gpu(const tutti_topo *topo, uint64_t bus)
{
    int found = -1;
    for (int i = topo->gpu_count - 1; i >= 0; i--) {
        const uint64_t other = (uint64_t)bus_parse(topo->nodes[topo->gpus[i]].bus_id);
        if (other == bus)
            return topo->gpus[i];
        if ((other ^ bus) <= BUS_FUNCTION_MASK)
            found = topo->gpus[i];
    }
    return found;
}

int topo_find_adapter(const tutti_topo *topo, const char *name, const char *sysfs_path)
{
    const char *slash = strrchr(sysfs_path, '/');
    const int64_t bus = bus_parse(slash ? slash + 1 : sysfs_path);
    int found = -1;
    for (int i = 0; i < topo->adapter_count; i++) {
        const tutti_topo_node *adapter = &topo->nodes[topo->adapters[i]];
        if (*name && strcmp(adapter->name, name) == 0)
            return topo->adapters[i];
        if (bus != NO_BUS && bus_parse(adapter->bus_id) == bus)
            found = topo->adapters[i];
    }
    return found;
}

const char *tutti_topo_link_name(tutti_topo_link link)
{
    static const char *const names[] = {
        [TUTTI_TOPO_SELF] = "self",
        [TUTTI_TOPO_NVLINK] = "nvlink",
        [TUTTI_TOPO_XGMI] = "xgmi",
        [TUTTI_TOPO_PCIE_SWITCH] = "pcie-switch",
        [TUTTI_TOPO_PCIE_TREE] = "pcie-tree",
        [TUTTI_TOPO_HOST_BRIDGE] = "host-bridge",
        [TUTTI_TOPO_CROSS_NUMA] = "cross-numa",
        [TUTTI_TOPO_NETWORK] = "network",
    };
    return (unsigned)link < sizeof names / sizeof *names ? names[link] : NULL;
}

static bool is_endpoint(const tutti_topo *topo, int index)
{
    const tutti_topo_node *node = tutti_topo_get_node(topo, index);
    return node && (node->kind == TUTTI_TOPO_GPU || node->kind == TUTTI_TOPO_ADAPTER);
}

tutti_status tutti_topo_get_path(const tutti_topo *topo, int from, int to, tutti_topo_link *link, int *links,
                                 int *relays, double *rate)
{
    if (!is_endpoint(topo, from) || !is_endpoint(topo, to))
        return fail(TUTTI_ERROR_ARGUMENT, "node %d is no GPU and no adapter", is_endpoint(topo, from) ? to : from);
    struct topo_path path = topo_path(topo, from, to);
    if (link)
        *link = path.link;
    if (links)
        *links = path.links;
    if (relays)
        *relays = path.relays;
    if (rate)
        *rate = path.rate;
    return TUTTI_OK;
}
