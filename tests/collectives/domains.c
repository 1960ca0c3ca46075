/* What only several domains have: partial results that cross a network, ranks that never exchange data, and more ranks
 * than a domain holds. The other files' tests run across hosts too, where their entries name some. */
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "collectives/call.h"

#define CHECK_ENDS(team, call, status, part) \
    CHECK_FAILS(team_outcome(team, call_try(team, call, (team)->stream)), status, part)

static const char *explained(struct team *team, tutti_collective collective, size_t count)
{
    tutti_choice choice = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_explain(team->comm, collective, count, TUTTI_FLOAT32, TUTTI_SUM, 0, &choice));
    return choice.algorithm;
}

/* Otherwise every test here would pass in one domain. */
static void played_hosts_are_domains(struct team *team)
{
    call_force(team, "mesh");
    CHECK(!strstr(explained(team, TUTTI_ALL_REDUCE, 100), "mesh"));
    call_force(team, "auto");
    CHECK_CONTAINS(explained(team, TUTTI_ALL_REDUCE, 100), "rail-doubling");
}

/* ---- Arithmetic ---- */

enum { COLUMNS = 61 };

/* Of such different sizes that another order of adding gives other bits. */
static float inexact_value(int rank, size_t column)
{
    const uint64_t random = mix((uint64_t)rank, column % COLUMNS);
    return (float)(random % 2000001) / 7.0F / (float)(1 << (random >> 32) % 12) * (random >> 48 & 1 ? 1.0F : -1.0F);
}

/* Element i of the send buffer is in column first + i. Returns what this rank got, and sets its first column. */
static const float *reduce_columns(struct team *team, tutti_collective collective, size_t count, tutti_op op,
                                   size_t *first)
{
    const size_t total = count * collective_spread(team, collective);
    float *host = (float *)team->image, *send = (float *)team->memory, *recv = send + total;
    for (size_t i = 0; i < total; i++)
        host[i] = inexact_value(team->rank, *first + i);
    stream_copy(team->stream, send, host, total * sizeof *host);
    if (collective == TUTTI_ALL_REDUCE)
        CHECK_OK(tutti_all_reduce(team->comm, send, recv, count, TUTTI_FLOAT32, op, team->stream));
    else if (collective == TUTTI_REDUCE_SCATTER)
        CHECK_OK(tutti_reduce_scatter(team->comm, send, recv, count, TUTTI_FLOAT32, op, team->stream));
    for (int root = 0; collective == TUTTI_REDUCE && root < team->size; root++)
        CHECK_OK(tutti_reduce(team->comm, send, recv, count, TUTTI_FLOAT32, op, root, team->stream));
    stream_copy(team->stream, team->download, recv, count * sizeof *host);
    stream_wait(team->stream);
    *first += collective == TUTTI_REDUCE_SCATTER ? (size_t)team->rank * count : 0;
    return (const float *)team->download;
}

/* The FNUZ types borrow the values of the other 8-bit floats. */
static tutti_type type_of_values(tutti_type type)
{
    return type == TUTTI_FLOAT8_E4M3_FNUZ || type == TUTTI_FLOAT8_E5M2_FNUZ ? type - 2 : type;
}

/* Element i of the send buffer is in column `*first` + i. Returns what this rank got, and sets its first column. */
static const char *reduce_values(struct team *team, const struct call *call, size_t *first)
{
    const tutti_type values = type_of_values(call->type);
    const size_t width = reference_width(values), bytes = call->count * width;
    const size_t spread = collective_spread(team, call->collective), own = spread > 1 ? (size_t)team->rank : 0;
    char *send = team->memory + (call->misaligned ? width * (size_t)(1 + team->rank) : 0);
    char *recv = send + (call->in_place ? own : spread) * bytes;
    write_values(team, team->image, values, team->rank, *first, call->count * spread);
    stream_copy(team->stream, send, team->image, bytes * spread);
    tutti_op op = call->op;
    const uint64_t scale = reference_scale(values, team->rank);
    if (call->op == SCALED_NOW)
        CHECK_OK(tutti_op_create_scaled_sum(team->comm, &scale, call->type, TUTTI_SCALE_NOW, &op));
    if (call->collective == TUTTI_REDUCE)
        CHECK_OK(tutti_reduce(team->comm, send, recv, call->count, call->type, op, call->root, team->stream));
    else
        CHECK_OK((call->collective == TUTTI_ALL_REDUCE ? tutti_all_reduce : tutti_reduce_scatter)(
            team->comm, send, recv, call->count, call->type, op, team->stream));
    stream_copy(team->stream, team->download, recv, bytes);
    stream_wait(team->stream);
    if (call->op == SCALED_NOW)
        CHECK_OK(tutti_op_destroy(team->comm, op));
    *first += own * call->count;
    return team->download;
}

/* Draws all but the type and the operator, and tries to force an algorithm. `expected` has each column's result. */
static void check_drawn_reduction(struct team *team, struct call call, const char *expected, const char *settings)
{
    static const tutti_collective collectives[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_REDUCE};
    static const char *const algorithms[] = {"auto",
                                             "auto",
                                             "ring",
                                             "tree",
                                             "bruck",
                                             "rail-ring",
                                             "rail-tree-staged",
                                             "rail-doubling",
                                             "rail-halving",
                                             "mesh-twoshot-staged",
                                             "nvls"};
    const size_t width = tutti_type_size(call.type), bytes = (size_t)8 << 2 * team_random(team, 9);
    call.collective = collectives[team_random(team, LENGTH(collectives))];
    call.count = 1 + (bytes + team_random(team, bytes)) / width / collective_spread(team, call.collective);
    call.root = (int)team_random(team, (size_t)team->size);
    call.in_place = team_random(team, 2);
    call.misaligned = team_random(team, 2);
    call.algorithm = algorithms[team_random(team, LENGTH(algorithms))];
    size_t first = team_random(team, PERIOD), wrong = 0;
    rank_case("%s: %s %s %s, count %zu, root %d, from column %zu, as %s", settings,
              tutti_collective_name(call.collective), tutti_type_name(call.type), reference_op_name(call.op),
              call.count, call.root, first, call.algorithm);
    call_force(team, call.algorithm);
    /* The emulated switch adds in rank order, so its results would not give it away. */
    CHECK(strcmp(explained(team, call.collective, call.count), "nvls") != 0);
    const char *got = reduce_values(team, &call, &first);
    for (size_t i = 0; i < call.count && (call.collective != TUTTI_REDUCE || team->rank == call.root); i++)
        wrong += memcmp(got + i * width, expected + (first + i) % PERIOD * width, width) != 0;
    CHECK_EQUAL(wrong, 0);
}

/* A column's result has the same bits in every call, whatever else is asked for. Where the order does not matter, or in
 * one domain, they are the reference's. */
static void reproducible_results_depend_only_on_the_values(struct team *team)
{
    static const char *const settings[][4][2] = {
        {{"TUTTI_REPRODUCIBLE", "1"}, {"NCCL_PROTO", "LL"}},
        {{"NCCL_ALGO", "tree;allreduce:tree"}, {"RCCL_MSCCL_FORCE_ENABLE", "1"}},
        {{"TUTTI_REPRODUCIBLE", "1"}, {"NCCL_ALGO", "Ring,NVLS"}, {"NCCL_NVLS_ENABLE", "1"}, {"TUTTI_TEST_NVLS", "1"}},
    };
    enum { OPS = SCALED_NOW + 1, ROW = PERIOD * sizeof(uint64_t) };
    char *expected = malloc((size_t)NO_TYPE * OPS * ROW);
    CHECK(expected);
    for (int turn = 0; turn < LENGTH(settings); turn++) {
        for (int i = 0; i < LENGTH(*settings) && settings[turn][i][0]; i++)
            setenv(settings[turn][i][0], settings[turn][i][1], 1);
        team_reconnect(team);
        tutti_plan *plan;
        CHECK_OK(tutti_plan_generate("ring", TUTTI_ALL_REDUCE, &team->size, 1, 0, &plan));
        CHECK_OK(tutti_comm_add_plan(team->comm, plan));
        tutti_plan_destroy(plan);
        for (int i = 0; i < NO_TYPE * OPS; i++) {
            const struct call call = {TUTTI_ALL_REDUCE, i / OPS, i % OPS, .count = PERIOD};
            const bool exact = !reference_is_float(call.type) || call.op == TUTTI_MIN || call.op == TUTTI_MAX;
            char *row = expected + (size_t)i * ROW;
            if (turn == 0 && type_of_values(call.type) == call.type && (exact || !team->across_hosts))
                write_results(team, row, call.type, call.op, 0, PERIOD);
            else if (turn == 0)
                memcpy(row, reduce_values(team, &call, &(size_t){0}), PERIOD * tutti_type_size(call.type));
            if (!exact || i % LENGTH(settings) == turn)
                check_drawn_reduction(team, call, row, settings[turn][1][0]);
        }
        for (int i = 0; i < LENGTH(*settings) && settings[turn][i][0]; i++)
            unsetenv(settings[turn][i][0]);
    }
    free(expected);
}

/* Of domains of 2, 3 and 2 ranks: each domain's sum is rounded to `partial`, and then their sum to the type. */
static uint64_t sum_of_domains(tutti_type type, tutti_type partial, size_t column)
{
    static const int firsts[] = {0, 2, 5, 7};
    float total = -0.0F;
    for (int domain = 0; domain < 3; domain++) {
        float sum = -0.0F;
        for (int rank = firsts[domain]; rank < firsts[domain + 1]; rank++)
            sum += (float)reference_float(type, reference_value(type, rank, column));
        total += (float)reference_float(partial, reference_element(partial, sum));
    }
    return reference_element(type, total);
}

static void sums_follow_the_tree_by_default(struct team *team)
{
    static const tutti_collective collectives[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_REDUCE};
    for (tutti_type type = TUTTI_FLOAT16; type <= TUTTI_FLOAT8_E5M2; type += 1 + (type == TUTTI_FLOAT32)) {
        const size_t width = tutti_type_size(type);
        uint64_t expected[PERIOD];
        for (size_t column = 0; column < PERIOD; column++)
            expected[column] = sum_of_domains(type, width == 1 ? TUTTI_BFLOAT16 : type, column);
        for (int i = 0; i < 2 * LENGTH(collectives); i++) {
            struct call call = {collectives[i / 2], type, TUTTI_SUM, .root = 2 + i % 2, .misaligned = type % 2};
            call.count = (i % 2 ? 700001 : 1501) / width / collective_spread(team, call.collective);
            rank_case("%s of %zu %s", tutti_collective_name(call.collective), call.count, tutti_type_name(type));
            /* In this form another rank adds up the root's domain, and the root passes that partial result on. */
            call_force(team, call.collective == TUTTI_REDUCE && i % 2 ? "rail-tree" : "auto");
            size_t first = 0, wrong = 0;
            const char *got = reduce_values(team, &call, &first);
            for (size_t k = 0; k < call.count && (call.collective != TUTTI_REDUCE || team->rank == call.root); k++)
                wrong += memcmp(got + k * width, &expected[(first + k) % PERIOD], width) != 0;
            CHECK_EQUAL(wrong, 0);
        }
    }
}

/* It has the bits of the same algorithm's sum, divided once. */
static void an_average_is_the_sum_over_the_rank_count(struct team *team)
{
    static const tutti_collective collectives[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_REDUCE};
    for (int i = 0; tutti_algorithm_name(i / LENGTH(collectives)); i++) {
        const tutti_collective collective = collectives[i % LENGTH(collectives)];
        call_force(team, tutti_algorithm_name(i / LENGTH(collectives)));
        rank_case("%s by %s", tutti_collective_name(collective), tutti_algorithm_name(i / LENGTH(collectives)));
        float sums[COLUMNS];
        memcpy(sums, reduce_columns(team, collective, COLUMNS, TUTTI_SUM, &(size_t){0}), sizeof sums);
        const float *averages = reduce_columns(team, collective, COLUMNS, TUTTI_AVG, &(size_t){0});
        for (int k = 0; k < COLUMNS; k++)
            CHECK(averages[k] == sums[k] / (float)team->size);
    }
}

/* Each input is scaled once, by its own rank's factor, however many hops it takes. */
static void floating_scaled_sums_are_right(struct team *team)
{
    static const tutti_collective collectives[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_REDUCE};
    const float scale = 1.0F + (float)team->rank;
    tutti_op op;
    CHECK_OK(tutti_op_create_scaled_sum(team->comm, &scale, TUTTI_FLOAT32, TUTTI_SCALE_NOW, &op));
    for (int i = 0; tutti_algorithm_name(i / LENGTH(collectives)); i++) {
        size_t first = 0;
        call_force(team, tutti_algorithm_name(i / LENGTH(collectives)));
        rank_case("%s", tutti_algorithm_name(i / LENGTH(collectives)));
        const float *got = reduce_columns(team, collectives[i % LENGTH(collectives)], COLUMNS, op, &first);
        for (size_t k = 0; k < COLUMNS; k++) {
            double error = got[k], size = 0;
            for (int rank = 0; rank < team->size; rank++) {
                const double term = (1.0 + rank) * inexact_value(rank, first + k);
                error -= term;
                size += term < 0 ? -term : term;
            }
            CHECK(error <= size * 1e-6 && -error <= size * 1e-6);
        }
    }
    CHECK_OK(tutti_op_destroy(team->comm, op));
}

/* ---- Messages ---- */

/* Both ends of a pair borrow slots of different sizes, as rank 0 has more large messages than the others. In place, and
 * between plans that use the same slots. */
static void wide_messages_share_the_boxes(struct team *team)
{
    for (uint64_t seed = 1; seed <= (SANITIZED ? 1 : 3); seed++) {
        struct call calls[2 * RANKS_MAX];
        int count = 0;
        for (int peer = 0; peer < team->size; peer++) {
            if ((peer == 0) != (team->rank == 0)) {
                calls[count++] = call_send(peer, 600011, seed);
                calls[count++] = call_recv(peer, 600011, seed);
            }
        }
        team_rewind(team);
        calls_prepare(team, calls, count);
        calls_issue_grouped(team, calls, count);
        call_check(team, (struct call){TUTTI_BROADCAST, TUTTI_INT32, .root = 1, .count = 700001, .seed = seed});
        calls_verify(team, calls, count);
        team_rewind(team);
        call_check(team,
                   (struct call){TUTTI_ALL_TO_ALL_V, TUTTI_INT32, .count = 600011, .in_place = seed % 2, .seed = seed});
    }
}

/* ---- Faults that a rank's neighbours cannot show it ---- */

/* In a ring, rank 0 hears only from the last rank. */
static struct call prepare_ring(struct team *team)
{
    struct call call = call_all_reduce(1000);
    call.algorithm = "ring";
    call_check(team, call);
    call_prepare(team, &call);
    stream_wait(team->stream);
    rank_barrier();
    return call;
}

/* Ranks 0 and 2 differ, and all that lie between them stay away. */
static void a_mismatch_needs_no_rank_between(struct team *team)
{
    struct call call = prepare_ring(team);
    call.count -= team->rank == 2;
    if (team->rank == 0 || team->rank == 2)
        CHECK_ENDS(team, &call, TUTTI_ERROR_MISMATCH, "count 999");
}

static void a_timeout_names_the_absent_rank(struct team *team)
{
    team->options.timeout = team->rank == 0 ? 2 : team->options.timeout;
    team_reconnect(team);
    const struct call call = prepare_ring(team);
    if (team->rank != 2)
        CHECK_ENDS(team, &call, team->rank ? TUTTI_ERROR_PEER : TUTTI_ERROR_TIMEOUT, "for rank 2");
}

/* Nobody polls the dead rank 1, for the next one never comes. */
static void a_death_ends_a_call_that_waits_for_another(struct team *team)
{
    const struct call call = prepare_ring(team);
    if (team->rank == 1) {
        rank_sleep(0.3);
        rank_die(SIGKILL);
    }
    atomic_int *failed = rank_shared();
    if (team->rank != 2) {
        CHECK_ENDS(team, &call, TUTTI_ERROR_PEER, "rank 1");
        call_verify_poisoned(team, &call);
        ++*failed;
    }
    while (*failed < team->size - 2)
        rank_sleep(0.01);
}

/* The receiver reads the message only once it has long known that the sender is gone. */
static void a_rank_that_did_its_part_may_exit(struct team *team)
{
    call_check(team, call_all_reduce(300007));
    if (team->rank == 0) {
        call_check(team, call_send(1, 50000, 1));
        rank_die(0);
    }
    rank_sleep(0.8);
    if (team->rank == 1)
        call_check(team, call_recv(0, 50000, 1));
    call_check(team, team->rank == 1 ? call_send(2, 900001, 2) : call_recv(1, 900001, 2));
    CHECK_OK(tutti_comm_status(team->comm));
}

static double seconds_of_processor(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static void an_idle_proxy_sleeps(struct team *team)
{
    check_usable(team);
    const double before = seconds_of_processor();
    rank_sleep(0.5);
    CHECK(seconds_of_processor() - before < 0.1);
    check_usable(team);
}

/* ---- Size ---- */

/* Its uneven all-to-all and its group need several launches. */
static void more_ranks_than_a_domain_holds(struct team *team)
{
    for (tutti_collective collective = 0; collective <= TUTTI_BARRIER; collective++)
        call_check(team, (struct call){collective, TUTTI_INT32, .root = team->size - 1, .count = 301,
                                       .in_place = collective % 2});
    call_check(team, (struct call){TUTTI_ALL_TO_ALL_V, TUTTI_INT8, .count = 301, .in_place = true});
    tutti_plan *plan;
    CHECK_OK(tutti_plan_generate("tree", TUTTI_ALL_REDUCE, &team->size, 1, 0, &plan));
    CHECK_OK(tutti_comm_add_plan(team->comm, plan));
    tutti_plan_destroy(plan);
    check_usable(team);
    struct call calls[2 * RANKS_MAX];
    for (int peer = 0; peer < team->size; peer++) {
        calls[peer] = call_recv(peer, (size_t)peer + 1, 1);
        calls[team->size + peer] = call_send(peer, (size_t)team->rank + 1, 1);
    }
    calls_prepare(team, calls, 2 * team->size);
    calls_issue_grouped(team, calls, 2 * team->size);
    calls_verify(team, calls, 2 * team->size);
}

/* The reference's columns would take longer than the calls. */
static void check_sum_of_ranks(tutti_comm *comm)
{
    const int rank = tutti_comm_rank(comm), size = tutti_comm_size(comm);
    int32_t values[1000];
    for (int i = 0; i < LENGTH(values); i++)
        values[i] = rank + i;
    CHECK_OK(tutti_all_reduce(comm, values, values, LENGTH(values), TUTTI_INT32, TUTTI_SUM, NULL));
    for (int i = 0; i < LENGTH(values); i++)
        CHECK_EQUAL(values[i], size * (size - 1) / 2 + size * i);
}

/* Calls share a program where only the root differs. With domains so unequal, slices take several passes. */
static void every_root_and_pass_is_reached(struct team *team)
{
    static const struct call calls[] = {
        {TUTTI_BROADCAST, .algorithm = "ring"},      {TUTTI_REDUCE, .algorithm = "ring"},
        {TUTTI_BROADCAST, .algorithm = "rail-tree"}, {TUTTI_REDUCE, .algorithm = "rail-tree"},
        {TUTTI_BROADCAST, .algorithm = "rail-ring"}, {TUTTI_REDUCE, .algorithm = "rail-doubling"},
        {TUTTI_GATHER, .algorithm = "pairwise"},     {TUTTI_SCATTER, .algorithm = "pairwise"},
        {TUTTI_GATHER, .algorithm = "bruck"},        {TUTTI_SCATTER, .algorithm = "bruck"},
    };
    for (int i = 0; i < LENGTH(calls) * team->size; i++) {
        const struct call *call = &calls[i / team->size];
        call_check(team, (struct call){call->collective, TUTTI_INT32, .root = i % team->size, .count = 301,
                                       .in_place = i % 2, .algorithm = call->algorithm});
    }
    for (int large = 0; large < 2; large++) {
        const size_t count = large ? 50021 : 301;
        call_check(team, (struct call){TUTTI_REDUCE_SCATTER, TUTTI_INT32, TUTTI_AVG, .count = count, .in_place = large,
                                       .algorithm = "rail-tree"});
        call_check(team, (struct call){TUTTI_ALL_TO_ALL, TUTTI_INT32, .count = count, .in_place = large,
                                       .algorithm = "bruck"});
    }
}

/* So many domains make two levels between them, with groups of two sizes, and slices that two blocks share out. */
static void a_tree_of_several_levels_is_right(struct team *team)
{
    static const char *const algorithms[] = {"rail-doubling", "rail-tree-packets", "rail-tree-staged", "rail-halving"};
    static const tutti_collective collectives[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE, TUTTI_REDUCE_SCATTER,
                                                   TUTTI_ALL_GATHER};
    for (int i = 0; i < LENGTH(algorithms) * LENGTH(collectives); i++)
        call_check(team, (struct call){collectives[i % LENGTH(collectives)], TUTTI_INT32, .root = i % team->size,
                                       .count = i % 3 ? 301 : 20011, .in_place = i % 2,
                                       .algorithm = algorithms[i / LENGTH(collectives)]});
}

/* The last root needs more than a byte. */
static void hundreds_of_ranks_reduce_and_split(struct team *team)
{
    check_sum_of_ranks(team->comm);
    int32_t root = team->rank;
    CHECK_OK(tutti_broadcast(team->comm, &root, &root, 1, TUTTI_INT32, team->size - 1, NULL));
    CHECK_EQUAL(root, team->size - 1);
    CHECK(team_info(team).memory <= 40 * MIB);
    tutti_comm *child;
    CHECK_OK(tutti_comm_split(team->comm, team->rank % 2, -team->rank, NULL, &child));
    CHECK_EQUAL(tutti_comm_rank(child), (team->size - 1 - team->rank) / 2);
    check_sum_of_ranks(child);
    CHECK_OK(tutti_comm_destroy(child));
}

#define LARGE .only = TUTTI_BACKEND_CPU, .heavy = true, .memory = MIB

const struct test domains_tests[] = {
    {TEST(played_hosts_are_domains), .hosts = "abab"},
    {TEST(reproducible_results_depend_only_on_the_values), .ranks = {3}, .hosts = "aabbcc"},
    {TEST(reproducible_results_depend_only_on_the_values), .hosts = "abcdeabcaaa", .heavy = true},
    {TEST(sums_follow_the_tree_by_default), .hosts = "aabbbcc"},
    {TEST(an_average_is_the_sum_over_the_rank_count), .hosts = "aabbbcc"},
    {TEST(floating_scaled_sums_are_right), .hosts = "aabbbcc"},
    {TEST(wide_messages_share_the_boxes), .hosts = "abcd", .memory = 24 * MIB, .min_blocks = 4},
    {TEST(a_mismatch_needs_no_rank_between), .hosts = "abcd"},
    {TEST(a_timeout_names_the_absent_rank), .hosts = "abcde", .heavy = true},
    {TEST(an_idle_proxy_sleeps), .hosts = "ab"},
    {TEST(a_death_ends_a_call_that_waits_for_another), .hosts = "abcde", .deaths = true, .only = TUTTI_BACKEND_CPU},
    {TEST(a_rank_that_did_its_part_may_exit), .hosts = "abc", .deaths = true},
    {TEST(every_root_and_pass_is_reached), .hosts = "abbbbbcccccdde", .heavy = true},
    {TEST(a_tree_of_several_levels_is_right), .hosts = "abcdefghijklma", .min_blocks = 2, .heavy = true},
    {TEST(more_ranks_than_a_domain_holds), .hosts = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab", .per_process = 2, LARGE},
    {TEST(hundreds_of_ranks_reduce_and_split), .hosts = "abcdefghijklmnopqrstuvwxyzABCDEFG", .per_process = 8, LARGE},
    {0},
};
