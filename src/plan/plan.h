/* The plan form: an algorithm as data. Each rank has blocks, which run side by side, and a block is a list of steps.
 * A step waits until its sources are ready, reduces them (one source is a copy), and puts the result in its targets.
 *
 * Buffers are cut into equal chunks. A *direct* plan is one that the executor runs as it is: a step touches only its
 * own rank's buffers and channels, never writes the input, and needs nothing from another block of its rank. Generators
 * make direct plans, and plan/lower.h turns any other into one.
 *
 * A *multicast* plan is a direct plan for NVLS. A rank has one block, and no channels. Its scratch lies in the
 * multicast window, so a step may touch any rank's, or as one operand that of EVERY_RANK. Only barriers order its
 * steps: those between two barriers may run at the same time.
 *
 * A plan owns its arrays and its path, until plan_clear(). */
#ifndef TUTTI_PLAN_PLAN_H
#define TUTTI_PLAN_PLAN_H

#include "abi/program.h"
#include "base/error.h"

enum {
    PLAN_FORM_VERSION = 1, /* of our own JSON */

    PLAN_MAX_FILE_BYTES = 64 << 20,
    PLAN_MAX_NESTING = 32,
    PLAN_MAX_RANKS = 1024,
    PLAN_MAX_STEPS = 1 << 20,
    PLAN_MAX_OPERANDS = 1 << 22,
    PLAN_MAX_CHUNKS = 1 << 23, /* in all buffers of all ranks */
    PLAN_MAX_WORK = 1 << 24,   /* chunks that all steps read and write */
    PLAN_NAME_BYTES = 256,

    /* A few digits can name millions of chunks, and the checker follows each. So a file's chunks are also limited to so
     * many for each of its bytes, unless they are few. Bruck's reduce-scatter on 1024 ranks has 3. */
    PLAN_CHUNKS_PER_BYTE = 4,
    PLAN_FEW_CHUNKS = 1 << 20,
};

/* `rank` is the owner of a buffer, or the other end of a channel or a signal. PLACE_STEP has a block's id there. */
struct plan_operand {
    enum plan_place place;
    int rank;
    uint32_t index;
    uint32_t ranks; /* of a source that a direct plan reduces: how many ranks' inputs it holds */
};

enum step_flag {
    STEP_COMPLETES = 1, /* in a direct plan: its reduction is the one that takes in the last rank */
    STEP_RELAXED = 2,   /* its signals and waits do not make data visible */
    STEP_LOOSE = 4,     /* only a STEP_SYNCS orders it with its block's signals and waits */
    STEP_SYNCS = 8,
    STEP_DEFERS = 16, /* in a direct plan: its messages and credits go with those of the next step */
};

struct plan_step {
    uint32_t first, sources, targets; /* in `operands`; the targets follow the sources */
    uint32_t count;                   /* consecutive chunks */
    uint32_t part;                    /* in a direct plan: which chunk of its slice the data is */
    uint32_t ranks;                   /* in a direct plan: if not 0, its result counts as this many ranks' inputs, and
                                       * that and its sources' numbers are only upper bounds */
    uint32_t number, line;            /* as its file has them */
    uint32_t flags;
};

struct plan_block {
    int rank, id;
    uint32_t first, count; /* in `steps` */
};

enum { NO_COLLECTIVE = -1, UNKNOWN_ROOT = -1 };

struct plan {
    char name[PLAN_NAME_BYTES];
    char *path;        /* for messages, or NULL */
    int collective;    /* a tutti_collective, or NO_COLLECTIVE for a file whose own has no definition */
    char unknown[44];  /* then its name */
    uint32_t line;     /* of its file's heading, for faults of the whole */
    size_t file_bytes; /* 0 if it has no file */
    int ranks, root;
    uint32_t chunks;   /* in a call's count; a buffer with a slice for each rank has `ranks` times as many */
    uint32_t scratch;  /* chunks */
    uint32_t fineness; /* if above 1, how many of its chunks make one of its file's */
    uint32_t slots;    /* messages that a channel holds before its sender must wait */
    bool in_place, out_of_place;
    bool packets;      /* its file prefers that protocol */
    bool needs_switch; /* it reduces or multicasts in a switch */
    bool ranks_differ; /* once it is lowered: they reduce one chunk in different orders */
    bool direct;       /* the executor can run it as it is, and it has an outline */
    bool multicast;
    uint64_t min_bytes, max_bytes; /* of the larger buffer, inclusive */
    struct outline outline;

    struct plan_block *blocks;
    struct plan_step *steps;
    struct plan_operand *operands;
    uint32_t block_count, step_count, operand_count;
    bool overflowed; /* memory or a limit ran out while it was built, and the rest was dropped */
};

/* An empty direct plan, for calls of any size, in place or not. Any other plan starts from zeros. */
void plan_start_direct(struct plan *plan, const char *name, int collective, int ranks, int root,
                       struct outline outline);

/* These add to the latest block or step. A step's sources come before its targets. */
void plan_add_block(struct plan *plan, int rank, int id);
void plan_add_step(struct plan *plan, struct plan_step step);
void plan_add_operand(struct plan *plan, bool is_source, enum plan_place place, int rank, uint32_t index);
#define plan_from(plan, ...) plan_add_operand(plan, true, __VA_ARGS__)
#define plan_to(plan, ...) plan_add_operand(plan, false, __VA_ARGS__)

/* Steps of a multicast plan: one that copies the rank's own chunks, and one that waits for all ranks to reach it. */
void plan_add_copy(struct plan *plan, uint32_t count, enum plan_place from, uint32_t source, enum plan_place to,
                   uint32_t target);
void plan_add_barrier(struct plan *plan);

/* The latest source holds so many ranks' inputs, and not one rank's. */
void plan_holding(struct plan *plan, uint32_t ranks);

/* Orders the blocks by rank and id, and refuses a plan that overflowed. */
tutti_status plan_finish(struct plan *plan);

/* Frees what it holds, and leaves zeros. */
void plan_clear(struct plan *plan);

const struct plan_block *plan_find_block(const struct plan *plan, int rank, int id);

/* Of the input, the output, the scratch or the packets. */
uint64_t plan_buffer_chunks(const struct plan *plan, enum plan_place place);

/* Those four, laid end to end. In place, the smaller of the user's buffers is the rank's slice of the larger. */
uint64_t plan_buffer_start(const struct plan *plan, enum plan_place place, int rank, bool in_place);
uint64_t plan_chunks_per_rank(const struct plan *plan, bool in_place);

/* Raises the outline's traffic to that of the busiest of a direct plan's ranks. The ranks from `first` up to `end`
 * are its domain. */
void plan_measure(const struct plan *plan, int first, int end, struct outline *outline);

/* Equal for plans that run alike and serve the same calls. */
uint64_t plan_hash(const struct plan *plan);
uint64_t hash_mix(uint64_t hash, uint64_t value);

/* Letter case and underscores aside. NO_COLLECTIVE for any other word. */
int collective_named(const char *name);
void plan_name_collective(struct plan *plan, const char *name);

const char *place_name(enum plan_place place);

/* How every message names a step. */
#define STEP_FORMAT "rank %d, block %d, step %u"

/* Formats a fault as "FILE:LINE: ...". A line of 0 is left out. Returns TUTTI_ERROR_USAGE. */
__attribute__((cold, format(printf, 3, 4))) tutti_status plan_fail(const struct plan *plan, uint32_t line,
                                                                   const char *format, ...);

static inline bool place_holds_data(enum plan_place place)
{
    return place <= PLACE_PACKETS;
}

#endif
