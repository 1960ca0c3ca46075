/* NVLS: sums and stores in NVSwitch. Its order of summing is its own, and it has never run on a switch, so it is used
 * only with NCCL_NVLS_ENABLE=1, and only after a checked sum has gone through it at init. Its algorithms
 * are multicast plans, which the plan executor runs. */
#include "plan/generate/nvls.h"
#include "algo/plan.h"
#include "algo/plan_set.h"
#include "plan/compile.h"

/* A team's share of a round: enough to hide its barriers, and as much as the window has for each of the most teams. */
enum { TEAM_BYTES = MULTICAST_WINDOW_BYTES / MAX_TEAMS, LEAST_TEAM_BYTES = 32 << 10 };

/* 0 for what the switch cannot sum. Copies go as any type. */
static tutti_switch_type switch_type(const struct call *call)
{
    const tutti_type type = call->type;
    if (!collective_reduces(call->collective))
        return TUTTI_SWITCH_INT32;
    if (call->op != TUTTI_SUM || type < TUTTI_INT32 || type > TUTTI_BFLOAT16)
        return 0;
    return (tutti_switch_type)(type <= TUTTI_UINT64 ? type & ~1U : type);
}

static const char *supports(const struct machine *machine, const struct call *call, const struct choice *choice)
{
    if (!machine->has_switch || machine->domain.size == 1)
        return "it needs one domain of GPUs with multicast";
    if (!choice->loaded && !nvls_serves(call->collective))
        return NO_FORM;
    if (!switch_type(call))
        return "the switch lacks this type or operator";
    return NULL;
}

/* There are no figures for a switch. So the choice comes with the time and the blocks of the algorithm that would
 * otherwise run, and keeps them. */
static const char *estimate(const struct machine *machine, const struct call *call, struct choice *choice)
{
    (void)machine;
    (void)call;
    choice->id = choice->loaded ? choice->id : NVLS_ID;
    return NULL;
}

/* In one domain, a plan's ranks are already the domain's. */
static tutti_status compile(const struct resources *resources, const struct task *task, struct program *program,
                            void **code)
{
    const int rank = resources->rank;
    if (task->choice.loaded)
        return plan_compile(&task->choice.loaded->multicast, rank, program, code);
    struct plan own;
    tutti_status status = nvls_generate(task->call.collective, resources->size, task->call.root, rank, rank + 1, &own);
    if (status == TUTTI_OK)
        status = plan_compile(&own, rank, program, code);
    plan_clear(&own);
    return status;
}

static tutti_status prepare(struct resources *resources, struct task *tasks, int count)
{
    (void)count;
    return plan_find_program(resources, tasks, true, compile);
}

/* Each team is an instance, with a piece of every chunk of scratch in the window. */
static void size_pieces(const struct domain *domain, uint64_t bytes, struct choice *choice)
{
    const uint64_t chunk = chunk_bytes(bytes, choice->outline->chunks), chunks = choice->outline->scratch;
    const uint64_t wanted = divide_up(chunk * chunks, (uint64_t)LEAST_TEAM_BYTES * domain->block_teams);
    const uint64_t room = TEAM_BYTES / chunks, grain = room >= 512 ? 512 : 16;
    choice->blocks = (int)clamp(wanted, domain->min_blocks, domain->max_blocks);
    choice->threads = domain->block_teams * TEAM_THREADS;
    choice->instances = choice->blocks * domain->block_teams;
    choice->piece = (uint32_t)least(round_up(divide_up(chunk, choice->instances), grain), room / grain * grain);
    choice->pieces = (uint32_t)divide_up(chunk, (uint64_t)choice->instances * choice->piece);
}

static int build(struct resources *resources, struct task *tasks, int count, struct kernel_launch *launch)
{
    (void)count;
    const struct call *call = &tasks->call;
    const struct loaded_plan *loaded = tasks->choice.loaded;
    const struct outline outline = loaded ? loaded->multicast.outline : nvls_outline(call->collective, resources->size);
    struct choice sized = {
        .loaded = loaded, .id = NVLS_ID, .microseconds = tasks->choice.microseconds, .outline = &outline};
    size_pieces(&resources->machine->domain, call->bytes, &sized);
    plan_build_launch(resources, tasks, &sized, launch);
    launch->plan.switch_type = switch_type(call);
    launch->plan.window = resources->nvls_window;
    launch->plan.multicast = resources->multicast;
    launch->kernel = KERNEL_NVLS + arithmetic_of(launch->plan.type) - arithmetic_of(TUTTI_INT32);
    return 1;
}

const struct algorithm nvls_algorithm = {
    .supports = supports, .estimate = estimate, .build = build, .prepare = prepare, .log_name = "NVLS"};
