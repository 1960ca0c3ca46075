/* The report for programs. docs/topology.md lists its keys. */
#include <string.h>

#include "cli.h"
#include "json.h"
#include "topo/view.h"

enum { JSON_VERSION = 1 };

/* What is unknown is null. */
static void put_text(json_object *object, const char *key, const char *text)
{
    json_put_text(object, key, *text ? text : NULL);
}

static void put_integer(json_object *object, const char *key, int value)
{
    json_put(object, key, value >= 0 ? json_object_new_int(value) : NULL);
}

static void put_rate(json_object *object, const char *key, double rate)
{
    json_put(object, key, rate > 0 ? json_object_new_double_s(rate, sprint("%.10g", rate).text) : NULL);
}

static int number_of(const struct view *view, int node, tutti_topo_kind kind)
{
    return node >= 0 && view_node(view, node)->kind == kind ? view_node(view, node)->number : -1;
}

static void put_paths(const struct view *view, json_object *paths, int gpu)
{
    json_object *entry = NULL;
    struct path last = {0};
    for (int i = 0; i < view->counts[TUTTI_TOPO_GPU]; i++) {
        struct path path = view_path(view, gpu, view->by_number[TUTTI_TOPO_GPU][i]);
        /* Runs of equal paths share one object, since there is one for each pair. */
        if (entry && path.link == last.link && path.links == last.links && path.relays == last.relays &&
            path.rate == last.rate) {
            json_append(paths, json_object_get(entry));
            continue;
        }
        entry = json_append_object(paths);
        put_text(entry, "link", tutti_topo_link_name(path.link));
        put_integer(entry, "links", path.links);
        put_integer(entry, "relays", path.relays);
        put_rate(entry, "gb_per_s", path.rate);
        last = path;
    }
}

static void describe_node(const struct view *view, json_object *entry, int index)
{
    const tutti_topo_node *node = view_node(view, index);
    put_integer(entry, "id", node->number);
    put_text(entry, "name", node->name);
    if (node->kind == TUTTI_TOPO_HOST)
        return;
    put_integer(entry, "host", view_node(view, node->host)->number);
    put_integer(entry, "numa", node->numa);
    put_text(entry, "cores", node->cores);
    if (node->kind == TUTTI_TOPO_CPU)
        return;
    put_text(entry, "bus_id", node->bus_id);
    put_integer(entry, "switch", number_of(view, node->parent, TUTTI_TOPO_SWITCH));
    json_put(entry, "hidden", json_object_new_boolean(node->hidden));
    put_rate(entry, "uplink_gb_per_s", node->uplink);
    if (node->kind == TUTTI_TOPO_ADAPTER)
        put_rate(entry, "port_gb_per_s", node->speed);
    if (node->kind == TUTTI_TOPO_GPU) {
        put_integer(entry, "device", node->device);
        put_integer(entry, "adapter", number_of(view, node->adapter, TUTTI_TOPO_ADAPTER));
        put_integer(entry, "domain", node->domain);
        put_text(entry, "clique", node->clique);
        put_paths(view, json_put_list(entry, "paths"), index);
    }
}

static void describe_domain(const struct view *view, json_object *entry, int number)
{
    const tutti_topo_domain *domain = tutti_topo_get_domain(view->topo, number);
    put_integer(entry, "id", number);
    json_object *gpus = json_put_list(entry, "gpus");
    for (int i = 0; i < domain->gpu_count; i++)
        json_append(gpus, json_object_new_int(view_node(view, domain->gpus[i])->number));
    put_integer(entry, "host_count", domain->host_count);
    put_text(entry, "link", tutti_topo_link_name(domain->link));
    json_put(entry, "uniform", json_object_new_boolean(domain->uniform));
    json_put(entry, "assumed", json_object_new_boolean(domain->assumed));
    put_rate(entry, "ring_gb_per_s", domain->ring_rate);
}

/* Takes over the entry. Each is written as soon as it is made, since the paths of all GPUs together grow as a square.
 */
static void write_entry(FILE *out, json_object *entry, int number)
{
    const char *text = json_format(entry);
    if (!text)
        cli_die(1, "out of memory for the JSON");
    fputs(number ? "," : "", out);
    for (const char *end; *text; text = end + (*end == '\n')) {
        end = strchrnul(text, '\n');
        fputs("\n    ", out);
        fwrite(text, 1, (size_t)(end - text), out);
    }
    json_object_put(entry);
}

void report_json(const struct view *view, FILE *out)
{
    static const char *const keys[KINDS] = {
        [TUTTI_TOPO_HOST] = "hosts", [TUTTI_TOPO_CPU] = "cpus",         [TUTTI_TOPO_SWITCH] = "switches",
        [TUTTI_TOPO_GPU] = "gpus",   [TUTTI_TOPO_ADAPTER] = "adapters", [TUTTI_TOPO_OTHER] = "other_devices",
    };
    fprintf(out, "{\n  \"version\": %d,\n", JSON_VERSION);
    for (int kind = 0; kind < KINDS; kind++) {
        fprintf(out, "  \"%s\": [", keys[kind]);
        for (int i = 0; i < view->counts[kind]; i++) {
            json_object *entry = json_object_new_object();
            describe_node(view, entry, view->by_number[kind][i]);
            write_entry(out, entry, i);
        }
        fputs("\n  ],\n", out);
    }
    fputs("  \"domains\": [", out);
    for (int i = 0; i < view->domain_count; i++) {
        json_object *entry = json_object_new_object();
        describe_domain(view, entry, i);
        write_entry(out, entry, i);
    }
    fputs("\n  ]\n}\n", out);
}
