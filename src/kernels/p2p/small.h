/* A few small messages, at most one to and one from each peer. They use the lanes as messages.h does, so each rank may
 * choose for itself. But here every piece has a team to itself, which needs no table, and may simply wait. */
#ifndef TUTTI_KERNELS_P2P_SMALL_H
#define TUTTI_KERNELS_P2P_SMALL_H

#include "kernels/p2p/lanes.h"

/* By one thread. */
DEVICE bool await_turn(const struct team *team, struct call_ref call, const struct message *message, struct turn turn,
                       bool sends)
{
    uint64_t label = 0;
    bool crossed = false;
    for (struct wait wait = {0, 0}; !(sends ? has_credit(team, turn) : label_from(team, turn, &label));) {
        if (!RARELY(is_time_to_look(team->context->state, &wait)))
            continue;
        /* The peer may have done its part just before it crossed, hence the poll in between. */
        if (crossed) {
            give_up(call, FAULT_MISMATCH, turn.peer, signature_from(call, turn.peer));
            return false;
        }
        crossed = !(message->type & MESSAGE_OF_COLLECTIVE) && has_crossed(call, turn.peer);
        wait.since = look_around(call, turn.peer, wait.since);
        if (!wait.since)
            return false;
    }
    return sends || turn.lane > 0 || check_label(team, turn.peer, label_of(message), label);
}

DEVICE bool move_small_message(const struct team *team, const struct small_p2p_arguments *arguments, int number,
                               struct turn turn, char *peer_heap)
{
    const struct layout *layout = &team->context->layout;
    const struct message *message = &arguments->messages[number];
    const bool sends = number < arguments->sends;
    const uint32_t offset = turn.lane * MESSAGE_GRAIN, bytes = up_to(message->bytes, offset, MESSAGE_GRAIN);
    if (turn.lane > 0 && !bytes)
        return true;
    char *own = (char *)((uintptr_t)message->buffer + offset);
    if (turn.peer == team->rank) {
        if (sends) {
            const struct span span = {own, (char *)((uintptr_t)arguments->messages[message->partner].buffer + offset),
                                      bytes, turn.peer};
            copy_spans(team, &span, 1, bytes, true, 0);
        }
        return true;
    }

    const struct signature signature =
        arguments->calls ? arguments->signature
                         : message_signature(sends ? TUTTI_SEND : TUTTI_RECV, label_of(message), true);
    const struct call_ref call = call_of(team, &signature, team->sequence);
    const bool leads = team->thread == 0;
    if (leads && !sends)
        post(credit_at(team, peer_heap, turn.lane), turn.step);
    if (team_any(team, leads && !await_turn(team, call, message, turn, sends)))
        return false;
    if (sends) {
        const struct span span = {own, peer_heap + layout_packet_slot(layout, team->rank, turn.lane, turn.step), bytes,
                                  turn.peer};
        if (leads)
            post_label(team, peer_heap, turn, message);
        pack_piece(team, span, turn.step);
    } else {
        const struct span span = {team->context->heap + layout_packet_slot(layout, turn.peer, turn.lane, turn.step),
                                  own, bytes, turn.peer};
        if (team_any(team, !unpack_piece(team, call, span, turn.step)))
            return false;
        if (leads)
            scrub_lane(team, peer_heap, turn);
    }
    if (leads)
        *steps_of(team->context->state, sends, turn.peer, turn.lane) = turn.step + 1;
    return true;
}

/* The state outlives its communicator, so all of it may be read in one trip, before it is known to be ours. */
GENERIC void run_small_p2p(struct team *team, ARITHMETIC arithmetic, const struct small_p2p_arguments *arguments)
{
    const int number = team->index >> arguments->lane_shift, lane = team->index - (number << arguments->lane_shift);
    (void)arithmetic;
    const bool works = number < arguments->count;
    const int peer = arguments->peers[works ? number : 0];
    const struct turn turn = {peer, lane,
                              works ? *steps_of(team->context->state, number < arguments->sends, peer, lane) : 0};
    char *peer_heap = heap_of(team->context, peer);

    bool ok = begin_launch(team);
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    if (ok)
        send_plain_header(team, call, arguments->calls && team->index == 0);
    ok = ok && (!works || move_small_message(team, arguments, number, turn, peer_heap)) &&
         (!arguments->calls || check_signatures(team, call));
    if (end_launch(team, ok, arguments->calls, 0))
        poison_messages(team, arguments->messages, arguments->count);
}

#endif
