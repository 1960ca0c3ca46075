/* Which ranks form a domain, and over which path, on stand-in GPUs. An argument is a pattern for the tests' names. */
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>
#undef fail /* the library has its own */

#include "device/cuda/driver.h"
#include "standin/scene.h"
#include "support/backend.h"
#include "tutti_topo.h"

#define TEST(name) static void name(void **state __attribute__((unused)))
#define PLAY(...) scene_play(&(struct scene){.ranks = __VA_ARGS__})
#define DIRECT .path = PATH_DIRECT, .link = LINK_NVLINK
#define STAGED .path = PATH_HOST, .link = LINK_PINNED
#define ALONE .path = PATH_DIRECT, .link = LINK_SHARED_GPU
#define FUSED .path = PATH_FABRIC, .link = LINK_NVLINK

static int first_gpu(int rank)
{
    (void)rank;
    return 0;
}

static void show_own_gpu(int rank)
{
    set_number("CUDA_VISIBLE_DEVICES", rank);
}

/* ---- One host ---- */

static void check_registration(tutti_comm *comm)
{
    void *memory;
    tutti_region *region;
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_CUDA, comm->device->ordinal, MIB, &memory));
    CHECK_OK(tutti_register(comm, memory, MIB, &region));
    CHECK_EQUAL(region != NULL, comm->paths.placement.path == PATH_DIRECT);
    CHECK_OK(tutti_deregister(comm, region));
    CHECK_OK(tutti_free(memory));
}

static tutti_status refuse_copy(struct device *device, void *to, const void *from, size_t bytes)
{
    (void)device, (void)to, (void)from, (void)bytes;
    return status_repeat(TUTTI_ERROR_DEVICE, "the driver refused");
}

/* The graph would go on offering the buffer. */
static void check_failed_deregistration(tutti_comm *parent)
{
    tutti_comm *comm;
    tutti_region *region;
    void *memory, *stream = stream_create();
    CHECK_OK(tutti_comm_split(parent, 0, 0, NULL, &comm));
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_CUDA, comm->device->ordinal, 8 * MIB, &memory));
    CHECK_OK(tutti_register(comm, memory, 8 * MIB, &region));
    graph_begin(stream);
    CHECK_OK(tutti_all_reduce(comm, memory, memory, 2 * MIB, TUTTI_INT32, TUTTI_SUM, stream));
    graph_destroy(graph_end(stream));
    static struct backend broken;
    const struct backend *whole = comm->device->backend;
    broken = *whole;
    broken.copy = refuse_copy;
    comm->device->backend = &broken;
    tutti_deregister(comm, region);
    comm->device->backend = whole;
    CHECK_EQUAL(tutti_comm_status(comm), TUTTI_ERROR_DEVICE);
    CHECK_CONTAINS(tutti_last_error(), "deregistered buffer out of its graphs: the driver refused");
    rank_barrier();
    CHECK_OK(tutti_comm_destroy(comm));
    CHECK_OK(tutti_free(memory));
    stream_destroy(stream);
}

TEST(a_buffer_that_cannot_be_taken_out_of_a_graph_fails_the_communicator)
{
    PLAY(2, DIRECT, .check = check_failed_deregistration);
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

static void choose_no_device(int rank)
{
    (void)rank;
    unsetenv("TUTTI_DEVICE");
}

TEST(what_the_binary_cannot_serve_is_named)
{
    PLAY(2, .settings = "STANDIN_FAULT=no_binary STANDIN_ARCH=86",
         .error = "Stand-in GPU, sm_86...CUDA 13.0...Build with CUDA_ARCHS=86");
    PLAY(1, .settings = "STANDIN_FAULT=no_binary STANDIN_ARCH=75", .error = "sm_75...needs sm_80");
    PLAY(1, .settings = "STANDIN_FAULT=new_ptx STANDIN_ARCH=103", .error = "sm_103...newer driver...CUDA_ARCHS=103");
    PLAY(1, .settings = "STANDIN_DRIVER=11080", .arrange = choose_no_device, .error = "CUDA 11.8...12.0 or later");
    if (CUDA_VERSION >= 13000)
        PLAY(1, .settings = "STANDIN_FAULT=no_binary STANDIN_DRIVER=12020",
             .error = "driver for CUDA 12.2...made by cuda13...a toolkit of CUDA 12...a driver for CUDA 13");
}

/* Two calls in a graph take each of the functions that add and move its nodes. */
static void check_graph(tutti_comm *comm)
{
    uint32_t word = 0, *buffer = memory_alloc(MEMORY_DEVICE, sizeof word);
    void *stream = stream_create();
    graph_begin(stream);
    for (int i = 0; i < 2; i++) {
        stream_fill(stream, buffer, i + 1, sizeof word);
        CHECK_OK(tutti_all_reduce(comm, buffer, buffer, 1, TUTTI_UINT32, TUTTI_SUM, stream));
    }
    void *graph = graph_end(stream);
    graph_launch(graph, stream);
    stream_copy(stream, &word, buffer, sizeof word);
    CHECK_EQUAL(word, 0x04040404);
    graph_destroy(graph);
    stream_destroy(stream);
    memory_free(MEMORY_DEVICE, buffer, sizeof word);
}

TEST(every_driver_from_cuda_12_serves)
{
    PLAY(2, .settings = "STANDIN_DRIVER=12000", DIRECT, .check = check_graph);
    PLAY(2, .settings = "STANDIN_DRIVER=12020", DIRECT, .check = check_graph);
    PLAY(2, .settings = "STANDIN_DRIVER=12030", DIRECT, .check = check_graph);
}

static void check_flush_before_hopper(tutti_comm *comm)
{
    CHECK(!comm->device->rdma_orders);
}

TEST(gpus_before_hopper_launch_plainly)
{
    PLAY(2, .settings = "STANDIN_ARCH=80", DIRECT, .check = check_flush_before_hopper);
}

/* ---- One thread ---- */

enum { GPUS = 4, WORDS = 70001 };

struct seat {
    tutti_comm *comm;
    uint32_t *buffer;
    void *stream;
};

static void check_context(CUcontext expected)
{
    CUcontext context;
    cu.CtxGetCurrent(&context);
    CHECK(context == expected);
}

static void sum_on_all(struct seat *seats, size_t count)
{
    CHECK_OK(tutti_group_start());
    for (struct seat *seat = seats; seat < seats + GPUS; seat++)
        CHECK_OK(
            tutti_all_reduce(seat->comm, seat->buffer, seat->buffer, count, TUTTI_UINT32, TUTTI_SUM, seat->stream));
    CHECK_OK(tutti_group_end());
}

/* The thread's own context is another GPU's, or none, and must stay so. The last GPU is used through its NULL stream.
 */
static void drive_gpus(const void *settings)
{
    putenv((char *)settings);
    struct seat seats[GPUS];
    for (int gpu = 0; gpu < GPUS; gpu++) {
        backend_enter(gpu);
        seats[gpu].stream = gpu < GPUS - 1 ? stream_create() : NULL;
        CHECK_OK(tutti_alloc(TUTTI_BACKEND_CUDA, gpu, sizeof(uint32_t[WORDS]), (void **)&seats[gpu].buffer));
        stream_fill(seats[gpu].stream, seats[gpu].buffer, gpu + 1, sizeof(uint32_t[WORDS]));
    }
    CUcontext own;
    cu.CtxCreate(&own, 0, GPUS);
    tutti_id id;
    CHECK_OK(tutti_id_create(&id));
    CHECK_OK(tutti_group_start());
    for (int gpu = 0; gpu < GPUS; gpu++) {
        tutti_options options = TUTTI_OPTIONS_INIT;
        options.device = gpu;
        CHECK_OK(tutti_comm_create(&id, GPUS - 1 - gpu, GPUS, &options, &seats[gpu].comm));
    }
    CHECK_OK(tutti_group_end());
    sum_on_all(seats, WORDS);
    check_context(own);
    cu.CtxSetCurrent(NULL);
    sum_on_all(seats, 1);
    for (int gpu = 0; gpu < GPUS; gpu++)
        CHECK_OK(tutti_comm_synchronize(seats[gpu].comm));
    for (int gpu = 0; gpu < GPUS; gpu++)
        CHECK_OK(tutti_comm_destroy(seats[gpu].comm));
    check_context(NULL);

    static uint32_t words[WORDS];
    for (int gpu = 0; gpu < GPUS; gpu++) {
        backend_enter(gpu);
        stream_copy(NULL, words, seats[gpu].buffer, sizeof words);
        for (int i = 0; i < WORDS; i++)
            CHECK_EQUAL(words[i], 0x0a0a0a0a * (i ? 1 : GPUS));
        CHECK_OK(tutti_free(seats[gpu].buffer));
    }
}

TEST(one_thread_drives_several_gpus)
{
    ranks_run(&(struct ranks){.body = drive_gpus, .count = 1, .argument = "STANDIN_ISLAND=8"});
    ranks_run(&(struct ranks){.body = drive_gpus, .count = 1, .argument = "STANDIN_ISLAND=1"});
}

/* ---- Topologies ---- */

static char folder[] = "/tmp/tutti-paths-XXXXXX", file[64], settings[1024];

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

static void check_mps(tutti_comm *comm)
{
    CHECK_EQUAL(comm->device->time_sliced, access(settings, F_OK) != 0);
}

TEST(an_older_driver_shows_mps_by_its_pipe)
{
    char older[128];
    snprintf(older, sizeof older, "STANDIN_DRIVER=12020 CUDA_MPS_PIPE_DIRECTORY=%s", folder);
    snprintf(settings, sizeof settings, "%s/control", folder);
    PLAY(1, .settings = older, ALONE, .check = check_mps);
    assert_int_equal(mkfifo(settings, 0600), 0);
    PLAY(1, .settings = older, ALONE, .check = check_mps);
    unlink(settings);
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

/* ---- Multi-node NVLink. Every host has the same bus ids. ---- */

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
        cmocka_unit_test(what_the_binary_cannot_serve_is_named),
        cmocka_unit_test(every_driver_from_cuda_12_serves),
        cmocka_unit_test(gpus_before_hopper_launch_plainly),
        cmocka_unit_test(one_thread_drives_several_gpus),
        cmocka_unit_test(rings_adapters_and_threads_follow_the_file),
        cmocka_unit_test(an_older_driver_shows_mps_by_its_pipe),
        cmocka_unit_test(a_rail_joins_the_same_gpu_of_each_host),
        cmocka_unit_test(the_link_is_that_of_the_gpus_in_use),
        cmocka_unit_test(a_bad_file_fails_init_and_a_missing_one_warns),
        cmocka_unit_test(one_rank_dumps_the_topology),
        cmocka_unit_test(rings_follow_the_links_of_amd_samples),
        cmocka_unit_test(two_cliques_are_two_domains),
        cmocka_unit_test(a_rack_of_18_hosts_is_one_domain),
        cmocka_unit_test(a_buffer_that_cannot_be_taken_out_of_a_graph_fails_the_communicator),
        cmocka_unit_test(a_refused_fabric_falls_to_the_network),
        cmocka_unit_test(only_a_clique_that_spans_hosts_is_fused),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    snprintf(data, sizeof data, "%s", getenv("TUTTI_DATA") ? getenv("TUTTI_DATA") : "../shared/data");
    unsetenv("TUTTI_DATA"); /* the library would warn of it */
    setenv("TUTTI_DEVICE", "cuda", 1);
    backend_choose();
    if (!mkdtemp(folder))
        abort();
    snprintf(file, sizeof file, "%s/host.xml", folder);
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(file);
    rmdir(folder);
    return failures;
}
