/* Growing. The first two ranks are the members. */
#include <stdlib.h>

#include "job.h"
#include "nccl_newer.h"

enum { MEMBERS = 2 };

static ncclComm_t join_members(const struct job *job, ncclConfig_t *config)
{
    const ncclUniqueId id = job_id();
    ncclComm_t comm = NULL;
    if (job->rank < MEMBERS)
        CHECK_RESULT(ncclCommInitRankConfig(&comm, MEMBERS, id, job->rank, config),
                     config ? ncclInProgress : ncclSuccess);
    CHECK(!comm || job_settle(comm) == ncclSuccess);
    return comm;
}

static ncclUniqueId grow_id(ncclComm_t comm, int maker)
{
    ncclUniqueId id = {{0}};
    if (rank_self() == maker)
        CHECK_OK(ncclCommGetUniqueId(comm, &id));
    rank_broadcast(&id, sizeof id, maker);
    return id;
}

/* NCCL's members need not pass the id, not even the one that made it. */
static void newcomers_join_whoever_passes_the_id(struct job *job)
{
    job->comm = join_members(job, NULL);
    for (int passers = 0; passers <= MEMBERS; passers++) {
        rank_case("%d members pass it", passers);
        /* It is where rank 0 of the first init listened, which says nothing of this one. */
        setenv("NCCL_COMM_ID", "no address", 1);
        const ncclUniqueId id = grow_id(job->comm, 1);
        unsetenv("NCCL_COMM_ID");
        ncclComm_t grown;
        int rank;
        CHECK_OK(ncclCommGrow(job->comm, job->size, job->comm && job->rank >= passers ? NULL : &id,
                              job->comm ? -1 : job->rank, &grown, NULL));
        CHECK_OK(ncclCommUserRank(grown, &rank));
        CHECK_EQUAL(rank, job->rank);
        job_check_sum(job, grown);
        CHECK_OK(ncclCommDestroy(grown));
    }
    if (job->comm)
        job_check_sum(job, job->comm);
}

static void a_rank_is_replaced_without_blocking(struct job *job)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t first = join_members(job, &config), shrunk = NULL;
    if (job->rank == 1) {
        CHECK_OK(ncclCommRevoke(first, NCCL_REVOKE_DEFAULT));
        CHECK_RESULT(ncclCommShrink(first, (int[]){0}, 1, &shrunk, NULL, NCCL_SHRINK_ABORT), ncclInProgress);
        CHECK_OK(job_settle(shrunk));
    }
    CHECK_OK(ncclCommAbort(first));
    const ncclUniqueId id = grow_id(shrunk, 1);
    CHECK_RESULT(ncclCommGrow(shrunk, job->size, shrunk ? NULL : &id,
                              shrunk      ? -1
                              : job->rank ? job->rank
                                          : 1,
                              &job->comm, shrunk ? NULL : &config),
                 ncclInProgress);
    CHECK_OK(job_settle(job->comm));
    CHECK_OK(ncclCommAbort(shrunk));
    job_check_sum(job, job->comm);
}

static void a_bad_grow_is_refused_and_harms_nothing(struct job *job)
{
    ncclComm_t grown;
    job->comm = join_members(job, NULL);
    if (job->comm) {
        CHECK_RESULT(ncclCommGrow(job->comm, MEMBERS, NULL, -1, &grown, NULL), ncclInvalidArgument);
        CHECK_LAST_ERROR("size is 2");
        CHECK_RESULT(ncclCommGrow(job->comm, 3, NULL, 0, &grown, NULL), ncclInvalidArgument);
        CHECK_RESULT(ncclCommGrow(job->comm, 3, NULL, -1, &grown, NULL), ncclInvalidUsage);
        CHECK_LAST_ERROR("no member has an id");
    } else {
        CHECK_RESULT(ncclCommGrow(NULL, 3, NULL, 2, &grown, NULL), ncclInvalidArgument);
    }

    /* The newcomer hears of it too. */
    const ncclUniqueId id = grow_id(job->comm, 0);
    CHECK(ncclCommGrow(job->comm, job->rank == 1 ? 4 : 3, &id, job->comm ? -1 : 2, &grown, NULL) != ncclSuccess);
    CHECK_LAST_ERROR("rank 0 grows to 3 ranks, but rank 1 to 4");
    CHECK(!grown);
    rank_barrier();
    if (job->comm)
        job_check_sum(job, job->comm);
}

const struct test grow_tests[] = {
    TEST(newcomers_join_whoever_passes_the_id, 4, .no_comm = true),
    TEST(a_rank_is_replaced_without_blocking, 3, .no_comm = true),
    TEST(a_bad_grow_is_refused_and_harms_nothing, 3, .no_comm = true),
    {0},
};
