/* Which path the ranks of one host take, on stand-in GPUs, and what they do when it fails. */
#include "standin/cuda_scene.h"

#include <signal.h>

static int first_gpu(int rank)
{
    (void)rank;
    return 0;
}

static void show_own_gpu(int rank)
{
    set_number("CUDA_VISIBLE_DEVICES", rank);
}

static void check_no_discovery(tutti_comm *comm)
{
    CHECK(!comm->paths.topo);
}

TEST(separate_gpus_map_each_other)
{
    PLAY(3, DIRECT, .check = check_registration);
}

TEST(ranks_on_one_gpu_discover_nothing)
{
    PLAY(2, .gpu_of = first_gpu, ALONE, .check = check_no_discovery);
}

static void disable_on_rank_1(int rank)
{
    set_number("NCCL_P2P_DISABLE", rank == 1);
}

TEST(p2p_disable_stages_through_the_host)
{
    PLAY(3, .settings = "NCCL_P2P_DISABLE=1", STAGED, .check = check_registration);
    PLAY(2, .settings = "NCCL_P2P_DISABLE=1", .gpu_of = first_gpu, STAGED, .check = check_foreseen);
    PLAY(4, .per_process = 2, .settings = "NCCL_P2P_DISABLE=1", STAGED);
    PLAY(3, .arrange = disable_on_rank_1, STAGED);
}

TEST(gpus_without_peer_access_stage_quietly)
{
    PLAY(3, .settings = "STANDIN_ISLAND=2", STAGED);
    PLAY(2, .settings = "STANDIN_ISLAND=2", DIRECT);
    PLAY(2, .settings = "STANDIN_FAULT=no_sharing", STAGED, .check = check_registration);
    PLAY(2, .settings = "STANDIN_FAULT=no_sharing NCCL_SHM_DISABLE=1", .domains = 2, ALONE);
}

static void rotate_gpus(int rank)
{
    setenv("CUDA_VISIBLE_DEVICES", (const char *[]){"0,1,2", "1,2,0", "2,0"}[rank], 1);
}

static void check_not_shared(tutti_comm *comm)
{
    CHECK_EQUAL(comm->paths.placement.ranks_on_device, 1);
    CHECK_EQUAL(comm->paths.slot, rank_self());
}

TEST(ranks_may_see_different_gpus)
{
    PLAY(3, .arrange = show_own_gpu, .gpu_of = first_gpu, DIRECT, .check = check_not_shared);
    PLAY(3, .arrange = rotate_gpus, .gpu_of = first_gpu, DIRECT, .check = check_not_shared);
    PLAY(3, .settings = "STANDIN_FAULT=hide", .arrange = show_own_gpu, .gpu_of = first_gpu, STAGED,
         .warning = "rank 0 cannot map...host memory...cgroup", .warners = 1);
}

TEST(instances_of_one_gpu_stage_through_the_host)
{
    PLAY(2, .settings = "STANDIN_MIG=1 FAKE_GPUS=1", .arrange = show_own_gpu, .gpu_of = first_gpu, STAGED,
         .warning = "host memory...MIG", .warners = 1, .check = check_not_shared);
}

TEST(writes_that_vanish_or_are_damaged_take_the_next_path)
{
    const char *warning = "rank 1 wrote to rank 0 was lost or damaged...host memory...IOMMU or PCIe ACS";
    PLAY(3, .settings = "STANDIN_FAULT=lose", STAGED, .warning = warning, .warners = 1);
    PLAY(2, .settings = "STANDIN_FAULT=damage", STAGED, .warning = warning, .warners = 1);
}

/* It waits for half of the timeout. */
TEST(stores_that_vanish_fail_the_probe_collective)
{
    PLAY(2, .settings = "STANDIN_FAULT=lose_stores TUTTI_TIMEOUT=8", STAGED,
         .warning = "all-reduce on rank 0 never saw...host memory...ACS", .warners = 1);
}

/* The kernels would otherwise wait for 10 s. */
static void lose_rank_in_probe(const void *unused)
{
    (void)unused;
    setenv("STANDIN_FAULT", "lose_stores", 1);
    tutti_id id;
    CHECK_OK(tutti_id_create(&id));
    rank_broadcast(&id, sizeof id, 0);
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.device = rank_self();
    options.nonblocking = true;
    tutti_comm *comm = NULL;
    CHECK_EQUAL(tutti_comm_create(&id, rank_self(), 2, &options, &comm), TUTTI_IN_PROGRESS);
    while (!atomic_load(&comm->has_had_message))
        rank_sleep(0.001);
    rank_barrier();
    rank_sleep(0.2);
    if (rank_self() == 1)
        rank_die(SIGKILL);
    for (const double start = rank_clock(); tutti_comm_status(comm) == TUTTI_IN_PROGRESS; rank_sleep(0.001))
        CHECK(rank_clock() - start < 8);
    CHECK_CONTAINS(tutti_last_error(), "rank 1 exited or was killed");
    tutti_comm_destroy(comm);
}

TEST(a_death_ends_the_probe_collective)
{
    ranks_run(&(struct ranks){.body = lose_rank_in_probe, .count = 2});
}

TEST(the_last_path_is_the_network)
{
    PLAY(2, .settings = "STANDIN_FAULT=damage_all", .domains = 2, ALONE, .warning = "damaged...the network...IOMMU",
         .warners = 1);
    PLAY(3, .settings = "NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1", .domains = 3, ALONE);
}

TEST(a_want_of_locked_pages_is_an_error)
{
    PLAY(2, .settings = "STANDIN_FAULT=no_pinning NCCL_P2P_DISABLE=1", .error = "cannot pin...bytes of host memory");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(separate_gpus_map_each_other),
        cmocka_unit_test(ranks_on_one_gpu_discover_nothing),
        cmocka_unit_test(p2p_disable_stages_through_the_host),
        cmocka_unit_test(gpus_without_peer_access_stage_quietly),
        cmocka_unit_test(ranks_may_see_different_gpus),
        cmocka_unit_test(instances_of_one_gpu_stage_through_the_host),
        cmocka_unit_test(writes_that_vanish_or_are_damaged_take_the_next_path),
        cmocka_unit_test(stores_that_vanish_fail_the_probe_collective),
        cmocka_unit_test(a_death_ends_the_probe_collective),
        cmocka_unit_test(the_last_path_is_the_network),
        cmocka_unit_test(a_want_of_locked_pages_is_an_error),
    };
    cuda_scene_start(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
