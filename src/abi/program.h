/* One rank's part of a direct plan, as the executor reads it. The devices include this header too. */
#ifndef TUTTI_ABI_PROGRAM_H
#define TUTTI_ABI_PROGRAM_H

#include <stdalign.h>
#include <stdbool.h>

#include "abi/layout.h"
#include "base/types.h"

/* What a step's source or target is. A direct plan has only the first four, and signals as barriers. */
enum plan_place {
    PLACE_INPUT,
    PLACE_OUTPUT,
    PLACE_SCRATCH,
    PLACE_CHANNEL, /* the next message from or to a rank */
    PLACE_PACKETS, /* scratch that is written once, and whose readers wait for that */
    PLACE_SIGNAL,  /* a counting semaphore: no data */
    PLACE_STEP,    /* as a source, the end of a step of the same rank: no data */
    PLACE_COUNT,
    PLACE_REMOTE = PLACE_COUNT, /* only in a program: a channel from or to another domain */
};

enum {
    CHANNEL_SLOTS = 2,
    MAX_CHANNELS = 4096,           /* of all of a launch's teams together */
    MAX_TERMS = 2 * MAX_RANKS + 4, /* the top of a tree takes from, and gives to, its domain and two children */
    MAX_JOINED_STEPS = 32,         /* that signal together; they have at most MAX_TERMS terms */
    MESSAGE_COUNT_BITS = 27,       /* hold the number of a call's messages on one channel */
    PROGRAM_ALIGNMENT = 256,       /* longer than a cache line, so that a GPU holds nothing stale of a new program */
};

/* In a multicast plan, as an operand's rank. Scratch of every rank is, as a step's only source, the sum that the switch
 * makes of them all, and as a target, a store to them all. A signal from every rank is a barrier. */
enum { EVERY_RANK = MAX_RANKS };

enum { MULTICAST_WINDOW_BYTES = 32 << 20 }; /* for the scratch of all of a launch's teams */

/* What the cost model and the executor need to know of a direct plan. It is the same on all ranks. */
struct outline {
    uint32_t blocks, chunks, scratch;
    uint32_t channels;          /* of a block. On each, a rank has at most one sender and one receiver */
    uint32_t local_channels;    /* if not 0: the first so many stay in the domain, and the rest leave it */
    uint32_t depth, width;      /* the most messages on a channel, or barriers; the most chunks in a message */
    uint32_t hops, remote_hops; /* on the longest path: all, and those between domains */
    uint32_t steps, signals;    /* of a block: all, and those that signal. These and the rest are of a busy rank */
    uint32_t stored;            /* chunks */
    uint32_t sent, remote_sent; /* or received, if that is more */
    uint32_t far_sent;          /* to the other parts of its domain, evenly */
    bool spreads;               /* a rank sends evenly to all of its domain */
    bool is_chain;              /* data flows one way, so a round need not wait for the one before to end */
    bool marks_partials;        /* even its copies say what their source holds, so partial results may be wider */
};

/* The heap and the network's window each have their own slots and counts, so the two kinds can share numbers. */
SHARED_FUNCTION uint32_t outline_slot_channels(const struct outline *outline)
{
    return (uint32_t)greatest(outline->local_channels, outline->channels - outline->local_channels);
}

struct term {
    alignas(16) uint32_t index; /* a slice of a user's buffer, a chunk of scratch, or a channel */
    uint32_t part;
    uint16_t message, messages; /* a message's or a barrier's place in a round, and their number */
    uint16_t peer;              /* a rank of the plan; later, as program_map_ranks() says */
    uint8_t place;
    uint8_t is_target : 1;
    uint8_t is_root : 1;  /* the peer is the program's `root`, so that calls with different roots can share the code */
    uint8_t halvings : 4; /* a floating average divides this source by 2 so many times */
    uint8_t is_partial : 1; /* it holds the inputs of several ranks, but not of all */
};

/* One with no sources ends its block. */
struct instruction {
    alignas(16) uint32_t first; /* among its block's terms */
    uint32_t part;
    uint32_t count : 24;
    uint32_t ahead : 8; /* staged, it leaves its signals to the step that lies so far ahead */
    uint8_t behind;     /* and that one signals for so many terms before its own */
    uint8_t sources, targets;
    uint8_t reads_input : 1, writes_output : 1, completes : 1, halves : 1;
    uint8_t remote_sources : 1, remote_targets : 1, uses_switch : 1;
};

/* Every block has room for as many instructions, and as many terms, as the longest. All instructions come first. */
struct program {
    uint32_t offset; /* in the heap */
    uint32_t blocks, instructions, terms;
    uint32_t root;
};

/* In a floating average, a partial result is its inputs' sum divided by the least power of two at or above their
 * number. So it is about as large as they are, and has the bits that a sum would have. This gives the exponent. */
SHARED_FUNCTION uint32_t average_exponent(uint32_t ranks)
{
    uint32_t exponent = 0;
    while (1U << exponent < ranks)
        exponent++;
    return exponent;
}

SHARED_FUNCTION uint64_t program_bytes(struct program program)
{
    return program.blocks * (program.instructions * sizeof(struct instruction) + program.terms * sizeof(struct term));
}

/* Chunks begin on a cache line, or on a vector if they are small. So the last ones of a slice may be short or empty. */
SHARED_FUNCTION uint64_t chunk_bytes(uint64_t slice, uint32_t chunks)
{
    uint64_t bytes = divide_up(slice, chunks);
    return round_up(bytes, bytes > 2 * KIB ? 128 : 16);
}

#endif
