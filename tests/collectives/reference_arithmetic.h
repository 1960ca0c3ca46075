/* The arithmetic that tutti.h promises. It is written from that text, one
 * element at a time, and shares nothing with the library. An element travels as the low bits of a uint64_t. */
#ifndef TUTTI_TESTS_COLLECTIVES_REFERENCE_ARITHMETIC_H
#define TUTTI_TESTS_COLLECTIVES_REFERENCE_ARITHMETIC_H

#include <stdbool.h>
#include <stdint.h>

#include "tutti.h"

/* Up to the average, operators have Tutti's numbers. */
enum { SCALED_NOW = TUTTI_AVG + 1, SCALED_ON_DEVICE, BITWISE_AND, BITWISE_OR, BITWISE_XOR, NO_OP };

static inline bool reference_is_scaled(int op)
{
    return op == SCALED_NOW || op == SCALED_ON_DEVICE;
}

/* For any but a scaled sum. */
static inline tutti_op reference_library_op(int op)
{
    return op >= BITWISE_AND ? op - BITWISE_AND + TUTTI_AND : op;
}

/* Only a scaled sum reads `scales`. */
uint64_t reference_reduce(tutti_type type, int op, const uint64_t *values, const uint64_t *scales, int count);

/* The value of an element of a floating type, and the element of any type that is nearest to `value`. */
double reference_float(tutti_type type, uint64_t element);
uint64_t reference_element(tutti_type type, double value);

#endif
