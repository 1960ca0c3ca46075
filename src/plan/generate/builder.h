/* What generators are written in. Their algorithms run over groups of ranks. Inside a group everyone talks to everyone,
 * and member j of each group forms rail j, on which the ring or the tree runs. A flat algorithm is the case of one rank
 * in each group. */
#ifndef TUTTI_PLAN_GENERATE_BUILDER_H
#define TUTTI_PLAN_GENERATE_BUILDER_H

#include <assert.h>

#include "plan/generate/hierarchy.h"
#include "plan/plan.h"

/* One block of one rank, while it is built. */
struct builder {
    struct plan *plan;
    tutti_collective collective; /* these four are as in struct recipe */
    struct cluster cluster;
    int root, most_blocks;
    struct hierarchy tree;
    int spread; /* the levels of the tree between domains that scatter: see levels.c */
    bool flat;
    int groups, rails, widest; /* the smallest group has `rails` members, and the largest `widest` */
    int slices;                /* that the first rail carries, where each rank has one */
    int rank, group, member;
    int block, blocks;
};

static inline int wrap(int value, int size)
{
    return (value % size + size) % size;
}

static inline int rotated(struct cluster cluster, int rank, int turn)
{
    const int *domain = &cluster.firsts[cluster_domain_of(cluster, rank)];
    return domain[0] + wrap(rank - domain[0] + turn, domain[1] - domain[0]);
}

/* Each block's flat ring rotates the domains by one more, so that it leaves them through another rank's adapter. */
static inline int rank_at(const struct builder *b, int group, int member)
{
    group = wrap(group, b->groups);
    return b->flat ? rotated(b->cluster, group, b->block) : b->cluster.firsts[group] + member;
}

static inline int members(const struct builder *b, int group)
{
    const int *firsts = &b->cluster.firsts[b->flat ? 0 : wrap(group, b->groups)];
    return b->flat ? 1 : firsts[1] - firsts[0];
}

/* Of `count` groups from `first` on, which may wrap. */
static inline int ranks_in(const struct builder *b, int first, int count)
{
    const int *firsts = b->cluster.firsts, start = wrap(first, b->groups), end = start + count;
    if (b->flat)
        return count;
    return (end > b->groups ? firsts[b->groups] + firsts[end - b->groups] : firsts[end]) - firsts[start];
}

static inline int pass_count(const struct builder *b)
{
    return (int)divide_up(b->widest, b->rails);
}

static inline uint32_t log2_down(int value)
{
    return 31 - __builtin_clz(value);
}

static inline uint32_t log2_up(int value)
{
    return log2_down(2 * value - 1);
}

static inline int square_root_up(int value)
{
    int root = 1;
    while (root * root < value)
        root++;
    return root;
}

/* ---- Room for programs. An entry is a step or one of its operands. ---- */

static inline uint64_t room_for(const struct builder *b, uint64_t entries_in_block)
{
    static_assert(sizeof(struct instruction) == sizeof(struct term), "both are entries");
    return round_up(b->blocks * (entries_in_block + 1) * sizeof(struct term), PROGRAM_ALIGNMENT);
}

/* The most entries with which a group reduces a chunk on each rail and sends it on, or receives one and shares it. */
static inline uint64_t entries_in_group(const struct builder *b)
{
    return 3 * (uint64_t)b->rails + b->widest;
}

/* ---- Steps ---- */

static inline void begin(const struct builder *b, int chunk, int count)
{
    plan_add_step(b->plan, (struct plan_step){.count = count, .part = chunk % b->plan->chunks});
}

static inline void take(const struct builder *b, enum plan_place place, int chunk)
{
    plan_from(b->plan, place, b->rank, chunk);
}

static inline void store(const struct builder *b, enum plan_place place, int chunk)
{
    plan_to(b->plan, place, b->rank, chunk);
}

static inline void receive(const struct builder *b, int from, int channel)
{
    plan_from(b->plan, PLACE_CHANNEL, from, channel * b->blocks + b->block);
}

static inline void send(const struct builder *b, int to, int channel)
{
    plan_to(b->plan, PLACE_CHANNEL, to, channel * b->blocks + b->block);
}

/* After the sources of the step whose result holds all ranks. */
static inline void complete(const struct builder *b)
{
    struct plan *plan = b->plan;
    if (!plan->overflowed && plan->steps[plan->step_count - 1].sources > 1)
        plan->steps[plan->step_count - 1].flags |= STEP_COMPLETES;
}

/* After a block's last step: lets steps share a fence with their neighbours. */
void join_steps(const struct builder *b);

/* ---- Inside a group, a channel for each distance. The rails' channels come after those. ---- */

static inline void from_member(const struct builder *b, int member)
{
    receive(b, rank_at(b, b->group, member), wrap(b->member - member, members(b, b->group)) - 1);
}

static inline void to_member(const struct builder *b, int member)
{
    send(b, rank_at(b, b->group, member), wrap(member - b->member, members(b, b->group)) - 1);
}

static inline void from_rail(const struct builder *b, int group, int channel)
{
    receive(b, rank_at(b, group, b->member), b->widest - 1 + channel);
}

static inline void to_rail(const struct builder *b, int group, int channel)
{
    send(b, rank_at(b, group, b->member), b->widest - 1 + channel);
}

enum { NO_CHUNK = -1 };

/* The chunk that a rail carries for a group. Where each rank has a slice, a group with more members than there are
 * rails needs several passes. */
static inline int chunk_of(const struct builder *b, int group, int rail, int pass)
{
    if (rail >= b->rails)
        return NO_CHUNK;
    if (!input_is_sliced(b->collective) && !output_is_sliced(b->collective))
        return (wrap(group, (int)b->plan->chunks / b->rails / b->blocks) * b->rails + rail) * b->blocks + b->block;
    int member = pass * b->rails + rail;
    return member < members(b, group) ? rank_at(b, group, member) * b->blocks + b->block : NO_CHUNK;
}

/* Hands each rail its chunk of the input, and begins the step that reduces this rank's. False if it has none. */
static inline bool reduce_in_group(const struct builder *b, int group, int pass)
{
    for (int i = 1; i <= b->rails; i++) {
        int rail = (b->member + i) % b->rails, chunk = chunk_of(b, group, rail, pass);
        if (rail == b->member || chunk == NO_CHUNK)
            continue;
        begin(b, chunk, 1);
        take(b, PLACE_INPUT, chunk);
        to_member(b, rail);
    }
    int chunk = chunk_of(b, group, b->member, pass);
    if (chunk == NO_CHUNK)
        return false;
    begin(b, chunk, 1);
    for (int member = 0; member < members(b, b->group); member++)
        member == b->member ? take(b, PLACE_INPUT, chunk) : from_member(b, member);
    return true;
}

/* Ends a step whose result everyone in the group needs. */
static inline void share_in_group(const struct builder *b, int chunk)
{
    for (int i = 1; i < members(b, b->group); i++)
        to_member(b, (b->member + i) % members(b, b->group));
    store(b, PLACE_OUTPUT, chunk);
}

static inline void collect_in_group(const struct builder *b, int group, int pass)
{
    for (int rail = 0; rail < b->rails; rail++) {
        int chunk = chunk_of(b, group, rail, pass);
        if (rail == b->member || chunk == NO_CHUNK)
            continue;
        begin(b, chunk, 1);
        from_member(b, rail);
        store(b, PLACE_OUTPUT, chunk);
    }
}

/* ---- The generators, each in its own file ---- */

struct generator_functions {
    void (*steps)(const struct builder *b);
    struct outline (*outline)(const struct builder *b); /* with no blocks, it has the builder's */
    uint64_t (*room)(const struct builder *b);          /* see generate_room() */
};

extern const struct generator_functions ring_functions, tree_functions, level_functions, bruck_functions,
    pairwise_functions, rail_pairwise_functions;

#endif
