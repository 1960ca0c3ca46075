/* The arguments of the plan executor. */
#ifndef TUTTI_ABI_PLAN_H
#define TUTTI_ABI_PLAN_H

#include "abi/launch.h"
#include "abi/remote.h"
#include "tutti_device/multicast.h"

/* The ranks with which a domain's first trades signals (kernels/prims/remote.h). */
struct domain_barrier {
    uint16_t stages; /* 0 if the call needs none */
    uint16_t to[BARRIER_STAGES], from[BARRIER_STAGES];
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
    uint32_t piece, rounds;          /* the piece and pieces of struct choice */
    uint32_t messages;               /* no channel carries more */
    uint32_t channels, scratch;      /* of each team */
    uint32_t slots, slot_bytes, row; /* slots of a channel, bytes in a slot, and in each of its pieces */
    uint32_t scratch_offset;         /* in the staging half */
    float divisor;                   /* of a floating average's last step */
    uint8_t type, op;
    uint8_t packets, scale_is_address;
    uint8_t widens;  /* partial results of 8-bit floats are bfloat16, and take two pieces */
    uint8_t aligned; /* every piece of the user's buffers begins at a multiple of 16 */
    uint64_t stamp;  /* a hash of the signature */
    struct remote remote;
    struct domain_barrier domain_barrier;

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

#endif
