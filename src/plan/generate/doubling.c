/* All-reduce by recursive doubling over the groups. */
#include "plan/generate/builder.h"

/* How many ranks' inputs a group holds before that stage. */
static int ranks_before(const struct builder *b, int group, int stage)
{
    const int first = group >> stage << stage, extra = (int)least(first + (1 << log2_down(b->groups)), b->groups);
    return ranks_in(b, first, 1 << stage) + ranks_in(b, extra, (int)least(1 << stage, b->groups - extra));
}

/* In stage s, the groups whose numbers differ in bit s exchange all that they have, and both add the lower's to the
 * higher's: so both get the same bits. The groups past the last power of two hand theirs in first, and get the result
 * back. No all-reduce has fewer hops, and with two groups none sends less. */
static void doubling_steps(const struct builder *b)
{
    const int stages = (int)log2_down(b->groups), core = 1 << stages, chunk = b->member;
    if (reduce_in_group(b, 0, 0)) {
        if (b->group >= core) {
            to_rail(b, b->group - core, stages);
            begin(b, chunk, 1);
            from_rail(b, b->group - core, stages);
        } else if (b->group + core < b->groups) {
            from_rail(b, b->group + core, stages);
            plan_holding(b->plan, members(b, b->group + core));
        }
        for (int stage = 0; stage < stages && b->group < core; stage++) {
            const int other = b->group ^ 1 << stage;
            to_rail(b, other, stage);
            store(b, PLACE_SCRATCH, 0);
            begin(b, chunk, 1);
            for (int higher = 0; higher < 2; higher++) {
                const int group = (other > b->group) == higher ? other : b->group;
                group == other ? from_rail(b, other, stage) : take(b, PLACE_SCRATCH, 0);
                plan_holding(b->plan, ranks_before(b, group, stage));
            }
        }
        complete(b);
        if (b->group + core < b->groups)
            to_rail(b, b->group + core, stages);
        share_in_group(b, chunk);
    }
    collect_in_group(b, 0, 0);
}

static uint64_t doubling_room(const struct builder *b)
{
    return room_for(b, 2 * entries_in_group(b) + 5 * ((uint64_t)log2_down(b->groups) + 1));
}

static struct outline doubling_outline(const struct builder *b)
{
    const int stages = (int)log2_down(b->groups), extra = b->groups > 1 << stages, meshes = b->widest > 1;
    return (struct outline){
        .chunks = b->rails,
        .scratch = 1,
        .channels = b->widest - 1 + stages + extra,
        .depth = 1 + meshes,
        .hops = stages + 2 * (extra + meshes),
        .remote_hops = stages + 2 * extra,
    };
}

const struct generator_functions doubling_functions = {doubling_steps, doubling_outline, doubling_room};
