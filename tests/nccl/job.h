/* What a test of the drop-ins runs in: each rank has a device, a stream, some memory and, unless the test makes its
 * own, a communicator of all the ranks. Data is mostly a ramp, `base + step * (i % 251)`, whose sums are exact. */
#ifndef TUTTI_TESTS_NCCL_JOB_H
#define TUTTI_TESTS_NCCL_JOB_H

#include <pthread.h>

#ifdef TEST_RCCL
#include "rccl.h"
#else
#include "nccl.h"
#endif
#include "support/backend.h"
#include "support/ranks.h"

enum { SMALL = 1021, LARGE = 300007 };

struct job {
    int rank, size, device;
    int next, previous; /* in a ring */
    ncclComm_t comm;    /* destroyed after the test, which sets it to NULL if it ends it sooner */
    void *stream;
    char *memory, *bounce;
    size_t used;
};

enum launch {
    KEPT,    /* a process for each rank, shared with other tests */
    FRESH,   /* a new process for each */
    THREADS, /* one new process for all */
};

struct test {
    const char *name;
    void (*body)(struct job *job);
    int ranks;
    enum launch launch;
    bool no_comm, gpu_only, not_on_hip;
};

#define TEST(function, ...) {.name = #function, .body = (function), .ranks = __VA_ARGS__}

/* Each list ends with an empty test, and the lists with NULL. `filter` is a cmocka pattern, or NULL. */
int job_main(const struct test *const *lists, const char *filter);

#define CHECK_OK(call) job_check(__FILE__, __LINE__, #call, (call), ncclSuccess)
#define CHECK_RESULT(call, expected) job_check(__FILE__, __LINE__, #call, (call), (expected))
#define CHECK_LAST_ERROR(part) CHECK_CONTAINS(ncclGetLastError(NULL), part)
void job_check(const char *file, int line, const char *call, ncclResult_t got, ncclResult_t expected);

/* For a test in which one thread plays several ranks. Closing destroys the communicator. */
void job_open(struct job *job, int rank, int size);
void job_close(struct job *job);

/* Collective. */
ncclUniqueId job_id(void);
ncclComm_t job_comm(const struct job *job, ncclConfig_t *config);

/* Polls until the communicator is no longer in progress, and returns its state. */
ncclResult_t job_settle(ncclComm_t comm);

/* Memory on the device, until the test ends. */
void *job_take(struct job *job, size_t bytes);

/* Both wait for the job's stream. job_get() returns a copy that lasts until the next of either. */
void *job_put(struct job *job, void *to, const void *from, size_t bytes);
const void *job_get(struct job *job, const void *from, size_t bytes);

/* A copy of `from` in new memory. */
void *job_copy(struct job *job, const void *from, size_t bytes);

/* job_ramp() makes a new one with a step of 1. */
float *job_ramp(struct job *job, size_t count, int base);
void job_fill(struct job *job, float *to, size_t count, int base, int step);

#define CHECK_RAMP(job, data, count, base, step) job_check_ramp(__FILE__, __LINE__, job, data, count, base, step)
void job_check_ramp(const char *file, int line, struct job *job, const float *data, size_t count, int base, int step);

/* 0 + 1 + ... + (size - 1): the base of the sum of ramps whose bases are the ranks. */
int sum_of_ranks(int size);

/* Collective over `comm`: proves that it works. */
void job_check_sum(struct job *job, ncclComm_t comm);

/* A second thread of this rank, with the same device. */
struct helper {
    pthread_t thread;
    struct job *job;
    void (*body)(struct job *job, void *argument);
    void *argument;
};
void helper_start(struct helper *helper, struct job *job, void (*body)(struct job *job, void *argument),
                  void *argument);
void helper_join(struct helper *helper);

#endif
