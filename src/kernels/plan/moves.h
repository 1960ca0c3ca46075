/* A step's move, by a whole team. Each device supplies move_raw() and move_packed(). In the second, the slots in the
 * heaps hold packets, and it is false on the threads whose wait was given up.
 *
 * A scaled sum scales only the input, and rounds that product to the type, as it would to send it: so it does not
 * matter which rank adds it. */
#ifndef TUTTI_KERNELS_PLAN_MOVES_H
#define TUTTI_KERNELS_PLAN_MOVES_H

#include "kernels/plan/operand.h"

#if ON_GPU
#include "kernels/plan/moves_gpu.cuh"
#else
#include "kernels/plan/moves_cpu.h"
#endif

#endif
