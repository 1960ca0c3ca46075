/* A step as a team sees it in one round: its operands, with their addresses, and the move between them.
 *
 * The executor is specialised by a `switch_type`, which on a GPU is a constant of the kernel: NO_MULTICAST for ordinary
 * plans, and for a multicast plan (plan/plan.h) the tutti_switch_type in which the switch sums. */
#ifndef TUTTI_KERNELS_PLAN_OPERAND_H
#define TUTTI_KERNELS_PLAN_OPERAND_H

#include "kernels/prims/moves.h"

enum { NO_MULTICAST = 0 };

/* A term (abi/program.h), for one team and one round. */
struct operand {
    char *address;
    uint32_t message : MESSAGE_COUNT_BITS; /* a channel's, from the start of the call */
    uint32_t halvings : 4;                 /* as in struct term */
    uint32_t is_wide : 1;                  /* bfloat16 in place of an 8-bit float */
    uint32_t channel : 12;                 /* among all of the launch's */
    uint32_t peer : 15;
    uint32_t place : 3;
    uint32_t is_target : 1;
    uint32_t is_reused : 1; /* a later message of the call needs its slot */
};
static_assert(MAX_CHANNELS <= 1 << 12 && MAX_COMM_RANKS <= 1 << 15 && PLACE_REMOTE < 1 << 3,
              "an operand is too narrow");

/* What one step does with a piece of each of its chunks. */
struct move {
    const struct operand *operands; /* the sources, and then the targets */
    int sources, targets;
    uint32_t bytes, count;
    int op; /* OP_COPY for one source that is not scaled */
    int switch_type;
    bool uses_switch; /* it has a multicast operand */
    bool in_window;   /* it touches only the multicast window, whose pieces are all aligned */
};

/* From an operand's piece of one chunk to that of the next. */
DEVICE uint64_t stride_of(const struct plan_arguments *arguments, const struct operand *operand)
{
    return operand->place <= PLACE_OUTPUT    ? arguments->slice
           : operand->place == PLACE_CHANNEL ? arguments->row
                                             : arguments->piece;
}

/* Whether it takes or makes a partial result of 8-bit floats. */
DEVICE bool is_widening(const struct plan_arguments *arguments, const struct move *move)
{
    return arguments->widens && (move->sources > 1 || move->operands->is_wide);
}

DEVICE bool is_multicast(const struct move *move, const struct operand *operand)
{
    return move->switch_type != NO_MULTICAST && operand->peer == EVERY_RANK;
}

/* A multicast operand's addresses are those of this rank's copy. Pieces there are padded to whole vectors. */
DEVICE uint64_t multicast_offset(const struct plan_arguments *arguments, const char *address)
{
    return (uint64_t)(address - arguments->window);
}

#endif
