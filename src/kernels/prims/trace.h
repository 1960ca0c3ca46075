/* What kernels record of themselves (base/trace_format.h). A team's last thread writes the team's tracks. While tracing
 * is off, each hook tests one argument. Even that takes a GPU tens of nanoseconds, so the busiest kernels have no
 * hooks, and a traced call runs on another. */
#ifndef TUTTI_KERNELS_PRIMS_TRACE_H
#define TUTTI_KERNELS_PRIMS_TRACE_H

#include "kernels/prims/sync.h"

DEVICE bool is_recorder(const struct team *team)
{
    return team->form & FORM_TRACED && RARELY(team->context->trace.memory) && team->thread == team->threads - 1;
}

/* Where a team writes. It is kept in memory, to take no registers from the work. */
struct pen {
    uint64_t *counter;
    struct trace_record *ring;
    uint64_t count;
    uint32_t shift;
};

enum track_use { FOR_CALLS, FOR_STEPS, TRACK_USES };

DEVICE struct pen *pen_of(enum track_use use)
{
#if ON_GPU
    __shared__ struct pen pens[MAX_BLOCK_TEAMS][TRACK_USES];
    return &pens[threadIdx.x / TEAM_THREADS][use];
#else
    static _Thread_local struct pen pens[TRACK_USES];
    return &pens[use];
#endif
}

DEVICE void write_record(struct pen *pen, enum trace_kind kind, uint64_t wide, uint64_t number)
{
    const struct trace_bank bank = {NULL, 0, pen->shift};
    const uint64_t n = pen->count++;
    const struct trace_record record = {wide, trace_pack(bank, n, kind, number)};
    pen->ring[(uint32_t)n & ((1U << bank.shift) - 1)] = record;
    post(pen->counter, n + 1);
}

DEVICE_APART void record_call(struct trace_bank bank, uint32_t track, uint64_t sequence, struct signature signature)
{
    const uint64_t now = nanoseconds();
    const uint64_t description =
        trace_describe(signature_field(signature, FIELD_COLLECTIVE), signature_field(signature, FIELD_TYPE),
                       signature_field(signature, FIELD_OP), signature_field(signature, FIELD_VARIANT),
                       signature_field(signature, FIELD_ROOT));
    ROLLED for (int use = 0; use < TRACK_USES; use++, track += bank.tracks / TRACK_USES)
    {
        uint64_t *counter = trace_counter(bank, track);
        struct pen pen = {counter, trace_place(bank, track, 0), *counter, bank.shift};
        write_record(&pen, TRACE_CALL, now, sequence);
        write_record(&pen, TRACE_MORE, signature_count(signature), description);
        *pen_of((enum track_use)use) = pen;
    }
}

DEVICE_APART void record_step(enum trace_kind kind, uint32_t number)
{
    const uint64_t now = nanoseconds();
    write_record(pen_of(FOR_STEPS), kind, now, number);
    if (kind == TRACE_END)
        write_record(pen_of(FOR_CALLS), kind, now, number);
}

/* A team's first record in a call, once begin_launch() has succeeded. */
DEVICE void trace_call(const struct team *team, struct call_ref call)
{
    if (is_recorder(team))
        record_call(team->context->trace, (uint32_t)team->index, call.sequence, *call.signature);
}

/* Begins a step, which lasts until the next. Only after trace_call(). */
DEVICE void trace_step(const struct team *team, enum trace_kind kind, uint32_t number)
{
    if (is_recorder(team))
        record_step(kind, number);
}

/* The same, for a step that may have nothing to do. */
#define TRACE_STEP_IF(condition, team, kind, number) \
    (is_recorder(team) && (condition) ? record_step(kind, number) : (void)0)

GENERIC void run_clock(struct team *team, ARITHMETIC arithmetic, const struct clock_arguments *arguments)
{
    (void)team;
    (void)arithmetic;
    post(arguments->word, nanoseconds());
}

/* A call that failed has no end. */
DEVICE void trace_end(const struct team *team, bool ok)
{
    TRACE_STEP_IF(ok, team, TRACE_END, 0);
}

#endif
