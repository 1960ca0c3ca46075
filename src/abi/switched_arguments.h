/* What the host hands to the kernel of kernels/plan/switched.h. */
#ifndef TUTTI_ABI_SWITCHED_ARGUMENTS_H
#define TUTTI_ABI_SWITCHED_ARGUMENTS_H

#include "abi/arguments.h"
#include "plan/switched.h"
#include "tutti_device/multicast.h"

struct switched_arguments {
    struct context context;
    struct signature signature;
    const char *send;
    char *recv;
    struct poison poison;
    uint64_t slice, chunk;  /* bytes */
    uint32_t piece, pieces; /* as in struct schedule */
    uint32_t type;          /* a tutti_switch_type */
    uint32_t trial;         /* not 0: it is no call, and only does level 1, without waiting for anyone */
    char *rows;             /* this rank's */
    tutti_multicast multicast;
    struct switched program;
};

static_assert(sizeof(struct switched_arguments) <= 4096, "not every GPU takes more than 4 KiB of arguments");

#endif
