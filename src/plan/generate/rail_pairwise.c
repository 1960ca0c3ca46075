/* All-to-all, gather and scatter between domains of one size. In turn t of an all-to-all, the domains whose numbers add
 * up to t exchange. A slice first goes to the rank of its own domain that is on its target's rail, so a rank has one
 * peer in each other domain. */
#include "plan/generate/builder.h"

enum { MOST_BLOCKS = 64, CHANNELS_TO_SPARE = 8 };

/* Blocks share the turns out. */
static int block_count(const struct builder *b)
{
    const int most = (int)least(b->most_blocks, MOST_BLOCKS);
    return b->groups <= most ? b->groups : 1 << log2_down(most);
}

static int turn_count(const struct builder *b)
{
    return (int)divide_up(b->groups, block_count(b));
}

/* The channels of a turn. With enough of them, all its slices are on their way at once. */
static int lane_count(const struct builder *b)
{
    return (int)least(greatest(CHANNELS_TO_SPARE / turn_count(b), 1), divide_up(b->rails, CHANNEL_SLOTS));
}

/* Every slice for the other domain has left the input before the first arrives, so this works in place. */
static void exchange(const struct builder *b, int turn)
{
    const int other = wrap(turn - b->group, b->groups), lanes = lane_count(b), first = turn / b->blocks * lanes;
    const int ahead = other == b->group ? 0 : CHANNEL_SLOTS * lanes - 1;
    for (int i = 1; i < b->rails; i++) {
        begin(b, 0, 1);
        take(b, PLACE_INPUT, rank_at(b, other, (b->member + i) % b->rails));
        to_member(b, (b->member + i) % b->rails);
    }
    for (int i = 0; i < b->rails + ahead; i++) {
        if (i < b->rails) {
            begin(b, 0, 1);
            i ? from_member(b, wrap(b->member - i, b->rails)) : take(b, PLACE_INPUT, rank_at(b, other, b->member));
        }
        if (i < b->rails && other != b->group)
            to_rail(b, other, first + i % lanes);
        if (i >= ahead && other != b->group) {
            begin(b, 0, 1);
            from_rail(b, other, first + (i - ahead) % lanes);
        }
        if (i >= ahead)
            store(b, PLACE_OUTPUT, rank_at(b, other, wrap(b->member - (i - ahead), b->rails)));
    }
}

/* ---- With a root, a slice changes rail in the root's domain, so that all of that one's adapters work. A domain's
 * channel does not depend on the root. ---- */

/* The end of a step that lies towards the slice's own rank, which is on this rank's rail. */
static void towards_slice(const struct builder *b, int group)
{
    const bool gathers = b->collective == TUTTI_GATHER;
    if (group != b->group)
        (gathers ? from_rail : to_rail)(b, group, group);
    else
        gathers ? take(b, PLACE_INPUT, 0) : store(b, PLACE_OUTPUT, 0);
}

static void gather_slice(const struct builder *b, int group, int member)
{
    const int home = cluster_domain_of(b->cluster, b->root);
    member == b->member ? towards_slice(b, group) : from_member(b, member);
    if (b->rank == b->root)
        store(b, PLACE_OUTPUT, rank_at(b, group, member));
    else
        home == b->group ? to_member(b, b->root % b->rails) : to_rail(b, home, group);
}

static void scatter_slice(const struct builder *b, int group, int member)
{
    const int home = cluster_domain_of(b->cluster, b->root);
    if (b->rank == b->root)
        take(b, PLACE_INPUT, rank_at(b, group, member));
    else
        home == b->group ? from_member(b, b->root % b->rails) : from_rail(b, home, group);
    member == b->member ? towards_slice(b, group) : to_member(b, member);
}

static void with_root(const struct builder *b)
{
    const bool at_home = cluster_domain_of(b->cluster, b->root) == b->group;
    for (int i = 0; i < (at_home ? b->groups : 1); i++) {
        for (int k = 0; k < (b->rank == b->root ? b->rails : 1); k++) {
            begin(b, 0, 1);
            (b->collective == TUTTI_GATHER ? gather_slice : scatter_slice)(b, (b->group + i) % b->groups,
                                                                           (b->member + k) % b->rails);
        }
    }
}

static void rail_pairwise(const struct builder *b)
{
    if (collective_has_root(b->collective))
        with_root(b);
    else
        for (int turn = b->block; turn < b->groups; turn += b->blocks)
            exchange(b, turn);
    join_steps(b);
}

static struct outline rail_pairwise_outline(const struct builder *b)
{
    if (collective_has_root(b->collective))
        return (struct outline){.chunks = 1,
                                .channels = b->rails - 1 + b->groups,
                                .local_channels = b->rails - 1,
                                .depth = b->groups,
                                .hops = 2,
                                .remote_hops = 1,
                                .spreads = true,
                                .is_chain = true};
    const uint32_t turns = turn_count(b), lanes = lane_count(b), messages = divide_up(b->rails, lanes);
    const uint32_t remote_hops = turns * divide_up(messages, CHANNEL_SLOTS);
    return (struct outline){.blocks = block_count(b),
                            .chunks = 1,
                            .channels = b->rails - 1 + turns * lanes,
                            .local_channels = b->rails - 1,
                            .depth = greatest(turns, messages),
                            .hops = turns + remote_hops,
                            .remote_hops = remote_hops,
                            .spreads = true};
}

static uint64_t rail_pairwise_room(const struct builder *b)
{
    const uint64_t groups = b->groups;
    if (b->rails != b->widest)
        return 0;
    if (collective_has_root(b->collective))
        return room_for(b, 3 * groups * b->rails) + b->rails * room_for(b, 3 * groups) + groups * room_for(b, 3);
    return block_count(b) * room_for(b, 9 * (uint64_t)b->rails * turn_count(b));
}

const struct generator_functions rail_pairwise_functions = {rail_pairwise, rail_pairwise_outline, rail_pairwise_room};
