/* Suspending over each path, by the stand-in driver's own count of the memory in use. */
#include "standin/cuda_scene.h"

#include <dlfcn.h>

#include "standin/standin.h"

enum { WORDS = 20011 };

struct replay {
    tutti_comm *comm;
    uint32_t *buffer;
    void *stream, *graph;
};

static tutti_comm_info info_of(tutti_comm *comm)
{
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    CHECK_OK(tutti_comm_query(comm, &info));
    return info;
}

static struct replay capture(tutti_comm *comm)
{
    struct replay replay = {comm, memory_alloc(MEMORY_DEVICE, WORDS * sizeof(uint32_t)), stream_create(), NULL};
    graph_begin(replay.stream);
    stream_fill(replay.stream, replay.buffer, 1, WORDS * sizeof(uint32_t));
    CHECK_OK(tutti_all_reduce(comm, replay.buffer, replay.buffer, WORDS, TUTTI_UINT32, TUTTI_SUM, replay.stream));
    replay.graph = graph_end(replay.stream);
    return replay;
}

static void check_replay(const struct replay *replay)
{
    static _Thread_local uint32_t words[WORDS];
    graph_launch(replay->graph, replay->stream);
    stream_copy(replay->stream, words, replay->buffer, sizeof words);
    for (int i = 0; i < WORDS; i++)
        CHECK_EQUAL(words[i], 0x01010101 * replay->comm->size);
}

static void release(const struct replay *replay)
{
    graph_destroy(replay->graph);
    stream_destroy(replay->stream);
    memory_free(MEMORY_DEVICE, replay->buffer, WORDS * sizeof(uint32_t));
}

static void check_cycle(tutti_comm *comm)
{
    const struct replay replay = capture(comm);
    check_replay(&replay);
    const tutti_comm_info before = info_of(comm);
    const size_t free_before = backend_free_bytes();
    CHECK_OK(tutti_comm_suspend(comm));
    /* The stand-in's multicast object takes memory on the GPU that made it. */
    const size_t object = comm->nvls.multicast && comm->rank == 0 ? window_on_device(&comm->nvls).bytes : 0;
    CHECK_EQUAL(backend_free_bytes() - free_before, before.suspendable + object);
    CHECK_EQUAL(info_of(comm).memory, before.memory - before.suspendable);
    CHECK(info_of(comm).memory < MIB / 4);
    CHECK_EQUAL(before.suspendable > 32 * MIB, comm->paths.placement.path != PATH_HOST);
    CHECK_OK(tutti_comm_resume(comm));
    CHECK_EQUAL(backend_free_bytes(), free_before);
    check_replay(&replay);
    release(&replay);
}

static void check_with_switch(tutti_comm *comm)
{
    CHECK(comm->nvls.multicast);
    CHECK_OK(tutti_comm_set_algorithm(comm, "nvls"));
    check_cycle(comm);
}

static void check_with_gpu_direct(tutti_comm *comm)
{
    CHECK(info_of(comm).suspendable > window_on_device(&comm->heaps).bytes);
    check_cycle(comm);
}

TEST(every_path_gives_its_memory_back)
{
    PLAY(2, STAGED, .settings = "NCCL_P2P_DISABLE=1", .check = check_cycle);
    PLAY(2, .per_host = 1, .settings = "FAKE_GPUS=4 FAKE_LINKS=switch FAKE_CLUSTER=7 FAKE_CLIQUE=1 STANDIN_FABRIC=0",
         FUSED, .check = check_cycle);
    PLAY(2, .settings = "NCCL_NVLS_ENABLE=1 STANDIN_MULTICAST=works", DIRECT, .check = check_with_switch);
    PLAY(2, .per_host = 1, .settings = "NCCL_NET=Awkward NCCL_NET_PLUGIN=" PLUGIN_FILE " NCCL_NET_GDR_LEVEL=SYS",
         .domains = 2, ALONE, .check = check_with_gpu_direct);
}

/* The driver refuses rank 1's k-th request, for each k. */
static void check_retries(tutti_comm *comm)
{
    typeof(standin_refuse) *refuse = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "standin_refuse");
    const struct replay replay = capture(comm);
    CHECK_OK(tutti_comm_suspend(comm));
    const size_t free_before = backend_free_bytes();
    long k = 1;
    for (;; k++) {
        rank_case("request %ld is refused", k);
        refuse(comm->rank == 1 ? k : 0);
        if (tutti_comm_resume(comm) == TUTTI_OK)
            break;
        CHECK(info_of(comm).suspended);
        CHECK_EQUAL(backend_free_bytes(), free_before);
    }
    CHECK(k > 4 && (refuse(0) > 0) == (comm->rank == 1));
    check_replay(&replay);
    release(&replay);
}

TEST(a_resume_that_lacks_memory_can_be_tried_again)
{
    PLAY(2, DIRECT, .check = check_retries);
}

int main(int argc, char **argv)
{
    cuda_scene_start(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_path_gives_its_memory_back),
        cmocka_unit_test(a_resume_that_lacks_memory_can_be_tried_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
