#include "mem/regions.h"

#include <stdlib.h>
#include <unistd.h>

#include "abi/memory.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/thread.h"
#include "mem/window.h"

/* A peer's mapping may be held up by its waiting kernel. Past this, the region comes into use when the answers do. */
#define ANSWER_TIMEOUT (2 * SECOND)

/* There are regions only in a communicator of one domain, so a rank is its own number in that. */
struct tutti_region {
    struct tutti_region *next;
    uint64_t number; /* names it in messages */
    uint32_t slot;
    int answers;   /* from peers that have mapped it */
    bool retired;  /* deregistered, but perhaps still in a kernel's arguments */
    bool captured; /* perhaps in a graph's */
    bool awaited[MAX_RANKS];
    uint64_t addresses[MAX_RANKS]; /* of the window, in each rank's own space */
    struct window window;          /* has only this rank's part */
};

/* A peer's region, as this rank has mapped it. */
struct peer_region {
    struct peer_region *next;
    int owner;
    uint64_t number;
    struct window_part part;
};

struct region_message {
    enum { REGION_MAP, REGION_ANSWER, REGION_UNMAP } kind;
    uint32_t reserved;
    uint64_t number;
    uint64_t address;            /* in an answer; 0 if the region could not be mapped */
    struct window_handle handle; /* to map */
};

struct regions {
    const struct mem_context *context;
    int rank, size;
    bool enabled;
    atomic_bool any; /* something has been registered; only spares calls the lock */
    atomic_bool stopping;
    atomic_uint uses;          /* odd while launches are being made */
    struct peer_region *peers; /* the registrar's */

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    pthread_t registrar;
    bool running;
    int unread;
    uint64_t made;
    struct tutti_region *own;
    uint64_t generations[MAX_REGIONS]; /* as in the state. Slot 0 is for buffers that a call does not use */
};

static void wait_for_change(struct regions *regions, uint64_t nanoseconds)
{
    const struct timespec until = clock_in(nanoseconds);
    pthread_cond_timedwait(&regions->changed, &regions->lock, &until);
}

static bool is_gone(const struct regions *regions, int peer)
{
    const struct status_page *status_page = regions->context->queue->status_page;
    return __atomic_load_n(&status_page->gone[peer], __ATOMIC_RELAXED);
}

/* A peer that has gone is not worth a warning: the call that needs it will say so. */
static bool send_message(struct regions *regions, int peer, struct region_message message, int fd)
{
    return !is_gone(regions, peer) &&
           bootstrap_send(regions->context->bootstrap, peer, TAG_REGISTRAR, &message, sizeof message, fd,
                          deadline_after(ANSWER_TIMEOUT, &regions->stopping)) == TUTTI_OK;
}

/* ---- The registrar ---- */

static void map_peer_region(struct regions *regions, int owner, const struct region_message *request, int fd)
{
    struct peer_region *mapped = malloc(sizeof *mapped);
    struct region_message answer = {.kind = REGION_ANSWER, .number = request->number};
    if (mapped && window_import(regions->context->device, &request->handle, fd, &mapped->part) == TUTTI_OK) {
        *mapped = (struct peer_region){regions->peers, owner, request->number, mapped->part};
        regions->peers = mapped;
        answer.address = (uintptr_t)mapped->part.address + mapped->part.offset;
    } else {
        free(mapped);
    }
    send_message(regions, owner, answer, -1);
}

static void unmap_peer_region(struct regions *regions, int owner, uint64_t number)
{
    struct peer_region **link = &regions->peers;
    while (*link && ((*link)->owner != owner || (*link)->number != number))
        link = &(*link)->next;
    struct peer_region *mapped = *link;
    if (!mapped)
        return;
    *link = mapped->next;
    window_unmap(regions->context->device, mapped->part);
    free(mapped);
}

static void record_answer(struct regions *regions, int peer, uint64_t number, uint64_t address)
{
    pthread_mutex_lock(&regions->lock);
    for (struct tutti_region *region = regions->own; region; region = region->next) {
        if (region->number == number) {
            region->addresses[peer] = address;
            region->awaited[peer] = false;
            region->answers += address != 0;
        }
    }
    pthread_cond_broadcast(&regions->changed);
    pthread_mutex_unlock(&regions->lock);
}

static void read_message(struct regions *regions)
{
    struct region_message message;
    int peer = BOOTSTRAP_ANY_RANK, fd = -1;
    if (bootstrap_receive(regions->context->bootstrap, &peer, TAG_REGISTRAR, &message, sizeof message, &fd,
                          deadline_after(0, &regions->stopping)) != TUTTI_OK)
        return;
    if (message.kind == REGION_MAP)
        map_peer_region(regions, peer, &message, fd);
    else if (message.kind == REGION_ANSWER)
        record_answer(regions, peer, message.number, message.address);
    else
        unmap_peer_region(regions, peer, message.number);
    if (fd >= 0)
        close(fd);
}

/* Whether every launch that began before this has run. The load pairs with the store in count_use(). */
static bool is_idle(struct regions *regions)
{
    const struct stream_functions *streams = regions->context->device->backend->streams;
    return atomic_load(&regions->uses) % 2 == 0 &&
           (!streams || streams->poll(regions->context->queue) != TUTTI_IN_PROGRESS);
}

/* With the lock held, which it drops for a time. A graph's offer expires when its slot's generation moves on. If
 * that fails, so does the communicator, and the peers keep their mappings. */
static void withdraw_from_graphs(struct regions *regions, struct tutti_region *region)
{
    const struct mem_context *context = regions->context;
    uint64_t *word = &((struct state *)context->queue->state)->generations[region->slot];
    const uint64_t generation = ++regions->generations[region->slot];
    region->captured = false;
    pthread_mutex_unlock(&regions->lock);
    const tutti_status status = context->device->backend->copy(context->device, word, &generation, sizeof generation);
    if (status != TUTTI_OK) {
        (void)fail(status, "rank %d cannot take a deregistered buffer out of its graphs: %s", regions->rank,
                   tutti_last_error());
        context->on_failure(context->owner, status, tutti_last_error());
    }
    pthread_mutex_lock(&regions->lock);
}

/* Likewise. The peers may unmap once every launch that could hold an offer has run. After a failure that says nothing
 * of their kernels, which may still use the mapping, so they keep it until they destroy the communicator. */
static void release_retired(struct regions *regions, struct tutti_region **link)
{
    struct tutti_region *region = *link;
    if (region->captured) {
        withdraw_from_graphs(regions, region);
        return;
    }
    *link = region->next;
    pthread_mutex_unlock(&regions->lock);
    const bool healthy = !regions->context->has_failed(regions->context->owner);
    for (int peer = 0; peer < regions->size && healthy; peer++)
        if (peer != regions->rank)
            send_message(regions, peer, (struct region_message){.kind = REGION_UNMAP, .number = region->number}, -1);
    free(region);
    pthread_mutex_lock(&regions->lock);
}

static void *run_registrar(void *argument)
{
    struct regions *regions = argument;
    log_set_device(regions->context->device->ordinal);
    if (regions->context->move_near_device)
        regions->context->move_near_device(regions->context->owner);
    pthread_mutex_lock(&regions->lock);
    while (!atomic_load(&regions->stopping)) {
        struct tutti_region **retired = &regions->own;
        while (*retired && !(*retired)->retired)
            retired = &(*retired)->next;
        if (regions->unread) {
            regions->unread--;
            pthread_mutex_unlock(&regions->lock);
            read_message(regions);
            pthread_mutex_lock(&regions->lock);
        } else if (!*retired) {
            pthread_cond_wait(&regions->changed, &regions->lock);
        } else if (is_idle(regions)) {
            release_retired(regions, retired);
        } else {
            wait_for_change(regions, MILLISECOND);
        }
    }
    pthread_mutex_unlock(&regions->lock);
    return NULL;
}

/* With the lock held. */
static void wake_registrar(struct regions *regions)
{
    if (!regions->running && regions->context && !atomic_load(&regions->stopping))
        regions->running = thread_start(&regions->registrar, "tutti-registrar", run_registrar, regions) == TUTTI_OK;
    pthread_cond_broadcast(&regions->changed);
}

void regions_note_message(struct regions *regions)
{
    pthread_mutex_lock(&regions->lock);
    regions->unread++;
    wake_registrar(regions);
    pthread_mutex_unlock(&regions->lock);
}

/* ---- The table ---- */

struct regions *regions_create(void)
{
    struct regions *regions = calloc(1, sizeof *regions);
    if (regions) {
        pthread_mutex_init(&regions->lock, NULL);
        thread_init_condition(&regions->changed);
    }
    return regions;
}

void regions_start(struct regions *regions, const struct mem_context *context)
{
    const struct placement *placement = context->placement;
    pthread_mutex_lock(&regions->lock);
    regions->context = context;
    regions->rank = placement->rank;
    regions->size = placement->size;
    regions->enabled = placement->size > 1 && placement->cluster.domains == 1 && placement->path == PATH_DIRECT &&
                       setting_integer(SETTING_LOCAL_REGISTER);
    pthread_mutex_unlock(&regions->lock);
}

void regions_stop(struct regions *regions)
{
    if (!regions)
        return;
    pthread_mutex_lock(&regions->lock);
    atomic_store(&regions->stopping, true);
    pthread_cond_broadcast(&regions->changed);
    pthread_mutex_unlock(&regions->lock);
    if (regions->running)
        pthread_join(regions->registrar, NULL);
}

void regions_destroy(struct regions *regions)
{
    if (!regions)
        return;
    while (regions->peers)
        unmap_peer_region(regions, regions->peers->owner, regions->peers->number);
    for (struct tutti_region *region = regions->own, *next; region; region = next) {
        next = region->next;
        free(region);
    }
    pthread_cond_destroy(&regions->changed);
    pthread_mutex_destroy(&regions->lock);
    free(regions);
}

/* ---- Calls ---- */

/* The store pairs with the load in is_idle(). */
static void count_use(struct regions *regions)
{
    const unsigned uses = atomic_load_explicit(&regions->uses, memory_order_relaxed);
    atomic_store_explicit(&regions->uses, uses + 1, memory_order_release);
}

/* The lock in regions_offer() publishes this to the registrar. */
void regions_begin_use(struct regions *regions)
{
    count_use(regions);
}

void regions_end_use(struct regions *regions, bool captured)
{
    if (captured && atomic_load(&regions->any)) {
        pthread_mutex_lock(&regions->lock);
        for (struct tutti_region *region = regions->own; region; region = region->next)
            region->captured = true;
        pthread_mutex_unlock(&regions->lock);
    }
    count_use(regions);
}

bool regions_offer(struct regions *regions, const void *buffer, uint64_t bytes, struct offer *offer)
{
    if (!atomic_load(&regions->any))
        return false;
    if (bytes == 0) {
        *offer = (struct offer){0};
        return true;
    }
    struct device *device = regions->context->device;
    struct allocation now;
    if (!device->backend->identify(device, buffer, &now))
        return false;
    pthread_mutex_lock(&regions->lock);
    const struct tutti_region *region = regions->own;
    while (region && (region->window.id != now.id || region->retired || region->answers < regions->size - 1 ||
                      !window_covers(&region->window, buffer, bytes)))
        region = region->next;
    if (region) {
        const uint64_t offset = (uintptr_t)buffer - region->addresses[regions->rank];
        offer->slot = region->slot;
        offer->generation = regions->generations[region->slot];
        for (int peer = 0; peer < regions->size; peer++)
            offer->addresses[peer] = region->addresses[peer] + offset;
    }
    pthread_mutex_unlock(&regions->lock);
    return region;
}

/* ---- Registering ---- */

/* With the lock held. Gives 0 if there is none. */
static uint32_t free_slot(const struct regions *regions)
{
    bool taken[MAX_REGIONS] = {true};
    for (const struct tutti_region *region = regions->own; region; region = region->next)
        taken[region->slot] = true;
    for (uint32_t slot = 1; slot < MAX_REGIONS; slot++)
        if (!taken[slot])
            return slot;
    return 0;
}

static bool add_region(struct regions *regions, struct tutti_region *region)
{
    pthread_mutex_lock(&regions->lock);
    region->slot = free_slot(regions);
    if (region->slot) {
        region->number = ++regions->made;
        region->addresses[regions->rank] = (uintptr_t)window_local(&region->window);
        for (int peer = 0; peer < regions->size; peer++)
            region->awaited[peer] = peer != regions->rank;
        region->next = regions->own;
        regions->own = region;
        atomic_store(&regions->any, true);
    }
    pthread_mutex_unlock(&regions->lock);
    return region->slot;
}

/* With the lock held. */
static bool awaits_answers(const struct regions *regions, const struct tutti_region *region)
{
    for (int peer = 0; peer < regions->size; peer++)
        if (region->awaited[peer] && !is_gone(regions, peer))
            return true;
    return false;
}

static void send_to_peers(struct regions *regions, struct tutti_region *region, struct window_handle handle, int fd)
{
    const struct region_message request = {.kind = REGION_MAP, .number = region->number, .handle = handle};
    for (int step = 1; step < regions->size; step++) {
        const int peer = (regions->rank + step) % regions->size;
        if (!send_message(regions, peer, request, fd))
            record_answer(regions, peer, region->number, 0);
    }
    const struct deadline deadline = deadline_after(ANSWER_TIMEOUT, regions->context->abort);
    pthread_mutex_lock(&regions->lock);
    while (awaits_answers(regions, region) && !deadline_passed(deadline) && !deadline_aborted(deadline))
        wait_for_change(regions, deadline_slice(deadline));
    log_info(LOG_REG, "Registered %zu bytes at %p; %d of %d peers have mapped them", region->window.bytes,
             (void *)window_local(&region->window), region->answers, regions->size - 1);
    pthread_mutex_unlock(&regions->lock);
}

tutti_region *regions_register(struct regions *regions, struct mapping memory)
{
    if (!regions->enabled || !memory.bytes)
        return NULL;
    struct tutti_region *region = calloc(1, sizeof *region);
    struct window_handle handle;
    int fd = -1;
    if (region && window_export(regions->context, memory, &region->window, &handle, &fd) &&
        add_region(regions, region)) {
        send_to_peers(regions, region, handle, fd);
    } else {
        log_info(LOG_REG, "%zu bytes at %p cannot be shared, so calls on them are staged", memory.bytes,
                 (void *)memory.address);
        free(region);
        region = NULL;
    }
    if (fd >= 0)
        close(fd);
    return region;
}

bool regions_deregister(struct regions *regions, const tutti_region *handle)
{
    pthread_mutex_lock(&regions->lock);
    struct tutti_region *region = regions->own;
    while (region && (region != handle || region->retired))
        region = region->next;
    /* Not left to the registrar, which waits for an idle queue: the caller may free the memory and replay at once. */
    if (region && region->captured)
        withdraw_from_graphs(regions, region);
    if (region) {
        region->retired = true;
        wake_registrar(regions);
    }
    pthread_mutex_unlock(&regions->lock);
    return region;
}
