/* The generators of rings, of Bruck's algorithm and of pairwise exchange, and the table of all. */
#include <stdio.h>
#include <stdlib.h>

#include "plan/view.h"

/* ---- Rings ---- */

/* Group g's chunk starts in group g + 1, and gains a group's input at each hop. Leaves the last step without targets;
 * false if this rank has no such step. */
static bool reduce_around(const struct view *v, int lap)
{
    bool reduces = false;
    for (int hop = 0; hop < v->groups; hop++) {
        if (!(reduces = reduce_in_group(v, v->group - 1 - hop, lap)))
            continue;
        if (hop > 0) {
            from_rail(v, v->group - 1, 0);
            plan_holding(v->plan, ranks_in(v, v->group - hop, hop));
        }
        hop + 1 < v->groups ? to_rail(v, v->group + 1, 0) : complete(v);
    }
    return reduces;
}

/* Passes every group's chunk around. If this rank has its own group's, that is the result of the latest step. */
static void gather_around(const struct view *v, int lap)
{
    for (int hop = 0; hop < v->groups; hop++) {
        int chunk = chunk_of(v, v->group - hop, v->member, lap);
        if (chunk != NO_CHUNK && hop > 0) {
            begin(v, chunk, 1);
            from_rail(v, v->group - 1, 0);
        }
        if (chunk != NO_CHUNK && hop + 1 < v->groups)
            to_rail(v, v->group + 1, 0);
        if (chunk != NO_CHUNK)
            share_in_group(v, chunk);
        collect_in_group(v, v->group - hop, lap);
    }
}

static void ring_reduce_scatter(const struct view *v, int lap)
{
    if (reduce_around(v, lap))
        lap ? to_member(v, lap * v->rails + v->member) : store(v, PLACE_OUTPUT, v->block);
    if (lap && v->member / v->rails == lap) {
        begin(v, v->block, 1);
        from_member(v, v->member % v->rails);
        store(v, PLACE_OUTPUT, v->block);
    }
}

static void ring_all_gather(const struct view *v, int lap)
{
    if (v->member / v->rails == lap) {
        begin(v, v->block, 1);
        take(v, PLACE_INPUT, v->block);
        if (lap)
            to_member(v, v->member % v->rails);
    } else if (chunk_of(v, v->group, v->member, lap) != NO_CHUNK) {
        begin(v, v->block, 1);
        from_member(v, lap * v->rails + v->member);
    }
    gather_around(v, lap);
}

/* A chain that starts at the root, or ends there. */
static void ring_chain(const struct view *v)
{
    const bool reduces = v->recipe->collective == TUTTI_REDUCE;
    const int place = wrap(v->group - turned(v->recipe->cluster, v->recipe->root, -v->block) - reduces, v->groups);
    const bool last = place == v->groups - 1;
    begin(v, v->block, 1);
    if (place > 0) {
        from_rail(v, v->group - 1, 0);
        plan_holding(v->plan, reduces ? place : 1);
    }
    if (place == 0 || reduces)
        take(v, PLACE_INPUT, v->block);
    last ? complete(v) : to_rail(v, v->group + 1, 0);
    if (last || !reduces)
        store(v, PLACE_OUTPUT, v->block);
}

static void ring(const struct view *v)
{
    if (collective_has_root(v->recipe->collective)) {
        ring_chain(v);
    } else if (v->recipe->collective == TUTTI_ALL_REDUCE) {
        reduce_around(v, 0);
        gather_around(v, 0);
    } else {
        for (int lap = 0; lap < laps_of(v); lap++)
            (v->recipe->collective == TUTTI_ALL_GATHER ? ring_all_gather : ring_reduce_scatter)(v, lap);
    }
}

static struct outline ring_outline(const struct view *v)
{
    const bool twice = v->recipe->collective == TUTTI_ALL_REDUCE, meshes = v->widest > 1;
    const int passes = twice ? 2 : laps_of(v), domains = v->recipe->cluster.domains;
    return (struct outline){
        .chunks = v->blocks * (twice ? v->groups * v->rails : 1),
        .channels = v->widest,
        .depth = collective_has_root(v->recipe->collective) ? 1 : passes * (v->groups - !meshes) + meshes,
        .hops = passes * (v->groups - 1 + meshes),
        .remote_hops = passes * (domains - 1),
    };
}

/* A chain's block depends on the root only through its place: whether that is near an end, and in a reduce where it
 * lies among the powers of two. From root to root the place crosses each such border at most three times, as a block
 * turns the domains. */
static uint64_t ring_room(const struct view *v)
{
    const uint64_t borders = 4 + (v->recipe->collective == TUTTI_REDUCE ? 2 * log2_up(v->groups) : 0);
    if (collective_has_root(v->recipe->collective))
        return least(3 * borders * v->blocks + 1, v->groups) * room_for(v, 4);
    const int chunks = v->recipe->collective == TUTTI_ALL_REDUCE ? 2 * v->groups : v->slices;
    return room_for(v, chunks * entries_in_group(v) + 6 * (uint64_t)laps_of(v));
}

/* ---- Bruck's logarithmic all-gather, and its reverse ---- */

/* A step's source or target: a buffer, or a channel to `peer`. */
struct side {
    enum plan_place place;
    int peer;
};

/* Moves the slices from `first` on, in two steps if they wrap. With `added`, those are reduced into them. One step's
 * slices hold different numbers of ranks, so all that a reduce-scatter keeps after stage s count as 2^(s + 1). */
static void move_slices(const struct view *v, int first, int count, int stage, struct side from,
                        const enum plan_place *added, struct side to)
{
    for (int run; count > 0; first += run, count -= run) {
        first = wrap(first, v->groups);
        run = (int)least(count, v->groups - first);
        plan_add_step(v->plan,
                      (struct plan_step){.count = run, .ranks = added || to.place == PLACE_SCRATCH ? 2 << stage : 0});
        from.place == PLACE_CHANNEL ? receive(v, from.peer, stage) : take(v, from.place, first);
        if (added) {
            plan_holding(v->plan, 1 << stage);
            take(v, *added, first);
            plan_holding(v->plan, 1 << stage);
        }
        if (added && to.place == PLACE_OUTPUT)
            complete(v);
        to.place == PLACE_CHANNEL ? send(v, to.peer, stage)
                                  : store(v, to.place, added && to.place == PLACE_OUTPUT ? 0 : first);
    }
}

static struct side peer_at(const struct view *v, int distance)
{
    return (struct side){PLACE_CHANNEL, wrap(v->rank + distance, v->groups)};
}

/* Before the stage of distance d, rank r has the slices r to r + d - 1, and it gets the next d from rank r + d. */
static void bruck_in_stages(const struct view *v)
{
    const struct side input = {PLACE_INPUT, 0}, output = {PLACE_OUTPUT, 0}, scratch = {PLACE_SCRATCH, 0};
    const bool gathers = v->recipe->collective == TUTTI_ALL_GATHER;
    const int stages = (int)log2_up(v->groups), rank = v->rank;
    if (gathers || !stages) {
        begin(v, 0, 1);
        take(v, PLACE_INPUT, 0);
        store(v, PLACE_OUTPUT, rank);
    }
    for (int i = 0; i < stages; i++) {
        const int d = 1 << (gathers ? i : stages - 1 - i), count = (int)least(d, v->groups - d);
        const struct side held = gathers ? output : i ? scratch : input;
        if (gathers) {
            move_slices(v, rank, count, i, held, NULL, peer_at(v, -d));
            move_slices(v, rank + d, count, i, peer_at(v, d), NULL, output);
        } else {
            move_slices(v, rank + d, count, i, held, NULL, peer_at(v, d));
            move_slices(v, rank + count, d - count, i, input, NULL, scratch);
            move_slices(v, rank, count, i, peer_at(v, -d), &held.place, d > 1 ? scratch : output);
        }
    }
}

/* ---- Bruck's all-to-all in two hops. A slice goes the short way around the ranks, by a distance of two digits: first
 * by the high one, and then by the low one. So a rank has about 3 sqrt(n) peers, and not n. A gather or a scatter keeps
 * only the root's slices. ---- */

static bool exchanges(const struct view *v)
{
    return v->recipe->collective != TUTTI_ALL_GATHER && v->recipe->collective != TUTTI_REDUCE_SCATTER;
}

static int radix_of(const struct view *v)
{
    return square_root_up(v->groups / 2 + 1);
}

/* There is a channel for each direction, place and digit. */
static int channel_for(int hop, int radix)
{
    return (hop < 0 ? 2 * radix : 0) + (abs(hop) < radix ? abs(hop) : radix + abs(hop) / radix);
}

enum role { SENDER, FORWARDER, RECEIVER };

static void pass_slice(const struct view *v, int distance, int radix, enum role role)
{
    const tutti_collective collective = v->recipe->collective;
    const int low = distance % radix, high = distance - low;
    const int source = wrap(v->rank - (role == SENDER ? 0 : role == FORWARDER ? high : distance), v->groups);
    const int target = wrap(source + distance, v->groups);
    if ((role == FORWARDER && !(high && low)) || (role == RECEIVER && !distance) ||
        (collective != TUTTI_ALL_TO_ALL && v->recipe->root != (collective == TUTTI_GATHER ? target : source)))
        return;
    const int in = role == RECEIVER && low ? low : high, out = role == SENDER && high ? high : low;
    begin(v, 0, 1);
    role == SENDER ? take(v, PLACE_INPUT, input_is_sliced(collective) ? target : 0)
                   : receive(v, peer_at(v, -in).peer, channel_for(in, radix));
    role == RECEIVER || !distance ? store(v, PLACE_OUTPUT, output_is_sliced(collective) ? source : 0)
                                  : send(v, peer_at(v, out).peer, channel_for(out, radix));
}

/* In a turn no two distances share a digit, so no channel carries two slices. It has each distance in both directions,
 * so a slice is sent before it is overwritten, and this works in place. */
static void bruck_in_two_hops(const struct view *v)
{
    const int radix = radix_of(v);
    for (int turn = 0; turn < radix; turn++) {
        for (enum role role = SENDER; role <= RECEIVER; role++) {
            for (int digit = 0; digit < radix; digit++) {
                const int distance = digit * radix + (digit + turn) % radix;
                if (2 * distance <= v->groups)
                    pass_slice(v, distance, radix, role);
                if (distance && 2 * distance < v->groups)
                    pass_slice(v, -distance, radix, role);
            }
        }
    }
}

static void bruck(const struct view *v)
{
    (exchanges(v) ? bruck_in_two_hops : bruck_in_stages)(v);
}

/* With a root, a rank is that root; or forwards for it; or moves one slice on one channel, to the root or another. */
static uint64_t bruck_room(const struct view *v)
{
    const uint64_t radix = radix_of(v), ranks = v->groups;
    if (!exchanges(v))
        return room_for(v, 20 * log2_up(v->groups) + 3);
    if (v->recipe->collective == TUTTI_ALL_TO_ALL)
        return room_for(v, 9 * ranks);
    return room_for(v, 3 * ranks) + 2 * radix * room_for(v, 3 * radix) + 8 * radix * room_for(v, 3);
}

static struct outline bruck_outline(const struct view *v)
{
    if (exchanges(v)) {
        const int radix = radix_of(v), hops = v->recipe->collective == TUTTI_ALL_TO_ALL ? 2 * radix : radix + 1;
        return (struct outline){.chunks = 1,
                                .channels = 4 * radix,
                                .depth = radix,
                                .hops = hops,
                                .remote_hops = v->recipe->cluster.domains > 1 ? hops : 0};
    }
    return (struct outline){
        .chunks = 1,
        .scratch = v->recipe->collective == TUTTI_REDUCE_SCATTER && v->groups > 2 ? v->groups : 0,
        .channels = log2_up(v->groups),
        .depth = 2,
        .width = v->groups / 2,
        .hops = log2_up(v->groups),
        .remote_hops = v->recipe->cluster.domains > 1 ? log2_up(v->groups) : 0,
    };
}

/* ---- Pairwise exchange ---- */

/* Across a network, so many turns' slices are on their way at once. */
static int turns_at_once(const struct view *v)
{
    return v->recipe->cluster.domains > 1 ? 64 : 1;
}

/* In turn t, the ranks whose numbers add up to t trade. A gather or a scatter keeps only the root's trades, on
 * channels that do not depend on the root. */
static void trade(const struct view *v, int turn, bool sending)
{
    const tutti_collective collective = v->recipe->collective;
    const int peer = wrap(turn - v->rank, v->groups);
    const bool alone = peer == v->rank;
    if ((alone && !sending) || (collective != TUTTI_ALL_TO_ALL &&
                                v->recipe->root != ((collective == TUTTI_GATHER) == sending ? peer : v->rank)))
        return;
    const int channel = collective == TUTTI_ALL_TO_ALL ? turn : peer == v->recipe->root ? v->rank : peer;
    begin(v, 0, 1);
    sending ? take(v, PLACE_INPUT, input_is_sliced(collective) ? peer : 0) : receive(v, peer, channel);
    sending && !alone ? send(v, peer, channel) : store(v, PLACE_OUTPUT, output_is_sliced(collective) ? peer : 0);
}

/* A slice is sent before it is overwritten, so this works in place. */
static void pairwise(const struct view *v)
{
    for (int first = 0; first < v->groups; first += turns_at_once(v))
        for (int sending = 1; sending >= 0; sending--)
            for (int turn = first; turn < (int)least(first + turns_at_once(v), v->groups); turn++)
                trade(v, turn, sending);
}

static struct outline pairwise_outline(const struct view *v)
{
    const bool trades = v->recipe->collective == TUTTI_ALL_TO_ALL, remote = v->recipe->cluster.domains > 1;
    const uint32_t hops = trades ? divide_up(v->groups - 1, turns_at_once(v)) : 1;
    return (struct outline){
        .chunks = 1, .channels = v->groups, .depth = 1, .hops = hops, .remote_hops = remote ? hops : 0};
}

/* A root is this rank, another of its domain, or any other. */
static uint64_t pairwise_room(const struct view *v)
{
    if (v->recipe->collective == TUTTI_ALL_TO_ALL)
        return room_for(v, 6 * (uint64_t)v->groups);
    return room_for(v, 3 * (uint64_t)v->groups) + least(v->groups, MAX_RANKS) * room_for(v, 3);
}

/* ---- The table ---- */

#define SLICED (1 << TUTTI_ALL_GATHER | 1 << TUTTI_REDUCE_SCATTER)
#define ROOTED (1 << TUTTI_BROADCAST | 1 << TUTTI_REDUCE)
#define EXCHANGES (1 << TUTTI_ALL_TO_ALL | 1 << TUTTI_GATHER | 1 << TUTTI_SCATTER)

static const struct {
    void (*steps)(const struct view *v);
    struct outline (*outline)(const struct view *v);
    uint64_t (*room)(const struct view *v);
    unsigned collectives;
    bool on_rails;
} generators[GENERATOR_COUNT] = {
    [GENERATOR_RING] = {ring, ring_outline, ring_room, 1 << TUTTI_ALL_REDUCE | SLICED | ROOTED, false},
    [GENERATOR_TREE] = {tree_steps, tree_outline, tree_room, 1 << TUTTI_ALL_REDUCE, false},
    [GENERATOR_BRUCK] = {bruck, bruck_outline, bruck_room, SLICED | EXCHANGES, false},
    [GENERATOR_PAIRWISE] = {pairwise, pairwise_outline, pairwise_room, EXCHANGES, false},
    [GENERATOR_RAIL_RING] = {ring, ring_outline, ring_room, 1 << TUTTI_ALL_REDUCE | SLICED, true},
    [GENERATOR_RAIL_TREE] = {tree_steps, tree_outline, tree_room,
                             1 << TUTTI_ALL_REDUCE | 1 << TUTTI_REDUCE_SCATTER | ROOTED, true},
    [GENERATOR_RAIL_DOUBLING] = {doubling_steps, doubling_outline, doubling_room, 1 << TUTTI_ALL_REDUCE, true},
};

const char *generator_name(enum generator generator)
{
#define GENERATOR_NAME(constant, name) name,
    static const char *const names[] = {FOR_EACH_GENERATOR(GENERATOR_NAME)};
    return names[generator];
}

bool generator_serves(enum generator generator, tutti_collective collective)
{
    return generators[generator].collectives >> collective & 1;
}

bool generator_minds_places(enum generator generator)
{
    return generator != GENERATOR_BRUCK && generator != GENERATOR_PAIRWISE;
}

static struct view survey(const struct recipe *recipe, struct plan *plan)
{
    const struct cluster cluster = recipe->cluster;
    struct view v = {plan, recipe, .groups = cluster.domains, .rails = INT32_MAX, .blocks = 1};
    for (int domain = 0; domain < cluster.domains; domain++) {
        v.rails = (int)least(v.rails, members(&v, domain));
        v.widest = (int)greatest(v.widest, members(&v, domain));
    }
    for (int domain = 0; domain < cluster.domains; domain++)
        v.slices += (int)divide_up(members(&v, domain), v.rails);
    if (recipe->generator == GENERATOR_RING && cluster.domains > 1)
        v.blocks = (int)least(v.rails, least(recipe->most_blocks, MAX_RINGS));
    if (!generators[recipe->generator].on_rails) {
        v.flat = true;
        v.groups = v.slices = cluster.firsts[cluster.domains];
        v.rails = v.widest = 1;
    }
    return v;
}

tutti_status generate(const struct recipe *recipe, int first, int end, struct plan *plan)
{
    const struct cluster cluster = recipe->cluster;
    struct view v = survey(recipe, plan);
    struct outline outline = generators[recipe->generator].outline(&v);
    outline.blocks = v.blocks;
    outline.spreads = recipe->generator != GENERATOR_RING && recipe->generator != GENERATOR_TREE;
    outline.channels = greatest(outline.channels, 1);
    outline.width = greatest(outline.width, 1);
    *plan = (struct plan){.collective = recipe->collective,
                          .ranks = cluster.firsts[cluster.domains],
                          .root = collective_has_root(recipe->collective) ? recipe->root : 0,
                          .chunks = outline.chunks,
                          .scratch = outline.scratch,
                          .slots = CHANNEL_SLOTS,
                          .in_place = true,
                          .out_of_place = true,
                          .direct = true,
                          .max_bytes = UINT64_MAX,
                          .outline = outline};
    snprintf(plan->name, sizeof plan->name, "%s", generator_name(recipe->generator));
    for (v.rank = first; v.rank < end && !plan->overflowed; v.rank++) {
        for (v.block = 0; v.block < v.blocks; v.block++) {
            v.group = v.flat ? turned(cluster, v.rank, -v.block) : domain_of(cluster, v.rank);
            v.member = v.flat ? 0 : v.rank - cluster.firsts[v.group];
            plan_add_block(plan, v.rank, v.block);
            generators[recipe->generator].steps(&v);
        }
    }
    return plan_finish(plan);
}

/* No step has fewer than three entries, so this is within a plan's limits on both steps and operands. */
uint64_t generate_room(struct recipe recipe)
{
    const struct view v = survey(&recipe, NULL);
    const uint64_t bytes = generators[recipe.generator].room(&v);
    return bytes <= 3 * sizeof(struct term) * PLAN_MAX_STEPS ? bytes : 0;
}

/* Among the first three ranks are an inner node of each tree, the middle of a chain, and the root. */
tutti_status generate_outline(struct recipe recipe, struct outline *outline)
{
    const int *firsts = recipe.cluster.firsts, ranks = firsts[recipe.cluster.domains];
    const bool all_alike = recipe.generator == GENERATOR_RING && !collective_has_root(recipe.collective);
    recipe.root = 0;
    *outline = (struct outline){.blocks = 1};
    tutti_status status = generate_room(recipe) ? TUTTI_OK : TUTTI_ERROR_UNSUPPORTED;
    for (int rank = 0; status == TUTTI_OK && rank < (int)least(ranks, all_alike ? 1 : 3); rank++) {
        struct plan plan = {0};
        status = generate(&recipe, rank, rank + 1, &plan);
        *outline = rank ? *outline : plan.outline;
        if (status == TUTTI_OK)
            plan_measure(&plan, 0, firsts[1], outline);
        plan_clear(&plan);
    }

    /* The first ranks may lie too deep in their domain to see these. */
    if (recipe.cluster.domains > 1 && recipe.generator == GENERATOR_RING)
        outline->remote_sent = greatest(outline->remote_sent, outline->sent / outline->blocks);
    if (recipe.cluster.domains > 1 && (recipe.generator == GENERATOR_TREE || recipe.generator == GENERATOR_RAIL_TREE) &&
        recipe.collective == TUTTI_ALL_REDUCE)
        outline->remote_sent = greatest(outline->remote_sent, least(recipe.cluster.domains, recipe.one_order ? 3 : 4));
    else if (recipe.cluster.domains > 2 && recipe.generator == GENERATOR_RAIL_TREE &&
             recipe.collective != TUTTI_BROADCAST)
        outline->remote_sent *= 2; /* an inner node takes in twice what a leaf sends */
    return status;
}
