/* The line for verbs, which a job shows only on a host with adapters. tests/cli/test_log.py has the other lines. */
#include <stdlib.h>
#include <unistd.h>

#include "capture.h"

#include "init/log_lines.h"

static void verbs_lists_the_hosts_ports(void)
{
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    capture_start(STDOUT_FILENO);
    struct net_traits traits = {.kind = NET_VERBS, .network = "IB", .ports = {"mlx5_0:1", "mlx5_3:2"}, .port_count = 2};
    log_network(&traits);
    CHECK_MATCHES(capture_take(STDOUT_FILENO),
                  "NCCL INFO NET/IB : Using \\[0]mlx5_0:1/IB \\[1]mlx5_3:2/IB ; OOB lo:127\\.0\\.0\\.1<0>\n"
                  "[^\n]* NCCL INFO Using network IB\n$");
    traits.roce = traits.relaxed_ordering = true;
    log_network(&traits);
    CHECK_CONTAINS(capture_take(STDOUT_FILENO), "Using [0]mlx5_0:1/RoCE [1]mlx5_3:2/RoCE [RO]; OOB lo:");
}

int main(void)
{
    const struct CMUnitTest tests[] = {ISOLATED_TEST(verbs_lists_the_hosts_ports)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
