/* Turns collectives into the arguments of the mesh's kernels. */
#include <string.h>

#include "algo/mesh_arguments.h"
#include "algo/nvls.h"
#include "algo/request.h"
#include "init/log_lines.h"
#include "mem/regions.h"

static struct shape shape_of(const struct request *request)
{
    const tutti_comm *comm = request->comm;
    return (struct shape){
        question_of(request).collective, request->bytes, comm->rank, comm->size, request->root, request->in_place,
        request->op == OP_SCALED_SUM};
}

/* A large output is not in the cache, and would not stay there; but in place it has just been read. */
static bool streams_output(const struct request *request)
{
    return !request->in_place && request->recv_bytes >= MIB;
}

/* All but what follows from the route. */
static struct work work_of(const struct request *request)
{
    const struct schedule *schedule = &request->schedule;
    const bool reduces = collective_reduces(request->collective);
    struct work work = {
        .signature = request_compared(request, schedule->variant),
        .send = request->send,
        .recv = request->recv,
        .poison = request_poison(request),
        .scale = request->scale,
        .piece = schedule->piece,
        .row = schedule->row,
        .type = reduces ? request->type : TUTTI_UINT32,
        .op = reduces ? request->op : OP_COPY,
        .scale_is_address = request->scale_is_address,
        .streams = streams_output(request),
    };
    /* Staged, the ranks' teams work in pairs, and a tuner plugin could give them different grids. */
    if (variant_is_staged(schedule->variant))
        work.signature.what |= (uint64_t)schedule->blocks << SIGNATURE_BLOCKS_SHIFT;
    return work;
}

static struct route route_of(const struct request *request)
{
    const struct shape shape = shape_of(request);
    return route_build(&shape, variant_hops(request->schedule.variant));
}

/* The place of the call's kernel in an unrolled family, or -1. */
static int unrolled_for(const struct request *request, const struct work *work)
{
    const bool sums = work->op == TUTTI_SUM || work->op == TUTTI_AVG || work->op == OP_COPY;
    const bool in_words = ((uintptr_t)work->send | (uintptr_t)work->recv | request->bytes) % 4 == 0;
    return request->schedule.quick_blocks && sums && in_words ? unrolled_of(work->type, request->comm->context.size)
                                                              : -1;
}

static struct mesh_target target_of(const tutti_comm *comm, int unrolled)
{
    return (struct mesh_target){&comm->context, comm_is_asynchronous(comm), unrolled >= 0};
}

static void set_context(const tutti_comm *comm, struct context *context, char *heaps[MAX_QUICK_RANKS])
{
    *context = comm->context;
    for (int rank = 0; rank < MAX_QUICK_RANKS; rank++)
        heaps[rank] = comm->heaps.of[rank].address;
}

/* How many of these calls can share a launch, where they run in any order. */
static int count_batch(const struct request *requests, int count)
{
    int taken = 0;
    for (; taken < count && taken < MAX_BATCH && requests[taken].schedule.small; taken++)
        for (int earlier = 0; earlier < taken; earlier++)
            if (requests_conflict(&requests[earlier], &requests[taken]))
                return taken;
    return taken;
}

static void build_batch(const struct request *requests, int count, struct kernel_launch *launch)
{
    const tutti_comm *comm = requests->comm;
    struct batch_arguments *batch = &launch->batch;
    int unrolled = -1;
    for (int i = 0; i < count; i++) {
        batch->works[i] = work_of(&requests[i]);
        const int own = comm->context.trace.memory ? -1 : unrolled_for(&requests[i], &batch->works[i]);
        unrolled = i == 0 || own == unrolled ? own : -1;
    }
    const struct schedule *slowest = &requests->schedule;
    uint32_t largest = 0;
    for (int i = 0; i < count; i++) {
        const struct schedule *schedule = &requests[i].schedule;
        const struct route route = route_of(&requests[i]);
        mesh_describe_packets(target_of(comm, unrolled), &route, true, &batch->works[i]);
        batch->works[i].piece = unrolled < 0 ? (uint32_t)route.slice : TEAM_THREADS * GPU_PACKET_PAYLOAD;
        largest = (uint32_t)greatest(largest, route.slice);
        slowest = schedule->microseconds > slowest->microseconds ? schedule : slowest;
        log_choice(&requests[i], ", in a shared launch");
    }
    const struct schedule shared = cost_of_batch(&comm->chooser.domain, count, largest, slowest);
    const int teams = (int)least(divide_up(count, shared.blocks), comm->chooser.domain.block_teams);
    set_context(comm, &batch->context, batch->heaps);
    batch->count = (uint32_t)count;
    launch->kernel = unrolled < 0 ? KERNEL_BATCH : KERNEL_UNROLLED_BATCH + unrolled;
    launch->grid = (struct grid){shared.blocks, unrolled < 0 ? shared.threads : teams * TEAM_THREADS};
    launch->microseconds = shared.microseconds;
}

static void build_packets(const struct request *request, struct kernel_launch *launch)
{
    const struct schedule *schedule = &request->schedule;
    const struct route route = route_of(request);
    struct work *work = &launch->packets.work;
    *work = work_of(request);
    const int unrolled = unrolled_for(request, work);
    set_context(request->comm, &launch->packets.context, launch->packets.heaps);
    mesh_describe_packets(target_of(request->comm, unrolled), &route, schedule->small, work);
    if (unrolled < 0) {
        launch->kernel = KERNEL_PACKETS + arithmetic_of(work->type);
    } else {
        launch->kernel = KERNEL_UNROLLED_PACKETS + unrolled;
        launch->grid = (struct grid){schedule->quick_blocks, schedule->quick_threads};
        work->piece = schedule->quick_seats * GPU_PACKET_PAYLOAD;
    }
    log_choice(request, "");
}

/* In place, an all-to-all would overwrite what the peer has yet to read. */
static bool offer_buffers(const struct request *request, struct direct_arguments *arguments)
{
    tutti_comm *comm = request->comm;
    return !(request->collective == TUTTI_ALL_TO_ALL && request->in_place) && request->bytes && comm->size > 1 &&
           regions_offer(comm->regions, request->send, request->send_bytes, &arguments->send) &&
           regions_offer(comm->regions, request->recv, request->recv_bytes, &arguments->recv);
}

static void describe_direct(const struct request *request, struct mesh_target target,
                            struct direct_arguments *arguments)
{
    const struct shape shape = shape_of(request);
    const struct route route = route_build_direct(&shape);
    const struct schedule schedule = cost_of_direct(&request->comm->chooser.domain, &route, request->schedule);
    arguments->direct.work = work_of(request);
    arguments->direct.work.piece = arguments->direct.work.row = schedule.piece;
    arguments->sends = request->collective == TUTTI_REDUCE;
    mesh_describe_staged(target, &route, schedule.pieces, &arguments->direct);
}

static void build_staged(const struct request *request, struct kernel_launch *launch)
{
    const tutti_comm *comm = request->comm;
    const struct route route = route_of(request);
    struct direct_arguments *arguments = &launch->direct;
    struct staged_work *staged = &arguments->staged.staged;
    staged->work = work_of(request);
    staged->stagger = request->schedule.stagger;
    arguments->offers = offer_buffers(request, arguments);
    const bool traces = comm->context.trace.memory;
    const int unrolled = arguments->offers && traces ? -1 : unrolled_for(request, &staged->work);
    set_context(comm, &arguments->staged.context, arguments->staged.heaps);
    const bool ragged = mesh_describe_staged(target_of(comm, unrolled), &route, request->schedule.pieces, staged);
    if (arguments->offers)
        describe_direct(request, target_of(comm, unrolled), arguments);
    launch->kernel = unrolled < 0        ? KERNEL_STAGED + arithmetic_of(staged->work.type)
                     : arguments->offers ? KERNEL_UNROLLED_DIRECT + unrolled
                     : traces            ? KERNEL_UNROLLED_TRACED + unrolled
                     : ragged            ? KERNEL_UNROLLED_RAGGED + unrolled
                                         : KERNEL_UNROLLED_STAGED + unrolled;
    if (comm->size == 1 && (!request->bytes || !route.stages[0].stores)) {
        launch->grid.blocks = 0;
        launch->microseconds = 0;
    }
    log_choice(request, arguments->offers ? ", direct if all ranks' buffers are registered" : "");
}

int work_build(const struct request *requests, int count, struct kernel_launch *launch)
{
    const struct request *request = requests;
    if (request->switched) {
        nvls_build(request, launch);
        return 1;
    }
    if (request->program) {
        programs_build(request, launch);
        log_choice(request, "");
        return 1;
    }
    const int batched = count_batch(requests, count);
    if (batched > 1) {
        build_batch(requests, batched, launch);
        return batched;
    }
    launch->grid = (struct grid){request->schedule.blocks, request->schedule.threads};
    launch->microseconds = request->schedule.microseconds;
    (variant_is_staged(request->schedule.variant) ? build_staged : build_packets)(request, launch);
    return 1;
}
