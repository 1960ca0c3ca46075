/* Paths between GPUs and adapters, and each GPU's nearest adapter. */
#include <string.h>

#include "base/arithmetic.h"
#include "topo/build.h"

/* The lesser of two rates, of which 0 is unknown. */
static double narrower(double a, double b)
{
    return a > 0 && (a < b || b <= 0) ? a : b;
}

double topo_adapter_rate(const tutti_topo_node *adapter)
{
    return narrower(adapter->speed, adapter->uplink);
}

/* A GPU's place among those of its host. */
static int slot(const tutti_topo *topo, int gpu)
{
    return topo->nodes[gpu].number - topo->wiring[topo->nodes[gpu].host].first_gpu;
}

/* A pcilink goes round the CPU, from a switch above one node to a switch above the other. */
static bool find_pcilink(const tutti_topo *topo, int from, int to, double *rate)
{
    /* A filter of the chips above `to`, which saves comparing each of them with each above `from`. */
    enum { WORDS = 256 };
    uint64_t seen[WORDS] = {0};
    const tutti_topo_node *nodes = topo->nodes;
    for (int y = to; nodes[y].kind != TUTTI_TOPO_CPU; y = nodes[y].parent)
        seen[topo->wiring[y].chip / 64 % WORDS] |= UINT64_C(1) << topo->wiring[y].chip % 64;
    double up = 0;
    for (int x = from; nodes[x].kind != TUTTI_TOPO_CPU; x = nodes[x].parent) {
        const int chip = topo->wiring[x].chip;
        double down = up = narrower(up, nodes[x].uplink);
        if (!chip || !(seen[chip / 64 % WORDS] >> chip % 64 & 1))
            continue;
        for (int y = to; nodes[y].kind != TUTTI_TOPO_CPU; y = nodes[y].parent) {
            down = narrower(down, nodes[y].uplink);
            if (topo->wiring[y].chip == chip) {
                *rate = down;
                return true;
            }
        }
    }
    return false;
}

static struct topo_path pcie_path(const tutti_topo *topo, int from, int to)
{
    const tutti_topo_node *nodes = topo->nodes;
    struct topo_path path = {.link = TUTTI_TOPO_PCIE_TREE};
    int a = from, b = to;
    while (a != b) {
        int *deeper = topo->wiring[a].depth >= topo->wiring[b].depth ? &a : &b;
        path.rate = narrower(path.rate, nodes[*deeper].uplink);
        *deeper = nodes[*deeper].parent;
    }
    if (nodes[a].kind == TUTTI_TOPO_SWITCH) {
        if (nodes[from].parent == nodes[to].parent)
            path.link = TUTTI_TOPO_PCIE_SWITCH;
        return path;
    }

    if (find_pcilink(topo, from, to, &path.rate))
        return path;
    path.link = nodes[a].kind == TUTTI_TOPO_CPU ? TUTTI_TOPO_HOST_BRIDGE : TUTTI_TOPO_CROSS_NUMA;
    return path;
}

/* What a node can send to another host. */
static double network_rate(const tutti_topo *topo, int node)
{
    if (topo->nodes[node].kind == TUTTI_TOPO_ADAPTER)
        return topo_adapter_rate(&topo->nodes[node]);
    int adapter = topo->nodes[node].adapter;
    return adapter < 0 ? 0 : narrower(pcie_path(topo, node, adapter).rate, topo->nodes[adapter].speed);
}

struct topo_path topo_path(const tutti_topo *topo, int from, int to)
{
    if (from == to)
        return (struct topo_path){.link = TUTTI_TOPO_SELF};
    const tutti_topo_node *a = &topo->nodes[from], *b = &topo->nodes[to];
    if (a->kind == TUTTI_TOPO_GPU && b->kind == TUTTI_TOPO_GPU) {
        const struct wiring *x = &topo->wiring[from], *y = &topo->wiring[to];
        struct topo_path mesh = a->host == b->host && x->mesh ? x->mesh[slot(topo, to)] : (struct topo_path){0};
        int links = (int)least(x->switch_links, y->switch_links);
        double rate = links * narrower(x->link_rate, y->link_rate);
        bool via_switch = strcmp(a->clique, b->clique) == 0 && (*a->clique || (a->host == b->host && links));
        if (via_switch && (mesh.relays || rate >= mesh.rate))
            return (struct topo_path){.link = TUTTI_TOPO_NVLINK, .links = links, .rate = rate};
        if (mesh.links)
            return mesh;
    }
    if (a->host == b->host)
        return pcie_path(topo, from, to);
    double out = network_rate(topo, from), in = network_rate(topo, to);
    return (struct topo_path){.link = TUTTI_TOPO_NETWORK, .rate = out < in ? out : in};
}

/* The node of that kind which a link element names, or -1. */
static int target_of(const tutti_topo *topo, int node, const struct element *link, tutti_topo_kind kind)
{
    const struct element *host = topo->wiring[topo->nodes[node].host].element;
    const struct element *pci = tree_find_pci(topo->tree, host, bus_parse(tree_text(link, "target")));
    return pci && topo->nodes[pci->node].kind == kind ? pci->node : -1;
}

/* Union-find: while switches are being joined, `chip` leads to another of the same set, and at its root to itself. */
static int find_chip(tutti_topo *topo, int node)
{
    struct wiring *wiring = topo->wiring;
    if (!wiring[node].chip)
        wiring[node].chip = node;
    while (wiring[node].chip != node)
        node = wiring[node].chip = wiring[wiring[node].chip].chip;
    return node;
}

static void join_switches(tutti_topo *topo, int node)
{
    for (const struct element *link = topo->wiring[node].element->child; link; link = link->next) {
        int other = link->tag == TAG_PCILINK ? target_of(topo, node, link, TUTTI_TOPO_SWITCH) : -1;
        if (other < 0)
            continue;
        const int chip = find_chip(topo, node);
        topo->wiring[find_chip(topo, other)].chip = chip;
    }
}

static struct topo_path *mesh_row(tutti_topo *topo, int gpu)
{
    struct wiring *wiring = &topo->wiring[gpu];
    if (!wiring->mesh)
        wiring->mesh = tree_alloc(topo->tree, topo->wiring[topo->nodes[gpu].host].gpus, sizeof *wiring->mesh);
    return wiring->mesh;
}

/* Links to the GPU itself, to a CPU, or to a GPU that is not in the tree lead nowhere. */
static void read_links(tutti_topo *topo, int gpu)
{
    struct wiring *wiring = &topo->wiring[gpu];
    wiring->links_unknown = !wiring->element;
    for (const struct element *link = wiring->element ? wiring->element->child : NULL; link; link = link->next) {
        int count = (int)tree_integer(link, "count", 1);
        if (link->tag == TAG_C2C || !count)
            continue;
        int peer = target_of(topo, gpu, link, TUTTI_TOPO_GPU);
        wiring->links_unknown |= peer == gpu;
        if (link->tag == TAG_NVLINK && tree_integer(link, "tclass", peer < 0 ? CLASS_NVSWITCH : 0) == CLASS_NVSWITCH) {
            wiring->switch_links += count;
        } else if (peer >= 0 && peer != gpu && mesh_row(topo, gpu) && mesh_row(topo, peer)) {
            struct topo_path *path = &wiring->mesh[slot(topo, peer)];
            path->link = link->tag == TAG_NVLINK ? TUTTI_TOPO_NVLINK : TUTTI_TOPO_XGMI;
            path->links += count;
            path->rate = path->links * narrower(wiring->link_rate, topo->wiring[peer].link_rate);
        }
    }
}

static bool is_better(struct topo_path a, struct topo_path b)
{
    return !b.links || a.relays < b.relays || (a.relays == b.relays && a.rate > b.rate);
}

/* Fills in the paths through other GPUs, breadth first from each: the fewest relays, and of those the widest. */
static void relay(tutti_topo *topo, const struct wiring *host)
{
    const int *gpus = topo->gpus + host->first_gpu;
    int count = host->gpus;
    int *queue = tree_alloc(topo->tree, count, sizeof *queue);
    int *starts = tree_alloc(topo->tree, count + 1, sizeof *starts);
    int *neighbours = tree_alloc(topo->tree, (size_t)count * count, sizeof *neighbours);
    if (topo->tree->exhausted)
        return;

    /* A link that only one end lists goes both ways. */
    for (int a = 0; a < count; a++) {
        struct topo_path *row = topo->wiring[gpus[a]].mesh;
        starts[a + 1] = starts[a];
        for (int b = 0; row && b < count; b++) {
            const struct topo_path *back = topo->wiring[gpus[b]].mesh;
            if (back && back[a].links > row[b].links)
                row[b] = back[a];
            if (row[b].links)
                neighbours[starts[a + 1]++] = b;
        }
    }

    for (int a = 0; a < count; a++) {
        struct topo_path *row = topo->wiring[gpus[a]].mesh;
        int length = starts[a + 1] - starts[a];
        memcpy(queue, neighbours + starts[a], length * sizeof *queue);
        for (int head = 0; head < length; head++) {
            int via = queue[head];
            for (int i = starts[via]; i < starts[via + 1]; i++) {
                int b = neighbours[i];
                struct topo_path step = topo->wiring[gpus[via]].mesh[b];
                struct topo_path path = {step.link, (int)least(row[via].links, step.links), row[via].relays + 1,
                                         narrower(row[via].rate, step.rate)};
                if (b == a || !is_better(path, row[b]))
                    continue;
                if (!row[b].links)
                    queue[length++] = b;
                row[b] = path;
            }
        }
    }
}

/* A port whose driver tells no speed is a virtual machine's plain network, and counts as 10 Gb/s, as in NCCL. A
 * skeleton's adapter has no name yet, and only its PCIe link to go by. */
static double likely_rate(const tutti_topo_node *adapter)
{
    return *adapter->name && adapter->speed <= 0 ? 1.25 : topo_adapter_rate(adapter);
}

bool topo_is_on_c2c(const tutti_topo *topo, int gpu)
{
    return tree_child(topo->wiring[gpu].element, TAG_C2C);
}

bool topo_is_for_management(const tutti_topo *topo, int adapter)
{
    const tutti_topo_node *node = &topo->nodes[adapter];
    for (int i = 0; i < topo->adapter_count; i++) {
        const tutti_topo_node *other = &topo->nodes[topo->adapters[i]];
        if (other->host == node->host && likely_rate(other) > 0 && likely_rate(node) <= likely_rate(other) / 4)
            return true;
    }
    return false;
}

/* The nearest, then the fastest, then the one with the fewest GPUs so far. `users` is -1 for one that is not to have
 * any. */
static void choose_adapter(tutti_topo *topo, int gpu, int *users)
{
    tutti_topo_node *node = &topo->nodes[gpu];
    struct topo_path best = {.link = TUTTI_TOPO_NETWORK};
    int chosen = -1;
    for (int i = 0; i < topo->adapter_count; i++) {
        const tutti_topo_node *adapter = &topo->nodes[topo->adapters[i]];
        if (adapter->host != node->host || users[i] < 0)
            continue;
        struct topo_path path = pcie_path(topo, gpu, topo->adapters[i]);
        path.rate = narrower(path.rate, likely_rate(adapter));
        if (chosen < 0 || path.link < best.link ||
            (path.link == best.link &&
             (path.rate > best.rate || (path.rate == best.rate && users[i] < users[chosen])))) {
            best = path;
            chosen = i;
        }
    }
    if (chosen >= 0) {
        node->adapter = topo->adapters[chosen];
        users[chosen]++;
    }
}

void paths_build(tutti_topo *topo)
{
    for (int i = 0; i < topo->node_count; i++) {
        if (topo->nodes[i].kind == TUTTI_TOPO_SWITCH)
            join_switches(topo, i);
        if (topo->nodes[i].kind == TUTTI_TOPO_GPU)
            read_links(topo, i);
    }
    for (int i = 0; i < topo->node_count; i++) {
        if (topo->wiring[i].chip)
            topo->wiring[i].chip = find_chip(topo, i);
        if (topo->nodes[i].kind == TUTTI_TOPO_HOST)
            relay(topo, &topo->wiring[i]);
    }
    int *users = tree_alloc(topo->tree, topo->adapter_count, sizeof *users);
    for (int i = 0; users && i < topo->adapter_count; i++)
        users[i] = -topo_is_for_management(topo, topo->adapters[i]);
    for (int i = 0; users && i < topo->gpu_count; i++)
        choose_adapter(topo, topo->gpus[i], users);
}
