/* From elements to nodes. A pci element is no node itself, but a switch, or one node for each GPU and port in it. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "topo/build.h"

/* The rates here are those that NCCL and RCCL plan with: payload, not signalling. */
static double pcie_rate(const struct element *pci)
{
    static const struct {
        double transfers, gigabits;
    } lanes[] = {{2, 1.5}, {5, 3}, {8, 6}, {16, 12}, {32, 24}, {64, 48}};
    double gigabits = 0;
    for (size_t i = 0; i < sizeof lanes / sizeof *lanes; i++)
        if (strtol(tree_text(pci, "link_speed"), NULL, 10) == lanes[i].transfers)
            gigabits = lanes[i].gigabits;
    int64_t width = tree_integer(pci, "link_width", 0);
    return gigabits * (double)(width && width != 255 ? width : 16) / 8;
}

static double gpu_link_rate(const struct element *gpu)
{
    const char *gcn = tree_text(gpu, "gcn");
    if (*gcn || tree_child(gpu, TAG_XGMI)) {
        gcn += strspn(gcn, "gfx");
        if (strncmp(gcn, "94", 2) == 0 || strncmp(gcn, "95", 2) == 0)
            return 48;
        return strncmp(gcn, "90a", 3) == 0 || strcmp(gcn, "910") == 0 ? 36 : 24;
    }
    int64_t sm = tree_integer(gpu, "sm", 80);
    return sm >= 100 ? 40.1 : sm >= 90 ? 20.6 : sm == 86 ? 12 : sm >= 70 ? 20 : 18;
}

/* From groups of 32 bits, highest first, to a list of ranges. */
static const char *core_list(struct tree *tree, const char *mask)
{
    int groups = 1;
    for (const char *at = mask; *at; at++)
        groups += *at == ',';
    char *list = calloc(groups, 16 * sizeof "1234567,"), *end = list;
    const char *group = mask + strlen(mask);
    uint32_t bits = 0;
    for (int core = 0, first = -1; list && core <= 32 * groups; core++, bits >>= 1) {
        if (core % 32 == 0 && core < 32 * groups) {
            const char *comma = memrchr(mask, ',', group - mask);
            bits = (uint32_t)strtoul(comma ? comma + 1 : mask, NULL, 16);
            group = comma ? comma : mask;
        }
        if (bits & 1 && first < 0)
            first = core;
        if (!(bits & 1) && first >= 0) {
            end += sprintf(end, core - 1 > first ? "%s%d-%d" : "%s%d", end == list ? "" : ",", first, core - 1);
            first = -1;
        }
    }
    tree->exhausted |= !list;
    const char *ranges = tree_print(tree, "%s", list ? list : "");
    free(list);
    return ranges;
}

static tutti_topo_node *add_node(tutti_topo *topo, tutti_topo_kind kind, int parent, const struct element *pci)
{
    int index = topo->node_count++;
    const tutti_topo_node *above = parent < 0 ? NULL : &topo->nodes[parent];
    topo->wiring[index].depth = above ? topo->wiring[parent].depth + 1 : 0;
    topo->nodes[index] = (tutti_topo_node){
        .kind = kind,
        .parent = parent,
        .host = above ? above->host : index,
        .numa = above ? above->numa : -1,
        .device = -1,
        .adapter = -1,
        .domain = -1,
        .name = "",
        .bus_id = pci ? bus_text(topo->tree, pci->bus) : "",
        .cores = above ? above->cores : "",
        .clique = "",
        .uplink = pci ? pcie_rate(pci) : 0,
        .hidden = tree_integer(pci, "hidden", 0) != 0,
    };
    return &topo->nodes[index];
}

/* `gpu` is NULL in a skeleton. */
static void add_gpu(tutti_topo *topo, int parent, const struct element *pci, const struct element *gpu)
{
    struct wiring *wiring = &topo->wiring[topo->node_count];
    wiring->element = gpu;
    wiring->link_rate = gpu_link_rate(gpu);
    topo->gpus[topo->gpu_count++] = topo->node_count;

    tutti_topo_node *node = add_node(topo, TUTTI_TOPO_GPU, parent, pci);
    node->device = (int)tree_integer(gpu, "dev", -1);
    const char *gcn = tree_text(gpu, "gcn");
    if (*tree_text(gpu, "model"))
        node->name = tree_text(gpu, "model");
    else if (*gcn)
        node->name = tree_print(topo->tree, "gfx%s", strcmp(gcn, "910") == 0 ? "90a" : gcn + strspn(gcn, "gfx"));
    else if (*tree_text(gpu, "sm"))
        node->name = tree_print(topo->tree, "sm_%s", tree_text(gpu, "sm"));

    /* A fabric of one host has a UUID of zeros. */
    const char *cluster = tree_text(gpu, "cluster_uuid");
    char *clique = cluster[strspn(cluster, "0-")] ? tree_alloc(topo->tree, strlen(cluster) + 16, 1) : NULL;
    if (clique) {
        sprintf(clique, "%s.%u", cluster, (unsigned)tree_integer(gpu, "clique_id", 0));
        for (char *at = clique; *at; at++)
            *at = (char)tolower((unsigned char)*at);
        node->clique = clique;
    }

    const struct element *c2c = tree_child(gpu, TAG_C2C);
    double c2c_rate = (double)(tree_integer(c2c, "count", 0) * tree_integer(c2c, "bw", 0)) / 1000;
    if (c2c_rate > 0 && topo->nodes[parent].kind == TUTTI_TOPO_CPU)
        node->uplink = c2c_rate;
}

/* `net` is NULL in a skeleton, and `pci` for an adapter that is on no bus. */
static void add_adapter(tutti_topo *topo, int parent, const struct element *pci, const struct element *net)
{
    topo->adapters[topo->adapter_count++] = topo->node_count;
    tutti_topo_node *node = add_node(topo, TUTTI_TOPO_ADAPTER, parent, pci);
    node->name = tree_text(net, "name");
    int64_t megabits = tree_integer(net, "speed", 0);
    node->speed = megabits > 0 ? (double)megabits / 8000 : 0;
}

static void add_nic(tutti_topo *topo, int parent, const struct element *pci, const struct element *nic)
{
    if (!nic->child && pci)
        add_adapter(topo, parent, pci, NULL);
    for (const struct element *net = nic->child; net; net = net->next)
        add_adapter(topo, parent, pci, net);
}

static void add_pci(tutti_topo *topo, int parent, struct element *pci)
{
    int first = topo->node_count;
    for (const struct element *child = pci->child; child; child = child->next)
        if (child->tag == TAG_GPU)
            add_gpu(topo, parent, pci, child);
    for (const struct element *child = pci->child; child; child = child->next)
        if (child->tag == TAG_NIC)
            add_nic(topo, parent, pci, child);
    pci->node = first;

    int64_t class = tree_integer(pci, "class", 0);
    if (tree_child(pci, TAG_PCI) || (first == topo->node_count && class == CLASS_BRIDGE)) {
        int index = topo->node_count;
        topo->wiring[index].element = pci;
        add_node(topo, TUTTI_TOPO_SWITCH, parent, pci);
        for (struct element *child = pci->child; child; child = child->next)
            if (child->tag == TAG_PCI)
                add_pci(topo, index, child);
    } else if (first == topo->node_count) {
        if (tree_is_gpu(pci))
            add_gpu(topo, parent, pci, NULL);
        else if (tree_is_adapter(pci))
            add_adapter(topo, parent, pci, NULL);
        else
            add_node(topo, TUTTI_TOPO_OTHER, parent, pci);
    }
}

static void add_cpu(tutti_topo *topo, int host, const struct element *cpu)
{
    int index = topo->node_count;
    tutti_topo_node *node = add_node(topo, TUTTI_TOPO_CPU, host, NULL);
    node->numa = (int)tree_integer(cpu, "numaid", -1);
    node->cores = core_list(topo->tree, tree_text(cpu, "affinity"));
    node->name = tree_text(cpu, *tree_text(cpu, "vendor") ? "vendor" : "arch");
    for (struct element *child = cpu->child; child; child = child->next) {
        if (child->tag == TAG_PCI)
            add_pci(topo, index, child);
        else
            add_nic(topo, index, NULL, child);
    }
}

/* By the driver's numbers, and those without one last, in the order of the tree. */
static int compare_gpus(const void *left, const void *right, void *nodes)
{
    int a = *(const int *)left, b = *(const int *)right;
    unsigned device_a = ((tutti_topo_node *)nodes)[a].device, device_b = ((tutti_topo_node *)nodes)[b].device;
    return device_a != device_b ? (device_a > device_b) - (device_a < device_b) : a - b;
}

void nodes_build(tutti_topo *topo)
{
    size_t most = topo->tree->element_count;
    topo->nodes = tree_alloc(topo->tree, most, sizeof *topo->nodes);
    topo->wiring = tree_alloc(topo->tree, most, sizeof *topo->wiring);
    topo->gpus = tree_alloc(topo->tree, most, sizeof *topo->gpus);
    topo->adapters = tree_alloc(topo->tree, most, sizeof *topo->adapters);
    if (topo->tree->exhausted)
        return;

    for (const struct element *system = topo->tree->top.child; system; system = system->next) {
        int host = topo->node_count, first_gpu = topo->gpu_count;
        add_node(topo, TUTTI_TOPO_HOST, -1, NULL)->name = system->label;
        for (const struct element *cpu = system->child; cpu; cpu = cpu->next)
            add_cpu(topo, host, cpu);
        int gpus = topo->gpu_count - first_gpu;
        topo->wiring[host] = (struct wiring){.element = system, .first_gpu = first_gpu, .gpus = gpus};
        qsort_r(topo->gpus + first_gpu, gpus, sizeof *topo->gpus, compare_gpus, topo->nodes);
        topo->host_count++;
    }

    int counts[TUTTI_TOPO_OTHER + 1] = {0};
    for (int i = 0; i < topo->node_count; i++)
        topo->nodes[i].number = counts[topo->nodes[i].kind]++;
    for (int i = 0; i < topo->gpu_count; i++)
        topo->nodes[topo->gpus[i]].number = i;
}
