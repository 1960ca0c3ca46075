/* Puts all ranks on one clock. A GPU's clock is tied to its host's by the readings in the files. The hosts' are tied to
 * each other by the time of day, and then by their calls: an all-reduce ends on no rank before it has begun on all. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "trace/trace.h"

static bool share_a_host(const struct rank *a, const struct rank *b)
{
    return strcmp(a->header.host_clock, b->header.host_clock) == 0;
}

static void start_by_time_of_day(struct job *job)
{
    const struct trace_header *first = &job->ranks->header;
    for (struct rank *rank = job->ranks; rank < job->ranks + job->count; rank++) {
        const struct rank *neighbour = job->ranks;
        while (!share_a_host(neighbour, rank))
            neighbour++;
        rank->opened = (double)(int64_t)(neighbour->header.opened_by_wall - first->opened_by_wall) +
                       (double)(int64_t)(rank->header.opened - neighbour->header.opened);
    }
}

/* ---- GPUs ---- */

struct readings {
    struct device_clock *clock;
    size_t capacity;
};

static void add_reading(void *user, uint64_t device, uint64_t host)
{
    struct readings *readings = user;
    struct device_clock *clock = readings->clock;
    if (!clock->count)
        *clock = (struct device_clock){.device_zero = device, .host_zero = host};
    clock->knots = cli_grow(clock->knots, clock->count, &readings->capacity, sizeof *clock->knots);
    const double since = (double)(int64_t)(device - clock->device_zero);
    clock->knots[clock->count++] = (struct knot){since, (double)(int64_t)(host - clock->host_zero) - since};
}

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
    struct readings readings = {clock, 0};
    for (struct rank *rank = first; rank < job->ranks + job->count; rank++) {
        if (share_a_host(rank, first) && strcmp(rank->header.device_clock, first->header.device_clock) == 0) {
            rank->clock = clock;
            track_read_clock(rank, add_reading, &readings);
        }
    }
    if (!clock->count) {
        job_lacks(job, "The clock of GPU %d on %s was never read, so its kernels are placed by the time of day",
                  first->header.device, first->header.host);
        add_reading(&readings, first->header.opened_by_wall, first->header.opened);
        clock->guessed = true;
    }
    qsort(clock->knots, clock->count, sizeof *clock->knots, by_device_time);
    for (size_t i = 1; i < clock->count; i++)
        bound_by(&clock->knots[i], clock->knots[i - 1]);
    for (size_t i = clock->count - 1; i > 0; i--)
        bound_by(&clock->knots[i - 1], clock->knots[i]);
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

/* `placed` has a flag for each rank. */
static void place_host(struct job *job, const struct rank *on_it, double by, bool *placed)
{
    for (int i = 0; i < job->count; i++) {
        if (share_a_host(&job->ranks[i], on_it)) {
            move_rank(&job->ranks[i], by);
            placed[i] = true;
        }
    }
}

/* False if the two have finished no such call together. */
static bool place_by_calls(struct job *job, const struct rank *rank, const struct rank *known, bool *placed)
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
        return false;
    const double by = least_move <= 0 && most_move >= 0 ? 0 : round((least_move + most_move) / 2);
    const double doubt = fmax(fabs(most_move - by), fabs(by - least_move));
    json_append(job->clocks,
                json_text(words("The clock of %s is moved %s %s, and is right within %s", rank->header.host,
                                by < 0 ? "back" : "on", word_time(fabs(by)).text, word_time(doubt).text)
                              .text));
    place_host(job, rank, by, placed);
    return true;
}

/* Returns whether it placed a host. */
static bool spread_placing(struct job *job, bool *placed)
{
    bool any = false;
    for (const struct rank *first = job->ranks, *end; first < job->ranks + job->count; first = end) {
        end = communicator_end(job, first);
        const struct rank *known = first;
        while (known < end && !placed[known - job->ranks])
            known++;
        for (const struct rank *rank = first; known < end && rank < end; rank++)
            any |= !placed[rank - job->ranks] && place_by_calls(job, rank, known, placed);
    }
    return any;
}

void job_align(struct job *job)
{
    struct rank *end = job->ranks + job->count;
    start_by_time_of_day(job);
    for (struct rank *rank = job->ranks; rank < end; rank++) {
        if (!rank->clock && strcmp(rank->header.device_clock, rank->header.host_clock) != 0)
            tie_to_host(job, rank);
        rank_merge_calls(rank);
    }
    bool *placed = cli_alloc((size_t)job->count, sizeof *placed);
    for (int i = 0; i < job->count; i++) {
        if (placed[i])
            continue;
        if (i)
            job_lacks(job, "No finished collective ties the clock of %s to that of %s, so it goes by the time of day",
                      job->ranks[i].header.host, job->ranks->header.host);
        place_host(job, &job->ranks[i], 0, placed);
        while (spread_placing(job, placed))
            continue;
    }
    free(placed);

    double earliest = INFINITY;
    for (const struct rank *rank = job->ranks; rank < end; rank++)
        earliest = fmin(earliest, rank->opened);
    for (struct rank *rank = job->ranks; rank < end; rank++)
        move_rank(rank, -earliest);
}
