/* Where librccl.so.1 differs from libnccl.so.2. The rest is the same source. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "collectives/reference.h"
#include "device/hip/runtime.h"
#include "job.h"

enum { RANKS = 3 };

static void all_to_all(struct job *job)
{
    float *send = job_ramp(job, RANKS, 10 * job->rank), *recv = job_ramp(job, RANKS, -1);
    CHECK_OK(ncclAllToAll(send, recv, 1, ncclFloat, job->comm, job->stream));
    CHECK_RAMP(job, recv, RANKS, job->rank, 10);
}

static size_t uneven_count(int from, int to)
{
    return (size_t)((from + 2 * to) % RANKS) * SMALL;
}

/* Offsets are in elements, and the receiver lays its shares out backwards. */
static void all_to_all_v(struct job *job)
{
    const size_t stride = (size_t)RANKS * SMALL;
    size_t send_counts[RANKS], send_offsets[RANKS], recv_counts[RANKS], recv_offsets[RANKS];
    float *send = job_ramp(job, RANKS * stride, 0), *recv = job_ramp(job, RANKS * stride, -1);
    for (int peer = 0; peer < RANKS; peer++) {
        send_counts[peer] = uneven_count(job->rank, peer);
        recv_counts[peer] = uneven_count(peer, job->rank);
        send_offsets[peer] = peer * stride;
        recv_offsets[peer] = (RANKS - 1 - peer) * stride;
        job_fill(job, send + send_offsets[peer], send_counts[peer], 10 * job->rank + peer, 1);
    }
    CHECK_OK(ncclAllToAllv(send, send_counts, send_offsets, recv, recv_counts, recv_offsets, ncclFloat, job->comm,
                           job->stream));
    for (int peer = 0; peer < RANKS; peer++)
        CHECK_RAMP(job, recv + recv_offsets[peer], recv_counts[peer], 10 * peer + job->rank, 1);
}

enum { PAIRS = 1 << 16 };

/* Between them, the two ranks hold every pair of bytes. */
static uint8_t *every_pair(struct job *job)
{
    static uint8_t bytes[PAIRS];
    for (int i = 0; i < PAIRS; i++)
        bytes[i] = (uint8_t)(i >> 8 * job->rank);
    return job_copy(job, bytes, PAIRS);
}

static void check_pairs(struct job *job, const uint8_t *recv, int first, int count, tutti_type type, int op)
{
    const uint8_t *got = job_get(job, recv, count);
    for (int i = first; i < first + count; i++) {
        const uint64_t expected =
            reference_reduce(type, op, (uint64_t[]){i & 0xff, i >> 8}, (uint64_t[]){0x45, 0x45}, 2);
        if (got[i - first] != expected)
            rank_fail("%s, operator %d: %#x and %#x gave %#x, not %#x", tutti_type_name(type), op, i & 0xff, i >> 8,
                      got[i - first], (unsigned)expected);
    }
}

static bool rccl_means_fnuz(const struct job *job)
{
    int minor = 0;
    if (backend_is_hip())
        CHECK_EQUAL(hip.DeviceGetAttribute(&minor, HIP_DEVICE_MINOR, job->device), HIP_OK);
    return backend_is_hip() ? minor < 5 : !backend_is_gpu();
}

static void fp8_has_the_encodings_of_the_gpu(struct job *job)
{
    uint8_t *send = every_pair(job), *recv = job_take(job, PAIRS), scale = 0x45;
    for (int i = 0; i < 2; i++) {
        const ncclDataType_t type = i ? ncclFp8E5M2 : ncclFp8E4M3;
        const tutti_type meant = (rccl_means_fnuz(job) ? TUTTI_FLOAT8_E4M3_FNUZ : TUTTI_FLOAT8_E4M3) + i;
        CHECK_OK(ncclAllReduce(send, recv, PAIRS, type, ncclProd, job->comm, job->stream));
        check_pairs(job, recv, 0, PAIRS, meant, TUTTI_PROD);
        CHECK_OK(ncclReduceScatter(send, recv, PAIRS / 2, type, ncclSum, job->comm, job->stream));
        check_pairs(job, recv, job->rank * PAIRS / 2, PAIRS / 2, meant, TUTTI_SUM);

        ncclRedOp_t op;
        CHECK_OK(ncclRedOpCreatePreMulSum(&op, &scale, type, ncclScalarHostImmediate, job->comm));
        CHECK_OK(ncclReduce(send, recv, PAIRS, type, op, 0, job->comm, job->stream));
        check_pairs(job, recv, 0, job->rank == 0 ? PAIRS : 0, meant, SCALED_NOW);
        CHECK_OK(ncclRedOpDestroy(op, job->comm));
    }
    CHECK_RESULT(ncclAllReduce(send, recv, 1, ncclNumTypes, ncclSum, job->comm, job->stream), ncclInvalidArgument);
    CHECK_RESULT(ncclAllReduce(send, recv, 1, ncclInt8, ncclNumOps, job->comm, job->stream), ncclInvalidArgument);
}

/* Through Tutti's own names, which every back end serves. The short calls take a GPU's unrolled and batch kernels. */
static void fnuz_is_right_in_every_kernel(struct job *job)
{
    static const char *const algorithms[] = {"mesh-oneshot-packets", "mesh-twoshot-staged", "ring"};
    enum { SHORT = 256, TWO_AND_FOUR = 0x5048, FROM = 0x4100 };
    tutti_comm *comm = (tutti_comm *)job->comm;
    uint8_t *send = every_pair(job), *recv = job_take(job, PAIRS);
    for (tutti_type type = TUTTI_FLOAT8_E4M3_FNUZ; type <= TUTTI_FLOAT8_E5M2_FNUZ; type++) {
        for (int i = 0; i < 3; i++) {
            CHECK_EQUAL(tutti_comm_set_algorithm(comm, algorithms[i]), TUTTI_OK);
            for (int op = TUTTI_SUM; op <= TUTTI_AVG; op++) {
                CHECK_EQUAL(tutti_all_reduce(comm, send, recv, PAIRS, type, op, job->stream), TUTTI_OK);
                /* A plan scales an average first, which is the same only where nothing is rounded. */
                const bool exact_only = i == 2 && op == TUTTI_AVG;
                const int first = exact_only ? TWO_AND_FOUR : 0;
                check_pairs(job, recv + first, first, exact_only ? 1 : PAIRS, type, op);
            }
        }
        CHECK_EQUAL(tutti_comm_set_algorithm(comm, "auto"), TUTTI_OK);
        for (int calls = 1; calls <= 2; calls++) {
            CHECK_OK(ncclGroupStart());
            for (int at = 0; at < calls * SHORT; at += SHORT)
                CHECK_EQUAL(tutti_all_reduce(comm, send + FROM + at, recv + at, SHORT, type, TUTTI_SUM, job->stream),
                            TUTTI_OK);
            CHECK_OK(ncclGroupEnd());
            check_pairs(job, recv, FROM, calls * SHORT, type, TUTTI_SUM);
        }
    }
}

/* The ranks' calls differ, so both fail. All ones would pass for a number. */
static void a_failure_leaves_fnuz_as_nan(struct job *job)
{
    uint8_t *send = every_pair(job), *recv = job_take(job, PAIRS);
    const size_t count = 64 << job->rank;
    tutti_comm *comm = (tutti_comm *)job->comm;
    (void)tutti_all_gather(comm, send, recv, count, TUTTI_FLOAT8_E4M3_FNUZ, job->stream);
    CHECK(tutti_comm_synchronize(comm) != TUTTI_OK);
    const uint8_t *got = job_get(job, recv, 2 * count);
    for (size_t i = 0; i < 2 * count; i++)
        CHECK_EQUAL(got[i], 0x80);
    rank_barrier();
    CHECK_OK(ncclCommAbort(job->comm));
    job->comm = NULL;
}

/* Two ranks trade their inputs and add. */
static void write_algorithm(FILE *file)
{
    static const char step[] =
        "<step s='%d' type='%s' srcbuf='i' srcoff='0' dstbuf='o' dstoff='0' cnt='1' depid='-1' deps='-1' hasdep='0'/>";
    fputs("<algo proto='LL' nchannels='1' nchunksperloop='1' ngpus='2' coll='allreduce' inplace='0' outofplace='1'>",
          file);
    for (int rank = 0; rank < 2; rank++) {
        fprintf(file, "<gpu id='%d' i_chunks='1' o_chunks='1' s_chunks='0'><tb id='0' send='%d' recv='%d' chan='0'>",
                rank, 1 - rank, 1 - rank);
        fprintf(file, step, 0, "s");
        fprintf(file, step, 1, "rrc");
        fputs("</tb></gpu>", file);
    }
    fputs("</algo>", file);
    fflush(file);
}

static void an_msccl_algorithm_loads_runs_and_unloads(struct job *job)
{
    FILE *file = tmpfile();
    CHECK(file);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(file));
    mscclAlgoHandle_t handle = -1;
    CHECK_RESULT(mscclLoadAlgo(path, &handle, job->rank), ncclInvalidUsage);
    CHECK_LAST_ERROR("it is empty");
    write_algorithm(file);
    CHECK_RESULT(mscclLoadAlgo(path, &handle, 2), ncclInvalidArgument);
    CHECK_OK(mscclLoadAlgo(path, &handle, job->rank));
    fclose(file);

    float *send = job_ramp(job, LARGE, job->rank), *recv = job_ramp(job, LARGE, -1);
    CHECK_OK(ncclGroupStart());
    CHECK_OK(mscclRunAlgo(send, NULL, NULL, recv, NULL, NULL, LARGE, ncclFloat, 0, 0, ncclSum, handle, job->comm,
                          job->stream));
    CHECK_OK(mscclUnloadAlgo(handle));
    CHECK_OK(ncclGroupEnd());
    CHECK_RAMP(job, recv, LARGE, 1, 2);
    CHECK_RESULT(
        mscclRunAlgo(send, NULL, NULL, recv, NULL, NULL, 1, ncclFloat, 0, 0, ncclSum, handle, job->comm, job->stream),
        ncclInvalidArgument);
    CHECK_RESULT(mscclUnloadAlgo(handle), ncclInvalidArgument);
}

/* Rank 0 is then most likely waiting in its run. */
static void a_thread_loads_while_another_runs(struct job *job)
{
    FILE *file = tmpfile();
    CHECK(file);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(file));
    write_algorithm(file);
    float *send = job_ramp(job, SMALL, job->rank), *recv = job_ramp(job, SMALL, -1);
    nanosleep(&(struct timespec){.tv_nsec = job->rank * 100000000L}, NULL);
    mscclAlgoHandle_t handle = -1;
    CHECK_OK(mscclLoadAlgo(path, &handle, job->rank));
    fclose(file);
    CHECK_OK(mscclRunAlgo(send, NULL, NULL, recv, NULL, NULL, SMALL, ncclFloat, 0, 0, ncclSum, handle, job->comm,
                          job->stream));
    CHECK_RAMP(job, recv, SMALL, 1, 2);
    CHECK_OK(mscclUnloadAlgo(handle));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(all_to_all, RANKS),
        TEST(all_to_all_v, RANKS),
        TEST(fp8_has_the_encodings_of_the_gpu, 2),
        TEST(fnuz_is_right_in_every_kernel, 2),
        TEST(a_failure_leaves_fnuz_as_nan, 2),
        TEST(an_msccl_algorithm_loads_runs_and_unloads, 2),
        TEST(a_thread_loads_while_another_runs, 2, .launch = THREADS),
        {0},
    };
    return job_main((const struct test *const[]){tests, NULL}, argc > 1 ? argv[1] : NULL);
}
