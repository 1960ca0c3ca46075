#include "select/selector.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "algo/plan_set.h"
#include "base/settings.h"
#include "bootstrap/gather.h"
#include "plan/handle.h"
#include "plan/read.h"
#include "select/select.h"
#include "select/tuner.h"

enum { CACHE_BITS = 5 };

/* All that selection reads of a call. */
struct cache_entry {
    uint64_t size; /* with the collective; 0 in an empty entry */
    uint64_t rest; /* the root or the epilogue's hidden size, the type and the operator */
    struct constraints constraints;
    struct choice choice;
};

struct selector {
    struct machine *machine;
    struct policy policy;
    bool is_model;
    tutti_plan **files; /* the settings' plans, until the start loads them */
    int file_count;
    uint32_t logged; /* the collectives for which the log has said that a forced choice was passed over */
    struct cache_entry cache[1 << CACHE_BITS];
};

/* ---- The settings' plans ---- */

/* A job has communicators of many sizes, so there that is no cause for a warning. */
static void pass_over(const struct selector *selector, const char *kind, const char *path, int own, int ranks)
{
    if (selector->is_model)
        log_alert("The %s %s is for %d ranks, not %d", kind, path, own, ranks);
    else
        log_info(LOG_TUNING, "The %s %s is for %d ranks, not %d", kind, path, own, ranks);
}

static void drop_files(struct selector *selector)
{
    while (selector->file_count)
        plan_destroy(selector->files[--selector->file_count]);
    free(selector->files);
    selector->files = NULL;
}

/* A faulty file fails the communicator. One that is sound but of no use here does not. */
static tutti_status read_plan(struct selector *selector, const char *path, int ranks)
{
    tutti_plan **files = reallocarray(selector->files, selector->file_count + 1, sizeof *files);
    if (!files)
        return fail_system("cannot allocate a plan");
    selector->files = files;
    struct plan plan = {0};
    tutti_status status = plan_read_file(path, &plan);
    if (status == TUTTI_OK && plan.ranks != ranks)
        pass_over(selector, "plan", path, plan.ranks, ranks);
    else if (status == TUTTI_OK && (status = plan_adopt(&plan, &files[selector->file_count])) == TUTTI_OK)
        selector->file_count++;
    plan_clear(&plan);
    if (status == TUTTI_ERROR_UNSUPPORTED)
        log_alert("Tutti declines %s", tutti_last_error());
    return status == TUTTI_ERROR_UNSUPPORTED ? TUTTI_OK : status;
}

static tutti_status read_listed_plans(struct selector *selector, const char *list, int ranks)
{
    tutti_status status = TUTTI_OK;
    for (const char *end; status == TUTTI_OK && *(list += strspn(list, ":")); list = end) {
        char path[PATH_MAX];
        end = strchrnul(list, ':');
        snprintf(path, sizeof path, "%.*s", (int)(end - list), list);
        status = read_plan(selector, path, ranks);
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

static tutti_status read_folder(struct selector *selector, const char *folder, int ranks)
{
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_plan_file, compare_names);
    tutti_status status = count < 0 ? fail_system("MSCCL_ALGO_DIR: cannot list %.400s", folder) : TUTTI_OK;
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        status = status == TUTTI_OK ? read_plan(selector, path, ranks) : status;
        free(entries[i]);
    }
    free(entries);
    return status;
}

/* ---- The table ---- */

/* A table only saves time, so one that cannot be used is no error. */
static void read_table(struct selector *selector, const char *path, int ranks)
{
    struct tuning_table *table = &selector->policy.table;
    if (table_read(path, table) != TUTTI_OK) {
        log_alert("Tutti ignores TUTTI_TUNING_FILE: %s", tutti_last_error());
        table_clear(table);
    } else if (table->ranks != ranks) {
        pass_over(selector, "tuning table", path, table->ranks, ranks);
        table_clear(table);
    }
    size_t known = 0;
    while (known < table->count && table->rows[known].id >= 0 && table->rows[known].collective != NO_COLLECTIVE)
        known++;
    if (known < table->count)
        log_alert("Choice %zu of the tuning table %s names an unknown collective or algorithm: the model decides there",
                  known + 1, path);
}

static void match_table(struct selector *selector, const struct device *device)
{
    char hardware[HARDWARE_BYTES];
    const char *path = setting_text(SETTING_TUNING_FILE);
    table_name_hardware(&selector->machine->domain, device, hardware);
    if (strcmp(hardware, selector->policy.table.hardware) == 0) {
        log_info(LOG_INIT | LOG_TUNING, "Tuning table %s: %zu rows in use", path, selector->policy.table.count);
        return;
    }
    log_alert(
        "Tutti ignores the tuning table %s: it is from other hardware (%s), and this is %s; run `tutti tune` here",
        path, selector->policy.table.hardware, hardware);
    table_clear(&selector->policy.table);
}

/* ---- Life ---- */

tutti_status selector_create(struct machine *machine, int ranks, bool is_model, struct selector **created)
{
    struct selector *selector = *created = calloc(1, sizeof *selector);
    if (!selector)
        return fail_system("cannot allocate a selector");
    selector->machine = machine;
    selector->is_model = is_model;
    const char *files = setting_path(SETTING_MSCCL_FILES), *folder = setting_path(SETTING_MSCCL_DIR);
    const char *table = setting_path(SETTING_TUNING_FILE);
    const bool loads = ranks > 1 && setting_integer(SETTING_MSCCL_ENABLE);
    tutti_status status = plan_set_create(&machine->plans);
    if (status == TUTTI_OK)
        status = policy_read(&selector->policy, machine);
    if (status == TUTTI_OK && loads && files)
        status = read_listed_plans(selector, files, ranks);
    if (status == TUTTI_OK && loads && folder)
        status = read_folder(selector, folder, ranks);
    if (status == TUTTI_OK && ranks > 1 && table)
        read_table(selector, table, ranks);
    return status;
}

tutti_status selector_start(struct selector *selector, const struct device *device, uint64_t comm_hash)
{
    for (int i = 0; i < selector->file_count; i++) {
        const tutti_status status = selector_offer_plan(selector, selector->files[i]);
        if (status == TUTTI_ERROR_UNSUPPORTED)
            log_alert("%s", tutti_last_error());
        else if (status != TUTTI_OK)
            return status;
    }
    drop_files(selector);
    if (selector->policy.table.count)
        match_table(selector, device);
    if (machine_ranks(selector->machine) > 1)
        selector->policy.tuner = tuner_open(selector->machine->cluster, comm_hash);
    return TUTTI_OK;
}

void selector_destroy(struct selector *selector)
{
    if (!selector)
        return;
    drop_files(selector);
    table_clear(&selector->policy.table);
    tuner_close(selector->policy.tuner);
    plan_set_destroy(selector->machine->plans);
    free(selector);
}

/* ---- Making sure that all ranks choose alike ---- */

/* In the order of a digest. */
static const char *const shared_settings[SHARED_SETTINGS] = {
    "NCCL_NVLS_ENABLE",        "NCCL_ALGO",           "NCCL_PROTO",
    "NCCL_TUNER_PLUGIN",       "TUTTI_TUNING_FILE",   "TUTTI_REPRODUCIBLE",
    "RCCL_MSCCL_FORCE_ENABLE", "RCCL_MSCCLPP_ENABLE", "RCCL_MSCCLPP_THRESHOLD",
    "NCCL_CROSS_NIC"};

struct selector_digest selector_digest(const struct selector *selector)
{
    const struct policy *policy = &selector->policy;
    const struct machine *machine = selector->machine;
    uint64_t algorithms = hash_mix(machine->nvls ? policy->nvls_allowed : 0, (uint64_t)policy->plans_allowed << 16);
    uint64_t protocols = 0, tuner = 0, plans = 0;
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
        algorithms = hash_mix(algorithms, policy->algorithms[collective]);
        protocols = hash_mix(protocols, policy->protocols[collective]);
    }
    const char *plugin = setting_text(SETTING_TUNER_PLUGIN);
    for (const char *character = plugin && strcasecmp(plugin, "none") != 0 ? basename(plugin) : ""; *character;
         character++)
        tuner = hash_mix(tuner, (unsigned char)*character);
    for (int i = 0; i < selector->file_count; i++)
        plans = hash_mix(plans, selector->files[i]->hash);
    return (struct selector_digest){{machine->nvls, algorithms, protocols, tuner,
                                     setting_path(SETTING_TUNING_FILE) != NULL, machine->one_order, policy->plans_first,
                                     policy->mesh_is_off, policy->mesh_limit, policy->cross_rails},
                                    plans};
}

tutti_status selector_compare(const struct selector_digest *first, const struct selector_digest *other, int rank)
{
    if (other->plans != first->plans)
        return fail(
            TUTTI_ERROR_MISMATCH,
            "rank %d and rank 0 loaded different plans (see MSCCL_ALGO_DIR, MSCCL_XML_FILES and RCCL_MSCCL_ENABLE)",
            rank);
    for (int i = 0; i < SHARED_SETTINGS; i++)
        if (other->settings[i] != first->settings[i])
            return fail(TUTTI_ERROR_MISMATCH, "rank %d and rank 0 differ in %s", rank, shared_settings[i]);
    return TUTTI_OK;
}

tutti_status selector_agree(struct selector *selector, struct bootstrap *bootstrap, tutti_status status,
                            struct deadline deadline)
{
    struct policy *policy = &selector->policy;
    const int ranks = machine_ranks(selector->machine);
    struct {
        uint64_t table, tuner; /* each is 0 unless it is in use */
    } mine = {table_hash(&policy->table), policy->tuner != NULL}, *all;
    all = gather_all(bootstrap, ranks, &mine, sizeof mine, deadline, &status);
    for (int rank = 0; all && rank < ranks; rank++) {
        if (policy->table.count && !all[rank].table) {
            log_alert("Tutti ignores TUTTI_TUNING_FILE, as rank %d cannot use it and all must choose alike", rank);
            table_clear(&policy->table);
        }
        if (policy->tuner && !all[rank].tuner) {
            log_alert("Tutti ignores NCCL_TUNER_PLUGIN, as rank %d cannot use it and all must choose alike", rank);
            tuner_close(policy->tuner);
            policy->tuner = NULL;
        }
    }
    for (int rank = 1; status == TUTTI_OK && policy->table.count && rank < ranks; rank++)
        if (all[rank].table != all[0].table)
            status = fail(TUTTI_ERROR_MISMATCH, "rank %d and rank 0 have different tables in TUTTI_TUNING_FILE", rank);
    free(all);
    return status;
}

/* ---- Choosing ---- */

static void log_passed_over(struct selector *selector, const struct call *call, const struct choice *choice)
{
    if (selector->logged >> call->collective & 1 || machine_ranks(selector->machine) == 1)
        return;
    selector->logged |= 1U << call->collective;
    log_info(LOG_ENV | LOG_TUNING, "The forced algorithm or protocol cannot serve %s of %zu bytes: falling back to %s",
             collective_log_name(call->collective), (size_t)larger_buffer(selector->machine, call),
             choice_name(choice));
}

bool selector_choose(struct selector *selector, const struct call *call, struct choice *choice)
{
    /* There is nothing to weigh for these, and their many sizes would displace the collectives'. */
    if (call_is_messages(call))
        return select_algorithm(&selector->policy, selector->machine, call, choice);

    const uint64_t size = call->bytes << 8 | (call->collective + 1);
    const uint64_t rest = (uint64_t)(call->root + call->norm.hidden) << 16 | call->type << 8 | call->op;
    const uint64_t demands = (uint64_t)call->constraints.blocks << 56 | call->constraints.forced.end << 4;
    const uint64_t hash = (size + (rest << 32) + demands) * UINT64_C(0x9e3779b97f4a7c15);
    struct cache_entry *entry = &selector->cache[hash >> (64 - CACHE_BITS)];
    if (entry->size != size || entry->rest != rest ||
        memcmp(&entry->constraints, &call->constraints, sizeof entry->constraints) != 0) {
        *entry = (struct cache_entry){size, rest, .constraints = call->constraints};
        if (select_algorithm(&selector->policy, selector->machine, call, &entry->choice) && entry->choice.passed_over &&
            entry->choice.algorithm != &nvls_algorithm)
            log_passed_over(selector, call, &entry->choice);
    }
    *choice = entry->choice;
    return choice->algorithm != NULL;
}

tutti_status selector_offer_plan(struct selector *selector, const tutti_plan *plan)
{
    memset(selector->cache, 0, sizeof selector->cache);
    return plan_set_add(selector->machine, plan, true, &(struct id_range){0});
}

const struct policy *selector_policy(const struct selector *selector)
{
    return &selector->policy;
}
