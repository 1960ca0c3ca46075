/* Follows a wait through a survey's records, to the rank that waits for nobody or around a circle. Warnings, errors and
 * `tutti status`, which has its own copy, all give this verdict.
 *
 * A deadlock is proved from counts of calls, and not from time. A call cannot end before its peer has begun the one
 * that matches it; and a rank begins no call before the earlier ones of that communicator, or of that stream, have
 * ended. A circle of such links holds whenever each record was taken. Only a send may end without its match, if there
 * is room for it, so it counts only when it has been seen to find none. */
#ifndef TUTTI_HEALTH_VERDICT_H
#define TUTTI_HEALTH_VERDICT_H

#include "health/survey.h"

enum { VERDICT_TEXT_BYTES = 1536 };

enum verdict_kind {
    VERDICT_CULPRIT,  /* the last link's awaited rank waits for nobody */
    VERDICT_DEADLOCK, /* a circle that nothing can break */
    VERDICT_CIRCLE,   /* one that another thread could */
    VERDICT_TRANSFER, /* both ranks of the last link have made the call */
};

struct verdict_link {
    const struct survey_entry *waiter, *awaited;             /* of one communicator */
    enum { MATCH_UNKNOWN, MATCH_BEGUN, MATCH_ABSENT } match; /* the call that the waiter needs */
    bool is_proved;                                          /* the waiter cannot go on before the next link's does */
};

/* It points into the survey. */
struct verdict {
    enum verdict_kind kind;
    struct verdict_link *links;
    size_t count, circle; /* the circle begins at that link */
    bool is_doomed;       /* a deadlock, and the first waiter is proved to depend on it */
};

/* `start` must be held up. False if memory is lacking; otherwise the caller frees the links. */
bool verdict_find(struct status_survey *survey, struct survey_entry *start, struct verdict *verdict);

/* Equal for verdicts that pass through the same launches. */
uint64_t verdict_hash(const struct verdict *verdict);

/* These return `text`: the verdict as one sentence with no full stop, and a link. */
const char *verdict_text(const struct verdict *verdict, char text[VERDICT_TEXT_BYTES]);
const char *verdict_link_text(const struct verdict_link *link, char text[VERDICT_TEXT_BYTES]);

#endif
