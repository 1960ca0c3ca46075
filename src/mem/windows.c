#include "mem/windows.h"

#include <stdlib.h>

#include "base/global_lock.h"
#include "base/log.h"

struct tutti_symmetric {
    struct symmetric_info info;
    struct window window;
    tutti_region *region; /* NULL where calls on it are staged */

    /* Under the lock. */
    struct windows *windows; /* NULL once that has stopped */
    struct tutti_symmetric *next;
    struct channel_set *sets;
};

struct windows {
    struct mem_context context;
    struct regions *regions;
    unsigned buffers_made, sets_made;
    atomic_bool has_channels; /* only spares a poll the lock */

    /* Under the lock. */
    struct tutti_symmetric *buffers;
    struct channel_fault fault; /* the first; it outlives the buffer that had it */
    bool fault_reported;
    char cause[STATUS_TEXT_BYTES];
};

/* One for the process, since a buffer cannot know without it whether its set is still there. Callbacks run under it. A
 * forked child uses none of its parent's buffers. */
static struct global_lock lock = GLOBAL_LOCK_RESET_ON_FORK(NULL);

/* With the lock held. */
static void keep_first_fault(struct windows *windows, const tutti_symmetric *buffer)
{
    if (windows->fault.status == TUTTI_OK)
        channels_find_fault(buffer->sets, &windows->fault, windows->cause);
}

/* With the lock held. */
static void detach(struct windows *windows, tutti_symmetric *buffer)
{
    keep_first_fault(windows, buffer);
    channels_stop(buffer->sets);
    tutti_symmetric **link = &windows->buffers;
    while (*link != buffer)
        link = &(*link)->next;
    *link = buffer->next;
    buffer->windows = NULL;
}

/* ---- The set ---- */

tutti_status windows_create(struct windows **windows)
{
    struct windows *made = calloc(1, sizeof *made);
    if (!made || !(made->regions = regions_create())) {
        free(made);
        return fail_system("cannot allocate a communicator's table of windows");
    }
    *windows = made;
    return TUTTI_OK;
}

void windows_start(struct windows *windows, const struct mem_context *context)
{
    windows->context = *context;
    regions_start(windows->regions, &windows->context);
}

void windows_stop(struct windows *windows)
{
    if (!windows)
        return;
    if (windows->buffers_made) {
        global_lock_take(&lock);
        while (windows->buffers)
            detach(windows, windows->buffers);
        global_lock_drop(&lock);
    }
    regions_stop(windows->regions);
}

void windows_destroy(struct windows *windows)
{
    if (windows)
        regions_destroy(windows->regions);
    free(windows);
}

struct regions *windows_regions(const struct windows *windows)
{
    return windows->regions;
}

void windows_note_message(struct windows *windows)
{
    regions_note_message(windows->regions);
}

bool windows_poll(struct windows *windows, bool stopped, struct channel_fault *fault)
{
    if (!windows || !atomic_load(&windows->has_channels))
        return false;
    *fault = (struct channel_fault){0};
    global_lock_take(&lock);
    for (tutti_symmetric *buffer = windows->buffers; buffer; buffer = buffer->next) {
        keep_first_fault(windows, buffer);
        channels_update(buffer->sets, stopped || windows->fault.status != TUTTI_OK, fault);
    }
    if (windows->fault.status != TUTTI_OK && !(stopped && windows->fault_reported)) {
        *fault = windows->fault;
        windows->fault_reported = true;
    }
    global_lock_drop(&lock);
    return fault->status != TUTTI_OK || fault->is_late;
}

/* ---- Symmetric buffers ---- */

/* The registrars map the buffer again. The window's own mappings would not do for collectives: a peer may destroy its
 * buffer, and those with it, while this rank still offers its own. */
tutti_status symmetric_create(struct windows *windows, struct mapping memory, struct deadline deadline,
                              tutti_symmetric **made)
{
    const struct mem_context *context = &windows->context;
    tutti_symmetric *buffer = calloc(1, sizeof *buffer);
    if (!buffer)
        return bootstrap_agree(context->bootstrap,
                               fail_system("rank %d cannot allocate a buffer", context->placement->rank), deadline);
    struct window *window = &buffer->window;
    const tutti_status status = memory.address ? window_create_on(context, memory, window, deadline)
                                               : window_create(context, memory.bytes, window, deadline);
    if (status != TUTTI_OK) {
        symmetric_destroy(buffer);
        return status;
    }
    if (!memory.address)
        log_info(LOG_ALLOC, "Allocated a symmetric buffer of %zu bytes at %p", window->bytes,
                 (void *)window_local(window));
    buffer->region = regions_register(windows->regions, (struct mapping){window_local(window), window->bytes});
    global_lock_take(&lock);
    buffer->info =
        (struct symmetric_info){context->generation, ++windows->buffers_made, context->placement->size, window};
    buffer->windows = windows;
    buffer->next = windows->buffers;
    windows->buffers = *made = buffer;
    global_lock_drop(&lock);
    return TUTTI_OK;
}

void symmetric_destroy(tutti_symmetric *buffer)
{
    global_lock_take(&lock);
    if (buffer->windows) {
        regions_deregister(buffer->windows->regions, buffer->region);
        detach(buffer->windows, buffer);
    }
    global_lock_drop(&lock);
    channels_free(buffer->sets);
    window_free(&buffer->window);
    free(buffer);
}

struct symmetric_info symmetric_info(const tutti_symmetric *buffer)
{
    return buffer->info;
}

void *symmetric_hold_owner(const tutti_symmetric *buffer, bool (*hold)(void *owner))
{
    global_lock_take(&lock);
    void *owner = buffer->windows && hold(buffer->windows->context.owner) ? buffer->windows->context.owner : NULL;
    global_lock_drop(&lock);
    return owner;
}

tutti_status symmetric_open_channels(tutti_symmetric *buffer, unsigned kinds, int count, struct deadline deadline,
                                     tutti_channels *channels)
{
    struct windows *windows = buffer->windows;
    struct channel_set *set = NULL;
    const tutti_status status =
        channels_open(&windows->context, &buffer->window, kinds, count, windows->sets_made++, deadline, &set, channels);
    if (status != TUTTI_OK)
        return status;
    global_lock_take(&lock);
    channels_prepend(&buffer->sets, set);
    atomic_store(&windows->has_channels, true);
    global_lock_drop(&lock);
    return TUTTI_OK;
}
