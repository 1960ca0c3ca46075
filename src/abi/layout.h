/* How a rank's heap is divided. The sizes follow from the memory budget and the rank count, never from a message.
 * The devices include this header too. */
#ifndef TUTTI_ABI_LAYOUT_H
#define TUTTI_ABI_LAYOUT_H

#include <stdbool.h>

#include "base/arithmetic.h"

enum {
    MAX_RANKS = 72, /* of a domain */
    MAX_COMM_RANKS = 1 << 15,
    MAX_BLOCKS = 32,
    MAX_BLOCK_TEAMS = 4,  /* a team is the part of a block that runs one pipeline */
    TEAM_THREADS = 256,   /* on a GPU, with FORM_TEAMS. Without it a team is the whole block, of any size */
    PACKET_THREADS = 192, /* in a FORM_NARROW kernel, these share the registers of a team */
    MAX_TEAMS = MAX_BLOCKS * MAX_BLOCK_TEAMS,
    MAX_UNROLLED_RANKS = 8,
    MAX_BATCH = 32, /* small calls that share a launch */

    /* A rank starts call k only when its peers have started k - MAX_BATCH, and so finished k - 2 * MAX_BATCH. */
    CALL_SLOTS = 2 * MAX_BATCH,

    MAX_LANES = 32, /* queues that carry one message side by side */
    LANE_SLOTS = 4,
    MESSAGE_GRAIN = 16 << 10,        /* their slots, and all but a message's last piece, are multiples of this */
    PACKET_SLOT = 2 * MESSAGE_GRAIN, /* holds a grain as packets */

    HEAP_HEADER_BYTES = 7 << 18,

    /* A packet is a payload with its own flag, so that it needs no fence. */
    GPU_PACKET_BYTES = 16,
    GPU_PACKET_PAYLOAD = 8,
    CPU_PACKET_BYTES = 2048 + 64,
    CPU_PACKET_PAYLOAD = 2048,
};

/* After the header come these regions, in this order. Packets and raw data never share one, or old data could pass for
 * a flag. A call that has a launch to itself needs only two copies of a region: while a rank is in call k, no peer is
 * before k - 1 or past k + 1, and each call uses the half of its parity. */
struct layout {
    uint32_t small_slot;          /* CALL_SLOTS of these hold the packets of calls that may share a launch */
    uint32_t packet_half;         /* 2 hold the packets of larger calls */
    uint32_t packet_slots;        /* bytes in all: LANE_SLOTS for each packet lane from each peer hold small messages */
    uint32_t staging_half;        /* 2 hold raw pieces */
    uint32_t lane_slot;           /* LANE_SLOTS for each lane from each peer hold pieces of messages */
    uint16_t lanes, packet_lanes; /* the latter are the first of the former */
};

SHARED_FUNCTION uint32_t layout_small_slot(const struct layout *layout, uint64_t sequence)
{
    return HEAP_HEADER_BYTES + (uint32_t)(sequence % CALL_SLOTS) * layout->small_slot;
}

SHARED_FUNCTION uint32_t layout_packet_half(const struct layout *layout, uint64_t sequence)
{
    return HEAP_HEADER_BYTES + CALL_SLOTS * layout->small_slot + (uint32_t)(sequence % 2) * layout->packet_half;
}

SHARED_FUNCTION uint32_t layout_packet_slot(const struct layout *layout, int sender, int lane, uint64_t step)
{
    uint32_t slot = (sender * layout->packet_lanes + lane) * LANE_SLOTS + (uint32_t)(step % LANE_SLOTS);
    return layout_packet_half(layout, 0) + 2 * layout->packet_half + slot * PACKET_SLOT;
}

/* These go by the count of rounds, not of calls. A round's half is one that no peer can still be reading. */
SHARED_FUNCTION uint32_t layout_staging_half(const struct layout *layout, uint64_t round)
{
    return layout_packet_slot(layout, 0, 0, 0) + layout->packet_slots + (uint32_t)(round % 2) * layout->staging_half;
}

SHARED_FUNCTION uint32_t layout_lane_slot(const struct layout *layout, int sender, int lane, uint64_t step)
{
    uint32_t slot = (sender * layout->lanes + lane) * LANE_SLOTS + (uint32_t)(step % LANE_SLOTS);
    return layout_staging_half(layout, 0) + 2 * layout->staging_half + slot * layout->lane_slot;
}

/* The heap ends with the store of programs (plan/store.h). */
SHARED_FUNCTION uint32_t layout_programs(const struct layout *layout, int size)
{
    return layout_lane_slot(layout, size, 0, 0);
}

/* The slots through which a rank exchanges data with other domains. First come two halves that peers fill, by the
 * call's parity, and one from which the proxy sends: each is laid out like a staging half. Then there are LANE_SLOTS
 * slots for the messages from each rank of the communicator, and as many for those to each. */
struct remote_layout {
    uint32_t half;
    uint32_t lane_slot;
    uint32_t lane_shift; /* a message that is too large for those slots takes 2 to this power lanes */
    uint32_t ranks;      /* of the communicator */
};

SHARED_FUNCTION uint32_t remote_receive_slots(const struct remote_layout *layout, uint64_t sequence)
{
    return (uint32_t)(sequence % 2) * layout->half;
}

SHARED_FUNCTION uint32_t remote_send_slots(const struct remote_layout *layout)
{
    return 2 * layout->half;
}

SHARED_FUNCTION uint32_t remote_lane_slot(const struct remote_layout *layout, bool out, int peer, uint64_t step)
{
    const uint32_t row = (out ? layout->ranks : 0) + peer;
    return 3 * layout->half + (row * LANE_SLOTS + (uint32_t)(step % LANE_SLOTS)) * layout->lane_slot;
}

SHARED_FUNCTION uint32_t remote_bytes(const struct remote_layout *layout)
{
    return remote_lane_slot(layout, true, (int)layout->ranks, 0);
}

SHARED_FUNCTION bool remote_is_wide(const struct remote_layout *layout, uint64_t bytes)
{
    return bytes > LANE_SLOTS * layout->lane_slot;
}

SHARED_FUNCTION uint32_t remote_lanes(const struct remote_layout *layout, uint64_t bytes)
{
    return remote_is_wide(layout, bytes) ? 1U << layout->lane_shift : 1;
}

/* Piece k of a message travels in lane k % lanes. Both ends derive this from the message's size alone. */
struct pieces {
    uint32_t bytes, lanes;
};

SHARED_FUNCTION struct pieces layout_message(const struct layout *layout, uint64_t bytes)
{
    const uint32_t grain = MESSAGE_GRAIN;
    uint32_t lap = (uint32_t)least(bytes, (uint64_t)layout->lanes * layout->lane_slot);
    uint32_t grains = lap ? (lap + grain - 1) / grain : 1;
    uint32_t each = (grains + layout->lanes - 1) / layout->lanes;
    struct pieces pieces = {each * grain, (grains + each - 1) / each};
    return pieces;
}

/* Whether a message goes as packets, a grain to a lane. */
SHARED_FUNCTION bool layout_packs(const struct layout *layout, uint64_t bytes)
{
    return bytes <= (uint64_t)layout->packet_lanes * MESSAGE_GRAIN;
}

#endif
