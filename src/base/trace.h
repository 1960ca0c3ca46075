/* Writes a trace file (trace_format.h). The file is mapped, so what is put in it outlives a killed process. Any thread
 * may record, with no lock and no system call. */
#ifndef TUTTI_BASE_TRACE_H
#define TUTTI_BASE_TRACE_H

#include "base/clock.h"
#include "base/trace_format.h"
#include "tutti.h"

struct trace {
    struct trace_header *header;
    struct trace_bank host, teams;
};

/* Makes the folder if need be. Fills in what `header` says of the format, the host and the process. */
tutti_status trace_open(const char *folder, struct trace_header header, struct trace **trace);

/* NULL is allowed. */
void trace_close(struct trace *trace);

void trace_note(struct trace *trace, enum trace_host_track track, enum trace_kind kind, uint64_t time, uint64_t number);

/* The same, followed by a TRACE_MORE. */
void trace_note_more(struct trace *trace, enum trace_host_track track, enum trace_kind kind, uint64_t time,
                     uint64_t number, uint64_t more_wide, uint64_t more_number);

/* For the proxy, whose `trace` is NULL while tracing is off: keep trace_start()'s value with a piece of work, and hand
 * it to trace_span() when that is done. Spans may overlap. */
static inline uint64_t trace_start(const struct trace *trace)
{
    return trace ? clock_monotonic() : 0;
}

static inline void trace_span(struct trace *trace, enum trace_kind kind, uint64_t start, int peer, uint64_t bytes)
{
    if (trace)
        trace_note_more(trace, TRACK_PROXY, kind, start, (uint64_t)peer, bytes, clock_monotonic() - start);
}

#endif
