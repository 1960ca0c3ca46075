/* The cost model's part for the mesh. */
#include "algo/links.h"

#define LONGEST_PIECE (256 * KIB)

const char *variant_name(enum variant variant)
{
    static const char *const names[VARIANT_COUNT] = {
        [ONESHOT_PACKETS] = "mesh-oneshot-packets",
        [TWOSHOT_PACKETS] = "mesh-twoshot-packets",
        [ONESHOT_STAGED] = "mesh-oneshot-staged",
        [TWOSHOT_STAGED] = "mesh-twoshot-staged",
    };
    return names[variant];
}

static int packet_threads(const struct domain *domain, uint64_t piece)
{
    const uint64_t warp = 32;
    uint64_t warps = greatest(divide_up(piece, warp * GPU_PACKET_PAYLOAD), (domain->size - 1) * divide_up(piece, KIB));
    return (int)least((warps + 1) * warp, (uint64_t)domain->block_teams * PACKET_THREADS);
}

/* Microseconds, from the root's traffic and that of each other rank. */
static double predict(const struct domain *domain, const struct traffic traffic[2], bool staged, int hops, int blocks)
{
    const struct link *link = &links[domain->link];
    const struct processor *processor = link->processor;
    const double swell = staged ? 1 : (double)processor->packet_bytes / processor->packet_payload;
    double transfer = 0, all_writes = 0;
    for (int rank = 0; rank < 2; rank++) {
        double sent = traffic[rank].sent * swell, received = traffic[rank].received * swell;
        double writes = sent + traffic[rank].stored;
        double work = writes + 0.8 * received + processor->fold_weight[staged] * traffic[rank].folded;
        transfer = longer(transfer, work / (blocks * processor->block_rate));
        if (link->port_rate > 0)
            transfer = longer(transfer, longer(sent, received) / port_rate_of(domain, true));
        all_writes += writes * (rank ? domain->size - 1 : 1);
    }
    if (link->fabric_rate[staged] > 0)
        transfer = longer(transfer, all_writes / link->fabric_rate[staged]);
    return processor->launch + (domain->size - 1) * link->crowding[staged] +
           hops * (staged ? link->flag_hop : link->packet_hop) + transfer;
}

static void seat_threads(const struct domain *domain, uint64_t slice, struct schedule *schedule)
{
    const struct processor *processor = links[domain->link].processor;
    const uint64_t warp = 32, most = (uint64_t)domain->block_teams * TEAM_THREADS;
    uint64_t threads = greatest(divide_up(slice, GPU_PACKET_PAYLOAD), 1);
    if (!processor->block_seats || domain->size > MAX_QUICK_RANKS)
        return;
    threads = divide_up(threads, divide_up(threads, domain->max_blocks * most)); /* in equal laps */
    schedule->quick_blocks = clamp(divide_up(threads, processor->block_seats), domain->min_blocks, domain->max_blocks);
    schedule->quick_seats = round_up(divide_up(threads, schedule->quick_blocks), warp);
    schedule->quick_threads = least(schedule->quick_seats + warp, most);
}

static bool schedule_packets(const struct domain *domain, const struct route *route, const struct traffic traffic[2],
                             struct schedule *schedule)
{
    const struct link *link = &links[domain->link];
    const struct processor *processor = link->processor;
    /* Rows are whole packets, so that no call's flag lies where another call had its payload. */
    uint64_t row = round_up(divide_up(route->slice, processor->packet_payload) * processor->packet_bytes,
                            greatest(128, processor->packet_bytes));
    uint64_t boxes = row * domain->size * route->hops;
    if (domain->size == 1 || boxes > domain->layout.packet_half)
        return false;

    double swell = (double)processor->packet_bytes / processor->packet_payload;
    uint64_t load = (uint64_t)(longer(traffic[0].sent, traffic[0].received) * swell);
    uint64_t blocks = clamp(load / processor->block_load, domain->min_blocks, domain->max_blocks);
    schedule->piece = round_up(greatest(divide_up(route->slice, blocks), 1), processor->share_grain);
    schedule->blocks = (int)clamp(divide_up(route->slice, schedule->piece), domain->min_blocks, blocks);
    schedule->teams = 1;
    schedule->threads = packet_threads(domain, schedule->piece);
    seat_threads(domain, route->slice, schedule);
    schedule->pieces = 1;
    schedule->row = row;
    schedule->small = boxes <= domain->layout.small_slot;
    /* Blocks are added while that pays, so the time is as if all were there. */
    schedule->microseconds = predict(domain, traffic, false, route->hops, domain->max_blocks);
    return true;
}

/* Fitted on 2, 4 and 8 ranks: more than this delays the last team by more than the overlap saves. */
static uint16_t stagger_for(const struct domain *domain, int hops, double microseconds)
{
    const double transfer = microseconds - predict(domain, (struct traffic[2]){{0}}, true, hops, 1);
    const uint64_t for_each_rank = least((uint64_t)(1000 * hops * transfer / 64), 500);
    return (uint16_t)(for_each_rank * clamp(domain->size, 4, MAX_QUICK_RANKS));
}

static bool schedule_staged(const struct domain *domain, const struct route *route, const struct traffic traffic[2],
                            struct schedule *schedule)
{
    const struct link *link = &links[domain->link];
    const uint64_t grain = link->processor->piece_grain;
    uint64_t blocks = link->staged_load
                          ? divide_up((uint64_t)longer(traffic[0].sent, traffic[0].received), link->staged_load)
                          : divide_up(route->slice, grain * domain->block_teams);
    blocks = clamp(blocks, domain->min_blocks, domain->max_blocks);
    uint64_t teams = blocks * domain->block_teams;
    uint64_t share = greatest(divide_up(route->slice, teams), 1);

    /* In each half, a box has a row for each sender. Only those that are filled count against the window. A team is
     * fastest where a piece has a vector for each of its threads. */
    uint64_t room = domain->layout.staging_half /
                    (teams * slots_in_round(rounds_of(1, route->hops, route->alternates)) * domain->size);
    double received = (traffic[0].received + (domain->size - 1) * traffic[1].received) / domain->size;
    uint64_t filled = teams * ((uint64_t)(received / longer((double)route->slice, 1)) / (1 + route->alternates) + 1);
    uint64_t unit = least(grain, room / 16 * 16), lap = TEAM_THREADS * 16;
    uint64_t deepest = clamp(window_of(domain) / (2 * filled), unit, room);
    deepest -= deepest % (deepest > lap ? lap : unit);
    uint64_t pieces = divide_up(share, domain->size > 1 ? deepest : LONGEST_PIECE);

    schedule->blocks = (int)blocks;
    schedule->teams = domain->block_teams;
    schedule->threads = schedule->teams * TEAM_THREADS;
    if (link->processor->block_seats && domain->size > 1) {
        schedule->quick_blocks = schedule->blocks;
        schedule->quick_threads = schedule->threads;
    }
    schedule->pieces = pieces;
    schedule->piece = schedule->row = round_up(divide_up(share, pieces), unit);
    schedule->microseconds = predict(domain, traffic, true, route->hops, (int)blocks);
    schedule->stagger = stagger_for(domain, route->hops, schedule->microseconds);
    return true;
}

bool cost_choose(const struct domain *domain, tutti_collective collective, uint64_t bytes, unsigned allowed,
                 struct schedule *best)
{
    bool found = false;
    for (int hops = 1; hops <= 1 + (route_has_two_hops(collective) && domain->size > 1); hops++) {
        struct route route;
        struct traffic traffic[2];
        for (int rank = 0; rank < 2; rank++) {
            route = route_build(&(struct shape){collective, bytes, .rank = rank, .size = domain->size}, hops);
            traffic[rank] = route_traffic(&route);
        }
        for (enum variant variant = 0; variant < VARIANT_COUNT; variant++) {
            struct schedule candidate = {.variant = variant, .way = variant};
            if (variant_hops(variant) != hops || !(allowed >> variant & 1) ||
                !(variant_is_staged(variant) ? schedule_staged : schedule_packets)(domain, &route, traffic, &candidate))
                continue;
            if (!found || candidate.microseconds < best->microseconds)
                *best = candidate;
            found = true;
        }
    }
    return found;
}

/* ---- Launches of other kinds ---- */

struct schedule cost_of_batch(const struct domain *domain, int calls, uint32_t bytes, const struct schedule *slowest)
{
    const double launch = links[domain->link].processor->launch;
    struct schedule batch = *slowest;
    batch.blocks = (int)least(calls, domain->max_blocks);
    batch.threads = packet_threads(domain, bytes);
    batch.microseconds = launch + (slowest->microseconds - launch) * (double)divide_up(calls, batch.blocks);
    return batch;
}

struct schedule cost_of_messages(const struct domain *domain, int lanes, uint64_t bytes, uint64_t longest)
{
    const enum variant variant = layout_packs(&domain->layout, longest) ? ONESHOT_PACKETS : ONESHOT_STAGED;
    struct schedule schedule = {.variant = variant, .way = variant};
    schedule.blocks = (int)clamp(lanes, domain->min_blocks, domain->max_blocks);
    schedule.teams = (int)clamp(divide_up(lanes, schedule.blocks), 1, domain->block_teams);
    schedule.threads = schedule.teams * TEAM_THREADS;
    const struct traffic each = {(double)bytes, (double)bytes, (double)bytes, 0};
    schedule.microseconds =
        predict(domain, (struct traffic[]){each, each}, variant_is_staged(variant), 1, schedule.blocks);
    return schedule;
}

/* With two hops, a round's results should stay in the cache until the peers have read them, and must fit a box. */
struct schedule cost_of_direct(const struct domain *domain, const struct route *route, struct schedule staged)
{
    const uint64_t teams = (uint64_t)staged.blocks * staged.teams, share = divide_up(route->slice, teams);
    const uint64_t room = least(window_of(domain) / 4, domain->layout.staging_half / domain->size) / teams;
    const uint64_t longest = route->hops == 0 ? LONGEST_PIECE : room;
    const uint64_t grain = least(links[domain->link].processor->piece_grain, longest / 16 * 16);
    staged.pieces = divide_up(share, longest / grain * grain);
    staged.piece = round_up(divide_up(share, staged.pieces), grain);
    return staged;
}
