/* NVLS: sums and stores in NVSwitch. Its order of summing is its own, and it has never run on a switch, so it is used
 * only with NCCL_NVLS_ENABLE=1, and only after a checked sum has gone through it at init. */
#include "algo/algorithm.h"
#include "algo/plan_set.h"

/* A team's share of a round: enough to hide a barrier, and little enough for all teams' rows to stay in the cache. */
enum { TEAM_BYTES = 128 << 10, LEAST_TEAM_BYTES = 32 << 10 };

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
    if (!choice->loaded && !switched_serves(call->collective))
        return NO_FORM;
    if (!switch_type(call))
        return "the switch lacks this type or operator";
    return refuse_own_order(machine, call);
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

static struct grid cut_into_pieces(const struct domain *domain, struct switched_arguments *arguments)
{
    const uint64_t chunks = arguments->program.chunks;
    const uint64_t wanted = divide_up(arguments->chunk * chunks, (uint64_t)LEAST_TEAM_BYTES * domain->block_teams);
    const int blocks = (int)least(greatest(wanted, domain->min_blocks), domain->max_blocks);
    const uint64_t teams = (uint64_t)blocks * domain->block_teams;
    const uint64_t room = least(SWITCHED_BYTES / (teams * arguments->program.levels), TEAM_BYTES) / chunks;
    const uint64_t grain = room >= 512 ? 512 : 16;
    arguments->piece = (uint32_t)least(round_up(divide_up(arguments->chunk, teams), grain), room / grain * grain);
    arguments->pieces = (uint32_t)divide_up(arguments->chunk, teams * arguments->piece);
    return (struct grid){blocks, domain->block_teams * TEAM_THREADS};
}

static int build(struct resources *resources, struct task *tasks, int count, struct kernel_launch *launch)
{
    (void)count;
    const struct call *call = &tasks->call;
    const struct loaded_plan *plan = tasks->choice.loaded;
    struct switched_arguments *arguments = &launch->switched;
    *arguments = (struct switched_arguments){
        .context = resources->context,
        .signature = call_compared(call, NVLS_ID),
        .send = call->send,
        .recv = call->recv,
        .poison = call_poison(call),
        .slice = call->bytes,
        .type = switch_type(call),
        .rows = resources->nvls_rows,
        .multicast = resources->multicast,
    };
    if (plan) {
        arguments->program = plan->switched[resources->rank];
        arguments->signature.what |= plan->hash & SIGNATURE_PLAN_WHAT;
        arguments->signature.count |= plan->hash & SIGNATURE_PLAN_COUNT;
    } else {
        switched_generate(call->collective, resources->rank, resources->size, call->root, &arguments->program);
    }
    arguments->program.inputs = call->send ? arguments->program.inputs : 0;
    arguments->program.outputs = arguments->poison.bytes ? arguments->program.outputs : 0;
    arguments->chunk = chunk_bytes(call->bytes, arguments->program.parts);
    launch->kernel = KERNEL_SWITCHED;
    launch->grid = cut_into_pieces(&resources->machine->domain, arguments);
    launch->microseconds = tasks->choice.microseconds;
    return 1;
}

const struct algorithm nvls_algorithm = {.supports = supports, .estimate = estimate, .build = build};
