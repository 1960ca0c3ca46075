/* Streams and graphs: what only a GPU has. */
#include <stdlib.h>

#include "collectives/call.h"

enum { MIXED_CALLS = 8 };

/* Small and large collectives, and a ring of messages at the end. */
static void prepare_mixed(struct team *team, struct call *calls)
{
    calls[0] = call_all_reduce(3);
    calls[1] = call_all_reduce(20011);
    calls[2] = call_all_reduce(1000003);
    calls[3] = (struct call){TUTTI_ALL_TO_ALL_V, TUTTI_FLOAT16, .count = 3001};
    calls[4] = (struct call){TUTTI_REDUCE_SCATTER, TUTTI_BFLOAT16, SCALED_ON_DEVICE, .count = 501};
    calls[5] = (struct call){.collective = TUTTI_BARRIER};
    calls[6] = call_send((team->rank + 1) % team->size, 70001, 1);
    calls[7] = call_recv((team->rank + team->size - 1) % team->size, 70001, 1);
    calls_prepare(team, calls, MIXED_CALLS);
}

static void issue_mixed(struct team *team, const struct call *calls)
{
    calls_issue(team, calls, 4);
    calls_issue_grouped(team, calls + 4, MIXED_CALLS - 4);
}

static void *capture(struct team *team, const struct call *call)
{
    graph_begin(team->stream);
    call_issue(team, call);
    return graph_end(team->stream);
}

static void calls_return_before_a_peer_arrives(struct team *team)
{
    struct call calls[MIXED_CALLS];
    prepare_mixed(team, calls);
    for (int turn = 0; turn < team->size; turn++) {
        if (turn == team->rank) {
            issue_mixed(team, calls);
            CHECK(turn == team->size - 1 || !stream_is_idle(team->stream));
        }
        rank_barrier();
    }
    calls_verify(team, calls, MIXED_CALLS);
}

static void synchronize_waits_for_every_stream(struct team *team)
{
    void *other = stream_create();
    struct call calls[] = {call_all_reduce(1000003), call_all_reduce(1)};
    calls_prepare(team, calls, 2);
    stream_wait(team->stream);
    if (team->rank == 1)
        rank_sleep(0.05);
    CHECK_OK(call_try(team, &calls[0], other));
    CHECK_OK(call_try(team, &calls[1], NULL));
    CHECK_OK(tutti_comm_synchronize(team->comm));
    calls_verify(team, calls, 2);
    stream_destroy(other);
}

static void a_graph_runs_only_when_launched(struct team *team)
{
    struct call calls[MIXED_CALLS];
    prepare_mixed(team, calls);
    graph_begin(team->stream);
    issue_mixed(team, calls);
    void *graph = graph_end(team->stream);
    for (int i = 0; i < MIXED_CALLS; i++)
        call_verify_untouched(team, &calls[i]);
    for (uint64_t replay = 1; replay <= 10; replay++) {
        for (int i = 0; i < MIXED_CALLS; i++)
            call_reload(team, &calls[i], replay * 100);
        graph_launch(graph, team->stream);
        calls_verify(team, calls, MIXED_CALLS);
    }
    graph_destroy(graph);
}

/* Each rank picks for itself whether a call is eager or a replay, and on which stream. A late peer keeps the first call
 * waiting while the others are enqueued, so they overlap unless the library orders them. */
static void mix_streams(struct team *team, bool with_graphs)
{
    enum { CALLS = 6, STREAMS = 3 };
    struct call calls[CALLS];
    void *graphs[CALLS], *streams[STREAMS] = {team->stream, stream_create(), stream_create()};
    for (int i = 0; i < CALLS; i++) {
        calls[i] = call_all_reduce(i % 3 == 0 ? 300007 : i % 3 == 1 ? 100 : 20011);
        call_prepare(team, &calls[i]);
        graphs[i] = with_graphs ? capture(team, &calls[i]) : NULL;
    }
    stream_wait(team->stream);
    for (int round = 0; round < 30; round++) {
        for (int i = 0; i < CALLS; i++)
            call_reload(team, &calls[i], team->next_seed++);
        stream_wait(team->stream);
        if (team->rank == round % team->size)
            rank_sleep(0.002);
        for (int i = 0; i < CALLS; i++) {
            uint64_t dice = mix(round * CALLS + i, team->rank);
            if (with_graphs && dice % 2)
                graph_launch(graphs[i], streams[dice % STREAMS]);
            else
                CHECK_OK(call_try(team, &calls[i], streams[dice % STREAMS]));
        }
        for (int i = 1; i < STREAMS; i++)
            stream_wait(streams[i]);
        calls_verify(team, calls, CALLS);
    }
    for (int i = 0; with_graphs && i < CALLS; i++)
        graph_destroy(graphs[i]);
    for (int i = 1; i < STREAMS; i++)
        stream_destroy(streams[i]);
}

static void calls_keep_their_order_across_streams(struct team *team)
{
    mix_streams(team, false);
}

static void replays_mix_with_eager_calls_and_other_streams(struct team *team)
{
    mix_streams(team, true);
}

static void the_last_stream_may_be_destroyed(struct team *team)
{
    struct call calls[6];
    for (int i = 0; i < LENGTH(calls); i++)
        calls[i] = call_all_reduce(i % 2 ? 100 : 100003);
    calls_prepare(team, calls, LENGTH(calls));
    stream_wait(team->stream);
    if (team->rank == 1)
        rank_sleep(0.05);
    for (int i = 0; i < LENGTH(calls); i++) {
        void *stream = stream_create();
        CHECK_OK(call_try(team, &calls[i], stream));
        stream_destroy(stream);
    }
    CHECK_OK(tutti_comm_synchronize(team->comm));
    calls_verify(team, calls, LENGTH(calls));
}

static void one_group_may_span_streams(struct team *team)
{
    void *other = stream_create();
    struct call calls[] = {call_all_reduce(100), call_all_reduce(100), call_all_reduce(500009)};
    calls_prepare(team, calls, 2);
    stream_wait(team->stream);
    /* Only the team's stream knows that the last call's input is still on its way. */
    call_prepare(team, &calls[2]);
    CHECK_OK(tutti_group_start());
    for (int i = 0; i < 3; i++)
        CHECK_OK(call_try(team, &calls[i], i == 0 ? other : team->stream));
    CHECK_OK(tutti_group_end());
    calls_verify(team, calls + 1, 2);
    stream_wait(other);
    call_verify(team, &calls[0]);
    stream_destroy(other);
}

static void a_replay_after_destroy_poisons_its_output(struct team *team)
{
    struct call calls[] = {call_all_reduce(100), call_all_reduce(500009)};
    calls_prepare(team, calls, 2);
    void *graphs[] = {capture(team, &calls[0]), capture(team, &calls[1])};
    rank_barrier();
    CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    rank_barrier();
    for (int i = 0; i < 2; i++) {
        graph_launch(graphs[i], team->stream);
        call_verify_poisoned(team, &calls[i]);
        graph_destroy(graphs[i]);
    }
}

/* The new communicator gets the state that the old one's graphs still point to. */
static void a_stale_replay_spares_the_next_communicator(struct team *team)
{
    struct call stale[] = {call_all_reduce(100), call_all_reduce(500009)};
    calls_prepare(team, stale, 2);
    void *graphs[] = {capture(team, &stale[0]), capture(team, &stale[1])};
    CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    team_reconnect(team);
    for (int i = 0; i < 2; i++) {
        if (team->rank == 0) {
            graph_launch(graphs[i], team->stream);
            call_verify_poisoned(team, &stale[i]);
        }
        graph_destroy(graphs[i]);
        struct call fresh = call_all_reduce(100);
        call_prepare(team, &fresh);
        CHECK_OK(call_try(team, &fresh, team->stream));
        call_verify(team, &fresh);
    }
}

static void synchronize_waits_for_replays_without_mixing(struct team *team)
{
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", 1);
    team_reconnect(team);
    unsetenv("NCCL_GRAPH_MIXING_SUPPORT");
    struct call call = call_all_reduce(100);
    call_prepare(team, &call);
    void *graph = capture(team, &call);
    double start = rank_clock();
    rank_barrier();
    if (team->rank == 1)
        rank_sleep(0.1);
    graph_launch(graph, team->stream);
    CHECK_OK(tutti_comm_synchronize(team->comm));
    CHECK(rank_clock() - start > 0.1);
    call_verify(team, &call);
    graph_destroy(graph);
}

static void a_graph_outlives_its_registration(struct team *team)
{
    tutti_region *region;
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_DEFAULT, team->options.device, team->capacity, (void **)&team->memory));
    CHECK_OK(tutti_register(team->comm, team->memory, team->capacity, &region));
    CHECK(region);
    struct call call = call_all_reduce(1000003);
    call_prepare(team, &call);
    void *graph = capture(team, &call);
    for (int replay = 0; replay < 20; replay++) {
        if (replay == 3 + 8 * team->rank)
            CHECK_OK(tutti_deregister(team->comm, region));
        call_reload(team, &call, team->next_seed++);
        graph_launch(graph, team->stream);
        call_verify(team, &call);
    }
    graph_destroy(graph);
    CHECK_OK(tutti_free(team->memory));
}

/* Either the library trims the grids so that they are all resident, or it refuses. It must not hang. */
static void ranks_on_one_gpu_cannot_crowd_each_other_out(struct team *team)
{
    tutti_id id = team_share_id();
    tutti_comm *comm = NULL;
    team->options.min_blocks = 100000;
    tutti_status status = tutti_comm_create(&id, team->rank, team->size, &team->options, &comm);
    if (status == TUTTI_OK) {
        team_swap(team, comm);
        call_check(team, call_all_reduce(1000003));
    } else {
        CHECK_CONTAINS(tutti_last_error(), "blocks");
        tutti_comm_destroy(comm);
    }
}

#define GPU_TEST(function) TEST(function), .only = TUTTI_BACKEND_CUDA, .memory = 16 * MIB

const struct test streams_tests[] = {
    {GPU_TEST(calls_return_before_a_peer_arrives), .ranks = {3}, .hosts = "abb"},
    {GPU_TEST(synchronize_waits_for_every_stream), .ranks = {2}},
    {GPU_TEST(a_graph_runs_only_when_launched), .ranks = {1, 4}},
    {GPU_TEST(calls_keep_their_order_across_streams), .ranks = {3}},
    {GPU_TEST(replays_mix_with_eager_calls_and_other_streams), .ranks = {3}, .hosts = "aab"},
    {GPU_TEST(the_last_stream_may_be_destroyed), .ranks = {2}},
    {GPU_TEST(one_group_may_span_streams), .ranks = {2}},
    {GPU_TEST(a_stale_replay_spares_the_next_communicator), .ranks = {2}},
    {GPU_TEST(a_replay_after_destroy_poisons_its_output), .ranks = {2}, .hosts = "ab"},
    {GPU_TEST(synchronize_waits_for_replays_without_mixing), .ranks = {2}},
    {GPU_TEST(a_graph_outlives_its_registration), .ranks = {2}, .meshes = true},
    {GPU_TEST(ranks_on_one_gpu_cannot_crowd_each_other_out), .ranks = {9}, .no_comm = true},
    {0},
};
