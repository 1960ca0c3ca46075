/* Sends and receives.
 *
 * Between two ranks run a few lanes in each direction. A lane is a queue of slots in the receiver's heap, with a count
 * of pieces sent and a count of credits returned. A team serves at most one lane of each flow. It never waits on one:
 * it moves a piece on each that is ready, and so all of a launch's messages move forward together.
 *
 * Between domains the slots and the counts are in the docks (far.h), and the sender has slots of its own to fill. */
#ifndef TUTTI_KERNELS_MESSAGES_H
#define TUTTI_KERNELS_MESSAGES_H

#include "kernels/far.h"

DEVICE struct span *span_of(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    int sends = (int)arguments->sends;
    return flow < sends ? &team->table->pushes[flow] : &team->table->drains[flow - sends];
}

DEVICE struct far_lane *far_lane(const struct messages_arguments *arguments, int peer, int lane)
{
    return far_lane_at(arguments->far.words, &arguments->far.layout, peer - FAR, lane);
}

DEVICE uint64_t *step_of(const struct messages_arguments *arguments, int flow, int lane)
{
    struct state *state = arguments->context.state;
    const int peer = arguments->flows[flow].peer;
    const bool sends = flow < (int)arguments->sends;
    if (peer & FAR)
        return sends ? &far_lane(arguments, peer, lane)->sent : &far_lane(arguments, peer, lane)->received;
    return &(sends ? state->sent : state->received)[peer][lane];
}

DEVICE struct pieces pieces_of(const struct messages_arguments *arguments, int flow, uint64_t bytes)
{
    return arguments->flows[flow].peer & FAR ? far_message(&arguments->far.layout, bytes)
                                             : layout_message(&arguments->context.layout, bytes);
}

/* Under a far label. It differs from that of the lap before, and from fresh memory. */
DEVICE uint64_t tag_of(uint64_t step)
{
    return (step | 0x80) & 0xff;
}

DEVICE uint64_t label_of(const struct message *message)
{
    return (uint64_t)message->bytes << 8 | message->type;
}

/* The part of a collective stands for the whole, unless it is the counts that are at issue. */
DEVICE struct signature message_signature(tutti_collective collective, uint64_t label, bool counted)
{
    return signature_make(label & MESSAGE_OF_COLLECTIVE && !counted ? TUTTI_ALL_TO_ALL_V : collective, label >> 8,
                          (int)(label & (MESSAGE_OF_COLLECTIVE - 1)), 0, 0, 0);
}

/* Goes to the first message, from this one on, that has a piece for the cursor's lane. */
DEVICE void seek(const struct messages_arguments *arguments, int flow, struct cursor *cursor, int message)
{
    for (; message < arguments->flows[flow].end; message++) {
        struct pieces pieces = pieces_of(arguments, flow, arguments->messages[message].bytes);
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
    const int peer = arguments->flows[flow].peer;
    struct cursor cursor = {0,
                            0,
                            0,
                            peer & FAR ? arguments->far.boxes : heap_of(team->context, peer),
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

DEVICE bool can_send(const struct team *team, const struct messages_arguments *arguments, const struct cursor *cursor,
                     int peer)
{
    /* Pairs with the receiver's store in finish_piece(): it has read the slot. */
    return peer == team->rank ||
           has_reached(load_acquire(peer & FAR ? &far_lane(arguments, peer, cursor->lane)->credits
                                               : &header(team->context->heap)->credits[peer][cursor->lane].value),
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
    const int peer = arguments->flows[flow].peer;
    if (peer & FAR)
        return (load_acquire(&far_lane(arguments, peer, cursor->lane)->labels[cursor->step % LANE_SLOTS]) & 0xff) ==
               tag_of(cursor->step);
    return has_reached(load_acquire(&header(team->context->heap)->heads[peer][cursor->lane].sent), cursor->step + 1);
}

DEVICE char *slot_of(const struct team *team, const struct messages_arguments *arguments, const struct cursor *cursor,
                     int peer, bool sends)
{
    const struct layout *layout = &arguments->context.layout;
    if (peer & FAR)
        return cursor->heap + far_lane_slot(&arguments->far.layout, sends, peer - FAR, cursor->lane, cursor->step);
    return (sends ? cursor->heap : team->context->heap) +
           layout_lane_slot(layout, sends ? team->rank : peer, cursor->lane, cursor->step);
}

/* Fills in the flow's span, if a piece can move now. A span that moves nothing has NOBODY for its peer. */
DEVICE bool aim_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    const struct cursor *cursor = &team->table->cursors[flow];
    const int peer = arguments->flows[flow].peer;
    const bool sends = flow < (int)arguments->sends;
    struct span span = {NULL, NULL, 0, NOBODY};
    if (!is_done(team, arguments, flow) &&
        (sends ? can_send(team, arguments, cursor, peer) : can_receive(team, arguments, flow))) {
        const struct message *message = &arguments->messages[cursor->message];
        span.peer = peer;
        span.bytes = (uint32_t)least(message->bytes - cursor->offset, pieces_of(arguments, flow, message->bytes).bytes);
        if (span.bytes && !sends) {
            span.from = slot_of(team, arguments, cursor, peer, false);
            span.to = message->buffer + cursor->offset;
        } else if (span.bytes) {
            span.from = message->buffer + cursor->offset;
            span.to = peer == team->rank ? arguments->messages[message->partner].buffer + cursor->offset
                                         : slot_of(team, arguments, cursor, peer, true);
        }
    }
    *span_of(team, arguments, flow) = span;
    return span.peer != NOBODY;
}

/* What a flow's faults name. */
DEVICE struct signature flow_signature(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    const struct message *message = &arguments->messages[team->table->cursors[flow].message];
    return arguments->calls
               ? arguments->signature
               : message_signature(flow < (int)arguments->sends ? TUTTI_SEND : TUTTI_RECV, label_of(message), true);
}

DEVICE bool check_label(const struct team *team, int peer, uint64_t mine, uint64_t theirs)
{
    if (mine == theirs)
        return true;
    const bool alike = !((mine ^ theirs) & MESSAGE_OF_COLLECTIVE);
    const struct signature receive = message_signature(TUTTI_RECV, mine, alike),
                           send = message_signature(TUTTI_SEND, theirs, alike);
    give_up(call_of(team, &receive, team->sequence), FAULT_MISMATCH, peer, &send);
    return false;
}

/* Every piece that goes far carries its message's label, as its signal. */
DEVICE bool post_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    const struct far *far = &arguments->far;
    const struct cursor *cursor = &team->table->cursors[flow];
    const int rank = arguments->flows[flow].peer - FAR;
    const struct far_lane *theirs = far_lane_at(far->words, &far->layout, far->rank, cursor->lane);
    const bool sends = flow < (int)arguments->sends;
    const struct transfer transfer = {
        far_lane_slot(&far->layout, false, far->rank, cursor->lane, cursor->step),
        far_lane_slot(&far->layout, true, rank, cursor->lane, cursor->step),
        sends ? span_of(team, arguments, flow)->bytes : 0,
        far_offset(far->words, sends ? &theirs->labels[cursor->step % LANE_SLOTS] : &theirs->credits),
        sends ? label_of(&arguments->messages[cursor->message]) << 8 | tag_of(cursor->step) : cursor->step + 1};
    const struct signature signature = flow_signature(team, arguments, flow);
    return far_post(far, call_of(team, &signature, team->sequence), rank, sends ? VERB_TRANSFER : VERB_CREDIT,
                    transfer);
}

/* Tells the peer that the piece has moved, and steps on. A message's first piece carries its label, or checks it. */
DEVICE bool finish_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &arguments->messages[cursor->message];
    const int peer = arguments->flows[flow].peer, slot = (int)(cursor->step % LANE_SLOTS);
    const bool receives = flow >= (int)arguments->sends;
    if (receives && cursor->offset == 0 &&
        !check_label(team, peer, label_of(message),
                     peer & FAR ? peek(&far_lane(arguments, peer, 0)->labels[slot]) >> 8
                                : header(team->context->heap)->heads[peer][0].labels[slot]))
        return false;
    if (peer & FAR) {
        if (!post_piece(team, arguments, flow))
            return false;
    } else if (receives) {
        store_release(&header(cursor->heap)->credits[team->rank][cursor->lane].value, cursor->step + 1);
    } else if (peer != team->rank) {
        struct lane_head *head = &header(cursor->heap)->heads[team->rank][cursor->lane];
        if (cursor->offset == 0)
            head->labels[slot] = label_of(message);
        store_release(&head->sent, cursor->step + 1);
    }

    struct pieces pieces = pieces_of(arguments, flow, message->bytes);
    *step_of(arguments, flow, cursor->lane) = ++cursor->step;
    cursor->since = 0;
    cursor->crossed = false;
    cursor->offset += (uint64_t)pieces.lanes * pieces.bytes;
    if (cursor->offset >= message->bytes)
        seek(arguments, flow, cursor, cursor->message + 1);
    return true;
}

/* A peer in another domain tells of its collective only when the host, which sees `awaited`, has asked. */
DEVICE bool look_around_flow(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const struct signature signature = flow_signature(team, arguments, flow);
    const struct call call = call_of(team, &signature, team->sequence);
    const int peer = arguments->flows[flow].peer;
    const struct signature *theirs =
        peer & FAR ? &far_peer_at(arguments->far.words, peer - FAR)->notice : signature_from(call, peer);

    /* That peer cannot go on without us. It may have done its part just before, so poll once more. */
    if (cursor->crossed) {
        give_up(call, FAULT_MISMATCH, peer, theirs);
        return false;
    }
    if (peer & FAR) {
        struct far_peer *words = far_peer_at(arguments->far.words, peer - FAR);
        post(&words->awaited, far_mark(call.sequence));
        cursor->crossed = !arguments->calls && load_acquire(&words->answered) == far_mark(call.sequence);
    } else {
        cursor->crossed = !arguments->calls && peer != team->rank &&
                          signature_compare(signature, call.sequence, peek_signature(theirs)) != NOT_YET;
    }
    cursor->since = look_around(call, peer, cursor->since);
    if (peer & FAR)
        cursor->since = note_if_gone(&arguments->far, peer - FAR, cursor->since);
    return cursor->since != 0;
}

DEVICE bool move_messages(const struct team *team, const struct messages_arguments *arguments)
{
    const struct table *table = team->table;
    const int flows = (int)arguments->flow_count, sends = (int)arguments->sends;
    const uint32_t longest = (uint32_t)greatest(arguments->context.layout.lane_slot, arguments->far.layout.lane_slot);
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
            assist_proxy(team->context->state);
            idle.spins = 0;
            idle.since = 0;
        } else if (!team_any(team, pending)) {
            return true;
        } else if (pending && is_time_to_look(team->context->state, &idle)) {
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
    const bool docked = ok && arguments->far.words;
    if (docked)
        far_begin(team, &arguments->far, call, arguments->opens);
    if (ok) {
        announce_plainly(team, call, arguments->opens && team->index == 0);
        trace_call(team, call);
        trace_step(team, TRACE_WAIT, 0);
    }
    ok = ok && move_messages(team, arguments) && (!arguments->closes || check_signatures(team, call));
    if (docked) {
        const struct signature signature = arguments->calls
                                               ? arguments->signature
                                               : message_signature(TUTTI_SEND, label_of(arguments->messages), true);
        ok = far_end(team, &arguments->far, call_of(team, &signature, team->sequence), ok, arguments->closes);
    }
    if (end_launch(team, ok, arguments->closes, 0))
        for (uint32_t i = arguments->first_receive; i < arguments->message_count; i++)
            poison(team, arguments->messages[i].buffer, arguments->messages[i].bytes);
    trace_end(team, ok);
}

#endif
