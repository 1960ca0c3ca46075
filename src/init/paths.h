/* Which ranks form a domain, and over which path. Every rank derives the same answer from the same peer infos.
 *
 * A proposal counts only once probe_run() has sent data over it. A domain that fails gives up its path, and the ranks
 * are divided again: a clique falls into its hosts, a host goes through host memory, and at last each rank is alone. */
#ifndef TUTTI_INIT_PATHS_H
#define TUTTI_INIT_PATHS_H

#include <pthread.h>
#include <string.h>

#include "algo/machine.h"
#include "bootstrap/bootstrap.h"
#include "device/device.h"
#include "net/net.h"

/* What each rank tells the others of its device and its place. */
struct peer_info {
    int32_t host, process;
    uint64_t creator, bus;
    int32_t ordinal, processors, channels;
    int32_t asks_for_survey, insists_on_fabric; /* by its settings */
    uint32_t open_paths;                        /* a bit for each that the rank may still try */
    unsigned char uuid[16];
};

/* What a rank reads in its host's topology, of all the ranks there. Zeros where it could not. */
struct survey {
    uint64_t clique; /* a hash */
    double port_rate, adapter_rate;
    int32_t ring_place; /* of its GPU in their ring */
    int32_t link;       /* an enum link_kind between separate GPUs */
    int32_t uneven, part;
    uint32_t closed_paths;
};

struct domain_path {
    enum path path;
    enum link_kind link;
    bool uneven; /* these three are as in struct domain */
    double port_rate;
    int part;
};

/* Read-only outside paths*.c. */
struct paths {
    const struct device *device;
    struct placement placement;
    struct domain_path *domains;
    int processors;      /* the fewest that any rank has to itself */
    double adapter_rate; /* as in struct domain */

    /* This rank's. */
    int slot, slots; /* as in struct net_options */

    struct peer_info *infos;
    struct survey *surveys;
    const struct tutti_topo *topo; /* NULL where it cannot matter */
    int gpu;                       /* this rank's node in it, or -1 */
};

/* Collective, once the ranks know that they have one back end. `paths` comes as zeros, but for the device and the
 * placement's rank and size. `creator` is the thread that asked for the communicator. */
tutti_status paths_propose(struct paths *paths, struct bootstrap *bootstrap, pthread_t creator,
                           struct deadline deadline);
void paths_free(struct paths *paths);

/* A step of that. Fills the surveys where the topology can matter, and closes the paths that it rules out. */
tutti_status paths_survey(struct paths *paths, struct bootstrap *bootstrap, struct deadline deadline);

/* Takes the path from a rank whose domain failed over it. paths_divide() must follow. */
void paths_give_up(struct paths *paths, int rank);
void paths_divide(struct paths *paths);

/* The domain's shape and heap. The limits' link, size and processors are filled in here. */
struct domain paths_shape(const struct paths *paths, int domain, struct domain_limits limits);

/* For a model: what a topology's domain would be, and what `size` ranks on this machine's first devices would get. */
struct tutti_topo_domain;
struct domain_path paths_of_topology(const struct tutti_topo *topo, const struct tutti_topo_domain *domain);
tutti_status paths_predict(const struct device *device, int size, struct domain_path *path);

/* For struct net_options, with the paths as the context. */
struct net_nearness paths_nearness(void *context, const char *adapter, const char *pci_path);

/* Keeps one of our threads to the cores near the rank's GPU, where those are known. */
void paths_set_affinity(const struct paths *paths, pthread_t thread);

/* On the CPU, all do. */
static inline bool share_a_device(const struct peer_info *a, const struct peer_info *b)
{
    return memcmp(a->uuid, b->uuid, sizeof a->uuid) == 0;
}

/* GPUs that no topology describes are taken to have their maker's own links. */
static inline enum link_kind assumed_link(const struct device *device)
{
    return device->backend->kind == TUTTI_BACKEND_CUDA ? LINK_NVLINK : LINK_XGMI;
}

static inline int domain_size(struct cluster cluster, int domain)
{
    return cluster.firsts[domain + 1] - cluster.firsts[domain];
}

#endif
