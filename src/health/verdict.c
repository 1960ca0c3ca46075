#include "health/verdict.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* A send can end without its receive. It needs one only if it has found no room for so many nanoseconds, and if the
 * network holds neither its data nor a credit. */
#define SEND_IS_STUCK_AFTER UINT64_C(2000000000)

#define OFF_THE_PATH SIZE_MAX

enum { NAME_BYTES = 256 };

/* ---- One link ---- */

/* False if the record has left that peer out. */
static bool find_messages(const struct status_record *record, int peer, struct begun_messages *found)
{
    for (int i = 0; i < record->begun.peer_count; i++) {
        if (record->begun.peers[i].peer == peer) {
            *found = record->begun.peers[i];
            return true;
        }
    }
    *found = (struct begun_messages){.peer = peer};
    return record->begun.peer_count < RECORD_PEERS;
}

static bool awaits(const struct status_record *record, int rank, enum wait_kind kind)
{
    for (int i = 0; i < record->awaited_count; i++)
        if (record->awaited[i].rank == rank && record->awaited[i].kind == (int)kind)
            return true;
    return false;
}

static struct verdict_link link_of(const struct survey_entry *waiter, struct awaited wait,
                                   const struct survey_entry *awaited)
{
    const struct status_record *from = &waiter->record, *to = &awaited->record;
    struct verdict_link link = {waiter, awaited, MATCH_UNKNOWN, false};
    struct begun_messages mine = {0}, theirs = {0};
    const bool is_collective = wait.kind == WAIT_COLLECTIVE, is_send = wait.kind == WAIT_SEND;
    if (to->state == RANK_WAITING && (is_collective ? from->collective == to->collective
                                                    : awaits(to, from->rank, is_send ? WAIT_RECV : WAIT_SEND))) {
        link.match = MATCH_BEGUN;
    } else if (from->begun.known && to->begun.known &&
               (is_collective || (find_messages(from, to->rank, &mine) && find_messages(to, from->rank, &theirs)))) {
        const bool is_in_transit = mine.balance + theirs.balance != 0;
        const bool is_absent = is_collective ? from->begun.collectives > to->begun.collectives
                               : is_send     ? (int32_t)(mine.sends - theirs.receives) > 0 && !is_in_transit
                                             : (int32_t)(mine.receives - theirs.sends) > 0;
        link.match = is_absent ? MATCH_ABSENT : MATCH_BEGUN;
        link.is_proved = is_absent && (!is_send || wait.waited >= SEND_IS_STUCK_AFTER);
    }
    return link;
}

/* ---- The search. It is depth first, and the verdict's links are its path. ---- */

struct search {
    struct status_survey *survey;
    struct verdict *verdict;
    enum verdict_kind goal;
};

static bool search_from(const struct search *search, struct survey_entry *waiter, size_t depth);

/* The path has `depth` links, and goes on at `next`. */
static bool go_on(const struct search *search, struct survey_entry *next, size_t depth)
{
    if (next->visit != search->survey->visits)
        return search_from(search, next, depth);
    if (next->depth == OFF_THE_PATH || search->goal == VERDICT_CULPRIT)
        return false;
    struct verdict *verdict = search->verdict;
    verdict->kind = VERDICT_DEADLOCK;
    for (const struct verdict_link *link = verdict->links + next->depth; link < verdict->links + depth; link++) {
        if (link->match == MATCH_BEGUN && link->awaited->record.state != RANK_QUEUED)
            return false;
        verdict->kind = link->is_proved ? verdict->kind : VERDICT_CIRCLE;
    }
    verdict->circle = next->depth;
    verdict->count = depth;
    return true;
}

/* The wait that must end before that rank can begin another call, or NULL. */
static struct survey_entry *wait_ahead(const struct status_survey *survey, struct survey_entry *entry)
{
    if (entry->record.state == RANK_WAITING)
        return entry;
    const struct launch_ahead *behind = &entry->record.behind;
    struct survey_entry *ahead = survey_find(survey, behind->communicator, (int)behind->rank);
    return ahead && ahead->record.state == RANK_WAITING && ahead->record.launch == behind->launch ? ahead : NULL;
}

static bool search_beyond(const struct search *search, struct survey_entry *awaited, size_t depth)
{
    struct verdict *verdict = search->verdict;
    struct verdict_link *link = &verdict->links[depth - 1];
    const int state = awaited->record.state;
    struct survey_entry *ahead = wait_ahead(search->survey, awaited);
    link->is_proved &= ahead != NULL;
    verdict->kind = search->goal;
    verdict->count = depth;
    if (search->goal == VERDICT_DEADLOCK && !link->is_proved)
        return false;
    if (link->match == MATCH_BEGUN && state != RANK_QUEUED && search->goal == VERDICT_TRANSFER)
        return true;
    if (ahead)
        return go_on(search, ahead, depth);
    if (link->match == MATCH_BEGUN && state != RANK_QUEUED)
        return false;
    bool waits_elsewhere = false;
    for (struct survey_entry *other = awaited->sibling; other != awaited && state != RANK_FAILED;
         other = other->sibling) {
        waits_elsewhere |= record_is_held_up(&other->record);
        if (record_is_held_up(&other->record) && go_on(search, other, depth))
            return true;
    }
    return !waits_elsewhere && search->goal == VERDICT_CULPRIT;
}

static bool search_from(const struct search *search, struct survey_entry *waiter, size_t depth)
{
    const struct status_record *record = &waiter->record;
    waiter->visit = search->survey->visits;
    waiter->depth = depth;
    for (const struct awaited *wait = record->awaited; wait < record->awaited + record->awaited_count; wait++) {
        struct survey_entry *awaited = survey_find(search->survey, record->communicator, wait->rank);
        if (!awaited)
            continue;
        search->verdict->links[depth] = link_of(waiter, *wait, awaited);
        if (search_beyond(search, awaited, depth + 1))
            return true;
    }
    waiter->depth = OFF_THE_PATH;
    return false;
}

/* A culprit comes before a circle that is not proved, which may only be of threads that listen for each other. */
bool verdict_find(struct status_survey *survey, struct survey_entry *start, struct verdict *verdict)
{
    static const enum verdict_kind goals[] = {VERDICT_DEADLOCK, VERDICT_CULPRIT, VERDICT_CIRCLE, VERDICT_TRANSFER};
    *verdict = (struct verdict){.links = survey->lacks_memory ? NULL : calloc(survey->count, sizeof *verdict->links)};
    for (size_t i = 0; verdict->links && i < sizeof goals / sizeof *goals; i++) {
        survey->visits++;
        verdict->is_doomed = goals[i] == VERDICT_DEADLOCK;
        if (search_from(&(struct search){survey, verdict, goals[i]}, start, 0))
            return true;
    }
    free(verdict->links);
    return false;
}

uint64_t verdict_hash(const struct verdict *verdict)
{
    uint64_t hash = verdict->kind;
    for (size_t i = 0; i < verdict->count; i++) {
        const struct status_record *waiter = &verdict->links[i].waiter->record;
        hash = (hash + waiter->communicator + (waiter->launch << 20) + waiter->rank) * UINT64_C(0x9e3779b97f4a7c15);
    }
    return hash;
}

/* ---- In words ---- */

struct phrase {
    char text[NAME_BYTES];
};

static struct phrase name_communicator(const struct status_record *record)
{
    struct phrase name;
    if (*record->name)
        snprintf(name.text, sizeof name.text, "\"%s\"", record->name);
    else
        snprintf(name.text, sizeof name.text, "communicator %016" PRIx64, record->communicator);
    return name;
}

static struct phrase name_rank(const struct status_record *record)
{
    struct phrase name;
    if (record->job_rank >= 0)
        snprintf(name.text, sizeof name.text, "rank %d", record->job_rank);
    else
        snprintf(name.text, sizeof name.text, "rank %d of %.70s", record->rank, name_communicator(record).text);
    return name;
}

static struct phrase name_process(const struct status_record *record)
{
    struct phrase name;
    snprintf(name.text, sizeof name.text, record->process ? "%.100s%s (%s, process %d)" : "%.100s%s",
             name_rank(record).text, record->job_rank >= 0 ? " of the job" : "", record->host, record->process);
    return name;
}

/* The owner's record that says that it is making a communicator, or NULL. Such a wait is not followed. */
static const struct status_record *find_init(const struct survey_entry *entry)
{
    const struct survey_entry *other = entry;
    do {
        if (other->record.state == RANK_JOINING || (other->record.state == RANK_RUNNING && !*other->record.call))
            return &other->record;
    } while ((other = other->sibling) != entry);
    return NULL;
}

static struct phrase describe_last_call(const struct survey_entry *entry)
{
    struct phrase phrase = {""};
    const struct survey_entry *other = entry;
    do {
        const struct status_record *record = &other->record;
        if (record->is_latest && record->call_count)
            snprintf(phrase.text, sizeof phrase.text, "; its last call was %s, on %.70s", record->calls[0],
                     name_communicator(record).text);
    } while ((other = other->sibling) != entry);
    return phrase;
}

static const char *describe_culprit(const struct verdict_link *link)
{
    const struct status_record *record = &link->awaited->record, *init = find_init(link->awaited);
    if (record->state == RANK_QUEUED && link->match != MATCH_ABSENT)
        return link->match == MATCH_BEGUN ? "has made the call, but its kernel is queued behind other work on its GPU"
                                          : "has kernels queued behind other work on its GPU";
    if (record->state != RANK_IDLE && link->match != MATCH_ABSENT)
        return record->summary;
    return init ? init->summary : "waits for nobody, and has not made the call";
}

const char *verdict_text(const struct verdict *verdict, char text[VERDICT_TEXT_BYTES])
{
    const struct verdict_link *last = &verdict->links[verdict->count - 1];
    const struct phrase awaited = name_process(&last->awaited->record), waiter = name_process(&last->waiter->record);
    if (verdict->kind == VERDICT_CULPRIT)
        snprintf(text, VERDICT_TEXT_BYTES, "%s %s%s", awaited.text, describe_culprit(last),
                 describe_last_call(last->awaited).text);
    else if (verdict->kind == VERDICT_TRANSFER)
        snprintf(text, VERDICT_TEXT_BYTES, "%s and %s have both made the call, and wait for data to move", waiter.text,
                 awaited.text);
    else
        snprintf(text, VERDICT_TEXT_BYTES, "a deadlock of %zu waits, which %s", verdict->count - verdict->circle,
                 verdict->kind == VERDICT_DEADLOCK ? "nothing can break" : "only another thread or stream could break");
    return text;
}

const char *verdict_link_text(const struct verdict_link *link, char text[VERDICT_TEXT_BYTES])
{
    const struct status_record *waiter = &link->waiter->record, *awaited = &link->awaited->record;
    snprintf(text, VERDICT_TEXT_BYTES, "%s %s for %s%s on %s, in %s", name_rank(waiter).text,
             waiter->state == RANK_WAITING ? "waits" : "gave up waiting", name_rank(awaited).text,
             awaited->behind.communicator ? ", whose stream is held up," : "", name_communicator(waiter).text,
             waiter->call);
    return text;
}
