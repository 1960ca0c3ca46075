/* What a chooser is made from: the settings, the plans and the table that they name, and the tuner plugin. */
#include <assert.h>
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "base/settings.h"
#include "plan/handle.h"
#include "plan/lower.h"
#include "plan/read.h"
#include "plan/switched.h"
#include "select/choice.h"
#include "select/tuner.h"

/* ---- Lists of words ---- */

/* The ways come first, then the generators, and then the other words of NCCL, RCCL and MSCCL. */
enum { WORD_MESH = FIRST_LOADED_WAY + GENERATOR_COUNT, WORD_PAT, WORD_NVLS, WORD_MSCCL, WORD_UNUSED, WORD_COUNT };
static_assert(WORD_COUNT <= 32, "each has a bit");

static unsigned ways_of_word(const char *const *words, int word, tutti_collective collective)
{
    if (word != WORD_PAT)
        return ways_named(words[word]);
    return collective == TUTTI_ALL_GATHER || collective == TUTTI_REDUCE_SCATTER ? ways_of(GENERATOR_BRUCK) : 0;
}

static tutti_status read_algorithms(struct chooser *chooser)
{
    const char *words[WORD_COUNT] = {[WORD_MESH] = "mesh",
                                     [WORD_PAT] = "PAT",
                                     [WORD_NVLS] = "NVLS",
                                     [WORD_MSCCL] = "MSCCL",
                                     [WORD_UNUSED] = "NVLSTree, CollNet, CollNetDirect, CollNetChain"};
    for (int i = 0; i < WORD_MESH; i++)
        words[i] = i < FIRST_LOADED_WAY ? way_name(i) : generator_name(i - FIRST_LOADED_WAY);
    uint32_t allowed[COLLECTIVE_COUNT];
    tutti_status status = setting_choices(SETTING_ALGO, words, WORD_COUNT, allowed);
    for (int collective = 0; status == TUTTI_OK && collective < COLLECTIVE_COUNT; collective++) {
        /* After a ^, the words that were written are those that are missing. */
        const bool inverted = __builtin_popcount(allowed[collective]) > WORD_COUNT / 2;
        unsigned named = 0;
        for (int i = 0; i < WORD_COUNT; i++)
            if ((allowed[collective] >> i & 1) != inverted)
                named |= ways_of_word(words, i, collective);
        chooser->nvls_allowed |= (allowed[collective] >> WORD_NVLS & 1) << collective;
        chooser->plans_allowed |= (allowed[collective] >> WORD_MSCCL & 1) << collective;
        chooser->algorithms[collective] = inverted ? BUILT_IN_WAYS & ~named : named;
    }

    /* Inference servers set allreduce:tree to get sums that do not depend on the size. */
    if (status == TUTTI_OK && allowed[TUTTI_ALL_REDUCE] == 1U << (FIRST_LOADED_WAY + GENERATOR_TREE) &&
        setting_names_collective(SETTING_ALGO, TUTTI_ALL_REDUCE)) {
        chooser->algorithms[TUTTI_ALL_REDUCE] = BUILT_IN_WAYS;
        chooser->one_order = true;
    }
    chooser->algorithms[TUTTI_BARRIER] |= chooser->algorithms[TUTTI_BARRIER] & MESH_WAYS ? 0 : MESH_WAYS;
    chooser->algorithms[TUTTI_BARRIER] |= ways_of(GENERATOR_RAIL_TREE);
    return status;
}

static tutti_status read_protocols(struct chooser *chooser)
{
    static const char *const words[] = {"Simple", "LL", "LL128"};
    uint32_t allowed[COLLECTIVE_COUNT];
    tutti_status status = setting_choices(SETTING_PROTO, words, sizeof words / sizeof *words, allowed);
    for (int collective = 0; status == TUTTI_OK && collective < COLLECTIVE_COUNT; collective++)
        chooser->protocols[collective] =
            (allowed[collective] & 1 ? STAGED_WAYS : 0) | (allowed[collective] > 1 ? BUILT_IN_WAYS & ~STAGED_WAYS : 0);
    return status;
}

/* ---- Plans ---- */

static tutti_status add_entry(struct chooser *chooser, struct loaded_plan **entry)
{
    if (chooser->loaded_count == MAX_LOADED_PLANS)
        return fail(TUTTI_ERROR_USAGE, "a communicator can load at most %d plans", MAX_LOADED_PLANS);
    struct loaded_plan **list = reallocarray(chooser->loaded, chooser->loaded_count + 1, sizeof *list);
    chooser->loaded = list ? list : chooser->loaded;
    if (!list || !(*entry = calloc(1, sizeof **entry)))
        return fail_system("cannot allocate a plan");
    list[chooser->loaded_count++] = *entry;
    return TUTTI_OK;
}

static void drop_entry(struct chooser *chooser, int place)
{
    struct loaded_plan **at = &chooser->loaded[place];
    tutti_plan_destroy((*at)->source);
    plan_clear(&(*at)->direct);
    free((*at)->switched);
    free(*at);
    memmove(at, at + 1, (--chooser->loaded_count - place) * sizeof *at);
}

static tutti_status fill_entry(const struct chooser *chooser, const tutti_plan *plan, struct loaded_plan *entry)
{
    const struct domain *domain = &chooser->domain;
    const struct plan *source = &plan->plan;
    if (plan->declined)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s is declined: %s", source->name, plan->declined);
    if (source->needs_switch && !chooser->has_switch)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s is declined: it needs switch channels (NVLS), which these ranks lack",
                    source->name);
    tutti_status status = plan_lower(source, &plan->graph, domain->max_blocks * domain->block_teams, &entry->direct);
    if (status == TUTTI_OK && source->needs_switch)
        status = switched_compile(source, &entry->switched);
    if (status != TUTTI_OK)
        return status;
    /* Its file does not say where the ranks lie, so the model assumes the worst. */
    if (chooser->cluster.domains > 1) {
        struct outline *outline = &entry->direct.outline;
        outline->remote_hops = outline->hops;
        outline->remote_sent = outline->sent;
    }
    if (source->needs_switch && !entry->switched)
        log_alert("%s is too large for the switch's kernel, so it runs with plain loads and stores", source->name);
    if (entry->direct.ranks_differ)
        log_alert("the ranks of %s reduce one chunk in different orders, so floating results may differ between them",
                  source->name);
    entry->hash = plan->hash;
    for (int staged = 0; staged < 2; staged++)
        snprintf(entry->way_names[staged], sizeof entry->way_names[staged], "%s-%s", source->name,
                 staged ? "staged" : "packets");
    log_info(LOG_INIT | LOG_TUNING, "MSCCL: loaded plan %s: %s on %d ranks for %" PRIu64 " to %" PRIu64 " Bytes",
             source->path ? source->path : source->name, collective_log_name(source->collective), source->ranks,
             source->min_bytes, source->max_bytes);
    return TUTTI_OK;
}

tutti_status chooser_add_plan(struct chooser *chooser, const tutti_plan *plan, bool offered, int *place)
{
    if (plan->plan.ranks != chooser_ranks(chooser))
        return fail(TUTTI_ERROR_ARGUMENT, "%s is for %d ranks, but the communicator has %d", plan->plan.name,
                    plan->plan.ranks, chooser_ranks(chooser));
    for (*place = 0; *place < chooser->loaded_count; ++*place)
        if (chooser->loaded[*place]->hash == plan->hash &&
            strcmp(chooser->loaded[*place]->direct.name, plan->plan.name) == 0)
            break;
    struct loaded_plan *entry = NULL;
    tutti_status status = *place < chooser->loaded_count ? TUTTI_OK : add_entry(chooser, &entry);
    if (entry && (status = fill_entry(chooser, plan, entry)) != TUTTI_OK)
        drop_entry(chooser, *place);
    if (status == TUTTI_OK && offered) {
        chooser->loaded[*place]->offered = true;
        chooser_forget(chooser);
    }
    return status;
}

/* A job has communicators of many sizes, so there that is no cause for a warning. */
static void pass_over(const struct chooser *chooser, const char *kind, const char *path, int own, int ranks)
{
    if (chooser->is_model)
        log_alert("The %s %s is for %d ranks, not %d", kind, path, own, ranks);
    else
        log_info(LOG_TUNING, "The %s %s is for %d ranks, not %d", kind, path, own, ranks);
}

/* A faulty file fails the communicator. One that is sound but of no use here does not. */
static tutti_status read_plan(struct chooser *chooser, const char *path, int ranks)
{
    struct plan plan = {0};
    tutti_plan *checked = NULL;
    struct loaded_plan *entry = NULL;
    tutti_status status = plan_read_file(path, &plan);
    if (status == TUTTI_OK && plan.ranks != ranks)
        pass_over(chooser, "plan", path, plan.ranks, ranks);
    else if (status == TUTTI_OK)
        status = plan_adopt(&plan, &checked);
    plan_clear(&plan);
    if (checked && (status = add_entry(chooser, &entry)) == TUTTI_OK) {
        entry->source = checked;
        entry->offered = true;
        chooser->plans_hash = hash_mix(chooser->plans_hash, checked->hash);
    } else {
        tutti_plan_destroy(checked);
    }
    if (status == TUTTI_ERROR_UNSUPPORTED)
        log_alert("Tutti declines %s", tutti_last_error());
    return status == TUTTI_ERROR_UNSUPPORTED ? TUTTI_OK : status;
}

static tutti_status read_listed_plans(struct chooser *chooser, const char *list, int ranks)
{
    tutti_status status = TUTTI_OK;
    for (const char *end; status == TUTTI_OK && *(list += strspn(list, ":")); list = end) {
        char path[PATH_MAX];
        end = strchrnul(list, ':');
        snprintf(path, sizeof path, "%.*s", (int)(end - list), list);
        status = read_plan(chooser, path, ranks);
    }
    return status;
}

static int is_plan_file(const struct dirent *entry)
{
    const char *ending = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && entry->d_type != DT_DIR && ending &&
           (strcasecmp(ending, ".xml") == 0 || strcasecmp(ending, ".json") == 0);
}

/* Not by the locale, which ranks may differ in. */
static int compare_names(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

static tutti_status read_folder(struct chooser *chooser, const char *folder, int ranks)
{
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_plan_file, compare_names);
    tutti_status status = count < 0 ? fail_system("MSCCL_ALGO_DIR: cannot list %.400s", folder) : TUTTI_OK;
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        status = status == TUTTI_OK ? read_plan(chooser, path, ranks) : status;
        free(entries[i]);
    }
    free(entries);
    return status;
}

/* ---- The table ---- */

static void drop_table(struct chooser *chooser)
{
    free(chooser->table.rows);
    chooser->table = (struct tuning_table){0};
}

/* A table only saves time, so one that cannot be used is no error. */
static void read_table(struct chooser *chooser, const char *path, int ranks)
{
    if (table_read(path, &chooser->table) != TUTTI_OK) {
        log_alert("Tutti ignores TUTTI_TUNING_FILE: %s", tutti_last_error());
        drop_table(chooser);
    } else if (chooser->table.ranks != ranks) {
        pass_over(chooser, "tuning table", path, chooser->table.ranks, ranks);
        chooser->table.count = 0;
    }
    const struct tuning_row *rows = chooser->table.rows;
    size_t known = 0;
    while (known < chooser->table.count && rows[known].way >= 0 && rows[known].collective != NO_COLLECTIVE)
        known++;
    if (known < chooser->table.count)
        log_alert("Choice %zu of the tuning table %s names an unknown collective or algorithm: the model decides there",
                  known + 1, path);
}

static void name_processor(char *name, int bytes)
{
    char line[256];
    FILE *file = fopen("/proc/cpuinfo", "re");
    snprintf(name, bytes, "a CPU");
    while (file && fgets(line, sizeof line, file)) {
        const char *colon = strstr(line, ": ");
        if (colon && (strncmp(line, "model name", 10) == 0 || strncmp(line, "CPU part", 8) == 0)) {
            snprintf(name, bytes, "%.*s", (int)strcspn(colon + 2, "\n"), colon + 2);
            break;
        }
    }
    if (file)
        fclose(file);
}

void describe_hardware(const struct domain *domain, const struct device *device, char text[HARDWARE_BYTES])
{
    char name[HARDWARE_BYTES / 2];
    if (domain->link == LINK_HOST_MEMORY)
        name_processor(name, sizeof name);
    else
        snprintf(name, sizeof name, "%s", device ? device->model : "GPUs");
    static const char *const networks[] = {
        [NETWORK_NONE] = "", [NETWORK_RDMA] = " and RDMA", [NETWORK_TCP] = " and TCP"};
    snprintf(text, HARDWARE_BYTES, "%s, over %s%s", name, link_name(domain->link), networks[domain->network]);
}

static void match_table(struct chooser *chooser, const struct device *device)
{
    char hardware[HARDWARE_BYTES];
    const char *path = setting_text(SETTING_TUNING_FILE);
    describe_hardware(&chooser->domain, device, hardware);
    if (strcmp(hardware, chooser->table.hardware) == 0) {
        log_info(LOG_INIT | LOG_TUNING, "Tuning table %s: %zu rows in use", path, chooser->table.count);
        return;
    }
    log_alert(
        "Tutti ignores the tuning table %s: it is from other hardware (%s), and this is %s; run `tutti tune` here",
        path, chooser->table.hardware, hardware);
    drop_table(chooser);
}

/* ---- The whole ---- */

static void list_terms(struct chooser *chooser)
{
    uint64_t algorithms = hash_mix(chooser->nvls ? chooser->nvls_allowed : 0, (uint64_t)chooser->plans_allowed << 16);
    uint64_t protocols = 0, tuner = 0;
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
        algorithms = hash_mix(algorithms, chooser->algorithms[collective]);
        protocols = hash_mix(protocols, chooser->protocols[collective]);
    }
    const char *plugin = setting_text(SETTING_TUNER_PLUGIN);
    for (const char *letter = plugin && strcasecmp(plugin, "none") != 0 ? basename(plugin) : ""; *letter; letter++)
        tuner = hash_mix(tuner, (unsigned char)*letter);
    const struct term_of_choice terms[] = {
        {"NCCL_NVLS_ENABLE", chooser->nvls},
        {"NCCL_ALGO", algorithms},
        {"NCCL_PROTO", protocols},
        {"NCCL_TUNER_PLUGIN", tuner},
        {"TUTTI_TUNING_FILE", setting_path(SETTING_TUNING_FILE) != NULL},
        {"TUTTI_REPRODUCIBLE", chooser->one_order},
        {"RCCL_MSCCL_FORCE_ENABLE", chooser->plans_first},
        {"RCCL_MSCCLPP_ENABLE", chooser->mesh_is_off},
        {"RCCL_MSCCLPP_THRESHOLD", chooser->mesh_limit},
    };
    static_assert(sizeof terms == sizeof chooser->terms, "each has its place");
    memcpy(chooser->terms, terms, sizeof terms);
}

tutti_status chooser_read_settings(struct chooser *chooser, int ranks)
{
    const int64_t threshold = setting_integer(SETTING_MSCCLPP_THRESHOLD);
    const char *files = setting_path(SETTING_MSCCL_FILES), *folder = setting_path(SETTING_MSCCL_DIR);
    const char *table = setting_path(SETTING_TUNING_FILE);
    const bool loads = ranks > 1 && setting_integer(SETTING_MSCCL_ENABLE);
    chooser->mesh_limit = threshold < 0 ? UINT64_MAX : (uint64_t)threshold;
    chooser->mesh_is_off = !setting_integer(SETTING_MSCCLPP_ENABLE);
    chooser->one_order = setting_integer(SETTING_REPRODUCIBLE);
    chooser->plans_first = setting_integer(SETTING_MSCCL_FORCE);
    if (setting_integer(SETTING_NVLS_ENABLE) == 1)
        chooser->nvls = getenv("TUTTI_TEST_NVLS") ? NVLS_EMULATED : NVLS_ON;
    tutti_status status = read_algorithms(chooser);
    if (status == TUTTI_OK)
        status = read_protocols(chooser);
    if (status == TUTTI_OK && loads && files)
        status = read_listed_plans(chooser, files, ranks);
    if (status == TUTTI_OK && loads && folder)
        status = read_folder(chooser, folder, ranks);
    if (status == TUTTI_OK && ranks > 1 && table)
        read_table(chooser, table, ranks);
    list_terms(chooser);
    return status;
}

tutti_status chooser_start(struct chooser *chooser, const struct device *device, uint64_t comm_hash)
{
    chooser->one_domain[1] = chooser->domain.size;
    if (!chooser->cluster.domains)
        chooser->cluster = (struct cluster){1, chooser->one_domain};
    for (int place = 0; place < chooser->loaded_count;) {
        struct loaded_plan *entry = chooser->loaded[place];
        tutti_status status = fill_entry(chooser, entry->source, entry);
        tutti_plan_destroy(entry->source);
        entry->source = NULL;
        if (status == TUTTI_OK) {
            place++;
        } else if (status == TUTTI_ERROR_UNSUPPORTED) {
            log_alert("%s", tutti_last_error());
            drop_entry(chooser, place);
        } else {
            return status;
        }
    }
    if (chooser->table.count)
        match_table(chooser, device);
    if (chooser_ranks(chooser) > 1)
        chooser->tuner = tuner_open(chooser->cluster, comm_hash);
    return TUTTI_OK;
}

struct advisers chooser_advisers(const struct chooser *chooser)
{
    uint64_t hash = 0;
    for (const struct tuning_row *row = chooser->table.rows; row && row < chooser->table.rows + chooser->table.count;
         row++)
        hash = hash_mix(hash_mix(hash_mix(hash, row->min_bytes), row->max_bytes),
                        (uint64_t)row->collective << 32 | (uint32_t)row->way) |
               1;
    return (struct advisers){hash, chooser->tuner != NULL};
}

tutti_status chooser_keep_advisers(struct chooser *chooser, const struct advisers *all)
{
    for (int rank = 0; rank < chooser_ranks(chooser); rank++) {
        if (chooser->table.count && !all[rank].table) {
            log_alert("Tutti ignores TUTTI_TUNING_FILE, as rank %d cannot use it and all must choose alike", rank);
            drop_table(chooser);
        }
        if (chooser->tuner && !all[rank].tuner) {
            log_alert("Tutti ignores NCCL_TUNER_PLUGIN, as rank %d cannot use it and all must choose alike", rank);
            tuner_close(chooser->tuner);
            chooser->tuner = NULL;
        }
    }
    for (int rank = 1; chooser->table.count && rank < chooser_ranks(chooser); rank++)
        if (all[rank].table != all[0].table)
            return fail(TUTTI_ERROR_MISMATCH, "rank %d and rank 0 have different tables in TUTTI_TUNING_FILE", rank);
    return TUTTI_OK;
}

void chooser_close(struct chooser *chooser)
{
    while (chooser->loaded_count)
        drop_entry(chooser, chooser->loaded_count - 1);
    free(chooser->loaded);
    drop_table(chooser);
    tuner_close(chooser->tuner);
}
