#include "health/signals.h"

#include <sched.h>
#include <stdlib.h>

#include "base/error.h"
#include "device/stream_operations.h"
#include "mem/windows.h"

/* In pinned memory. The stream writes the head last and clears the answer; the host clears the head and answers. */
struct mailbox {
    uint64_t regions, from, to, bytes; /* of a put */
    uint64_t head;                     /* count << 32 | peer << 8 | verbs */
    alignas(64) uint64_t answer;
};

struct signals {
    struct targets *targets;
    struct health *health;
    struct pinned mailbox;
    struct proxy_client client;

    /* Their stores pair with the loads in prepare_sleep(), as proxy_wake() asks. */
    atomic_uint_fast64_t submitted;
    atomic_bool captured;

    /* The rest is the thread's that carries out requests. */
    uint64_t answered;
    bool has_begun, has_warned;
    uint64_t began, puts; /* when; and how many puts to the peer must be done */
    struct {
        uint64_t sent, awaited;
    } peers[];
};

/* ---- Carrying out a request ---- */

static tutti_status send_remotely(struct signals *signals, const struct signal_request *request)
{
    const struct mem_context *context = signals->targets->context;
    const struct net_put data = {request->from, request->to, .bytes = request->bytes};
    const struct net_put signal = {.signals = true,
                                   .signal = {REGION_SIGNALS, context->placement->rank * sizeof(uint64_t)},
                                   .value = signals->peers[request->peer].sent};
    struct net *net = remote_port_lock_net(context->remote_port);
    tutti_status status = request->verbs & REQUEST_PUT ? net_put(net, request->peer, &data) : TUTTI_OK;
    if (status == TUTTI_OK && request->verbs & REQUEST_SIGNAL)
        status = net_put(net, request->peer, &signal);
    signals->puts = net_queued(net, request->peer);
    remote_port_unlock_net(context->remote_port);
    return status;
}

static tutti_status report_departure(const struct signals *signals, const struct signal_request *request)
{
    const int rank = signals->targets->context->placement->rank;
    const char *how = health_how_left(signals->health, request->peer);
    return fail(TUTTI_ERROR_PEER, "rank %d %s while rank %d %s", request->peer, how ? how : "failed", rank,
                request->verbs & REQUEST_WAIT ? "waited for its signal" : "had a put or a signal for it");
}

static tutti_status begin(struct signals *signals, const struct signal_request *request)
{
    const struct placement *placement = signals->targets->context->placement;
    const int member = placement_member(placement, request->peer);
    signals->has_begun = true;
    signals->has_warned = false;
    signals->began = clock_now();
    signals->peers[request->peer].awaited += request->count;
    if (request->verbs & REQUEST_WAIT)
        return TUTTI_OK;
    if (health_has_departed(signals->health, request->peer))
        return report_departure(signals, request);
    signals->peers[request->peer].sent += request->verbs & REQUEST_SIGNAL ? 1 : 0;
    if (member < 0)
        return send_remotely(signals, request);
    /* Pairs with the load in check_progress(), on the peer. */
    __atomic_store_n(targets_count(signals->targets, member, placement->rank), signals->peers[request->peer].sent,
                     __ATOMIC_RELEASE);
    return TUTTI_OK;
}

/* Gives TUTTI_IN_PROGRESS until it is done. `*needs_peer` says whether only the peer can end that. */
static tutti_status check_progress(struct signals *signals, const struct signal_request *request, bool *needs_peer)
{
    const struct mem_context *context = signals->targets->context;
    const bool is_remote = placement_member(context->placement, request->peer) < 0;
    if (request->verbs & REQUEST_WAIT) {
        const uint64_t *count = targets_count(signals->targets, context->placement->member, request->peer);
        *needs_peer = __atomic_load_n(count, __ATOMIC_ACQUIRE) < signals->peers[request->peer].awaited;
        if (!*needs_peer && is_remote)
            return targets_check_delivery(signals->targets);
    } else if (is_remote) {
        *needs_peer = net_done(remote_port_lock_net(context->remote_port), request->peer) < signals->puts;
        remote_port_unlock_net(context->remote_port);
    }
    return *needs_peer ? TUTTI_IN_PROGRESS : TUTTI_OK;
}

static tutti_status check_time(struct signals *signals, const struct signal_request *request)
{
    const struct mem_context *context = signals->targets->context;
    const struct status_page *status_page = context->queue->status_page;
    const uint64_t waited = clock_now() - signals->began;
    const bool is_over = waited >= context->timeout && !__atomic_load_n(&status_page->awaits_late, __ATOMIC_RELAXED);
    if (!is_over && (signals->has_warned || waited < context->late_after))
        return TUTTI_IN_PROGRESS;
    char text[LOG_TEXT_BYTES / 2], silent[BOOTSTRAP_STOPPED_BYTES];
    snprintf(text, sizeof text, "rank %d has waited %.1f s for rank %d to %s (TUTTI_TIMEOUT sets the limit)%s",
             context->placement->rank, (double)waited / SECOND, request->peer,
             request->verbs & REQUEST_WAIT ? "signal" : "take a put",
             bootstrap_describe_silent(context->bootstrap, silent));
    if (is_over)
        return fail(TUTTI_ERROR_TIMEOUT, "%s", text);
    log_alert("%s", text);
    signals->has_warned = true;
    return TUTTI_IN_PROGRESS;
}

/* An abort during a destroy sets only the kernels' alarm. */
static bool has_stopped(const struct signals *signals)
{
    const struct status_page *status_page = signals->targets->context->queue->status_page;
    if (__atomic_load_n(&status_page->alarm, __ATOMIC_RELAXED) & ALARM_ABORT)
        health_fail(signals->health, TUTTI_ERROR_ABORTED, "the communicator was destroyed");
    return health_peek(signals->health) != TUTTI_OK;
}

/* True once the request has ended. It never waits, and never calls the driver. A rank counts as gone only after its
 * last signal, so that is asked first. */
static bool advance(struct signals *signals, const struct signal_request *request)
{
    const bool has_failed = has_stopped(signals);
    const bool is_gone = windows_peer_is_gone(signals->targets->context, request->peer);
    bool needs_peer = false;
    tutti_status status = signals->has_begun || has_failed ? TUTTI_OK : begin(signals, request);
    if (has_failed && signals->has_begun)
        log_alert("rank %d gave up a one-sided call with rank %d: %s", signals->targets->context->placement->rank,
                  request->peer, health_cause(signals->health));
    if (status == TUTTI_OK && !has_failed &&
        (status = check_progress(signals, request, &needs_peer)) == TUTTI_IN_PROGRESS)
        status = needs_peer && is_gone ? report_departure(signals, request) : check_time(signals, request);
    if (status == TUTTI_IN_PROGRESS)
        return false;
    if (status != TUTTI_OK) {
        health_fail(signals->health, status, tutti_last_error());
        log_alert("%s", health_cause(signals->health));
    }
    signals->has_begun = false;
    return true;
}

/* ---- On the CPU ---- */

static void carry_out(struct signals *signals, const struct signal_request *request)
{
    struct remote_port *remote_port = signals->targets->context->remote_port;
    for (uint64_t busy_at = clock_now(), moves = 0; !advance(signals, request);) {
        const uint64_t before = moves, now = clock_now();
        moves = remote_port ? remote_port_progress(remote_port) : 0;
        busy_at = moves != before ? now : busy_at;
        if (now - busy_at < 2 * MILLISECOND)
            sched_yield();
        else
            clock_sleep(least((now - busy_at) / 16, 2 * MILLISECOND));
    }
}

/* ---- On a GPU ---- */

/* The load pairs with the stream's write of the head, and the last store with its wait. */
static bool serve(void *user)
{
    struct signals *signals = user;
    struct mailbox *mailbox = (struct mailbox *)signals->mailbox.host;
    const uint64_t head = __atomic_load_n(&mailbox->head, __ATOMIC_ACQUIRE);
    if (!head)
        return false;
    const struct signal_request request = {head & 0xff,
                                           (int)((uint32_t)head >> 8),
                                           (uint32_t)(head >> 32),
                                           {(uint32_t)(mailbox->regions >> 32), mailbox->from},
                                           {(uint32_t)mailbox->regions, mailbox->to},
                                           mailbox->bytes};
    const bool is_new = !signals->has_begun;
    if (!advance(signals, &request))
        return is_new;
    signals->answered++;
    __atomic_store_n(&mailbox->head, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&mailbox->answer, 1, __ATOMIC_RELEASE);
    return true;
}

static struct proxy_sleep prepare_sleep(void *user)
{
    struct signals *signals = user;
    return (struct proxy_sleep){atomic_load(&signals->captured) || signals->answered < atomic_load(&signals->submitted),
                                -1, UINT64_MAX};
}

static tutti_status enqueue(struct signals *signals, const struct signal_request *request, void *stream, bool captured)
{
    struct device *device = signals->targets->context->device;
    const struct stream_operations *operations = device->backend->operations;
    struct mailbox *mailbox = (struct mailbox *)signals->mailbox.on_device;
    if (captured)
        atomic_store(&signals->captured, true);
    atomic_fetch_add(&signals->submitted, 1);
    proxy_wake(&signals->client);
    const struct {
        uint64_t *word, value;
    } writes[] = {{&mailbox->regions, (uint64_t)request->from.region << 32 | request->to.region},
                  {&mailbox->from, request->from.offset},
                  {&mailbox->to, request->to.offset},
                  {&mailbox->bytes, request->bytes},
                  {&mailbox->head, (uint64_t)request->count << 32 | (uint32_t)request->peer << 8 | request->verbs}};
    const size_t count = sizeof writes / sizeof *writes;
    tutti_status status = TUTTI_OK;
    for (size_t i = request->verbs & REQUEST_PUT ? 0 : count - 1; i < count && status == TUTTI_OK; i++)
        status = operations->write(device, stream, writes[i].word, writes[i].value);
    if (status == TUTTI_OK)
        status = operations->await(device, stream, &mailbox->answer, 1);
    return status == TUTTI_OK ? operations->write(device, stream, &mailbox->answer, 0) : status;
}

/* ---- Either way ---- */

tutti_status signals_submit(struct signals *signals, struct signal_request request, void *stream, bool captured)
{
    if (signals->mailbox.host)
        return enqueue(signals, &request, stream, captured);
    carry_out(signals, &request);
    return health_status(signals->health);
}

tutti_status signals_open(struct targets *targets, struct health *health, struct signals **opened)
{
    const struct mem_context *context = targets->context;
    struct signals *signals = *opened = calloc(1, sizeof *signals + context->placement->size * sizeof *signals->peers);
    if (!signals)
        return fail_system("rank %d cannot allocate its counts of signals", context->placement->rank);
    signals->targets = targets;
    signals->health = health;
    signals->client = (struct proxy_client){signals, .progress = serve, .prepare_sleep = prepare_sleep};
    if (!context->device->backend->operations)
        return TUTTI_OK;
    const tutti_status status = pinned_create(context->device, sizeof(struct mailbox), &signals->mailbox, NULL);
    return status == TUTTI_OK ? proxy_attach(context->device, &signals->client) : status;
}

void signals_close(struct signals *signals)
{
    if (!signals)
        return;
    proxy_detach(&signals->client);
    pinned_free(signals->targets->context->device, signals->mailbox);
    free(signals);
}
