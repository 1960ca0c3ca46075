/* What generators are written in. Their algorithms run over groups of ranks. Inside a group everyone talks to everyone,
 * and member j of each group forms rail j, on which the ring or the tree runs. A flat algorithm is the case of one rank
 * in each group. */
#ifndef TUTTI_PLAN_VIEW_H
#define TUTTI_PLAN_VIEW_H

#include <assert.h>

#include "plan/generate.h"

/* One block of one rank, while it is built. */
struct view {
    struct plan *plan;
    const struct recipe *recipe;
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

static inline int domain_of(struct cluster cluster, int rank)
{
    int low = 0;
    for (int high = cluster.domains; high - low > 1;)
        *(cluster.firsts[(low + high) / 2] <= rank ? &low : &high) = (low + high) / 2;
    return low;
}

static inline int turned(struct cluster cluster, int rank, int turn)
{
    const int *domain = &cluster.firsts[domain_of(cluster, rank)];
    return domain[0] + wrap(rank - domain[0] + turn, domain[1] - domain[0]);
}

/* Each block's flat ring turns the domains by one more, so that it leaves them through another rank's adapter. */
static inline int rank_at(const struct view *v, int group, int member)
{
    group = wrap(group, v->groups);
    return v->flat ? turned(v->recipe->cluster, group, v->block) : v->recipe->cluster.firsts[group] + member;
}

static inline int members(const struct view *v, int group)
{
    const int *firsts = &v->recipe->cluster.firsts[v->flat ? 0 : wrap(group, v->groups)];
    return v->flat ? 1 : firsts[1] - firsts[0];
}

/* Of `count` groups from `first` on, which may wrap. */
static inline int ranks_in(const struct view *v, int first, int count)
{
    const int *firsts = v->recipe->cluster.firsts, start = wrap(first, v->groups), end = start + count;
    if (v->flat)
        return count;
    return (end > v->groups ? firsts[v->groups] + firsts[end - v->groups] : firsts[end]) - firsts[start];
}

static inline int laps_of(const struct view *v)
{
    return (int)divide_up(v->widest, v->rails);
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

static inline uint64_t room_for(const struct view *v, uint64_t entries_in_block)
{
    static_assert(sizeof(struct instruction) == sizeof(struct term), "both are entries");
    return round_up(v->blocks * (entries_in_block + 1) * sizeof(struct term), PROGRAM_ALIGNMENT);
}

/* The most entries with which a group reduces a chunk on each rail and sends it on, or receives one and shares it. */
static inline uint64_t entries_in_group(const struct view *v)
{
    return 3 * (uint64_t)v->rails + v->widest;
}

/* ---- Steps ---- */

static inline void begin(const struct view *v, int chunk, int count)
{
    plan_add_step(v->plan, (struct plan_step){.count = count, .part = chunk % v->plan->chunks});
}

static inline void take(const struct view *v, enum plan_place place, int chunk)
{
    plan_from(v->plan, place, v->rank, chunk);
}

static inline void store(const struct view *v, enum plan_place place, int chunk)
{
    plan_to(v->plan, place, v->rank, chunk);
}

static inline void receive(const struct view *v, int from, int channel)
{
    plan_from(v->plan, PLACE_CHANNEL, from, channel * v->blocks + v->block);
}

static inline void send(const struct view *v, int to, int channel)
{
    plan_to(v->plan, PLACE_CHANNEL, to, channel * v->blocks + v->block);
}

/* After the sources of the step whose result holds all ranks. */
static inline void complete(const struct view *v)
{
    struct plan *plan = v->plan;
    if (!plan->overflowed && plan->steps[plan->step_count - 1].sources > 1)
        plan->steps[plan->step_count - 1].flags |= STEP_COMPLETES;
}

/* ---- Inside a group, a channel for each distance. The rails' channels come after those. ---- */

static inline void from_member(const struct view *v, int member)
{
    receive(v, rank_at(v, v->group, member), wrap(v->member - member, members(v, v->group)) - 1);
}

static inline void to_member(const struct view *v, int member)
{
    send(v, rank_at(v, v->group, member), wrap(member - v->member, members(v, v->group)) - 1);
}

static inline void from_rail(const struct view *v, int group, int channel)
{
    receive(v, rank_at(v, group, v->member), v->widest - 1 + channel);
}

static inline void to_rail(const struct view *v, int group, int channel)
{
    send(v, rank_at(v, group, v->member), v->widest - 1 + channel);
}

enum { NO_CHUNK = -1 };

/* The chunk that a rail carries for a group. Where each rank has a slice, a group with more members than there are
 * rails needs several laps. */
static inline int chunk_of(const struct view *v, int group, int rail, int lap)
{
    if (rail >= v->rails)
        return NO_CHUNK;
    if (!input_is_sliced(v->recipe->collective) && !output_is_sliced(v->recipe->collective))
        return (wrap(group, (int)v->plan->chunks / v->rails / v->blocks) * v->rails + rail) * v->blocks + v->block;
    int member = lap * v->rails + rail;
    return member < members(v, group) ? rank_at(v, group, member) * v->blocks + v->block : NO_CHUNK;
}

/* Hands each rail its chunk of the input, and begins the step that reduces this rank's. False if it has none. */
static inline bool reduce_in_group(const struct view *v, int group, int lap)
{
    for (int i = 1; i <= v->rails; i++) {
        int rail = (v->member + i) % v->rails, chunk = chunk_of(v, group, rail, lap);
        if (rail == v->member || chunk == NO_CHUNK)
            continue;
        begin(v, chunk, 1);
        take(v, PLACE_INPUT, chunk);
        to_member(v, rail);
    }
    int chunk = chunk_of(v, group, v->member, lap);
    if (chunk == NO_CHUNK)
        return false;
    begin(v, chunk, 1);
    for (int member = 0; member < members(v, v->group); member++)
        member == v->member ? take(v, PLACE_INPUT, chunk) : from_member(v, member);
    return true;
}

/* Ends a step whose result everyone in the group needs. */
static inline void share_in_group(const struct view *v, int chunk)
{
    for (int i = 1; i < members(v, v->group); i++)
        to_member(v, (v->member + i) % members(v, v->group));
    store(v, PLACE_OUTPUT, chunk);
}

static inline void collect_in_group(const struct view *v, int group, int lap)
{
    for (int rail = 0; rail < v->rails; rail++) {
        int chunk = chunk_of(v, group, rail, lap);
        if (rail == v->member || chunk == NO_CHUNK)
            continue;
        begin(v, chunk, 1);
        from_member(v, rail);
        store(v, PLACE_OUTPUT, chunk);
    }
}

/* ---- The generators of trees.c ---- */

void tree_steps(const struct view *v);
struct outline tree_outline(const struct view *v);
uint64_t tree_room(const struct view *v);
void doubling_steps(const struct view *v);
struct outline doubling_outline(const struct view *v);
uint64_t doubling_room(const struct view *v);

#endif
