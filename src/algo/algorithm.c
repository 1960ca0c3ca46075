#include "algo/algorithm.h"

#include "algo/plan_set.h"

/* By id, up to FIRST_PLAN_ID. So a row repeats for each of its variants, and the last of them opens and closes it. */
#define VARIANT_ROW(constant, row, ...) &row##_algorithm,
static const struct algorithm *const rows[] = {FOR_EACH_VARIANT(VARIANT_ROW) & plan_algorithm, &nvls_algorithm,
                                               &p2p_algorithm, NULL};

tutti_status algorithms_open(struct resources *resources)
{
    tutti_status status = TUTTI_OK;
    for (const struct algorithm *const *row = rows; *row && status == TUTTI_OK; row++)
        if ((*row)->open && row[0] != row[1])
            status = (*row)->open(resources);
    return status;
}

void algorithms_close(struct resources *resources)
{
    for (const struct algorithm *const *row = rows; *row; row++)
        if ((*row)->close && row[0] != row[1])
            (*row)->close(resources);
}

uint64_t ids_in_order(const struct machine *machine)
{
    return machine_has_levels(machine) ? ids_where(generator_follows_tree) : MESH_IDS;
}

/* It is asked here, so that no source of a choice can override it. */
static bool breaks_order(const struct machine *machine, const struct call *call, const struct choice *choice)
{
    return machine->one_order && collective_reduces(call->collective) &&
           (choice->algorithm == &nvls_algorithm || choice->loaded || !(ids_in_order(machine) >> choice->id & 1));
}

const char *algorithm_try(const struct machine *machine, const struct call *call, struct choice *choice)
{
    const char *obstacle = choice->algorithm->supports(machine, call, choice);
    if (!obstacle && breaks_order(machine, call, choice))
        return "its sums would not be reproducible";
    return obstacle ? obstacle : choice->algorithm->estimate(machine, call, choice);
}

const char *algorithm_try_id(const struct machine *machine, const struct call *call, int id, struct choice *choice)
{
    *choice = (struct choice){rows[least(id, FIRST_PLAN_ID)], plan_set_loaded(machine->plans, id), .id = id};
    return algorithm_try(machine, call, choice);
}

const char *choice_name(const struct choice *choice)
{
    return choice->loaded ? choice->loaded->names[id_is_staged(choice->id)] : id_name(choice->id);
}
