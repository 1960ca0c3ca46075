/* Sends and receives.
 *
 * Between two ranks run a few lanes in each direction: lanes.h has those inside a domain, and far_lanes.h those between
 * domains. A team serves at most one lane of each flow. It never waits on one: it moves a piece on each that is ready,
 * and so all of a launch's messages move forward together. */
#ifndef TUTTI_KERNELS_MESSAGES_H
#define TUTTI_KERNELS_MESSAGES_H

#include "kernels/far_lanes.h"
#include "kernels/lanes.h"

DEVICE uint64_t *step_of(const struct messages_arguments *arguments, int flow, int lane)
{
    const int peer = arguments->flows[flow].peer;
    if (peer & FAR) {
        struct far_lane *words = far_lane(arguments, peer - FAR, lane);
        return is_send(arguments, flow) ? &words->sent : &words->received;
    }
    return steps_of(arguments->context.state, is_send(arguments, flow), peer, lane);
}

/* Goes to the first message, from this one on, that has a piece for the cursor's lane. */
DEVICE void seek(const struct messages_arguments *arguments, int flow, struct cursor *cursor, int message)
{
    const bool far = arguments->flows[flow].peer & FAR;
    for (; message < arguments->flows[flow].end; message++) {
        const uint64_t bytes = arguments->messages[message].bytes;
        const struct pieces pieces = layout_message(&arguments->context.layout, bytes);
        cursor->offset =
            far ? far_part(&arguments->far.layout, bytes, cursor->lane) : (uint64_t)cursor->lane * pieces.bytes;
        if (cursor->lane < (int)(far ? far_lanes(&arguments->far.layout, bytes) : pieces.lanes))
            break;
    }
    cursor->message = message;
    cursor->greeted = false;
}

DEVICE bool is_done(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    return team->table->cursors[flow].message == arguments->flows[flow].end;
}

DEVICE struct turn turn_of(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    const struct cursor *cursor = &team->table->cursors[flow];
    const struct turn turn = {arguments->flows[flow].peer, cursor->lane, cursor->step};
    return turn;
}

DEVICE void open_cursor(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    /* Neighbouring lanes go to different blocks. */
    int place = team->index % (team->count / team->blocks) * team->blocks + team->block_index;
    const int peer = arguments->flows[flow].peer;
    struct cursor cursor = {0,
                            0,
                            0,
                            peer & FAR ? NULL : heap_of(team->context, peer),
                            arguments->flows[flow].end,
                            place - arguments->flows[flow].first_team,
                            0,
                            false,
                            false};
    cursor.lane += cursor.lane < 0 ? team->count : 0;
    if (cursor.lane < arguments->flows[flow].lanes) {
        cursor.step = *step_of(arguments, flow, cursor.lane);
        if (cursor.heap && !is_send(arguments, flow))
            post(credit_at(team, cursor.heap, cursor.lane), cursor.step);
        seek(arguments, flow, &cursor, arguments->flows[flow].first);
    }
    team->table->cursors[flow] = cursor;
}

/* Like aim_far(), inside the domain. A piece with the wrong label is never ready, and its wait finds the fault. Each
 * piece of packets is checked, since the team will wait for them. */
DEVICE bool aim_near(const struct team *team, const struct messages_arguments *arguments, int flow, uint32_t *bytes,
                     char **slot)
{
    const struct layout *layout = &arguments->context.layout;
    const struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &arguments->messages[cursor->message];
    const struct turn turn = turn_of(team, arguments, flow);
    const bool sends = is_send(arguments, flow), packs = layout_packs(layout, message->bytes);
    uint64_t label = 0;
    if (turn.peer == team->rank) {
        *slot = (char *)((uintptr_t)arguments->messages[message->partner].buffer + cursor->offset);
    } else if (sends ? has_credit(team, turn)
                     : label_from(team, turn, &label) &&
                           ((cursor->offset > 0 && !packs) || check_label(team, turn.peer, label_of(message), label))) {
        const int sender = sends ? team->rank : turn.peer;
        *slot = (sends ? cursor->heap : team->context->heap) +
                (packs ? layout_packet_slot(layout, sender, turn.lane, turn.step)
                       : layout_lane_slot(layout, sender, turn.lane, turn.step));
    } else {
        return false;
    }
    *bytes = (uint32_t)least(message->bytes - cursor->offset, layout_message(layout, message->bytes).bytes);
    return true;
}

/* In place, a piece lands only on what has been sent. */
DEVICE bool has_room(const struct team *team, const struct messages_arguments *arguments, int flow, uint32_t bytes)
{
    const struct cursor *cursor = &team->table->cursors[flow];
    const int partner = arguments->messages[cursor->message].partner;
    if (is_send(arguments, flow) || partner == NO_PARTNER)
        return true;
    const struct cursor *sending = &team->table->cursors[arguments->flows[flow].partner];
    return sending->message > partner || (sending->message == partner && sending->offset >= cursor->offset + bytes);
}

/* Fills in the flow's span, if a piece can move now. A span that moves nothing has NOBODY for its peer, and one of
 * packets leaves its size to the cursor. */
DEVICE bool aim_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const int peer = arguments->flows[flow].peer;
    struct span span = {NULL, NULL, 0, NOBODY};
    uint32_t bytes = 0;
    char *slot = NULL;
    cursor->packed = 0;
    if (!is_done(team, arguments, flow) &&
        (peer & FAR ? aim_far(team, arguments, flow, &bytes, &slot) : aim_near(team, arguments, flow, &bytes, &slot)) &&
        has_room(team, arguments, flow, bytes)) {
        const struct message *message = &arguments->messages[cursor->message];
        char *own = (char *)((uintptr_t)message->buffer + cursor->offset);
        if (!(peer & FAR) && peer != team->rank && layout_packs(&arguments->context.layout, message->bytes))
            cursor->packed = (uint16_t)bytes;
        span.from = is_send(arguments, flow) ? own : slot;
        span.to = is_send(arguments, flow) ? slot : own;
        span.bytes = bytes - cursor->packed;
        span.peer = peer;
    }
    *span_of(team, arguments, flow) = span;
    return span.peer != NOBODY;
}

DEVICE bool move_packed_pieces(const struct team *team, const struct messages_arguments *arguments)
{
    ROLLED for (int flow = 0; flow < (int)arguments->flow_count; flow++)
    {
        const struct cursor *cursor = &team->table->cursors[flow];
        if (!cursor->packed)
            continue;
        struct span span = *span_of(team, arguments, flow);
        span.bytes = cursor->packed;
        const struct signature signature = flow_signature(team, arguments, flow);
        if (is_send(arguments, flow))
            pack_piece(team, span, cursor->step);
        else if (!unpack_piece(team, call_of(team, &signature, team->sequence), span, cursor->step))
            return false;
    }
    return true;
}

/* Like finish_far(). */
DEVICE void finish_near(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &arguments->messages[cursor->message];
    const struct turn turn = turn_of(team, arguments, flow);
    const struct pieces pieces = layout_message(&arguments->context.layout, message->bytes);
    cursor->offset += (uint64_t)pieces.lanes * pieces.bytes;
    if (!is_send(arguments, flow)) {
        scrub_lane(team, cursor->heap, turn);
        if (cursor->offset < message->bytes || cursor->message + 1 < arguments->flows[flow].end)
            store_release(credit_at(team, cursor->heap, turn.lane), turn.step + 1); /* pairs with has_credit() */
    } else if (turn.peer != team->rank) {
        post_label(team, cursor->heap, turn, message);
    }
}

DEVICE bool finish_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const bool far = arguments->flows[flow].peer & FAR;
    if (!far)
        finish_near(team, arguments, flow);
    else if (!finish_far(team, arguments, flow))
        return false;
    const uint64_t bytes = arguments->messages[cursor->message].bytes;
    *step_of(arguments, flow, cursor->lane) = ++cursor->step;
    cursor->since = 0;
    cursor->crossed = false;
    if (cursor->offset >= (far ? far_part(&arguments->far.layout, bytes, cursor->lane + 1) : bytes))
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

    /* The peer may have done its part just before it crossed, hence the poll in between. */
    if (cursor->crossed) {
        give_up(call, FAULT_MISMATCH, peer, theirs);
        return false;
    }
    if (peer & FAR) {
        struct far_peer *words = far_peer_at(arguments->far.words, peer - FAR);
        post(&words->awaited, far_mark(call.sequence));
        cursor->crossed = !arguments->calls && load_acquire(&words->answered) == far_mark(call.sequence);
    } else {
        cursor->crossed = !arguments->calls && peer != team->rank && has_crossed(call, peer);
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
    const uint32_t longest = arguments->longest;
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
            if (team_any(team, arguments->packs && !move_packed_pieces(team, arguments)))
                return false;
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
            poison_as(team, arguments->messages[i].type, arguments->messages[i].buffer, arguments->messages[i].bytes);
    trace_end(team, ok);
}

#endif
