/* Finds who is slow in a job that moves.
 *
 * Lateness spreads: the ranks that waited for a slow one are then late for their other communicators, and across hosts
 * a kernel sees only its neighbours. So whom a rank waits for says little. But ranks that keep step all take the same
 * time for it, so one that works longer waits less, and the difference is what the others spend waiting for it. */
#include <math.h>

#include "status/status.h"

/* A rank that is 20% late keeps the others waiting for a sixth of the time. */
#define SLOW_SHARE 0.08
#define SHORTEST_PERIOD 1.0 /* seconds; less tells nothing */

bool member_is_slow(const struct member *member)
{
    return member->kept_waiting >= SLOW_SHARE;
}

static double waited_lately(const struct survey_entry *entry)
{
    return (double)entry->record.waited_lately / 1e9;
}

static int by_value(const void *first, const void *second)
{
    const double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

/* How much longer its peers have waited on that communicator, on average. */
static double lead_of_peers(const struct status_survey *survey, const struct running_job *job, const double *sums,
                            const struct survey_entry *entry)
{
    size_t k = 0;
    while (survey->entries[job->communicators.items[k]]->record.communicator != entry->record.communicator)
        k++;
    return entry->record.size > 1 ? (sums[k] - waited_lately(entry)) / (entry->record.size - 1) - waited_lately(entry)
                                  : 0;
}

void job_find_slow(const struct status_survey *survey, struct running_job *job)
{
    double *sums = cli_alloc(job->communicators.count, sizeof *sums);
    for (size_t k = 0; k < job->communicators.count; k++)
        for (size_t i = job->communicators.items[k], end = survey_communicator_end(survey, i); i < end; i++)
            sums[k] += waited_lately(survey->entries[i]);

    /* A rank that takes no part waits little too. So none is charged more than its peers have waited beyond it. */
    struct member *members = job->members.items;
    double *shares = cli_alloc(job->members.count + 1, sizeof *shares);
    size_t count = 0;
    for (struct member *member = members; member < members + job->members.count; member++) {
        double period = 0, waited = 0, lead = 0;
        const struct survey_entry *entry = member->entry;
        do {
            period = fmax(period, (double)entry->record.lately / 1e9);
            waited += waited_lately(entry);
            lead += fmax(lead_of_peers(survey, job, sums, entry), 0);
        } while ((entry = entry->sibling) != member->entry);
        if (period < SHORTEST_PERIOD)
            continue;
        shares[count++] = member->waiting = fmin(waited / period, 1);
        member->kept_waiting = lead / period;
        job->lately = fmax(job->lately, period);
    }
    qsort(shares, count, sizeof *shares, by_value);
    for (struct member *member = members; member < members + job->members.count; member++)
        member->kept_waiting = fmin(member->kept_waiting, fmax(shares[count / 2] - member->waiting, 0));
    free(shares);
    free(sums);
}
