/* Tutti's view of what is connected to what: hosts, CPUs, PCIe switches, GPUs and network adapters.
 *
 * A topology never changes, so any thread may read it. It owns every struct and string that it hands out. Structs may
 * gain fields at their end, and enums may gain values. Rates are in GB/s each way, and 0 where unknown. */
#ifndef TUTTI_TOPO_H
#define TUTTI_TOPO_H

#include "tutti.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tutti_topo tutti_topo;

/* Reads `count` files of NCCL's or RCCL's topology XML, each as a host of its own. With none, it discovers this
 * machine, starting from $NCCL_TOPO_FILE unless that is empty or missing. The result is also written to
 * $NCCL_TOPO_DUMP_FILE. */
TUTTI_API tutti_status tutti_topo_create(const char *const *files, int count, tutti_topo **topo);
TUTTI_API void tutti_topo_destroy(tutti_topo *topo);

typedef enum tutti_topo_kind {
    TUTTI_TOPO_HOST = 0,
    TUTTI_TOPO_CPU = 1, /* a NUMA node */
    TUTTI_TOPO_SWITCH = 2,
    TUTTI_TOPO_GPU = 3,
    TUTTI_TOPO_ADAPTER = 4, /* one port */
    TUTTI_TOPO_OTHER = 5,   /* a PCI device of another class, or of none that is known */
} tutti_topo_kind;

/* Strings are "" and numbers -1 where they are unknown or do not apply. */
typedef struct tutti_topo_node {
    tutti_topo_kind kind;
    int number;         /* among all nodes of its kind, from 0 */
    int parent, host;   /* nodes */
    int numa;           /* the id of the nearest NUMA node */
    int device;         /* a GPU's number on its host */
    int adapter;        /* the node of a GPU's nearest adapter */
    int domain;         /* a GPU's */
    const char *name;   /* of a host or an adapter; the model of a CPU or a GPU */
    const char *bus_id; /* unique only on its host */
    const char *cores;  /* the nearest, as in "0-23,48-71" */
    const char *clique; /* of multi-node NVLink, as in "UUID.7" */
    double uplink;      /* the rate of the link to its parent */
    double speed;       /* the rate of an adapter's port */
    int hidden;         /* 1 if sysfs hid the device and no file placed it: its switch and NUMA node are unknown */
} tutti_topo_node;

/* Nodes are numbered from 0, each before its children. NULL past the last. */
TUTTI_API const tutti_topo_node *tutti_topo_get_node(const tutti_topo *topo, int node);

/* Nearest first. */
typedef enum tutti_topo_link {
    TUTTI_TOPO_SELF = 0,
    TUTTI_TOPO_NVLINK = 1,
    TUTTI_TOPO_XGMI = 2,
    TUTTI_TOPO_PCIE_SWITCH = 3, /* one switch */
    TUTTI_TOPO_PCIE_TREE = 4,   /* several switches, and no CPU */
    TUTTI_TOPO_HOST_BRIDGE = 5, /* one CPU */
    TUTTI_TOPO_CROSS_NUMA = 6,  /* the link between two NUMA nodes */
    TUTTI_TOPO_NETWORK = 7,
} tutti_topo_link;

/* "nvlink", "pcie-switch" and so on, or NULL for no such value. */
TUTTI_API const char *tutti_topo_link_name(tutti_topo_link link);

/* The best path between two nodes that are GPUs or adapters. Any output may be NULL. `links` counts the NVLinks or xGMI
 * links side by side, `relays` the GPUs in between, and `rate` is that of the narrowest part. */
TUTTI_API tutti_status tutti_topo_get_path(const tutti_topo *topo, int from, int to, tutti_topo_link *link, int *links,
                                           int *relays, double *rate);

/* GPUs that should be able to load and store each other's memory. */
typedef struct tutti_topo_domain {
    int gpu_count, host_count;
    const int *gpus;      /* nodes, as a ring that follows the best links */
    tutti_topo_link link; /* of the farthest pair */
    int uniform;          /* every pair has an equal, direct path */
    int assumed;          /* a skeleton gave its GPUs but not their links, so there may be better ones than `link` */
    double ring_rate;     /* of the ring's slowest step */
} tutti_topo_domain;

/* Domains are numbered from 0, and each GPU is in one. NULL past the last. */
TUTTI_API const tutti_topo_domain *tutti_topo_get_domain(const tutti_topo *topo, int domain);

#ifdef __cplusplus
}
#endif

#endif
