/* NVIDIA's GPUs, their NVLinks and their cliques, from NVML. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "topo/discover.h"
#include "topo/nvml_abi.h"
#include "topo/xml.h"

struct nvml {
#define NVML_FIELD(name, ...) int (*name)(__VA_ARGS__);
    NVML_FUNCTIONS(NVML_FIELD)
};

/* Whether the driver has the function, and it succeeded. */
#define ASK(name, ...) (nvml->name && nvml->name(__VA_ARGS__) == NVML_OK)

static bool ask_field(const struct nvml *nvml, struct nvml_device *device, enum nvml_field_id id, unsigned link,
                      unsigned *value)
{
    struct nvml_field field = {.id = id, .scope = link};
    if (!ASK(DeviceGetFieldValues, device, 1, &field) || field.result != NVML_OK)
        return false;
    *value = field.value.integer;
    return true;
}

static bool is_active(const struct nvml *nvml, struct nvml_device *device, unsigned link)
{
    unsigned state;
    unsigned active;
    if (ask_field(nvml, device, NVML_FIELD_LINK_STATE, link, &state))
        return state == 1;
    return ASK(DeviceGetNvLinkState, device, link, &active) && active;
}

static void add_links(struct discovered_host *machine, const struct nvml *nvml, struct nvml_device *device,
                      struct element *gpu)
{
    static const int classes[] = {
        [NVML_REMOTE_GPU] = CLASS_GPU, [NVML_REMOTE_CPU] = CLASS_NVLINK_CPU, [NVML_REMOTE_SWITCH] = CLASS_NVSWITCH};
    unsigned links = NVML_LINKS;
    ask_field(nvml, device, NVML_FIELD_LINK_COUNT, 0, &links);
    for (unsigned i = 0; i < links; i++) {
        if (!is_active(nvml, device, i))
            continue;
        /* A switch in another tray, or outside this virtual machine, has no bus id or one of all ones. */
        struct nvml_pci remote = {0};
        int64_t bus = ASK(DeviceGetNvLinkRemotePciInfo_v2, device, i, &remote) ? bus_parse(remote.bus_id) : NO_BUS;
        bool seen = bus != NO_BUS && remote.device < 0xff;
        struct element *link =
            discover_link(machine, gpu, TAG_NVLINK, seen ? bus_text(machine->tree, bus) : UNSEEN_SWITCH);
        unsigned type;
        if (ASK(DeviceGetNvLinkRemoteDeviceType, device, i, &type) && type <= NVML_REMOTE_SWITCH)
            tree_fill(machine->tree, link, "tclass", "0x%06x", classes[type]);
        if (!seen)
            tree_fill(machine->tree, link, "tclass", "0x%06x", CLASS_NVSWITCH);
    }
}

static void add_c2c(struct discovered_host *machine, const struct nvml *nvml, struct nvml_device *device,
                    struct element *gpu)
{
    unsigned links = 0, active = 0, megabytes = 0, state;
    ask_field(nvml, device, NVML_FIELD_C2C_COUNT, 0, &links);
    for (unsigned i = 0; i < links; i++)
        active += ask_field(nvml, device, NVML_FIELD_C2C_STATE, i, &state) && state == 1 &&
                  ask_field(nvml, device, NVML_FIELD_C2C_MEGABYTES, i, &megabytes);
    struct element *c2c = active ? tree_add(machine->tree, gpu, TAG_C2C) : NULL;
    tree_fill(machine->tree, c2c, "count", "%u", active);
    tree_fill(machine->tree, c2c, "bw", "%u", megabytes);
}

static void add_clique(struct discovered_host *machine, const struct nvml *nvml, struct nvml_device *device,
                       struct element *gpu)
{
    struct nvml_fabric_v2 answer = {.version = NVML_FABRIC_VERSION};
    struct nvml_fabric *fabric = &answer.fabric;
    if (!(ASK(DeviceGetGpuFabricInfoV, device, &answer) || ASK(DeviceGetGpuFabricInfo, device, fabric)) ||
        !fabric->state)
        return;
    if (fabric->state != NVML_FABRIC_COMPLETED || fabric->result != NVML_OK) {
        log_warn("GPU %s has not joined its NVLink fabric (state %d, NVML error %d): check the fabric manager",
                 tree_text(gpu, "dev"), fabric->state, fabric->result);
        return;
    }
    if (memcmp(fabric->cluster, (const char[sizeof fabric->cluster]){0}, sizeof fabric->cluster) == 0)
        return;
    char uuid[37], *end = uuid;
    for (int i = 0; i < 16; i++)
        end += sprintf(end, "%s%02x", i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "", fabric->cluster[i]);
    tree_fill(machine->tree, gpu, "cluster_uuid", "%s", uuid);
    tree_fill(machine->tree, gpu, "clique_id", "%u", fabric->clique);
}

/* For sandboxes without sysfs. */
static void describe_pci(struct discovered_host *machine, const struct nvml *nvml, struct nvml_device *device,
                         struct element *pci)
{
    unsigned generation, width;
    tree_fill(machine->tree, pci, "class", "0x%06x", CLASS_GPU);
    tree_fill(machine->tree, pci, "vendor", "0x%04x", VENDOR_NVIDIA);
    if (ASK(DeviceGetMaxPcieLinkGeneration, device, &generation) && generation >= 1 && generation <= 6)
        tree_fill(machine->tree, pci, "link_speed", "%.1f GT/s PCIe",
                  generation < 3 ? 2.5 * generation : 1 << generation);
    if (ASK(DeviceGetMaxPcieLinkWidth, device, &width))
        tree_fill(machine->tree, pci, "link_width", "%u", width);
}

static void add_gpu(struct discovered_host *machine, const struct nvml *nvml, unsigned index)
{
    struct nvml_device *device;
    struct nvml_pci pci = {0};
    if (!ASK(DeviceGetHandleByIndex_v2, index, &device) || !ASK(DeviceGetPciInfo_v3, device, &pci) ||
        bus_parse(pci.bus_id) == NO_BUS) {
        log_warn("NVML counts GPU %u but cannot reach it, so the topology leaves it out", index);
        return;
    }
    struct element *gpu = discover_gpu(machine, bus_parse(pci.bus_id), (int)index);
    if (!gpu)
        return;
    describe_pci(machine, nvml, device, gpu->parent);
    int major, minor;
    if (ASK(DeviceGetCudaComputeCapability, device, &major, &minor))
        tree_fill(machine->tree, gpu, "sm", "%d", 10 * major + minor);
    char name[NVML_NAME_BYTES];
    if (ASK(DeviceGetName, device, name, sizeof name))
        tree_fill(machine->tree, gpu, "model", "%s", name);
    if (!discover_has_links(gpu))
        add_links(machine, nvml, device, gpu);
    if (!tree_child(gpu, TAG_C2C))
        add_c2c(machine, nvml, device, gpu);
    add_clique(machine, nvml, device, gpu);
}

void nvml_discover(struct discovered_host *machine)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        log_info(LOG_GRAPH, "No NVML, so NVLink is unknown: %s", dlerror());
        return;
    }
    struct nvml functions, *nvml = &functions;
#define NVML_FIND(name, ...) *(void **)&nvml->name = dlsym(library, "nvml" #name);
    NVML_FUNCTIONS(NVML_FIND)
    int result = nvml->Init_v2 && nvml->Shutdown ? nvml->Init_v2() : -1;
    if (result != NVML_OK) {
        log_info(LOG_GRAPH, "NVML did not start (error %d), so NVLink is unknown", result);
        return;
    }
    unsigned count;
    if (ASK(DeviceGetCount_v2, &count))
        for (unsigned i = 0; i < count; i++)
            add_gpu(machine, nvml, i);
    /* NVML counts its users, so this leaves the program's own use of it alone. */
    nvml->Shutdown();
}
