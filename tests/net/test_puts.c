/* What every transport must do. The arguments are settings, which pick one. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "rig.h"

static void any_size_arrives_and_touches_nothing_else(void)
{
    static const size_t sizes[] = {1,         7,          4096, 8191, 8193, 16 * KIB + 300, 100000, 256 * KIB - 1,
                                   256 * KIB, 5 * MIB + 3};
    const size_t room = 5 * MIB + 64;
    rig_open(2, room);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        rig_put(0, 1, 3, 5, sizes[i], i + 1);
        RIG_UNTIL(nodes[1].words[0] == i + 1);
        CHECK(rig_holds(nodes[1].target + 5, 0, 3, sizes[i]));
        CHECK(rig_is_blank(nodes[1].target, 5) && rig_is_blank(nodes[1].target + 5 + sizes[i], 32));
        memset(nodes[1].target + 5, 0, sizes[i]);
    }
    RIG_UNTIL(net_done(nodes[0].net, 1) == sizeof sizes / sizeof *sizes);
    rig_check_no_failure();
    rig_close();
}

/* Each signal says how far the target is filled. Small puts overtake large ones on the wire, and their signals must
 * not. */
static void a_signal_follows_all_earlier_puts(void)
{
    const size_t room = 6 * MIB;
    rig_open(2, room);
    for (size_t at = 0, bytes; at < room; at += bytes) {
        bytes = least(rig_draw() % 64 ? rig_draw() % (1 << rig_draw() % 15) : rig_draw() % MIB, room - at);
        rig_put(0, 1, at, at, bytes, rig_draw() % 3 || at + bytes == room ? at + bytes : 0);
    }
    for (size_t seen = 0; seen < room;) {
        RIG_UNTIL(nodes[1].words[0] != seen);
        const size_t told = nodes[1].words[0];
        CHECK(told > seen && rig_holds(nodes[1].target + seen, 0, seen, told - seen));
        seen = told;
    }
    RIG_UNTIL(net_done(nodes[0].net, 1) == net_queued(nodes[0].net, 1));
    rig_close();
}

static void a_source_may_change_once_its_put_is_done(void)
{
    rig_open(2, MIB);
    rig_put(0, 1, 0, 0, MIB - 100, 0);
    rig_put(0, 1, MIB - 100, MIB - 100, 100, 0);
    CHECK(net_queued(nodes[0].net, 1) == 2 && net_done(nodes[0].net, 1) == 0);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 2);
    memset(nodes[0].source, 0, MIB);
    rig_put(0, 1, 0, 0, 0, 1);
    RIG_UNTIL(nodes[1].words[0]);
    for (size_t i = 0; i < MIB; i++)
        CHECK_EQUAL(nodes[1].target[i], rig_byte(0, i));
    rig_close();
}

static void all_ranks_put_to_all_at_once(void)
{
    enum { COUNT = 4, BYTES = 300000 };
    rig_open(COUNT, COUNT * BYTES);
    for (int i = 0; i < COUNT * COUNT; i++)
        rig_put(i / COUNT, i % COUNT, i % COUNT * BYTES, i / COUNT * BYTES, BYTES, 9);
    for (int i = 0; i < COUNT * COUNT; i++) {
        RIG_UNTIL(nodes[i % COUNT].words[i / COUNT] == 9);
        CHECK(rig_holds(nodes[i % COUNT].target + i / COUNT * BYTES, i / COUNT, i % COUNT * BYTES, BYTES));
    }
    rig_check_no_failure();
    rig_close();
}

static void pass_between_gpus(void)
{
    enum { BYTES = 400000, GPU = FIRST_FREE_REGION };
    rig_open(2, BYTES);
    CHECK(net_traits(nodes[0].net)->gpu_direct);
    CHECK_EQUAL(rig_register(nodes[0].net, GPU, nodes[0].source, BYTES, NET_DEVICE), TUTTI_OK);
    CHECK_EQUAL(rig_register(nodes[1].net, GPU, nodes[1].target, BYTES, NET_DEVICE), TUTTI_OK);
    rig_driver_calls = 0;
    const struct net_put puts[] = {
        {{GPU, 1}, {GPU, 2}, 50, true, {WORDS, 0}, 1},
        {{GPU, 51}, {GPU, 52}, BYTES - 60, false, {0}, 0},
        {.signals = true, .signal = {WORDS, 0}, .value = 2},
    };
    for (int i = 0; i < 3; i++)
        CHECK_EQUAL(net_put(nodes[0].net, 1, &puts[i]), TUTTI_OK);
    RIG_UNTIL(nodes[1].words[0] == 2);
    CHECK(rig_holds(nodes[1].target + 2, 0, 1, BYTES - 10));
    CHECK(rig_is_blank(nodes[1].target, 2) && rig_is_blank(nodes[1].target + BYTES - 8, 8));
    CHECK_EQUAL(rig_driver_calls, 0);
    rig_check_no_failure();
    rig_close();
}

static void a_gpu_out_of_reach_is_refused(void)
{
    rig_open(1, 1000);
    CHECK(rig_register(nodes[0].net, FIRST_FREE_REGION, nodes[0].source, 1000, NET_DEVICE) != TUTTI_OK);
    CHECK_CONTAINS(tutti_last_error(), "cannot register the GPU's memory");
    rig_close();
}

static struct net_nearness beside_c2c(void *context, const char *adapter, const char *pci_path)
{
    struct net_nearness nearness = rig_nearness(context, adapter, pci_path);
    nearness.needs_flush = true;
    return nearness;
}

/* Unless it `orders`, the plugin shows no data without a flush. */
static void a_near_gpu_is_addressed_directly(void)
{
    rig_settings();
    rig_options.nearness = rig_nearness;
    rig_gpu.rdma = true;
    if (strcmp(getenv("NCCL_NET"), "Socket") == 0) {
        a_gpu_out_of_reach_is_refused();
        return;
    }
    pass_between_gpus();
    rig_gpu.rdma_orders = true;
    setenv("TUTTI_TEST_PLUGIN", "unasked", 1);
    rig_options.nearness = beside_c2c;
    pass_between_gpus();
    rig_options.nearness = rig_nearness;
    setenv("TUTTI_TEST_PLUGIN", "orders", 1);
    setenv("NCCL_DMABUF_ENABLE", "0", 1);
    pass_between_gpus();
}

static bool follow_arrival(void *user, struct net_arrival arrival)
{
    struct net_arrival *all = user;
    CHECK(!all->signal && (!arrival.bytes || arrival.offset == all->bytes));
    CHECK(rig_holds(nodes[1].target + arrival.offset, 0, arrival.offset, arrival.bytes));
    *all = (struct net_arrival){0, all->bytes + arrival.bytes, arrival.signal, arrival.value};
    return true;
}

/* The signals of other regions do not wait for it. */
static void a_handler_gets_the_arrivals_in_order(void)
{
    enum { DATA = FIRST_FREE_REGION, SIGNALS };
    struct net_arrival all = {0};
    uint64_t word = 0;
    rig_open(2, MIB);
    const struct net_region wanted[] = {{nodes[1].target, MIB, NET_HOST, follow_arrival, &all},
                                        {&word, sizeof word, NET_HOST, follow_arrival, &all}};
    for (int i = 0; i < 2; i++) {
        struct region *region = NULL;
        CHECK_EQUAL(net_pin(nodes[1].net, wanted[i], &region), TUTTI_OK);
        CHECK_EQUAL(net_publish(nodes[1].net, DATA + i, region), TUTTI_OK);
    }
    const struct net_put puts[] = {{{SOURCE, 0}, {DATA, 0}, .bytes = MIB - 10},
                                   {{SOURCE, MIB - 10}, {DATA, MIB - 10}, .bytes = 10},
                                   {.signals = true, .signal = {SIGNALS, 0}, .value = 7}};
    for (int i = 0; i < 3; i++)
        CHECK_EQUAL(net_put(nodes[0].net, 1, &puts[i]), TUTTI_OK);
    rig_put(0, 1, 0, 0, 0, 1);
    RIG_UNTIL(nodes[1].words[0]);
    CHECK(all.bytes == MIB && (void *)all.signal == &word && all.value == 7 && word == 0);
    rig_close();
}

static const char *failure_between(int sender, int receiver)
{
    const char *at_receiver = net_failure(nodes[receiver].net, sender);
    return at_receiver ? at_receiver : net_failure(nodes[sender].net, receiver);
}

static void a_bad_destination_fails_that_link_and_writes_nothing(void)
{
    static const struct {
        struct net_put put;
        const char *words;
    } cases[] = {
        {{{SOURCE, 0}, {77, 0}, 8, true, {WORDS, 0}, 1}, "names region 77, which the receiver has not registered"},
        {{{SOURCE, 0}, {TARGET, 993}, 8, true, {WORDS, 0}, 1}, "8 bytes at offset 993 does not fit the 1000 bytes"},
        {{{SOURCE, 0}, {TARGET, UINT64_MAX - 3}, 8, true, {WORDS, 0}, 1}, "does not fit"},
        {{{SOURCE, 0}, {TARGET, 0}, 8, true, {WORDS, 8 * RIG_WORDS}, 1}, "does not fit the 4160 bytes of region 2"},
        {{{SOURCE, 0}, {TARGET, 0}, 8, true, {WORDS, 4}, 1}, "is not an aligned word of host memory"},
    };
    rig_open(6, 1000);
    for (int sender = 1; sender < 6; sender++) {
        CHECK_EQUAL(net_put(nodes[sender].net, 0, &cases[sender - 1].put), TUTTI_OK);
        RIG_UNTIL(failure_between(sender, 0));
        CHECK_CONTAINS(failure_between(sender, 0), cases[sender - 1].words);
    }
    CHECK(rig_is_blank(nodes[0].target, 1000) && rig_is_blank((const unsigned char *)nodes[0].words, 8 * RIG_WORDS));
    rig_put(0, 0, 0, 0, 1000, 1);
    RIG_UNTIL(nodes[0].words[0]);
    rig_close();
}

static void a_bad_source_is_refused_at_once(void)
{
    rig_open(2, 1000);
    CHECK_EQUAL(net_put(nodes[0].net, 1, &(struct net_put){.from = {SOURCE, 999}, .bytes = 2}), TUTTI_ERROR_ARGUMENT);
    CHECK_CONTAINS(tutti_last_error(), "rank 0 puts 2 bytes from offset 999 of its region 0, which has 1000");
    CHECK_EQUAL(net_put(nodes[0].net, 1, &(struct net_put){.from = {9, 0}, .bytes = 2}), TUTTI_ERROR_ARGUMENT);
    CHECK_EQUAL(net_put(nodes[0].net, 2, &(struct net_put){0}), TUTTI_ERROR_ARGUMENT);
    CHECK_EQUAL(net_queued(nodes[0].net, 1), 0);
    rig_close();
}

static void regions_come_and_go_while_a_link_lives(void)
{
    rig_open(2, 100000);
    for (uint32_t region = FIRST_FREE_REGION; region < FIRST_FREE_REGION + 4; region++) {
        unsigned char *memory = calloc(1, 100000);
        CHECK_EQUAL(rig_register(nodes[1].net, region, memory, 100000, NET_HOST), TUTTI_OK);
        const struct net_put put = {{SOURCE, 0}, {region, 0}, 100000, true, {WORDS, 0}, region};
        CHECK_EQUAL(net_put(nodes[0].net, 1, &put), TUTTI_OK);
        RIG_UNTIL(nodes[1].words[0] == region);
        CHECK(rig_holds(memory, 0, 0, 100000));
        net_deregister(nodes[1].net, region);
        free(memory);
    }
    rig_check_no_failure();
    rig_put(0, 1, 0, 0, 100000, 1);
    net_deregister(nodes[0].net, SOURCE);
    CHECK_CONTAINS(net_failure(nodes[0].net, 1), "region 0 was deregistered in the middle of a put");
    rig_close();
}

static void what_is_done_arrives_after_its_sender_has_closed(void)
{
    rig_open(2, 300000);
    rig_put(0, 1, 0, 0, 300000, 1);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 1);
    rig_close_node(0);
    RIG_UNTIL(nodes[1].words[0]);
    CHECK(rig_holds(nodes[1].target, 0, 0, 300000));
    rig_run_for(0.02);
    rig_check_no_failure();
    rig_close();
}

static void a_peer_that_has_closed_fails_only_later_puts(void)
{
    rig_open(3, 1000);
    rig_put(0, 1, 0, 0, 1000, 1);
    RIG_UNTIL(nodes[1].words[0] && net_done(nodes[0].net, 1) == 1);
    rig_close_node(1);
    rig_run_for(0.02);
    rig_check_no_failure();
    while (!net_failures(nodes[0].net)) {
        rig_put(0, 1, 0, 0, 1000, 2);
        rig_run_for(0.02);
    }
    CHECK_MATCHES(net_failure(nodes[0].net, 1), "^rank 0 cannot send to rank 1 over ");
    rig_put(2, 1, 0, 0, 1000, 1);
    RIG_UNTIL(net_failure(nodes[2].net, 1));
    CHECK_MATCHES(net_failure(nodes[2].net, 1), "it does not listen; tried 127.0.0.1:[0-9]+ \\(Connection refused\\)");
    CHECK_EQUAL(net_done(nodes[2].net, 1), 0);
    rig_put(0, 2, 0, 0, 1000, 1);
    RIG_UNTIL(nodes[2].words[0]);
    rig_close();
}

/* As in a collective, the sender refills a slot when its put is done, and the receiver wipes one when it has seen the
 * signal. A put that came twice would show in a wiped slot, and one that was sent again from its source would be wrong.
 */
static void resets_lose_and_repeat_no_put(void)
{
    enum { SLOTS = 4, SLOT_BYTES = 300000, PUTS = 400 };
    size_t sizes[SLOTS];
    int resets = 0;
    capture_start(STDERR_FILENO);
    rig_open(2, SLOTS * SLOT_BYTES);
    for (uint64_t sent = 0, seen = 0; seen < PUTS; rig_check_no_failure()) {
        while (sent < PUTS && sent - least(seen, net_done(nodes[0].net, 1)) < SLOTS &&
               (sent == seen || rig_draw() % 2)) {
            const size_t at = sent % SLOTS * SLOT_BYTES;
            const size_t bytes = sizes[sent % SLOTS] = 1 + rig_draw() % (rig_draw() % 4 ? 3000 : SLOT_BYTES);
            CHECK(rig_is_blank(nodes[1].target + at, SLOT_BYTES));
            memset(nodes[0].source + at, (int)(sent % 255 + 1), bytes);
            rig_put(0, 1, at, at, bytes, ++sent);
        }
        const uint64_t done = net_done(nodes[0].net, 1);
        if (rig_draw() % 2)
            rig_step();
        else
            net_progress(nodes[0].net); /* so that a reset may find puts that are done, and unread */
        for (uint64_t put = done; put < net_done(nodes[0].net, 1); put++)
            memset(nodes[0].source + put % SLOTS * SLOT_BYTES, 0, sizes[put % SLOTS]);
        CHECK(nodes[1].words[0] >= seen);
        const bool moved = nodes[1].words[0] > seen || net_done(nodes[0].net, 1) > done;
        for (; seen < nodes[1].words[0]; seen++) {
            unsigned char *slot = nodes[1].target + seen % SLOTS * SLOT_BYTES;
            CHECK(slot[0] == seen % 255 + 1 && memcmp(slot, slot + 1, sizes[seen % SLOTS] - 1) == 0);
            memset(slot, 0, sizes[seen % SLOTS]);
        }
        if (!resets || rig_draw() % (moved ? 4 : 40) == 0)
            resets += rig_reset_connection(rig_draw());
    }
    RIG_UNTIL(net_done(nodes[0].net, 1) == PUTS);
    CHECK(resets > 0 && rig_is_blank(nodes[1].target, SLOTS * SLOT_BYTES));
    if (net_traits(nodes[0].net)->kind != NET_VERBS)
        CHECK_MATCHES(capture_take(STDERR_FILENO), "rank 0 has connected again to rank 1 .*the connection was reset");
    rig_close();
}

static void idle_links_are_left_out_of_a_pass(void)
{
    enum { COUNT = 6 };
    rig_open(COUNT, 8);
    for (int peer = 1; peer < COUNT; peer++) {
        rig_put(0, peer, 0, 0, 8, 1);
        rig_put(peer, 0, 0, 0, 8, 1);
        RIG_UNTIL(nodes[0].words[peer] && nodes[peer].words[0] && net_done(nodes[0].net, peer));
    }
    RIG_UNTIL(net_busy_links(nodes[0].net) == 0);
    rig_put(0, 3, 0, 0, 8, 2);
    CHECK_EQUAL(net_busy_links(nodes[0].net), 1);
    rig_put(4, 0, 0, 0, 8, 2);
    RIG_UNTIL(nodes[3].words[0] == 2 && nodes[0].words[4] == 2);
    rig_close();
}

static void connections_come_when_needed_and_go_at_the_end(void)
{
    const int before = rig_count_entries("/proc/self/fd");
    rig_open(3, MIB);
    rig_run_for(0.01);
    const int opened = rig_count_entries("/proc/self/fd");
    rig_put(0, 1, 0, 0, MIB, 1);
    RIG_UNTIL(nodes[1].words[0]);
    CHECK_EQUAL(rig_count_entries("/proc/self/fd") > opened, net_traits(nodes[0].net)->kind != NET_VERBS);
    /* At rest, at most a plugin's polling is left. */
    rig_run_for(0.02);
    CHECK(rig_run_for(0.05) < 200);
    rig_close();
    CHECK_EQUAL(rig_count_entries("/proc/self/fd"), before);
}

int main(int count, char **arguments)
{
    (void)count;
    rig_arguments(arguments);
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(any_size_arrives_and_touches_nothing_else),
        ISOLATED_TEST(a_signal_follows_all_earlier_puts),
        ISOLATED_TEST(a_source_may_change_once_its_put_is_done),
        ISOLATED_TEST(all_ranks_put_to_all_at_once),
        ISOLATED_TEST(a_gpu_out_of_reach_is_refused),
        ISOLATED_TEST(a_handler_gets_the_arrivals_in_order),
        ISOLATED_TEST(a_near_gpu_is_addressed_directly),
        ISOLATED_TEST(a_bad_destination_fails_that_link_and_writes_nothing),
        ISOLATED_TEST(a_bad_source_is_refused_at_once),
        ISOLATED_TEST(regions_come_and_go_while_a_link_lives),
        ISOLATED_TEST(what_is_done_arrives_after_its_sender_has_closed),
        ISOLATED_TEST(a_peer_that_has_closed_fails_only_later_puts),
        ISOLATED_TEST(resets_lose_and_repeat_no_put),
        ISOLATED_TEST(idle_links_are_left_out_of_a_pass),
        ISOLATED_TEST(connections_come_when_needed_and_go_at_the_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
