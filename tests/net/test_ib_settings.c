#include <arpa/inet.h>
#include <stdlib.h>

#include "base/capture.h"
#include "net/verbs/ib_ports.h"

static void the_list_of_adapters_reads_as_in_nccl(void)
{
    static const struct {
        const char *list, *adapter;
        int port;
        bool allowed;
    } cases[] = {
        {"", "mlx5_0", 1, true},
        {"mlx5", "mlx5_3", 1, true},
        {"mlx5", "bnxt_re0", 1, false},
        {"mlx5_1", "mlx5_10", 1, true},
        {"=mlx5_1", "mlx5_10", 1, false},
        {"=mlx5_0:1,mlx5_1:1", "mlx5_1", 1, true},
        {"=mlx5_0:1,mlx5_1:1", "mlx5_1", 2, false},
        {"mlx5_0:1:0:0, mlx5_1::1,", "mlx5_1", 2, true},
        {"mlx5_0:", "mlx5_0", 2, true},
        {"^mlx5_1", "mlx5_11", 1, false},
        {"^=mlx5_1,mlx5_4", "mlx5_11", 1, true},
        {"^=mlx5_1,mlx5_4", "mlx5_4", 1, false},
        {"^", "mlx5_0", 1, true},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rank_case("%s:%d under %s", cases[i].adapter, cases[i].port, cases[i].list);
        setenv("NCCL_IB_HCA", cases[i].list, 1);
        CHECK_EQUAL(ib_port_is_allowed(cases[i].adapter, cases[i].port), cases[i].allowed);
    }
}

/* A table as a RoCE port has it: each address for version 1, and then for version 2. */
static int chosen_entry(void)
{
    static const char *const addresses[] = {"fe80::1:2",         "::",    "::ffff:10.1.2.3", "fd00::7",
                                            "::ffff:10.200.0.9", "fe80::"};
    struct gid_preferences preferences;
    CHECK_EQUAL(gid_read_preferences(&preferences), TUTTI_OK);
    int best = 0, chosen = -1;
    for (int i = 0; i < 12; i++) {
        uint8_t gid[16];
        CHECK_EQUAL(inet_pton(AF_INET6, addresses[i / 2], gid), 1);
        const int score = gid_score(&preferences, gid, 1 + i % 2);
        chosen = score > best ? i : chosen;
        best = score > best ? score : best;
    }
    return chosen;
}

static void the_settings_pick_a_gid(void)
{
    static const struct {
        const char *name, *value;
        int entry;
    } cases[] = {
        {"NCCL_IB_ADDR_FAMILY", "", 5},         {"NCCL_IB_ADDR_FAMILY", "AF_INET6", 7},
        {"NCCL_IB_ROCE_VERSION_NUM", "1", 4},   {"NCCL_IB_ADDR_RANGE", "10.128.0.0/9", 9},
        {"NCCL_IB_ADDR_RANGE", "fe80::/10", 1}, {"NCCL_IB_ADDR_RANGE", "10.1.2.4/32", -1},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rank_case("%s=%s", cases[i].name, cases[i].value);
        setenv(cases[i].name, cases[i].value, 1);
        CHECK_EQUAL(chosen_entry(), cases[i].entry);
        unsetenv(cases[i].name);
    }
}

static void a_range_that_is_no_subnet_is_refused(void)
{
    static const char *const ranges[] = {"10.1.0.0", "10.1.0.0/", "10.1.0.0/33", "10.1/16", "::/129", "::/-1", "::/8x"};
    for (size_t i = 0; i < sizeof ranges / sizeof *ranges; i++) {
        setenv("NCCL_IB_ADDR_RANGE", ranges[i], 1);
        CHECK_EQUAL(gid_read_preferences(&(struct gid_preferences){0}), TUTTI_ERROR_USAGE);
        CHECK_CONTAINS(tutti_last_error(), ranges[i]);
    }
}

static bool was_global;

static int note_route(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    (void)qp;
    if (mask & IBV_QP_AV)
        was_global = attributes->ah_attr.is_global;
    return 0;
}

static void infiniband_has_a_global_route_header_only_where_a_port_needs_it(void)
{
    ibv.modify_qp = note_route;
    for (uint32_t needs = 0; needs < 4; needs++) {
        const struct ib_port own = {.address.needs_grh = needs & 1};
        CHECK_EQUAL(qp_connect(&(struct ib_ports){0}, &own, NULL, &(struct qp_address){.needs_grh = needs >> 1}), 0);
        CHECK_EQUAL(was_global, needs != 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(the_list_of_adapters_reads_as_in_nccl),
        ISOLATED_TEST(the_settings_pick_a_gid),
        ISOLATED_TEST(a_range_that_is_no_subnet_is_refused),
        ISOLATED_TEST(infiniband_has_a_global_route_header_only_where_a_port_needs_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
