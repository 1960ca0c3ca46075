/* What tutti_comm_set_call_options() does to the choice of a call's algorithm. */
#ifndef TUTTI_API_CALL_OPTIONS_H
#define TUTTI_API_CALL_OPTIONS_H

#include "algo/algorithm.h"
#include "init/comm.h"

/* Brings a task, whose choice was made without the options, within them. `name` is for messages. */
tutti_status call_options_apply(tutti_comm *comm, const char *name, struct task *task);

#endif
