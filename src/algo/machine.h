/* What a communicator runs on, as far as algorithms and their selection depend on it. It is the same on all ranks, and
 * needs no peer and no hardware, so it can also describe a cluster that is not there. Init owns it and fills it in. */
#ifndef TUTTI_ALGO_MACHINE_H
#define TUTTI_ALGO_MACHINE_H

#include "abi/layout.h"
#include "algo/links.h"
#include "topo/placement.h"

/* Ranks that can load and store each other's memory. Where a communicator has several domains, one of these stands for
 * them all: it has the size of the largest. */
struct domain {
    enum link_kind link;
    int size;
    int min_blocks, max_blocks;
    int block_teams;
    struct layout layout;
    enum network_kind network;
    struct remote_layout remote; /* zeros but for `ranks` if there is no network */

    /* From a topology, or zeros. Rates are in bytes per microsecond. */
    bool uneven;         /* half of its ranks reach the others through a link that they share */
    int part;            /* its ring is runs of so many ranks with better links, as on one socket or switch */
    double port_rate;    /* in place of the link's own */
    double adapter_rate; /* of one rank, to other domains; likewise */
};

struct domain_limits {
    enum link_kind link;
    int size;
    int min_blocks, max_blocks;
    int processors; /* a GPU's multiprocessors for each rank that shares it */
    int ranks;      /* of the communicator, if that has more domains; or 0. The network is then NETWORK_RDMA */
};

/* Sets the bounds on blocks, and divides the heap. */
struct domain domain_shape(struct domain_limits limits);

enum nvls_wish { NVLS_OFF, NVLS_ON, NVLS_EMULATED };

struct machine {
    struct domain domain;
    struct cluster cluster;
    bool has_switch; /* NVLS can run */

    /* selector_create() sets these from the settings. */
    enum nvls_wish nvls;
    bool one_order; /* no reduction may have an order of its own, even if it is forced */
    struct plan_set *plans;
};

static inline int machine_ranks(const struct machine *machine)
{
    return machine->cluster.firsts[machine->cluster.domains];
}

static inline const struct link_model *domain_link(const struct domain *domain)
{
    return &link_models[domain->link];
}

/* Bytes of staging that one rank's calls may cycle through. */
static inline uint64_t domain_bytes_in_flight(const struct domain *domain)
{
    const struct link_model *link = domain_link(domain);
    return link->cache ? least(link->window, link->cache / domain->size) : link->window;
}

static inline uint64_t clamp(uint64_t value, uint64_t low, uint64_t high)
{
    return greatest(low, least(value, high));
}

#endif
