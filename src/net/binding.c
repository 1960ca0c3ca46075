#include "net/binding.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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

static struct start {
    struct start *next;
    const struct abi_plugin *calls;
    int result; /* of its init, or STARTING */
} *starts;

/* The thread that was in a plugin's init is not in the child, and has left the plugin in no known state. */
static void fail_starts_in_child(void)
{
    for (struct start *start = starts; start; start = start->next)
        if (start->result == STARTING)
            start->result = TUTTI_ERROR_SYSTEM;
}

/* It is not held during an init, which may log, fork, or take seconds. */
static struct global_lock starts_lock = GLOBAL_LOCK_INIT(fail_starts_in_child);

/* Before version 11, a plugin is started once in a process. */
static int start_once(const struct binding *binding)
{
    global_lock_take(&starts_lock);
    struct start *start = starts;
    while (start && start->calls != binding->calls)
        start = start->next;
    if (!start && (start = malloc(sizeof *start))) {
        *start = (struct start){starts, binding->calls, STARTING};
        starts = start;
        global_lock_drop(&starts_lock);
        const int result = binding->version == 10 ? binding->calls->init.v10(log_relay, ignore_event)
                                                  : binding->calls->init.v8(log_relay);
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

/* The library stays loaded: it may have left threads or handlers behind. */
static bool load(struct binding *binding, const char *name, char why[ABSENCE_BYTES])
{
    static const char *const prefixes[] = {"libnccl-net", "librccl-net"};
    char word[PATH_MAX + 16];
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    snprintf(why, ABSENCE_BYTES, "%s", library ? "it has none of ncclNetPlugin_v8 to _v12" : dlerror());
    for (int i = 0; i < 2 && !library && !strchr(name, '/') && !strstr(name, ".so"); i++) {
        snprintf(word, sizeof word, "%s-%s.so", prefixes[i], name);
        library = dlopen(word, RTLD_NOW | RTLD_LOCAL);
        if (library || i == 0)
            snprintf(why, ABSENCE_BYTES, "%s", library ? "it has none of ncclNetPlugin_v8 to _v12" : dlerror());
    }
    for (binding->version = ABI_NEWEST; library && binding->version >= ABI_OLDEST; binding->version--) {
        snprintf(word, sizeof word, "ncclNetPlugin_v%d", binding->version);
        if ((binding->calls = dlsym(library, word)))
            return true;
    }
    return false;
}

static bool start(struct binding *binding, uint64_t id, char why[ABSENCE_BYTES])
{
    binding->config.traffic_class = -1;
    const int result = binding->version >= 11
                           ? binding->calls->init.v11(&binding->context, id, &binding->config, log_relay, ignore_event)
                           : start_once(binding);
    if (result != 0) {
        snprintf(why, ABSENCE_BYTES, "its init failed with %d", result);
        return false;
    }
    if (binding->calls->devices(&binding->devices) == 0 && binding->devices > 0)
        return true;
    snprintf(why, ABSENCE_BYTES, "it has no device");
    binding_close(binding);
    return false;
}

bool binding_open(struct binding *binding, const char *wanted, uint64_t id, char absence[ABSENCE_BYTES])
{
    const char *setting = setting_text(SETTING_NET_PLUGIN);
    char list[PATH_MAX], why[ABSENCE_BYTES], *rest = NULL;
    snprintf(list, sizeof list, "%s", setting ? setting : "libnccl-net.so,librccl-net.so");
    snprintf(absence, ABSENCE_BYTES, "no plugin is loaded");
    if (strcasecmp(list, "none") == 0)
        return false;
    for (const char *name = strtok_r(list, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        const bool loaded = load(binding, name, why);
        if (loaded && wanted && strcasecmp(wanted, binding->calls->name) != 0) {
            snprintf(absence, ABSENCE_BYTES, "the plugin %.100s goes by the name %.100s", name, binding->calls->name);
            continue;
        }
        if (loaded && start(binding, id, why))
            return true;
        if (loaded || setting)
            snprintf(absence, ABSENCE_BYTES, "the plugin %.100s is of no use: %.180s", name, why);
        if (setting)
            log_alert("Tutti skips %.200s of NCCL_NET_PLUGIN: %s", name, why);
        else
            log_info(LOG_NET, "NET/Plugin: skipping %s: %s", name, why);
    }
    return false;
}

void binding_close(struct binding *binding)
{
    if (binding->version >= 11 && binding->calls->finalize)
        binding->calls->finalize(binding->context);
}

/* ---- Calls ---- */

int binding_device(const struct binding *binding, int index, struct binding_device *device)
{
    union abi_properties all;
    memset(&all, 0, sizeof all);
    const int result = binding->calls->properties(index, &all);
    const bool oldest = binding->version == 8;
    const size_t max_bytes = oldest ? 0 : binding->version < 12 ? all.v9.max_message_bytes : all.v12.max_message_bytes;
    *device = (struct binding_device){
        .name = all.v8.name ? all.v8.name : "",
        .pci_path = all.v8.pci_path ? all.v8.pci_path : "",
        /* Where a plugin offloads to the GPU, only NCCL's kernels can unpack what it brings there. */
        .memories = (oldest ? all.v8.offload : all.v9.offload) ? ABI_HOST : all.v8.memories,
        .megabits = oldest ? all.v8.megabits : all.v9.megabits,
        .force_flush = !oldest && all.v9.force_flush,
        .max_bytes = least(max_bytes ? max_bytes : SIZE_MAX, 1024 * MIB), /* test() counts in an int */
    };
    return result;
}

int binding_listen(const struct binding *binding, int device, void *handle, void **listener)
{
    return binding->version >= 11 ? binding->calls->listen.v11(binding->context, device, handle, listener)
                                  : binding->calls->listen.v8(device, handle, listener);
}

int binding_connect(struct binding *binding, int device, void *handle, void **comm)
{
    void *offload = NULL;
    if (binding->version >= 11)
        return binding->calls->connect.v11(binding->context, device, handle, comm, &offload);
    return binding->version == 10 ? binding->calls->connect.v10(device, &binding->config, handle, comm, &offload)
                                  : binding->calls->connect.v8(device, handle, comm, &offload);
}

int binding_send(const struct binding *binding, void *comm, void *data, size_t bytes, void *pin, void **request)
{
    *request = NULL;
    if (binding->version >= 10)
        return binding->calls->send.v10(comm, data, bytes, 0, pin, NULL, request);
    return binding->version == 9 ? binding->calls->send.v9(comm, data, bytes, 0, pin, request)
                                 : binding->calls->send.v8(comm, data, (int)bytes, 0, pin, request);
}

int binding_receive(const struct binding *binding, void *comm, void *data, size_t bytes, void *pin, void **request)
{
    int tag = 0, narrow = (int)bytes;
    void *event = NULL;
    *request = NULL;
    if (binding->version >= 10)
        return binding->calls->receive.v10(comm, 1, &data, &bytes, &tag, &pin, &event, request);
    return binding->version == 9 ? binding->calls->receive.v9(comm, 1, &data, &bytes, &tag, &pin, request)
                                 : binding->calls->receive.v8(comm, 1, &data, &narrow, &tag, &pin, request);
}
