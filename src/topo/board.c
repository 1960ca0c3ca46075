/* NUMA nodes and the PCIe tree, from sysfs. A device's real path there leads through the bridges above it, as in
 * devices/pci0000:00/ROOT_PORT/UPSTREAM_PORT/DOWNSTREAM_PORT/DEVICE. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "base/log.h"
#include "topo/discover.h"

enum { NO_NUMA = -1 };

/* ---- NUMA nodes ---- */

/* NCCL refuses an x86 CPU without a vendor, a family and a model. It shifts the extended family by four bits, where
 * CPUID does not. */
static void identify_cpu(struct tree *tree, struct element *cpu)
{
    struct utsname system;
    uname(&system);
    tree_fill(tree, cpu, "arch", "%s", strcmp(system.machine, "aarch64") == 0 ? "arm64" : system.machine);
#if defined(__x86_64__)
    unsigned vendor[3], signature, ebx, ecx, edx;
    __cpuid(0, signature, vendor[0], vendor[2], vendor[1]);
    __cpuid(1, signature, ebx, ecx, edx);
    tree_fill(tree, cpu, "vendor", "%.12s", (const char *)vendor);
    tree_fill(tree, cpu, "familyid", "%u", (signature >> 8 & 0xf) + ((signature >> 20 & 0xff) << 4));
    tree_fill(tree, cpu, "modelid", "%u", (signature >> 4 & 0xf) + ((signature >> 16 & 0xf) << 4));
#endif
}

/* `cores` is a mask as sysfs writes it, which is also NCCL's form, or "". */
static struct element *find_cpu(struct discovered_host *machine, int numa, const char *cores)
{
    struct element *cpu = machine->host->child;
    while (cpu && tree_integer(cpu, "numaid", NO_NUMA) != numa)
        cpu = cpu->next;
    if (!cpu)
        cpu = tree_add(machine->tree, machine->host, TAG_CPU);
    tree_fill(machine->tree, cpu, "numaid", "%d", numa);
    if (*cores)
        tree_fill(machine->tree, cpu, "affinity", "%s", cores);
    identify_cpu(machine->tree, cpu);
    return cpu;
}

/* Memory that is no CPU's own (CXL, HBM, a GPU's) is a node without cores. */
void board_discover_cpus(struct discovered_host *machine)
{
    for (const char *const *node = sysfs_list(machine, machine->sysfs, "devices/system/node"); *node; node++) {
        const char *cores = sysfs_read(machine, *node, "cpumap");
        if (!cores[strspn(cores, "0,")])
            continue;
        machine->only_cpu = find_cpu(machine, (int)strtol(basename(*node) + strlen("node"), NULL, 10), cores);
        machine->numa_nodes++;
    }
}

struct element *board_any_cpu(struct discovered_host *machine)
{
    return machine->numa_nodes == 1 ? machine->only_cpu : find_cpu(machine, NO_NUMA, "");
}

/* Firmware that does not tell, as in most virtual machines, leaves numa_node at -1. */
static struct element *nearest_cpu(struct discovered_host *machine, const char *device)
{
    const char *text = sysfs_read(machine, device, "numa_node");
    const int numa = *text ? (int)strtol(text, NULL, 10) : NO_NUMA;
    return numa < 0 ? board_any_cpu(machine) : find_cpu(machine, numa, sysfs_read(machine, device, "local_cpus"));
}

/* ---- PCI devices ---- */

/* The most that both the device and its port can do. The current speed would not serve: idle GPUs lower it. */
static void describe_link(struct discovered_host *machine, struct element *pci, const char *folder,
                          const char *attribute)
{
    const char *own = sysfs_read(machine, folder, tree_print(machine->tree, "max_%s", attribute));
    const char *port = sysfs_read(machine, folder, tree_print(machine->tree, "../max_%s", attribute));
    long own_value = strtol(own, NULL, 10), port_value = strtol(port, NULL, 10);
    if (own_value > 0)
        tree_fill(machine->tree, pci, attribute, "%s", port_value > 0 && port_value < own_value ? port : own);
}

static void describe_pci(struct discovered_host *machine, struct element *pci, const char *folder)
{
    static const char *const names[] = {"class", "vendor", "device", "subsystem_vendor", "subsystem_device"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *value = sysfs_read(machine, folder, names[i]);
        if (*value)
            tree_fill(machine->tree, pci, names[i], "%s", value);
    }
    describe_link(machine, pci, folder, "link_speed");
    describe_link(machine, pci, folder, "link_width");
}

static struct element *add_pci(struct discovered_host *machine, struct element *parent, int64_t bus)
{
    struct element *pci = tree_add(machine->tree, parent, TAG_PCI);
    tree_set_bus(machine->tree, pci, bus);
    tree_fill(machine->tree, pci, "busid", "%s", bus_text(machine->tree, bus));
    return pci;
}

/* The folder of the PCI bridge above a device's, or NULL below a root complex. */
static const char *bridge_above(struct discovered_host *machine, const char *folder)
{
    const char *slash = folder ? strrchr(folder, '/') : NULL;
    const char *above = slash ? tree_print(machine->tree, "%.*s", (int)(slash - folder), folder) : "";
    return bus_parse(basename(above)) == NO_BUS ? NULL : above;
}

/* In NCCL's tree a switch is its upstream port. Downstream ports and root ports are left out. */
static struct element *place(struct discovered_host *machine, int64_t bus, const char *folder)
{
    struct element *pci = tree_find_pci(machine->tree, machine->host, bus);
    if (!pci) {
        const char *upstream = bridge_above(machine, bridge_above(machine, folder));
        pci = add_pci(machine,
                      upstream ? place(machine, bus_parse(basename(upstream)), upstream) : nearest_cpu(machine, folder),
                      bus);
    }
    describe_pci(machine, pci, folder);
    /* A file's NUMA node has no cores yet if sysfs hides the nodes. */
    if (pci && pci->parent->tag == TAG_CPU &&
        strcmp(tree_text(pci->parent, "numaid"), sysfs_read(machine, folder, "numa_node")) == 0)
        find_cpu(machine, (int)tree_integer(pci->parent, "numaid", NO_NUMA), sysfs_read(machine, folder, "local_cpus"));
    return pci;
}

static bool find_folder(struct discovered_host *machine, int64_t bus, char folder[PATH_MAX])
{
    return realpath(tree_print(machine->tree, "%s/bus/pci/devices/%s", machine->sysfs, bus_text(machine->tree, bus)),
                    folder);
}

struct element *board_place(struct discovered_host *machine, int64_t bus)
{
    /* A GPU's partitions have function numbers that are on no bus, and lie where function 0 does. */
    char folder[PATH_MAX];
    if (find_folder(machine, bus, folder) || find_folder(machine, bus & ~(int64_t)BUS_FUNCTION_MASK, folder))
        return place(machine, bus, folder);
    struct element *pci = tree_find_pci(machine->tree, machine->host, bus);
    if (pci)
        return pci;
    log_info(LOG_GRAPH, "%s/bus/pci/devices hides %s, so its PCIe switch and its NUMA node are unknown", machine->sysfs,
             bus_text(machine->tree, bus));
    pci = add_pci(machine, board_any_cpu(machine), bus);
    tree_fill(machine->tree, pci, "hidden", "1");
    return pci;
}
