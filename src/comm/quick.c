/* Turns a route into the arguments of a GPU's quick kernels: what a thread has to do for each rank. */
#include "comm/request.h"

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

/* Returns the kernel, like the next. */
static int describe_packets(const struct work *work, const struct schedule *schedule, struct quick_arguments *quick)
{
    const struct route *route = &work->route;
    const struct layout *layout = &quick->context.layout;
    const int size = quick->context.size;
    quick->box = work->small ? layout_small_slot(layout, 0) : layout_packet_half(layout, 0);
    quick->box_step = work->small ? layout->small_slot : layout->packet_half;
    quick->box_mask = work->small ? CALL_SLOTS - 1 : 1;
    quick->seats = schedule->quick_seats;
    quick->aligned = ((uintptr_t)work->send | (uintptr_t)work->recv | route->slice) % GPU_PACKET_PAYLOAD == 0 &&
                     route->skip == NOBODY && (size - 1) * route->send_stride + route->slice <= route->total;

    /* A thread keeps its words from hop to hop, so it loads at the start and stores at the end. */
    struct stage *stages = quick->stages;
    stages[0].loads |= stages[1].loads | (stages[0].blend ? stages[0].sends : 0);
    stages[2].stores |= stages[0].stores | stages[1].stores;
    return KERNEL_QUICK_PACKETS;
}

static int describe_rounds(const struct work *work, struct quick_staged_arguments *staged)
{
    const struct route *route = &work->route;
    struct quick_arguments *quick = &staged->quick;
    staged->rounds = route_rounds(route, work->pieces);
    staged->shortest = route->slice;
    for (int rank = 0; rank < quick->context.size; rank++) {
        const uint64_t slice = rank == route->skip ? 0 : rank - (rank > route->skip),
                       start = slice * route->send_stride;
        staged->from[rank] = (const char *)((uintptr_t)work->send + start);
        staged->to[rank] = (char *)((uintptr_t)work->recv + slice * route->recv_stride);
        staged->bytes[rank] = least(route->slice, route->total - least(route->total, start));
        staged->shortest = least(staged->shortest, staged->bytes[rank]);
    }
    quick->aligned =
        ((uintptr_t)work->send | (uintptr_t)work->recv | route->send_stride | route->recv_stride) % 16 == 0;

    /* What goes to several ranks is read once. */
    if (route->pushes.count > 1 && route->send_stride == 0) {
        quick->stages[0].loads = 1U << quick->context.rank;
        quick->stages[0].blend = BLEND_SPREAD;
    }
    const bool regular = quick->aligned && staged->shortest == route->slice && route->slice % 16 == 0;
    return regular ? KERNEL_QUICK_STAGED : KERNEL_QUICK_RAGGED;
}

bool quick_build(const struct request *request, const struct work *work, struct kernel_launch *launch)
{
    const tutti_comm *comm = request->comm;
    const struct schedule *schedule = &request->schedule;
    const struct route *route = &work->route;
    const bool staged = variant_is_staged(schedule->variant);
    const bool sums = work->op == TUTTI_SUM || work->op == TUTTI_AVG || work->op == OP_COPY;
    const int kernel = quick_of(work->type, comm->context.size);
    if (!schedule->quick_blocks || kernel < 0 || !sums ||
        ((uintptr_t)work->send | (uintptr_t)work->recv | request->bytes) % 4 != 0)
        return false;
    if (!staged && comm->context.trace.memory) /* that kernel records nothing */
        return false;

    struct quick_arguments *quick = &launch->quick;
    launch->grid = (struct grid){schedule->quick_blocks, schedule->quick_threads};
    *quick = (struct quick_arguments){
        .context = comm->context,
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
        .total = route->total,
        .recv_bytes = work->recv_bytes,
    };
    for (int rank = 0; rank < comm->context.size; rank++)
        quick->heaps[rank] = comm->heaps.of[rank].address;
    set_stages(work, comm->context.rank, comm->context.size, quick->stages);
    launch->kernel =
        kernel + (staged ? describe_rounds(work, &launch->quick_staged) : describe_packets(work, schedule, quick));
    return true;
}
