/* The cost model's constants for each kind of processor, link and network. */
#ifndef TUTTI_ALGO_LINKS_H
#define TUTTI_ALGO_LINKS_H

#include <stdbool.h>
#include <stdint.h>

enum link_kind { LINK_HOST_MEMORY, LINK_SHARED_GPU, LINK_NVLINK, LINK_XGMI, LINK_PCIE, LINK_PINNED };

/* What joins a communicator's domains. */
enum network_kind { NETWORK_NONE, NETWORK_RDMA, NETWORK_TCP };

/* How a kind of processor moves data. Rates are in bytes per microsecond. */
struct processor_model {
    double launch;                           /* microseconds that any call takes */
    double block_rate;                       /* at which one block writes */
    double fold_weight[2];                   /* what reducing a byte costs beside writing one: as packets, and staged */
    double step_time[2];                     /* microseconds that a plan's step adds to a hop, likewise */
    int blocks, blocks_alone, blocks_across; /* in one domain, for one rank, and with a network */
    int block_teams;
    uint32_t block_threads; /* threads of the unrolled kernel that are worth one more block; 0 if there is none */
    uint32_t block_load;    /* bytes to write that are worth one more block of packets */
    uint32_t packet_bytes, packet_payload;
    uint32_t share_grain; /* a block's share of packets is a multiple of this payload */
    uint32_t piece_grain; /* and a staged piece of this */
    uint32_t small_slot, packet_half, staging_half, lane_budget;
    uint32_t remote_half;      /* the staging half where there is a network */
    double remote_packet_rate; /* at which a team that moves packets reads what the network has brought */
};

struct link_model {
    const char *name;
    const struct processor_model *processor;
    double packet_hop, flag_hop; /* microseconds for a packet, and for data followed by a fence and a flag */
    double crowding[2];          /* microseconds for each rank beyond the first: as packets, and staged */
    double port_rate;            /* into or out of one rank; 0 for no such limit */
    double fabric_rate[2];       /* of all the ranks' writes together, likewise; 0 for no such limit */
    uint32_t window;             /* bytes of staging that one rank's calls cycle through */
    uint32_t cache;              /* and all the ranks' together; 0 for no such limit */
    int blocks;                  /* that it takes to fill it, where that is more than the processor's */
    uint32_t staged_load;        /* bytes that are worth one more staged block, where its polls load the link; or 0 */
};

struct network_model {
    double hop;          /* microseconds from one kernel to another, through both proxies */
    double message;      /* microseconds of a proxy's time for each put */
    double rate;         /* of one rank, unless its adapters are known */
    double most_rate;    /* and the most that they can give; 0 for no such limit */
    uint32_t lane_load;  /* bytes of a chunk that are worth one more instance of a plan */
    uint32_t deep_piece; /* larger calls take fewer lanes, to have room for pieces of this size */
    bool is_offloaded;   /* an adapter moves the bytes, while the proxy and the kernel go on */
};

extern const struct link_model link_models[];
extern const struct network_model network_models[];

const char *link_name(enum link_kind link);

#endif
