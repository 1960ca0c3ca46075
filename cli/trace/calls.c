/* Merges a rank's teams into its collectives, and keeps track of those that its file cannot vouch for. */
#include <math.h>
#include <stdlib.h>

#include "cli.h"
#include "trace/trace.h"

/* While a team's track is walked. */
struct merger {
    struct rank *rank;
    uint64_t first; /* the number of its first call, or UINT64_MAX */
    uint64_t next;  /* the lowest that its next collective can have */
};

/* Messages have the number of the collective that follows them. */
static void keep_call(void *user, const struct span *span)
{
    struct merger *merger = user;
    if (span->kind != TRACE_CALL)
        return;
    if (span->follows_damage && merger->next < span->number)
        APPEND(merger->rank->gaps, ((struct gap){merger->next, span->number - 1}));
    merger->first = least(merger->first, span->number);
    merger->next = span->number + !span_is_message(span);
    if (!span_is_message(span))
        APPEND(merger->rank->calls, *span);
}

static void read_team(struct rank *rank, uint32_t team)
{
    struct merger merger = {rank, UINT64_MAX, 0};
    const struct losses losses = track_walk(rank, HOST_TRACKS + team, keep_call, &merger);
    if (losses.ends_in_damage)
        APPEND(rank->gaps, ((struct gap){merger.next, UINT64_MAX}));
    if (losses.dropped)
        rank->oldest_kept = greatest(rank->oldest_kept, merger.first);
}

static int by_first(const void *first, const void *second)
{
    const struct gap *a = first, *b = second;
    return (a->first > b->first) - (a->first < b->first);
}

static void join_gaps(struct rank *rank)
{
    if (!rank->gaps.count)
        return;
    qsort(rank->gaps.items, rank->gaps.count, sizeof *rank->gaps.items, by_first);
    struct gap *last = rank->gaps.items;
    for (const struct gap *gap = last + 1; gap < rank->gaps.items + rank->gaps.count; gap++) {
        if (gap->first > last->last)
            *++last = *gap;
        last->last = greatest(last->last, gap->last);
    }
    rank->gaps.count = (size_t)(last - rank->gaps.items) + 1;
}

static int by_number(const void *first, const void *second)
{
    const struct span *a = first, *b = second;
    return (a->number > b->number) - (a->number < b->number);
}

static void join_parts(struct rank *rank)
{
    const size_t parts = rank->calls.count;
    if (!parts)
        return;
    qsort(rank->calls.items, parts, sizeof *rank->calls.items, by_number);
    rank->calls.count = 0;
    struct span *last = NULL;
    for (const struct span *part = rank->calls.items; part < rank->calls.items + parts; part++) {
        if (rank_has_gap_at(rank, part->number))
            continue;
        if (!last || part->number != last->number) {
            last = &rank->calls.items[rank->calls.count++];
            *last = *part;
        }
        last->start = fmin(last->start, part->start);
        last->end = fmax(last->end, part->end);
        last->finished &= part->finished;
    }
    last = rank->calls.count ? realloc(rank->calls.items, rank->calls.count * sizeof *last) : NULL;
    if (last) {
        rank->calls.items = last;
        rank->calls.capacity = rank->calls.count;
    }
}

void rank_merge_calls(struct rank *rank)
{
    for (uint32_t team = 0; team < rank->header.teams; team++)
        read_team(rank, team);
    join_gaps(rank);
    join_parts(rank);
}

const struct span *rank_next_call(const struct rank *rank, uint64_t number)
{
    size_t low = 0, high = rank->calls.count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (rank->calls.items[middle].number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low < rank->calls.count ? &rank->calls.items[low] : NULL;
}

const struct span *rank_find_call(const struct rank *rank, uint64_t number)
{
    const struct span *call = rank_next_call(rank, number);
    return call && call->number == number ? call : NULL;
}

static int against_gap(const void *key, const void *item)
{
    const uint64_t number = *(const uint64_t *)key;
    const struct gap *gap = item;
    return (number > gap->last) - (number < gap->first);
}

bool rank_has_gap_at(const struct rank *rank, uint64_t number)
{
    return rank->gaps.count && bsearch(&number, rank->gaps.items, rank->gaps.count, sizeof(struct gap), against_gap);
}
