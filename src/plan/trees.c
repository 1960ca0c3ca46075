/* The generators whose depth is logarithmic in the number of groups. */
#include "plan/view.h"

/* ---- Double binary trees ---- */

/* Nodes are numbered from 1 in order, so a node's height is its count of trailing zeros, and the odd ones are leaves.
 * The second tree shifts the numbers by one: no group is an inner node of both, and each sends what it would in a ring.
 * A number of 0 stands for no node. */
struct node {
    int tree, number, parent, children[2];
};

static int top_of(const struct view *v)
{
    return 1 << log2_down(v->groups);
}

/* A broadcast's tree is turned so that the root's group is on top. */
static int shift_of(const struct view *v, int tree)
{
    return v->recipe->collective == TUTTI_BROADCAST ? top_of(v) - 1 - domain_of(v->recipe->cluster, v->recipe->root)
                                                    : tree;
}

static struct node node_of(const struct view *v, int tree)
{
    const int number = wrap(v->group + shift_of(v, tree), v->groups) + 1, bit = number & -number;
    struct node node = {tree, number, 0, {bit > 1 ? number - bit / 2 : 0, 0}};
    for (int reach = bit / 2; reach && !node.children[1]; reach /= 2)
        node.children[1] = number + reach <= v->groups ? number + reach : 0;
    for (int up = 2 * bit; up <= v->groups && !node.parent; up *= 2)
        node.parent = ((number & -up) | up) <= v->groups ? (number & -up) | up : 0;
    return node;
}

/* Each tree has a channel for each direction and side. */
enum { TREE_CHANNELS = 4 };

static void along_edge(const struct view *v, struct node node, int other, bool sends)
{
    const bool to_parent = other == node.parent;
    const int side = to_parent ? node.number > other : other > node.number;
    if (other)
        (sends ? to_rail : from_rail)(v, other - 1 - shift_of(v, node.tree),
                                      TREE_CHANNELS * node.tree + 2 * (sends != to_parent) + side);
}

static void pass_down(const struct view *v, struct node node)
{
    along_edge(v, node, node.children[0], true);
    along_edge(v, node, node.children[1], true);
    share_in_group(v, chunk_of(v, node.tree, v->member, 0));
}

/* A rank works on the tree in which it is lower first on the way up, and last on the way down. */
static void tree_all_reduce(const struct view *v)
{
    const int trees = (int)v->plan->chunks / v->rails;
    const int lower = trees == 2 && __builtin_ctz(node_of(v, 1).number) < __builtin_ctz(node_of(v, 0).number);
    for (int i = 0; i < trees; i++) {
        struct node node = node_of(v, i ^ lower);
        if (!reduce_in_group(v, node.tree, 0))
            continue;
        along_edge(v, node, node.children[0], false);
        along_edge(v, node, node.children[1], false);
        along_edge(v, node, node.parent, true);
        if (!node.parent) {
            complete(v);
            pass_down(v, node);
        }
    }
    for (int i = trees - 1; i >= 0; i--) {
        struct node node = node_of(v, i ^ lower);
        if (v->member < v->rails && node.parent) {
            begin(v, chunk_of(v, node.tree, v->member, 0), 1);
            along_edge(v, node, node.parent, false);
            pass_down(v, node);
        }
        collect_in_group(v, node.tree, 0);
    }
}

/* Chunks go up the first tree, in the order that an all-reduce has there, and from its top straight to the rank that
 * wants them, each on a channel of its own. So the top never waits for room. */
static void reduce_for(const struct view *v, int owner, int group, int lap, int channel)
{
    const struct node node = node_of(v, 0);
    if (!reduce_in_group(v, group, lap))
        return;
    along_edge(v, node, node.children[0], false);
    along_edge(v, node, node.children[1], false);
    along_edge(v, node, node.parent, true);
    if (node.parent)
        return;
    complete(v);
    if (owner == v->rank)
        store(v, PLACE_OUTPUT, v->recipe->collective == TUTTI_REDUCE ? v->member : 0);
    else
        send(v, owner, v->widest - 1 + TREE_CHANNELS + channel);
}

static void collect_from_top(const struct view *v, int rail, int chunk, int channel)
{
    const int top = rank_at(v, top_of(v) - 1, rail);
    if (top == v->rank)
        return;
    begin(v, chunk, 1);
    receive(v, top, v->widest - 1 + TREE_CHANNELS + channel);
    store(v, PLACE_OUTPUT, chunk);
}

static void tree_reduce(const struct view *v)
{
    reduce_for(v, v->recipe->root, 0, 0, v->member);
    for (int rail = 0; rail < v->rails && v->rank == v->recipe->root; rail++)
        collect_from_top(v, rail, rail, rail);
}

static void tree_reduce_scatter(const struct view *v)
{
    const int laps = laps_of(v);
    for (int group = 0; group < v->groups; group++)
        for (int lap = 0; lap < laps; lap++)
            reduce_for(v, rank_at(v, group, lap * v->rails + v->member), group, lap, group * laps + lap);
    collect_from_top(v, v->member % v->rails, 0, v->group * laps + v->member / v->rails);
}

/* The root gives its own group every chunk, and each rail takes one of them down. */
static void tree_broadcast(const struct view *v)
{
    const struct node node = node_of(v, 0);
    const int root = v->recipe->root - rank_at(v, v->group, 0);
    for (int rail = 0; rail < v->rails && !node.parent; rail++) {
        begin(v, rail, 1);
        v->member == root ? take(v, PLACE_INPUT, rail) : from_member(v, root);
        for (int side = 0; side < 2 && rail == v->member; side++)
            along_edge(v, node, node.children[side], true);
        v->member == root ? share_in_group(v, rail) : store(v, PLACE_OUTPUT, rail);
    }
    if (!node.parent)
        return;
    if (v->member < v->rails) {
        begin(v, v->member, 1);
        along_edge(v, node, node.parent, false);
        pass_down(v, node);
    }
    collect_in_group(v, 0, 0);
}

void tree_steps(const struct view *v)
{
    static void (*const forms[COLLECTIVE_COUNT])(const struct view *v) = {
        [TUTTI_ALL_REDUCE] = tree_all_reduce,
        [TUTTI_REDUCE] = tree_reduce,
        [TUTTI_REDUCE_SCATTER] = tree_reduce_scatter,
        [TUTTI_BROADCAST] = tree_broadcast,
    };
    forms[v->recipe->collective](v);
}

struct outline tree_outline(const struct view *v)
{
    const tutti_collective collective = v->recipe->collective;
    const int trees = collective == TUTTI_ALL_REDUCE && v->groups > 1 && !v->recipe->one_order ? 2 : 1;
    const int meshes = v->widest > 1, height = (int)log2_down(v->groups), domains = v->recipe->cluster.domains;
    struct outline outline = {.chunks = trees * v->rails, .channels = v->widest - 1 + TREE_CHANNELS * trees};
    if (collective == TUTTI_ALL_REDUCE) {
        outline.depth = meshes ? 2 * trees : 1;
        outline.hops = 2 * (height + meshes);
        /* A flat tree also leaves a domain once among that domain's own ranks. */
        outline.far_hops = 2 * (log2_down(domains) + (domains > 1 && v->groups > domains));
        outline.hops = greatest(outline.hops, outline.far_hops);
    } else if (collective == TUTTI_BROADCAST) {
        outline.depth = v->rails;
        outline.hops = height + 2 * meshes;
        outline.far_hops = height;
    } else {
        const bool sliced = collective == TUTTI_REDUCE_SCATTER;
        outline.depth = sliced ? v->groups * laps_of(v) : 1;
        outline.chunks = sliced ? 1 : v->rails;
        outline.channels += sliced ? outline.depth : outline.chunks;
        outline.hops = height + meshes + outline.depth;
        outline.far_hops = domains > 1 ? height + outline.depth : 0;
    }
    return outline;
}

/* ---- Recursive doubling ---- */

/* In stage s, the groups whose numbers differ in bit s trade all that they have, and both add the lower's to the
 * higher's: so both get the same bits. The groups past the last power of two hand theirs in first, and get the result
 * back. No all-reduce has fewer hops, and with two groups none sends less. */
void doubling_steps(const struct view *v)
{
    const int stages = (int)log2_down(v->groups), core = 1 << stages, chunk = v->member;
    if (reduce_in_group(v, 0, 0)) {
        if (v->group >= core) {
            to_rail(v, v->group - core, stages);
            begin(v, chunk, 1);
            from_rail(v, v->group - core, stages);
        } else if (v->group + core < v->groups) {
            from_rail(v, v->group + core, stages);
        }
        for (int stage = 0; stage < stages && v->group < core; stage++) {
            const int other = v->group ^ 1 << stage;
            to_rail(v, other, stage);
            store(v, PLACE_SCRATCH, 0);
            begin(v, chunk, 1);
            for (int higher = 0; higher < 2; higher++)
                (other > v->group) == higher ? from_rail(v, other, stage) : take(v, PLACE_SCRATCH, 0);
        }
        complete(v);
        if (v->group + core < v->groups)
            to_rail(v, v->group + core, stages);
        share_in_group(v, chunk);
    }
    collect_in_group(v, 0, 0);
}

struct outline doubling_outline(const struct view *v)
{
    const int stages = (int)log2_down(v->groups), extra = v->groups > 1 << stages, meshes = v->widest > 1;
    return (struct outline){
        .chunks = v->rails,
        .scratch = 1,
        .channels = v->widest - 1 + stages + extra,
        .depth = 1 + meshes,
        .hops = stages + 2 * (extra + meshes),
        .far_hops = stages + 2 * extra,
    };
}
