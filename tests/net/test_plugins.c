/* Finding, starting and leaving plugins, and sharing out adapters. The loader's path holds the plugins of plugin.c. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "net/plugin/abi.h"
#include "rig.h"

/* The figures are those of NCCL 2.30's net_v8.h to net_v12.h on a 64-bit machine. */
static void the_structs_have_nccls_layout(void **state)
{
    (void)state;
#define AT(type, member, offset) assert_int_equal(offsetof(struct type, member), offset)
    static const size_t functions[] = {
        offsetof(struct abi_plugin, init),          offsetof(struct abi_plugin, devices),
        offsetof(struct abi_plugin, properties),    offsetof(struct abi_plugin, listen),
        offsetof(struct abi_plugin, connect),       offsetof(struct abi_plugin, accept),
        offsetof(struct abi_plugin, pin),           offsetof(struct abi_plugin, pin_dma_buf),
        offsetof(struct abi_plugin, unpin),         offsetof(struct abi_plugin, send),
        offsetof(struct abi_plugin, receive),       offsetof(struct abi_plugin, flush),
        offsetof(struct abi_plugin, test),          offsetof(struct abi_plugin, close_send),
        offsetof(struct abi_plugin, close_receive), offsetof(struct abi_plugin, close_listener),
    };
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        assert_int_equal(functions[i], 8 * (i + 1));
    AT(abi_plugin, finalize, 160);
    assert_int_equal(sizeof(struct abi_plugin), 176);
    AT(abi_properties_v8, pci_path, 8);
    AT(abi_properties_v8, memories, 24);
    AT(abi_properties_v8, megabits, 32);
    AT(abi_properties_v8, offload, 52);
    AT(abi_properties_v9, memories, 24);
    AT(abi_properties_v9, force_flush, 32);
    AT(abi_properties_v9, megabits, 36);
    AT(abi_properties_v9, offload, 56);
    AT(abi_properties_v9, max_message_bytes, 88);
    AT(abi_properties_v12, max_message_bytes, 104);
    assert_int_equal(sizeof(struct abi_properties_v8), 64);
    assert_int_equal(sizeof(struct abi_properties_v9), 112);
    assert_int_equal(sizeof(struct abi_properties_v12), 128);
}

static void exchange(void)
{
    for (uint64_t i = 1; i <= 20; i++) {
        rig_put(0, 1, 0, 0, i < 20 ? 50 * i : MIB, i);
        rig_put(1, 0, 0, 0, i < 20 ? 50 * i : MIB, i);
    }
    RIG_UNTIL(nodes[1].words[0] == 20 && nodes[0].words[1] == 20);
    CHECK(rig_holds(nodes[1].target, 0, 0, MIB) && rig_holds(nodes[0].target, 1, 0, MIB));
}

static void every_version_carries_puts(void)
{
    static const char *const names[] = {"v5", "v6", "v7", "v8", "libnccl-net-v9.so", "v10", "v11", "v12"};
    capture_start(STDOUT_FILENO);
    setenv("NCCL_DEBUG", "INFO", 1);
    for (int i = 0; i < 8; i++) {
        char line[64];
        setenv("NCCL_NET_PLUGIN", names[i], 1);
        rig_open(2, MIB);
        snprintf(line, sizeof line, "Loaded net plugin Awkward (v%d)", 5 + i);
        CHECK_CONTAINS(capture_take(STDOUT_FILENO), line);
        CHECK_EQUAL(net_traits(nodes[0].net)->megabits, 100000);
        exchange();
        rig_close();
    }
}

static const char *network_taken(void)
{
    static struct net_traits traits;
    rig_open(1, 8);
    traits = *net_traits(nodes[0].net);
    rig_close();
    return traits.name;
}

static void a_plugin_is_found_by_its_usual_name(void)
{
    CHECK_MATCHES(network_taken(), "^Awkward ");
    setenv("NCCL_NET_PLUGIN", "None", 1);
    CHECK_MATCHES(network_taken(), "^TCP$");
    setenv("NCCL_NET_PLUGIN", "v12", 1);
    setenv("NCCL_NET", "socket", 1);
    CHECK_MATCHES(network_taken(), "^TCP$");
}

static void a_plugin_of_no_use_is_skipped_with_the_reason(void)
{
    static const char *const cases[][3] = {
        {"absent", "", "skips absent of NCCL_NET_PLUGIN: libnccl-net-absent.so: cannot open"},
        {"libc.so.6", "", "it has none of ncclNetPlugin_v5 to _v12"},
        {"v9", "broken", "its init failed with 2"},
        {"v12", "empty", "it has no device"},
    };
    capture_start(STDERR_FILENO);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        setenv("NCCL_NET_PLUGIN", cases[i][0], 1);
        setenv("TUTTI_TEST_PLUGIN", cases[i][1], 1);
        CHECK_MATCHES(network_taken(), "^TCP$");
        CHECK_CONTAINS(capture_take(STDERR_FILENO), cases[i][2]);
    }
    unsetenv("TUTTI_TEST_PLUGIN");
    setenv("NCCL_NET_PLUGIN", "absent,v9,v10", 1);
    CHECK_MATCHES(network_taken(), "^Awkward ");
}

static void ranks_must_agree_on_a_network_that_exists(void)
{
    rig_open(2, 8);
    rig_close_node(1);
    setenv("NCCL_NET", "Carrier", 1);
    CHECK_EQUAL(net_open(&rig_options, &nodes[1].net, &nodes[1].info), TUTTI_ERROR_USAGE);
    CHECK_MATCHES(tutti_last_error(),
                  "rank 1 has no network for NCCL_NET=Carrier: .*the name Awkward; .*the name Socket");
    setenv("NCCL_NET", "Socket", 1);
    CHECK_EQUAL(net_open(&rig_options, &nodes[1].net, &nodes[1].info), TUTTI_OK);
    CHECK_EQUAL(net_add_peer(nodes[0].net, 1, &nodes[1].info), TUTTI_ERROR_USAGE);
    CHECK_CONTAINS(tutti_last_error(), "rank 0 uses the network Awkward, but rank 1 uses Socket");
    rig_close();
}

static void a_plugins_fault_fails_the_link(void)
{
    setenv("TUTTI_TEST_PLUGIN", "faulty", 1);
    rig_open(1, 8);
    rig_put(0, 0, 0, 0, 8, 1);
    RIG_UNTIL(net_failure(nodes[0].net, 0));
    CHECK_CONTAINS(net_failure(nodes[0].net, 0), "the plugin's test failed with 2");
    rig_close();
}

static void a_plugin_that_never_connects_fails_the_link(void)
{
    setenv("TUTTI_TEST_PLUGIN", "deaf", 1);
    rig_options.timeout = 50 * MILLISECOND;
    rig_open(1, 8);
    rig_put(0, 0, 0, 0, 8, 1);
    RIG_UNTIL(net_failure(nodes[0].net, 0));
    CHECK_MATCHES(net_failure(nodes[0].net, 0), "its adapter has not connected after|no connection after");
    rig_close();
}

/* The two that are left are the ends of the link's own socket. */
static void a_plugin_that_runs_out_of_descriptors_blames_no_peer(void)
{
    rig_open(2, 8);
    rig_leave_descriptors(2);
    rig_put(0, 1, 0, 0, 8, 1);
    RIG_UNTIL(net_failure(nodes[1].net, 0));
    rig_leave_descriptors(-1);
    CHECK_CONTAINS(net_failure(nodes[1].net, 0), "the plugin cannot connect: rank 1 has run out of file descriptors");
    rig_close();
}

static void *open_and_close(void *kind)
{
    struct net *net;
    struct net_peer_info info;
    CHECK_EQUAL(net_open(&rig_options, &net, &info), TUTTI_OK);
    *(enum net_kind *)kind = net_traits(net)->kind;
    net_close(net);
    return NULL;
}

/* The child does without a plugin whose init it has only half of. */
static void a_fork_during_a_plugins_init_hangs_no_child(void)
{
    setenv("NCCL_NET_PLUGIN", "v9", 1);
    setenv("TUTTI_TEST_PLUGIN", "slow", 1);
    rig_settings();
    rig_options.ranks = 1;
    pthread_t threads[2];
    enum net_kind kinds[2];
    CHECK_EQUAL(pthread_create(&threads[0], NULL, open_and_close, &kinds[0]), 0);
    while (access("in-init", F_OK) != 0)
        rank_sleep(0.001);
    const pid_t child = fork();
    if (child == 0) {
        alarm(30);
        open_and_close(kinds);
        _exit(kinds[0] != NET_TCP);
    }
    int status = -1;
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK_EQUAL(status, 0);
    /* Another thread of the parent waits for that init. */
    CHECK_EQUAL(pthread_create(&threads[1], NULL, open_and_close, &kinds[1]), 0);
    rank_sleep(0.02);
    CHECK_EQUAL(rename("in-init", "go"), 0);
    for (int i = 0; i < 2; i++)
        CHECK(pthread_join(threads[i], NULL) == 0 && kinds[i] == NET_PLUGIN);
    unlink("go");
}

/* The links of an endpoint to itself show both ends of the close message, with no wait for another thread. */
static void no_request_is_left_at_the_end(void)
{
    setenv("TUTTI_TEST_PLUGIN", "tidy", 1);
    rig_open(1, MIB);
    rig_put(0, 0, 0, 0, MIB, 1);
    RIG_UNTIL(nodes[0].words[0] && net_done(nodes[0].net, 0));
    rig_close();
}

/* A sender that exits says no close message, and the receiver meets the end of the eager messages before it has the
 * data. */
static void what_is_done_arrives_after_its_sender_has_exited(void)
{
    rig_open(2, 100000);
    rig_put(0, 1, 0, 0, 100000, 1);
    RIG_UNTIL(nodes[1].words[0] && net_done(nodes[0].net, 1));
    nodes[1].stopped = true;
    for (uint64_t i = 2; i < 6; i++)
        rig_put(0, 1, 20000 * (i - 1), 20000 * (i - 2), 20000, i);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 5);
    setenv("TUTTI_TEST_PLUGIN", "faulty", 1);
    rig_close_node(0);
    unsetenv("TUTTI_TEST_PLUGIN");
    nodes[1].stopped = false;
    RIG_UNTIL(nodes[1].words[0] == 5 || net_failures(nodes[1].net));
    rig_run_for(0.01);
    rig_check_no_failure();
    CHECK(rig_holds(nodes[1].target, 0, 20000, 80000));
    rig_close();
}

/* Node 2 closes while its peers are stopped, and so with requests pending. One thread drives all the nodes, as a proxy
 * does all the communicators of a GPU. */
static void an_untidy_end_fails_no_other_link(void)
{
    rig_open(3, MIB);
    rig_put(0, 1, 0, 0, 8, 1);
    rig_put(1, 0, 0, 0, 8, 1);
    rig_put(2, 0, 0, 0, 8, 1);
    rig_put(1, 2, 0, 0, 8, 1);
    RIG_UNTIL(nodes[1].words[0] && nodes[0].words[1] && nodes[0].words[2] && nodes[2].words[1]);
    nodes[2].stopped = true;
    rig_put(1, 2, 0, 0, MIB, 2);
    rig_run_for(0.01);
    setenv("TUTTI_TEST_PLUGIN", "faulty", 1);
    rig_close_node(2);
    unsetenv("TUTTI_TEST_PLUGIN");
    RIG_UNTIL(net_failure(nodes[1].net, 2) && !net_is_receiving_from(nodes[0].net, 2));
    rig_put(0, 1, 0, 0, MIB, 2);
    rig_put(1, 0, 0, 0, MIB, 2);
    RIG_UNTIL((nodes[1].words[0] == 2 && nodes[0].words[1] == 2) || net_failure(nodes[0].net, 1) ||
              net_failure(nodes[1].net, 0));
    CHECK(!net_failure(nodes[0].net, 1) && !net_failure(nodes[1].net, 0));
    CHECK(rig_holds(nodes[1].target, 0, 0, MIB) && rig_holds(nodes[0].target, 1, 0, MIB));
    rig_close();
}

static struct net_nearness in_pairs(void *context, const char *adapter, const char *pci_path)
{
    (void)context;
    CHECK_EQUAL(*pci_path == '\0', strcmp(adapter, "test0") == 0);
    return (struct net_nearness){(adapter[4] - '0') / 2 != 2 * rig_options.slot / rig_options.slots,
                                 .gpu_direct = true};
}

static void ranks_share_out_the_nearest_adapters(void)
{
    static const struct {
        int slot, slots;
        bool near;
        const char *taken;
    } cases[] = {
        {0, 1, false, "test0+test1+test2+test3"},
        {1, 2, false, "test2+test3"},
        {6, 8, false, "test2"},
        {0, 1, true, "test0+test1"},
        {1, 4, true, "test1"},
        {2, 4, true, "test2"},
        {5, 8, true, "test3"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rig_options.slot = cases[i].slot;
        rig_options.slots = cases[i].slots;
        rig_options.nearness = cases[i].near ? in_pairs : NULL;
        rank_case("case %zu", i);
        CHECK(strcmp(network_taken() + strlen("Awkward "), cases[i].taken) == 0);
    }
}

int main(int count, char **arguments)
{
    (void)count;
    rig_arguments(arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_structs_have_nccls_layout),
        ISOLATED_TEST(every_version_carries_puts),
        ISOLATED_TEST(a_plugin_is_found_by_its_usual_name),
        ISOLATED_TEST(a_plugin_of_no_use_is_skipped_with_the_reason),
        ISOLATED_TEST(ranks_must_agree_on_a_network_that_exists),
        ISOLATED_TEST(a_plugins_fault_fails_the_link),
        ISOLATED_TEST(a_plugin_that_never_connects_fails_the_link),
        ISOLATED_TEST(a_plugin_that_runs_out_of_descriptors_blames_no_peer),
        ISOLATED_TEST(a_fork_during_a_plugins_init_hangs_no_child),
        ISOLATED_TEST(no_request_is_left_at_the_end),
        ISOLATED_TEST(what_is_done_arrives_after_its_sender_has_exited),
        ISOLATED_TEST(an_untidy_end_fails_no_other_link),
        ISOLATED_TEST(ranks_share_out_the_nearest_adapters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
