#include "health/status_record.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "abi/counters.h"
#include "base/log.h"

/* A slow wait shows itself every few milliseconds. */
#define WAIT_SHOWS_WITHIN (50 * MILLISECOND)
#define WAITS_SAMPLED_FOR (10 * MILLISECOND)

static_assert((int)HISTORY_CALLS <= RECORD_CALLS, "a record must hold the history");

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t bytes, const char *format, ...)
{
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, bytes - used, format, arguments);
    va_end(arguments);
}

#define ADD_TO_SUMMARY(record, ...) append((record)->summary, sizeof(record)->summary, __VA_ARGS__)

/* For words of the status page that order nothing. */
static uint64_t load(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

/* `number` counts for a collective, and `peer` for a send or a receive. */
static void format_call(struct signature signature, uint64_t number, int peer, char text[RECORD_CALL_BYTES])
{
    const int collective = signature_field(signature, FIELD_COLLECTIVE);
    char call[CALL_TEXT_BYTES];
    call_text(signature, call);
    text[0] = '\0';
    if (is_p2p(collective))
        append(text, RECORD_CALL_BYTES, "%s %s rank %d", call, collective == TUTTI_SEND ? "to" : "from", peer);
    else
        append(text, RECORD_CALL_BYTES, "collective %" PRIu64 ", %s", number, call);
}

/* ---- The last calls ---- */

static void list_calls_made(const struct history *history, struct status_record *record)
{
    const uint64_t count = atomic_load(&history->call_count);
    record->call_count = (int)least(count, HISTORY_CALLS);
    for (int i = 0; i < record->call_count; i++) {
        const uint64_t at = (count - 1 - i) % HISTORY_CALLS, number = history->calls[at].number;
        format_call((struct signature){history->calls[at].what, history->calls[at].count}, number, (int)number,
                    record->calls[i]);
    }
}

static bool read_device(const struct rank_info *info, void *to, const void *from, size_t bytes)
{
    return info->device->backend->copy(info->device, to, from, bytes) == TUTTI_OK;
}

/* A rank announces each collective to itself too. The one at `next` may have begun. */
static void list_calls_run(const struct rank_info *info, struct status_record *record)
{
    const struct heap *heap = (const struct heap *)info->context->heap;
    uint64_t next;
    if (!read_device(info, &next, &info->context->state->progress[0].sequence, sizeof next))
        return;
    const uint64_t newest = next - FIRST_SEQUENCE + 1;
    for (uint64_t number = newest; number > newest - least(newest, CALL_SLOTS) && record->call_count < RECORD_CALLS;
         number--) {
        const uint64_t sequence = FIRST_SEQUENCE + number - 1;
        struct signature posted, tag = signature_tagged((struct signature){0, 0}, sequence);
        if (read_device(info, &posted, &heap->calls[sequence % CALL_SLOTS][info->context->rank].signature,
                        sizeof posted) &&
            (posted.what & SIGNATURE_TAG) == tag.what)
            format_call(posted, number, 0, record->calls[record->call_count++]);
    }
}

/* ---- What it does now ---- */

static void add_awaited(struct status_record *record, int peer)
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
static bool take_wait(const struct slow_wait *wait, struct status_record *record)
{
    const uint64_t whom = load(&wait->whom);
    const struct signature call = {load(&wait->call.what), load(&wait->call.count)};
    const int peer = (int)(uint32_t)whom - 1;
    if (peer < 0 || ((call.what ^ (uint64_t)peer) | (call.count ^ (uint64_t)peer)) & SIGNATURE_TAG)
        return false;
    format_call(call, (uint32_t)((whom >> 32) - FIRST_SEQUENCE + 1), peer, record->call);
    record->waited = greatest(record->waited, load(&wait->nanoseconds));
    add_awaited(record, peer);
    return true;
}

/* What a wait left behind may be old, so it is wiped. One that goes on writes it again. */
static void sample_waits(struct slow_wait *wait, struct status_record *record)
{
    if (!__atomic_exchange_n(&wait->whom, 0, __ATOMIC_RELAXED))
        return;
    for (uint64_t end = clock_now() + WAIT_SHOWS_WITHIN; clock_now() < end;) {
        clock_sleep(MILLISECOND / 4);
        if (take_wait(wait, record))
            end = least(end, clock_now() + WAITS_SAMPLED_FOR);
    }
}

static void format_wait(struct status_record *record, const char *verb)
{
    ADD_TO_SUMMARY(record, "%s for", verb);
    for (int i = 0; i < record->awaited_count; i++)
        ADD_TO_SUMMARY(record, "%s rank %d", i ? "," : "", record->awaited[i]);
    ADD_TO_SUMMARY(record, " in %s", record->call);
}

static void find_failure(const struct rank_info *info, struct status_record *record, tutti_status status)
{
    const struct fault *fault = &info->status_page->fault;
    record->state = RANK_FAILED;
    if (__atomic_load_n(&fault->kind, __ATOMIC_ACQUIRE)) { /* pairs with the store in give_up() */
        format_call(fault->mine, fault->sequence - FIRST_SEQUENCE + 1, (int)fault->peer, record->call);
        add_awaited(record, (int)fault->peer);
    }
    if (status != TUTTI_OK)
        ADD_TO_SUMMARY(record, "has failed: %s", info->cause);
    else
        format_wait(record, "gave up waiting");
}

static void find_activity(const struct rank_info *info, struct status_record *record)
{
    if (record->awaited_count) {
        char stopped[BOOTSTRAP_STOPPED_BYTES];
        record->state = RANK_WAITING;
        ADD_TO_SUMMARY(record, "has waited %.1f s", (double)record->waited / SECOND);
        format_wait(record, "");
        ADD_TO_SUMMARY(record, "%s", bootstrap_describe_silent(info->bootstrap, stopped));
    } else if (history_in_call(&info->history)) {
        record->state = RANK_RUNNING;
        memcpy(record->call, record->calls[0], sizeof record->call);
        ADD_TO_SUMMARY(record, "is in %s", record->call);
    } else if (info->device->backend->streams &&
               info->device->backend->streams->poll(info->queue) == TUTTI_IN_PROGRESS) {
        record->state = RANK_RUNNING;
        ADD_TO_SUMMARY(record, "has calls that are running, or are behind other work on the GPU");
    } else {
        record->state = RANK_IDLE;
        ADD_TO_SUMMARY(record, "is in no call");
    }
}

void status_record_gather(const struct rank_info *info, struct status_record *record)
{
    const tutti_status status = atomic_load(&info->status);
    *record = (struct status_record){STATUS_VERSION, .rank = info->rank, .size = info->size, .process = getpid()};
    gethostname(record->host, sizeof record->host - 1);
    append(record->name, sizeof record->name, "%s", info->options->name ? info->options->name : "");
    if (status == TUTTI_IN_PROGRESS) {
        record->state = RANK_JOINING;
        ADD_TO_SUMMARY(record, "is still in %s", info->made_by);
        return;
    }
    if (!atomic_load(&info->ready)) {
        record->state = RANK_FAILED;
        ADD_TO_SUMMARY(record, "has failed in %s: %s", info->made_by, info->cause);
        return;
    }
    const bool failed = status != TUTTI_OK || load(&info->status_page->fault.kind);
    if (!failed) /* first, since it takes long enough for more calls to run */
        sample_waits(&info->status_page->wait, record);
    if (history_has_graph(&info->history) && info->context->size > 1 && hold_heap(info)) {
        list_calls_run(info, record);
        drop_heap(info);
    } else {
        list_calls_made(&info->history, record);
    }
    if (failed)
        find_failure(info, record, status);
    else
        find_activity(info, record);
}

void status_record_log(const struct status_record *record)
{
    char calls[sizeof record->calls + 2 * sizeof(char[RECORD_CALLS])] = "";
    for (int i = 0; i < record->call_count; i++)
        append(calls, sizeof calls, "%s%s", i ? "; " : "", record->calls[i]);
    log_alert("rank %d %s. Its last calls, the latest first: %s", record->rank, record->summary, calls);
}
