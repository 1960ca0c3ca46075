#include "select/tuner.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "base/settings.h"

/* ---- NCCL's interface ---- */

enum { OLDEST_VERSION = 2, NEWEST_VERSION = 6, ROWS = 7, COLUMNS = 3 };

/* The generator of each of its algorithms, and whether each of its protocols is staged. The mesh has no row. */
static const int row_generators[ROWS] = {GENERATOR_TREE, GENERATOR_RING, -1, -1, -1, -1, GENERATOR_BRUCK};
static const bool column_is_staged[COLUMNS] = {false, false, true};

/* It consults a tuner only for these. */
static const tutti_collective functions[] = {TUTTI_BROADCAST, TUTTI_REDUCE, TUTTI_ALL_GATHER, TUTTI_REDUCE_SCATTER,
                                             TUTTI_ALL_REDUCE};

typedef void logger(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

struct domain_info {
    int count, smallest, largest;
};

/* The constants of NCCL's own model, which a plugin may overwrite. Ours has no use for them. */
struct constants {
    double latencies[4][ROWS][COLUMNS], bandwidths[5][4][3];
};

struct plugin {
    const char *name;
    union {
        int (*v2)(size_t ranks, size_t nodes, logger *log, void **context);
        int (*v5)(void **context, uint64_t id, size_t ranks, size_t nodes, logger *log, struct domain_info *domains,
                  struct constants *constants);
    } init;
    union {
        int (*v2)(void *context, int function, size_t bytes, int collnet, int nvls, int calls, int *row, int *column,
                  int *channels);
        int (*v3)(void *context, int function, size_t bytes, int calls, float **costs, int rows, int columns,
                  int *channels);
        int (*v4)(void *context, int function, size_t bytes, int calls, float **costs, int rows, int columns,
                  int registered, int *channels);
    } advise;
    int (*finalize)(void *context);
};

/* ---- Ours ---- */

struct tuner {
    const struct plugin *plugin;
    int version;
    void *context;
    struct domain_info domains;
    struct constants constants;
};

/* The library stays loaded: it may have left threads or handlers behind. */
static bool find_plugin(const char *name, struct tuner *tuner)
{
    char word[PATH_MAX], cause[STATUS_TEXT_BYTES / 2];
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    snprintf(cause, sizeof cause, "%s", library ? "" : dlerror());
    snprintf(word, sizeof word, "libnccl-tuner-%s.so", name);
    library = library ? library : dlopen(word, RTLD_NOW | RTLD_LOCAL);
    for (tuner->version = NEWEST_VERSION; library && tuner->version >= OLDEST_VERSION; tuner->version--) {
        snprintf(word, sizeof word, "ncclTunerPlugin_v%d", tuner->version);
        if ((tuner->plugin = dlsym(library, word)))
            return true;
    }
    log_alert("Tutti ignores NCCL_TUNER_PLUGIN=%.200s: %s", name,
              library ? "it has none of ncclTunerPlugin_v2 to _v6" : cause);
    return false;
}

static bool start_plugin(struct tuner *tuner, struct cluster cluster, uint64_t comm_hash)
{
    const size_t ranks = cluster.firsts[cluster.domains];
    tuner->domains = (struct domain_info){cluster.domains, INT_MAX, 0};
    for (int i = 0; i < cluster.domains; i++) {
        tuner->domains.smallest = (int)least(tuner->domains.smallest, cluster.firsts[i + 1] - cluster.firsts[i]);
        tuner->domains.largest = (int)greatest(tuner->domains.largest, cluster.firsts[i + 1] - cluster.firsts[i]);
    }
    const struct plugin *plugin = tuner->plugin;
    const int result = tuner->version >= 5 ? plugin->init.v5(&tuner->context, comm_hash, ranks, cluster.domains,
                                                             log_relay, &tuner->domains, &tuner->constants)
                                           : plugin->init.v2(ranks, cluster.domains, log_relay, &tuner->context);
    if (result != 0)
        log_alert("Tutti ignores the tuner plugin %.200s: its init failed with %d", plugin->name, result);
    else
        log_info(LOG_INIT | LOG_TUNING, "TUNER/Plugin: Using %s (v%d)", plugin->name, tuner->version);
    return result == 0;
}

struct tuner *tuner_open(struct cluster cluster, uint64_t comm_hash)
{
    const char *name = setting_text(SETTING_TUNER_PLUGIN);
    struct tuner *tuner = name && strcasecmp(name, "none") != 0 ? calloc(1, sizeof *tuner) : NULL;
    if (tuner && find_plugin(name, tuner) && start_plugin(tuner, cluster, comm_hash))
        return tuner;
    free(tuner);
    return NULL;
}

void tuner_close(struct tuner *tuner)
{
    if (tuner && tuner->plugin->finalize)
        tuner->plugin->finalize(tuner->context);
    free(tuner);
}

static int consult(const struct tuner *tuner, int function, uint64_t bytes, float costs[ROWS][COLUMNS], int *channels)
{
    const struct plugin *plugin = tuner->plugin;
    if (tuner->version >= 4)
        return plugin->advise.v4(tuner->context, function, bytes, 1, (float **)costs, ROWS, COLUMNS, 0, channels);
    if (tuner->version == 3)
        return plugin->advise.v3(tuner->context, function, bytes, 1, (float **)costs, ROWS, COLUMNS, channels);
    int row = -1, column = -1;
    const int result = plugin->advise.v2(tuner->context, function, bytes, 0, 0, 1, &row, &column, channels);
    if (row >= 0 && row < ROWS && column >= 0 && column < COLUMNS)
        costs[row][column] = 0;
    return result;
}

/* A plugin chooses by lowering a cost, or by raising that of our choice. */
struct advice tuner_advise(struct tuner *tuner, tutti_collective collective, uint64_t bytes,
                           const float times[FIRST_LOADED_ID], int id)
{
    const int count = sizeof functions / sizeof *functions;
    int function = 0, ids[ROWS * COLUMNS];
    while (function < count && functions[function] != collective)
        function++;
    float costs[ROWS][COLUMNS];
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        ids[i] =
            row_generators[i / COLUMNS] < 0 ? -1 : id_of(row_generators[i / COLUMNS], column_is_staged[i % COLUMNS]);
        costs[i / COLUMNS][i % COLUMNS] = ids[i] < 0 ? -1 : times[ids[i]];
    }
    struct advice advice = {id, 0};
    if (function == count || consult(tuner, function, bytes, costs, &advice.blocks) != 0)
        return (struct advice){id, 0};
    bool displaced = false;
    for (int i = 0; i < ROWS * COLUMNS; i++)
        displaced |= ids[i] == id && costs[i / COLUMNS][i % COLUMNS] != times[id];
    float least_cost = displaced ? __builtin_inff() : times[id];
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        const float cost = costs[i / COLUMNS][i % COLUMNS];
        if (ids[i] >= 0 && times[ids[i]] >= 0 && cost >= 0 && cost < least_cost &&
            (displaced || cost != times[ids[i]])) {
            least_cost = cost;
            advice.id = ids[i];
        }
    }
    return advice;
}
