/* Turns a track's records into spans. A file may be cut short, damaged, or still being written. */
#include <math.h>

#include "trace/trace.h"

/* No rank lives two years, which is less than any change to a time's highest byte. */
#define LONGEST_LIFE (UINT64_C(1000000000) * 3600 * 24 * 365 * 2)

/* A GPU's clock may be set back a little. */
#define DEVICE_SLACK UINT64_C(1000000)

#define NO_NUMBER UINT64_MAX
#define LARGEST_PIECE (UINT64_C(1) << 40)

struct reader {
    const struct rank *rank;
    struct trace_bank bank;
    uint32_t track; /* in the bank */
    bool on_device, repeats_calls;
    uint64_t next, end;
    uint64_t earliest, period; /* of the times that are plausible */
    uint64_t last_number;      /* of the team's call just before, or NO_NUMBER */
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

static bool is_plausible(const struct reader *reader, uint64_t time)
{
    return time - reader->earliest <= reader->period;
}

/* Whatever the counter says. */
static struct record record_in_ring(const struct reader *reader, uint64_t n)
{
    const struct trace_record *place = trace_place(reader->bank, reader->track, n);
    if (!holds(reader->rank, place, sizeof *place) || (place->packed ^ trace_pack(reader->bank, n, 0, 0)) & 0xff00)
        return (struct record){0};
    return (struct record){place->packed & 0xff, place->wide, place->packed >> 16};
}

static struct record record_at(const struct reader *reader, uint64_t n)
{
    const struct record record = n < reader->end ? record_in_ring(reader, n) : (struct record){0};
    return record.kind == TRACE_MORE || is_plausible(reader, record.wide) ? record : (struct record){0};
}

static struct reader find_track(const struct rank *rank, uint32_t track)
{
    struct reader reader = {rank,
                            {(char *)rank->bytes + TRACE_HEADER_BYTES, HOST_TRACKS, rank->header.shift},
                            .track = track,
                            .earliest = rank->header.opened,
                            .period = LONGEST_LIFE};
    if (track >= HOST_TRACKS) {
        reader.bank.memory += trace_bank_bytes(reader.bank);
        reader.bank.tracks = tracks_in(&rank->header) - HOST_TRACKS;
        reader.repeats_calls = is_step_track(rank, track);
        reader.track -= HOST_TRACKS;
        reader.on_device = rank->clock;
    }
    const uint64_t *counter = trace_counter(reader.bank, reader.track);
    reader.end = holds(rank, counter, sizeof *counter) ? *counter : 0;
    reader.next = reader.losses.dropped = reader.end - least(reader.end, UINT64_C(1) << reader.bank.shift);
    reader.last_number = reader.next ? NO_NUMBER : 0;
    return reader;
}

/* A rank that closes its file ends the clock's track with the time. */
static uint64_t life_of(const struct rank *rank)
{
    const struct reader reader = find_track(rank, TRACK_CLOCK);
    const struct record last = record_at(&reader, reader.end - 1);
    return last.kind == TRACE_END ? last.wide - rank->header.opened : LONGEST_LIFE;
}

static struct reader open_track(const struct rank *rank, uint32_t track)
{
    struct reader reader = find_track(rank, track);
    if (reader.on_device) {
        reader.earliest = rank->clock->device_zero - LONGEST_LIFE;
        reader.period = rank->clock->guessed ? UINT64_MAX : 2 * LONGEST_LIFE;
    } else {
        reader.period = life_of(rank);
    }
    return reader;
}

static void count_damage(struct reader *reader, uint64_t records)
{
    reader->losses.damaged += records;
    reader->losses.ends_in_damage = true;
}

/* How many records from `n` on are lost together if that one is. A cut takes all the rest of the ring. */
static uint64_t lost_with(const struct reader *reader, uint64_t n)
{
    const uint64_t ring = UINT64_C(1) << reader->bank.shift;
    const bool is_cut_off =
        !holds(reader->rank, trace_place(reader->bank, reader->track, n), sizeof(struct trace_record));
    return is_cut_off ? least(ring - n % ring, reader->end - n) : 1;
}

/* For a record past the end: whether the counter is too low, which shows once the rank has stopped writing. */
static bool is_uncounted(const struct reader *reader, uint64_t n)
{
    return reader->rank->header.closed && record_in_ring(reader, n).kind;
}

/* The counter may be cut off, or too low. */
static struct losses close_track(struct reader *reader)
{
    if (!holds(reader->rank, trace_counter(reader->bank, reader->track), sizeof(uint64_t)))
        reader->losses.ends_in_damage = true;
    for (uint64_t n = reader->end; is_uncounted(reader, n); n++)
        count_damage(reader, 1);
    return reader->losses;
}

static double between(uint64_t earlier, uint64_t later)
{
    return (double)(int64_t)(later - earlier);
}

static double lead_at(const struct device_clock *clock, double device)
{
    size_t low = 0, high = clock->knots.count - 1;
    while (high - low > 1)
        *(clock->knots.items[(low + high) / 2].device <= device ? &low : &high) = (low + high) / 2;
    const struct knot a = clock->knots.items[low], b = clock->knots.items[high];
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
                         .op = trace_swap_op((int)(more.number >> 12 & 0xf)),
                         .algorithm = (int)(more.number >> 16 & 0xff),
                         .root = (int)(more.number >> 24)};
}

static void pass_on(struct reader *reader, struct span span, visit_span *visit, void *user)
{
    span.follows_damage = reader->losses.ends_in_damage;
    reader->losses.ends_in_damage = false;
    visit(user, &span);
}

/* Each of the walks begins after the span's first two records. */
static void walk_work(struct reader *reader, struct record record, struct record more, visit_span *visit, void *user)
{
    const double start = time_of(reader, record);
    if (is_plausible(reader, record.wide + more.number) && more.wide <= LARGEST_PIECE)
        pass_on(
            reader,
            (struct span){record.kind, true, start, start + (double)more.number, record.number, .amount = more.wide},
            visit, user);
    else
        count_damage(reader, 2);
}

/* A group's calls all begin at once. */
static void walk_host_call(struct reader *reader, struct span call, uint64_t began, visit_span *visit, void *user)
{
    const uint64_t first = reader->next - 2;
    struct record record;
    for (; (record = record_at(reader, reader->next)).kind == TRACE_CALL && record.wide == began; call.others++)
        reader->next = least(reader->next + 2, reader->end);
    call.finished = record.kind == TRACE_END;
    call.end = call.finished ? time_of(reader, record) : call.end;
    reader->next += call.finished;
    if (call.finished ? call.end >= call.start : reader->next == reader->end)
        pass_on(reader, call, visit, user);
    else
        count_damage(reader, reader->next - first);
}

/* A team's times never fall. */
static bool times_rise(const struct reader *reader, uint64_t first, uint64_t last)
{
    struct record before = {0};
    for (uint64_t n = first; n != last + 1; n++) {
        const struct record record = record_at(reader, n);
        if (!record.kind || record.kind == TRACE_MORE)
            continue;
        if (before.kind && between(record.wide, before.wide) > (reader->on_device ? (double)DEVICE_SLACK : 0))
            return false;
        before = record;
    }
    return true;
}

static uint64_t number_of(const struct reader *reader, uint64_t sequence)
{
    return (sequence - reader->rank->header.first_sequence + 1) & ((UINT64_C(1) << TRACE_NUMBER_BITS) - 1);
}

/* Nor do its calls' numbers, and the CPU's only team skips none. */
static bool numbers_rise(const struct reader *reader, uint64_t number, struct record following)
{
    const bool may_skip = reader->on_device || reader->rank->header.teams > 1;
    if (following.kind == TRACE_CALL && number_of(reader, following.number) < number)
        return false;
    return reader->last_number == NO_NUMBER ||
           (number >= reader->last_number && (may_skip || number <= reader->last_number + 1));
}

/* Of two calls that are out of order, either may be the damaged one, so both are left out. */
static bool is_intact(const struct reader *reader, const struct span *call, uint64_t first, uint64_t after)
{
    const struct record following = record_at(reader, after);
    const bool may_have_no_end = after == reader->end ? !is_uncounted(reader, after)
                                                      : following.kind == TRACE_CALL && *reader->rank->header.failure;
    return (call->finished || may_have_no_end) && times_rise(reader, first - 1, after) &&
           numbers_rise(reader, call->number, following);
}

static void walk_team_call(struct reader *reader, struct span call, visit_span *visit, void *user)
{
    const uint64_t first = reader->next - 2;
    uint64_t last = reader->next;
    for (struct record step; is_step((step = record_at(reader, last)).kind); last++)
        call.end = fmax(call.end, time_of(reader, step));
    const struct record end = record_at(reader, last);
    call.finished = end.kind == TRACE_END;
    call.end = call.finished ? fmax(call.end, time_of(reader, end)) : call.end;
    call.number = number_of(reader, call.number);
    const bool intact = is_intact(reader, &call, first, last + call.finished);
    reader->last_number = call.number;
    if (!intact)
        count_damage(reader, last + call.finished - first);
    else if (!reader->repeats_calls)
        pass_on(reader, call, visit, user);
    for (; intact && reader->next < last; reader->next++) {
        const struct record record = record_at(reader, reader->next);
        const bool is_last = reader->next + 1 == last;
        struct span step = {record.kind, call.finished || !is_last, time_of(reader, record), .number = record.number};
        step.end = fmax(step.start, is_last ? call.end : time_of(reader, record_at(reader, reader->next + 1)));
        visit(user, &step);
    }
    reader->next = last + call.finished;
}

/* A full ring begins with what is left of a span, and with what a running rank has overwritten since it counted. If it
 * begins with anything else, the counter may be wrong, and then nothing is known of what was dropped. */
static void skip_remains(struct reader *reader)
{
    for (; reader->losses.dropped && reader->next < reader->end; reader->next++, reader->losses.dropped++) {
        const enum trace_kind kind = record_at(reader, reader->next).kind;
        const bool overwritten = record_in_ring(reader, reader->next + (UINT64_C(1) << reader->bank.shift)).kind;
        if (overwritten || kind == TRACE_MORE || kind == TRACE_END || is_step(kind))
            continue;
        reader->losses.dropped = kind ? reader->losses.dropped : 0;
        return;
    }
}

struct losses track_walk(const struct rank *rank, uint32_t track, visit_span *visit, void *user)
{
    struct reader reader = open_track(rank, track);
    for (skip_remains(&reader); reader.next < reader.end;) {
        const struct record record = record_at(&reader, reader.next++), more = record_at(&reader, reader.next);
        const bool is_work = record.kind >= TRACE_PROXY_SEND && record.kind <= TRACE_PROXY_COPY;
        if (more.kind != TRACE_MORE || (track == TRACK_PROXY ? !is_work : record.kind != TRACE_CALL)) {
            const uint64_t lost = lost_with(&reader, reader.next - 1);
            count_damage(&reader, lost);
            reader.next += lost - 1;
            reader.last_number = NO_NUMBER;
            continue;
        }
        reader.next++;
        if (track == TRACK_PROXY)
            walk_work(&reader, record, more, visit, user);
        else if (track == TRACK_CALLS)
            walk_host_call(&reader, call_of(&reader, record, more), record.wide, visit, user);
        else
            walk_team_call(&reader, call_of(&reader, record, more), visit, user);
    }
    return close_track(&reader);
}

/* ---- Readings of the GPU's clock ---- */

static bool is_reading(const struct reader *reader, uint64_t n)
{
    return record_at(reader, n).kind == TRACE_CLOCK && record_at(reader, n + 1).kind == TRACE_MORE;
}

/* Whether the reading at `n` agrees with the next. However late the first was seen, both were taken after the file was
 * opened, so the GPU's clock cannot have run for much longer than that between them. */
static bool readings_agree(const struct reader *reader, uint64_t n)
{
    if (!is_reading(reader, n) || !is_reading(reader, n + 2))
        return true;
    const uint64_t seen = record_at(reader, n + 2).wide;
    const double ran = between(record_at(reader, n + 1).wide, record_at(reader, n + 3).wide);
    return between(record_at(reader, n).wide, seen) >= 0 && ran >= -(double)DEVICE_SLACK &&
           ran <= between(reader->rank->header.opened, seen) * (1 + MOST_DRIFT) + (double)DEVICE_SLACK;
}

void clock_add_reading(struct device_clock *clock, uint64_t device, uint64_t host)
{
    if (!clock->knots.count)
        *clock = (struct device_clock){.device_zero = device, .host_zero = host};
    const double since = between(clock->device_zero, device);
    APPEND(clock->knots, ((struct knot){since, between(clock->host_zero, host) - since}));
}

struct losses track_read_clock(const struct rank *rank, struct device_clock *clock)
{
    struct reader reader = open_track(rank, TRACK_CLOCK);
    skip_remains(&reader);
    for (uint64_t n = reader.next; n < reader.end; n++) {
        if (is_reading(&reader, n) && readings_agree(&reader, n - 2) && readings_agree(&reader, n)) {
            if (clock)
                clock_add_reading(clock, record_at(&reader, n + 1).wide, record_at(&reader, n).wide);
            n++;
        } else if (n + 1 < reader.end || record_at(&reader, n).kind != TRACE_END) {
            const uint64_t lost = lost_with(&reader, n);
            count_damage(&reader, lost);
            n += lost - 1;
        }
    }
    return close_track(&reader);
}
