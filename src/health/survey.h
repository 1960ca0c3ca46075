/* Collects a job's records, in waves of questions: each wave asks the ranks that the answers so far have brought to
 * light. The library follows the waits with it, and `tutti status`, which has its own copy, finds the whole job. The
 * caller carries the messages. */
#ifndef TUTTI_HEALTH_SURVEY_H
#define TUTTI_HEALTH_SURVEY_H

#include <stdbool.h>
#include <stddef.h>

#include "health/status_format.h"

struct survey_entry {
    struct status_record record;
    size_t question;              /* that it answers */
    struct survey_entry *sibling; /* the next with its owner, in a ring */
    size_t visit, depth;          /* for verdict.c */
};

/* It starts as zeros. After survey_next_wave() it has one entry for a rank, in order of communicators and ranks. */
struct status_survey {
    struct survey_entry **entries;
    size_t count, capacity;
    struct survey_question {
        size_t origin; /* the caller's number for the first process on the route */
        struct status_route route;
        bool is_answered;
    } *questions;
    size_t question_count, question_capacity;
    size_t sent, answered; /* of the questions; the caller sends them in order, and counts that */
    size_t visits;
    bool lacks_memory; /* something was dropped */
};

/* The first wave is made of these. */
void survey_ask_process(struct status_survey *survey, size_t origin);

struct status_message survey_message(const struct status_survey *survey, size_t question);

/* False if the message is no valid answer. */
bool survey_take(struct status_survey *survey, const struct status_message *message);

/* Adds questions, up to `most` in all, for the ranks that are awaited, or else for all that are known to exist. Until
 * they answer, those ranks are RANK_SILENT. Returns whether there are any. */
bool survey_next_wave(struct status_survey *survey, bool only_awaited, size_t most);

/* NULL if there is none. */
struct survey_entry *survey_find(const struct status_survey *survey, uint64_t communicator, int rank);

/* Past the last entry of that one's communicator. */
size_t survey_communicator_end(const struct status_survey *survey, size_t first);

/* Leaves zeros. */
void survey_clear(struct status_survey *survey);

/* Whether it waits, or its owner has done nothing since it gave up a wait. */
static inline bool record_is_held_up(const struct status_record *record)
{
    return record->awaited_count && (record->state == RANK_WAITING || record->is_latest);
}

#endif
