/* Rings over the groups, and for a broadcast or a reduce, a chain. */
#include "plan/generate/builder.h"

/* Group g's chunk starts in group g + 1, and gains a group's input at each hop. Leaves the last step without targets;
 * false if this rank has no such step. */
static bool reduce_around(const struct builder *b, int pass)
{
    bool reduces = false;
    for (int hop = 0; hop < b->groups; hop++) {
        if (!(reduces = reduce_in_group(b, b->group - 1 - hop, pass)))
            continue;
        if (hop > 0) {
            from_rail(b, b->group - 1, 0);
            plan_holding(b->plan, ranks_in(b, b->group - hop, hop));
        }
        hop + 1 < b->groups ? to_rail(b, b->group + 1, 0) : complete(b);
    }
    return reduces;
}

/* Passes every group's chunk around. If this rank has its own group's, that is the result of the latest step. */
static void gather_around(const struct builder *b, int pass)
{
    for (int hop = 0; hop < b->groups; hop++) {
        int chunk = chunk_of(b, b->group - hop, b->member, pass);
        if (chunk != NO_CHUNK && hop > 0) {
            begin(b, chunk, 1);
            from_rail(b, b->group - 1, 0);
        }
        if (chunk != NO_CHUNK && hop + 1 < b->groups)
            to_rail(b, b->group + 1, 0);
        if (chunk != NO_CHUNK)
            share_in_group(b, chunk);
        collect_in_group(b, b->group - hop, pass);
    }
}

static void ring_reduce_scatter(const struct builder *b, int pass)
{
    if (reduce_around(b, pass))
        pass ? to_member(b, pass * b->rails + b->member) : store(b, PLACE_OUTPUT, b->block);
    if (pass && b->member / b->rails == pass) {
        begin(b, b->block, 1);
        from_member(b, b->member % b->rails);
        store(b, PLACE_OUTPUT, b->block);
    }
}

static void ring_all_gather(const struct builder *b, int pass)
{
    if (b->member / b->rails == pass) {
        begin(b, b->block, 1);
        take(b, PLACE_INPUT, b->block);
        if (pass)
            to_member(b, b->member % b->rails);
    } else if (chunk_of(b, b->group, b->member, pass) != NO_CHUNK) {
        begin(b, b->block, 1);
        from_member(b, pass * b->rails + b->member);
    }
    gather_around(b, pass);
}

/* A chain that starts at the root, or ends there. */
static void ring_chain(const struct builder *b)
{
    const bool reduces = b->collective == TUTTI_REDUCE;
    const int place = wrap(b->group - rotated(b->cluster, b->root, -b->block) - reduces, b->groups);
    const bool last = place == b->groups - 1;
    begin(b, b->block, 1);
    if (place > 0) {
        from_rail(b, b->group - 1, 0);
        plan_holding(b->plan, reduces ? place : 1);
    }
    if (place == 0 || reduces)
        take(b, PLACE_INPUT, b->block);
    last ? complete(b) : to_rail(b, b->group + 1, 0);
    if (last || !reduces)
        store(b, PLACE_OUTPUT, b->block);
}

/* ---- A broadcast in which each rail is a chain of the groups. In the root's group, each rail shares the chunk that
 * the root gives it. The root's link is full as it is, so others take turns to share the chunk of its rail. ---- */

static int turn_count(const struct builder *b)
{
    return b->flat ? 1 : (int)least(greatest(b->rails - 1, 1), 4);
}

static void pass_along_chain(const struct builder *b, int first)
{
    if (wrap(b->group + 1, b->groups) != first)
        to_rail(b, b->group + 1, 0);
}

static void start_chains(const struct builder *b, int turn)
{
    const int size = members(b, b->group), root = b->root - rank_at(b, b->group, 0);
    for (int collects = 0; collects < 1 + (b->member != root); collects++) {
        for (int rail = 0; rail < b->rails; rail++) {
            const int chunk = chunk_of(b, turn, rail, 0), sharer = rail == root ? (root + 1 + turn) % size : rail;
            if (b->member != root && (b->member == sharer) == collects)
                continue;
            begin(b, chunk, 1);
            b->member == root ? take(b, PLACE_INPUT, chunk) : from_member(b, collects ? sharer : root);
            for (int member = 0; member < size && !collects; member++)
                if (member != root && (b->member == root) == (member == sharer))
                    to_member(b, member);
            if (rail == b->member)
                pass_along_chain(b, b->group);
            store(b, PLACE_OUTPUT, chunk);
        }
    }
}

static void rail_chains(const struct builder *b)
{
    const int first = cluster_domain_of(b->cluster, b->root);
    for (int turn = 0; turn < turn_count(b); turn++) {
        if (b->group == first) {
            start_chains(b, turn);
            continue;
        }
        if (b->member < b->rails) {
            begin(b, chunk_of(b, turn, b->member, 0), 1);
            from_rail(b, b->group - 1, 0);
            pass_along_chain(b, first);
            share_in_group(b, chunk_of(b, turn, b->member, 0));
        }
        collect_in_group(b, turn, 0);
    }
}

static void ring(const struct builder *b)
{
    if (collective_has_root(b->collective)) {
        (b->flat ? ring_chain : rail_chains)(b);
    } else if (b->collective == TUTTI_ALL_REDUCE) {
        reduce_around(b, 0);
        gather_around(b, 0);
    } else {
        for (int pass = 0; pass < pass_count(b); pass++)
            (b->collective == TUTTI_ALL_GATHER ? ring_all_gather : ring_reduce_scatter)(b, pass);
    }
    join_steps(b);
}

static struct outline ring_outline(const struct builder *b)
{
    const bool twice = b->collective == TUTTI_ALL_REDUCE, rooted = collective_has_root(b->collective);
    const bool meshes = b->widest > 1;
    const int passes = twice ? 2 : rooted ? 1 : pass_count(b), domains = b->cluster.domains;
    return (struct outline){
        .chunks = twice || rooted ? b->blocks * b->rails * (twice ? b->groups : turn_count(b)) : b->blocks,
        .channels = b->widest,
        .local_channels = b->widest - 1,
        .depth = rooted ? turn_count(b) + meshes : passes * (b->groups - !meshes) + meshes,
        .hops = passes * (b->groups - 1 + meshes),
        .remote_hops = passes * (domains - 1),
        .spreads = !b->flat,
        .is_chain = rooted,
    };
}

/* A chain's block depends on the root only through its place: whether that is near an end, and in a reduce where it
 * lies among the powers of two. From root to root the place crosses each such border at most three times, as a block
 * rotates the domains. */
static uint64_t ring_room(const struct builder *b)
{
    const uint64_t borders = 4 + (b->collective == TUTTI_REDUCE ? 2 * log2_up(b->groups) : 0);
    if (collective_has_root(b->collective) && !b->flat)
        return (b->widest + 4) * room_for(b, 2 * turn_count(b) * entries_in_group(b));
    if (collective_has_root(b->collective))
        return least(3 * borders * b->blocks + 1, b->groups) * room_for(b, 4);
    const int chunks = b->collective == TUTTI_ALL_REDUCE ? 2 * b->groups : b->slices;
    return room_for(b, chunks * entries_in_group(b) + 6 * (uint64_t)pass_count(b));
}

const struct generator_functions ring_functions = {ring, ring_outline, ring_room};
