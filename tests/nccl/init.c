/* Every way to make a communicator. */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "job.h"
#include "tutti.h"

static tutti_comm_info query(ncclComm_t comm)
{
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    CHECK_EQUAL(tutti_comm_query((tutti_comm *)comm, &info), TUTTI_OK);
    return info;
}

static void check_place(const struct job *job, ncclComm_t comm, int rank, int size)
{
    int got;
    CHECK_OK(ncclCommUserRank(comm, &got));
    CHECK_EQUAL(got, rank);
    CHECK_OK(ncclCommCount(comm, &got));
    CHECK_EQUAL(got, size);
    CHECK_OK(ncclCommCuDevice(comm, &got));
    CHECK_EQUAL(got, job->device);
}

static void check_started(ncclResult_t result)
{
    if (result != ncclInProgress)
        CHECK_OK(result);
}

static void init_rank_and_queries(struct job *job)
{
    CHECK_OK(ncclCommInitRank(&job->comm, job->size, job_id(), job->rank));
    check_place(job, job->comm, job->rank, job->size);
    ncclResult_t state;
    CHECK_OK(ncclCommGetAsyncError(job->comm, &state));
    CHECK_RESULT(state, ncclSuccess);
    job_check_sum(job, job->comm);
}

static void init_scalable_takes_several_ids(struct job *job)
{
    ncclUniqueId ids[2] = {job_id(), {{0}}};
    if (job->rank == 2)
        CHECK_OK(ncclGetUniqueId(&ids[1]));
    rank_broadcast(&ids[1], sizeof ids[1], 2);
    CHECK_RESULT(ncclCommInitRankScalable(&job->comm, job->size, job->rank, 0, ids, NULL), ncclInvalidArgument);
    CHECK_OK(ncclCommInitRankScalable(&job->comm, job->size, job->rank, 2, ids, NULL));
    check_place(job, job->comm, job->rank, job->size);
    job_check_sum(job, job->comm);
}

static void unique_ids_differ_and_one_rank_needs_none(struct job *job)
{
    ncclUniqueId first, second, none = {{0}};
    CHECK_OK(ncclGetUniqueId(&first));
    CHECK_OK(ncclGetUniqueId(&second));
    CHECK(memcmp(&first, &second, sizeof first) != 0);
    CHECK_OK(ncclCommInitRank(&job->comm, 1, none, 0));
    job_check_sum(job, job->comm);
}

/* The rank that neither claimant is would wait for ever, were it not told. */
static void unique_id_refuses_a_rank_twice(struct job *job)
{
    ncclComm_t comm;
    ncclResult_t result = ncclCommInitRank(&comm, 3, job_id(), 1);
    CHECK(result != ncclSuccess && result < ncclInProgress);
    CHECK_LAST_ERROR("rank 1");
    CHECK_OK(ncclCommAbort(comm));
    (void)job;
}

static void init_refuses_bad_arguments(struct job *job)
{
    ncclUniqueId id = job_id();
    CHECK_RESULT(ncclCommInitRank(NULL, 1, id, 0), ncclInvalidArgument);
    CHECK_RESULT(ncclCommInitRank(&job->comm, 2, id, 2), ncclInvalidArgument);
    CHECK_RESULT(ncclCommInitRank(&job->comm, 0, id, 0), ncclInvalidArgument);
    CHECK_RESULT(ncclCommInitAll(&job->comm, 1, (int[]){-1}), ncclInvalidArgument);

    const ncclConfig_t good = NCCL_CONFIG_INITIALIZER;
    ncclConfig_t bad[] = {good, good, good, good, good, good};
    const char *const words[] = {"NCCL_CONFIG_INITIALIZER", "NCCL_CONFIG_INITIALIZER",
                                 "blocking is 2",           "minCTAs is 0",
                                 "maxCTAs is -1",           "above maxCTAs"};
    bad[0].magic = 0;
    bad[1].size = 0;
    bad[2].blocking = 2;
    bad[3].minCTAs = 0;
    bad[4].maxCTAs = -1;
    bad[5].minCTAs = 4;
    bad[5].maxCTAs = 2;
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        CHECK_RESULT(ncclCommInitRankConfig(&job->comm, 1, id, 0, &bad[i]), ncclInvalidArgument);
        CHECK_LAST_ERROR(words[i]);
        CHECK(job->comm == NULL);
    }
    CHECK_OK(ncclCommInitRank(&job->comm, 1, id, 0));
}

/* Each config is on the heap at its exact size, where AddressSanitizer sees a read past its end. */
static void config_of_any_release_is_read(struct job *job)
{
    static const struct {
        size_t size;
        unsigned version;
    } releases[] = {{24, 21403}, {48, 22105}, {72, 22707}, {120, 23203}};
    for (size_t i = 0; i < sizeof releases / sizeof *releases; i++) {
        rank_case("version %u", releases[i].version);
        ncclConfig_t fields = NCCL_CONFIG_INITIALIZER;
        fields.size = releases[i].size;
        fields.version = releases[i].version;
        fields.maxCTAs = 1;
        void *config = malloc(fields.size);
        CHECK(config);
        memset(config, 0x55, fields.size);
        memcpy(config, &fields, fields.size < sizeof fields ? fields.size : sizeof fields);
        ncclComm_t comm = job_comm(job, config);
        free(config);
        if (fields.size > offsetof(ncclConfig_t, maxCTAs))
            CHECK_EQUAL(query(comm).max_blocks, 1);
        job_check_sum(job, comm);
        CHECK_OK(ncclCommDestroy(comm));
    }
}

static ncclComm_t start_nonblocking(const struct job *job, ncclUniqueId id)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm;
    check_started(ncclCommInitRankConfig(&comm, job->size, id, job->rank, &config));
    return comm;
}

static void nonblocking_init_is_polled(struct job *job)
{
    ncclUniqueId id = job_id();
    float *data = job_ramp(job, SMALL, job->rank);
    if (job->rank == 0) {
        job->comm = start_nonblocking(job, id);
        ncclResult_t state;
        CHECK_OK(ncclCommGetAsyncError(job->comm, &state));
        CHECK_RESULT(state, ncclInProgress);
        int count;
        CHECK_RESULT(ncclCommCount(job->comm, &count), ncclInvalidArgument);
        CHECK_RESULT(ncclAllReduce(data, data, SMALL, ncclFloat, ncclSum, job->comm, job->stream), ncclInvalidArgument);
    }
    rank_barrier();
    if (job->rank != 0)
        job->comm = start_nonblocking(job, id);
    CHECK_OK(job_settle(job->comm));

    check_started(ncclAllReduce(data, data, SMALL, ncclFloat, ncclSum, job->comm, job->stream));
    CHECK_OK(job_settle(job->comm));
    CHECK_RAMP(job, data, SMALL, sum_of_ranks(job->size), job->size);
    check_started(ncclCommFinalize(job->comm));
    CHECK_OK(job_settle(job->comm));
}

static void nonblocking_init_can_be_aborted(struct job *job)
{
    job->size = 2;
    CHECK_OK(ncclCommAbort(start_nonblocking(job, job_id())));
}

static void nonblocking_and_blocking_do_not_share_a_group(struct job *job)
{
    ncclComm_t other = start_nonblocking(job, job_id());
    CHECK_OK(job_settle(other));
    float *first = job_ramp(job, SMALL, 0), *second = job_ramp(job, SMALL, 0);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclAllReduce(first, first, SMALL, ncclFloat, ncclSum, job->comm, job->stream));
    ncclAllReduce(second, second, SMALL, ncclFloat, ncclSum, other, job->stream);
    CHECK_RESULT(ncclGroupEnd(), ncclInvalidArgument);
    CHECK_RAMP(job, first, SMALL, 0, 1);
    rank_barrier();
    CHECK_OK(ncclCommDestroy(other));
}

/* Clients poll the parent, and then take the child to be ready. */
static void nonblocking_split_is_polled_on_the_parent(struct job *job)
{
    job->comm = start_nonblocking(job, job_id());
    CHECK_OK(job_settle(job->comm));
    ncclComm_t child;
    if (job->rank == 0) {
        CHECK_RESULT(ncclCommSplit(job->comm, 0, 0, &child, NULL), ncclInProgress);
        ncclResult_t state;
        CHECK_OK(ncclCommGetAsyncError(job->comm, &state));
        CHECK_RESULT(state, ncclInProgress);
    }
    rank_barrier();
    if (job->rank != 0)
        check_started(ncclCommSplit(job->comm, job->rank == 2 ? NCCL_SPLIT_NOCOLOR : 0, 0, &child, NULL));
    CHECK_OK(job_settle(job->comm));
    CHECK((child == NULL) == (job->rank == 2));
    if (child) {
        check_place(job, child, job->rank, 2);
        job_check_sum(job, child);
    }
    CHECK_OK(ncclCommDestroy(child));
}

static ncclResult_t make_child(const struct job *job, ncclComm_t parent, bool shrinks, int blocking, ncclComm_t *child)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    return shrinks ? ncclCommShrink(parent, (int[]){job->size - 1}, 1, child, &config, NCCL_SHRINK_DEFAULT)
                   : ncclCommSplit(parent, 0, 0, child, &config);
}

/* The child's own config holds from its first call on. */
static void split_and_shrink_block_by_the_parents_config(struct job *job)
{
    for (int shrinks = 0; shrinks < 2 && !(shrinks && job->rank == job->size - 1); shrinks++) {
        ncclComm_t child, grandchild, last;
        CHECK_OK(make_child(job, job->comm, shrinks, 0, &child));
        job_check_sum(job, child);
        CHECK_RESULT(make_child(job, child, false, 1, &grandchild), ncclInProgress);
        CHECK_OK(job_settle(child));
        CHECK_OK(ncclCommSplit(grandchild, 0, 0, &last, NULL));
        job_check_sum(job, last);
        CHECK_OK(ncclCommDestroy(last));
        CHECK_OK(ncclCommDestroy(grandchild));
        CHECK_OK(ncclCommDestroy(child));
    }
}

static void split_orders_by_key(struct job *job)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = 1;
    config.splitShare = 1;
    ncclComm_t pair, inheritor;
    CHECK_OK(ncclCommSplit(job->comm, job->rank % 2, -job->rank, &pair, &config));
    check_place(job, pair, 1 - job->rank / 2, 2);
    job_check_sum(job, pair);

    CHECK_OK(ncclCommSplit(pair, 7, 0, &inheritor, NULL));
    check_place(job, inheritor, 1 - job->rank / 2, 2);
    CHECK_EQUAL(query(inheritor).max_blocks, 1);
    CHECK_OK(ncclCommDestroy(pair));
    job_check_sum(job, inheritor);
    CHECK_OK(ncclCommDestroy(inheritor));
}

static void split_without_colour_gives_null(struct job *job)
{
    ncclComm_t child = job->comm;
    CHECK_OK(ncclCommSplit(job->comm, job->rank == 0 ? NCCL_SPLIT_NOCOLOR : 5, 0, &child, NULL));
    CHECK((child == NULL) == (job->rank == 0));
    if (child) {
        check_place(job, child, job->rank - 1, job->size - 1);
        job_check_sum(job, child);
    }
    CHECK_OK(ncclCommDestroy(child));
    job_check_sum(job, job->comm);
}

static void shrink_closes_up_the_ranks(struct job *job)
{
    ncclComm_t child;
    int excluded[] = {2, 0};
    CHECK_RESULT(ncclCommShrink(job->comm, excluded, 0, &child, NULL, NCCL_SHRINK_ABORT), ncclInvalidArgument);
    CHECK_RESULT(ncclCommShrink(job->comm, &job->rank, 1, &child, NULL, NCCL_SHRINK_ABORT), ncclInvalidArgument);
    if (job->rank % 2) {
        CHECK_OK(ncclCommShrink(job->comm, excluded, 2, &child, NULL, NCCL_SHRINK_DEFAULT));
        check_place(job, child, job->rank / 2, 2);
        job_check_sum(job, child);
        CHECK_OK(ncclCommDestroy(child));
    }
    job_check_sum(job, job->comm);
}

/* ---- One thread, several ranks ---- */

enum { SIBLINGS = 3 };

static void sum_and_close(struct job *siblings)
{
    float *data[SIBLINGS];
    for (int i = 0; i < SIBLINGS; i++) {
        check_place(&siblings[i], siblings[i].comm, i, SIBLINGS);
        data[i] = job_ramp(&siblings[i], SMALL, i);
    }
    CHECK_OK(ncclGroupStart());
    for (int i = 0; i < SIBLINGS; i++)
        CHECK_OK(ncclAllReduce(data[i], data[i], SMALL, ncclFloat, ncclSum, siblings[i].comm, siblings[i].stream));
    CHECK_OK(ncclGroupEnd());
    for (int i = 0; i < SIBLINGS; i++)
        CHECK_RAMP(&siblings[i], data[i], SMALL, sum_of_ranks(SIBLINGS), SIBLINGS);
    /* One by one, so that no destroy may wait for a sibling. */
    for (int i = 0; i < SIBLINGS; i++)
        job_close(&siblings[i]);
}

static void init_in_a_group_and_teardown_of_siblings(struct job *job)
{
    (void)job;
    struct job siblings[SIBLINGS];
    ncclUniqueId id = job_id();
    CHECK_OK(ncclGroupStart());
    for (int i = 0; i < SIBLINGS; i++) {
        job_open(&siblings[i], i, SIBLINGS);
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.maxCTAs = 1;
        config.nvlinkCentricSched = 1;
        CHECK_OK(ncclCommInitRankConfig(&siblings[i].comm, SIBLINGS, id, i, &config));
        explicit_bzero(&config, sizeof config);
    }
    CHECK_OK(ncclGroupEnd());
    CHECK_EQUAL(query(siblings[0].comm).max_blocks, 1);
    sum_and_close(siblings);
}

/* NCCL refuses this unless a setting allows it. */
static void init_all_takes_the_same_gpu_twice(struct job *job)
{
    struct job siblings[SIBLINGS];
    ncclComm_t comms[SIBLINGS];
    CHECK_OK(ncclCommInitAll(comms, SIBLINGS, (int[SIBLINGS]){job->device, job->device, job->device}));
    CHECK_EQUAL(query(comms[0]).ranks_on_device, backend_is_gpu() ? SIBLINGS : 1);
    CHECK(query(comms[0]).flags & TUTTI_MATCH_BYTES);
    for (int i = 0; i < SIBLINGS; i++) {
        job_open(&siblings[i], job->rank, 1);
        siblings[i].comm = comms[i];
    }
    sum_and_close(siblings);

    if (backend_is_gpu()) {
        CHECK(ncclCommInitAll(comms, 2, (int[]){job->device, 1000}) != ncclSuccess);
        CHECK(comms[0] == NULL && comms[1] == NULL);
    } else {
        CHECK_OK(ncclCommInitAll(comms, 2, NULL));
        CHECK_OK(ncclCommDestroy(comms[0]));
        CHECK_OK(ncclCommDestroy(comms[1]));
    }
}

/* As XLA does. */
static void split_from_a_thread_for_each_rank(struct job *job)
{
    split_orders_by_key(job);
}

const struct test init_tests[] = {
    TEST(init_rank_and_queries, 4, .no_comm = true),
    TEST(init_scalable_takes_several_ids, 3, .no_comm = true),
    TEST(init_refuses_bad_arguments, 1, .no_comm = true),
    TEST(unique_ids_differ_and_one_rank_needs_none, 1, .no_comm = true),
    TEST(unique_id_refuses_a_rank_twice, 2, .no_comm = true),
    TEST(config_of_any_release_is_read, 2, .no_comm = true),
    TEST(nonblocking_init_is_polled, 3, .no_comm = true),
    TEST(nonblocking_init_can_be_aborted, 1, .no_comm = true),
    TEST(nonblocking_and_blocking_do_not_share_a_group, 2),
    TEST(nonblocking_split_is_polled_on_the_parent, 3, .no_comm = true),
    TEST(split_and_shrink_block_by_the_parents_config, 3),
    TEST(split_orders_by_key, 4),
    TEST(split_without_colour_gives_null, 3),
    TEST(shrink_closes_up_the_ranks, 4),
    TEST(init_in_a_group_and_teardown_of_siblings, 1, THREADS, .no_comm = true),
    TEST(init_all_takes_the_same_gpu_twice, 1, THREADS, .no_comm = true),
    TEST(split_from_a_thread_for_each_rank, 4, THREADS),
    {0},
};
