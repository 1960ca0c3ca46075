/* The arithmetic that tutti.h promises. It is written from that text, one
 * element at a time, and shares nothing with the library. An element travels as the low bits of a uint64_t. */
#ifndef TUTTI_TESTS_COLLECTIVES_REFERENCE_ARITHMETIC_H
#define TUTTI_TESTS_COLLECTIVES_REFERENCE_ARITHMETIC_H

#include <stdint.h>

#include "tutti.h"

/* An `op` above TUTTI_AVG is a sum that is scaled by `scales`. */
uint64_t reference_reduce(tutti_type type, int op, const uint64_t *values, const uint64_t *scales, int count);

/* The value of an element of a floating type, and the element of any type that is nearest to `value`. */
double reference_float(tutti_type type, uint64_t element);
uint64_t reference_element(tutti_type type, double value);

#endif
