/* Streams, graphs, the current device, and work that overlaps. */
#include <stdatomic.h>

#include "job.h"

#if HAVE_CUDA
#include "device/cuda/driver.h"
#endif

static ncclResult_t sum_on(struct job *job, void *stream, const float *send, float *recv, size_t count)
{
    return ncclAllReduce(send, recv, count, ncclFloat, ncclSum, job->comm, stream);
}

#if HAVE_CUDA
static CUcontext current_context(void)
{
    CUcontext context;
    CHECK_EQUAL(cu.CtxGetCurrent(&context), CUDA_SUCCESS);
    return context;
}
#endif

/* First with no device current, then with the next one, which on a machine with one GPU is the same. */
static void current_device_is_left_alone(struct job *job)
{
#if HAVE_CUDA
    for (int round = 0; round < 2 && !backend_is_hip(); round++) {
        float *data = job_ramp(job, SMALL, job->rank);
        if (round == 0)
            CHECK_EQUAL(cu.CtxSetCurrent(NULL), CUDA_SUCCESS);
        else
            backend_enter(job->rank + 1);
        CUcontext before = current_context();
        CHECK_OK(sum_on(job, job->stream, data, data, SMALL));
        CHECK(current_context() == before);

        ncclComm_t child;
        int device;
        CHECK_OK(ncclCommSplit(job->comm, 0, 0, &child, NULL));
        CHECK_OK(ncclCommCuDevice(child, &device));
        CHECK_EQUAL(device, job->device);
        CHECK_OK(ncclCommDestroy(child));
        CHECK(current_context() == before);

        backend_enter(job->rank);
        CHECK_RAMP(job, data, SMALL, sum_of_ranks(job->size), job->size);
    }
#else
    (void)job;
    rank_fail("this build has no CUDA");
#endif
}

/* Each call reads the last one's output. Rank 0 holds them all up until rank 1 has enqueued the whole chain. */
static void several_streams_keep_the_order_of_calls(struct job *job)
{
    void *second = stream_create();
    void *const streams[] = {job->stream, second, NULL, second, job->stream};
    float *data = job_ramp(job, LARGE, job->rank);
    if (job->rank == 0)
        rank_barrier();
    for (int i = 0; i < 5; i++)
        CHECK_OK(sum_on(job, streams[i], data, data, LARGE));
    if (job->rank != 0)
        rank_barrier();
    CHECK_RAMP(job, data, LARGE, 16, 32);

    /* The stream of the last call may be gone by the next. */
    CHECK_OK(sum_on(job, second, data, data, LARGE));
    stream_destroy(second);
    CHECK_OK(sum_on(job, job->stream, data, data, LARGE));
    CHECK_RAMP(job, data, LARGE, 64, 128);
}

/* The second stream is busy long before its input is ready, and only the first is waited for. */
static void several_streams_in_a_group_wait_for_each_other(struct job *job)
{
    enum { BALLAST = 16 << 20 };
    void *second = stream_create(), *ballast = job_take(job, BALLAST);
    float *early = job_ramp(job, SMALL, job->rank), *late = job_ramp(job, SMALL, -1);
    const float *source = job_ramp(job, SMALL, 10 * job->rank);
    for (int i = 0; i < 200; i++)
        stream_fill(second, ballast, 0, BALLAST);
    stream_copy(second, late, source, SMALL * sizeof *late);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(sum_on(job, job->stream, early, early, SMALL));
    CHECK_OK(sum_on(job, second, late, late, SMALL));
    CHECK_OK(ncclGroupEnd());
    CHECK_RAMP(job, late, SMALL, 10, 2);
    CHECK_RAMP(job, early, SMALL, 1, 2);
    stream_destroy(second);
}

struct slow_call {
    ncclComm_t comm;
    void *stream;
    float *data;
};

static void make_slow_call(struct job *job, void *argument)
{
    (void)job;
    struct slow_call *call = argument;
    CHECK_OK(ncclAllReduce(call->data, call->data, LARGE, ncclFloat, ncclSum, call->comm, call->stream));
    stream_wait(call->stream);
}

/* Rank 1 joins the slow call only after a call on the other communicator has ended on both ranks. */
static void several_communicators_overlap(struct job *job)
{
    struct slow_call slow = {.stream = stream_create()};
    slow.comm = job_comm(job, NULL);
    slow.data = job_ramp(job, LARGE, job->rank);
    struct helper helper;
    if (job->rank == 0) {
        helper_start(&helper, job, make_slow_call, &slow);
        rank_sleep(0.05);
    }
    job_check_sum(job, job->comm);
    rank_barrier();
    if (job->rank == 0)
        helper_join(&helper);
    else
        make_slow_call(job, &slow);
    CHECK_RAMP(job, slow.data, LARGE, 1, 2);
    CHECK_OK(ncclCommDestroy(slow.comm));
    stream_destroy(slow.stream);
}

/* The capture holds this communicator's very first calls. Replays and eager calls are on different streams. */
static void graphs_mix_with_eager_calls(struct job *job)
{
    void *replays = stream_create();
    float *send = job_ramp(job, LARGE, 0), *small = job_ramp(job, SMALL, 0), *large = job_ramp(job, LARGE, 0);
    float *passed = job_ramp(job, SMALL, 0), *eager = job_ramp(job, SMALL, 0);
    graph_begin(replays);
    CHECK_OK(sum_on(job, replays, send, small, SMALL));
    CHECK_OK(ncclGroupStart());
    CHECK_OK(sum_on(job, replays, send, large, LARGE));
    CHECK_OK(ncclSend(send, SMALL, ncclFloat, job->next, job->comm, replays));
    CHECK_OK(ncclRecv(passed, SMALL, ncclFloat, job->previous, job->comm, replays));
    CHECK_OK(ncclGroupEnd());
    void *graph = graph_end(replays);
    CHECK_RAMP(job, small, SMALL, 0, 1);

    for (int round = 1; round <= 4; round++) {
        job_fill(job, send, LARGE, job->rank + round, 1);
        for (int i = 0; i < round; i++)
            graph_launch(graph, replays);
        CHECK_OK(sum_on(job, job->stream, send, eager, SMALL));
        stream_wait(replays);
        int base = sum_of_ranks(job->size) + job->size * round;
        CHECK_RAMP(job, small, SMALL, base, job->size);
        CHECK_RAMP(job, large, LARGE, base, job->size);
        CHECK_RAMP(job, eager, SMALL, base, job->size);
        CHECK_RAMP(job, passed, SMALL, job->previous + round, 1);
    }

    /* Python frees the two in either order. */
    CHECK_OK(ncclCommDestroy(job->comm));
    job->comm = NULL;
    graph_destroy(graph);
    stream_destroy(replays);
}

static void graphs_refuse_a_group_that_is_half_captured(struct job *job)
{
    void *captured = stream_create();
    float *first = job_ramp(job, SMALL, 0), *second = job_ramp(job, SMALL, 0);
    graph_begin(captured);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(sum_on(job, captured, first, first, SMALL));
    sum_on(job, job->stream, second, second, SMALL);
    CHECK_RESULT(ncclGroupEnd(), ncclInvalidUsage);
    graph_destroy(graph_end(captured));
    stream_destroy(captured);
    job_check_sum(job, job->comm);
}

/* The flag is sequentially consistent, and publishes nothing. */
static void status_page(struct job *job, void *stop)
{
    while (!atomic_load((atomic_bool *)stop)) {
        ncclResult_t state;
        CHECK_OK(ncclCommGetAsyncError(job->comm, &state));
        CHECK_RESULT(state, ncclSuccess);
        rank_sleep(0.0001);
    }
}

/* An unsafe CUDA call on the watching thread would break the captures. A blocking split must not show as 7. */
static void async_error_is_polled_during_launches_and_captures(struct job *job)
{
    atomic_bool stop = false;
    struct helper watchdog;
    helper_start(&watchdog, job, status_page, &stop);
    ncclComm_t child;
    CHECK_OK(ncclCommSplit(job->comm, 0, 0, &child, NULL));
    float *send = job_ramp(job, SMALL, job->rank), *recv = job_ramp(job, SMALL, 0);
    for (int i = 0; i < 20; i++) {
        job_check_sum(job, job->comm);
        if (backend_is_gpu()) {
            graph_begin(job->stream);
            CHECK_OK(sum_on(job, job->stream, send, recv, SMALL));
            rank_sleep(0.01);
            void *graph = graph_end(job->stream);
            graph_launch(graph, job->stream);
            CHECK_RAMP(job, recv, SMALL, 1, 2);
            graph_destroy(graph);
        }
    }
    atomic_store(&stop, true);
    helper_join(&watchdog);
    CHECK_OK(ncclCommDestroy(child));
}

const struct test stream_tests[] = {
    TEST(current_device_is_left_alone, 2, .gpu_only = true),
    TEST(several_streams_keep_the_order_of_calls, 2, .gpu_only = true),
    TEST(several_streams_in_a_group_wait_for_each_other, 2, .gpu_only = true),
    TEST(several_communicators_overlap, 2),
    TEST(graphs_mix_with_eager_calls, 3, .gpu_only = true),
    TEST(graphs_refuse_a_group_that_is_half_captured, 2, .gpu_only = true),
    TEST(async_error_is_polled_during_launches_and_captures, 2),
    {0},
};
