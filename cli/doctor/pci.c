/* What stands between GPUs on the PCI bus. None of it affects NVLink or xGMI. */
#include <endian.h>
#include <limits.h>
#include <linux/pci_regs.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doctor/doctor.h"
#include "machine.h"
#include "tutti_topo.h"

#define DEVICES "/sys/bus/pci/devices"
#define UNLESS_LINKED " NVLink is not affected; the transfers check shows whether data arrives."

static unsigned long device_number(const char *device, const char *file)
{
    return strtoul(root_text(DEVICES "/%s/%s", device, file).text, NULL, 16);
}

/* A display controller, or a processing accelerator, as AMD's Instinct calls itself. */
static bool is_gpu(const char *device, enum vendor wanted)
{
    unsigned long vendor = device_number(device, "vendor"), class = device_number(device, "class") >> 16;
    return (class == 0x03 || class == 0x12) && (wanted ? vendor == wanted : vendor == NVIDIA || vendor == AMD);
}

static bool next_gpu(struct folder *devices, enum vendor vendor)
{
    while (folder_next(devices))
        if (is_gpu(devices->name, vendor))
            return true;
    return false;
}

int gpus_on_bus(enum vendor vendor)
{
    int count = 0;
    for (struct folder devices = folder_open(DEVICES); next_gpu(&devices, vendor);)
        count++;
    return count;
}

bool can_read_bus(void)
{
    const bool is_empty = folder_is_empty(folder_open(DEVICES));
    if (is_empty)
        found(LEVEL_UNCHECKED, "Run this outside the container, or mount /sys in it.",
              "Cannot see any device in " DEVICES);
    return !is_empty;
}

/* Says so if it has not. */
static bool has_several_gpus(void)
{
    int gpus = gpus_on_bus(ANY_VENDOR);
    if (can_read_bus() && gpus < 2)
        found(LEVEL_OK, NULL, "Does not matter with %s on the PCI bus", gpus ? "one GPU" : "no GPU");
    return gpus >= 2;
}

/* ---- What the library knows of the tree ---- */

static bool has_gpus_joined_by_pcie(const tutti_topo *topo)
{
    const tutti_topo_domain *domain = tutti_topo_get_domain(topo, 0);
    return domain && domain->link > TUTTI_TOPO_XGMI;
}

void check_pci_tree(void)
{
    const int usable = machine_gpus().count;
    tutti_topo *topo;
    setenv("NCCL_TOPO_DUMP_FILE", "/dev/null", 1); /* the doctor changes nothing */
    if (tutti_topo_create(NULL, 0, &topo) != TUTTI_OK) {
        found(LEVEL_PROBLEM, "Correct NCCL_TOPO_FILE, or unset it.", "%s", tutti_last_error());
        return;
    }
    const bool may_open_adapters = root_allows(F_OK, "/dev/infiniband"), has_rdma = may_open_adapters || has_adapters();
    struct string unknown = {""};
    int gpus = 0, hidden_gpus = 0;
    const tutti_topo_node *node;
    for (int i = 0; (node = tutti_topo_get_node(topo, i)); i++) {
        const bool is_gpu = node->kind == TUTTI_TOPO_GPU;
        gpus += is_gpu;
        hidden_gpus += is_gpu && node->hidden;
        if (node->hidden && (is_gpu || has_rdma))
            list_add(&unknown, node->bus_id);
    }
    if (usable && !gpus)
        list_add(&unknown, "the GPUs");
    if (may_open_adapters && !has_adapters())
        list_add(&unknown, "the RDMA adapters");
    const bool needs_paths = gpus ? hidden_gpus && has_gpus_joined_by_pcie(topo) : usable > 1;
    if (!gpus && !usable)
        found(LEVEL_OK, NULL, "Does not matter without a GPU");
    else if (!*unknown.text)
        found(LEVEL_OK, NULL, "The PCIe switch and the NUMA node of every GPU and RDMA adapter are known");
    else
        found(has_rdma || needs_paths ? LEVEL_PROBLEM : LEVEL_NOTE,
              "Mount /sys in the container, or set NCCL_TOPO_FILE to a dump of `tutti topo` from outside it.",
              "/sys does not show where these are in the PCI tree: %s. So %s%sthreads and pinned memory may be on "
              "the wrong NUMA node",
              unknown.text, has_rdma ? "GPUDirect RDMA is off for them, " : "",
              needs_paths ? "the paths between GPUs are guessed, " : "");
    tutti_topo_destroy(topo);
}

/* ---- The IOMMU ---- */

void check_iommu(void)
{
    if (!has_several_gpus())
        return;
    struct string translated = {""}, unknown = {""};
    for (struct folder devices = folder_open(DEVICES); next_gpu(&devices, ANY_VENDOR);) {
        struct string type = root_text(DEVICES "/%s/iommu_group/type", devices.name);
        if (strncmp(type.text, "DMA", 3) == 0)
            list_add(&translated, devices.name);
        else if (!*type.text && root_allows(F_OK, DEVICES "/%s/iommu_group", devices.name))
            list_add(&unknown, devices.name);
    }
    if (*translated.text)
        found(LEVEL_WARNING,
              "On bare metal, boot with iommu=pt or turn the IOMMU off in the firmware; a virtual machine needs "
              "ATS." UNLESS_LINKED,
              "An IOMMU translates the addresses of GPUs %s, so their writes to each other over PCIe may be lost",
              translated.text);
    if (*unknown.text)
        found(LEVEL_UNCHECKED, "Look for the default domain type in dmesg.",
              "GPUs %s are behind an IOMMU, and the kernel does not say whether it translates", unknown.text);
    if (!*translated.text && !*unknown.text)
        found(LEVEL_OK, NULL, "No IOMMU translates the GPUs' addresses");
}

/* ---- Access control services ---- */

enum acs { ACS_DIRECT, ACS_REDIRECTS, ACS_UNKNOWN };

static enum acs read_acs(const char *bridge)
{
    uint32_t config[PCI_CFG_SPACE_EXP_SIZE / 4];
    FILE *file = fopen(root_path(DEVICES "/%s/config", bridge).text, "re");
    size_t bytes = file ? fread(config, 1, sizeof config, file) : 0;
    if (file)
        fclose(file);
    /* Linux shows other users than root only the header. */
    if (bytes < PCI_CFG_SPACE_SIZE)
        return ACS_UNKNOWN;
    /* The bound ends a list that is a loop. */
    size_t at = PCI_CFG_SPACE_SIZE;
    for (size_t steps = 0; at >= PCI_CFG_SPACE_SIZE && at + 8 <= bytes && steps < bytes / 4; steps++) {
        uint32_t header = le32toh(config[at / 4]);
        if (PCI_EXT_CAP_ID(header) == PCI_EXT_CAP_ID_ACS) {
            uint32_t control = le32toh(config[(at + PCI_ACS_CTRL) / 4]) >> 16;
            return control & (PCI_ACS_RR | PCI_ACS_CR | PCI_ACS_EC) ? ACS_REDIRECTS : ACS_DIRECT;
        }
        at = PCI_EXT_CAP_NEXT(header);
    }
    return ACS_DIRECT;
}

/* A device's real path leads through the bridges above it. */
static void sort_bridges_above(const char *gpu, struct string lists[])
{
    char path[PATH_MAX];
    if (!realpath(root_path(DEVICES "/%s", gpu).text, path))
        return;
    for (char *rest = path, *part; (part = strsep(&rest, "/")) && rest;) {
        if (!*part || device_number(part, "class") >> 8 != 0x0604)
            continue;
        struct string *list = &lists[read_acs(part)];
        if (!strstr(list->text, part))
            list_add(list, part);
    }
}

void check_acs(void)
{
    if (!has_several_gpus())
        return;
    struct string lists[ACS_UNKNOWN + 1] = {0};
    for (struct folder devices = folder_open(DEVICES); next_gpu(&devices, ANY_VENDOR);)
        sort_bridges_above(devices.name, lists);
    if (*lists[ACS_REDIRECTS].text)
        found(LEVEL_WARNING,
              "On bare metal, turn ACS off in the firmware, or until the next boot run `sudo setpci -s BRIDGE "
              "ECAP_ACS+0x6.w=0000` for each. That ends the devices' isolation, which virtual machines "
              "need." UNLESS_LINKED,
              "ACS sends the GPUs' traffic through the CPU, where it is slow or lost, at bridges %s",
              lists[ACS_REDIRECTS].text);
    if (*lists[ACS_UNKNOWN].text)
        found(LEVEL_UNCHECKED, "Run `sudo tutti doctor acs`.", "Only root can read whether ACS is on at bridges %s",
              lists[ACS_UNKNOWN].text);
    if (!*lists[ACS_REDIRECTS].text && !*lists[ACS_UNKNOWN].text)
        found(LEVEL_OK, NULL, "No bridge that can be seen above a GPU redirects its traffic");
}

/* ---- The window onto a GPU's memory ---- */

/* Each line of the file is a region's start, end and flags, and the first six are the BARs. */
static uint64_t largest_bar(char *resources)
{
    uint64_t largest = 0;
    for (int bar = 0; bar < 6; bar++) {
        uint64_t start = strtoull(resources, &resources, 16), end = strtoull(resources, &resources, 16);
        strtoull(resources, &resources, 16);
        if (start && end > start && end - start >= largest)
            largest = end - start + 1;
    }
    return largest;
}

void check_bar(void)
{
    enum { LEGACY_MIB = 256 };
    if (!has_several_gpus())
        return;
    struct string small = {""}, unknown = {""};
    uint64_t least = UINT64_MAX;
    for (struct folder devices = folder_open(DEVICES); next_gpu(&devices, ANY_VENDOR);) {
        struct string resources = root_text(DEVICES "/%s/resource", devices.name);
        uint64_t mib = largest_bar(resources.text) >> 20;
        least = mib < least ? mib : least;
        if (!*resources.text)
            list_add(&unknown, devices.name);
        else if (mib <= LEGACY_MIB)
            list_add(&small, sprint("%s (%u MiB)", devices.name, (unsigned)mib).text);
    }
    if (*small.text)
        found(LEVEL_WARNING, "Turn on Above 4G Decoding and Resizable BAR in the firmware." UNLESS_LINKED,
              "The bus sees little of the memory of GPUs %s, which can rule out peer access over PCIe", small.text);
    if (*unknown.text)
        found(LEVEL_UNCHECKED, "Look at `lspci -v`.", "Cannot read the BARs of GPUs %s", unknown.text);
    if (!*small.text && !*unknown.text)
        found(LEVEL_OK, NULL, "Every GPU has a BAR of %.4g GiB or more", (double)least / 1024);
}

void check_fine_grain(void)
{
    const char *value = getenv("HSA_FORCE_FINE_GRAIN_PCIE");
    if (gpus_on_bus(AMD) < 2)
        found(LEVEL_OK, NULL, "Does not matter without several AMD GPUs");
    else if (value && strcmp(value, "1") == 0)
        found(LEVEL_OK, NULL, "HSA_FORCE_FINE_GRAIN_PCIE is 1");
    else
        found(LEVEL_NOTE,
              "Set HSA_FORCE_FINE_GRAIN_PCIE=1 unless xGMI joins the GPUs; the transfers check shows whether data "
              "arrives.",
              "HSA_FORCE_FINE_GRAIN_PCIE is not 1, so AMD GPUs do not write to each other over PCIe");
}
