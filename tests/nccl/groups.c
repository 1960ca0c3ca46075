/* Groups, and the sends and receives that live in them. */
#include "job.h"
#include "nccl_device.h"

static ncclResult_t sum(struct job *job, float *data, size_t count)
{
    return ncclAllReduce(data, data, count, ncclFloat, ncclSum, job->comm, job->stream);
}

static void end_no_group(struct job *job, void *unused)
{
    (void)job;
    (void)unused;
    CHECK_RESULT(ncclGroupEnd(), ncclInvalidUsage);
}

static void groups_nest_and_belong_to_a_thread(struct job *job)
{
    end_no_group(job, NULL);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclGroupEnd());

    float *data = job_ramp(job, SMALL, job->rank);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclGroupStart());
    CHECK_OK(sum(job, data, SMALL));
    CHECK_OK(ncclGroupEnd());
    struct helper helper;
    helper_start(&helper, job, end_no_group, NULL);
    helper_join(&helper);
    CHECK_RAMP(job, data, SMALL, job->rank, 1);
    CHECK_OK(ncclGroupEnd());
    CHECK_RAMP(job, data, SMALL, sum_of_ranks(job->size), job->size);
}

static void groups_fail_as_a_whole(struct job *job)
{
    float *data = job_ramp(job, SMALL, job->rank);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(sum(job, data, SMALL));
    CHECK_RESULT(ncclSend(data, 1, ncclFloat, job->size, job->comm, job->stream), ncclInvalidArgument);
    CHECK_RESULT(ncclGroupEnd(), ncclInvalidArgument);

    /* This fault is found by the front. */
    CHECK_OK(ncclGroupStart());
    CHECK_OK(sum(job, data, SMALL));
    CHECK_RESULT(ncclDevCommCreate(job->comm, &(ncclDevCommRequirements_t){0}, &(ncclDevComm_t){0}), ncclInvalidUsage);
    CHECK_RESULT(ncclGroupEnd(), ncclInvalidUsage);

    job_check_sum(job, job->comm);
    CHECK_RAMP(job, data, SMALL, job->rank, 1);
}

static void groups_span_communicators_and_kinds_of_call(struct job *job)
{
    ncclComm_t other = job_comm(job, NULL);
    void *other_stream = stream_create();
    float *first = job_ramp(job, LARGE, job->rank), *second = job_ramp(job, SMALL, 10 * job->rank);
    float *out = job_ramp(job, LARGE, 100 * job->rank), *in = job_ramp(job, LARGE, -1);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclSend(out, LARGE, ncclFloat, job->next, job->comm, job->stream));
    CHECK_OK(ncclAllReduce(second, second, SMALL, ncclFloat, ncclMax, other, other_stream));
    CHECK_OK(sum(job, first, LARGE));
    CHECK_OK(ncclRecv(in, LARGE, ncclFloat, job->previous, job->comm, job->stream));
    CHECK_OK(ncclGroupEnd());
    stream_wait(other_stream);
    CHECK_RAMP(job, first, LARGE, sum_of_ranks(job->size), job->size);
    CHECK_RAMP(job, second, SMALL, 10 * (job->size - 1), 1);
    CHECK_RAMP(job, in, LARGE, 100 * job->previous, 1);
    CHECK_OK(ncclCommDestroy(other));
    stream_destroy(other_stream);
}

static void groups_take_allocation_and_registration(struct job *job)
{
    size_t bytes = LARGE * sizeof(float);
    void *send, *recv, *handle;
    ncclWindow_t window;
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclMemAlloc(&send, bytes));
    CHECK_OK(ncclMemAlloc(&recv, bytes));
    job_fill(job, send, LARGE, job->rank, 1);
    CHECK_OK(ncclCommRegister(job->comm, send, bytes, &handle));
    CHECK_OK(ncclCommWindowRegister(job->comm, recv, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK_OK(ncclGroupEnd());

    CHECK_OK(ncclAllReduce(send, recv, LARGE, ncclFloat, ncclSum, job->comm, job->stream));
    CHECK_RAMP(job, recv, LARGE, sum_of_ranks(job->size), job->size);
    CHECK_OK(ncclCommDeregister(job->comm, handle));
    CHECK_OK(ncclCommWindowDeregister(job->comm, window));
    CHECK_OK(ncclMemFree(send));
    CHECK_OK(ncclMemFree(recv));
}

static float simulate(struct job *job, float *data, size_t count)
{
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    CHECK_OK(ncclGroupStart());
    CHECK_OK(sum(job, data, count));
    CHECK_OK(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

static void simulate_end_runs_nothing(struct job *job)
{
    float *data = job_ramp(job, LARGE, job->rank);
    if (job->rank == 0) {
        float small = simulate(job, data, 1);
        CHECK(small > 0 && simulate(job, data, LARGE) > small);

        CHECK_OK(ncclGroupStart());
        CHECK_OK(sum(job, data, LARGE));
        CHECK_RESULT(ncclGroupSimulateEnd(&(ncclSimInfo_t){.size = sizeof(ncclSimInfo_t)}), ncclInvalidArgument);
        end_no_group(job, NULL);
    }
    job_check_sum(job, job->comm);
    CHECK_RAMP(job, data, LARGE, job->rank, 1);
}

/* Rank 2 makes no call at all. */
static void send_and_recv_keep_order_between_two_ranks(struct job *job)
{
    const size_t counts[] = {LARGE, 1, 0, SMALL, LARGE};
    float *data[5];
    for (int i = 0; i < 5; i++)
        data[i] = job_ramp(job, counts[i], job->rank == 0 ? 10 * i : -1);
    for (int i = 0; i < 5 && job->rank == 0; i++)
        CHECK_OK(ncclSend(data[i], counts[i], ncclFloat, 1, job->comm, job->stream));
    if (job->rank == 1) {
        CHECK_OK(ncclGroupStart());
        for (int i = 0; i < 5; i++)
            CHECK_OK(ncclRecv(data[i], counts[i], ncclFloat, 0, job->comm, job->stream));
        CHECK_OK(ncclGroupEnd());
        for (int i = 0; i < 5; i++)
            CHECK_RAMP(job, data[i], counts[i], 10 * i, 1);
    }
    rank_barrier();
}

static size_t uneven_count(int from, int to)
{
    return (size_t)((from + 2 * to) % 4) * (LARGE / 3);
}

/* PyTorch's uneven all-to-all. Every rank sends first, so all its messages must move together. */
static void send_and_recv_to_all_peers_at_once(struct job *job)
{
    float *out[4], *in[4];
    for (int peer = 0; peer < 4; peer++) {
        out[peer] = job_ramp(job, uneven_count(job->rank, peer), 10 * job->rank + peer);
        in[peer] = job_ramp(job, uneven_count(peer, job->rank), -1);
    }
    CHECK_OK(ncclGroupStart());
    for (int peer = 0; peer < 4; peer++)
        CHECK_OK(ncclSend(out[peer], uneven_count(job->rank, peer), ncclFloat, peer, job->comm, job->stream));
    for (int peer = 0; peer < 4; peer++)
        CHECK_OK(ncclRecv(in[peer], uneven_count(peer, job->rank), ncclFloat, peer, job->comm, job->stream));
    CHECK_OK(ncclGroupEnd());
    for (int peer = 0; peer < 4; peer++)
        CHECK_RAMP(job, in[peer], uneven_count(peer, job->rank), 10 * peer + job->rank, 1);
}

static void send_to_self_needs_its_recv(struct job *job)
{
    float *data = job_ramp(job, SMALL, 5);
    CHECK_RESULT(ncclSend(data, SMALL, ncclFloat, job->rank, job->comm, job->stream), ncclInvalidUsage);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclSend(data, SMALL, ncclFloat, job->rank, job->comm, job->stream));
    CHECK_OK(ncclRecv(data, SMALL, ncclFloat, job->rank, job->comm, job->stream));
    CHECK_OK(ncclGroupEnd());
    CHECK_RAMP(job, data, SMALL, 5, 1);
}

static void count_0_takes_null_buffers(struct job *job)
{
    ncclComm_t comm = job->comm;
    CHECK_OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, job->stream));
    CHECK_OK(ncclReduceScatter(NULL, NULL, 0, ncclFloat, ncclSum, comm, job->stream));
    CHECK_OK(ncclReduce(NULL, NULL, 0, ncclFloat, ncclSum, 0, comm, job->stream));
    CHECK_OK(ncclAllGather(NULL, NULL, 0, ncclFloat, comm, job->stream));
    CHECK_OK(ncclAlltoAll(NULL, NULL, 0, ncclFloat, comm, job->stream));
    CHECK_OK(ncclBroadcast(NULL, NULL, 0, ncclFloat, 0, comm, job->stream));
    CHECK_OK(ncclGather(NULL, NULL, 0, ncclFloat, 0, comm, job->stream));
    CHECK_OK(ncclScatter(NULL, NULL, 0, ncclFloat, 0, comm, job->stream));
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclSend(NULL, 0, ncclFloat, job->next, comm, job->stream));
    CHECK_OK(ncclRecv(NULL, 0, ncclFloat, job->previous, comm, job->stream));
    CHECK_OK(ncclGroupEnd());
    job_check_sum(job, comm);
}

const struct test group_tests[] = {
    TEST(groups_nest_and_belong_to_a_thread, 2),
    TEST(groups_fail_as_a_whole, 2),
    TEST(groups_span_communicators_and_kinds_of_call, 3),
    TEST(groups_take_allocation_and_registration, 3),
    TEST(simulate_end_runs_nothing, 2),
    TEST(send_and_recv_keep_order_between_two_ranks, 3),
    TEST(send_and_recv_to_all_peers_at_once, 4),
    TEST(send_to_self_needs_its_recv, 2),
    TEST(count_0_takes_null_buffers, 2),
    {0},
};
