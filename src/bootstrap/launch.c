/* New ids: one that a process makes for the others, or one from what a launcher puts in the environment. */
#include <limits.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/global_lock.h"
#include "base/settings.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/id.h"
#include "bootstrap/job_secret.h"
#include "bootstrap/launchers.h"
#include "bootstrap/pmi.h"
#include "bootstrap/server_thread.h"

/* The launcher's own store has MASTER_PORT, and other jobs often have the ports next to it. */
enum { PORT_OFFSET = 1000 };

/* By its spelling, not by what it stands for here: many hosts find their own name on the loopback. */
static bool names_loopback(const char *host)
{
    return strcmp(host, "localhost") == 0 || strcmp(host, "::1") == 0 || strncmp(host, "127.", 4) == 0;
}

/* `origin` names the setting, for messages. */
static tutti_status fix_address(const char *origin, const char *host, int port, struct secret job, struct id_info *info)
{
    *info = (struct id_info){secret_derive(secret_derive_text(job, "port"), &port, sizeof port), .server = SERVER_FIXED,
                             .on_loopback = names_loopback(host)};
    return endpoint_resolve(origin, host, port, &info->endpoint);
}

/* The ticket is left to the caller. */
static tutti_status meet_at_comm_id(struct id_info *info)
{
    const char *text = setting_text(SETTING_COMM_ID);
    const char *colon = strrchr(text, ':');
    int bracket = *text == '[';
    long length = colon ? colon - text - 2L * bracket : 0;
    char *end = NULL, host[NI_MAXHOST];
    long port = colon ? strtol(colon + 1, &end, 10) : 0;
    if (length <= 0 || length >= NI_MAXHOST || (bracket ? colon[-1] != ']' : strchr(text, ':') != colon) || *end ||
        port < 1 || port > UINT16_MAX)
        return fail(TUTTI_ERROR_USAGE,
                    "NCCL_COMM_ID=%.200s: it must be host:port or [IPv6 address]:port, with a port from 1 to 65535",
                    text);
    snprintf(host, sizeof host, "%.*s", (int)length, text + bracket);
    struct secret job;
    tutti_status status = job_secret(&job);
    return status == TUTTI_OK ? fix_address("NCCL_COMM_ID", host, (int)port, job, info) : status;
}

tutti_status bootstrap_create_own_id(tutti_id *id)
{
    struct id_info info = {.server = SERVER_CREATOR, .machine = id_machine(), .creator = process_self()};
    tutti_status status = TUTTI_OK;
    if (server_thread_add_id(&info) != TUTTI_OK) {
        /* The ranks may all be on this host, where they need no network. */
        info = (struct id_info){.server = SERVER_NONE, .machine = info.machine};
        status = secret_create(&info.key);
    }
    if (status == TUTTI_OK)
        id_write(&info, id);
    return status;
}

tutti_status bootstrap_create_id(tutti_id *id)
{
    if (!setting_text(SETTING_COMM_ID))
        return bootstrap_create_own_id(id);
    /* Orders nothing: it only counts. */
    static atomic_uint calls;
    struct id_info info = {0};
    const tutti_status status = meet_at_comm_id(&info);
    info.ticket = atomic_fetch_add(&calls, 1);
    if (status == TUTTI_OK)
        id_write(&info, id);
    return status;
}

/* ---- What the launcher says ---- */

/* Leaves `*value` alone if the variable is unset. */
static tutti_status read_number(const char *name, int min, int max, int *value)
{
    const char *text = launcher_variable(name);
    if (!text)
        return TUTTI_OK;
    char *end = NULL;
    long number = strtol(text, &end, 10);
    if (*end || number < min || number > max)
        return fail(TUTTI_ERROR_USAGE, "%s=%.100s: it must be an integer from %d to %d", name, text, min, max);
    *value = (int)number;
    return TUTTI_OK;
}

static struct deadline init_deadline(void)
{
    return deadline_after((uint64_t)(setting_number(SETTING_TIMEOUT) * SECOND), NULL);
}

static bool offers_pmix(const struct launcher *launcher)
{
    return launcher->has_pmix && launcher_variable("PMIX_RANK");
}

static bool offers_pmi(const struct launcher *launcher)
{
    return launcher->has_pmi && pmi_is_connected();
}

/* MPICH's launcher gives a job no name, but starts one PMI server for it on each host. */
static int local_server(const struct launcher *launcher)
{
    return launcher->has_pmi && !launcher_variable(launcher->job[0]) ? pmi_server_process() : 0;
}

static bool has_local_name(const struct launcher *launcher)
{
    return setting_text(SETTING_JOB) || launcher_variable(launcher->job[0]) || local_server(launcher);
}

static tutti_status says_several_hosts(const struct launcher *launcher, int size, bool *several)
{
    int local_size = size, hosts = 1;
    tutti_status status = read_number(launcher->local_size, 1, INT_MAX, &local_size);
    if (status == TUTTI_OK)
        status = read_number(launcher->hosts, 1, INT_MAX, &hosts);
    *several = local_size < size || hosts > 1;
    return status;
}

/* Whether the ranks need a rendezvous address on TCP, as those of several hosts or users do. Where the launcher does
 * not say, only the loopback as MASTER_ADDR rules out hosts; and users share no secret but TUTTI_JOB. */
static bool needs_server(const struct launcher *launcher, bool several_hosts)
{
    const char *master = launcher_variable("MASTER_ADDR");
    bool says = launcher_variable(launcher->local_size) || launcher_variable(launcher->hosts);
    bool has_server = offers_pmix(launcher) || offers_pmi(launcher);
    return several_hosts || setting_text(SETTING_COMM_ID) || ((master || has_server) && setting_text(SETTING_HOSTID)) ||
           (!says && master && (!names_loopback(master) || job_secret_is_given())) ||
           (offers_pmi(launcher) && (!says || !has_local_name(launcher)));
}

static struct secret add_variable(struct secret name, const char *variable)
{
    const char *text = launcher_variable(variable);
    return secret_derive_text(name, text ? text : "");
}

/* What tells this job from others, hashed. It is no secret. */
static struct secret job_name(const struct launcher *launcher)
{
    const char *token = setting_text(SETTING_JOB);
    struct secret name = secret_derive_text((struct secret){{0}}, token && !job_secret_is_given() ? token : "");
    for (const char *const *variable = launcher->job; *variable; variable++)
        name = add_variable(name, *variable);
    return name;
}

static tutti_status meet_on_this_host(const struct launcher *launcher, unsigned call, struct id_info *info)
{
    if (!has_local_name(launcher))
        return fail(
            TUTTI_ERROR_USAGE,
            "%s and %s are set, but neither %s nor TUTTI_JOB, so nothing tells this job's ranks from another's: "
            "give TUTTI_JOB the same value on all of them",
            launcher->rank, launcher->size,
            launcher->has_pmi && !launcher->job[0] ? "a usable PMI_FD" : launcher->job[0]);
    /* Each host's torchrun counts only the restarts that it has caused, so the count is no part of the job's name. */
    const unsigned numbers[] = {call, (unsigned)local_server(launcher)};
    struct secret name = secret_derive(add_variable(job_name(launcher), "TORCHELASTIC_RESTART_COUNT"), numbers,
                                       sizeof numbers),
                  secret;
    tutti_status status = job_secret(&secret);
    if (status == TUTTI_OK)
        *info = (struct id_info){secret_derive(secret, &name, sizeof name),
                                 .ticket = job_secret_is_given() ? 0 : name.words[0]};
    return status;
}

/* ---- A rendezvous address from the launcher's server ---- */

/* The first is held while waiting for rank 0, and the second while `known` changes. */
static struct global_lock asking = GLOBAL_LOCK_RESET_ON_FORK(NULL), lock = GLOBAL_LOCK_INIT(NULL);

/* Rank 0 picks a port and a random key. The first call in a process asks the server, and later ones give the same. */
static tutti_status meet_through_server(const struct launcher *launcher, int rank, struct id_info *info)
{
    static struct id_info known, offered;
    global_lock_take(&asking);
    tutti_status status = TUTTI_OK;
    if (known.server == SERVER_NONE) {
        if (rank == 0 && offered.server == SERVER_NONE)
            status = server_thread_reserve(&offered);
        *info = offered;
        if (status == TUTTI_OK)
            status = (offers_pmix(launcher) ? pmix_broadcast : pmi_broadcast)(rank, info, init_deadline());
        global_lock_take(&lock);
        if (status == TUTTI_OK)
            known = *info;
        global_lock_drop(&lock);
    }
    *info = known;
    global_lock_drop(&asking);
    return status;
}

/* ---- The id ---- */

/* Others can read torchrun's store, so it serves only hosts that may have nothing else in common. */
static tutti_status meet_at_master(const char *master, int port, int rank, bool several_hosts, struct id_info *info)
{
    struct secret secret;
    tutti_status status = several_hosts && !job_secret_is_given() && torch_store_is_offered()
                              ? torch_store_secret(master, port, rank, init_deadline(), &secret)
                              : job_secret(&secret);
    port += port + PORT_OFFSET <= UINT16_MAX ? PORT_OFFSET : -PORT_OFFSET;
    if (status == TUTTI_OK)
        status = fix_address("MASTER_ADDR", master, port, secret, info);
    info->keeps_port = true;
    return status;
}

static tutti_status find_server(const struct launcher *launcher, int rank, bool several_hosts, struct id_info *info)
{
    if (setting_text(SETTING_COMM_ID))
        return meet_at_comm_id(info);
    if (offers_pmix(launcher))
        return meet_through_server(launcher, rank, info);
    int port = 0;
    tutti_status status = read_number("MASTER_PORT", 1, UINT16_MAX, &port);
    if (status != TUTTI_OK)
        return status;
    if (port && launcher_variable("MASTER_ADDR"))
        return meet_at_master(launcher_variable("MASTER_ADDR"), port, rank, several_hosts, info);
    /* PMI comes last, because the program's MPI has the same connection. */
    if (offers_pmi(launcher))
        return meet_through_server(launcher, rank, info);
    return fail(TUTTI_ERROR_USAGE,
                "the job of rank %d spans several hosts, but nothing says where they can meet: %s, or set "
                "NCCL_COMM_ID to rank 0's host:port",
                rank,
                launcher->has_pmix  ? "start it with PMIx, as by srun --mpi=pmix"
                : launcher->has_pmi ? "let it inherit the descriptor that PMI_FD names"
                                    : "set MASTER_ADDR and MASTER_PORT");
}

static tutti_status derive_id(const struct launcher *launcher, struct launch *launch)
{
    /* Orders nothing: it only counts. */
    static atomic_uint calls;
    bool several_hosts = false;
    tutti_status status = says_several_hosts(launcher, launch->size, &several_hosts);
    if (status != TUTTI_OK)
        return status;
    const bool uses_tcp = needs_server(launcher, several_hosts);
    unsigned call = atomic_fetch_add(&calls, 1);
    struct id_info info;
    status =
        uses_tcp ? find_server(launcher, launch->rank, several_hosts, &info) : meet_on_this_host(launcher, call, &info);
    if (status != TUTTI_OK)
        return status;
    if (uses_tcp)
        info.ticket = secret_hash(job_name(launcher), &call, sizeof call);
    id_write(&info, &launch->id);
    return TUTTI_OK;
}

tutti_status bootstrap_from_environment(struct launch *launch)
{
    *launch = (struct launch){.size = 1};
    const struct launcher *launcher = launcher_find();
    if (!launcher)
        return TUTTI_OK;
    if (!launcher->size)
        return fail(TUTTI_ERROR_USAGE,
                    "%s=%.100s shows that a launcher started several processes, but nothing says how many: %sset RANK, "
                    "WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT for each",
                    launcher->rank, launcher_variable(launcher->rank),
                    launcher->has_pmi ? "leave out mpiexec's -pmi-port, or " : "");
    tutti_status status = read_number(launcher->size, 1, INT_MAX, &launch->size);
    if (status == TUTTI_OK)
        status = read_number(launcher->rank, 0, launch->size - 1, &launch->rank);
    launch->local_rank = launch->rank;
    if (status == TUTTI_OK)
        status = read_number(launcher->local_rank, 0, INT_MAX, &launch->local_rank);
    return status == TUTTI_OK && launch->size > 1 ? derive_id(launcher, launch) : status;
}
