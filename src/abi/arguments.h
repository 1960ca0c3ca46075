/* The kernels, and what the host hands to each. Nothing here changes from one replay of a graph to the next. */
#ifndef TUTTI_ABI_ARGUMENTS_H
#define TUTTI_ABI_ARGUMENTS_H

#include "abi/remote.h"
#include "abi/route.h"
#include "base/trace_format.h"
#include "tutti_device/multicast.h"

/* X(name, struct): the kinds of arithmetic. Signed and unsigned integers share theirs, as do the FNUZ types, and a copy
 * is a sum of one int32. */
// clang-format off
#define FOR_EACH_ARITHMETIC(X)     \
    X(int8, Bytes)                 \
    X(int32, Words)                \
    X(int64, Longs)                \
    X(float16, InPairs<Float16>)   \
    X(float32, InPairs<Float32>)   \
    X(float64, Float64)            \
    X(bfloat16, InPairs<Bfloat16>) \
    X(e4m3, InPairs<Float8<3>>)    \
    X(e5m2, InPairs<Float8<2>>)    \
    X(fnuz, InPairs<Fnuz>)
// clang-format on

enum { ARITHMETIC_COUNT = 10 };

SHARED_FUNCTION int arithmetic_of(int type)
{
    return type <= TUTTI_UINT64 ? type / 2 : type - TUTTI_FLOAT16 + 3 - (type == TUTTI_FLOAT8_E5M2_FNUZ);
}

/* X(name, struct, tutti_switch_type): the kinds of arithmetic that the switch has, in the same order. */
// clang-format off
#define FOR_EACH_NVLS(X)                               \
    X(int32, Words, TUTTI_SWITCH_INT32)                \
    X(int64, Longs, TUTTI_SWITCH_INT64)                \
    X(float16, InPairs<Float16>, TUTTI_SWITCH_FLOAT16) \
    X(float32, InPairs<Float32>, TUTTI_SWITCH_FLOAT32) \
    X(float64, Float64, TUTTI_SWITCH_FLOAT64)          \
    X(bfloat16, InPairs<Bfloat16>, TUTTI_SWITCH_BFLOAT16)
// clang-format on

enum { NVLS_COUNT = 6 };

/* X(name, struct, width): the quick kernels, for each protocol. Each width serves the rank counts above the last. */
#define FOR_EACH_QUICK_WIDTH(X, name, Type) X(name, Type, 2) X(name, Type, 4) X(name, Type, 8)
#define FOR_EACH_QUICK(X)                              \
    FOR_EACH_QUICK_WIDTH(X, int32, Words)              \
    FOR_EACH_QUICK_WIDTH(X, float16, InPairs<Float16>) \
    FOR_EACH_QUICK_WIDTH(X, float32, InPairs<Float32>) \
    FOR_EACH_QUICK_WIDTH(X, bfloat16, InPairs<Bfloat16>)

enum { QUICK_WIDTHS = 3, QUICK_COUNT = 4 * QUICK_WIDTHS };

/* The place in that list, or -1. */
SHARED_FUNCTION int quick_of(int type, int size)
{
    const int kind = type == TUTTI_INT32 || type == TUTTI_UINT32 ? 0
                     : type == TUTTI_FLOAT16                     ? 1
                     : type == TUTTI_FLOAT32                     ? 2
                     : type == TUTTI_BFLOAT16                    ? 3
                                                                 : -1;
    return kind < 0 || size > MAX_QUICK_RANKS ? -1 : kind * QUICK_WIDTHS + (size > 2) + (size > 4);
}

/* The first three are a kernel for each arithmetic: a GPU has too few registers for one that can do them all. */
enum kernel {
    KERNEL_PACKETS = 0,
    KERNEL_STAGED = ARITHMETIC_COUNT,
    KERNEL_PLAN = 2 * ARITHMETIC_COUNT,
    KERNEL_QUICK_PACKETS = 3 * ARITHMETIC_COUNT, /* only on a GPU, like the next five */
    KERNEL_QUICK_BATCH = KERNEL_QUICK_PACKETS + QUICK_COUNT,
    KERNEL_QUICK_STAGED = KERNEL_QUICK_BATCH + QUICK_COUNT,
    KERNEL_QUICK_RAGGED = KERNEL_QUICK_STAGED + QUICK_COUNT,
    KERNEL_QUICK_TRACED = KERNEL_QUICK_RAGGED + QUICK_COUNT,
    KERNEL_QUICK_TRACED_RAGGED = KERNEL_QUICK_TRACED + QUICK_COUNT,
    KERNEL_NVLS = KERNEL_QUICK_TRACED_RAGGED + QUICK_COUNT, /* the plan executor, for multicast plans */
    KERNEL_BATCH = KERNEL_NVLS + NVLS_COUNT,
    KERNEL_MESSAGES,
    KERNEL_TRACED_MESSAGES,
    KERNEL_MANY_MESSAGES,
    KERNEL_UPLOAD,
    KERNEL_PARCELS,
    KERNEL_NVLS_PROBE,
    KERNEL_CLOCK, /* only on a GPU; its argument is the address of a word for the time */
    KERNEL_COUNT
};

struct context {
    struct state *state;
    char *heap; /* this rank's */
    struct layout layout;
    int32_t rank, size; /* in the domain */
    int32_t max_blocks;
    uint32_t serial;         /* tells it from the state's other owners */
    struct trace_bank trace; /* with no memory while tracing is off */
};

/* For a collective that only moves bytes. */
enum { OP_COPY = OP_COUNT };

/* A plan's floating average, whose sources are halved as its program says; and a step of it that does not divide. */
enum { OP_FLOAT_AVG = OP_COPY + 1, OP_PARTIAL_AVG };

/* All ones is a NaN in every floating type but those of FNUZ. */
enum { POISON = 0xff, FNUZ_POISON = 0x80 };

/* What a failure does to the receive buffer. */
struct poison {
    uint64_t bytes : 48;
    uint64_t value : 8;      /* of each */
    uint64_t spares_own : 1; /* this rank's slice is input that the call leaves as it is */
};

struct work {
    struct signature signature;
    const char *send;
    char *recv;
    struct poison poison;
    uint64_t scale; /* the element, or its address */
    struct route route;
    uint32_t piece, pieces, row; /* as in struct schedule */
    uint8_t type, op;
    uint8_t small, scale_is_address;
};

struct packets_arguments {
    struct context context;
    struct work work;
};

/* Each call goes to one block. Its `piece` is its whole slice. */
struct batch_arguments {
    struct context context;
    uint32_t count;
    struct work works[MAX_BATCH];
};

/* A registered buffer, as each rank has mapped it. */
struct offer {
    uint32_t slot;
    uint64_t generation; /* the offer stands while this equals the slot's in the state */
    uint64_t addresses[MAX_RANKS];
};

struct staged_arguments {
    struct context context;
    struct work work;

    /* If this rank's buffers are registered: the route to take if the peers' turn out to be too. */
    uint32_t offers;
    uint32_t direct_piece, direct_pieces;
    struct route direct;
    struct offer send, recv;
};

/* The ranks with which a domain's first trades signals (kernels/prims/remote.h). */
struct meeting {
    uint16_t stages; /* 0 if the call needs none */
    uint16_t to[MEETING_STAGES], from[MEETING_STAGES];
};

struct plan_arguments {
    struct context context;
    struct signature signature;
    const char *send;
    char *recv;
    struct poison poison;
    uint64_t scale;        /* this rank's factor, or its address */
    uint64_t slice, chunk; /* bytes */
    struct program program;
    uint32_t instances;              /* teams that run each of its blocks */
    uint32_t piece, rounds;          /* as in struct schedule */
    uint32_t messages;               /* no channel carries more */
    uint32_t channels, scratch;      /* of each team */
    uint32_t slots, slot_bytes, row; /* slots of a channel, bytes in a slot, and in each of its pieces */
    uint32_t scratch_offset;         /* in the staging half */
    float divisor;                   /* of a floating average's last step */
    uint8_t type, op;
    uint8_t packets, scale_is_address;
    uint8_t aligned; /* every piece of the user's buffers begins at a multiple of 16 */
    uint64_t stamp;  /* a hash of the signature */
    struct remote remote;
    struct meeting meeting;

    /* For a multicast plan. */
    uint32_t switch_type; /* a tutti_switch_type */
    char *window;         /* this rank's copy */
    tutti_multicast multicast;
};

struct nvls_probe_arguments {
    struct context context;
    tutti_multicast multicast;
    uint32_t offset, bytes; /* in the window: this rank's floats to sum */
};

enum { MAX_FLOWS = 2 * MAX_RANKS, MAX_MESSAGES = MAX_FLOWS, NO_PARTNER = 0xff };

/* Bits beside a message's tutti_type. */
enum { MESSAGE_UNTYPED = 0x10, MESSAGE_OF_COLLECTIVE = 0x20 };

struct message {
    char *buffer;
    uint64_t bytes : 48;
    uint64_t type : 6;
    uint64_t poisoned : 1, fnuz : 1; /* a failure fills it, and with that kind of NaN */
    uint64_t partner : 8; /* of a receive in place, the flow whose one send must read first; see also the parcels' */
};

/* The messages to one peer, or those from it, in order. They end where the next flow's begin. The receives from this
 * rank itself have no flow, and are the first of all messages. */
struct flow {
    uint16_t first_low, first_high; /* in the messages */
    uint16_t peer;                  /* see FAR */
    uint16_t berth;                 /* how many flows of its direction before it have a wide message (far_lanes.h) */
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
    bool greeted;    /* the empty piece that begins a wide message has moved (far_lanes.h) */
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
    const struct watch *watch; /* in a graph, whose replays the host cannot check for peers that are gone; or NULL */
    uint8_t calls;             /* 1 if the messages are part of a collective */
    uint8_t opens, closes;     /* 1 in the first and in the last of its launches */
    uint8_t packs;             /* 1 if one of them goes as packets */
    uint32_t sends, receives;  /* flows */
    uint32_t message_count;
    uint32_t longest;       /* no piece is longer */
    uint32_t wide_slots[2]; /* the size of those that receives have borrowed, and sends */
    struct message *table;  /* then come the flows, */
    struct cursor *cursors; /* and for several pages, these */
    struct flow flows[MAX_FLOWS + 1];
    struct message messages[MAX_MESSAGES];
};

enum { UPLOAD_ENTRIES = 248 };

/* Copies a part of such a table. Carrying it as arguments lets a graph own it. */
struct upload_arguments {
    struct context context;
    struct message *to;
    uint32_t count, messages; /* the first entries are messages, and the rest are the bytes of flows */
    struct message entries[UPLOAD_ENTRIES];
};

enum { MAX_PARCELS = 2 * MAX_QUICK_RANKS };

/* The `partner` of a send to oneself is its receive. */
struct parcels_arguments {
    struct context context;
    struct signature signature; /* as above, like the next two */
    const struct watch *watch;
    uint8_t calls;
    uint8_t sends, count; /* the sends come first */
    uint8_t lane_shift;   /* each message has 2 to this power teams */
    uint8_t peers[MAX_PARCELS];
    struct message messages[MAX_PARCELS];
};

static_assert(sizeof(struct batch_arguments) <= 4096 && sizeof(struct messages_arguments) <= 4096 &&
                  sizeof(struct upload_arguments) <= 4096,
              "not every GPU takes more than 4 KiB of arguments");

#endif
