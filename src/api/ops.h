/* The operators that users make. Their communicator owns them. */
#ifndef TUTTI_API_OPS_H
#define TUTTI_API_OPS_H

#include "algo/call.h"

/* Replaces the call's operator, if the user made it, with OP_SCALED_SUM and its scale. `function` is for messages. */
tutti_status ops_resolve(const tutti_comm *comm, const char *function, struct call *call);

#endif
