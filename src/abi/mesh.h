/* The arguments of the mesh's kernels.
 *
 * A mesh algorithm is up to three stages, with a hop between each two. The user's buffers are cut into a slice for each
 * rank, and a stage says for which ranks this one takes in a slice, and what it does with them. */
#ifndef TUTTI_ABI_MESH_H
#define TUTTI_ABI_MESH_H

#include "abi/launch.h"

/* A set of ranks is a union of these. In an unrolled kernel's arguments it is a bit for each rank instead. */
enum { OWN = 1, ROOT = 2 /* unless that is this rank */, OTHERS = 4, PEERS = ROOT | OTHERS, ALL = OWN | PEERS };

SHARED_FUNCTION int count_in(uint32_t set, int rank, int size, int root)
{
    const int roots = root != NOBODY && root != rank;
    return (set & OWN ? 1 : 0) + (set & ROOT ? roots : 0) + (set & OTHERS ? size - 1 - roots : 0);
}

enum fold_kind {
    FOLD_NONE, /* each rank's data goes on by itself */
    FOLD_COPY, /* there is one source, and it goes to all targets */
    FOLD_ALL,  /* the reduction of all ranks' data does, in rank order */
};

struct stage {
    uint8_t loads;  /* from that rank's slice of the send buffer */
    uint8_t awaits; /* from that rank */
    uint8_t sends;  /* to it */
    uint8_t stores; /* in its slice of the receive buffer */
    uint8_t fold;   /* between the first two and the last two. It works on this rank's slice */
};

/* What a small call reads comes first, since each line of arguments takes a trip to memory. */
struct work {
    const char *send;
    char *recv;
    struct signature signature;
    struct stage stages[3];
    uint8_t
        regular; /* every slice is aligned to what a thread moves; as packets, they are whole and evenly spaced too */

    /* Slice p begins at p * stride, not counting the rank `skip`. With a stride of 0 all are the same bytes. */
    uint64_t send_stride, recv_stride, slice;
    uint32_t piece;           /* bytes of each slice that a team moves at a time */
    uint32_t row;             /* bytes that a slot keeps for each sender */
    uint32_t slot, slot_step; /* packets begin at slot + (sequence & slot_mask) * slot_step */
    uint8_t slot_mask;
    uint8_t skip, root; /* or NOBODY */
    uint8_t hops, type, op;
    uint8_t short_rank; /* its slice has only `rest` bytes, and those after it none. It may be the size */
    uint8_t scale_is_address : 1;
    uint8_t
        pulls : 1; /* on the CPU: a fold's result is written once, to this rank's slot, and the peers read it there */
    uint8_t returns : 1; /* it pulls, and the result replaces each row that was sent, which its sender takes back */
    uint8_t streams : 1; /* on the CPU: the receive buffer is written with non-temporal stores */
    uint64_t rest;
    uint64_t scale; /* the element, or its address */
    struct poison poison;
};

SHARED_FUNCTION uint32_t slice_number(const struct work *work, int rank)
{
    return rank - (rank > work->skip);
}

SHARED_FUNCTION uint64_t slice_bytes(const struct work *work, int rank)
{
    return rank < work->short_rank ? work->slice : rank == work->short_rank ? work->rest : 0;
}

struct packets_arguments {
    struct context context;
    char *heaps[MAX_UNROLLED_RANKS];
    struct work work;
};

/* Each call goes to one team. */
struct batch_arguments {
    struct context context;
    char *heaps[MAX_UNROLLED_RANKS];
    uint32_t count;
    struct work works[MAX_BATCH];
};
static_assert(sizeof(struct batch_arguments) <= MAX_ARGUMENT_BYTES, "the arguments are too large");

/* A staged call goes in rounds, with a barrier between each two. */
struct rounds {
    uint32_t pieces, last;
    uint32_t hops;
    uint32_t alternates; /* 1: the hops take turns, since each keeps every link busy by itself */
};

SHARED_FUNCTION struct rounds rounds_of(uint32_t pieces, uint32_t hops, uint32_t alternates)
{
    const struct rounds rounds = {pieces, ((pieces - 1) << alternates) + hops, hops, alternates};
    return rounds;
}

/* The piece that has made this many hops when the round begins. It is past the last if there is none. */
SHARED_FUNCTION uint32_t piece_in_round(struct rounds rounds, uint32_t round, uint32_t hops)
{
    return round < hops || (round - hops) & rounds.alternates ? rounds.pieces : (round - hops) >> rounds.alternates;
}

/* The slots that a team fills in a round. */
SHARED_FUNCTION uint32_t slots_in_round(struct rounds rounds)
{
    return rounds.hops > 1 && !rounds.alternates ? 2 : 1;
}

struct staged_work {
    struct work work;
    struct rounds rounds;
    uint16_t stagger; /* nanoseconds between the starts of a block's teams */
    bool direct;
    bool sends; /* it is direct, but its first stage fills slots on some rank */

    /* For an unrolled kernel, the slices as `work` gives them. */
    const char *from[MAX_UNROLLED_RANKS];
    char *to[MAX_UNROLLED_RANKS];
    uint64_t bytes[MAX_UNROLLED_RANKS];
    uint64_t shortest;

    uint64_t piece_bytes, all_bytes; /* of the buffer, with FORM_ROWS: then `work` has the slices of a whole piece */
};

struct staged_arguments {
    struct context context;
    char *heaps[MAX_UNROLLED_RANKS];
    struct staged_work staged;
};

/* A registered buffer, as each rank has mapped it. */
struct offer {
    uint32_t slot;
    uint64_t generation; /* the offer stands while this equals the slot's in the state */
    uint64_t addresses[MAX_RANKS];
};

/* If this rank `offers` its buffers, and all peers turn out to do so too, the call is `direct`: its first stage reads
 * what it awaits from the peers' send buffers. A second reads their receive buffers, unless the first has sent. */
struct direct_arguments {
    struct staged_arguments staged;
    uint32_t offers;
    struct staged_work direct;
    struct offer send, recv;
};

#endif
