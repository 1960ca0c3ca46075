/* What is particular to verbs. It needs the two adapters that soft_roce_guest.sh makes. */
#include <stdlib.h>
#include <unistd.h>

#include "net/verbs/ib_ports.h"
#include "rig.h"

static void exchange(void)
{
    rig_put(0, 1, 0, 0, MIB, 1);
    rig_put(1, 0, 0, 0, MIB, 1);
    RIG_UNTIL((nodes[1].words[0] && nodes[0].words[1]) || net_failures(nodes[0].net) || net_failures(nodes[1].net));
    rig_check_no_failure();
    CHECK(rig_holds(nodes[1].target, 0, 0, MIB) && rig_holds(nodes[0].target, 1, 0, MIB));
}

static void a_lone_rank_takes_both_adapters_unasked(void)
{
    capture_start(STDOUT_FILENO);
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_SUBSYS", "NET", 1);
    rig_open(2, MIB);
    CHECK_EQUAL(net_traits(nodes[0].net)->kind, NET_VERBS);
    CHECK_MATCHES(net_traits(nodes[0].net)->name, "^IB rxe.\\+rxe.$");
    /* Entry 0 is the link-local address. */
    CHECK_MATCHES(capture_take(STDOUT_FILENO), "takes rxe1:1 \\(RoCE\\), with GID [1-9]");
    exchange();
    rig_close();
}

static struct net_nearness by_rank(void *context, const char *adapter, const char *pci_path)
{
    (void)context, (void)pci_path;
    return (struct net_nearness){adapter[3] - '0' != rig_options.rank, .gpu_direct = false};
}

static void each_rank_takes_its_nearest_adapter(void)
{
    rig_options.nearness = by_rank;
    rig_open(2, MIB);
    CHECK_MATCHES(net_traits(nodes[0].net)->name, "^IB rxe0$");
    CHECK_MATCHES(net_traits(nodes[1].net)->name, "^IB rxe1$");
    exchange();
    rig_close();
}

static struct net_nearness one_for_rank_1(void *context, const char *adapter, const char *pci_path)
{
    return rig_options.rank ? by_rank(context, adapter, pci_path) : (struct net_nearness){0};
}

static void ranks_may_differ_in_their_count_of_adapters(void)
{
    rig_options.nearness = one_for_rank_1;
    rig_open(2, MIB);
    exchange();
    rig_close();
}

static void data_needs_no_thread_at_the_receiver(void)
{
    rig_open(2, MIB);
    rig_put(0, 1, 0, 0, 8, 1);
    RIG_UNTIL(nodes[1].words[0]);
    nodes[1].stopped = true;
    rig_put(0, 1, 0, 0, MIB, 2);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 2);
    CHECK(rig_holds(nodes[1].target, 0, 0, MIB));
    nodes[1].stopped = false;
    RIG_UNTIL(nodes[1].words[0] == 2);
    rig_close();
}

static void the_adapter_guards_a_region_that_is_gone(void)
{
    rig_open(2, 1000);
    rig_put(0, 1, 0, 0, 8, 1);
    RIG_UNTIL(nodes[1].words[0]);
    net_deregister(nodes[1].net, TARGET);
    rig_put(0, 1, 8, 8, 992, 2);
    RIG_UNTIL(net_failure(nodes[0].net, 1));
    CHECK_MATCHES(net_failure(nodes[0].net, 1), "remote access error.*no longer registered|the connection was");
    CHECK(nodes[1].words[0] == 1 && rig_is_blank(nodes[1].target + 8, 992));
    rig_close();
}

static struct verbs_calls real;

static struct ibv_mr *register_relaxed(struct ibv_pd *domain, void *address, size_t bytes, uint64_t iova,
                                       unsigned access)
{
    CHECK(address != rig_last_created.address || !(access & IBV_ACCESS_RELAXED_ORDERING));
    return real.reg_mr_iova2(domain, address, bytes, iova, access);
}

/* Rank 1 is opened last, so the GPU's latest memory is the target of its flushes. */
static void a_flush_writes_a_strictly_ordered_word_before_the_signal(void)
{
    rig_open(1, 8);
    rig_close();
    real = ibv;
    ibv.reg_mr_iova2 = register_relaxed;
    rig_options.nearness = rig_nearness;
    rig_gpu.rdma = true;
    rig_open(2, 1000);
    const volatile uint32_t *word = (uint32_t *)rig_last_created.address;
    CHECK_EQUAL(rig_register(nodes[1].net, FIRST_FREE_REGION, nodes[1].target, 1000, NET_DEVICE), TUTTI_OK);
    rig_put(0, 1, 0, 0, 8, 1);
    RIG_UNTIL(nodes[1].words[0] == 1);
    CHECK_EQUAL(*word, UINT32_MAX);
    const struct net_put put = {{SOURCE, 0}, {FIRST_FREE_REGION, 0}, 1000, true, {WORDS, 0}, 2};
    CHECK_EQUAL(net_put(nodes[0].net, 1, &put), TUTTI_OK);
    RIG_UNTIL(nodes[1].words[0] == 2);
    CHECK(*word == 0 && rig_holds(nodes[1].target, 0, 0, 1000));
    rig_close();
}

static struct ibv_qp *made[16];
static int made_count, queue_count;

static struct ibv_qp *note_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
    return made[made_count++ % 16] = real.create_qp(domain, wanted);
}

static struct ibv_cq *count_queue(struct ibv_context *context, int entries, void *user,
                                  struct ibv_comp_channel *channel, int vector)
{
    queue_count++;
    return real.create_cq(context, entries, user, channel, vector);
}

static void watch_calls(void)
{
    rig_open(1, 8);
    rig_close();
    real = ibv;
    ibv.create_qp = note_qp;
    ibv.create_cq = count_queue;
}

static void links_share_the_queues_of_a_port(void)
{
    watch_calls();
    rig_open(4, 8);
    for (int peer = 1; peer < 4; peer++) {
        for (uint64_t value = 1; value <= 500; value++)
            rig_put(peer, 0, 0, 0, 8, value);
    }
    RIG_UNTIL(nodes[0].words[1] == 500 && nodes[0].words[2] == 500 && nodes[0].words[3] == 500);
    CHECK(queue_count == 4 * 2 && made_count == 3 * 2 * 2 && made[0]->srq);
    rig_close();
}

/* At each end of a link. */
static int qps(void)
{
    return rig_options.slots == 2 ? 1 : 2;
}

/* Puts that are under way meet a fault of the first adapter. Some are done, and not yet delivered. */
static void pass_puts_around(void (*fault)(void), const char *warning)
{
    enum { PUTS = 8, BYTES = 128 * KIB };
    capture_start(STDERR_FILENO);
    setenv("NCCL_IB_TIMEOUT", "16", 1);
    setenv("NCCL_IB_RETRY_CNT", "4", 1); /* soft RoCE takes 7 for no limit */
    rig_open(2, PUTS * BYTES);
    rig_put(0, 1, 0, 0, BYTES, 1);
    RIG_UNTIL(nodes[1].words[0]);
    nodes[1].stopped = true;
    rig_put(0, 1, BYTES, BYTES, BYTES, 2);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 2);
    const struct ibv_context *first = made[0]->context;
    fault();
    for (uint64_t i = 2; i < PUTS; i++)
        rig_put(0, 1, i * BYTES, i * BYTES, BYTES, i + 1);
    rig_run_for(0.05);
    nodes[1].stopped = false;
    RIG_UNTIL((nodes[1].words[0] == PUTS && net_done(nodes[0].net, 1) == PUTS) || net_failures(nodes[0].net));
    rig_check_no_failure();
    CHECK(rig_holds(nodes[1].target, 0, 0, PUTS * BYTES));
    CHECK_MATCHES(capture_take(STDERR_FILENO), warning);
    /* The sender's queue pairs come before the receiver's. */
    CHECK(made_count >= 4 * qps());
    for (int i = made_count - 2 * qps(); i < made_count - qps(); i++)
        CHECK(made[i]->context != first);
    rig_close();
}

static void silence_receiver(void)
{
    CHECK_EQUAL(ibv.modify_qp(made[qps()], &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE), 0);
}

static void a_path_that_fails_is_left_for_another(void)
{
    watch_calls();
    pass_puts_around(silence_receiver, "connected again to rank 1 .*rxe.:1 reports");
}

static void a_rank_with_one_port_has_a_standby(void)
{
    rig_options.slots = 2;
    a_path_that_fails_is_left_for_another();
}

static struct ibv_context *failing;

static int report_port_down(struct ibv_context *context, struct ibv_async_event *event)
{
    if (context != failing)
        return real.get_async_event(context, event);
    failing = NULL;
    *event = (struct ibv_async_event){.element.port_num = 1, .event_type = IBV_EVENT_PORT_ERR};
    return 0;
}

/* Only the event is played: the two adapters are the ends of one cable, and would go down together. */
static void take_port_down(void)
{
    failing = made[0]->context;
    ibv.get_async_event = report_port_down;
    rig_run_for(0.15);
}

static void a_port_that_goes_down_is_named_and_left(void)
{
    watch_calls();
    pass_puts_around(take_port_down, "rxe.:1 of rank 0 is down.*connected again to rank 1 .*rxe.:1 is down");
}

/* Soft RoCE has no such options, so this plays adapters that keep those which both have. */
static uint32_t options[16];

static uint32_t *options_of(const struct ibv_qp *qp)
{
    int i = 0;
    while (made[i] != qp)
        i++;
    return &options[i];
}

static int query_options(struct ibv_qp *qp, struct qp_options *got)
{
    *got = (struct qp_options){.vendor = 1, .options = *options_of(qp)};
    return 0;
}

static int set_options(struct ibv_qp *qp, struct qp_options *wanted)
{
    CHECK(qp->state == IBV_QPS_INIT && wanted->vendor == 1);
    *options_of(qp) &= wanted->options;
    return 0;
}

static void adapters_agree_on_their_options(void)
{
    watch_calls();
    ibv.query_ece = query_options;
    ibv.set_ece = set_options;
    options[0] = options[1] = 0x3;
    options[2] = options[3] = 0x6;
    rig_open(2, 8);
    rig_put(0, 1, 0, 0, 8, 1);
    RIG_UNTIL(nodes[1].words[0]);
    for (int i = 0; i < 4; i++)
        CHECK_EQUAL(options[i], 0x2);
    rig_close();
}

static void settings_that_fit_no_port_are_named(void)
{
    static const char *const cases[][3] = {
        {"NCCL_IB_HCA", "mlx5", "no network for NCCL_NET=IB: .*no active port under NCCL_IB_HCA=mlx5"},
        {"NCCL_IB_DISABLE", "1", "NCCL_IB_DISABLE=1 leaves verbs out"},
        {"NCCL_IB_GID_INDEX", "99", "NCCL_IB_GID_INDEX=99: rxe.:1 has no such GID"},
        {"NCCL_IB_ADDR_RANGE", "10.9.0.0/16", "has no GID in NCCL_IB_ADDR_RANGE"},
    };
    rig_settings();
    setenv("NCCL_NET", "IB", 1);
    rig_options.ranks = 2;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        setenv(cases[i][0], cases[i][1], 1);
        CHECK_EQUAL(net_open(&rig_options, &nodes[0].net, &nodes[0].info), TUTTI_ERROR_USAGE);
        CHECK_MATCHES(tutti_last_error(), cases[i][2]);
        unsetenv(cases[i][0]);
    }
}

int main(int count, char **arguments)
{
    (void)count;
    rig_arguments(arguments);
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(a_lone_rank_takes_both_adapters_unasked),
        ISOLATED_TEST(each_rank_takes_its_nearest_adapter),
        ISOLATED_TEST(ranks_may_differ_in_their_count_of_adapters),
        ISOLATED_TEST(data_needs_no_thread_at_the_receiver),
        ISOLATED_TEST(the_adapter_guards_a_region_that_is_gone),
        ISOLATED_TEST(a_flush_writes_a_strictly_ordered_word_before_the_signal),
        ISOLATED_TEST(links_share_the_queues_of_a_port),
        ISOLATED_TEST(a_path_that_fails_is_left_for_another),
        ISOLATED_TEST(a_rank_with_one_port_has_a_standby),
        ISOLATED_TEST(a_port_that_goes_down_is_named_and_left),
        ISOLATED_TEST(adapters_agree_on_their_options),
        ISOLATED_TEST(settings_that_fit_no_port_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
