#include "algo/plan.h"

#include <stdlib.h>

#include "algo/cost.h"
#include "algo/plan_set.h"
#include "plan/compile.h"
#include "plan/store.h"

static const char *supports(const struct machine *machine, const struct call *call, const struct choice *choice)
{
    const struct plan *loaded = choice->loaded ? &choice->loaded->direct : NULL;
    const enum generator generator = id_generator(choice->id);
    if (call->collective == TUTTI_BARRIER)
        return !loaded && generator == GENERATOR_RAIL_TREE && machine->cluster.domains > 1 ? NULL : NO_FORM;
    if (loaded ? loaded->collective != (int)call->collective : !generator_serves(generator, call->collective))
        return NO_FORM;
    if (loaded && collective_has_root(call->collective) && loaded->root != call->root)
        return "it is for another root";
    if (machine_ranks(machine) == 1)
        return NO_PEERS;
    return loaded || plan_set_includes(machine, generator, call->collective) ? NULL : "it is for several domains";
}

/* ---- The estimate ---- */

/* Three bits of fraction are too few for a partial sum. A minimum or a maximum is exact as it is. */
static bool widens(const struct call *call, const struct outline *outline)
{
    return outline->marks_partials && collective_reduces(call->collective) && call->type >= TUTTI_FLOAT8_E4M3 &&
           call->type <= TUTTI_FLOAT8_E5M2_FNUZ && call->op != TUTTI_MIN && call->op != TUTTI_MAX;
}

/* Teams go to new blocks first. */
static void place_teams(const struct domain *domain, uint64_t teams, struct choice *choice)
{
    choice->teams = (int)divide_up(teams, domain->max_blocks);
    choice->blocks = (int)greatest(divide_up(teams, choice->teams), domain->min_blocks);
    choice->threads = choice->teams * TEAM_THREADS;
}

/* How many instances of the plan run side by side. Each needs room for `held` pieces. */
static uint64_t instances_for(const struct domain *domain, uint64_t bytes, uint64_t held, uint32_t blocks)
{
    const struct network_model *network = &network_models[domain->network];
    if (!domain->network)
        return divide_up(bytes, domain_link(domain)->processor->block_load / 4);
    const uint64_t deep = domain->layout.staging_half / (greatest(held, 1) * network->deep_piece);
    const uint64_t wanted = clamp(least(deep, bytes / network->deep_piece), blocks > 4 ? 3 : 4, MAX_TEAMS);
    const uint64_t row = divide_up(domain->max_blocks, blocks); /* so many give each of the grid's blocks a team */
    return least(divide_up(bytes, network->lane_load), wanted > row && blocks == 1 ? wanted / row * row : wanted);
}

static double price(const struct domain *domain, const struct choice *choice, double chunk, double rounds)
{
    const struct outline *outline = choice->outline;
    const struct traffic each = {outline->sent * chunk, outline->sent * chunk, outline->stored * chunk, 0};
    const struct workload load = {
        .staged = id_is_staged(choice->id),
        .blocks = choice->blocks,
        .ranks = {each, each},
        .peers = domain->size - 1,
        .to_neighbours = !outline->spreads,
        .far_bytes = outline->far_sent * chunk,
        .hops = outline->hops - outline->remote_hops,
        .remote_hops = outline->remote_hops,
        .remote_bytes = outline->remote_sent * chunk,
        .puts = (double)divide_up(outline->remote_sent, outline->width) * choice->instances * choice->pieces,
        .remote_piece = choice->piece * outline->width,
        .steps = outline->steps,
        .signals = outline->signals,
        .rounds = rounds,
        .depth = outline->depth,
        .is_chain = outline->is_chain,
    };
    return cost_microseconds(domain, &load);
}

/* The choice's `row` becomes what a piece takes in a slot. */
static const char *size_pieces(const struct domain *domain, const struct call *call, struct choice *choice)
{
    const struct outline *outline = choice->outline;
    const bool staged = id_is_staged(choice->id);
    const uint64_t bytes = call->bytes, channels = outline_slot_channels(outline), swell = 1 + widens(call, outline);
    if (!staged && swell > 1)
        return "packets cannot hold the wider partial results of 8-bit floats";
    const struct processor_model *processor = domain_link(domain)->processor;
    const uint64_t chunk = greatest(chunk_bytes(bytes, outline->chunks), 1);
    const uint64_t grain = staged ? processor->piece_grain : processor->share_grain;
    const uint64_t teams = least((uint64_t)domain->max_blocks * domain->block_teams, MAX_CHANNELS / channels);
    if (teams < outline->blocks)
        return "it needs more blocks or channels than a launch has";

    /* The pieces that an instance's teams hold. */
    const uint64_t slots = outline->blocks * channels * outline->width * (staged ? CHANNEL_SLOTS : outline->depth);
    const uint64_t held = swell * (outline->blocks * outline->scratch + (staged ? slots : 0));
    const uint64_t wanted = greatest(instances_for(domain, chunk * outline->width, held, outline->blocks),
                                     divide_up(domain->min_blocks, outline->blocks));
    const uint64_t instances =
        clamp(least(wanted, domain->layout.staging_half / (greatest(held, 1) * grain)), 1, teams / outline->blocks);
    const uint64_t share = divide_up(chunk, instances),
                   room = domain->layout.staging_half / (instances * greatest(held, 1));
    const uint64_t unit = staged ? least(grain, room / 16 * 16) : grain;
    if (!unit)
        return "its slots do not fit the heap";
    /* Where a round uses each slot once, as in a tree, it costs the whole path: then fewer rounds beat the cache. */
    const uint64_t window = domain->network
                                ? domain->layout.staging_half
                                : domain_bytes_in_flight(domain) * (outline->depth == 1 && outline->steps > 1 ? 4 : 1);
    const uint64_t deepest = staged ? greatest(least(window / (instances * held), room) / unit * unit, unit) : share;
    const uint64_t pieces = divide_up(share, deepest);
    const uint64_t piece = round_up(divide_up(share, pieces), unit);
    const uint64_t row = staged ? swell * piece : piece / processor->packet_payload * processor->packet_bytes;
    if (!staged && (row > domain->layout.packet_half / (instances * slots) || piece > room))
        return NO_ROOM_FOR_PACKETS;
    if (pieces * outline->depth >> MESSAGE_COUNT_BITS)
        return "it would take too many rounds";

    choice->piece = piece;
    choice->pieces = pieces;
    choice->row = row;
    choice->instances = instances;
    place_teams(domain, instances * outline->blocks, choice);
    choice->microseconds = price(domain, choice, (double)bytes / outline->chunks, (double)share / (double)deepest);
    return NULL;
}

/* Between domains a barrier is a plan with no steps: the executor's own barrier does it all. */
static void size_barrier(const struct domain *domain, int domains, struct choice *choice)
{
    static const struct outline no_steps = {.chunks = 1};
    const struct workload load = {
        .blocks = domain->min_blocks, .hops = domain->size > 1 ? 2 : 0, .remote_hops = 32 - __builtin_clz(domains - 1)};
    choice->outline = &no_steps;
    place_teams(domain, 1, choice);
    choice->microseconds = cost_microseconds(domain, &load);
}

static const char *estimate(const struct machine *machine, const struct call *call, struct choice *choice)
{
    struct domain domain = domain_for(machine, call);
    if (call->collective == TUTTI_BARRIER) {
        size_barrier(&domain, machine->cluster.domains, choice);
        return NULL;
    }
    choice->outline = choice->loaded ? &choice->loaded->direct.outline
                                     : plan_set_outline(machine, id_generator(choice->id), call->collective);
    if (!choice->outline)
        return "it has too many steps, or needs domains of one size";
    /* A demand for fewer blocks must not change the order of a sum. */
    if (!choice->loaded)
        domain.max_blocks = (int)greatest(domain.max_blocks, divide_up(choice->outline->blocks, domain.block_teams));
    return size_pieces(&domain, call, choice);
}

/* ---- Programs. One goes into the heap when it is first needed, and stays there: a graph may hold on to it. ---- */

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
static tutti_status compile(const struct resources *resources, const struct task *task, struct program *program,
                            void **code)
{
    const struct loaded_plan *loaded = task->choice.loaded;
    struct rank_map map = {task->call.collective,
                           task->call.root,
                           NULL,
                           member_of,
                           resources->placement,
                           task->choice.outline->local_channels};
    struct plan own = {0};
    tutti_status status = TUTTI_OK;
    int place = resources->rank;
    if (!loaded) {
        struct recipe recipe = plan_set_recipe(resources->machine, id_generator(task->choice.id), map.collective);
        recipe.root = map.root;
        if (generator_minds_places(recipe.generator)) {
            map.ranks = resources->placement->ring;
            place = place_of(map.ranks, resources->rank);
            recipe.root = place_of(map.ranks, recipe.root);
        }
        status = generate(&recipe, place, place + 1, &own);
    }
    if (status == TUTTI_OK)
        status = plan_compile(loaded ? &loaded->direct : &own, place, program, code);
    if (status == TUTTI_OK)
        *program = program_map_ranks(&map, *program, *code);
    plan_clear(&own);
    return status;
}

static tutti_status install(struct resources *resources, const struct task *task, uint64_t key,
                            program_compiler *compiler)
{
    const struct context *context = &resources->context;
    struct device *device = resources->device;
    struct program program;
    void *code = NULL;
    bool is_new = false;
    tutti_status status = resources->programs ? TUTTI_OK
                                              : store_create(layout_programs(&context->layout, context->size),
                                                             plan_set_room(resources->machine), &resources->programs);
    if (status == TUTTI_OK)
        status = compiler(resources, task, &program, &code);
    if (status == TUTTI_OK)
        status = store_add(resources->programs, key, task->choice.loaded != NULL, &program, code, &is_new);
    if (status == TUTTI_OK && is_new)
        status = device->backend->copy(device, context->heap + program.offset, code, program_bytes(program));
    free(code);
    return status;
}

tutti_status plan_find_program(struct resources *resources, struct task *task, bool multicast,
                               program_compiler *compiler)
{
    static const struct program no_steps = {0};
    const struct call *call = &task->call;
    /* A plan's two ids, for its two protocols, share a program. */
    const uint64_t key =
        (uint64_t)multicast << 63 | (uint64_t)task->choice.id / 2 << 32 | (uint64_t)call->root << 8 | call->collective;
    task->program = !call->bytes ? &no_steps : resources->programs ? store_find(resources->programs, key) : NULL;
    if (task->program)
        return TUTTI_OK;
    const tutti_status status = install(resources, task, key, compiler);
    if (status == TUTTI_OK)
        task->program = store_find(resources->programs, key);
    return status;
}

static tutti_status prepare(struct resources *resources, struct task *tasks, int count)
{
    (void)count;
    return plan_find_program(resources, tasks, false, compile);
}

static void free_programs(struct resources *resources)
{
    store_destroy(resources->programs);
}

/* ---- The executor's arguments ---- */

/* Ranks must agree on the id, and on which plan it is; or, where a tuner plugin has a say, on its instances. */
static struct signature plan_signature(const struct call *call, const struct choice *choice)
{
    const int id = choice->loaded && choice->id != NVLS_ID ? FIRST_LOADED_ID + id_is_staged(choice->id) : choice->id;
    struct signature signature = call_compared(call, id);
    const uint64_t hash = choice->loaded ? choice->loaded->hash : (uint64_t)choice->instances << SIGNATURE_BLOCKS_SHIFT;
    signature.what |= hash & SIGNATURE_PLAN_WHAT;
    signature.count |= hash & SIGNATURE_PLAN_COUNT;
    return signature;
}

static void describe_arithmetic(const struct call *call, uint32_t ranks, struct plan_arguments *plan)
{
    const bool reduces = collective_reduces(call->collective);
    plan->type = call_kernel_type(call);
    plan->op = reduces ? call->op : OP_COPY;
    plan->scale = call->scale;
    plan->scale_is_address = call->scale_is_address;
    if (plan->op == TUTTI_AVG && type_is_float(plan->type)) {
        plan->op = OP_FLOAT_AVG;
        plan->divisor = (float)ranks / (float)(1U << average_exponent(ranks));
    }
}

void plan_build_launch(const struct resources *resources, const struct task *task, const struct choice *choice,
                       struct kernel_launch *launch)
{
    const struct call *call = &task->call;
    const struct outline *outline = choice->outline;
    const struct signature signature = plan_signature(call, choice);
    const bool packets = !id_is_staged(choice->id);
    const uint32_t slots = packets ? outline->depth : CHANNEL_SLOTS, slot_bytes = choice->row * outline->width;
    const uint32_t channels = outline_slot_channels(outline);
    const uint64_t stride = slices_of(call->collective, resources->size) > 1 ? call->bytes : 0;
    launch->plan = (struct plan_arguments){
        .context = resources->context,
        .signature = signature,
        .send = call->send,
        .recv = call->recv,
        .poison = call_poison(call),
        .slice = call->bytes,
        .chunk = chunk_bytes(call->bytes, outline->chunks),
        .program = *task->program,
        .instances = choice->instances,
        .piece = choice->piece,
        .rounds = choice->pieces,
        .messages = choice->pieces * outline->depth,
        .channels = channels,
        .scratch = outline->scratch << widens(call, outline),
        .slots = slots,
        .slot_bytes = slot_bytes,
        .row = choice->row,
        .scratch_offset = packets ? 0 : choice->instances * outline->blocks * channels * slots * slot_bytes,
        .packets = packets,
        .widens = widens(call, outline),
        .aligned = ((uintptr_t)call->send | (uintptr_t)call->recv | stride) % 16 == 0,
        .stamp = hash_mix(hash_mix(0, signature.what), signature.count),
        .remote = resources->remote,
    };
    if (collective_has_root(call->collective) || !call->bytes)
        launch->plan.domain_barrier = resources->domain_barrier;
    describe_arithmetic(call, resources->size, &launch->plan);
    launch->kernel = KERNEL_PLAN + arithmetic_of(launch->plan.type);
    launch->grid = (struct grid){choice->blocks, choice->threads};
    launch->microseconds = choice->microseconds;
}

static int build(struct resources *resources, struct task *tasks, int count, struct kernel_launch *launch)
{
    (void)count;
    plan_build_launch(resources, tasks, &tasks->choice, launch);
    return 1;
}

const struct algorithm plan_algorithm = {
    .supports = supports, .estimate = estimate, .build = build, .prepare = prepare, .close = free_programs};
