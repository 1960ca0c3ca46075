/* The cost model: one table of links, from which follow the heap's layout and, for each call, the algorithm, the
 * protocol, the block count and the depth of staging. Pure functions, so every rank comes to the same answer. */
#ifndef TUTTI_ALGO_COST_H
#define TUTTI_ALGO_COST_H

#include "abi/program.h"
#include "algo/route.h"

enum link_kind { LINK_HOST_MEMORY, LINK_SHARED_GPU, LINK_NVLINK, LINK_XGMI, LINK_PCIE, LINK_PINNED };

/* What joins a communicator's domains. */
enum network_kind { NETWORK_NONE, NETWORK_RDMA, NETWORK_TCP };

enum variant { ONESHOT_PACKETS, TWOSHOT_PACKETS, ONESHOT_STAGED, TWOSHOT_STAGED, VARIANT_COUNT };

enum {
    PACKET_VARIANTS = 1 << ONESHOT_PACKETS | 1 << TWOSHOT_PACKETS,
    STAGED_VARIANTS = 1 << ONESHOT_STAGED | 1 << TWOSHOT_STAGED,
    ALL_VARIANTS = PACKET_VARIANTS | STAGED_VARIANTS,
};

static inline int variant_hops(enum variant variant)
{
    return variant == TWOSHOT_PACKETS || variant == TWOSHOT_STAGED ? 2 : 1;
}

static inline bool variant_is_staged(enum variant variant)
{
    return STAGED_VARIANTS >> variant & 1;
}

const char *variant_name(enum variant variant);
const char *link_name(enum link_kind link);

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
    double port_rate;    /* in place of the link's own */
    double adapter_rate; /* of one rank, to other domains; likewise */
};

struct domain_wishes {
    enum link_kind link;
    int size;
    int min_blocks, max_blocks;
    int processors; /* a GPU's multiprocessors for each rank that shares it */
    int ranks;      /* of the communicator, if that has more domains; or 0. The network is then NETWORK_RDMA */
};

struct domain cost_shape_domain(struct domain_wishes wishes);

struct schedule {
    enum variant variant; /* of the mesh */
    uint16_t way;         /* see algo/ways.h; for the mesh, the variant */
    uint8_t reason;       /* the chooser's, as is the next */
    bool passed_over;     /* a wish could not serve the call */
    int blocks;
    int teams, threads; /* in each block */
    uint32_t piece;     /* bytes of each slice that a team moves at a time */
    uint32_t pieces;    /* how many times it does */
    uint32_t row;       /* bytes that a box keeps for each sender */
    bool small;         /* its packets fit a small slot, so it can share a launch */
    uint8_t lanes;      /* of a plan: the teams that run each of its blocks */
    /* The quick kernel's grid, or zeros. `quick_seats` of a block's threads move data. */
    uint16_t quick_blocks, quick_threads, quick_seats;
    uint16_t stagger; /* nanoseconds between the starts of a block's teams there */
    double microseconds;
};

/* The fastest of the variants whose bits are set in `allowed`; false if none of them can serve the call. */
bool cost_choose(const struct domain *domain, tutti_collective collective, uint64_t bytes, unsigned allowed,
                 struct schedule *best);

/* `bytes` is that of the call's count, and `row` becomes what a piece takes in a box. Returns why the plan cannot run,
 * or NULL. */
const char *cost_of_plan(const struct domain *domain, const struct outline *outline, uint64_t bytes, bool staged,
                         struct schedule *schedule);

/* Microseconds that the network adds to a launch which sends it `bytes`, in `hops` after another. */
double cost_of_network(const struct domain *domain, int hops, uint64_t bytes);

/* For a barrier of `domains` domains. */
struct schedule cost_of_meeting(const struct domain *domain, int domains);

/* For `calls` small ones that share a launch, whose largest slice has `bytes`. */
struct schedule cost_of_batch(const struct domain *domain, int calls, uint32_t bytes, const struct schedule *slowest);

/* For sends and receives that move together in `lanes` lanes, with `bytes` in the busier direction, and
 * `longest` in one message. */
struct schedule cost_of_messages(const struct domain *domain, int lanes, uint64_t bytes, uint64_t longest);

/* For a staged call that turns out to be on registered buffers. It keeps the grid. */
struct schedule cost_of_direct(const struct domain *domain, const struct route *route, struct schedule staged);

#endif
