/* All-reduce on a double binary tree of the ranks. */
#include "plan/generate/builder.h"

/* Nodes are numbered from 1 in order, so a node's height is its count of trailing zeros, and the odd ones are leaves.
 * The second tree shifts the numbers by one: no rank is an inner node of both, and each sends what it would in a ring.
 * A number of 0 stands for no node. */
struct tree_node {
    int tree, number, parent, children[2];
};

static struct tree_node node_of(const struct builder *b, int tree)
{
    const int number = wrap(b->group + tree, b->groups) + 1, bit = number & -number;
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
        (sends ? to_rail : from_rail)(b, other - 1 - node.tree,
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
        plan_holding(b->plan,
                     ranks_in(b, child - reach - node.tree, (int)least(2 * reach - 1, b->groups - child + reach)));
    }
    node.parent ? along_edge(b, node, node.parent, true) : complete(b);
}

static void pass_down(const struct builder *b, struct tree_node node)
{
    along_edge(b, node, node.children[0], true);
    along_edge(b, node, node.children[1], true);
    store(b, PLACE_OUTPUT, node.tree);
}

/* A rank works on the tree in which it is lower first on the way up, and last on the way down. */
static void tree_all_reduce(const struct builder *b)
{
    const int trees = (int)b->plan->chunks;
    const int lower = trees == 2 && __builtin_ctz(node_of(b, 1).number) < __builtin_ctz(node_of(b, 0).number);
    for (int i = 0; i < trees; i++) {
        const struct tree_node node = node_of(b, i ^ lower);
        begin(b, node.tree, 1);
        take(b, PLACE_INPUT, node.tree);
        pass_up(b, node);
        if (!node.parent)
            pass_down(b, node);
    }
    for (int i = trees - 1; i >= 0; i--) {
        const struct tree_node node = node_of(b, i ^ lower);
        if (!node.parent)
            continue;
        begin(b, node.tree, 1);
        along_edge(b, node, node.parent, false);
        pass_down(b, node);
    }
}

/* A path also leaves a domain once among that domain's own ranks. An inner node may send all that it does there. */
static struct outline tree_outline(const struct builder *b)
{
    const int trees = b->groups > 1 ? 2 : 1, domains = b->cluster.domains;
    const uint32_t remote_hops = 2 * (log2_down(domains) + (domains > 1 && b->groups > domains));
    return (struct outline){.chunks = trees,
                            .channels = TREE_CHANNELS * trees,
                            .depth = 1,
                            .hops = greatest(2 * log2_down(b->groups), remote_hops),
                            .remote_hops = remote_hops,
                            .remote_sent = domains > 1 ? least(domains, 4) : 0};
}

static uint64_t tree_room(const struct builder *b)
{
    return room_for(b, 32);
}

const struct generator_functions tree_functions = {tree_all_reduce, tree_outline, tree_room};
