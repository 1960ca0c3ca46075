#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launched.h"

#include "bootstrap/id.h"

#define TORCHRUN "RANK=2 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=localhost MASTER_PORT=29500 "
#define STORE "TORCHELASTIC_USE_AGENT_STORE=True TORCH_NCCL_ASYNC_ERROR_HANDLING=1 "
#define MPIRUN "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=77 "
#define SLURM_JOB "SLURM_JOB_ID=9 SLURM_PROCID=4 SLURM_LOCALID=4 SLURM_NTASKS=8 "
#define SRUN SLURM_JOB "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5 SLURM_STEP_NUM_NODES=1 "

#define HYDRA "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3 "

/* Makes these, where the later of two wins, the whole environment, with the test's folder as the home. */
static void set_environment(const char *variables)
{
    rank_case("%s", variables);
    clearenv();
    launched_set("HOME=. %s", variables);
}

static void check_launch(const char *variables, int rank, int size, int local_rank)
{
    set_environment(variables);
    struct launch launch;
    CHECK_OK(bootstrap_from_environment(&launch));
    CHECK_EQUAL(launch.rank, rank);
    CHECK_EQUAL(launch.size, size);
    CHECK_EQUAL(launch.local_rank, local_rank);
}

static void the_innermost_launcher_counts(void)
{
    check_launch("", 0, 1, 0);
    check_launch(TORCHRUN "LOCAL_WORLD_SIZE=4 GROUP_WORLD_SIZE=1", 2, 4, 1);
    check_launch("RANK=1 WORLD_SIZE=2 TUTTI_JOB=x", 1, 2, 1);
    check_launch("RANK=0 WORLD_SIZE=1", 0, 1, 0);
    check_launch(MPIRUN, 1, 3, 1);
    check_launch(SRUN, 4, 5, 4);
    check_launch(SLURM_JOB, 0, 1, 0);
    check_launch(SRUN "SLURM_STEP_ID=4294967290", 0, 1, 0);
    check_launch(SRUN MPIRUN, 1, 3, 1);
    check_launch(SRUN MPIRUN TORCHRUN, 2, 4, 1);
    check_launch("RANK=0 WORLD_SIZE=1 " MPIRUN, 1, 3, 1);
    check_launch("RANK=0 WORLD_SIZE=1 TUTTI_JOB=x " SRUN HYDRA, 2, 3, 1);
    check_launch(HYDRA TORCHRUN, 2, 4, 1);
    check_launch(SRUN "PMI_RANK=4 PMI_SIZE=5", 4, 5, 4);
    check_launch("PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=2 TUTTI_JOB=x", 3, 4, 2);
    check_launch("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=2 TUTTI_JOB=x", 3, 4, 2);
    check_launch("PMIX_RANK=0", 0, 1, 0);
}

static void check_refusal(const char *variables, tutti_status status, const char *pattern)
{
    set_environment(variables);
    struct launch launch;
    CHECK_FAILS(bootstrap_from_environment(&launch), status, pattern);
}

static void bad_variables_are_named(void)
{
    check_refusal(TORCHRUN "RANK=4", TUTTI_ERROR_USAGE, "^RANK=4: .*from 0 to 3");
    check_refusal(TORCHRUN "WORLD_SIZE=four", TUTTI_ERROR_USAGE, "^WORLD_SIZE=four");
    check_refusal(TORCHRUN "WORLD_SIZE=0", TUTTI_ERROR_USAGE, "^WORLD_SIZE=0");
    check_refusal("RANK=0 WORLD_SIZE=2", TUTTI_ERROR_USAGE, "neither MASTER_PORT nor TUTTI_JOB");
}

static void no_launched_rank_runs_alone(void)
{
    check_refusal(HYDRA, TUTTI_ERROR_USAGE, "^PMI_RANK and PMI_SIZE .*PMI_FD nor TUTTI_JOB");
    check_refusal(HYDRA "PMI_FD=1000 MPI_LOCALNRANKS=2", TUTTI_ERROR_USAGE, "PMI_FD.*NCCL_COMM_ID");
    check_refusal("PMI_PORT=a:1 PMI_ID=0 MPI_LOCALNRANKS=2", TUTTI_ERROR_USAGE, "^PMI_ID=0 .*-pmi-port");
    check_refusal(SRUN "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_ID=1", TUTTI_ERROR_USAGE, "^PMI_ID=1 ");
    const char *const ranks[] = {"PMI_RANK=1", "PMIX_RANK=1", "PALS_RANKID=1", "ALPS_APP_PE=1",
                                 "MV2_COMM_WORLD_RANK=1"};
    for (size_t i = 0; i < sizeof ranks / sizeof *ranks; i++) {
        check_refusal(ranks[i], TUTTI_ERROR_USAGE, "set RANK, WORLD_SIZE");
        CHECK_CONTAINS(tutti_last_error(), ranks[i]);
    }
}

static void several_hosts_need_a_place_to_meet(void)
{
    check_refusal("RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", TUTTI_ERROR_USAGE, "rank 2 .*MASTER_ADDR.*NCCL_COMM_ID");
    check_refusal(MPIRUN "OMPI_COMM_WORLD_LOCAL_SIZE=2", TUTTI_ERROR_USAGE, "PMIx.*NCCL_COMM_ID");
    check_refusal(SRUN "SLURM_STEP_NUM_NODES=2", TUTTI_ERROR_USAGE, "srun --mpi=pmix");
    const char *const bad[] = {"127.0.0.1", "127.0.0.1:", ":80",   "127.0.0.1:0",  "127.0.0.1:65536",
                               "::1:80",    "[::1:80",    "[]:80", "127.0.0.1:80x"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        char variables[256];
        snprintf(variables, sizeof variables, TORCHRUN "NCCL_COMM_ID=%s", bad[i]);
        check_refusal(variables, TUTTI_ERROR_USAGE, "^NCCL_COMM_ID=.*host:port");
    }
}

/* In a child, so that each is a process's first call. */
static tutti_id first_id(const char *variables)
{
    set_environment(variables);
    struct launch *launch = rank_shared();
    pid_t child = fork();
    if (child == 0)
        _exit(bootstrap_from_environment(launch));
    int status = -1;
    waitpid(child, &status, 0);
    CHECK_EQUAL(status, 0);
    return launch->id;
}

static void each_job_has_its_own_id(void)
{
    const char *const jobs[] = {
        TORCHRUN,
        TORCHRUN "MASTER_PORT=29501",
        TORCHRUN "MASTER_ADDR=127.0.0.1",
        TORCHRUN "TORCHELASTIC_RUN_ID=1",
        TORCHRUN "TORCHELASTIC_RESTART_COUNT=1",
        TORCHRUN "TUTTI_JOB=1",
        MPIRUN,
        MPIRUN "PMIX_NAMESPACE=78",
        SRUN,
        SRUN "SLURM_STEP_ID=1",
        SRUN "SLURM_JOB_ID=10",
    };
    tutti_id ids[sizeof jobs / sizeof *jobs];
    for (size_t i = 0; i < sizeof jobs / sizeof *jobs; i++) {
        ids[i] = first_id(jobs[i]);
        for (size_t earlier = 0; earlier < i; earlier++)
            CHECK(memcmp(&ids[i], &ids[earlier], sizeof *ids) != 0);
    }
    tutti_id other_rank = first_id(TORCHRUN "RANK=0 LOCAL_RANK=0");
    CHECK(memcmp(&other_rank, &ids[0], sizeof *ids) == 0);
}

/* All that the launcher says can be guessed. */
static void each_id_depends_on_the_key_file(void)
{
    const char *const jobs[] = {TORCHRUN,
                                TORCHRUN "LOCAL_WORLD_SIZE=2",
                                TORCHRUN STORE "LOCAL_WORLD_SIZE=4",
                                TORCHRUN "NCCL_COMM_ID=127.0.0.1:80",
                                TORCHRUN "LOCAL_WORLD_SIZE=2 TUTTI_JOB=123456789012345",
                                MPIRUN,
                                SRUN,
                                HYDRA "TUTTI_JOB=1"};
    for (size_t i = 0; i < sizeof jobs / sizeof *jobs; i++) {
        struct id_info first, second;
        tutti_id id = first_id(jobs[i]);
        CHECK_OK(id_read(&id, 0, &first));
        CHECK_EQUAL(unlink(".tutti_key"), 0);
        id = first_id(jobs[i]);
        CHECK_OK(id_read(&id, 0, &second));
        CHECK(!secret_equals(first.key, second.key));
    }
}

/* Each host's torchrun has its own count. */
static void hosts_may_differ_in_their_restarts(void)
{
    tutti_id ids[] = {first_id(TORCHRUN "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=0"),
                      first_id(TORCHRUN "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=1")};
    CHECK(memcmp(&ids[0], &ids[1], sizeof *ids) == 0);
}

static void launched_ranks_make_several_communicators(void)
{
    launched_clear();
    launched_set("RANK=%d WORLD_SIZE=%d TUTTI_JOB=%s", rank_self(), rank_count(), launched_secret());
    struct bootstrap *controls[2];
    for (int i = 0; i < 2; i++) {
        struct launch launch;
        CHECK_OK(bootstrap_from_environment(&launch));
        CHECK_OK(bootstrap_join(&launch.id, launch.rank, launch.size, NULL, ample(), &controls[i]));
    }
    for (int i = 0; i < 2; i++) {
        party_check_gather(controls[i], rank_self(), rank_count());
        bootstrap_leave(controls[i], "left");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(the_innermost_launcher_counts),
        ISOLATED_TEST(bad_variables_are_named),
        ISOLATED_TEST(no_launched_rank_runs_alone),
        ISOLATED_TEST(several_hosts_need_a_place_to_meet),
        ISOLATED_TEST(each_job_has_its_own_id),
        ISOLATED_TEST(each_id_depends_on_the_key_file),
        ISOLATED_TEST(hosts_may_differ_in_their_restarts),
        PARTY_TEST(launched_ranks_make_several_communicators, 3, 1),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
