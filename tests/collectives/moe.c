/* MoE dispatch and combine. */
#include <signal.h>
#include <string.h>

#include "collectives/moe_model.h"

static void check_exchange(struct team *team, tutti_moe_options options, int steps)
{
    const struct exchange exchange = open_exchange(team, options);
    for (int i = 0; i < steps; i++) {
        rank_case("%d experts, top %d, hidden %d, %d tokens, %s, layout %d, step %d", options.experts, options.top_k,
                  options.hidden, options.max_tokens, tutti_type_name(options.type), options.layout, i);
        team->used = 0;
        const struct step step = random_step(&exchange, 0);
        CHECK_OK(dispatch(&step));
        finish(&step);
    }
    CHECK_OK(tutti_comm_status(team->comm));
    CHECK_OK(tutti_moe_destroy(exchange.moe));
}

/* ---- Results ---- */

#define PICK(team, ...) ((const int[]){__VA_ARGS__})[team_random(team, LENGTH(((const int[]){__VA_ARGS__})))]

static void seeded_shapes_and_routings(struct team *team)
{
    for (int i = 0; i < 6; i++) {
        tutti_moe_options options = options_of(team->size, 1, 1, 1, i % 2);
        options.experts *= PICK(team, 1, 3, 8);
        options.top_k = PICK(team, 1, 2, 4, 8, 11);
        options.hidden = PICK(team, 1, 8, 37, 64);
        options.max_tokens = PICK(team, 1, 2, 5, 13);
        options.type = (const tutti_type[]){TUTTI_BFLOAT16, TUTTI_FLOAT16, TUTTI_FLOAT32}[i % 3];
        options.row_bytes = PICK(team, 0, 0, 19, 48);
        options.scale_bytes = PICK(team, 0, 4, 32);
        options.alignment = i % 2 ? PICK(team, 0, 4, 16) : 0;
        check_exchange(team, options, 3);
    }
}

/* Teams share the rows of the first, and take several tiles of the others. */
static void few_wide_tokens_and_many_narrow(struct team *team)
{
    for (int layout = 0; layout < 2; layout++) {
        check_exchange(team, options_of(2 * team->size, 8, 1432 + layout, 2, layout), 2);
        check_exchange(team, options_of(2 * team->size, 2, 8, 300, layout), 2);
        check_exchange(team, options_of(team->size, MOST_CHOICES, 8, 35, layout), 1);
    }
}

static void two_exchanges_are_in_flight(struct team *team)
{
    for (int layout = 0; layout < 2; layout++) {
        const struct exchange exchange = open_exchange(team, options_of(2 * team->size, 3, 16, 7, layout));
        const struct step first = random_step(&exchange, 0), second = random_step(&exchange, 1);
        CHECK_OK(tutti_group_start());
        CHECK_OK(dispatch(&first));
        CHECK_OK(tutti_barrier(team->comm, team->stream));
        CHECK_OK(dispatch(&second));
        CHECK_OK(tutti_group_end());
        finish(&second);
        finish(&first);

        /* A dispatch may have several combines. */
        struct step again = first;
        again.weighted = !first.weighted;
        run_experts(&again, false);
        CHECK_OK(combine(&again));
        check_y(&again);
        CHECK_OK(tutti_moe_destroy(exchange.moe));
    }
}

static tutti_status enqueue_dispatch(struct team *team, const void *step)
{
    (void)team;
    return dispatch(step);
}

static tutti_status enqueue_combine(struct team *team, const void *step)
{
    (void)team;
    return combine(step);
}

static void an_enqueued_exchange_lasts_through_a_suspension(struct team *team)
{
    const struct exchange exchange = open_exchange(team, options_of(2 * team->size, 3, 16, 7, TUTTI_MOE_BY_EXPERT));
    const struct step step = prepare((struct step){&exchange, .tokens = 6, .weighted = true});
    if (!team_enqueue_in_turn(team, enqueue_dispatch, &step))
        CHECK_OK(dispatch(&step));
    CHECK_OK(tutti_comm_suspend(team->comm));
    run_experts(&step, true);
    CHECK_FAILS(combine(&step), TUTTI_ERROR_USAGE, "suspended");
    CHECK_OK(tutti_comm_resume(team->comm));
    if (!team_enqueue_in_turn(team, enqueue_combine, &step))
        CHECK_OK(combine(&step));
    check_y(&step);
    CHECK_OK(tutti_moe_destroy(exchange.moe));
}

static void check_poisoned(struct team *team, const void *memory, size_t bytes)
{
    const unsigned char *found = download(team, 0, memory, bytes);
    for (size_t at = 0; at < bytes; at++)
        CHECK_EQUAL(found[at], 0xff);
}

static void a_graph_replays_with_other_routing(struct team *team)
{
    for (int layout = 0; layout < 2; layout++) {
        const struct exchange exchange = open_exchange(team, options_of(4 * team->size, 4, 520, 9, layout));
        struct step step = prepare((struct step){&exchange, .tokens = 6, .weighted = true});
        graph_begin(team->stream);
        CHECK_OK(dispatch(&step));
        CHECK_OK(combine(&step));
        void *graph = graph_end(team->stream);
        const struct step eager = random_step(&exchange, 0);
        for (; step.seed < 4; step.seed++) {
            step.routing = step.seed % ROUTINGS;
            write_inputs(&step);
            run_experts(&step, false);
            graph_launch(graph, team->stream);
            check_y(&step);
            run_experts(&step, true);
            CHECK_OK(dispatch(&eager));
            finish(&eager);
        }
        if (layout == TUTTI_MOE_BY_EXPERT) {
            CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
            graph_launch(graph, team->stream);
            check_poisoned(team, step.y, step.tokens * exchange.result_bytes);
        }
        graph_destroy(graph);
        CHECK_OK(tutti_moe_destroy(exchange.moe));
    }
}

/* A replay does not ask the host, so rank 1's kernel runs, and finds the signature of a call that has failed. */
static void a_graph_that_comes_late_leaves_the_poison(struct team *team)
{
    const struct exchange exchange = open_exchange(team, options_of(team->size, 2, 24, 5, TUTTI_MOE_BY_RANK));
    const struct step step = prepare((struct step){&exchange, .tokens = 4});
    graph_begin(team->stream);
    CHECK_OK(dispatch(&step));
    void *graph = graph_end(team->stream);
    rank_barrier();
    for (int turn = 0; turn < team->size; turn++) {
        if (turn == team->rank)
            graph_launch(graph, team->stream);
        if (turn == 0 && team->rank == 0) {
            rank_sleep(0.02); /* for the kernel to begin */
            CHECK_OK(tutti_comm_abort(team_swap(team, NULL)));
        }
        stream_wait(team->stream);
        rank_barrier();
    }
    check_poisoned(team, step.arrays.expert_ids, step.arrays.rows * 2 * sizeof(int32_t));
    graph_destroy(graph);
    CHECK_OK(tutti_moe_destroy(exchange.moe));
}

/* ---- Faults ---- */

#define CHECK_REFUSED(call, part) CHECK_FAILS(call, TUTTI_ERROR_ARGUMENT, part)
#define CHECK_OPTION_REFUSED(field, value) \
    options = good;                        \
    options.field = value;                 \
    CHECK_REFUSED(tutti_moe_create(team->comm, &options, &moe), #field " is")

static void bad_arguments_are_named(struct team *team)
{
    const tutti_moe_options good = options_of(4, 2, 8, 3, TUTTI_MOE_BY_EXPERT);
    tutti_moe_options options;
    tutti_moe *moe;
    CHECK_OPTION_REFUSED(experts, 5);
    CHECK_OPTION_REFUSED(experts, 4096);
    CHECK_OPTION_REFUSED(top_k, 0);
    CHECK_OPTION_REFUSED(hidden, -1);
    CHECK_OPTION_REFUSED(max_tokens, 1 << 27);
    CHECK_OPTION_REFUSED(type, TUTTI_INT32);
    CHECK_OPTION_REFUSED(alignment, 3);
    CHECK_OPTION_REFUSED(slots, 0);
    options = good;
    options.top_k += team->rank;
    CHECK_FAILS(tutti_moe_create(team->comm, &options, &moe), TUTTI_ERROR_MISMATCH, "top_k 3");

    const struct exchange exchange = open_exchange(team, good);
    const struct step step = random_step(&exchange, 0);
    const int32_t *ids = (int32_t *)step.ids;
    char *inside = step.arrays.results;
    moe = exchange.moe;
    CHECK_REFUSED(tutti_moe_dispatch(moe, 2, step.x, NULL, ids, NULL, 1, NULL), "slot is 2");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, step.x, NULL, ids, NULL, 4, NULL), "max_tokens");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, NULL, NULL, ids, NULL, 1, NULL), "x is NULL");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, step.x, NULL, NULL, NULL, 1, NULL), "expert_ids is NULL");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, step.x, step.x, ids, NULL, 1, NULL), "scales is given");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, step.arrays.tokens, NULL, ids, NULL, 1, NULL), "x overlaps");
    CHECK_REFUSED(tutti_moe_combine(moe, 0, inside + 16, step.y, 1, 0, NULL), "results overlaps");
    CHECK_REFUSED(tutti_moe_combine(moe, 0, inside, step.y + 1, 1, 0, NULL), "y is");
    CHECK_REFUSED(tutti_moe_combine(moe, 0, inside, step.y, 1, 2, NULL), "flags is 2");
    CHECK_OK(dispatch(&step));
    finish(&step);

    tutti_choice choice = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_explain(team->comm, TUTTI_MOE_COMBINE, 1000, TUTTI_BFLOAT16, TUTTI_SUM, 0, &choice));
    CHECK(strcmp(choice.algorithm, "moe") == 0 && choice.microseconds > 0 && choice.blocks > 0);
    CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    CHECK_FAILS(dispatch(&step), TUTTI_ERROR_ABORTED, "destroyed");
    CHECK_OK(tutti_moe_destroy(moe));
}

enum fault { BAD_ID, OTHER_SLOT, OTHER_WEIGHTING, OTHER_TOKENS, ABORT, DEATH_BEFORE_DISPATCH, DEATH_BEFORE_COMBINE };

static void check_failed(const struct step *step, bool combines, tutti_status status, const char *part)
{
    struct team *team = step->exchange->team;
    const tutti_status returned = combines ? combine(step) : dispatch(step);
    CHECK_FAILS(team_outcome(team, returned), status, part);
    if (combines) {
        check_poisoned(team, step->y, step->tokens * step->exchange->result_bytes);
    } else {
        check_poisoned(team, step->arrays.tokens, step->arrays.rows * step->exchange->row_bytes);
        check_poisoned(team, step->arrays.expert_ids, step->arrays.rows * sizeof(int32_t));
    }
}

/* Rank 1's results are ready before it fails, so a forwarder may have sent their sums to another domain by then. */
static void check_fails_by_the_next_call(const struct step *step)
{
    struct team *team = step->exchange->team;
    tutti_status status = team_outcome(team, combine(step));
    if (status == TUTTI_OK)
        status = team_outcome(team, tutti_barrier(team->comm, team->stream));
    else
        check_poisoned(team, step->y, step->tokens * step->exchange->result_bytes);
    CHECK_FAILS(status, TUTTI_ERROR_PEER, "rank 1");
}

/* Rank 1 is at fault. */
static void check_fault(struct team *team, enum fault fault, tutti_moe_layout layout)
{
    rank_case("fault %d in layout %d", fault, layout);
    team_reconnect(team);
    const struct exchange exchange = open_exchange(team, options_of(2 * team->size, 2, 24, 5, layout));
    const bool errs = team->rank == 1;
    struct step step = prepare((struct step){&exchange, fault == OTHER_SLOT && errs, .tokens = 4});
    if (fault == BAD_ID && errs) {
        ((int32_t *)image_of(team, step.ids))[7] = layout ? -2 : exchange.options.experts;
        stream_copy(team->stream, step.ids, image_of(team, step.ids), 8 * sizeof(int32_t));
        check_failed(&step, false, TUTTI_ERROR_USAGE, "expert_ids for token 3");
    } else if (fault == OTHER_SLOT) {
        check_failed(&step, false, TUTTI_ERROR_MISMATCH, "slot 1");
    } else if (fault != DEATH_BEFORE_DISPATCH) {
        const tutti_status status = team_outcome(team, dispatch(&step));
        CHECK(status == TUTTI_OK || (fault == BAD_ID && status == TUTTI_ERROR_PEER));
    }
    stream_wait(team->stream);
    rank_barrier();
    step.weighted = fault == OTHER_WEIGHTING && errs;
    step.tokens -= fault == OTHER_TOKENS && errs;
    if (fault >= DEATH_BEFORE_DISPATCH && errs)
        rank_die(SIGKILL);
    if (fault == ABORT && errs)
        CHECK_OK(tutti_comm_abort(team_swap(team, NULL)));
    else if (fault == OTHER_WEIGHTING)
        check_failed(&step, true, TUTTI_ERROR_MISMATCH, "scaled sum");
    else if (fault == OTHER_TOKENS && errs)
        check_failed(&step, true, TUTTI_ERROR_USAGE, "dispatch had 4");
    else if (fault == OTHER_TOKENS && team->across_hosts && team->rank == 2)
        check_fails_by_the_next_call(&step);
    else if (fault == BAD_ID && !errs)
        CHECK_FAILS(team_outcome(team, combine(&step)), TUTTI_ERROR_PEER, "rank 1");
    else if (fault >= OTHER_TOKENS)
        check_failed(&step, fault != DEATH_BEFORE_DISPATCH, TUTTI_ERROR_PEER, "rank 1");
    CHECK_OK(tutti_moe_destroy(exchange.moe));
}

static void faults_name_their_rank_and_poison(struct team *team)
{
    for (enum fault fault = BAD_ID; fault <= ABORT; fault++)
        check_fault(team, fault, fault % 2);
    check_fault(team, BAD_ID, TUTTI_MOE_BY_EXPERT);
    check_fault(team, team->across_hosts ? DEATH_BEFORE_DISPATCH : DEATH_BEFORE_COMBINE, TUTTI_MOE_BY_RANK);
}

const struct test moe_tests[] = {
    {TEST(seeded_shapes_and_routings), .ranks = {2}, .min_blocks = 2},
    {TEST(seeded_shapes_and_routings), .ranks = {1, 8}, .hosts = "ababa", .heavy = true},
    {TEST(seeded_shapes_and_routings), .hosts = "abbbc", .min_blocks = 3, .heavy = true},
    {TEST(few_wide_tokens_and_many_narrow), .ranks = {2}, .hosts = "aab", .min_blocks = 4, .heavy = true},
    {TEST(few_wide_tokens_and_many_narrow), .hosts = "ab", .max_blocks = 1},
    {TEST(two_exchanges_are_in_flight), .hosts = "aabb", .heavy = true},
    {TEST(two_exchanges_are_in_flight), .ranks = {3}, .per_process = 3, .min_blocks = 2},
    {TEST(an_enqueued_exchange_lasts_through_a_suspension), .ranks = {2}, .hosts = "aab"},
    {TEST(a_graph_replays_with_other_routing), .ranks = {3}, .hosts = "aab", .max_blocks = 4,
     .only = TUTTI_BACKEND_CUDA},
    {TEST(a_graph_that_comes_late_leaves_the_poison), .ranks = {2}, .only = TUTTI_BACKEND_CUDA},
    {TEST(bad_arguments_are_named), .ranks = {2}},
    {TEST(faults_name_their_rank_and_poison), .ranks = {2}, .no_comm = true, .deaths = true},
    {TEST(faults_name_their_rank_and_poison), .hosts = "aab", .no_comm = true, .deaths = true, .heavy = true},
    {0},
};
