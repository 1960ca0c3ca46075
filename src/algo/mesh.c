/* The mesh: inside one domain, every rank talks to every other in one or two hops, as packets or staged. What a rank
 * does in each hop is its route. */
#include <string.h>

#include "algo/algorithm.h"
#include "algo/cost.h"
#include "algo/quick.h"
#include "mem/regions.h"

#define LONGEST_PIECE (256 * KIB)

static int variant_hops(int id)
{
    return id == TWOSHOT_PACKETS || id == TWOSHOT_STAGED ? 2 : 1;
}

static const char *supports(const struct machine *machine, const struct call *call, const struct choice *choice)
{
    if (machine->cluster.domains > 1)
        return "the mesh works only inside a domain";
    if (machine->domain.size == 1 && choice->id != ONESHOT_STAGED)
        return NO_PEERS;
    return variant_hops(choice->id) == 2 && !route_has_two_hops(call->collective) ? NO_FORM : NULL;
}

/* ---- The estimate ---- */

static int packet_threads(const struct domain *domain, uint64_t piece)
{
    const uint64_t warp = 32;
    uint64_t warps = greatest(divide_up(piece, warp * GPU_PACKET_PAYLOAD), (domain->size - 1) * divide_up(piece, KIB));
    return (int)least((warps + 1) * warp, (uint64_t)domain->block_teams * PACKET_THREADS);
}

static void size_unrolled_grid(const struct domain *domain, uint64_t slice, struct choice *choice)
{
    const struct processor_model *processor = domain_link(domain)->processor;
    const uint64_t warp = 32, most = (uint64_t)domain->block_teams * TEAM_THREADS;
    uint64_t threads = greatest(divide_up(slice, GPU_PACKET_PAYLOAD), 1);
    if (!processor->block_seats || domain->size > MAX_QUICK_RANKS)
        return;
    threads = divide_up(threads, divide_up(threads, domain->max_blocks * most)); /* in equal laps */
    choice->quick_blocks = clamp(divide_up(threads, processor->block_seats), domain->min_blocks, domain->max_blocks);
    choice->quick_seats = round_up(divide_up(threads, choice->quick_blocks), warp);
    choice->quick_threads = least(choice->quick_seats + warp, most);
}

static const char *size_packets(const struct domain *domain, const struct route *route, struct workload *load,
                                struct choice *choice)
{
    const struct link_model *link = domain_link(domain);
    const struct processor_model *processor = link->processor;
    /* Rows are whole packets, so that no call's flag lies where another call had its payload. */
    uint64_t row = round_up(divide_up(route->slice, processor->packet_payload) * processor->packet_bytes,
                            greatest(128, processor->packet_bytes));
    uint64_t slot = row * domain->size * route->hops;
    if (slot > domain->layout.packet_half)
        return NO_ROOM_FOR_PACKETS;

    double swell = (double)processor->packet_bytes / processor->packet_payload;
    uint64_t bytes = (uint64_t)(longer(load->ranks[0].sent, load->ranks[0].received) * swell);
    uint64_t blocks = clamp(bytes / processor->block_load, domain->min_blocks, domain->max_blocks);
    choice->piece = round_up(greatest(divide_up(route->slice, blocks), 1), processor->share_grain);
    choice->blocks = (int)clamp(divide_up(route->slice, choice->piece), domain->min_blocks, blocks);
    choice->teams = 1;
    choice->threads = packet_threads(domain, choice->piece);
    size_unrolled_grid(domain, route->slice, choice);
    choice->pieces = 1;
    choice->row = row;
    choice->small = slot <= domain->layout.small_slot;
    /* Blocks are added while that pays, so the time is as if all were there. */
    load->blocks = domain->max_blocks;
    choice->microseconds = cost_microseconds(domain, load);
    return NULL;
}

/* Fitted on 2, 4 and 8 ranks: more than this delays the last team by more than the overlap saves. */
static uint16_t stagger_for(const struct domain *domain, int hops, double microseconds)
{
    const struct workload empty = {.staged = true, .blocks = 1, .peers = domain->size - 1, .hops = hops};
    const double transfer = microseconds - cost_microseconds(domain, &empty);
    const uint64_t for_each_rank = least((uint64_t)(1000 * hops * transfer / 64), 500);
    return (uint16_t)(for_each_rank * clamp(domain->size, 4, MAX_QUICK_RANKS));
}

static void size_staged(const struct domain *domain, const struct route *route, struct workload *load,
                        struct choice *choice)
{
    const struct link_model *link = domain_link(domain);
    const struct traffic *traffic = load->ranks;
    const uint64_t grain = link->processor->piece_grain;
    uint64_t blocks = link->staged_load
                          ? divide_up((uint64_t)longer(traffic[0].sent, traffic[0].received), link->staged_load)
                          : divide_up(route->slice, grain * domain->block_teams);
    blocks = clamp(blocks, domain->min_blocks, domain->max_blocks);
    uint64_t teams = blocks * domain->block_teams;
    uint64_t share = greatest(divide_up(route->slice, teams), 1);

    /* In each half, a slot has a row for each sender. Only those that are filled count against the window. A team is
     * fastest where a piece has a vector for each of its threads. */
    uint64_t room = domain->layout.staging_half / (teams * boxes_in_round(route_rounds(route, 1)) * domain->size);
    double received = (traffic[0].received + (domain->size - 1) * traffic[1].received) / domain->size;
    uint64_t filled = teams * ((uint64_t)(received / longer((double)route->slice, 1)) / (1 + route->alternates) + 1);
    uint64_t unit = least(grain, room / 16 * 16), lap = TEAM_THREADS * 16;
    uint64_t deepest = clamp(domain_window(domain) / (2 * filled), unit, room);
    deepest -= deepest % (deepest > lap ? lap : unit);
    uint64_t pieces = divide_up(share, domain->size > 1 ? deepest : LONGEST_PIECE);

    choice->blocks = load->blocks = (int)blocks;
    choice->teams = domain->block_teams;
    choice->threads = choice->teams * TEAM_THREADS;
    if (link->processor->block_seats && domain->size > 1) {
        choice->quick_blocks = choice->blocks;
        choice->quick_threads = choice->threads;
    }
    choice->pieces = pieces;
    choice->piece = choice->row = round_up(divide_up(share, pieces), unit);
    choice->microseconds = cost_microseconds(domain, load);
    choice->stagger = stagger_for(domain, route->hops, choice->microseconds);
}

static const char *estimate(const struct machine *machine, const struct call *call, struct choice *choice)
{
    const struct domain domain = domain_for(machine, call);
    struct workload load = {.staged = id_is_staged(choice->id), .peers = domain.size - 1};
    struct route route;
    for (int rank = 0; rank < 2; rank++) {
        route = route_build(&(struct shape){call->collective, call->bytes, .rank = rank, .size = domain.size},
                            variant_hops(choice->id));
        load.ranks[rank] = route_traffic(&route, rank);
    }
    load.hops = route.hops;
    if (!load.staged)
        return size_packets(&domain, &route, &load, choice);
    size_staged(&domain, &route, &load, choice);
    return NULL;
}

/* ---- The kernels' arguments ---- */

static struct shape shape_of(const struct resources *resources, const struct call *call)
{
    return (struct shape){call_runs_as(call), call->bytes,    resources->rank,          resources->size,
                          call->root,         call->in_place, call->op == OP_SCALED_SUM};
}

/* A large output is not in the cache, and would not stay there; but in place it has just been read. */
static bool streams_output(const struct call *call)
{
    return !call->in_place && call->recv_bytes >= MIB;
}

static void describe_work(const struct resources *resources, const struct task *task, struct work *work)
{
    const struct call *call = &task->call;
    const struct choice *choice = &task->choice;
    const struct shape shape = shape_of(resources, call);
    const bool reduces = collective_reduces(call->collective);
    *work = (struct work){
        .signature = call_compared(call, choice->id),
        .send = call->send,
        .recv = call->recv,
        .poison = call_poison(call),
        .scale = call->scale,
        .route = route_build(&shape, variant_hops(choice->id)),
        .piece = choice->piece,
        .pieces = choice->pieces,
        .row = choice->row,
        .type = reduces ? call->type : TUTTI_UINT32,
        .op = reduces ? call->op : OP_COPY,
        .small = choice->small,
        .scale_is_address = call->scale_is_address,
    };
    /* Staged, the ranks' teams work in pairs, and a tuner plugin could give them different grids. */
    if (id_is_staged(choice->id))
        work->signature.what |= (uint64_t)choice->blocks << SIGNATURE_BLOCKS_SHIFT;
    /* Between cores, a line that is written once and read by many costs less than a line for each. */
    work->route.pulls = !resources->device->backend->streams && work->route.fold_hop != NOBODY;
    /* A line that a core has just taken is cheaper still to write. If rows go there and back, all its lines are. */
    work->route.returns = work->route.pulls && work->route.alternates;
    work->route.streams = streams_output(call);
}

/* How many of these calls can share a launch, where they run in any order. */
static int count_batch(const struct task *tasks, int count)
{
    int taken = 0;
    for (; taken < count && taken < MAX_BATCH && tasks[taken].choice.small; taken++)
        for (int earlier = 0; earlier < taken; earlier++)
            if (calls_conflict(&tasks[earlier].call, &tasks[taken].call))
                return taken;
    return taken;
}

static int build_batch(const struct resources *resources, const struct task *tasks, int taken,
                       struct kernel_launch *launch)
{
    const struct domain *domain = &resources->machine->domain;
    struct work works[MAX_BATCH];
    double slowest = 0;
    uint32_t largest = 0;
    for (int i = 0; i < taken; i++) {
        struct work *work = &works[i];
        describe_work(resources, &tasks[i], work);
        work->piece = (uint32_t)work->route.slice;
        largest = (uint32_t)greatest(largest, work->piece);
        slowest = longer(slowest, tasks[i].choice.microseconds);
    }
    const double start = domain_link(domain)->processor->launch;
    launch->grid = (struct grid){(int)least(taken, domain->max_blocks), packet_threads(domain, largest)};
    launch->microseconds = start + (slowest - start) * (double)divide_up(taken, launch->grid.blocks);
    launch->remark = ", in a shared launch";
    if (quick_build_batch(resources, tasks, works, taken, launch))
        return taken;
    launch->kernel = KERNEL_BATCH;
    launch->batch.context = resources->context;
    launch->batch.count = (uint32_t)taken;
    memcpy(launch->batch.works, works, (size_t)taken * sizeof *works);
    return taken;
}

/* On registered buffers a staged call keeps its grid. With two hops, a round's results should stay in the cache until
 * the peers have read them, and must fit a slot. */
static void size_direct(const struct domain *domain, const struct choice *choice, struct staged_arguments *staged)
{
    const uint64_t teams = (uint64_t)choice->blocks * choice->teams, share = divide_up(staged->direct.slice, teams);
    const uint64_t room = least(domain_window(domain) / 4, domain->layout.staging_half / domain->size) / teams;
    const uint64_t longest = staged->direct.hops == 1 ? LONGEST_PIECE : room;
    const uint64_t grain = least(domain_link(domain)->processor->piece_grain, longest / 16 * 16);
    staged->direct_pieces = divide_up(share, longest / grain * grain);
    staged->direct_piece = round_up(divide_up(share, staged->direct_pieces), grain);
}

/* In place, an all-to-all would overwrite what the peer has yet to read. */
static bool offer_buffers(const struct resources *resources, const struct task *task, struct staged_arguments *staged)
{
    const struct call *call = &task->call;
    if ((call->collective == TUTTI_ALL_TO_ALL && call->in_place) || !call->bytes ||
        !regions_offer(resources->regions, call->send, call->send_bytes, &staged->send) ||
        !regions_offer(resources->regions, call->recv, call->recv_bytes, &staged->recv))
        return false;
    const struct shape shape = shape_of(resources, call);
    staged->direct = route_build(&shape, route_has_two_hops(call->collective) ? 2 : 1);
    staged->direct.streams = streams_output(call);
    size_direct(&resources->machine->domain, &task->choice, staged);
    return true;
}

static int build(struct resources *resources, struct task *tasks, int count, struct kernel_launch *launch)
{
    const int batched = count_batch(tasks, count);
    if (batched > 1)
        return build_batch(resources, tasks, batched, launch);

    const struct choice *choice = &tasks->choice;
    const bool staged = id_is_staged(choice->id);
    struct work work;
    describe_work(resources, tasks, &work);
    const bool offers = staged && offer_buffers(resources, tasks, &launch->staged);
    const bool idle = resources->size == 1 && (!tasks->call.bytes || (!work.route.keeps && !work.route.sources));
    launch->microseconds = idle ? 0 : choice->microseconds;
    if (offers)
        launch->remark = ", direct if all ranks' buffers are registered";
    else if (quick_build(resources, tasks, &work, launch))
        return 1;

    /* Both kinds of arguments begin alike. */
    launch->staged.context = resources->context;
    launch->staged.work = work;
    launch->staged.offers = offers;
    launch->kernel = (staged ? KERNEL_STAGED : KERNEL_PACKETS) + arithmetic_of(work.type);
    launch->grid = (struct grid){idle ? 0 : choice->blocks, choice->threads};
    return 1;
}

/* ---- The row ---- */

const struct algorithm mesh_algorithm = {.supports = supports, .estimate = estimate, .build = build};
