/* Messages between domains. A piece goes from a slot of the sender's remote port to one of the receiver's, with a label
 * for its signal, and a credit comes back.
 *
 * Each peer has slots of its own in lane 0, which are small if there are many peers. A message that fits them is sent
 * at once. A larger one is *wide*: each lane takes a part of it, through slots that both ranks borrow for the launch
 * from the slots of plans. Its lanes begin with an empty piece, which the receiver answers with a grant of slots. So
 * memory does not grow with the ranks, and one message can still have all of it. */
#ifndef TUTTI_KERNELS_P2P_REMOTE_LANES_H
#define TUTTI_KERNELS_P2P_REMOTE_LANES_H

#include "kernels/p2p/flows.h"
#include "kernels/prims/remote.h"

DEVICE struct remote_lane *remote_lane(const struct page *page, int rank, int lane)
{
    return remote_lane_at(page->arguments->remote.words, &page->arguments->remote.layout, rank, lane);
}

/* Where a lane's part of a message begins, and that of the lane before ends. */
DEVICE uint64_t remote_part(const struct remote_layout *layout, uint64_t bytes, int lane)
{
    const uint64_t part = remote_is_wide(layout, bytes) ? round_up((bytes >> layout->lane_shift) + 1, 16) : bytes;
    return least(lane * part, bytes);
}

/* The first of the slots that a lane has borrowed. No peer writes that half of the receive slots until this rank has
 * begun another collective, and a launch leaves nothing in the send slots. */
DEVICE uint32_t borrowed_slots(const struct team *team, const struct page *page, int flow)
{
    const struct remote_layout *layout = &page->arguments->remote.layout;
    const bool sends = is_send(page, flow);
    const uint32_t lane = (page->flows[flow].wide_index << layout->lane_shift) + team->table->cursors[flow].lane;
    return (sends ? remote_send_slots(layout)
                  : remote_receive_slots(layout, team->sequence + 1 - page->arguments->calls)) +
           lane * LANE_SLOTS * page->arguments->wide_slots[sends];
}

/* The slot of this rank's for the lane's next piece. */
DEVICE uint32_t own_remote_slot(const struct team *team, const struct page *page, int flow, bool wide)
{
    const uint64_t step = team->table->cursors[flow].step;
    const bool sends = is_send(page, flow);
    return wide ? borrowed_slots(team, page, flow) + (uint32_t)(step % LANE_SLOTS) * page->arguments->wide_slots[sends]
                : remote_lane_slot(&page->arguments->remote.layout, sends, page->flows[flow].peer - REMOTE, step);
}

/* Gives the next piece's size and slot, if it is ready. The loads pair with the network's stores. */
DEVICE bool prepare_remote(const struct team *team, const struct page *page, int flow, uint32_t *bytes, char **slot)
{
    const struct remote_layout *layout = &page->arguments->remote.layout;
    const struct cursor *cursor = &team->table->cursors[flow];
    const struct remote_lane *lane = remote_lane(page, page->flows[flow].peer - REMOTE, cursor->lane);
    const uint64_t size = page->messages[cursor->message].bytes;
    const bool sends = is_send(page, flow), wide = remote_is_wide(layout, size);
    uint64_t offered = 0;
    if (sends) {
        const bool needs_grant = cursor->has_opened && cursor->offset == remote_part(layout, size, cursor->lane);
        if (!has_reached(load_acquire(&lane->credits), cursor->step + 1 - (needs_grant ? 1 : LANE_SLOTS)))
            return false;
        offered = cursor->has_opened ? peek(&lane->grant) >> 32 : 0;
    } else {
        const uint64_t label = load_acquire(&lane->labels[cursor->step % LANE_SLOTS]);
        if ((label & 0xff) != tag_of(cursor->step))
            return false;
        offered = cursor->has_opened ? label >> 8 : 0;
    }
    *bytes = (uint32_t)least(remote_part(layout, size, cursor->lane + 1) - cursor->offset,
                             wide ? least(offered, page->arguments->wide_slots[sends]) : layout->lane_slot);
    *slot = page->arguments->remote.slots + own_remote_slot(team, page, flow, wide);
    return true;
}

/* Tells the peer that the piece has moved, and steps past it. The label of a lane's first piece is its message's, and
 * those of a wide message's other pieces are their sizes. */
DEVICE bool finish_remote(const struct team *team, const struct page *page, int flow)
{
    const struct remote *remote = &page->arguments->remote;
    struct cursor *cursor = &team->table->cursors[flow];
    const struct message *message = &page->messages[cursor->message];
    const int rank = page->flows[flow].peer - REMOTE;
    const uint32_t slot = (uint32_t)(cursor->step % LANE_SLOTS), bytes = span_of(team, page, flow)->bytes;
    const struct remote_lane *own = remote_lane(page, rank, cursor->lane);
    const struct remote_lane *theirs = remote_lane(page, remote->rank, cursor->lane);
    const bool sends = is_send(page, flow), wide = remote_is_wide(&remote->layout, message->bytes);
    const struct signature signature = flow_signature(team, page, flow);
    const struct call_ref call = call_of(team, &signature, team->sequence);
    struct transfer transfer = {0, 0, 0, remote_offset(remote->words, &theirs->credits), cursor->step + 1};
    if (sends) {
        const uint64_t grant = cursor->has_opened ? peek(&own->grant) : 0;
        transfer.to = wide ? (uint32_t)grant + slot * (uint32_t)(grant >> 32)
                           : remote_lane_slot(&remote->layout, false, remote->rank, cursor->step);
        transfer.from = own_remote_slot(team, page, flow, wide);
        transfer.bytes = bytes;
        transfer.word = remote_offset(remote->words, &theirs->labels[slot]);
        transfer.value = (cursor->has_opened ? bytes : label_of(message)) << 8 | tag_of(cursor->step);
    } else if (!cursor->has_opened) {
        const struct transfer grant = {0, 0, 0, remote_offset(remote->words, &theirs->grant),
                                       transfer_pack(borrowed_slots(team, page, flow), page->arguments->wide_slots[0])};
        if (!check_label(team, REMOTE | rank, label_of(message), peek(&own->labels[slot]) >> 8) ||
            (wide && !remote_post(remote, call, rank, VERB_CREDIT, grant)))
            return false;
    }
    cursor->has_opened = wide;
    cursor->offset += bytes;
    return remote_post(remote, call, rank, sends ? VERB_TRANSFER : VERB_CREDIT, transfer);
}

#endif
