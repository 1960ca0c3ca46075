/* The arguments of a GPU's quick kernels, which run the mesh's plain sums and copies for up to 8 ranks. They speak the
 * protocols of kernels/mesh/packets.h and kernels/mesh/staged.h, so each rank may choose for itself. But the host has
 * worked out what to do for each rank, and a thread keeps a register for each: that takes a tenth of the instructions.
 */
#ifndef TUTTI_ABI_QUICK_ARGUMENTS_H
#define TUTTI_ABI_QUICK_ARGUMENTS_H

#include "abi/arguments.h"

/* What comes between two hops, or before the first or after the last. Each mask has a bit for each rank's register. */
struct stage {
    uint8_t loads;  /* from that rank's slice of the send buffer */
    uint8_t awaits; /* from that rank */
    uint8_t sends;  /* to it */
    uint8_t stores; /* in its slice of the receive buffer */
    uint8_t blend;  /* what happens between the first two and the last two */
};

enum blend {
    BLEND_NONE,
    BLEND_SPREAD, /* the one register that was filled goes to all */
    BLEND_SUM,    /* their sum does */
};

/* What a small call reads comes first, since each line of arguments takes a trip to memory. */
struct quick_work {
    const char *send;
    char *recv;
    struct signature signature;
    struct stage stages[3];
    uint8_t aligned; /* every slice begins at a multiple of 16; as packets, the call is regular */
    uint64_t send_stride, recv_stride, slice; /* as in struct route, like `skip` and `hops` */
    uint32_t row;
    uint32_t box, box_step, box_mask; /* packets begin at box + (sequence & box_mask) * box_step */
    uint16_t seats;                   /* of packets: the threads of a block that move data */
    uint8_t skip, hops, type, averages;
    uint8_t whole, cut; /* of packets: masks of the ranks with a whole slice, and of the one that has only `rest` */
    uint32_t rest;
    struct poison poison;
};

struct quick_arguments {
    struct context context;
    char *heaps[MAX_QUICK_RANKS];
    struct quick_work work;
};

/* Each call goes to one team. */
struct quick_batch_arguments {
    struct context context;
    char *heaps[MAX_QUICK_RANKS];
    uint32_t count;
    struct quick_work works[MAX_BATCH];
};
static_assert(sizeof(struct quick_batch_arguments) <= 4096, "not every GPU takes more than 4 KiB of arguments");

struct quick_staged_arguments {
    struct quick_arguments quick;
    struct rounds rounds;
    uint32_t stagger;                  /* as in struct schedule */
    const char *from[MAX_QUICK_RANKS]; /* the slices */
    char *to[MAX_QUICK_RANKS];
    uint64_t bytes[MAX_QUICK_RANKS]; /* in each */
    uint64_t shortest;
};

#endif
