/* What kernels record of themselves (base/trace_format.h). A team's last thread writes the team's track. While tracing
 * is off, each of these tests one argument. */
#ifndef TUTTI_KERNELS_TRACE_H
#define TUTTI_KERNELS_TRACE_H

#include "kernels/sync.h"

DEVICE bool is_recorder(const struct team *team)
{
    return RARELY(team->context->trace.memory) && team->thread == team->threads - 1;
}

/* Where a team writes. It is kept in memory, to take no registers from the work. */
struct pen {
    uint64_t *counter;
    struct trace_record *ring;
    uint64_t count;
};

DEVICE struct pen *pen_of(const struct team *team)
{
#if ON_GPU
    // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialised
    __shared__ struct pen pens[MAX_BLOCK_TEAMS + 1];
#else
    static _Thread_local struct pen pens[1];
#endif
    return &pens[team->barrier];
}

DEVICE void trace_put(const struct team *team, enum trace_kind kind, uint64_t wide, uint64_t number)
{
    const struct trace_bank *bank = &team->context->trace;
    struct pen *pen = pen_of(team);
    const uint64_t n = pen->count++;
    const struct trace_record record = {wide, trace_pack(*bank, n, kind, number)};
    pen->ring[(uint32_t)n & ((1U << bank->shift) - 1)] = record;
    post(pen->counter, n + 1);
}

/* A team's first record in a call, once begin_launch() has succeeded. */
DEVICE void trace_call(const struct team *team, struct call call)
{
    if (!is_recorder(team))
        return;
    const uint64_t now = nanoseconds();
    const struct signature signature = *call.signature;
    uint64_t *counter = trace_counter(team->context->trace, (uint32_t)team->index);
    const struct pen pen = {counter, trace_place(team->context->trace, (uint32_t)team->index, 0), *counter};
    *pen_of(team) = pen;
    trace_put(team, TRACE_CALL, now, call.sequence);
    trace_put(team, TRACE_MORE, signature_count(signature),
              trace_describe(signature_field(signature, FIELD_COLLECTIVE), signature_field(signature, FIELD_TYPE),
                             signature_field(signature, FIELD_OP), signature_field(signature, FIELD_VARIANT),
                             signature_field(signature, FIELD_ROOT)));
}

/* Begins a step, which lasts until the next. Only after trace_call(). */
DEVICE void trace_step(const struct team *team, enum trace_kind kind, uint32_t number)
{
    if (is_recorder(team))
        trace_put(team, kind, nanoseconds(), number);
}

/* The same, for a step that may have nothing to do. */
#define TRACE_STEP_IF(condition, team, kind, number) \
    (is_recorder(team) && (condition) ? trace_put(team, kind, nanoseconds(), number) : (void)0)

/* A call that failed has no end. */
DEVICE void trace_end(const struct team *team, bool ok)
{
    TRACE_STEP_IF(ok, team, TRACE_END, 0);
}

#endif
