#include "health/health.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "bootstrap/launchers.h"
#include "health/diagnosis.h"
#include "health/status_server.h"
#include "health/tracing.h"
#include "health/watchdog.h"
#include "mem/windows.h"

struct health {
    struct rank_info info;
    struct health_callbacks callbacks;
    struct windows *windows;
    struct listing listing;

    pthread_mutex_t lock; /* for changes to these two, and to the status and its cause */
    struct tracing *tracing;
    bool has_reported;

    /* An abort may race with init and with destroy, so the status page comes and goes under a lock. */
    pthread_mutex_t page_lock;
    struct status_page *page;
    const struct placement *placement; /* until it is final, kernels learn only that some rank is gone */
};

/* ---- Ending the kernels' waits. The release stores pair with their loads in look_around(). ---- */

static void attach_page(struct health *health, struct status_page *page, const struct placement *placement)
{
    pthread_mutex_lock(&health->page_lock);
    health->page = page;
    health->placement = placement;
    pthread_mutex_unlock(&health->page_lock);
}

/* `rank` counts only for ALARM_GONE. */
static void raise_alarm(struct health *health, uint64_t bit, int rank)
{
    pthread_mutex_lock(&health->page_lock);
    struct status_page *page = health->page;
    const int member = bit == ALARM_GONE && health->placement ? placement_member(health->placement, rank) : -1;
    if (member >= 0 && !page->gone[member])
        __atomic_store_n(&page->gone[member], 1, __ATOMIC_RELEASE);
    if (page)
        __atomic_store_n(&page->alarm, page->alarm | bit, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&health->page_lock);
}

static void count_ticks_gone(struct health *health)
{
    pthread_mutex_lock(&health->page_lock);
    for (uint64_t *ticks = health->page->gone; ticks < health->page->gone + MAX_RANKS; ticks++)
        if (*ticks && *ticks < LONG_GONE)
            __atomic_store_n(ticks, *ticks + 1, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&health->page_lock);
}

void health_interrupt(struct health *health)
{
    raise_alarm(health, ALARM_ABORT, 0);
}

/* ---- Failing ---- */

static bool is_failure(tutti_status status)
{
    return status != TUTTI_OK && status != TUTTI_IN_PROGRESS;
}

/* With the lock held. */
static void set_failure(struct health *health, tutti_status status, const char *cause)
{
    const tutti_status before = atomic_load(&health->info.status);
    if (is_failure(before))
        return;
    snprintf(health->info.cause, sizeof health->info.cause, "%s", cause);
    tracing_note_cause(health->tracing, health->info.cause);
    atomic_store(&health->info.status, status);
    health_interrupt(health);
    if (before == TUTTI_OK) {
        bootstrap_announce_failure(health->info.bootstrap, status, cause);
        watchdog_give_up(health->info.watchdog);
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
        const tutti_status status = fault_format(fault, info, text);
        log_set_device(info->device->ordinal);
        if (status == TUTTI_ERROR_TIMEOUT)
            status_server_log(&health->listing);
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

/* ---- Finding faults ---- */

__attribute__((cold, noinline)) static void report_kernel_fault(struct health *health)
{
    struct fault wait = health->info.status_page->fault;
    if (wait.kind == FAULT_TIMEOUT)
        wait.peer = (uint64_t)watchdog_blame(health->info.watchdog, signature_field(wait.mine, FIELD_COLLECTIVE),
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
            watchdog_note_late_channel(health->info.watchdog, fault.peer, fault.index);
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
    const tutti_status status = atomic_load(&health->info.status);
    return is_failure(status) ? status_repeat(status, health->info.cause) : status;
}

tutti_status health_peek(const struct health *health)
{
    return atomic_load(&health->info.status);
}

const char *health_cause(const struct health *health)
{
    return health->info.cause;
}

bool health_is_ready(const struct health *health)
{
    return health_peek(health) != TUTTI_IN_PROGRESS && atomic_load(&health->info.ready);
}

bool health_has_departed(const struct health *health, int rank)
{
    return has_departed(&health->info, rank);
}

const char *health_how_left(const struct health *health, int rank)
{
    return how_left(&health->info, rank);
}

bool health_saw_timeout(struct health *health)
{
    check_kernels(health);
    bool timed_out = health_peek(health) == TUTTI_ERROR_TIMEOUT;
    for (int rank = 0; rank < health->info.size; rank++)
        timed_out |= atomic_load(&health->info.departures[rank].failure) == TUTTI_ERROR_TIMEOUT;
    return timed_out;
}

uint64_t health_late_after(const struct health *health)
{
    return watchdog_late_after(&health->info);
}

struct history *health_history(struct health *health)
{
    return &health->info.history;
}

struct tracing *health_tracing(const struct health *health)
{
    return health->tracing;
}

/* ---- The heap ---- */

bool health_hold_heap(struct health *health)
{
    return hold_heap(&health->info);
}

void health_drop_heap(struct health *health)
{
    drop_heap(&health->info);
}

void health_close_heap(struct health *health)
{
    for (int none = 0; !atomic_compare_exchange_strong(&health->info.heap_users, &none, -1); none = 0)
        clock_sleep(MILLISECOND);
}

void health_open_heap(struct health *health)
{
    atomic_store(&health->info.heap_users, 0);
}

/* ---- Callbacks of the bootstrap ---- */

/* That is no fault yet: the peer may have done its part of every call that we will make. */
static void on_departure(void *user, int rank, tutti_status failure, const char *text)
{
    struct health *health = user;
    struct departure *departure = &health->info.departures[rank];
    const bool is_first = !has_departed(&health->info, rank);
    if (failure == TUTTI_OK) {
        snprintf(departure->how, sizeof departure->how, "%s", text);
        atomic_store(&departure->has_left, true);
    } else if (is_first) {
        departure->cause = strdup(text);
        atomic_store(&departure->failure, failure);
    }
    if (is_first)
        watchdog_note_departure(health->info.watchdog, rank);
    raise_alarm(health, ALARM_GONE, rank);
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
        status_server_note_message(&health->listing);
}

static void diagnose(struct health *health)
{
    const struct rank_info *info = &health->info;
    const enum diagnosis_event event = diagnosis_tick(info->diagnosis, watchdog_late_after(info));
    if (event == DIAGNOSIS_WANTS_SURVEY)
        status_server_survey();
    if (event != DIAGNOSIS_CIRCLE && event != DIAGNOSIS_DEADLOCK)
        return;
    const struct finding finding = diagnosis_finding(info->diagnosis);
    if (!*finding.text)
        return;
    char text[STATUS_TEXT_BYTES];
    snprintf(text, sizeof text, "rank %d is held up by %.900s", info->rank, finding.text);
    if (event == DIAGNOSIS_DEADLOCK)
        health_report(health, TUTTI_ERROR_MISMATCH, text);
    else
        log_alert("%s", text);
}

static void on_tick(void *user)
{
    struct health *health = user;
    watchdog_set_clock(health->info.watchdog);
    health_poll(health);
    if (atomic_load(&health->info.ready))
        diagnose(health);
    watchdog_warn_if_late(health->info.watchdog);
    health->callbacks.tick(health->callbacks.user);
    struct fault_record fault;
    if (watchdog_tick(health->info.watchdog, &fault))
        report(health, &fault);
    count_ticks_gone(health);
}

static void on_broadcast(void *user, uint64_t key, const void *notice)
{
    (void)key;
    struct health *health = user;
    struct fault_record fault;
    if (watchdog_note_broadcast(health->info.watchdog, notice, &fault))
        report(health, &fault);
}

/* ---- Its life ---- */

tutti_status health_create(struct device *device, const tutti_options *options, const char *made_by,
                           struct health_callbacks callbacks, struct health **created)
{
    struct health *health = calloc(1, sizeof *health);
    if (!health)
        return fail_system("cannot allocate a communicator");
    const struct launcher *launcher = launcher_find();
    const int launcher_rank = launcher ? (int)strtol(launcher_variable(launcher->rank), NULL, 10) : -1;
    health->info =
        (struct rank_info){TUTTI_IN_PROGRESS, device, options, made_by, pthread_self(), .launcher_rank = launcher_rank};
    health->callbacks = callbacks;
    pthread_mutex_init(&health->lock, NULL);
    pthread_mutex_init(&health->page_lock, NULL);
    *created = health;
    return TUTTI_OK;
}

void health_list(struct health *health, const tutti_id *id, int rank, int size, int message_tag)
{
    health->info.rank = rank;
    health->info.size = size;
    health->info.message_tag = message_tag;
    health->info.id_hash = secret_hash((struct secret){0}, id, sizeof *id);
    status_server_add(&health->listing, &health->info);
}

tutti_status health_prepare(struct health *health, struct queue *queue, struct bootstrap_events *events)
{
    struct rank_info *info = &health->info;
    info->departures = calloc(info->size, sizeof *info->departures);
    info->watchdog = watchdog_create(info);
    info->diagnosis = diagnosis_create(info);
    if (!info->departures || !info->watchdog || !info->diagnosis ||
        !history_open(&info->history, info->size, info->device->backend->streams))
        return fail_system("rank %d cannot allocate its tables of %d ranks", info->rank, info->size);
    info->queue = queue;
    info->status_page = queue->status_page;
    attach_page(health, info->status_page, NULL);
    watchdog_set_clock(health->info.watchdog);
    *events = (struct bootstrap_events){health, on_gone, on_departure, on_message, on_tick, on_broadcast};
    return TUTTI_OK;
}

/* Any thread may record a failure at any time, so the trace comes and goes under the lock. Returns the last one. */
static struct tracing *swap_tracing(struct health *health, struct tracing *tracing)
{
    pthread_mutex_lock(&health->lock);
    struct tracing *last = health->tracing;
    health->tracing = tracing;
    tracing_note_cause(tracing, health->info.cause);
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
    attach_page(health, info->status_page, placement);
    for (int rank = 0; rank < info->size; rank++)
        if (health_has_departed(health, rank))
            raise_alarm(health, ALARM_GONE, rank);
    swap_tracing(health, tracing_start(info, &context->trace));
}

void health_set_ready(struct health *health, struct remote_port *remote_port, struct windows *windows)
{
    health->info.remote_port = remote_port;
    health->windows = windows;
    pthread_mutex_lock(&health->lock);
    atomic_store(&health->info.ready, true);
    if (health_peek(health) == TUTTI_IN_PROGRESS)
        atomic_store(&health->info.status, TUTTI_OK);
    pthread_mutex_unlock(&health->lock);
}

void health_count_child(struct health *health, int change)
{
    atomic_fetch_add(&health->info.children, change);
}

void health_unlist(struct health *health)
{
    status_server_remove(&health->listing);
}

void health_close(struct health *health)
{
    tracing_stop(swap_tracing(health, NULL));
    attach_page(health, NULL, NULL);
    free(health->info.watchdog);
    free(health->info.diagnosis);
    history_close(&health->info.history);
    for (int rank = 0; health->info.departures && rank < health->info.size; rank++)
        free(health->info.departures[rank].cause);
    free(health->info.departures);
}

void health_free(struct health *health)
{
    free(health);
}
