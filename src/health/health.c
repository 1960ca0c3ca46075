#include "health/health.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "health/alarm.h"
#include "health/lateness.h"
#include "health/status_record.h"
#include "health/status_server.h"
#include "health/tracing.h"
#include "mem/windows.h"

struct health {
    /* TUTTI_IN_PROGRESS, then TUTTI_OK, then the first failure. It is stored under the lock, after `info.ready` and
     * `cause`, which the store shows to a thread that loads it. */
    atomic_int status;
    struct rank_info info;
    struct health_callbacks callbacks;
    struct windows *windows;

    struct alarm *alarm;
    struct history *history;
    struct lateness *lateness;
    struct listing *listing;
    struct watchdog *watchdog;

    pthread_mutex_t lock; /* for changes to the rest */
    struct tracing *tracing;
    bool has_reported;
    char cause[STATUS_TEXT_BYTES];
};

/* ---- Failing ---- */

static bool is_failure(tutti_status status)
{
    return status != TUTTI_OK && status != TUTTI_IN_PROGRESS;
}

/* With the lock held. */
static void set_failure(struct health *health, tutti_status status, const char *cause)
{
    const tutti_status before = atomic_load(&health->status);
    if (is_failure(before))
        return;
    snprintf(health->cause, sizeof health->cause, "%s", cause);
    tracing_note_cause(health->tracing, health->cause);
    atomic_store(&health->status, status);
    alarm_abort(health->alarm);
    if (before == TUTTI_OK) {
        bootstrap_announce_failure(health->info.bootstrap, status, cause);
        watchdog_give_up(health->watchdog);
    }
}

/* The one reporter. It logs the first fault, even if the communicator has failed before for a reason that a call
 * returned. */
static void report(struct health *health, const struct fault_record *fault)
{
    const struct rank_info *info = &health->info;
    const char *name = info->options->name;
    pthread_mutex_lock(&health->lock);
    if (!health->has_reported) {
        health->has_reported = true;
        char text[STATUS_TEXT_BYTES];
        const tutti_status status = fault_format(fault, info, health->cause, text);
        log_set_device(info->device->ordinal);
        if (status == TUTTI_ERROR_TIMEOUT)
            status_server_log(health->listing);
        log_alert("%s%s%s", name ? name : "", name ? ": " : "", text);
        set_failure(health, status, text);
    }
    pthread_mutex_unlock(&health->lock);
}

void health_fail(struct health *health, tutti_status status, const char *cause)
{
    pthread_mutex_lock(&health->lock);
    set_failure(health, status, cause);
    pthread_mutex_unlock(&health->lock);
}

void health_report(struct health *health, tutti_status status, const char *cause)
{
    report(health, &(struct fault_record){.status = status, .cause = cause});
}

void health_interrupt(struct health *health)
{
    alarm_abort(health->alarm);
}

/* ---- Finding faults ---- */

__attribute__((cold, noinline)) static void report_kernel_fault(struct health *health)
{
    struct fault wait = health->info.status_page->fault;
    if (wait.kind == FAULT_TIMEOUT)
        wait.peer = (uint64_t)watchdog_blame(health->watchdog, signature_field(wait.mine, FIELD_COLLECTIVE),
                                             wait.sequence, (int)wait.peer);
    report(health, &(struct fault_record){.wait = wait});
}

/* The load of `kind` pairs with the store in give_up(). */
static inline void check_kernels(struct health *health)
{
    if (atomic_load(&health->info.ready) && __atomic_load_n(&health->info.status_page->fault.kind, __ATOMIC_ACQUIRE))
        report_kernel_fault(health);
}

static struct fault_record record_of(const struct channel_fault *fault)
{
    const enum fault_kind kind = fault->reason == TUTTI_REASON_TIMEOUT ? FAULT_TIMEOUT
                                 : fault->reason == TUTTI_REASON_GONE  ? FAULT_GONE
                                                                       : FAULT_ABORTED;
    return (struct fault_record){
        {kind, .peer = (uint64_t)fault->peer}, true, fault->index, fault->status, fault->cause};
}

/* After a fault, the next poll stops the users' kernels. A late kernel says so at every poll, so that ends the loop. */
void health_poll(struct health *health)
{
    if (!atomic_load(&health->info.ready))
        return;
    check_kernels(health);
    for (struct channel_fault fault; windows_poll(health->windows, is_failure(health_peek(health)), &fault);) {
        if (fault.is_late) {
            lateness_note_channel(health->lateness, fault.peer, fault.index);
            return;
        }
        const struct fault_record record = record_of(&fault);
        report(health, &record);
    }
}

void health_check_destination(struct health *health, int peer, struct signature send)
{
    if (health_has_departed(health, peer))
        report(health, &(struct fault_record){.wait = {.kind = FAULT_GONE, .peer = peer, .mine = send}});
}

/* ---- Queries ---- */

tutti_status health_status(struct health *health)
{
    check_kernels(health);
    const tutti_status status = atomic_load(&health->status);
    return is_failure(status) ? status_repeat(status, health->cause) : status;
}

tutti_status health_peek(const struct health *health)
{
    return atomic_load(&health->status);
}

const char *health_cause(const struct health *health)
{
    return health->cause;
}

bool health_is_ready(const struct health *health)
{
    return health_peek(health) != TUTTI_IN_PROGRESS && atomic_load(&health->info.ready);
}

bool health_has_departed(const struct health *health, int rank)
{
    return departures_get(health->info.departures, rank).text;
}

const char *health_how_left(const struct health *health, int rank)
{
    return departures_how_left(health->info.departures, rank);
}

bool health_saw_timeout(struct health *health)
{
    check_kernels(health);
    bool timed_out = health_peek(health) == TUTTI_ERROR_TIMEOUT;
    for (int rank = 0; rank < health->info.size; rank++)
        timed_out |= departures_get(health->info.departures, rank).failure == TUTTI_ERROR_TIMEOUT;
    return timed_out;
}

uint64_t health_late_after(const struct health *health)
{
    return lateness_threshold(&health->info);
}

struct history *health_history(const struct health *health)
{
    return health->history;
}

struct tracing *health_tracing(const struct health *health)
{
    return health->tracing;
}

/* ---- Callbacks of the bootstrap and the status server ---- */

/* That is no fault yet: the peer may have done its part of every call that we will make. */
static void on_departure(void *user, int rank, tutti_status failure, const char *text)
{
    struct health *health = user;
    if (departures_add(health->info.departures, rank, (struct departure){failure, text}))
        watchdog_note_departure(health->watchdog, rank);
    alarm_mark_gone(health->alarm, rank);
}

static void on_gone(void *user, int rank, const char *how)
{
    on_departure(user, rank, TUTTI_OK, how);
}

static void on_message(void *user, int tag)
{
    struct health *health = user;
    health->callbacks.message(health->callbacks.user, tag);
    if (tag == health->info.message_tag)
        status_server_note_message(health->listing);
}

static void on_tick(void *user)
{
    struct health *health = user;
    lateness_tick(health->lateness);
    health_poll(health);
    lateness_check_kernels(health->lateness, health->watchdog);
    health->callbacks.tick(health->callbacks.user);
    struct fault_record fault;
    if (watchdog_tick(health->watchdog, health_peek(health) != TUTTI_OK, &fault))
        report(health, &fault);
    alarm_tick(health->alarm);
}

static void on_broadcast(void *user, uint64_t key, const void *notice)
{
    (void)key;
    struct health *health = user;
    struct fault_record fault;
    if (watchdog_note_broadcast(health->watchdog, notice, &fault))
        report(health, &fault);
}

static void gather(void *user, struct status_record *record)
{
    const struct health *health = user;
    status_record_gather(&health->info, health->history, health_peek(health), health->cause, record);
}

/* ---- Its life ---- */

tutti_status health_create(struct device *device, const tutti_options *options, const char *made_by,
                           struct health_callbacks callbacks, struct health **created)
{
    struct health *health = calloc(1, sizeof *health);
    if (!health)
        return fail_system("cannot allocate a communicator");
    atomic_init(&health->status, TUTTI_IN_PROGRESS);
    pthread_mutex_init(&health->lock, NULL);
    health->info = (struct rank_info){device, options, .made_by = made_by};
    health->callbacks = callbacks;
    health->alarm = alarm_create();
    health->history = history_create();
    health->lateness = lateness_create(&health->info);
    health->listing = listing_create(&health->info, gather, health);
    if (!health->alarm || !health->history || !health->lateness || !health->listing) {
        const tutti_status status = fail_system("cannot allocate a communicator");
        health_free(health);
        return status;
    }
    *created = health;
    return TUTTI_OK;
}

void health_list(struct health *health, const tutti_id *id, int rank, int size, int message_tag)
{
    health->info.rank = rank;
    health->info.size = size;
    health->info.message_tag = message_tag;
    status_server_add(health->listing, id);
}

tutti_status health_prepare(struct health *health, struct queue *queue, struct bootstrap_events *events)
{
    struct rank_info *info = &health->info;
    health->info.departures = departures_create(info->size);
    health->watchdog = watchdog_create(info);
    if (!health->info.departures || !health->watchdog)
        return fail_system("rank %d cannot allocate its tables of %d ranks", info->rank, info->size);
    info->queue = queue;
    info->status_page = queue->status_page;
    alarm_attach(health->alarm, info->status_page, NULL);
    lateness_tick(health->lateness);
    *events = (struct bootstrap_events){health, on_gone, on_departure, on_message, on_tick, on_broadcast};
    return TUTTI_OK;
}

/* Any thread may record a failure at any time, so the trace comes and goes under the lock. Returns the last one. */
static struct tracing *swap_tracing(struct health *health, struct tracing *tracing)
{
    pthread_mutex_lock(&health->lock);
    struct tracing *last = health->tracing;
    health->tracing = tracing;
    tracing_note_cause(tracing, health->cause);
    pthread_mutex_unlock(&health->lock);
    return last;
}

void health_start(struct health *health, struct bootstrap *bootstrap, const struct placement *placement,
                  struct context *context)
{
    struct rank_info *info = &health->info;
    info->bootstrap = bootstrap;
    info->placement = placement;
    info->context = context;
    /* Either on_departure() finds the placement, or this finds the departure. */
    alarm_attach(health->alarm, info->status_page, placement);
    for (int rank = 0; rank < info->size; rank++)
        if (health_has_departed(health, rank))
            alarm_mark_gone(health->alarm, rank);
    swap_tracing(health, tracing_start(info, &context->trace));
}

void health_set_ready(struct health *health, struct remote_port *remote_port, struct windows *windows)
{
    health->info.remote_port = remote_port;
    health->windows = windows;
    pthread_mutex_lock(&health->lock);
    atomic_store(&health->info.ready, true);
    if (health_peek(health) == TUTTI_IN_PROGRESS)
        atomic_store(&health->status, TUTTI_OK);
    pthread_mutex_unlock(&health->lock);
}

void health_unlist(struct health *health)
{
    status_server_remove(health->listing);
}

void health_close(struct health *health)
{
    tracing_stop(swap_tracing(health, NULL));
    alarm_attach(health->alarm, NULL, NULL);
    free(health->watchdog);
    departures_free(health->info.departures);
}

void health_free(struct health *health)
{
    free(health->listing);
    free(health->lateness);
    free(health->history);
    free(health->alarm);
    free(health);
}
