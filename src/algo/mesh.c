/* The mesh: inside one domain, every rank talks to every other in one or two hops, as packets or staged. What a rank
 * does in each hop is its route. */
#include "algo/norm.h"
#include "mem/regions.h"
#include "mem/window.h"

#define LONGEST_PIECE (256 * KIB)

/* On a GPU, a direct call has two more fences than a staged one, and below this it does not win them back. */
#define DIRECT_MICROSECONDS 30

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
    if (!processor->block_threads || domain->size > MAX_UNROLLED_RANKS)
        return;
    threads = divide_up(threads, divide_up(threads, domain->max_blocks * most)); /* in equal laps */
    choice->unrolled_blocks =
        clamp(divide_up(threads, processor->block_threads), domain->min_blocks, domain->max_blocks);
    choice->moving_threads = round_up(divide_up(threads, choice->unrolled_blocks), warp);
    choice->unrolled_threads = least(choice->moving_threads + warp, most);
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

    double flag_overhead = (double)processor->packet_bytes / processor->packet_payload;
    uint64_t bytes = (uint64_t)(longer(load->ranks[0].sent, load->ranks[0].received) * flag_overhead);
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
    return (uint16_t)(for_each_rank * clamp(domain->size, 4, MAX_UNROLLED_RANKS));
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

    /* In each half, a slot has a row for each sender. Only those that are filled count against the bytes in flight. A
     * team is fastest where a piece has a vector for each of its threads. */
    uint64_t room = domain->layout.staging_half /
                    (teams * slots_in_round(rounds_of(1, route->hops, route->alternates)) * domain->size);
    double received = (traffic[0].received + (domain->size - 1) * traffic[1].received) / domain->size;
    uint64_t filled = teams * ((uint64_t)(received / longer((double)route->slice, 1)) / (1 + route->alternates) + 1);
    uint64_t unit = least(grain, room / 16 * 16), lap = TEAM_THREADS * 16;
    uint64_t deepest = clamp(domain_bytes_in_flight(domain) / (2 * filled), unit, room);
    deepest -= deepest % (deepest > lap ? lap : unit);
    uint64_t pieces = divide_up(share, domain->size > 1 ? deepest : LONGEST_PIECE);

    choice->blocks = load->blocks = (int)blocks;
    choice->teams = domain->block_teams;
    choice->threads = choice->teams * TEAM_THREADS;
    if (link->processor->block_threads && domain->size > 1) {
        choice->unrolled_blocks = choice->blocks;
        choice->unrolled_threads = choice->threads;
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
        load.ranks[rank] = route_traffic(&route);
    }
    load.hops = route.hops;
    const char *obstacle = NULL;
    if (load.staged)
        size_staged(&domain, &route, &load, choice);
    else
        obstacle = size_packets(&domain, &route, &load, choice);
    if (!obstacle && call_has_norm(call) && domain.size > 1) {
        choice->small = false;
        (load.staged ? norm_size_staged : norm_size_packets)(&domain, call, load, choice);
    }
    return obstacle;
}

/* ---- The kernels' arguments ---- */

static struct shape shape_of(const struct resources *resources, const struct call *call)
{
    return (struct shape){call_runs_as(call), call->bytes,    resources->rank,          resources->size,
                          call->root,         call->in_place, call->op == OP_SCALED_SUM};
}

static struct route route_of(const struct resources *resources, const struct task *task)
{
    const struct shape shape = shape_of(resources, &task->call);
    const int hops = variant_hops(task->choice.id);
    return task->choice.rows ? norm_route(&task->call, task->choice.rows, shape.rank, shape.size, hops)
                             : route_build(&shape, hops);
}

/* An unrolled kernel moves 4 bytes at a time, from its peers' buffers too. */
static bool is_in_words(const struct call *call)
{
    return ((uintptr_t)call->send | (uintptr_t)call->recv | call->bytes) % 4 == 0;
}

/* The place of the call's kernel in an unrolled family, or -1. */
static int unrolled_for(const struct resources *resources, const struct task *task)
{
    const struct call *call = &task->call;
    const bool reduces = collective_reduces(call->collective);
    const bool sums = !reduces || call->op == TUTTI_SUM || call->op == TUTTI_AVG;
    return task->choice.unrolled_blocks && sums && is_in_words(call)
               ? unrolled_of(call_kernel_type(call), resources->size)
               : -1;
}

static void set_context(const struct resources *resources, struct context *context, char *heaps[MAX_UNROLLED_RANKS])
{
    *context = resources->context;
    for (int rank = 0; rank < MAX_UNROLLED_RANKS; rank++)
        heaps[rank] = resources->heaps->of[rank].address;
}

static void describe_work(const struct task *task, const struct route *route, bool unrolled, struct work *work)
{
    const struct call *call = &task->call;
    const bool reduces = collective_reduces(call->collective);
    const uint64_t whole = route->send_stride ? route->total / route->send_stride : (uint64_t)route->size;
    const int short_rank = (int)least(whole + (whole >= (uint64_t)route->skip), route->size);
    *work = (struct work){
        .send = call->send,
        .recv = call->recv,
        .signature = call_compared(call, task->choice.id),
        .send_stride = route->send_stride,
        .recv_stride = route->recv_stride,
        .slice = route->slice,
        .piece = task->choice.piece,
        .row = task->choice.row,
        .skip = route->skip,
        .root = route->root,
        .hops = route->hops,
        .type = call_kernel_type(call),
        .op = reduces ? call->op : OP_COPY,
        .short_rank = short_rank,
        .scale_is_address = call->scale_is_address,
        .rest = short_rank < route->size ? route->total - whole * route->send_stride : 0,
        .scale = call->scale,
        .poison = call_poison(call),
    };
    for (int hop = 0; hop <= route->hops; hop++) {
        const struct stage stage = route->stages[hop];
        work->stages[hop] =
            !unrolled ? stage
                      : (struct stage){route_ranks(route, stage.loads), route_ranks(route, stage.awaits),
                                       route_ranks(route, stage.sends), route_ranks(route, stage.stores), stage.fold};
    }
}

static bool is_aligned(const struct work *work, uint64_t alignment)
{
    return ((uintptr_t)work->send | (uintptr_t)work->recv | work->send_stride | work->recv_stride) % alignment == 0;
}

static void describe_packets(const struct resources *resources, const struct task *task, bool unrolled,
                             struct work *work)
{
    const struct layout *layout = &resources->context.layout;
    const uint64_t payload = domain_link(&resources->machine->domain)->processor->packet_payload;
    const struct route route = route_of(resources, task);
    const bool small = task->choice.small;
    describe_work(task, &route, unrolled, work);
    work->slot = small ? layout_small_slot(layout, 0) : layout_packet_half(layout, 0);
    work->slot_step = small ? layout->small_slot : layout->packet_half;
    work->slot_mask = small ? CALL_SLOTS - 1 : 1;
    work->regular = is_aligned(work, payload) && route.slice % payload == 0 && route.skip == NOBODY &&
                    work->short_rank == route.size;
    if (!unrolled)
        return;
    /* The code for regular calls neither divides nor records a trace. */
    work->regular &= work->op != TUTTI_AVG && !resources->context.trace.memory;
    struct stage *stages = work->stages;
    stages[0].loads |= stages[1].loads | (stages[0].fold ? stages[0].sends : 0);
    stages[2].stores |= stages[0].stores | stages[1].stores;
}

/* Returns whether an unrolled kernel finds the slices ragged: unaligned, or cut short. */
static bool describe_staged(const struct resources *resources, const struct task *task, const struct route *route,
                            bool unrolled, struct staged_work *staged)
{
    struct work *work = &staged->work;
    describe_work(task, route, unrolled, work);
    /* The ranks' teams work in pairs, and a tuner plugin could give them different grids. */
    work->signature.what |= (uint64_t)task->choice.blocks << SIGNATURE_BLOCKS_SHIFT;
    work->regular = is_aligned(work, 16);
    /* Between cores, a line that is written once and read by many costs less than a line for each. */
    work->pulls = !resources->device->backend->streams && route->folds;
    /* A line that a core has just taken is cheaper still to write. If rows go there and back, all its lines are. */
    work->returns = work->pulls && route->alternates;
    /* A large output is not in the cache, and would not stay there; but in place it has just been read. */
    work->streams = !task->call.in_place && task->call.recv_bytes >= MIB;
    staged->rounds = rounds_of(task->choice.pieces, route->hops, route->alternates);
    staged->stagger = task->choice.stagger;
    if (!unrolled)
        return false;

    staged->shortest = route->slice;
    for (int rank = 0; rank < route->size; rank++) {
        staged->from[rank] = (const char *)((uintptr_t)work->send + slice_number(work, rank) * work->send_stride);
        staged->to[rank] = (char *)((uintptr_t)work->recv + slice_number(work, rank) * work->recv_stride);
        staged->bytes[rank] = rank == route->skip ? route->slice : slice_bytes(work, rank);
        staged->shortest = least(staged->shortest, staged->bytes[rank]);
    }
    /* What goes to several ranks is read once. */
    struct stage *first = work->stages;
    if (__builtin_popcount(first->sends) > 1 && route->send_stride == 0) {
        first->loads = 1U << route->rank;
        first->fold = FOLD_COPY;
    }
    return !work->regular || staged->shortest < route->slice || route->slice % 16 != 0;
}

static void build_packets(const struct resources *resources, const struct task *task, struct kernel_launch *launch)
{
    struct packets_arguments *arguments = &launch->packets;
    const int unrolled = unrolled_for(resources, task);
    set_context(resources, &arguments->context, arguments->heaps);
    describe_packets(resources, task, unrolled >= 0, &arguments->work);
    if (unrolled < 0) {
        launch->kernel = KERNEL_PACKETS + arithmetic_of(arguments->work.type);
        return;
    }
    launch->kernel = KERNEL_UNROLLED_PACKETS + unrolled;
    launch->grid = (struct grid){task->choice.unrolled_blocks, task->choice.unrolled_threads};
    arguments->work.piece = task->choice.moving_threads * GPU_PACKET_PAYLOAD;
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

static void build_batch(const struct resources *resources, const struct task *tasks, int count,
                        struct kernel_launch *launch)
{
    const struct domain *domain = &resources->machine->domain;
    struct batch_arguments *batch = &launch->batch;
    int unrolled = resources->context.trace.memory ? -1 : unrolled_for(resources, tasks); /* it records no trace */
    for (int i = 1; i < count; i++)
        unrolled = unrolled_for(resources, &tasks[i]) == unrolled ? unrolled : -1;
    double slowest = 0;
    uint64_t largest = 0;
    for (int i = 0; i < count; i++) {
        struct work *work = &batch->works[i];
        describe_packets(resources, &tasks[i], unrolled >= 0, work);
        work->piece = unrolled < 0 ? (uint32_t)work->slice : TEAM_THREADS * GPU_PACKET_PAYLOAD;
        largest = greatest(largest, work->slice);
        slowest = longer(slowest, tasks[i].choice.microseconds);
    }
    set_context(resources, &batch->context, batch->heaps);
    batch->count = (uint32_t)count;
    const int blocks = (int)least(count, domain->max_blocks), laps = (int)divide_up(count, blocks);
    const double start = domain_link(domain)->processor->launch;
    launch->kernel = unrolled < 0 ? KERNEL_BATCH : KERNEL_UNROLLED_BATCH + unrolled;
    launch->grid = (struct grid){blocks, unrolled < 0 ? packet_threads(domain, largest)
                                                      : (int)least(laps, domain->block_teams) * TEAM_THREADS};
    launch->microseconds = start + (slowest - start) * laps;
    launch->remark = ", in a shared launch";
}

static bool offer_buffers(const struct resources *resources, const struct task *task,
                          struct direct_arguments *arguments)
{
    const struct call *call = &task->call;
    const bool on_gpu = resources->device->backend->streams;
    const bool pays = task->choice.source != BY_MODEL || !on_gpu || task->choice.microseconds >= DIRECT_MICROSECONDS;
    const bool peers_can_read = !task->choice.unrolled_blocks || call->bytes % 4 || is_in_words(call);
    const bool overwrites_unread = call->collective == TUTTI_ALL_TO_ALL && call->in_place;
    return call->bytes && resources->size > 1 && pays && peers_can_read && !overwrites_unread &&
           regions_offer(resources->regions, call->send, call->send_bytes, &arguments->send) &&
           regions_offer(resources->regions, call->recv, call->recv_bytes, &arguments->recv);
}

/* It keeps the grid. With a second stage, a round's results should stay in the cache until the peers have read them,
 * and must fit a slot. Without one, short pieces keep a GPU's ranks on the same lines. */
static void describe_direct(const struct resources *resources, struct task task, bool unrolled,
                            struct direct_arguments *arguments)
{
    const struct domain *domain = &resources->machine->domain;
    const struct shape shape = shape_of(resources, &task.call);
    const struct route route = route_build_direct(&shape);
    struct choice *choice = &task.choice;
    const uint64_t teams = (uint64_t)choice->blocks * choice->teams, share = divide_up(route.slice, teams);
    const uint64_t room =
        least(domain_bytes_in_flight(domain) / least(domain->size, 4), domain->layout.staging_half / domain->size) /
        teams;
    const uint64_t longest = route.hops                            ? room
                             : resources->device->backend->streams ? greatest(32 * KIB / domain->size, 4 * KIB)
                                                                   : LONGEST_PIECE;
    const uint64_t grain = least(domain_link(domain)->processor->piece_grain, longest / 16 * 16);
    choice->pieces = divide_up(share, longest / grain * grain);
    choice->piece = choice->row = round_up(divide_up(share, choice->pieces), grain);
    describe_staged(resources, &task, &route, unrolled, &arguments->direct);
    arguments->direct.direct = true;
    arguments->direct.sends = shape.collective == TUTTI_REDUCE;
}

static void build_staged(const struct resources *resources, const struct task *task, struct kernel_launch *launch)
{
    const struct route route = route_of(resources, task);
    struct direct_arguments *arguments = &launch->direct;
    struct staged_work *staged = &arguments->staged.staged;
    const bool traces = resources->context.trace.memory, offers = offer_buffers(resources, task, arguments);
    const int unrolled = offers && traces ? -1 : unrolled_for(resources, task);
    const bool ragged = describe_staged(resources, task, &route, unrolled >= 0, staged);
    set_context(resources, &arguments->staged.context, arguments->staged.heaps);
    arguments->offers = offers;
    if (offers) {
        describe_direct(resources, *task, unrolled >= 0, arguments);
        launch->remark = ", direct if all ranks' buffers are registered";
    }
    launch->kernel = unrolled < 0 ? KERNEL_STAGED + arithmetic_of(staged->work.type)
                     : offers     ? KERNEL_UNROLLED_DIRECT + unrolled
                     : traces     ? KERNEL_UNROLLED_TRACED + unrolled
                     : ragged     ? KERNEL_UNROLLED_RAGGED + unrolled
                                  : KERNEL_UNROLLED_STAGED + unrolled;
    if (resources->size == 1 && (!task->call.bytes || !route.stages[0].stores)) {
        launch->grid.blocks = 0;
        launch->microseconds = 0;
    }
}

/* ---- With RMSNorm in the same kernel ---- */

static int unrolled_with_norm(const struct resources *resources, const struct task *task)
{
    return task->choice.unrolled_blocks && !resources->context.trace.memory
               ? norm_unrolled_of(&task->call, resources->size)
               : -1;
}

static void build_norm_packets(const struct resources *resources, const struct task *task, struct kernel_launch *launch)
{
    struct norm_packets_arguments *arguments = &launch->norm_packets;
    struct work *work = &arguments->mesh.work;
    const int unrolled = unrolled_with_norm(resources, task);
    set_context(resources, &arguments->mesh.context, arguments->mesh.heaps);
    arguments->packed_slice = task->choice.row / task->call.norm.tokens;
    arguments->norm = task->call.norm;
    describe_packets(resources, task, unrolled >= 0, work);
    if (unrolled >= 0 && work->regular) {
        launch->kernel = KERNEL_UNROLLED_NORM_PACKETS + unrolled;
        launch->grid.threads = task->choice.unrolled_threads;
        work->piece = task->choice.unrolled_threads * GPU_PACKET_PAYLOAD;
        return;
    }
    describe_packets(resources, task, false, work);
    work->regular &= task->call.norm.aligned;
    launch->kernel = KERNEL_NORM_PACKETS + norm_kernel_of(&task->call);
}

static void build_norm_staged(const struct resources *resources, const struct task *task, struct kernel_launch *launch)
{
    struct norm_staged_arguments *arguments = &launch->norm_staged;
    struct staged_work *staged = &arguments->mesh.staged;
    const struct route route = route_of(resources, task);
    const int unrolled = unrolled_with_norm(resources, task);
    set_context(resources, &arguments->mesh.context, arguments->mesh.heaps);
    arguments->rows = task->choice.rows;
    arguments->norm = task->call.norm;
    describe_staged(resources, task, &route, unrolled >= 0, staged);
    staged->work.regular &= route.total % 16 == 0;
    staged->direct = staged->sends = false;
    staged->piece_bytes = route.total;
    staged->all_bytes = task->call.bytes;
    launch->kernel =
        unrolled < 0 ? KERNEL_NORM_STAGED + norm_kernel_of(&task->call) : KERNEL_UNROLLED_NORM_STAGED + unrolled;
}

static int build(struct resources *resources, struct task *tasks, int count, struct kernel_launch *launch)
{
    const int batched = count_batch(tasks, count);
    if (batched > 1) {
        build_batch(resources, tasks, batched, launch);
        return batched;
    }
    launch->grid = (struct grid){tasks->choice.blocks, tasks->choice.threads};
    launch->microseconds = tasks->choice.microseconds;
    if (tasks->choice.rows)
        (id_is_staged(tasks->choice.id) ? build_norm_staged : build_norm_packets)(resources, tasks, launch);
    else
        (id_is_staged(tasks->choice.id) ? build_staged : build_packets)(resources, tasks, launch);
    return 1;
}

/* ---- The row ---- */

const struct algorithm mesh_algorithm = {.supports = supports, .estimate = estimate, .build = build};
