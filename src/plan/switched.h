/* An algorithm for NVSwitch's multicast, as one rank runs it. The devices include this header too.
 *
 * Every rank has the same row of chunks in symmetric memory. It copies its input to some of them, runs its steps, and
 * copies others to its output. Steps have levels, and all ranks meet between two levels: so a step may use any rank's
 * chunks, or all ranks' at once through the switch. Level 0 is the copying in, and the last is the copying out. */
#ifndef TUTTI_PLAN_SWITCHED_H
#define TUTTI_PLAN_SWITCHED_H

#include "abi/program.h"

enum {
    SWITCHED_STEPS = 96,
    SWITCHED_TERMS = 512,
    SWITCHED_LEVELS = 8,
    SWITCHED_CHUNKS = 1024,
    SWITCHED_BYTES = 32 << 20, /* of symmetric memory, for the rows of all teams and levels */
    IN_SWITCH = 0xff,          /* as a rank: the sum of all ranks' chunks, or a store to them all */
};

/* The first of a step's consecutive chunks. */
struct switched_term {
    uint16_t chunk, rank;
};

/* It sums its sources, or copies its only one, to its targets. A source IN_SWITCH is always the only one. */
struct switched_step {
    uint16_t first; /* in `terms`; the targets follow the sources */
    uint16_t count;
    uint8_t level, sources, targets, unused;
};

struct switched {
    uint16_t parts;          /* chunks in a call's count */
    uint16_t chunks, levels; /* these three are the same on all ranks */
    uint16_t input, inputs;  /* where the input goes in the row, and its chunks */
    uint16_t output, outputs;
    uint16_t step_count;
    struct switched_step steps[SWITCHED_STEPS];
    struct switched_term terms[SWITCHED_TERMS];
};

SHARED_FUNCTION bool switched_serves(tutti_collective collective)
{
    return collective <= TUTTI_BROADCAST;
}

/* The built-in program of a collective that it serves. */
void switched_generate(tutti_collective collective, int rank, int size, int root, struct switched *program);

/* A program for each rank of a checked plan, with the same steps on data in the same order. Meetings replace its
 * signals and packets. A plan past the limits above gives TUTTI_OK and NULL. The caller frees `*programs`. */
struct plan;
tutti_status switched_compile(const struct plan *plan, struct switched **programs);

#endif
