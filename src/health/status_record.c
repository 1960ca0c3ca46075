#include "health/status_record.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "abi/counters.h"
#include "base/log.h"
#include "health/diagnosis.h"
#include "health/watchdog.h"
#include "plan/plan.h"
#include "proxy/remote_port.h"

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t bytes, const char *format, ...)
{
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, bytes - used, format, arguments);
    va_end(arguments);
}

#define ADD_TO_SUMMARY(record, ...) append((record)->summary, sizeof(record)->summary, __VA_ARGS__)

/* `number` counts for a collective, and `peer` for a send or a receive. */
static void format_call(struct signature signature, uint64_t number, int peer, char text[RECORD_CALL_BYTES])
{
    const int collective = signature_field(signature, FIELD_COLLECTIVE);
    char call[CALL_TEXT_BYTES];
    call_text(signature, call);
    text[0] = '\0';
    if (collective_is_p2p(collective))
        append(text, RECORD_CALL_BYTES, "%s %s rank %d", call, collective == TUTTI_SEND ? "to" : "from", peer);
    else
        append(text, RECORD_CALL_BYTES, "collective %" PRIu64 ", %s", number, call);
}

/* ---- The last calls ---- */

static void list_calls_made(const struct history *history, struct status_record *record)
{
    record->call_count = (int)least(history->call_count, RECORD_CALLS);
    for (int i = 0; i < record->call_count; i++) {
        const struct past_call *call = history_call(history, (uint64_t)i);
        format_call((struct signature){call->what, call->count}, call->number, (int)call->number, record->calls[i]);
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

static uint64_t number_of(uint64_t sequence)
{
    return (uint32_t)(sequence - FIRST_SEQUENCE + 1);
}

static void format_wait(struct status_record *record, const char *verb)
{
    ADD_TO_SUMMARY(record, "%s for", verb);
    for (int i = 0; i < record->awaited_count; i++)
        if (!i || record->awaited[i].rank != record->awaited[i - 1].rank)
            ADD_TO_SUMMARY(record, "%s rank %d", i ? "," : "", record->awaited[i].rank);
    ADD_TO_SUMMARY(record, " in %s", record->call);
}

static void put_waits(const struct rank_info *info, const struct shown_waits *waits, struct status_record *record)
{
    const int collective = signature_field(waits->call, FIELD_COLLECTIVE);
    format_call(waits->call, number_of(waits->sequence), waits->peer, record->call);
    record->waited = waits->waited;
    record->launch = waits->launch;
    record->collective = collective_is_p2p(collective) ? 0 : number_of(waits->sequence);
    record->awaited_count = waits->count;
    memcpy(record->awaited, waits->awaited, sizeof record->awaited);
    if (record->collective)
        record->awaited[0].rank = watchdog_blame(info->watchdog, collective, waits->sequence, record->awaited[0].rank);
}

/* The load pairs with the store in give_up(). */
static bool find_failure(const struct rank_info *info, struct status_record *record, tutti_status status)
{
    const struct fault *fault = &info->status_page->fault;
    const bool gave_up = __atomic_load_n(&fault->kind, __ATOMIC_ACQUIRE);
    if (!gave_up && status == TUTTI_OK)
        return false;
    record->state = RANK_FAILED;
    if (gave_up) {
        struct shown_waits wait = {.sequence = fault->sequence, .call = fault->mine, .peer = (int)fault->peer};
        wait.awaited[wait.count++].rank = wait.peer;
        put_waits(info, &wait, record);
    }
    if (status != TUTTI_OK)
        ADD_TO_SUMMARY(record, "has failed: %s", info->cause);
    else
        format_wait(record, "gave up waiting");
    return true;
}

static void find_activity(struct own_rank *rank)
{
    const struct rank_info *info = rank->info;
    struct status_record *record = &rank->record;
    const struct stream_functions *streams = info->device->backend->streams;
    const struct shown_waits waits = diagnosis_read_waits(info);
    const bool is_busy = streams ? streams->poll(info->queue) == TUTTI_IN_PROGRESS : history_in_call(&info->history);
    /* Without graph mixing, the queue does not know of replays. */
    if (waits.count && (is_busy || history_has_graph(&info->history))) {
        char stopped[BOOTSTRAP_STOPPED_BYTES];
        record->state = RANK_WAITING;
        put_waits(info, &waits, record);
        ADD_TO_SUMMARY(record, "has waited %.1f s", (double)record->waited / SECOND);
        format_wait(record, "");
        ADD_TO_SUMMARY(record, "%s", bootstrap_describe_silent(info->bootstrap, stopped));
    } else if (is_busy && !streams) {
        record->state = RANK_RUNNING;
        memcpy(record->call, record->calls[0], sizeof record->call);
        ADD_TO_SUMMARY(record, "is in %s", record->call);
    } else if (!is_busy && atomic_load(&info->children)) {
        record->state = RANK_RUNNING;
        ADD_TO_SUMMARY(record, "is making another communicator from an earlier one");
    } else {
        record->state = is_busy ? RANK_QUEUED : RANK_IDLE;
        ADD_TO_SUMMARY(record,
                       is_busy ? "has calls that are running, or are behind other work on the GPU" : "is in no call");
    }
    history_count_begun(&info->history, streams && record->awaited_count ? waits.launch : NO_LAUNCH,
                        (struct batch_place){0, 0}, record, &rank->running);
}

static struct status_record blank_record(const struct rank_info *info, int rank)
{
    struct status_record record = {atomic_load(&info->ready) ? bootstrap_hash(info->bootstrap) : info->id_hash,
                                   .rank = rank, .size = info->size, .job_rank = -1};
    append(record.name, sizeof record.name, "%s", info->options->name ? info->options->name : "");
    return record;
}

static void gather_rank(struct own_rank *rank)
{
    const struct rank_info *info = rank->info;
    struct status_record *record = &rank->record;
    const tutti_status status = atomic_load(&info->status);
    *record = blank_record(info, info->rank);
    record->process = getpid();
    gethostname(record->host, sizeof record->host - 1);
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
    if (history_has_graph(&info->history) && info->context->size > 1 && hold_heap(info)) {
        list_calls_run(info, record);
        drop_heap(info);
    } else {
        list_calls_made(&info->history, record);
    }
    diagnosis_put_lately(info->diagnosis, record);
    if (!find_failure(info, record, status))
        find_activity(rank);
}

/* ---- How the ranks of a process bear on each other ---- */

static void find_launch_ahead(const struct own_rank *ranks, size_t count, struct own_rank *rank)
{
    struct status_record *record = &rank->record;
    for (const struct own_rank *other = ranks; other < ranks + count && record->state == RANK_QUEUED; other++) {
        const struct status_record *ahead = &other->record;
        if (ahead->state == RANK_WAITING && ahead->begun.known && other->info->device == rank->info->device &&
            history_count_begun(&rank->info->history, NO_LAUNCH, other->running, record, &rank->running)) {
            record->behind = (struct launch_ahead){ahead->communicator, ahead->launch, ahead->rank};
            snprintf(record->summary, sizeof record->summary,
                     "has calls queued on a stream behind %s, of communicator %016" PRIx64, ahead->call,
                     ahead->communicator);
            return;
        }
    }
}

static void put_balances(struct own_rank *rank)
{
    struct begun_calls *begun = &rank->record.begun;
    if (!begun->peer_count || !rank->info->remote_port)
        return;
    const struct net *net = remote_port_lock_net(rank->info->remote_port);
    for (int i = 0; i < begun->peer_count; i++)
        begun->peers[i].balance = net_balance(net, begun->peers[i].peer);
    remote_port_unlock_net(rank->info->remote_port);
}

/* Whether the process holds another rank of that one's communicator; or one that its device and its thread share. */
static bool has_twin(const struct own_rank *ranks, size_t count, const struct own_rank *rank, bool alike)
{
    for (const struct own_rank *other = ranks; other < ranks + count; other++)
        if (other != rank && other->record.communicator == rank->record.communicator &&
            (!alike ||
             (other->info->device == rank->info->device && pthread_equal(other->info->creator, rank->info->creator))))
            return true;
    return false;
}

/* Containers may have equal names and process ids, but hardly equal addresses too. Ranks of the job that share a
 * process differ in their devices, or in the threads that made them, or else only in their numbers. */
static uint64_t owner_of(const struct own_rank *ranks, size_t count, const struct own_rank *rank, bool has_several)
{
    static const char anchor;
    const struct rank_info *info = rank->info;
    uint64_t owner = hash_mix(hash_mix((uintptr_t)&anchor, rank->record.process), info->launcher_rank);
    for (const char *letter = rank->record.host; *letter; letter++)
        owner = hash_mix(owner, (unsigned char)*letter);
    if (!has_several)
        return owner;
    owner = hash_mix(hash_mix(owner, (uintptr_t)info->device), (uintptr_t)info->creator);
    return has_twin(ranks, count, rank, true) ? hash_mix(owner, info->rank) : owner;
}

static bool has_called_later(const struct rank_info *info, const struct rank_info *other)
{
    const uint64_t order = history_call(&info->history, 0)->order, before = history_call(&other->history, 0)->order;
    return is_same_thread(order, before) ? order > before
                                         : diagnosis_called_at(info->diagnosis) > diagnosis_called_at(other->diagnosis);
}

static void place_in_job(const struct own_rank *ranks, size_t count, struct own_rank *rank, bool has_several)
{
    const struct own_rank *largest = rank;
    bool is_latest = rank->record.call_count;
    for (const struct own_rank *other = ranks; other < ranks + count; other++) {
        if (other->record.owner != rank->record.owner)
            continue;
        largest = other->record.size >= largest->record.size ? other : largest;
        is_latest = is_latest && !(other->record.call_count && has_called_later(other->info, rank->info));
    }
    rank->record.is_latest = is_latest;
    rank->record.job_rank =
        rank->info->launcher_rank >= 0 && !has_several ? rank->info->launcher_rank : largest->record.rank;
}

void status_record_gather(struct own_rank *ranks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        gather_rank(&ranks[i]);
    bool has_several = false;
    for (size_t i = 0; i < count; i++)
        has_several = has_several || has_twin(ranks, count, &ranks[i], false);
    for (size_t i = 0; i < count; i++) {
        ranks[i].record.owner = owner_of(ranks, count, &ranks[i], has_several);
        find_launch_ahead(ranks, count, &ranks[i]);
        put_balances(&ranks[i]);
    }
    for (size_t i = 0; i < count; i++)
        place_in_job(ranks, count, &ranks[i], has_several);
}

/* ---- Peers that cannot answer ---- */

/* This process's largest communicator numbers the job, unless the launcher numbers this process otherwise. */
static int job_rank_of(const struct own_rank *ranks, size_t count, const struct rank_info *info, int peer)
{
    const struct rank_info *largest = info;
    for (size_t i = 0; i < count; i++)
        if (atomic_load(&ranks[i].info->ready) && ranks[i].info->size >= largest->size)
            largest = ranks[i].info;
    if (largest->launcher_rank >= 0 && largest->launcher_rank != largest->rank)
        return -1;
    for (int rank = 0; largest != info && rank < largest->size; rank++)
        if (bootstrap_process(largest->bootstrap, rank) == bootstrap_process(info->bootstrap, peer) &&
            !strcmp(bootstrap_host_name(largest->bootstrap, rank), bootstrap_host_name(info->bootstrap, peer)))
            return rank;
    return largest == info ? peer : -1;
}

bool status_record_for_peer(const struct own_rank *ranks, size_t count, const struct rank_info *info, int peer,
                            struct status_record *record)
{
    const char *how = how_left(info, peer);
    const enum bootstrap_health health = bootstrap_health(info->bootstrap, peer);
    if (!how && health == BOOTSTRAP_RUNNING)
        return false;
    const bool stopped = health == BOOTSTRAP_STOPPED;
    *record = blank_record(info, peer);
    record->job_rank = job_rank_of(ranks, count, info, peer);
    record->process = bootstrap_process(info->bootstrap, peer);
    record->state = how ? RANK_GONE : stopped ? RANK_STOPPED : RANK_UNREACHABLE;
    append(record->host, sizeof record->host, "%s", bootstrap_host_name(info->bootstrap, peer));
    ADD_TO_SUMMARY(record, "%s", how ? how : stopped ? "is stopped" : "is unreachable");
    return true;
}

void status_record_log(const struct status_record *record)
{
    char calls[sizeof record->calls + 2 * sizeof(char[RECORD_CALLS])] = "";
    for (int i = 0; i < record->call_count; i++)
        append(calls, sizeof calls, "%s%s", i ? "; " : "", record->calls[i]);
    log_alert("rank %d %s. Its last calls, the latest first: %s", record->rank, record->summary, calls);
}
