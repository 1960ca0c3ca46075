#include "mem/regions.h"

#include <stdlib.h>
#include <unistd.h>

#include "api/group.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/thread.h"
#include "health/health.h"

/* A peer's mapping may be held up by its waiting kernel. Past this, the region comes into use when the answers do. */
#define ANSWER_PATIENCE (2 * SECOND)

struct tutti_region {
    struct tutti_region *next;
    struct mapping given;
    struct allocation allocation;
    uint64_t ticket; /* names it in mail */
    uint32_t slot;
    int answers;   /* from peers that have mapped it */
    bool retired;  /* deregistered, but perhaps still in a kernel's arguments */
    bool captured; /* perhaps in a graph's */
    bool awaited[MAX_RANKS];
    uint64_t addresses[MAX_RANKS];
};

/* A peer's region, as this rank has mapped it. */
struct guest {
    struct guest *next;
    int owner;
    uint64_t ticket;
    struct mapping mapping;
};

struct note {
    enum { NOTE_OFFER, NOTE_ANSWER, NOTE_RELEASE } kind;
    uint32_t reserved;
    uint64_t ticket;
    uint64_t value; /* an offer's bytes; an answer's address, or 0 if it could not be mapped */
};

struct regions {
    tutti_comm *comm;
    bool enabled;
    atomic_bool any; /* something has been registered */
    atomic_bool stopping;
    atomic_uint uses;     /* odd while launches are being made */
    struct guest *guests; /* the registrar's */

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t news;
    pthread_t registrar;
    bool running;
    int unread, retired;
    uint64_t tickets;
    struct tutti_region *own;
    uint64_t generations[MAX_REGIONS]; /* as in the state. Slot 0 is for buffers that a call does not use */
};

static struct deadline patience(struct regions *regions, uint64_t nanoseconds)
{
    return deadline_after(nanoseconds, &regions->stopping);
}

static void wait_for_news(struct regions *regions, uint64_t nanoseconds)
{
    struct timespec until = clock_in(nanoseconds);
    pthread_cond_timedwait(&regions->news, &regions->lock, &until);
}

static bool is_gone(const tutti_comm *comm, int peer)
{
    return __atomic_load_n(&((struct watch *)comm->queue->watch)->gone[peer], __ATOMIC_RELAXED);
}

/* A peer that has gone is not worth a warning: the call that needs it will say so. */
static bool send_note(struct regions *regions, int peer, struct note note, int fd)
{
    const tutti_comm *comm = regions->comm;
    return !is_gone(comm, peer) && bootstrap_send(comm->bootstrap, peer, MAIL_REGION, &note, sizeof note, fd,
                                                  patience(regions, ANSWER_PATIENCE)) == TUTTI_OK;
}

/* ---- The registrar ---- */

static void admit(struct regions *regions, int owner, struct note offer, int fd)
{
    struct device *device = regions->comm->device;
    struct guest *guest = malloc(sizeof *guest);
    struct note answer = {.kind = NOTE_ANSWER, .ticket = offer.ticket};
    if (guest && device->backend->import(device, fd, offer.value, &guest->mapping) == TUTTI_OK) {
        *guest = (struct guest){regions->guests, owner, offer.ticket, guest->mapping};
        regions->guests = guest;
        answer.value = (uintptr_t)guest->mapping.address;
    } else {
        free(guest);
    }
    send_note(regions, owner, answer, -1);
}

static void evict(struct regions *regions, struct guest **link)
{
    struct guest *guest = *link;
    *link = guest->next;
    regions->comm->device->backend->unmap(regions->comm->device, guest->mapping);
    free(guest);
}

static void release(struct regions *regions, int owner, uint64_t ticket)
{
    struct guest **link = &regions->guests;
    while (*link && ((*link)->owner != owner || (*link)->ticket != ticket))
        link = &(*link)->next;
    if (*link)
        evict(regions, link);
}

static void file_answer(struct regions *regions, int peer, struct note answer)
{
    pthread_mutex_lock(&regions->lock);
    for (struct tutti_region *region = regions->own; region; region = region->next) {
        if (region->ticket == answer.ticket) {
            region->addresses[peer] = answer.value;
            region->awaited[peer] = false;
            region->answers += answer.value != 0;
        }
    }
    pthread_cond_broadcast(&regions->news);
    pthread_mutex_unlock(&regions->lock);
}

static void read_note(struct regions *regions)
{
    struct note note;
    int peer = BOOTSTRAP_ANY_RANK, fd = -1;
    if (bootstrap_receive(regions->comm->bootstrap, &peer, MAIL_REGION, &note, sizeof note, &fd,
                          patience(regions, 0)) != TUTTI_OK)
        return;
    if (note.kind == NOTE_OFFER)
        admit(regions, peer, note, fd);
    else if (note.kind == NOTE_ANSWER)
        file_answer(regions, peer, note);
    else
        release(regions, peer, note.ticket);
    if (fd >= 0)
        close(fd);
}

/* Whether every launch that began before this has run. The loads pair with regions_end_use(). */
static bool is_quiet(struct regions *regions)
{
    const tutti_comm *comm = regions->comm;
    return atomic_load(&regions->uses) % 2 == 0 &&
           (!comm_is_asynchronous(comm) || comm->device->backend->streams->poll(comm->queue) != TUTTI_IN_PROGRESS);
}

/* With the lock held, which it drops for a time. A graph's offer lapses when its slot's generation moves on. If
 * that fails, so does the communicator, and the peers keep their mappings. */
static void withdraw_from_graphs(struct regions *regions, struct tutti_region *region)
{
    tutti_comm *comm = regions->comm;
    uint64_t *word = &comm->context.state->generations[region->slot];
    uint64_t generation = ++regions->generations[region->slot];
    region->captured = false;
    pthread_mutex_unlock(&regions->lock);
    const tutti_status status = comm->device->backend->copy(comm->device, word, &generation, sizeof generation);
    if (status != TUTTI_OK) {
        fail(status, "rank %d cannot take a deregistered buffer out of its graphs: %s", comm->rank, tutti_last_error());
        health_report(comm->health, status, tutti_last_error());
    }
    pthread_mutex_lock(&regions->lock);
}

/* Likewise. The peers may unmap once every launch that could hold an offer has run. After a failure that says nothing
 * of their kernels, which may still use the mapping, so they keep it until they destroy the communicator. */
static bool let_go(struct regions *regions, struct tutti_region *region)
{
    tutti_comm *comm = regions->comm;
    if (!is_quiet(regions))
        return false;
    if (region->captured) {
        withdraw_from_graphs(regions, region);
        return true;
    }
    struct tutti_region **link = &regions->own;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    regions->retired--;
    pthread_mutex_unlock(&regions->lock);
    bool healthy = health_status(comm->health) == TUTTI_OK;
    for (int peer = 0; peer < comm->size && healthy; peer++)
        if (peer != comm->rank)
            send_note(regions, peer, (struct note){.kind = NOTE_RELEASE, .ticket = region->ticket}, -1);
    free(region);
    pthread_mutex_lock(&regions->lock);
    return true;
}

static struct tutti_region *first_retired(const struct regions *regions)
{
    struct tutti_region *region = regions->retired ? regions->own : NULL;
    while (region && !region->retired)
        region = region->next;
    return region;
}

static void *serve(void *argument)
{
    struct regions *regions = argument;
    log_set_device(regions->comm->device->ordinal);
    paths_settle(&regions->comm->paths, pthread_self());
    pthread_mutex_lock(&regions->lock);
    while (!atomic_load(&regions->stopping)) {
        if (regions->unread) {
            regions->unread--;
            pthread_mutex_unlock(&regions->lock);
            read_note(regions);
            pthread_mutex_lock(&regions->lock);
        } else if (!regions->retired) {
            pthread_cond_wait(&regions->news, &regions->lock);
        } else if (!let_go(regions, first_retired(regions))) {
            wait_for_news(regions, MILLISECOND);
        }
    }
    pthread_mutex_unlock(&regions->lock);
    return NULL;
}

/* With the lock held. */
static void wake_registrar(struct regions *regions)
{
    if (!regions->running && !atomic_load(&regions->stopping))
        regions->running = thread_start(&regions->registrar, "tutti-registrar", serve, regions) == TUTTI_OK;
    pthread_cond_broadcast(&regions->news);
}

void regions_note_mail(struct regions *regions)
{
    pthread_mutex_lock(&regions->lock);
    regions->unread++;
    wake_registrar(regions);
    pthread_mutex_unlock(&regions->lock);
}

/* ---- Life ---- */

tutti_status regions_create(tutti_comm *comm, struct regions **regions)
{
    *regions = calloc(1, sizeof **regions);
    if (!*regions)
        return fail_system("rank %d cannot allocate its table of regions", comm->rank);
    (*regions)->comm = comm;
    (*regions)->enabled = comm->size > 1 && setting_integer(SETTING_LOCAL_REGISTER);
    pthread_mutex_init(&(*regions)->lock, NULL);
    thread_init_condition(&(*regions)->news);
    return TUTTI_OK;
}

void regions_stop(struct regions *regions)
{
    if (!regions)
        return;
    pthread_mutex_lock(&regions->lock);
    atomic_store(&regions->stopping, true);
    pthread_cond_broadcast(&regions->news);
    pthread_mutex_unlock(&regions->lock);
    if (regions->running)
        pthread_join(regions->registrar, NULL);
}

void regions_destroy(struct regions *regions)
{
    if (!regions)
        return;
    while (regions->guests)
        evict(regions, &regions->guests);
    while (regions->own) {
        struct tutti_region *region = regions->own;
        regions->own = region->next;
        free(region);
    }
    pthread_cond_destroy(&regions->news);
    pthread_mutex_destroy(&regions->lock);
    free(regions);
}

/* ---- Use ---- */

static void count_use(struct regions *regions)
{
    unsigned uses = atomic_load_explicit(&regions->uses, memory_order_relaxed);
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

static bool covers(struct mapping mapping, const void *buffer, uint64_t bytes)
{
    uintptr_t offset = (uintptr_t)buffer - (uintptr_t)mapping.address;
    return offset < mapping.bytes && bytes <= mapping.bytes - offset;
}

bool regions_offer(struct regions *regions, const void *buffer, uint64_t bytes, struct offer *offer)
{
    if (!atomic_load(&regions->any))
        return false;
    const tutti_comm *comm = regions->comm;
    if (bytes == 0) {
        *offer = (struct offer){0};
        return true;
    }
    struct allocation now;
    if (!comm->device->backend->identify(comm->device, buffer, &now))
        return false;
    pthread_mutex_lock(&regions->lock);
    const struct tutti_region *region = regions->own;
    while (region && (region->allocation.id != now.id || region->retired || region->answers < comm->size - 1 ||
                      !covers(region->given, buffer, bytes)))
        region = region->next;
    if (region) {
        offer->slot = region->slot;
        offer->generation = regions->generations[region->slot];
        for (int peer = 0; peer < comm->size; peer++)
            offer->addresses[peer] = region->addresses[peer] + (uint64_t)((const char *)buffer - now.whole.address);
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

static bool list_region(struct regions *regions, struct tutti_region *region)
{
    pthread_mutex_lock(&regions->lock);
    region->slot = free_slot(regions);
    if (region->slot) {
        region->ticket = ++regions->tickets;
        region->addresses[regions->comm->rank] = (uintptr_t)region->allocation.whole.address;
        for (int peer = 0; peer < regions->comm->size; peer++)
            region->awaited[peer] = peer != regions->comm->rank;
        region->next = regions->own;
        regions->own = region;
        atomic_store(&regions->any, true);
    }
    pthread_mutex_unlock(&regions->lock);
    return region->slot;
}

/* With the lock held. */
static bool awaits_answers(const tutti_comm *comm, const struct tutti_region *region)
{
    for (int peer = 0; peer < comm->size; peer++)
        if (region->awaited[peer] && !is_gone(comm, peer))
            return true;
    return false;
}

static void offer_to_peers(struct regions *regions, struct tutti_region *region, int fd)
{
    const tutti_comm *comm = regions->comm;
    struct note offer = {.kind = NOTE_OFFER, .ticket = region->ticket, .value = region->allocation.whole.bytes};
    for (int step = 1; step < comm->size; step++) {
        int peer = (comm->rank + step) % comm->size;
        if (!send_note(regions, peer, offer, fd))
            file_answer(regions, peer, (struct note){.kind = NOTE_ANSWER, .ticket = region->ticket});
    }
    struct deadline deadline = deadline_after(ANSWER_PATIENCE, &comm->stop_making);
    pthread_mutex_lock(&regions->lock);
    while (awaits_answers(comm, region) && !deadline_passed(deadline) && !deadline_aborted(deadline))
        wait_for_news(regions, deadline_slice(deadline));
    log_info(LOG_REG, "Registered %zu bytes at %p; %d of %d peers have mapped them", region->given.bytes,
             (void *)region->given.address, region->answers, comm->size - 1);
    pthread_mutex_unlock(&regions->lock);
}

static struct tutti_region *share(struct regions *regions, struct mapping given)
{
    struct device *device = regions->comm->device;
    struct tutti_region *region = calloc(1, sizeof *region);
    int fd = -1;
    if (region)
        region->given = given;
    if (region && device->backend->identify(device, given.address, &region->allocation) &&
        covers(region->allocation.whole, given.address, given.bytes) &&
        device->backend->export(device, region->allocation.whole, &fd) && list_region(regions, region)) {
        offer_to_peers(regions, region, fd);
    } else {
        log_info(LOG_REG, "%zu bytes at %p cannot be shared, so calls on them are staged", given.bytes,
                 (void *)given.address);
        free(region);
        region = NULL;
    }
    if (fd >= 0)
        close(fd);
    return region;
}

tutti_status tutti_register(tutti_comm *comm, void *memory, size_t bytes, tutti_region **region)
{
    if (!region || (!memory && bytes))
        return group_note(fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", __func__, region ? "memory" : "region"));
    *region = NULL;
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    if (comm->regions->enabled && !comm->dock && comm->paths.placement.path == PATH_DIRECT && bytes)
        *region = share(comm->regions, (struct mapping){memory, bytes});
    comm_leave(comm);
    return TUTTI_OK;
}

static bool retire(struct regions *regions, const struct tutti_region *handle)
{
    pthread_mutex_lock(&regions->lock);
    struct tutti_region *region = regions->own;
    while (region && (region != handle || region->retired))
        region = region->next;
    /* Not left to the registrar, which waits for a quiet queue: the caller may free the memory and replay at once. */
    if (region && region->captured)
        withdraw_from_graphs(regions, region);
    if (region) {
        region->retired = true;
        regions->retired++;
        wake_registrar(regions);
    }
    pthread_mutex_unlock(&regions->lock);
    return region;
}

tutti_status tutti_deregister(tutti_comm *comm, tutti_region *region)
{
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    if (region && !retire(comm->regions, region))
        status =
            fail(TUTTI_ERROR_ARGUMENT, "%s: region %p is not one of this communicator's", __func__, (void *)region);
    comm_leave(comm);
    return group_note(status);
}
