/* What a rank knows of its own slow waits: which they are, how much time they have taken lately, when a survey is to
 * follow them, and what the latest one found. A message about a wait quotes that, and so never waits for a peer. */
#ifndef TUTTI_HEALTH_DIAGNOSIS_H
#define TUTTI_HEALTH_DIAGNOSIS_H

#include "health/rank_info.h"
#include "health/verdict.h"

/* The waits that the kernels show now. */
struct shown_waits {
    uint64_t launch;
    uint64_t waited, sequence; /* these and the next two are of the longest */
    struct signature call;
    int peer;
    int count;
    struct awaited awaited[RECORD_AWAITED]; /* in order of ranks */
};

/* NULL if there is no memory. The caller frees it with free(). */
struct diagnosis *diagnosis_create(const struct rank_info *info);

/* ---- From any thread, once the rank is ready ---- */

/* A wait that has ended may show for another half second. */
struct shown_waits diagnosis_read_waits(const struct rank_info *info);

void diagnosis_put_lately(struct diagnosis *diagnosis, struct status_record *record);

/* The tick at which it last found a new call. */
uint64_t diagnosis_called_at(struct diagnosis *diagnosis);

/* Whether a wait has only just become slow, and no survey of it has ended. */
bool diagnosis_is_pending(struct diagnosis *diagnosis);

/* Of the latest wait, even if that was given up. */
struct finding {
    char text[STATUS_TEXT_BYTES]; /* the verdict and its links; "" if there is none */
    bool is_only_late;            /* the awaited rank itself has yet to make the call */
    bool is_queued;               /* the culprit's kernel may not have begun */
};
struct finding diagnosis_finding(struct diagnosis *diagnosis);

/* For a verdict that starts at this rank. */
void diagnosis_note(struct diagnosis *diagnosis, const struct verdict *verdict);

/* ---- On the bootstrap's thread ---- */

/* DIAGNOSIS_CIRCLE comes once for a circle that lasts, and DIAGNOSIS_DEADLOCK once two surveys have proved the same. */
enum diagnosis_event { DIAGNOSIS_NOTHING, DIAGNOSIS_WANTS_SURVEY, DIAGNOSIS_CIRCLE, DIAGNOSIS_DEADLOCK };
enum diagnosis_event diagnosis_tick(struct diagnosis *diagnosis, uint64_t late_after);

#endif
