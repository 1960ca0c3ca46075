#include "mem/windows.h"

#include <stdio.h>
#include <stdlib.h>

#include "abi/memory.h"
#include "abi/remote.h"
#include "base/error.h"
#include "base/global_lock.h"
#include "mem/multicast.h"
#include "proxy/channel_port.h"

enum { KINDS = 3 };

static_assert(sizeof(tutti_channels) == 96 && sizeof(tutti_counters) == 128 && sizeof(tutti_route) == 32 &&
                  sizeof(tutti_monitor) == 64 && sizeof(tutti_request) == 32,
              "users' kernels have these layouts compiled in");

/* What one tutti_channels_open() makes, in the layout of tutti_device/layout.h. */
struct channel_set {
    struct channel_set *next;
    const struct mem_context *context;
    const struct window *window;
    unsigned kinds;
    int count;
    struct window counters; /* a run for each peer, then a line for the tickets of the proxy FIFO, then the routes */
    struct pinned monitor;
    uint64_t timeout;          /* as last written there */
    struct channel_port *port; /* NULL without port channels */
};

struct windows {
    const struct mem_context *context;
    struct regions *regions;
    unsigned buffers_made, sets_made;
    atomic_bool has_channels; /* only spares a poll the lock */

    /* Under the lock. */
    struct tutti_symmetric *buffers;
    struct channel_fault fault; /* the first; it outlives the buffer that had it */
    bool fault_reported;
    char cause[STATUS_TEXT_BYTES];
};

/* One for the process, since a buffer cannot know without it whether its table is still there. Callbacks run under it.
 * A forked child uses none of its parent's buffers. */
static struct global_lock lock = GLOBAL_LOCK_RESET_ON_FORK(NULL);

static tutti_monitor *monitor_of(const struct channel_set *set)
{
    return (tutti_monitor *)set->monitor.host;
}

/* Users' kernels go by the clock and the timeout of our own. Each word stands alone, so none needs an order. */
static void copy_clock(struct channel_set *set)
{
    const struct status_page *status_page = set->context->queue->status_page;
    const bool awaits_late = __atomic_load_n(&status_page->awaits_late, __ATOMIC_RELAXED);
    const uint64_t timeout = awaits_late ? INT64_MAX : set->context->timeout;
    if (timeout != set->timeout)
        __atomic_store_n(&monitor_of(set)->timeout, timeout, __ATOMIC_RELAXED);
    set->timeout = timeout;
    __atomic_store_n(&monitor_of(set)->clock, __atomic_load_n(&status_page->clock, __ATOMIC_RELAXED), __ATOMIC_RELAXED);
}

static void free_set(struct channel_set *set)
{
    channel_port_close(set->port);
    pinned_free(set->window->device, set->monitor);
    window_free(&set->counters);
    free(set);
}

/* ---- Opening channels ---- */

static tutti_counters *counters_at(const struct channel_set *set, int member, int peer)
{
    return (tutti_counters *)set->counters.of[member].address + peer * KINDS * set->count;
}

static void fill_routes(const struct channel_set *set, tutti_route *routes)
{
    const struct placement *placement = set->context->placement;
    for (int peer = 0; peer < placement->size; peer++) {
        const int member = placement_member(placement, peer);
        tutti_counters *ours = counters_at(set, placement->member, peer);
        tutti_counters *theirs = member >= 0 ? counters_at(set, member, placement->rank) : NULL;
        routes[peer] = (tutti_route){window_data(set->window, peer), theirs, ours, ours + 2 * set->count};
    }
}

/* A port gives the window its network key. Of the user's allocation, that covers only what was registered. */
static tutti_status open_port(struct channel_set *set, unsigned number, tutti_route *routes, tutti_queue *queue)
{
    const struct mem_context *context = set->context;
    const struct window *window = set->window;
    const struct window_part *own = &window->of[window->member];
    const struct channel_port_options options = {
        .device = context->device,
        .trace = context->trace,
        .remote_port = context->remote_port,
        .first_region = REMOTE_PORT_FIRST_FREE_REGION + CHANNEL_PORT_REGIONS * number,
        .rank = context->placement->rank,
        .size = context->placement->size,
        .count = set->count,
        .data = {window_local(window), window->borrowed ? window->bytes : own->bytes},
        .data_on_host = own->on_host,
        .tickets = &counters_at(set, window->member, context->placement->size)->arrived,
    };
    return channel_port_open(&options, routes, &set->port, queue);
}

/* What needs no peer. */
static tutti_status set_up(struct channel_set *set, unsigned number, tutti_channels *channels)
{
    const struct placement *placement = set->context->placement;
    struct device *device = set->context->device;
    tutti_route *routes = calloc(placement->size, sizeof *routes);
    if (!routes)
        return fail_system("rank %d cannot allocate its channels", placement->rank);
    fill_routes(set, routes);
    tutti_route *on_device = (tutti_route *)(counters_at(set, placement->member, placement->size) + 1);
    tutti_status status =
        pinned_create(device, sizeof(tutti_monitor) + placement->size * sizeof(uint64_t), &set->monitor, NULL);
    *channels = (tutti_channels){.version = TUTTI_CHANNELS_VERSION,
                                 .kinds = set->kinds,
                                 .rank = placement->rank,
                                 .size = placement->size,
                                 .count = set->count,
                                 .data = window_local(set->window),
                                 .bytes = set->window->bytes,
                                 .routes = on_device,
                                 .monitor = (tutti_monitor *)set->monitor.on_device,
                                 .multicast = set->window->multicast_address};
    if (status == TUTTI_OK && set->kinds & TUTTI_PORT_CHANNELS)
        status = open_port(set, number, routes, &channels->queue);
    if (status == TUTTI_OK) {
        monitor_of(set)->late_after = set->context->late_after;
        copy_clock(set);
        status = device->backend->copy(device, on_device, routes, placement->size * sizeof *routes);
    }
    free(routes);
    return status;
}

static tutti_status bind_to_switch(const struct mem_context *context, struct window *window, struct deadline deadline)
{
    tutti_status status = context->multicast_refusal
                              ? status_repeat(TUTTI_ERROR_UNSUPPORTED, context->multicast_refusal)
                              : multicast_check(context, deadline);
    if (status == TUTTI_OK)
        status = multicast_bind(context, window, deadline);
    return status == TUTTI_ERROR_UNSUPPORTED ? fail(status, "there are no switch channels: %s", tutti_last_error())
                                             : status;
}

/* ---- Channels' faults ---- */

static struct channel_fault decode_report(uint64_t word)
{
    return (struct channel_fault){
        .reason = (int)(word & 0xff), .peer = (int32_t)(word >> 32), .index = (int32_t)word >> 8};
}

static void format_misuse(const struct channel_set *set, const struct channel_fault *fault,
                          char text[STATUS_TEXT_BYTES])
{
    const struct placement *placement = set->context->placement;
    char what[256];
    if (fault->reason == TUTTI_REASON_RANGE)
        snprintf(what, sizeof what, "with an offset that is misaligned, or that goes past the buffer's %zu bytes",
                 set->window->bytes);
    else if (fault->reason == TUTTI_REASON_PACKET)
        snprintf(what, sizeof what, "for packets with a flag of 0, or whose data does not come in aligned 8 bytes");
    else if (fault->peer < 0 || fault->peer >= placement->size)
        snprintf(what, sizeof what, "although the ranks are 0 to %d", placement->size - 1);
    else if (fault->index < 0 || fault->index >= set->count)
        snprintf(what, sizeof what, "although it opened only %d", set->count);
    else if (placement_member(placement, fault->peer) < 0 && set->kinds & TUTTI_MEMORY_CHANNELS)
        snprintf(what, sizeof what, "although that rank is in another domain, which only port channels reach");
    else
        snprintf(what, sizeof what, "of a kind that it has not opened");
    snprintf(text, STATUS_TEXT_BYTES, "a kernel of rank %d used channel %d to rank %d %s", placement->rank,
             fault->index, fault->peer, what);
}

/* The load pairs with the store that tells the kernels. */
bool windows_peer_is_gone(const struct mem_context *context, int peer)
{
    const struct status_page *status_page = context->queue->status_page;
    const int member = placement_member(context->placement, peer);
    const uint64_t *word =
        member >= 0
            ? &status_page->gone[member]
            : &remote_peer_at((struct remote_words *)remote_port_view(context->remote_port)->words_on_host, peer)->gone;
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

/* A kernel's report is one word, so its load needs no order. A put for a rank that is gone counts as a wait for it. */
static struct channel_fault find_fault(const struct channel_set *set, char text[STATUS_TEXT_BYTES])
{
    const char *cause = NULL;
    const tutti_status status = set->port ? port_failure(channel_port_port(set->port), &cause) : TUTTI_OK;
    if (status != TUTTI_OK) {
        snprintf(text, STATUS_TEXT_BYTES, "%s", cause);
        return (struct channel_fault){status, .cause = text};
    }
    struct channel_fault fault = decode_report(__atomic_load_n(&monitor_of(set)->fault, __ATOMIC_RELAXED));
    const int route = set->port && !fault.reason ? port_held_up_by(channel_port_port(set->port)) : -1;
    if (route >= 0 && windows_peer_is_gone(set->context, route / set->count))
        fault = (struct channel_fault){.reason = TUTTI_REASON_GONE, route / set->count, route % set->count};
    if (fault.reason >= TUTTI_REASON_NO_CHANNEL) {
        format_misuse(set, &fault, text);
        fault.status = TUTTI_ERROR_USAGE;
        fault.cause = text;
    } else if (fault.reason) {
        fault.status = fault.reason == TUTTI_REASON_STOPPED ? TUTTI_ERROR_ABORTED
                       : fault.reason == TUTTI_REASON_GONE  ? TUTTI_ERROR_PEER
                                                            : TUTTI_ERROR_TIMEOUT;
    }
    return fault;
}

/* The stores pair with the loads in tutti_keep_waiting(). Kernels hear that a rank is gone only after its last
 * signal. Sets `*late` if one has waited long since the last time. */
static void update_monitors(struct channel_set *sets, bool stopped, struct channel_fault *late)
{
    for (struct channel_set *set = sets; set; set = set->next) {
        const struct placement *placement = set->context->placement;
        tutti_monitor *monitor = monitor_of(set);
        if (stopped)
            __atomic_store_n(&monitor->stop, 1, __ATOMIC_RELAXED);
        for (int peer = 0; peer < placement->size; peer++)
            if (windows_peer_is_gone(set->context, peer) &&
                (placement_member(placement, peer) >= 0 || !port_is_receiving(channel_port_port(set->port))))
                __atomic_store_n((uint64_t *)(monitor + 1) + peer, 1, __ATOMIC_RELEASE);
        copy_clock(set);
        const uint64_t report = __atomic_exchange_n(&monitor->late, 0, __ATOMIC_RELAXED);
        if (report) {
            *late = decode_report(report);
            late->is_late = true;
        }
    }
}

/* With the lock held. */
static void keep_first_fault(struct windows *windows, const tutti_symmetric *buffer)
{
    for (const struct channel_set *set = buffer->sets; set && windows->fault.status == TUTTI_OK; set = set->next)
        windows->fault = find_fault(set, windows->cause);
}

/* With the lock held. Makes waits fail, and ports stop. Kernels may go on running until the buffer is destroyed. */
static void detach(struct windows *windows, tutti_symmetric *buffer)
{
    keep_first_fault(windows, buffer);
    for (struct channel_set *set = buffer->sets; set; set = set->next) {
        __atomic_store_n(&monitor_of(set)->stop, 1, __ATOMIC_RELAXED); /* pairs with tutti_keep_waiting() */
        channel_port_stop(set->port);
    }
    tutti_symmetric **link = &windows->buffers;
    while (*link != buffer)
        link = &(*link)->next;
    *link = buffer->next;
    buffer->windows = NULL;
}

/* ---- The table ---- */

struct windows *windows_create(const struct mem_context *context, struct regions *regions)
{
    struct windows *windows = malloc(sizeof *windows);
    if (windows)
        *windows = (struct windows){.context = context, .regions = regions};
    return windows;
}

void windows_stop(struct windows *windows)
{
    if (!windows || !windows->buffers_made)
        return;
    global_lock_take(&lock);
    while (windows->buffers)
        detach(windows, windows->buffers);
    global_lock_drop(&lock);
}

bool windows_poll(struct windows *windows, bool stopped, struct channel_fault *fault)
{
    if (!windows || !atomic_load(&windows->has_channels))
        return false;
    *fault = (struct channel_fault){0};
    global_lock_take(&lock);
    for (tutti_symmetric *buffer = windows->buffers; buffer; buffer = buffer->next) {
        keep_first_fault(windows, buffer);
        update_monitors(buffer->sets, stopped || windows->fault.status != TUTTI_OK, fault);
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
    const struct mem_context *context = windows->context;
    tutti_symmetric *buffer = calloc(1, sizeof *buffer);
    if (!buffer)
        return bootstrap_agree(context->bootstrap,
                               fail_system("rank %d cannot allocate a buffer", context->placement->rank), deadline);
    struct window *window = &buffer->window;
    const tutti_status status = window_create(context, memory.address, memory.bytes, window, deadline);
    if (status != TUTTI_OK) {
        symmetric_destroy(buffer);
        return status;
    }
    if (!memory.address)
        log_info(LOG_ALLOC, "Allocated a symmetric buffer of %zu bytes at %p", window->bytes,
                 (void *)window_local(window));
    buffer->region = regions_register(windows->regions, (struct mapping){window_local(window), window->bytes});
    global_lock_take(&lock);
    buffer->generation = context->generation;
    buffer->number = ++windows->buffers_made;
    buffer->size = context->placement->size;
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
    for (struct channel_set *set = buffer->sets, *next; set; set = next) {
        next = set->next;
        free_set(set);
    }
    window_free(&buffer->window);
    free(buffer);
}

void *symmetric_hold_owner(const tutti_symmetric *buffer, bool (*hold)(void *owner))
{
    global_lock_take(&lock);
    void *owner = buffer->windows && hold(buffer->windows->context->owner) ? buffer->windows->context->owner : NULL;
    global_lock_drop(&lock);
    return owner;
}

tutti_status symmetric_open_channels(tutti_symmetric *buffer, unsigned kinds, int count, struct deadline deadline,
                                     tutti_channels *channels)
{
    struct windows *windows = buffer->windows;
    const struct mem_context *context = windows->context;
    const unsigned number = windows->sets_made++;
    tutti_status status = kinds & TUTTI_SWITCH_CHANNELS ? bind_to_switch(context, &buffer->window, deadline) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    struct channel_set *set = calloc(1, sizeof *set);
    if (!set)
        return bootstrap_agree(context->bootstrap,
                               fail_system("rank %d cannot allocate its channels", context->placement->rank), deadline);
    *set = (struct channel_set){.context = context, .window = &buffer->window, .kinds = kinds, .count = count};
    const size_t size = buffer->size, counters = size * KINDS * count + 1;
    tutti_channels made;
    status = window_create(context, NULL, counters * sizeof(tutti_counters) + size * sizeof(tutti_route),
                           &set->counters, deadline);
    if (status == TUTTI_OK)
        status = bootstrap_agree(context->bootstrap, set_up(set, number, &made), deadline);
    if (status != TUTTI_OK) {
        free_set(set);
        return status;
    }
    *channels = made;
    global_lock_take(&lock);
    set->next = buffer->sets;
    buffer->sets = set;
    atomic_store(&windows->has_channels, true);
    global_lock_drop(&lock);
    return TUTTI_OK;
}
