#include "job.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { MEMORY_BYTES = 32 << 20, BOUNCE_BYTES = 8 << 20, PERIOD = 251, MAX_TESTS = 160 };

void job_check(const char *file, int line, const char *call, ncclResult_t got, ncclResult_t expected)
{
    if (got != expected)
        rank_fail("%s:%d: %s gave %d, not %d; last error: %s", file, line, call, got, expected, ncclGetLastError(NULL));
}

void job_open(struct job *job, int rank, int size)
{
    *job = (struct job){.rank = rank, .size = size, .next = (rank + 1) % size, .previous = (rank + size - 1) % size};
    job->device = backend_enter(rank);
    job->stream = stream_create();
    job->memory = memory_alloc(MEMORY_DEVICE, MEMORY_BYTES);
    job->bounce = memory_alloc(MEMORY_PINNED, BOUNCE_BYTES);
}

void job_close(struct job *job)
{
    CHECK_OK(ncclCommDestroy(job->comm));
    backend_enter(job->rank);
    stream_destroy(job->stream);
    memory_free(MEMORY_DEVICE, job->memory, MEMORY_BYTES);
    memory_free(MEMORY_PINNED, job->bounce, BOUNCE_BYTES);
}

ncclUniqueId job_id(void)
{
    ncclUniqueId id = {{0}};
    if (rank_self() == 0)
        CHECK_OK(ncclGetUniqueId(&id));
    rank_broadcast(&id, sizeof id, 0);
    return id;
}

ncclComm_t job_comm(const struct job *job, ncclConfig_t *config)
{
    ncclComm_t comm;
    CHECK_OK(ncclCommInitRankConfig(&comm, job->size, job_id(), job->rank, config));
    return comm;
}

ncclResult_t job_settle(ncclComm_t comm)
{
    for (;; rank_sleep(0.001)) {
        ncclResult_t state;
        CHECK_OK(ncclCommGetAsyncError(comm, &state));
        if (state != ncclInProgress)
            return state;
    }
}

void *job_take(struct job *job, size_t bytes)
{
    char *memory = job->memory + job->used;
    job->used += (bytes + 255) / 256 * 256;
    CHECK(job->used <= MEMORY_BYTES);
    return memory;
}

void *job_put(struct job *job, void *to, const void *from, size_t bytes)
{
    CHECK(bytes <= BOUNCE_BYTES);
    memmove(job->bounce, from, bytes);
    stream_copy(job->stream, to, job->bounce, bytes);
    stream_wait(job->stream);
    return to;
}

const void *job_get(struct job *job, const void *from, size_t bytes)
{
    CHECK(bytes <= BOUNCE_BYTES);
    stream_copy(job->stream, job->bounce, from, bytes);
    stream_wait(job->stream);
    return job->bounce;
}

void *job_copy(struct job *job, const void *from, size_t bytes)
{
    return job_put(job, job_take(job, bytes), from, bytes);
}

static float ramp_at(size_t i, int base, int step)
{
    return (float)(base + step * (int)(i % PERIOD));
}

void job_fill(struct job *job, float *to, size_t count, int base, int step)
{
    CHECK(count * sizeof *to <= BOUNCE_BYTES);
    float *values = (float *)job->bounce;
    for (size_t i = 0; i < count; i++)
        values[i] = ramp_at(i, base, step);
    job_put(job, to, values, count * sizeof *to);
}

float *job_ramp(struct job *job, size_t count, int base)
{
    float *ramp = job_take(job, count * sizeof *ramp);
    job_fill(job, ramp, count, base, 1);
    return ramp;
}

void job_check_ramp(const char *file, int line, struct job *job, const float *data, size_t count, int base, int step)
{
    const float *got = job_get(job, data, count * sizeof *data);
    for (size_t i = 0; i < count; i++) {
        if (got[i] != ramp_at(i, base, step)) {
            rank_error("%s:%d: element %zu of %zu is %g, not %g", file, line, i, count, got[i], ramp_at(i, base, step));
            return;
        }
    }
}

int sum_of_ranks(int size)
{
    return size * (size - 1) / 2;
}

void job_check_sum(struct job *job, ncclComm_t comm)
{
    int rank, size;
    CHECK_OK(ncclCommUserRank(comm, &rank));
    CHECK_OK(ncclCommCount(comm, &size));
    float *data = job_ramp(job, SMALL, rank);
    CHECK_OK(ncclAllReduce(data, data, SMALL, ncclFloat, ncclSum, comm, job->stream));
    CHECK_RAMP(job, data, SMALL, sum_of_ranks(size), size);
}

static void *help(void *argument)
{
    struct helper *helper = argument;
    backend_enter(helper->job->rank);
    helper->body(helper->job, helper->argument);
    return NULL;
}

void helper_start(struct helper *helper, struct job *job, void (*body)(struct job *job, void *argument), void *argument)
{
    *helper = (struct helper){.job = job, .body = body, .argument = argument};
    CHECK_EQUAL(pthread_create(&helper->thread, NULL, help, helper), 0);
}

void helper_join(struct helper *helper)
{
    CHECK_EQUAL(pthread_join(helper->thread, NULL), 0);
}

/* ---- Running ---- */

/* The latest job of this process, while its test runs. The store pairs with the load in stop_kernels(). */
static _Atomic(struct job *) running;

static void stop_kernels(void)
{
    struct job *job = atomic_load(&running);
    if (job && backend_is_gpu())
        ncclCommRevoke(job->comm, NCCL_REVOKE_DEFAULT);
}

static void play(const void *argument)
{
    const struct test *test = argument;
    /* Streams that share a hardware queue wait for each other, and under MPS a process gets few unless it asks. */
    if (test->launch != THREADS)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8", 0);
    struct job job;
    job_open(&job, rank_self(), rank_count());
    if (!test->no_comm)
        job.comm = job_comm(&job, NULL);
    atomic_store(&running, &job);
    test->body(&job);
    stream_wait(job.stream);
    atomic_store(&running, NULL);
    if (test->launch == THREADS)
        rank_barrier();
    job_close(&job);
}

static void run(void **state)
{
    const struct test *test = *state;
    if (test->gpu_only && !backend_is_gpu()) {
        print_message("This test needs a GPU.\n");
        skip();
    }
    if (test->not_on_hip && backend_is_hip()) {
        print_message("AMD's GPUs lack what this test needs.\n");
        skip();
    }
    /* The kept processes would hold on to a shared GPU's hardware queues. */
    if (test->launch != KEPT)
        assert_true(ranks_finish());
    ranks_run(&(struct ranks){.body = play,
                              .argument = test,
                              .count = test->ranks,
                              .reuse = test->launch == KEPT,
                              .per_process = test->launch == THREADS ? RANKS_MAX : 1,
                              .seconds = backend_is_gpu() ? 20 : 0,
                              .stop = stop_kernels});
}

int job_main(const struct test *const *lists, const char *filter)
{
    backend_choose();
    static struct CMUnitTest units[MAX_TESTS];
    size_t count = 0;
    for (enum launch launch = KEPT; launch <= THREADS; launch++)
        for (const struct test *const *list = lists; *list; list++)
            for (const struct test *test = *list; test->name; test++)
                if (test->launch == launch && count++ < MAX_TESTS)
                    units[count - 1] = (struct CMUnitTest){test->name, run, NULL, NULL, (void *)test};
    if (count > MAX_TESTS)
        abort();
    if (filter)
        cmocka_set_test_filter(filter);
    int failures = _cmocka_run_group_tests("drop-in", units, count, NULL, NULL);
    return ranks_finish() && failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
