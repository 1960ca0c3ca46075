/* The store of programs: a rank's programs for all calls and roots fit the room that is kept for them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "interpreter.h"
#include "plan/compile.h"
#include "plan/generate.h"
#include "plan/store.h"

/* cmocka has a macro of that name too. */
#undef fail
#include <cmocka.h>

#define REQUIRE(call) assert_string_equal((call) == TUTTI_OK ? "" : tutti_last_error(), "")

enum { OFFSET = 1 << 20 };

static int firsts[MAX_COMM_RANKS + 1];

struct domain_ranks {
    int first, end;
};

static int member_of(const void *context, int rank)
{
    const struct domain_ranks *own = context;
    return rank >= own->first && rank < own->end ? rank - own->first : -1;
}

static struct program add(struct program_store *store, struct recipe recipe, int rank, bool *is_new)
{
    const int *domain = recipe.cluster.firsts;
    while (domain[1] <= rank)
        domain++;
    const struct rank_map map = {
        recipe.collective, recipe.root, NULL, member_of, &(struct domain_ranks){domain[0], domain[1]}, 0};
    struct plan plan = {0};
    struct program program;
    void *code = NULL;
    REQUIRE(generate(&recipe, rank, rank + 1, &plan));
    REQUIRE(plan_compile(&plan, rank, &program, &code));
    program = program_map_ranks(&map, program, code);
    REQUIRE(store_add(store, recipe.root, false, &program, code, is_new));
    free(code);
    plan_clear(&plan);
    return program;
}

/* Each algorithm gets a store of its own, so that it cannot borrow another's room. */
static void fill(struct recipe recipe, int rank, int root_step)
{
    const int ranks = recipe.cluster.firsts[recipe.cluster.domains];
    const uint64_t room = generate_room(recipe);
    struct program_store *store;
    REQUIRE(store_create(OFFSET, room, &store));
    uint64_t end = OFFSET;
    const bool rooted = collective_has_root(recipe.collective);
    for (recipe.root = rooted ? rank % root_step : 0; recipe.root < (rooted ? ranks : 1); recipe.root += root_step) {
        bool is_new;
        const struct program program = add(store, recipe, rank, &is_new);
        assert_int_equal(program.offset >= end, is_new);
        assert_int_equal(store_find(store, recipe.root)->root, recipe.root);
        end = greatest(end, program.offset + program_bytes(program));
    }
    assert_in_range(end, OFFSET + 1, OFFSET + room);
    store_destroy(store);
}

/* Returns the room for all. */
static uint64_t fill_all(struct cluster cluster, int rank, int root_step)
{
    uint64_t bytes = 0;
    for (enum generator generator = 0; generator < GENERATOR_COUNT; generator++) {
        for (tutti_collective collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++) {
            const struct recipe recipe = {generator, collective, cluster, 0, MAX_TEAMS, 0};
            if (!generator_serves(generator, collective) ||
                (generator == GENERATOR_RAIL_PAIRWISE && !generate_room(recipe)))
                continue;
            bytes += generate_room(recipe);
            if (generator != GENERATOR_PAIRWISE || cluster.firsts[cluster.domains] <= MAX_CHANNELS)
                fill(recipe, rank, root_step);
        }
    }
    return bytes;
}

static struct cluster equal_domains(int domains, int size)
{
    for (int domain = 0; domain <= domains; domain++)
        firsts[domain] = domain * size;
    return (struct cluster){domains, firsts};
}

static void every_rank_has_room_in_any_small_cluster(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < 40; i++) {
        const struct cluster cluster = {1 + (int)draw(&seed, 9), firsts};
        const int smallest = 1 + (int)draw(&seed, 3), spread = 1 + (int)draw(&seed, 5);
        for (int domain = 0; domain < cluster.domains; domain++)
            firsts[domain + 1] = firsts[domain] + smallest + (int)draw(&seed, spread);
        for (int rank = 0; rank < firsts[cluster.domains]; rank++)
            fill_all(cluster, rank, 1);
    }
}

static void all_roots_fit_on_1024_ranks_and_in_the_widest_domains(void **state)
{
    (void)state;
    fill_all(equal_domains(128, 8), 2, 1);
    fill_all(equal_domains(128, 8), 1021, 1);
    fill_all(equal_domains(101, 2), 201, 1);
    fill_all(equal_domains(3, MAX_RANKS), 2, 1);
    fill_all(equal_domains(3, MAX_RANKS), MAX_RANKS + 5, 1);
}

static void programs_fit_at_the_rank_limit(void **state)
{
    (void)state;
    assert_in_range(fill_all(equal_domains(MAX_COMM_RANKS / 8, 8), MAX_COMM_RANKS - 3, 4099), 1, 128 * MIB);
}

static void an_ordinary_job_needs_no_larger_store(void **state)
{
    (void)state;
    assert_int_equal(store_bytes(fill_all(equal_domains(8, 8), 0, 13)), 2 * MIB);
}

static void loaded_plans_cannot_take_the_built_in_ones_room(void **state)
{
    (void)state;
    const struct recipe ring = {GENERATOR_RING, TUTTI_ALL_REDUCE, equal_domains(256, 8), 0, MAX_TEAMS, 0};
    struct program_store *store;
    REQUIRE(store_create(0, generate_room(ring), &store));
    static uint64_t code[8 * KIB];
    struct program program = {.blocks = 1, .terms = sizeof code / (sizeof(struct term))};
    bool is_new;
    tutti_status status = TUTTI_OK;
    for (code[0] = 1; status == TUTTI_OK && code[0] < 100; code[0]++)
        status = store_add(store, code[0], true, &program, code, &is_new);
    assert_int_equal(status, TUTTI_ERROR_UNSUPPORTED);
    assert_true(code[0] * sizeof code > 512 * KIB);
    program = add(store, ring, 0, &is_new);
    assert_in_range(program.offset + program_bytes(program), 2 * MIB, store_bytes(generate_room(ring)));
    store_destroy(store);
}

/* The linker sends the store's insertions here. So many succeed before one fails; below 0, all do. */
static int insertions_left = -1;

// NOLINTBEGIN(bugprone-reserved-identifier)
void *__real_tsearch(const void *key, void **root, int (*compare)(const void *, const void *));
void *__wrap_tsearch(const void *key, void **root, int (*compare)(const void *, const void *));

void *__wrap_tsearch(const void *key, void **root, int (*compare)(const void *, const void *))
{
    const bool fails = insertions_left == 0;
    insertions_left -= insertions_left >= 0;
    return fails ? NULL : __real_tsearch(key, root, compare);
}
// NOLINTEND(bugprone-reserved-identifier)

static void a_program_is_still_new_after_memory_ran_out(void **state)
{
    (void)state;
    for (int successes = 0; successes < 2; successes++) {
        struct program_store *store;
        REQUIRE(store_create(OFFSET, 0, &store));
        const struct term code[1] = {{0}};
        struct program program = {.blocks = 1, .terms = 1};
        bool is_new = false;
        insertions_left = successes;
        assert_int_equal(store_add(store, 1, true, &program, code, &is_new), TUTTI_ERROR_SYSTEM);
        assert_null(store_find(store, 1));
        REQUIRE(store_add(store, 1, true, &program, code, &is_new));
        assert_true(is_new);
        assert_int_equal(program.offset, OFFSET);
        store_destroy(store);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rank_has_room_in_any_small_cluster),
        cmocka_unit_test(all_roots_fit_on_1024_ranks_and_in_the_widest_domains),
        cmocka_unit_test(programs_fit_at_the_rank_limit),
        cmocka_unit_test(an_ordinary_job_needs_no_larger_store),
        cmocka_unit_test(loaded_plans_cannot_take_the_built_in_ones_room),
        cmocka_unit_test(a_program_is_still_new_after_memory_ran_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
