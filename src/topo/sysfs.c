/* What the kernel's drivers tell: GPUs, AMD's xGMI, and network adapters. */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "topo/discover.h"

const char *sysfs_read(struct discovered_host *machine, const char *folder, const char *name)
{
    char text[4096];
    FILE *file = fopen(tree_print(machine->tree, "%s/%s", folder, name), "re");
    if (!file)
        return "";
    size_t length = fread(text, 1, sizeof text, file);
    fclose(file);
    return tree_print(machine->tree, "%.*s", (int)(length - (length && text[length - 1] == '\n')), text);
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

const char *const *sysfs_list(struct discovered_host *machine, const char *folder, const char *name)
{
    static const char *const none = NULL;
    const char *path = tree_print(machine->tree, "%s/%s", folder, name);
    struct dirent **entries;
    int count = scandir(path, &entries, is_visible, versionsort);
    if (count < 0)
        return &none;
    const char **paths = tree_alloc(machine->tree, count + 1, sizeof *paths);
    for (int i = 0; i < count; i++) {
        if (paths)
            paths[i] = tree_print(machine->tree, "%s/%s", path, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return paths ? paths : &none;
}

/* ---- AMD's GPUs, from the kfd driver ---- */

/* In lines of "name value"; 0 if it is absent. */
static unsigned property(const char *lines, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = lines; (at = strstr(at, name)); at += length)
        if ((at == lines || at[-1] == '\n') && at[length] == ' ')
            return (unsigned)strtoul(at + length, NULL, 10);
    return 0;
}

/* NO_BUS for a CPU, and for a GPU that this container may not see. */
static int64_t kfd_bus(const char *properties)
{
    unsigned location = property(properties, "location_id");
    if (!property(properties, "simd_count"))
        return NO_BUS;
    return bus_number(property(properties, "domain"), location >> 8 & 0xff, location >> 3 & 0x1f, location & 7);
}

static void add_xgmi(struct discovered_host *machine, struct element *gpu, const char *node)
{
    /* kfd also lists pairs that have only a path through other GPUs, with the weight of several hops. */
    enum { XGMI = 11, ONE_HOP = 15 };
    for (const char *const *path = sysfs_list(machine, node, "io_links"); *path; path++) {
        const char *link = sysfs_read(machine, *path, "properties");
        if (property(link, "type") != XGMI || property(link, "weight") > ONE_HOP)
            continue;
        const char *peer = tree_print(machine->tree, "../%u/properties", property(link, "node_to"));
        int64_t bus = kfd_bus(sysfs_read(machine, node, peer));
        if (bus == NO_BUS)
            continue;
        struct element *xgmi = discover_link(machine, gpu, TAG_XGMI, bus_text(machine->tree, bus));
        tree_fill(machine->tree, xgmi, "tclass", "%s", tree_text(gpu->parent, "class"));
    }
}

void sysfs_discover_gpus(struct discovered_host *machine)
{
    int device = 0;
    for (const char *const *node = sysfs_list(machine, machine->sysfs, "class/kfd/kfd/topology/nodes"); *node; node++) {
        const char *properties = sysfs_read(machine, *node, "properties");
        int64_t bus = kfd_bus(properties);
        struct element *gpu = bus == NO_BUS ? NULL : discover_gpu(machine, bus, device++);
        if (!gpu)
            continue;
        /* RCCL's version of the format. */
        tree_fill(machine->tree, machine->host, "version", "2");
        tree_fill(machine->tree, gpu->parent, "class", "0x038000");
        unsigned target = property(properties, "gfx_target_version"), simds = property(properties, "simd_per_cu");
        tree_fill(machine->tree, gpu, "sm", "%u", property(properties, "simd_count") / (simds ? simds : 1));
        tree_fill(machine->tree, gpu, "gcn", "gfx%u%x%x", target / 10000, target / 100 % 100, target % 100);
        if (!discover_has_links(gpu))
            add_xgmi(machine, gpu, *node);
    }
}

/* ---- NVIDIA's GPUs without NVML ---- */

/* A container may have CUDA and no NVML. Its GPUs still need their NUMA nodes and their distances to the adapters. */
void sysfs_discover_gpus_by_class(struct discovered_host *machine)
{
    for (const char *const *device = sysfs_list(machine, machine->sysfs, "bus/pci/devices"); *device; device++)
        if (strtol(sysfs_read(machine, *device, "vendor"), NULL, 16) == VENDOR_NVIDIA &&
            strtol(sysfs_read(machine, *device, "class"), NULL, 16) >> 16 == CLASS_GPU >> 16)
            board_place(machine, bus_parse(basename(*device)));
}

/* ---- Adapters ---- */

/* The PCI function nearest above an adapter's folder. Virtio, for one, has a device of its own in between. */
static int64_t adapter_bus(struct discovered_host *machine, const char *folder)
{
    char path[PATH_MAX];
    int64_t bus = NO_BUS;
    if (realpath(tree_print(machine->tree, "%s/device", folder), path))
        for (char *slash; bus == NO_BUS && (slash = strrchr(path, '/')); *slash = '\0')
            bus = bus_parse(slash + 1);
    return bus;
}

static struct element *find_net(const struct discovered_host *machine, const char *name, int port, int *count)
{
    struct element *found = NULL;
    *count = 0;
    for (struct element *at = machine->host; at; at = tree_next(machine->host, at)) {
        *count += at->tag == TAG_NET;
        if (at->tag == TAG_NET && strcmp(tree_text(at, "name"), name) == 0 && tree_integer(at, "port", port) == port)
            found = at;
    }
    return found;
}

static struct element *add_net(struct discovered_host *machine, const char *folder, int port, long megabits)
{
    const char *name = basename(folder);
    int count;
    struct element *net = find_net(machine, name, port, &count);
    if (!net) {
        int64_t bus = adapter_bus(machine, folder);
        struct element *parent = bus == NO_BUS ? board_any_cpu(machine) : board_place(machine, bus);
        struct element *nic = tree_child(parent, TAG_NIC);
        net = tree_add(machine->tree, nic ? nic : tree_add(machine->tree, parent, TAG_NIC), TAG_NET);
    }
    tree_fill(machine->tree, net, "name", "%s", name);
    tree_fill(machine->tree, net, "dev", "%d", count);
    tree_fill(machine->tree, net, "speed", "%ld", megabits > 0 ? megabits : 0);
    tree_fill(machine->tree, net, "port", "%d", port);
    return net;
}

static bool add_rdma(struct discovered_host *machine, const char *folder)
{
    enum { ACTIVE = 4 };
    bool added = false;
    for (const char *const *port = sysfs_list(machine, folder, "ports"); *port; port++) {
        if (strtol(sysfs_read(machine, *port, "state"), NULL, 10) != ACTIVE)
            continue;
        /* As in "400 Gb/sec (4X NDR)". */
        long gigabits = strtol(sysfs_read(machine, *port, "rate"), NULL, 10);
        add_net(machine, folder, (int)strtol(basename(*port), NULL, 10), 1000 * gigabits);
        added = true;
    }
    return added;
}

/* An interface on a function that already has an adapter is that adapter's other face. */
static bool add_interface(struct discovered_host *machine, const char *folder, bool virtual_too)
{
    const char *state = sysfs_read(machine, folder, "operstate");
    int64_t bus = adapter_bus(machine, folder);
    if (strcmp(basename(folder), "lo") == 0 || (strcmp(state, "up") != 0 && strcmp(state, "unknown") != 0) ||
        (bus == NO_BUS && !virtual_too))
        return false;
    if (bus == NO_BUS || !tree_child(tree_child(tree_find_pci(machine->tree, machine->host, bus), TAG_NIC), TAG_NET))
        add_net(machine, folder, 0, strtol(sysfs_read(machine, folder, "speed"), NULL, 10));
    return true;
}

void sysfs_discover_adapters(struct discovered_host *machine)
{
    bool any = false;
    for (const char *const *folder = sysfs_list(machine, machine->sysfs, "class/infiniband"); *folder; folder++)
        any |= add_rdma(machine, *folder);
    const char *const *interfaces = sysfs_list(machine, machine->sysfs, "class/net");
    for (const char *const *folder = interfaces; *folder; folder++)
        any |= add_interface(machine, *folder, false);
    /* A container may have only virtual ones. */
    for (const char *const *folder = interfaces; *folder && !any; folder++)
        add_interface(machine, *folder, true);
}
