#include "health/survey.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 1 << 20 };

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define END_TEXT(field) ((field)[sizeof(field) - 1] = '\0')

/* Returns the array, which has room for one more unless memory is lacking. */
static void *grow(struct status_survey *survey, void *items, size_t count, size_t *capacity, size_t item_bytes)
{
    if (count < *capacity)
        return items;
    void *grown = reallocarray(items, 2 * count + 16, item_bytes);
    survey->lacks_memory |= !grown;
    *capacity = grown ? 2 * count + 16 : *capacity;
    return grown ? grown : items;
}

static void add_question(struct status_survey *survey, struct survey_question question)
{
    survey->questions =
        grow(survey, survey->questions, survey->question_count, &survey->question_capacity, sizeof question);
    if (!survey->lacks_memory)
        survey->questions[survey->question_count++] = question;
}

static void add_entry(struct status_survey *survey, const struct status_record *record, size_t question)
{
    survey->entries = (struct survey_entry **)grow(survey, (void *)survey->entries, survey->count, &survey->capacity,
                                                   sizeof(struct survey_entry *));
    struct survey_entry *entry = survey->lacks_memory ? NULL : malloc(sizeof *entry);
    survey->lacks_memory |= !entry;
    if (!entry)
        return;
    *entry = (struct survey_entry){*record, question, .sibling = entry};
    END_TEXT(entry->record.host);
    END_TEXT(entry->record.name);
    END_TEXT(entry->record.summary);
    END_TEXT(entry->record.call);
    for (int i = 0; i < RECORD_CALLS; i++)
        END_TEXT(entry->record.calls[i]);
    survey->entries[survey->count++] = entry;
}

void survey_ask_process(struct status_survey *survey, size_t origin)
{
    add_question(survey, (struct survey_question){.origin = origin});
}

struct status_message survey_message(const struct status_survey *survey, size_t question)
{
    return (struct status_message){STATUS_VERSION, STATUS_QUESTION, .question = question,
                                   .route = survey->questions[question].route};
}

static bool is_valid(const struct status_record *record)
{
    bool valid = record->size <= MOST_RANKS && record->rank >= 0 && record->rank < record->size &&
                 (unsigned)record->state < RANK_STATES && (unsigned)record->awaited_count <= RECORD_AWAITED &&
                 (unsigned)record->call_count <= RECORD_CALLS && (unsigned)record->begun.peer_count <= RECORD_PEERS;
    for (int i = 0; valid && i < record->awaited_count; i++)
        valid = record->awaited[i].rank >= 0 && record->awaited[i].rank < record->size;
    return valid;
}

bool survey_take(struct status_survey *survey, const struct status_message *message)
{
    if (message->version != STATUS_VERSION || message->question >= survey->question_count ||
        (message->record.size && !is_valid(&message->record)))
        return false;
    if (message->record.size)
        add_entry(survey, &message->record, message->question);
    bool *is_answered = &survey->questions[message->question].is_answered;
    if (message->kind == STATUS_LAST_ANSWER && !*is_answered) {
        *is_answered = true;
        survey->answered++;
    }
    return true;
}

/* ---- Putting them in order ---- */

static int by_owner(const void *first, const void *second)
{
    const struct survey_entry *a = *(struct survey_entry *const *)first, *b = *(struct survey_entry *const *)second;
    return a->record.owner != b->record.owner ? COMPARE(a->record.owner, b->record.owner)
                                              : COMPARE(a->question, b->question);
}

static int compare_place(const struct status_record *record, uint64_t communicator, int rank)
{
    return record->communicator != communicator ? COMPARE(record->communicator, communicator)
                                                : COMPARE(record->rank, rank);
}

/* Of one rank's entries the best comes first: its own word, then a peer's, and of those the latest. */
static int by_place(const void *first, const void *second)
{
    const struct survey_entry *a = *(struct survey_entry *const *)first, *b = *(struct survey_entry *const *)second;
    const int differences[] = {compare_place(&a->record, b->record.communicator, b->record.rank),
                               (b->record.state >= RANK_JOINING) - (a->record.state >= RANK_JOINING),
                               (b->record.state != RANK_SILENT) - (a->record.state != RANK_SILENT)};
    for (size_t i = 0; i < sizeof differences / sizeof *differences; i++)
        if (differences[i])
            return differences[i];
    return COMPARE(b->question, a->question);
}

static void sort(struct status_survey *survey, int (*order)(const void *, const void *))
{
    if (survey->count)
        qsort((void *)survey->entries, survey->count, sizeof(struct survey_entry *), order);
}

static void drop_duplicates(struct status_survey *survey)
{
    sort(survey, by_place);
    size_t kept = 0;
    for (size_t i = 0; i < survey->count; i++) {
        struct survey_entry *entry = survey->entries[i];
        if (kept && !compare_place(&survey->entries[kept - 1]->record, entry->record.communicator, entry->record.rank))
            free(entry);
        else
            survey->entries[kept++] = entry;
    }
    survey->count = kept;
}

/* A communicator's number changes once it is made, so a rank that was joining goes if its owner has answered since. */
static void link_siblings(struct status_survey *survey)
{
    sort(survey, by_owner);
    struct survey_entry *latest = NULL;
    size_t first = survey->count;
    for (size_t i = survey->count; i-- > 0;) {
        struct survey_entry *entry = survey->entries[i];
        if (!latest || !entry->record.owner || entry->record.owner != latest->record.owner) {
            latest = entry->sibling = entry;
        } else if (entry->record.state == RANK_JOINING && entry->question != latest->question) {
            free(entry);
            continue;
        } else {
            entry->sibling = latest->sibling;
            latest->sibling = entry;
        }
        survey->entries[--first] = entry;
    }
    survey->count -= first;
    if (first)
        memmove((void *)survey->entries, (void *)(survey->entries + first),
                survey->count * sizeof(struct survey_entry *));
    sort(survey, by_place);
}

static struct survey_entry *find_between(const struct status_survey *survey, size_t low, size_t high,
                                         uint64_t communicator, int rank)
{
    while (low < high) {
        const size_t middle = (low + high) / 2;
        const int order = compare_place(&survey->entries[middle]->record, communicator, rank);
        if (!order)
            return survey->entries[middle];
        low = order < 0 ? middle + 1 : low;
        high = order < 0 ? high : middle;
    }
    return NULL;
}

struct survey_entry *survey_find(const struct status_survey *survey, uint64_t communicator, int rank)
{
    return find_between(survey, 0, survey->count, communicator, rank);
}

size_t survey_communicator_end(const struct status_survey *survey, size_t first)
{
    size_t end = first;
    while (end < survey->count &&
           survey->entries[end]->record.communicator == survey->entries[first]->record.communicator)
        end++;
    return end;
}

/* ---- Asking on ---- */

static void ask_through(struct status_survey *survey, const struct survey_entry *member, int rank, size_t most)
{
    const struct status_record *known = &member->record;
    struct status_record silent = {known->communicator, .rank = rank, .size = known->size, .job_rank = -1};
    struct survey_question question = survey->questions[member->question];
    memcpy(silent.name, known->name, sizeof silent.name);
    const bool asks = question.route.length < ROUTE_HOPS && survey->question_count < most;
    strcpy(silent.summary, asks ? "does not answer" : "lies too far along to be asked");
    if (asks) {
        question.route.hops[question.route.length++] = (struct status_hop){known->communicator, known->rank, rank};
        question.is_answered = false;
        add_question(survey, question);
    }
    add_entry(survey, &silent, member->question);
}

/* The member with the shortest route passes the questions on. Ranks that have yet to meet cannot ask each other. */
static void ask_members(struct status_survey *survey, size_t first, size_t end, bool only_awaited, size_t most)
{
    const struct survey_entry *nearest = NULL;
    for (size_t i = first; i < end; i++) {
        const struct survey_entry *entry = survey->entries[i];
        if (entry->record.state > RANK_JOINING && (!nearest || survey->questions[entry->question].route.length <
                                                                   survey->questions[nearest->question].route.length))
            nearest = entry;
    }
    if (!nearest)
        return;
    bool *is_awaited = calloc((size_t)nearest->record.size, sizeof *is_awaited);
    survey->lacks_memory |= !is_awaited;
    for (size_t i = first; is_awaited && i < end; i++) {
        const struct status_record *record = &survey->entries[i]->record;
        for (int k = 0; record_is_held_up(record) && k < record->awaited_count; k++)
            is_awaited[record->awaited[k].rank % nearest->record.size] = true;
    }
    for (int rank = 0; is_awaited && rank < nearest->record.size; rank++)
        if ((!only_awaited || is_awaited[rank]) &&
            !find_between(survey, first, end, nearest->record.communicator, rank))
            ask_through(survey, nearest, rank, most);
    free(is_awaited);
}

bool survey_next_wave(struct status_survey *survey, bool only_awaited, size_t most)
{
    drop_duplicates(survey);
    link_siblings(survey);
    const struct status_survey known = *survey;
    for (size_t first = 0, end; first < known.count; first = end) {
        end = survey_communicator_end(survey, first);
        end = end < known.count ? end : known.count;
        ask_members(survey, first, end, only_awaited, most);
    }
    sort(survey, by_place);
    return survey->question_count > known.question_count;
}

void survey_clear(struct status_survey *survey)
{
    for (size_t i = 0; i < survey->count; i++)
        free(survey->entries[i]);
    free((void *)survey->entries);
    free(survey->questions);
    *survey = (struct status_survey){0};
}
