/* Which hosts multi-node NVLink joins into a domain, on stand-in GPUs. Every host has the same bus ids. */
#include "standin/cuda_scene.h"

#include <string.h>

#define RACK "FAKE_GPUS=4 FAKE_LINKS=switch FAKE_CLUSTER=7 FAKE_CLIQUE=1 "

/* Hosts 0 and 2 are one clique, and 1 and 3 the other. */
static void join_cliques(int rank)
{
    set_number("FAKE_CLIQUE", rank / 2 % 2);
    set_number("STANDIN_FABRIC", rank / 2 % 2);
}

static void join_clusters(int rank)
{
    set_number("FAKE_CLUSTER", 1 + rank / 2 % 2);
}

static void name_cliques(int rank)
{
    set_number("NCCL_MNNVL_CLIQUE_ID", rank / 2 % 2);
}

static void check_cliques(tutti_comm *comm)
{
    CHECK(memcmp(comm->paths.placement.members, (int[]){0, 1, 4, 5, 2, 3, 6, 7}, sizeof(int[8])) == 0);
    CHECK_EQUAL(comm->paths.placement.ranks_on_device, 1);
}

TEST(two_cliques_are_two_domains)
{
    PLAY(8, .per_host = 2, .per_process = 2, .settings = RACK "STANDIN_FABRIC=0", .arrange = name_cliques, .domains = 2,
         FUSED, .check = check_cliques);
    PLAY(8, .per_host = 2, .per_process = 2, .settings = RACK, .arrange = join_cliques, .domains = 2, FUSED,
         .check = check_cliques);
    PLAY(8, .per_host = 2, .per_process = 2, .settings = RACK "STANDIN_FABRIC=0", .arrange = join_clusters,
         .domains = 2, FUSED, .check = check_cliques);
}

TEST(a_rack_of_18_hosts_is_one_domain)
{
    if (SANITIZED)
        skip();
    PLAY(72, .per_host = 4, .per_process = 4, .settings = RACK "STANDIN_FABRIC=0 STANDIN_PROCESSORS=1", FUSED);
}

static void join_own_fabric(int rank)
{
    set_number("STANDIN_FABRIC", rank / 2);
}

static void start_imex_on_host_0(int rank)
{
    if (rank < 2)
        set_number("STANDIN_FABRIC", 0);
}

TEST(a_refused_fabric_falls_to_the_network)
{
    PLAY(4, .per_host = 2, .settings = RACK, .domains = 2, DIRECT,
         .warning = "fabric handle...the network...nvidia-imex", .warners = 1);
    PLAY(4, .per_host = 2, .settings = RACK, .arrange = start_imex_on_host_0, .domains = 2, DIRECT,
         .warning = "the network...imex", .warners = 1);
    PLAY(4, .per_host = 2, .settings = RACK, .arrange = join_own_fabric, .domains = 2, DIRECT,
         .warning = "Import...the network...imex", .warners = 1);
}

static void keep_host_1_apart(int rank)
{
    set_number("NCCL_MNNVL_ENABLE", rank < 2 ? 2 : 0);
}

TEST(only_a_clique_that_spans_hosts_is_fused)
{
    PLAY(4, .per_host = 2, .per_process = 2, .settings = RACK "STANDIN_FABRIC=0", .arrange = keep_host_1_apart,
         .domains = 2, DIRECT);
    PLAY(2, .settings = RACK, DIRECT);
    PLAY(2, .settings = "STANDIN_FABRIC=0 NCCL_MNNVL_ENABLE=1", FUSED, .check = check_registration);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_cliques_are_two_domains),
        cmocka_unit_test(a_rack_of_18_hosts_is_one_domain),
        cmocka_unit_test(a_refused_fabric_falls_to_the_network),
        cmocka_unit_test(only_a_clique_that_spans_hosts_is_fused),
    };
    cuda_scene_start(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
