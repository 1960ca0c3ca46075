/* Many-source reductions on the CPU, by the arithmetic that tutti.h states for tutti_op. Every instruction set gives
 * the same bits, at any count and alignment. */
#ifndef TUTTI_KERNELS_PRIMS_CPU_FOLD_H
#define TUTTI_KERNELS_PRIMS_CPU_FOLD_H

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

enum fold_isa { FOLD_PORTABLE, FOLD_AVX2, FOLD_AVX512, FOLD_ISA_COUNT };

/* The best that this processor runs. It runs all the lesser ones too. */
enum fold_isa fold_best_isa(void);
const char *fold_isa_name(enum fold_isa isa);

/* `op` is below OP_COUNT. */
fold_function *fold_select(enum fold_isa isa, tutti_type type, int op);

#endif
