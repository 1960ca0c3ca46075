/* What the sweeps leave out of plans: their floating arithmetic, graphs, failures, and plans that a program brings. */
#include <string.h>

#include "collectives/call.h"

static const char *const reducing[] = {"ring-packets",          "ring-staged",         "tree-packets",
                                       "tree-staged",           "rail-ring-staged",    "rail-tree-packets",
                                       "rail-doubling-packets", "rail-doubling-staged"};

static struct call integer_call(tutti_collective collective, size_t count, const char *algorithm)
{
    return (struct call){collective, TUTTI_INT32, .count = count, .algorithm = algorithm};
}

static const char *explained(struct team *team, size_t count)
{
    tutti_choice choice = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_explain(team->comm, TUTTI_ALL_REDUCE, count, TUTTI_INT32, TUTTI_SUM, 0, &choice));
    return choice.algorithm;
}

static tutti_plan *generated(const char *name, const int *sizes, int domains)
{
    tutti_plan *plan = NULL;
    CHECK_OK(tutti_plan_generate(name, TUTTI_ALL_REDUCE, sizes, domains, 0, &plan));
    return plan;
}

/* All ranks give the same values. Any two of the type's greatest power of two would overflow, and eight times its least
 * value leaves no room to scale the inputs first. */
static void a_floating_average_neither_overflows_nor_underflows(struct team *team)
{
    static const uint64_t greatest[NO_TYPE] = {
        [TUTTI_FLOAT16] = 0x7800,        [TUTTI_FLOAT32] = 0x7f000000,   [TUTTI_FLOAT64] = UINT64_C(0x7fe) << 52,
        [TUTTI_BFLOAT16] = 0x7f00,       [TUTTI_FLOAT8_E4M3] = 0x78,     [TUTTI_FLOAT8_E5M2] = 0x78,
        [TUTTI_FLOAT8_E4M3_FNUZ] = 0x78, [TUTTI_FLOAT8_E5M2_FNUZ] = 0x7c};
    enum { COUNT = 1001 };
    for (int i = 0; i < LENGTH(reducing); i++) {
        call_force(team, reducing[i]);
        for (tutti_type type = TUTTI_FLOAT16; type <= TUTTI_FLOAT8_E5M2_FNUZ; type++) {
            const size_t width = tutti_type_size(type);
            rank_case("%s by %s", tutti_type_name(type), reducing[i]);
            for (size_t k = 0; k < COUNT; k++)
                memcpy(team->image + k * width, k % 2 ? &greatest[type] : &(uint64_t){8}, width);
            stream_copy(team->stream, team->memory, team->image, COUNT * width);
            CHECK_OK(tutti_all_reduce(team->comm, team->memory, team->memory, COUNT, type, TUTTI_AVG, team->stream));
            stream_copy(team->stream, team->download, team->memory, COUNT * width);
            stream_wait(team->stream);
            CHECK(memcmp(team->download, team->image, COUNT * width) == 0);
        }
    }
}

/* Any order of summing these is within a few roundings of the exact sum, and all ranks must agree to the bit. */
static void ranks_get_the_same_inexact_sums(struct team *team)
{
    enum { COUNT = 1000 };
    float *host = (float *)team->image, *got = (float *)team->download, first[COUNT];
    for (int i = 0; i < LENGTH(reducing); i++) {
        call_force(team, reducing[i]);
        for (int k = 0; k < COUNT; k++)
            host[k] = 1.0F / (float)(k + team->rank + 1);
        stream_copy(team->stream, team->memory, host, sizeof first);
        CHECK_OK(
            tutti_all_reduce(team->comm, team->memory, team->memory, COUNT, TUTTI_FLOAT32, TUTTI_SUM, team->stream));
        stream_copy(team->stream, got, team->memory, sizeof first);
        stream_wait(team->stream);
        memcpy(first, got, sizeof first);
        rank_broadcast(first, sizeof first, 0);
        for (int k = 0; k < COUNT; k++) {
            double exact = 0;
            for (int rank = 0; rank < team->size; rank++)
                exact += 1.0 / (k + rank + 1);
            CHECK(got[k] == first[k] && got[k] > exact * (1 - 1e-6) && got[k] < exact * (1 + 1e-6));
        }
    }
}

static void every_plan_runs_with_both_protocols(struct team *team)
{
    static const char *const names[][2] = {{"ring-packets", "ring-staged"},
                                           {"tree-packets", "tree-staged"},
                                           {"bruck-packets", "bruck-staged"},
                                           {"pairwise-packets", "pairwise-staged"},
                                           {"rail-ring-packets", "rail-ring-staged"},
                                           {"rail-tree-packets", "rail-tree-staged"},
                                           {"rail-doubling-packets", "rail-doubling-staged"},
                                           {"rail-halving-packets", "rail-halving-staged"},
                                           {"rail-pairwise-packets", "rail-pairwise-staged"}};
    for (int i = 0; i < 2 * LENGTH(names); i++) {
        call_force(team, names[i / 2][i % 2]);
        for (tutti_collective collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++) {
            tutti_choice choice = TUTTI_CHOICE_INIT;
            CHECK_OK(tutti_explain(team->comm, collective, 1, TUTTI_INT32, TUTTI_SUM, 0, &choice));
            for (size_t bytes = 300; algorithm_is_plan(choice.algorithm) && bytes < (i % 2 ? 4 * MIB : 64 * KIB);
                 bytes *= 100) {
                struct call call = call_random(team, 4 * KIB);
                call.collective = collective;
                call.op = collective_reduces(collective) ? (int)team_random(team, OP_COUNT) : 0;
                call.count =
                    bytes / reference_width(call.type) / collective_spread(team, collective) + team_random(team, 5);
                call_check(team, call);
            }
        }
    }
}

/* The first use of each plan is inside the capture. */
static void graphs_of_plans_mix_with_eager_calls(struct team *team)
{
    struct call calls[] = {integer_call(TUTTI_ALL_REDUCE, 1001, "ring-packets"),
                           integer_call(TUTTI_ALL_REDUCE, 400001, "tree-staged"),
                           integer_call(TUTTI_ALL_GATHER, 30001, "bruck-staged")};
    calls_prepare(team, calls, LENGTH(calls));
    graph_begin(team->stream);
    calls_issue(team, calls, LENGTH(calls));
    void *graph = graph_end(team->stream);
    for (uint64_t replay = 1; replay < 6; replay++) {
        for (int i = 0; i < LENGTH(calls); i++)
            call_reload(team, &calls[i], 100 * replay + (uint64_t)i);
        graph_launch(graph, team->stream);
        calls_verify(team, calls, LENGTH(calls));
        if (replay % 3)
            call_check(team, integer_call(TUTTI_ALL_REDUCE, 5003, replay % 2 ? "ring-staged" : "auto"));
    }
    graph_destroy(graph);
}

static void an_added_plan_outlives_its_handle(struct team *team)
{
    tutti_plan *plan = generated("rail-tree", (int[]){2, team->size - 2}, 2), *wrong = generated("ring", (int[]){2}, 1);
    CHECK_FAILS(tutti_comm_add_plan(team->comm, wrong), TUTTI_ERROR_ARGUMENT, "is for 2 ranks");
    const char *built_in = explained(team, 1000);
    CHECK_OK(tutti_comm_add_plan(team->comm, plan));
    tutti_plan_destroy(plan);
    tutti_plan_destroy(wrong);
    CHECK_CONTAINS(explained(team, 1000), "rail-tree");
    CHECK(explained(team, 1000) != built_in);
    for (size_t count = 1; count < 1000000; count *= 31)
        call_check(team, integer_call(TUTTI_ALL_REDUCE, count, NULL));
    call_force(team, built_in);
    CHECK_CONTAINS(explained(team, 1000), built_in);
}

static void expect_mismatch(struct team *team, const struct call *call, tutti_status returned, const char *cause)
{
    CHECK_FAILS(team_outcome(team, returned), TUTTI_ERROR_MISMATCH, cause);
    call_verify_poisoned(team, call);
}

static void different_algorithms_are_a_mismatch(struct team *team)
{
    struct call call = integer_call(TUTTI_ALL_REDUCE, 70001, team->rank ? "ring-staged" : "tree-staged");
    call_prepare(team, &call);
    expect_mismatch(team, &call, call_try(team, &call, team->stream), "the same algorithm");
}

static void different_loaded_plans_are_a_mismatch(struct team *team)
{
    tutti_plan *plan = generated(team->rank ? "ring" : "tree", &team->size, 1);
    struct call call = integer_call(TUTTI_ALL_REDUCE, 64, NULL);
    call_prepare(team, &call);
    tutti_status status =
        tutti_plan_run(team->comm, plan, call.send, call.recv, call.count, call.type, TUTTI_SUM, 0, team->stream);
    tutti_plan_destroy(plan);
    expect_mismatch(team, &call, status, "by different plans");
}

const struct test plans_tests[] = {
    {TEST(a_floating_average_neither_overflows_nor_underflows), .hosts = "aabbbcc"},
    {TEST(ranks_get_the_same_inexact_sums), .ranks = {5}, .hosts = "abcab"},
    {TEST(every_plan_runs_with_both_protocols), .ranks = {2, 8}},
    {TEST(every_plan_runs_with_both_protocols), .hosts = "aabbbcc", .heavy = true},
    {TEST(every_plan_runs_with_both_protocols), .hosts = "abaabb", .min_blocks = 2, .heavy = true},
    {TEST(every_plan_runs_with_both_protocols), .ranks = {5}, .per_process = 5, .min_blocks = 3, .max_blocks = 3},
    {TEST(graphs_of_plans_mix_with_eager_calls), .ranks = {4}, .hosts = "aabb", .only = TUTTI_BACKEND_CUDA},
    {TEST(an_added_plan_outlives_its_handle), .ranks = {5}, .hosts = "abbab"},
    {TEST(an_added_plan_outlives_its_handle), .ranks = {4}, .per_process = 4, .min_blocks = 3, .max_blocks = 3},
    {TEST(different_algorithms_are_a_mismatch), .ranks = {3}, .hosts = "abc"},
    {TEST(different_loaded_plans_are_a_mismatch), .ranks = {2}, .hosts = "ab"},
    {0},
};
