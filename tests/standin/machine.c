/* The host's GPUs, as the environment describes them, and their contexts. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin/core.h"

struct standin_machine standin;
_Thread_local struct standin_context *standin_current;
pthread_mutex_t core_lock = PTHREAD_MUTEX_INITIALIZER;

static struct list contexts;

void *grab(size_t bytes)
{
    void *memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
    if (!memory)
        abort();
    return memset(memory, 0, bytes);
}

static atomic_long until_refusal;

long standin_refuse(long k)
{
    return atomic_exchange(&until_refusal, k);
}

bool is_refused(void)
{
    return atomic_fetch_sub(&until_refusal, 1) == 1;
}

void list_add(struct list *list, void *item)
{
    list->items = reallocarray(list->items, list->count + 1, sizeof item);
    if (!list->items)
        abort();
    list->items[list->count++] = item;
}

bool list_has(const struct list *list, const void *item)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i] == item)
            return true;
    return false;
}

void list_clear(struct list *list)
{
    free(list->items);
    *list = (struct list){0};
}

static int number(const char *name, int usual)
{
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : usual;
}

static enum standin_fault read_fault(void)
{
    static const char *const names[] = {"",     "lose",       "lose_stores", "damage",    "damage_all",
                                        "hide", "no_sharing", "no_pinning",  "no_binary", "new_ptx"};
    const char *text = getenv("STANDIN_FAULT");
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strcmp(text ? text : "", names[i]) == 0)
            return (enum standin_fault)i;
    fprintf(stderr, "STANDIN_FAULT=%s is unknown\n", text);
    abort();
}

static struct standin_gpu describe(int index)
{
    struct standin_gpu gpu = {index, 0xabcd, 16 + (number("STANDIN_MIG", 0) ? 0 : index), 0, {0}};
    char *bus = getenv("STANDIN_BUSES");
    for (int i = 0; bus && i < index; i++)
        bus = strchr(bus, ',') ? strchr(bus, ',') + 1 : NULL;
    if (bus) {
        gpu.domain = strtoul(bus, &bus, 16);
        gpu.bus = strtoul(bus + 1, &bus, 16);
        gpu.device = strtoul(bus + 1, &bus, 16);
    }
    memcpy(gpu.uuid, &standin.host, sizeof standin.host);
    gpu.uuid[15] = index + 1;
    return gpu;
}

static void read_machine(const char *visible)
{
    const int installed = number("STANDIN_GPUS", 8);
    for (const char *host = getenv("NCCL_HOSTID"); host && *host; host++)
        standin.host = standin.host * 1000003 + (unsigned char)*host;
    standin.processors = number("STANDIN_PROCESSORS", 2);
    standin.architecture = number("STANDIN_ARCH", 90);
    standin.driver = number("STANDIN_DRIVER", 13000);
    standin.island = number("STANDIN_MIG", 0) ? 1 : number("STANDIN_ISLAND", STANDIN_MAX_GPUS);
    standin.fabric = number("STANDIN_FABRIC", -1);
    standin.fault = read_fault();

    /* The list ends at its first entry that names no GPU. */
    char *list = getenv(visible), *end = NULL;
    while (standin.count < installed && standin.count < STANDIN_MAX_GPUS) {
        const long index = list ? strtol(list, &end, 10) : standin.count;
        if ((list && end == list) || index < 0 || index >= installed)
            break;
        standin.gpus[standin.count++] = describe((int)index);
        list = list ? end + (*end == ',') : NULL;
    }
}

int standin_start(const char *visible)
{
    LOCKED;
    if (!standin.processors)
        read_machine(visible);
    return standin.count ? STANDIN_OK : STANDIN_NO_DEVICE;
}

bool standin_are_peers(int number, int other_number)
{
    return number / standin.island == other_number / standin.island;
}

static struct standin_context *add_context(int ordinal)
{
    struct standin_context *context = grab(sizeof *context);
    list_add(&contexts, context);
    *context = (struct standin_context){.ordinal = ordinal, .id = contexts.count};
    return context;
}

struct standin_context *standin_create_context(int ordinal)
{
    LOCKED;
    return add_context(ordinal);
}

struct standin_context *standin_primary(int ordinal)
{
    static struct standin_context *primaries[STANDIN_MAX_GPUS];
    LOCKED;
    if (!primaries[ordinal])
        primaries[ordinal] = add_context(ordinal);
    return primaries[ordinal];
}
