#include "topo/view.h"

#include <stdlib.h>
#include <string.h>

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

struct words node_title(const struct view *view, int index)
{
    const tutti_topo_node *node = view_node(view, index);
    switch (node->kind) {
    case TUTTI_TOPO_HOST:
        return words("Host %d", node->number);
    case TUTTI_TOPO_CPU:
        return node->numa < 0 ? words("CPU") : words("NUMA %d", node->numa);
    case TUTTI_TOPO_SWITCH:
        return words("Switch");
    case TUTTI_TOPO_GPU:
        return words("GPU%d", node->number);
    case TUTTI_TOPO_ADAPTER:
        return words("NIC%d", node->number);
    default:
        return words("Device");
    }
}

static void add(struct words *list, const char *word)
{
    if (*word)
        *list = words("%s%s%s", list->text, *list->text ? "  " : "", word);
}

struct words node_details(const struct view *view, int index)
{
    const tutti_topo_node *node = view_node(view, index);
    struct words list = {""};
    add(&list, node->bus_id);
    add(&list, node->name);
    if (node->kind == TUTTI_TOPO_CPU && *node->cores)
        add(&list, words("cores %s", node->cores).text);
    if (node->hidden)
        add(&list, "place unknown");
    if (node->speed > 0)
        add(&list, words("%g Gb/s", node->speed * 8).text);
    if (node->uplink > 0)
        add(&list, words("up %.4g GB/s", node->uplink).text);
    return list;
}

struct words path_label(struct path path)
{
    const char *label = link_words[path.link].label;
    if (path.relays)
        return words("%s+%d", label, path.relays);
    return path.links ? words("%s%d", label, path.links) : words("%s", label);
}

const char *link_legend(tutti_topo_link link)
{
    return link_words[link].legend;
}

struct words domain_summary(const tutti_topo_domain *domain)
{
    if (domain->gpu_count == 1)
        return words("1 GPU, uniform");
    struct words hosts = words(" on %d hosts", domain->host_count);
    struct words rate = words(", ring at %.4g GB/s", domain->ring_rate);
    return words("%d GPUs%s %s, %s%s", domain->gpu_count, domain->host_count > 1 ? hosts.text : "",
                 link_words[domain->link].phrase, domain->uniform ? "uniform" : "not uniform",
                 domain->ring_rate > 0 ? rate.text : "");
}
