/* Divides a survey into jobs, and gives each its verdict. */
#include <inttypes.h>

#include "health/verdict.h"
#include "status/status.h"

#define LONG_WAIT UINT64_C(1000000000) /* nanoseconds; a shorter one is part of a job's work */

enum { MOST_VERDICTS = 64 };

const char *state_name(int state)
{
    static const char *const names[RANK_STATES] = {"silent", "gone",    "stopped", "unreachable", "joining",
                                                   "idle",   "running", "running", "waiting",     "failed"};
    return names[state];
}

/* ---- Members ---- */

static bool says_more(const struct status_record *record, const struct status_record *other)
{
    static const int weights[RANK_STATES] = {
        [RANK_QUEUED] = 1, [RANK_RUNNING] = 1, [RANK_JOINING] = 2, [RANK_FAILED] = 3, [RANK_WAITING] = 4};
    if (weights[record->state] != weights[other->state])
        return weights[record->state] > weights[other->state];
    return record->waited != other->waited ? record->waited > other->waited : record->is_latest > other->is_latest;
}

static size_t first_entry(const struct status_survey *survey, uint64_t communicator)
{
    size_t low = 0, high = survey->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        *(survey->entries[middle]->record.communicator < communicator ? &low : &high) =
            middle + (survey->entries[middle]->record.communicator < communicator);
    }
    return low;
}

static void add_communicator(struct running_job *job, size_t first, bool *is_taken)
{
    if (!is_taken[first])
        APPEND(job->communicators, first);
    is_taken[first] = true;
}

/* Brings in the owner's other communicators. An owner becomes a member at the entry with the lowest address. */
static void add_owner(const struct status_survey *survey, struct running_job *job, struct survey_entry *entry,
                      bool *is_taken)
{
    struct member member = {entry, .rank = entry->record.job_rank};
    bool is_first = true;
    for (struct survey_entry *other = entry->sibling; other != entry; other = other->sibling) {
        add_communicator(job, first_entry(survey, other->record.communicator), is_taken);
        member.entry = says_more(&other->record, &member.entry->record) ? other : member.entry;
        is_first &= (uintptr_t)entry < (uintptr_t)other;
    }
    if (is_first)
        APPEND(job->members, member);
}

/* A rank that has not answered has an entry in each of its communicators, and nothing ties those together. So the
 * largest communicator's entries stand for such ranks, and the others' only if they name a new process. */
static void add_silent(struct running_job *job, struct survey_entry *entry, bool is_in_largest)
{
    const struct status_record *record = &entry->record;
    for (size_t i = 0; record->process && i < job->members.count; i++)
        if (job->members.items[i].entry->record.process == record->process &&
            job->members.items[i].entry->record.job_rank == record->job_rank)
            return;
    if (is_in_largest || (record->process && record->state != RANK_GONE))
        APPEND(job->members, ((struct member){entry, .rank = record->job_rank < 0 ? record->rank : record->job_rank}));
}

static int by_rank(const void *first, const void *second)
{
    return ((const struct member *)first)->rank - ((const struct member *)second)->rank;
}

/* Its largest communicator comes first. */
static struct running_job find_job(const struct status_survey *survey, size_t start, bool *is_taken)
{
    struct running_job job = {0};
    add_communicator(&job, start, is_taken);
    for (size_t k = 0; k < job.communicators.count; k++) {
        const size_t first = job.communicators.items[k], end = survey_communicator_end(survey, first);
        for (size_t i = first; i < end; i++)
            if (survey->entries[i]->record.owner)
                add_owner(survey, &job, survey->entries[i], is_taken);
        if (survey->entries[first]->record.size > survey->entries[job.communicators.items[0]]->record.size) {
            job.communicators.items[k] = job.communicators.items[0];
            job.communicators.items[0] = first;
        }
    }
    for (size_t k = 0; k < job.communicators.count; k++)
        for (size_t i = job.communicators.items[k], end = survey_communicator_end(survey, i); i < end; i++)
            if (!survey->entries[i]->record.owner)
                add_silent(&job, survey->entries[i], k == 0);
    if (job.members.count)
        qsort(job.members.items, job.members.count, sizeof(struct member), by_rank);
    return job;
}

/* ---- The verdict ---- */

static bool waits_long(const struct member *member)
{
    return member->entry->record.state == RANK_WAITING && member->entry->record.waited >= LONG_WAIT;
}

/* The same for all verdicts that end at one rank, or in one circle. */
static uint64_t end_of(const struct verdict *verdict)
{
    uint64_t end = 0;
    const bool is_circle = verdict->kind == VERDICT_DEADLOCK || verdict->kind == VERDICT_CIRCLE;
    for (size_t i = is_circle ? verdict->circle : verdict->count - 1; i < verdict->count; i++) {
        const struct survey_entry *awaited = verdict->links[i].awaited;
        end += awaited->record.owner ? awaited->record.owner : (uintptr_t)awaited;
    }
    return end;
}

/* Of the verdicts of ranks from all over the job: the most common, by its longest chain. False if none waits long. */
static bool choose_verdict(struct status_survey *survey, const struct running_job *job, size_t waiters,
                           struct verdict *chosen)
{
    struct verdict verdicts[MOST_VERDICTS];
    size_t count = 0, best = 0, most_votes = 0;
    for (size_t i = 0, seen = 0; i < job->members.count; i++)
        if (waits_long(&job->members.items[i]) && seen++ * MOST_VERDICTS >= count * waiters && count < MOST_VERDICTS)
            count += verdict_find(survey, job->members.items[i].entry, &verdicts[count]);
    for (size_t i = 0; i < count; i++) {
        size_t votes = 0;
        for (size_t k = 0; k < count; k++)
            votes += end_of(&verdicts[k]) == end_of(&verdicts[i]);
        if (votes > most_votes || (votes == most_votes && verdicts[i].count > verdicts[best].count)) {
            best = i;
            most_votes = votes;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (i == best)
            *chosen = verdicts[i];
        else
            free(verdicts[i].links);
    return count;
}

/* Where nobody waits long. */
static void put_state(const struct running_job *job, json_object *object)
{
    static const int troubles[] = {RANK_FAILED, RANK_UNREACHABLE, RANK_STOPPED, RANK_SILENT, RANK_JOINING};
    for (int k = 0; k < LENGTH(troubles); k++) {
        for (const struct member *member = job->members.items; member < job->members.items + job->members.count;
             member++) {
            if (member->entry->record.state != troubles[k])
                continue;
            json_put_text(object, "kind", state_name(troubles[k]));
            json_put_text(object, "text", sprint("rank %d %s", member->rank, member->entry->record.summary).text);
            return;
        }
    }
    json_put_text(object, "kind", "healthy");
    json_put_text(object, "text", "no rank has been waiting for over a second");
}

static void put_verdict(struct status_survey *survey, const struct running_job *job, json_object *object)
{
    static const char *const kinds[] = {"culprit", "deadlock", "possible_deadlock", "transfer"};
    size_t waiters = 0;
    for (size_t i = 0; i < job->members.count; i++)
        waiters += waits_long(&job->members.items[i]);
    json_put_integer(object, "waiting_ranks", (int64_t)waiters);
    json_object *links = json_put_list(object, "links");
    json_put(object, "culprit", NULL);
    struct verdict verdict;
    if (!choose_verdict(survey, job, waiters, &verdict)) {
        put_state(job, object);
        return;
    }
    char text[VERDICT_TEXT_BYTES];
    json_put_text(object, "kind", kinds[verdict.kind]);
    json_put_text(object, "text", verdict_text(&verdict, text));
    const bool is_circle = verdict.kind == VERDICT_DEADLOCK || verdict.kind == VERDICT_CIRCLE;
    for (size_t i = is_circle ? verdict.circle : 0; i < verdict.count; i++)
        json_append(links, json_text(verdict_link_text(&verdict.links[i], text)));
    const int culprit = verdict.links[verdict.count - 1].awaited->record.job_rank;
    if (verdict.kind == VERDICT_CULPRIT && culprit >= 0)
        json_put_integer(object, "culprit", culprit);
    free(verdict.links);
}

/* ---- The document ---- */

static void put_member(const struct member *member, json_object *object)
{
    const struct status_record *record = &member->entry->record;
    json_put_integer(object, "rank", member->rank);
    json_put_text(object, "host", record->process ? record->host : NULL);
    json_put(object, "pid", record->process ? json_object_new_int(record->process) : NULL);
    json_put_text(object, "state", state_name(record->state));
    json_put_number(object, "waiting_share", member->waiting);
    json_put_number(object, "kept_waiting_share", member->kept_waiting);
    json_put(object, "slow", json_object_new_boolean(member_is_slow(member)));
}

static void put_job(struct status_survey *survey, struct running_job *job, json_object *object)
{
    json_object *list = json_put_list(object, "communicators");
    for (size_t i = 0; i < job->communicators.count; i++)
        json_append(
            list,
            json_text(sprint("%016" PRIx64, survey->entries[job->communicators.items[i]]->record.communicator).text));
    put_verdict(survey, job, json_put(object, "verdict", json_object_new_object()));
    job_put_groups(job, json_put_list(object, "groups"));
    job_find_slow(survey, job);
    json_put_number(object, "lately_seconds", job->lately);
    list = json_put_list(object, "ranks");
    for (size_t i = 0; i < job->members.count; i++)
        put_member(&job->members.items[i], json_append_object(list));
}

void jobs_describe(struct status_survey *survey, json_object *list)
{
    bool *is_taken = cli_alloc(survey->count + 1, sizeof *is_taken);
    for (size_t first = 0; first < survey->count; first = survey_communicator_end(survey, first)) {
        if (is_taken[first])
            continue;
        struct running_job job = find_job(survey, first, is_taken);
        put_job(survey, &job, json_append_object(list));
        free(job.communicators.items);
        free(job.members.items);
    }
    free(is_taken);
}
