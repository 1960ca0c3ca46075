#include "mem/targets.h"

#include <stdlib.h>
#include <unistd.h>

#include "bootstrap/gather.h"

#define NOT_SHAREABLE UINT64_MAX

/* ---- The network ---- */

static bool never_posts(void *unused)
{
    (void)unused;
    return false;
}

static tutti_status publish(const struct mem_context *context, tutti_window *target)
{
    struct device *device = context->device;
    const struct mapping own = {window_local(&target->window), target->window.bytes};
    const bool is_on_gpu = device->backend->kind != TUTTI_BACKEND_CPU;
    struct net_region region = {own.address, own.bytes, .memory = is_on_gpu ? NET_DEVICE : NET_HOST};
    if (!is_on_gpu || remote_port_view(context->remote_port)->gpu_direct) {
        const tutti_status status = remote_port_register(context->remote_port, target->net_region, region);
        if (status == TUTTI_OK || !is_on_gpu)
            return status;
        log_info(LOG_NET, "Puts into the window at %p pass through host memory: %s", (void *)own.address,
                 tutti_last_error());
    }
    const struct port_options options = {
        .device = device, .rank = context->placement->rank, .serves = "a put", .copies = true, .may_post = never_posts};
    tutti_queue unused;
    tutti_status status = port_open(&options, &target->staging, &unused);
    if (status == TUTTI_OK)
        status = port_stage(target->staging, own, &region);
    return status == TUTTI_OK ? remote_port_register(context->remote_port, target->net_region, region) : status;
}

static tutti_status publish_signals(struct targets *targets)
{
    const struct mem_context *context = targets->context;
    const struct window_part *own = &targets->signals.of[targets->signals.member];
    const struct pinned *bounce = &targets->bounce;
    tutti_status status = pinned_create(context->device, TARGET_BOUNCE_BYTES, &targets->bounce, NULL);
    if (status == TUTTI_OK)
        status = remote_port_register(context->remote_port, REGION_SIGNALS,
                                      (struct net_region){own->on_host, own->bytes, .memory = NET_HOST});
    if (status == TUTTI_OK)
        status = remote_port_register(context->remote_port, REGION_BOUNCE,
                                      (struct net_region){bounce->host, bounce->bytes, .memory = NET_HOST});
    return status;
}

/* ---- Signals ---- */

static void close_signals(struct targets *targets)
{
    struct remote_port *remote_port = targets->context->remote_port;
    if (remote_port) {
        remote_port_deregister(remote_port, REGION_SIGNALS);
        remote_port_deregister(remote_port, REGION_BOUNCE);
    }
    pinned_free(targets->context->device, targets->bounce);
    targets->bounce = (struct pinned){0};
    window_free(&targets->signals);
}

/* Collective. A domain that can map its users' memory is on one host, so it can share host memory too. */
static tutti_status open_signals(struct targets *targets, struct deadline deadline)
{
    struct mem_context context = *targets->context;
    struct placement through_host = *context.placement;
    through_host.path = PATH_HOST;
    context.placement = &through_host;
    tutti_status status =
        window_create(&context, NULL, through_host.size * sizeof(uint64_t), &targets->signals, deadline);
    if (status == TUTTI_OK && context.remote_port)
        status = bootstrap_agree(context.bootstrap, publish_signals(targets), deadline);
    if (status != TUTTI_OK)
        close_signals(targets);
    return status;
}

/* ---- Windows ---- */

static void free_target(const struct targets *targets, tutti_window *target)
{
    if (target->region)
        regions_deregister(targets->regions, target->region);
    if (targets->context->remote_port && target->net_region)
        remote_port_deregister(targets->context->remote_port, target->net_region);
    port_close(target->staging);
    window_free(&target->window);
    free(target);
}

static bool is_shareable(const struct mem_context *context, struct mapping memory)
{
    struct window window;
    struct window_handle handle;
    int fd = -1;
    const bool shareable = memory.bytes && window_export(context, memory, &window, &handle, &fd);
    if (fd >= 0)
        close(fd);
    return shareable;
}

/* Collective, once all are known to be shareable. */
static tutti_status open_target(struct targets *targets, struct mapping memory, struct deadline deadline,
                                tutti_window *target)
{
    const struct mem_context *context = targets->context;
    target->net_region = FIRST_TARGET_REGION + targets->made++;
    tutti_status status = targets->signals.member_count ? TUTTI_OK : open_signals(targets, deadline);
    if (status == TUTTI_OK)
        status = window_create(context, memory.address, memory.bytes, &target->window, deadline);
    if (status != TUTTI_OK)
        return status;
    target->region = regions_register(targets->regions, memory);
    return context->remote_port ? bootstrap_agree(context->bootstrap, publish(context, target), deadline) : TUTTI_OK;
}

tutti_status targets_register(struct targets *targets, struct mapping memory, struct deadline deadline,
                              tutti_window **window)
{
    const struct mem_context *context = targets->context;
    const int size = context->placement->size;
    tutti_window *target = calloc(1, sizeof *target + size * sizeof *target->bytes);
    if (!target)
        return bootstrap_agree(context->bootstrap,
                               fail_system("rank %d cannot allocate a window", context->placement->rank), deadline);
    const uint64_t mine = is_shareable(context, memory) ? memory.bytes : NOT_SHAREABLE;
    tutti_status status = bootstrap_all_gather(context->bootstrap, &mine, sizeof mine, target->bytes, deadline);
    int shareable = 0;
    while (shareable < size && target->bytes[shareable] != NOT_SHAREABLE)
        shareable++;
    if (status == TUTTI_OK && shareable < size)
        log_info(LOG_REG, "%zu bytes at %p make no window, since rank %d cannot share its own", memory.bytes,
                 (void *)memory.address, shareable);
    if (status != TUTTI_OK || shareable < size ||
        (status = open_target(targets, memory, deadline, target)) != TUTTI_OK) {
        free_target(targets, target);
        return status;
    }
    pthread_mutex_lock(&targets->lock);
    target->next = targets->windows;
    targets->windows = *window = target;
    pthread_mutex_unlock(&targets->lock);
    return TUTTI_OK;
}

bool targets_has(const struct targets *targets, const tutti_window *window)
{
    const tutti_window *target = targets->windows;
    while (target && target != window)
        target = target->next;
    return target && !target->is_retired;
}

void targets_retire(struct targets *targets, tutti_window *window)
{
    if (window->region)
        regions_deregister(targets->regions, window->region);
    window->region = NULL;
    pthread_mutex_lock(&targets->lock);
    window->is_retired = true;
    pthread_mutex_unlock(&targets->lock);
}

static void free_targets(struct targets *targets, bool all)
{
    for (tutti_window **link = &targets->windows, *target; (target = *link);) {
        if (!all && !target->is_retired) {
            link = &target->next;
            continue;
        }
        pthread_mutex_lock(&targets->lock);
        *link = target->next;
        pthread_mutex_unlock(&targets->lock);
        free_target(targets, target);
    }
}

void targets_sweep(struct targets *targets)
{
    free_targets(targets, false);
}

void targets_close(struct targets *targets)
{
    free_targets(targets, true);
    if (targets->signals.member_count)
        close_signals(targets);
}

/* ---- For calls ---- */

bool targets_find_source(struct targets *targets, const void *from, size_t bytes, struct net_place *place)
{
    pthread_mutex_lock(&targets->lock);
    const tutti_window *target = targets->windows;
    while (target && (target->staging || target->is_retired || !window_covers(&target->window, from, bytes)))
        target = target->next;
    if (target)
        *place = (struct net_place){target->net_region, (uintptr_t)from - (uintptr_t)window_local(&target->window)};
    pthread_mutex_unlock(&targets->lock);
    return target;
}

tutti_status targets_check_delivery(struct targets *targets)
{
    tutti_status status = TUTTI_OK;
    pthread_mutex_lock(&targets->lock);
    for (const tutti_window *target = targets->windows; target && status == TUTTI_OK; target = target->next) {
        /* In this order, since a copy that fails is no longer counted. */
        const bool is_receiving = port_is_receiving(target->staging);
        const char *cause;
        if (target->staging && (status = port_failure(target->staging, &cause)) != TUTTI_OK)
            status_repeat(status, cause);
        else if (is_receiving)
            status = TUTTI_IN_PROGRESS;
    }
    pthread_mutex_unlock(&targets->lock);
    return status;
}
