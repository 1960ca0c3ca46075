#include "health/fault.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "health/status_server.h"
#include "health/tracing.h"
#include "init/create.h"
#include "mem/regions.h"
#include "mem/symmetric.h"

/* With the lock held. The stores here and in note_departure() pair with the loads in look_around(). */
static void raise_alarm(tutti_comm *comm, uint64_t bit)
{
    if (comm->watch)
        __atomic_store_n(&comm->watch->alarm, comm->watch->alarm | bit, __ATOMIC_RELEASE);
}

void fault_alarm(tutti_comm *comm)
{
    pthread_mutex_lock(&comm->lock);
    raise_alarm(comm, ALARM_ABORT);
    pthread_mutex_unlock(&comm->lock);
}

/* With the lock held. The store pairs with the load in fault_status(), which then reads the cause. */
static void record(tutti_comm *comm, tutti_status status, const char *cause)
{
    tutti_status before = atomic_load(&comm->status);
    if (before != TUTTI_OK && before != TUTTI_IN_PROGRESS)
        return;
    snprintf(comm->cause, sizeof comm->cause, "%s", cause);
    tracing_note_cause(comm);
    atomic_store(&comm->status, status);
    raise_alarm(comm, ALARM_ABORT);
    if (before == TUTTI_OK) {
        bootstrap_announce_failure(comm->bootstrap, status, cause);
        roll_give_up(comm);
    }
}

void fault_record(tutti_comm *comm, tutti_status status, const char *cause)
{
    pthread_mutex_lock(&comm->lock);
    record(comm, status, cause);
    pthread_mutex_unlock(&comm->lock);
}

void fault_stop(tutti_comm *comm, const char *verb)
{
    fault_check(comm);
    char cause[64];
    if (tutti_comm_rank(comm) >= 0)
        snprintf(cause, sizeof cause, "rank %d %s its communicator", comm->rank, verb);
    else
        snprintf(cause, sizeof cause, "the communicator was %s", verb);
    fault_record(comm, TUTTI_ERROR_ABORTED, cause);
    atomic_store(&comm->stop_making, true);
}

/* ---- Wording ---- */

static bool is_message(int collective)
{
    return collective == TUTTI_SEND || collective == TUTTI_RECV;
}

static const char *or_unknown(const char *name)
{
    return name ? name : "unknown";
}

const char *fault_describe(struct signature signature, char text[CALL_TEXT_BYTES])
{
    int collective = signature_field(signature, FIELD_COLLECTIVE), op = signature_field(signature, FIELD_OP);
    tutti_type type = signature_field(signature, FIELD_TYPE);
    uint64_t count = signature_count(signature) / (is_message(collective) ? greatest(tutti_type_size(type), 1) : 1);
    const bool untyped = op == OP_COPY;
    char counted[40] = "", folded[24] = "", rooted[24] = "";
    if (collective != TUTTI_ALL_TO_ALL_V)
        snprintf(counted, sizeof counted, untyped ? "%" PRIu64 " " : "count %" PRIu64 ", ", count);
    if (collective_reduces(collective))
        snprintf(folded, sizeof folded, ", %s", op == OP_SCALED_SUM ? "scaled sum" : or_unknown(tutti_op_name(op)));
    if (collective_has_root(collective))
        snprintf(rooted, sizeof rooted, ", root %d", signature_field(signature, FIELD_ROOT));
    snprintf(text, CALL_TEXT_BYTES, collective == TUTTI_BARRIER ? "%s" : "%s(%s%s%s%s)",
             or_unknown(tutti_collective_name(collective)), counted,
             untyped ? "bytes" : or_unknown(tutti_type_name(type)), folded, rooted);
    return text;
}

/* As in "collective 12, barrier". */
static const char *name_call(const struct fault *fault, char text[2 * CALL_TEXT_BYTES])
{
    char call[CALL_TEXT_BYTES];
    if (is_message(signature_field(fault->mine, FIELD_COLLECTIVE)))
        return fault_describe(fault->mine, text);
    snprintf(text, 2 * CALL_TEXT_BYTES, "collective %" PRIu64 ", %s", fault->sequence - FIRST_SEQUENCE + 1,
             fault_describe(fault->mine, call));
    return text;
}

static const char *why_late(const tutti_comm *comm, char text[BOOTSTRAP_STOPPED_BYTES])
{
    if (*bootstrap_word_stopped(comm->bootstrap, text))
        return text;
    if (comm->paths.placement.ranks_on_device > 1)
        return "; it is running, and only late; or if it has made the call, its kernel finds no room on the GPU that "
               "the "
               "ranks share: lower NCCL_MAX_CTAS, or for threads raise CUDA_DEVICE_MAX_CONNECTIONS";
    /* Silence on another host takes a while to show. */
    return bootstrap_host_count(comm->bootstrap) == 1 || comm->options.timeout >= 2 ? "; it is running, and only late"
                                                                                    : "";
}

static tutti_status word_mismatch(const tutti_comm *comm, const struct fault *fault, char cause[STATUS_TEXT_BYTES])
{
    char call[2 * CALL_TEXT_BYTES], mine[CALL_TEXT_BYTES], theirs[CALL_TEXT_BYTES];
    const int way = signature_field(fault->mine, FIELD_VARIANT);
    const bool same_call = strcmp(fault_describe(fault->mine, mine), fault_describe(fault->theirs, theirs)) == 0;
    if (same_call && way < FIRST_LOADED_ID && way == signature_field(fault->theirs, FIELD_VARIANT))
        snprintf(cause, STATUS_TEXT_BYTES,
                 "rank %d and rank %d ran %s, as %s, on different numbers of blocks: NCCL_TUNER_PLUGIN must answer the "
                 "same on every rank",
                 comm->rank, (int)fault->peer, name_call(fault, call), id_name(way));
    else if (same_call && way >= FIRST_LOADED_ID && way != NVLS_ID &&
             way == signature_field(fault->theirs, FIELD_VARIANT))
        snprintf(cause, STATUS_TEXT_BYTES, "rank %d and rank %d ran %s, by different plans", comm->rank,
                 (int)fault->peer, name_call(fault, call));
    else if (same_call)
        snprintf(cause, STATUS_TEXT_BYTES,
                 "rank %d ran %s, as %s, but rank %d as %s: all must force the same algorithm, and load the same plans",
                 comm->rank, name_call(fault, call), id_name(way), (int)fault->peer,
                 id_name(signature_field(fault->theirs, FIELD_VARIANT)));
    else
        snprintf(cause, STATUS_TEXT_BYTES, "the calls differ: rank %d made %s, but rank %d made %s", comm->rank,
                 name_call(fault, call), (int)fault->peer, theirs);
    return TUTTI_ERROR_MISMATCH;
}

/* A failure spreads with its first cause, so that every rank names the same culprit. */
static tutti_status word_departure(const tutti_comm *comm, const struct fault *fault, char cause[STATUS_TEXT_BYTES])
{
    const struct departure *departure = &comm->departures[fault->peer];
    const char *text = departure->text ? departure->text : "is gone";
    char call[2 * CALL_TEXT_BYTES];
    if (departure->failure == TUTTI_OK)
        snprintf(cause, STATUS_TEXT_BYTES, "rank %d %s while rank %d needed it for %s", (int)fault->peer, text,
                 comm->rank, name_call(fault, call));
    else
        snprintf(cause, STATUS_TEXT_BYTES, "rank %d failed: %s", (int)fault->peer, text);
    return departure->failure == TUTTI_ERROR_MISMATCH ? TUTTI_ERROR_MISMATCH : TUTTI_ERROR_PEER;
}

/* In a collective, the rank that a kernel polls may itself be waiting. */
static int blame(const tutti_comm *comm, int collective, uint64_t sequence, int awaited)
{
    return is_message(collective) ? awaited : roll_blame(comm, sequence, awaited);
}

static tutti_status word_fault(const tutti_comm *comm, const struct fault *fault, char cause[STATUS_TEXT_BYTES])
{
    char call[2 * CALL_TEXT_BYTES];
    if (fault->kind == FAULT_MISMATCH)
        return word_mismatch(comm, fault, cause);
    if (fault->kind == FAULT_GONE)
        return word_departure(comm, fault, cause);
    if (fault->kind == FAULT_TIMEOUT) {
        char hint[BOOTSTRAP_STOPPED_BYTES];
        snprintf(cause, STATUS_TEXT_BYTES, "rank %d waited %g s for rank %d in %s (TUTTI_TIMEOUT sets the limit)%s",
                 comm->rank, comm->options.timeout,
                 blame(comm, signature_field(fault->mine, FIELD_COLLECTIVE), fault->sequence, (int)fault->peer),
                 name_call(fault, call), why_late(comm, hint));
        return TUTTI_ERROR_TIMEOUT;
    }
    snprintf(cause, STATUS_TEXT_BYTES, "rank %d gave up waiting for rank %d in %s: %.500s", comm->rank,
             (int)fault->peer, name_call(fault, call), comm->cause[0] ? comm->cause : "the communicator was destroyed");
    return TUTTI_ERROR_ABORTED;
}

/* With the lock held. */
static void log_and_record(tutti_comm *comm, tutti_status status, const char *cause)
{
    comm->fault_seen = true;
    log_set_device(comm->device->ordinal);
    if (status == TUTTI_ERROR_TIMEOUT)
        inquiry_log(comm);
    log_alert("%s%s%s", comm->options.name ? comm->options.name : "", comm->options.name ? ": " : "", cause);
    record(comm, status, cause);
}

void fault_report(tutti_comm *comm, const struct fault *fault)
{
    char cause[STATUS_TEXT_BYTES];
    pthread_mutex_lock(&comm->lock);
    if (!comm->fault_seen)
        log_and_record(comm, word_fault(comm, fault, cause), cause);
    pthread_mutex_unlock(&comm->lock);
}

void fault_raise(tutti_comm *comm, tutti_status status, const char *cause)
{
    pthread_mutex_lock(&comm->lock);
    if (!comm->fault_seen)
        log_and_record(comm, status, cause);
    pthread_mutex_unlock(&comm->lock);
}

void fault_check_destination(tutti_comm *comm, int peer, struct signature send)
{
    if (!atomic_load(&comm->has_departures))
        return;
    pthread_mutex_lock(&comm->lock);
    const bool is_gone = comm->departures[peer].text;
    pthread_mutex_unlock(&comm->lock);
    if (is_gone)
        fault_report(comm, &(struct fault){.kind = FAULT_GONE, .peer = peer, .mine = send});
}

void fault_check(tutti_comm *comm)
{
    /* Pairs with the store in give_up(). */
    if (atomic_load(&comm->made) && __atomic_load_n(&comm->watch->fault.kind, __ATOMIC_ACQUIRE))
        fault_report(comm, &comm->watch->fault);
}

tutti_status fault_status(tutti_comm *comm)
{
    fault_check(comm);
    tutti_status status = atomic_load(&comm->status);
    return status == TUTTI_OK || status == TUTTI_IN_PROGRESS ? status : status_repeat(status, comm->cause);
}

/* ---- The control's events ---- */

/* With the lock held. */
static void tell_kernels(tutti_comm *comm, int rank)
{
    const int member = comm->is_seated ? placement_member(&comm->paths.placement, rank) : -1;
    uint64_t none = 0;
    if (member >= 0)
        __atomic_compare_exchange_n(&comm->watch->gone[member], &none, 1, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    raise_alarm(comm, ALARM_GONE);
}

void fault_seat(tutti_comm *comm)
{
    pthread_mutex_lock(&comm->lock);
    comm->is_seated = true;
    for (int rank = 0; rank < comm->size; rank++)
        if (comm->departures[rank].text)
            tell_kernels(comm, rank);
    pthread_mutex_unlock(&comm->lock);
}

/* That is no fault yet: the peer may have done its part of every call that we will make. */
static void note_departure(void *user, int rank, tutti_status failure, const char *text)
{
    tutti_comm *comm = user;
    pthread_mutex_lock(&comm->lock);
    struct departure *departure = &comm->departures[rank];
    if (!departure->text) {
        departure->failure = failure;
        departure->text = strdup(text);
        atomic_store(&comm->has_departures, true);
        roll_note_departure(comm, rank);
    }
    if (failure == TUTTI_OK)
        snprintf(departure->how, sizeof departure->how, "%s", text);
    tell_kernels(comm, rank);
    pthread_mutex_unlock(&comm->lock);
}

static void note_gone(void *user, int rank, const char *how)
{
    note_departure(user, rank, TUTTI_OK, how);
}

static void note_mail(void *user, int tag)
{
    tutti_comm *comm = user;
    atomic_store(&comm->has_had_mail, true);
    if (tag == MAIL_REGION)
        regions_note_mail(comm->regions);
    if (tag == MAIL_INQUIRY)
        inquiry_note_mail(comm);
}

static void warn_of_lateness(tutti_comm *comm)
{
    const uint64_t late = __atomic_exchange_n(&comm->watch->late, 0, __ATOMIC_RELAXED);
    if (!late || !lateness_note(comm))
        return;
    const uint64_t waited = __atomic_load_n(&comm->watch->wait.nanoseconds, __ATOMIC_RELAXED);
    const int collective = (int)(late >> 16 & 0xff);
    char hint[BOOTSTRAP_STOPPED_BYTES];
    log_alert("rank %d has waited over %.0f s for rank %d in %s%s", comm->rank,
              (double)greatest(waited, lateness_threshold(comm)) / SECOND,
              blame(comm, collective, late >> 24, (int)(late & 0xffff) - 1),
              or_unknown(tutti_collective_name(collective)), why_late(comm, hint));
}

static void tick(void *user)
{
    tutti_comm *comm = user;
    fault_check(comm);
    lateness_tick(comm);
    symmetric_watch(comm);
    warn_of_lateness(comm);
    makings_stop_hopeless(comm);
    roll_tick(comm);
    for (uint64_t *gone = comm->watch->gone; gone < comm->watch->gone + MAX_RANKS; gone++) {
        const uint64_t ticks = __atomic_load_n(gone, __ATOMIC_RELAXED);
        if (ticks && ticks < LONG_GONE)
            __atomic_store_n(gone, ticks + 1, __ATOMIC_RELEASE);
    }
}

struct bootstrap_events fault_events(tutti_comm *comm)
{
    return (struct bootstrap_events){comm, note_gone, note_departure, note_mail, tick, roll_hear};
}
