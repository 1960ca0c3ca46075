/* Discovery of this machine. Each source fills in only what the host's element lacks, so a file that was read into it
 * has the last word. A source that is absent adds nothing, and the GRAPH log says why. */
#ifndef TUTTI_TOPO_DISCOVER_H
#define TUTTI_TOPO_DISCOVER_H

#include "topo/tree.h"

struct discovered_host {
    struct tree *tree;
    struct element *host;
    const char *sysfs;        /* where it is mounted */
    int numa_nodes;           /* with cores, that sysfs lists */
    struct element *only_cpu; /* if that is one */
    int gpus;                 /* that the drivers reported */
};

/* Runs every source. */
void discover(struct tree *tree, struct element *host, const char *sysfs);

/* board.c: NUMA nodes and the PCIe tree. This one runs first. */
void board_discover_cpus(struct discovered_host *machine);

/* The cpu for a device whose NUMA node is unknown. */
struct element *board_any_cpu(struct discovered_host *machine);

/* The pci of a device, which is added with its switches if the host lacks it. One that sysfs does not show is
 * marked as hidden. */
struct element *board_place(struct discovered_host *machine, int64_t bus);

/* nvml.c: NVIDIA's GPUs, NVLink and cliques. */
void nvml_discover(struct discovered_host *machine);

/* sysfs.c: AMD's GPUs and xGMI, NVIDIA's GPUs by their PCI class alone, and adapters. */
void sysfs_discover_gpus(struct discovered_host *machine);
void sysfs_discover_gpus_by_class(struct discovered_host *machine);
void sysfs_discover_adapters(struct discovered_host *machine);

/* The file's text without its last newline, or "". */
const char *sysfs_read(struct discovered_host *machine, const char *folder, const char *name);

/* The paths in a folder, with mlx5_2 before mlx5_10, and NULL after the last. */
const char *const *sysfs_list(struct discovered_host *machine, const char *folder, const char *name);

/* For the sources of GPUs: the gpu element of the device at `bus`, marked as found. */
struct element *discover_gpu(struct discovered_host *machine, int64_t bus, int device);

/* Counts one more link from a GPU to `target`, and returns its element. */
struct element *discover_link(struct discovered_host *machine, struct element *gpu, enum tag tag, const char *target);

/* Whether a file gave the GPU's links. */
bool discover_has_links(const struct element *gpu);

#endif
