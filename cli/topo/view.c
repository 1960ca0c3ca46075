#include "topo/view.h"

#include <stdlib.h>

#include "cli.h"

static const struct {
    const char *label, *legend, *phrase;
} link_words[LINKS] = {
    [TUTTI_TOPO_SELF] = {"-", NULL, NULL},
    [TUTTI_TOPO_NVLINK] = {"NV", "NVn: n NVLinks; NV+n: NVLink through n other GPUs", "over NVLink"},
    [TUTTI_TOPO_XGMI] = {"XG", "XGn: n xGMI links; XG+n: xGMI through n other GPUs", "over xGMI"},
    [TUTTI_TOPO_PCIE_SWITCH] = {"PIX", "PIX: one PCIe switch", "on one PCIe switch"},
    [TUTTI_TOPO_PCIE_TREE] = {"PXB", "PXB: several PCIe switches", "across PCIe switches"},
    [TUTTI_TOPO_HOST_BRIDGE] = {"PHB", "PHB: PCIe through a CPU", "across a CPU"},
    [TUTTI_TOPO_CROSS_NUMA] = {"SYS", "SYS: PCIe and the link between NUMA nodes", "across NUMA nodes"},
    [TUTTI_TOPO_NETWORK] = {"NET", "NET: the network", "across the network"},
};

struct view view_open(const tutti_topo *topo)
{
    struct view view = {.topo = topo};
    while (view_node(&view, view.node_count))
        view.node_count++;
    while (tutti_topo_get_domain(topo, view.domain_count))
        view.domain_count++;
    for (int kind = 0; kind < KINDS; kind++)
        view.by_number[kind] = cli_alloc(view.node_count + 1, sizeof(int));
    for (int i = 0; i < view.node_count; i++) {
        const tutti_topo_node *node = view_node(&view, i);
        view.by_number[node->kind][node->number] = i;
        view.counts[node->kind]++;
    }
    return view;
}

void view_close(struct view *view)
{
    for (int kind = 0; kind < KINDS; kind++)
        free(view->by_number[kind]);
}

struct path view_path(const struct view *view, int from, int to)
{
    struct path path;
    cli_require(tutti_topo_get_path(view->topo, from, to, &path.link, &path.links, &path.relays, &path.rate));
    return path;
}

static void add_columns(const struct view *view, int host, tutti_topo_kind kind, struct matrix *matrix)
{
    for (int i = 0; i < view->counts[kind]; i++)
        if (host < 0 || view_node(view, view->by_number[kind][i])->host == host)
            matrix->nodes[matrix->columns++] = view->by_number[kind][i];
}

struct matrix view_matrix(const struct view *view, int host)
{
    struct matrix matrix = {.nodes = cli_alloc(view->node_count, sizeof(int))};
    add_columns(view, host, TUTTI_TOPO_GPU, &matrix);
    matrix.rows = matrix.columns;
    if (host >= 0 || view->counts[TUTTI_TOPO_HOST] == 1)
        add_columns(view, host, TUTTI_TOPO_ADAPTER, &matrix);
    return matrix;
}

struct string node_title(const struct view *view, int index)
{
    const tutti_topo_node *node = view_node(view, index);
    switch (node->kind) {
    case TUTTI_TOPO_HOST:
        return sprint("Host %d", node->number);
    case TUTTI_TOPO_CPU:
        return node->numa < 0 ? sprint("CPU") : sprint("NUMA %d", node->numa);
    case TUTTI_TOPO_SWITCH:
        return sprint("Switch");
    case TUTTI_TOPO_GPU:
        return sprint("GPU%d", node->number);
    case TUTTI_TOPO_ADAPTER:
        return sprint("NIC%d", node->number);
    default:
        return sprint("Device");
    }
}

static void add(struct string *list, const char *word)
{
    if (*word)
        *list = sprint("%s%s%s", list->text, *list->text ? "  " : "", word);
}

struct string node_details(const struct view *view, int index)
{
    const tutti_topo_node *node = view_node(view, index);
    struct string list = {""};
    add(&list, node->bus_id);
    add(&list, node->name);
    if (node->kind == TUTTI_TOPO_CPU && *node->cores)
        add(&list, sprint("cores %s", node->cores).text);
    if (node->hidden)
        add(&list, "place unknown");
    if (node->speed > 0)
        add(&list, sprint("%g Gb/s", node->speed * 8).text);
    if (node->uplink > 0)
        add(&list, sprint("up %.4g GB/s", node->uplink).text);
    return list;
}

struct string path_label(struct path path)
{
    const char *label = link_words[path.link].label;
    if (path.relays)
        return sprint("%s+%d", label, path.relays);
    return path.links ? sprint("%s%d", label, path.links) : sprint("%s", label);
}

const char *link_legend(tutti_topo_link link)
{
    return link_words[link].legend;
}

struct string domain_summary(const tutti_topo_domain *domain)
{
    if (domain->gpu_count == 1)
        return sprint("1 GPU, uniform");
    struct string hosts = sprint(" on %d hosts", domain->host_count);
    struct string rate = sprint(", ring at %.4g GB/s", domain->ring_rate);
    return sprint("%d GPUs%s %s, %s%s", domain->gpu_count, domain->host_count > 1 ? hosts.text : "",
                  link_words[domain->link].phrase, domain->uniform ? "uniform" : "not uniform",
                  domain->ring_rate > 0 ? rate.text : "");
}
