/* Which calls go through the switch, and the arguments of their kernel. */
#include "algo/nvls.h"

#include "algo/request.h"
#include "init/log_lines.h"

/* A team's share of a round: enough to hide a meeting, and little enough for all teams' rows to stay in the cache. */
enum { TEAM_BYTES = 128 << 10, LEAST_TEAM_BYTES = 32 << 10 };

/* 0 for what the switch cannot sum. Copies go as any type. */
static tutti_switch_type switch_type(const struct request *request)
{
    const tutti_type type = request->type;
    if (!collective_reduces(request->collective))
        return TUTTI_SWITCH_INT32;
    if (request->op != TUTTI_SUM || type < TUTTI_INT32 || type > TUTTI_BFLOAT16)
        return 0;
    return (tutti_switch_type)(type <= TUTTI_UINT64 ? type & ~1U : type);
}

/* NULL unless the call is for a loaded plan that uses the switch. */
static const struct loaded_plan *plan_of(const struct request *request)
{
    const int way = request->schedule.way;
    const struct loaded_plan *loaded = way >= FIRST_LOADED_WAY ? chooser_loaded(&request->comm->chooser, way) : NULL;
    return loaded && loaded->switched ? loaded : NULL;
}

bool nvls_takes(const struct request *request)
{
    const struct chooser *chooser = &request->comm->chooser;
    if (!chooser->has_switch || request->comm->size == 1 || !switch_type(request))
        return false;
    return plan_of(request) ||
           (!request->plan && !chooser_objection_to_switch(chooser, request->collective, &request->schedule));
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

void nvls_build(const struct request *request, struct kernel_launch *launch)
{
    const tutti_comm *comm = request->comm;
    const struct loaded_plan *plan = plan_of(request);
    struct switched_arguments *arguments = &launch->switched;
    *arguments = (struct switched_arguments){
        .context = comm->context,
        .signature = request_compared(request, NVLS_WAY),
        .send = request->send,
        .recv = request->recv,
        .poison = request_poison(request),
        .slice = request->bytes,
        .type = switch_type(request),
        .rows = window_local(&comm->nvls->rows),
        .multicast = comm->nvls->multicast,
    };
    if (plan) {
        arguments->program = plan->switched[comm->rank];
        arguments->signature.what |= plan->hash & SIGNATURE_PLAN_WHAT;
        arguments->signature.count |= plan->hash & SIGNATURE_PLAN_COUNT;
    } else {
        switched_generate(request->collective, comm->rank, comm->size, request->root, &arguments->program);
    }
    arguments->program.inputs = request->send ? arguments->program.inputs : 0;
    arguments->program.outputs = arguments->poison.bytes ? arguments->program.outputs : 0;
    arguments->chunk = chunk_bytes(request->bytes, arguments->program.parts);
    launch->kernel = KERNEL_SWITCHED;
    launch->grid = cut_into_pieces(&comm->chooser.domain, arguments);
    launch->microseconds = request->schedule.microseconds;
    log_nvls_choice(request, launch->grid.blocks, plan ? plan->direct.name : NULL);
}
