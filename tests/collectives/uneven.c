/* The uneven all-gather and reduce-scatter, and the all-to-all whose counts are on the device. */
#include <string.h>

#include "collectives/team.h"

/* Places in a team's memory. */
enum { SEND_COUNTS = 0, RECV_COUNTS = 4 << 10, SEND = 8 << 10, RECV = 4 << 20, UNTOUCHED = 0x5a, SLACK = 8 };

static size_t count_of(uint64_t seed, int from, int to, size_t most)
{
    const uint64_t dice = mix(seed, (uint64_t)from << 32 | (uint64_t)to);
    return dice % 4 == 0 ? 0 : dice % 4 == 1 ? dice / 4 % 3 : dice / 4 % (most + 1);
}

static uint32_t word_of(uint64_t seed, int from, int to, size_t index)
{
    return (uint32_t)(mix(seed, (uint64_t)from << 32 | (uint64_t)to) + index * 2654435761U);
}

static void upload(struct team *team, size_t at, size_t bytes)
{
    stream_copy(team->stream, team->memory + at, team->image + at, bytes);
}

static const void *download(struct team *team, size_t at, size_t bytes)
{
    stream_copy(team->stream, team->download + at, team->memory + at, bytes);
    stream_wait(team->stream);
    return team->download + at;
}

static void check_bytes(struct team *team, size_t at, size_t bytes, int expected)
{
    const unsigned char *found = download(team, at, bytes);
    for (size_t i = 0; i < bytes; i++)
        CHECK_EQUAL(found[i], expected);
}

/* ---- All-gather and reduce-scatter ---- */

struct slices {
    size_t counts[RANKS_MAX], offsets[RANKS_MAX + 1];
};

static struct slices slices_of(const struct team *team, uint64_t seed, size_t most)
{
    struct slices slices = {{0}, {0}};
    for (int rank = 0; rank < team->size; rank++) {
        slices.counts[rank] = count_of(seed, rank, 0, most);
        slices.offsets[rank + 1] = slices.offsets[rank] + slices.counts[rank];
    }
    return slices;
}

static void an_all_gather_takes_each_ranks_count(struct team *team)
{
    for (uint64_t seed = 0; seed < 6; seed++) {
        const struct slices slices = slices_of(team, seed, seed < 4 ? 50 : 40000);
        const size_t total = 4 * slices.offsets[team->size];
        const size_t at = seed % 2 ? RECV + 4 * slices.offsets[team->rank] : SEND;
        for (size_t i = 0; i < slices.counts[team->rank]; i++)
            ((uint32_t *)(team->image + at))[i] = word_of(seed, team->rank, 0, i);
        stream_fill(team->stream, team->memory + RECV, UNTOUCHED, total + SLACK);
        upload(team, at, 4 * slices.counts[team->rank]);
        CHECK_OK(tutti_all_gather_v(team->comm, team->memory + at, team->memory + RECV, slices.counts, TUTTI_UINT32,
                                    team->stream));
        const uint32_t *found = download(team, RECV, total);
        for (int rank = 0; rank < team->size; rank++)
            for (size_t i = 0; i < slices.counts[rank]; i++)
                CHECK(*found++ == word_of(seed, rank, 0, i));
        check_bytes(team, RECV + total, SLACK, UNTOUCHED);
    }
}

static void a_reduce_scatter_gives_each_rank_its_count(struct team *team)
{
    for (uint64_t seed = 0; seed < 6; seed++) {
        const struct slices slices = slices_of(team, seed, seed < 4 ? 50 : 20000);
        const size_t first = slices.offsets[team->rank], count = slices.counts[team->rank];
        const size_t at = seed % 2 ? SEND + 4 * first : RECV;
        for (size_t i = 0; i < slices.offsets[team->size]; i++)
            ((uint32_t *)(team->image + SEND))[i] = word_of(seed, team->rank, 0, i);
        stream_fill(team->stream, team->memory + RECV, UNTOUCHED, 4 * count + SLACK);
        upload(team, SEND, 4 * slices.offsets[team->size]);
        CHECK_OK(tutti_reduce_scatter_v(team->comm, team->memory + SEND, team->memory + at, slices.counts, TUTTI_UINT32,
                                        TUTTI_SUM, team->stream));
        const uint32_t *found = download(team, at, 4 * count);
        for (size_t i = 0; i < count; i++) {
            uint32_t sum = 0;
            for (int rank = 0; rank < team->size; rank++)
                sum += word_of(seed, rank, 0, first + i);
            CHECK(found[i] == sum);
        }
        check_bytes(team, RECV + 4 * count, SLACK, UNTOUCHED);
    }
}

/* ---- The all-to-all ---- */

enum { ROW = 3, ROW_BYTES = 4 * ROW };

static void write_shares(struct team *team, uint64_t seed, size_t most)
{
    uint32_t *word = (uint32_t *)(team->image + SEND);
    for (int to = 0; to < team->size; to++) {
        const size_t count = count_of(seed, team->rank, to, most);
        ((int64_t *)team->image)[to] = (int64_t)count;
        for (size_t i = 0; i < count * ROW; i++)
            *word++ = word_of(seed, team->rank, to, i);
    }
    upload(team, SEND_COUNTS, (char *)word - team->image);
    stream_fill(team->stream, team->memory + RECV, UNTOUCHED, team->size * most * ROW_BYTES + SLACK);
}

static tutti_status exchange(struct team *team, size_t send_rows, size_t recv_rows)
{
    return tutti_all_to_all_v_on_device(team->comm, team->memory + SEND, send_rows, (int64_t *)team->memory,
                                        team->memory + RECV, recv_rows, (int64_t *)(team->memory + RECV_COUNTS), ROW,
                                        TUTTI_UINT32, team->stream);
}

static void check_shares(struct team *team, uint64_t seed, size_t most)
{
    const int64_t *counts = download(team, RECV_COUNTS, team->size * sizeof *counts);
    const uint32_t *found = download(team, RECV, team->size * most * ROW_BYTES);
    for (int from = 0; from < team->size; from++) {
        CHECK_EQUAL(counts[from], count_of(seed, from, team->rank, most));
        for (size_t i = 0; i < (size_t)counts[from] * ROW; i++)
            CHECK(*found++ == word_of(seed, from, team->rank, i));
    }
    check_bytes(team, (const char *)found - team->download, SLACK, UNTOUCHED);
}

static void an_all_to_all_reads_its_counts_on_the_device(struct team *team)
{
    static const size_t sizes[] = {2, 700, 9000, 60000};
    for (uint64_t seed = 0; seed < 7; seed++) {
        const size_t most = sizes[seed / 2];
        write_shares(team, seed, most);
        CHECK_OK(exchange(team, team->size * most, team->size * most));
        check_shares(team, seed, most);
    }
}

static tutti_status enqueue_exchange(struct team *team, const void *rows)
{
    return exchange(team, *(const size_t *)rows, *(const size_t *)rows);
}

/* The counts are gone before the calls run. */
static tutti_status enqueue_gather_and_scatter(struct team *team, const void *unused)
{
    (void)unused;
    size_t counts[RANKS_MAX];
    for (int rank = 0; rank < team->size; rank++)
        counts[rank] = rank + 1;
    char *all = team->memory + SEND;
    tutti_status status = tutti_all_gather_v(team->comm, team->memory, all, counts, TUTTI_INT16, team->stream);
    if (status == TUTTI_OK)
        status =
            tutti_reduce_scatter_v(team->comm, all, team->memory + RECV, counts, TUTTI_INT16, TUTTI_XOR, team->stream);
    explicit_bzero(counts, sizeof counts);
    return status;
}

/* The ranks are odd in number, so that the XOR of their copies is the value itself. */
static void they_are_enqueued_on_the_cpus_stream(struct team *team)
{
    write_shares(team, 1, 50);
    if (!team_enqueue_in_turn(team, enqueue_exchange, &(size_t){50 * (size_t)team->size}))
        return;
    check_shares(team, 1, 50);
    const size_t bytes = (team->rank + 1) * sizeof(int16_t);
    stream_fill(team->stream, team->memory, 0x80 + team->rank, bytes);
    CHECK(team_enqueue_in_turn(team, enqueue_gather_and_scatter, NULL));
    check_bytes(team, RECV, bytes, 0x80 + team->rank);
}

static void a_graph_replays_with_other_counts(struct team *team)
{
    enum { MOST = 3000 };
    graph_begin(team->stream);
    CHECK_OK(exchange(team, (size_t)team->size * MOST, (size_t)team->size * MOST));
    void *graph = graph_end(team->stream);
    for (uint64_t seed = 0; seed < 4; seed++) {
        write_shares(team, seed, MOST);
        graph_launch(graph, team->stream);
        check_shares(team, seed, MOST);
    }
    graph_destroy(graph);
}

static void counts_that_do_not_fit_fail_and_touch_nothing_outside(struct team *team)
{
    static const char *const causes[] = {"send_counts[0]", "send_counts[2]", "recv_counts[2]"};
    for (int fault = 0; fault < LENGTH(causes); fault++) {
        const bool errs = team->rank == 1;
        const size_t recv_rows = 12 - (errs && fault == 2);
        team_reconnect(team);
        for (int to = 0; to < team->size; to++)
            ((int64_t *)team->image)[to] = errs && fault == 0 && to == 0 ? -1 : 4;
        upload(team, SEND_COUNTS, team->size * sizeof(int64_t));
        stream_fill(team->stream, team->memory + RECV, UNTOUCHED, 12 * ROW_BYTES + SLACK);
        const tutti_status status = team_outcome(team, exchange(team, 12 - (errs && fault == 1), recv_rows));
        if (errs)
            CHECK_FAILS(status, TUTTI_ERROR_USAGE, causes[fault]);
        else if (fault == 0) /* rank 0 is sent the bad count */
            CHECK_FAILS(status, team->rank == 0 ? TUTTI_ERROR_USAGE : TUTTI_ERROR_PEER, "_counts[");
        else
            CHECK_FAILS(status, TUTTI_ERROR_PEER, "rank 1");
        check_bytes(team, RECV, recv_rows * ROW_BYTES, 0xff);
        check_bytes(team, RECV + recv_rows * ROW_BYTES, SLACK, UNTOUCHED);
    }
}

static void bad_arguments_are_named(struct team *team)
{
    const size_t counts[] = {4, 4};
    char *memory = team->memory;
    CHECK_FAILS(tutti_all_gather_v(team->comm, memory, memory + KIB, NULL, TUTTI_INT32, NULL), TUTTI_ERROR_ARGUMENT,
                "counts is NULL");
    CHECK_FAILS(tutti_all_gather_v(team->comm, memory + 4, memory, counts, TUTTI_INT32, NULL), TUTTI_ERROR_ARGUMENT,
                "overlap");
    CHECK_FAILS(tutti_reduce_scatter_v(team->comm, memory, NULL, counts, TUTTI_INT32, TUTTI_SUM, NULL),
                TUTTI_ERROR_ARGUMENT, "recv is NULL");
    CHECK_FAILS(tutti_reduce_scatter_v(team->comm, memory, memory + KIB, counts, TUTTI_INT32, 77, NULL),
                TUTTI_ERROR_ARGUMENT, "op");
    CHECK_FAILS(exchange(team, SIZE_MAX, 1), TUTTI_ERROR_ARGUMENT, "send_rows is");
    CHECK_FAILS(exchange(team, RECV, 1), TUTTI_ERROR_ARGUMENT, "must lie apart");
    CHECK_OK(team_outcome(team, tutti_barrier(team->comm, team->stream)));
}

const struct test uneven_tests[] = {
    {TEST(an_all_gather_takes_each_ranks_count), .ranks = {2}},
    {TEST(an_all_gather_takes_each_ranks_count), .ranks = {1}, .hosts = "aab", .heavy = true},
    {TEST(a_reduce_scatter_gives_each_rank_its_count), .ranks = {2}},
    {TEST(a_reduce_scatter_gives_each_rank_its_count), .ranks = {1}, .hosts = "aab", .heavy = true},
    {TEST(an_all_to_all_reads_its_counts_on_the_device), .ranks = {2}, .min_blocks = 4},
    {TEST(an_all_to_all_reads_its_counts_on_the_device), .ranks = {1, 4}, .hosts = "aab", .heavy = true},
    {TEST(they_are_enqueued_on_the_cpus_stream), .ranks = {3}},
    {TEST(a_graph_replays_with_other_counts), .ranks = {3}, .max_blocks = 2, .only = TUTTI_BACKEND_CUDA},
    {TEST(counts_that_do_not_fit_fail_and_touch_nothing_outside), .ranks = {3}, .no_comm = true, .heavy = true},
    {TEST(bad_arguments_are_named), .ranks = {2}},
    {0},
};
