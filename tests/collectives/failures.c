/* Nothing waits for ever, and no failure is silent: the error names the rank, and the outputs are poisoned. */
#include <pthread.h>
#include <signal.h>

#include "collectives/call.h"

#define CHECK_ENDS(team, call, status, part) \
    CHECK_FAILS(team_outcome(team, call_try(team, call, (team)->stream)), status, part)

/* The failure is on record, and every later call gives it too. */
static void check_stays_failed(struct team *team, tutti_status status, const char *part)
{
    CHECK_FAILS(tutti_comm_status(team->comm), status, part);
    CHECK_FAILS(tutti_barrier(team->comm, team->stream), status, part);
    CHECK_FAILS(tutti_send(team->comm, team->memory, 1, TUTTI_INT8, !team->rank, team->stream), status, part);
}

/* ---- Mismatched calls ---- */

static void check_mismatch(struct team *team, struct call usual, struct call odd)
{
    struct call call = team->rank == 2 ? odd : usual;
    team_reconnect(team);
    team_rewind(team);
    check_usable(team);
    call_prepare(team, &call);
    rank_barrier();
    CHECK_ENDS(team, &call, TUTTI_ERROR_MISMATCH, "rank 2");
    call_verify_poisoned(team, &call);
    check_stays_failed(team, TUTTI_ERROR_MISMATCH, "rank 2");
}

static void another_collective_is_caught(struct team *team)
{
    check_mismatch(team, call_all_reduce(100), (struct call){TUTTI_ALL_GATHER, TUTTI_FLOAT32, .count = 100});
    check_mismatch(team, call_all_reduce(300007), (struct call){.collective = TUTTI_BARRIER});
}

static void another_count_is_caught(struct team *team)
{
    check_mismatch(team, call_all_reduce(100), call_all_reduce(101));
    check_mismatch(team, call_all_reduce(900001), call_all_reduce(900000));
    check_mismatch(team, call_all_reduce(1), call_all_reduce(900001));
    check_mismatch(team, call_all_reduce(4), call_all_reduce(0));
    check_mismatch(team, (struct call){TUTTI_BROADCAST, .count = 0}, (struct call){TUTTI_BROADCAST, .count = 900001});
}

static void another_type_is_caught(struct team *team)
{
    check_mismatch(team, call_all_reduce(20011), (struct call){TUTTI_ALL_REDUCE, TUTTI_INT32, .count = 20011});
}

static void another_operator_is_caught(struct team *team)
{
    struct call sum = {TUTTI_REDUCE_SCATTER, TUTTI_FLOAT8_E4M3, TUTTI_SUM, .count = 1001, .misaligned = true},
                max = sum;
    max.op = TUTTI_MAX;
    check_mismatch(team, sum, max);
}

static void another_root_is_caught(struct team *team)
{
    struct call usual = {TUTTI_BROADCAST, TUTTI_INT64, .count = 100}, odd = usual;
    odd.root = 2;
    check_mismatch(team, usual, odd);
}

static void check_message_mismatch(struct team *team, struct call send, struct call recv)
{
    struct call *call = team->rank == 0 ? &send : &recv;
    team_reconnect(team);
    team_rewind(team);
    call_prepare(team, call);
    if (team->rank == 1) {
        CHECK_ENDS(team, call, TUTTI_ERROR_MISMATCH, "rank 0");
        call_verify_poisoned(team, call);
        check_stays_failed(team, TUTTI_ERROR_MISMATCH, "rank 0");
    } else {
        /* The send may be over before the receive begins. Its rank must learn of the fault all the same. */
        tutti_status status = team_outcome(team, call_try(team, call, team->stream));
        if (status == TUTTI_OK)
            status = team_outcome(team, tutti_barrier(team->comm, team->stream));
        CHECK_FAILS(status, TUTTI_ERROR_MISMATCH, "rank 1");
    }
}

static void a_receive_must_agree_with_its_send(struct team *team)
{
    struct call floats = call_recv(0, 100, 1);
    floats.type = TUTTI_FLOAT32;
    check_message_mismatch(team, call_send(1, 100, 1), floats);
    check_message_mismatch(team, call_send(1, 900001, 1), call_recv(0, 10, 1));
    check_message_mismatch(team, call_send(1, 0, 1), call_recv(0, 900001, 1));
    check_message_mismatch(team, call_send(1, 6000, 1), call_recv(0, 10, 1));
    check_message_mismatch(team, call_send(1, 10, 1), call_recv(0, 6000, 1));
}

static void a_receive_against_a_collective_is_caught(struct team *team)
{
    for (size_t count = 100; count <= 100000; count *= 1000) {
        struct call call = team->rank == 0 ? call_recv(1, count, 1) : call_all_reduce(100);
        team_reconnect(team);
        call_prepare(team, &call);
        CHECK_ENDS(team, &call, TUTTI_ERROR_MISMATCH, "rank 1 made all_reduce");
        call_verify_poisoned(team, &call);
    }
}

/* Rank 2 is never there. */
static void a_failed_call_in_place_spares_the_input_that_it_keeps(struct team *team)
{
    static const tutti_collective kinds[] = {TUTTI_ALL_GATHER, TUTTI_GATHER,    TUTTI_ALL_TO_ALL,    TUTTI_ALL_TO_ALL_V,
                                             TUTTI_SCATTER,    TUTTI_BROADCAST, TUTTI_REDUCE_SCATTER};
    for (int i = 0; i < 2 * LENGTH(kinds); i++) {
        struct call call = {kinds[i / 2], TUTTI_FLOAT32, .root = 1, .count = i % 2 ? 200003 : 101, .in_place = true};
        team_reconnect(team);
        team_rewind(team);
        call_prepare(team, &call);
        if (team->rank == 2) {
            CHECK_OK(tutti_comm_revoke(team->comm));
        } else {
            CHECK_ENDS(team, &call, TUTTI_ERROR_PEER, "rank 2");
            call_verify_poisoned(team, &call);
        }
    }
}

static void uneven_counts_must_agree(struct team *team)
{
    const size_t sent[] = {8, 8}, offsets[] = {0, 16}, received[] = {team->rank == 1 ? 9 : 8, 8};
    tutti_status status = tutti_all_to_all_v(team->comm, team->memory, sent, offsets, team->memory + KIB, received,
                                             offsets, TUTTI_INT32, team->stream);
    if (team->rank == 1)
        CHECK_FAILS(team_outcome(team, status), TUTTI_ERROR_MISMATCH, "rank 0");
}

static void a_failed_uneven_call_poisons_its_output(struct team *team)
{
    for (size_t count = 100; count <= 100000; count *= 1000) {
        struct call call = {team->rank == 0 ? TUTTI_ALL_TO_ALL_V : TUTTI_ALL_TO_ALL, TUTTI_FLOAT32, .count = count};
        team_reconnect(team);
        call_prepare(team, &call);
        CHECK_ENDS(team, &call, TUTTI_ERROR_MISMATCH, "all_to_all_v");
        call_verify_poisoned(team, &call);
    }
}

/* ---- Peers that are gone or late ---- */

/* Rank 1 goes on once the others are about to call, and a little later. */
static void let_the_others_wait(struct team *team)
{
    stream_wait(team->stream);
    rank_barrier();
    if (team->rank == 1)
        rank_sleep(0.1);
}

static void check_death(struct team *team, int signal, size_t count)
{
    struct call call = call_all_reduce(count);
    check_usable(team);
    call_prepare(team, &call);
    let_the_others_wait(team);
    if (team->rank == 1)
        rank_die(signal);
    CHECK_ENDS(team, &call, TUTTI_ERROR_PEER, "rank 1");
    call_verify_poisoned(team, &call);
    check_stays_failed(team, TUTTI_ERROR_PEER, "rank 1");
}

static void a_peer_that_exits_is_named(struct team *team)
{
    check_death(team, 0, 900001);
}

static void survivors_of_a_killed_peer_shrink_and_go_on(struct team *team)
{
    check_death(team, SIGKILL, 100);
    tutti_comm *child;
    CHECK_OK(tutti_comm_shrink(team->comm, (const int[]){1}, 1, NULL, &child));
    CHECK_OK(tutti_comm_destroy(team_swap(team, child)));
    CHECK_EQUAL(team->size, rank_count() - 1);
    check_usable(team);
}

static void a_peer_that_destroys_its_communicator_is_named(struct team *team)
{
    struct call call = team->rank == 0 ? call_recv(1, 1000, 1) : call_all_reduce(1000);
    call_prepare(team, &call);
    let_the_others_wait(team);
    if (team->rank == 1) {
        CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    } else {
        CHECK_ENDS(team, &call, TUTTI_ERROR_PEER, "rank 1");
        call_verify_poisoned(team, &call);
    }
}

static void await_loss(struct team *team)
{
    int lost[RANKS_MAX];
    for (int count = 0; !count; rank_sleep(0.005))
        CHECK_OK(tutti_comm_lost(team->comm, lost, &count));
    rank_sleep(0.6);
}

static void check_send_to_nobody(struct team *team, bool replayed)
{
    for (size_t count = 4; count <= 40000; count *= 10000) {
        struct call call = call_send(1, count, 1);
        team_reconnect(team);
        call_prepare(team, &call);
        void *graph = NULL;
        if (team->rank == 0 && replayed) {
            graph_begin(team->stream);
            call_issue(team, &call);
            graph = graph_end(team->stream);
        }
        rank_barrier();
        if (team->rank == 1) {
            CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
            continue;
        }
        await_loss(team);
        if (graph)
            graph_launch(graph, team->stream);
        CHECK_FAILS(team_outcome(team, graph ? TUTTI_OK : call_try(team, &call, team->stream)), TUTTI_ERROR_PEER,
                    "rank 1 destroyed its communicator while rank 0 needed it for send");
        if (graph)
            graph_destroy(graph);
    }
}

static void a_send_to_a_rank_that_is_gone_fails(struct team *team)
{
    check_send_to_nobody(team, false);
}

static void a_replayed_send_to_a_rank_that_is_gone_fails(struct team *team)
{
    check_send_to_nobody(team, true);
}

/* Only rank 0 is impatient. Making the communicator counts too, so a first one has warmed the processes up. */
static void a_late_peer_times_out(struct team *team)
{
    team->options.timeout = team->rank == 0 ? 2 : team->options.timeout;
    team_reconnect(team);
    struct call call = call_all_reduce(1000);
    call_prepare(team, &call);
    double start = rank_clock();
    if (team->rank != 2) {
        tutti_status status = team_outcome(team, call_try(team, &call, team->stream));
        CHECK(status != TUTTI_OK);
        CHECK_CONTAINS(tutti_last_error(), "rank 2");
        call_verify_poisoned(team, &call);
    }
    if (team->rank == 0) {
        CHECK(rank_clock() - start > 1.9);
        check_stays_failed(team, TUTTI_ERROR_TIMEOUT, "rank 2");
    }
}

static void a_peer_that_never_joins_times_out(struct team *team)
{
    tutti_id id = team_share_id();
    tutti_comm *comm = NULL;
    team->options.timeout = 0.5;
    CHECK_FAILS(tutti_comm_create(&id, 0, 2, &team->options, &comm), TUTTI_ERROR_TIMEOUT, "rank 1");
    CHECK_OK(tutti_comm_destroy(comm));
}

/* ---- Revoke and abort ---- */

struct ending {
    tutti_status (*end)(tutti_comm *comm);
    tutti_comm *comm;
    tutti_status status;
};

static void *end_communicator(void *argument)
{
    struct ending *ending = argument;
    rank_sleep(0.2);
    ending->status = ending->end(ending->comm);
    return NULL;
}

static void revoke_stops_running_work_but_not_a_split(struct team *team)
{
    struct call call = call_all_reduce(1000);
    call_prepare(team, &call);
    if (team->rank == 0) {
        pthread_t thread;
        struct ending ending = {tutti_comm_revoke, team->comm, TUTTI_OK};
        CHECK_EQUAL(pthread_create(&thread, NULL, end_communicator, &ending), 0);
        CHECK_ENDS(team, &call, TUTTI_ERROR_ABORTED, "revoke");
        pthread_join(thread, NULL);
        CHECK_OK(ending.status);
        call_verify_poisoned(team, &call);
        check_stays_failed(team, TUTTI_ERROR_ABORTED, "revoke");
    }
    rank_barrier();
    CHECK_OK(tutti_comm_revoke(team->comm));
    tutti_comm *child;
    CHECK_OK(tutti_comm_split(team->comm, 0, 0, NULL, &child));
    CHECK_OK(tutti_comm_destroy(team_swap(team, child)));
    check_usable(team);
}

struct caller {
    struct team *team;
    const struct call *call;
    tutti_status status;
};

static void *call_on_thread(void *argument)
{
    struct caller *caller = argument;
    backend_enter(caller->team->rank);
    caller->status = call_try(caller->team, caller->call, caller->team->stream);
    return NULL;
}

/* Abort frees the communicator, so it must not come before the call has begun. The launch count tells. */
static void abort_stops_another_threads_call(struct team *team)
{
    struct call call = call_all_reduce(900001);
    call_prepare(team, &call);
    if (team->rank == 0) {
        pthread_t thread;
        struct team copy = *team;
        struct caller caller = {&copy, &call, TUTTI_OK};
        uint64_t launches = team_info(team).launches;
        CHECK_EQUAL(pthread_create(&thread, NULL, call_on_thread, &caller), 0);
        while (team_info(team).launches == launches)
            rank_sleep(0.001);
        rank_sleep(0.05);
        CHECK_OK(tutti_comm_abort(team_swap(team, NULL)));
        pthread_join(thread, NULL);
        CHECK(caller.status == TUTTI_ERROR_ABORTED || (backend_is_gpu() && caller.status == TUTTI_OK));
        call_verify_poisoned(team, &call);
    } else if (team->rank == 1) {
        CHECK(team_outcome(team, call_try(team, &call, team->stream)) != TUTTI_OK);
        CHECK_CONTAINS(tutti_last_error(), "rank 0");
        call_verify_poisoned(team, &call);
    }
}

static void abort_stops_the_making_of_a_communicator(struct team *team)
{
    tutti_id id = team_share_id();
    tutti_comm *comm;
    team->options.nonblocking = 1;
    team->options.timeout = 1e6;
    CHECK_EQUAL(tutti_comm_create(&id, 0, 2, &team->options, &comm), TUTTI_IN_PROGRESS);
    rank_sleep(0.05);
    CHECK_OK(tutti_comm_abort(comm));
}

const struct test failures_tests[] = {
    {TEST(another_collective_is_caught), .ranks = {4}, .hosts = "aabb", .no_comm = true},
    {TEST(another_count_is_caught), .ranks = {4}, .hosts = "abcd", .no_comm = true},
    {TEST(another_count_is_caught), .ranks = {3}, .no_comm = true, .min_blocks = 2},
    {TEST(another_type_is_caught), .ranks = {4}, .no_comm = true},
    {TEST(another_operator_is_caught), .ranks = {4}, .no_comm = true},
    {TEST(another_root_is_caught), .ranks = {4}, .hosts = "abab", .no_comm = true},
    {TEST(a_receive_must_agree_with_its_send), .ranks = {2}, .hosts = "ab", .no_comm = true},
    {TEST(a_receive_must_agree_with_its_send), .ranks = {2}, .no_comm = true, .min_blocks = 2},
    {TEST(a_receive_against_a_collective_is_caught), .ranks = {2}, .hosts = "ab", .no_comm = true},
    {TEST(a_failed_call_in_place_spares_the_input_that_it_keeps), .ranks = {3}, .hosts = "aab", .no_comm = true},
    {TEST(uneven_counts_must_agree), .ranks = {2}, .hosts = "ab"},
    {TEST(uneven_counts_must_agree), .ranks = {2}, .min_blocks = 4},
    {TEST(a_failed_uneven_call_poisons_its_output), .ranks = {2}, .no_comm = true, .min_blocks = 4},
    {TEST(a_peer_that_destroys_its_communicator_is_named), .ranks = {3}, .hosts = "abc"},
    {TEST(a_send_to_a_rank_that_is_gone_fails), .ranks = {2}, .hosts = "ab", .no_comm = true},
    {TEST(a_replayed_send_to_a_rank_that_is_gone_fails), .ranks = {2}, .hosts = "ab", .no_comm = true,
     .only = TUTTI_BACKEND_CUDA},
    {TEST(a_late_peer_times_out), .ranks = {3}},
    {TEST(a_peer_that_never_joins_times_out), .ranks = {1}, .no_comm = true},
    {TEST(revoke_stops_running_work_but_not_a_split), .ranks = {2}, .hosts = "ab"},
    {TEST(abort_stops_another_threads_call), .ranks = {3}, .hosts = "abb"},
    {TEST(abort_stops_the_making_of_a_communicator), .ranks = {1}, .no_comm = true},
    {TEST(a_peer_that_exits_is_named), .ranks = {3}, .deaths = true},
    {TEST(survivors_of_a_killed_peer_shrink_and_go_on), .ranks = {4}, .hosts = "aabb", .deaths = true},
    {0},
};
