#include "api/group_order.h"

#include <stdlib.h>

/* A collective of `later`, or any call of it if the other is a collective, that needs a call of `earlier` to be over.
 * Messages never wait for each other, since they may need each other to move. */
static const struct task *find_dependent(const struct batch *earlier, const struct batch *later, int first)
{
    for (const struct task *a = earlier->tasks + first; a < earlier->tasks + earlier->count; a++) {
        const struct task *end = later->tasks + (call_is_p2p(&a->call) ? later->collectives : later->count);
        for (const struct task *b = later->tasks; b < end; b++)
            if (a->position < b->position && calls_conflict(&a->call, &b->call) &&
                (earlier == later || !comm_is_asynchronous(earlier->comm) || a->call.stream == b->call.stream))
                return b;
    }
    return NULL;
}

/* Ranks of one communicator that one thread drives. */
static bool are_peers(const tutti_comm *a, const tutti_comm *b)
{
    return a == b || (a->rank != b->rank && bootstrap_hash(a->bootstrap) == bootstrap_hash(b->bootstrap));
}

/* The least turn that `earlier` leaves to `later`. */
static int turn_after(const struct batch *earlier, const struct batch *later)
{
    if (are_peers(earlier->comm, later->comm))
        return earlier->turn;
    return earlier->comm->device == later->comm->device && find_dependent(earlier, later, 0) ? earlier->turn + 1 : 0;
}

static int by_turn(const void *left, const void *right)
{
    const struct batch *a = left, *b = right;
    return a->turn != b->turn ? a->turn - b->turn : a->tasks->position - b->tasks->position;
}

tutti_status group_order(struct batch *batches, int count)
{
    for (const struct batch *batch = batches; batch < batches + count; batch++) {
        const struct task *late = find_dependent(batch, batch, batch->collectives);
        if (late)
            return fail(TUTTI_ERROR_USAGE,
                        "call %d of the group, %s, uses the buffer of an earlier send or receive, but those run after "
                        "their communicator's collectives: end the group between them",
                        late->position + 1, tutti_collective_name(late->call.collective));
    }
    bool waits = false;
    for (bool moved = count > 1; moved;) {
        moved = false;
        for (int pair = 0; pair < count * count; pair++) {
            struct batch *later = &batches[pair % count];
            const int turn = turn_after(&batches[pair / count], later);
            if (turn >= count)
                return fail(TUTTI_ERROR_USAGE, "two communicators of the group each use the other's results: end the "
                                               "group between those calls");
            if (turn > later->turn) {
                later->turn = turn;
                moved = waits = true;
            }
        }
    }
    if (waits)
        qsort(batches, count, sizeof *batches, by_turn);
    return TUTTI_OK;
}
