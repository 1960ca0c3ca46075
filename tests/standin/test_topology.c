/* Rings, adapters and links follow the topology, on stand-in GPUs. */
#include "standin/cuda_scene.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tutti_topo.h"

static char folder[] = "/tmp/tutti-topology-XXXXXX", file[64], settings[1024];

static void write_file(const char *text)
{
    FILE *out = fopen(file, "w");
    assert_non_null(out);
    fputs(text, out);
    fclose(out);
}

static const char *with_file(const char *more)
{
    snprintf(settings, sizeof settings, "NCCL_TOPO_FILE=%s %s", file, more);
    return settings;
}

#define PCI(bus, inside) "<pci busid='abcd:" #bus ":00.0' link_speed='16 GT/s' link_width='16'>" inside "</pci>"
#define NVLINK(bus) "<nvlink target='abcd:" #bus ":00.0' count='2' tclass='0x030200'/>"
#define GPU(bus, links) PCI(bus, "<gpu sm='80'>" links "</gpu>")
#define NIC(bus, name, speed) PCI(bus, "<nic><net name='" name "' speed='" #speed "'/></nic>")

/* The NVLinks run 0, 2, 1, 3. GPUs 0 and 1 share a fast adapter, and the one beside 2 and 3 is for management. */
// clang-format off
static const char ring_of_four[] =
    "<system version='1'><cpu numaid='0' affinity='1'>"
    PCI(01, GPU(10, NVLINK(12)) GPU(11, NVLINK(13)) NIC(20, "fast0", 160000))
    "</cpu><cpu numaid='1' affinity='2'>"
    PCI(02, GPU(12, NVLINK(11)) GPU(13, NVLINK(10) "<c2c count='1' bw='24000'/>") NIC(21, "slow", 10000)) NIC(22, "fast1", 160000)
    "</cpu></system>";
// clang-format on

static void *report_cores(void *comm)
{
    cpu_set_t before, after;
    const int near = ((tutti_comm *)comm)->device->ordinal / 2;
    sched_getaffinity(0, sizeof before, &before);
    paths_set_affinity(&((tutti_comm *)comm)->paths, pthread_self());
    sched_getaffinity(0, sizeof after, &after);
    if (CPU_ISSET(near, &before)) {
        CPU_ZERO(&before);
        CPU_SET(near, &before);
    }
    return CPU_EQUAL(&before, &after) ? comm : NULL;
}

static void check_ring_of_four(tutti_comm *comm)
{
    const struct paths *paths = &comm->paths;
    CHECK(memcmp(paths->placement.ring, (int[]){0, 2, 1, 3}, sizeof(int[4])) == 0);
    CHECK(comm->machine.domain.uneven);
    CHECK_EQUAL(comm->machine.domain.part, 2);
    check_foreseen(comm);
    CHECK_EQUAL(comm->machine.domain.port_rate, 40e3);
    CHECK_EQUAL(comm->machine.domain.adapter_rate, 10e3);

    const struct net_nearness first = paths_nearness(&comm->paths, "fast0", ""),
                              slow = paths_nearness(&comm->paths, "slow", ""),
                              second =
                                  paths_nearness(&comm->paths, "by a plugin", "/sys/devices/pciabcd:00/abcd:22:00.0");
    CHECK_EQUAL(first.distance < second.distance, rank_self() < 2);
    CHECK(slow.distance > first.distance && slow.distance > second.distance);
    CHECK_EQUAL(first.gpu_direct, rank_self() < 2);
    CHECK_EQUAL(second.gpu_direct, rank_self() == 3 || (rank_self() == 2 && getenv("NCCL_NET_GDR_LEVEL")));
    /* GPU 3 has C2C. One adapter reaches it through the CPU, as signals do, and one through its PCIe switch. */
    CHECK(!first.needs_flush && !second.needs_flush);
    CHECK_EQUAL(slow.needs_flush, rank_self() == 3);

    pthread_t thread;
    void *settled = NULL;
    CHECK(pthread_create(&thread, NULL, report_cores, comm) == 0 && pthread_join(thread, &settled) == 0 && settled);
}

TEST(rings_adapters_and_threads_follow_the_file)
{
    write_file(ring_of_four);
    PLAY(4, .settings = with_file(""), DIRECT, .check = check_ring_of_four);
    PLAY(4, .per_process = 4, .settings = with_file("NCCL_NET_GDR_LEVEL=phb"), DIRECT, .check = check_ring_of_four);
}

static int reversed_on_host_1(int rank)
{
    return rank < 4 ? rank : 7 - rank;
}

static void check_rails(tutti_comm *comm)
{
    CHECK(memcmp(comm->paths.placement.ring, (int[]){0, 2, 1, 3, 7, 5, 6, 4}, sizeof(int[8])) == 0);
    CHECK_EQUAL(comm->paths.slot, comm->device->ordinal);
}

TEST(a_rail_joins_the_same_gpu_of_each_host)
{
    write_file(ring_of_four);
    PLAY(8, .per_host = 4, .per_process = 4, .settings = with_file(""), .gpu_of = reversed_on_host_1, .domains = 2,
         DIRECT, .check = check_rails);
}

static void check_even(tutti_comm *comm)
{
    CHECK(!comm->machine.domain.uneven);
}

TEST(the_link_is_that_of_the_gpus_in_use)
{
    write_file("<system version='1'><cpu numaid='0'>" PCI(01, GPU(10, "") GPU(11, "")) GPU(12, "") "</cpu></system>");
    PLAY(2, .settings = with_file("NCCL_P2P_LEVEL=PXB"), .path = PATH_DIRECT, .link = LINK_PCIE, .check = check_even);
    PLAY(3, .settings = with_file("NCCL_P2P_LEVEL=PXB"), STAGED, .check = check_foreseen);
}

TEST(a_bad_file_fails_init_and_a_missing_one_warns)
{
    write_file("<system version='1'>\n<cpu numaid='0'>\n<pci busid='3b:00'/></cpu></system>");
    PLAY(2, .settings = with_file(""), .error = "host.xml:3:...not a bus id");
    unlink(file);
    PLAY(2, .settings = with_file(""), DIRECT, .warning = "host.xml does not exist", .warners = 2);
}

static void give_rank_its_gpus(int rank)
{
    set_number("FAKE_GPUS", 2 + rank);
}

TEST(one_rank_dumps_the_topology)
{
    unlink(file);
    snprintf(settings, sizeof settings, "NCCL_TOPO_DUMP_FILE=%s NCCL_TOPO_DUMP_FILE_RANK=1 FAKE_LINKS=switch", file);
    PLAY(2, .settings = settings, .arrange = give_rank_its_gpus, DIRECT, .check = check_even);
    tutti_topo *topo;
    assert_int_equal(tutti_topo_create((const char *[]){file}, 1, &topo), TUTTI_OK);
    assert_int_equal(tutti_topo_get_domain(topo, 0)->gpu_count, 3);
    tutti_topo_destroy(topo);
}

static char data[256];
static tutti_topo *sample;
static int sample_gpus[8];

static bool are_linked(int a, int b)
{
    tutti_topo_link link;
    int relays;
    return tutti_topo_get_path(sample, sample_gpus[a], sample_gpus[b], &link, NULL, &relays, NULL) == TUTTI_OK &&
           link == TUTTI_TOPO_XGMI && !relays;
}

static void check_xgmi_ring(tutti_comm *comm)
{
    int in_rank_order = 0;
    for (int i = 0; i < 8; i++) {
        CHECK(are_linked(comm->paths.placement.ring[i], comm->paths.placement.ring[(i + 1) % 8]));
        in_rank_order += are_linked(i, (i + 1) % 8);
    }
    CHECK_EQUAL(comm->machine.domain.uneven, in_rank_order < 8);
}

static void play_sample(const char *name, bool is_full_mesh)
{
    char path[512];
    snprintf(path, sizeof path, "%s/topology/%s", data, name);
    if (access(path, R_OK) != 0) {
        printf("skipped: there is no %s\n", path);
        skip();
    }
    assert_int_equal(tutti_topo_create((const char *[]){path}, 1, &sample), TUTTI_OK);
    const tutti_topo_node *node;
    for (int i = 0; (node = tutti_topo_get_node(sample, i)); i++)
        if (node->kind == TUTTI_TOPO_GPU)
            sample_gpus[node->number] = i;
    char *end = settings + sprintf(settings, "NCCL_TOPO_FILE=%s STANDIN_BUSES=", path);
    for (int gpu = 0; gpu < 8; gpu++)
        end += sprintf(end, "%s,", tutti_topo_get_node(sample, sample_gpus[gpu])->bus_id);
    assert_int_equal(are_linked(1, 2), is_full_mesh);
    PLAY(8, .per_process = 4, .settings = settings, .path = PATH_DIRECT, .link = LINK_XGMI, .check = check_xgmi_ring);
    tutti_topo_destroy(sample);
}

TEST(rings_follow_the_links_of_amd_samples)
{
    play_sample("topo_8p_90a.xml", false);
    play_sample("topo_8p_940.xml", true);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rings_adapters_and_threads_follow_the_file),
        cmocka_unit_test(a_rail_joins_the_same_gpu_of_each_host),
        cmocka_unit_test(the_link_is_that_of_the_gpus_in_use),
        cmocka_unit_test(a_bad_file_fails_init_and_a_missing_one_warns),
        cmocka_unit_test(one_rank_dumps_the_topology),
        cmocka_unit_test(rings_follow_the_links_of_amd_samples),
    };
    snprintf(data, sizeof data, "%s", getenv("TUTTI_DATA") ? getenv("TUTTI_DATA") : "../shared/data");
    cuda_scene_start(argc, argv);
    if (!mkdtemp(folder))
        abort();
    snprintf(file, sizeof file, "%s/host.xml", folder);
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(file);
    rmdir(folder);
    return failures;
}
