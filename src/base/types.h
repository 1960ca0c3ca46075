/* The element types, the operators and the collectives: one table each, for the host and the devices. */
#ifndef TUTTI_BASE_TYPES_H
#define TUTTI_BASE_TYPES_H

#include <stdbool.h>

#include "base/arithmetic.h"
#include "tutti.h"

/* X(constant, name, bytes) */
#define FOR_EACH_TYPE(X)                          \
    X(TUTTI_INT8, int8, 1)                        \
    X(TUTTI_UINT8, uint8, 1)                      \
    X(TUTTI_INT32, int32, 4)                      \
    X(TUTTI_UINT32, uint32, 4)                    \
    X(TUTTI_INT64, int64, 8)                      \
    X(TUTTI_UINT64, uint64, 8)                    \
    X(TUTTI_FLOAT16, float16, 2)                  \
    X(TUTTI_FLOAT32, float32, 4)                  \
    X(TUTTI_FLOAT64, float64, 8)                  \
    X(TUTTI_BFLOAT16, bfloat16, 2)                \
    X(TUTTI_FLOAT8_E4M3, float8_e4m3, 1)          \
    X(TUTTI_FLOAT8_E5M2, float8_e5m2, 1)          \
    X(TUTTI_FLOAT8_E4M3_FNUZ, float8_e4m3fnuz, 1) \
    X(TUTTI_FLOAT8_E5M2_FNUZ, float8_e5m2fnuz, 1) \
    X(TUTTI_INT16, int16, 2)                      \
    X(TUTTI_UINT16, uint16, 2)

enum { TYPE_COUNT = TUTTI_UINT16 + 1 };

SHARED_FUNCTION bool type_is_float(int type)
{
    return type >= TUTTI_FLOAT16 && type <= TUTTI_FLOAT8_E5M2_FNUZ;
}

SHARED_FUNCTION bool type_is_fnuz(int type)
{
    return type == TUTTI_FLOAT8_E4M3_FNUZ || type == TUTTI_FLOAT8_E5M2_FNUZ;
}

/* Every operator that a user creates is this one inside the library. */
enum { OP_SCALED_SUM = TUTTI_XOR + 1, OP_COUNT };

/* Kernels run these on TUTTI_UINT8, whatever the call's type. */
SHARED_FUNCTION bool op_is_bitwise(int op)
{
    return op >= TUTTI_AND && op <= TUTTI_XOR;
}

/* Which ranks use a buffer of a call, and whether it holds the call's count once or for each rank. */
enum { BUFFER_NONE = 0, BUFFER_ALL = 1, BUFFER_ROOT = 2, BUFFER_SLICED = 4 };

enum collective_kind {
    CALL_NONE,
    CALL_COPY,
    CALL_REDUCTION,
    CALL_BARRIER,
    CALL_UNEVEN, /* it has a count and an offset for each rank */
    CALL_P2P,    /* only one peer takes part */
    CALL_FUSED,  /* the name of an all-reduce with an epilogue. Its signature has the hidden size for a root */
    CALL_MOE,    /* its root is its exchange's number times MOE_MAX_SLOTS, plus its slot */
};

enum { MOE_MAX_SLOTS = 8 };

/* X(constant, name, name in NCCL's log, kind, send buffer, receive buffer) */
// clang-format off
#define FOR_EACH_COLLECTIVE(X)                                                                                         \
    X(TUTTI_ALL_REDUCE,     all_reduce,     AllReduce,     CALL_REDUCTION, BUFFER_ALL,  BUFFER_ALL)                    \
    X(TUTTI_ALL_GATHER,     all_gather,     AllGather,     CALL_COPY,      BUFFER_ALL,  BUFFER_ALL | BUFFER_SLICED)    \
    X(TUTTI_REDUCE_SCATTER, reduce_scatter, ReduceScatter, CALL_REDUCTION, BUFFER_ALL | BUFFER_SLICED, BUFFER_ALL)     \
    X(TUTTI_BROADCAST,      broadcast,      Broadcast,     CALL_COPY,      BUFFER_ROOT, BUFFER_ALL)                    \
    X(TUTTI_REDUCE,         reduce,         Reduce,        CALL_REDUCTION, BUFFER_ALL,  BUFFER_ROOT)                   \
    X(TUTTI_GATHER,         gather,         Gather,        CALL_COPY,      BUFFER_ALL,  BUFFER_ROOT | BUFFER_SLICED)   \
    X(TUTTI_SCATTER,        scatter,        Scatter,       CALL_COPY,      BUFFER_ROOT | BUFFER_SLICED, BUFFER_ALL)    \
    X(TUTTI_ALL_TO_ALL,     all_to_all,     AlltoAll,      CALL_COPY,      BUFFER_ALL | BUFFER_SLICED,                 \
                                                                           BUFFER_ALL | BUFFER_SLICED)                 \
    X(TUTTI_ALL_TO_ALL_V,   all_to_all_v,   AlltoAllv,     CALL_UNEVEN,    BUFFER_ALL,  BUFFER_ALL)                    \
    X(TUTTI_BARRIER,        barrier,        Barrier,       CALL_BARRIER,   BUFFER_NONE, BUFFER_NONE)                   \
    X(TUTTI_SEND,           send,           Send,          CALL_P2P,       BUFFER_ALL,  BUFFER_NONE)                   \
    X(TUTTI_RECV,           recv,           Recv,          CALL_P2P,       BUFFER_NONE, BUFFER_ALL)                    \
    X(TUTTI_ALL_REDUCE_RMS_NORM, all_reduce_rms_norm, AllReduce, CALL_FUSED, BUFFER_ALL, BUFFER_ALL)                       \
    X(TUTTI_MOE_DISPATCH,   moe_dispatch,   MoeDispatch,   CALL_MOE,       BUFFER_ALL,  BUFFER_ALL)                    \
    X(TUTTI_MOE_COMBINE,    moe_combine,    MoeCombine,    CALL_MOE,       BUFFER_ALL,  BUFFER_ALL)
// clang-format on

#define COLLECTIVE_ROW_NUMBER(constant, ...) ROW_OF_##constant,
enum { FOR_EACH_COLLECTIVE(COLLECTIVE_ROW_NUMBER) COLLECTIVE_COUNT };

struct collective_traits {
    uint8_t kind, send, recv;
};

/* Zeros for a number that is no collective. It is a switch, because a kernel cannot read the host's arrays. */
SHARED_FUNCTION struct collective_traits collective_traits_of(int collective)
{
    unsigned packed = 0;
#define COLLECTIVE_CASE(constant, name, in_log, kind, send, recv) \
    case constant:                                                \
        packed = (kind) | (send) << 8 | (recv) << 16;             \
        break;
    switch (collective) {
        FOR_EACH_COLLECTIVE(COLLECTIVE_CASE)
    default:
        break;
    }
#undef COLLECTIVE_CASE
    struct collective_traits traits = {(uint8_t)packed, (uint8_t)(packed >> 8), (uint8_t)(packed >> 16)};
    return traits;
}

SHARED_FUNCTION bool collective_reduces(int collective)
{
    return collective_traits_of(collective).kind == CALL_REDUCTION;
}

SHARED_FUNCTION bool collective_is_p2p(int collective)
{
    return collective_traits_of(collective).kind == CALL_P2P;
}

SHARED_FUNCTION bool collective_is_uneven(int collective)
{
    return collective_traits_of(collective).kind == CALL_UNEVEN;
}

SHARED_FUNCTION bool collective_is_moe(int collective)
{
    return collective_traits_of(collective).kind == CALL_MOE;
}

SHARED_FUNCTION bool collective_has_root(int collective)
{
    return (collective_traits_of(collective).send | collective_traits_of(collective).recv) & BUFFER_ROOT;
}

SHARED_FUNCTION bool input_is_sliced(int collective)
{
    return collective_traits_of(collective).send & BUFFER_SLICED;
}

SHARED_FUNCTION bool output_is_sliced(int collective)
{
    return collective_traits_of(collective).recv & BUFFER_SLICED;
}

/* How many times the call's count its larger buffer holds. */
SHARED_FUNCTION uint64_t slices_of(int collective, int ranks)
{
    return input_is_sliced(collective) || output_is_sliced(collective) ? (uint64_t)ranks : 1;
}

/* As NCCL's log spells it. */
const char *collective_log_name(tutti_collective collective);

#endif
