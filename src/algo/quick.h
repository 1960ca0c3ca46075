/* Turns a route into the arguments of a GPU's unrolled kernels: what a thread has to do for each rank. */
#ifndef TUTTI_ALGO_QUICK_H
#define TUTTI_ALGO_QUICK_H

#include "algo/algorithm.h"

/* False, with the launch as it was, if no unrolled kernel can do the work. */
bool quick_build(const struct resources *resources, const struct task *task, const struct work *work,
                 struct kernel_launch *launch);
bool quick_build_batch(const struct resources *resources, const struct task *tasks, const struct work *works, int count,
                       struct kernel_launch *launch);

#endif
