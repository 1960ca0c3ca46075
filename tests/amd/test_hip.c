/* What is particular to the HIP back end, on the stand-in runtime. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#undef fail /* the library has its own */

#include "algo/route.h"
#include "device/hip/runtime.h"
#include "standin/scene.h"
#include "support/backend.h"

#define DIRECT .path = PATH_DIRECT, .link = LINK_XGMI
#define STAGED .path = PATH_HOST, .link = LINK_PINNED

/* Any of a GPU's memory can be registered, not only Tutti's. */
static void check_registration(tutti_comm *comm)
{
    char *memory = memory_alloc(MEMORY_DEVICE, MIB);
    tutti_region *regions[2];
    void *stream = stream_create();
    for (int i = 0; i < 2; i++) {
        CHECK_OK(tutti_register(comm, memory + i * MIB / 2, MIB / 2, &regions[i]));
        CHECK(regions[i]);
    }
    stream_fill(stream, memory, (unsigned char)(comm->rank + 1), MIB / 2);
    CHECK_OK(tutti_comm_set_algorithm(comm, "mesh-twoshot-staged"));
    CHECK_OK(tutti_all_reduce(comm, memory, memory + MIB / 2, MIB / 2, TUTTI_UINT8, TUTTI_SUM, stream));
    uint8_t last = 0;
    stream_copy(stream, &last, memory + MIB - 1, 1);
    stream_wait(stream);
    CHECK_EQUAL(last, comm->size * (comm->size + 1) / 2);
    CHECK_OK(tutti_comm_set_algorithm(comm, "auto"));
    for (int i = 0; i < 2; i++)
        CHECK_OK(tutti_deregister(comm, regions[i]));
    rank_barrier();
    stream_destroy(stream);
    memory_free(MEMORY_DEVICE, memory, MIB);
}

TEST(processes_and_threads_map_each_other)
{
    PLAY(4, .per_process = 2, DIRECT, .check = check_registration);
}

TEST(rocm_5_opens_handles_with_another_flag)
{
    PLAY(2, .settings = "STANDIN_ROCM=50731921", DIRECT);
}

TEST(without_handles_only_threads_map_each_other)
{
    PLAY(2, .per_process = 2, .settings = "STANDIN_NO_IPC=1", DIRECT);
    PLAY(2, .settings = "STANDIN_NO_IPC=1", STAGED, .warning = "HSA_ENABLE_IPC_MODE_LEGACY", .warners = 2);
}

TEST(gpus_that_are_not_peers_stage_through_the_host)
{
    PLAY(2, .per_process = 2, .settings = "STANDIN_ISLAND=1", STAGED);
}

TEST(what_the_build_cannot_serve_is_named)
{
    PLAY(1, .settings = "STANDIN_GFX=gfx908",
         .error = "no kernels for GPU 0 (Stand-in Instinct...gfx90...hip7.0...HIP_ARCHS");
    PLAY(1, .settings = "STANDIN_ROCM=50631061", .error = "ROCm 5.6: install 5.7 or later");
}

/* Each of these makes a call of HIP's fail, in the ordinary course of things. */
static void check_thread_is_left_alone(tutti_comm *comm)
{
    const int other = 5;
    static char pageable[64];
    tutti_region *region;
    void *memory[2];
    int device;
    CHECK_EQUAL(hip.SetDevice(other), HIP_OK);
    for (int i = 0; i < 2; i++)
        CHECK_OK(tutti_alloc(TUTTI_BACKEND_HIP, comm->device->ordinal, 1, &memory[i]));
    CHECK_OK(tutti_register(comm, pageable, sizeof pageable, &region));
    CHECK_OK(tutti_barrier(comm, NULL));
    CHECK_OK(tutti_comm_synchronize(comm));
    for (int i = 0; i < 2; i++)
        CHECK_OK(tutti_free(memory[i]));
    CHECK_EQUAL(hip.GetLastError(), HIP_OK);
    CHECK_EQUAL(hip.GetDevice(&device), HIP_OK);
    CHECK_EQUAL(device, other);
    backend_enter(comm->device->ordinal);
}

TEST(a_thread_keeps_its_device_and_gets_no_error)
{
    PLAY(2, DIRECT, .check = check_thread_is_left_alone);
}

static int gpu_given(int current, int asked, int local_rank)
{
    struct device *device;
    CHECK_EQUAL(hip.SetDevice(current), HIP_OK);
    CHECK_OK(device_open(TUTTI_BACKEND_HIP, asked, local_rank, &device));
    return device->ordinal;
}

static void check_choice_of_gpu(tutti_comm *comm)
{
    CHECK_EQUAL(gpu_given(0, TUTTI_CURRENT_DEVICE, 3), 3);
    CHECK_EQUAL(gpu_given(2, TUTTI_CURRENT_DEVICE, 3), 2);
    CHECK_EQUAL(gpu_given(2, 0, 3), 0);
    backend_enter(comm->device->ordinal);
}

TEST(a_thread_that_has_not_chosen_gets_the_gpu_of_its_local_rank)
{
    PLAY(2, DIRECT, .check = check_choice_of_gpu);
}

/* As PyTorch does after its warm-up. */
static void check_last_stream_may_be_captured(tutti_comm *comm)
{
    void *first = stream_create(), *second = stream_create();
    CHECK_OK(tutti_barrier(comm, first));
    CHECK_EQUAL(hip.StreamBeginCapture(first, HIP_CAPTURE_RELAXED), HIP_OK);
    CHECK_OK(tutti_comm_synchronize(comm));
    CHECK_OK(tutti_barrier(comm, second));
    graph_destroy(graph_end(first));
    CHECK_OK(tutti_comm_synchronize(comm));
    stream_destroy(first);
    stream_destroy(second);
}

TEST(the_last_stream_may_be_captured)
{
    PLAY(2, DIRECT, .check = check_last_stream_may_be_captured);
}

TEST(freeing_does_not_wait_for_other_kernels)
{
    PLAY(2, DIRECT, .check = check_destroy_beside_a_waiting_kernel);
    PLAY(2, .per_process = 2, DIRECT, .check = check_destroy_beside_a_waiting_kernel);
}

/* A link joins two GPUs only, so a call is as slow as its busiest link. */
static void check_links(tutti_comm *comm, tutti_collective collective, uint64_t bytes)
{
    const int size = comm->size;
    tutti_choice choice = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_explain(comm, collective, bytes, TUTTI_UINT8, TUTTI_SUM, 0, &choice));
    rank_case("%s of %d ranks by %s", tutti_collective_name(collective), size, choice.algorithm);
    CHECK_CONTAINS(choice.algorithm, "mesh");
    uint64_t loads[MAX_UNROLLED_RANKS][MAX_UNROLLED_RANKS] = {0}, busiest = 0;
    for (int rank = 0; rank < size; rank++) {
        const struct route route = route_build(&(struct shape){collective, bytes, .rank = rank, .size = size},
                                               strstr(choice.algorithm, "twoshot") ? 2 : 1);
        for (int hop = 0; hop < route.hops; hop++)
            for (int peer = 0; peer < size; peer++)
                if (route_ranks(&route, route.stages[hop].sends) >> peer & 1)
                    busiest = greatest(busiest, loads[rank][peer] += route.slice);
    }
    /* The least that any algorithm can put on its busiest link. */
    const uint64_t bound = collective == TUTTI_ALL_REDUCE   ? 2 * bytes / size
                           : route_has_two_hops(collective) ? bytes / (size - 1)
                                                            : bytes;
    CHECK(busiest >= bound && busiest <= bound + bound / 100);
}

static void check_every_link_is_driven(tutti_comm *comm)
{
    for (tutti_collective collective = TUTTI_ALL_REDUCE; collective < TUTTI_SEND; collective++)
        for (uint64_t bytes = 16 * MIB; bytes <= 1024 * MIB; bytes *= 8)
            if (collective != TUTTI_BARRIER && collective != TUTTI_ALL_TO_ALL_V)
                check_links(comm, collective, bytes);
    const struct domain mi300x = domain_shape(
        (struct domain_limits){.link = LINK_XGMI, .size = comm->size, .max_blocks = MAX_BLOCKS, .processors = 304});
    CHECK_EQUAL(mi300x.max_blocks, MAX_BLOCKS);
}

TEST(a_mesh_of_xgmi_drives_every_link)
{
    PLAY(4, DIRECT, .check = check_every_link_is_driven);
    PLAY(8, DIRECT, .check = check_every_link_is_driven);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(processes_and_threads_map_each_other),
        cmocka_unit_test(rocm_5_opens_handles_with_another_flag),
        cmocka_unit_test(without_handles_only_threads_map_each_other),
        cmocka_unit_test(gpus_that_are_not_peers_stage_through_the_host),
        cmocka_unit_test(what_the_build_cannot_serve_is_named),
        cmocka_unit_test(a_thread_keeps_its_device_and_gets_no_error),
        cmocka_unit_test(a_thread_that_has_not_chosen_gets_the_gpu_of_its_local_rank),
        cmocka_unit_test(the_last_stream_may_be_captured),
        cmocka_unit_test(freeing_does_not_wait_for_other_kernels),
        cmocka_unit_test(a_mesh_of_xgmi_drives_every_link),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    backend_choose();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
