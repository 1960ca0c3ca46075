#include "algo/bounce.h"

#include <stdlib.h>

#include "base/error.h"

enum { BOUNCE_ALIGNMENT = 256, FEW = 2 * MAX_RANKS };

struct range {
    uintptr_t start, end;
    struct task *receive; /* NULL for a send */
};

static int by_start(const void *left, const void *right)
{
    const uintptr_t a = ((const struct range *)left)->start, b = ((const struct range *)right)->start;
    return (a > b) - (a < b);
}

/* Leaves out what writes nothing: a receive of no bytes, or one from this rank's own send of the same buffer. */
static int list_ranges(struct task *tasks, int count, int rank, struct range *ranges)
{
    int listed = 0;
    const struct task *own = tasks;
    for (struct task *task = tasks; task < tasks + count; task++) {
        const struct call *call = &task->call;
        const bool receives = call->collective == TUTTI_RECV;
        if (receives && call->root == rank) {
            while (own->call.collective != TUTTI_SEND || own->call.root != rank)
                own++;
            if (own++->call.send == call->recv)
                continue;
        }
        const uintptr_t start = (uintptr_t)(receives ? call->recv : call->send);
        if (call->bytes)
            ranges[listed++] = (struct range){start, start + call->bytes, receives ? task : NULL};
    }
    return listed;
}

/* Most groups pass this, and need no sorting: the receives rise, and lie to one side of all sends. */
static bool lie_apart(const struct range *ranges, int count)
{
    uintptr_t start[2] = {UINTPTR_MAX, UINTPTR_MAX}, end[2] = {0, 0};
    for (const struct range *range = ranges; range < ranges + count; range++) {
        const bool receives = range->receive;
        if (receives && range->start < end[true])
            return false;
        start[receives] = least(start[receives], range->start);
        end[receives] = greatest(end[receives], range->end);
    }
    return end[false] <= start[true] || end[true] <= start[false];
}

tutti_status bounce_find(struct task *tasks, int count, int rank, uint64_t *bytes)
{
    struct range few[FEW], *ranges = count <= FEW ? few : calloc(count, sizeof *ranges);
    if (!ranges)
        return fail_system("cannot compare the buffers of %d messages", count);
    const int listed = list_ranges(tasks, count, rank, ranges);
    *bytes = 0;
    if (!lie_apart(ranges, listed)) {
        qsort(ranges, listed, sizeof *ranges, by_start);
        uintptr_t reached = 0;
        for (const struct range *range = ranges; range < ranges + listed; range++) {
            const bool overlaps =
                range->start < reached || (range + 1 < ranges + listed && range[1].start < range->end);
            if (range->receive && overlaps) {
                range->receive->bounces = true;
                *bytes += round_up(range->receive->call.bytes, BOUNCE_ALIGNMENT);
            }
            reached = greatest(reached, range->end);
        }
    }
    if (ranges != few)
        free(ranges);
    return TUTTI_OK;
}

void bounce_place(struct task *tasks, int count, char *memory)
{
    for (struct task *task = tasks; task < tasks + count; task++) {
        if (task->bounces) {
            task->bounce = memory;
            memory += round_up(task->call.bytes, BOUNCE_ALIGNMENT);
        }
    }
}
