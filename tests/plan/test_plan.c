/* The generators, the checker and the lowering, with no hardware. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"
#include "interpreter.h"
#include "plan/compile.h"
#include "plan/generate.h"
#include "plan/generate/nvls.h"
#include "plan/lower.h"
#include "plan/read.h"
#include "plan/write.h"

/* cmocka has a macro of that name too. */
#undef fail
#include <cmocka.h>

#define REQUIRE(call) assert_string_equal((call) == TUTTI_OK ? "" : tutti_last_error(), "")

static void for_each_recipe(struct cluster cluster, uint64_t *seed, void (*visit)(struct recipe recipe, uint64_t *seed))
{
    const int part = (int)draw(seed, 5);
    for (enum generator generator = 0; generator < GENERATOR_COUNT; generator++) {
        for (tutti_collective collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++) {
            const int root = (int)draw(seed, cluster.firsts[cluster.domains]);
            const struct recipe recipe = {generator, collective, cluster, root, 1 + (int)draw(seed, 3), part};
            if (generator_serves(generator, collective) && generate_room(recipe))
                visit(recipe, seed);
        }
    }
}

static void build(struct recipe recipe, struct plan *plan)
{
    *plan = (struct plan){0};
    REQUIRE(generate(&recipe, 0, recipe.cluster.firsts[recipe.cluster.domains], plan));
}

static void *compile(const struct plan *plan, int rank, struct program *program)
{
    void *code = NULL;
    REQUIRE(plan_compile(plan, rank, program, &code));
    return code;
}

/* Compiling holds each rank to the outline. One rank's part, built alone, is what it is in the whole. */
static void prove(struct recipe recipe, uint64_t *seed)
{
    struct plan plan, own = {0};
    struct program program, own_program;
    build(recipe, &plan);
    REQUIRE(plan_check(&plan, NULL));
    for (int rank = 0; rank < plan.ranks; rank++)
        free(compile(&plan, rank, &program));
    const int rank = (int)draw(seed, plan.ranks);
    REQUIRE(generate(&recipe, rank, rank + 1, &own));
    void *code = compile(&plan, rank, &program), *own_code = compile(&own, rank, &own_program);
    assert_int_equal(program_bytes(program), program_bytes(own_program));
    assert_memory_equal(code, own_code, program_bytes(program));
    free(code);
    free(own_code);
    plan_clear(&plan);
    plan_clear(&own);
}

static struct cluster draw_cluster(int ranks, int largest, int *firsts, uint64_t *seed)
{
    struct cluster cluster = {0, firsts};
    for (firsts[0] = 0; firsts[cluster.domains] < ranks; cluster.domains++)
        firsts[cluster.domains + 1] = (int)least(firsts[cluster.domains] + 1 + draw(seed, largest), ranks);
    return cluster;
}

static void every_generator_is_proven_for_1_to_64_ranks(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int ranks = 1; ranks <= 64; ranks++)
        for_each_recipe((struct cluster){1, (int[]){0, ranks}}, &seed, prove);
}

static void every_generator_is_proven_on_domains_of_any_sizes(void **state)
{
    (void)state;
    uint64_t seed = 2;
    int firsts[65];
    for (int i = 0; i < 60; i++)
        for_each_recipe(draw_cluster(2 + i % 30, 2 + i % 7, firsts, &seed), &seed, prove);
    for_each_recipe((struct cluster){8, (int[]){0, 8, 16, 24, 32, 40, 48, 56, 64}}, &seed, prove);
    for_each_recipe((struct cluster){3, (int[]){0, 8, 12, 21}}, &seed, prove);
}

/* ---- Mutants ---- */

static void mutate(struct plan *plan, uint64_t *seed)
{
    const struct plan_block *block = &plan->blocks[draw(seed, plan->block_count)];
    struct plan_step *step = &plan->steps[block->first + draw(seed, block->count)], moved = *step;
    struct plan_step *other = &plan->steps[block->first + draw(seed, block->count)];
    struct plan_operand *operand = &plan->operands[step->first + draw(seed, step->sources + step->targets)];
    switch (draw(seed, 7)) {
    case 0:
        operand->index += draw(seed, 2) ? 1 : -1;
        break;
    case 1:
        operand->rank = operand->place == PLACE_CHANNEL ? (int)draw(seed, plan->ranks) : operand->rank;
        break;
    case 2:
        operand->place = operand->place == PLACE_CHANNEL ? PLACE_CHANNEL : draw(seed, 3);
        break;
    case 3:
        *step = *other;
        *other = moved;
        break;
    case 4:
        step->sources = step->targets = 0;
        break;
    case 5:
        step->first++;
        step->sources--;
        break;
    default:
        step->count++;
    }
}

static int mutants_refused, mutants_passed;

/* Whatever passes must be right in every run, and still right once it is lowered. */
static void try_mutants(struct recipe recipe, uint64_t *seed)
{
    for (int i = 0; i < 25; i++) {
        struct plan plan, direct = {0};
        struct flow_graph graph;
        build(recipe, &plan);
        plan.direct = false;
        if (i)
            mutate(&plan, seed);
        if (plan_check(&plan, &graph) == TUTTI_OK) {
            REQUIRE(plan_lower(&plan, &graph, 1 + draw(seed, 3), &direct));
            for (int run = 0; run < 8; run++)
                assert_true(interpret(run < 4 ? &plan : &direct, run % 2, seed));
            flow_graph_free(&graph);
            mutants_passed += i > 0;
        } else {
            const char *error = tutti_last_error();
            assert_int_not_equal(i, 0);
            assert_non_null(strstr(error, ": rank "));
            assert_true(strstr(error, "no step writes") || (strstr(error, ", block ") && strstr(error, ", step ")));
            mutants_refused++;
        }
        plan_clear(&plan);
        plan_clear(&direct);
    }
}

static void a_mutant_is_refused_or_right(void **state)
{
    (void)state;
    uint64_t seed = 3;
    int firsts[9];
    for (int i = 0; i < 14; i++)
        for_each_recipe(draw_cluster(2 + i % 7, i < 7 ? 8 : 3, firsts, &seed), &seed, try_mutants);
    assert_true(mutants_refused > 2 * mutants_passed && mutants_passed > 100);
}

/* One rank sends its input straight to all the others. */
static tutti_status lower_a_flat_broadcast(int ranks)
{
    struct plan plan = {.collective = TUTTI_BROADCAST, .ranks = ranks, .chunks = 1, .slots = 1, .out_of_place = true};
    for (int rank = 0; rank < ranks; rank++) {
        plan_add_block(&plan, rank, 0);
        plan_add_step(&plan, (struct plan_step){.count = 1});
        plan_from(&plan, rank ? PLACE_CHANNEL : PLACE_INPUT, 0, 0);
        plan_to(&plan, PLACE_OUTPUT, rank, 0);
        for (int peer = 1; rank == 0 && peer < ranks; peer++)
            plan_to(&plan, PLACE_CHANNEL, peer, 0);
    }
    struct plan direct;
    struct flow_graph graph;
    REQUIRE(plan_finish(&plan));
    REQUIRE(plan_check(&plan, &graph));
    const tutti_status status = plan_lower(&plan, &graph, 1, &direct);
    flow_graph_free(&graph);
    plan_clear(&direct);
    plan_clear(&plan);
    return status;
}

static void a_step_too_wide_for_the_executor_is_declined(void **state)
{
    (void)state;
    REQUIRE(lower_a_flat_broadcast(MAX_TERMS - 1));
    assert_int_equal(lower_a_flat_broadcast(MAX_TERMS), TUTTI_ERROR_UNSUPPORTED);
    assert_non_null(strstr(tutti_last_error(), "148 sources and targets"));
}

/* ---- Multicast plans ---- */

/* Returns the bytes that the rank's program takes in a store. */
static uint64_t prove_nvls(tutti_collective collective, int ranks, int root, int rank)
{
    struct plan plan;
    struct program program;
    REQUIRE(nvls_generate(collective, ranks, root, 0, ranks, &plan));
    REQUIRE(plan_check(&plan, NULL));
    free(compile(&plan, rank, &program));
    plan_clear(&plan);
    return round_up(program_bytes(program), PROGRAM_ALIGNMENT);
}

static void nvls_is_proven_and_has_room_in_any_domain(void **state)
{
    (void)state;
    for (int ranks = 2; ranks <= MAX_RANKS; ranks += ranks < 9 ? 1 : 7) {
        const int rank = ranks / 2;
        uint64_t bytes = prove_nvls(TUTTI_BROADCAST, ranks, 0, rank);
        for (tutti_collective collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++)
            bytes += nvls_serves(collective) ? prove_nvls(collective, ranks, rank, rank) : 0;
        assert_in_range(bytes, 5 * PROGRAM_ALIGNMENT, nvls_room(ranks));
    }
}

static void drop_barrier(struct plan *plan, int number)
{
    int seen = 0;
    for (struct plan_step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        if (plan->operands[step->first].place == PLACE_SIGNAL && seen++ % (int)plan->outline.depth == number)
            step->sources = 0;
}

/* Some of them only keep a call out of the window of the one before, or of the next. */
static void nvls_needs_each_of_its_barriers(void **state)
{
    (void)state;
    for (tutti_collective collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++) {
        for (int barrier = 0; nvls_serves(collective) && barrier < 2; barrier++) {
            struct plan plan;
            REQUIRE(nvls_generate(collective, 3, 1, 0, 3, &plan));
            drop_barrier(&plan, barrier);
            assert_int_equal(plan_check(&plan, NULL), TUTTI_ERROR_USAGE);
            assert_true(strstr(tutti_last_error(), "race") || strstr(tutti_last_error(), "no step is sure"));
            plan_clear(&plan);
        }
    }
}

/* A lone rank copies its input through its window. */
static tutti_status check_a_copy_through_the_window(bool has_barrier)
{
    struct plan plan;
    plan_start_direct(&plan, "copy", TUTTI_ALL_REDUCE, 1, 0, (struct outline){.chunks = 1, .scratch = 1});
    plan.multicast = true;
    plan_add_block(&plan, 0, 0);
    for (int out = 0; out < 2; out++) {
        if (out && has_barrier)
            plan_add_barrier(&plan);
        plan_add_step(&plan, (struct plan_step){.count = 1});
        plan_from(&plan, out ? PLACE_SCRATCH : PLACE_INPUT, 0, 0);
        plan_to(&plan, out ? PLACE_OUTPUT : PLACE_SCRATCH, 0, 0);
    }
    const tutti_status status = plan_check(&plan, NULL);
    plan_clear(&plan);
    return status;
}

static void only_a_barrier_orders_a_ranks_own_multicast_steps(void **state)
{
    (void)state;
    REQUIRE(check_a_copy_through_the_window(true));
    assert_int_equal(check_a_copy_through_the_window(false), TUTTI_ERROR_USAGE);
    assert_non_null(strstr(tutti_last_error(), "race"));
}

/* ---- Our own form ---- */

static void write_and_read(struct recipe recipe, uint64_t *seed)
{
    struct plan plan, read = {0};
    char *text = NULL;
    size_t bytes = 0;
    build(recipe, &plan);
    FILE *out = open_memstream(&text, &bytes);
    REQUIRE(plan_write(&plan, TUTTI_PLAN_JSON, out));
    fclose(out);
    REQUIRE(plan_read("written", text, bytes, &read));
    REQUIRE(plan_check(&read, NULL));
    assert_int_equal(plan_hash(&read), plan_hash(&plan));
    for (int i = 0; i < 20; i++) {
        char *at = &text[draw(seed, bytes)], before = *at;
        *at = "0129-\"[]{}@, x"[draw(seed, 14)];
        LLVMFuzzerTestOneInput((const uint8_t *)text, i % 5 ? bytes : draw(seed, bytes));
        *at = before;
    }
    free(text);
    plan_clear(&plan);
    plan_clear(&read);
}

static void what_is_written_reads_back_and_survives_damage(void **state)
{
    (void)state;
    uint64_t seed = 4;
    for_each_recipe((struct cluster){2, (int[]){0, 2, 5}}, &seed, write_and_read);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_generator_is_proven_for_1_to_64_ranks),
        cmocka_unit_test(every_generator_is_proven_on_domains_of_any_sizes),
        cmocka_unit_test(a_mutant_is_refused_or_right),
        cmocka_unit_test(a_step_too_wide_for_the_executor_is_declined),
        cmocka_unit_test(nvls_is_proven_and_has_room_in_any_domain),
        cmocka_unit_test(nvls_needs_each_of_its_barriers),
        cmocka_unit_test(only_a_barrier_orders_a_ranks_own_multicast_steps),
        cmocka_unit_test(what_is_written_reads_back_and_survives_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
