/* A lane inside a domain: a queue of slots in the receiver's heap. The sender fills a slot and posts a label for it,
 * and the receiver returns a credit.
 *
 * A small message goes as packets, which have slots of their own. Then its labels need no fence: they only say that
 * the packets are on their way. */
#ifndef TUTTI_KERNELS_P2P_LANES_H
#define TUTTI_KERNELS_P2P_LANES_H

#include "kernels/p2p/flows.h"

/* One piece's turn in a lane to or from `peer`. */
struct turn {
    int peer, lane;
    uint64_t step; /* pieces that have gone through the lane before */
};

DEVICE uint64_t *steps_of(struct state *state, bool sends, int peer, int lane)
{
    return &(sends ? state->sent : state->received)[peer][lane];
}

/* ---- The sender's end ---- */

DEVICE bool has_credit(const struct team *team, struct turn turn)
{
    const struct counter *credits = &header(team->context->heap)->credits[turn.peer][turn.lane];
    return has_reached(load_acquire(&credits->value), turn.step + 1 - LANE_SLOTS);
}

DEVICE void post_label(const struct team *team, char *peer_heap, struct turn turn, const struct message *message)
{
    uint64_t *word = &header(peer_heap)->heads[team->rank][turn.lane].labels[turn.step % LANE_SLOTS];
    const uint64_t label = label_of(message) << 8 | tag_of(turn.step);
    if (layout_packs(&team->context->layout, message->bytes))
        post(word, label);
    else
        store_release(word, label); /* pairs with the load in label_from() */
}

DEVICE void pack_piece(const struct team *team, struct span piece, uint64_t step)
{
    ROLLED for (uint32_t at = team->warp * PACKET_CHUNK; at < piece.bytes; at += team->warps * PACKET_CHUNK)
    {
        const struct span chunk = {piece.from + at, piece.to + packed_size(at), up_to(piece.bytes, at, PACKET_CHUNK),
                                   piece.peer};
        pack(team, chunk, packet_flag(step));
    }
}

/* ---- The receiver's ---- */

/* False until the label has come. */
DEVICE bool label_from(const struct team *team, struct turn turn, uint64_t *label)
{
    const struct lane_head *head = &header(team->context->heap)->heads[turn.peer][turn.lane];
    const uint64_t word = load_acquire(&head->labels[turn.step % LANE_SLOTS]);
    *label = word >> 8;
    return (word & 0xff) == tag_of(turn.step);
}

DEVICE bool unpack_piece(const struct team *team, struct call_ref call, struct span piece, uint64_t step)
{
    ROLLED for (uint32_t at = team->warp * PACKET_CHUNK; at < piece.bytes; at += team->warps * PACKET_CHUNK)
    {
        const struct span chunk = {piece.from + packed_size(at), piece.to + at, up_to(piece.bytes, at, PACKET_CHUNK),
                                   piece.peer};
        if (!unpack(team, call, chunk, packet_flag(step)))
            return false;
    }
    return true;
}

/* A launch leaves each lane's last credit to the next one that receives there, which needs no fence for it. */
DEVICE uint64_t *credit_at(const struct team *team, char *peer_heap, int lane)
{
    return &header(peer_heap)->credits[team->rank][lane].value;
}

/* By one thread, after any piece. Flags come around again, so each period's last turns wipe their slots of packets.
 * The store pairs with the load in has_credit(). */
DEVICE void scrub_lane(const struct team *team, char *peer_heap, struct turn turn)
{
    const struct layout *layout = &team->context->layout;
    if (!RARELY((turn.step + LANE_SLOTS) % FLAG_PERIOD < LANE_SLOTS) || turn.lane >= layout->packet_lanes)
        return;
    fill(team->context->heap + layout_packet_slot(layout, turn.peer, turn.lane, turn.step), 0, PACKET_SLOT, 0, 1);
    store_release(credit_at(team, peer_heap, turn.lane), turn.step + 1);
}

/* ---- Both ---- */

/* Whether the peer has begun a collective that this rank has yet to begin: then it cannot go on without us. */
DEVICE bool has_crossed(struct call_ref call, int peer)
{
    return signature_compare(*call.signature, call.sequence, peek_signature(signature_from(call, peer))) != NOT_YET;
}

#endif
