/* Turns collectives into the arguments of the mesh's kernels. */
#include <string.h>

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

static void describe_work(const struct request *request, struct work *work)
{
    const struct schedule *schedule = &request->schedule;
    const struct shape shape = shape_of(request);
    const bool reduces = collective_reduces(request->collective);
    *work = (struct work){
        .signature = request_compared(request, schedule->variant),
        .send = request->send,
        .recv = request->recv,
        .poison = request_poison(request),
        .scale = request->scale,
        .route = route_build(&shape, variant_hops(schedule->variant)),
        .piece = schedule->piece,
        .pieces = schedule->pieces,
        .row = schedule->row,
        .type = reduces ? request->type : TUTTI_UINT32,
        .op = reduces ? request->op : OP_COPY,
        .small = schedule->small,
        .scale_is_address = request->scale_is_address,
    };
    /* Staged, the ranks' teams work in pairs, and a tuner plugin could give them different grids. */
    if (variant_is_staged(schedule->variant))
        work->signature.what |= (uint64_t)schedule->blocks << SIGNATURE_BLOCKS_SHIFT;
    /* Between cores, a line that is written once and read by many costs less than a line for each. */
    work->route.pulls = !comm_is_asynchronous(request->comm) && work->route.fold_hop != NOBODY;
    /* A line that a core has just taken is cheaper still to write. If rows go there and back, all its lines are. */
    work->route.returns = work->route.pulls && work->route.alternates;
    work->route.streams = streams_output(request);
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

static int build_batch(const struct request *requests, int taken, struct kernel_launch *launch)
{
    const tutti_comm *comm = requests->comm;
    struct work works[MAX_BATCH];
    struct schedule slowest = {0};
    uint32_t largest = 0;
    for (int i = 0; i < taken; i++) {
        const struct schedule *schedule = &requests[i].schedule;
        struct work *work = &works[i];
        describe_work(&requests[i], work);
        work->piece = (uint32_t)work->route.slice;
        largest = (uint32_t)greatest(largest, work->piece);
        slowest = schedule->microseconds > slowest.microseconds ? *schedule : slowest;
        log_choice(&requests[i], ", in a shared launch");
    }
    struct schedule shared = cost_of_batch(&comm->chooser.domain, taken, largest, &slowest);
    launch->grid = (struct grid){shared.blocks, shared.threads};
    launch->microseconds = shared.microseconds;
    if (quick_build_batch(requests, works, taken, launch))
        return taken;
    launch->kernel = KERNEL_BATCH;
    launch->batch.context = comm->context;
    launch->batch.count = (uint32_t)taken;
    memcpy(launch->batch.works, works, (size_t)taken * sizeof *works);
    return taken;
}

/* In place, an all-to-all would overwrite what the peer has yet to read. */
static bool offer_buffers(const struct request *request, struct staged_arguments *staged)
{
    tutti_comm *comm = request->comm;
    if ((request->collective == TUTTI_ALL_TO_ALL && request->in_place) || !request->bytes ||
        !regions_offer(comm->regions, request->send, request->send_bytes, &staged->send) ||
        !regions_offer(comm->regions, request->recv, request->recv_bytes, &staged->recv))
        return false;
    const struct shape shape = shape_of(request);
    staged->direct = route_build(&shape, route_has_two_hops(request->collective) ? 2 : 1);
    staged->direct.streams = streams_output(request);
    struct schedule direct = cost_of_direct(&comm->chooser.domain, &staged->direct, request->schedule);
    staged->direct_piece = direct.piece;
    staged->direct_pieces = direct.pieces;
    return true;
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
    if (batched > 1)
        return build_batch(requests, batched, launch);

    const struct schedule *schedule = &request->schedule;
    const bool staged = variant_is_staged(schedule->variant);
    struct work work;
    describe_work(request, &work);
    const bool offers = staged && offer_buffers(request, &launch->staged);
    const bool idle = request->comm->size == 1 && (!request->bytes || (!work.route.keeps && !work.route.sources));
    launch->microseconds = idle ? 0 : schedule->microseconds;
    log_choice(request, offers ? ", direct if all ranks' buffers are registered" : "");
    if (!offers && quick_build(request, &work, launch))
        return 1;

    /* Both kinds of arguments begin alike. */
    launch->staged.context = request->comm->context;
    launch->staged.work = work;
    launch->staged.offers = offers;
    launch->kernel = (staged ? KERNEL_STAGED : KERNEL_PACKETS) + arithmetic_of(work.type);
    launch->grid = (struct grid){idle ? 0 : schedule->blocks, schedule->threads};
    return 1;
}
