/* A plan's channels. One has a few slots and a count of messages at the receiver, and a count of credits at the sender.
 * Inside a domain those are in the heaps, and the sender fills the receiver's slot. Between domains the sender fills a
 * slot of its own, and the proxy puts that and then the count (kernels/prims/remote.h).
 *
 * Slots and counts go by the parity of the call. That is safe because no rank ends a call before all have begun it.
 * Counts start from the state's `round`, which is above those of all earlier calls, or from the call's token. */
#ifndef TUTTI_KERNELS_PLAN_CHANNEL_H
#define TUTTI_KERNELS_PLAN_CHANNEL_H

#include "kernels/plan/operand.h"
#include "kernels/prims/remote.h"

DEVICE struct channel_counts *counts_in(char *heap, uint64_t sequence)
{
    return &header(heap)->channels[sequence % 2];
}

DEVICE uint64_t *remote_count(const struct team *team, const struct plan_arguments *arguments,
                              const struct operand *operand, bool credits)
{
    struct remote_words *words = arguments->remote.words;
    return &(credits ? words->credits : words->messages)[team->sequence % 2][operand->channel];
}

/* For the message, or for room for it. Pairs with the stores in channel_signal(). Packets need neither, unless
 * they leave the domain. */
DEVICE bool channel_await(const struct team *team, const struct plan_arguments *arguments,
                          const struct operand *operand)
{
    if (operand->place < PLACE_CHANNEL || (operand->is_target && operand->message < CHANNEL_SLOTS) ||
        (arguments->packets && (operand->is_target || operand->place == PLACE_CHANNEL)))
        return true;
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    const uint32_t needed = operand->message + 1 - (operand->is_target ? CHANNEL_SLOTS : 0);
    if (operand->place == PLACE_REMOTE)
        return remote_await(&arguments->remote, call, operand->peer,
                            remote_count(team, arguments, operand, operand->is_target),
                            token_of(arguments, team->sequence) + needed);
    const struct channel_counts *counts = counts_in(team->context->heap, call.sequence);
    const uint64_t *count = &(operand->is_target ? counts->credits : counts->messages)[operand->channel].value;
    for (struct wait wait = {0, 0}; !has_reached(load_acquire(count), team->round + needed);)
        if (!keep_waiting(call, &wait, operand->peer))
            return false;
    return true;
}

/* After a team_sync(): the slot is full, with so many bytes, or free again. Pairs with channel_await(). */
DEVICE void channel_signal(const struct team *team, const struct plan_arguments *arguments,
                           const struct operand *operand, uint32_t bytes)
{
    if (operand->place < PLACE_CHANNEL || !(operand->is_target || operand->is_reused))
        return;
    if (operand->place == PLACE_REMOTE) {
        const struct remote *remote = &arguments->remote;
        const uint32_t from = (uint32_t)(operand->address - remote->slots);
        const struct transfer transfer = {
            from - remote_send_slots(&remote->layout) + remote_receive_slots(&remote->layout, team->sequence), from,
            operand->is_target ? bytes << operand->is_wide : 0,
            remote_offset(remote->words, remote_count(team, arguments, operand, !operand->is_target)),
            token_of(arguments, team->sequence) + operand->message + 1};
        remote_post(remote, call_of(team, &arguments->signature, team->sequence), operand->peer,
                    operand->is_target ? VERB_TRANSFER : VERB_CREDIT, transfer);
    } else if (!arguments->packets) {
        struct channel_counts *counts = counts_in(heap_of(team->context, operand->peer), team->sequence);
        store_release(&(operand->is_target ? counts->messages : counts->credits)[operand->channel].value,
                      team->round + operand->message + 1);
    }
}

#endif
