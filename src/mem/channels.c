/* Lays out the memory of tutti_device/layout.h, and words what users' kernels report there. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "health/fault.h"
#include "init/nvls_setup.h"
#include "mem/symmetric.h"
#include "proxy/carrier.h"

enum { MAX_ENDS = 65536, KINDS = 3, ALL_KINDS = (1 << KINDS) - 1 };

static_assert(sizeof(tutti_channels) == 96 && sizeof(tutti_counters) == 128 && sizeof(tutti_route) == 32 &&
                  sizeof(tutti_monitor) == 64 && sizeof(tutti_request) == 32,
              "users' kernels have these layouts compiled in");

/* ---- Opening ---- */

/* A rank's memory has a run of counters for each peer, then a line for the tickets of its queue, and then its routes.
 */
/* Users' kernels go by the clock and the timeout of our own. */
static void tell_time(const tutti_comm *comm, tutti_monitor *monitor)
{
    const bool awaits_late = __atomic_load_n(&comm->watch->awaits_late, __ATOMIC_RELAXED);
    __atomic_store_n(&monitor->timeout, awaits_late ? INT64_MAX : (uint64_t)(comm->options.timeout * SECOND),
                     __ATOMIC_RELAXED);
    __atomic_store_n(&monitor->clock, __atomic_load_n(&comm->watch->clock, __ATOMIC_RELAXED), __ATOMIC_RELAXED);
}

static tutti_counters *run_at(const struct channel_set *set, int member, int peer)
{
    return (tutti_counters *)set->counters.of[member].address + peer * KINDS * set->count;
}

static void aim_routes(const tutti_comm *comm, const tutti_symmetric *buffer, const struct channel_set *set,
                       tutti_route *routes)
{
    const struct paths *paths = &comm->paths;
    for (int peer = 0; peer < comm->size; peer++) {
        tutti_counters *ours = run_at(set, paths->placement.member, peer);
        routes[peer] = (tutti_route){buffer->data[peer], NULL, ours, ours + 2 * set->count};
    }
    for (int member = 0; member < paths->placement.member_count; member++)
        routes[paths->placement.neighbours[member]].theirs = run_at(set, member, comm->rank);
}

static tutti_status furnish(tutti_comm *comm, const tutti_symmetric *buffer, struct channel_set *set,
                            tutti_route *routes, uint32_t first_region, tutti_channels *channels)
{
    struct device *device = comm->device;
    const struct mapping own = set->counters.of[buffer->member];
    tutti_counters *tickets = run_at(set, buffer->member, comm->size);
    const struct carrier_options options = {device,
                                            comm->trace,
                                            comm->dock,
                                            first_region,
                                            comm->rank,
                                            comm->size,
                                            set->count,
                                            buffer->copies.of[buffer->member],
                                            buffer->copies.on_host[buffer->member],
                                            &tickets->arrived};
    aim_routes(comm, buffer, set, routes);
    tutti_status status =
        comm_is_asynchronous(comm) ? device->backend->fill(device, own.address, 0, own.bytes) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = pinned_create(device, sizeof(tutti_monitor) + comm->size * sizeof(uint64_t), &set->monitor, NULL);
    if (status == TUTTI_OK && set->kinds & TUTTI_PORT_CHANNELS)
        status = carrier_open(&options, routes, &set->carrier, &channels->queue);
    if (status != TUTTI_OK)
        return status;
    *(tutti_monitor *)set->monitor.host = (tutti_monitor){.late_after = lateness_threshold(comm)};
    tell_time(comm, (tutti_monitor *)set->monitor.host);
    channels->monitor = (tutti_monitor *)set->monitor.on_device;
    channels->routes = (const tutti_route *)(tickets + 1);
    return device->backend->copy(device, tickets + 1, routes, comm->size * sizeof *routes);
}

tutti_status channels_make(tutti_comm *comm, tutti_symmetric *buffer, struct channel_set *set, struct deadline deadline,
                           tutti_channels *channels)
{
    const size_t counters = (size_t)comm->size * KINDS * set->count + 1;
    const uint32_t first_region = DOCK_FIRST_FREE_REGION + CARRIER_REGIONS * comm->channel_sets++;
    tutti_status status = set->kinds & TUTTI_SWITCH_CHANNELS ? nvls_bind(comm, buffer, deadline) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = heaps_share(comm, counters * sizeof(tutti_counters) + comm->size * sizeof(tutti_route), &set->counters,
                             deadline);
    if (status != TUTTI_OK)
        return status;
    tutti_channels made = {.version = TUTTI_CHANNELS_VERSION,
                           .kinds = set->kinds,
                           .rank = comm->rank,
                           .size = comm->size,
                           .count = set->count,
                           .data = buffer->data[comm->rank],
                           .bytes = buffer->bytes,
                           .multicast = buffer->in_switch};
    tutti_route *routes = calloc(comm->size, sizeof *routes);
    status = routes ? furnish(comm, buffer, set, routes, first_region, &made)
                    : fail_system("rank %d cannot allocate its channels", comm->rank);
    free(routes);
    if ((status = bootstrap_agree(comm->bootstrap, status, deadline)) == TUTTI_OK)
        *channels = made;
    return status;
}

static tutti_status check_wishes(const tutti_symmetric *buffer, unsigned kinds, int count,
                                 const tutti_channels *channels)
{
    const char *call = "tutti_channels_open";
    if (!buffer || !channels)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", call, buffer ? "channels" : "buffer");
    if (channels->version != TUTTI_CHANNELS_VERSION)
        return fail(TUTTI_ERROR_ARGUMENT,
                    "%s: channels.version is %u, but this library knows %d; start it from TUTTI_CHANNELS_INIT, or use "
                    "a library as new as the header",
                    call, channels->version, TUTTI_CHANNELS_VERSION);
    if (!kinds || kinds > ALL_KINDS)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: kinds is %u, which is no set of TUTTI_*_CHANNELS", call, kinds);
    if (count < 1 || count > MAX_ENDS / buffer->size)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: count is %d, but with %d ranks it must be from 1 to %d", call, count,
                    buffer->size, MAX_ENDS / buffer->size);
    return TUTTI_OK;
}

tutti_status tutti_channels_open(tutti_symmetric *buffer, unsigned kinds, int count, tutti_channels *channels)
{
    tutti_comm *comm;
    struct deadline deadline;
    tutti_status status = check_wishes(buffer, kinds, count, channels);
    if (status != TUTTI_OK || (status = symmetric_enter(buffer, __func__, &comm, &deadline)) != TUTTI_OK)
        return status;
    char text[SET_UP_TEXT_BYTES] = "";
    snprintf(text, sizeof text, "%s(buffer %u, kinds %u, count %d)", __func__, buffer->number, kinds, count);
    struct channel_set *set = calloc(1, sizeof *set);
    if (!set)
        return symmetric_leave(comm, bootstrap_agree(comm->bootstrap, fail_system("%s", __func__), deadline));
    *set = (struct channel_set){.kinds = kinds, .count = count};
    if ((status = symmetric_match(comm, text, deadline)) == TUTTI_OK)
        status = channels_make(comm, buffer, set, deadline, channels);
    if (status == TUTTI_OK)
        symmetric_add_set(buffer, set);
    else
        channels_free(comm->device, set);
    return symmetric_leave(comm, status);
}

/* ---- Watching ---- */

struct report {
    int peer, index, reason;
};

static struct report read_report(uint64_t word)
{
    return (struct report){(int32_t)(word >> 32), (int32_t)word >> 8, (int)(word & 0xff)};
}

static void word_misuse(const tutti_symmetric *buffer, const struct channel_set *set, struct report report,
                        char cause[STATUS_TEXT_BYTES])
{
    char what[256];
    if (report.reason == TUTTI_REASON_RANGE)
        snprintf(what, sizeof what, "with an offset that is misaligned, or that goes past the buffer's %zu bytes",
                 buffer->bytes);
    else if (report.reason == TUTTI_REASON_PACKET)
        snprintf(what, sizeof what, "for packets with a flag of 0, or whose data does not come in aligned 8 bytes");
    else if (report.peer < 0 || report.peer >= buffer->size)
        snprintf(what, sizeof what, "although the ranks are 0 to %d", buffer->size - 1);
    else if (report.index < 0 || report.index >= set->count)
        snprintf(what, sizeof what, "although it opened only %d", set->count);
    else if (!buffer->data[report.peer] && set->kinds & TUTTI_MEMORY_CHANNELS)
        snprintf(what, sizeof what, "although that rank is in another domain, which only port channels reach");
    else
        snprintf(what, sizeof what, "of a kind that it has not opened");
    snprintf(cause, STATUS_TEXT_BYTES, "a kernel of rank %d used channel %d to rank %d %s", buffer->rank, report.index,
             report.peer, what);
}

static tutti_status word_wait(tutti_comm *comm, struct report report, char cause[STATUS_TEXT_BYTES])
{
    char hint[BOOTSTRAP_STOPPED_BYTES];
    if (report.reason == TUTTI_REASON_TIMEOUT) {
        snprintf(cause, STATUS_TEXT_BYTES,
                 "a kernel of rank %d waited %g s for rank %d on channel %d (TUTTI_TIMEOUT sets the limit)%s",
                 comm->rank, comm->options.timeout, report.peer, report.index,
                 bootstrap_word_stopped(comm->bootstrap, hint));
        return TUTTI_ERROR_TIMEOUT;
    }
    pthread_mutex_lock(&comm->lock);
    const struct departure *departure = &comm->departures[report.peer];
    const char *text = departure->text ? departure->text : "is gone";
    if (report.reason == TUTTI_REASON_STOPPED)
        snprintf(cause, STATUS_TEXT_BYTES, "a kernel of rank %d gave up waiting for rank %d on channel %d: %.800s",
                 comm->rank, report.peer, report.index, comm->cause);
    else if (departure->failure == TUTTI_OK)
        snprintf(cause, STATUS_TEXT_BYTES, "rank %d %s while a kernel of rank %d waited for it on channel %d",
                 report.peer, text, comm->rank, report.index);
    else
        snprintf(cause, STATUS_TEXT_BYTES, "rank %d failed: %s", report.peer, text);
    pthread_mutex_unlock(&comm->lock);
    return report.reason == TUTTI_REASON_STOPPED ? TUTTI_ERROR_ABORTED : TUTTI_ERROR_PEER;
}

/* What our own kernels are told. Of a rank in another domain, that comes only after its last data. */
static const uint64_t *gone_word(const tutti_comm *comm, int peer)
{
    const int member = placement_member(&comm->paths.placement, peer);
    return member >= 0 ? &comm->watch->gone[member]
                       : &remote_peer_at((struct remote_words *)dock_view(comm->dock)->words_on_host, peer)->gone;
}

/* A report like a kernel's if the proxy has something for a rank that is gone, or else 0. */
static uint64_t find_undeliverable(const tutti_comm *comm, const struct channel_set *set)
{
    const int route = set->carrier ? carrier_held_up_by(set->carrier) : -1, peer = route / set->count;
    if (route < 0 || !__atomic_load_n(gone_word(comm, peer), __ATOMIC_ACQUIRE))
        return 0;
    return (uint64_t)peer << 32 | route % set->count << 8 | TUTTI_REASON_GONE;
}

static void report_fault(tutti_comm *comm, const tutti_symmetric *buffer, struct channel_set *set, uint64_t fault)
{
    char cause[STATUS_TEXT_BYTES];
    const char *lost = NULL;
    fault = fault ? fault : find_undeliverable(comm, set);
    const struct report report = read_report(fault);
    tutti_status status = set->carrier ? carrier_failure(set->carrier, &lost) : TUTTI_OK;
    if (status != TUTTI_OK) {
        snprintf(cause, sizeof cause, "%s", lost);
    } else if (report.reason >= TUTTI_REASON_NO_CHANNEL) {
        word_misuse(buffer, set, report, cause);
        status = TUTTI_ERROR_USAGE;
    } else if (fault) {
        status = word_wait(comm, report, cause);
    } else {
        return;
    }
    set->fault_seen = true;
    fault_raise(comm, status, cause);
}

/* The stores pair with the loads in tutti_keep_waiting(). Kernels hear that a rank is gone only after its last signal.
 */
void channels_watch(tutti_comm *comm, const tutti_symmetric *buffer, struct channel_set *set)
{
    tutti_monitor *monitor = (tutti_monitor *)set->monitor.host;
    if (!set->fault_seen)
        report_fault(comm, buffer, set, __atomic_load_n(&monitor->fault, __ATOMIC_RELAXED));
    if (atomic_load(&comm->status) != TUTTI_OK)
        __atomic_store_n(&monitor->stop, 1, __ATOMIC_RELAXED);
    for (int peer = 0; peer < comm->size; peer++)
        if (__atomic_load_n(gone_word(comm, peer), __ATOMIC_ACQUIRE) &&
            (buffer->data[peer] || !carrier_is_receiving(set->carrier)))
            __atomic_store_n((uint64_t *)(monitor + 1) + peer, 1, __ATOMIC_RELEASE);
    const uint64_t late = __atomic_load_n(&monitor->late, __ATOMIC_RELAXED);
    if (late && lateness_note(comm))
        log_alert("a kernel of rank %d has waited over %.0f s for rank %d on channel %d", comm->rank,
                  (double)lateness_threshold(comm) / SECOND, read_report(late).peer, read_report(late).index);
    tell_time(comm, monitor);
    __atomic_store_n(&monitor->late, 0, __ATOMIC_RELAXED);
}

/* ---- The end ---- */

void channels_stop(struct channel_set *set)
{
    __atomic_store_n(&((tutti_monitor *)set->monitor.host)->stop, 1, __ATOMIC_RELAXED);
    carrier_stop(set->carrier);
}

void channels_free(struct device *device, struct channel_set *set)
{
    carrier_close(set->carrier);
    pinned_free(device, set->monitor);
    heaps_free(device, &set->counters);
    free(set);
}
