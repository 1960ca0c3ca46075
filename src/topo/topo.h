/* What is connected to what. Files and discovery give one tree of elements (tree.h), from which follow the nodes, the
 * paths and the proposed domains. include/tutti_topo.h describes nodes and domains. */
#ifndef TUTTI_TOPO_TOPO_H
#define TUTTI_TOPO_TOPO_H

#include <stdbool.h>
#include <stdint.h>

#include "tutti_topo.h"

/* Read-only outside this layer. tutti_topo_destroy() frees it all. */
struct tutti_topo {
    int node_count, host_count, gpu_count, adapter_count, domain_count;
    tutti_topo_node *nodes;
    int *gpus, *adapters; /* nodes, by their `number`: host by host */
    tutti_topo_domain *domains;

    struct tree *tree;
    struct wiring *wiring; /* for each node */
    const char *file;      /* of one that topo_of_machine() keeps: where it started from, or "" */
    tutti_topo *next;      /* among those */
};

/* Each file is a host, or several if NCCL dumped it from a multi-node NVLink clique. No setting is read. */
tutti_status topo_load(const char *const *files, int count, tutti_topo **topo);

/* This machine, starting from `file` unless that is NULL, empty or, with a warning, missing. `sysfs` is "/sys". */
tutti_status topo_discover(const char *file, const char *sysfs, tutti_topo **topo);

/* This machine, from NCCL_TOPO_FILE on. It is discovered once for each value of that, and lasts as long as the process.
 * With `dump`, it is also written to NCCL_TOPO_DUMP_FILE. A file that is missing, or a dump that cannot be written,
 * only gets a warning: images and job scripts set both for all the machines that they may run on. */
tutti_status topo_of_machine(bool dump, const tutti_topo **topo);

/* The node of the GPU at that PCI address, as hex digits, or -1. */
int topo_find_gpu(const tutti_topo *topo, uint64_t bus);

/* The node of an adapter, by its name or else by the end of its path in /sys, or -1. */
int topo_find_adapter(const tutti_topo *topo, const char *name, const char *sysfs_path);

/* Whether it is so much slower than its host's fastest that it is taken to be for management. */
bool topo_is_for_management(const tutti_topo *topo, int adapter);

/* Whether a GPU reaches its CPU, and so that CPU's adapters, over C2C and not PCIe. */
bool topo_is_on_c2c(const tutti_topo *topo, int gpu);

/* Describes GPUs, which come host by host, as a domain, and reorders them as its ring. False if memory ran out. */
bool topo_describe(const tutti_topo *topo, int *gpus, int count, tutti_topo_domain *described);

/* The longest runs into which the domain's ring divides so that each has only paths better than the domain's worst, as
 * do the GPUs of one socket or one switch. 1 if there are none. */
int topo_part_size(const tutti_topo *topo, const tutti_topo_domain *domain);

struct topo_path {
    tutti_topo_link link;
    int links, relays;
    double rate;
};

/* Between two nodes that are GPUs or adapters. */
struct topo_path topo_path(const tutti_topo *topo, int from, int to);

/* GB/s that an adapter can carry: the lesser of its port and its PCIe link, or the one that is known, or 0. */
double topo_adapter_rate(const tutti_topo_node *adapter);

#endif
