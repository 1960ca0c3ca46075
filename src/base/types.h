/* The element types and the operators: one table each, for the host and the devices. */
#ifndef TUTTI_BASE_TYPES_H
#define TUTTI_BASE_TYPES_H

#include <stdbool.h>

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
    X(TUTTI_FLOAT8_E5M2_FNUZ, float8_e5m2fnuz, 1)

enum { TYPE_COUNT = TUTTI_FLOAT8_E5M2_FNUZ + 1 };

/* Every operator that a user creates is this one inside the library. */
enum { OP_SCALED_SUM = TUTTI_AVG + 1, OP_COUNT };

enum { COLLECTIVE_COUNT = TUTTI_RECV + 1 };

static inline bool collective_reduces(tutti_collective collective)
{
    return collective == TUTTI_ALL_REDUCE || collective == TUTTI_REDUCE_SCATTER || collective == TUTTI_REDUCE;
}

static inline bool collective_has_root(tutti_collective collective)
{
    return collective >= TUTTI_BROADCAST && collective <= TUTTI_SCATTER;
}

/* As NCCL's log spells it. */
const char *collective_log_name(tutti_collective collective);

#endif
