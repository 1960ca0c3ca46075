#include "health/diagnosis.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SHOWN_FOR (500 * MILLISECOND)      /* a wait that goes on shows itself every few milliseconds */
#define SHOWN_TOGETHER (150 * MILLISECOND) /* a GPU's waits go by the ticks' clock */

/* Surveys of one wait come ever more rarely, so that a long pause on one rank costs a large job little. */
#define EARLIEST_SURVEY (200 * MILLISECOND)
#define SHORTEST_PAUSE (500 * MILLISECOND)
#define LONGEST_PAUSE (30 * SECOND)
#define SURVEY_LEAD (700 * MILLISECOND) /* one comes so long before the warning, and before the timeout */
#define PENDING_FOR (2 * SECOND)
#define CIRCLE_LASTS (3 * SECOND)

enum { LATELY_TICKS = 100, LINKS_BYTES = 720 };

struct diagnosis {
    const struct rank_info *info;
    pthread_mutex_t lock; /* for the rest */

    struct wait_sample {
        uint64_t at, waited;
    } samples[LATELY_TICKS];
    uint64_t ticks;
    uint64_t call_count, called_at;

    uint64_t launch, seen_at; /* of the latest wait, and the tick that first saw it */
    uint64_t surveyed;        /* how long that had lasted when a survey was last asked for, or 0 */

    struct finding finding;
    uint64_t found_launch;
    uint64_t hash, first_found_at, found_at; /* of the verdict */
    bool is_circle, is_doomed, has_warned;
};

struct diagnosis *diagnosis_create(const struct rank_info *info)
{
    struct diagnosis *diagnosis = malloc(sizeof *diagnosis);
    if (diagnosis)
        *diagnosis =
            (struct diagnosis){info, PTHREAD_MUTEX_INITIALIZER, .launch = NO_LAUNCH, .found_launch = NO_LAUNCH};
    return diagnosis;
}

/* ---- The kernels' waits. These words of the status page order nothing. ---- */

static uint64_t load(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

/* It may have been shown just after `now`. */
static uint64_t age_of(const struct slow_wait *slot, uint64_t now)
{
    const int32_t age = (int32_t)((uint32_t)(now >> WAIT_TIME_SHIFT) - (uint32_t)load(&slot->times));
    return load(&slot->whom) ? (uint64_t)llabs(age) << WAIT_TIME_SHIFT : UINT64_MAX;
}

static bool is_of_message(const struct slow_wait *slot)
{
    return collective_is_p2p(signature_field((struct signature){load(&slot->call.what), 0}, FIELD_COLLECTIVE));
}

/* Its words belong together if their tags agree. */
static bool take_wait(const struct slow_wait *slot, int size, struct shown_waits *waits)
{
    const uint64_t whom = load(&slot->whom), waited = load(&slot->times) >> 32 << WAIT_TIME_SHIFT;
    const struct signature call = {load(&slot->call.what), load(&slot->call.count)};
    const int peer = (int)(uint32_t)whom - 1, collective = signature_field(call, FIELD_COLLECTIVE);
    if (peer < 0 || peer >= size || ((call.what ^ (uint64_t)peer) | (call.count ^ (uint64_t)peer)) & SIGNATURE_TAG)
        return false;
    if (waited >= waits->waited) {
        waits->waited = waited;
        waits->sequence = whom >> 32;
        waits->call = call;
        waits->peer = peer;
    }
    int at = waits->count++;
    for (; at > 0 && waits->awaited[at - 1].rank > peer; at--)
        waits->awaited[at] = waits->awaited[at - 1];
    const enum wait_kind kind = collective == TUTTI_SEND ? WAIT_SEND : WAIT_RECV;
    waits->awaited[at] = (struct awaited){peer, collective_is_p2p(collective) ? kind : WAIT_COLLECTIVE, waited};
    return true;
}

struct shown_waits diagnosis_read_waits(const struct rank_info *info)
{
    const struct status_page *page = info->status_page;
    struct shown_waits waits = {.launch = load(&page->launch)};
    const uint64_t now = clock_now();
    const struct slow_wait *latest = page->waits;
    for (const struct slow_wait *slot = page->waits; slot < page->waits + WAIT_SLOTS; slot++)
        latest = age_of(slot, now) < age_of(latest, now) ? slot : latest;
    const uint64_t age = age_of(latest, now);
    if (age > SHOWN_FOR || (!info->device->backend->streams && !history_in_call(&info->history)))
        return waits;

    /* A collective has one wait, which passes from peer to peer. Messages wait side by side. */
    for (const struct slow_wait *slot = page->waits; slot < page->waits + WAIT_SLOTS; slot++) {
        const bool is_shown = slot == latest || (is_of_message(latest) && is_of_message(slot) &&
                                                 age_of(slot, now) < age + SHOWN_TOGETHER);
        for (int tries = 0; is_shown && waits.count < RECORD_AWAITED && tries < 4; tries++)
            if (take_wait(slot, info->size, &waits))
                break;
    }
    return waits;
}

void diagnosis_put_lately(struct diagnosis *diagnosis, struct status_record *record)
{
    pthread_mutex_lock(&diagnosis->lock);
    const uint64_t ticks = diagnosis->ticks;
    const struct wait_sample first = diagnosis->samples[ticks < LATELY_TICKS ? 0 : ticks % LATELY_TICKS];
    const struct wait_sample last = diagnosis->samples[(ticks + LATELY_TICKS - 1) % LATELY_TICKS];
    pthread_mutex_unlock(&diagnosis->lock);
    record->lately = last.at - first.at;
    record->waited_lately = last.waited > first.waited ? least(last.waited - first.waited, record->lately) : 0;
}

uint64_t diagnosis_called_at(struct diagnosis *diagnosis)
{
    pthread_mutex_lock(&diagnosis->lock);
    const uint64_t at =
        diagnosis->call_count == diagnosis->info->history.call_count ? diagnosis->called_at : clock_now();
    pthread_mutex_unlock(&diagnosis->lock);
    return at;
}

/* ---- What surveys find ---- */

bool diagnosis_is_pending(struct diagnosis *diagnosis)
{
    pthread_mutex_lock(&diagnosis->lock);
    const bool is_pending =
        diagnosis->found_launch != diagnosis->launch && clock_now() - diagnosis->seen_at < PENDING_FOR;
    pthread_mutex_unlock(&diagnosis->lock);
    return is_pending;
}

struct finding diagnosis_finding(struct diagnosis *diagnosis)
{
    pthread_mutex_lock(&diagnosis->lock);
    const bool is_current = diagnosis->found_launch == load(&diagnosis->info->status_page->launch);
    const struct finding finding = is_current ? diagnosis->finding : (struct finding){.is_only_late = false};
    pthread_mutex_unlock(&diagnosis->lock);
    return finding;
}

/* The message that quotes it has room for only so many links. */
static struct finding word_verdict(const struct verdict *verdict)
{
    const struct verdict_link *last = &verdict->links[verdict->count - 1];
    const int state = last->awaited->record.state;
    const bool has_culprit = verdict->kind == VERDICT_CULPRIT;
    struct finding finding = {.is_queued = has_culprit && state == RANK_QUEUED && last->match != MATCH_ABSENT};
    if (has_culprit && verdict->count == 1 && state == RANK_SILENT)
        return finding;
    finding.is_only_late =
        has_culprit && verdict->count == 1 && !finding.is_queued && (state == RANK_IDLE || last->match == MATCH_ABSENT);
    char text[VERDICT_TEXT_BYTES];
    size_t used = (size_t)snprintf(finding.text, LINKS_BYTES, "%.600s", verdict_text(verdict, text));
    for (size_t i = 0; i < verdict->count; i++) {
        const char *joint = i ? "; " : ". The chain, by the job's ranks: ";
        if (used + strlen(joint) + strlen(verdict_link_text(&verdict->links[i], text)) > LINKS_BYTES) {
            snprintf(finding.text + used, sizeof finding.text - used, "; `tutti status` has %zu more links",
                     verdict->count - i);
            break;
        }
        used += (size_t)snprintf(finding.text + used, sizeof finding.text - used, "%s%.*s", joint, LINKS_BYTES, text);
    }
    return finding;
}

void diagnosis_note(struct diagnosis *diagnosis, const struct verdict *verdict)
{
    const uint64_t hash = verdict_hash(verdict);
    pthread_mutex_lock(&diagnosis->lock);
    diagnosis->finding = word_verdict(verdict);
    diagnosis->found_launch = verdict->links[0].waiter->record.launch;
    diagnosis->found_at = clock_now();
    if (hash != diagnosis->hash || verdict->is_doomed != diagnosis->is_doomed)
        diagnosis->first_found_at = diagnosis->found_at;
    diagnosis->hash = hash;
    diagnosis->is_circle = verdict->kind == VERDICT_DEADLOCK || verdict->kind == VERDICT_CIRCLE;
    diagnosis->is_doomed = verdict->is_doomed;
    pthread_mutex_unlock(&diagnosis->lock);
}

/* ---- Ticks ---- */

/* How long the wait is to have lasted at the next survey. In a large communicator many ranks ask the same one. */
static uint64_t next_survey(const struct diagnosis *diagnosis, uint64_t late_after)
{
    const struct rank_info *info = diagnosis->info;
    const uint64_t last = diagnosis->surveyed, limits[] = {late_after, (uint64_t)(info->options->timeout * SECOND)};
    const bool is_young_circle = diagnosis->is_circle && diagnosis->found_launch == diagnosis->launch &&
                                 diagnosis->found_at - diagnosis->first_found_at < CIRCLE_LASTS;
    uint64_t next = !last             ? SHORTEST_PAUSE + info->size * MILLISECOND
                    : is_young_circle ? last + SHORTEST_PAUSE
                                      : last + least(last, LONGEST_PAUSE);
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        const uint64_t before = greatest(limits[i], SURVEY_LEAD + EARLIEST_SURVEY) - SURVEY_LEAD;
        next = before > last ? least(next, before) : next;
    }
    return next;
}

static enum diagnosis_event watch_wait(struct diagnosis *diagnosis, uint64_t late_after)
{
    const struct shown_waits waits = diagnosis_read_waits(diagnosis->info);
    if (!waits.count)
        return DIAGNOSIS_NOTHING;
    if (waits.launch != diagnosis->launch) {
        diagnosis->launch = waits.launch;
        diagnosis->seen_at = clock_now();
        diagnosis->surveyed = 0;
        diagnosis->has_warned = false;
    }
    const bool has_circle = diagnosis->is_circle && diagnosis->found_launch == waits.launch;
    const uint64_t lasted = diagnosis->found_at - diagnosis->first_found_at;
    if (has_circle && diagnosis->is_doomed && lasted >= SHORTEST_PAUSE / 2)
        return DIAGNOSIS_DEADLOCK;
    if (has_circle && lasted >= CIRCLE_LASTS && !diagnosis->has_warned) {
        diagnosis->has_warned = true;
        return DIAGNOSIS_CIRCLE;
    }
    if (waits.waited < diagnosis->surveyed / 2) /* a launch of several calls has gone on to another wait */
        diagnosis->surveyed = 0;
    if (waits.waited < next_survey(diagnosis, late_after))
        return DIAGNOSIS_NOTHING;
    diagnosis->surveyed = waits.waited;
    return DIAGNOSIS_WANTS_SURVEY;
}

enum diagnosis_event diagnosis_tick(struct diagnosis *diagnosis, uint64_t late_after)
{
    const struct rank_info *info = diagnosis->info;
    const uint64_t now = clock_now(), call_count = info->history.call_count;
    pthread_mutex_lock(&diagnosis->lock);
    diagnosis->samples[diagnosis->ticks++ % LATELY_TICKS] = (struct wait_sample){now, load(&info->status_page->waited)};
    diagnosis->called_at = call_count == diagnosis->call_count ? diagnosis->called_at : now;
    diagnosis->call_count = call_count;
    const enum diagnosis_event event =
        atomic_load(&info->status) == TUTTI_OK ? watch_wait(diagnosis, late_after) : DIAGNOSIS_NOTHING;
    pthread_mutex_unlock(&diagnosis->lock);
    return event;
}
