/* The cost model's constants, for the files that predict with them. */
#ifndef TUTTI_ALGO_LINKS_H
#define TUTTI_ALGO_LINKS_H

#include "algo/cost.h"

/* How a kind of processor moves data. Rates are in bytes per microsecond. */
struct processor {
    double launch;         /* microseconds that any call takes */
    double block_rate;     /* at which one block writes */
    double fold_weight[2]; /* what folding a byte costs beside writing one: as packets, and staged */
    double step_time[2];   /* microseconds that a plan's step adds to a hop, likewise */
    int blocks, blocks_alone, block_teams;
    uint32_t block_seats; /* threads of the quick kernel that are worth one more block; 0 if there is no such kernel */
    uint32_t block_load;  /* bytes to write that are worth one more block of packets */
    uint32_t packet_bytes, packet_payload;
    uint32_t share_grain; /* a block's share of packets is a multiple of this payload */
    uint32_t piece_grain; /* and a staged piece of this */
    uint32_t small_slot, packet_half, staging_half, lane_budget;
    uint32_t remote_half;      /* the staging half where there is a network */
    double remote_packet_rate; /* at which a team that moves packets reads what the network has brought */
};

struct link {
    const char *name;
    const struct processor *processor;
    double packet_hop, flag_hop; /* microseconds for a packet, and for data followed by a fence and a flag */
    double crowding[2];          /* microseconds for each rank beyond the first: as packets, and staged */
    double port_rate;            /* into or out of one rank; 0 for no such limit */
    double fabric_rate[2];       /* of all the ranks' writes together, likewise; 0 for no such limit */
    uint32_t window;             /* bytes of staging that one rank's calls cycle through */
    uint32_t cache;              /* and all the ranks' together; 0 for no such limit */
    int blocks;                  /* that it takes to fill it, where that is more than the processor's */
    uint32_t staged_load;        /* bytes that are worth one more staged block, where its polls load the link; or 0 */
};

struct network {
    double hop;          /* microseconds from one kernel to another, through both proxies */
    double message;      /* microseconds of a proxy's time for each put */
    double rate;         /* of one rank, unless its adapters are known */
    double most_rate;    /* and the most that they can give; 0 for no such limit */
    uint32_t lane_load;  /* bytes of a chunk that are worth one more lane */
    uint32_t deep_piece; /* larger calls take fewer lanes, to have room for pieces of this size */
};

extern const struct link links[];
extern const struct network networks[];

static inline uint64_t clamp(uint64_t value, uint64_t low, uint64_t high)
{
    return greatest(low, least(value, high));
}

static inline double longer(double a, double b)
{
    return a > b ? a : b;
}

static inline uint64_t window_of(const struct domain *domain)
{
    const struct link *link = &links[domain->link];
    return link->cache ? least(link->window, link->cache / domain->size) : link->window;
}

/* Where all send to all, the link between two halves carries this many times what one rank sends. */
static inline double port_rate_of(const struct domain *domain, bool spreads)
{
    const double rate = domain->port_rate > 0 ? domain->port_rate : links[domain->link].port_rate, n = domain->size;
    return domain->uneven && spreads && n > 2 ? rate * 4 * (n - 1) / (n * n) : rate;
}

#endif
