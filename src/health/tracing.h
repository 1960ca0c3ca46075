/* Shows a communicator's work to others: in the file that TUTTI_TRACE asks for, and as NVTX ranges to a profiler. */
#ifndef TUTTI_HEALTH_TRACING_H
#define TUTTI_HEALTH_TRACING_H

#include "base/trace.h"
#include "health/rank_info.h"

struct tracing;

/* NULL if there is neither a trace nor a profiler. A trace that cannot be had only gets a warning. Sets `*bank` if the
 * kernels are to record. */
struct tracing *tracing_start(const struct rank_info *info, struct trace_bank *bank);

/* Once nothing runs any more. Here and in the next two, NULL is allowed. */
void tracing_stop(struct tracing *tracing);

/* For the proxy's records. NULL if there is no file. */
struct trace *tracing_file(const struct tracing *tracing);

void tracing_note_cause(struct tracing *tracing, const char *cause);

/* On the calling thread, around a batch of `count` calls, with tracing_note_call() for each after the beginning. `peer`
 * is the root, or the peer of a send or a receive. */
void tracing_begin(struct tracing *tracing, struct signature first, int count);
void tracing_note_call(struct tracing *tracing, struct signature signature, int peer, bool in_graph);
void tracing_end(struct tracing *tracing, bool failed);

#endif
