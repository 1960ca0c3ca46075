/* Rank r sums chunk r in the switch, or stores it through the switch, or both. The first barrier says that every window
 * is ready for that, and the second that every rank has done it. */
#include "plan/generate/nvls.h"

/* Leaves the step without targets. */
static void sum_in_switch(struct plan *plan, uint32_t chunk)
{
    plan_add_step(plan, (struct plan_step){.count = 1});
    plan_from(plan, PLACE_SCRATCH, EVERY_RANK, chunk);
}

/* This rank's own copy comes straight from its input, so that in place no failure can damage that. */
static void multicast_input(struct plan *plan, int rank, uint32_t chunk)
{
    plan_add_step(plan, (struct plan_step){.count = 1});
    plan_from(plan, PLACE_INPUT, rank, 0);
    plan_to(plan, PLACE_SCRATCH, EVERY_RANK, chunk);
    plan_to(plan, PLACE_OUTPUT, rank, chunk);
}

static void all_reduce(struct plan *plan, int rank)
{
    for (int chunk = 0; chunk < plan->ranks; chunk++)
        plan_add_copy(plan, 1, PLACE_INPUT, chunk, PLACE_SCRATCH, chunk);
    plan_add_barrier(plan);
    sum_in_switch(plan, rank);
    plan_to(plan, PLACE_SCRATCH, EVERY_RANK, rank);
    plan_add_barrier(plan);
    for (int chunk = 0; chunk < plan->ranks; chunk++)
        plan_add_copy(plan, 1, PLACE_SCRATCH, chunk, PLACE_OUTPUT, chunk);
}

static void reduce_scatter(struct plan *plan, int rank)
{
    plan_add_copy(plan, plan->ranks, PLACE_INPUT, 0, PLACE_SCRATCH, 0);
    plan_add_barrier(plan);
    sum_in_switch(plan, rank);
    plan_to(plan, PLACE_OUTPUT, rank, 0);
    plan_add_barrier(plan);
}

static void all_gather(struct plan *plan, int rank)
{
    plan_add_barrier(plan);
    multicast_input(plan, rank, rank);
    plan_add_barrier(plan);
    plan_add_copy(plan, rank, PLACE_SCRATCH, 0, PLACE_OUTPUT, 0);
    plan_add_copy(plan, plan->ranks - rank - 1, PLACE_SCRATCH, rank + 1, PLACE_OUTPUT, rank + 1);
}

static void broadcast(struct plan *plan, int rank)
{
    plan_add_barrier(plan);
    if (rank == plan->root)
        multicast_input(plan, rank, 0);
    plan_add_barrier(plan);
    if (rank != plan->root)
        plan_add_copy(plan, 1, PLACE_SCRATCH, 0, PLACE_OUTPUT, 0);
}

static void (*const generators[COLLECTIVE_COUNT])(struct plan *plan, int rank) = {
    [TUTTI_ALL_REDUCE] = all_reduce,
    [TUTTI_REDUCE_SCATTER] = reduce_scatter,
    [TUTTI_ALL_GATHER] = all_gather,
    [TUTTI_BROADCAST] = broadcast,
};

bool nvls_serves(tutti_collective collective)
{
    return generators[collective];
}

struct outline nvls_outline(tutti_collective collective, int ranks)
{
    return (struct outline){.blocks = 1,
                            .chunks = collective == TUTTI_ALL_REDUCE ? ranks : 1,
                            .scratch = collective == TUTTI_BROADCAST ? 1 : ranks,
                            .channels = 1,
                            .depth = 2};
}

tutti_status nvls_generate(tutti_collective collective, int ranks, int root, int first, int end, struct plan *plan)
{
    plan_start_direct(plan, "nvls", collective, ranks, root, nvls_outline(collective, ranks));
    plan->multicast = true;
    for (int rank = first; rank < end; rank++) {
        plan_add_block(plan, rank, 0);
        generators[collective](plan, rank);
    }
    return plan_finish(plan);
}

/* An all-reduce has 6 steps and operands for each rank, and 8 more. Each of the other four programs, with a broadcast's
 * two, has at most 15. */
uint64_t nvls_room(int ranks)
{
    return round_up((6 * ranks + 8) * sizeof(struct term), PROGRAM_ALIGNMENT) +
           4 * round_up(15 * sizeof(struct term), PROGRAM_ALIGNMENT);
}
