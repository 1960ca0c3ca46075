/* Every collective gives the reference's bits, whatever its type, operator, root, count, alignment and algorithm. */
#include <stdio.h>
#include <string.h>

#include "collectives/call.h"

enum { MAX_ALGORITHMS = 32 };

static bool is_wanted(const struct call *call)
{
    char words[128];
    snprintf(words, sizeof words, "%s %s %s %s", tutti_collective_name(call->collective), tutti_type_name(call->type),
             collective_reduces(call->collective) ? reference_op_name(call->op) : "", call->algorithm);
    return case_is_wanted(words);
}

static void check_if_wanted(struct team *team, struct call call)
{
    /* The sanitizers get every eighth case, and each plan a fourth of that. */
    const uint64_t every = (SANITIZED ? 8 : 1) * (algorithm_is_plan(call.algorithm) ? 4 : 1);
    if (is_wanted(&call) && (every == 1 || mix(team->next_seed++, 0) % every == 0))
        call_check(team, call);
}

static tutti_choice explain(struct team *team, const struct call *call)
{
    tutti_choice choice = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_comm_set_algorithm(team->comm, call->algorithm));
    CHECK_OK(tutti_explain(team->comm, call->collective, call->count, call->type, call->op, call->root, &choice));
    return choice;
}

static bool same_choice(tutti_choice a, tutti_choice b)
{
    return strcmp(a.algorithm, b.algorithm) == 0 && a.blocks == b.blocks;
}

/* Forces each algorithm in turn, but for those that would run the call as an earlier one did. */
static void check_each_way(struct team *team, struct call call)
{
    tutti_choice done[MAX_ALGORITHMS];
    int count = 0;
    for (int number = 0; (call.algorithm = tutti_algorithm_name(number)); number++) {
        CHECK(number < MAX_ALGORITHMS);
        if (!is_wanted(&call))
            continue;
        done[count] = explain(team, &call);
        int first = 0;
        while (!same_choice(done[first], done[count]))
            first++;
        if (first == count) {
            count++;
            check_if_wanted(team, call);
        }
    }
}

/* Whatever the sweep does not fix is drawn. */
static struct call draw_call(struct team *team, tutti_collective collective)
{
    struct call call = call_random(team, 4 * KIB);
    call.collective = collective;
    call.op = collective_reduces(collective) ? (int)team_random(team, OP_COUNT) : 0;
    call.seed = 0;
    return call;
}

static void types_and_operators(struct team *team)
{
    for (int collective = 0; collective < TUTTI_BARRIER; collective++) {
        int ops = collective_reduces(collective) ? OP_COUNT : 1;
        for (int i = 0; i < TYPE_COUNT * ops; i++) {
            struct call call = draw_call(team, collective);
            call.type = i % TYPE_COUNT;
            call.op = i / TYPE_COUNT;
            /* One count covers every column, and one is small enough for every algorithm. */
            call.count = PERIOD / collective_spread(team, collective) + 2;
            check_each_way(team, call);
            call.count = 20 + team_random(team, 200);
            call.in_place = !call.in_place;
            call.misaligned = !call.misaligned;
            check_each_way(team, call);
        }
    }
}

static void short_integers_and_bitwise_operators(struct team *team)
{
    static const tutti_collective collectives[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_REDUCE};
    static const tutti_type types[] = {TUTTI_INT16, TUTTI_UINT16, TUTTI_INT8, TUTTI_UINT32, TUTTI_INT64};
    for (int i = 0; i < LENGTH(types); i++) {
        for (int op = reference_width(types[i]) == 2 ? 0 : BITWISE_AND; op < NO_OP; op++) {
            struct call call = draw_call(team, collectives[(i + op) % LENGTH(collectives)]);
            call.type = types[i];
            call.op = op;
            call.count = PERIOD / collective_spread(team, call.collective) + 2;
            check_each_way(team, call);
            call.count = 20 + team_random(team, 200);
            check_each_way(team, call);
        }
    }
}

static void every_root(struct team *team)
{
    for (int collective = 0; collective < TUTTI_BARRIER; collective++) {
        for (int i = 0; collective_has_root(collective) && i < 2 * team->size; i++) {
            struct call call = draw_call(team, collective);
            call.root = i / 2;
            call.in_place = i % 2;
            for (int number = 0; (call.algorithm = tutti_algorithm_name(number)); number++)
                check_if_wanted(team, call);
        }
    }
}

static void small_and_prime_counts(struct team *team)
{
    static const size_t counts[] = {0, 1, 2, 3, 4, 5, 7, 8, 11, 13, 17, 31, 61, 127, 251, 509, 1021, 4093, 16381};
    for (int collective = 0; collective < TUTTI_BARRIER; collective++) {
        for (int i = 0; i < 2 * LENGTH(counts); i++) {
            struct call call = draw_call(team, collective);
            call.count = counts[i / 2];
            call.in_place = i % 2;
            check_each_way(team, call);
        }
    }
}

static void every_misalignment(struct team *team)
{
    static const tutti_type types[] = {TUTTI_UINT8, TUTTI_FLOAT16, TUTTI_FLOAT32, TUTTI_INT64};
    for (int collective = 0; collective < TUTTI_BARRIER; collective++) {
        for (int i = 0; i < 80; i++) {
            struct call call = draw_call(team, collective);
            call.type = types[i % 4];
            call.count = 1 + team_random(team, i < 60 ? 70 : 5000);
            call.misaligned = true;
            check_each_way(team, call);
        }
    }
}

static size_t largest_count(const struct team *team, const struct call *call)
{
    size_t bytes = (team->capacity / 2 - 16 * KIB) / (SANITIZED ? 4 : 1);
    return bytes / reference_width(call->type) / collective_spread(team, call->collective);
}

/* Slots and the rounds of a pipeline end at such sizes, whether of the whole buffer or of one rank's part. */
static void around_powers_of_two(struct team *team)
{
    for (int collective = 0; collective < TUTTI_BARRIER; collective++) {
        for (size_t bytes = 16; bytes < team->capacity; bytes *= 2) {
            for (int step = -1; step <= 1; step++) {
                struct call call = draw_call(team, collective);
                bool sliced = collective_spread(team, collective) == 1 && team_random(team, 2);
                call.count = bytes / reference_width(call.type) * (sliced ? (size_t)team->size : 1) + (size_t)step;
                if (call.count <= largest_count(team, &call))
                    check_each_way(team, call);
            }
        }
    }
}

/* The first count after call.count, and up to `high`, that runs in another way than call.count. `high` does. */
static size_t find_boundary(struct team *team, struct call call, size_t high)
{
    tutti_choice below = explain(team, &call);
    for (size_t low = call.count; high - low > 1;) {
        call.count = low + (high - low) / 2;
        if (same_choice(explain(team, &call), below))
            low = call.count;
        else
            high = call.count;
    }
    return high;
}

static void check_boundaries(struct team *team, struct call call)
{
    size_t largest = largest_count(team, &call) - 1;
    int block_steps = 0;
    for (call.count = 1; call.count < largest;) {
        struct call next = call;
        next.count = call.count + call.count / 8 + 1 < largest ? call.count + call.count / 8 + 1 : largest;
        tutti_choice below = explain(team, &call);
        if (!same_choice(below, explain(team, &next))) {
            next.count = find_boundary(team, call, next.count);
            /* A GPU's grid grows in many small steps: take the 1st, 2nd, 4th and so on. */
            bool other_algorithm = strcmp(below.algorithm, explain(team, &next).algorithm) != 0;
            block_steps = other_algorithm ? 0 : block_steps + 1;
            for (call.count = next.count - 1; !(block_steps & (block_steps - 1)) && call.count <= next.count + 1;
                 call.count++) {
                call.in_place = team_random(team, 2);
                call.misaligned = team_random(team, 2);
                check_if_wanted(team, call);
            }
        }
        call.count = next.count;
    }
}

static void around_protocol_boundaries(struct team *team)
{
    for (int collective = 0; collective < TUTTI_BARRIER; collective++) {
        for (int number = 0; tutti_algorithm_name(number); number++) {
            struct call call = draw_call(team, collective);
            call.algorithm = tutti_algorithm_name(number);
            check_boundaries(team, call);
        }
    }
}

/* Larger than the staging memory, so that it is used several times over. */
static void many_rounds(struct team *team)
{
    for (int collective = 0; collective < TUTTI_BARRIER; collective++) {
        struct call call = draw_call(team, collective);
        call.in_place = (collective + team->size) % 2;
        call.count = largest_count(team, &call) - team_random(team, 1000);
        check_each_way(team, call);
    }
}

static void a_full_domain(struct team *team)
{
    static const size_t counts[] = {1, 301, 40009};
    for (int collective = 0; collective <= TUTTI_BARRIER; collective++) {
        for (int i = 0; i < LENGTH(counts); i++) {
            struct call call = {collective, TUTTI_FLOAT32, .root = team->size - 1 - i, .in_place = i % 2};
            call.count = i < 2 ? counts[i] : counts[i] * 8 / collective_spread(team, collective);
            check_each_way(team, call);
        }
    }
    CHECK(team_info(team).memory <= 96 * MIB);
}

#define SWEEP(function) TEST(function), .sweep = true
#define THREE_BLOCKS .min_blocks = 3, .max_blocks = 3

const struct test sweeps_tests[] = {
    {SWEEP(types_and_operators), .ranks = {1, 2, 3, 4, 7, 8, 9}},
    {SWEEP(types_and_operators), .ranks = {3}, THREE_BLOCKS},
    {SWEEP(types_and_operators), .ranks = {4}, .per_process = 4},
    {SWEEP(short_integers_and_bitwise_operators), .ranks = {3}, .hosts = "aab"},
    {SWEEP(every_root), .ranks = {1, 2, 3, 8, 9}, .hosts = "abaca"},
    {SWEEP(every_root), .ranks = {4}, THREE_BLOCKS},
    {SWEEP(small_and_prime_counts), .ranks = {1, 2, 3, 4, 5, 6, 7, 8, 9}},
    {SWEEP(small_and_prime_counts), .hosts = "aabbb", .heavy = true},
    {SWEEP(small_and_prime_counts), .ranks = {4}, .per_process = 2, THREE_BLOCKS},
    {SWEEP(every_misalignment), .ranks = {1, 2, 5}},
    {SWEEP(every_misalignment), .ranks = {3}, THREE_BLOCKS},
    {SWEEP(every_misalignment), .hosts = "aab", THREE_BLOCKS, .heavy = true},
    {SWEEP(around_powers_of_two), .ranks = {2, 3, 8}, .memory = 9 * MIB},
    {SWEEP(around_powers_of_two), .ranks = {3}, .memory = 9 * MIB, .per_process = 3, THREE_BLOCKS},
    {SWEEP(around_powers_of_two), .ranks = {4}, .memory = 5 * MIB, .max_blocks = 1},
    {SWEEP(around_protocol_boundaries), .ranks = {2, 4, 7, 8}, .memory = 17 * MIB},
    {SWEEP(around_protocol_boundaries), .ranks = {3}, .memory = 17 * MIB, .min_blocks = 2},
    {SWEEP(many_rounds), .ranks = {2, 3}, .memory = 210 * MIB, .heavy = true},
    {SWEEP(many_rounds), .ranks = {8}, .memory = 210 * MIB, .only = TUTTI_BACKEND_CUDA},
    {SWEEP(many_rounds), .ranks = {2}, .hosts = "abab", .memory = 40 * MIB, THREE_BLOCKS},
    {SWEEP(a_full_domain), .ranks = {72}, .meshes = true, .memory = 4 * MIB, .only = TUTTI_BACKEND_CPU, .heavy = true},
    {0},
};
