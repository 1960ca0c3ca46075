/* Collectives that go up the reduction tree (hierarchy.h) and down again, and so all add in its order.
 *
 * In each group one unit *owns* a chunk: it takes the chunk from the others on the way up, and gives it to them on the
 * way down. The chunk's *route* names that unit for each level. Only as many units as the narrowest group has can own
 * one, so a route means the same in every group, and a rank talks only to ranks with its own lower digits: between
 * domains, those on its rail.
 *
 * A level that *scatters* deals its chunks out among its owners, which makes a reduce-scatter up and an all-gather
 * down. At any other, all owners get everything and each adds it up; or with a root, the one nearest the root does. */
#include "plan/generate/builder.h"

enum { MOST_BLOCKS = 32 };

struct walk {
    const struct builder *b;
    const struct hierarchy *tree;
    bool sliced, rooted;
    bool from_all, to_all; /* otherwise a chunk comes from, or goes to, only the rank at `end` */
    int scattered;         /* the lowest so many levels scatter */
    struct address own, end;
    int owned; /* this rank is an owner at the lowest so many levels */
    int route[MAX_LEVELS], passes[MAX_LEVELS];
    int chunk; /* that the route and the passes name, or NO_CHUNK */
};

/* Where this rank has the chunk. A step is left open for more targets. */
enum held { NOWHERE, IN_INPUT, IN_STEP };

static struct walk start_walk(const struct builder *b)
{
    const struct hierarchy *tree = &b->tree;
    struct walk w = {b, tree, slices_of(b->collective, 2) > 1, .rooted = collective_has_root(b->collective)};
    w.from_all = collective_reduces(b->collective);
    w.to_all = !w.from_all || b->collective == TUTTI_ALL_REDUCE;
    w.scattered = w.sliced                                   ? tree->count
                  : !b->spread && tree->count == tree->local ? 0
                                                             : (int)least(tree->local + b->spread, tree->count);
    return w;
}

/* ---- Routes ---- */

static bool exchanges(const struct walk *w, int level)
{
    return level >= w->scattered && !w->rooted;
}

/* The root's adapters carry the whole buffer once as it is. So its domain owns nothing, unless that leaves only one. */
static int owner_count(const struct walk *w, int level)
{
    const int count = w->tree->levels[level].narrowest;
    return level >= w->scattered ? 1 : count - (w->rooted && level == w->tree->local && count > 2);
}

/* Which of the level's shares the unit at that place owns; or -1. */
static int share_of(const struct walk *w, int level, int digit)
{
    const int count = w->tree->levels[level].narrowest, owners = owner_count(w, level);
    if (digit >= count)
        return -1;
    if (exchanges(w, level) || owners == count)
        return digit % owners;
    const int share = wrap(digit - w->end.digits[level] - (owners > 1), count);
    return share < owners ? share : -1;
}

/* A slice is owned by the units that hold its rank. Where those cannot own any, it waits for a later pass, in which
 * different groups' slices go to different owners. Each block has the slices of some groups of domains. */
static int find_slice(struct walk *w)
{
    int unit = 0;
    for (int level = w->tree->count - 1; level >= 0; level--) {
        const int count = w->tree->levels[level].narrowest, pass = w->passes[level];
        const int digit = pass * count + (w->route[level] + (pass ? unit : 0)) % count;
        if (digit >= hierarchy_group_size(w->tree, level, unit) ||
            (level == w->tree->local && unit % w->b->blocks != w->b->block))
            return NO_CHUNK;
        w->end.groups[level] = unit;
        w->end.digits[level] = digit;
        unit = hierarchy_first_unit(w->tree, level, unit) + digit;
    }
    return unit;
}

/* Turns to the chunk whose route goes through this rank below `level`. */
static bool find_chunk(struct walk *w, int level)
{
    while (level--)
        w->route[level] = w->own.digits[level];
    w->chunk = w->sliced ? find_slice(w) : 0;
    for (level = w->scattered - 1; level >= 0 && !w->sliced; level--)
        w->chunk = w->chunk * owner_count(w, level) + share_of(w, level, w->route[level]);
    return w->chunk != NO_CHUNK;
}

static bool holds_end(const struct walk *w, int level, int digit)
{
    return w->end.groups[level] == w->own.groups[level] && w->end.digits[level] == digit;
}

/* ---- Steps. Each level has a channel for each distance between units. ---- */

static int siblings(const struct walk *w, int level)
{
    return hierarchy_group_size(w->tree, level, w->own.groups[level]);
}

static int channels_below(const struct hierarchy *tree, int level)
{
    int channels = 0;
    while (level--)
        channels += tree->levels[level].widest - 1;
    return channels;
}

static void trade(const struct walk *w, int level, int digit, bool sends)
{
    const int unit = hierarchy_first_unit(w->tree, level, w->own.groups[level]) + digit;
    const int distance = wrap((digit - w->own.digits[level]) * (sends ? 1 : -1), siblings(w, level));
    (sends ? send : receive)(w->b, hierarchy_rank(w->tree, level, unit, w->own.digits),
                             channels_below(w->tree, level) + distance - 1);
    if (!sends && w->from_all)
        plan_holding(w->b->plan, hierarchy_ranks_in(w->tree, level, unit));
}

static void take_input(const struct walk *w)
{
    take(w->b, PLACE_INPUT, output_is_sliced(w->b->collective) ? 0 : w->chunk);
}

static enum held open_step(const struct walk *w, enum held held)
{
    if (held == IN_INPUT) {
        begin(w->b, w->chunk, 1);
        take_input(w);
    }
    return IN_STEP;
}

static enum held pass_to(const struct walk *w, int level, int digit, enum held held)
{
    held = open_step(w, held);
    trade(w, level, digit, true);
    return held;
}

static enum held fetch(const struct walk *w, int level, int digit)
{
    begin(w->b, w->chunk, 1);
    trade(w, level, digit, false);
    plan_holding(w->b->plan, 1);
    return IN_STEP;
}

static enum held add_group(const struct walk *w, int level, enum held held)
{
    const struct builder *b = w->b;
    if (siblings(w, level) == 1)
        return held;
    if (held == IN_STEP)
        store(b, PLACE_SCRATCH, b->block);
    begin(b, w->chunk, 1);
    for (int digit = 0; digit < siblings(w, level); digit++) {
        if (digit != w->own.digits[level]) {
            trade(w, level, digit, false);
        } else if (held == IN_INPUT) {
            take_input(w);
        } else {
            take(b, PLACE_SCRATCH, b->block);
            plan_holding(b->plan, hierarchy_ranks_in(w->tree, level, level ? w->own.groups[level - 1] : b->rank));
        }
    }
    if (level == w->tree->count - 1)
        complete(b);
    return IN_STEP;
}

/* A reduce's root has a link that is full with the results. So for the chunks of its rail, the others of its domain
 * take turns to add up the domain's inputs. This gives the one whose turn it is, or -1. */
static int stand_in_for_root(const struct walk *w, int level)
{
    const int size = siblings(w, 0), root = w->end.digits[0];
    if (level > 0 || w->b->collective != TUTTI_REDUCE || w->scattered < 2 || w->tree->part > 1 || size < 3 ||
        !holds_end(w, 0, root) || share_of(w, 0, root) < 0)
        return -1;
    return (root + 1 + share_of(w, 1, w->route[1]) % (size - 1)) % size;
}

static void turn_to(struct walk *w, int owner)
{
    w->route[0] = owner;
    find_chunk(w, 0);
}

/* The lowest level of go_up(), with such a stand-in. The root's chunk goes first, as it is the first to be added. */
static enum held go_up_around_root(struct walk *w, int stand_in)
{
    const int own = w->own.digits[0], root = w->end.digits[0], count = w->tree->levels[0].narrowest;
    for (int turn = 0; turn < count; turn++) {
        const int owner = (root + turn) % count, adder = turn ? owner : stand_in;
        turn_to(w, owner);
        if (adder != own)
            pass_to(w, 0, adder, IN_INPUT);
    }
    turn_to(w, root);
    if (own == stand_in)
        pass_to(w, 0, root, add_group(w, 0, IN_INPUT));
    if (own == root) {
        fetch(w, 0, stand_in);
        plan_holding(w->b->plan, siblings(w, 0));
        return IN_STEP;
    }
    if (own >= count)
        return NOWHERE;
    turn_to(w, own);
    return add_group(w, 0, IN_INPUT);
}

/* Takes the chunks of one route above `level` up to their owners there. Units begin with different owners, so that
 * none gets all at once, and end with themselves. */
static enum held go_up(struct walk *w, int level)
{
    if (level < 0)
        return find_chunk(w, 0) && (w->from_all || holds_end(w, 0, w->own.digits[0])) ? IN_INPUT : NOWHERE;
    if (stand_in_for_root(w, level) >= 0)
        return go_up_around_root(w, stand_in_for_root(w, level));
    const int own = w->own.digits[level], count = w->tree->levels[level].narrowest;
    enum held held = exchanges(w, level) ? go_up(w, level - 1) : NOWHERE, sent = held;
    for (int turn = 1; turn <= count; turn++) {
        const int owner = w->route[level] = (own + turn) % count;
        if (share_of(w, level, owner) < 0)
            continue;
        if (!exchanges(w, level))
            sent = held = go_up(w, level - 1);
        if (held && owner != own)
            sent = pass_to(w, level, owner, sent);
    }
    if (w->owned <= level || w->chunk == NO_CHUNK)
        return NOWHERE;
    if (w->from_all)
        return add_group(w, level, held);
    return held || w->end.groups[level] != w->own.groups[level] ? held : fetch(w, level, w->end.digits[level]);
}

/* Gives the chunk to the other units that want it from this one. */
static enum held hand_down(const struct walk *w, int level, enum held held)
{
    const int own = w->own.digits[level], count = w->tree->levels[level].narrowest;
    for (int turn = 1; turn < siblings(w, level); turn++) {
        const int digit = (own + turn) % siblings(w, level);
        if (exchanges(w, level) ? digit % count == own : w->to_all || holds_end(w, level, digit))
            held = pass_to(w, level, digit, held);
    }
    return held;
}

/* The reverse of go_up(). `held` is of the chunk that this rank owns at `level`, which goes first. */
static void go_down(struct walk *w, int level, enum held held)
{
    if (level < 0) {
        if (held && open_step(w, held))
            store(w->b, PLACE_OUTPUT, input_is_sliced(w->b->collective) ? 0 : w->chunk);
        return;
    }
    const int own = w->own.digits[level], count = w->tree->levels[level].narrowest;
    for (int turn = 0; turn < (exchanges(w, level) ? 1 : count); turn++) {
        const int owner = w->route[level] = wrap(own - turn, count);
        if (share_of(w, level, owner) < 0)
            continue;
        const bool wanted = w->owned >= level && find_chunk(w, level) && (w->to_all || holds_end(w, level, own));
        if (owner == own && held)
            held = hand_down(w, level, held);
        go_down(w, level - 1, !wanted ? NOWHERE : owner == own ? held : fetch(w, level, owner));
    }
}

static int pass_count_at(const struct walk *w, int level)
{
    return w->sliced ? (int)divide_up(w->tree->levels[level].widest, w->tree->levels[level].narrowest) : 1;
}

static void level_steps(const struct builder *b)
{
    struct walk w = start_walk(b);
    const int levels = w.tree->count;
    w.own = hierarchy_address(w.tree, b->rank);
    w.end = hierarchy_address(w.tree, b->root);
    while (w.owned < levels && share_of(&w, w.owned, w.own.digits[w.owned]) >= 0)
        w.owned++;
    for (int level = 0; level < levels;) {
        go_down(&w, levels - 1, go_up(&w, levels - 1));
        for (level = 0; level < levels && ++w.passes[level] == pass_count_at(&w, level); level++)
            w.passes[level] = 0;
    }
    join_steps(b);
}

/* ---- Bounds ---- */

/* The most chunks that a block has, and that it owns at each level. */
struct load {
    uint32_t blocks, chunks, owned[MAX_LEVELS];
};

/* Of the slices that find_slice() gives to one block. */
static uint64_t most_slices(const struct hierarchy *tree, int groups, uint32_t blocks)
{
    uint64_t slices[MOST_BLOCKS] = {0}, most = 0;
    for (int group = 0; group < groups && blocks > 1; group++) {
        slices[group % blocks] += hierarchy_ranks_in(tree, tree->local + 1, group);
        most = greatest(most, slices[group % blocks]);
    }
    return most ? most : (uint64_t)tree->levels[0].units;
}

static struct load load_of(const struct walk *w)
{
    const struct hierarchy *tree = w->tree;
    const int groups = w->sliced && tree->count > tree->local ? tree->levels[tree->local].groups : 1;
    struct load load = {.blocks = least(groups, least(w->b->most_blocks, MOST_BLOCKS))};
    const uint64_t most = most_slices(tree, groups, load.blocks);
    uint64_t above = 1;
    for (int level = tree->count - 1; level >= 0; level--) {
        const struct level *shape = &tree->levels[level];
        if (w->sliced && level == tree->local)
            above = divide_up(groups, load.blocks);
        load.owned[level] = least(above * pass_count_at(w, level), most);
        above = least(above * (w->sliced ? shape->widest : owner_count(w, level)), most);
    }
    load.chunks = above;
    return load;
}

static struct outline level_outline(const struct builder *b)
{
    const struct walk w = start_walk(b);
    const struct hierarchy *tree = w.tree;
    const struct load load = load_of(&w);
    struct outline outline = {.blocks = load.blocks,
                              .chunks = w.sliced ? 1 : load.chunks,
                              .scratch = w.from_all,
                              .channels = channels_below(tree, tree->count),
                              .local_channels = channels_below(tree, tree->local),
                              .depth = 1,
                              .spreads = tree->part == 1,
                              .marks_partials = true};
    for (int level = 0; level < tree->count; level++) {
        const struct level *shape = &tree->levels[level];
        const uint32_t ways = w.sliced || level >= w.scattered ? 1 : 2;
        if (shape->widest == 1)
            continue;
        outline.depth = greatest(outline.depth, (w.rooted ? 3 : ways) * load.owned[level]);
        /* A block waits for each chunk that it owns before it turns to the next. Most own no slice at the top. */
        const uint32_t turns = w.sliced && level > tree->local ? 1 : load.owned[level];
        const uint32_t hops = turns * ways + (ways == 1 && shape->widest > shape->narrowest);
        outline.hops += hops;
        outline.remote_hops += level >= tree->local ? hops : 0;
        if (level == 1 && tree->part > 1)
            outline.far_sent = load.blocks * ways * load.owned[level] * (shape->widest - 1);
    }
    return outline;
}

/* A program depends on the root through the root's place in the lowest group that they share; below that, through the
 * domain that owns nothing, and through the first level at which the root's digit takes the chunks from this rank. */
static uint64_t level_room(const struct builder *b)
{
    const struct walk w = start_walk(b);
    const struct hierarchy *tree = w.tree;
    const struct load load = load_of(&w);
    uint64_t all = 3 * (uint64_t)load.chunks, one = 3, programs = 0, factor = 1;
    for (int level = 0; level < tree->count; level++) {
        const struct level *shape = &tree->levels[level];
        const bool follows_root = owner_count(&w, level) < shape->narrowest && level + 1 < tree->count;
        all += (uint64_t)load.owned[level] * (shape->widest + 2);
        one += 3 * (uint64_t)load.owned[level];
        programs += factor * (shape->widest + (follows_root && level >= w.scattered ? shape->narrowest : 0));
        programs += level >= tree->local ? shape->widest : 0; /* the root may be a peer, which has a mark of its own */
        factor *= follows_root && level < w.scattered ? shape->narrowest : 1;
    }
    if (w.rooted)
        return programs * room_for(b, all + one) + tree->levels[0].widest * room_for(b, all);
    return load.blocks * room_for(b, all + (w.sliced ? one : all));
}

const struct generator_functions level_functions = {level_steps, level_outline, level_room};
