/* Sends and receives.
 *
 * Between two ranks run a few lanes in each direction: lanes.h has those inside a domain, and remote_lanes.h those
 * between domains. A team serves at most one lane of each flow. It never waits on one: it moves a piece on each that is
 * ready, and so all of a launch's messages move forward together. With more flows than its table holds, it does so for
 * one page of them after another. */
#ifndef TUTTI_KERNELS_P2P_MESSAGES_H
#define TUTTI_KERNELS_P2P_MESSAGES_H

#include "kernels/p2p/lanes.h"
#include "kernels/p2p/remote_lanes.h"

DEVICE uint64_t *step_of(const struct page *page, int flow, int lane)
{
    const int peer = page->flows[flow].peer;
    if (peer & REMOTE) {
        struct remote_lane *words = remote_lane(page, peer - REMOTE, lane);
        return is_send(page, flow) ? &words->sent : &words->received;
    }
    return steps_of(page->arguments->context.state, is_send(page, flow), peer, lane);
}

/* Goes to the first message, from this one on, that has a piece for the cursor's lane. */
DEVICE void seek(const struct page *page, int flow, struct cursor *cursor, uint32_t message)
{
    const bool remote = page->flows[flow].peer & REMOTE;
    for (; message < flow_end(page, flow); message++) {
        const uint64_t bytes = page->messages[message].bytes;
        const struct pieces pieces = layout_message(&page->arguments->context.layout, bytes);
        cursor->offset = remote ? remote_part(&page->arguments->remote.layout, bytes, cursor->lane)
                                : (uint64_t)cursor->lane * pieces.bytes;
        if (cursor->lane < (int)(remote ? remote_lanes(&page->arguments->remote.layout, bytes) : pieces.lanes))
            break;
    }
    cursor->message = message;
    cursor->has_opened = false;
}

DEVICE bool is_done(const struct team *team, const struct page *page, int flow)
{
    return team->table->cursors[flow].message == flow_end(page, flow);
}

DEVICE struct turn turn_of(const struct team *team, const struct page *page, int flow)
{
    const struct cursor *cursor = &team->table->cursors[flow];
    const struct turn turn = {page->flows[flow].peer, cursor->lane, cursor->step};
    return turn;
}

/* It may be past the flow's last. Neighbouring lanes go to different blocks. */
DEVICE int lane_in(const struct team *team, const struct flow *flow)
{
    const int lane = team->index % (team->count / team->blocks) * team->blocks + team->block_index - flow->first_team;
    return lane < 0 ? lane + team->count : lane;
}

DEVICE void open_cursor(const struct team *team, const struct page *page, int flow)
{
    const int peer = page->flows[flow].peer;
    struct cursor cursor = {0,
                            0,
                            0,
                            peer & REMOTE ? NULL : heap_of(team->context, peer),
                            flow_end(page, flow),
                            lane_in(team, &page->flows[flow]),
                            0,
                            false,
                            false};
    if (cursor.lane < page->flows[flow].lanes) {
        cursor.step = *step_of(page, flow, cursor.lane);
        if (cursor.heap && !is_send(page, flow))
            post(credit_at(team, cursor.heap, cursor.lane), cursor.step);
        seek(page, flow, &cursor, flow_first(&page->flows[flow]));
    }
    team->table->cursors[flow] = cursor;
}

/* Like prepare_remote(), inside the domain. A piece with the wrong label is never ready, and its wait finds the fault.
 * Each piece of packets is checked, since the team will wait for them. */
DEVICE bool prepare_local(const struct team *team, const struct page *page, int flow, uint32_t *bytes, char **slot)
{
    const struct layout *layout = &page->arguments->context.layout;
    const struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &page->messages[cursor->message];
    const struct turn turn = turn_of(team, page, flow);
    const bool sends = is_send(page, flow), packs = layout_packs(layout, message->bytes);
    uint64_t label = 0;
    if (turn.peer == team->rank) {
        *slot = (char *)((uintptr_t)page->messages[cursor->message - flow_first(page->flows)].buffer + cursor->offset);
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
DEVICE bool has_room(const struct team *team, const struct page *page, int flow, uint32_t bytes)
{
    const struct cursor *cursor = &team->table->cursors[flow];
    const int partner = page->messages[cursor->message].partner;
    return partner == NO_PARTNER || is_done(team, page, partner) ||
           team->table->cursors[partner].offset >= cursor->offset + bytes;
}

/* Fills in the flow's span, if a piece can move now. A span that moves nothing has NOBODY for its peer, and one of
 * packets leaves its size to the cursor. */
DEVICE bool aim_piece(const struct team *team, const struct page *page, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const int peer = page->flows[flow].peer;
    struct span span = {NULL, NULL, 0, NOBODY};
    uint32_t bytes = 0;
    char *slot = NULL;
    cursor->packed = 0;
    if (!is_done(team, page, flow) &&
        (peer & REMOTE ? prepare_remote(team, page, flow, &bytes, &slot)
                       : prepare_local(team, page, flow, &bytes, &slot)) &&
        has_room(team, page, flow, bytes)) {
        const struct message *message = &page->messages[cursor->message];
        char *own = (char *)((uintptr_t)message->buffer + cursor->offset);
        if (!(peer & REMOTE) && peer != team->rank && layout_packs(&page->arguments->context.layout, message->bytes))
            cursor->packed = (uint16_t)bytes;
        span.from = is_send(page, flow) ? own : slot;
        span.to = is_send(page, flow) ? slot : own;
        span.bytes = bytes - cursor->packed;
        span.peer = peer;
    }
    *span_of(team, page, flow) = span;
    return span.peer != NOBODY;
}

DEVICE bool move_packed_pieces(const struct team *team, const struct page *page)
{
    ROLLED for (int flow = 0; flow < page->count; flow++)
    {
        const struct cursor *cursor = &team->table->cursors[flow];
        if (!cursor->packed)
            continue;
        struct span span = *span_of(team, page, flow);
        span.bytes = cursor->packed;
        const struct signature signature = flow_signature(team, page, flow);
        if (is_send(page, flow))
            pack_piece(team, span, cursor->step);
        else if (!unpack_piece(team, call_of(team, &signature, team->sequence), span, cursor->step))
            return false;
    }
    return true;
}

/* Like finish_remote(). */
DEVICE void finish_local(const struct team *team, const struct page *page, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &page->messages[cursor->message];
    const struct turn turn = turn_of(team, page, flow);
    const struct pieces pieces = layout_message(&page->arguments->context.layout, message->bytes);
    cursor->offset += (uint64_t)pieces.lanes * pieces.bytes;
    if (!is_send(page, flow)) {
        scrub_lane(team, cursor->heap, turn);
        if (cursor->offset < message->bytes || cursor->message + 1 < flow_end(page, flow))
            store_release(credit_at(team, cursor->heap, turn.lane), turn.step + 1); /* pairs with has_credit() */
    } else if (turn.peer != team->rank) {
        post_label(team, cursor->heap, turn, message);
    }
}

DEVICE bool finish_piece(const struct team *team, const struct page *page, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const bool remote = page->flows[flow].peer & REMOTE;
    if (!remote)
        finish_local(team, page, flow);
    else if (!finish_remote(team, page, flow))
        return false;
    const uint64_t bytes = page->messages[cursor->message].bytes;
    *step_of(page, flow, cursor->lane) = ++cursor->step;
    cursor->since = 0;
    cursor->crossed = false;
    if (cursor->offset >= (remote ? remote_part(&page->arguments->remote.layout, bytes, cursor->lane + 1) : bytes))
        seek(page, flow, cursor, cursor->message + 1);
    return true;
}

/* A peer in another domain tells of its collective only when the host, which sees `awaited`, has asked. */
DEVICE bool look_around_flow(const struct team *team, const struct page *page, int flow)
{
    struct cursor *cursor = &team->table->cursors[flow];
    const struct signature signature = flow_signature(team, page, flow);
    const struct call_ref call = call_of(team, &signature, team->sequence);
    const int peer = page->flows[flow].peer;
    const struct signature *theirs = peer & REMOTE
                                         ? &remote_peer_at(page->arguments->remote.words, peer - REMOTE)->notice
                                         : signature_from(call, peer);

    /* The peer may have done its part just before it crossed, hence the poll in between. */
    if (cursor->crossed) {
        give_up(call, FAULT_MISMATCH, peer, theirs);
        return false;
    }
    if (peer & REMOTE) {
        struct remote_peer *words = remote_peer_at(page->arguments->remote.words, peer - REMOTE);
        post(&words->awaited, remote_mark(call.sequence));
        cursor->crossed = !page->arguments->calls && load_acquire(&words->answered) == remote_mark(call.sequence);
    } else {
        cursor->crossed = !page->arguments->calls && peer != team->rank && has_crossed(call, peer);
    }
    cursor->since = look_around(call, peer, cursor->since);
    if (peer & REMOTE)
        cursor->since = note_if_gone(&page->arguments->remote, peer - REMOTE, cursor->since);
    return cursor->since != 0;
}

enum pass { PASS_FAILED, PASS_MOVED, PASS_WAITING, PASS_DONE };

/* Moves a piece on each lane that is ready. All threads get the same answer, but for a failure, which the caller must
 * share with a team_any(). `looks`: the team has been idle for a while. */
DEVICE enum pass pass_over(const struct team *team, const struct page *page, bool looks)
{
    const struct table *table = team->table;
    const uint32_t longest = page->arguments->longest;
    bool pending = false, ready = false, ok = true;
    FOR_EACH (team, flow, page->count) {
        pending |= !is_done(team, page, flow);
        ready |= aim_piece(team, page, flow);
    }
    if (!team_any(team, ready)) {
        if (!team_any(team, pending))
            return PASS_DONE;
        FOR_EACH (team, flow, looks ? page->count : 0)
            ok = ok && (is_done(team, page, flow) || look_around_flow(team, page, flow));
        return ok ? PASS_WAITING : PASS_FAILED;
    }
    trace_step(team, TRACE_MOVE, 0);
    copy_spans(team, table->pushes, page->sends, longest, false, 0);
    copy_spans(team, table->drains, page->count - page->sends, longest, true, 0);
    if (team_any(team, page->arguments->packs && !move_packed_pieces(team, page)))
        return PASS_FAILED;
    FOR_EACH (team, flow, page->count)
        ok = ok && (span_of(team, page, flow)->peer == NOBODY || finish_piece(team, page, flow));
    trace_step(team, TRACE_WAIT, 0);
    assist_proxy(team->context->state);
    return ok ? PASS_MOVED : PASS_FAILED;
}

DEVICE const struct message *messages_of(const struct messages_arguments *arguments, bool many)
{
    return many ? arguments->table : arguments->messages;
}

DEVICE const struct flow *flows_of(const struct messages_arguments *arguments, bool many)
{
    return many ? (const struct flow *)(arguments->table + arguments->message_count) : arguments->flows;
}

/* `first` counts the flows of each direction on the pages before. */
DEVICE struct page page_at(const struct messages_arguments *arguments, bool many, uint32_t first)
{
    if (!many) { /* these a GPU can read again, and need not keep in registers */
        const struct page only = {arguments, arguments->flows, arguments->messages, (int)arguments->sends,
                                  (int)arguments->flow_count};
        return only;
    }
    const int sends = (int)up_to(arguments->sends, first, MAX_RANKS);
    const struct page page = {
        arguments, flows_of(arguments, many) + least(first, arguments->sends) + least(first, arguments->receives),
        messages_of(arguments, many), sends, sends + (int)up_to(arguments->receives, first, MAX_RANKS)};
    return page;
}

/* Each thread puts away, or takes back, the cursors that it serves. */
DEVICE void swap_cursors(const struct team *team, const struct page *page, bool puts_away)
{
    const uint32_t before = (uint32_t)(page->flows - flows_of(page->arguments, true));
    FOR_EACH (team, flow, page->count) {
        const int lane = lane_in(team, &page->flows[flow]);
        struct cursor *cursor = &team->table->cursors[flow];
        struct cursor *kept =
            page->arguments->cursors + lane + cursor_place(before + flow, page->flows[flow].peer, is_send(page, flow));
        if (lane >= page->flows[flow].lanes)
            cursor->message = flow_end(page, flow);
        else
            *(puts_away ? kept : cursor) = *(puts_away ? cursor : kept);
    }
}

/* `many` is a constant: the messages are in the table. */
DEVICE bool move_messages(const struct team *team, const struct messages_arguments *arguments, bool many)
{
    const uint32_t flows = many ? (uint32_t)greatest(arguments->sends, arguments->receives) : 1;
    const bool swaps = flows > MAX_RANKS;
    ROLLED for (uint32_t first = 0; first < flows; first += MAX_RANKS)
    {
        const struct page page = page_at(arguments, many, first);
        FOR_EACH (team, flow, page.count)
            open_cursor(team, &page, flow);
        if (swaps)
            swap_cursors(team, &page, true);
    }
    team_sync(team);

    bool looks = false;
    for (struct wait idle = {0, 0};;) {
        enum pass best = PASS_DONE;
        ROLLED for (uint32_t first = 0; first < flows; first += MAX_RANKS)
        {
            const struct page page = page_at(arguments, many, first);
            if (swaps)
                swap_cursors(team, &page, false);
            const enum pass pass = pass_over(team, &page, looks);
            if (pass != PASS_DONE && team_any(team, pass == PASS_FAILED))
                return false;
            if (swaps)
                swap_cursors(team, &page, true);
            best = pass < best ? pass : best;
        }
        if (best == PASS_DONE)
            return true;
        if (best == PASS_MOVED)
            idle.spins = idle.since = 0;
        looks = best == PASS_WAITING && is_time_to_look(team->context->state, &idle);
        if (looks && !idle.since)
            idle.since = wait_clock(team->context->state);
    }
}

GENERIC void run_messages(struct team *team, ARITHMETIC arithmetic, const struct messages_arguments *arguments)
{
    (void)arithmetic;
    const bool many = team->form & FORM_TABLE;
    const bool began = begin_launch(team), has_remote = began && arguments->remote.words;
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    if (has_remote)
        remote_begin(team, &arguments->remote, call, arguments->opens);
    if (began) {
        send_plain_header(team, call, arguments->opens && team->index == 0);
        trace_call(team, call);
        trace_step(team, TRACE_WAIT, 0);
    }
    bool ok = began && move_messages(team, arguments, many) && (!arguments->closes || check_signatures(team, call));
    if (has_remote) {
        const struct signature signature =
            arguments->calls ? arguments->signature
                             : message_signature(TUTTI_SEND, label_of(messages_of(arguments, many)), true);
        ok = remote_end(team, &arguments->remote, call_of(team, &signature, team->sequence), ok, arguments->closes);
    }
    /* Without the state there is no table, and the uploads have seen to the poison. */
    if (end_launch(team, ok, arguments->closes, 0) && (began || !many))
        poison_messages(team, messages_of(arguments, many), arguments->message_count);
    trace_end(team, ok);
}

/* Gives the message its place and its size. Every count of its direction must fit, or nothing is to move. */
DEVICE bool place_share(const struct team *team, const struct device_shares *shares, struct message *message)
{
    const int sends = (int)((uintptr_t)message->buffer % 2), peer = (int)((uintptr_t)message->buffer / 2);
    uint64_t used = 0;
    ROLLED for (int rank = 0; rank < shares->ranks; rank++)
    {
        const uint64_t count = (uint64_t)shares->counts[sends][rank];
        if (count > shares->rows[sends] - used)
            return refuse_input(team, call_of(team, &shares->signature, team->sequence), FAULT_COUNTS,
                                (uint64_t)sends << 32 | (uint32_t)rank);
        if (rank == peer) {
            message->buffer = (char *)((uintptr_t)shares->buffers[sends] + used * shares->row_bytes);
            message->bytes = count * shares->row_bytes;
        }
        used += count;
    }
    return true;
}

GENERIC void run_upload(struct team *team, ARITHMETIC arithmetic, const struct upload_arguments *arguments)
{
    (void)arithmetic;
    const struct device_shares *shares = &arguments->shares;
    const bool began = begin_launch(team);
    bool ok = began;
    FOR_EACH (team, i, began ? arguments->count : 0) {
        arguments->to[i] = arguments->entries[i];
        ok =
            ok && (!shares->counts[0] || i >= (int)arguments->messages || place_share(team, shares, &arguments->to[i]));
    }
    if (!end_launch(team, ok, 0, 0))
        return;
    if (shares->counts[0])
        poison_output(team, shares->poison, shares->buffers[0], 0, 0);
    else
        poison_messages(team, arguments->entries, arguments->messages);
}

#endif
