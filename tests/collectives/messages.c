/* Send, receive and the barrier. */
#include <stdatomic.h>
#include <stdlib.h>

#include "collectives/call.h"

static int next_rank(const struct team *team)
{
    return (team->rank + 1) % team->size;
}

static int previous_rank(const struct team *team)
{
    return (team->rank + team->size - 1) % team->size;
}

/* Rank 0's end or rank 1's of a message from 0 to 1. */
static struct call one_way(const struct team *team, size_t count, uint64_t seed)
{
    return team->rank == 0 ? call_send(1, count, seed) : call_recv(0, count, seed);
}

static void messages_of_every_type_and_size_arrive(struct team *team)
{
    uint64_t seed = 1;
    for (size_t bytes = 8; bytes <= 4 * MIB; bytes *= 2) {
        for (int step = -1; step <= 1; step++, seed++) {
            struct call call = one_way(team, 0, seed);
            call.type = (tutti_type)(seed % TYPE_COUNT);
            call.count = bytes / reference_width(call.type) + (size_t)step;
            call_check(team, call);
        }
    }
}

static void a_large_message_goes_there_and_back(struct team *team)
{
    size_t count = team->capacity / 4 - 1001;
    call_check(team, one_way(team, count, 1));
    call_check(team, team->rank == 1 ? call_send(0, count, 2) : call_recv(1, count, 2));
}

/* Both ends keep the order while either lags, and whichever of them groups its calls. */
static void messages_match_in_order(struct team *team)
{
    for (int round = 0; round < 8; round++) {
        struct call calls[40];
        for (int i = 0; i < LENGTH(calls); i++)
            calls[i] = one_way(team, i % 4 == 1 ? 0 : i % 8 == 2 ? 100003 : 100, round * 100 + i + 1);
        team_rewind(team);
        calls_prepare(team, calls, LENGTH(calls));
        if (team->rank == round / 4)
            rank_sleep(0.01);
        (round >> team->rank & 1 ? calls_issue_grouped : calls_issue)(team, calls, LENGTH(calls));
        calls_verify(team, calls, LENGTH(calls));
    }
}

static void messages_to_oneself_match_in_order(struct team *team)
{
    int self = team->rank;
    struct call calls[] = {call_recv(self, 7, 1), call_send(self, 7, 1),      call_send(self, 300007, 2),
                           call_send(self, 0, 3), call_recv(self, 300007, 2), call_recv(self, 0, 3)};
    calls_prepare(team, calls, LENGTH(calls));
    calls_issue_grouped(team, calls, LENGTH(calls));
    calls_verify(team, calls, LENGTH(calls));
}

static void a_ring_moves_together(struct team *team)
{
    static const size_t counts[] = {0, 1, 1021, 65537, 2000003};
    for (int i = 0; i < LENGTH(counts); i++) {
        struct call send = call_send(next_rank(team), counts[i], (uint64_t)i + 1);
        struct call recv = call_recv(previous_rank(team), counts[i], (uint64_t)i + 1);
        struct call calls[] = {i % 2 ? recv : send, i % 2 ? send : recv};
        team_rewind(team);
        calls_prepare(team, calls, 2);
        calls_issue_grouped(team, calls, 2);
        calls_verify(team, calls, 2);
    }
}

/* On the odd ranks an empty message to oneself, sent twice, rules out the small p2p kernel. */
static void small_messages_pass_between_both_kernels(struct team *team)
{
    static const size_t bytes[] = {0, 1, 1023, 16384, 16385, 32768, 32769, 65536, 65537};
    for (int i = 0; i < 3 * LENGTH(bytes); i++) {
        struct call calls[2 * RANKS_MAX + 2];
        int count = 0;
        for (int peer = 0; peer < team->size + team->rank % 2; peer++, count += 2) {
            const bool extra = peer == team->size;
            calls[count] = call_send(extra ? team->rank : peer, extra ? 0 : bytes[i / 3], (uint64_t)i + 1);
            calls[count + 1] = call_recv(extra ? team->rank : peer, extra ? 0 : bytes[i / 3], (uint64_t)i + 1);
            calls[count].type = calls[count + 1].type = TUTTI_UINT8;
        }
        team_rewind(team);
        calls_prepare(team, calls, count);
        calls_issue_grouped(team, calls, count);
        calls_verify(team, calls, count);
    }
}

static void a_message_is_relayed_without_groups(struct team *team)
{
    for (uint64_t lap = 1; lap <= 20; lap++) {
        struct call send = call_send(next_rank(team), lap * 1000, lap);
        struct call recv = call_recv(previous_rank(team), lap * 1000, lap);
        call_check(team, team->rank == 0 ? send : recv);
        call_check(team, team->rank == 0 ? recv : send);
    }
}

static size_t pair_size(const struct team *team, int from, int to, int turn)
{
    size_t large = team->capacity / 16 / (size_t)team->size;
    return mix(from * RANKS_MAX + to, turn) % (turn == 1 ? large : 200);
}

/* All receives are noted before any send, so nothing moves unless the whole group moves together. */
static void hundreds_of_messages_to_all_peers_share_a_group(struct team *team)
{
    struct call calls[2 * (150 + 2 * RANKS_MAX)];
    int turns = 150 / team->size + 1, half = turns * team->size;
    for (int i = 0; i < half; i++) {
        int peer = i % team->size, turn = i / team->size;
        calls[i] = call_recv(peer, pair_size(team, peer, team->rank, turn), (uint64_t)turn + 1);
        calls[half + i] = call_send(peer, pair_size(team, team->rank, peer, turn), (uint64_t)turn + 1);
    }
    calls_prepare(team, calls, 2 * half);
    calls_issue_grouped(team, calls, 2 * half);
    calls_verify(team, calls, 2 * half);
}

/* Rank 1 replies only once it has everything, and rank 0 receives the reply in the group that sends it all. */
static void a_reply_may_wait_for_any_number_of_messages(struct team *team)
{
    static const int lengths[] = {72, 73, 161, 5000};
    struct call *calls = calloc(5001, sizeof *calls);
    CHECK(calls);
    for (int round = 0; round < LENGTH(lengths); round++) {
        const int count = lengths[round];
        for (int i = 0; i < count; i++)
            calls[i] = one_way(team, i % 1000 == 70 ? 300007 : 16, (uint64_t)i + 1);
        calls[count] = team->rank ? call_send(0, 1, 1) : call_recv(1, 1, 1);
        team_rewind(team);
        calls_prepare(team, calls, count + 1);
        calls_issue_grouped(team, calls, count + !team->rank);
        if (team->rank)
            call_issue(team, &calls[count]);
        calls_verify(team, calls, count + 1);
    }
    free(calls);
}

/* Rank 0 has one group for all its peers, which take their turns from the last down: each waits for a word from the
 * one after it, and only then receives a message that is too large for any slot. */
static void a_group_may_have_any_number_of_peers(struct team *team)
{
    const int last = team->size - 1;
    struct call calls[2 * RANKS_MAX];
    int count = 0;
    for (int peer = 1; team->rank == 0 && peer <= last; peer++) {
        calls[count++] = call_send(peer, 20011, (uint64_t)peer);
        calls[count++] = call_recv(peer, 20011, (uint64_t)peer);
    }
    if (team->rank > 0) {
        if (team->rank < last)
            calls[count++] = call_recv(team->rank + 1, 1, 1);
        calls[count++] = call_recv(0, 20011, (uint64_t)team->rank);
        calls[count++] = call_send(0, 20011, (uint64_t)team->rank);
        if (team->rank > 1)
            calls[count++] = call_send(team->rank - 1, 1, 1);
    }
    calls_prepare(team, calls, count);
    (team->rank == 0 ? calls_issue_grouped : calls_issue)(team, calls, count);
    calls_verify(team, calls, count);
}

/* The table of its messages is in the graph, and after the communicator's end the replay only poisons. */
static void a_graph_replays_any_number_of_messages(struct team *team)
{
    struct call calls[600];
    for (int i = 0; i < LENGTH(calls); i++)
        calls[i] = (i % 2 ? call_send : call_recv)(!team->rank, 100, (uint64_t)i / 2 + 1);
    calls_prepare(team, calls, LENGTH(calls));
    graph_begin(team->stream);
    calls_issue_grouped(team, calls, LENGTH(calls));
    void *graph = graph_end(team->stream);
    for (int replay = 0; replay < 3; replay++) {
        for (int i = 0; i < LENGTH(calls); i++)
            call_reload(team, &calls[i], (uint64_t)(i / 2 + replay) + 1);
        if (replay == 2)
            team_reconnect(team);
        graph_launch(graph, team->stream);
        for (int i = 0; i < LENGTH(calls); i++)
            (replay == 2 ? call_verify_poisoned : call_verify)(team, &calls[i]);
    }
    graph_destroy(graph);
}

/* With TUTTI_MATCH_BYTES, rank 0 sees bytes where the others see words. */
static void copies_may_agree_only_in_bytes(struct team *team)
{
    team->options.flags = TUTTI_MATCH_BYTES;
    team_reconnect(team);
    for (int i = 0; i < 2 * TUTTI_RECV; i++) {
        struct call call = {i / 2, TUTTI_UINT32, .count = i % 2 ? 100003 : 100, .seed = (uint64_t)i + 1};
        if (collective_reduces(call.collective) || call.collective == TUTTI_ALL_TO_ALL_V)
            continue;
        if (call.collective == TUTTI_SEND) {
            call.collective = team->rank ? TUTTI_RECV : TUTTI_SEND;
            call.root = !team->rank;
        }
        team_rewind(team);
        call_prepare(team, &call);
        struct call seen = call;
        if (team->rank == 0) {
            seen.type = TUTTI_INT8;
            seen.count *= 4;
        }
        call_issue(team, &seen);
        call_verify(team, &call);
    }
    CHECK_FAILS(team_outcome(team, tutti_all_gather(team->comm, team->memory, team->memory + KIB, 4,
                                                    team->rank ? TUTTI_UINT32 : TUTTI_INT8, team->stream)),
                TUTTI_ERROR_MISMATCH, "all_gather(16 bytes)");
}

static void a_grouped_hub_serves_ungrouped_peers(struct team *team)
{
    struct call calls[2 * RANKS_MAX];
    int count = 0;
    for (int peer = 0; peer < team->size; peer++) {
        if ((peer == 0) != (team->rank == 0)) {
            calls[count++] = call_send(peer, 200003, 1);
            calls[count++] = call_recv(peer, 200003, 1);
        }
    }
    calls_prepare(team, calls, count);
    (team->rank == 0 ? calls_issue_grouped : calls_issue)(team, calls, count);
    calls_verify(team, calls, count);
}

static void messages_need_nothing_from_other_ranks(struct team *team)
{
    for (uint64_t seed = 1; seed <= 3; seed++) {
        for (uint64_t i = 0; team->rank < 2 && i < seed; i++)
            call_check(team, one_way(team, 5000, seed * 10 + i));
        rank_barrier();
        check_usable(team);
    }
}

static void a_barrier_waits_for_every_rank(struct team *team)
{
    atomic_int *arrived = rank_shared();
    for (int late = 0; late < team->size; late++) {
        if (team->rank == late)
            rank_sleep(0.02);
        atomic_fetch_add(&arrived[late], 1);
        CHECK_OK(tutti_barrier(team->comm, team->stream));
        stream_wait(team->stream);
        CHECK_EQUAL(atomic_load(&arrived[late]), team->size);
    }
}

const struct test messages_tests[] = {
    {TEST(messages_of_every_type_and_size_arrive), .ranks = {2}, .hosts = "ab"},
    {TEST(messages_of_every_type_and_size_arrive), .ranks = {2}, .per_process = 2, .min_blocks = 3},
    {TEST(a_large_message_goes_there_and_back), .ranks = {2}, .memory = 110 * MIB, .heavy = true},
    {TEST(messages_match_in_order), .ranks = {2}},
    {TEST(messages_to_oneself_match_in_order), .ranks = {1, 2}},
    {TEST(a_ring_moves_together), .ranks = {2, 3, 8}, .hosts = "aab", .memory = 17 * MIB},
    {TEST(a_ring_moves_together), .ranks = {3}, .memory = 17 * MIB, .max_blocks = 1},
    {TEST(small_messages_pass_between_both_kernels), .ranks = {2}, .min_blocks = 8},
    {TEST(small_messages_pass_between_both_kernels), .ranks = {3, 8}, .only = TUTTI_BACKEND_CUDA},
    {TEST(a_message_is_relayed_without_groups), .ranks = {5}},
    {TEST(hundreds_of_messages_to_all_peers_share_a_group), .ranks = {2, 9}, .memory = 32 * MIB},
    {TEST(hundreds_of_messages_to_all_peers_share_a_group), .ranks = {5}, .hosts = "abcab", .memory = 32 * MIB,
     .min_blocks = 2, .max_blocks = 2},
    {TEST(hundreds_of_messages_to_all_peers_share_a_group), .ranks = {72}, .only = TUTTI_BACKEND_CPU, .heavy = true},
    {TEST(a_reply_may_wait_for_any_number_of_messages), .ranks = {2}, .hosts = "ab", .memory = 16 * MIB},
    {TEST(a_group_may_have_any_number_of_peers),
     .hosts = "aabbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbcccccccccccccccccccccccccccccccccccccc", .memory = 16 * MIB,
     .only = TUTTI_BACKEND_CPU, .min_blocks = 2, .heavy = true},
    {TEST(a_graph_replays_any_number_of_messages), .ranks = {2}, .only = TUTTI_BACKEND_CUDA},
    {TEST(copies_may_agree_only_in_bytes), .ranks = {2}, .hosts = "ab", .no_comm = true},
    {TEST(a_grouped_hub_serves_ungrouped_peers), .ranks = {4}, .hosts = "aabc"},
    {TEST(messages_need_nothing_from_other_ranks), .ranks = {4}},
    {TEST(a_barrier_waits_for_every_rank), .ranks = {1, 2, 7}, .hosts = "abcdeab"},
    {0},
};
