#include "topo/discover.h"

#include <string.h>

#include "base/log.h"

struct element *discover_gpu(struct discovered_host *machine, int64_t bus, int device)
{
    struct element *pci = board_place(machine, bus), *gpu = tree_child(pci, TAG_GPU);
    if (!gpu)
        gpu = tree_add(machine->tree, pci, TAG_GPU);
    if (pci)
        pci->found = true;
    machine->gpus++;
    tree_fill(machine->tree, gpu, "dev", "%d", device);
    /* NCCL's tools pass over a GPU without a rank. */
    tree_fill(machine->tree, gpu, "rank", "%d", device);
    return gpu;
}

struct element *discover_link(struct discovered_host *machine, struct element *gpu, enum tag tag, const char *target)
{
    struct element *link = tree_child(gpu, tag);
    while (link && strcmp(tree_text(link, "target"), target) != 0)
        link = link->next;
    if (!link)
        link = tree_add(machine->tree, gpu, tag);
    tree_fill(machine->tree, link, "target", "%s", target);
    tree_set(machine->tree, link, "count", tree_print(machine->tree, "%d", (int)tree_integer(link, "count", 0) + 1));
    return link;
}

bool discover_has_links(const struct element *gpu)
{
    return tree_child(gpu, TAG_NVLINK) || tree_child(gpu, TAG_XGMI);
}

/* A cloud's file describes the whole machine, of which a container may have a part. */
static void drop_absent_gpus(struct tree *tree, struct element *parent)
{
    for (struct element *child = parent->child, *next; child; child = next) {
        next = child->next;
        if (child->tag == TAG_PCI && tree_is_gpu(child) && !child->found) {
            log_info(LOG_GRAPH, "The driver has no GPU at %s, which the topology file lists",
                     tree_text(child, "busid"));
            tree_remove(tree, child);
        } else {
            drop_absent_gpus(tree, child);
        }
    }
}

void discover(struct tree *tree, struct element *host, const char *sysfs)
{
    struct discovered_host machine = {.tree = tree, .host = host, .sysfs = sysfs};
    board_discover_cpus(&machine);
    nvml_discover(&machine);
    sysfs_discover_gpus(&machine);
    if (machine.gpus)
        drop_absent_gpus(tree, host);
    else
        sysfs_discover_gpus_by_class(&machine);
    sysfs_discover_adapters(&machine);
    if (!host->child)
        board_any_cpu(&machine);
}
