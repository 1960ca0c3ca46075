/* The cost model's part for heaps and plans. */
#include "algo/links.h"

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
    const struct link *link = &links[domain->link];
    const double rate = link->fabric_rate[0] > 0 ? link->fabric_rate[0] : link->port_rate;
    const uint64_t room = link->processor->lane_budget / 9 / domain->size / LANE_SLOTS / PACKET_SLOT;
    return clamp((uint64_t)((link->flag_hop - link->packet_hop) * rate / MESSAGE_GRAIN), FEWEST_PACKET_LANES,
                 greatest(room, 1));
}

static void lay_out(struct domain *domain)
{
    const struct processor *processor = links[domain->link].processor;
    const uint64_t packet_lanes = wanted_packet_lanes(domain);
    const uint64_t share = processor->lane_budget / domain->size - packet_lanes * LANE_SLOTS * PACKET_SLOT;
    uint64_t per_peer = least(share, window_of(domain)) / LANE_SLOTS;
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
    const struct processor *processor = links[domain->link].processor;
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
struct domain cost_shape_domain(struct domain_wishes wishes)
{
    const struct processor *processor = links[wishes.link].processor;
    const int ranks = (int)greatest(wishes.ranks, wishes.size);
    const bool shares = processor->block_teams > 1 && ranks > 1;
    struct domain domain = {.link = wishes.link, .size = wishes.size, .block_teams = processor->block_teams};
    uint64_t usual =
        ranks > 1 ? greatest(processor->blocks, links[wishes.link].blocks) : (uint64_t)processor->blocks_alone;
    uint64_t room = shares ? least(wishes.max_blocks, wishes.processors) : (uint64_t)wishes.max_blocks;
    domain.max_blocks = (int)clamp(greatest(usual, wishes.min_blocks), 1, room);
    domain.min_blocks = (int)clamp(wishes.min_blocks, 1, domain.max_blocks);
    if (shares && 2 * domain.max_blocks > wishes.processors)
        domain.block_teams /= 2;
    lay_out(&domain);
    domain.remote.ranks = ranks;
    if (ranks > wishes.size)
        lay_out_network(&domain);
    return domain;
}

/* ---- The network ---- */

static double network_rate(const struct domain *domain)
{
    const struct network *network = &networks[domain->network];
    const double rate = domain->adapter_rate > 0 ? domain->adapter_rate : network->rate;
    return network->most_rate > 0 && rate > network->most_rate ? network->most_rate : rate;
}

double cost_of_network(const struct domain *domain, int hops, uint64_t bytes)
{
    return domain->network ? hops * networks[domain->network].hop + (double)bytes / network_rate(domain) : 0;
}

struct schedule cost_of_meeting(const struct domain *domain, int domains)
{
    const struct link *link = &links[domain->link];
    const int stages = 32 - __builtin_clz(domains - 1);
    return (struct schedule){.blocks = domain->min_blocks,
                             .teams = 1,
                             .threads = TEAM_THREADS,
                             .microseconds = link->processor->launch + (domain->size > 1 ? 2 * link->packet_hop : 0) +
                                             cost_of_network(domain, stages, 0)};
}

/* ---- Plans ---- */

static double predict_plan(const struct domain *domain, const struct outline *outline, double chunk, bool staged,
                           const struct schedule *schedule, double rounds)
{
    const struct network *network = &networks[domain->network];
    const struct link *link = &links[domain->link];
    const struct processor *processor = link->processor;
    const double swell = staged ? 1 : (double)processor->packet_bytes / processor->packet_payload;
    const double near = outline->sent * chunk * swell, remote = outline->remote_sent * chunk;
    const double writes = near + remote + outline->stored * chunk;
    double transfer = (writes + 0.8 * (near + remote)) / (schedule->blocks * processor->block_rate);
    const double puts = (double)divide_up(outline->remote_sent, outline->width) * schedule->lanes * schedule->pieces;
    transfer = longer(transfer, cost_of_network(domain, 0, (uint64_t)remote) + puts * network->message);
    if (link->port_rate > 0)
        transfer = longer(transfer, near / port_rate_of(domain, outline->spreads));
    if (link->fabric_rate[staged] > 0)
        transfer = longer(transfer, writes * domain->size / link->fabric_rate[staged]);

    /* A team's rounds follow each other, except along a chain, where a round is one step. */
    const double hop = (staged ? link->flag_hop : link->packet_hop) + processor->step_time[staged];
    const double remote_hop =
        network->hop + (staged ? 0 : schedule->piece * outline->width / processor->remote_packet_rate);
    const double path = (outline->hops - outline->remote_hops) * hop + outline->remote_hops * remote_hop;
    const double round =
        longer(outline->steps > 1 ? path : 0, outline->steps * (staged ? hop : processor->step_time[staged]));
    const double waits = longer(path, round) + longer(rounds - 1, 0) * round;

    /* Staged, one team's waits hide in part behind the others' data. */
    const double both = staged ? (waits + transfer + longer(waits, transfer)) / 2 : waits + transfer;
    return processor->launch + (domain->size - 1) * link->crowding[staged] + both;
}

/* Teams go to new blocks first. */
static void seat_teams(const struct domain *domain, uint64_t teams, struct schedule *schedule)
{
    schedule->teams = (int)divide_up(teams, domain->max_blocks);
    schedule->blocks = (int)greatest(divide_up(teams, schedule->teams), domain->min_blocks);
    schedule->threads = schedule->teams * TEAM_THREADS;
}

/* `held` is the number of pieces for which each needs room. */
static uint64_t lanes_for(const struct domain *domain, uint64_t bytes, uint64_t held)
{
    const struct network *network = &networks[domain->network];
    if (!domain->network)
        return divide_up(bytes, links[domain->link].processor->block_load / 4);
    const uint64_t deep = domain->layout.staging_half / (greatest(held, 1) * network->deep_piece);
    return least(divide_up(bytes, network->lane_load), clamp(least(deep, bytes / network->deep_piece), 4, MAX_TEAMS));
}

const char *cost_of_plan(const struct domain *domain, const struct outline *outline, uint64_t bytes, bool staged,
                         struct schedule *schedule)
{
    const struct processor *processor = links[domain->link].processor;
    const uint64_t chunk = greatest(chunk_bytes(bytes, outline->chunks), 1);
    const uint64_t grain = staged ? processor->piece_grain : processor->share_grain;
    const uint64_t teams = least((uint64_t)domain->max_blocks * domain->block_teams, MAX_CHANNELS / outline->channels);
    if (teams < outline->blocks)
        return "it needs more blocks or channels than a launch has";

    /* The pieces that a lane's teams hold. */
    const uint64_t boxes =
        (uint64_t)outline->blocks * outline->channels * outline->width * (staged ? CHANNEL_SLOTS : outline->depth);
    const uint64_t held = outline->blocks * outline->scratch + (staged ? boxes : 0);
    const uint64_t wanted =
        greatest(lanes_for(domain, chunk * outline->width, held), divide_up(domain->min_blocks, outline->blocks));
    const uint64_t lanes =
        clamp(least(wanted, domain->layout.staging_half / (greatest(held, 1) * grain)), 1, teams / outline->blocks);
    const uint64_t share = divide_up(chunk, lanes), room = domain->layout.staging_half / (lanes * greatest(held, 1));
    const uint64_t unit = staged ? least(grain, room / 16 * 16) : grain;
    if (!unit)
        return "its boxes do not fit the heap";
    /* Where a round uses each box once, as in a tree, it costs the whole path: then fewer rounds beat the cache. */
    const uint64_t window = domain->network ? domain->layout.staging_half
                                            : window_of(domain) * (outline->depth == 1 && outline->steps > 1 ? 4 : 1);
    const uint64_t deepest = staged ? clamp(window / (lanes * held), unit, room) / unit * unit : share;
    const uint64_t pieces = divide_up(share, deepest);
    const uint64_t piece = round_up(divide_up(share, pieces), unit);
    const uint64_t row = staged ? piece : piece / processor->packet_payload * processor->packet_bytes;
    if (!staged && (row > domain->layout.packet_half / (lanes * boxes) || piece > room))
        return "its packets do not fit the heap";
    if (pieces * outline->depth >> MESSAGE_COUNT_BITS)
        return "it would take too many rounds";

    *schedule = (struct schedule){.piece = piece, .pieces = pieces, .row = row, .lanes = lanes};
    seat_teams(domain, lanes * outline->blocks, schedule);
    schedule->microseconds = predict_plan(domain, outline, (double)bytes / outline->chunks, staged, schedule,
                                          (double)share / (double)deepest);
    return NULL;
}
