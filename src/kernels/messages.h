/* Sends and receives.
 *
 * Between two ranks run a few lanes in each direction. A lane is a queue of slots in the receiver's heap, with a count
 * of pieces sent and a count of credits returned. A team serves at most one lane of each flow. It never waits on one:
 * it moves a piece on each that is ready, and so all of a launch's messages move forward together.
 *
 * far_lanes.h has the lanes between domains. */
#ifndef TUTTI_KERNELS_MESSAGES_H
#define TUTTI_KERNELS_MESSAGES_H

#include "kernels/far_lanes.h"

DEVICE uint64_t *step_of(const struct messages_arguments *arguments, int flow, int lane)
{
    struct state *state = arguments->context.state;
    const int peer = arguments->flows[flow].peer;
    if (peer & FAR) {
        struct far_lane *words = far_lane(arguments, peer - FAR, lane);
        return is_send(arguments, flow) ? &words->sent : &words->received;
    }
    return &(is_send(arguments, flow) ? state->sent : state->received)[peer][lane];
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

DEVICE uint64_t *credit_of(const struct team *team, const struct cursor *cursor)
{
    return &header(cursor->heap)->credits[team->rank][cursor->lane].value;
}

/* A launch leaves each lane's last credit to the next one that receives there, which needs no fence for it. */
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
                            false,
                            false};
    cursor.lane += cursor.lane < 0 ? team->count : 0;
    if (cursor.lane < arguments->flows[flow].lanes) {
        cursor.step = *step_of(arguments, flow, cursor.lane);
        if (cursor.heap && !is_send(arguments, flow))
            post(credit_of(team, &cursor), cursor.step);
        seek(arguments, flow, &cursor, arguments->flows[flow].first);
    }
    team->table->cursors[flow] = cursor;
}

/* Like aim_far(), inside the domain. The loads pair with the peer's stores in finish_near(). */
DEVICE bool aim_near(const struct team *team, const struct messages_arguments *arguments, int flow, uint32_t *bytes,
                     char **slot)
{
    const struct layout *layout = &arguments->context.layout;
    const struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &arguments->messages[cursor->message];
    const struct heap *heap = header(team->context->heap);
    const int peer = arguments->flows[flow].peer;
    if (!is_send(arguments, flow)) {
        if (!has_reached(load_acquire(&heap->heads[peer][cursor->lane].sent), cursor->step + 1))
            return false;
        *slot = team->context->heap + layout_lane_slot(layout, peer, cursor->lane, cursor->step);
    } else if (peer != team->rank) {
        if (!has_reached(load_acquire(&heap->credits[peer][cursor->lane].value), cursor->step + 1 - LANE_SLOTS))
            return false;
        *slot = cursor->heap + layout_lane_slot(layout, team->rank, cursor->lane, cursor->step);
    } else {
        *slot = (char *)((uintptr_t)arguments->messages[message->partner].buffer + cursor->offset);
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

/* Fills in the flow's span, if a piece can move now. A span that moves nothing has NOBODY for its peer. */
DEVICE bool aim_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    const struct cursor *cursor = &team->table->cursors[flow];
    const int peer = arguments->flows[flow].peer;
    struct span span = {NULL, NULL, 0, NOBODY};
    uint32_t bytes = 0;
    char *slot = NULL;
    if (!is_done(team, arguments, flow) &&
        (peer & FAR ? aim_far(team, arguments, flow, &bytes, &slot) : aim_near(team, arguments, flow, &bytes, &slot)) &&
        has_room(team, arguments, flow, bytes)) {
        char *own = (char *)((uintptr_t)arguments->messages[cursor->message].buffer + cursor->offset);
        span.from = is_send(arguments, flow) ? own : slot;
        span.to = is_send(arguments, flow) ? slot : own;
        span.bytes = bytes;
        span.peer = peer;
    }
    *span_of(team, arguments, flow) = span;
    return span.peer != NOBODY;
}

/* Like finish_far(). A message's first piece carries its label, or checks it. */
DEVICE bool finish_near(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &arguments->messages[cursor->message];
    const int peer = arguments->flows[flow].peer, slot = (int)(cursor->step % LANE_SLOTS);
    const struct pieces pieces = layout_message(&arguments->context.layout, message->bytes);
    const uint64_t next = cursor->offset + (uint64_t)pieces.lanes * pieces.bytes;
    if (!is_send(arguments, flow)) {
        if (cursor->offset == 0 &&
            !check_label(team, peer, label_of(message), header(team->context->heap)->heads[peer][0].labels[slot]))
            return false;
        if (next < message->bytes || cursor->message + 1 < arguments->flows[flow].end)
            store_release(credit_of(team, cursor), cursor->step + 1);
    } else if (peer != team->rank) {
        struct lane_head *head = &header(cursor->heap)->heads[team->rank][cursor->lane];
        if (cursor->offset == 0)
            head->labels[slot] = label_of(message);
        store_release(&head->sent, cursor->step + 1);
    }
    cursor->offset = next;
    return true;
}

DEVICE bool finish_piece(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const bool far = arguments->flows[flow].peer & FAR;
    if (!(far ? finish_far(team, arguments, flow) : finish_near(team, arguments, flow)))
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
            poison_as(team, arguments->messages[i].type, arguments->messages[i].buffer, arguments->messages[i].bytes);
    trace_end(team, ok);
}

#endif
