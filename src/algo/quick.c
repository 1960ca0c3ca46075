#include "algo/quick.h"

static uint8_t mask_of(struct peers peers, int size)
{
    unsigned mask = 0;
    for (int i = 0; i < peers.count; i++)
        mask |= 1U << nth_peer(peers, i, size);
    return mask;
}

static void set_stages(const struct work *work, int rank, int size, struct stage stages[3])
{
    const struct route *route = &work->route;
    const uint8_t own = 1U << rank, pushes = mask_of(route->pushes, size);
    const uint8_t kept = !route->keeps ? 0 : route->skip == rank ? pushes : own;
    stages[0] = (struct stage){.loads = pushes | kept, .sends = pushes, .stores = kept};
    if (route->sources) {
        const uint8_t sources = ((1U << route->sources) - 1) << route->first_source;
        stages[route->fold_hop] =
            (struct stage){sources & own, sources & ~own, mask_of(route->relays, size), route->stores ? own : 0,
                           work->op == OP_COPY ? BLEND_SPREAD : BLEND_SUM};
    }
    stages[route->hops].awaits |= mask_of(route->drains, size);
    stages[route->hops].stores |= mask_of(route->drains, size);
}

/* The place of the call's kernel in FOR_EACH_QUICK, or -1. */
static int kernel_for(const struct resources *resources, const struct task *task, const struct work *work)
{
    const bool sums = work->op == TUTTI_SUM || work->op == TUTTI_AVG || work->op == OP_COPY;
    const bool in_words = ((uintptr_t)work->send | (uintptr_t)work->recv | task->call.bytes) % 4 == 0;
    return task->choice.quick_blocks && sums && in_words ? quick_of(work->type, resources->context.size) : -1;
}

static uint64_t slice_of(const struct route *route, int rank)
{
    return rank == route->skip ? 0 : rank - (rank > route->skip);
}

static uint64_t bytes_for(const struct route *route, int rank)
{
    return least(route->slice, route->total - least(route->total, slice_of(route, rank) * route->send_stride));
}

static void describe(const struct context *context, const struct work *work, struct quick_work *quick)
{
    const struct route *route = &work->route;
    *quick = (struct quick_work){
        .send = work->send,
        .recv = work->recv,
        .signature = work->signature,
        .row = work->row,
        .skip = route->skip,
        .hops = route->hops,
        .type = work->type,
        .averages = work->op == TUTTI_AVG,
        .send_stride = route->send_stride,
        .recv_stride = route->recv_stride,
        .slice = route->slice,
        .poison = work->poison,
    };
    set_stages(work, context->rank, context->size, quick->stages);
}

static void describe_packets(const struct context *context, const struct work *work, struct quick_work *quick)
{
    const struct route *route = &work->route;
    const struct layout *layout = &context->layout;
    describe(context, work, quick);
    quick->box = work->small ? layout_small_slot(layout, 0) : layout_packet_half(layout, 0);
    quick->box_step = work->small ? layout->small_slot : layout->packet_half;
    quick->box_mask = work->small ? CALL_SLOTS - 1 : 1;
    for (int rank = 0; rank < context->size; rank++) {
        const uint64_t bytes = bytes_for(route, rank);
        if (bytes == route->slice) {
            quick->whole |= 1U << rank;
        } else if (bytes) {
            quick->cut |= 1U << rank;
            quick->rest = (uint32_t)bytes;
        }
    }
    quick->aligned = ((uintptr_t)work->send | (uintptr_t)work->recv | route->slice) % GPU_PACKET_PAYLOAD == 0 &&
                     route->skip == NOBODY && bytes_for(route, context->size - 1) == route->slice && !quick->averages &&
                     !context->trace.memory;

    /* A thread keeps its words from hop to hop, so it loads at the start and stores at the end. */
    struct stage *stages = quick->stages;
    stages[0].loads |= stages[1].loads | (stages[0].blend ? stages[0].sends : 0);
    stages[2].stores |= stages[0].stores | stages[1].stores;
}

/* Returns whether the call is ragged. */
static bool describe_rounds(const struct context *context, const struct work *work,
                            struct quick_staged_arguments *staged)
{
    const struct route *route = &work->route;
    struct quick_work *quick = &staged->quick.work;
    describe(context, work, quick);
    staged->rounds = route_rounds(route, work->pieces);
    staged->shortest = route->slice;
    for (int rank = 0; rank < context->size; rank++) {
        const uint64_t slice = slice_of(route, rank);
        staged->from[rank] = (const char *)((uintptr_t)work->send + slice * route->send_stride);
        staged->to[rank] = (char *)((uintptr_t)work->recv + slice * route->recv_stride);
        staged->bytes[rank] = bytes_for(route, rank);
        staged->shortest = least(staged->shortest, staged->bytes[rank]);
    }
    quick->aligned =
        ((uintptr_t)work->send | (uintptr_t)work->recv | route->send_stride | route->recv_stride) % 16 == 0;

    /* What goes to several ranks is read once. */
    if (route->pushes.count > 1 && route->send_stride == 0) {
        quick->stages[0].loads = 1U << context->rank;
        quick->stages[0].blend = BLEND_SPREAD;
    }
    return !quick->aligned || staged->shortest < route->slice || route->slice % 16 != 0;
}

static void list_heaps(const struct resources *resources, char *heaps[MAX_QUICK_RANKS])
{
    for (int rank = 0; rank < MAX_QUICK_RANKS; rank++)
        heaps[rank] = resources->heaps[rank].address;
}

bool quick_build(const struct resources *resources, const struct task *task, const struct work *work,
                 struct kernel_launch *launch)
{
    const struct context *context = &resources->context;
    const struct choice *choice = &task->choice;
    const int kernel = kernel_for(resources, task, work);
    if (kernel < 0)
        return false;
    launch->grid = (struct grid){choice->quick_blocks, choice->quick_threads};
    launch->quick.context = *context;
    list_heaps(resources, launch->quick.heaps);
    if (id_is_staged(choice->id)) {
        const bool ragged = describe_rounds(context, work, &launch->quick_staged);
        launch->quick_staged.stagger = choice->stagger;
        if (context->trace.memory)
            launch->kernel = (ragged ? KERNEL_QUICK_TRACED_RAGGED : KERNEL_QUICK_TRACED) + kernel;
        else
            launch->kernel = (ragged ? KERNEL_QUICK_RAGGED : KERNEL_QUICK_STAGED) + kernel;
    } else {
        describe_packets(context, work, &launch->quick.work);
        launch->quick.work.seats = choice->quick_seats;
        launch->kernel = KERNEL_QUICK_PACKETS + kernel;
    }
    return true;
}

bool quick_build_batch(const struct resources *resources, const struct task *tasks, const struct work *works, int count,
                       struct kernel_launch *launch)
{
    const int kernel =
        resources->context.trace.memory ? -1 : kernel_for(resources, tasks, works); /* it records no trace */
    for (int i = 0; i < count; i++)
        if (kernel < 0 || kernel_for(resources, &tasks[i], &works[i]) != kernel)
            return false;
    struct quick_batch_arguments *batch = &launch->quick_batch;
    const int teams = (int)least(divide_up(count, launch->grid.blocks), resources->machine->domain.block_teams);
    launch->kernel = KERNEL_QUICK_BATCH + kernel;
    launch->grid.threads = teams * TEAM_THREADS;
    batch->context = resources->context;
    list_heaps(resources, batch->heaps);
    batch->count = (uint32_t)count;
    for (int i = 0; i < count; i++)
        describe_packets(&resources->context, &works[i], &batch->works[i]);
    return true;
}
