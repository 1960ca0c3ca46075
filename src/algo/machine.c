#include "algo/machine.h"

/* The sanitizers run on the CPU, and must see packets too. */
#ifdef TUTTI_TEST_HOOKS
enum { FEWEST_PACKET_LANES = 1 };
#else
enum { FEWEST_PACKET_LANES = 0 };
#endif

/* Packets take a ninth of the lanes' memory, or less where their flags would soon cost more time than a fence. Between
 * cores a fence is free, and the link has no rate, so there are none. */
static uint64_t wanted_packet_lanes(const struct domain *domain)
{
    const struct link_model *link = domain_link(domain);
    const double rate = link->fabric_rate[0] > 0 ? link->fabric_rate[0] : link->port_rate;
    const uint64_t room = link->processor->lane_budget / 9 / domain->size / LANE_SLOTS / PACKET_SLOT;
    return clamp((uint64_t)((link->flag_hop - link->packet_hop) * rate / MESSAGE_GRAIN), FEWEST_PACKET_LANES,
                 greatest(room, 1));
}

static void lay_out(struct domain *domain)
{
    const struct processor_model *processor = domain_link(domain)->processor;
    const uint64_t packet_lanes = wanted_packet_lanes(domain);
    const uint64_t share = processor->lane_budget / domain->size - packet_lanes * LANE_SLOTS * PACKET_SLOT;
    uint64_t per_peer = least(share, domain_bytes_in_flight(domain)) / LANE_SLOTS;
    /* A lane for each block; more only if their slots stay large, since each piece costs a fence. */
    uint64_t wanted = greatest(domain->max_blocks, per_peer / (8 * MESSAGE_GRAIN));
    uint64_t teams = (uint64_t)domain->max_blocks * domain->block_teams;
    uint64_t lanes = clamp(least(per_peer / MESSAGE_GRAIN, wanted), 1, least(teams, MAX_LANES));
    domain->layout = (struct layout){
        .small_slot = processor->small_slot,
        .packet_half = processor->packet_half,
        .staging_half = processor->staging_half,
        .lane_slot = per_peer / lanes / MESSAGE_GRAIN * MESSAGE_GRAIN,
        .lanes = lanes,
        .packet_lanes = least(packet_lanes, lanes),
    };
    domain->layout.packet_slots = domain->size * domain->layout.packet_lanes * LANE_SLOTS * PACKET_SLOT;
}

/* Bytes of slots for the small messages from all other domains, and at most for those from one rank. */
#define REMOTE_LANE_BUDGET (4 * MIB)
#define REMOTE_PEER_BUDGET (512 * KIB)

/* No call shares a launch, and only small ones go as packets. */
static void lay_out_network(struct domain *domain)
{
    const struct processor_model *processor = domain_link(domain)->processor;
    const uint64_t per_peer = least(REMOTE_LANE_BUDGET / domain->remote.ranks, REMOTE_PEER_BUDGET) / LANE_SLOTS;
    const uint64_t teams = (uint64_t)domain->max_blocks * domain->block_teams;
    domain->network = NETWORK_RDMA;
    domain->layout.small_slot = 0;
    domain->layout.packet_half = least(processor->packet_half, 2 * MIB);
    domain->layout.staging_half = domain->remote.half = processor->remote_half;
    domain->remote.lane_shift = teams >= 4 ? 2 : teams >= 2;
    domain->remote.lane_slot = greatest(per_peer / 256, 1) * 256;
}

/* Kernels that wait for each other must all be resident. On a crowded GPU each block takes half a multiprocessor, so
 * that two communicators fit. One rank waits for nobody. */
struct domain domain_shape(struct domain_limits limits)
{
    const struct processor_model *processor = link_models[limits.link].processor;
    const int ranks = (int)greatest(limits.ranks, limits.size);
    const bool shares = processor->block_teams > 1 && ranks > 1;
    struct domain domain = {.link = limits.link, .size = limits.size, .block_teams = processor->block_teams};
    uint64_t usual =
        ranks > 1 ? greatest(processor->blocks, link_models[limits.link].blocks) : (uint64_t)processor->blocks_alone;
    usual = ranks > limits.size ? greatest(usual, processor->blocks_across) : usual;
    uint64_t room = shares ? least(limits.max_blocks, limits.processors) : (uint64_t)limits.max_blocks;
    domain.max_blocks = (int)clamp(greatest(usual, limits.min_blocks), 1, room);
    domain.min_blocks = (int)clamp(limits.min_blocks, 1, domain.max_blocks);
    if (shares && 2 * domain.max_blocks > limits.processors)
        domain.block_teams /= 2;
    lay_out(&domain);
    domain.remote.ranks = ranks;
    if (ranks > limits.size)
        lay_out_network(&domain);
    return domain;
}
