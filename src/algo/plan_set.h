/* The plans that a machine can run: those of the generators, and those that it has loaded. A loaded plan is copied, and
 * keeps its ids and its address as long as the set. The selector owns the set. */
#ifndef TUTTI_ALGO_PLAN_SET_H
#define TUTTI_ALGO_PLAN_SET_H

#include "algo/ids.h"
#include "algo/machine.h"

struct loaded_plan {
    struct plan direct;
    struct plan multicast; /* zeros unless it runs in the switch */
    uint64_t hash;
    bool offered;                        /* it serves the sizes that it asks for, without being forced */
    char names[2][PLAN_NAME_BYTES + 16]; /* as packets, and staged */
};

/* Destroying NULL is allowed. */
tutti_status plan_set_create(struct plan_set **set);
void plan_set_destroy(struct plan_set *set);

/* Gives the plan's two ids. One that is there already is not added again. */
tutti_status plan_set_add(const struct machine *machine, const tutti_plan *plan, bool offered, struct id_range *ids);

/* The id after the last loaded plan's. */
int plan_set_end(const struct plan_set *set);

/* NULL for a built-in id. */
const struct loaded_plan *plan_set_loaded(const struct plan_set *set, int id);

/* False where, in one domain, the generator would only repeat what another does. */
bool plan_set_includes(const struct machine *machine, enum generator generator, tutti_collective collective);

struct recipe plan_set_recipe(const struct machine *machine, enum generator generator, tutti_collective collective);

/* It is worked out when it is first needed. NULL if the plan is too large to build. */
const struct outline *plan_set_outline(const struct machine *machine, enum generator generator,
                                       tutti_collective collective);

/* Bytes that hold all the programs that a rank could need for the built-in plans, in any calls with any roots. */
uint64_t plan_set_room(const struct machine *machine);

#endif
