/* Reports what a communicator's trace lacks, and what its ranks left undone. */
#include <inttypes.h>

#include "trace/summary.h"

enum { MOST_LISTED = 8 };

struct rank_list {
    struct string text;
    int count;
};

static void list_rank(struct rank_list *list, int rank)
{
    if (list->count++ < MOST_LISTED)
        list_add(&list->text, sprint("rank %d", rank).text);
}

/* Up to `end`, without it. */
static void list_ranks(struct rank_list *list, int first, int end)
{
    for (; first < end && list->count < MOST_LISTED; first++)
        list_rank(list, first);
    list->count += first < end ? end - first : 0;
}

static struct string format_ranks(const struct rank_list *list)
{
    return list->count > MOST_LISTED ? sprint("%s and %d more", list->text.text, list->count - MOST_LISTED)
                                     : list->text;
}

/* Of a collective that the rank has no record of. */
static bool never_began(const struct communicator *communicator, const struct rank *rank, uint64_t number)
{
    return number >= rank->oldest_kept && !rank_has_gap_at(rank, number) &&
           !standing_of(communicator, rank)->lacking.count;
}

static void note_unfinished(const struct communicator *communicator)
{
    const struct span *first = NULL;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++)
        for (size_t i = 0; i < rank->calls.count; i++)
            if (!rank->calls.items[i].finished && (!first || rank->calls.items[i].number < first->number))
                first = &rank->calls.items[i];
    if (!first)
        return;
    struct rank_list stuck = {0}, absent = {0};
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct span *call = rank_find_call(rank, first->number);
        if (call ? !call->finished : never_began(communicator, rank, first->number))
            list_rank(call ? &stuck : &absent, rank->header.rank);
    }
    job_lacks(communicator->job, "In %s, %s never finished collective %" PRIu64 ", %s%s%s%s", communicator->title.text,
              format_ranks(&stuck).text, first->number, span_name(first, HOST_TRACKS), absent.count ? "; " : "",
              format_ranks(&absent).text, absent.count ? " never began it" : "");
}

static void note_gaps(const struct communicator *communicator)
{
    struct job *job = communicator->job;
    const char *title = communicator->title.text;
    struct rank_list fileless = {0}, open = {0};
    uint64_t dropped = 0;
    const struct rank *failed = NULL;
    const int size = communicator->first->header.size;
    int next = 0;
    for (const struct rank *rank = communicator->first; rank < communicator->end && rank->header.rank < size; rank++) {
        list_ranks(&fileless, next, rank->header.rank);
        next = rank->header.rank + 1;
        if (!rank->header.closed)
            list_rank(&open, rank->header.rank);
        failed = !failed && *rank->header.failure ? rank : failed;
        dropped += standing_of(communicator, rank)->losses.dropped;
    }
    list_ranks(&fileless, next, size);
    if (fileless.count)
        job_lacks(job, "In %s, there is no trace of %s", title, format_ranks(&fileless).text);
    if (open.count)
        job_lacks(job, "In %s, %s never closed the trace: killed, still running, or gone without a destroy%s", title,
                  format_ranks(&open).text, communicator->first->clock ? ". A GPU's last 0.1 s may be lost" : "");
    if (failed)
        job_lacks(job, "In %s, rank %d failed: %s", title, failed->header.rank, failed->header.failure);
    dropped -= communicator->dropped_steps;
    if (dropped)
        job_lacks(
            job, "In %s, the oldest %" PRIu64 " records were dropped; TUTTI_TRACE_EVENTS keeps more%s", title, dropped,
            communicator->dropped_collectives
                ? sprint(". No figure counts its first %" PRIu64 " collectives", communicator->dropped_collectives).text
                : "");
    if (communicator->dropped_steps)
        job_lacks(job,
                  "In %s, the oldest %" PRIu64 " records of steps were dropped, so the shares inside the kernels are "
                  "those of the latest calls; TUTTI_TRACE_EVENTS keeps more",
                  title, communicator->dropped_steps);
}

static void note_damage(const struct communicator *communicator)
{
    struct job *job = communicator->job;
    const char *title = communicator->title.text;
    struct rank_list damaged = {0}, lacking = {0};
    uint64_t records = 0, first = UINT64_MAX;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct standing *standing = standing_of(communicator, rank);
        records += standing->losses.damaged;
        if (standing->losses.damaged)
            list_rank(&damaged, rank->header.rank);
        if (standing->lacking.count) {
            list_rank(&lacking, rank->header.rank);
            first = least(first, standing->lacking.first);
        }
    }
    if (damaged.count)
        job_lacks(job, "In %s, %" PRIu64 " records of %s are cut off, half written or damaged, and are left out", title,
                  records, format_ranks(&damaged).text);
    if (lacking.count)
        job_lacks(job,
                  "In %s, the trace of %s lacks collectives that other ranks finished, first collective %" PRIu64
                  ": it is damaged, or ends early",
                  title, format_ranks(&lacking).text, first);
    if (communicator->disputed.count)
        job_lacks(job,
                  "In %s, the ranks' records of %" PRIu64 " finished collectives differ, first of collective %" PRIu64
                  ": a file is damaged, and they are left out",
                  title, communicator->disputed.count, communicator->disputed.first);
}

void communicator_note_missing(const struct communicator *communicator)
{
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++)
        if (standing_of(communicator, rank)->stuck_in_messages)
            job_lacks(communicator->job, "In %s, rank %d never finished its last sends or receives",
                      communicator->title.text, rank->header.rank);
    note_unfinished(communicator);
    note_gaps(communicator);
    note_damage(communicator);
}
