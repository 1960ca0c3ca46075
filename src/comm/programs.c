/* Turns collectives into the arguments of the plan executor. A program goes into the heap when it is first needed, and
 * stays there as long as the communicator: a graph may hold on to it. */
#include <stdlib.h>

#include "comm/fault.h"
#include "comm/request.h"
#include "plan/lower.h"

/* Longer than a cache line, so that a GPU holds nothing stale of a new program. */
enum { PROGRAM_ALIGNMENT = 256 };

struct installed {
    struct installed *next;
    uint64_t key;
    struct program program;
};

static int member_of(const void *comm, int rank)
{
    return comm_member(comm, rank);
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
    struct seating seating = {request->collective, NULL, member_of, comm};
    struct plan own = {0};
    tutti_status status = TUTTI_OK;
    int place = comm->rank;
    if (way < FIRST_LOADED_WAY) {
        struct recipe recipe = chooser_recipe(&comm->chooser, way_generator(way), question_of(request));
        if (generator_minds_places(recipe.generator)) {
            seating.ranks = comm->paths.ring;
            place = place_of(seating.ranks, comm->rank);
            recipe.root = place_of(seating.ranks, recipe.root);
        }
        status = generate(&recipe, place, place + 1, &own);
    }
    if (status == TUTTI_OK)
        status = plan_compile(way < FIRST_LOADED_WAY ? &own : &chooser_loaded(&comm->chooser, way)->direct, place,
                              program, code);
    if (status == TUTTI_OK)
        plan_seat(&seating, *program, *code);
    plan_clear(&own);
    return status;
}

static tutti_status install(const struct request *request, struct program *program)
{
    tutti_comm *comm = request->comm;
    const struct program *last = comm->programs ? &comm->programs->program : NULL;
    const struct layout *layout = &comm->context.layout;
    void *code = NULL;
    tutti_status status = compile(request, program, &code);
    program->offset = last ? last->offset + round_up(program_bytes(*last), PROGRAM_ALIGNMENT)
                           : layout_programs(layout, comm->context.size);
    if (status == TUTTI_OK && program->offset + program_bytes(*program) > layout_bytes(layout, comm->context.size))
        status = fail(TUTTI_ERROR_UNSUPPORTED, "rank %d cannot run %s: the plans in use need more than %d MiB",
                      comm->rank, chooser_way_name(&comm->chooser, request->schedule.way), PROGRAM_BYTES >> 20);
    if (status == TUTTI_OK)
        status = comm->device->backend->copy(comm->device, comm->context.heap + program->offset, code,
                                             program_bytes(*program));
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
    struct installed *found = comm->programs;
    while (found && found->key != key)
        found = found->next;
    if (!found) {
        found = malloc(sizeof *found);
        tutti_status status = found ? install(request, &found->program) : fail_system("cannot allocate a program");
        if (status != TUTTI_OK) {
            free(found);
            fault_record(comm, status, tutti_last_error());
            return status;
        }
        found->key = key;
        found->next = comm->programs;
        comm->programs = found;
    }
    request->program = &found->program;
    return TUTTI_OK;
}

void programs_free(tutti_comm *comm)
{
    for (struct installed *next; comm->programs; comm->programs = next) {
        next = comm->programs->next;
        free(comm->programs);
    }
}

/* The element nearest to 1 / n; for an integer, 1. */
static uint64_t reciprocal(tutti_type type, uint64_t n)
{
    static const int fraction_bits[TYPE_COUNT] = {
        [TUTTI_FLOAT16] = 10,    [TUTTI_FLOAT32] = 23,    [TUTTI_FLOAT64] = 52,         [TUTTI_BFLOAT16] = 7,
        [TUTTI_FLOAT8_E4M3] = 3, [TUTTI_FLOAT8_E5M2] = 2, [TUTTI_FLOAT8_E4M3_FNUZ] = 3, [TUTTI_FLOAT8_E5M2_FNUZ] = 2};
    const int fraction = fraction_bits[type];
    if (!fraction)
        return 1;
    const uint64_t bias = (UINT64_C(1) << (8 * tutti_type_size(type) - fraction - 2)) - (type < TUTTI_FLOAT8_E4M3_FNUZ);
    uint64_t halvings = 0;
    while (UINT64_C(1) << halvings < n && halvings < bias - 1)
        halvings++;
    return ((bias - halvings - 1) << fraction) + ((UINT64_C(1) << (fraction + halvings)) + n / 2) / n;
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

/* Partial sums travel in the buffer's type, where a floating sum could overflow. So such an average is scaled first. */
static void describe_arithmetic(const struct request *request, struct plan_arguments *plan)
{
    const bool reduces = collective_reduces(request->collective);
    const bool scales_first = reduces && request->op == TUTTI_AVG && request->type >= TUTTI_FLOAT16;
    plan->type = reduces ? request->type : TUTTI_UINT32;
    plan->op = !reduces ? OP_COPY : scales_first ? OP_SCALED_SUM : request->op;
    plan->scale = scales_first ? reciprocal(request->type, request->comm->size) : request->scale;
    plan->scale_is_address = request->scale_is_address;
    plan->one = reciprocal(request->type, 1);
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
        .far = comm->far,
    };
    if (collective_has_root(request->collective) || !request->bytes)
        launch->plan.meeting = comm->meeting;
    describe_arithmetic(request, &launch->plan);
    launch->kernel = KERNEL_PLAN + arithmetic_of(launch->plan.type);
    launch->grid = (struct grid){schedule->blocks, schedule->threads};
    launch->microseconds = schedule->microseconds;
}
