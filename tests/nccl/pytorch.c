/* The calls of PyTorch's nccl2 back end, in their order. A process group has a watchdog thread, which polls the
 * communicator and ends it after a fault; and an allocator's hook, which registers each segment of a pool. */
#include <signal.h>
#include <stdatomic.h>

#include "job.h"
#include "nccl_newer.h"

enum { SEGMENT_BYTES = 2 << 20 };

struct process_group {
    struct helper watchdog;
    atomic_bool shuts_down, times_out;
    bool has_revoked;
    float *segment;
    void *handle;
    ncclWindow_t window;
};

/* It is built with the headers of 2.32, whose config is longer than ours. */
struct newer_config {
    ncclConfig_t config;
    int added[10];
};

static struct newer_config newer_config(void)
{
    struct newer_config newer = {NCCL_CONFIG_INITIALIZER, {0}};
    newer.config.size = sizeof newer;
    newer.config.version = NCCL_VERSION(2, 32, 3);
    newer.config.commName = "default_pg";
    for (int i = 0; i < 10; i++)
        newer.added[i] = NCCL_CONFIG_UNDEF_INT;
    return newer;
}

static void detach_hook(const struct job *job, struct process_group *group)
{
    CHECK_OK(ncclCommWindowDeregister(job->comm, group->window));
    CHECK_OK(ncclCommDeregister(job->comm, group->handle));
    group->window = NULL;
    group->handle = NULL;
}

/* The memory goes before the revoke, while the work is still stuck. */
static void watch(struct job *job, void *argument)
{
    struct process_group *group = argument;
    for (ncclResult_t state; !group->shuts_down; rank_sleep(0.005)) {
        CHECK_OK(ncclCommGetAsyncError(job->comm, &state));
        if (state == ncclSuccess && !group->times_out)
            continue;
        detach_hook(job, group);
        CHECK_OK(ncclCommRevoke(job->comm, NCCL_REVOKE_DEFAULT));
        group->has_revoked = true;
        return;
    }
}

static void adopt(struct job *job, struct process_group *group, ncclComm_t comm)
{
    job->comm = comm;
    group->shuts_down = group->times_out = group->has_revoked = false;
    CHECK_OK(ncclCommUserRank(comm, &job->rank));
    CHECK_OK(ncclCommCount(comm, &job->size));
    job->next = (job->rank + 1) % job->size;
    job->previous = (job->rank + job->size - 1) % job->size;
    if (!group->segment)
        CHECK_OK(ncclMemAlloc((void **)&group->segment, SEGMENT_BYTES));
    CHECK_OK(ncclCommRegister(comm, group->segment, SEGMENT_BYTES, &group->handle));
    CHECK_OK(ncclCommWindowRegister(comm, group->segment, SEGMENT_BYTES, &group->window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK(group->window);
    helper_start(&group->watchdog, job, watch, group);
}

static void stop_watchdog(struct process_group *group)
{
    group->shuts_down = true;
    helper_join(&group->watchdog);
}

static void finalize(struct job *job, struct process_group *group)
{
    stop_watchdog(group);
    stream_wait(job->stream);
    detach_hook(job, group);
    CHECK_OK(ncclCommDestroy(job->comm));
    CHECK_OK(ncclMemFree(group->segment));
    job->comm = NULL;
}

static void put_to_next(const struct job *job, const struct process_group *group)
{
    CHECK_OK(ncclPutSignal(group->segment, SMALL, ncclFloat, job->next, group->window, SMALL * sizeof(float), 0, 0, 0,
                           job->comm, job->stream));
}

static ncclResult_t await_previous(const struct job *job)
{
    return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, job->previous, 0, 0}, job->comm, job->stream);
}

/* Every step puts the same values, so a put that comes early does no harm. */
static void enqueue_step(const struct job *job, const struct process_group *group)
{
    put_to_next(job, group);
    CHECK_OK(await_previous(job));
    CHECK_OK(ncclAllReduce(group->segment + SMALL, group->segment, SMALL, ncclFloat, ncclSum, job->comm, job->stream));
}

static void check_step(struct job *job, const struct process_group *group, void *graph)
{
    job_fill(job, group->segment, SMALL, job->rank, 1);
    if (graph)
        graph_launch(graph, job->stream);
    else
        enqueue_step(job, group);
    CHECK_RAMP(job, group->segment, SMALL, sum_of_ranks(job->size), job->size);
}

static void pytorch_trains_sleeps_and_exits(struct job *job)
{
    struct process_group group = {0};
    struct newer_config config = newer_config();
    void *graph = NULL;
    adopt(job, &group, job_comm(job, &config.config));
    check_step(job, &group, NULL);
    if (backend_is_gpu()) {
        graph_begin(job->stream);
        enqueue_step(job, &group);
        graph = graph_end(job->stream);
    }
    check_step(job, &group, graph);
    uint64_t suspended;
    CHECK_OK(ncclCommSuspend(job->comm, NCCL_SUSPEND_MEM));
    CHECK_OK(ncclCommMemStats(job->comm, ncclStatGpuMemSuspended, &suspended));
    CHECK_EQUAL(suspended, 1);
    CHECK_OK(ncclCommResume(job->comm));
    check_step(job, &group, graph);
    if (graph)
        graph_destroy(graph);
    finalize(job, &group);
    CHECK(!group.has_revoked);
}

/* Rank 1 waits for a signal that never comes, until its watchdog's time is up. Then both start afresh. */
static void pytorch_reconfigures_after_a_timeout(struct job *job)
{
    struct process_group group = {0};
    struct newer_config config = newer_config();
    adopt(job, &group, job_comm(job, &config.config));
    check_step(job, &group, NULL);
    rank_barrier(); /* this put has other values, and rank 0 may still be reading where it lands */
    if (job->rank == 1) {
        put_to_next(job, &group);
        if (backend_is_gpu()) /* on the CPU it would not return */
            CHECK_OK(await_previous(job));
        group.times_out = true;
        helper_join(&group.watchdog);
        stream_wait(job->stream);
        CHECK(group.has_revoked);
    } else {
        stop_watchdog(&group);
        detach_hook(job, &group);
    }
    rank_barrier();
    CHECK_OK(ncclCommAbort(job->comm));
    adopt(job, &group, job_comm(job, &config.config));
    check_step(job, &group, NULL);
    finalize(job, &group);
}

/* Rank 0 dies, and the last rank, which has stood by, takes the place after the survivors. */
static void pytorch_shrinks_and_grows_after_a_death(struct job *job)
{
    struct process_group group = {0};
    struct newer_config config = newer_config();
    const int members = job->size - 1;
    ncclUniqueId id = job_id(), *grow_id = rank_shared();
    atomic_bool *is_posted = (atomic_bool *)(grow_id + 1);
    ncclComm_t comm, shrunk = NULL;
    if (rank_self() < members) {
        CHECK_OK(ncclCommInitRankConfig(&comm, members, id, job->rank, &config.config));
        adopt(job, &group, comm);
        job_check_sum(job, comm);
    }
    rank_barrier();
    if (rank_self() == 0)
        rank_die(SIGKILL);
    if (rank_self() < members) {
        (void)ncclAllReduce(group.segment, group.segment, 1, ncclFloat, ncclSum, comm, job->stream);
        helper_join(&group.watchdog);
        CHECK_OK(ncclCommShrink(comm, (int[]){0}, 1, &shrunk, &config.config, NCCL_SHRINK_ABORT));
        CHECK_OK(job_settle(comm));
        CHECK_OK(ncclCommAbort(comm));
    }
    if (rank_self() == 1) {
        CHECK_OK(ncclCommGetUniqueId(shrunk, grow_id));
        *is_posted = true;
    }
    while (!shrunk && !*is_posted)
        rank_sleep(0.005);
    CHECK_OK(ncclCommGrow(shrunk, members, shrunk ? NULL : grow_id, shrunk ? -1 : members - 1, &comm, &config.config));
    CHECK_OK(ncclCommAbort(shrunk));
    adopt(job, &group, comm);
    CHECK_EQUAL(job->rank, rank_self() - 1);
    check_step(job, &group, NULL);
    finalize(job, &group);
}

const struct test pytorch_tests[] = {
    TEST(pytorch_trains_sleeps_and_exits, 2, .no_comm = true, .not_on_hip = true),
    TEST(pytorch_reconfigures_after_a_timeout, 2, .no_comm = true, .not_on_hip = true),
    TEST(pytorch_shrinks_and_grows_after_a_death, 4, FRESH, .no_comm = true, .not_on_hip = true),
    {0},
};
