#include "net/plugin/loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "base/thread.h"

/* ---- Loading ---- */

static int ignore_event(void **event, int type, void *parent, int64_t plugin, void *data)
{
    (void)event, (void)type, (void)parent, (void)plugin, (void)data;
    return 0;
}

enum { STARTING = -1 };

static struct plugin_start {
    struct plugin_start *next;
    const void *symbol;
    int result; /* of its init, or STARTING */
} *starts;

/* The thread that was in a plugin's init is not in the child, and has left the plugin in no known state. */
static void fail_starts_in_child(void)
{
    for (struct plugin_start *start = starts; start; start = start->next)
        if (start->result == STARTING)
            start->result = TUTTI_ERROR_SYSTEM;
}

/* It is not held during an init, which may log, fork, or take seconds. */
static struct global_lock starts_lock = GLOBAL_LOCK_INIT(fail_starts_in_child);

/* Before version 11, a plugin is started once in a process. */
static int start_once(const struct net_plugin *plugin)
{
    global_lock_take(&starts_lock);
    struct plugin_start *start = starts;
    while (start && start->symbol != plugin->symbol)
        start = start->next;
    if (!start && (start = malloc(sizeof *start))) {
        *start = (struct plugin_start){starts, plugin->symbol, STARTING};
        starts = start;
        global_lock_drop(&starts_lock);
        const int result = plugin->version == 10 ? plugin->calls->init.v10(log_relay, ignore_event)
                                                 : plugin->calls->init.v5(log_relay);
        global_lock_take(&starts_lock);
        start->result = result == STARTING ? TUTTI_ERROR_SYSTEM : result;
    }
    while (start && start->result == STARTING) {
        global_lock_drop(&starts_lock);
        clock_sleep(MILLISECOND);
        global_lock_take(&starts_lock);
    }
    const int result = start ? start->result : TUTTI_ERROR_SYSTEM;
    global_lock_drop(&starts_lock);
    return result;
}

static const struct abi_plugin *widen(struct net_plugin *plugin)
{
    const size_t gap = offsetof(struct abi_plugin, pin_dma_buf), rest = offsetof(struct abi_plugin, unpin);
    memcpy(&plugin->widened, plugin->symbol, gap);
    memcpy((char *)&plugin->widened + rest, (const char *)plugin->symbol + gap,
           offsetof(struct abi_plugin, for_offload) - rest);
    return &plugin->widened;
}

/* The library stays loaded: it may have left threads or handlers behind. */
static bool load(struct net_plugin *plugin, const char *name, bool *exists, char why[REASON_BYTES])
{
    static const char *const prefixes[] = {"libnccl-net", "librccl-net"};
    char word[PATH_MAX + 16];
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    snprintf(why, REASON_BYTES, "%s", library ? "it has none of ncclNetPlugin_v5 to _v12" : dlerror());
    for (int i = 0; i < 2 && !library && !strchr(name, '/') && !strstr(name, ".so"); i++) {
        snprintf(word, sizeof word, "%s-%s.so", prefixes[i], name);
        library = dlopen(word, RTLD_NOW | RTLD_LOCAL);
        if (library || i == 0)
            snprintf(why, REASON_BYTES, "%s", library ? "it has none of ncclNetPlugin_v5 to _v12" : dlerror());
    }
    *exists = library;
    for (plugin->version = ABI_NEWEST; library && plugin->version >= ABI_OLDEST; plugin->version--) {
        snprintf(word, sizeof word, "ncclNetPlugin_v%d", plugin->version);
        if ((plugin->symbol = dlsym(library, word))) {
            plugin->calls = plugin->version == 5 ? widen(plugin) : plugin->symbol;
            return true;
        }
    }
    return false;
}

static void finalize(struct net_plugin *plugin)
{
    if (plugin->version >= 11 && plugin->calls->finalize)
        plugin->calls->finalize(plugin->context);
}

static bool start(struct net_plugin *plugin, uint64_t id, char why[REASON_BYTES])
{
    plugin->config.traffic_class = -1;
    const int result = plugin->version >= 11
                           ? plugin->calls->init.v11(&plugin->context, id, &plugin->config, log_relay, ignore_event)
                           : start_once(plugin);
    if (result != 0) {
        snprintf(why, REASON_BYTES, "its init failed with %d", result);
        return false;
    }
    if (plugin->calls->devices(&plugin->device_count) == 0 && plugin->device_count > 0)
        return true;
    snprintf(why, REASON_BYTES, "it has no device");
    finalize(plugin);
    return false;
}

static bool start_first(struct net_plugin *plugin, const char *wanted, struct secret secret, bool warns,
                        char reason[REASON_BYTES])
{
    const char *setting = setting_text(SETTING_NET_PLUGIN);
    char list[PATH_MAX], why[REASON_BYTES], *rest = NULL;
    snprintf(list, sizeof list, "%s", setting ? setting : "libnccl-net.so,librccl-net.so");
    snprintf(reason, REASON_BYTES, "no plugin is loaded");
    if (strcasecmp(list, "none") == 0)
        return false;
    for (const char *name = strtok_r(list, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        bool exists;
        const bool loaded = load(plugin, name, &exists, why);
        if (loaded && wanted && strcasecmp(wanted, plugin->calls->name) != 0) {
            snprintf(reason, REASON_BYTES, "the plugin %.100s goes by the name %.100s", name, plugin->calls->name);
            continue;
        }
        if (loaded && start(plugin, secret_hash(secret, "plugin", 6), why))
            return true;
        if (loaded || setting)
            snprintf(reason, REASON_BYTES, "the plugin %.100s is of no use: %.180s", name, why);
        if (warns && (setting || (exists && !loaded)))
            log_alert("Tutti skips %.200s%s: %s", name, setting ? " of NCCL_NET_PLUGIN" : "", why);
        else if (warns)
            log_info(LOG_NET, "NET/Plugin: skipping %s: %s", name, why);
    }
    return false;
}

/* ---- Its devices ---- */

struct net_plugin_device {
    const char *name, *pci_path;
    int memories, megabits;
    bool force_flush;
    uint64_t max_bytes;
};

static int get_device(const struct net_plugin *plugin, int index, struct net_plugin_device *device)
{
    union abi_properties all;
    memset(&all, 0, sizeof all);
    const int result = plugin->calls->properties(index, &all);
    const int version = plugin->version;
    const int offload = version < 8 ? all.v5.offload : version == 8 ? all.v8.offload : all.v9.offload;
    const size_t max_bytes = version < 9 ? 0 : version < 12 ? all.v9.max_message_bytes : all.v12.max_message_bytes;
    *device = (struct net_plugin_device){
        .name = all.v8.name ? all.v8.name : "",
        .pci_path = all.v8.pci_path ? all.v8.pci_path : "",
        /* Where a plugin offloads to the GPU, only NCCL's kernels can unpack what it brings there. */
        .memories = offload ? ABI_HOST : all.v8.memories,
        .megabits = version < 8    ? all.v5.megabits
                    : version == 8 ? all.v8.megabits
                                   : all.v9.megabits,
        .force_flush = version >= 9 && all.v9.force_flush,
        .max_bytes = least(max_bytes ? max_bytes : SIZE_MAX, 1024 * MIB), /* test() counts in an int */
    };
    return result;
}

static tutti_status choose_devices(struct transport *transport, struct net_plugin *plugin)
{
    struct net_adapter *adapters = calloc(plugin->device_count, sizeof *adapters);
    if (!adapters)
        return fail_system("cannot set up the network");
    struct net_plugin_device device;
    int result = 0;
    for (int i = 0; i < plugin->device_count && result == 0; i++)
        if ((result = get_device(plugin, i, &device)) == 0)
            adapters[i] =
                adapter_describe(transport, i, device.name, device.pci_path, device.megabits > 0 ? device.megabits : 0);
    const int share = adapters_choose(transport, adapters, plugin->device_count);
    transport->striping = (struct striping){share, .from = 1, .least_piece = 256 * KIB, .most_piece = UINT64_MAX};
    plugin->memories = ABI_HOST | ABI_GPU | (plugin->calls->pin_dma_buf ? ABI_DMA_BUF : 0);
    for (int i = 0; i < share && result == 0; i++) {
        plugin->devices[i] = adapters[i].id;
        result = get_device(plugin, adapters[i].id, &device);
        plugin->memories &= device.memories;
        transport->flushes |= device.force_flush;
        transport->striping.most_piece = least(transport->striping.most_piece, device.max_bytes);
    }
    transport->traits.gpu_direct &= !!(plugin->memories & ABI_GPU);
    free(adapters);
    return result == 0 ? TUTTI_OK
                       : fail(TUTTI_ERROR_SYSTEM, "the getProperties of the net plugin %s failed with %d",
                              transport->traits.network, result);
}

tutti_status plugin_open(struct transport *transport, const char *wanted)
{
    struct net_plugin *plugin = calloc(1, sizeof *plugin);
    if (!plugin)
        return fail_system("cannot set up the network");
    if (!start_first(plugin, wanted, transport->options->secret, true, transport->reason)) {
        free(plugin);
        return TUTTI_ERROR_UNSUPPORTED;
    }
    transport->state = plugin;
    transport->traits.kind = NET_PLUGIN;
    snprintf(transport->traits.network, sizeof transport->traits.network, "%s", plugin->calls->name);
    log_info(LOG_INIT | LOG_NET, "NET/Plugin: Loaded net plugin %s (v%d)", transport->traits.network, plugin->version);
    const tutti_status status = choose_devices(transport, plugin);
    return status == TUTTI_OK ? plugin_owner_start(transport->options->device, &plugin->owner) : status;
}

struct net_plugin *plugin_start_early(struct secret secret)
{
    char reason[REASON_BYTES];
    struct net_plugin *plugin = calloc(1, sizeof *plugin);
    if (plugin && start_first(plugin, setting_text(SETTING_NET), secret, false, reason))
        return plugin;
    free(plugin);
    return NULL;
}

void plugin_release(struct net_plugin *plugin)
{
    if (plugin)
        finalize(plugin);
    free(plugin);
}

void plugin_close(struct transport *transport)
{
    struct net_plugin *plugin = transport->state;
    plugin_owner_stop(plugin->owner);
    plugin_release(plugin);
}

/* ---- Calls ---- */

struct connection_call {
    struct net_plugin *plugin;
    int device;
    void *handle, **made;
};

static int call_listen(const void *argument)
{
    const struct connection_call *call = argument;
    const struct net_plugin *plugin = call->plugin;
    return plugin->version >= 11 ? plugin->calls->listen.v11(plugin->context, call->device, call->handle, call->made)
                                 : plugin->calls->listen.v5(call->device, call->handle, call->made);
}

static int call_connect(const void *argument)
{
    const struct connection_call *call = argument;
    struct net_plugin *plugin = call->plugin;
    void *offload = NULL;
    if (plugin->version >= 11)
        return plugin->calls->connect.v11(plugin->context, call->device, call->handle, call->made, &offload);
    if (plugin->version == 10)
        return plugin->calls->connect.v10(call->device, &plugin->config, call->handle, call->made, &offload);
    return plugin->version < 7 ? plugin->calls->connect.v5(call->device, call->handle, call->made)
                               : plugin->calls->connect.v7(call->device, call->handle, call->made, &offload);
}

int plugin_listen(struct net_plugin *plugin, int device, void *handle, void **listener)
{
    return plugin_owner_call(plugin->owner, call_listen, &(struct connection_call){plugin, device, handle, listener});
}

int plugin_connect(struct net_plugin *plugin, int device, void *handle, void **comm)
{
    return plugin_owner_call(plugin->owner, call_connect, &(struct connection_call){plugin, device, handle, comm});
}

int plugin_accept(const struct net_plugin *plugin, void *listener, void **comm)
{
    void *offload = NULL;
    return plugin->version < 7 ? plugin->calls->accept.v5(listener, comm)
                               : plugin->calls->accept.v7(listener, comm, &offload);
}

int plugin_send(const struct net_plugin *plugin, void *comm, void *data, size_t bytes, void *pin, void **request)
{
    *request = NULL;
    if (plugin->version >= 10)
        return plugin->calls->send.v10(comm, data, bytes, 0, pin, NULL, request);
    return plugin->version == 9 ? plugin->calls->send.v9(comm, data, bytes, 0, pin, request)
                                : plugin->calls->send.v5(comm, data, (int)bytes, 0, pin, request);
}

int plugin_receive(const struct net_plugin *plugin, void *comm, void *data, size_t bytes, void *pin, void **request)
{
    int tag = 0, narrow = (int)bytes;
    void *event = NULL;
    *request = NULL;
    if (plugin->version >= 10)
        return plugin->calls->receive.v10(comm, 1, &data, &bytes, &tag, &pin, &event, request);
    return plugin->version == 9 ? plugin->calls->receive.v9(comm, 1, &data, &bytes, &tag, &pin, request)
                                : plugin->calls->receive.v5(comm, 1, &data, &narrow, &tag, &pin, request);
}

/* ---- Memory ---- */

/* Passes are counted, so that time in which we did not run is not. */
#define CONNECTING_PASSES 10000
#define CONNECTING_NAP (200 * MICROSECOND)

struct plugin_loopback {
    char handle[ABI_HANDLE_BYTES];
    void *listener, *sender, *receiver, *registration;
    bool registered;
};

/* A region of GPU memory under a net plugin, which registers memory for each connection, and so only once the proxy
 * makes one. By then it is too late to call the driver, or to fall back to host memory. So the region is exported in
 * advance, and is registered on a loopback connection of each adapter. That shows whether the plugin takes it, and
 * keeps it in the plugin's registration cache. */
struct gpu_region {
    struct dma_buf buffer;
    bool exported;
    struct plugin_loopback loopbacks[MAX_ADAPTERS];
};

int plugin_register(const struct net_plugin *plugin, void *comm, const struct region *region, void **handle)
{
    const struct gpu_region *gpu = region->pins[0];
    if (gpu && gpu->exported &&
        plugin->calls->pin_dma_buf(comm, gpu->buffer.pages.address, gpu->buffer.pages.bytes, ABI_GPU,
                                   gpu->buffer.offset, gpu->buffer.fd, handle) == 0)
        return 0;
    const int memory = gpu ? ABI_GPU : ABI_HOST;
    if (plugin->version >= 8)
        return plugin->calls->pin.v8(comm, region->address, region->bytes, memory, handle);
    return region->bytes > INT_MAX ? TUTTI_ERROR_ARGUMENT
                                   : plugin->calls->pin.v5(comm, region->address, (int)region->bytes, memory, handle);
}

static bool connect_loopback(struct net_plugin *plugin, int device, struct plugin_loopback *loopback)
{
    int result = plugin_listen(plugin, device, loopback->handle, &loopback->listener);
    for (int pass = 0; result == 0 && pass < CONNECTING_PASSES; pass++) {
        if (!loopback->sender)
            result = plugin_connect(plugin, device, loopback->handle, &loopback->sender);
        if (result == 0 && !loopback->receiver)
            result = plugin_accept(plugin, loopback->listener, &loopback->receiver);
        if (result == 0 && loopback->sender && loopback->receiver)
            return true;
        clock_sleep(CONNECTING_NAP);
    }
    return false;
}

tutti_status plugin_pin(struct transport *transport, struct region *region)
{
    if (!region->on_device)
        return TUTTI_OK;
    struct net_plugin *plugin = transport->state;
    struct gpu_region *made = region->pins[0] = calloc(1, sizeof *made);
    if (!made)
        return fail_system("cannot register memory for the network");
    made->exported = plugin->memories & ABI_DMA_BUF && region_export(transport->options->device, region, &made->buffer);
    for (int i = 0; i < transport->striping.streams; i++) {
        struct plugin_loopback *loopback = &made->loopbacks[i];
        if (!connect_loopback(plugin, plugin->devices[i], loopback)) {
            log_info(LOG_NET, "NET/Plugin: device %d does not connect to itself, so GPUDirect is untried",
                     plugin->devices[i]);
            break;
        }
        const int result = plugin_register(plugin, loopback->receiver, region, &loopback->registration);
        loopback->registered = result == 0;
        if (result != 0) {
            plugin_unpin(plugin, region);
            return fail(TUTTI_ERROR_SYSTEM, "%s cannot register %zu bytes of the GPU's memory (error %d)",
                        transport->traits.name, region->bytes, result);
        }
    }
    return TUTTI_OK;
}

void plugin_unpin(const struct net_plugin *plugin, struct region *region)
{
    struct gpu_region *gpu = region->pins[0];
    if (!gpu)
        return;
    const struct abi_plugin *calls = plugin->calls;
    for (const struct plugin_loopback *each = gpu->loopbacks; each < gpu->loopbacks + MAX_ADAPTERS; each++) {
        if (each->registered)
            calls->unpin(each->receiver, each->registration);
        if (each->sender)
            calls->close_send(each->sender);
        if (each->receiver)
            calls->close_receive(each->receiver);
        if (each->listener)
            calls->close_listener(each->listener);
    }
    if (gpu->exported)
        close(gpu->buffer.fd);
    free(gpu);
}
