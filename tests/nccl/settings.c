/* The settings that frameworks make, and the log lines that people parse. Clients set both after loading us. */
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "job.h"
#include "tutti.h"

struct variable {
    const char *name, *value;
};

static void set_all(const struct variable *variables)
{
    for (; variables->name; variables++)
        setenv(variables->name, variables->value, 1);
}

static void unset_all(const struct variable *variables)
{
    for (; variables->name; variables++)
        unsetenv(variables->name);
}

static void frameworks_settings_cause_no_complaint(struct job *job)
{
    static const struct variable pytorch[] = {
        {"NCCL_ALGO", "^NVLS"}, {"NCCL_ASYNC_ERROR_HANDLING", "1"}, {"TORCH_NCCL_USE_COMM_NONBLOCKING", "0"}, {0}};
    static const struct variable vllm[] = {
        {"NCCL_ALGO", "allreduce:tree"}, {"NCCL_PROTO", "Simple"},     {"NCCL_MIN_NCHANNELS", "1"},
        {"NCCL_MAX_NCHANNELS", "1"},     {"NCCL_NTHREADS", "1"},       {"NCCL_SOCKET_NTHREADS", "1"},
        {"NCCL_LAUNCH_MODE", "GROUP"},   {"NCCL_COLLNET_ENABLE", "0"}, {"NCCL_NVLS_ENABLE", "0"},
        {"NCCL_P2P_NET_DISABLE", "1"},   {"NCCL_CUMEM_ENABLE", "0"},   {0}};
    static const struct variable sglang[] = {{"NCCL_NVLS_ENABLE", "0"}, {"NCCL_ALGO", "allreduce:tree"}, {0}};
    const struct variable *const frameworks[] = {pytorch, vllm, sglang};

    for (int i = 0; i < 3; i++) {
        rank_case("framework %d", i);
        CHECK_RESULT(ncclGetVersion(NULL), ncclInvalidArgument);
        set_all(frameworks[i]);
        ncclComm_t comm = job_comm(job, NULL);
        job_check_sum(job, comm);
        float *send = job_ramp(job, LARGE, job->rank), *recv = job_take(job, (size_t)2 * LARGE * sizeof *recv);
        CHECK_OK(ncclAllGather(send, recv, LARGE, ncclFloat, comm, job->stream));
        CHECK_RAMP(job, recv + (size_t)job->next * LARGE, LARGE, job->next, 1);
        /* Any warning would have replaced it. */
        CHECK_LAST_ERROR("ncclGetVersion");
        CHECK_OK(ncclCommDestroy(comm));
        unset_all(frameworks[i]);
    }
}

static void unknown_algorithm_is_invalid_usage(struct job *job)
{
    setenv("NCCL_ALGO", "Rign", 1);
    ncclComm_t comm;
    CHECK_RESULT(ncclCommInitRank(&comm, job->size, job_id(), job->rank), ncclInvalidUsage);
    CHECK_LAST_ERROR("NCCL_ALGO");
    CHECK_LAST_ERROR("Rign");
    CHECK_OK(ncclCommAbort(comm));
    unsetenv("NCCL_ALGO");
}

static void settings_override_the_config(struct job *job)
{
    static const struct variable variables[] = {{"NCCL_COMM_BLOCKING", "1"}, {"NCCL_MAX_CTAS", "1"}, {0}};
    set_all(variables);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = 8;
    ncclComm_t comm = job_comm(job, &config);
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    CHECK_EQUAL(tutti_comm_query((tutti_comm *)comm, &info), TUTTI_OK);
    CHECK_EQUAL(info.nonblocking, 0);
    CHECK_EQUAL(info.max_blocks, 1);
    CHECK_OK(ncclCommDestroy(comm));
    unset_all(variables);
}

static void check_line(const char *log, const char *pattern)
{
    regex_t regex;
    CHECK_EQUAL(regcomp(&regex, pattern, REG_EXTENDED | REG_NEWLINE | REG_NOSUB), 0);
    if (regexec(&regex, log, 0, NULL, 0) != 0)
        rank_error("no line of the log matches %s", pattern);
    regfree(&regex);
}

#define WHO "[^ :.]+:[0-9]+:[0-9]+ \\[[0-9]+\\] "
#define INFO "^" WHO "NCCL INFO "
#define HEX "(0x)?[0-9a-f]+"
#define COMM "comm 0x[0-9a-f]+ rank [01] "
#define INIT "ncclCommInitRank " COMM "nranks 2 cudaDev [0-9]+ nvmlDev [0-9]+ busId " HEX " commId 0x" HEX " - Init "
#define END COMM "nranks 2 cudaDev [0-9]+ busId " HEX " - "
#define SECONDS " [0-9]+\\.[0-9]{2}"

static void check_log(const char *log)
{
    check_line(log, INFO "NCCL version 2\\.28\\.9\\+.*Tutti");
    check_line(log, INFO "NCCL_MAX_CTAS set by environment to 2");
    check_line(log, INFO INIT "START$");
    check_line(log, INFO INIT "COMPLETE$");
    check_line(log, INFO "ncclCommSplit " COMM "nranks 2 .* - Init COMPLETE$");
    check_line(log, INFO "Init timings - ncclCommInitRank: rank [01] nranks 2 total" SECONDS " \\(kernels" SECONDS
                         ", alloc" SECONDS ", bootstrap" SECONDS ", allgathers" SECONDS ", topo" SECONDS
                         ", graphs" SECONDS ", connections" SECONDS ", rest" SECONDS "\\)$");
    check_line(log, INFO COMM "nRanks 2 nNodes 1 localRanks 2 localRank [01] MNNVL 0$");
    check_line(log, INFO "Channel 00(/0)? : [01]\\[[0-9]+\\] -> [01]\\[[0-9]+\\] via (P2P|SHM)/");
    check_line(log, INFO "AllReduce: opCount " HEX " sendbuff " HEX " recvbuff " HEX
                         " count 1021 datatype 7 op 0 root 0 comm " HEX " \\[nranks=2\\] stream ");
    check_line(log, INFO "AllReduce: 4084 Bytes -> Algo [A-Z_]+ proto (LL|SIMPLE) channel");
    check_line(log, "^\n\\[[-0-9]+ [:0-9]+\\] " WHO "[^ ]+:[0-9]+ NCCL WARN ncclGetVersion: version is NULL$");
    check_line(log, INFO END "Destroy COMPLETE$");
    check_line(log, INFO END "Abort COMPLETE$");
}

static void log_lines_keep_their_form(struct job *job)
{
    char folder[] = "/tmp/tutti-log-XXXXXX", pattern[64], path[64];
    CHECK(mkdtemp(folder));
    snprintf(pattern, sizeof pattern, "%s/%%p.log", folder);
    snprintf(path, sizeof path, "%s/%d.log", folder, getpid());
    set_all((const struct variable[]){{"NCCL_DEBUG", "INFO"},
                                      {"NCCL_DEBUG_SUBSYS", "ALL"},
                                      {"NCCL_DEBUG_FILE", pattern},
                                      {"NCCL_MAX_CTAS", "2"},
                                      {0}});

    ncclComm_t destroyed = job_comm(job, NULL), aborted;
    CHECK_OK(ncclCommSplit(destroyed, 0, job->rank, &aborted, NULL));
    job_check_sum(job, destroyed);
    ncclGetVersion(NULL);
    CHECK_OK(ncclCommDestroy(destroyed));
    CHECK_OK(ncclCommAbort(aborted));
    setenv("NCCL_DEBUG", "VERSION", 1);
    ncclResetDebugInit();
    ncclGetUniqueId(NULL);

    static char log[1 << 16];
    FILE *file = fopen(path, "re");
    CHECK(file);
    log[fread(log, 1, sizeof log - 1, file)] = '\0';
    fclose(file);
    unlink(path);
    rmdir(folder);
    check_log(log);
    CHECK(!strstr(log, "ncclGetUniqueId: id is NULL"));
}

const struct test setting_tests[] = {
    TEST(frameworks_settings_cause_no_complaint, 2, .no_comm = true),
    TEST(unknown_algorithm_is_invalid_usage, 1, .no_comm = true),
    TEST(settings_override_the_config, 2, .no_comm = true),
    TEST(log_lines_keep_their_form, 2, FRESH, .no_comm = true),
    {0},
};
