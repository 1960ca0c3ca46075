/* The arithmetic of tutti_op, one element at a time and straight from the formats' definitions. It shares nothing
 * with the kernels. Elements are held in the low bits of a uint64_t. */
#ifndef TUTTI_TESTS_FOLD_REFERENCE_H
#define TUTTI_TESTS_FOLD_REFERENCE_H

#include <stdint.h>

#include "base/types.h"

uint64_t reference_fold(tutti_type type, int op, const uint64_t *elements, const uint64_t *scales, int count);

/* The value of an element of a floating type. */
double reference_float(tutti_type type, uint64_t element);

/* The element nearest to `value`. */
uint64_t reference_element(tutti_type type, double value);

#endif
