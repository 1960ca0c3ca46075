/* Which ranks form a domain, and over which path. Every rank derives the same answer from the same cards.
 *
 * A proposal counts only once probe_run() has sent data over it. A domain that fails gives up its path, and the ranks
 * are divided again: a clique falls into its hosts, a host goes through host memory, and at last each rank is alone. */
#ifndef TUTTI_INIT_PATHS_H
#define TUTTI_INIT_PATHS_H

#include <pthread.h>

#include "algo/machine.h"
#include "base/clock.h"
#include "net/net.h"
#include "plan/generate.h"
#include "topo/placement.h"
#include "tutti.h"

struct domain_path {
    enum path path;
    enum link_kind link;
    bool uneven; /* these two are as in struct domain */
    double port_rate;
};

/* Read-only outside paths*.c. */
struct paths {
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

/* Collective, once the ranks know that they have one back end. Fills comm->paths, which starts as zeros. */
tutti_status paths_propose(tutti_comm *comm, struct deadline deadline);
void paths_free(struct paths *paths);

/* Takes the path from a rank whose domain failed over it. paths_divide() must follow. */
void paths_give_up(struct paths *paths, int rank);
void paths_divide(tutti_comm *comm);

/* The domain's shape and heap. The wishes' link, size and processors are filled in here. */
struct domain paths_shape(const struct paths *paths, int domain, struct domain_limits limits);

/* For a model: what a topology's domain would be, and what `size` ranks on this machine's first devices would get. */
struct tutti_topo_domain;
struct domain_path paths_of_topology(const struct tutti_topo_domain *domain);
tutti_status paths_foresee(const struct device *device, int size, struct domain_path *path);

/* For struct net_options, with the communicator as the context. */
struct net_nearness paths_nearness(void *comm, const char *adapter, const char *pci_path);

/* Keeps one of our threads to the cores near the rank's GPU, where those are known. */
void paths_settle(const struct paths *paths, pthread_t thread);

#endif
