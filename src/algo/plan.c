/* Turns collectives into the arguments of the plan executor. A program goes into the heap when it is first needed, and
 * stays there as long as the communicator: a graph may hold on to it. */
#include <stdlib.h>

#include "algo/request.h"
#include "health/fault.h"
#include "plan/compile.h"
#include "plan/store.h"

static int member_of(const void *placement, int rank)
{
    return placement_member(placement, rank);
}

static int place_of(const int *ring, int rank)
{
    int place = 0;
    while (ring[place] != rank)
        place++;
    return place;
}

/* A generator that minds the domains works on the ranks' places in the ring, where each domain's are together. */
static tutti_status compile(const struct request *request, struct program *program, void **code)
{
    const tutti_comm *comm = request->comm;
    const int way = request->schedule.way;
    struct rank_map map = {request->collective, request->root, NULL, member_of, &comm->paths.placement};
    struct plan own = {0};
    tutti_status status = TUTTI_OK;
    int place = comm->rank;
    if (way < FIRST_LOADED_WAY) {
        struct recipe recipe = chooser_recipe(&comm->chooser, way_generator(way), question_of(request));
        if (generator_minds_places(recipe.generator)) {
            map.ranks = comm->paths.placement.ring;
            place = place_of(map.ranks, comm->rank);
            recipe.root = place_of(map.ranks, recipe.root);
        }
        status = generate(&recipe, place, place + 1, &own);
    }
    if (status == TUTTI_OK)
        status = plan_compile(way < FIRST_LOADED_WAY ? &own : &chooser_loaded(&comm->chooser, way)->direct, place,
                              program, code);
    if (status == TUTTI_OK)
        *program = program_map_ranks(&map, *program, *code);
    plan_clear(&own);
    return status;
}

static tutti_status install(const struct request *request, uint64_t key)
{
    tutti_comm *comm = request->comm;
    struct program program;
    void *code = NULL;
    bool is_new = false;
    tutti_status status = comm->programs ? TUTTI_OK
                                         : store_create(layout_programs(&comm->context.layout, comm->context.size),
                                                        chooser_program_room(&comm->chooser), &comm->programs);
    if (status == TUTTI_OK)
        status = compile(request, &program, &code);
    if (status == TUTTI_OK)
        status = store_add(comm->programs, key, request->schedule.way >= FIRST_LOADED_WAY, &program, code, &is_new);
    if (status == TUTTI_OK && is_new)
        status = comm->device->backend->copy(comm->device, comm->context.heap + program.offset, code,
                                             program_bytes(program));
    free(code);
    return status;
}

/* The peers count on this call, so a failure here is the communicator's. */
tutti_status programs_prepare(struct request *request)
{
    static const struct program no_steps = {0};
    tutti_comm *comm = request->comm;
    if (!request->bytes) {
        request->program = &no_steps;
        return TUTTI_OK;
    }
    const uint64_t key = (uint64_t)request->schedule.way / 2 << 32 | (uint64_t)request->root << 8 | request->collective;
    if (comm->programs && (request->program = store_find(comm->programs, key)))
        return TUTTI_OK;
    const tutti_status status = install(request, key);
    if (status == TUTTI_OK)
        request->program = store_find(comm->programs, key);
    else
        fault_record(comm, status, tutti_last_error());
    return status;
}

void programs_free(tutti_comm *comm)
{
    store_destroy(comm->programs);
    comm->programs = NULL;
}

/* Ranks must agree on the way, and on which plan it is; or, where a tuner plugin has a say, on its lanes. */
static struct signature plan_signature(const struct request *request)
{
    const int way = request->schedule.way;
    struct signature signature = request_compared(request, way < FIRST_LOADED_WAY ? way : FIRST_LOADED_WAY + way % 2);
    const uint64_t hash = way < FIRST_LOADED_WAY ? (uint64_t)request->schedule.lanes << SIGNATURE_BLOCKS_SHIFT
                                                 : chooser_loaded(&request->comm->chooser, way)->hash;
    signature.what |= hash & SIGNATURE_PLAN_WHAT;
    signature.count |= hash & SIGNATURE_PLAN_COUNT;
    return signature;
}

static void describe_arithmetic(const struct request *request, struct plan_arguments *plan)
{
    const bool reduces = collective_reduces(request->collective);
    plan->type = reduces ? request->type : TUTTI_UINT32;
    plan->op = reduces ? request->op : OP_COPY;
    plan->scale = request->scale;
    plan->scale_is_address = request->scale_is_address;
    if (plan->op == TUTTI_AVG && plan->type >= TUTTI_FLOAT16) {
        const uint32_t ranks = request->comm->size;
        plan->op = OP_FLOAT_AVG;
        plan->divisor = (float)ranks / (float)(1U << average_exponent(ranks));
    }
}

void programs_build(const struct request *request, struct kernel_launch *launch)
{
    tutti_comm *comm = request->comm;
    const struct schedule *schedule = &request->schedule;
    static const struct outline no_steps = {.chunks = 1};
    const struct outline *outline =
        !request->bytes ? &no_steps : chooser_outline(&comm->chooser, request->collective, schedule->way);
    const struct signature signature = plan_signature(request);
    const bool packets = !way_is_staged(schedule->way);
    const uint32_t slots = packets ? outline->depth : CHANNEL_SLOTS, box = schedule->row * outline->width;
    const uint64_t stride = slices_of(request->collective, comm->size) > 1 ? request->bytes : 0;
    launch->plan = (struct plan_arguments){
        .context = comm->context,
        .signature = signature,
        .send = request->send,
        .recv = request->recv,
        .poison = request_poison(request),
        .slice = request->bytes,
        .chunk = chunk_bytes(request->bytes, outline->chunks),
        .program = *request->program,
        .lanes = schedule->lanes,
        .piece = schedule->piece,
        .rounds = schedule->pieces,
        .messages = schedule->pieces * outline->depth,
        .channels = outline->channels,
        .scratch = outline->scratch,
        .slots = slots,
        .box = box,
        .row = schedule->row,
        .scratch_offset = packets ? 0 : schedule->lanes * outline->blocks * outline->channels * slots * box,
        .packets = packets,
        .aligned = ((uintptr_t)request->send | (uintptr_t)request->recv | stride) % 16 == 0,
        .stamp = hash_mix(hash_mix(0, signature.what), signature.count),
        .remote = comm->remote,
    };
    if (collective_has_root(request->collective) || !request->bytes)
        launch->plan.meeting = comm->meeting;
    describe_arithmetic(request, &launch->plan);
    launch->kernel = KERNEL_PLAN + arithmetic_of(launch->plan.type);
    launch->grid = (struct grid){schedule->blocks, schedule->threads};
    launch->microseconds = schedule->microseconds;
}
