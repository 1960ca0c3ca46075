/* What each benchmarked collective moves: how a size becomes counts, where a rank's buffers lie, and where every
 * element of its result comes from. Pure arithmetic, in elements unless it says bytes. */
#ifndef TUTTI_CLI_BENCH_COLLECTIVE_H
#define TUTTI_CLI_BENCH_COLLECTIVE_H

#include <stdbool.h>
#include <stddef.h>

#include "tutti.h"

/* `all` stands for the types and operators that NCCL has. The others are only taken by name. */
enum { BENCH_TYPES = TUTTI_FLOAT8_E5M2 + 1 };

/* Tutti's operators, up to the average, then a sum in which each rank's values are scaled. */
enum { OP_MULSUM = TUTTI_AVG + 1, BENCH_OPS, OP_NONE = BENCH_OPS };
enum { OP_AND = OP_NONE + 1, OP_OR, OP_XOR };

/* For any operator but OP_MULSUM. */
static inline tutti_op library_op(int op)
{
    return op >= OP_AND ? op - OP_AND + TUTTI_AND : op;
}

enum trait {
    WIDE_SEND = 1, /* the input has a part for every rank */
    WIDE_RECV = 2, /* the output has a part from every rank */
    REDUCES = 4,
    FROM_ROOT = 8,
    TO_ROOT = 16,
    HYPERCUBE = 32,   /* an all-gather made of sends and receives, in log2(ranks) steps */
    ROUND_TRIP = 64,  /* MoE's dispatch and combine, which give a rank its own input back */
    IN_TOKENS = 128,  /* its count is whole rows */
    NORMALIZES = 256, /* the input is `x`, and the output the residual. In place there is none */
};

struct collective {
    const char *name;
    tutti_collective kind;
    unsigned traits;
};

/* Dies if there is none of that name. */
const struct collective *collective_find(const char *name);

/* One row of the table, out of place or in place. */
struct problem {
    const struct collective *collective;
    int ranks;
    tutti_type type;
    int op;   /* OP_NONE unless it reduces */
    int root; /* -1 unless it has one */
    bool in_place;
    double spread; /* of the shares of alltoallv: 0 makes them equal, and 1 proportional to the distance */
    size_t row;    /* elements in a token */
    size_t count;  /* as the call takes it */
    size_t span;   /* the larger of input and output */
};

void problem_set_size(struct problem *problem, size_t bytes, bool odd);

static inline bool problem_has(const struct problem *problem, unsigned traits)
{
    return (problem->collective->traits & traits) != 0;
}

/* Where a rank's input and output start within the span, which they share in place. */
size_t problem_input_at(const struct problem *problem, int rank);
size_t problem_output_at(const struct problem *problem, int rank);
size_t problem_input_count(const struct problem *problem);

/* What one rank sends to another in an all-to-all. A rank's shares lie side by side, in rank order. */
size_t problem_share(const struct problem *problem, int from, int to);

enum { ALL_RANKS = -1 };

/* A stretch of the output. */
struct piece {
    size_t count;
    int source;       /* a rank, or ALL_RANKS for their reduction */
    size_t source_at; /* in the source's input */
};

/* Lists a rank's output from its start, and returns the number of pieces: at most one for each rank. */
int problem_output(const struct problem *problem, int rank, struct piece *pieces);

/* Divided by the time, these give nccl-tests' algorithm and bus bandwidths. */
double problem_algorithm_bytes(const struct problem *problem);
double problem_bus_bytes(const struct problem *problem);

#endif
