/* What the library makes of the CUDA driver: its versions, refusals and contexts, on the stand-in. */
#include "standin/cuda_scene.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device/cuda/driver.h"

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

/* Rank 1 holds back each of two barriers in turn. The event of the second must follow the first, and precede its own.
 */
static void check_launch_event(tutti_comm *comm)
{
    tutti_call_options options = TUTTI_CALL_OPTIONS_INIT;
    CHECK_EQUAL(cu.EventCreate((CUevent *)&options.launch_event, CU_EVENT_DISABLE_TIMING), CUDA_SUCCESS);
    if (comm->rank == 0) {
        CHECK_OK(tutti_barrier(comm, NULL));
        CHECK_OK(tutti_comm_set_call_options(comm, &options));
        CHECK_OK(tutti_barrier(comm, NULL));
        CHECK_OK(tutti_comm_set_call_options(comm, NULL));
        CHECK_EQUAL(cu.EventQuery(options.launch_event), CUDA_ERROR_NOT_READY);
    }
    for (int barrier = 0; barrier < 2; barrier++) {
        rank_barrier();
        if (comm->rank == 1)
            CHECK_OK(tutti_barrier(comm, NULL));
        while (cu.EventQuery(options.launch_event) == CUDA_ERROR_NOT_READY)
            rank_sleep(0.001);
    }
    CHECK_OK(tutti_comm_synchronize(comm));
    cu.EventDestroy(options.launch_event);
}

TEST(a_launch_event_is_recorded_before_its_call)
{
    PLAY(2, DIRECT, .check = check_launch_event);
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

static char mps_pipe[64];

static void check_mps(tutti_comm *comm)
{
    CHECK_EQUAL(comm->device->time_sliced, access(mps_pipe, F_OK) != 0);
}

TEST(an_older_driver_shows_mps_by_its_pipe)
{
    char folder[] = "/tmp/tutti-mps-XXXXXX", older[128];
    assert_non_null(mkdtemp(folder));
    snprintf(older, sizeof older, "STANDIN_DRIVER=12020 CUDA_MPS_PIPE_DIRECTORY=%s", folder);
    snprintf(mps_pipe, sizeof mps_pipe, "%s/control", folder);
    PLAY(1, .settings = older, ALONE, .check = check_mps);
    assert_int_equal(mkfifo(mps_pipe, 0600), 0);
    PLAY(1, .settings = older, ALONE, .check = check_mps);
    unlink(mps_pipe);
    rmdir(folder);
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

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_buffer_that_cannot_be_taken_out_of_a_graph_fails_the_communicator),
        cmocka_unit_test(what_the_binary_cannot_serve_is_named),
        cmocka_unit_test(a_launch_event_is_recorded_before_its_call),
        cmocka_unit_test(every_driver_from_cuda_12_serves),
        cmocka_unit_test(gpus_before_hopper_launch_plainly),
        cmocka_unit_test(an_older_driver_shows_mps_by_its_pipe),
        cmocka_unit_test(one_thread_drives_several_gpus),
    };
    cuda_scene_start(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
