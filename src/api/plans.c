/* The calls of tutti.h on plans that need no communicator. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/sized_struct.h"
#include "plan/generate.h"
#include "plan/handle.h"
#include "plan/lower.h"
#include "plan/read.h"
#include "plan/write.h"

#define AS_WORD(constant, name) " " name

tutti_status tutti_plan_load(const char *path, tutti_plan **plan)
{
    if (!path || !plan)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", __func__, path ? "plan" : "path");
    struct plan read = {0};
    tutti_status status = plan_read_file(path, &read);
    if (status == TUTTI_OK)
        status = plan_adopt(&read, plan);
    if (status == TUTTI_OK && !(*plan)->declined)
        (*plan)->declined = plan_obstacle(&(*plan)->plan, &(*plan)->graph);
    plan_clear(&read);
    return status;
}

tutti_status tutti_plan_generate(const char *algorithm, tutti_collective collective, const int *domain_sizes,
                                 int domains, int root, tutti_plan **plan)
{
    if (!algorithm || !domain_sizes || !plan)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", __func__,
                    !algorithm ? "algorithm"
                    : plan     ? "domain_sizes"
                               : "plan");
    int firsts[PLAN_MAX_RANKS + 1] = {0};
    for (int i = 0; i < domains || i == 0; i++) {
        if (domains < 1 || domain_sizes[i] < 1 || domain_sizes[i] > PLAN_MAX_RANKS - firsts[i])
            return fail(TUTTI_ERROR_ARGUMENT, "%s: each domain needs a rank, and a whole plan has at most %d", __func__,
                        PLAN_MAX_RANKS);
        firsts[i + 1] = firsts[i] + domain_sizes[i];
    }
    if (root < 0 || root >= firsts[domains])
        return fail(TUTTI_ERROR_ARGUMENT, "%s: root is %d, but the ranks are 0 to %d", __func__, root,
                    firsts[domains] - 1);
    /* In one domain, these are the steps of the mesh's form for large calls. */
    const bool mesh = domains == 1 && strcasecmp(algorithm, "mesh") == 0;
    if (mesh)
        algorithm = generator_name(GENERATOR_RAIL_RING);
    struct recipe recipe = {0, collective, {domains, firsts}, root, MAX_RINGS, 0};
    while (recipe.generator < GENERATOR_COUNT && strcasecmp(algorithm, generator_name(recipe.generator)) != 0)
        recipe.generator++;
    if (recipe.generator == GENERATOR_COUNT)
        return fail(TUTTI_ERROR_ARGUMENT,
                    "there is no built-in plan named '%.200s'; there are" FOR_EACH_GENERATOR(AS_WORD), algorithm);
    if (!tutti_collective_name(collective) || !generator_serves(recipe.generator, collective))
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s has no form for that collective",
                    mesh ? "the mesh is no plan, and rail-ring, which shows its steps,"
                         : generator_name(recipe.generator));
    struct plan made = {0};
    tutti_status status = generate(&recipe, 0, firsts[domains], &made);
    if (status == TUTTI_OK)
        status = plan_adopt(&made, plan);
    plan_clear(&made);
    return status;
}

void tutti_plan_destroy(tutti_plan *plan)
{
    plan_destroy(plan);
}

tutti_status tutti_plan_query(const tutti_plan *plan, tutti_plan_info *info)
{
    const tutti_status status =
        plan ? struct_check(__func__, "info", info) : fail(TUTTI_ERROR_ARGUMENT, "%s: plan is NULL", __func__);
    if (status != TUTTI_OK)
        return status;
    const struct plan *p = &plan->plan;
    const tutti_plan_info own = {.name = p->name,
                                 .declined = plan->declined,
                                 .collective = p->collective,
                                 .ranks = p->ranks,
                                 .root = p->root,
                                 .chunks = (int)p->chunks,
                                 .blocks = (int)p->block_count,
                                 .steps = (int)p->step_count,
                                 .min_bytes = p->min_bytes,
                                 .max_bytes = p->max_bytes};
    struct_fill(info, &own);
    return TUTTI_OK;
}

tutti_status tutti_plan_write(const tutti_plan *plan, tutti_plan_format format, char **text)
{
    if (!plan || !text || (unsigned)format > TUTTI_PLAN_SVG)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: it needs a plan, a tutti_plan_format and a place for the text",
                    __func__);
    char *written = NULL;
    size_t bytes;
    FILE *out = open_memstream(&written, &bytes);
    if (!out)
        return fail_system("cannot write %s", plan->plan.name);
    tutti_status status = plan_write(&plan->plan, format, out);
    if ((ferror(out) | fclose(out)) && status == TUTTI_OK)
        status = fail_system("cannot write %s", plan->plan.name);
    if (status == TUTTI_OK)
        *text = written;
    else
        free(written);
    return status;
}
