#include "topo/topo.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/conf.h"
#include "base/error.h"
#include "base/global_lock.h"
#include "base/log.h"
#include "base/settings.h"
#include "topo/build.h"
#include "topo/discover.h"
#include "topo/xml.h"

/* Where NVIDIA's daemon leaves a virtual machine's real topology. */
#define DEFAULT_FILE "/var/run/nvidia-topologyd/virtualTopology.xml"

static tutti_status out_of_memory(void)
{
    return fail(TUTTI_ERROR_SYSTEM, "out of memory for the topology");
}

/* Takes over the tree, which `status` tells whether to use. */
static tutti_status build(struct tree *tree, tutti_status status, tutti_topo **topo)
{
    static void (*const steps[])(tutti_topo *) = {nodes_build, paths_build, domains_build};
    tutti_topo *made = tree_alloc(tree, 1, sizeof *made);
    if (made)
        made->tree = tree;
    for (size_t i = 0; i < sizeof steps / sizeof *steps && status == TUTTI_OK && !tree->exhausted; i++)
        steps[i](made);
    if (tree->exhausted)
        status = out_of_memory();
    if (status == TUTTI_OK)
        *topo = made;
    else
        tree_destroy(tree);
    return status;
}

tutti_status topo_load(const char *const *files, int count, tutti_topo **topo)
{
    struct tree *tree = tree_create();
    if (!tree)
        return out_of_memory();
    tutti_status status = TUTTI_OK;
    for (int i = 0; i < count && status == TUTTI_OK; i++)
        status = xml_read(tree, files[i], false);
    return build(tree, status, topo);
}

/* NCCL passes over a file that it cannot open, and reads a folder as an empty file. */
static bool is_readable(const char *file)
{
    struct stat facts;
    if (access(file, R_OK) != 0 || stat(file, &facts) != 0)
        log_warn("NCCL_TOPO_FILE=%s %s, so the whole topology is discovered", file,
                 errno == EACCES ? "may not be read" : "does not exist");
    else if (S_ISDIR(facts.st_mode))
        log_warn("NCCL_TOPO_FILE=%s is a folder, so the whole topology is discovered", file);
    else
        return true;
    return false;
}

tutti_status topo_discover(const char *file, const char *sysfs, tutti_topo **topo)
{
    struct tree *tree = tree_create();
    if (!tree)
        return out_of_memory();
    tutti_status status = file && is_readable(file) ? xml_read(tree, file, true) : TUTTI_OK;
    struct element *host = tree->top.child ? tree->top.child : tree_add(tree, &tree->top, TAG_SYSTEM);
    if (status == TUTTI_OK && host && host->next)
        status = fail(TUTTI_ERROR_USAGE, "%s:%d: a second host_hash begins here, and NCCL_TOPO_FILE is for one host",
                      file, host->next->child ? host->next->child->line : 0);
    if (status == TUTTI_OK && host) {
        struct utsname system;
        uname(&system);
        host->label = tree_print(tree, "%s", system.nodename);
        discover(tree, host, sysfs);
    }
    return build(tree, status, topo);
}

/* Looking at a dump, with the setting that made it still there, must not replace it. */
static bool is_among(const char *path, const char *const *files, int count)
{
    struct stat wanted, other;
    for (int i = 0; i < count && stat(path, &wanted) == 0; i++)
        if (stat(files[i], &other) == 0 && other.st_dev == wanted.st_dev && other.st_ino == wanted.st_ino)
            return true;
    return false;
}

/* As in NCCL, even an empty value takes the place of the default. */
static const char *starting_file(void)
{
    const bool is_set = getenv("NCCL_TOPO_FILE") || conf_find("NCCL_TOPO_FILE");
    return !is_set && access(DEFAULT_FILE, F_OK) == 0 ? DEFAULT_FILE : setting_text(SETTING_TOPO_FILE);
}

struct known {
    struct known *next;
    const char *file; /* "" for none */
    tutti_topo *topo;
};

/* An entry is whole before it is listed, so a child that is forked meanwhile may use the list. */
static _Atomic(struct known *) machines;
static struct global_lock discovering = GLOBAL_LOCK_RESET_ON_FORK(NULL);

static tutti_status learn(const char *file)
{
    tutti_topo *topo = NULL;
    tutti_status status = topo_discover(*file ? file : NULL, "/sys", &topo);
    if (status != TUTTI_OK)
        return status;
    struct known *known = tree_alloc(topo->tree, 1, sizeof *known);
    const char *copy = tree_print(topo->tree, "%s", file);
    if (topo->tree->exhausted) {
        tutti_topo_destroy(topo);
        return out_of_memory();
    }
    *known = (struct known){machines, copy, topo};
    machines = known;
    return TUTTI_OK;
}

tutti_status topo_of_machine(bool dump, const tutti_topo **topo)
{
    const char *file = starting_file() ? starting_file() : "", *to = dump ? setting_text(SETTING_TOPO_DUMP_FILE) : NULL;
    global_lock_take(&discovering);
    struct known *known = machines;
    while (known && strcmp(known->file, file) != 0)
        known = known->next;
    tutti_status status = known ? TUTTI_OK : learn(file);
    if (status == TUTTI_OK)
        *topo = (known ? known : machines)->topo;
    if (status == TUTTI_OK && to && !is_among(to, &file, 1))
        (void)xml_write((*topo)->tree, to);
    global_lock_drop(&discovering);
    return status;
}

tutti_status tutti_topo_create(const char *const *files, int count, tutti_topo **topo)
{
    if (!topo || count < 0)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_topo_create needs a count of 0 or more, and a place for its result");
    for (int i = 0; i < count; i++)
        if (!files || !files[i])
            return fail(TUTTI_ERROR_ARGUMENT, "file %d of the %d for tutti_topo_create is NULL", i, count);

    const char *start = starting_file(), *dump = setting_text(SETTING_TOPO_DUMP_FILE);
    tutti_topo *made = NULL;
    tutti_status status = count ? topo_load(files, count, &made) : topo_discover(start, "/sys", &made);
    if (status == TUTTI_OK && dump && !is_among(dump, files, count) && !is_among(dump, &start, start != NULL))
        status = xml_write(made->tree, dump);
    if (status == TUTTI_OK)
        *topo = made;
    else
        tutti_topo_destroy(made);
    return status;
}

void tutti_topo_destroy(tutti_topo *topo)
{
    if (topo)
        tree_destroy(topo->tree);
}

const tutti_topo_node *tutti_topo_get_node(const tutti_topo *topo, int node)
{
    return topo && node >= 0 && node < topo->node_count ? &topo->nodes[node] : NULL;
}

const tutti_topo_domain *tutti_topo_get_domain(const tutti_topo *topo, int domain)
{
    return topo && domain >= 0 && domain < topo->domain_count ? &topo->domains[domain] : NULL;
}

/* A driver gives no function number, and the partitions of an AMD GPU differ only in that. */
int topo_find_gpu(const tutti_topo *topo, uint64_t bus)
{
    int found = -1;
    for (int i = topo->gpu_count - 1; i >= 0; i--) {
        const uint64_t other = (uint64_t)bus_parse(topo->nodes[topo->gpus[i]].bus_id);
        if (other == bus)
            return topo->gpus[i];
        if ((other ^ bus) <= BUS_FUNCTION_MASK)
            found = topo->gpus[i];
    }
    return found;
}

int topo_find_adapter(const tutti_topo *topo, const char *name, const char *sysfs_path)
{
    const char *slash = strrchr(sysfs_path, '/');
    const int64_t bus = bus_parse(slash ? slash + 1 : sysfs_path);
    int found = -1;
    for (int i = 0; i < topo->adapter_count; i++) {
        const tutti_topo_node *adapter = &topo->nodes[topo->adapters[i]];
        if (*name && strcmp(adapter->name, name) == 0)
            return topo->adapters[i];
        if (bus != NO_BUS && bus_parse(adapter->bus_id) == bus)
            found = topo->adapters[i];
    }
    return found;
}

const char *tutti_topo_link_name(tutti_topo_link link)
{
    static const char *const names[] = {
        [TUTTI_TOPO_SELF] = "self",
        [TUTTI_TOPO_NVLINK] = "nvlink",
        [TUTTI_TOPO_XGMI] = "xgmi",
        [TUTTI_TOPO_PCIE_SWITCH] = "pcie-switch",
        [TUTTI_TOPO_PCIE_TREE] = "pcie-tree",
        [TUTTI_TOPO_HOST_BRIDGE] = "host-bridge",
        [TUTTI_TOPO_CROSS_NUMA] = "cross-numa",
        [TUTTI_TOPO_NETWORK] = "network",
    };
    return (unsigned)link < sizeof names / sizeof *names ? names[link] : NULL;
}

static bool is_endpoint(const tutti_topo *topo, int index)
{
    const tutti_topo_node *node = tutti_topo_get_node(topo, index);
    return node && (node->kind == TUTTI_TOPO_GPU || node->kind == TUTTI_TOPO_ADAPTER);
}

tutti_status tutti_topo_get_path(const tutti_topo *topo, int from, int to, tutti_topo_link *link, int *links,
                                 int *relays, double *rate)
{
    if (!is_endpoint(topo, from) || !is_endpoint(topo, to))
        return fail(TUTTI_ERROR_ARGUMENT, "node %d is no GPU and no adapter", is_endpoint(topo, from) ? to : from);
    struct topo_path path = topo_path(topo, from, to);
    if (link)
        *link = path.link;
    if (links)
        *links = path.links;
    if (relays)
        *relays = path.relays;
    if (rate)
        *rate = path.rate;
    return TUTTI_OK;
}
