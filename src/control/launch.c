/* A communicator's id, rank and size from what a launcher puts in the environment. */
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/settings.h"
#include "base/status.h"
#include "control/control.h"
#include "control/id.h"
#include "control/pmix.h"

/* The launcher's own store has MASTER_PORT, and other jobs often have the ports next to it. */
enum { PORT_OFFSET = 1000 };

/* The names of a launcher's variables. */
struct launcher {
    const char *sign; /* set, like `rank` and `size`, when this launcher is the one */
    const char *rank, *size, *local_rank, *local_size, *hosts;
    const char *job[5]; /* these tell one job from another; the first, or TUTTI_JOB, must be set */
    bool has_pmix;
};

/* Innermost first: torchrun may run under mpirun, and both under srun. But a scheduler that sets RANK and WORLD_SIZE
 * for a whole container, with no LOCAL_RANK, is outside mpirun. */
static const struct launcher launchers[] = {
    {"LOCAL_RANK",
     "RANK",
     "WORLD_SIZE",
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     "GROUP_WORLD_SIZE",
     {"MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"},
     false},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     NULL,
     {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"},
     true},
    {"RANK",
     "RANK",
     "WORLD_SIZE",
     NULL,
     "LOCAL_WORLD_SIZE",
     "GROUP_WORLD_SIZE",
     {"MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"},
     false},
    {"SLURM_STEP_ID",
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID",
     NULL,
     "SLURM_STEP_NUM_NODES",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
     true},
};

static const char *variable(const char *name)
{
    const char *text = name ? getenv(name) : NULL;
    return text && *text ? text : NULL;
}

static bool is_present(const struct launcher *launcher)
{
    /* Slurm numbers the batch script and the shell of salloc, which srun did not start, from the top of 32 bits. */
    const char *sign = variable(launcher->sign);
    return sign && strtoull(sign, NULL, 10) < 0xfffffff0 && variable(launcher->rank) && variable(launcher->size);
}

/* Leaves `*value` alone if the variable is unset. */
static tutti_status read_number(const char *name, int min, int max, int *value)
{
    const char *text = variable(name);
    if (!text)
        return TUTTI_OK;
    char *end = NULL;
    long number = strtol(text, &end, 10);
    if (*end || number < min || number > max)
        return fail(TUTTI_ERROR_USAGE, "%s=%.100s: it must be an integer from %d to %d", name, text, min, max);
    *value = (int)number;
    return TUTTI_OK;
}

/* Where the launcher does not say, only the loopback as MASTER_ADDR rules it out. */
static tutti_status may_span_hosts(const struct launcher *launcher, const struct launch *launch, bool *spans)
{
    int local_size = launch->size, hosts = 1;
    tutti_status status = read_number(launcher->local_size, 1, INT_MAX, &local_size);
    if (status == TUTTI_OK)
        status = read_number(launcher->hosts, 1, INT_MAX, &hosts);
    const char *master = variable("MASTER_ADDR");
    bool says = variable(launcher->local_size) || variable(launcher->hosts);
    bool has_venue = setting_text(SETTING_COMM_ID) || master || (launcher->has_pmix && variable("PMIX_RANK"));
    *spans = local_size < launch->size || hosts > 1 || (has_venue && setting_text(SETTING_HOSTID)) ||
             (!says && (setting_text(SETTING_COMM_ID) || (master && !id_names_loopback(master))));
    return status;
}

/* What tells this job from others. */
static struct secret job_secret(const struct launcher *launcher)
{
    const char *token = setting_text(SETTING_JOB);
    struct secret secret = secret_derive_text((struct secret){{0}}, token ? token : "");
    for (const char *const *name = launcher->job; *name; name++) {
        const char *text = variable(*name);
        secret = secret_derive_text(secret, text ? text : "");
    }
    return secret;
}

static tutti_status meet_on_this_host(const struct launcher *launcher, unsigned call, struct invitation *invitation)
{
    if (!setting_text(SETTING_JOB) && !variable(launcher->job[0]))
        return fail(
            TUTTI_ERROR_USAGE,
            "%s and %s are set, but neither %s nor TUTTI_JOB, so nothing tells this job's ranks from another's: "
            "give TUTTI_JOB the same value on all of them",
            launcher->rank, launcher->size, launcher->job[0]);
    const unsigned numbers[] = {call, geteuid()};
    *invitation = (struct invitation){.key = secret_derive(job_secret(launcher), numbers, sizeof numbers)};
    return TUTTI_OK;
}

static tutti_status meet_across_hosts(const struct launcher *launcher, int rank, struct invitation *invitation)
{
    if (setting_text(SETTING_COMM_ID))
        return id_from_settings(invitation);
    if (launcher->has_pmix && variable("PMIX_RANK"))
        return pmix_invitation(rank, invitation);
    int port = 0;
    tutti_status status = read_number("MASTER_PORT", 1, UINT16_MAX, &port);
    if (status != TUTTI_OK)
        return status;
    if (!port || !variable("MASTER_ADDR"))
        return fail(
            TUTTI_ERROR_USAGE,
            "the job of rank %d spans several hosts, but nothing says where they can meet: %s, or set "
            "NCCL_COMM_ID to rank 0's host:port",
            rank, launcher->has_pmix ? "start it with PMIx, as by srun --mpi=pmix" : "set MASTER_ADDR and MASTER_PORT");
    port += port + PORT_OFFSET <= UINT16_MAX ? PORT_OFFSET : -PORT_OFFSET;
    status = id_fix_venue("MASTER_ADDR", variable("MASTER_ADDR"), port, invitation);
    invitation->key = job_secret(launcher);
    return status;
}

static tutti_status derive_id(const struct launcher *launcher, struct launch *launch)
{
    /* Orders nothing: it only counts. */
    static atomic_uint calls;
    bool spans = false;
    tutti_status status = may_span_hosts(launcher, launch, &spans);
    if (status != TUTTI_OK)
        return status;
    unsigned call = atomic_fetch_add(&calls, 1);
    struct invitation invitation;
    status =
        spans ? meet_across_hosts(launcher, launch->rank, &invitation) : meet_on_this_host(launcher, call, &invitation);
    if (status != TUTTI_OK)
        return status;
    invitation.ticket = secret_hash(job_secret(launcher), &call, sizeof call);
    id_write(&invitation, &launch->id);
    return TUTTI_OK;
}

static tutti_status read_launcher(const struct launcher *launcher, struct launch *launch)
{
    tutti_status status = read_number(launcher->size, 1, INT_MAX, &launch->size);
    if (status == TUTTI_OK)
        status = read_number(launcher->rank, 0, launch->size - 1, &launch->rank);
    launch->local_rank = launch->rank;
    if (status == TUTTI_OK)
        status = read_number(launcher->local_rank, 0, INT_MAX, &launch->local_rank);
    return status == TUTTI_OK && launch->size > 1 ? derive_id(launcher, launch) : status;
}

tutti_status control_from_environment(struct launch *launch)
{
    *launch = (struct launch){.size = 1};
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++)
        if (is_present(&launchers[i]))
            return read_launcher(&launchers[i], launch);
    return TUTTI_OK;
}
