/* Many-source reductions on the CPU, by the arithmetic that tutti.h states for tutti_op. Every instruction set gives
 * the same bits, at any count and alignment. */
#ifndef TUTTI_KERNELS_PRIMS_CPU_FOLD_H
#define TUTTI_KERNELS_PRIMS_CPU_FOLD_H

#include "kernels/prims/cpu/fold_function.h"

enum fold_isa { FOLD_PORTABLE, FOLD_AVX2, FOLD_AVX512, FOLD_ISA_COUNT };

/* The best that this processor runs. It runs all the lesser ones too. */
enum fold_isa fold_best_isa(void);
const char *fold_isa_name(enum fold_isa isa);

/* `op` is below OP_COUNT. A bitwise one takes only TUTTI_UINT8. */
fold_function *fold_select(enum fold_isa isa, tutti_type type, int op);

#endif
