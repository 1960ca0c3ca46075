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

/* Adds the children's partial results to the step, and sends its result to the parent, if there is one. */
static void pass_up(const struct view *v, struct node node)
{
    for (int side = 0; side < 2; side++) {
        const int child = node.children[side], reach = child & -child;
        if (!child)
            continue;
        along_edge(v, node, child, false);
        plan_holding(v->plan, ranks_in(v, child - reach - shift_of(v, node.tree),
                                       (int)least(2 * reach - 1, v->groups - child + reach)));
    }
    node.parent ? along_edge(v, node, node.parent, true) : complete(v);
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
        pass_up(v, node);
        if (!node.parent)
            pass_down(v, node);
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

/* A reduce and a reduce-scatter send their chunks up the first tree, in the order that an all-reduce has there. True at
 * its top, where the step is left without targets. */
static bool reduce_to_top(const struct view *v, int group, int lap)
{
    const struct node node = node_of(v, 0);
    if (!reduce_in_group(v, group, lap))
        return false;
    pass_up(v, node);
    return !node.parent;
}

/* A result's last hop. Each has a channel of its own, so the sender never waits for room. */
struct delivery {
    int from, to, channel, chunk;
};

static void deliver(const struct view *v, struct delivery delivery)
{
    if (delivery.to == v->rank)
        store(v, PLACE_OUTPUT, delivery.chunk);
    else
        send(v, delivery.to, v->widest - 1 + TREE_CHANNELS + delivery.channel);
}

static void take_delivery(const struct view *v, struct delivery delivery)
{
    if (delivery.from == v->rank)
        return;
    begin(v, delivery.chunk, 1);
    receive(v, delivery.from, v->widest - 1 + TREE_CHANNELS + delivery.channel);
    store(v, PLACE_OUTPUT, delivery.chunk);
}

static void tree_reduce(const struct view *v)
{
    const int root = v->recipe->root;
    if (reduce_to_top(v, 0, 0))
        deliver(v, (struct delivery){v->rank, root, v->member, v->member});
    for (int rail = 0; rail < v->rails && v->rank == root; rail++)
        take_delivery(v, (struct delivery){rank_at(v, top_of(v) - 1, rail), root, rail, rail});
}

/* With more slices than this, their channels at the top would leave each too small a box, and in the end none. The top
 * then deals the results out to relays, which are the first groups. */
enum { MOST_DIRECT_SLICES = 16 };

static int relays_of(const struct view *v)
{
    return v->slices > MOST_DIRECT_SLICES ? (int)least(square_root_up(v->slices), v->groups) : 0;
}

static void relay(const struct view *v, struct delivery delivery)
{
    if (delivery.from != v->rank)
        return;
    begin(v, 0, 1);
    from_rail(v, top_of(v) - 1, TREE_CHANNELS + v->group);
    deliver(v, delivery);
}

/* A relay passes a result on just before it adds to its next one. By then the result has had time to come, and the top
 * still never waits for room. */
static void tree_reduce_scatter(const struct view *v)
{
    const int relays = relays_of(v), rail = v->member % v->rails, top = rank_at(v, top_of(v) - 1, rail);
    struct delivery own = {0}, waiting = {.from = -1};
    for (int group = 0, slice = 0; group < v->groups; group++) {
        for (int lap = 0; lap * v->rails < members(v, group); lap++, slice++) {
            const int owner = rank_at(v, group, lap * v->rails + rail);
            const struct delivery delivery = {relays && owner != top ? rank_at(v, slice % relays, rail) : top, owner,
                                              relays ? relays + slice / relays : slice, 0};
            const bool exists = chunk_of(v, group, rail, lap) != NO_CHUNK;
            if (exists && owner == v->rank)
                own = delivery;
            if (exists && delivery.from == v->rank && v->rank != top) {
                relay(v, waiting);
                waiting = delivery;
            }
            if (reduce_to_top(v, group, lap))
                delivery.from == top ? deliver(v, delivery)
                                     : to_rail(v, slice % relays, TREE_CHANNELS + slice % relays);
        }
    }
    relay(v, waiting);
    take_delivery(v, own);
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
        outline.remote_hops = 2 * (log2_down(domains) + (domains > 1 && v->groups > domains));
        outline.hops = greatest(outline.hops, outline.remote_hops);
    } else if (collective == TUTTI_BROADCAST) {
        outline.depth = v->rails;
        outline.hops = height + 2 * meshes;
        outline.remote_hops = height;
    } else {
        const bool sliced = collective == TUTTI_REDUCE_SCATTER;
        const int relays = sliced ? relays_of(v) : 0;
        outline.depth = sliced ? v->slices : 1;
        outline.chunks = sliced ? 1 : v->rails;
        outline.channels += sliced ? relays + divide_up(v->slices, greatest(relays, 1)) : outline.chunks;
        outline.hops = height + meshes + outline.depth + (relays > 0);
        outline.remote_hops = domains > 1 ? outline.hops - meshes : 0;
    }
    return outline;
}

/* A rank's program depends on the root only if that is in its group or its neighbour in the tree; but a broadcast has a
 * tree for each group. The root's own is longer. */
uint64_t tree_room(const struct view *v)
{
    const uint64_t node = entries_in_group(v) + 4;
    switch (v->recipe->collective) {
    case TUTTI_ALL_REDUCE:
        return room_for(v, 4 * node);
    case TUTTI_REDUCE_SCATTER:
        return room_for(v, (v->slices + 1) * node);
    case TUTTI_REDUCE:
        return (v->widest + 4) * room_for(v, node) + room_for(v, 2 * node);
    default:
        return (v->groups + v->widest + 2) * room_for(v, node) + room_for(v, (uint64_t)v->rails * (v->widest + 2) + 2);
    }
}

/* ---- Recursive doubling ---- */

/* How many ranks' inputs a group holds before that stage. */
static int ranks_before(const struct view *v, int group, int stage)
{
    const int first = group >> stage << stage, extra = (int)least(first + (1 << log2_down(v->groups)), v->groups);
    return ranks_in(v, first, 1 << stage) + ranks_in(v, extra, (int)least(1 << stage, v->groups - extra));
}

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
            plan_holding(v->plan, members(v, v->group + core));
        }
        for (int stage = 0; stage < stages && v->group < core; stage++) {
            const int other = v->group ^ 1 << stage;
            to_rail(v, other, stage);
            store(v, PLACE_SCRATCH, 0);
            begin(v, chunk, 1);
            for (int higher = 0; higher < 2; higher++) {
                const int group = (other > v->group) == higher ? other : v->group;
                group == other ? from_rail(v, other, stage) : take(v, PLACE_SCRATCH, 0);
                plan_holding(v->plan, ranks_before(v, group, stage));
            }
        }
        complete(v);
        if (v->group + core < v->groups)
            to_rail(v, v->group + core, stages);
        share_in_group(v, chunk);
    }
    collect_in_group(v, 0, 0);
}

uint64_t doubling_room(const struct view *v)
{
    return room_for(v, 2 * entries_in_group(v) + 5 * ((uint64_t)log2_down(v->groups) + 1));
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
        .remote_hops = stages + 2 * extra,
    };
}
