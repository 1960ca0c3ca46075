/* What the plans across domains promise, proven or counted from their steps: one order of adding, traffic that keeps to
 * its rails, and few bytes on the busiest adapter. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "interpreter.h"
#include "plan/check.h"
#include "plan/compile.h"
#include "plan/generate.h"

/* cmocka has a macro of that name too. */
#undef fail
#include <cmocka.h>

#define REQUIRE(call) assert_string_equal((call) == TUTTI_OK ? "" : tutti_last_error(), "")

static int firsts[MAX_COMM_RANKS + 1];

static struct cluster equal_domains(int domains, int size)
{
    for (int domain = 0; domain <= domains; domain++)
        firsts[domain] = domain * size;
    return (struct cluster){domains, firsts};
}

static void prove(struct recipe recipe, struct plan *plan, struct flow_graph *graph)
{
    *plan = (struct plan){0};
    REQUIRE(generate(&recipe, 0, firsts[recipe.cluster.domains], plan));
    REQUIRE(plan_check(plan, graph));
    for (int rank = 0; rank < plan->ranks; rank++) {
        void *code = NULL;
        REQUIRE(plan_compile(plan, rank, &(struct program){0}, &code));
        free(code);
    }
}

/* ---- One order ---- */

static tutti_status compare_order(struct recipe recipe, const struct flow_graph *model)
{
    struct plan plan;
    struct flow_graph graph;
    prove(recipe, &plan, &graph);
    const tutti_status status =
        collective_reduces(recipe.collective) ? plan_check_order(&plan, &graph, model) : TUTTI_OK;
    flow_graph_free(&graph);
    plan_clear(&plan);
    return status;
}

static void prove_one_order(struct cluster cluster, int part, uint64_t *seed)
{
    struct plan plan;
    struct flow_graph model;
    prove((struct recipe){GENERATOR_RAIL_DOUBLING, TUTTI_ALL_REDUCE, cluster, 0, 1, part}, &plan, &model);
    for (enum generator generator = 0; generator < GENERATOR_COUNT; generator++)
        for (tutti_collective collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++)
            if (generator_follows_tree(generator) && generator_serves(generator, collective))
                REQUIRE(compare_order((struct recipe){generator, collective, cluster, (int)draw(seed, plan.ranks),
                                                      1 + (int)draw(seed, 3), part},
                                      &model));
    flow_graph_free(&model);
    plan_clear(&plan);
}

static void every_size_and_collective_adds_in_one_order(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int domains = 1; domains <= 26; domains++) {
        const int part = 1 + (int)draw(&seed, 2), smallest = 1 + (int)draw(&seed, 2), spread = 1 + (int)draw(&seed, 3);
        for (int domain = 0; domain < domains; domain++)
            firsts[domain + 1] = firsts[domain] + part * (smallest + (int)draw(&seed, spread));
        prove_one_order((struct cluster){domains, firsts}, part, &seed);
    }
    prove_one_order(equal_domains(1, 8), 4, &seed);
    prove_one_order(equal_domains(101, 1), 0,
                    &seed); /* three levels between domains, two of them with unequal groups */
}

static void another_order_is_refused(void **state)
{
    (void)state;
    struct plan plan;
    struct flow_graph model;
    struct recipe recipe = {GENERATOR_RAIL_TREE, TUTTI_ALL_REDUCE, equal_domains(3, 4), 0, 1, 0};
    prove(recipe, &plan, &model);
    recipe.part = 2;
    assert_int_equal(compare_order(recipe, &model), TUTTI_ERROR_USAGE);
    recipe.generator = GENERATOR_RAIL_RING;
    assert_int_equal(compare_order(recipe, &model), TUTTI_ERROR_USAGE);

    /* The same groups, but one of the last rank's sums has two addends swapped. */
    struct plan_step *step = &plan.steps[plan.step_count - 1];
    while (step->sources < 3)
        step--;
    struct plan_operand *sources = &plan.operands[step->first], second = sources[1];
    sources[1] = sources[2];
    sources[2] = second;
    struct flow_graph graph;
    REQUIRE(plan_check(&plan, &graph));
    assert_int_equal(plan_check_order(&plan, &graph, &model), TUTTI_ERROR_USAGE);
    assert_non_null(strstr(tutti_last_error(), "another order"));
    flow_graph_free(&graph);
    flow_graph_free(&model);
    plan_clear(&plan);
}

/* Each rank would hold back its message until the other's has come. */
static void steps_that_may_not_signal_together_are_refused(void **state)
{
    (void)state;
    struct plan plan;
    prove((struct recipe){GENERATOR_RAIL_TREE, TUTTI_ALL_REDUCE, equal_domains(1, 2), 0, 1, 0}, &plan, NULL);
    for (int rank = 0; rank < 2; rank++)
        plan.steps[plan.blocks[rank].first].flags |= STEP_DEFERS;
    assert_int_equal(plan_check(&plan, NULL), TUTTI_ERROR_USAGE);
    assert_non_null(strstr(tutti_last_error(), "deadlock"));
    plan_clear(&plan);
}

/* ---- Bytes ---- */

enum { RAILS = 8 };

/* The chunks that a rank sends to other hosts, or receives from them if that is more, as a share of its count. */
static double adapter_load(struct recipe recipe, int rank)
{
    struct plan plan = {0};
    struct outline outline = {0};
    REQUIRE(generate(&recipe, rank, rank + 1, &plan));
    plan_measure(&plan, rank / RAILS * RAILS, rank / RAILS * RAILS + RAILS, &outline);
    bool crosses = false;
    for (const struct plan_operand *each = plan.operands; each < plan.operands + plan.operand_count; each++)
        crosses |= each->rank / RAILS != rank / RAILS && each->rank % RAILS != rank % RAILS;
    assert_false(crosses);
    const double load = (double)outline.remote_sent / plan.chunks;
    plan_clear(&plan);
    return load;
}

/* What must leave or enter a host, shared by its adapters. */
static double least_load(tutti_collective collective, double hosts)
{
    return collective == TUTTI_BROADCAST || collective == TUTTI_REDUCE ? 1.0 / RAILS
           : collective == TUTTI_ALL_REDUCE                            ? 2 * (hosts - 1) / hosts / RAILS
           : collective == TUTTI_ALL_TO_ALL                            ? (hosts - 1) * RAILS
                                                                       : hosts - 1;
}

/* On 2048 hosts all groups are alike, so it looks at the root's group and at one host of some others. */
static double busiest_over_least(enum generator generator, tutti_collective collective, int hosts)
{
    const struct recipe recipe = {generator, collective, equal_domains(hosts, RAILS), 0, 4, 0};
    double most = 0;
    for (int host = 0; host < hosts; host += hosts < 1000 || host < 9 ? 1 : host - 1) {
        const double load = adapter_load(recipe, host * RAILS + host % RAILS);
        most = load > most ? load : most;
    }
    return most / least_load(collective, hosts);
}

static void large_calls_keep_to_their_rails_and_send_few_bytes(void **state)
{
    (void)state;
    static const int hosts[] = {2, 3, 16, 127, 2048};
    static const struct {
        enum generator generator;
        tutti_collective collective;
        int percent[5];
    } bounds[] = {
        {GENERATOR_RAIL_HALVING, TUTTI_ALL_REDUCE, {100, 100, 100, 125, 110}},
        {GENERATOR_RAIL_TREE, TUTTI_REDUCE_SCATTER, {100, 100, 100, 125, 100}},
        {GENERATOR_RAIL_TREE, TUTTI_ALL_GATHER, {100, 100, 100, 125, 100}},
        {GENERATOR_RAIL_PAIRWISE, TUTTI_ALL_TO_ALL, {100, 100, 100, 100, 100}},
        {GENERATOR_RAIL_PAIRWISE, TUTTI_GATHER, {100, 100, 100, 100, 100}},
        {GENERATOR_RAIL_PAIRWISE, TUTTI_SCATTER, {100, 100, 100, 100, 100}},
        {GENERATOR_RAIL_RING, TUTTI_BROADCAST, {100, 100, 100, 100, 100}},
        {GENERATOR_RAIL_HALVING, TUTTI_REDUCE, {100, 100, 115, 134, 143}},
    };
    for (size_t row = 0; row < sizeof bounds / sizeof *bounds; row++) {
        for (int i = 0; i < 5; i++) {
            const double ratio = busiest_over_least(bounds[row].generator, bounds[row].collective, hosts[i]);
            assert_in_range((int)(100 * ratio + 0.5), 100, bounds[row].percent[i]);
        }
    }
}

static void an_all_reduces_program_hardly_grows_with_the_hosts(void **state)
{
    (void)state;
    struct recipe recipe = {GENERATOR_RAIL_HALVING, TUTTI_ALL_REDUCE, equal_domains(64, RAILS), 0, MAX_TEAMS, 0};
    const uint64_t bytes = generate_room(recipe);
    recipe.cluster = equal_domains(MAX_COMM_RANKS / RAILS, RAILS);
    assert_in_range(generate_room(recipe), bytes, bytes + KIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_size_and_collective_adds_in_one_order),
        cmocka_unit_test(another_order_is_refused),
        cmocka_unit_test(steps_that_may_not_signal_together_are_refused),
        cmocka_unit_test(large_calls_keep_to_their_rails_and_send_few_bytes),
        cmocka_unit_test(an_all_reduces_program_hardly_grows_with_the_hosts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
