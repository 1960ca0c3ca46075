/* Turns a track's records into spans. A file may be cut short, damaged, or still being written. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "trace/trace.h"

struct reader {
    const struct rank *rank;
    struct trace_bank bank;
    uint32_t track; /* in the bank */
    bool on_device;
    uint64_t next, end;
    struct losses losses;
};

/* Its kind is 0 if it is no record. */
struct record {
    enum trace_kind kind;
    uint64_t wide, number;
};

static bool holds(const struct rank *rank, const void *place, size_t bytes)
{
    return (uintptr_t)place - (uintptr_t)rank->bytes + bytes <= rank->size;
}

static struct reader open_track(const struct rank *rank, uint32_t track)
{
    struct reader reader = {
        rank, {(char *)rank->bytes + TRACE_HEADER_BYTES, HOST_TRACKS, rank->header.shift}, .track = track};
    if (track >= HOST_TRACKS) {
        reader.bank.memory += trace_bank_bytes(reader.bank);
        reader.bank.tracks = rank->header.teams;
        reader.track -= HOST_TRACKS;
        reader.on_device = rank->clock;
    }
    const uint64_t *counter = trace_counter(reader.bank, reader.track);
    reader.end = holds(rank, counter, sizeof *counter) ? *counter : 0;
    reader.next = reader.losses.dropped = reader.end - least(reader.end, UINT64_C(1) << reader.bank.shift);
    return reader;
}

static struct record record_at(const struct reader *reader, uint64_t n)
{
    const struct trace_record *place = trace_place(reader->bank, reader->track, n);
    if (n >= reader->end || !holds(reader->rank, place, sizeof *place) ||
        (place->packed ^ trace_pack(reader->bank, n, 0, 0)) & 0xff00)
        return (struct record){0};
    return (struct record){place->packed & 0xff, place->wide, place->packed >> 16};
}

static double between(uint64_t earlier, uint64_t later)
{
    return (double)(int64_t)(later - earlier);
}

static double lead_at(const struct device_clock *clock, double device)
{
    size_t low = 0, high = clock->count - 1;
    while (high - low > 1)
        *(clock->knots[(low + high) / 2].device <= device ? &low : &high) = (low + high) / 2;
    const struct knot a = clock->knots[low], b = clock->knots[high];
    return device <= a.device   ? a.lead
           : device >= b.device ? b.lead
                                : a.lead + (b.lead - a.lead) * (device - a.device) / (b.device - a.device);
}

/* In whole nanoseconds, so that steps nest in their calls exactly. */
static double time_of(const struct reader *reader, struct record record)
{
    const struct rank *rank = reader->rank;
    if (!reader->on_device)
        return round(rank->opened + between(rank->header.opened, record.wide));
    const double device = between(rank->clock->device_zero, record.wide);
    return round(rank->opened + between(rank->header.opened, rank->clock->host_zero) + device +
                 lead_at(rank->clock, device));
}

static bool is_step(enum trace_kind kind)
{
    return kind >= TRACE_WAIT && kind <= TRACE_MOVE;
}

static struct span call_of(const struct reader *reader, struct record record, struct record more)
{
    const double start = time_of(reader, record);
    return (struct span){.kind = TRACE_CALL,
                         .start = start,
                         .end = start,
                         .number = record.number,
                         .amount = more.wide,
                         .collective = (int)(more.number & 0x3f),
                         .type = (int)(more.number >> 6 & 0x3f),
                         .op = (int)(more.number >> 12 & 0xf),
                         .algorithm = (int)(more.number >> 16 & 0xff),
                         .root = (int)(more.number >> 24)};
}

/* A group's calls all begin at once. */
static void walk_host_call(struct reader *reader, struct span call, uint64_t began, visit_span *visit, void *user)
{
    struct record record;
    for (; (record = record_at(reader, reader->next)).kind == TRACE_CALL && record.wide == began; call.others++)
        reader->next = least(reader->next + 2, reader->end);
    if (record.kind == TRACE_END) {
        call.finished = true;
        call.end = fmax(call.start, time_of(reader, record));
        reader->next++;
    }
    visit(user, &call);
}

static void walk_team_call(struct reader *reader, struct span call, visit_span *visit, void *user)
{
    uint64_t last = reader->next;
    for (struct record step; is_step((step = record_at(reader, last)).kind); last++)
        call.end = fmax(call.end, time_of(reader, step));
    const struct record end = record_at(reader, last);
    call.finished = end.kind == TRACE_END;
    call.end = call.finished ? fmax(call.end, time_of(reader, end)) : call.end;
    call.number = (call.number - reader->rank->header.first_sequence + 1) & ((UINT64_C(1) << TRACE_NUMBER_BITS) - 1);
    visit(user, &call);
    for (; reader->next < last; reader->next++) {
        const struct record record = record_at(reader, reader->next);
        const bool is_last = reader->next + 1 == last;
        struct span step = {record.kind, call.finished || !is_last, time_of(reader, record), .number = record.number};
        step.end = fmax(step.start, is_last ? call.end : time_of(reader, record_at(reader, reader->next + 1)));
        visit(user, &step);
    }
    reader->next += call.finished;
}

struct losses track_walk(const struct rank *rank, uint32_t track, visit_span *visit, void *user)
{
    struct reader reader = open_track(rank, track);
    /* The ring may have overwritten the start of the oldest call. */
    for (bool begun = !reader.losses.dropped; reader.next < reader.end;) {
        const struct record record = record_at(&reader, reader.next++), more = record_at(&reader, reader.next);
        const bool is_work = record.kind >= TRACE_PROXY_SEND && record.kind <= TRACE_PROXY_COPY;
        if (more.kind != TRACE_MORE || (track == TRACK_PROXY ? !is_work : record.kind != TRACE_CALL)) {
            ++*(begun ? &reader.losses.damaged : &reader.losses.dropped);
            continue;
        }
        begun = true;
        reader.next++;
        const double start = time_of(&reader, record);
        if (track == TRACK_PROXY)
            visit(user, &(struct span){record.kind, true, start, start + (double)more.number, record.number,
                                       .amount = more.wide});
        else if (track == TRACK_CALLS)
            walk_host_call(&reader, call_of(&reader, record, more), record.wide, visit, user);
        else
            walk_team_call(&reader, call_of(&reader, record, more), visit, user);
    }
    return reader.losses;
}

void track_read_clock(const struct rank *rank, void (*visit)(void *user, uint64_t device, uint64_t host), void *user)
{
    for (struct reader reader = open_track(rank, TRACK_CLOCK); reader.next < reader.end; reader.next++) {
        const struct record seen = record_at(&reader, reader.next), more = record_at(&reader, reader.next + 1);
        if (seen.kind == TRACE_CLOCK && more.kind == TRACE_MORE)
            visit(user, more.wide, seen.wide);
    }
}

/* ---- A rank's collectives ---- */

void spans_add(struct spans *spans, struct span span)
{
    spans->items = cli_grow(spans->items, spans->count, &spans->capacity, sizeof span);
    spans->items[spans->count++] = span;
}

static int by_number(const void *first, const void *second)
{
    const struct span *a = first, *b = second;
    return (a->number > b->number) - (a->number < b->number);
}

static void keep_collective(void *calls, const struct span *span)
{
    if (span->kind == TRACE_CALL && !span_is_message(span))
        spans_add(calls, *span);
}

void rank_merge_calls(struct rank *rank)
{
    struct spans *calls = &rank->calls;
    calls->count = 0;
    for (uint32_t team = 0; team < rank->header.teams; team++)
        track_walk(rank, HOST_TRACKS + team, keep_collective, calls);
    if (!calls->count)
        return;
    qsort(calls->items, calls->count, sizeof *calls->items, by_number);
    struct span *last = calls->items;
    for (const struct span *part = last + 1; part < calls->items + calls->count; part++) {
        if (part->number != last->number)
            *++last = *part;
        last->start = fmin(last->start, part->start);
        last->end = fmax(last->end, part->end);
        last->finished &= part->finished;
    }
    calls->count = (size_t)(last - calls->items) + 1;
    last = realloc(calls->items, calls->count * sizeof *last);
    if (last)
        *calls = (struct spans){last, calls->count, calls->count};
}

const struct span *rank_find_call(const struct rank *rank, uint64_t number)
{
    const struct span key = {.number = number};
    return rank->calls.count ? bsearch(&key, rank->calls.items, rank->calls.count, sizeof key, by_number) : NULL;
}

/* ---- Names ---- */

bool span_is_message(const struct span *span)
{
    return span->collective == TUTTI_SEND || span->collective == TUTTI_RECV;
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

struct words span_algorithm(const struct rank *rank, const struct span *call)
{
    if (span_is_message(call) || call->collective == TUTTI_ALL_TO_ALL_V)
        return words("messages");
    const char *line = rank->header.algorithms;
    for (int i = 0; i < call->algorithm && *line; i++)
        line += strcspn(line, "\n") + (strchr(line, '\n') != NULL);
    return *line ? words("%.*s", (int)strcspn(line, "\n"), line) : words("a loaded plan");
}
