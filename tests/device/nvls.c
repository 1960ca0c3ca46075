/* Collectives through an emulated switch. It sums in rank order, so the reference gives its exact bits. */
#include <signal.h>
#include <string.h>

#include "device/rig.h"

static const tutti_collective served[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_ALL_GATHER, TUTTI_BROADCAST};

static bool goes_through_switch(struct team *team, tutti_collective collective, size_t count, tutti_type type)
{
    tutti_choice choice = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_explain(team->comm, collective, count, type, TUTTI_SUM, 0, &choice));
    return strcmp(choice.algorithm, "nvls") == 0;
}

static void force_the_switch(struct team *team)
{
    rig_reconnect(team, EMULATED_SWITCH, NULL);
    CHECK_OK(tutti_comm_set_algorithm(team->comm, "NVLS"));
}

static void every_collective_type_and_shape_is_right(struct team *team)
{
    static const size_t counts[] = {1, 7, 1021, 20011};
    force_the_switch(team);
    for (int i = 0; i < LENGTH(served) * (TUTTI_BFLOAT16 + 1); i++) {
        const tutti_collective collective = served[i % LENGTH(served)];
        const tutti_type type = i / LENGTH(served);
        CHECK_EQUAL(goes_through_switch(team, collective, 1, type),
                    type >= TUTTI_INT32 || !collective_reduces(collective));
        for (int k = 0; k < 2; k++)
            call_check(team,
                       (struct call){collective, type, TUTTI_SUM, .root = (int)team_random(team, team->size),
                                     counts[2 * k + team_random(team, 2)], team_random(team, 2), team_random(team, 2)});
    }
}

/* Each team has several rounds, and the last pieces are short. */
static void the_window_is_reused_within_a_call(struct team *team)
{
    force_the_switch(team);
    const size_t floats = backend_is_gpu() ? 2000003 : 300007;
    for (int i = 0; i < 2 * LENGTH(served); i++) {
        const tutti_collective collective = served[i / 2];
        call_check(team, (struct call){collective, TUTTI_FLOAT32, TUTTI_SUM, .root = team->size - 1,
                                       floats / collective_spread(team, collective), i % 2, i % 4 == 0});
    }
}

/* They cut the same window differently, and some are not for the switch. No rank waits for another between them. */
static void calls_of_all_kinds_follow_each_other(struct team *team)
{
    struct call calls[12];
    force_the_switch(team);
    for (int turn = 0; turn < 4; turn++) {
        for (int i = 0; i < LENGTH(calls); i++) {
            calls[i] = call_random(team, 200 * KIB);
            calls[i].algorithm = NULL;
            calls[i].op = i % 4 ? TUTTI_SUM : calls[i].op;
        }
        team_rewind(team);
        calls_prepare(team, calls, LENGTH(calls));
        (turn % 2 ? calls_issue_grouped : calls_issue)(team, calls, LENGTH(calls));
        calls_verify(team, calls, LENGTH(calls));
    }
}

static void a_graph_replays_it(struct team *team)
{
    struct call call = call_all_reduce(400009);
    force_the_switch(team);
    call_prepare(team, &call);
    stream_wait(team->stream);
    graph_begin(team->stream);
    call_issue(team, &call);
    void *graph = graph_end(team->stream);
    for (int replay = 0; replay < 3; replay++) {
        call_reload(team, &call, 100 + replay);
        graph_launch(graph, team->stream);
        call_verify(team, &call);
    }
    graph_destroy(graph);
}

static void it_is_chosen_only_when_asked_for_and_allowed(struct team *team)
{
    enum { LARGE = 4 << 20 };
    rig_reconnect(team, "TUTTI_TEST_NVLS", "1", NULL);
    CHECK(!goes_through_switch(team, TUTTI_ALL_REDUCE, LARGE, TUTTI_FLOAT32));
    rig_reconnect(team, EMULATED_SWITCH, NULL);
    CHECK(goes_through_switch(team, TUTTI_ALL_REDUCE, LARGE, TUTTI_FLOAT32));
    CHECK(!goes_through_switch(team, TUTTI_ALL_REDUCE, 4, TUTTI_FLOAT32));
    CHECK(!goes_through_switch(team, TUTTI_ALL_TO_ALL, LARGE, TUTTI_FLOAT32));
    CHECK_OK(tutti_comm_set_algorithm(team->comm, "mesh"));
    CHECK(!goes_through_switch(team, TUTTI_ALL_REDUCE, LARGE, TUTTI_FLOAT32));
    rig_reconnect(team, EMULATED_SWITCH, "TUTTI_REPRODUCIBLE", "1", NULL);
    CHECK(!goes_through_switch(team, TUTTI_ALL_REDUCE, LARGE, TUTTI_FLOAT32));
    CHECK(goes_through_switch(team, TUTTI_ALL_GATHER, LARGE, TUTTI_FLOAT32));
    rig_reconnect(team, EMULATED_SWITCH, "NCCL_ALGO", "allreduce:NVLS;allgather:^NVLS", NULL);
    CHECK(goes_through_switch(team, TUTTI_ALL_REDUCE, 4, TUTTI_FLOAT32));
    CHECK(!goes_through_switch(team, TUTTI_ALL_GATHER, LARGE, TUTTI_FLOAT32));
    check_usable(team);
}

/* On a real switch this runs through it instead. */
static void without_multicast_it_falls_back_and_says_why(struct team *team)
{
    rig_reconnect(team, "NCCL_NVLS_ENABLE", "1", NULL);
    CHECK_OK(tutti_comm_set_algorithm(team->comm, "nvls"));
    if (team->rank == 0 && !goes_through_switch(team, TUTTI_ALL_REDUCE, 1, TUTTI_INT32)) {
        CHECK_CONTAINS(tutti_last_warning(), "NCCL_NVLS_ENABLE=1 asks for NVLS, but Tutti runs without it: on rank 0");
        CHECK_CONTAINS(tutti_last_warning(), "multicast");
    }
    call_check(team, (struct call){TUTTI_ALL_REDUCE, TUTTI_INT32, .count = 300007});
}

static void a_rank_that_stays_on_the_mesh_is_caught(struct team *team)
{
    struct call call = call_all_reduce(300007);
    force_the_switch(team);
    if (team->rank == 1)
        CHECK_OK(tutti_comm_set_algorithm(team->comm, "mesh"));
    call_prepare(team, &call);
    CHECK_FAILS(team_outcome(team, call_try(team, &call, team->stream)), TUTTI_ERROR_MISMATCH, "as nvls");
    call_verify_poisoned(team, &call);
}

static void a_dead_peer_poisons_the_output(struct team *team)
{
    struct call call = call_all_reduce(300007);
    force_the_switch(team);
    call_prepare(team, &call);
    stream_wait(team->stream);
    rank_barrier();
    if (team->rank == 1)
        rank_die(SIGKILL);
    CHECK_FAILS(team_outcome(team, call_try(team, &call, team->stream)), TUTTI_ERROR_PEER, "rank 1");
    call_verify_poisoned(team, &call);
}

#define NVLS_TEST(function) TEST(function), .no_comm = true

const struct test nvls_tests[] = {
    {NVLS_TEST(every_collective_type_and_shape_is_right), .ranks = {2, 3}},
    {NVLS_TEST(the_window_is_reused_within_a_call), .ranks = {3}, .max_blocks = 2, .memory = 20 * MIB},
    {NVLS_TEST(calls_of_all_kinds_follow_each_other), .ranks = {3}, .min_blocks = 2},
    {NVLS_TEST(calls_of_all_kinds_follow_each_other), .ranks = {2}, .per_process = 2},
    {NVLS_TEST(a_graph_replays_it), .ranks = {3}, .only = TUTTI_BACKEND_CUDA},
    {NVLS_TEST(it_is_chosen_only_when_asked_for_and_allowed), .ranks = {2}},
    {NVLS_TEST(a_rank_that_stays_on_the_mesh_is_caught), .ranks = {2}},
    {NVLS_TEST(without_multicast_it_falls_back_and_says_why), .ranks = {2}, .fresh = true},
    {NVLS_TEST(a_dead_peer_poisons_the_output), .ranks = {2}, .fresh = true, .deaths = true},
    {0},
};
