#include "select/choice.h"

#include <string.h>

#include "base/log.h"
#include "plan/switched.h"
#include "select/tuner.h"

/* Up to here a box for every peer is still large enough. The model does not know what forwarding costs a real network.
 */
enum { FEW_RANKS = 128 };

const char *chooser_way_name(const struct chooser *chooser, int way)
{
    return way < FIRST_LOADED_WAY ? way_name(way) : chooser_loaded(chooser, way)->way_names[way_is_staged(way)];
}

struct recipe chooser_recipe(const struct chooser *chooser, enum generator generator, struct question question)
{
    const int teams = chooser->domain.max_blocks * chooser->domain.block_teams;
    return (struct recipe){generator, question.collective, chooser->cluster, question.root, teams, chooser->one_order};
}

const struct outline *chooser_outline(struct chooser *chooser, tutti_collective collective, int way)
{
    if (way >= FIRST_LOADED_WAY)
        return &chooser_loaded(chooser, way)->direct.outline;
    struct outline *outline = &chooser->outlines[way_generator(way)][collective];
    if (!outline->blocks &&
        generate_outline(chooser_recipe(chooser, way_generator(way), (struct question){.collective = collective}),
                         outline) != TUTTI_OK)
        outline->chunks = 0;
    return outline->chunks ? outline : NULL;
}

static uint64_t larger_buffer(const struct chooser *chooser, struct question question)
{
    return question.bytes * slices_of(question.collective, chooser_ranks(chooser));
}

/* ---- One way ---- */

static const char *try_mesh(const struct chooser *chooser, struct question question, int way, struct schedule *schedule)
{
    if (chooser->cluster.domains > 1)
        return "the mesh works only inside a domain";
    if (cost_choose(&chooser->domain, question.collective, question.bytes, 1U << way, schedule))
        return NULL;
    return chooser->domain.size == 1                                            ? "one rank has nothing to send"
           : variant_hops(way) == 2 && !route_has_two_hops(question.collective) ? "it has no form for this collective"
                                                                                : "its packets do not fit the heap";
}

/* In one domain these would only repeat what others do. */
static bool has_only_far_steps(enum generator generator, tutti_collective collective)
{
    return generator == GENERATOR_RAIL_DOUBLING ||
           (generator == GENERATOR_RAIL_TREE && collective != TUTTI_ALL_REDUCE) ||
           (generator == GENERATOR_BRUCK && generator_serves(GENERATOR_PAIRWISE, collective));
}

uint64_t chooser_program_room(const struct chooser *chooser)
{
    uint64_t bytes = 0;
    for (enum generator generator = 0; generator < GENERATOR_COUNT; generator++)
        for (tutti_collective collective = 0; (int)collective < CHOSEN_COLLECTIVES; collective++)
            if (generator_serves(generator, collective) &&
                (chooser->cluster.domains > 1 || !has_only_far_steps(generator, collective)))
                bytes += generate_room(chooser_recipe(chooser, generator, (struct question){.collective = collective}));
    return bytes;
}

/* One algorithm fixes the order of a communicator's reductions: the mesh in one domain, and a single tree across
 * several. Each serves every size. Every source of a choice comes through here, so none can override it. */
static const char *check_reproducible(const struct chooser *chooser, tutti_collective collective, int way)
{
    const bool keeps_order = way < FIRST_PLAN_WAY || (way < FIRST_LOADED_WAY && chooser->cluster.domains > 1 &&
                                                      way_generator(way) == GENERATOR_RAIL_TREE);
    return chooser->one_order && collective_reduces(collective) && !keeps_order ? "its sums would not be reproducible"
                                                                                : NULL;
}

/* Between domains a barrier is a plan with no steps: the executor's meeting does it all. */
static const char *try_meeting(const struct chooser *chooser, int way, struct schedule *schedule)
{
    if (chooser->cluster.domains == 1 || way >= FIRST_LOADED_WAY || way_generator(way) != GENERATOR_RAIL_TREE)
        return "it has no form for this collective";
    *schedule = cost_of_meeting(&chooser->domain, chooser->cluster.domains);
    schedule->way = way;
    return NULL;
}

const char *chooser_try(struct chooser *chooser, struct question question, int way, struct schedule *schedule)
{
    if (way < FIRST_PLAN_WAY)
        return try_mesh(chooser, question, way, schedule);
    if (question.collective == TUTTI_BARRIER)
        return try_meeting(chooser, way, schedule);
    const struct plan *loaded = way >= FIRST_LOADED_WAY ? &chooser_loaded(chooser, way)->direct : NULL;
    if (loaded ? loaded->collective != (int)question.collective
               : !generator_serves(way_generator(way), question.collective))
        return "it has no form for this collective";
    if (loaded && collective_has_root(question.collective) && loaded->root != question.root)
        return "it is for another root";
    if (chooser_ranks(chooser) == 1)
        return "one rank has nothing to send";
    if (chooser->cluster.domains == 1 && !loaded && has_only_far_steps(way_generator(way), question.collective))
        return "it is for several domains";
    const char *obstacle = check_reproducible(chooser, question.collective, way);
    if (obstacle)
        return obstacle;
    const struct outline *outline = chooser_outline(chooser, question.collective, way);
    if (!outline)
        return "it has too many steps";
    obstacle = cost_of_plan(&chooser->domain, outline, question.bytes, way_is_staged(way), schedule);
    schedule->way = way;
    return obstacle;
}

static const char *object_to_loaded(const struct chooser *chooser, struct question question, int way)
{
    const struct loaded_plan *loaded = chooser_loaded(chooser, way);
    const uint64_t bytes = larger_buffer(chooser, question);
    if (!loaded->offered)
        return "it runs only when it is asked for";
    if (bytes < loaded->direct.min_bytes || bytes > loaded->direct.max_bytes)
        return "the size is outside its file's range";
    if (!(chooser->plans_allowed >> question.collective & 1) && !chooser->plans_first)
        return "NCCL_ALGO leaves it out";
    return NULL;
}

const char *chooser_objection(const struct chooser *chooser, struct question question, int way)
{
    const unsigned algorithms = chooser->algorithms[question.collective];
    if (!(chooser->protocols[question.collective] & (way_is_staged(way) ? STAGED_WAYS : ~STAGED_WAYS)))
        return "NCCL_PROTO leaves it out";
    if (way < FIRST_LOADED_WAY && !(algorithms >> way & 1))
        return "NCCL_ALGO leaves it out";
    if (way < FIRST_PLAN_WAY && (chooser->mesh_is_off || larger_buffer(chooser, question) > chooser->mesh_limit))
        return chooser->mesh_is_off ? "RCCL_MSCCLPP_ENABLE is 0" : "the size is above RCCL_MSCCLPP_THRESHOLD";
    if (way >= FIRST_LOADED_WAY)
        return object_to_loaded(chooser, question, way);
    if ((ways_of(GENERATOR_BRUCK) >> way & 1) && generator_serves(GENERATOR_PAIRWISE, question.collective) &&
        (algorithms & ways_of(GENERATOR_PAIRWISE)) && chooser_ranks(chooser) <= FEW_RANKS)
        return "with so few ranks pairwise goes first, as it sends each slice only once";
    return NULL;
}

const char *chooser_objection_to_switch(const struct chooser *chooser, tutti_collective collective,
                                        const struct schedule *schedule)
{
    if (!chooser->has_switch)
        return "it needs one domain of GPUs with multicast";
    if (!switched_serves(collective))
        return "it has no form for this collective";
    const char *obstacle = check_reproducible(chooser, collective, NVLS_WAY);
    if (obstacle || chooser->forces_nvls)
        return obstacle;
    if (schedule->reason > BY_SETTINGS || chooser->forced.end)
        return "a plan, a tuner or a table has chosen";
    if (!(chooser->nvls_allowed >> collective & 1))
        return "NCCL_ALGO leaves it out";
    if (!chooser->algorithms[collective])
        return NULL;
    return way_is_staged(schedule->way) ? NULL : "packets are quicker at this size";
}

/* ---- All ways ---- */

static bool fastest_of(struct chooser *chooser, struct question question, struct way_range ways, bool obedient,
                       struct schedule *best)
{
    bool found = false;
    for (int way = ways.first; way < ways.end; way++) {
        struct schedule candidate;
        if ((obedient && chooser_objection(chooser, question, way)) || chooser_try(chooser, question, way, &candidate))
            continue;
        if (!found || candidate.microseconds < best->microseconds)
            *best = candidate;
        found = true;
    }
    return found;
}

/* In a uniform domain the mesh goes first, whatever the model says of the plans: it promises its arithmetic. */
static bool fastest_built_in(struct chooser *chooser, struct question question, bool obedient, struct schedule *best)
{
    const struct way_range mesh = {0, FIRST_PLAN_WAY}, all = {0, FIRST_LOADED_WAY};
    return (!chooser->domain.uneven && fastest_of(chooser, question, mesh, obedient, best)) ||
           fastest_of(chooser, question, all, obedient, best);
}

static bool ask_files(struct chooser *chooser, struct question question, struct schedule *best)
{
    for (int place = 0; place < chooser->loaded_count; place++) {
        const struct way_range both = loaded_ways(place);
        const int own = both.first + !chooser->loaded[place]->direct.packets;
        if (fastest_of(chooser, question, (struct way_range){own, own + 1}, true, best) ||
            fastest_of(chooser, question, both, true, best))
            return true;
    }
    return false;
}

static void ask_table(struct chooser *chooser, struct question question, struct schedule *best)
{
    const int way = table_find(&chooser->table, question.collective, larger_buffer(chooser, question));
    if (way >= 0 && fastest_of(chooser, question, (struct way_range){way, way + 1}, true, best))
        best->reason = BY_TABLE;
}

static void ask_tuner(struct chooser *chooser, struct question question, struct schedule *best)
{
    float times[FIRST_LOADED_WAY];
    for (int way = 0; way < FIRST_LOADED_WAY; way++) {
        struct schedule schedule;
        times[way] = fastest_of(chooser, question, (struct way_range){way, way + 1}, true, &schedule)
                         ? (float)schedule.microseconds
                         : -1;
    }
    const struct advice advice =
        tuner_advise(chooser->tuner, question.collective, larger_buffer(chooser, question), times, best->way);
    if (advice.way == best->way && advice.blocks <= 0)
        return;
    const struct domain whole = chooser->domain;
    if (advice.blocks > 0)
        chooser->domain.min_blocks = chooser->domain.max_blocks =
            (int)least(greatest(advice.blocks, whole.min_blocks), whole.max_blocks);
    if (fastest_of(chooser, question, (struct way_range){advice.way, advice.way + 1}, true, best))
        best->reason = BY_TUNER;
    chooser->domain = whole;
}

/* Where the settings' algorithms cannot serve a call, their protocols may still. */
static bool fall_back(struct chooser *chooser, struct question question, struct schedule *best)
{
    const uint32_t algorithms = chooser->algorithms[question.collective];
    chooser->algorithms[question.collective] = BUILT_IN_WAYS;
    const bool found =
        fastest_built_in(chooser, question, true, best) || fastest_built_in(chooser, question, false, best);
    chooser->algorithms[question.collective] = algorithms;
    return found;
}

bool chooser_decide(struct chooser *chooser, struct question question, struct way_range forced, struct schedule *best)
{
    if (fastest_of(chooser, question, forced, true, best) || fastest_of(chooser, question, forced, false, best)) {
        best->reason = BY_PROGRAM;
        return true;
    }
    bool obeyed = true;
    if (ask_files(chooser, question, best)) {
        best->reason = BY_FILE;
    } else if ((obeyed = fastest_built_in(chooser, question, true, best))) {
        const bool narrowed =
            (chooser->algorithms[question.collective] & chooser->protocols[question.collective]) != BUILT_IN_WAYS;
        best->reason = narrowed || (best->way >= FIRST_PLAN_WAY && chooser_objection(chooser, question, ONESHOT_STAGED))
                           ? BY_SETTINGS
                           : BY_MODEL;
        ask_table(chooser, question, best);
        if (chooser->tuner)
            ask_tuner(chooser, question, best);
    } else if (!fall_back(chooser, question, best)) {
        return false;
    }
    best->passed_over = !obeyed || forced.end > forced.first;
    return true;
}

const struct schedule *chooser_pick(struct chooser *chooser, struct question question)
{
    uint64_t key = (uint64_t)question.root << 52 | question.bytes << 4 | (question.collective + 1);
    struct remembered *slot = &chooser->remembered[(key * UINT64_C(0x9e3779b97f4a7c15) >> 59) % REMEMBERED_CHOICES];
    if (slot->key == key && slot->root == question.root)
        return &slot->schedule;
    if (!chooser_decide(chooser, question, chooser->forced, &slot->schedule))
        slot->schedule = (struct schedule){0};
    slot->key = key;
    slot->root = question.root;
    if (slot->schedule.passed_over && !(chooser->told >> question.collective & 1) && chooser_ranks(chooser) > 1) {
        chooser->told |= 1 << question.collective;
        log_info(LOG_ENV | LOG_TUNING,
                 "The forced algorithm or protocol cannot serve %s of %zu bytes: falling back to %s",
                 collective_log_name(question.collective), (size_t)larger_buffer(chooser, question),
                 chooser_way_name(chooser, slot->schedule.way));
    }
    return &slot->schedule;
}

void chooser_forget(struct chooser *chooser)
{
    memset(chooser->remembered, 0, sizeof chooser->remembered);
}
