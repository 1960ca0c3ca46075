/* The values that the tests feed the library, and with them the reference that judges its results. */
#ifndef TUTTI_TESTS_REFERENCE_H
#define TUTTI_TESTS_REFERENCE_H

#include <stdbool.h>
#include <stdint.h>

#include "collectives/reference_arithmetic.h"

/* The sweeps take all but the FNUZ types, the 16-bit integers and the bitwise operators, which have tests of their own.
 */
enum { TYPE_COUNT = TUTTI_FLOAT8_E5M2 + 1, NO_TYPE = TUTTI_UINT16 + 1 };
enum { OP_COUNT = SCALED_ON_DEVICE + 1 };

size_t reference_width(tutti_type type);
bool reference_is_float(tutti_type type);
const char *reference_op_name(int op);

/* NaN, or all ones for an integer. */
bool reference_is_poison(tutti_type type, uint64_t bits);

/* A rank's element in one column. Columns are of several kinds: any bits, special values, values whose sum is inexact,
 * and values that cancel, so that the order of a sum shows even after rounding to a narrow type. */
uint64_t reference_value(tutti_type type, int rank, uint64_t column);
uint64_t reference_scale(tutti_type type, int rank);

/* Well-mixed bits that depend on both numbers. */
uint64_t mix(uint64_t a, uint64_t b);

#endif
