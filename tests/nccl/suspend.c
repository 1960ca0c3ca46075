/* Suspending and resuming. What is freed is measured outside the library: by the driver, or by the pages in use. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "job.h"
#include "nccl_newer.h"

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which)
{
    uint64_t value = 0;
    CHECK_OK(ncclCommMemStats(comm, which, &value));
    return value;
}

/* Of the shared memory that this process has made. */
static int64_t bytes_in_files(void)
{
    int64_t bytes = 0;
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char target[64] = "";
        struct stat file;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0 && strstr(target, "memfd:tutti") &&
            fstatat(dirfd(folder), entry->d_name, &file, 0) == 0)
            bytes += file.st_blocks * 512;
    }
    closedir(folder);
    return bytes;
}

/* Only differences count. Ranks on one real GPU see each other's memory too. */
static int64_t bytes_in_use(void)
{
    rank_barrier();
    const int64_t bytes = backend_is_gpu() ? -(int64_t)backend_free_bytes() : bytes_in_files();
    rank_barrier();
    return bytes;
}

static void check_calls(struct job *job, float *data)
{
    ncclCollConfig_t ring = NCCL_COLLCONFIG_INITIALIZER;
    ring.algSelection = "ring";
    job_check_sum(job, job->comm);
    for (int planned = 0; planned < 2; planned++) {
        job_fill(job, data, LARGE / 8, job->rank, 1);
        CHECK_OK(ncclAllReduceConfig(data, data, LARGE / 8, ncclFloat, ncclSum, job->comm, job->stream,
                                     planned ? &ring : NULL));
        CHECK_RAMP(job, data, LARGE / 8, sum_of_ranks(job->size), job->size);
    }
    /* In place, so that it takes a bounce buffer. */
    job_fill(job, data, SMALL, job->rank, 1);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclSend(data, SMALL, ncclFloat, job->next, job->comm, job->stream));
    CHECK_OK(ncclRecv(data, SMALL, ncclFloat, job->previous, job->comm, job->stream));
    CHECK_OK(ncclGroupEnd());
    CHECK_RAMP(job, data, SMALL, job->previous, 1);
}

static void suspending_frees_what_the_statistics_say(struct job *job)
{
    float *data = job_take(job, LARGE * sizeof *data);
    for (int round = 0; round < 2; round++) {
        check_calls(job, data);
        const uint64_t total = statistic(job->comm, ncclStatGpuMemTotal);
        const uint64_t suspendable = statistic(job->comm, ncclStatGpuMemSuspend);
        CHECK_EQUAL(statistic(job->comm, ncclStatGpuMemPersist), total - suspendable);
        CHECK_EQUAL(statistic(job->comm, ncclStatGpuMemSuspended), 0);
        const int64_t before = bytes_in_use();
        CHECK_OK(ncclCommSuspend(job->comm, NCCL_SUSPEND_MEM));
        const int64_t after = bytes_in_use();
        CHECK_EQUAL(statistic(job->comm, ncclStatGpuMemSuspended), 1);
        CHECK_EQUAL(statistic(job->comm, ncclStatGpuMemTotal), total);
        if (backend_is_hip()) {
            CHECK_EQUAL(suspendable, 0);
        } else {
            CHECK(suspendable >= total / 10 * 9);
            /* A CPU's pages come into use only as they are touched. */
            CHECK(backend_is_gpu() ? before - after >= (int64_t)suspendable
                                   : before > after && after <= (int64_t)(total - suspendable));
        }
        CHECK_OK(ncclCommResume(job->comm));
    }
    check_calls(job, data);
}

/* Small sends end before their receives begin. */
static void messages_wait_through_a_suspension(struct job *job)
{
    const size_t counts[] = {3, 20 * SMALL};
    float *recv = job_take(job, LARGE * sizeof *recv);
    for (int i = 0; i < 2; i++) {
        CHECK_OK(
            ncclSend(job_ramp(job, counts[i], 7 + job->rank), counts[i], ncclFloat, job->next, job->comm, job->stream));
        CHECK_OK(ncclCommSuspend(job->comm, NCCL_SUSPEND_MEM));
        CHECK_OK(ncclCommResume(job->comm));
        CHECK_OK(ncclRecv(recv, counts[i], ncclFloat, job->previous, job->comm, job->stream));
        CHECK_RAMP(job, recv, counts[i], 7 + job->previous, 1);
    }
}

static void suspending_works_across_hosts(struct job *job)
{
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_HOSTID", job->rank ? "b" : "a", 1);
    job->comm = job_comm(job, NULL);
    suspending_frees_what_the_statistics_say(job);
    messages_wait_through_a_suspension(job);
}

static void graphs_replay_after_a_suspension(struct job *job)
{
    float *send = job_take(job, LARGE * sizeof *send), *recv = job_take(job, LARGE * sizeof *recv);
    ncclCollConfig_t ring = NCCL_COLLCONFIG_INITIALIZER;
    ring.algSelection = "ring";
    graph_begin(job->stream);
    CHECK_OK(ncclAllReduce(send, recv, LARGE / 8, ncclFloat, ncclSum, job->comm, job->stream));
    CHECK_OK(ncclAllReduceConfig(recv, recv, SMALL, ncclFloat, ncclMax, job->comm, job->stream, &ring));
    void *graph = graph_end(job->stream);
    for (int round = 0; round < 2; round++) {
        job_fill(job, send, LARGE / 8, job->rank + round, 1);
        CHECK_OK(ncclCommSuspend(job->comm, NCCL_SUSPEND_MEM));
        graph_launch(graph, job->stream);
        CHECK_EQUAL(*(const int32_t *)job_get(job, recv, sizeof(int32_t)), -1);
        CHECK_OK(ncclCommResume(job->comm));
        graph_launch(graph, job->stream);
        CHECK_RAMP(job, recv, LARGE / 8, sum_of_ranks(job->size) + round * job->size, job->size);
    }
    graph_destroy(graph);
}

static void a_suspended_communicator_refuses_calls(struct job *job)
{
    float *data = job_ramp(job, SMALL, 1);
    uint64_t value;
    ncclComm_t child;
    CHECK_RESULT(ncclCommResume(job->comm), ncclInvalidUsage);
    CHECK_RESULT(ncclCommSuspend(job->comm, 2), ncclInvalidArgument);
    CHECK_RESULT(ncclCommMemStats(job->comm, (ncclCommMemStat_t)4, &value), ncclInvalidArgument);
    CHECK_OK(ncclCommSuspend(job->comm, NCCL_SUSPEND_MEM));
    CHECK_RESULT(ncclCommSuspend(job->comm, NCCL_SUSPEND_MEM), ncclInvalidUsage);
    CHECK_RESULT(ncclAllReduce(data, data, SMALL, ncclFloat, ncclSum, job->comm, job->stream), ncclInvalidUsage);
    CHECK_LAST_ERROR("suspended");
    CHECK_RAMP(job, data, SMALL, 1, 1);
    CHECK_OK(ncclCommSplit(job->comm, 0, 0, &child, NULL));
    job_check_sum(job, child);
    CHECK_OK(ncclCommDestroy(child));
    if (job->rank == 0) {
        CHECK_RESULT(ncclCommResume(job->comm), ncclRemoteError);
        CHECK_LAST_ERROR("rank 1");
    }
}

static void one_thread_suspends_all_ranks_in_a_group(struct job *job)
{
    ncclComm_t comms[2];
    CHECK_OK(ncclCommInitAll(comms, 2, (const int[]){job->device, job->device}));
    for (int resumes = 0; resumes < 2; resumes++) {
        CHECK_OK(ncclGroupStart());
        for (int rank = 0; rank < 2; rank++)
            CHECK_OK(resumes ? ncclCommResume(comms[rank]) : ncclCommSuspend(comms[rank], NCCL_SUSPEND_MEM));
        CHECK_OK(ncclGroupEnd());
        CHECK_EQUAL(statistic(comms[1], ncclStatGpuMemSuspended), !resumes);
    }
    float *data[] = {job_ramp(job, SMALL, 0), job_ramp(job, SMALL, 1)};
    CHECK_OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++)
        CHECK_OK(ncclAllReduce(data[rank], data[rank], SMALL, ncclFloat, ncclSum, comms[rank], job->stream));
    CHECK_OK(ncclGroupEnd());
    CHECK_RAMP(job, data[1], SMALL, 1, 2);
    for (int rank = 0; rank < 2; rank++)
        CHECK_OK(ncclCommDestroy(comms[rank]));
}

const struct test suspend_tests[] = {
    TEST(suspending_frees_what_the_statistics_say, 3),
    TEST(messages_wait_through_a_suspension, 2),
    TEST(graphs_replay_after_a_suspension, 2, .gpu_only = true),
    TEST(a_suspended_communicator_refuses_calls, 2),
    TEST(one_thread_suspends_all_ranks_in_a_group, 1, .no_comm = true),
    TEST(suspending_works_across_hosts, 3, FRESH, .no_comm = true),
    {0},
};
