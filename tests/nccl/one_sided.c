/* Puts, signals and waits. */
#include <signal.h>
#include <stdlib.h>

#include "job.h"
#include "nccl_newer.h"
#include "tutti.h"

/* LONG is more than passes through host memory at a time. */
enum { LONG = 2 * LARGE, ROOM = LONG + SMALL };

struct target {
    float *memory;
    ncclWindow_t window;
};

static struct target open_target(ncclComm_t comm, size_t count)
{
    struct target target;
    CHECK_OK(ncclMemAlloc((void **)&target.memory, count * sizeof(float)));
    CHECK_OK(
        ncclCommWindowRegister(comm, target.memory, count * sizeof(float), &target.window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK(target.window);
    return target;
}

static void close_target(ncclComm_t comm, struct target target)
{
    CHECK_OK(ncclCommWindowDeregister(comm, target.window));
    CHECK_OK(ncclMemFree(target.memory));
}

static ncclResult_t put(const struct job *job, const float *from, size_t count, int peer, struct target to,
                        size_t place)
{
    return ncclPutSignal(from, count, ncclFloat, peer, to.window, place * sizeof *from, 0, 0, 0, job->comm,
                         job->stream);
}

static ncclResult_t await(const struct job *job, int peer, int count)
{
    return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){count, peer, 0, 0}, job->comm, job->stream);
}

/* Tells the previous rank that it may put again, and waits to hear that from the next. */
static void release_slot(const struct job *job)
{
    CHECK_OK(ncclSignal(job->previous, 0, 0, 0, job->comm, job->stream));
    CHECK_OK(await(job, job->next, 1));
}

static uint64_t launches(const struct job *job)
{
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    CHECK_EQUAL(tutti_comm_query((tutti_comm *)job->comm, &info), TUTTI_OK);
    return info.launches;
}

/* From a window and from plain memory. The source is overwritten as soon as the stream allows. */
static void pass_around(struct job *job)
{
    const struct target from = open_target(job->comm, LONG), to = open_target(job->comm, ROOM);
    float *plain = job_take(job, LONG * sizeof *plain);
    const uint64_t before = launches(job);
    for (int round = 0; round < 4; round++) {
        const size_t count = round < 2 ? LONG : 3;
        float *source = round % 2 ? plain : from.memory;
        rank_case("round %d", round);
        job_fill(job, source, count, job->rank + round, 1);
        job_fill(job, to.memory, SMALL, -1, 0);
        release_slot(job);
        CHECK_OK(put(job, source, count, job->next, to, SMALL));
        CHECK_OK(put(job, NULL, 0, job->next, to, ROOM));
        stream_fill(job->stream, source, 0, count * sizeof *source);
        CHECK_OK(await(job, job->previous, 2));
        CHECK_RAMP(job, to.memory + SMALL, count, job->previous + round, 1);
        CHECK_RAMP(job, to.memory, SMALL, -1, 0);
    }
    CHECK_EQUAL(launches(job), before);

    if (backend_is_gpu()) {
        rank_case("a graph, between eager calls");
        graph_begin(job->stream);
        release_slot(job);
        CHECK_OK(put(job, plain, SMALL, job->next, to, 0));
        CHECK_OK(await(job, job->previous, 1));
        void *graph = graph_end(job->stream);
        for (int round = 0; round < 3; round++) {
            job_fill(job, plain, SMALL, job->rank + round, 2);
            graph_launch(graph, job->stream);
            CHECK_RAMP(job, to.memory, SMALL, job->previous + round, 2);
            release_slot(job);
        }
        graph_destroy(graph);
    }
    job_check_sum(job, job->comm);
    close_target(job->comm, from);
    close_target(job->comm, to);
}

static void join_on_two_hosts(struct job *job)
{
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_HOSTID", job->rank ? "b" : "a", 1);
    job->comm = job_comm(job, NULL);
}

static void one_sided_calls_pass_data_around_a_ring_of_hosts(struct job *job)
{
    join_on_two_hosts(job);
    pass_around(job);
}

static void one_sided_calls_of_one_thread_share_a_group(struct job *job)
{
    ncclComm_t comms[2];
    struct target targets[2];
    CHECK_OK(ncclCommInitAll(comms, 2, (const int[]){job->device, job->device}));
    CHECK_OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
        CHECK_OK(ncclMemAlloc((void **)&targets[rank].memory, SMALL * sizeof(float)));
        CHECK_OK(
            ncclCommWindowRegister(comms[rank], targets[rank].memory, SMALL * sizeof(float), &targets[rank].window, 0));
    }
    CHECK_OK(ncclGroupEnd());
    const float *data[] = {job_ramp(job, SMALL, 0), job_ramp(job, SMALL, 1)};
    CHECK_OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
        job->comm = comms[rank];
        CHECK_OK(await(job, 1 - rank, 1));
        CHECK_OK(put(job, data[rank], SMALL, 1 - rank, targets[rank], 0));
    }
    CHECK_OK(ncclGroupEnd());
    for (int rank = 0; rank < 2; rank++) {
        CHECK_RAMP(job, targets[rank].memory, SMALL, 1 - rank, 1);
        close_target(comms[rank], targets[rank]);
    }
    CHECK_OK(ncclCommDestroy(comms[0]));
}

static void one_sided_calls_refuse_bad_arguments(struct job *job)
{
    float *data = job_ramp(job, SMALL, 0);
    CHECK_RESULT(ncclSignal(job->next, 0, 0, 0, job->comm, job->stream), ncclInvalidUsage);
    const struct target to = open_target(job->comm, job->rank ? SMALL : 2 * SMALL);
    CHECK_RESULT(put(job, data, SMALL, 1, to, 1), ncclInvalidArgument);
    CHECK_LAST_ERROR("past the 4084 of rank 1's window");
    CHECK_RESULT(put(job, data, 1, 2, to, 0), ncclInvalidArgument);
    CHECK_RESULT(put(job, NULL, 1, 0, to, 0), ncclInvalidArgument);
    CHECK_RESULT(put(job, data, SIZE_MAX / 2, 0, to, 0), ncclInvalidArgument);
    CHECK_RESULT(put(job, data, 1, 0, (struct target){0}, 0), ncclInvalidArgument);
    CHECK_RESULT(ncclSignal(0, 1, 0, 0, job->comm, job->stream), ncclInvalidArgument);
    ncclWaitSignalDesc_t signals[] = {{1, job->next, 0, 0}, {-1, job->next, 0, 0}};
    CHECK_RESULT(ncclWaitSignal(2, signals, job->comm, job->stream), ncclInvalidArgument);

    /* Rank 0's window is the larger, and takes its own put too. */
    CHECK_OK(put(job, data, SMALL, 0, to, (size_t)job->rank * SMALL));
    if (job->rank == 0) {
        CHECK_OK(ncclWaitSignal(2, (ncclWaitSignalDesc_t[]){{1, 0, 0, 0}, {1, 1, 0, 0}}, job->comm, job->stream));
        CHECK_RAMP(job, to.memory, SMALL, 0, 1);
        CHECK_RAMP(job, to.memory + SMALL, SMALL, 0, 1);
    }
    job_check_sum(job, job->comm);
    close_target(job->comm, to);
}

/* On the CPU the call gives the failure, and on a GPU the stream goes on. */
static void check_wait_fails(struct job *job, int peer, tutti_status expected, const char *cause)
{
    (void)await(job, peer, 1);
    stream_wait(job->stream);
    CHECK_EQUAL(tutti_comm_status((tutti_comm *)job->comm), expected);
    CHECK_CONTAINS(tutti_last_error(), cause);
}

/* What a rank signalled before it died still counts. Rank 1 is on the other host. */
static void one_sided_waits_end_when_the_peer_dies(struct job *job)
{
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_HOSTID", job->rank == 1 ? "b" : "a", 1);
    job->comm = job_comm(job, NULL);
    const struct target to = open_target(job->comm, SMALL);
    if (job->rank == 0) {
        for (int peer = 1; peer < job->size; peer++)
            CHECK_OK(put(job, job_ramp(job, SMALL, 5), SMALL, peer, to, 0));
        stream_wait(job->stream);
        rank_die(SIGKILL);
    }
    CHECK_OK(await(job, 0, 1));
    CHECK_RAMP(job, to.memory, SMALL, 5, 1);
    check_wait_fails(job, 0, TUTTI_ERROR_PEER, "waited for its signal");
    close_target(job->comm, to);
}

static void revoke_soon(struct job *job, void *unused)
{
    (void)unused;
    rank_sleep(0.05);
    CHECK_OK(ncclCommRevoke(job->comm, NCCL_REVOKE_DEFAULT));
}

/* One rank waits for itself, so its short timeout can pass in nothing else. */
static void one_sided_waits_end_on_a_revoke_and_at_the_timeout(struct job *job)
{
    struct helper helper;
    struct target to = open_target(job->comm, SMALL);
    helper_start(&helper, job, revoke_soon, NULL);
    check_wait_fails(job, 0, TUTTI_ERROR_ABORTED, "revoked");
    helper_join(&helper);
    close_target(job->comm, to);
    CHECK_OK(ncclCommDestroy(job->comm));

    setenv("TUTTI_TIMEOUT", "0.3", 1);
    job->comm = job_comm(job, NULL);
    to = open_target(job->comm, SMALL);
    check_wait_fails(job, 0, TUTTI_ERROR_TIMEOUT, "for rank 0 to signal");
    close_target(job->comm, to);
}

const struct test one_sided_tests[] = {
    TEST(one_sided_calls_pass_data_around_a_ring_of_hosts, 3, FRESH, .no_comm = true, .not_on_hip = true),
    TEST(one_sided_calls_of_one_thread_share_a_group, 1, .no_comm = true, .not_on_hip = true),
    TEST(one_sided_calls_refuse_bad_arguments, 2, FRESH, .not_on_hip = true),
    TEST(one_sided_waits_end_when_the_peer_dies, 3, FRESH, .no_comm = true, .not_on_hip = true),
    TEST(one_sided_waits_end_on_a_revoke_and_at_the_timeout, 1, FRESH, .not_on_hip = true),
    {0},
};
