/* The device API. Each test fills every rank's buffer with bytes that any rank can work out, runs a kernel, and
 * compares the whole buffer with what it should then hold. */
#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "device/orders.h"
#include "device/rig.h"
#include "tutti_channels.h"

enum { BYTES = 256 << 10, HALF = BYTES / 2, DIRECT = TUTTI_MEMORY_CHANNELS | TUTTI_PORT_CHANNELS };

struct bench {
    struct team *team;
    tutti_symmetric *buffer;
    tutti_channels channels;
    unsigned char *expected;
    uint64_t *failures;
    uint64_t seed;
    void *allocation; /* if the buffer is on the user's memory */
};

static struct bench set_up(struct team *team, unsigned kinds)
{
    struct bench bench = {team, .channels = TUTTI_CHANNELS_INIT, (unsigned char *)team->image,
                          (uint64_t *)(team->image + team->capacity) - 1};
    CHECK_OK(tutti_symmetric_create(team->comm, BYTES, &bench.buffer));
    CHECK_OK(tutti_channels_open(bench.buffer, kinds, GPU_BLOCKS, &bench.channels));
    *bench.failures = 0;
    rank_barrier();
    return bench;
}

/* The buffer lies at another offset on each rank, in memory that is registered already and holds 1 + rank. */
static struct bench set_up_on_registered(struct team *team, unsigned kinds)
{
    struct bench bench = {team, .channels = TUTTI_CHANNELS_INIT, (unsigned char *)team->image,
                          (uint64_t *)(team->image + team->capacity) - 1};
    tutti_region *region;
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_DEFAULT, team->options.device, 2 * BYTES, &bench.allocation));
    CHECK_OK(tutti_register(team->comm, bench.allocation, 2 * BYTES, &region));
    char *memory = (char *)bench.allocation + 16 + team->rank * 4112;
    stream_fill(team->stream, memory, 1 + team->rank, BYTES);
    stream_wait(team->stream);
    CHECK_OK(tutti_symmetric_register(team->comm, memory, BYTES, &bench.buffer));
    CHECK_OK(tutti_deregister(team->comm, region));
    CHECK_OK(tutti_channels_open(bench.buffer, kinds, GPU_BLOCKS, &bench.channels));
    CHECK(bench.channels.data == memory && bench.channels.bytes == BYTES);
    *bench.failures = 0;
    rank_barrier();
    return bench;
}

static void tear_down(struct bench *bench)
{
    rank_barrier();
    CHECK_OK(tutti_symmetric_destroy(bench->buffer));
    if (bench->allocation) {
        stream_fill(bench->team->stream, bench->allocation, 0, 2 * BYTES); /* it is still the user's */
        stream_wait(bench->team->stream);
        CHECK_OK(tutti_free(bench->allocation));
    }
}

/* Writes what that rank's buffer held before the kernel. No byte is 0, or could be part of a small flag. */
static void write_start(const struct bench *bench, unsigned char *to, int rank, size_t from, size_t bytes)
{
    const uint64_t salt = mix(bench->seed, (rank + bench->team->size) % bench->team->size);
    for (size_t i = from; i < from + bytes; i++)
        to[i - from] = (unsigned char)((i + salt) * UINT64_C(0x9e3779b97f4a7c15) >> 56 | 0x80);
}

/* What orders this before the proxy's writes runs through another process, where ThreadSanitizer cannot follow. An
 * empty put shows it the same order. */
static void load(struct bench *bench)
{
    CHECK_OK(tutti_symmetric_write(bench->buffer, 0, bench->expected, BYTES));
    if (!backend_is_gpu() && bench->channels.kinds & TUTTI_PORT_CHANNELS) {
        const tutti_port_channel own = tutti_port_channel_to(bench->channels, bench->team->rank, 0);
        CHECK(tutti_port_put(own, 0, 0, 0) && tutti_port_flush(own));
    }
    rank_barrier();
}

static void refill(struct bench *bench)
{
    bench->seed++;
    write_start(bench, bench->expected, bench->team->rank, 0, BYTES);
    load(bench);
}

static void launch(struct bench *bench, struct order order)
{
    order.failures = bench->failures;
#if HAVE_CUDA
    if (backend_is_gpu()) {
        CHECK_EQUAL(order_on_gpu(bench->channels, order, bench->team->stream), 0);
        return;
    }
#endif
    order_on_cpu(bench->channels, order);
}

/* No barrier comes first: the kernel's own waits must be enough. */
static void verify(struct bench *bench)
{
    unsigned char *got = (unsigned char *)bench->team->download;
    stream_wait(bench->team->stream);
    CHECK_OK(tutti_comm_status(bench->team->comm));
    CHECK_EQUAL(*bench->failures, 0);
    CHECK_OK(tutti_symmetric_read(bench->buffer, got, 0, BYTES));
    for (size_t i = memcmp(got, bench->expected, BYTES) ? 0 : BYTES; i < BYTES; i++)
        if (got[i] != bench->expected[i])
            rank_fail("byte %zu is %#x, not %#x", i, got[i], bench->expected[i]);
}

static void check_copy(struct bench *bench, struct order order)
{
    rank_case("deed %d of %lu bytes from %lu to %lu", order.deed, order.bytes, order.from, order.to);
    refill(bench);
    launch(bench, order);
    write_start(bench, bench->expected + order.to, bench->team->rank + (order.deed == GET ? 1 : -1), order.from,
                order.bytes);
    if (order.deed == PORT_PUT)
        memset(bench->expected + order.from, 0, order.bytes);
    verify(bench);
}

static void check_fails(struct bench *bench, struct order order, tutti_status status, const char *part)
{
    rank_case("deed %d, which should give \"%s\"", order.deed, part);
    launch(bench, order);
    stream_wait(bench->team->stream);
    CHECK_EQUAL(*bench->failures, 1);
    CHECK_FAILS(tutti_comm_status(bench->team->comm), status, part);
}

/* ---- Data ---- */

static void a_buffer_starts_as_zeros_and_shows_every_copy(struct team *team)
{
    struct bench bench = set_up(team, TUTTI_MEMORY_CHANNELS);
    memset(bench.expected, 0, BYTES);
    verify(&bench);
    CHECK(bench.channels.data == tutti_symmetric_data(bench.buffer, team->rank));
    CHECK((uintptr_t)bench.channels.data % 4096 == 0 && bench.channels.bytes == BYTES);
    CHECK(!tutti_symmetric_data(bench.buffer, team->size) && !tutti_symmetric_data(bench.buffer, -1));
    refill(&bench);
    for (int rank = 0; rank < team->size; rank++) {
        stream_copy(team->stream, team->download, tutti_symmetric_data(bench.buffer, rank), 100);
        stream_wait(team->stream);
        write_start(&bench, bench.expected, rank, 0, 100);
        CHECK(memcmp(team->download, bench.expected, 100) == 0);
    }
    tear_down(&bench);
}

static void puts_and_gets_take_any_size_and_alignment(struct team *team)
{
    static const size_t sizes[] = {0, 1, 47, 1000, 100003}, skews[][2] = {{0, 0}, {5, 5}, {4, 8}, {1, 7}};
    struct bench bench = set_up(team, TUTTI_MEMORY_CHANNELS);
    for (int i = 0; i < LENGTH(sizes) * LENGTH(skews); i++) {
        const size_t *skew = skews[i % LENGTH(skews)];
        check_copy(&bench, (struct order){(i + i / LENGTH(skews)) % 2 ? GET : PUT, .to = HALF + skew[0],
                                          .from = skew[1], .bytes = sizes[i / LENGTH(skews)]});
    }
    check_copy(&bench, (struct order){PUT, .to = HALF, .bytes = HALF});
    check_copy(&bench, (struct order){WORDS, .to = HALF, .from = 8, .bytes = 8008});
    tear_down(&bench);
}

static void packets_need_no_signal(struct team *team)
{
    struct bench bench = set_up(team, TUTTI_MEMORY_CHANNELS);
    for (int flag = 1; flag <= 3; flag++) {
        const size_t bytes = flag == 1 ? 8 : 4104, count = bytes / 8;
        refill(&bench);
        launch(&bench, (struct order){PACKETS, flag, .to = HALF, .from = 24, .bytes = bytes});
        for (int rank = 0; rank < team->size; rank++) {
            unsigned char *data = bench.expected + HALF + (2 * team->size + rank) * bytes;
            uint32_t *packets = (uint32_t *)(bench.expected + HALF + 2 * rank * bytes);
            write_start(&bench, data, rank, 24, bytes);
            for (size_t half = 0; half < 2 * count; half++) {
                memcpy(&packets[2 * half], data + 4 * half, 4);
                packets[2 * half + 1] = flag;
            }
        }
        verify(&bench);
    }
    tear_down(&bench);
}

/* The second order overfills the queue. */
static void check_ports(struct bench *bench)
{
    check_copy(bench, (struct order){PORT_PUT, 1, .to = HALF, .bytes = HALF});
    check_copy(bench, (struct order){PORT_PUT, 1500, .to = HALF + 3, .from = 1, .bytes = 100003});
    check_copy(bench, (struct order){PORT_PUT, 5, .to = BYTES - 2, .bytes = 2});
}

static void ports_put_signal_and_flush(struct team *team)
{
    struct bench bench = set_up(team, DIRECT);
    check_ports(&bench);
    check_usable(team);
    bench.channels = (tutti_channels)TUTTI_CHANNELS_INIT;
    CHECK_OK(tutti_channels_open(bench.buffer, DIRECT, GPU_BLOCKS, &bench.channels));
    *bench.failures = 0;
    check_copy(&bench, (struct order){PORT_PUT, 2, .to = HALF, .bytes = 1000});
    check_copy(&bench, (struct order){PUT, .to = HALF, .bytes = 1000});
    tear_down(&bench);
}

/* Ranks 0 and 1 are on one host, so one set of channels drives both the copy engine and the network. */
static void ports_reach_other_hosts(struct team *team)
{
    rig_reconnect(team, "NCCL_HOSTID", team->rank < 2 ? "first" : "second", "NCCL_SOCKET_IFNAME", "lo", NULL);
    struct bench bench = set_up(team, DIRECT);
    CHECK_EQUAL(tutti_symmetric_data(bench.buffer, 2) != NULL, team->rank == 2);
    check_ports(&bench);
    check_usable(team);
    tutti_channels refused = TUTTI_CHANNELS_INIT;
    CHECK_FAILS(tutti_channels_open(bench.buffer, TUTTI_SWITCH_CHANNELS, 1, &refused), TUTTI_ERROR_UNSUPPORTED,
                "one domain");
    *bench.failures = 0;
    if (team->rank == 0)
        check_fails(&bench, (struct order){ONE_PUT, .times = 2}, TUTTI_ERROR_USAGE, "only port channels");
    tear_down(&bench);
}

/* It launches no kernel, so the stand-in driver can run it. */
static void registered_memory_keeps_its_contents_and_is_routed_to(struct team *team)
{
    struct bench bench = set_up_on_registered(team, DIRECT);
    for (int rank = 0; rank < team->size; rank++) {
        stream_copy(team->stream, team->download, &bench.channels.routes[rank], sizeof(tutti_route));
        stream_wait(team->stream);
        const char *data = ((const tutti_route *)team->download)->data;
        CHECK(data && data == tutti_symmetric_data(bench.buffer, rank));
        stream_copy(team->stream, team->download, data, BYTES);
        stream_wait(team->stream);
        memset(bench.expected, 1 + rank, BYTES);
        CHECK(memcmp(team->download, bench.expected, BYTES) == 0);
    }
    tear_down(&bench);
}

static void registered_memory_has_channels(struct team *team)
{
    struct bench bench = set_up_on_registered(team, DIRECT);
    check_copy(&bench, (struct order){PUT, .to = HALF, .bytes = HALF});
    check_copy(&bench, (struct order){GET, .to = HALF + 1, .from = 7, .bytes = 1000});
    check_ports(&bench);
    tear_down(&bench);
}

static void registered_memory_has_ports_to_other_hosts(struct team *team)
{
    rig_reconnect(team, "NCCL_HOSTID", team->rank < 2 ? "first" : "second", "NCCL_SOCKET_IFNAME", "lo", NULL);
    struct bench bench = set_up_on_registered(team, DIRECT);
    check_ports(&bench);
    tear_down(&bench);
}

static void registered_memory_is_refused_unless_all_can_share_it(struct team *team)
{
    char *memory;
    tutti_symmetric *buffer;
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_DEFAULT, team->options.device, 2 * MIB, (void **)&memory));
    CHECK_FAILS(tutti_symmetric_register(team->comm, NULL, 16, &buffer), TUTTI_ERROR_ARGUMENT, "memory is NULL");
    CHECK_FAILS(tutti_symmetric_register(team->comm, memory, 0, &buffer), TUTTI_ERROR_ARGUMENT, "bytes is 0");
    CHECK_FAILS(tutti_symmetric_register(team->comm, memory + 8, 16, &buffer), TUTTI_ERROR_ARGUMENT, "aligned to 16");
    CHECK_FAILS(tutti_symmetric_register(team->comm, memory, 16 + team->rank, &buffer), TUTTI_ERROR_MISMATCH,
                "rank 1 made tutti_symmetric_register(17 bytes)");
    CHECK_FAILS(tutti_symmetric_register(team->comm, memory + 16, 2 * MIB, &buffer), TUTTI_ERROR_UNSUPPORTED,
                "one allocation");
    CHECK_FAILS(tutti_symmetric_register(team->comm, team->rank ? team->image : memory, 16, &buffer),
                team->rank ? TUTTI_ERROR_UNSUPPORTED : TUTTI_ERROR_PEER, "rank 1 cannot share 16 bytes");
    CHECK(!buffer);
    CHECK_OK(tutti_symmetric_register(team->comm, memory, 2 * MIB, &buffer));
    check_usable(team);
    CHECK_OK(tutti_symmetric_destroy(buffer));
    CHECK_OK(tutti_free(memory));
}

static void a_graph_replays_signals(struct team *team)
{
    struct bench bench = set_up(team, DIRECT);
    graph_begin(team->stream);
    launch(&bench, (struct order){PUT, .to = HALF, .bytes = 5000});
    launch(&bench, (struct order){PORT_PUT, 2, .to = HALF + 5000, .from = 5000, .bytes = 5000});
    void *graph = graph_end(team->stream);
    for (int replay = 0; replay < 4; replay++) {
        refill(&bench);
        rank_sleep(team->rank == replay % team->size ? 0.01 : 0);
        graph_launch(graph, team->stream);
        write_start(&bench, bench.expected + HALF, team->rank - 1, 0, 10000);
        memset(bench.expected + 5000, 0, 5000);
        verify(&bench);
    }
    graph_destroy(graph);
    tear_down(&bench);
}

/* The emulation sums in rank order, as the reference does. */
static void an_emulated_switch_sums_and_broadcasts(struct team *team)
{
    static const tutti_type types[] = {TUTTI_INT32,   TUTTI_INT64,   TUTTI_FLOAT16,
                                       TUTTI_FLOAT32, TUTTI_FLOAT64, TUTTI_BFLOAT16};
    rig_reconnect(team, EMULATED_SWITCH, NULL);
    struct bench bench = set_up(team, TUTTI_SWITCH_CHANNELS);
    for (int i = 0; i < LENGTH(types); i++) {
        const size_t count = 3584, bytes = count * tutti_type_size(types[i]);
        rank_case("%s", tutti_type_name(types[i]));
        memset(bench.expected, 0, BYTES);
        write_values(team, (char *)bench.expected, types[i], team->rank, 0, count);
        CHECK_OK(tutti_symmetric_write(bench.buffer, 0, bench.expected, BYTES));
        write_results(team, (char *)bench.expected + HALF, types[i], TUTTI_SUM, 0, count);
        launch(&bench, (struct order){SWITCH, types[i], .to = HALF, .bytes = bytes});
        verify(&bench);
    }
    tear_down(&bench);
}

static void switch_channels_are_refused_with_the_reason(struct team *team)
{
    struct bench bench = set_up(team, DIRECT);
    CHECK_FAILS(tutti_channels_open(bench.buffer, TUTTI_SWITCH_CHANNELS, 1, &bench.channels), TUTTI_ERROR_UNSUPPORTED,
                "multicast");
    check_copy(&bench, (struct order){PUT, .to = HALF, .bytes = 1000});
    check_usable(team);
    tear_down(&bench);
}

/* ---- Failures ---- */

/* As an option, so short a time would hold for the setting up too. */
static void shorten_timeout(struct bench *bench)
{
    uint64_t *timeout = (uint64_t *)bench->team->download;
    stream_copy(bench->team->stream, timeout, &bench->channels.monitor->timeout, sizeof *timeout);
    stream_wait(bench->team->stream);
    CHECK_EQUAL(*timeout, bench->team->options.timeout * 1e9);
    *timeout = 20 * 1000 * 1000;
    stream_copy(bench->team->stream, &bench->channels.monitor->timeout, timeout, sizeof *timeout);
}

static void every_wait_times_out_and_names_the_rank(struct team *team)
{
    for (enum deed deed = AWAIT_SIGNAL; deed <= AWAIT_SWITCH; deed++) {
        rig_reconnect(team, EMULATED_SWITCH, NULL);
        struct bench bench = set_up(team, DIRECT | TUTTI_SWITCH_CHANNELS);
        shorten_timeout(&bench);
        if (team->rank == 0)
            check_fails(&bench, (struct order){deed, .times = 1, 2}, TUTTI_ERROR_TIMEOUT, "for rank 1 on channel 2");
        tear_down(&bench);
    }
}

static void *revoke_soon(void *comm)
{
    rank_sleep(0.02);
    tutti_comm_revoke(comm);
    return NULL;
}

static void *abort_soon(void *comm)
{
    rank_sleep(0.02);
    tutti_comm_abort(comm);
    return NULL;
}

/* Rank 1 is not told to stop, but hears why rank 0 has. */
static void revoking_ends_a_wait(struct team *team)
{
    struct bench bench = set_up(team, DIRECT);
    pthread_t thread;
    if (team->rank == 0) {
        CHECK_EQUAL(pthread_create(&thread, NULL, revoke_soon, team->comm), 0);
        check_fails(&bench, (struct order){AWAIT_PACKET, .times = 1}, TUTTI_ERROR_ABORTED, "rank 0 revoked");
        pthread_join(thread, NULL);
    } else {
        check_fails(&bench, (struct order){AWAIT_PORT, .times = 0}, TUTTI_ERROR_PEER, "rank 0 failed: rank 0 revoked");
    }
    tear_down(&bench);
}

static void a_buffer_outlives_an_abort_under_its_kernel(struct team *team)
{
    struct bench bench = set_up(team, DIRECT);
    refill(&bench);
    if (team->rank == 0) {
        pthread_t thread;
        CHECK_EQUAL(pthread_create(&thread, NULL, abort_soon, team_swap(team, NULL)), 0);
        launch(&bench, (struct order){AWAIT_SIGNAL, .times = 1});
        stream_wait(team->stream);
        pthread_join(thread, NULL);
        CHECK_EQUAL(*bench.failures, 1);
        CHECK_FAILS(tutti_channels_open(bench.buffer, DIRECT, 1, &bench.channels), TUTTI_ERROR_ABORTED, "aborted");
        CHECK_OK(tutti_symmetric_read(bench.buffer, team->download, 0, BYTES));
        CHECK(memcmp(team->download, bench.expected, BYTES) == 0);
    }
    tear_down(&bench);
}

/* What it signalled before it died still counts. */
static void a_dead_peer_is_named(struct team *team)
{
    struct bench bench = set_up(team, DIRECT);
    check_copy(&bench, (struct order){PUT, .to = HALF, .bytes = 1000});
    if (team->rank == 1)
        rank_die(SIGKILL);
    check_fails(&bench, (struct order){AWAIT_SIGNAL, .times = 1, 1}, TUTTI_ERROR_PEER,
                "while a kernel of rank 0 waited for it on channel 1");
    CHECK(strncmp(tutti_last_error(), "rank 1 ", 7) == 0);
    CHECK_OK(tutti_symmetric_destroy(bench.buffer));
}

/* Rank 1 is mapped, so its memory outlives it and a copy there still ends. Nothing can take what is sent to rank 2. */
static void a_flush_fails_only_if_its_data_cannot_leave(struct team *team)
{
    rig_reconnect(team, "NCCL_HOSTID", team->rank < 2 ? "first" : "second", "NCCL_SOCKET_IFNAME", "lo", NULL);
    struct bench bench = set_up(team, DIRECT);
    if (team->rank)
        rank_die(SIGKILL);
    for (int lost[3], count = 0; count < 2; rank_sleep(0.01))
        CHECK_OK(tutti_comm_lost(team->comm, lost, &count));
    memset(bench.expected, 0, BYTES);
    for (int i = 0; i < 20; i++) {
        launch(&bench, (struct order){ONE_PORT_PUT, 1, .bytes = BYTES});
        verify(&bench);
    }
    check_fails(&bench, (struct order){ONE_PORT_PUT, 2, .bytes = BYTES}, TUTTI_ERROR_PEER, "rank 2 ");
    CHECK_OK(tutti_symmetric_destroy(bench.buffer));
}

static void setting_up_does_not_wait_for_the_dead(struct team *team)
{
    tutti_symmetric *buffer;
    if (team->rank == 1)
        rank_die(SIGKILL);
    CHECK_FAILS(tutti_symmetric_create(team->comm, 100, &buffer), TUTTI_ERROR_PEER, "rank 1");
    CHECK(!buffer);
}

static void a_kernels_mistakes_are_named_and_touch_nothing(struct team *team)
{
    static const struct {
        struct order order;
        const char *part;
    } mistakes[] = {
        {{ONE_PUT, 0, .to = BYTES - 9, .bytes = 10}, "goes past the buffer's 262144 bytes"},
        {{ONE_PUT, 0, .to = 8, .bytes = UINT64_MAX - 3}, "goes past"},
        {{ONE_PUT, 1, .bytes = 8}, "channel 0 to rank 1 although the ranks are 0 to 0"},
        {{ONE_PUT, -1, .bytes = 8}, "rank -1"},
        {{AWAIT_SIGNAL, 0, .index = GPU_BLOCKS}, "channel 3 to rank 0 although it opened only 3"},
        {{ONE_PORT_PUT, 0, .from = BYTES, .bytes = 1}, "goes past"},
        {{ONE_PACKET, 0, .to = 8, .from = 1}, "misaligned"},
        {{ONE_PACKET, 0, .to = 16, .from = 0}, "a flag of 0"},
        {{AWAIT_SWITCH, .index = 0}, "a kind that it has not opened"},
    };
    for (int i = 0; i < LENGTH(mistakes); i++) {
        team_reconnect(team);
        struct bench bench = set_up(team, DIRECT);
        refill(&bench);
        check_fails(&bench, mistakes[i].order, TUTTI_ERROR_USAGE, mistakes[i].part);
        CHECK_OK(tutti_symmetric_read(bench.buffer, team->download, 0, BYTES));
        CHECK(memcmp(team->download, bench.expected, BYTES) == 0);
        tear_down(&bench);
    }
}

static void a_mistake_is_reported_after_its_buffer_is_gone(struct team *team)
{
    struct bench bench = set_up(team, DIRECT);
    launch(&bench, (struct order){ONE_PUT, 0, .to = BYTES, .bytes = 1});
    stream_wait(team->stream);
    tear_down(&bench);
    CHECK_FAILS(tutti_comm_status(team->comm), TUTTI_ERROR_USAGE, "goes past the buffer's 262144 bytes");
}

static void bad_arguments_leave_the_communicator_usable(struct team *team)
{
    struct bench bench = set_up(team, DIRECT);
    tutti_symmetric *other;
    tutti_channels channels = TUTTI_CHANNELS_INIT, newer = {.version = 2};
    CHECK_FAILS(tutti_symmetric_create(NULL, 1, &other), TUTTI_ERROR_ARGUMENT, "comm is NULL");
    CHECK_FAILS(tutti_symmetric_create(team->comm, SIZE_MAX, &other), TUTTI_ERROR_ARGUMENT, "more than any machine");
    CHECK_FAILS(tutti_symmetric_create(team->comm, 100 + team->rank, &other), TUTTI_ERROR_MISMATCH,
                "rank 1 made tutti_symmetric_create(101 bytes)");
    CHECK(tutti_symmetric_create(team->comm, (size_t)1 << 46, &other) != TUTTI_OK && !other);
    CHECK_FAILS(tutti_channels_open(bench.buffer, DIRECT, 1, &newer), TUTTI_ERROR_ARGUMENT, "version is 2");
    CHECK_FAILS(tutti_channels_open(bench.buffer, 8, 1, &channels), TUTTI_ERROR_ARGUMENT, "kinds is 8");
    CHECK_FAILS(tutti_channels_open(bench.buffer, DIRECT, 0, &channels), TUTTI_ERROR_ARGUMENT, "from 1 to 32768");
    CHECK_FAILS(tutti_channels_open(bench.buffer, DIRECT, 1 + team->rank, &channels), TUTTI_ERROR_MISMATCH, "count 2");
    CHECK_FAILS(tutti_symmetric_write(bench.buffer, BYTES, &other, 1), TUTTI_ERROR_ARGUMENT, "go past");
    CHECK_FAILS(tutti_symmetric_read(bench.buffer, NULL, 0, 1), TUTTI_ERROR_ARGUMENT, "NULL");
    CHECK_OK(tutti_group_start());
    CHECK_FAILS(tutti_symmetric_create(team->comm, 1, &other), TUTTI_ERROR_USAGE, "group");
    CHECK_FAILS(tutti_group_end(), TUTTI_ERROR_USAGE, "group");

    CHECK_OK(tutti_symmetric_create(team->comm, 0, &other));
    CHECK_FAILS(tutti_channels_open(team->rank ? other : bench.buffer, DIRECT, 1, &channels), TUTTI_ERROR_MISMATCH,
                "buffer 2");
    CHECK_OK(tutti_symmetric_destroy(other));
    check_copy(&bench, (struct order){PORT_PUT, 1, .to = HALF, .bytes = 1000});
    check_usable(team);
    tear_down(&bench);
}

const struct test channels_tests[] = {
    {TEST(a_buffer_starts_as_zeros_and_shows_every_copy), .ranks = {1, 3}},
    {TEST(puts_and_gets_take_any_size_and_alignment), .ranks = {3}},
    {TEST(puts_and_gets_take_any_size_and_alignment), .ranks = {2}, .per_process = 2},
    {TEST(packets_need_no_signal), .ranks = {3}},
    {TEST(packets_need_no_signal), .ranks = {2}, .per_process = 2},
    {TEST(ports_put_signal_and_flush), .ranks = {1, 3}},
    {TEST(ports_put_signal_and_flush), .ranks = {2}, .per_process = 2},
    {TEST(registered_memory_keeps_its_contents_and_is_routed_to), .ranks = {1, 3}},
    {TEST(registered_memory_has_channels), .ranks = {1, 3}},
    {TEST(registered_memory_has_channels), .ranks = {2}, .per_process = 2},
    {TEST(registered_memory_has_ports_to_other_hosts), .ranks = {3}, .no_comm = true, .fresh = true},
    {TEST(registered_memory_is_refused_unless_all_can_share_it), .ranks = {2}},
    {TEST(a_mistake_is_reported_after_its_buffer_is_gone), .ranks = {1}},
    {TEST(a_graph_replays_signals), .ranks = {3}, .only = TUTTI_BACKEND_CUDA},
    {TEST(switch_channels_are_refused_with_the_reason), .ranks = {2}},
    {TEST(revoking_ends_a_wait), .ranks = {2}},
    {TEST(a_buffer_outlives_an_abort_under_its_kernel), .ranks = {2}},
    {TEST(a_kernels_mistakes_are_named_and_touch_nothing), .ranks = {1}, .no_comm = true},
    {TEST(bad_arguments_leave_the_communicator_usable), .ranks = {2}},
    {TEST(an_emulated_switch_sums_and_broadcasts), .ranks = {3}, .no_comm = true},
    {TEST(every_wait_times_out_and_names_the_rank), .ranks = {2}, .no_comm = true},
    {TEST(ports_reach_other_hosts), .ranks = {3}, .no_comm = true, .fresh = true},
    {TEST(a_dead_peer_is_named), .ranks = {2}, .fresh = true, .deaths = true},
    {TEST(a_flush_fails_only_if_its_data_cannot_leave), .ranks = {3}, .no_comm = true, .fresh = true, .deaths = true},
    {TEST(setting_up_does_not_wait_for_the_dead), .ranks = {2}, .fresh = true, .deaths = true},
    {0},
};
