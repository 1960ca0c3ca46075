/* The variables by which launchers tell a process its rank. The `tutti` command reads this table too. */
#ifndef TUTTI_BOOTSTRAP_LAUNCHERS_H
#define TUTTI_BOOTSTRAP_LAUNCHERS_H

#include <stdbool.h>
#include <stdlib.h>

struct launcher {
    const char *rank, *size; /* with no name for the size, the launcher is known only to be refused */
    const char *sign;        /* if not NULL, it must be set too */
    const char *local_rank, *local_size, *hosts;
    const char *job[4];     /* these tell one job from another */
    bool has_pmix, has_pmi; /* it may serve these */
};

/* NULL if the name is, or if the variable is unset or empty. */
static inline const char *launcher_variable(const char *name)
{
    const char *text = name ? getenv(name) : NULL;
    return text && *text ? text : NULL;
}

static inline bool launcher_is_present(const struct launcher *launcher)
{
    const char *rank = launcher_variable(launcher->rank), *sign = launcher_variable(launcher->sign);
    /* With no size, a rank 0 may well be alone. */
    const char *local_size = launcher_variable(launcher->local_size);
    if (!launcher->size)
        return rank && (strtol(rank, NULL, 10) > 0 || (local_size && strtol(local_size, NULL, 10) > 1));
    /* Slurm numbers the batch script and the shell of salloc, which srun did not start, from the top of 32 bits. */
    return rank && launcher_variable(launcher->size) &&
           (!launcher->sign || (sign && strtoull(sign, NULL, 10) < 0xfffffff0));
}

/* The innermost launcher of this process, or NULL. */
static inline const struct launcher *launcher_find(void)
{
    /* Innermost first: torchrun may run under mpirun, and both under srun. But a scheduler that sets RANK and
     * WORLD_SIZE for a whole container, with no LOCAL_RANK, is outside mpirun. */
    static const struct launcher launchers[] = {
        /* torchrun, and tutti run */
        {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE",
         .job = {"MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"}},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", NULL, "OMPI_COMM_WORLD_LOCAL_RANK",
         "OMPI_COMM_WORLD_LOCAL_SIZE", .job = {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"},
         .has_pmix = true},
        /* Hydra, the mpiexec of MPICH and Intel MPI */
        {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", .has_pmi = true},
        {"RANK", "WORLD_SIZE", NULL, NULL, "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE",
         .job = {"MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"}},
        /* Hydra with -pmi-port */
        {"PMI_ID", .local_size = "MPI_LOCALNRANKS", .has_pmi = true},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_LOCALID", NULL, "SLURM_STEP_NUM_NODES",
         .job = {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"}, .has_pmix = true, .has_pmi = true},
        {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", NULL, "FLUX_TASK_LOCAL_ID", NULL, "FLUX_JOB_NNODES", .has_pmi = true},
        /* Any other that serves PMI, such as Cray's PALS */
        {"PMI_RANK", "PMI_SIZE", NULL, "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", .has_pmi = true},
        {.rank = "PMI_RANK"},
        {.rank = "PMIX_RANK"},
        {"PALS_RANKID", .local_size = "PALS_LOCAL_SIZE"},
        {.rank = "ALPS_APP_PE"},
        {"MV2_COMM_WORLD_RANK", .local_size = "MV2_COMM_WORLD_LOCAL_SIZE"},
    };
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++)
        if (launcher_is_present(&launchers[i]))
            return &launchers[i];
    return NULL;
}

#endif
