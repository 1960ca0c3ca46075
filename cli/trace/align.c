/* Puts all ranks on one clock. A GPU's clock is tied to its host's by the readings in the files. The hosts' are tied to
 * each other by the time of day, and then by their calls: an all-reduce ends on no rank before it has begun on all. */
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "trace/trace.h"

static int compare_clocks(const struct rank *a, const struct rank *b, bool by_device)
{
    const int hosts = strcmp(a->header.host_clock, b->header.host_clock);
    return hosts || !by_device ? hosts : strcmp(a->header.device_clock, b->header.device_clock);
}

static int by_clock(const void *first, const void *second, void *by_device)
{
    const struct rank *a = *(struct rank *const *)first, *b = *(struct rank *const *)second;
    const int clocks = compare_clocks(a, b, *(bool *)by_device);
    return clocks ? clocks : (a > b) - (a < b);
}

/* Fills in every rank's `on_device`, or `on_host`. */
static void link_peers(struct job *job, bool by_device)
{
    struct rank **sorted = cli_alloc((size_t)job->count, sizeof(struct rank *));
    for (int i = 0; i < job->count; i++)
        sorted[i] = &job->ranks[i];
    qsort_r(sorted, (size_t)job->count, sizeof(struct rank *), by_clock, &by_device);
    struct peers *before = NULL;
    for (int i = 0; i < job->count; i++) {
        struct peers *peers = by_device ? &sorted[i]->on_device : &sorted[i]->on_host;
        const bool shares = before && compare_clocks(sorted[i], before->first, by_device) == 0;
        *peers = (struct peers){shares ? before->first : sorted[i], NULL};
        if (shares)
            before->next = sorted[i];
        before = peers;
    }
    free(sorted);
}

static void start_by_time_of_day(struct job *job)
{
    const struct trace_header *first = &job->ranks->header;
    for (struct rank *rank = job->ranks; rank < job->ranks + job->count; rank++) {
        const struct rank *neighbour = rank->on_host.first;
        rank->opened = (double)(int64_t)(neighbour->header.opened_by_wall - first->opened_by_wall) +
                       (double)(int64_t)(rank->header.opened - neighbour->header.opened);
    }
}

/* ---- GPUs ---- */

static int by_device_time(const void *first, const void *second)
{
    const struct knot *a = first, *b = second;
    return (a->device > b->device) - (a->device < b->device);
}

static void bound_by(struct knot *knot, struct knot neighbour)
{
    knot->lead = fmin(knot->lead, neighbour.lead + MOST_DRIFT * fabs(knot->device - neighbour.device));
}

/* A reading can only be late, so a prompt one corrects its neighbours. Ranks on one GPU pool theirs. */
static void tie_to_host(struct job *job, struct rank *first)
{
    struct device_clock *clock = cli_alloc(1, sizeof *clock);
    for (struct rank *rank = first; rank; rank = rank->on_device.next) {
        rank->clock = clock;
        track_read_clock(rank, clock);
    }
    if (!clock->knots.count) {
        job_lacks(job, "The clock of GPU %d on %s was never read, so its kernels are placed by the time of day",
                  first->header.device, first->header.host);
        clock_add_reading(clock, first->header.opened_by_wall, first->header.opened);
        clock->guessed = true;
    }
    qsort(clock->knots.items, clock->knots.count, sizeof *clock->knots.items, by_device_time);
    for (size_t i = 1; i < clock->knots.count; i++)
        bound_by(&clock->knots.items[i], clock->knots.items[i - 1]);
    for (size_t i = clock->knots.count - 1; i > 0; i--)
        bound_by(&clock->knots.items[i - 1], clock->knots.items[i]);
}

/* ---- Hosts ---- */

static void move_rank(struct rank *rank, double by)
{
    rank->opened += by;
    for (size_t i = 0; i < rank->calls.count; i++) {
        rank->calls.items[i].start += by;
        rank->calls.items[i].end += by;
    }
}

/* A breadth-first search over hosts, which communicators join. Ranks are given by their index in the job. */
struct placing {
    struct job *job;
    struct {
        bool placed;
        int leader; /* the first rank of its communicator */
        int known;  /* a leader's: the rank that its communicator's others were last compared with, or INT_MAX */
    } *ranks;
    int *queue; /* the placed ranks, in that order */
    int head, tail;
};

static void place_host(struct placing *placing, const struct rank *on_it, double by)
{
    for (struct rank *rank = on_it->on_host.first; rank; rank = rank->on_host.next) {
        const int index = (int)(rank - placing->job->ranks);
        move_rank(rank, by);
        placing->ranks[index].placed = true;
        placing->queue[placing->tail++] = index;
    }
}

/* It does nothing if the two have finished no such call together. */
static void place_by_calls(struct placing *placing, const struct rank *rank, const struct rank *known)
{
    double least_move = -INFINITY, most_move = INFINITY;
    for (size_t i = 0; i < rank->calls.count; i++) {
        const struct span *call = &rank->calls.items[i], *same = rank_find_call(known, call->number);
        if (same && same->finished && call->finished && span_needs_all_ranks(call)) {
            least_move = fmax(least_move, same->start - call->end);
            most_move = fmin(most_move, same->end - call->start);
        }
    }
    if (isinf(most_move))
        return;
    const double by = least_move <= 0 && most_move >= 0 ? 0 : round((least_move + most_move) / 2);
    const double doubt = fmax(fabs(most_move - by), fabs(by - least_move));
    json_append(placing->job->clocks,
                json_text(sprint("The clock of %s is moved %s %s, and is right within %s", rank->header.host,
                                 by < 0 ? "back" : "on", format_time(fabs(by)).text, format_time(doubt).text)
                              .text));
    place_host(placing, rank, by);
}

/* Compares the ranks that are not placed with the first of their communicator that is. */
static void spread_placing(struct placing *placing)
{
    const struct job *job = placing->job;
    while (placing->head < placing->tail) {
        const int known = placing->queue[placing->head++], leader = placing->ranks[known].leader;
        if (known > placing->ranks[leader].known)
            continue;
        placing->ranks[leader].known = known;
        for (int i = leader; i < job->count && placing->ranks[i].leader == leader; i++)
            if (!placing->ranks[i].placed)
                place_by_calls(placing, &job->ranks[i], &job->ranks[known]);
    }
}

static void place_hosts(struct job *job)
{
    struct placing placing = {job, cli_alloc((size_t)job->count, sizeof *placing.ranks),
                              .queue = cli_alloc((size_t)job->count, sizeof *placing.queue)};
    for (int i = 0; i < job->count; i++) {
        const bool leads = !i || job->ranks[i].header.communicator != job->ranks[i - 1].header.communicator;
        placing.ranks[i].leader = leads ? i : placing.ranks[i - 1].leader;
        placing.ranks[i].known = INT_MAX;
    }
    for (int i = 0; i < job->count; i++) {
        if (placing.ranks[i].placed)
            continue;
        if (i)
            job_lacks(job, "No finished collective ties the clock of %s to that of %s, so it goes by the time of day",
                      job->ranks[i].header.host, job->ranks->header.host);
        place_host(&placing, &job->ranks[i], 0);
        spread_placing(&placing);
    }
    free(placing.ranks);
    free(placing.queue);
}

void job_align(struct job *job)
{
    struct rank *end = job->ranks + job->count;
    link_peers(job, false);
    link_peers(job, true);
    start_by_time_of_day(job);
    for (struct rank *rank = job->ranks; rank < end; rank++) {
        if (!rank->clock && strcmp(rank->header.device_clock, rank->header.host_clock) != 0)
            tie_to_host(job, rank);
        rank_merge_calls(rank);
    }
    place_hosts(job);

    double earliest = INFINITY;
    for (const struct rank *rank = job->ranks; rank < end; rank++)
        earliest = fmin(earliest, rank->opened);
    for (struct rank *rank = job->ranks; rank < end; rank++)
        move_rank(rank, -earliest);
}
