/* What the collectives compute, and on which buffers. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "job.h"
#include "tutti.h"

enum { ROOT = 1, SHARE = 5003 };

static float *share(float *all, int rank)
{
    return all + (size_t)rank * SHARE;
}

/* A share for each rank, aligned to an element and no more. Share p has the base 10 * rank + p. */
static float *shares(struct job *job)
{
    float *all = (float *)job_take(job, ((size_t)job->size * SHARE + 1) * sizeof *all) + 1;
    for (int p = 0; p < job->size; p++)
        job_fill(job, share(all, p), SHARE, 10 * job->rank + p, 1);
    return all;
}

/* The output of a call whose input is `place`. */
static float *output(struct job *job, bool in_place, float *place)
{
    return in_place ? place : (float *)job_take(job, ((size_t)job->size * SHARE + 3) * sizeof *place) + 3;
}

static void check_reductions(struct job *job, bool in_place)
{
    int total = 10 * sum_of_ranks(job->size);
    float *send = shares(job), *recv = output(job, in_place, send);
    CHECK_OK(ncclAllReduce(send, recv, SHARE, ncclFloat, ncclSum, job->comm, job->stream));
    CHECK_RAMP(job, recv, SHARE, total, job->size);

    send = shares(job);
    recv = output(job, in_place, share(send, job->rank));
    CHECK_OK(ncclReduceScatter(send, recv, SHARE, ncclFloat, ncclSum, job->comm, job->stream));
    CHECK_RAMP(job, recv, SHARE, total + job->size * job->rank, job->size);

    send = shares(job);
    recv = job->rank == ROOT ? output(job, in_place, send) : NULL;
    CHECK_OK(ncclReduce(send, recv, SHARE, ncclFloat, ncclSum, ROOT, job->comm, job->stream));
    if (recv)
        CHECK_RAMP(job, recv, SHARE, total, job->size);
}

static void check_rooted_copies(struct job *job, bool in_place)
{
    bool root = job->rank == ROOT;
    float *send = shares(job), *recv = output(job, in_place, send);
    CHECK_OK(ncclBroadcast(root ? send : NULL, recv, SHARE, ncclFloat, ROOT, job->comm, job->stream));
    CHECK_RAMP(job, recv, SHARE, 10 * ROOT, 1);

    send = shares(job);
    CHECK_OK(ncclBcast(send, SHARE, ncclFloat, ROOT, job->comm, job->stream));
    CHECK_RAMP(job, send, SHARE, 10 * ROOT, 1);

    send = shares(job);
    recv = root ? output(job, in_place, send) : NULL;
    CHECK_OK(ncclGather(share(send, job->rank), recv, SHARE, ncclFloat, ROOT, job->comm, job->stream));
    for (int p = 0; p < job->size && root; p++)
        CHECK_RAMP(job, share(recv, p), SHARE, 11 * p, 1);

    send = shares(job);
    recv = output(job, in_place, share(send, job->rank));
    CHECK_OK(ncclScatter(root ? send : NULL, recv, SHARE, ncclFloat, ROOT, job->comm, job->stream));
    CHECK_RAMP(job, recv, SHARE, 10 * ROOT + job->rank, 1);
}

static void check_exchanges(struct job *job, bool in_place)
{
    float *send = shares(job), *recv = output(job, in_place, send);
    CHECK_OK(ncclAllGather(share(send, job->rank), recv, SHARE, ncclFloat, job->comm, job->stream));
    for (int p = 0; p < job->size; p++)
        CHECK_RAMP(job, share(recv, p), SHARE, 11 * p, 1);

    send = shares(job);
    recv = output(job, in_place, send);
    CHECK_OK(ncclAlltoAll(send, recv, SHARE, ncclFloat, job->comm, job->stream));
    for (int p = 0; p < job->size; p++)
        CHECK_RAMP(job, share(recv, p), SHARE, 10 * p + job->rank, 1);
}

static void null_and_unaligned_buffers(struct job *job)
{
    check_reductions(job, false);
    check_rooted_copies(job, false);
    check_exchanges(job, false);
}

static void in_place_calls(struct job *job)
{
    check_reductions(job, true);
    check_rooted_copies(job, true);
    check_exchanges(job, true);
}

/* All-reduces this rank's row of `rows`, and compares the bits. */
#define CHECK_FOLD(job, type, op, rows, expected) \
    check_fold(__LINE__, job, type, op, (rows)[(job)->rank], expected, sizeof(expected), sizeof *(expected))

static void check_fold(int line, struct job *job, ncclDataType_t type, ncclRedOp_t op, const void *mine,
                       const void *expected, size_t bytes, size_t element)
{
    void *data = job_copy(job, mine, bytes);
    CHECK_OK(ncclAllReduce(data, data, bytes / element, type, op, job->comm, job->stream));
    if (memcmp(job_get(job, data, bytes), expected, bytes) != 0)
        rank_error("%s:%d: wrong result for type %d and operator %d", __FILE__, line, type, op);
}

static void avg_and_the_other_operators(struct job *job)
{
    const int32_t integers[3][3] = {{1, -1, INT32_MAX}, {2, -2, 1}, {5, -5, 2}};
    const int32_t integer_means[] = {2, -2, (INT32_MIN + 2) / 3};
    CHECK_FOLD(job, ncclInt32, ncclAvg, integers, integer_means);

    const float floats[3][2] = {{1, -0.5F}, {2, 8}, {4.5F, -3}};
    const float means[] = {2.5F, 1.5F}, products[] = {9, 12};
    CHECK_FOLD(job, ncclFloat, ncclAvg, floats, means);
    CHECK_FOLD(job, ncclFloat, ncclProd, floats, products);

    const float gaps[3][3] = {{NAN, 1, 7}, {2, NAN, 3}, {5, 4, NAN}};
    const float largest[] = {5, 4, 7}, smallest[] = {2, 1, 3};
    CHECK_FOLD(job, ncclFloat, ncclMax, gaps, largest);
    CHECK_FOLD(job, ncclFloat, ncclMin, gaps, smallest);
}

/* 1 + 1 + 1 tells the floats apart, and a max with the top bit set tells signed from unsigned. */
static void types_keep_their_numbers(struct job *job)
{
    static const struct {
        ncclDataType_t type;
        size_t bytes;
        uint64_t one, three;
        bool is_signed;
    } types[] = {
        {ncclInt8, 1, 1, 3, true},
        {ncclUint8, 1, 1, 3, false},
        {ncclInt32, 4, 1, 3, true},
        {ncclUint32, 4, 1, 3, false},
        {ncclInt64, 8, 1, 3, true},
        {ncclUint64, 8, 1, 3, false},
        {ncclFloat16, 2, 0x3c00, 0x4200, true},
        {ncclFloat32, 4, 0x3f800000, 0x40400000, true},
        {ncclFloat64, 8, 0x3ff0000000000000, 0x4008000000000000, true},
        {ncclBfloat16, 2, 0x3f80, 0x4040, true},
        {ncclFloat8e4m3, 1, 0x38, 0x44, true},
        {ncclFloat8e5m2, 1, 0x3c, 0x42, true},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        size_t bytes = types[i].bytes;
        check_fold(__LINE__, job, types[i].type, ncclSum, &types[i].one, &types[i].three, bytes, bytes);
        uint64_t top_bit_set = types[i].one | UINT64_C(1) << (8 * bytes - 1);
        check_fold(__LINE__, job, types[i].type, ncclMax, job->rank == 1 ? &top_bit_set : &types[i].one,
                   types[i].is_signed ? &types[i].one : &top_bit_set, bytes, bytes);
    }
}

/* PyTorch sums bools as a max of bytes, and XLA moves int16 as float16: signalling NaNs and all. */
static void bool_and_odd_types(struct job *job)
{
    const uint8_t bools[2][4] = {{0, 0, 1, 1}, {0, 1, 0, 1}}, any[] = {0, 1, 1, 1};
    CHECK_FOLD(job, ncclUint8, ncclMax, bools, any);

    enum { PATTERNS = 1 << 16 };
    static uint16_t patterns[PATTERNS];
    for (int i = 0; i < PATTERNS; i++)
        patterns[i] = (uint16_t)i;
    const void *send = job_copy(job, patterns, sizeof patterns);
    const ncclDataType_t types[] = {ncclFloat16, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2};
    for (int i = 0; i < 4; i++) {
        char *recv = job_take(job, 2 * sizeof patterns);
        CHECK_OK(ncclAllGather(send, recv, i < 2 ? PATTERNS : 2 * PATTERNS, types[i], job->comm, job->stream));
        CHECK(memcmp(job_get(job, recv + job->next * sizeof patterns, sizeof patterns), patterns, sizeof patterns) ==
              0);
    }
}

static void premulsum_copies_a_host_scalar(struct job *job)
{
    float scale = (float)job->rank + 2, *data = job_ramp(job, SMALL, 1);
    ncclRedOp_t op;
    CHECK_OK(ncclRedOpCreatePreMulSum(&op, &scale, ncclFloat, ncclScalarHostImmediate, job->comm));
    explicit_bzero(&scale, sizeof scale);
    CHECK(op >= ncclNumOps);
    CHECK_RESULT(ncclAllReduce(data, data, SMALL, ncclInt32, op, job->comm, job->stream), ncclInvalidArgument);

    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclAllReduce(data, data, SMALL, ncclFloat, op, job->comm, job->stream));
    CHECK_OK(ncclRedOpDestroy(op, job->comm));
    CHECK_OK(ncclGroupEnd());
    int total = sum_of_ranks(job->size) + 2 * job->size;
    CHECK_RAMP(job, data, SMALL, total, total);
    CHECK_RESULT(ncclRedOpDestroy(op, job->comm), ncclInvalidArgument);
    CHECK_RESULT(ncclRedOpDestroy(ncclSum, job->comm), ncclInvalidArgument);
}

static void premulsum_applies_to_one_rank(struct job *job)
{
    premulsum_copies_a_host_scalar(job);
}

static void premulsum_reads_a_device_scalar_late(struct job *job)
{
    float *scale = job_ramp(job, 1, 100), *data = job_ramp(job, SMALL, 1);
    ncclRedOp_t op;
    CHECK_OK(ncclRedOpCreatePreMulSum(&op, scale, ncclFloat, ncclScalarDevice, job->comm));
    job_fill(job, scale, 1, job->rank, 0);
    CHECK_OK(ncclAllReduce(data, data, SMALL, ncclFloat, op, job->comm, job->stream));
    CHECK_RAMP(job, data, SMALL, sum_of_ranks(job->size), sum_of_ranks(job->size));
    CHECK_OK(ncclRedOpDestroy(op, job->comm));
}

/* PyTorch ignores the result of the creation. */
static void premulsum_that_failed_is_no_plain_sum(struct job *job)
{
    float scale = 2, *data = job_ramp(job, 1, 1);
    ncclRedOp_t op = ncclSum;
    CHECK_RESULT(ncclRedOpCreatePreMulSum(&op, &scale, ncclFloat, (ncclScalarResidence_t)2, job->comm),
                 ncclInvalidArgument);
    CHECK_RESULT(ncclAllReduce(data, data, 1, ncclFloat, op, job->comm, job->stream), ncclInvalidArgument);
}

/* Values of very different sizes, so that another order of summing gives other bits. */
static void determinism_across_ranks_and_sizes(struct job *job)
{
    setenv("NCCL_ALGO", "allreduce:tree", 1);
    job->comm = job_comm(job, NULL);
    enum { TAIL = 512 };
    static float values[LARGE];
    uint32_t seed = 12345 + (uint32_t)job->rank;
    for (int i = 0; i < LARGE; i++) {
        seed = seed * 1664525 + 1013904223;
        values[i] = (float)(int32_t)seed / (float)(1 << (seed >> 8) % 24);
    }
    float *send = job_copy(job, values, sizeof values), *recv = job_take(job, sizeof values);

    uint32_t first[TAIL];
    const size_t counts[] = {TAIL, 9001, LARGE};
    for (int i = 0; i < 3; i++) {
        size_t start = LARGE - counts[i];
        CHECK_OK(ncclAllReduce(send + start, recv + start, counts[i], ncclFloat, ncclSum, job->comm, job->stream));
        const void *tail = job_get(job, recv + LARGE - TAIL, sizeof first);
        if (i == 0) {
            memcpy(first, tail, sizeof first);
            rank_broadcast(first, sizeof first, 0);
        }
        CHECK(memcmp(first, tail, sizeof first) == 0);
    }
    CHECK_OK(ncclCommDestroy(job->comm));
    job->comm = NULL;
    unsetenv("NCCL_ALGO");
}

/* One rank may view a tensor as bytes. */
static void copies_agree_in_bytes_and_not_in_type(struct job *job)
{
    float *data = job_ramp(job, SMALL, job->rank);
    CHECK_OK(job->rank ? ncclBcast(data, SMALL, ncclFloat, 0, job->comm, job->stream)
                       : ncclBcast(data, SMALL * sizeof *data, ncclUint8, 0, job->comm, job->stream));
    CHECK_RAMP(job, data, SMALL, 0, 1);
}

static void late_peers_are_awaited_unless_the_timeout_is_set(struct job *job)
{
    for (int is_set = 1; is_set >= 0; is_set--) {
        CHECK((is_set ? setenv("TUTTI_TIMEOUT", "100", 1) : unsetenv("TUTTI_TIMEOUT")) == 0);
        ncclComm_t comm = job_comm(job, NULL);
        tutti_comm_info info = TUTTI_COMM_INFO_INIT;
        CHECK_EQUAL(tutti_comm_query((tutti_comm *)comm, &info), TUTTI_OK);
        CHECK_EQUAL(info.flags & TUTTI_AWAIT_LATE_PEERS, !is_set);
        CHECK_OK(ncclCommDestroy(comm));
    }
}

const struct test data_tests[] = {
    TEST(null_and_unaligned_buffers, 3),
    TEST(in_place_calls, 3),
    TEST(avg_and_the_other_operators, 3),
    TEST(types_keep_their_numbers, 3),
    TEST(bool_and_odd_types, 2),
    TEST(copies_agree_in_bytes_and_not_in_type, 2),
    TEST(late_peers_are_awaited_unless_the_timeout_is_set, 1, FRESH, .no_comm = true),
    TEST(premulsum_copies_a_host_scalar, 3),
    TEST(premulsum_applies_to_one_rank, 1),
    TEST(premulsum_reads_a_device_scalar_late, 3),
    TEST(premulsum_that_failed_is_no_plain_sum, 1),
    TEST(determinism_across_ranks_and_sizes, 4, .no_comm = true),
    {0},
};
