/* Groups. */
#include "collectives/call.h"

static void draw_calls(struct team *team, struct call *calls, int count, size_t bytes)
{
    for (int i = 0; i < count; i++)
        calls[i] = call_random(team, bytes);
    calls_prepare(team, calls, count);
}

static void only_the_outermost_end_runs_calls(struct team *team)
{
    struct call calls[3];
    draw_calls(team, calls, 3, 4 * KIB);
    CHECK_OK(tutti_group_start());
    call_issue(team, &calls[0]);
    calls_issue_grouped(team, &calls[1], 1);
    call_issue(team, &calls[2]);
    for (int i = 0; i < 3; i++)
        call_verify_untouched(team, &calls[i]);
    CHECK_OK(tutti_group_end());
    calls_verify(team, calls, 3);
}

static void an_empty_group_launches_nothing(struct team *team)
{
    uint64_t before = team_info(team).launches;
    calls_issue_grouped(team, NULL, 0);
    CHECK_EQUAL(team_info(team).launches, before);
}

static void small_calls_share_a_launch(struct team *team)
{
    struct call calls[16];
    for (int i = 0; i < LENGTH(calls); i++)
        calls[i] = call_all_reduce(10 + (size_t)i);
    calls_prepare(team, calls, LENGTH(calls));
    uint64_t before = team_info(team).launches;
    calls_issue(team, calls, 8);
    CHECK_EQUAL(team_info(team).launches - before, 8);
    calls_issue_grouped(team, calls + 8, 8);
    CHECK_EQUAL(team_info(team).launches - before, 9);
    calls_verify(team, calls, LENGTH(calls));
}

static void a_group_mixes_collectives_types_and_sizes(struct team *team)
{
    static const int lengths[] = {2, 17, 63, 64, 65, 300};
    struct call calls[300];
    for (int i = 0; i < LENGTH(lengths); i++) {
        for (int j = 0; j < lengths[i]; j++)
            calls[j] = call_random(team, j % 50 == 1 ? 300 * KIB : KIB);
        team_rewind(team);
        calls_prepare(team, calls, lengths[i]);
        calls_issue_grouped(team, calls, lengths[i]);
        calls_verify(team, calls, lengths[i]);
    }
}

static void a_group_mixes_collectives_with_messages(struct team *team)
{
    struct call calls[] = {
        call_send((team->rank + 1) % team->size, 300007, 1),
        call_all_reduce(100003),
        {.collective = TUTTI_BARRIER},
        call_recv((team->rank + team->size - 1) % team->size, 300007, 1),
        {TUTTI_ALL_GATHER, TUTTI_BFLOAT16, .count = 33},
    };
    calls_prepare(team, calls, LENGTH(calls));
    calls_issue_grouped(team, calls, LENGTH(calls));
    calls_verify(team, calls, LENGTH(calls));
}

static void ranks_may_group_differently(struct team *team)
{
    struct call calls[60];
    for (int i = 0; i < LENGTH(calls); i++)
        calls[i] = i % 10 == 5 ? call_all_reduce(50021) : i < 20 ? call_all_reduce(31) : call_random(team, 8 * KIB);
    calls_prepare(team, calls, LENGTH(calls));
    static const int lengths[] = {1, 60, 4, 15};
    int length = lengths[team->rank % LENGTH(lengths)];
    for (int i = 0; i < LENGTH(calls); i += length)
        (length == 1 ? calls_issue : calls_issue_grouped)(team, calls + i, length);
    calls_verify(team, calls, LENGTH(calls));
}

/* The ranks name the communicators in opposite orders, so running one after the other would deadlock. */
static void communicators_of_a_group_run_side_by_side(struct team *team)
{
    struct team other;
    team_open(&other, team, NULL);
    team_reconnect(&other);
    struct team *teams[] = {team->rank % 2 ? team : &other, team->rank % 2 ? &other : team};
    for (size_t count = 5; count < 1000000; count *= 50) {
        struct call calls[] = {call_all_reduce(count), call_all_reduce(count)};
        other.next_seed += 100;
        for (int i = 0; i < 2; i++)
            call_prepare(teams[i], &calls[i]);
        CHECK_OK(tutti_group_start());
        for (int i = 0; i < 2; i++)
            call_issue(teams[i], &calls[i]);
        CHECK_OK(tutti_group_end());
        for (int i = 0; i < 2; i++)
            call_verify(teams[i], &calls[i]);
    }
    rank_barrier();
    team_close(&other);
}

/* ---- Calls that use each other's buffers ---- */

enum { WORDS = 1000, BUFFERS = 4 };

static uint32_t *buffer_of(char *memory, size_t number)
{
    return (uint32_t *)memory + number * WORDS;
}

/* Seeded sums from one buffer to another, which the host repeats in order. */
static void check_chains(struct team *team, tutti_comm *other)
{
    for (int round = 0; round < 40; round++) {
        uint32_t values[BUFFERS];
        for (size_t i = 0; i < (size_t)BUFFERS * WORDS; i++)
            ((uint32_t *)team->image)[i] = values[i / WORDS] = (uint32_t)(i / WORDS + 1);
        stream_copy(team->stream, team->memory, team->image, sizeof(uint32_t[BUFFERS][WORDS]));
        CHECK_OK(tutti_group_start());
        for (int i = 0; i < 12; i++) {
            const size_t from = team_random(team, BUFFERS), to = team_random(team, BUFFERS);
            CHECK_OK(tutti_all_reduce(other && i < 6 ? other : team->comm, buffer_of(team->memory, from),
                                      buffer_of(team->memory, to), round % 2 ? WORDS : 4, TUTTI_UINT32, TUTTI_SUM,
                                      team->stream));
            values[to] = values[from] * (uint32_t)team->size;
        }
        CHECK_OK(tutti_group_end());
        stream_copy(team->stream, team->download, team->memory, sizeof(uint32_t[BUFFERS][WORDS]));
        stream_wait(team->stream);
        for (size_t number = 0; number < BUFFERS; number++)
            for (int i = 0; i < (round % 2 ? WORDS : 4); i++)
                CHECK_EQUAL(buffer_of(team->download, number)[i], values[number]);
    }
}

static void collectives_that_share_buffers_run_in_order(struct team *team)
{
    check_chains(team, NULL);
}

static void communicators_that_share_buffers_run_in_order(struct team *team)
{
    tutti_comm *other;
    CHECK_OK(tutti_comm_split(team->comm, 0, 0, NULL, &other));
    check_chains(team, other);

    CHECK_OK(tutti_group_start());
    for (int i = 0; i < 3; i++)
        CHECK_OK(tutti_all_reduce(i == 1 ? other : team->comm, team->memory, team->memory, 4, TUTTI_UINT32, TUTTI_SUM,
                                  team->stream));
    CHECK_FAILS(tutti_group_end(), TUTTI_ERROR_USAGE, "each use the other's results");
    rank_barrier();
    CHECK_OK(tutti_comm_destroy(other));
}

static void a_collective_on_what_a_message_brings_is_refused(struct team *team)
{
    CHECK_OK(tutti_group_start());
    CHECK_OK(tutti_recv(team->comm, team->memory, 4, TUTTI_UINT32, !team->rank, team->stream));
    CHECK_OK(tutti_broadcast(team->comm, team->memory, team->memory, 4, TUTTI_UINT32, 0, team->stream));
    CHECK_FAILS(tutti_group_end(), TUTTI_ERROR_USAGE, "call 2 of the group, broadcast, uses the buffer of an earlier");
    check_usable(team);
}

static uint32_t word_of(int rank, size_t place)
{
    return (uint32_t)(place * RANKS_MAX + rank);
}

/* Seeded messages to ranks at some distance, from and to any place. The first round is a ring in place. */
static void messages_that_share_buffers_read_before_they_write(struct team *team)
{
    enum { MOST = 80 };
    for (int round = 0; round < 24; round++) {
        const size_t words = round % 4 ? 2000 : 300000, count = !round ? 1 : round % 8 == 1 ? MOST : 1 + round % 3;
        uint32_t *memory = (uint32_t *)team->memory, *expected = (uint32_t *)team->image;
        for (size_t i = 0; i < words; i++)
            expected[i] = word_of(team->rank, i);
        stream_copy(team->stream, memory, expected, 4 * words);
        stream_wait(team->stream);
        CHECK_OK(tutti_group_start());
        for (size_t message = 0; message < count; message++) {
            const size_t length = round ? team_random(team, words / 2) : words, room = words - length + 1;
            const size_t from = team_random(team, room), to = team_random(team, room);
            const int distance = round ? (int)team_random(team, team->size) : 1;
            const int source = (team->rank + team->size - distance) % team->size;
            CHECK_OK(tutti_recv(team->comm, memory + to, length, TUTTI_UINT32, source, team->stream));
            CHECK_OK(tutti_send(team->comm, memory + from, length, TUTTI_UINT32, (team->rank + distance) % team->size,
                                team->stream));
            for (size_t i = 0; i < length && (source != team->rank || from != to); i++)
                expected[to + i] = word_of(source, from + i);
        }
        CHECK_OK(tutti_group_end());
        stream_copy(team->stream, team->download, memory, 4 * words);
        stream_wait(team->stream);
        for (size_t i = 0; i < words; i++)
            CHECK_EQUAL(((uint32_t *)team->download)[i], expected[i]);
    }
}

static void messages_of_two_communicators_on_one_buffer_are_refused(struct team *team)
{
    tutti_comm *other;
    CHECK_OK(tutti_comm_split(team->comm, 0, 0, NULL, &other));
    CHECK_OK(tutti_group_start());
    CHECK_OK(tutti_send(team->comm, team->memory, 4, TUTTI_UINT32, !team->rank, team->stream));
    CHECK_OK(tutti_recv(other, team->memory + 12, 4, TUTTI_UINT32, !team->rank, team->stream));
    CHECK_FAILS(tutti_group_end(), TUTTI_ERROR_USAGE, "calls 1 and 2 of the group are messages of two communicators");
    check_usable(team);
    CHECK_OK(tutti_comm_destroy(other));
}

static void a_failure_inside_runs_nothing(struct team *team)
{
    struct call call = call_all_reduce(100);
    call_prepare(team, &call);
    CHECK_OK(tutti_group_start());
    call_issue(team, &call);
    CHECK_FAILS(tutti_broadcast(team->comm, call.send, call.recv, 1, TUTTI_INT8, 99, team->stream),
                TUTTI_ERROR_ARGUMENT, "root");
    CHECK_FAILS(tutti_group_end(), TUTTI_ERROR_ARGUMENT, "root");

    CHECK_OK(tutti_group_start());
    call_issue(team, &call);
    CHECK_FAILS(tutti_report(TUTTI_ERROR_USAGE, "a wrapper's cause"), TUTTI_ERROR_USAGE, "a wrapper's cause");
    CHECK_FAILS(tutti_group_end(), TUTTI_ERROR_USAGE, "a wrapper's cause");

    call_verify_untouched(team, &call);
    check_usable(team);
}

static double estimate(struct team *team, const struct call *calls, int count)
{
    double microseconds = 0;
    CHECK_OK(tutti_group_start());
    calls_issue(team, calls, count);
    CHECK_OK(tutti_group_estimate(&microseconds));
    return microseconds;
}

static void an_estimate_runs_nothing(struct team *team)
{
    struct call calls[] = {call_all_reduce(10), call_all_reduce(500000)};
    calls_prepare(team, calls, 2);
    if (team->rank == 0) {
        CHECK(estimate(team, calls, 1) > 0);
        CHECK(estimate(team, calls, 2) > estimate(team, calls, 1));
    }
    call_verify_untouched(team, &calls[0]);
    check_usable(team);
}

static void drive_ranks(struct team *team, int size, bool one_stream)
{
    tutti_id id = team_share_id();
    tutti_comm *comms[4];
    CHECK_OK(tutti_group_start());
    for (int rank = 0; rank < size; rank++)
        CHECK_OK(tutti_comm_create(&id, rank, size, &team->options, &comms[rank]));
    CHECK_OK(tutti_group_end());

    struct team teams[4];
    for (int rank = 0; rank < size; rank++)
        team_open(&teams[rank], team, comms[rank]);
    for (uint64_t round = 1; round <= 60; round++) {
        struct call calls[4][3];
        for (int rank = 0; rank < size; rank++) {
            calls[rank][0] = call_random(&teams[rank], round % 6 ? 4 * KIB : 2 * MIB);
            calls[rank][1] = call_send((rank + 1) % size, round * 1000, round);
            calls[rank][2] = call_recv((rank + size - 1) % size, round * 1000, round);
            team_rewind(&teams[rank]);
            calls_prepare(&teams[rank], calls[rank], 3);
            stream_wait(teams[rank].stream);
        }
        int count = round % 2 ? 3 : 1;
        CHECK_OK(tutti_group_start());
        for (int i = 0; i < size * count; i++) {
            int rank = (i + (int)round) % size;
            CHECK_OK(call_try(&teams[rank], &calls[rank][i / size], one_stream ? team->stream : teams[rank].stream));
        }
        CHECK_OK(tutti_group_end());
        stream_wait(team->stream);
        for (int rank = 0; rank < size; rank++)
            calls_verify(&teams[rank], calls[rank], count);
    }
    for (int rank = 0; rank < size; rank++)
        team_close(&teams[rank]);
}

static void one_thread_drives_several_ranks(struct team *team)
{
    drive_ranks(team, 2, false);
    drive_ranks(team, 4, false);
}

static void ranks_of_one_thread_may_share_a_stream(struct team *team)
{
    drive_ranks(team, 3, true);
}

const struct test groups_tests[] = {
    {TEST(only_the_outermost_end_runs_calls), .ranks = {1, 3}},
    {TEST(an_empty_group_launches_nothing), .ranks = {2}},
    {TEST(small_calls_share_a_launch), .ranks = {4}, .meshes = true},
    {TEST(a_group_mixes_collectives_types_and_sizes), .ranks = {1, 2, 8}},
    {TEST(a_group_mixes_collectives_types_and_sizes), .ranks = {3}, .min_blocks = 3},
    {TEST(a_group_mixes_collectives_with_messages), .ranks = {1, 4}, .hosts = "aabb"},
    {TEST(ranks_may_group_differently), .ranks = {4}},
    {TEST(ranks_may_group_differently), .ranks = {3}, .min_blocks = 2},
    {TEST(communicators_of_a_group_run_side_by_side), .ranks = {2, 3}, .hosts = "aab"},
    {TEST(collectives_that_share_buffers_run_in_order), .ranks = {3}, .min_blocks = 2},
    {TEST(communicators_that_share_buffers_run_in_order), .ranks = {1, 2}},
    {TEST(a_collective_on_what_a_message_brings_is_refused), .ranks = {2}},
    {TEST(messages_that_share_buffers_read_before_they_write), .ranks = {1, 3}, .hosts = "aab"},
    {TEST(messages_of_two_communicators_on_one_buffer_are_refused), .ranks = {2}},
    {TEST(a_failure_inside_runs_nothing), .ranks = {2}},
    {TEST(an_estimate_runs_nothing), .ranks = {2}},
    {TEST(one_thread_drives_several_ranks), .ranks = {1}, .no_comm = true},
    {TEST(ranks_of_one_thread_may_share_a_stream), .ranks = {1}, .no_comm = true, .only = TUTTI_BACKEND_CUDA},
    {0},
};
