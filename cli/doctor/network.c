/* What jobs across hosts need. A job on one host needs none of it, so nothing here is worse than a warning. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "doctor/doctor.h"

#define INTERFACES "/sys/class/net"
#define ADAPTERS "/sys/class/infiniband"
#define CHANNELS "/dev/nvidia-caps-imex-channels"

/* NCCL's syntax: prefixes with commas, each perhaps with a port after a colon. A first ^ negates, and then = asks for
 * whole names. */
static bool is_chosen(const char *list, const char *name)
{
    bool negated = *list == '^', exact = list[negated] == '=';
    for (const char *item = list + negated + exact; *item; item += strspn(item, ",")) {
        size_t length = strcspn(item, ",:");
        if (length && strncmp(item, name, length) == 0 && !(exact && name[length]))
            return !negated;
        item += strcspn(item, ",");
    }
    return negated;
}

void check_interfaces(void)
{
    const char *choice = cli_getenv("NCCL_SOCKET_IFNAME");
    struct string up = {""};
    int chosen = 0;
    struct folder interfaces = folder_open(INTERFACES);
    while (folder_next(&interfaces)) {
        /* Loopback and many virtual interfaces never say more than "unknown". */
        struct string state = root_text(INTERFACES "/%s/operstate", interfaces.name);
        if (strcmp(state.text, "up") != 0 && strcmp(state.text, "unknown") != 0)
            continue;
        chosen += choice && is_chosen(choice, interfaces.name);
        if (strcmp(interfaces.name, "lo") != 0)
            list_add(&up, interfaces.name);
    }
    if (interfaces.count < 0)
        found(LEVEL_UNCHECKED, "Look at `ip link`.", "Cannot read " INTERFACES);
    else if (choice && !chosen)
        found(LEVEL_WARNING, "Name an interface that is up, or unset it.",
              "NCCL_SOCKET_IFNAME=%s matches no interface that is up (%s)", choice,
              *up.text ? up.text : "only loopback");
    else if (!*up.text)
        found(LEVEL_NOTE, "Bring one up for jobs across hosts.", "No interface but loopback is up");
    else
        found(LEVEL_OK, NULL, "Up: %s", up.text);
}

struct ports {
    struct string active, idle;
    double slowest, fastest; /* Gb/s */
    int chosen;
};

static void read_ports(const char *adapter, const char *choice, struct ports *ports)
{
    for (struct folder folder = folder_open(ADAPTERS "/%s/ports", adapter); folder_next(&folder);) {
        /* "4: ACTIVE" and "400 Gb/sec (4X NDR)". */
        if (!strstr(root_text(ADAPTERS "/%s/ports/%s/state", adapter, folder.name).text, "ACTIVE")) {
            list_add(&ports->idle, sprint("%s:%s", adapter, folder.name).text);
            continue;
        }
        double rate = strtod(root_text(ADAPTERS "/%s/ports/%s/rate", adapter, folder.name).text, NULL);
        list_add(&ports->active, sprint("%s:%s (%g Gb/s)", adapter, folder.name, rate).text);
        if (choice && !is_chosen(choice, adapter))
            continue;
        ports->slowest = !ports->chosen++ || rate < ports->slowest ? rate : ports->slowest;
        ports->fastest = rate > ports->fastest ? rate : ports->fastest;
    }
}

void check_adapters(void)
{
    const char *choice = cli_getenv("NCCL_IB_HCA");
    struct ports ports = {0};
    for (struct folder adapters = folder_open(ADAPTERS); folder_next(&adapters);)
        read_ports(adapters.name, choice, &ports);
    if (*ports.active.text)
        found(LEVEL_OK, NULL, "Active: %s", ports.active.text);
    else if (!*ports.idle.text)
        found(LEVEL_OK, NULL, "There is no RDMA adapter");
    if (*ports.idle.text)
        found(LEVEL_NOTE, "Check the cable and, for InfiniBand, the subnet manager.", "Not active: %s",
              ports.idle.text);
    if (choice && !ports.chosen)
        found(LEVEL_WARNING, "Name an adapter that is active, or unset it.", "NCCL_IB_HCA=%s matches no active adapter",
              choice);
    if (ports.slowest < ports.fastest)
        found(LEVEL_WARNING, "Leave the slow ones out with NCCL_IB_HCA.", "The ports' rates differ, from %g to %g Gb/s",
              ports.slowest, ports.fastest);
    if (*ports.active.text && !root_allows(X_OK, "/dev/infiniband"))
        found(LEVEL_WARNING, "Load ib_uverbs, or give the container /dev/infiniband.",
              "Programs cannot open the adapters: there is no /dev/infiniband");
    if (*ports.active.text && !dlopen("libibverbs.so.1", RTLD_LAZY))
        found(LEVEL_WARNING, "Install rdma-core, in the container too.", "Jobs will use TCP, and not the adapters: %s",
              dlerror());
}

static bool kernel_has_rdma_dma_buf(void)
{
    struct string release = root_text("/proc/sys/kernel/osrelease");
    char *dot = NULL;
    long major = strtol(release.text, &dot, 10);
    return major > 5 || (major == 5 && *dot && strtol(dot + 1, NULL, 10) >= 12);
}

bool has_adapters(void)
{
    return !folder_is_empty(folder_open(ADAPTERS));
}

void check_gpudirect(void)
{
    struct string driver = root_text("/proc/driver/nvidia/version");
    if (has_adapters() && !can_read_bus())
        return;
    if (!has_adapters() || !gpus_on_bus(NVIDIA))
        found(LEVEL_OK, NULL, "Does not matter without both an NVIDIA GPU and an RDMA adapter");
    else if (root_allows(F_OK, "/sys/module/nvidia_peermem") || root_allows(F_OK, "/sys/module/nv_peer_mem"))
        found(LEVEL_OK, NULL, "Adapters can reach the GPUs' memory through the peermem module");
    else if (!*driver.text)
        found(LEVEL_UNCHECKED, "See the versions check.",
              "nvidia_peermem is not loaded, and no driver says if it has dma-buf");
    else if (strstr(driver.text, "Open Kernel Module") && kernel_has_rdma_dma_buf())
        found(LEVEL_OK, NULL, "The kernel and the driver offer dma-buf, by which adapters reach the GPUs' memory");
    else
        found(LEVEL_WARNING,
              "Run `sudo modprobe nvidia_peermem`, or use NVIDIA's open kernel modules on Linux 5.12 or "
              "later.",
              "With neither nvidia_peermem nor dma-buf, adapters cannot reach the GPUs' memory, so data goes through "
              "the host's");
}

void check_imex(void)
{
    struct string usable = {""};
    for (struct folder channels = folder_open(CHANNELS); folder_next(&channels);)
        if (root_allows(R_OK, CHANNELS "/%s", channels.name))
            list_add(&usable, channels.name);
    if (*usable.text)
        found(LEVEL_OK, NULL, "This user has the IMEX channels %s", usable.text);
    else if (!strstr(root_text("/proc/devices").text, "nvidia-caps-imex-channels"))
        found(LEVEL_OK, NULL, "No driver here has IMEX channels");
    else
        found(LEVEL_NOTE,
              "Only NVLink between hosts needs one: load the driver with NVreg_CreateImexChannel0=1, and give a "
              "container " CHANNELS ".",
              "This user has no IMEX channel");
}
