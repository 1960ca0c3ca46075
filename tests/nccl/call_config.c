/* A config for one call, and the calls that read settings. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "job.h"
#include "nccl_newer.h"
#include "tutti.h"

/* The TUNING log says how each call ran. It goes to a file that only this process has open. */
static FILE *open_log(void)
{
    FILE *log = tmpfile();
    char path[64];
    CHECK(log);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(log));
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_SUBSYS", "TUNING", 1);
    setenv("NCCL_DEBUG_FILE", path, 1);
    ncclResetDebugInit();
    return log;
}

/* What was written since the last time. */
static const char *read_log(FILE *log)
{
    static char text[1 << 14];
    clearerr(log);
    text[fread(text, 1, sizeof text - 1, log)] = '\0';
    return text;
}

static ncclCollConfig_t selecting(const char *algorithms)
{
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = algorithms;
    return config;
}

static void sum_with(struct job *job, float *data, const ncclCollConfig_t *config)
{
    job_fill(job, data, LARGE, job->rank, 1);
    CHECK_OK(ncclAllReduceConfig(data, data, LARGE, ncclFloat, ncclSum, job->comm, job->stream, config));
    CHECK_RAMP(job, data, LARGE, sum_of_ranks(job->size), job->size);
}

static void a_config_chooses_for_its_call_alone(struct job *job)
{
    static const char *const cases[][2] = {{"RING_SIMPLE", "by ring-staged"},
                                           {NULL, "by mesh"},
                                           {"collnet_chain, Tree", "by tree"},
                                           {"^mesh,tree", "ring-"},
                                           {"ring,mesh-oneshot-staged", "by mesh-oneshot-staged"},
                                           {"^symk", "by mesh"},
                                           {"tree,symk", "by mesh"},
                                           {"", "by mesh"}};
    FILE *log = open_log();
    float *data = job_take(job, LARGE * sizeof *data), *other = job_ramp(job, SMALL, job->rank);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rank_case("%s", cases[i][0] ? cases[i][0] : "no config");
        const ncclCollConfig_t config = selecting(cases[i][0]);
        sum_with(job, data, cases[i][0] ? &config : NULL);
        CHECK_CONTAINS(read_log(log), cases[i][1]);
    }

    rank_case("a group, which outlives the config");
    ncclCollConfig_t config = selecting("ring_ll128");
    CHECK_OK(ncclGroupStart());
    CHECK_OK(ncclAllReduceConfig(other, other, SMALL, ncclFloat, ncclSum, job->comm, job->stream, &config));
    memset(&config, 0, sizeof config);
    CHECK_OK(ncclAllReduce(data, data, SMALL, ncclFloat, ncclMax, job->comm, job->stream));
    CHECK_OK(ncclGroupEnd());
    CHECK_RAMP(job, other, SMALL, sum_of_ranks(job->size), job->size);
    const char *text = read_log(log);
    CHECK_CONTAINS(text, "by ring-packets");
    CHECK_CONTAINS(text, "by mesh");
    fclose(log);
}

/* Left alone, a small copy takes one block and a large one several. The CPU has no such range. */
static void a_config_bounds_the_blocks(struct job *job)
{
    FILE *log = open_log();
    float *send = job_ramp(job, LARGE, 3), *recv = job_take(job, LARGE * sizeof *recv);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    CHECK_EQUAL(tutti_comm_query((tutti_comm *)job->comm, &info), TUTTI_OK);
    CHECK(info.max_blocks > 1);
    config.minCTAs = 1000;
    CHECK_OK(ncclAllReduceConfig(send, recv, SMALL, ncclFloat, ncclSum, job->comm, job->stream, &config));
    const char *range = strstr(read_log(log), "={0..");
    CHECK(range);
    CHECK_EQUAL(strtol(range + 5, NULL, 10) + 1, info.max_blocks);
    config.minCTAs = config.maxCTAs = 1;
    CHECK_OK(ncclAllReduceConfig(send, recv, LARGE, ncclFloat, ncclSum, job->comm, job->stream, &config));
    CHECK_CONTAINS(read_log(log), "={0..0}");
    CHECK_OK(ncclAllReduce(send, recv, LARGE, ncclFloat, ncclSum, job->comm, job->stream));
    CHECK(!strstr(read_log(log), "={0..0}"));
    CHECK_RAMP(job, recv, LARGE, 3, 1);
    fclose(log);
}

static void every_collective_takes_a_config(struct job *job)
{
    const ncclCollConfig_t config = selecting("mesh");
    const int size = job->size, sum = sum_of_ranks(size), root = 1;
    float *own = job_ramp(job, SMALL, job->rank), *one = job_take(job, SMALL * sizeof *one);
    float *all = job_take(job, (size_t)size * SMALL * sizeof *all), *last = all + (size_t)(size - 1) * SMALL;
    CHECK_OK(ncclBroadcastConfig(own, one, SMALL, ncclFloat, root, job->comm, job->stream, &config));
    CHECK_RAMP(job, one, SMALL, root, 1);
    CHECK_OK(ncclReduceConfig(own, one, SMALL, ncclFloat, ncclSum, root, job->comm, job->stream, &config));
    CHECK_OK(ncclGatherConfig(own, all, SMALL, ncclFloat, root, job->comm, job->stream, &config));
    if (job->rank == root) {
        CHECK_RAMP(job, one, SMALL, sum, size);
        CHECK_RAMP(job, last, SMALL, size - 1, 1);
    }
    CHECK_OK(ncclScatterConfig(all, one, SMALL, ncclFloat, root, job->comm, job->stream, &config));
    CHECK_RAMP(job, one, SMALL, job->rank, 1);
    CHECK_OK(ncclAllGatherConfig(own, all, SMALL, ncclFloat, job->comm, job->stream, &config));
    CHECK_OK(ncclReduceScatterConfig(all, one, SMALL, ncclFloat, ncclSum, job->comm, job->stream, &config));
    CHECK_RAMP(job, one, SMALL, size * job->rank, size);
    CHECK_OK(ncclAlltoAllConfig(all, all, SMALL, ncclFloat, job->comm, job->stream, &config));
    CHECK_RAMP(job, last, SMALL, job->rank, 1);
}

static void check_refused(struct job *job, float *data, ncclCollConfig_t config, const char *cause)
{
    CHECK_RESULT(ncclAllReduceConfig(data, data, LARGE, ncclFloat, ncclSum, job->comm, job->stream, &config),
                 ncclInvalidArgument);
    CHECK_LAST_ERROR(cause);
}

static void a_config_that_cannot_be_met_is_refused_or_falls_back(struct job *job)
{
    float *data = job_take(job, LARGE * sizeof *data);
    check_refused(job, data, selecting("rign"), "'rign'");
    check_refused(job, data, selecting("collnet_direct"), "none of the algorithms");
    check_refused(job, data, selecting("pairwise"), "no algorithm that the call's options allow");
    check_refused(job, data, (ncclCollConfig_t){.size = sizeof(ncclCollConfig_t)}, "NCCL_COLLCONFIG_INITIALIZER");
    ncclCollConfig_t config = selecting("pairwise");
    config.forceAlgSelection = 2;
    check_refused(job, data, config, "forceAlgSelection is 2");
    config.forceAlgSelection = 0;
    sum_with(job, data, &config);
    config.maxCTAs = 0;
    check_refused(job, data, config, "maxCTAs is 0");

    /* That of 2.31 ends before the event. */
    config = selecting("ring");
    config.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
    config.launchCompletionEvent = (void *)1;
    sum_with(job, data, &config);
}

/* An inference server pins these for its model, and lifts them to make a communicator for moving weights. */
static void pinned_settings_can_be_lifted_for_one_communicator(struct job *job)
{
    setenv("NCCL_NO_CACHE", "NCCL_ALGO,NCCL_MIN_NCHANNELS", 1);
    setenv("NCCL_ALGO", "allreduce:tree", 1);
    setenv("NCCL_MIN_NCHANNELS", "7", 1);
    ncclComm_t pinned = job_comm(job, NULL);
    unsetenv("NCCL_ALGO");
    unsetenv("NCCL_MIN_NCHANNELS");
    ncclComm_t lifted = job_comm(job, NULL);
    unsetenv("NCCL_NO_CACHE");

    float *data = job_take(job, LARGE * sizeof *data);
    const ncclCollConfig_t ring = selecting("ring");
    tutti_comm_info was = TUTTI_COMM_INFO_INIT, is = TUTTI_COMM_INFO_INIT;
    CHECK_EQUAL(tutti_comm_query((tutti_comm *)pinned, &was), TUTTI_OK);
    CHECK_EQUAL(tutti_comm_query((tutti_comm *)lifted, &is), TUTTI_OK);
    CHECK(backend_is_gpu() || (was.max_blocks == 7 && is.max_blocks < 7));
    job->comm = pinned;
    check_refused(job, data, ring, "with sums that are reproducible");
    job->comm = lifted;
    sum_with(job, data, &ring);
    CHECK_OK(ncclCommDestroy(pinned));
}

static void parameters_give_the_settings_as_they_stand(struct job *job)
{
    (void)job;
    ncclParamHandle_t handle;
    const char *text, **keys;
    int8_t tiny;
    uint16_t small;
    int64_t wide;
    int length, count;
    CHECK_OK(ncclParamBind(&handle, "NCCL_MAX_NCHANNELS"));
    CHECK_OK(ncclParamGetI8(handle, &tiny));
    CHECK_EQUAL(tiny, 0);
    setenv("NCCL_MAX_CTAS", "0x200", 1);
    CHECK_OK(ncclParamGetU16(handle, &small));
    CHECK_EQUAL(small, 512);
    CHECK_RESULT(ncclParamGetI8(handle, &tiny), ncclInvalidArgument);
    CHECK_LAST_ERROR("NCCL_MAX_CTAS is \"0x200\"");
    CHECK_RESULT(ncclParamGet(handle, &wide, sizeof wide - 1, &length), ncclInvalidArgument);
    CHECK_OK(ncclParamGet(handle, &wide, sizeof wide, &length));
    CHECK(wide == 512 && length == sizeof wide);
    unsetenv("NCCL_MAX_CTAS");

    CHECK_OK(ncclParamBind(&handle, "NCCL_P2P_LEVEL"));
    CHECK_OK(ncclParamGetStr(handle, &text));
    CHECK(strcmp(text, "SYS") == 0);
    CHECK_RESULT(ncclParamGetI64(handle, &wide), ncclInvalidArgument);
    setenv("TUTTI_JOB", "open sesame, open sesame", 1);
    CHECK_OK(ncclParamGetParameter("TUTTI_JOB", &text, &length));
    CHECK(!strstr(text, "sesame") && length == (int)strlen(text));
    CHECK_RESULT(ncclParamGetParameter("NCCL_NONSENSE", &text, &length), ncclInvalidArgument);
    CHECK_LAST_ERROR("NCCL_NONSENSE");
    CHECK_RESULT(ncclParamBind(NULL, "NCCL_DEBUG"), ncclInvalidArgument);

    FILE *dump = tmpfile();
    const int out = dup(STDOUT_FILENO);
    CHECK(dump && fflush(stdout) == 0 && dup2(fileno(dump), STDOUT_FILENO) >= 0);
    ncclParamDumpAll();
    CHECK(dup2(out, STDOUT_FILENO) >= 0 && close(out) == 0 && fseek(dump, 0, SEEK_SET) == 0);
    text = read_log(dump);
    CHECK_OK(ncclParamGetAllParameterKeys(&keys, &count));
    CHECK(count > 0 && !strstr(text, "sesame"));
    for (int i = 0; i < count; i++)
        CHECK_CONTAINS(text, keys[i]);
    fclose(dump);
}

const struct test call_config_tests[] = {
    TEST(a_config_chooses_for_its_call_alone, 3, FRESH),
    TEST(a_config_bounds_the_blocks, 1, FRESH, .gpu_only = true),
    TEST(every_collective_takes_a_config, 3),
    TEST(a_config_that_cannot_be_met_is_refused_or_falls_back, 2),
    TEST(pinned_settings_can_be_lifted_for_one_communicator, 2, .no_comm = true),
    TEST(parameters_give_the_settings_as_they_stand, 1, FRESH, .no_comm = true),
    {0},
};
