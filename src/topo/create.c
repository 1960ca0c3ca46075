/* Makes topologies, from files or of this machine. */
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

/* An entry is whole before it is listed, so a child that is forked meanwhile may use the list. */
static _Atomic(tutti_topo *) machines;
static struct global_lock discovering = GLOBAL_LOCK_RESET_ON_FORK(NULL);

static tutti_status learn(const char *file)
{
    tutti_topo *topo = NULL;
    tutti_status status = topo_discover(*file ? file : NULL, "/sys", &topo);
    if (status != TUTTI_OK)
        return status;
    topo->file = tree_print(topo->tree, "%s", file);
    if (topo->tree->exhausted) {
        tutti_topo_destroy(topo);
        return out_of_memory();
    }
    topo->next = machines;
    machines = topo;
    return TUTTI_OK;
}

tutti_status topo_of_machine(bool dump, const tutti_topo **topo)
{
    const char *file = starting_file() ? starting_file() : "", *to = dump ? setting_text(SETTING_TOPO_DUMP_FILE) : NULL;
    global_lock_take(&discovering);
    tutti_topo *known = machines;
    while (known && strcmp(known->file, file) != 0)
        known = known->next;
    tutti_status status = known ? TUTTI_OK : learn(file);
    if (status == TUTTI_OK)
        *topo = known ? known : machines;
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
