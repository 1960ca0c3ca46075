#include "health/status_record.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "health/fault.h"

/* A slow wait shows itself every few milliseconds. */
#define WAIT_SHOWS_WITHIN (50 * MILLISECOND)
#define WAITS_WATCHED_FOR (10 * MILLISECOND)

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t bytes, const char *format, ...)
{
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, bytes - used, format, arguments);
    va_end(arguments);
}

#define SUM_UP(record, ...) append((record)->summary, sizeof(record)->summary, __VA_ARGS__)

static uint64_t load(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

/* `number` is as in struct past_call. */
static void word_call(struct signature signature, uint64_t number, char text[RECORD_CALL_BYTES])
{
    const int collective = signature_field(signature, FIELD_COLLECTIVE);
    char call[CALL_TEXT_BYTES];
    fault_describe(signature, call);
    text[0] = '\0';
    if (collective == TUTTI_SEND || collective == TUTTI_RECV)
        append(text, RECORD_CALL_BYTES, "%s %s rank %" PRIu64, call, collective == TUTTI_SEND ? "to" : "from", number);
    else
        append(text, RECORD_CALL_BYTES, "collective %" PRIu64 ", %s", number, call);
}

static void word_awaited_call(struct rank_record *record, struct signature signature, uint64_t number, int peer)
{
    const int collective = signature_field(signature, FIELD_COLLECTIVE);
    word_call(signature, collective == TUTTI_SEND || collective == TUTTI_RECV ? (uint64_t)peer : number, record->call);
}

/* ---- The last calls ---- */

static void list_calls_made(const struct history *history, struct rank_record *record)
{
    const uint64_t count = atomic_load(&history->call_count);
    while ((uint64_t)record->call_count < least(count, RECORD_CALLS)) {
        const struct past_call *call = &history->calls[(count - 1 - (uint64_t)record->call_count) % RECORD_CALLS];
        word_call((struct signature){call->what, call->count}, call->number, record->calls[record->call_count++]);
    }
}

static bool read_device(const tutti_comm *comm, void *to, const void *from, size_t bytes)
{
    return comm->device->backend->copy(comm->device, to, from, bytes) == TUTTI_OK;
}

/* A rank announces each collective to itself too. The one at `next` may have begun. */
static void list_calls_run(const tutti_comm *comm, struct rank_record *record)
{
    const struct heap *heap = (const struct heap *)comm->context.heap;
    uint64_t next;
    if (!read_device(comm, &next, &comm->context.state->progress[0].sequence, sizeof next))
        return;
    const uint64_t newest = next - FIRST_SEQUENCE + 1;
    for (uint64_t number = newest; number > newest - least(newest, CALL_SLOTS) && record->call_count < RECORD_CALLS;
         number--) {
        const uint64_t sequence = FIRST_SEQUENCE + number - 1;
        struct signature posted, tag = signature_tagged((struct signature){0, 0}, sequence);
        if (read_device(comm, &posted, &heap->calls[sequence % CALL_SLOTS][comm->context.rank].signature,
                        sizeof posted) &&
            (posted.what & SIGNATURE_TAG) == tag.what)
            word_call(posted, number, record->calls[record->call_count++]);
    }
}

/* ---- What it does now ---- */

static void add_awaited(struct rank_record *record, int peer)
{
    int at = 0;
    while (at < record->awaited_count && record->awaited[at] < peer)
        at++;
    if (record->awaited_count == RECORD_AWAITED || (at < record->awaited_count && record->awaited[at] == peer))
        return;
    memmove(&record->awaited[at + 1], &record->awaited[at], (size_t)(record->awaited_count++ - at) * sizeof(int32_t));
    record->awaited[at] = peer;
}

/* Returns whether a wait has shown itself. Its words belong together if their tags agree. */
static bool take_wait(const struct slow_wait *wait, struct rank_record *record)
{
    const uint64_t whom = load(&wait->whom);
    const struct signature call = {load(&wait->call.what), load(&wait->call.count)};
    const int peer = (int)(uint32_t)whom - 1;
    if (peer < 0 || ((call.what ^ (uint64_t)peer) | (call.count ^ (uint64_t)peer)) & SIGNATURE_TAG)
        return false;
    word_awaited_call(record, call, (uint32_t)((whom >> 32) - FIRST_SEQUENCE + 1), peer);
    record->waited = greatest(record->waited, load(&wait->nanoseconds));
    add_awaited(record, peer);
    return true;
}

/* What a wait left behind may be old, so it is wiped. One that goes on writes it again. */
static void watch_waits(struct slow_wait *wait, struct rank_record *record)
{
    if (!__atomic_exchange_n(&wait->whom, 0, __ATOMIC_RELAXED))
        return;
    for (uint64_t end = clock_now() + WAIT_SHOWS_WITHIN; clock_now() < end;) {
        clock_sleep(MILLISECOND / 4);
        if (take_wait(wait, record))
            end = least(end, clock_now() + WAITS_WATCHED_FOR);
    }
}

static void word_wait(struct rank_record *record, const char *verb)
{
    SUM_UP(record, "%s for", verb);
    for (int i = 0; i < record->awaited_count; i++)
        SUM_UP(record, "%s rank %d", i ? "," : "", record->awaited[i]);
    SUM_UP(record, " in %s", record->call);
}

static void find_failure(const tutti_comm *comm, struct rank_record *record, tutti_status status)
{
    const struct fault *fault = &comm->watch->fault;
    record->state = RANK_FAILED;
    if (__atomic_load_n(&fault->kind, __ATOMIC_ACQUIRE)) { /* pairs with the store in give_up() */
        word_awaited_call(record, fault->mine, fault->sequence - FIRST_SEQUENCE + 1, (int)fault->peer);
        add_awaited(record, (int)fault->peer);
    }
    if (status != TUTTI_OK)
        SUM_UP(record, "has failed: %s", comm->cause);
    else
        word_wait(record, "gave up waiting");
}

static void find_activity(const tutti_comm *comm, struct rank_record *record)
{
    if (record->awaited_count) {
        char stopped[BOOTSTRAP_STOPPED_BYTES];
        record->state = RANK_WAITING;
        SUM_UP(record, "has waited %.1f s", (double)record->waited / SECOND);
        word_wait(record, "");
        SUM_UP(record, "%s", bootstrap_word_stopped(comm->bootstrap, stopped));
    } else if (atomic_load(&comm->history.in_call)) {
        record->state = RANK_RUNNING;
        memcpy(record->call, record->calls[0], sizeof record->call);
        SUM_UP(record, "is in %s", record->call);
    } else if (comm_is_asynchronous(comm) && comm->device->backend->streams->poll(comm->queue) == TUTTI_IN_PROGRESS) {
        record->state = RANK_RUNNING;
        SUM_UP(record, "has calls that are running, or are behind other work on the GPU");
    } else {
        record->state = RANK_IDLE;
        SUM_UP(record, "is in no call");
    }
}

void record_gather(tutti_comm *comm, struct rank_record *record)
{
    *record = (struct rank_record){INQUIRY_VERSION, comm->inquiries.id_hash, comm->rank, comm->size,
                                   .process = comm->process};
    gethostname(record->host, sizeof record->host - 1);
    append(record->name, sizeof record->name, "%s", comm->options.name ? comm->options.name : "");
    /* In this order: `made` is set before the status. */
    const tutti_status status = atomic_load(&comm->status);
    if (status == TUTTI_IN_PROGRESS) {
        record->state = RANK_JOINING;
        SUM_UP(record, "is still in %s", comm->made_by);
        return;
    }
    if (!atomic_load(&comm->made)) {
        record->state = RANK_FAILED;
        SUM_UP(record, "has failed in %s: %s", comm->made_by, comm->cause);
        return;
    }
    record->communicator = bootstrap_hash(comm->bootstrap);
    const bool failed = status != TUTTI_OK || load(&comm->watch->fault.kind);
    if (!failed) /* first, since it takes long enough for more calls to run */
        watch_waits(&comm->watch->wait, record);
    if (atomic_load(&comm->history.has_graph) && comm->context.size > 1)
        list_calls_run(comm, record);
    else
        list_calls_made(&comm->history, record);
    if (failed)
        find_failure(comm, record, status);
    else
        find_activity(comm, record);
}

void record_log(const struct rank_record *record)
{
    char calls[sizeof record->calls + 2 * sizeof(char[RECORD_CALLS])] = "";
    for (int i = 0; i < record->call_count; i++)
        append(calls, sizeof calls, "%s%s", i ? "; " : "", record->calls[i]);
    log_alert("rank %d %s. Its last calls, the latest first: %s", record->rank, record->summary, calls);
}
