/* Shows a communicator's work to others: in the file that TUTTI_TRACE asks for, and as NVTX ranges to a profiler. */
#ifndef TUTTI_HEALTH_TRACING_H
#define TUTTI_HEALTH_TRACING_H

#include "api/enqueue.h"

/* Once the context is set. A trace that cannot be had only gets a warning. */
void tracing_start(tutti_comm *comm);

/* Once nothing runs any more, whether or not it was started. */
void tracing_stop(tutti_comm *comm);

/* With the lock held. Copies `comm->cause` into the trace, if there is one. */
void tracing_note_cause(const tutti_comm *comm);

/* Around a batch, if `comm->is_shown`. */
void tracing_begin(const struct batch *batch);
void tracing_end(const struct batch *batch);

#endif
