/* Sends and receives.
 *
 * Between two ranks run a few lanes in each direction. A lane is a queue of slots in the receiver's heap, with a count
 * of pieces sent and a count of credits returned. A team serves at most one lane of each flow. It never waits on one:
 * it moves a piece on each that is ready, and so all of a launch's messages move forward together. */
#ifndef TUTTI_KERNELS_MESSAGES_H
#define TUTTI_KERNELS_MESSAGES_H

#include "kernels/call.h"

DEVICE struct span *span_of(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    int sends = (int)arguments->sends;
    return flow < sends ? &team->table->pushes[flow] : &team->table->drains[flow - sends];
}

DEVICE uint64_t *step_of(const struct messages_arguments *arguments, int flow, int lane)
{
    struct state *state = arguments->context.state;
    return &(flow < (int)arguments->sends ? state->sent : state->received)[arguments->flows[flow].peer][lane];
}

DEVICE uint64_t label_of(const struct message *message)
{
    return (uint64_t)message->bytes << 8 | message->type;
}

DEVICE struct signature message_signature(tutti_collective collective, uint64_t label)
{
    return signature_make(collective, label >> 8, (int)(label & 0xff), 0, 0, 0);
}

/* Goes to the first message, from this one on, that has a piece for the cursor's lane. */
DEVICE void seek(const struct messages_arguments *arguments, int flow, struct cursor *cursor, int message)
{
    for (; message < arguments->flows[flow].end; message++) {
        struct pieces pieces = layout_message(&arguments->context.layout, arguments->messages[message].bytes);
        cursor->offset = (uint64_t)cursor->lane * pieces.bytes;
        if (cursor->lane < (int)pieces.lanes)
            break;
    }
    cursor->message = message;
}

DEVICE bool is_done(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    return team->table->cursors[flow].message == arguments->flows[flow].end;
}

DEVICE void open_cursor(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    /* Neighbouring lanes go to different blocks. */
    int place = team->index % (team->count / team->blocks) * team->blocks + team->block_index;
    struct cursor cursor = {0,
                            0,
                            0,
                            heap_of(team->context, arguments->flows[flow].peer),
                            arguments->flows[flow].end,
                            place - arguments->flows[flow].first_team,
                            false};
    cursor.lane += cursor.lane < 0 ? team->count : 0;
    if (cursor.lane < arguments->flows[flow].lanes) {
        cursor.step = *step_of(arguments, flow, cursor.lane);
        seek(arguments, flow, &cursor, arguments->flows[flow].first);
    }
    team->table->cursors[flow] = cursor;
}

DEVICE bool can_send(const struct team *team, const struct cursor *cursor, int peer)
{
    /* Pairs with the receiver's store in finish_piece(): it has read the slot. */
    return peer == team->rank ||
           has_reached(load_acquire(&header(team->context->heap)->credits[peer][cursor->lane].value),
                       cursor->step + 1 - LANE_SLOTS);
}

DEVICE bool can_receive(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    const struct cursor *cursor = &team->table->cursors[flow];
    int partner = arguments->messages[cursor->message].partner;
    if (partner != NO_PARTNER) {
        const struct cursor *sending = &team->table->cursors[arguments->flows[flow].partner];
        if (sending->message < partner || (sending->message == partner && sending->offset <= cursor->offset))
            return false;
    }
    /* Pairs with the sender's store in finish_piece(): it has filled the slot. */
    const struct lane_head *head = &header(team->context->heap)->heads[arguments->flows[flow].peer][cursor->lane];
    return has_reached(load_acquire(&head->sent), cursor->step + 1);
}

/* Fills in the flow's span, if a piece can move now. A span that moves nothing has NOBODY for its peer. */
DEVICE bool aim_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    const struct layout *layout = &arguments->context.layout;
    const struct cursor *cursor = &team->table->cursors[flow];
    const int peer = arguments->flows[flow].peer;
    const bool sends = flow < (int)arguments->sends;
    struct span span = {NULL, NULL, 0, NOBODY};
    if (!is_done(team, arguments, flow) &&
        (sends ? can_send(team, cursor, peer) : can_receive(team, arguments, flow))) {
        const struct message *message = &arguments->messages[cursor->message];
        span.peer = peer;
        span.bytes = (uint32_t)least(message->bytes - cursor->offset, layout_message(layout, message->bytes).bytes);
        if (span.bytes && !sends) {
            span.from = team->context->heap + layout_lane_slot(layout, peer, cursor->lane, cursor->step);
            span.to = message->buffer + cursor->offset;
        } else if (span.bytes) {
            span.from = message->buffer + cursor->offset;
            span.to = peer == team->rank
                          ? arguments->messages[message->partner].buffer + cursor->offset
                          : cursor->heap + layout_lane_slot(layout, team->rank, cursor->lane, cursor->step);
        }
    }
    *span_of(team, arguments, flow) = span;
    return span.peer != NOBODY;
}

/* Tells the peer that the piece has moved, and steps on. A message's first piece carries its label, or checks it. */
DEVICE bool finish_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &arguments->messages[cursor->message];
    const int peer = arguments->flows[flow].peer, slot = (int)(cursor->step % LANE_SLOTS);
    if (flow >= (int)arguments->sends) {
        uint64_t label = cursor->offset ? label_of(message) : header(team->context->heap)->heads[peer][0].labels[slot];
        if (label != label_of(message)) {
            const struct signature mine = message_signature(TUTTI_RECV, label_of(message)),
                                   theirs = message_signature(TUTTI_SEND, label);
            give_up(call_of(team, &mine, team->sequence), FAULT_MISMATCH, peer, &theirs);
            return false;
        }
        store_release(&header(cursor->heap)->credits[team->rank][cursor->lane].value, cursor->step + 1);
    } else if (peer != team->rank) {
        struct lane_head *head = &header(cursor->heap)->heads[team->rank][cursor->lane];
        if (cursor->offset == 0)
            head->labels[slot] = label_of(message);
        store_release(&head->sent, cursor->step + 1);
    }

    struct pieces pieces = layout_message(&arguments->context.layout, message->bytes);
    *step_of(arguments, flow, cursor->lane) = ++cursor->step;
    cursor->since = 0;
    cursor->crossed = false;
    cursor->offset += (uint64_t)pieces.lanes * pieces.bytes;
    if (cursor->offset >= message->bytes)
        seek(arguments, flow, cursor, cursor->message + 1);
    return true;
}

DEVICE bool look_around_flow(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const struct signature message = message_signature(flow < (int)arguments->sends ? TUTTI_SEND : TUTTI_RECV,
                                                       label_of(&arguments->messages[cursor->message]));
    const struct signature signature = arguments->calls ? arguments->signature : message;
    const struct call call = call_of(team, &signature, team->sequence);
    const int peer = arguments->flows[flow].peer;

    /* That peer cannot go on without us. It may have done its part just before, so poll once more. */
    if (cursor->crossed) {
        give_up(call, FAULT_MISMATCH, peer, signature_from(call, peer));
        return false;
    }
    cursor->crossed = !arguments->calls && peer != team->rank &&
                      signature_compare(message, call.sequence, peek_signature(signature_from(call, peer))) != NOT_YET;
    cursor->since = look_around(call, peer, cursor->since);
    return cursor->since != 0;
}

DEVICE bool move_messages(const struct team *team, const struct messages_arguments *arguments)
{
    const struct table *table = team->table;
    const int flows = (int)arguments->flow_count, sends = (int)arguments->sends;
    const uint32_t longest = arguments->context.layout.lane_slot;
    bool ok = true;
    struct wait idle = {0, 0};
    FOR_EACH (team, flow, flows)
        open_cursor(team, arguments, flow);

    while (!team_any(team, !ok)) {
        bool pending = false, ready = false;
        FOR_EACH (team, flow, flows) {
            pending |= !is_done(team, arguments, flow);
            ready |= aim_piece(team, arguments, flow);
        }
        if (team_any(team, ready)) {
            trace_step(team, TRACE_MOVE, 0);
            copy_to_boxes(team, table->pushes, sends, longest);
            copy_from_boxes(team, table->drains, flows - sends, longest);
            team_sync(team);
            FOR_EACH (team, flow, flows)
                ok = ok && (span_of(team, arguments, flow)->peer == NOBODY || finish_piece(team, arguments, flow));
            trace_step(team, TRACE_WAIT, 0);
            idle.spins = 0;
            idle.since = 0;
        } else if (!team_any(team, pending)) {
            return true;
        } else if (pending && pause_between_polls(team->context->state, &idle.spins, idle.since)) {
            idle.since = idle.since ? idle.since : nanoseconds();
            FOR_EACH (team, flow, flows)
                ok = ok && (is_done(team, arguments, flow) || look_around_flow(team, arguments, flow));
        }
    }
    return false;
}

DEVICE void run_messages(struct team *team, const struct messages_arguments *arguments)
{
    bool ok = begin_launch(team);
    struct call call = call_of(team, &arguments->signature, team->sequence);
    if (ok) {
        announce_plainly(team, call, arguments->calls && team->index == 0);
        trace_call(team, call);
        trace_step(team, TRACE_WAIT, 0);
    }
    ok = ok && move_messages(team, arguments) && (!arguments->calls || check_signatures(team, call));
    if (end_launch(team, ok, arguments->calls, 0))
        for (uint32_t i = arguments->first_receive; i < arguments->message_count; i++)
            poison(team, arguments->messages[i].buffer, arguments->messages[i].bytes);
    trace_end(team, ok);
}

#endif
