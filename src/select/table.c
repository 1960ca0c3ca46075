#include "select/table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "algo/ids.h"
#include "plan/document.h"
#include "plan/handle.h"
#include "plan/read.h"

/* A row that names what this release lacks is left to the cost model. */
static void read_rows(struct document *d, struct tuning_table *table)
{
    const uint64_t version = get_number(d, d->root, "tutti_tuning", 1, INT32_MAX);
    if (version > TUNING_VERSION)
        document_fail(d, d->root, "it has version %d, and this release reads up to %d", (int)version, TUNING_VERSION);
    snprintf(table->hardware, sizeof table->hardware, "%s", get_text(d, d->root, "hardware"));
    table->ranks = (int)get_number(d, d->root, "ranks", 1, MAX_CLUSTER_RANKS);
    const struct json *choices = get_value(d, d->root, "choices", json_type_array);
    if (!(table->rows = calloc(count_items(d, choices) + 1, sizeof *table->rows)))
        d->status = fail_system("cannot allocate a tuning table");
    for (; table->rows && table->count < count_items(d, choices); table->count++) {
        const struct json *choice = get_item(d, choices, table->count, json_type_object);
        const uint64_t ids = ids_named(get_text(d, choice, "algorithm"));
        table->rows[table->count] = (struct tuning_row){get_number_or(d, choice, "min_bytes", UINT64_MAX, 0),
                                                        get_number(d, choice, "max_bytes", 0, UINT64_MAX),
                                                        collective_named(get_text(d, choice, "collective")),
                                                        __builtin_popcountll(ids) == 1 ? __builtin_ctzll(ids) : -1};
    }
}

tutti_status table_read(const char *path, struct tuning_table *table)
{
    const struct plan named = {.path = (char *)path};
    struct document document = {.plan = &named};
    char *text = NULL;
    size_t bytes = 0;
    if ((document.status = read_whole_file(path, &text, &bytes)) == TUTTI_OK)
        document_parse(&document, text, bytes);
    if (document.status == TUTTI_OK)
        read_rows(&document, table);
    json_free(&document.tree);
    free(text);
    return document.status;
}

void table_clear(struct tuning_table *table)
{
    free(table->rows);
    *table = (struct tuning_table){0};
}

uint64_t table_hash(const struct tuning_table *table)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < table->count; i++) {
        const struct tuning_row *row = &table->rows[i];
        hash = hash_mix(hash_mix(hash, row->min_bytes), row->max_bytes);
        hash = hash_mix(hash, (uint64_t)row->collective << 32 | (uint32_t)row->id) | 1;
    }
    return hash;
}

int table_find(const struct tuning_table *table, tutti_collective collective, uint64_t bytes)
{
    for (size_t i = 0; i < table->count; i++)
        if (table->rows[i].collective == (int)collective && bytes >= table->rows[i].min_bytes &&
            bytes <= table->rows[i].max_bytes)
            return table->rows[i].id;
    return -1;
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

void table_name_hardware(const struct domain *domain, const struct device *device, char text[HARDWARE_BYTES])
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
