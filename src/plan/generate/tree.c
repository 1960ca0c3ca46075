/* Double binary trees over the groups. */
#include "plan/generate/builder.h"

/* Nodes are numbered from 1 in order, so a node's height is its count of trailing zeros, and the odd ones are leaves.
 * The second tree shifts the numbers by one: no group is an inner node of both, and each sends what it would in a ring.
 * A number of 0 stands for no node. */
struct tree_node {
    int tree, number, parent, children[2];
};

static int top_of(const struct builder *b)
{
    return 1 << log2_down(b->groups);
}

/* A broadcast's tree is rotated so that the root's group is on top. */
static int shift_of(const struct builder *b, int tree)
{
    return b->collective == TUTTI_BROADCAST ? top_of(b) - 1 - domain_of(b->cluster, b->root) : tree;
}

static struct tree_node node_of(const struct builder *b, int tree)
{
    const int number = wrap(b->group + shift_of(b, tree), b->groups) + 1, bit = number & -number;
    struct tree_node node = {tree, number, 0, {bit > 1 ? number - bit / 2 : 0, 0}};
    for (int reach = bit / 2; reach && !node.children[1]; reach /= 2)
        node.children[1] = number + reach <= b->groups ? number + reach : 0;
    for (int up = 2 * bit; up <= b->groups && !node.parent; up *= 2)
        node.parent = ((number & -up) | up) <= b->groups ? (number & -up) | up : 0;
    return node;
}

/* Each tree has a channel for each direction and side. */
enum { TREE_CHANNELS = 4 };

static void along_edge(const struct builder *b, struct tree_node node, int other, bool sends)
{
    const bool to_parent = other == node.parent;
    const int side = to_parent ? node.number > other : other > node.number;
    if (other)
        (sends ? to_rail : from_rail)(b, other - 1 - shift_of(b, node.tree),
                                      TREE_CHANNELS * node.tree + 2 * (sends != to_parent) + side);
}

/* Adds the children's partial results to the step, and sends its result to the parent, if there is one. */
static void pass_up(const struct builder *b, struct tree_node node)
{
    for (int side = 0; side < 2; side++) {
        const int child = node.children[side], reach = child & -child;
        if (!child)
            continue;
        along_edge(b, node, child, false);
        plan_holding(b->plan, ranks_in(b, child - reach - shift_of(b, node.tree),
                                       (int)least(2 * reach - 1, b->groups - child + reach)));
    }
    node.parent ? along_edge(b, node, node.parent, true) : complete(b);
}

static void pass_down(const struct builder *b, struct tree_node node)
{
    along_edge(b, node, node.children[0], true);
    along_edge(b, node, node.children[1], true);
    share_in_group(b, chunk_of(b, node.tree, b->member, 0));
}

/* A rank works on the tree in which it is lower first on the way up, and last on the way down. */
static void tree_all_reduce(const struct builder *b)
{
    const int trees = (int)b->plan->chunks / b->rails;
    const int lower = trees == 2 && __builtin_ctz(node_of(b, 1).number) < __builtin_ctz(node_of(b, 0).number);
    for (int i = 0; i < trees; i++) {
        struct tree_node node = node_of(b, i ^ lower);
        if (!reduce_in_group(b, node.tree, 0))
            continue;
        pass_up(b, node);
        if (!node.parent)
            pass_down(b, node);
    }
    for (int i = trees - 1; i >= 0; i--) {
        struct tree_node node = node_of(b, i ^ lower);
        if (b->member < b->rails && node.parent) {
            begin(b, chunk_of(b, node.tree, b->member, 0), 1);
            along_edge(b, node, node.parent, false);
            pass_down(b, node);
        }
        collect_in_group(b, node.tree, 0);
    }
}

/* A reduce and a reduce-scatter send their chunks up the first tree, in the order that an all-reduce has there. True at
 * its top, where the step is left without targets. */
static bool reduce_to_top(const struct builder *b, int group, int pass)
{
    const struct tree_node node = node_of(b, 0);
    if (!reduce_in_group(b, group, pass))
        return false;
    pass_up(b, node);
    return !node.parent;
}

/* A result's last hop. Each has a channel of its own, so the sender never waits for room. */
struct delivery {
    int from, to, channel, chunk;
};

static void deliver(const struct builder *b, struct delivery delivery)
{
    if (delivery.to == b->rank)
        store(b, PLACE_OUTPUT, delivery.chunk);
    else
        send(b, delivery.to, b->widest - 1 + TREE_CHANNELS + delivery.channel);
}

static void take_delivery(const struct builder *b, struct delivery delivery)
{
    if (delivery.from == b->rank)
        return;
    begin(b, delivery.chunk, 1);
    receive(b, delivery.from, b->widest - 1 + TREE_CHANNELS + delivery.channel);
    store(b, PLACE_OUTPUT, delivery.chunk);
}

static void tree_reduce(const struct builder *b)
{
    const int root = b->root;
    if (reduce_to_top(b, 0, 0))
        deliver(b, (struct delivery){b->rank, root, b->member, b->member});
    for (int rail = 0; rail < b->rails && b->rank == root; rail++)
        take_delivery(b, (struct delivery){rank_at(b, top_of(b) - 1, rail), root, rail, rail});
}

/* With more slices than this, their channels at the top would leave each too small a slot, and in the end none. The top
 * then deals the results out to relays, which are the first groups. */
enum { MOST_DIRECT_SLICES = 16 };

static int relays_of(const struct builder *b)
{
    return b->slices > MOST_DIRECT_SLICES ? (int)least(square_root_up(b->slices), b->groups) : 0;
}

static void relay(const struct builder *b, struct delivery delivery)
{
    if (delivery.from != b->rank)
        return;
    begin(b, 0, 1);
    from_rail(b, top_of(b) - 1, TREE_CHANNELS + b->group);
    deliver(b, delivery);
}

/* A relay passes a result on just before it adds to its next one. By then the result has had time to come, and the top
 * still never waits for room. */
static void tree_reduce_scatter(const struct builder *b)
{
    const int relays = relays_of(b), rail = b->member % b->rails, top = rank_at(b, top_of(b) - 1, rail);
    struct delivery own = {0}, waiting = {.from = -1};
    for (int group = 0, slice = 0; group < b->groups; group++) {
        for (int pass = 0; pass * b->rails < members(b, group); pass++, slice++) {
            const int owner = rank_at(b, group, pass * b->rails + rail);
            const struct delivery delivery = {relays && owner != top ? rank_at(b, slice % relays, rail) : top, owner,
                                              relays ? relays + slice / relays : slice, 0};
            const bool exists = chunk_of(b, group, rail, pass) != NO_CHUNK;
            if (exists && owner == b->rank)
                own = delivery;
            if (exists && delivery.from == b->rank && b->rank != top) {
                relay(b, waiting);
                waiting = delivery;
            }
            if (reduce_to_top(b, group, pass))
                delivery.from == top ? deliver(b, delivery)
                                     : to_rail(b, slice % relays, TREE_CHANNELS + slice % relays);
        }
    }
    relay(b, waiting);
    take_delivery(b, own);
}

/* The root gives its own group every chunk, and each rail takes one of them down. */
static void tree_broadcast(const struct builder *b)
{
    const struct tree_node node = node_of(b, 0);
    const int root = b->root - rank_at(b, b->group, 0);
    for (int rail = 0; rail < b->rails && !node.parent; rail++) {
        begin(b, rail, 1);
        b->member == root ? take(b, PLACE_INPUT, rail) : from_member(b, root);
        for (int side = 0; side < 2 && rail == b->member; side++)
            along_edge(b, node, node.children[side], true);
        b->member == root ? share_in_group(b, rail) : store(b, PLACE_OUTPUT, rail);
    }
    if (!node.parent)
        return;
    if (b->member < b->rails) {
        begin(b, b->member, 1);
        along_edge(b, node, node.parent, false);
        pass_down(b, node);
    }
    collect_in_group(b, 0, 0);
}

static void tree_steps(const struct builder *b)
{
    static void (*const forms[COLLECTIVE_COUNT])(const struct builder *b) = {
        [TUTTI_ALL_REDUCE] = tree_all_reduce,
        [TUTTI_REDUCE] = tree_reduce,
        [TUTTI_REDUCE_SCATTER] = tree_reduce_scatter,
        [TUTTI_BROADCAST] = tree_broadcast,
    };
    forms[b->collective](b);
}

static struct outline tree_outline(const struct builder *b)
{
    const tutti_collective collective = b->collective;
    const int trees = collective == TUTTI_ALL_REDUCE && b->groups > 1 && !b->one_order ? 2 : 1;
    const int meshes = b->widest > 1, height = (int)log2_down(b->groups), domains = b->cluster.domains;
    struct outline outline = {.chunks = trees * b->rails, .channels = b->widest - 1 + TREE_CHANNELS * trees};
    if (collective == TUTTI_ALL_REDUCE) {
        outline.depth = meshes ? 2 * trees : 1;
        outline.hops = 2 * (height + meshes);
        /* A flat tree also leaves a domain once among that domain's own ranks. */
        outline.remote_hops = 2 * (log2_down(domains) + (domains > 1 && b->groups > domains));
        outline.hops = greatest(outline.hops, outline.remote_hops);
    } else if (collective == TUTTI_BROADCAST) {
        outline.depth = b->rails;
        outline.hops = height + 2 * meshes;
        outline.remote_hops = height;
    } else {
        const bool sliced = collective == TUTTI_REDUCE_SCATTER;
        const int relays = sliced ? relays_of(b) : 0;
        outline.depth = sliced ? b->slices : 1;
        outline.chunks = sliced ? 1 : b->rails;
        outline.channels += sliced ? relays + divide_up(b->slices, greatest(relays, 1)) : outline.chunks;
        outline.hops = height + meshes + outline.depth + (relays > 0);
        outline.remote_hops = domains > 1 ? outline.hops - meshes : 0;
    }
    return outline;
}

/* A rank's program depends on the root only if that is in its group or its neighbour in the tree; but a broadcast has a
 * tree for each group. The root's own is longer. */
static uint64_t tree_room(const struct builder *b)
{
    const uint64_t node = entries_in_group(b) + 4;
    switch (b->collective) {
    case TUTTI_ALL_REDUCE:
        return room_for(b, 4 * node);
    case TUTTI_REDUCE_SCATTER:
        return room_for(b, (b->slices + 1) * node);
    case TUTTI_REDUCE:
        return (b->widest + 4) * room_for(b, node) + room_for(b, 2 * node);
    default:
        return (b->groups + b->widest + 2) * room_for(b, node) + room_for(b, (uint64_t)b->rails * (b->widest + 2) + 2);
    }
}

const struct generator_functions tree_functions = {tree_steps, tree_outline, tree_room};
