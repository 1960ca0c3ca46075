/* The arguments of the kernels for sends and receives. */
#ifndef TUTTI_ABI_P2P_H
#define TUTTI_ABI_P2P_H

#include "abi/launch.h"
#include "abi/remote.h"

enum { MAX_FLOWS = 2 * MAX_RANKS, MAX_MESSAGES = MAX_FLOWS, NO_PARTNER = 0xff };

/* Bits beside a message's tutti_type. */
enum { MESSAGE_UNTYPED = 0x10, MESSAGE_OF_COLLECTIVE = 0x20 };
static_assert((int)TYPE_COUNT <= (int)MESSAGE_UNTYPED, "a type reaches into the bits beside it");

struct message {
    char *buffer;
    uint64_t bytes : 48;
    uint64_t type : 6;
    uint64_t poisoned : 1, fnuz : 1; /* a failure fills it, and with that kind of NaN */
    uint64_t
        partner : 8; /* of a receive in place, the flow whose one send must read first; see also small_p2p_arguments */
};

/* The messages to one peer, or those from it, in order. They end where the next flow's begin. The receives from this
 * rank itself have no flow, and are the first of all messages. */
struct flow {
    uint16_t first_low, first_high; /* in the messages */
    uint16_t peer;                  /* see REMOTE */
    uint16_t wide_index;            /* how many flows of its direction before it have a wide message (remote_lanes.h) */
    uint8_t lanes;                  /* the most that one of them uses: no more than the launch has teams */
    uint8_t first_team;             /* has lane 0; the other lanes follow it around */
};

SHARED_FUNCTION uint32_t flow_first(const struct flow *flow)
{
    return (uint32_t)flow->first_high << 16 | flow->first_low;
}

/* Where a team stands in a flow of messages. */
struct cursor {
    uint64_t offset; /* of its next piece in the message */
    uint64_t step;   /* pieces that have gone through the lane */
    uint64_t since;  /* as in struct wait */
    char *heap;      /* the peer's */
    uint32_t message;
    int lane;
    uint16_t packed; /* bytes of the piece that is moving, if it does so as packets */
    bool crossed;    /* the peer has been seen in a collective that this rank has yet to begin */
    bool has_opened; /* the empty piece that begins a wide message has moved (remote_lanes.h) */
};

enum { MAX_REMOTE_LANES = 4 };

/* While a team works on another page, a lane's cursor is kept at this place plus the lane. */
SHARED_FUNCTION uint32_t cursor_place(uint32_t flow_number, int peer, bool sends)
{
    return peer & REMOTE ? MAX_FLOWS * MAX_LANES + flow_number * MAX_REMOTE_LANES
                         : (uint32_t)(sends * MAX_RANKS + peer) * MAX_LANES;
}

/* The flows come in pages: up to MAX_RANKS of sends, and then as many of receives. If there are more messages than fit
 * here, they and the flows lie in a table in the device's memory, which earlier launches have filled. */
struct messages_arguments {
    struct context context;
    struct signature signature; /* of the first collective, if `calls` is not 0 */
    struct remote remote;
    uint8_t calls;            /* 1 if the messages are part of a collective */
    uint8_t opens, closes;    /* 1 in the first and in the last of its launches */
    uint8_t packs;            /* 1 if one of them goes as packets */
    uint32_t sends, receives; /* flows */
    uint32_t flow_count;      /* their sum */
    uint32_t message_count;
    uint32_t longest;       /* no piece is longer */
    uint32_t wide_slots[2]; /* the size of those that receives have borrowed, and sends */
    struct message *table;  /* then come the flows, */
    struct cursor *cursors; /* and for several pages, these */
    struct flow flows[MAX_FLOWS + 1];
    struct message messages[MAX_MESSAGES];
};

enum { UPLOAD_ENTRIES = 236 };

/* An all_to_all_v whose counts are in the device's memory. The pairs are by direction: receives, and then sends. Until
 * it is uploaded, a message's buffer is twice its peer's rank plus its direction. */
struct device_shares {
    const int64_t *counts[2]; /* NULL in any other call */
    char *buffers[2];
    uint64_t rows[2], row_bytes;
    struct signature signature;
    struct poison poison;
    int32_t ranks;
};

/* Copies a part of such a table. Carrying it as arguments lets a graph own it. */
struct upload_arguments {
    struct context context;
    struct message *to;
    uint32_t count, messages; /* the first entries are messages, and the rest are the bytes of flows */
    struct device_shares shares;
    struct message entries[UPLOAD_ENTRIES];
};

enum { MAX_SMALL_MESSAGES = 2 * MAX_UNROLLED_RANKS };

/* The `partner` of a send to oneself is its receive. */
struct small_p2p_arguments {
    struct context context;
    struct signature signature; /* as above, like the next */
    uint8_t calls;
    uint8_t sends, count; /* the sends come first */
    uint8_t lane_shift;   /* each message has 2 to this power teams */
    uint8_t peers[MAX_SMALL_MESSAGES];
    struct message messages[MAX_SMALL_MESSAGES];
};

static_assert(sizeof(struct messages_arguments) <= MAX_ARGUMENT_BYTES &&
                  sizeof(struct upload_arguments) <= MAX_ARGUMENT_BYTES,
              "the arguments are too large");

/* Under a label. It differs from that of the lap before, and from fresh memory. */
SHARED_FUNCTION uint64_t tag_of(uint64_t step)
{
    return (step | 0x80) & 0xff;
}

#endif
