/* What a reduction on the CPU takes. */
#ifndef TUTTI_KERNELS_PRIMS_CPU_FOLD_FUNCTION_H
#define TUTTI_KERNELS_PRIMS_CPU_FOLD_FUNCTION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/types.h"

/* Pointers need only an element's alignment. A destination may be one of the sources, but overlaps none otherwise. */
struct fold {
    const void *const *sources; /* in the order of folding */
    int source_count;           /* 1 or more; with 1, all but a scaled sum are copies */
    void *const *destinations;  /* each gets the result */
    int destination_count;      /* 1 or more */
    const uint64_t *scales;     /* for OP_SCALED_SUM: for each source, one element of the type in the low bytes */
    size_t bytes;               /* a multiple of the element's size */
    int divisor;                /* of an average */
    const double *weights;      /* NULL; or for a floating average, each source's factor and then a divisor to use */
};

typedef void fold_function(const struct fold *fold);

#endif
