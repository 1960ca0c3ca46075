#include "bench/team.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/watch.h"
#include "cli.h"

#define TUNING_VARIABLE "TUTTI_TUNING_FILE"

static tutti_options team_options(int timeout)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.backend = TUTTI_BACKEND_CPU;
    options.max_blocks = 1;
    options.timeout = timeout;
    options.name = "bench harness";
    return options;
}

/* A table is for the communicator under test. The harness's, on the CPU, would warn that it is from other hardware. */
static char *hide_tuning_table(void)
{
    const char *path = getenv(TUNING_VARIABLE);
    char *kept = path ? memcpy(cli_alloc(strlen(path) + 1, 1), path, strlen(path)) : NULL;
    cli_setenv(TUNING_VARIABLE, "%s", "");
    return kept;
}

static void show_tuning_table(char *kept)
{
    if (kept)
        cli_setenv(TUNING_VARIABLE, "%s", kept);
    else
        unsetenv(TUNING_VARIABLE);
    free(kept);
}

struct team team_of_processes(int timeout)
{
    tutti_options options = team_options(timeout);
    tutti_comm *comm;
    char *table = hide_tuning_table();
    cli_require(tutti_comm_create_from_env(&options, &comm));
    show_tuning_table(table);
    return (struct team){comm, tutti_comm_rank(comm), tutti_comm_size(comm)};
}

void team_of_threads(const struct team *processes, int threads, int timeout, struct team *teams)
{
    tutti_options options = team_options(timeout);
    tutti_id id = {0};
    if (processes->member == 0)
        cli_require(tutti_id_create(&id));
    team_broadcast(processes, &id, sizeof id);
    char *table = hide_tuning_table();
    cli_require(tutti_group_start());
    for (int i = 0; i < threads; i++) {
        teams[i] = (struct team){.member = processes->member * threads + i, .size = processes->size * threads};
        cli_require(tutti_comm_create(&id, teams[i].member, teams[i].size, &options, &teams[i].comm));
    }
    cli_require(tutti_group_end());
    show_tuning_table(table);
}

void team_leave(struct team *team)
{
    cli_require(tutti_comm_destroy(team->comm));
    team->comm = NULL;
}

void team_barrier(const struct team *team)
{
    cli_require(tutti_barrier(team->comm, NULL));
}

/* Members that came early are asleep, and leave the first barrier late. */
void team_line_up(const struct team *team)
{
    watch_progress();
    team_barrier(team);
    team_barrier(team);
}

void team_broadcast(const struct team *team, void *data, size_t bytes)
{
    cli_require(tutti_broadcast(team->comm, data, data, bytes, TUTTI_UINT8, 0, NULL));
}

void *team_gather(const struct team *team, const void *mine, size_t bytes)
{
    void *all = cli_alloc((size_t)team->size, bytes);
    watch_progress();
    cli_require(tutti_all_gather(team->comm, mine, all, bytes, TUTTI_UINT8, NULL));
    return all;
}

/* Not an all-reduce: the verdict on the library's reductions must not pass through one. */
struct spread team_spread(const struct team *team, double mine)
{
    double *all = team_gather(team, &mine, sizeof mine);
    struct spread spread = {all[0], all[0], all[0], 0};
    for (int i = 0; i < team->size; i++) {
        spread.least = fmin(spread.least, all[i]);
        spread.greatest = fmax(spread.greatest, all[i]);
        spread.sum += all[i];
    }
    free(all);
    return spread;
}
