#include "algo/mesh_arguments.h"

static void describe(struct mesh_target target, const struct route *route, struct work *work)
{
    const uint64_t whole = route->send_stride ? route->total / route->send_stride : (uint64_t)route->size;
    work->short_rank = (uint8_t)least(whole + (whole >= (uint64_t)route->skip), route->size);
    work->rest = work->short_rank < route->size ? route->total % route->send_stride : 0;
    work->slice = route->slice;
    work->send_stride = route->send_stride;
    work->recv_stride = route->recv_stride;
    work->skip = (uint8_t)route->skip;
    work->root = (uint8_t)route->root;
    work->hops = (uint8_t)route->hops;
    for (int hop = 0; hop < 3; hop++) {
        const struct stage stage = route->stages[hop];
        work->stages[hop] =
            !target.unrolled
                ? stage
                : (struct stage){route_ranks(route, stage.loads), route_ranks(route, stage.awaits),
                                 route_ranks(route, stage.sends), route_ranks(route, stage.stores), stage.fold};
    }
}

static bool is_aligned(const struct work *work, uint64_t alignment)
{
    return ((uintptr_t)work->send | (uintptr_t)work->recv | work->send_stride | work->recv_stride) % alignment == 0;
}

void mesh_describe_packets(struct mesh_target target, const struct route *route, bool small, struct work *work)
{
    const struct layout *layout = &target.context->layout;
    const uint64_t payload = target.on_gpu ? GPU_PACKET_PAYLOAD : CPU_PACKET_PAYLOAD;
    describe(target, route, work);
    work->slot = small ? layout_small_slot(layout, 0) : layout_packet_half(layout, 0);
    work->slot_step = small ? layout->small_slot : layout->packet_half;
    work->slot_mask = small ? CALL_SLOTS - 1 : 1;
    work->regular = is_aligned(work, payload) && route->slice % payload == 0 && route->skip == NOBODY &&
                    work->short_rank == route->size;
    if (!target.unrolled)
        return;
    /* The code for regular calls neither divides nor records a trace. */
    work->regular &= work->op != TUTTI_AVG && !target.context->trace.memory;
    struct stage *stages = work->stages;
    stages[0].loads |= stages[1].loads | (stages[0].fold ? stages[0].sends : 0);
    stages[2].stores |= stages[0].stores | stages[1].stores;
}

bool mesh_describe_staged(struct mesh_target target, const struct route *route, uint32_t pieces,
                          struct staged_work *staged)
{
    struct work *work = &staged->work;
    describe(target, route, work);
    work->regular = is_aligned(work, 16);
    staged->rounds = rounds_of(pieces, route->hops, route->alternates);
    /* Between cores, a line that is written once and read by many costs less than a line for each. */
    work->pulls = !target.on_gpu && route->folds;
    /* A line that a core has just taken is cheaper still to write. If rows go there and back, all its lines are. */
    work->returns = work->pulls && route->alternates;
    if (!target.unrolled)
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
