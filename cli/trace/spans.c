/* What kind of work a span is, and what it is called. */
#include <string.h>

#include "cli.h"
#include "trace/trace.h"

bool span_is_message(const struct span *span)
{
    return span->collective == TUTTI_SEND || span->collective == TUTTI_RECV;
}

static bool is_moe(const struct span *call)
{
    return call->collective == TUTTI_MOE_DISPATCH || call->collective == TUTTI_MOE_COMBINE;
}

bool span_needs_all_ranks(const struct span *call)
{
    return is_moe(call) || call->collective == TUTTI_ALL_REDUCE || call->collective == TUTTI_ALL_GATHER ||
           call->collective == TUTTI_REDUCE_SCATTER || call->collective == TUTTI_ALL_TO_ALL ||
           call->collective == TUTTI_BARRIER;
}

const char *span_name(const struct span *span, uint32_t track)
{
    static const char *const names[] = {
        [TRACE_WAIT] = "wait", [TRACE_PUSH] = "push",       [TRACE_FOLD] = "fold",       [TRACE_DRAIN] = "drain",
        [TRACE_MOVE] = "move", [TRACE_PROXY_SEND] = "send", [TRACE_PROXY_COPY] = "copy",
    };
    const char *name = span->kind != TRACE_CALL ? ((int)span->kind < LENGTH(names) ? names[span->kind] : NULL)
                       : span_is_message(span) && track >= HOST_TRACKS ? "messages"
                                                                       : tutti_collective_name(span->collective);
    return name ? name : "unknown";
}

struct string span_algorithm(const struct rank *rank, const struct span *call)
{
    if (span_is_message(call) || call->collective == TUTTI_ALL_TO_ALL_V)
        return sprint("messages");
    if (is_moe(call))
        return sprint("moe");
    const char *line = rank->header.algorithms;
    for (int i = 0; i < call->algorithm && *line; i++)
        line += strcspn(line, "\n") + (strchr(line, '\n') != NULL);
    return *line ? sprint("%.*s", (int)strcspn(line, "\n"), line) : sprint("a loaded plan");
}
