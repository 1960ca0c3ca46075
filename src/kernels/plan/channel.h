/* A plan's channels. One has a few boxes and a count of messages at the receiver, and a count of credits at the sender.
 * Inside a domain those are in the heaps, and the sender fills the receiver's box. Between domains they are in the
 * docks (far.h): the sender fills a box of its own, and the proxy carries that and then the count.
 *
 * Boxes and counts go by the parity of the call. That is safe because no rank ends a call before all have begun it.
 * Counts start from the state's `round`, which is above those of all earlier calls, or from the call's token. */
#ifndef TUTTI_KERNELS_PLAN_CHANNEL_H
#define TUTTI_KERNELS_PLAN_CHANNEL_H

#include "kernels/prims/remote.h"

/* A term (abi/program.h), for one team and one round. */
struct port {
    char *address;
    uint32_t message : MESSAGE_COUNT_BITS; /* a channel's, from the start of the call */
    uint32_t halvings : 4;                 /* as in struct term */
    uint32_t channel : 12;                 /* among all of the launch's */
    uint32_t peer : 15;
    uint32_t place : 3;
    uint32_t is_target : 1;
    uint32_t is_reused : 1; /* a later message of the call needs its box */
};
static_assert(MAX_CHANNELS <= 1 << 12 && MAX_COMM_RANKS <= 1 << 15 && PLACE_REMOTE < 1 << 3, "a port is too narrow");

DEVICE struct channel_counts *counts_in(char *heap, uint64_t sequence)
{
    return &header(heap)->channels[sequence % 2];
}

DEVICE uint64_t *remote_count(const struct team *team, const struct plan_arguments *arguments, const struct port *port,
                              bool credits)
{
    struct remote_words *words = arguments->remote.words;
    return &(credits ? words->credits : words->messages)[team->sequence % 2][port->channel];
}

/* For the message, or for room for it. Pairs with the stores below. Packets need neither, unless they go far. */
DEVICE bool channel_await(const struct team *team, const struct plan_arguments *arguments, const struct port *port)
{
    if (port->place < PLACE_CHANNEL || (port->is_target && port->message < CHANNEL_SLOTS) ||
        (arguments->packets && (port->is_target || port->place == PLACE_CHANNEL)))
        return true;
    const struct call call = call_of(team, &arguments->signature, team->sequence);
    const uint32_t needed = port->message + 1 - (port->is_target ? CHANNEL_SLOTS : 0);
    if (port->place == PLACE_REMOTE)
        return remote_await(&arguments->remote, call, port->peer, remote_count(team, arguments, port, port->is_target),
                            token_of(arguments, team->sequence) + needed);
    const struct channel_counts *counts = counts_in(team->context->heap, call.sequence);
    const uint64_t *count = &(port->is_target ? counts->credits : counts->messages)[port->channel].value;
    for (struct wait wait = {0, 0}; !has_reached(load_acquire(count), team->round + needed);)
        if (!keep_waiting(call, &wait, port->peer))
            return false;
    return true;
}

/* After a team_sync(): the box is full, with so many bytes, or free again. */
DEVICE void channel_signal(const struct team *team, const struct plan_arguments *arguments, const struct port *port,
                           uint32_t bytes)
{
    if (port->place < PLACE_CHANNEL || !(port->is_target || port->is_reused))
        return;
    if (port->place == PLACE_REMOTE) {
        const struct remote *remote = &arguments->remote;
        const uint32_t from = (uint32_t)(port->address - remote->boxes);
        const struct transfer transfer = {
            from - remote_outbox(&remote->layout) + remote_inbox(&remote->layout, team->sequence), from,
            port->is_target ? bytes : 0,
            remote_offset(remote->words, remote_count(team, arguments, port, !port->is_target)),
            token_of(arguments, team->sequence) + port->message + 1};
        remote_post(remote, call_of(team, &arguments->signature, team->sequence), port->peer,
                    port->is_target ? VERB_TRANSFER : VERB_CREDIT, transfer);
    } else if (!arguments->packets) {
        struct channel_counts *counts = counts_in(heap_of(team->context, port->peer), team->sequence);
        store_release(&(port->is_target ? counts->messages : counts->credits)[port->channel].value,
                      team->round + port->message + 1);
    }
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
           : port->place == PLACE_CHANNEL ? arguments->row
                                          : arguments->piece;
}

/* Each device supplies these two, for a whole team. In the second, the boxes in the heaps hold packets. A scaled sum
 * scales only the input, and rounds that product to the type, as it would to send it: so it does not matter which rank
 * adds it. */
GENERIC void move_raw(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                      struct move move, const uint64_t *scale);
GENERIC bool move_packed(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                         struct move move, const uint64_t *scale);

#if ON_GPU
#include "kernels/plan/moves_gpu.cuh"
#else
#include "kernels/plan/moves_cpu.h"
#endif

#endif
