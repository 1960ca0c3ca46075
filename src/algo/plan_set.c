#include "algo/plan_set.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/log.h"
#include "plan/generate/nvls.h"
#include "plan/handle.h"
#include "plan/lower.h"
#include "plan/lower_multicast.h"

enum { MAX_LOADED_PLANS = 4096 };

struct plan_set {
    struct loaded_plan **loaded;
    int count;
    struct outline outlines[GENERATOR_COUNT][COLLECTIVE_COUNT]; /* zeros until they are needed */
};

tutti_status plan_set_create(struct plan_set **set)
{
    return (*set = calloc(1, sizeof **set)) ? TUTTI_OK : fail_system("cannot allocate a set of plans");
}

static void free_loaded(struct loaded_plan *entry)
{
    plan_clear(&entry->direct);
    plan_clear(&entry->multicast);
    free(entry);
}

void plan_set_destroy(struct plan_set *set)
{
    if (!set)
        return;
    for (int place = 0; place < set->count; place++)
        free_loaded(set->loaded[place]);
    free(set->loaded);
    free(set);
}

/* ---- Loaded plans ---- */

static tutti_status lower_for_switch(const tutti_plan *plan, struct plan *multicast)
{
    const tutti_status status = plan_lower_multicast(&plan->plan, &plan->graph, multicast);
    if (status != TUTTI_ERROR_UNSUPPORTED)
        return status;
    log_alert("%s is too large for the switch's kernel, so it runs with plain loads and stores: %s", plan->plan.name,
              tutti_last_error());
    plan_clear(multicast);
    return TUTTI_OK;
}

static tutti_status lower(const struct machine *machine, const tutti_plan *plan, struct loaded_plan *entry)
{
    const struct domain *domain = &machine->domain;
    const struct plan *source = &plan->plan;
    if (plan->declined)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s is declined: %s", source->name, plan->declined);
    if (source->needs_switch && !machine->has_switch)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s is declined: it needs switch channels (NVLS), which these ranks lack",
                    source->name);
    tutti_status status = plan_lower(source, &plan->graph, domain->max_blocks * domain->block_teams, &entry->direct);
    if (status == TUTTI_OK && source->needs_switch)
        status = lower_for_switch(plan, &entry->multicast);
    if (status != TUTTI_OK)
        return status;
    /* Its file does not say where the ranks lie, so the model assumes the worst. */
    if (machine->cluster.domains > 1) {
        struct outline *outline = &entry->direct.outline;
        outline->remote_hops = outline->hops;
        outline->remote_sent = outline->sent;
    }
    if (entry->direct.ranks_differ)
        log_alert("the ranks of %s reduce one chunk in different orders, so floating results may differ between them",
                  source->name);
    entry->hash = plan->hash;
    for (int staged = 0; staged < 2; staged++)
        snprintf(entry->names[staged], sizeof entry->names[staged], "%s-%s", source->name,
                 staged ? "staged" : "packets");
    log_info(LOG_INIT | LOG_TUNING, "MSCCL: loaded plan %s: %s on %d ranks for %" PRIu64 " to %" PRIu64 " Bytes",
             source->path ? source->path : source->name, collective_log_name(source->collective), source->ranks,
             source->min_bytes, source->max_bytes);
    return TUTTI_OK;
}

static tutti_status append(const struct machine *machine, const tutti_plan *plan)
{
    struct plan_set *set = machine->plans;
    if (set->count == MAX_LOADED_PLANS)
        return fail(TUTTI_ERROR_USAGE, "a communicator can load at most %d plans", MAX_LOADED_PLANS);
    struct loaded_plan **list = reallocarray(set->loaded, set->count + 1, sizeof *list);
    set->loaded = list ? list : set->loaded;
    struct loaded_plan *entry = list ? calloc(1, sizeof *entry) : NULL;
    if (!entry)
        return fail_system("cannot allocate a plan");
    const tutti_status status = lower(machine, plan, entry);
    if (status == TUTTI_OK)
        list[set->count++] = entry;
    else
        free_loaded(entry);
    return status;
}

tutti_status plan_set_add(const struct machine *machine, const tutti_plan *plan, bool offered, struct id_range *ids)
{
    const struct plan_set *set = machine->plans;
    if (plan->plan.ranks != machine_ranks(machine))
        return fail(TUTTI_ERROR_ARGUMENT, "%s is for %d ranks, but the communicator has %d", plan->plan.name,
                    plan->plan.ranks, machine_ranks(machine));
    int place = 0;
    while (place < set->count &&
           (set->loaded[place]->hash != plan->hash || strcmp(set->loaded[place]->direct.name, plan->plan.name) != 0))
        place++;
    const tutti_status status = place < set->count ? TUTTI_OK : append(machine, plan);
    if (status != TUTTI_OK)
        return status;
    set->loaded[place]->offered |= offered;
    *ids = (struct id_range){FIRST_LOADED_ID + 2 * place, FIRST_LOADED_ID + 2 * place + 2};
    return TUTTI_OK;
}

int plan_set_end(const struct plan_set *set)
{
    return FIRST_LOADED_ID + 2 * set->count;
}

const struct loaded_plan *plan_set_loaded(const struct plan_set *set, int id)
{
    return id < FIRST_LOADED_ID ? NULL : set->loaded[(id - FIRST_LOADED_ID) / 2];
}

/* ---- Built-in plans ---- */

bool plan_set_includes(const struct machine *machine, enum generator generator, tutti_collective collective)
{
    if (machine->cluster.domains > 1)
        return true;
    if (generator == GENERATOR_RAIL_TREE || generator == GENERATOR_RAIL_DOUBLING)
        return machine->domain.part > 1 || (generator == GENERATOR_RAIL_TREE && collective == TUTTI_ALL_REDUCE);
    return generator == GENERATOR_RAIL_RING ? collective != TUTTI_BROADCAST
           : generator == GENERATOR_BRUCK   ? !generator_serves(GENERATOR_PAIRWISE, collective)
                                            : !generator_keeps_to_rails(generator);
}

struct recipe plan_set_recipe(const struct machine *machine, enum generator generator, tutti_collective collective)
{
    const int teams = machine->domain.max_blocks * machine->domain.block_teams;
    return (struct recipe){generator, collective, machine->cluster, 0, teams, machine->domain.part};
}

const struct outline *plan_set_outline(const struct machine *machine, enum generator generator,
                                       tutti_collective collective)
{
    struct outline *outline = &machine->plans->outlines[generator][collective];
    if (!outline->blocks && generate_outline(plan_set_recipe(machine, generator, collective), outline) != TUTTI_OK)
        outline->chunks = 0;
    return outline->chunks ? outline : NULL;
}

uint64_t plan_set_room(const struct machine *machine)
{
    uint64_t bytes = nvls_room(machine->domain.size);
    for (enum generator generator = 0; generator < GENERATOR_COUNT; generator++)
        for (tutti_collective collective = 0; (int)collective < COLLECTIVE_COUNT; collective++)
            if (generator_serves(generator, collective) && plan_set_includes(machine, generator, collective))
                bytes += generate_room(plan_set_recipe(machine, generator, collective));
    return bytes;
}
