/* A plan's channels. One has a few boxes and a count of messages in the receiver's heap, and a count of credits in the
 * sender's. The executor knows a peer only as the address at which that heap is written: the heap itself where it is
 * mapped, or else a stand-in, from which a proxy would carry the boxes and then the counts.
 *
 * Boxes and counts go by the parity of the call. That is safe because a plan, like the mesh, checks every rank's
 * signature before it ends. Counts start from the state's `round`, which is above those of all earlier calls. */
#ifndef TUTTI_KERNELS_CHANNEL_H
#define TUTTI_KERNELS_CHANNEL_H

#include "kernels/call.h"

/* A term (plan/program.h), for one team and one round. */
struct port {
    char *address;
    char *far_heap;   /* this and the next two are a channel's */
    uint32_t message; /* counted from the start of the call */
    uint16_t channel; /* among all of the launch's */
    uint8_t peer;
    uint8_t place : 6;
    uint8_t is_target : 1;
    uint8_t is_reused : 1; /* a later message of the call needs its box */
};

DEVICE struct channel_counts *counts_in(char *heap, uint64_t sequence)
{
    return &header(heap)->channels[sequence % 2];
}

/* For the message, or for room for it. Pairs with the store below. */
DEVICE bool channel_await(const struct team *team, struct call call, const struct port *port)
{
    if (port->place != PLACE_CHANNEL || (port->is_target && port->message < CHANNEL_SLOTS))
        return true;
    const struct channel_counts *counts = counts_in(team->context->heap, call.sequence);
    const uint64_t *count = &(port->is_target ? counts->credits : counts->messages)[port->channel].value;
    const uint64_t goal = team->round + port->message + 1 - (port->is_target ? CHANNEL_SLOTS : 0);
    for (struct wait wait = {0, 0}; !has_reached(load_acquire(count), goal);)
        if (!keep_waiting(call, &wait, port->peer))
            return false;
    return true;
}

/* After a team_sync(): the box is full, or free again. */
DEVICE void channel_signal(const struct team *team, const struct port *port)
{
    if (port->place != PLACE_CHANNEL || !(port->is_target || port->is_reused))
        return;
    struct channel_counts *counts = counts_in(port->far_heap, team->sequence);
    store_release(&(port->is_target ? counts->messages : counts->credits)[port->channel].value,
                  team->round + port->message + 1);
}

/* What one step does with a piece of each of its chunks. */
struct move {
    const struct port *ports; /* the sources, and then the targets */
    int sources, targets;
    uint32_t bytes, count;
    int op; /* OP_COPY for one source that is not scaled */
};

/* From a port's piece of one chunk to that of the next. */
DEVICE uint64_t stride_of(const struct plan_arguments *arguments, const struct port *port)
{
    return port->place <= PLACE_OUTPUT    ? arguments->slice
           : port->place == PLACE_SCRATCH ? arguments->piece
                                          : arguments->row;
}

/* In a scaled sum, only what comes from the input is yet to be scaled. */
DEVICE uint64_t scale_of(const struct plan_arguments *arguments, const struct port *port, uint64_t scale)
{
    return port->place == PLACE_INPUT ? scale : arguments->one;
}

/* Each device supplies these two, for a whole team. In the second, the channels' boxes hold packets. */
DEVICE void move_raw(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                     struct move move, const uint64_t *scale);
DEVICE bool move_packed(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                        struct move move, const uint64_t *scale);

#if ON_GPU
#include "kernels/gpu/ports.cuh"
#else
#include "kernels/cpu/ports.h"
#endif

#endif
