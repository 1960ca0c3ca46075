/* Plans: algorithms as data, from a generator or a file, which the plan executor runs. Beside its row, this module has
 * what the row of NVLS shares with it. It owns the store of both rows' programs. */
#ifndef TUTTI_ALGO_PLAN_H
#define TUTTI_ALGO_PLAN_H

#include "algo/algorithm.h"

/* Makes this rank's program for the task. The caller frees `*code`. */
typedef tutti_status program_compiler(const struct resources *resources, const struct task *task,
                                      struct program *program, void **code);

/* Sets the task's program. The first task that needs one compiles it, and copies it to the heap. */
tutti_status plan_find_program(struct resources *resources, struct task *task, bool multicast,
                               program_compiler *compiler);

/* The executor's launch for the task's call and program, with the choice's outline, pieces and grid. */
void plan_build_launch(const struct resources *resources, const struct task *task, const struct choice *choice,
                       struct kernel_launch *launch);

#endif
