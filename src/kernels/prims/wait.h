/* Every wait in a kernel. While it is short it only polls. Once it is slow it looks for the reasons why it might never
 * end, and gives up on finding one. */
#ifndef TUTTI_KERNELS_PRIMS_WAIT_H
#define TUTTI_KERNELS_PRIMS_WAIT_H

#include "kernels/prims/sync.h"

struct wait {
    uint32_t spins;
    uint64_t since; /* when it became slow, with SAW_GONE in the low bits; 0 before */
};

enum { SAW_GONE = 1, SINCE_BITS = 3 };

DEVICE struct call_header *call_header_at(char *heap, int writer, uint64_t sequence)
{
    return &header(heap)->calls[sequence % CALL_SLOTS][writer];
}

DEVICE const struct signature *signature_from(struct call_ref call, int peer)
{
    return &call_header_at(call.context->heap, peer, call.sequence)->signature;
}

DEVICE int rank_of(struct call_ref call, int peer)
{
    return peer & REMOTE ? peer - REMOTE : call.context->state->ranks[peer];
}

/* Fails the communicator. The first thread to do so tells the host why. */
DEVICE void give_up(struct call_ref call, enum fault_kind kind, int peer, const struct signature *theirs)
{
    struct state *state = call.context->state;
    if (exchange(&state->given_up, 1))
        return;
    struct fault *fault = &state->status_page->fault;
    post(&fault->peer, (uint64_t)rank_of(call, peer));
    post(&fault->sequence, call.sequence);
    post(&fault->mine.what, call.signature->what);
    post(&fault->mine.count, call.signature->count);
    if (kind == FAULT_MISMATCH || kind >= FAULT_EXPERT)
        fault->theirs = *theirs;
    store_release(&fault->kind, kind); /* pairs with the host's load in fault_check() */
}

/* The same, for a fault in this rank's own input. Returns false. */
DEVICE bool refuse_input(const struct team *team, struct call_ref call, enum fault_kind kind, uint64_t details)
{
    const struct signature theirs = {0, details};
    give_up(call, kind, team->rank, &theirs);
    return false;
}

/* A collective needs everyone, and the peer that we poll may itself be held up by another. Moves `*blamed` to that one.
 * Nobody finishes a call before everyone has come, so a rank that left meanwhile has not done its part either. */
DEVICE enum fault_kind look_at_ranks(struct call_ref call, const uint64_t *gone, int *blamed)
{
    int absent = NOBODY, long_gone = NOBODY;
    ROLLED for (int rank = call.context->size - 1; rank >= 0; rank--)
    {
        if (rank == call.context->rank)
            continue;
        uint64_t gone_for = gone ? load_acquire(&gone[rank]) : 0;
        enum likeness likeness =
            signature_compare(*call.signature, call.sequence, peek_signature(signature_from(call, rank)));
        if (likeness == OTHER_CALL || (likeness == NOT_YET && gone_for)) {
            *blamed = rank;
            return likeness == OTHER_CALL ? FAULT_MISMATCH : FAULT_GONE;
        }
        absent = likeness == NOT_YET ? rank : absent;
        long_gone = gone_for >= LONG_GONE ? rank : long_gone;
    }
    if (absent == NOBODY)
        return FAULT_NONE;
    *blamed = long_gone != NOBODY ? long_gone : absent;
    return long_gone != NOBODY ? FAULT_GONE : FAULT_NONE;
}

/* The blocks that have ended have counted it already. */
DEVICE uint64_t present_launch(const struct context *context)
{
    uint64_t launch = UINT64_MAX;
    ROLLED for (int block = 0; block < context->max_blocks; block++)
    {
        launch = least(launch, peek(&context->state->progress[block].launches));
    }
    return launch;
}

/* To read the clock again takes fewer registers than to keep its time. */
DEVICE void show_wait(struct call_ref call, int peer, uint64_t waited)
{
    const struct state *state = call.context->state;
    const int slot = (2 * peer + signature_field(*call.signature, FIELD_COLLECTIVE)) & (WAIT_SLOTS - 1);
    struct slow_wait *wait = &state->status_page->waits[slot];
    post(&wait->times, waited >> WAIT_TIME_SHIFT << 32 | (uint32_t)(wait_clock(state) >> WAIT_TIME_SHIFT));
    post(&wait->call.what, call.signature->what | (peer & SIGNATURE_TAG));
    post(&wait->call.count, call.signature->count | (peer & SIGNATURE_TAG));
    post(&wait->whom, call.sequence << 32 | (uint32_t)(peer + 1));
}

/* Each look takes the time since the last, whichever thread's that was, so waits side by side count once. At a wait's
 * first look, that time was not spent waiting. */
DEVICE void count_wait(struct state *state, bool is_first_look)
{
    const uint64_t now = nanoseconds(), passed = now - exchange(&state->looked_at, now);
    if (!is_first_look)
        post(&state->status_page->waited, tutti_fetch_add(&state->waited, passed) + passed);
}

/* Returns the wait's new `since`, or 0 if it must end. On a GPU, each register used here is lost to the callers. */
DEVICE_COLD uint64_t look_around(struct call_ref call, int peer, uint64_t since)
{
    const struct state *state = call.context->state;
    if (peek(&state->given_up))
        return 0;
    count_wait(call.context->state, !since);
    post(&state->status_page->launch, present_launch(call.context));
    /* This and `gone` pair with the host's stores in health/health.c. */
    const uint32_t alarm = (uint32_t)load_acquire(&state->status_page->alarm);
    int blamed = peer;
    enum fault_kind kind = FAULT_NONE;
    if (!collective_is_p2p(signature_field(*call.signature, FIELD_COLLECTIVE)))
        kind = look_at_ranks(call, alarm ? state->status_page->gone : NULL, &blamed);

    const uint64_t now = wait_clock(state) | SINCE_BITS;
    since = since ? since : now - SAW_GONE;
    const uint64_t waited = greatest(now - since, WAIT_CLOCK_STEP) - WAIT_CLOCK_STEP; /* at least */
    if (alarm & ALARM_ABORT) {
        kind = FAULT_ABORTED;
    } else if (kind == FAULT_NONE && (since & SAW_GONE)) {
        kind = FAULT_GONE;
        blamed = peer;
    } else if (kind == FAULT_NONE && waited > state->timeout && !peek(&state->status_page->awaits_late)) {
        kind = FAULT_TIMEOUT;
    }
    if (kind != FAULT_NONE) {
        give_up(call, kind, blamed, signature_from(call, blamed & REMOTE ? 0 : blamed));
        return 0;
    }
    blamed = rank_of(call, blamed);
    show_wait(call, blamed, now - since);
    if (waited > state->late_after)
        post(&state->status_page->late,
             call.sequence << 24 | signature_field(*call.signature, FIELD_COLLECTIVE) << 16 | (blamed + 1));

    /* It may have done its part just before it left, so poll once more. */
    return alarm && !(peer & REMOTE) && load_acquire(&state->status_page->gone[peer]) ? since | SAW_GONE : since;
}

/* Returns whether anything moved. */
DEVICE bool assist_proxy(const struct state *state)
{
#if ON_GPU
    return false;
#else
    return state->assist && state->assist(state->remote_port);
#endif
}

/* Passes the time between two polls. */
DEVICE bool is_time_to_look(const struct state *state, struct wait *wait)
{
    return !assist_proxy(state) && pause_between_polls(state, &wait->spins, wait->since);
}

/* Call between two polls for something that `peer` writes. False if it will never come. */
DEVICE bool keep_waiting(struct call_ref call, struct wait *wait, int peer)
{
    if (!RARELY(is_time_to_look(call.context->state, wait)))
        return true;
    wait->since = look_around(call, peer, wait->since);
    return wait->since != 0;
}

DEVICE bool has_reached(uint64_t counter, uint64_t goal)
{
    return (int64_t)(counter - goal) >= 0;
}

#endif
