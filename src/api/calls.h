/* The way from a call to its launch, for the calls that another file checks. */
#ifndef TUTTI_API_CALLS_H
#define TUTTI_API_CALLS_H

#include "algo/algorithm.h"

/* Runs the task's call, or adds it to the thread's group. */
tutti_status call_submit(tutti_comm *comm, struct task *task);

#endif
