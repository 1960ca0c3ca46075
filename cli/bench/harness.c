#include "bench/harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/options.h"
#include "bench/watchdog.h"
#include "cli.h"

#define TUNING_VARIABLE "TUTTI_TUNING_FILE"

static tutti_options harness_options(void)
{
    tutti_options own = TUTTI_OPTIONS_INIT;
    own.backend = TUTTI_BACKEND_CPU;
    own.max_blocks = 1;
    own.timeout = options.timeout;
    own.name = "bench harness";
    return own;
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

struct harness harness_of_processes(void)
{
    tutti_options own = harness_options();
    tutti_comm *comm;
    char *table = hide_tuning_table();
    cli_require(tutti_comm_create_from_env(&own, &comm));
    show_tuning_table(table);
    return (struct harness){comm, tutti_comm_rank(comm), tutti_comm_size(comm)};
}

void harness_of_threads(const struct harness *processes, int threads, struct harness *harnesses)
{
    tutti_options own = harness_options();
    tutti_id id = {0};
    if (processes->member == 0)
        cli_require(tutti_id_create(&id));
    harness_broadcast(processes, &id, sizeof id);
    char *table = hide_tuning_table();
    cli_require(tutti_group_start());
    for (int i = 0; i < threads; i++) {
        harnesses[i] = (struct harness){.member = processes->member * threads + i, .size = processes->size * threads};
        cli_require(tutti_comm_create(&id, harnesses[i].member, harnesses[i].size, &own, &harnesses[i].comm));
    }
    cli_require(tutti_group_end());
    show_tuning_table(table);
}

void harness_leave(struct harness *harness)
{
    cli_require(tutti_comm_destroy(harness->comm));
    harness->comm = NULL;
}

void harness_barrier(const struct harness *harness)
{
    cli_require(tutti_barrier(harness->comm, NULL));
}

/* Members that came early are asleep, and leave the first barrier late. */
void harness_synchronize(const struct harness *harness)
{
    watchdog_progress();
    harness_barrier(harness);
    harness_barrier(harness);
}

void harness_broadcast(const struct harness *harness, void *data, size_t bytes)
{
    cli_require(tutti_broadcast(harness->comm, data, data, bytes, TUTTI_UINT8, 0, NULL));
}

void *harness_gather(const struct harness *harness, const void *mine, size_t bytes)
{
    void *all = cli_alloc((size_t)harness->size, bytes);
    watchdog_progress();
    cli_require(tutti_all_gather(harness->comm, mine, all, bytes, TUTTI_UINT8, NULL));
    return all;
}

/* Not an all-reduce: the verdict on the library's reductions must not pass through one. */
struct spread harness_spread(const struct harness *harness, double mine)
{
    double *all = harness_gather(harness, &mine, sizeof mine);
    struct spread spread = {all[0], all[0], all[0], 0};
    for (int i = 0; i < harness->size; i++) {
        spread.least = fmin(spread.least, all[i]);
        spread.greatest = fmax(spread.greatest, all[i]);
        spread.sum += all[i];
    }
    free(all);
    return spread;
}
