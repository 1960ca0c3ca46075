/* What the arguments of all kernels share. Nothing in them changes from one replay of a graph to the next. */
#ifndef TUTTI_ABI_LAUNCH_H
#define TUTTI_ABI_LAUNCH_H

#include "abi/memory.h"
#include "base/trace_format.h"

/* Not every GPU takes more. */
enum { MAX_ARGUMENT_BYTES = 4096 };

/* Above every rank of a domain. */
enum { NOBODY = INT8_MAX };

/* Every kernel's arguments begin with this. */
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

#endif
